"""Verifies a position without attention, from whether each object is visible on its claimed side of the image."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from counterview.core.answer import Round
from counterview.core.lazy_image import LazyImage
from counterview.core.method import FusionConfig
from counterview.core.presets import load_method
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.grounding.prober import YES_OR_NO_INSTRUCTION, VisualProber, make_probe_round
from counterview.nlp.entity import Entity
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS


@dataclass(frozen=True)
class HalfImageEvidence:
    margin: float  # to add to the model's own margin for the direction
    rounds: tuple[Round, ...]


def get_evidence_config() -> FusionConfig:
    """Return the weights of `fused@0.2`'s `evidence` score, which fuses the same probes as rounds."""
    return load_method("fused@0.2").choices["horizontal-flip-instead"]


def compute_half_image_evidence(
    prober: VisualProber,
    get_view: Callable[[str | None], LazyImage],
    subject: Entity,
    reference: Entity | None,
    direction: str,
    is_choice: bool,
) -> ModelCoroutine[HalfImageEvidence]:
    """Weigh the claim that `subject` lies toward `direction`, of `reference` or of the image.

    Args:
        get_view: Returns the image under an augmentation, or the unmodified one for None.
        is_choice: Whether the alternative is the opposite direction. Otherwise it includes an absent object.
    """
    near_view, far_view = f"{direction}-only", f"{OPPOSITE_DIRECTIONS[direction]}-only"
    support: list[tuple[str | None, Entity]] = [(near_view, subject)]
    contrast: list[tuple[str | None, Entity]] = [(far_view, subject)] if reference or is_choice else []
    if reference:
        support.append((far_view, reference))
        contrast.append((near_view, reference))
    if not is_choice:
        contrast.append((None, reference or subject))
    probes = [(name, get_view(name), entity) for name, entity in support + contrast]
    margins = yield from gather_results(
        prober.compute_margin([image], entity.existence_question) for _, image, entity in probes
    )
    config = get_evidence_config()
    difference = fmean(margins[: len(support)]) - (1 if is_choice else config.delta) * fmean(margins[len(support) :])
    rounds = (
        make_probe_round(
            name or "probe",
            image,
            entity.existence_question + YES_OR_NO_INSTRUCTION,
            f"Tests whether the {entity.name} is visible in this view. The margin for yes was {margin:.1f}.",
        )
        for (name, image, entity), margin in zip(probes, margins)
    )
    return HalfImageEvidence(config.alpha * difference, tuple(rounds))
