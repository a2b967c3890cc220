"""Formats scores as Markdown tables."""

import re
from collections.abc import Collection, Iterable, Sequence

from tabulate import tabulate

from counterview.evaluation.runs.schemas import MethodScores, MetricDifference, ScoreReport

_OPTIONAL_COLUMNS = {  # by field of `MethodScores`: the header and the format
    "fixed": ("fixed", "{:.5g}"),
    "broken": ("broken", "{:.5g}"),
    "cost": ("time", "{:.2f}×"),
    "gain_over_sampled": ("over sampled", "{:+.1%}"),
}


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells may contain user text, so each is collapsed to one line, with pipes and HTML escaped."""
    header, *cells = [[re.sub(r"[\\|<]", r"\\\g<0>", " ".join(str(c).split())) for c in row] for row in [header, *rows]]
    alignments = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(cells, header, tablefmt="pipe", colalign=alignments, disable_numparse=True) + "\n"


def get_baseline_label(report: ScoreReport) -> str:
    return "greedy" if report.baseline == "plain" else report.baseline


def format_metric(scores: MethodScores, metric: str, fractions: Collection[str]) -> str:
    """Format the mean, and the standard deviation over seeds if there is one."""
    if (value := scores.metrics[metric]) is None:
        return "–"
    numbers = [number for number in (value, scores.deviation.get(metric)) if number is not None]
    return " ± ".join(_format_number(number, metric in fractions) for number in numbers)


def format_difference(comparison: MetricDifference | None, is_fraction: bool) -> str:
    if comparison is None or comparison.difference is None:
        return ""
    bounds = [_format_number(bound, is_fraction, "+") for bound in comparison.interval or () if bound is not None]
    return _format_number(comparison.difference, is_fraction, "+") + (f" [{', '.join(bounds)}]" if bounds else "")


def format_category_table(report: ScoreReport, categories: Sequence[str]) -> str:
    """Format the primary metric and its difference from the baseline, with one column per category."""

    def format_cell(scores: MethodScores) -> str:
        difference = format_difference(scores, report.headline in report.fractions)
        return f"{format_metric(scores, report.headline, report.fractions)} {difference}"

    baseline = next(iter(report.methods.values()))
    header = ["method", *(f"{category} ({baseline.categories[category].questions})" for category in categories)]
    rows = [[name, *(format_cell(scores.categories[c]) for c in categories)] for name, scores in report.methods.items()]
    return format_table(header, rows)


def format_score_report(report: ScoreReport) -> str:
    caption = f"{report.benchmark}: {report.questions:,} questions on {report.photos:,} images."
    caption += f" In %: {', '.join(report.fractions)}." if report.fractions else ""
    sections = [f"{caption}\n", _format_overall_table(report)]
    if categories := next(iter(report.methods.values())).categories:
        sections.append(format_category_table(report, list(categories)))
    if calibration_rows := [
        [
            name,
            c.answers,
            f"{c.error:.3f}",
            f"{c.auroc:.3f}" if c.auroc is not None else "–",
            _format_number(c.accuracy, True),
            _format_number(c.surer_half, True),
        ]
        for name, scores in report.methods.items()
        if (c := scores.calibration)
    ]:
        header = ["method", "with a confidence", "calibration error", "AUROC", "right", "of the surer half"]
        sections.append(format_table(header, calibration_rows))
    return "\n".join([*sections, *(f"{note}\n" for note in report.notes)])


def format_summary(reports: Sequence[ScoreReport]) -> str:
    """Format Self-Aug's Avg. Δ: each method's relative gain over sampled `plain`, averaged over benchmarks."""
    rows = []
    for name in reports[0].methods:
        if not all(name in report.methods for report in reports):
            continue
        cells = [format_metric(report.methods[name], report.headline, report.fractions) for report in reports]
        gains = [
            -gain if report.lower_is_better else gain
            for report in reports
            if (gain := report.methods[name].gain_over_sampled) is not None
        ]
        rows.append([name, *cells, f"{sum(gains) / len(gains):+.2%}" if len(gains) == len(reports) else ""])
    return format_table(["method", *(f"{report.benchmark} {report.headline}" for report in reports), "Avg. Δ"], rows)


def _format_overall_table(report: ScoreReport) -> str:
    all_scores, fractions = report.methods.values(), report.fractions
    secondary_metrics = [metric for metric in next(iter(all_scores)).metrics if metric != report.headline]
    optional_columns = {
        key: column for key, column in _OPTIONAL_COLUMNS.items() if any(getattr(s, key) is not None for s in all_scores)
    }
    rows = []
    for name, scores in report.methods.items():
        row = [name, format_metric(scores, report.headline, fractions)]
        row.append(format_difference(scores, report.headline in fractions))
        for metric in secondary_metrics:
            difference = format_difference(scores.compared.get(metric), metric in fractions)
            row.append(f"{format_metric(scores, metric, fractions)} {difference}")
        for key, (_, template) in optional_columns.items():
            row.append("" if (value := getattr(scores, key)) is None else template.format(value))
        rows.append(row)
    optional_headers = [title for title, _ in optional_columns.values()]
    difference_header = f"over {get_baseline_label(report)} [95%]"
    return format_table(["method", report.headline, difference_header, *secondary_metrics, *optional_headers], rows)


def _format_number(value: float, is_fraction: bool, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}" if is_fraction else f"{value:{sign}.2f}"
