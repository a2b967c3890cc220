"""The resumable run loop: answers each item under each condition, skipping stored answers."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from counterview.core.batching import make_batches
from counterview.core.errors import CounterviewError
from counterview.core.plugins import read_plugin_sources
from counterview.core.progress import show_progress
from counterview.core.seeds import derive_seed
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.runs.conditions import EvalCondition
from counterview.evaluation.runs.migration import CURRENT_RELEASE, resolve_redefined_presets
from counterview.evaluation.runs.ray_executor import RayConfig
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.schemas import AnswerKey, AnswerRecord, Timing
from counterview.evaluation.runs.worker import EvalWorker
from counterview.evaluation.scoring.answer_extraction import strip_reasoning
from counterview.pipeline_config import PipelineConfig

RECORDED_LIBRARIES = ("counterview", "torch", "transformers", "kornia", "pillow", "langgraph")


class EvalRunner:
    """Loads the model only if work remains. `metadata` is the manifest's `data` section."""

    def __init__(
        self,
        directory: RunDirectory,
        config: PipelineConfig,
        items: Sequence[Item],
        conditions: Sequence[EvalCondition],
        metadata: dict[str, Any],
    ) -> None:
        has_earlier_release = bool(set(directory.read_manifest().releases.values()) - {CURRENT_RELEASE})
        self._config = replace(config, allow_unused_overrides=has_earlier_release)
        self._directory, self._items = directory, items
        self._sections = {"data": metadata, "settings": _dump_settings(config)}
        self._config.validate_methods()
        directory.validate_manifest(**self._sections)  # before the migration below modifies the directory
        is_comparison = "method" not in metadata
        self.set_conditions(resolve_redefined_presets(directory, conditions, config.method_overrides, is_comparison))
        directory.validate_manifest(**self._sections)

    @cached_property
    def worker(self) -> EvalWorker:
        worker = EvalWorker(self._config)
        self._write_manifest(*worker.describe_model())
        return worker

    def set_conditions(self, conditions: Sequence[EvalCondition]) -> None:
        self.conditions = list(conditions)
        self._sections["methods"] = {condition.name: condition.dump_spec() for condition in conditions}

    def make_batches(self, items: Sequence[Item]) -> list[list[Item]]:
        """Group items by image. The batch size is in the manifest once a model has loaded."""
        max_images = self._directory.read_manifest().photos_per_batch or 1
        batches = make_batches([(item.images, item.id) for item in items], max_images)
        return [[items[index] for indices in batch for index in indices] for batch in batches]

    def generate_answers(self, ray_config: RayConfig | None = None, record_errors: bool = False) -> None:
        """A failed item stops the run unless `record_errors` is set. Either way, the next run retries it."""
        expected = {condition.get_answer_key(item) for condition in self.conditions for item in self._items}
        missing = expected - {record.key for record in self._directory.answers if record.error is None}
        if not missing:
            return
        if ray_config:
            with ray_config.start_executor(self._config) as executor:
                self._write_manifest(*executor.describe_model())
                results = executor.answer_batches(self.conditions, self._get_pending_batches(missing))
                self._store_results(results, missing, record_errors)
        else:
            worker = self.worker
            batches = self._get_pending_batches(missing)
            self._restore_selections(batches)
            results = (worker.answer_batch(self.conditions, batch) for batch in batches)
            self._store_results(results, missing, record_errors)

    def read_column[T](self, get_value: Callable[[AnswerRecord], T]) -> dict[str, list[list[T]]]:
        """Return one value per stored answer, indexed by condition name, then seed, then item."""
        value_by_key = {record.key: get_value(record) for record in self._directory.answers}
        column: dict[str, list[list[T]]] = {}
        for condition in self.conditions:
            values = [value_by_key[condition.get_answer_key(item)] for item in self._items]
            column.setdefault(condition.name, []).append(values)
        return column

    def read_responses(self) -> dict[str, list[list[str]]]:
        return self.read_column(lambda record: strip_reasoning(record.text))

    def measure_latency(self, question_count: int) -> dict[str, float]:
        """Time each method separately, in seconds per question, because methods share rounds during the run."""
        if not question_count:
            return {}
        sample = sorted(self._items, key=lambda item: derive_seed("timing", item.image_key))[:question_count]
        timing = self._directory.read_manifest().timing
        if timing is None or timing.questions != len(sample):
            timing = Timing(questions=len(sample), seconds={})
        if pending := {c.name: c for c in self.conditions if c.name not in timing.seconds}:
            worker = self.worker
            batches = self.make_batches(sample)
            with show_progress("Timing", len(pending)) as advance:
                for name, condition in pending.items():
                    worker.warm_caches(condition)
                    start = time.perf_counter()
                    for batch in batches:
                        worker.answer_batch([condition], batch)
                    timing.seconds[name] = (time.perf_counter() - start) / len(sample)
                    self._directory.update_manifest(timing=timing)
                    advance(1)
        return timing.seconds

    def _write_manifest(self, model: dict[str, Any], images_per_batch: int) -> None:
        """The first batch size is kept, and each distinct set of library versions is listed."""
        self._directory.merge_manifest(**self._sections, model=model)
        manifest, versions = self._directory.read_manifest(), {name: version(name) for name in RECORDED_LIBRARIES}
        self._directory.update_manifest(
            releases=dict.fromkeys(self._sections["methods"], CURRENT_RELEASE) | manifest.releases,
            versions=[*(earlier for earlier in manifest.versions if earlier != versions), versions],
            photos_per_batch=manifest.photos_per_batch or images_per_batch,
        )

    def _get_pending_batches(self, missing: set[AnswerKey]) -> list[list[Item]]:
        """A partly stored batch reruns in full: in 16-bit precision, batch composition can flip a near-tie."""
        return [
            batch
            for batch in self.make_batches(self._items)
            if any(condition.get_answer_key(item) in missing for condition in self.conditions for item in batch)
        ]

    def _restore_selections(self, pending_batches: Sequence[Sequence[Item]]) -> None:
        pending_ids = {item.id for batch in pending_batches for item in batch}
        finished_items = {item.id: item for item in self._items if item.id not in pending_ids}
        conditions = {condition.name: condition for condition in self.conditions}
        for record in self._directory.answers:
            if record.id in finished_items and record.method in conditions:
                self.worker.restore_selection(conditions[record.method], finished_items[record.id], record)

    def _store_results(
        self, results: Iterable[list[AnswerRecord]], missing: set[AnswerKey], record_errors: bool
    ) -> None:
        total = len(self._items) * len(self.conditions)
        with show_progress("Answering", total, total - len(missing)) as advance:
            for batch_records in results:
                records = [record for record in batch_records if record.key in missing]
                self._directory.answers.append(record for record in records if record_errors or record.error is None)
                advance(len(records))
                for record in records:
                    if record.error is not None and not record_errors:
                        location = next(item.location for item in self._items if item.id == record.id)
                        raise CounterviewError(f"{location}: {record.error}")


def _describe_weight_files(model_directory: Path) -> dict[str, str]:
    """A local checkpoint has no revision, so file sizes and modification times identify it."""
    stats = {path.name: path.stat() for path in model_directory.glob("*") if path.suffix in (".safetensors", ".bin")}
    return {name: f"{s.st_size} bytes from {time.asctime(time.gmtime(s.st_mtime))}" for name, s in stats.items()}


def _dump_settings(config: PipelineConfig) -> dict[str, Any]:
    """Secrets are omitted: the Hub token, the server's key, and the URLs, which can contain a password."""
    return {
        "model": config.model,
        "weights": {} if config.model_url else _describe_weight_files(Path(config.model)),
        "selector": config.selector,
        "oracle": config.oracle,
        "processor": {key: value for key, value in config.processor_kwargs.items() if key != "token"},
        "load": {key: value for key, value in config.model_kwargs.items() if key != "token"},
        "chat_template_kwargs": config.chat_template_kwargs,
        "device": config.device,
        "dtype": config.dtype,
        "compile": config.compile,
        "plugins": {
            Path(path).name: f"the version {xxh3_64_hexdigest(b''.join(read_plugin_sources(path).values()))}"
            for path in config.plugins
        },
    }
