"""Estimates whether an object is in an image, and where."""

import re
from dataclasses import dataclass, replace

from PIL import ImageOps

from counterview.augmentations.attention_guided import get_peak_window
from counterview.core.answer import Round
from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.core.query import validate_unicode
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.grounder import Grounder, get_log_attention
from counterview.grounding.heatmap import Heatmap
from counterview.grounding.prober import PROBE_POSITION_COUNT, YES_OR_NO_INSTRUCTION, make_probe_round
from counterview.models.types import AttentionRequest, Prompt
from counterview.nlp.entity import Entity
from counterview.nlp.pos_tagger import extract_noun_chunks
from counterview.reports.location import Location

CROP_VIEW, MIRROR_VIEW = "aimed-zoom", "horizontal-flip"  # the augmentations that checks use
QUADRANT_FRACTION = 0.6  # of each side
MAX_NAME_CHARACTERS = 200
MAX_LOCALIZED_CHARACTERS = 300

_WORD = re.compile(r"[\u2e80-\u9fff]|\w+")  # in Chinese and Japanese, every character counts as a word


@dataclass(frozen=True)
class PresenceEstimate:
    probability: float
    rounds: tuple[Round, ...] = ()  # the crop re-query, if there was one


@dataclass(frozen=True)
class LocalizationResult:
    """Where the model attends when it is asked about an object. It attends somewhere even if the object is absent."""

    heatmap: Heatmap
    margin: float
    image_token_count: int
    rounds: tuple[Round, ...]


def requery_crop(
    grounder: Grounder,
    image: LazyImage,
    entity: Entity,
    margin: float,
    crop: LazyImage | None = None,
) -> ModelCoroutine[PresenceEstimate]:
    """Refine an inconclusive presence margin by probing a crop around the heatmap's peak.

    The crop costs a pass of the vision encoder, so it is taken only within `requery_probability_range`. By default it
    is made here.
    """
    config = grounder.config
    low, high = config.requery_probability_range
    probability = grounder.get_presence_probability(margin)
    if not (grounder.benefits_from_crops and low < probability < high):
        return PresenceEstimate(probability)
    if (crop := crop or (yield from crop_around_entity(grounder, image, entity))) is None:
        return PresenceEstimate(probability)
    crop_margin = yield from grounder.prober.compute_margin([crop], entity.existence_question)
    mean_margin = config.requery_weight * crop_margin + (1 - config.requery_weight) * margin
    rounds = (make_crop_round(crop, entity.existence_question + YES_OR_NO_INSTRUCTION, entity),)
    return PresenceEstimate(grounder.get_presence_probability(mean_margin), rounds)


def make_crop_round(crop: LazyImage, question: str, entity: Entity) -> Round:
    purpose = f"Asks again on a crop around where the {entity.name} would be, as the first probe was inconclusive."
    return make_probe_round(CROP_VIEW, crop, question, purpose)


def crop_quadrants(image: LazyImage) -> dict[str, LazyImage]:
    """Return four overlapping crops, by the name of the equivalent augmentation."""
    width, height = image.pixels.size
    crop_width, crop_height = (max(1, round(QUADRANT_FRACTION * length)) for length in (width, height))
    return {
        f"{row}-{column}": LazyImage(image.pixels.crop((left, top, left + crop_width, top + crop_height)))
        for row, top in (("upper", 0), ("lower", height - crop_height))
        for column, left in (("left", 0), ("right", width - crop_width))
    }


def crop_around_entity(grounder: Grounder, image: LazyImage, entity: Entity) -> ModelCoroutine[LazyImage | None]:
    """Return None if the model has no usable heatmaps."""
    if (result := (yield from localize_entity(grounder, image, entity))) is None:
        return None
    window = get_peak_window(result.heatmap.cells, grounder.config.requery_crop_fraction, image.pixels.size)
    return LazyImage(grounder.backend.pad_for_center_crop(image.pixels.crop(window)))


def localize_entity(
    grounder: Grounder, image: LazyImage, entity: Entity, round_name: str = "probe"
) -> ModelCoroutine[LocalizationResult | None]:
    """Localize with one probe on the image's cached prefix. Return None if the model has no usable heatmaps."""
    attention = (yield from grounder.prober.compute_attention(image, entity)) if grounder.has_heatmaps else None
    if attention is None:
        return None
    margin = grounder.prober.get_margin(attention.logits)
    heatmap = grounder.compute_heatmap(get_log_attention(attention.weights), attention.boxes, margin)
    box, source = (
        heatmap.get_box(grounder.config.heatmap_box_tail),
        "mirror image" if round_name == MIRROR_VIEW else "image",
    )
    purpose = f"Localizes the {entity.name} in the {source}. The model attended {heatmap.describe_position()}."
    probe_round = make_probe_round(round_name, image, entity.existence_question + YES_OR_NO_INSTRUCTION, purpose, box)
    return LocalizationResult(heatmap, margin, len(attention.boxes), (probe_round,))


def average_with_mirror(
    grounder: Grounder, mirror: LazyImage, entity: Entity, direct: LocalizationResult
) -> ModelCoroutine[LocalizationResult]:
    """Average a coarse heatmap with the mirror image's, whose spurious mass falls elsewhere."""
    if direct.image_token_count >= grounder.config.min_single_pass_tokens:
        return direct
    if (mirrored := (yield from localize_entity(grounder, mirror, entity, MIRROR_VIEW))) is None:
        return direct
    heatmap = Heatmap((direct.heatmap.cells + mirrored.heatmap.cells.flip(1)) / 2)
    return replace(direct, heatmap=heatmap, rounds=direct.rounds + mirrored.rounds)


def localize_question(grounder: Grounder, image: LazyImage, question: str) -> ModelCoroutine[Heatmap | None]:
    """Return where the localization heads attend from all of a question's words. It needs no parser."""
    question = question[:MAX_LOCALIZED_CHARACTERS]
    positions = tuple(match.end() - 1 for match in _WORD.finditer(question))
    request = AttentionRequest(Prompt(question, (image,)), positions)
    attention = (
        (yield from grounder.backend.compute_attention(request)) if grounder.has_heatmaps and positions else None
    )
    if attention is None:
        return None
    heads = sorted({index // PROBE_POSITION_COUNT for index in grounder.calibration.localization_heads})
    log_attention = get_log_attention(attention.weights[heads].sum(1, keepdim=True))
    return Heatmap.from_token_weights(log_attention.mean(0).softmax(0), attention.boxes)


def parse_entity_name(name: str) -> Entity:
    """Parse a name such as "cup", "the red cups" or "a man in a hat"."""
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_CHARACTERS:
        raise CounterviewError(
            f"the object's name must be 1 to {MAX_NAME_CHARACTERS} characters, such as 'red cup', not {name!r:.60}"
        )
    validate_unicode(name)
    name = " ".join(name.split())
    article, _, rest = name.partition(" ")
    name = rest if rest and article.lower() in ("a", "an", "the") else name
    chunk = next(iter(extract_noun_chunks(f"the {name}")), None)
    return Entity(name, chunk.head.text, chunk.is_plural) if chunk else Entity(name, name)


def build_location(grounder: Grounder, image: LazyImage, entity: Entity) -> ModelCoroutine[Location]:
    result = yield from localize_entity(grounder, image, entity)
    if result is None:
        cause = "does not localize objects" if grounder.backend.supports_attention else "cannot be read"
        raise CounterviewError(
            f"this model has no usable heatmaps, as its attention {cause}; it still answers questions"
        )
    result = yield from average_with_mirror(grounder, LazyImage(lambda: ImageOps.mirror(image.pixels)), entity, result)
    presence = yield from requery_crop(grounder, image, entity, result.margin)
    x, y = result.heatmap.center
    return Location(
        thing=entity.name,
        probability=presence.probability,
        x=x,
        y=y,
        box=result.heatmap.get_box(grounder.config.heatmap_box_tail),
        heatmap=result.heatmap.cells.numpy(),
        source_image=image,
    )
