"""How well confidences predict correctness: calibration error, AUROC, and accuracy against coverage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from counterview.evaluation.benchmarks.base import SampleCounts
from counterview.evaluation.runs.schemas import CalibrationScores

BIN_COUNT = 10  # of equal width
MAX_STORED_CURVE_POINTS = 100


class CoveragePoint(NamedTuple):
    threshold: float
    coverage: float  # the fraction of answers whose confidence reaches the threshold
    accuracy: float  # of those answers


def compute_calibration(tallies: Sequence[SampleCounts]) -> CalibrationScores | None:
    """Score the answers that have a confidence, or return None if none has."""
    pairs = [(counts["confidence"], counts["right"]) for counts in tallies if {"confidence", "right"} <= counts.keys()]
    if not pairs:
        return None
    confidence, correct = np.array(pairs, float).T
    bin_indices = np.minimum((confidence * BIN_COUNT).astype(int), BIN_COUNT - 1)
    bins = [
        {"answers": int(m.sum()), "confidence": float(confidence[m].mean()), "accuracy": float(correct[m].mean())}
        for m in (bin_indices == index for index in np.unique(bin_indices))
    ]
    # Answers tied at the median fill the rest of the top half at their mean accuracy, so order has no effect.
    median, half_count = np.sort(confidence)[(len(pairs) - 1) // 2], len(pairs) / 2
    above, tied = correct[confidence > median], correct[confidence == median]
    curve = compute_coverage_curve(pairs)
    return CalibrationScores(
        answers=len(pairs),
        accuracy=float(correct.mean()),
        error=sum(bin_["answers"] * abs(bin_["confidence"] - bin_["accuracy"]) for bin_ in bins) / len(pairs),
        surer_half=float((above.sum() + (half_count - len(above)) * tied.mean()) / half_count),
        bins=bins,
        auroc=compute_auroc(pairs),
        coverage=[[p.coverage, p.accuracy] for p in curve[::-1][:: 1 + len(curve) // MAX_STORED_CURVE_POINTS][::-1]],
    )


def compute_coverage_curve(pairs: Sequence[tuple[float, float]]) -> list[CoveragePoint]:
    """Return a point for each distinct confidence in (confidence, score) pairs, from the highest down."""
    counts, sums, thresholds = _group_by_confidence(pairs)
    counts, sums = counts[::-1].cumsum(), sums[::-1].cumsum()
    return [CoveragePoint(*map(float, row)) for row in zip(thresholds[::-1], counts / len(pairs), sums / counts)]


def compute_auroc(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Return the probability that a correct answer has a higher confidence than a wrong one. A tie counts half."""
    counts, positives, _ = _group_by_confidence(pairs)
    negatives = counts - positives
    pair_count = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pair_count) if pair_count else None


def _group_by_confidence(pairs: Sequence[tuple[float, float]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the answer count, the summed score and the value of each distinct confidence, in ascending order."""
    confidence, scores = np.array(pairs, float).T
    values, indices, counts = np.unique(confidence, return_inverse=True, return_counts=True)
    return counts, np.bincount(indices, scores), values
