"""The `batch` workflow: answers a table of questions, or one question for each image in a directory."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.core.file_io import open_atomic_path
from counterview.core.method import Method
from counterview.core.progress import print_notice
from counterview.core.query import Query, SamplingParams
from counterview.evaluation.datasets.image_directory import list_images
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.loader import hash_items
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.datasets.table_reader import Row
from counterview.evaluation.datasets.table_writer import OUTPUT_SUFFIXES, write_rows
from counterview.evaluation.field_columns import get_field_cells, list_field_columns
from counterview.evaluation.runs.conditions import EvalCondition
from counterview.evaluation.runs.ray_executor import RayConfig
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.runner import EvalRunner
from counterview.evaluation.runs.schemas import AnswerRecord
from counterview.pipeline_config import PipelineConfig

QUESTION_COLUMNS = ("question", "text", "prompt")
ANSWER_COLUMNS = ("answer", "augmentation", "finish_reason", "error", "explanation", "kind", "confidence", "checks")
CHECK_COLUMNS = ("doubted", "checks", "error")


def run_batch(
    source: DatasetSource,
    question: str | None,
    config: PipelineConfig,
    sampling: SamplingParams,
    output_path: Path,
    ray_config: RayConfig | None = None,
    check_column: str | None = None,
    query_options: Mapping[str, Any] | None = None,
) -> tuple[int, int]:
    """Write each input row with its answer or error, and return the row count and the failure count.

    With a `response_format` in `query_options`, each field has a column, and another for its confidence.
    With `check_column`, that column's text is checked against the row's image instead.
    The run directory is next to `output_path`, so the same command resumes.
    """
    if check_column and (question or source.path.is_dir()):
        raise CounterviewError("--check requires a table with that column, and excludes --question")
    if check_column and "response_format" in (query_options or {}):
        raise CounterviewError("--check excludes --schema")
    directory = RunDirectory(output_path.with_name(f"{output_path.name}.run"))
    if output_path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise make_unknown_name_error("output type", output_path.name, OUTPUT_SUFFIXES)
    _validate_output_file(directory, output_path)
    iter_rows = _make_row_reader(source, excluded=[output_path, directory.path])
    text_columns = [check_column.strip().lower()] if check_column else QUESTION_COLUMNS
    items, errors, input_columns = _parse_rows(source, iter_rows(), question, text_columns)
    method = Method() if check_column else config.get_single_method()
    condition = (
        EvalCondition("check", method, is_check_only=True)
        if check_column
        else EvalCondition(method.name, method, sampling, options=query_options or {})
    )
    query = Query.parse({"image": None, "question": "?", **condition.options})
    with directory.acquire_lock():
        # An item's id is a hash of its content, so a rerun answers only the edited and added rows.
        unique_items = list({item.id: item for item in items.values()}.values())
        metadata = {"command": "batch", "method": condition.name, "seed": condition.sampling.seed}
        EvalRunner(directory, config, unique_items, [condition], metadata).generate_answers(
            ray_config, record_errors=True
        )
        cells_by_id = {record.id: _get_result_cells(record, query) for record in directory.answers}
        results = {number: cells_by_id[item.id] for number, item in items.items()} | errors
        result_keys: list[Hashable] = list(CHECK_COLUMNS if check_column else ANSWER_COLUMNS)
        if query.response_format:
            result_keys += ["doubted", *list_field_columns(query.response_format, results.values())]
        result_columns: dict[Any, str] = {}
        for key in result_keys:
            result_columns[key] = _make_unique_column_name(str(key), [*input_columns, *result_columns.values()])
        columns = [*input_columns, *result_columns.values()]
        rows = (
            row.cells | {column: results[row.number].get(key) for key, column in result_columns.items()}
            for row in iter_rows()
        )
        # A table's own cells are copied verbatim. For a directory, the file names are our output too.
        escaped_columns = result_columns.values() if source.path.is_file() else columns
        with open_atomic_path(output_path) as temporary_path:
            write_rows(temporary_path, output_path.suffix.lower(), columns, rows, escaped_columns)
            _validate_output_file(directory, output_path)  # it may have been edited during the run
            directory.update_manifest(outputs=[*directory.read_manifest().outputs, _hash_file(temporary_path)])
    return len(results), sum("error" in result for result in results.values())


def _validate_output_file(directory: RunDirectory, path: Path) -> None:
    if path.exists() and _hash_file(path) not in directory.read_manifest().outputs:
        raise CounterviewError(f"{path} is not from this run, or was edited since; move it, or choose another --out")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _make_row_reader(source: DatasetSource, excluded: list[Path]) -> Callable[[], Iterable[Row]]:
    """Each call returns the same rows. A table is reread, because its embedded images may exceed memory."""
    if source.path.is_file():
        initial_hash = _hash_file(source.path)

        def iter_table_rows() -> Iterable[Row]:
            if _hash_file(source.path) != initial_hash:
                raise CounterviewError(f"{source.path} was edited during the run; rerun to resume with stored answers")
            return source.rows()

        return iter_table_rows
    images, skipped = list_images(source.path, excluded)
    if skipped:
        names = ", ".join(map(str, skipped[:10])) + (", …" if len(skipped) > 10 else "")
        print_notice(f"Skipped {len(skipped):,} hidden, unreadable or non-image entries in {source.path}: {names}")
    return lambda: (Row({"image": str(path)}, source.path, number) for number, path in enumerate(images, 1))


def _parse_rows(
    source: DatasetSource, rows: Iterable[Row], question: str | None, text_columns: Sequence[str]
) -> tuple[dict[int, Item], dict[int, dict[str, Any]], list[str]]:
    """Return the valid rows' items and the invalid rows' result cells, both by row number, and the column names."""
    if source.path.is_dir() and not question:
        raise CounterviewError(f"{source.path} is a directory; pass --question to ask it of each image")
    items, errors, columns = {}, {}, dict[str, None]()
    for row in rows:
        columns |= dict.fromkeys(row.cells)
        try:
            item = Item("", source.images(row), question or row.need(*text_columns))
            Query.parse({"image": item.images, "question": item.question})
            items[row.number] = replace(item, id=hash_items([item]))
        except CounterviewError as error:
            errors[row.number] = {"error": str(error)}
    if not items:
        raise CounterviewError(errors[min(errors)]["error"] if errors else f"{source.path} has no rows or images")
    return items, errors, list(columns)


def _make_unique_column_name(name: str, input_columns: Sequence[str]) -> str:
    while any(name.strip().lower() == column.strip().lower() for column in input_columns):
        name = f"counterview_{name}"
    return name


def _get_result_cells(record: AnswerRecord, query: Query) -> dict[Any, Any]:
    cells: dict[Any, Any] = record.to_dict()
    cells.setdefault("augmentation", (record.selection or {}).get("augmentation"))  # format 1 stores only `selection`
    failed = [check for check in record.checks if not check["passed"]]
    narrowest = [check for check in failed if check.get("kind") != "sentence"] or failed
    failed_mentions = dict.fromkeys(check.get("claim") or check["text"] for check in narrowest)
    cells |= {"answer": cells.get("text"), "doubted": ", ".join(failed_mentions)}
    if query.response_format and not record.error:
        cells |= get_field_cells(record.text, cells.get("field_confidence", {}), query.min_confidence)
    return cells
