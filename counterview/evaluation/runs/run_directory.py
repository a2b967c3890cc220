"""A run's output directory. Only a command that matches its manifest, `run.json`, may add to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from counterview.core.errors import CounterviewError
from counterview.core.file_io import write_text_atomically
from counterview.evaluation.datasets.table_reader import read_json
from counterview.evaluation.runs.jsonl_log import JsonlLog
from counterview.evaluation.runs.migration import migrate_manifest, migrate_score_report
from counterview.evaluation.runs.schemas import RUN_FORMAT, AnswerRecord, RunManifest, ScoreReport

_RUN_FILES = (
    "answers.jsonl logits.jsonl judgements.jsonl scores.json scores.md scores.png method.toml changes.csv "
    "calibration.png coverage.png"
)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.answers = JsonlLog(path / "answers.jsonl", AnswerRecord)

    @contextmanager
    def acquire_lock(self) -> Iterator[Self]:
        """The operating system releases the lock however the process exits."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise CounterviewError(f"{self.path} is in use by another process") from None
        with lock:
            yield self

    def read_manifest(self) -> RunManifest:
        if not (path := self.path / "run.json").exists():
            for name in _RUN_FILES.split():
                if (self.path / name).exists():
                    raise CounterviewError(f"{self.path} contains {name} but no run.json; choose another --out")
            return RunManifest(format=RUN_FORMAT)
        data = read_json(path)
        if isinstance(data, dict) and (stored_format := data.get("format")) not in range(1, RUN_FORMAT + 1):
            raise CounterviewError(f"{self.path} has format {stored_format}; this release reads up to {RUN_FORMAT}")
        return migrate_manifest(RunManifest.parse(data, path))

    def read_scores(self) -> ScoreReport:
        path = self.path / "scores.json"
        return migrate_score_report(ScoreReport.parse(read_json(path), path))

    def validate_manifest(self, **sections: dict[str, Any]) -> None:
        """Raise if a value differs from the stored one. A new key in a section, such as another method, is allowed."""
        manifest = self.read_manifest()
        for name, section in _convert_to_json_types(sections).items():
            stored_section = getattr(manifest, name)
            for key in filter(stored_section.__contains__, section):
                for path, stored, requested in _iter_differences(f"{name}.{key}", stored_section[key], section[key]):
                    raise CounterviewError(
                        f"{self.path} was made with {path} = {stored!r}, not {requested!r}; "
                        "use the stored value, or choose another --out"
                    )

    def merge_manifest(self, **sections: dict[str, Any]) -> None:
        """Validate `sections`, then add their new keys."""
        self.validate_manifest(**sections)
        manifest, sections = self.read_manifest(), _convert_to_json_types(sections)
        self.update_manifest(**{name: getattr(manifest, name) | section for name, section in sections.items()})

    def update_manifest(self, **fields: Any) -> None:
        """Replace `fields` without validating them against the stored values."""
        manifest = self.read_manifest()
        if (updated := manifest.model_copy(update=fields)) != manifest:
            self.write_json("run.json", updated.to_dict())

    def rename_method(self, old_name: str, new_name: str) -> None:
        """Rename in the answers, then in the manifest. After a crash between the two, a retry completes it."""
        self.answers.rewrite(
            record.model_copy(update={"method": new_name}) if record.method == old_name else record
            for record in self.answers
        )
        manifest = self.read_manifest()
        tables: list[dict[str, Any]] = [manifest.methods, manifest.releases]
        for table in [*tables, manifest.timing.seconds] if manifest.timing else tables:
            if old_name in table:
                table[new_name] = table.pop(old_name)
        self.write_json("run.json", manifest.to_dict())

    def write_scores(self, report: ScoreReport, markdown: str) -> None:
        self.write_json("scores.json", report.to_dict())
        write_text_atomically(self.path / "scores.md", markdown)

    def write_json(self, file_name: str, content: Any) -> None:
        write_text_atomically(self.path / file_name, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def _convert_to_json_types(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _iter_differences(path: str, stored: Any, requested: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in stored | requested:
            yield from _iter_differences(f"{path}.{key}", stored.get(key), requested.get(key))
    elif stored != requested:
        yield path, stored, requested
