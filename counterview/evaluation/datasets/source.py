"""Resolves a dataset's rows and images."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

from xxhash import xxh3_128_hexdigest

from counterview.core.errors import CounterviewError, attach_error_path
from counterview.core.image_io import decode_base64, read_image
from counterview.evaluation.datasets.spreadsheet_reader import IMAGE_COLUMNS
from counterview.evaluation.datasets.table_reader import TABLE_SUFFIXES, Row, read_rows

MAX_INDEX_CHARACTERS = 64  # in a VLMEvalKit TSV, an image cell up to this length may be another row's index
MAX_PATH_CHARACTERS = 4096
VALIDATION_PIXELS = 2**12  # the size at which an image is decoded to validate it


class DatasetSource:
    """A dataset file or directory. Embedded images are extracted to temporary files to bound memory use."""

    def __init__(self, path: Path, image_directory: Path | None = None) -> None:
        for required_path in filter(None, (path, image_directory)):
            if not required_path.exists():
                raise CounterviewError(f"{required_path}: no such file or directory")
        self.path = path
        self.directory = path if path.is_dir() else path.parent
        self.parquet_glob = "*.parquet"
        self._image_directory = image_directory
        default_search_path = [self.directory, self.directory / "images", self.directory / "MMVP Images"]
        self._search_path = [image_directory] if image_directory else default_search_path
        self._original_paths: dict[Path, PureWindowsPath] = {}  # of the images that `_find_relocated_file` matched
        self._temporary_directory = TemporaryDirectory(prefix="counterview-")
        self._images_by_index: dict[str, tuple[Path, ...]] | None = None

    def rows(self, *default_names: str) -> Iterator[Row]:
        """Yield the dataset's rows.

        Args:
            default_names: File names to try in a directory, before its Parquet shards and its only table.

        Raises:
            CounterviewError: The table is missing, ambiguous or malformed.
        """
        for path in self._find_tables(default_names):
            yield from read_rows(path)

    def images(self, row: Row, *columns: str) -> tuple[Path, ...]:
        """Return the paths of a row's images.

        A cell that names an existing file is that file. Otherwise it holds base64, bytes, another row's index,
        or a list of these.

        Args:
            row: A row from `rows`.
            columns: Candidate column names; by default `image`, `image_path`, `imagename` and `file_name`.

        Raises:
            CounterviewError: The cell is empty, or an image is missing or cannot be decoded.
        """
        columns = columns or IMAGE_COLUMNS
        cell = row.get(*columns)
        if cell is None:
            row.need(*columns)  # raises the error for a missing column or an empty cell
        if cell == []:
            raise row.make_error("the image list is empty")
        try:
            if isinstance(cell, str) and (path := self._find_file(cell)):
                return (path,)
            return tuple(path for value in parse_list_cell(cell) for path in self._resolve_value(value, row))
        except CounterviewError as error:
            raise row.make_error(error) from None

    def is_embedded(self, image: Path) -> bool:
        """Whether `image` is a temporary file, which is deleted with this source."""
        return image.parent == Path(self._temporary_directory.name)

    def resolve_image_path(self, name: str) -> Path:
        if path := self._find_file(name) or self._find_relocated_file(name):
            return path
        raise CounterviewError(f"image {name!r:.100} is not in {self._search_path[0]}; set the directory with --images")

    def _find_file(self, name: str) -> Path | None:
        if len(name) > MAX_PATH_CHARACTERS:
            return None
        spellings = dict.fromkeys([name, name.strip().replace("\\", "/")])
        paths = (directory / spelling for spelling in spellings for directory in self._search_path)
        return next(filter(os.path.isfile, paths), None)

    def _find_relocated_file(self, name: str) -> Path | None:
        """Match an absolute path from another machine by its longest suffix that exists under `--images`."""
        if not self._image_directory or len(name) > MAX_PATH_CHARACTERS:
            return None
        original = PureWindowsPath(name)  # parses both separators
        if not original.anchor:
            return None
        suffixes = ("/".join(original.parts[start:]) for start in range(1, len(original.parts)))
        path = next(filter(None, map(self._find_file, suffixes)), None)
        if path and (other := self._original_paths.setdefault(path, original)) != original:
            raise CounterviewError(f"{name} and {other} both resolve to {path}; keep their directories under --images")
        return path

    def _find_tables(self, default_names: tuple[str, ...]) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        default_tables = [self.path / name for name in default_names if (self.path / name).is_file()][:1]
        shards = sorted(self.path.glob(self.parquet_glob)) or sorted(self.path.rglob("*.parquet"))
        other_tables = sorted(path for path in self.path.iterdir() if path.suffix.lower() in TABLE_SUFFIXES)
        paths = default_tables or shards or other_tables
        # The shards of one split are named like test-00001-of-00003.parquet.
        if len({(path.parent, path.name.partition("-0")[0]) for path in paths}) != 1:
            names = ", ".join(str(path.relative_to(self.path)) for path in paths[:8]) or "none"
            raise CounterviewError(f"{self.path}: expected one table of questions, found {names}; pass its path")
        return paths

    def _resolve_value(self, value: Any, row: Row) -> tuple[Path, ...]:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes):
            return (self._extract_image(value),)
        text = str(value).strip()
        if path := self._find_file(str(value)) or self._find_relocated_file(text):
            return (path,)
        if len(text) > MAX_INDEX_CHARACTERS and (text.startswith("data:") or "." not in text):
            return (self._extract_image(decode_base64(text.rpartition("base64,")[2])),)
        if row.get("index") is not None and (images := self._get_images_by_index(row.path).get(text)):
            return images
        return (self.resolve_image_path(text),)

    def _get_images_by_index(self, table_path: Path) -> dict[str, tuple[Path, ...]]:
        """Read the table in a separate pass, because an index may refer to a later row."""
        if self._images_by_index is None:
            self._images_by_index = {}
            for row in read_rows(table_path):
                if len(row.get_text("image")) > MAX_INDEX_CHARACTERS:
                    self._images_by_index[row.get_text("index")] = self.images(row)
        return self._images_by_index

    def _extract_image(self, data: bytes) -> Path:
        path = Path(self._temporary_directory.name) / xxh3_128_hexdigest(data)
        if not path.exists():
            read_image(data, VALIDATION_PIXELS)
            with attach_error_path(path):
                path.write_bytes(data)
        return path


def parse_list_cell(cell: Any) -> list[Any]:
    """Return a cell's values. Text formats store several as a Python list literal."""
    if isinstance(cell, str) and cell.startswith(("['", '["')):
        try:
            cell = ast.literal_eval(cell)
        except (ValueError, SyntaxError):
            raise CounterviewError("a list literal is truncated or malformed") from None
    return cell if isinstance(cell, list) else [cell]
