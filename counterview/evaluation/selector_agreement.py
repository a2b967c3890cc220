"""The `agreement` workflow, Self-Aug's selector study: agreement, confusion matrix and rationale ratings."""

from collections import Counter
from collections.abc import Sequence
from itertools import batched
from statistics import fmean
from typing import Any

from counterview.agents import OracleSelector, ResponseParseError, SelectorManager, validate_methods
from counterview.augmentations import AUGMENTATIONS
from counterview.core.answer import Selection
from counterview.core.batching import MAX_BATCH_QUESTIONS
from counterview.core.errors import CounterviewError, unwrap_result
from counterview.core.progress import show_progress
from counterview.evaluation.benchmarks.base import split_instruction
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.datasets.table_reader import Row, open_text
from counterview.evaluation.reporting.tables import format_table
from counterview.pipeline import Pipeline
from counterview.pipeline_config import PipelineConfig

LABELS = "labels"


def compare_selectors(
    source: DatasetSource, config: PipelineConfig, reference_name: str | None, oracle_name: str | None
) -> dict[str, Any]:
    """Compare the method's selector with the selector `reference_name`, the oracle, or the file's labels."""
    method = config.get_single_method()
    if method.selector is None:
        raise CounterviewError(f"method {method.name} has no selector")
    oracle = OracleSelector(oracle_name, **config.llm_client_kwargs) if oracle_name else None
    reference_selector = None if reference_name == LABELS else reference_name or oracle
    reference_method = method.model_copy(update={"selector_options": {}})  # the options belong to the first selector
    validate_methods(reference_method, selectors=SelectorManager(reference_selector))
    needs_images = "vacode" in (config.selector or method.selector, reference_selector)
    rows = _read_question_rows(source)
    questions = [split_instruction(row.need("question", "text"))["question"] for row in rows]
    queries = [{"image": source.images(row) if needs_images else (), "question": q} for row, q in zip(rows, questions)]
    labels = [] if reference_selector else [AUGMENTATIONS[row.need("augmentation").lower()].name for row in rows]
    pipeline = config.create_pipeline()
    selections = _run_selector(pipeline, queries)
    if reference_selector:
        references = _run_selector(Pipeline(pipeline, reference_method, reference_selector), queries)
    else:
        references = [Selection(augmentation=label, selector=LABELS) for label in labels]
    return _compute_agreement(selections, references) | _rate_rationales(oracle, questions, selections)


def format_agreement(result: dict[str, Any]) -> str:
    (selector, reference), (row_fractions, column_fractions) = result["selectors"], result["distribution"]
    text = f"{selector} and {reference} agree on {result['agreement']:.1%} of {result['questions']:,} questions.\n"
    if result["rating"] is not None or result["unreadable_ratings"]:
        rating = "–" if result["rating"] is None else f"{result['rating']:.2f}"
        text += (
            f"The oracle rates {selector}'s reasons {rating} out of 10 ({result['unreadable_ratings']} unreadable).\n"
        )
    rows = [[name, *counts.values(), f"{row_fractions[name]:.1%}"] for name, counts in result["confusion"].items()]
    rows.append(["share", *(f"{fraction:.1%}" for fraction in column_fractions.values()), ""])
    return text + "\n" + format_table([f"{selector} ↓  {reference} →", *row_fractions, "share"], rows)


def _read_question_rows(source: DatasetSource) -> list[Row]:
    """Read a table with a `question` column, or a text file with one question per line."""
    if source.path.suffix.lower() == ".txt":
        with open_text(source.path) as file:
            rows = [Row({"question": line}, source.path, number) for number, line in enumerate(file, 1) if line.strip()]
    else:
        rows = list(source.rows())
    if not rows:
        raise CounterviewError(f"{source.path} has no questions")
    return rows


def _run_selector(pipeline: Pipeline, queries: Sequence[dict[str, Any]]) -> list[Selection]:
    selections: list[Selection] = []
    with show_progress("Selecting", len(queries)) as advance:
        for batch in batched(queries, MAX_BATCH_QUESTIONS):
            selections += map(unwrap_result, pipeline.select_many(batch))
            advance(len(batch))
    return selections


def _compute_agreement(selections: Sequence[Selection], references: Sequence[Selection]) -> dict[str, Any]:
    choices = [[selection.augmentation for selection in side] for side in (selections, references)]
    pair_counts, names = Counter(zip(*choices)), sorted({*choices[0], *choices[1]})
    return {
        "selectors": [selections[0].selector, references[0].selector],
        "questions": len(selections),
        "agreement": sum(pair_counts[name, name] for name in names) / len(selections),
        "confusion": {row: {column: pair_counts[row, column] for column in names} for row in names},
        "distribution": [{name: side.count(name) / len(side) for name in names} for side in choices],
    }


def _rate_rationales(
    oracle: OracleSelector | None, questions: Sequence[str], selections: Sequence[Selection]
) -> dict[str, Any]:
    ratings, unparseable_count = [], 0
    for question, selection in zip(questions, selections):
        if oracle and selection.reason:
            try:
                ratings.append(oracle.rate(question, selection))
            except ResponseParseError:
                unparseable_count += 1
    return {"rating": fmean(ratings) if ratings else None, "unreadable_ratings": unparseable_count}
