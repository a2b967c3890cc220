"""Estimates a model's calibration from synthetic images, so it needs no labeled data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from statistics import fmean, median
from typing import Any

from counterview.core.progress import show_status
from counterview.engine.backend import NormalizedBox
from counterview.engine.coroutines import ModelCoroutine, gather_results, run_in_thread
from counterview.grounding.calibration.head_regression import AttentionSample, fit_heads
from counterview.grounding.calibration.schema import CalibrationAccuracy, ModelCalibration
from counterview.grounding.calibration.synthetic_data import IMAGE_SIZE, SyntheticImage, make_synthetic_image
from counterview.grounding.grounder import Grounder
from counterview.grounding.localization import requery_crop
from counterview.nlp.entity import Entity

IMAGE_COUNT = 16
EARLY_STOP_IMAGE_COUNT = 2  # calibration stops here if the probes carry no information
MIN_PAIR_DISTANCE = 0.2  # between two objects' centers, for a question about their order
RELATIONS = (("to the left of", "to the right of"), ("above", "below"))  # per axis


@dataclass(frozen=True)
class OrderedEntityPair:
    first: Entity  # nearer the left or the top
    second: Entity
    axis: int


@dataclass(frozen=True)
class CalibrationSample:
    """The model's outputs on one synthetic image."""

    scene: SyntheticImage
    margins: dict[Entity, float]
    visibility_margins: list[float]  # of the large object, then of each absent one
    attention: dict[Entity, AttentionSample]
    pairs: list[OrderedEntityPair]  # of the objects that the model recognized
    baseline_order_results: list[bool]  # whether it answered each question about their order correctly


def calibrate_model(grounder: Grounder) -> ModelCoroutine[ModelCalibration]:
    """Measure the margins' scale, fit the heatmap, and compare each check with the model's own answers."""
    visible_box = grounder.backend.get_visible_box(IMAGE_SIZE)
    samples: list[CalibrationSample] = []
    with show_status("Calibrating the checks for this model, once"):
        for seed in range(IMAGE_COUNT):
            samples.append((yield from _collect_sample(grounder, make_synthetic_image(seed, visible_box))))
            if len(samples) == EARLY_STOP_IMAGE_COUNT and not _fit_margin_scale(grounder, samples).detects_presence:
                return ModelCalibration()
        grounder = _fit_margin_scale(grounder, samples)
        has_attention = all(sample.attention for sample in samples) and any(sample.pairs for sample in samples)
        if grounder.detects_presence and has_attention:
            grounder = yield from run_in_thread(partial(_fit_position, grounder, samples))
        if grounder.detects_presence and (has_attention or not grounder.backend.has_full_logits):
            grounder = yield from _measure_presence(grounder, samples)
    return grounder.calibration


def _collect_sample(grounder: Grounder, scene: SyntheticImage) -> ModelCoroutine[CalibrationSample]:
    prober, images, present = grounder.prober, [scene.image], list(scene.boxes)
    outputs = yield from gather_results(prober.compute_attention(scene.image, entity) for entity in present)
    attention = {entity: output for entity, output in zip(present, outputs) if output}
    margins = {entity: prober.get_margin(output.logits) for entity, output in attention.items()}
    samples = {entity: AttentionSample.from_attention(attention[entity], scene.boxes[entity]) for entity in attention}
    del outputs, attention

    others = [entity for entity in (*present, *scene.absent) if entity not in margins]
    margins |= zip(
        others, (yield from gather_results(prober.compute_margin(images, e.existence_question) for e in others))
    )
    visibility_margins = yield from gather_results(
        prober.compute_visibility_margin(images, entity) for entity in (present[0], *scene.absent)
    )

    min_margin = max(margins[entity] for entity in scene.absent) + grounder.config.min_margin_spread
    recognized = {entity: box for entity, box in scene.boxes.items() if margins[entity] > min_margin}
    pairs = list(_find_pairs(recognized)) if samples else []  # only the heatmap is compared with these answers
    labels = {
        f"Is the {pair.first.name} {relation} the {pair.second.name}?": label
        for pair in pairs
        for relation, label in zip(RELATIONS[pair.axis], (True, False))
    }
    order_margins = yield from gather_results(prober.compute_margin(images, question) for question in labels)
    order_results = [(margin > 0) == label for margin, label in zip(order_margins, labels.values())]
    return CalibrationSample(scene, margins, visibility_margins, samples, pairs, order_results)


def _find_pairs(boxes: dict[Entity, NormalizedBox]) -> Iterator[OrderedEntityPair]:
    for axis in (0, 1):
        centers = {entity: (box[axis] + box[axis + 2]) / 2 for entity, box in boxes.items()}
        for first, second in combinations(sorted(centers, key=centers.__getitem__), 2):
            if centers[second] - centers[first] > MIN_PAIR_DISTANCE:
                yield OrderedEntityPair(first, second, axis)


def _update_calibration(grounder: Grounder, **fields: Any) -> Grounder:
    return replace(grounder, calibration=ModelCalibration.parse(dict(grounder.calibration) | fields, "calibration"))


def _fit_margin_scale(grounder: Grounder, samples: Sequence[CalibrationSample]) -> Grounder:
    absent = median(sample.margins[entity] for sample in samples for entity in sample.scene.absent)
    present = median(sample.margins[next(iter(sample.scene.boxes))] for sample in samples)
    invisible = median(margin for sample in samples for margin in sample.visibility_margins[1:])
    visible = median(sample.visibility_margins[0] for sample in samples)
    return _update_calibration(
        grounder,
        absent_margin=round(absent, 2),
        present_margin=round(present, 2),
        visibility_margins=(round(invisible, 2), round(visible, 2)),
    )


def _fit_heatmap(grounder: Grounder, samples: Sequence[CalibrationSample]) -> Grounder:
    weights, heads = fit_heads([attention for sample in samples for attention in sample.attention.values()])
    return _update_calibration(grounder, head_weights=weights, localization_heads=heads)


def _fit_position(grounder: Grounder, samples: Sequence[CalibrationSample]) -> Grounder:
    """Fit the heatmap on all samples, and measure its accuracy by two-fold cross-validation."""
    results = []
    for training, held_out in ((samples[::2], samples[1::2]), (samples[1::2], samples[::2])):
        fitted = _fit_heatmap(grounder, training)
        if not fitted.calibration.head_weights:
            return grounder
        for sample in held_out:
            centers = {
                entity: fitted.compute_heatmap(attention.log_attention, attention.boxes, sample.margins[entity]).center
                for entity, attention in sample.attention.items()
            }
            results += [centers[pair.first][pair.axis] < centers[pair.second][pair.axis] for pair in sample.pairs]
    baseline = fmean(result for sample in samples for result in sample.baseline_order_results)
    accuracy = CalibrationAccuracy(baseline=baseline, checked=fmean(results))
    return _update_calibration(_fit_heatmap(grounder, samples), position=accuracy)


def _measure_presence(grounder: Grounder, samples: Sequence[CalibrationSample]) -> ModelCoroutine[Grounder]:
    baseline = fmean(
        (margin > 0) == (entity in sample.scene.boxes)
        for sample in samples
        for entity, margin in sample.margins.items()
    )
    # Assume that the check is perfect. A model that is nearly perfect itself then takes no crops.
    optimistic = _update_calibration(grounder, presence=CalibrationAccuracy(baseline=baseline, checked=1))
    results = []
    for sample in samples:
        estimates = yield from gather_results(
            requery_crop(optimistic, sample.scene.image, entity, margin) for entity, margin in sample.margins.items()
        )
        results += [
            (e.probability > 0.5) == (entity in sample.scene.boxes) for entity, e in zip(sample.margins, estimates)
        ]
    return _update_calibration(grounder, presence=CalibrationAccuracy(baseline=baseline, checked=fmean(results)))
