"""Streams rows from CSV, TSV, XLSX, JSON, JSON Lines and Parquet files."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.evaluation.datasets.spreadsheet_reader import RawRow, read_delimited, read_workbook

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".tsv", ".csv", ".xlsx", ".parquet")
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;", ".txt": "\t,;"}  # Excel exports "Unicode text" as .txt


@dataclass
class Row:
    """One table row. Look columns up by lowercase name; a blank or NaN cell counts as missing."""

    cells: dict[str, Any]
    path: Path
    number: int
    parse_error: str = ""  # raised when a cell is read

    @cached_property
    def _normalized_cells(self) -> dict[str, Any]:
        return {name.strip().lower(): value for name, value in self.cells.items()}

    def has_column(self, name: str) -> bool:
        return name in self._normalized_cells

    def get(self, *columns: str) -> Any:
        """Return the first value that is present among `columns`, or None."""
        if self.parse_error:
            raise self.make_error(self.parse_error)
        for value in map(self._normalized_cells.get, columns):
            is_blank = isinstance(value, str) and (not value or value.isspace())
            if value is not None and value == value and not is_blank:  # NaN != NaN
                return value
        return None

    def get_text(self, *columns: str) -> str:
        """Return `get(*columns)` as stripped text, or an empty string."""
        value = self.get(*columns)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "" if value is None else str(value).replace("\r\n", "\n").strip()

    def need(self, *columns: str) -> str:
        """Return the first value that is present among `columns`, as text.

        Raises:
            CounterviewError: None is present. The message names the file, row and column.
        """
        if text := self.get_text(*columns):
            return text
        if empty_column := next(filter(self.has_column, columns), None):
            raise self.make_error(f"`{empty_column}` is empty")
        raise self.make_error(f"no `{'` or `'.join(columns)}` column; the columns are: {', '.join(self.cells):.200}")

    def make_error(self, message: object) -> CounterviewError:
        return CounterviewError(f"{self.path}, row {self.number}: {message}")


def read_rows(path: Path) -> Iterator[Row]:
    """Yield rows, numbered as an editor or spreadsheet application shows them."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise CounterviewError(f"{path}: no such file")
    if suffix == ".parquet":
        yield from _read_parquet_rows(path)
    elif suffix == ".xlsx":
        yield from _apply_header(read_workbook(path), path)
    elif suffix in _DELIMITERS:
        with open_text(path) as file:
            yield from _apply_header(read_delimited(file, _DELIMITERS[suffix]), path)
    elif suffix in TABLE_SUFFIXES:
        with open_text(path) as file:
            yield from _read_json_rows(file, path)
    else:
        raise make_unknown_name_error("file type", path.name, dict.fromkeys((*TABLE_SUFFIXES, *_DELIMITERS)))


def open_text(path: Path) -> TextIO:
    """Open a file in UTF-8, or in an encoding that Excel exports: UTF-16 or Windows-1252."""
    with suppress(UnicodeDecodeError), path.open(encoding="utf-8") as file:
        while file.read(2**20):  # in chunks, because a dataset can exceed memory
            pass
        return path.open(encoding="utf-8-sig", newline="")
    match = charset_normalizer.from_path(path, cp_isolation=["utf_16", "cp1252"], threshold=1).best()
    # Any bytes decode as Windows-1252, but four consecutive non-ASCII characters indicate another script.
    if match is None or (match.encoding == "cp1252" and re.search("[\xa1-\xff]{4}", str(match))):
        raise CounterviewError(f"{path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return path.open(encoding=match.encoding, newline="")


def read_json(path: Path) -> Any:
    try:
        with open_text(path) as file:
            return json.load(file)
    except (OSError, json.JSONDecodeError) as error:
        raise CounterviewError(f"{path}: {getattr(error, 'strerror', f'not JSON ({error})')}") from None


def _apply_header(raw_rows: Iterator[RawRow], path: Path) -> Iterator[Row]:
    """Name each row's cells after the first non-blank row."""
    header: list[str] = []
    for number, cells, parse_error in raw_rows:
        used_width = max((position for position, cell in enumerate(cells, 1) if str(cell).strip()), default=0)
        if not used_width:
            continue
        if not header:
            header = list(map(str, cells))
            for name, count in Counter(name.strip().lower() for name in header if name.strip()).items():
                if count > 1:
                    raise CounterviewError(f"{path}: column `{name}` appears twice")
            continue
        if used_width > len(header) and path.suffix.lower() in _DELIMITERS and not parse_error:
            parse_error = f"it has {len(cells)} cells but the header has {len(header)}; quote its text"
        pairs = enumerate(zip_longest(header, cells, fillvalue=""), 1)
        named_cells = {name or f"column {position}": cell for position, (name, cell) in pairs if name or cell != ""}
        yield Row(named_cells, path, number, parse_error)


def _read_json_rows(file: TextIO, path: Path) -> Iterator[Row]:
    """Read JSON Lines under any suffix, an array of objects, or an object of objects whose keys become `id`."""
    first_line = next((line.strip() for line in iter(file.readline, "") if line.strip()), "")
    file.seek(0)
    first_object = _parse_json_object(first_line)
    starts_with_row = first_object is not None and not all(isinstance(value, dict) for value in first_object.values())
    is_document = path.suffix.lower() == ".json" or first_line.startswith("[") or first_line == "{"
    if starts_with_row or not is_document:
        for number, line in enumerate(file, 1):
            if line.strip():
                cells = _parse_json_object(line)
                parse_error = "it is not a JSON object" if cells is None else ""
                yield Row(cells or {"line": line.strip()}, path, number, parse_error)
        return
    document = read_json(path)
    if isinstance(document, dict):
        document = [{"id": key, **value} if isinstance(value, dict) else None for key, value in document.items()]
    if not isinstance(document, list) or not all(isinstance(cells, dict) for cells in document):
        raise CounterviewError(f"{path}: expected one object per question")
    yield from (Row(cells, path, number) for number, cells in enumerate(document, 1))


def _parse_json_object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _read_parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(32) for row in batch.to_pylist())
        yield from (Row(cells, path, number) for number, cells in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise CounterviewError(f"{path} cannot be read as Parquet: {error}") from None
