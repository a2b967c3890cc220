"""Plots a run's scores."""

from pathlib import Path

from matplotlib.figure import Figure

from counterview.core.file_io import open_atomic_path
from counterview.evaluation.reporting.tables import get_baseline_label
from counterview.evaluation.runs.schemas import ScoreReport


def plot_differences(report: ScoreReport) -> Figure:
    """Plot each method's difference from the baseline, with its confidence interval."""
    scale, unit = (100, " (percentage points)") if report.headline in report.fractions else (1, "")
    figure = Figure(figsize=(6.5, 1.2 + 0.3 * len(report.methods)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="gray", linewidth=1)
    for row, scores in enumerate(report.methods.values()):
        bounds = [scale * bound for bound in scores.interval or () if bound is not None]
        axes.plot(bounds, [row] * len(bounds), color="C0")
        axes.plot(scale * (scores.difference or 0), row, "o", color="C0")
    axes.set_yticks(range(len(report.methods)), list(report.methods), parse_math=False)
    axes.set_ylim(len(report.methods) - 0.5, -0.5)
    axes.set_xlabel(
        f"{report.headline}: difference from {get_baseline_label(report)}{unit}, with 95% interval", parse_math=False
    )
    axes.set_title(report.benchmark)
    return figure


def plot_calibration(report: ScoreReport) -> Figure | None:
    """Plot a reliability diagram, or return None if no answer has a confidence."""
    calibrations = {name: scores.calibration for name, scores in report.methods.items() if scores.calibration}
    if not calibrations:
        return None
    figure = Figure(figsize=(4.8, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="gray", linewidth=1)
    for name, calibration in calibrations.items():
        confidences, accuracies = ([bin_[key] for bin_ in calibration.bins] for key in ("confidence", "accuracy"))
        sizes = [8 + 300 * bin_["answers"] / calibration.answers for bin_ in calibration.bins]
        (line,) = axes.plot(confidences, accuracies, label=f"{name}: error {calibration.error:.3f}".replace("$", "\\$"))
        axes.scatter(confidences, accuracies, sizes, color=line.get_color())
    axes.set(xlabel="confidence (marker area shows the answer count)", ylabel="accuracy", title=report.benchmark)
    axes.legend(loc="upper left")
    return figure


def plot_coverage(report: ScoreReport) -> Figure | None:
    """Plot accuracy against the fraction of questions answered, or return None if no answer has a confidence."""
    calibrations = {name: scores.calibration for name, scores in report.methods.items() if scores.calibration}
    if not calibrations:
        return None
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, calibration in calibrations.items():
        axes.plot(*zip(*calibration.coverage), label=name.replace("$", "\\$"))
    axes.set(xlabel="coverage: the fraction answered, most confident first", ylabel="accuracy", xlim=(0, 1))
    axes.set_title(report.benchmark)
    axes.legend()
    return figure


def write_plots(report: ScoreReport, output_directory: Path) -> None:
    plots = {"scores.png": plot_differences, "calibration.png": plot_calibration, "coverage.png": plot_coverage}
    for file_name, plot in plots.items():
        if (figure := plot(report)) is None:
            (output_directory / file_name).unlink(missing_ok=True)
        else:
            with open_atomic_path(output_directory / file_name) as temporary_path:
                figure.savefig(temporary_path, format="png", dpi=130)
