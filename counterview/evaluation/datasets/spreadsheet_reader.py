"""Reads CSV, TSV and XLSX files from their detected header row down."""

import csv
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from counterview.core.errors import CounterviewError

IMAGE_COLUMNS = ("image", "image_path", "imagename", "file_name")
MAX_ROWS_ABOVE_HEADER = 20

_KNOWN_COLUMNS = {*IMAGE_COLUMNS, "question", "text", "prompt", "index", "answer"}
_FILE_EXTENSION = re.compile(r"\S\.[a-z]{3,4}\W?$", re.IGNORECASE)


class RawRow(NamedTuple):
    number: int  # as a spreadsheet application shows it
    cells: Sequence[Any]
    parse_error: str = ""


def read_delimited(file: TextIO, delimiters: str) -> Iterator[RawRow]:
    """The header is the first line with the most known column names, and it determines the delimiter."""
    csv.field_size_limit(2**31 - 1)  # a cell can hold a base64 image
    lines = (line for index, line in enumerate(file) if index or not line.startswith("sep="))  # Excel's delimiter hint
    head = list(islice(lines, MAX_ROWS_ABOVE_HEADER + 1))
    candidates = [(index, delimiter) for index, line in enumerate(head) if line.strip() for delimiter in delimiters]

    def score_header(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = candidate
        cells = _split_line(head[index][:10_000], delimiter)
        return _count_known_columns(cells), -index, len(cells)

    start, delimiter = max(candidates, key=score_header, default=(0, ","))
    for number, (cells, parse_error) in enumerate(_parse_records(chain(head[start:], lines), delimiter), start + 1):
        yield RawRow(number, cells, parse_error)


def read_workbook(path: Path) -> Iterator[RawRow]:
    """Read the visible sheet whose header has the most known column names. A formula yields its cached value."""
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"), closing(load_workbook(path, True, data_only=True)) as workbook:
            sheets = []
            for sheet in workbook.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some writers store incorrect dimensions
                    sheets.append([["" if cell is None else cell for cell in row] for row in sheet.values])
    except Exception as error:  # openpyxl raises many exception types for a corrupt file
        raise CounterviewError(f"{path} cannot be read as an Excel workbook: {error}") from None
    candidates = [
        (_count_known_columns(cells), index, rows)
        for rows in sheets
        for index, cells in enumerate(rows[: MAX_ROWS_ABOVE_HEADER + 1])
    ]
    _, start, rows = max(candidates, key=lambda candidate: candidate[0], default=(0, 0, []))
    return (RawRow(number, cells) for number, cells in enumerate(rows[start:], start + 1))


def _count_known_columns(cells: Iterable[Any]) -> int:
    return len(_KNOWN_COLUMNS & {str(cell).strip().lower() for cell in cells})


def _parse_records(lines: Iterator[str], delimiter: str) -> Iterator[tuple[list[str], str]]:
    """Yield (cells, parse error). After unbalanced quotes, each consumed line is a row, and the last is reparsed."""
    pushed_back: deque[str] = deque()
    consumed: list[str] = []

    def consume_lines() -> Iterator[str]:
        while (line := pushed_back.pop() if pushed_back else next(lines, None)) is not None:
            consumed.append(line)
            yield line

    while True:
        consumed.clear()
        try:
            cells = next(csv.reader(consume_lines(), delimiter=delimiter, strict=True))
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells is not None and not _are_separate_rows(consumed, delimiter):
            yield cells, ""
            continue
        if len(consumed) > 1:
            pushed_back.append(consumed.pop())
        for line in consumed:
            cells = _split_line(line, delimiter)
            # Many writers do not quote TSV, so there a quote is a literal character.
            is_unclosed = delimiter != "\t" and any(cell.startswith('"') and cell.count('"') % 2 for cell in cells)
            yield cells, "a quote is never closed" if is_unclosed else ""


def _are_separate_rows(lines: list[str], delimiter: str) -> bool:
    """Detect rows joined by two stray quotes: the first and last lines have a file name in the same column."""
    if len(lines) < 2:
        return False
    first, last = (line.rstrip().split(delimiter) for line in (lines[0], lines[-1]))
    is_file_column = (all(_FILE_EXTENSION.search(cell[-8:]) for cell in pair) for pair in zip(first, last))
    return min(len(first), len(last)) > 1 and any(is_file_column)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split one line leniently: quotes are special only when they enclose a whole cell."""
    cell_pattern = rf'{delimiter}(?:"((?:[^"]|"")*+)"(?={delimiter}|$)|([^{delimiter}]*))'
    matches = re.findall(cell_pattern, delimiter + line.rstrip("\r\n"))
    return [unquoted or quoted.replace('""', '"') for quoted, unquoted in matches]
