"""The `tune` workflow: random search on the validation split, with results on the test split."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from counterview.agents import resolve_fusion_config
from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.core.method import FusionConfig, Method
from counterview.core.presets import save_method
from counterview.core.progress import print_notice, show_progress
from counterview.core.query import SamplingParams
from counterview.decoders import LogitsFusion
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.loader import Dataset
from counterview.evaluation.metrics.bootstrap import build_score_report, summarize_scores
from counterview.evaluation.reporting.tables import format_score_report
from counterview.evaluation.runs.conditions import GREEDY, EvalCondition
from counterview.evaluation.runs.jsonl_log import JsonlLog
from counterview.evaluation.runs.migration import hash_condition_spec, migrate_logits_record
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.runner import EvalRunner
from counterview.evaluation.runs.schemas import LogitsRecord
from counterview.evaluation.tuning.logit_cache import LogitsBatch, batch_records_by_choice, build_logits_record
from counterview.pipeline_config import PipelineConfig

SEARCH_RANGES = {  # sampled log-uniformly
    "alpha": (0.05, 16.0),
    "beta": (0.005, 1.0),
    "delta": (0.2, 1.5),
    "gamma": (-4.0, -0.05),
    "tau1": (0.5, 4.0),
    "tau2": (0.05, 5.0),
    "lambda": (0.001, 0.2),
    "gate": (0.1, 1.0),
}
MIN_PARSEABLE_FRACTION = 0.5  # of the greedy first tokens
MIN_VALIDATION_QUESTIONS = 20  # per fusion config; with fewer, it keeps its hyperparameters


def tune_method(
    dataset: Dataset,
    config: PipelineConfig,
    output_directory: Path,
    sampling: SamplingParams,
    trial_count: int = 1000,
    guarded_categories: Sequence[str] = (),
) -> str:
    """Write `method.toml` and return the tables. Accuracy on `guarded_categories` must not fall below greedy's."""
    _validate_items(dataset.items, guarded_categories)
    validation_items = [item for item in dataset.items if item.split == "validation"]
    test_items = [item for item in dataset.items if item.split == "test"]
    method = config.get_single_method()
    metadata = {"command": "tune", "method": method.name, **dataset.get_metadata()}
    with RunDirectory(output_directory).acquire_lock() as directory:
        runner = EvalRunner(directory, config, test_items, [EvalCondition(method.name, method)], metadata)
        method = runner.conditions[0].method  # the stored definition, if the preset has changed
        records = _collect_logits(runner, validation_items, output_directory / "logits.jsonl")
        is_guarded = torch.tensor([bool(set(guarded_categories) & set(item.categories)) for item in validation_items])
        settings = _fit_method(method, records, is_guarded, trial_count)
        if not settings:
            message = (
                f"{method.name} has no hyperparameters that {MIN_VALIDATION_QUESTIONS} or more validation questions use"
            )
            if not method.checks:
                raise CounterviewError(message)
            print_notice(f"{message}. Its checks are calibrated to the model automatically.")
        if config.selector:  # the hyperparameters are fitted to this selector's choices
            settings["selector"] = config.selector
        tuned = method.with_settings(settings | {"name": f"{method.name}-tuned"})
        save_method(tuned, output_directory / "method.toml")

        # The report scores complete answers. Their stored names include a hash, since a rerun may tune differently.
        conditions = [EvalCondition(m.name, m, sampling) for m in (Method(name=GREEDY), method, tuned)]
        runner.set_conditions([replace(c, name=f"{c.name} {hash_condition_spec(c.dump_spec())}") for c in conditions])
        runner.generate_answers()
        tallies = {
            condition.name: [dataset.benchmark.tally(test_items, responses)]
            for condition, (responses,) in zip(conditions, runner.read_responses().values())
        }
        methods = summarize_scores(dataset.benchmark, test_items, tallies, GREEDY)
        report = build_score_report(f"{dataset.name}, test part", dataset.benchmark, test_items, methods)
        directory.write_scores(report, markdown := format_score_report(report))
    return markdown


def _validate_items(items: Sequence[Item], guarded_categories: Sequence[str]) -> None:
    if any(item.kind == "open" for item in items):
        raise CounterviewError(
            "tune scores the first token, so it requires yes/no, multiple-choice or one-word answers"
        )
    if len({item.split for item in items}) < 2:
        raise CounterviewError("the dataset has too few images for a validation and a test split")
    categories = dict.fromkeys(name for item in items for name in item.categories)
    for category in guarded_categories:
        if category not in categories:
            raise make_unknown_name_error("category", category, categories)


def _collect_logits(runner: EvalRunner, items: Sequence[Item], log_path: Path) -> list[LogitsRecord]:
    """Compute the missing records. A format 1 record lacks `summary`, so `sat` and `m3id` recompute it."""
    (condition,), log = runner.conditions, JsonlLog(log_path, LogitsRecord)
    fusion_configs = (condition.method, *condition.method.choices.values())
    needs_summary = any(config.candidates == "sat" or config.score == "m3id" for config in fusion_configs)
    stored_ids = {record.id for record in log if record.summary or not needs_summary}
    if pending := [item for item in items if item.id not in stored_ids]:
        pipeline = runner.worker.pipeline
        with show_progress("Storing logits", len(items), len(items) - len(pending)) as advance:
            for batch in runner.make_batches(pending):
                for item, result in zip(batch, pipeline.compute_first_logits(map(condition.build_query, batch))):
                    if isinstance(result, Exception):
                        raise CounterviewError(f"{item.location}: {result}") from result
                    log.append([build_logits_record(item, *result, pipeline.backend.get_token_text)])
                advance(len(batch))
    record_by_id = {record.id: migrate_logits_record(record) for record in log}
    return [record_by_id[item.id] for item in items]


def _fit_method(
    method: Method, records: Sequence[LogitsRecord], is_guarded: Tensor, trial_count: int
) -> dict[str, Any]:
    """Return settings for `Method.with_settings`, fitted per choice, or once if the method has no `choices`."""
    batches_by_choice: dict[str | None, list[LogitsBatch]] = defaultdict(list)
    for choice, batches in batch_records_by_choice(records).items():
        batches_by_choice[choice if method.choices else None] += batches
    settings: dict[str, Any] = {}
    for choice, batches in batches_by_choice.items():
        config = resolve_fusion_config(method, choice) if choice or not method.choices else FusionConfig()
        current = {
            key: value
            for key, value in LogitsFusion(config, method.params).hyperparameters.items()
            if key in SEARCH_RANGES
        }
        if not current or sum(len(batch.item_indices) for batch in batches) < MIN_VALIDATION_QUESTIONS:
            continue
        if (fraction := fmean(record.readable for record in records)) < MIN_PARSEABLE_FRACTION:
            raise CounterviewError(
                f"tune scores the first token, but only {fraction:.0%} of the responses start with an answer; "
                "end the questions with an instruction to answer with one word or letter"
            )
        rng = random.Random(0)
        trials = [{key: _sample_log_uniform(rng, *SEARCH_RANGES[key]) for key in current} for _ in range(trial_count)]
        best = _select_best_trial([current, *trials], config, method, batches, is_guarded)
        settings |= {f"choices.{choice}.{key}" if choice else key: value for key, value in best.items()}
    return settings


def _select_best_trial(
    trials: list[dict[str, float]],
    config: FusionConfig,
    method: Method,
    batches: Sequence[LogitsBatch],
    is_guarded: Tensor,
) -> dict[str, float]:
    """Rank by the loss on guarded items, then accuracy. Ties go to `trials[0]`, then to a larger, cheaper `beta`."""
    is_guarded = is_guarded[torch.cat([batch.item_indices for batch in batches])]
    greedy = torch.cat([batch.compute_correctness(LogitsFusion(FusionConfig())) for batch in batches])

    def score_trial(trial: dict[str, float]) -> tuple[float, ...]:
        updates = {key.replace("lambda", "lambda_"): value for key, value in trial.items()}
        fusion = LogitsFusion(config.model_copy(update=updates), method.params)
        gains = torch.cat([batch.compute_correctness(fusion) for batch in batches]).int() - greedy.int()
        return min(0, int(gains[is_guarded].sum())), int(gains.sum()), trial is trials[0], trial.get("beta", 0)

    return max(trials, key=score_trial)


def _sample_log_uniform(rng: random.Random, low: float, high: float) -> float:
    """The result has two significant digits."""
    return float(f"{low * math.exp(rng.random() * math.log(high / low)):.2g}")
