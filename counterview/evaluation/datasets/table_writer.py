"""Writes rows as CSV, TSV, JSON Lines or Parquet."""

import base64
import csv
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_NUMBER = re.compile(r"[+-]?[\d.,]*(e[+-]?\d+)?%?")


def write_rows(
    path: Path, suffix: str, columns: list[str], rows: Iterable[dict[str, Any]], escaped_columns: Collection[str]
) -> None:
    """Write in the format of `suffix`. In CSV and TSV, `escaped_columns` are protected against formula injection."""
    if suffix == ".parquet":
        import pyarrow.parquet

        rows = list(rows)
        arrays = {name: _make_arrow_array([row.get(name) for row in rows]) for name in columns}
        pyarrow.parquet.write_table(pyarrow.table(arrays), path)
    elif suffix == ".jsonl":
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(row, ensure_ascii=False, default=_format_value) + "\n" for row in rows)
    else:
        # Spreadsheet applications detect UTF-8 by the byte-order mark.
        with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
            writer.writerow(columns)
            writer.writerows([_format_cell(row.get(name), name in escaped_columns) for name in columns] for row in rows)


def _make_arrow_array(values: list[Any]) -> Any:
    """Fall back to strings if the values have mixed types, or a type that Parquet cannot store."""
    import pyarrow.parquet

    try:
        array = pyarrow.array(values)
        pyarrow.parquet.write_table(pyarrow.table({"": array[:0]}), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        texts = [None if value is None else _format_value(value).encode(errors="backslashreplace") for value in values]
        return pyarrow.array(texts, pyarrow.string())
    return array


def _format_value(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_format_value)
    return str(value)


def _format_cell(value: Any, escape_formula: bool) -> str:
    text = "" if value is None else _format_value(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if escape_formula and is_formula else text
