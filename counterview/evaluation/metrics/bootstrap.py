"""Aggregates metrics, and compares each method with the baseline by a paired bootstrap."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from counterview.core.errors import CounterviewError
from counterview.evaluation.benchmarks.base import Benchmark, SampleCounts
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.metrics.calibration_error import compute_calibration
from counterview.evaluation.runs.schemas import RUN_FORMAT, MethodScores, MetricDifference, ScoreReport

type Tallies = Mapping[str, Sequence[Sequence[SampleCounts]]]  # indexed by method name, then seed, then item
type ImageCounts = dict[str, NDArray[np.float64]]  # each count, summed per image

RESAMPLE_COUNT = 2000
_RESAMPLES_PER_CHUNK = 100


def build_score_report(
    name: str, benchmark: Benchmark, items: Sequence[Item], methods: dict[str, MethodScores], **fields: Any
) -> ScoreReport:
    return ScoreReport(
        format=RUN_FORMAT,
        benchmark=name,
        headline=benchmark.headline,
        percent=benchmark.headline in benchmark.fractions,
        fractions=[metric for metric in next(iter(methods.values())).metrics if metric in benchmark.fractions],
        questions=len(items),
        photos=len({item.image_key for item in items}),
        methods=methods,
        **fields,
    )


def summarize_scores(
    benchmark: Benchmark, items: Sequence[Item], tallies: Tallies, baseline: str
) -> dict[str, MethodScores]:
    """Return each method's scores, overall and per category."""
    weighted_indices = [index for index, item in enumerate(items) for _ in range(benchmark.get_weight(item))]
    scores = _score_subset(benchmark, items, tallies, baseline, weighted_indices)
    for category in dict.fromkeys(name for item in items for name in item.categories):
        indices = [index for index, item in enumerate(items) if category in item.categories]
        for name, category_scores in _score_subset(benchmark, items, tallies, baseline, indices).items():
            scores[name].categories = scores[name].categories | {str(category): category_scores}
    return scores


def iter_changes(
    seed_tallies: Sequence[Sequence[SampleCounts]], baseline_tallies: Sequence[SampleCounts], indices: Iterable[int]
) -> Iterator[tuple[int, int, str]]:
    """Yield (item index, seed index, "fixed" or "broken") for each answer that scores above or below the baseline."""
    for index in indices:
        for seed_index, tallies in enumerate(seed_tallies):
            score, baseline_score = tallies[index].get("right", 0), baseline_tallies[index].get("right", 0)
            if score != baseline_score:
                yield index, seed_index, "fixed" if score > baseline_score else "broken"


def _score_subset(
    benchmark: Benchmark, items: Sequence[Item], tallies: Tallies, baseline: str, indices: Sequence[int]
) -> dict[str, MethodScores]:
    """The bootstrap resamples images, because questions on one image are not independent."""
    image_keys, image_indices = np.unique([items[index].image_key for index in indices], return_inverse=True)
    all_scores, resampled = {}, {}
    for name, seed_tallies in tallies.items():
        seed_counts = [_sum_per_image([seed[index] for index in indices], image_indices) for seed in seed_tallies]
        all_scores[name] = _average_seeds(benchmark, seed_counts, len(indices))
        resampled[name] = np.mean([_resample_metrics(benchmark, counts, len(image_keys)) for counts in seed_counts], 0)
        if calibration := compute_calibration([seed[index] for seed in seed_tallies for index in set(indices)]):
            all_scores[name].calibration = calibration

    for name in tallies.keys() - {baseline}:
        scores = all_scores[name]
        for metric, samples in zip((benchmark.headline, *benchmark.compared), resampled[name] - resampled[baseline]):
            value, baseline_value = scores.metrics[metric], all_scores[baseline].metrics[metric]
            if value is None or baseline_value is None:
                continue
            difference, interval = value - baseline_value, _compute_interval(samples) if len(image_keys) > 1 else None
            if metric == benchmark.headline:
                scores.difference, scores.interval = difference, interval
            else:
                scores.compared = scores.compared | {metric: MetricDifference(difference=difference, interval=interval)}
        if "right" in tallies[name][0][indices[0]]:
            changes = Counter(change for *_, change in iter_changes(tallies[name], tallies[baseline][0], set(indices)))
            scores.fixed, scores.broken = (changes[change] / len(tallies[name]) for change in ("fixed", "broken"))
    return all_scores


def _average_seeds(benchmark: Benchmark, seed_counts: Sequence[ImageCounts], question_count: int) -> MethodScores:
    seed_sums: list[dict[str, Any]] = [{key: column.sum() for key, column in counts.items()} for counts in seed_counts]
    seed_metrics = [benchmark.metrics(defaultdict(float, sums)) for sums in seed_sums]
    values = {name: [metrics[name] for metrics in seed_metrics] for name in seed_metrics[0]}
    if reserved := values.keys() & MethodScores.model_fields.keys():
        raise CounterviewError(f"the metric name {min(reserved)!r} is reserved in scores.json; rename the metric")
    means = {name: _to_finite_float(np.mean(column)) for name, column in values.items()}
    scores = MethodScores.model_validate({**means, "questions": question_count})
    if len(seed_counts) > 1:
        scores.deviation = {name: _to_finite_float(np.std(column, ddof=1)) for name, column in values.items()}
    return scores


def _sum_per_image(tallies: Sequence[SampleCounts], image_indices: NDArray[np.intp]) -> ImageCounts:
    keys = dict.fromkeys(key for counts in tallies for key in counts)
    return {key: np.bincount(image_indices, [counts.get(key, 0) for counts in tallies]).astype(float) for key in keys}


def _resample_metrics(benchmark: Benchmark, counts: ImageCounts, image_count: int) -> NDArray[np.float64]:
    """Return the primary and the compared metrics, with shape (metrics, resamples)."""
    rng = np.random.default_rng(0)  # every method gets the same resamples, which pairs them
    chunks = []
    for _ in range(RESAMPLE_COUNT // _RESAMPLES_PER_CHUNK):
        indices = rng.integers(image_count, size=(_RESAMPLES_PER_CHUNK, image_count))
        sums = {key: column[indices].sum(1) for key, column in counts.items()}
        metrics = benchmark.metrics(defaultdict(lambda: np.zeros(_RESAMPLES_PER_CHUNK), sums))
        chunks.append([metrics[name] for name in (benchmark.headline, *benchmark.compared)])
    return np.concatenate(chunks, axis=1)


def _compute_interval(samples: NDArray[np.float64]) -> list[float | None]:
    with warnings.catch_warnings(action="ignore"):  # NumPy warns if every resample is NaN
        return [_to_finite_float(bound) for bound in np.nanpercentile(samples, [2.5, 97.5])]


def _to_finite_float(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
