"""The `eval` workflow: runs methods on a benchmark and compares them with a baseline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from counterview.agents import LLMClient
from counterview.core.errors import make_unknown_name_error
from counterview.evaluation.benchmarks.llm_judged import LLMJudgedBenchmark
from counterview.evaluation.datasets.loader import Dataset
from counterview.evaluation.metrics.bootstrap import Tallies, build_score_report, summarize_scores
from counterview.evaluation.metrics.yes_bias import apply_yes_bias
from counterview.evaluation.reporting.answer_diff import write_changes
from counterview.evaluation.reporting.plots import write_plots
from counterview.evaluation.reporting.tables import format_score_report
from counterview.evaluation.runs.conditions import GREEDY, SAMPLED, YES_BIAS, EvalCondition
from counterview.evaluation.runs.ray_executor import RayConfig
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.runner import EvalRunner
from counterview.evaluation.runs.schemas import MethodScores
from counterview.evaluation.scoring.llm_judge import judge_responses
from counterview.pipeline_config import PipelineConfig


def run_evaluation(
    dataset: Dataset,
    config: PipelineConfig,
    conditions: Sequence[EvalCondition],
    output_directory: Path,
    *,
    baseline: str = GREEDY,
    add_yes_bias: bool = False,
    judge_name: str | None = None,
    timing_question_count: int = 0,
    ray_config: RayConfig | None = None,
) -> str | None:
    """Write the answers and scores, and return the tables, or None if the benchmark needs `judge_name`."""
    benchmark, items = dataset.benchmark, dataset.items
    if baseline not in (names := dict.fromkeys(condition.name for condition in conditions)):
        raise make_unknown_name_error("baseline", baseline, names)
    judge = LLMClient(judge_name, **config.llm_client_kwargs) if judge_name else None
    with RunDirectory(output_directory).acquire_lock() as directory:
        runner = EvalRunner(directory, config, items, conditions, {"command": "eval", **dataset.get_metadata()})
        runner.generate_answers(ray_config)
        latencies = runner.measure_latency(timing_question_count)
        responses: dict[str, list[list[Any]]] = runner.read_responses()
        if add_yes_bias and any(item.kind == "yes-no" for item in items):
            margins = runner.read_column(lambda record: record.yes_margin)[GREEDY][-1]
            responses[YES_BIAS] = [apply_yes_bias(items, responses[GREEDY][0], margins)]
        if isinstance(benchmark, LLMJudgedBenchmark):
            if judge is None:
                return None
            pairs = [pair for seeds in responses.values() for texts in seeds for pair in zip(items, texts)]
            ratings = iter(judge_responses(judge, benchmark, pairs, output_directory / "judgements.jsonl"))
            responses = {name: [[next(ratings) for _ in items] for _ in seeds] for name, seeds in responses.items()}

        tallies = {name: [benchmark.tally(items, texts) for texts in seeds] for name, seeds in responses.items()}
        _add_confidences(tallies, runner)
        methods = summarize_scores(benchmark, items, tallies, baseline)
        _add_relative_scores(methods, benchmark.headline, latencies)
        fields = {"baseline": baseline, "lower_is_better": benchmark.lower_is_better, "judge": judge and judge.name}
        report = build_score_report(dataset.name, benchmark, items, methods, notes=dataset.get_notes(), **fields)
        directory.write_scores(report, markdown := format_score_report(report))
        write_plots(report, output_directory)
        if not isinstance(benchmark, LLMJudgedBenchmark):
            write_changes(output_directory, dataset, runner.conditions, responses, tallies, baseline)
        return markdown


def _add_confidences(tallies: Tallies, runner: EvalRunner) -> None:
    for name, seed_confidences in runner.read_column(lambda record: record.confidence).items():
        for seed_tallies, confidences in zip(tallies[name], seed_confidences):
            for counts, confidence in zip(seed_tallies, confidences):
                if confidence is not None:
                    counts["confidence"] = confidence


def _add_relative_scores(methods: dict[str, MethodScores], metric: str, latencies: dict[str, float]) -> None:
    sampled_value = methods[SAMPLED].metrics[metric] if SAMPLED in methods else None
    for name, scores in methods.items():
        if name in latencies:
            scores.seconds_per_question, scores.cost = latencies[name], latencies[name] / latencies[GREEDY]
        if sampled_value and name != SAMPLED and scores.metrics[metric] is not None:
            scores.gain_over_sampled = scores.metrics[metric] / sampled_value - 1
