"""An append-only JSON Lines log that survives a crash or a full disk."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from counterview.core.errors import CounterviewError, attach_error_path
from counterview.core.file_io import write_text_atomically
from counterview.evaluation.runs.schemas import StoredModel


class JsonlLog[R: StoredModel]:
    """A last line without a newline is a partial write: reads ignore it, and the next append truncates it."""

    def __init__(self, path: Path, record_type: type[R]) -> None:
        self.path = path
        self._record_type = record_type
        self._end_offset: int | None = None  # of the last complete line

    def __iter__(self) -> Iterator[R]:
        for number, line in enumerate(self._iter_complete_lines(), 1):
            if not line.strip():
                continue
            try:
                record = self._record_type.model_validate(json.loads(line))
            except ValueError:
                raise CounterviewError(f"{self.path}, line {number} is corrupt; delete that line to resume") from None
            yield record

    def append(self, records: Iterable[R]) -> None:
        if self._end_offset is None:
            self._end_offset = sum(map(len, self._iter_complete_lines()))
        data = _serialize_records(records).encode()
        with attach_error_path(self.path), self.path.open("ab") as file:
            file.truncate(self._end_offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._end_offset += len(data)

    def rewrite(self, records: Iterable[R]) -> None:
        write_text_atomically(self.path, _serialize_records(records))
        self._end_offset = None

    def _iter_complete_lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))


def _serialize_records(records: Iterable[StoredModel]) -> str:
    return "".join(json.dumps(record.to_dict()) + "\n" for record in records)
