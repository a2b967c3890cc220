"""The `calibrate` workflow: fits a method's confidence to labeled questions, and finds an abstention threshold."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from counterview.core.confidence_config import LinearMap, apply_linear_map, get_log_odds, sigmoid
from counterview.core.errors import CounterviewError
from counterview.core.presets import save_method
from counterview.evaluation.datasets.loader import Dataset
from counterview.evaluation.metrics.calibration_error import compute_calibration, compute_coverage_curve
from counterview.evaluation.reporting.tables import format_table
from counterview.evaluation.runs.conditions import EvalCondition
from counterview.evaluation.runs.ray_executor import RayConfig
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.runner import EvalRunner
from counterview.pipeline_config import PipelineConfig

type Sample = tuple[float, float]  # an answer's confidence, and its score from 0 to 1

MIN_ANSWERS_PER_SPLIT = 20
MIN_ANSWERS_ABOVE_THRESHOLD = 10
RIDGE_PENALTY = 1.0  # toward the identity map, which keeps the fit finite on separable data
NEWTON_STEP_COUNT = 200


def run_calibration(
    dataset: Dataset,
    config: PipelineConfig,
    condition: EvalCondition,
    target_accuracy: float,
    output_directory: Path,
    ray_config: RayConfig | None = None,
) -> str:
    """Fit on the validation images, write `method.toml`, and return a report on the test images."""
    items, method = dataset.items, condition.method
    _validate_split_sizes([sum(item.split == split for item in items) for split in ("validation", "test")])
    with RunDirectory(output_directory).acquire_lock() as directory:
        metadata = {"command": "calibrate", "method": condition.name, **dataset.get_metadata()}
        runner = EvalRunner(directory, config, items, [condition], metadata)
        runner.generate_answers(ray_config)
        [confidences] = runner.read_column(lambda record: record.confidence)[condition.name]
        tallies = dataset.benchmark.tally(items, runner.read_responses()[condition.name][0])
        validation, test = (
            [
                (confidence, float(counts["right"]))
                for item, confidence, counts in zip(items, confidences, tallies)
                if item.split == split and confidence is not None and "right" in counts
            ]
            for split in ("validation", "test")
        )
        _validate_split_sizes([len(validation), len(test)])
        weights = fit_platt_scaling(validation)
        slope, intercept = method.confidence.calibration  # the confidences already went through this map
        combined = round(weights[0] * slope, 4), round(apply_linear_map(weights, intercept), 4)
        path = output_directory / "method.toml"
        save_method(
            method.with_settings({"name": f"{method.name}-calibrated", "confidence.calibration": combined}), path
        )

    threshold = find_threshold(_apply_scaling(weights, validation), target_accuracy)
    table = _format_errors({"before": test, "after": (scaled := _apply_scaling(weights, test))})
    summary = f"Fitted on {len(validation):,} answers, and measured on {len(test):,} about other images."
    return f"{summary}\n\n{table}\n{_describe_threshold(threshold, target_accuracy, scaled)}\nUse --method {path}\n"


def fit_platt_scaling(samples: Sequence[Sample]) -> LinearMap:
    """Return the slope and the intercept of a logistic regression on the confidences' log-odds."""
    features = np.array([(get_log_odds(confidence), 1.0) for confidence, _ in samples])
    scores, identity = np.array([score for _, score in samples]), np.array([1.0, 0.0])
    curvature_bound = features.T @ features / 4 + RIDGE_PENALTY * np.eye(2)  # with it, no step overshoots
    weights: NDArray[np.float64] = identity
    for _ in range(NEWTON_STEP_COUNT):
        errors = np.array(list(map(sigmoid, features @ weights))) - scores
        weights = weights - np.linalg.solve(curvature_bound, features.T @ errors + RIDGE_PENALTY * (weights - identity))
    return float(weights[0]), float(weights[1])


def find_threshold(samples: Sequence[Sample], target_accuracy: float) -> float | None:
    """Return the lowest confidence above which the answers reach `target_accuracy`, or None if there is none."""
    points = compute_coverage_curve(samples)
    eligible = [point for point in points if round(point.coverage * len(samples)) >= MIN_ANSWERS_ABOVE_THRESHOLD]
    return min((point.threshold for point in eligible if point.accuracy >= target_accuracy), default=None)


def _apply_scaling(weights: LinearMap, samples: Sequence[Sample]) -> list[Sample]:
    return [(sigmoid(apply_linear_map(weights, get_log_odds(confidence))), score) for confidence, score in samples]


def _validate_split_sizes(counts: Sequence[int]) -> None:
    if min(counts) < MIN_ANSWERS_PER_SPLIT:
        raise CounterviewError(
            f"calibrate needs {MIN_ANSWERS_PER_SPLIT} scored answers with a confidence in each half of the images, "
            f"but the halves have {counts[0]} and {counts[1]}; add questions on more images"
        )


def _format_errors(samples_by_name: dict[str, list[Sample]]) -> str:
    rows = []
    for name, samples in samples_by_name.items():
        scores = compute_calibration([{"confidence": confidence, "right": score} for confidence, score in samples])
        assert scores
        rows.append([name, f"{scores.error:.3f}", "–" if scores.auroc is None else f"{scores.auroc:.3f}"])
    return format_table(["", "calibration error", "AUROC"], rows)


def _describe_threshold(threshold: float | None, target_accuracy: float, samples: Sequence[Sample]) -> str:
    if threshold is None:
        return f"No threshold reaches {target_accuracy:.0%} accuracy. Lower --target-accuracy, or use a stronger model."
    kept = [score for confidence, score in samples if confidence >= round(threshold, 3)]
    outcome = f", and {np.mean(kept):.1%} of those are correct" if kept else ""
    return (
        f"For {target_accuracy:.0%} accuracy, use --min-confidence {threshold:.3f}. "
        f"It answers {len(kept) / len(samples):.1%} of the measured questions{outcome}."
    )
