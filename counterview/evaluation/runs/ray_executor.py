"""Distributes a run's batches over Ray actors, each with its own model."""

import logging
import math
import os
import secrets
import site
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from counterview.core.errors import CounterviewError, require_extra
from counterview.core.plugins import load_plugin_file, read_plugin_sources
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.runs.conditions import EvalCondition
from counterview.evaluation.runs.schemas import AnswerRecord
from counterview.evaluation.runs.worker import EvalWorker
from counterview.pipeline_config import PipelineConfig

MAX_BATCH_RETRIES = 3  # after an actor dies


@dataclass(frozen=True)
class RayConfig:
    worker_count: int
    address: str | None = None  # of a running cluster; None starts a local one on loopback

    @contextmanager
    def start_executor(self, config: PipelineConfig) -> Iterator["RayExecutor"]:
        with TemporaryDirectory() as daemon_home, self._connect_cluster(Path(daemon_home)) as ray:
            resources = self._get_worker_resources(ray.cluster_resources(), config)
            runtime_env = {} if self.address else {"env_vars": {"HOME": str(Path.home())}}  # for the model cache
            options = {"max_restarts": -1, "max_task_retries": MAX_BATCH_RETRIES, "runtime_env": runtime_env}
            actor_class = ray.remote(**options, **resources)(_WorkerActor)
            plugins = [(Path(path).name, read_plugin_sources(path)) for path in config.plugins]
            yield RayExecutor([actor_class.remote(config, plugins) for _ in range(self.worker_count)])

    @contextmanager
    def _connect_cluster(self, daemon_home: Path) -> Iterator[Any]:
        local_options = {} if self.address else {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        with nullcontext() if self.address else _set_loopback_environment(daemon_home):
            with require_extra("ray"):
                import ray
            try:
                ray.init(self.address or "local", logging_level=logging.ERROR, log_to_driver=False, **local_options)
            except (ConnectionError, ValueError) as error:
                raise CounterviewError(f"cannot start or connect to the Ray cluster: {error}") from None
        try:
            yield ray
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, CounterviewError):
                raise cause from None
            raise CounterviewError(f"a Ray worker failed; rerun the command to resume: {cause or error}") from error
        finally:
            ray.shutdown()

    def _get_worker_resources(self, cluster_resources: dict[str, float], config: PipelineConfig) -> dict[str, float]:
        """One GPU per worker, or else an equal number of CPUs, from which Ray sets the thread count."""
        gpu_count = 0 if config.device == "cpu" else cluster_resources.get("GPU", 0)
        if 0 < gpu_count < self.worker_count:
            raise CounterviewError(f"{self.worker_count} workers need a GPU each, but the cluster has {gpu_count:.0f}")
        if gpu_count:
            return {"num_gpus": 1}
        node_count = max(1, sum(name.startswith("node:") and "internal" not in name for name in cluster_resources))
        workers_per_node = math.ceil(self.worker_count / node_count)
        return {"num_cpus": int(cluster_resources.get("CPU", 0) / node_count / workers_per_node)}


@contextmanager
def _set_loopback_environment(daemon_home: Path) -> Iterator[None]:
    """Set the environment that Ray's daemons inherit: loopback only, with usage statistics disabled.

    Even with statistics disabled, Ray queries cloud metadata endpoints unless its home directory contains a
    cluster configuration, so `daemon_home` gets an empty one.
    """
    (daemon_home / "ray_bootstrap_config.yaml").write_text("{}")
    overrides = {
        "HOME": str(daemon_home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # otherwise Ray stores one in `daemon_home`, which workers do not use
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this also restricts Linux to loopback
    }
    original_environment = dict(os.environ)
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del os.environ[name]
        os.environ.update(original_environment)


class RayExecutor:
    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors

    def describe_model(self) -> tuple[dict[str, Any], int]:
        import ray

        models, batch_sizes = zip(*ray.get([actor.describe_model.remote() for actor in self._actors]))
        for model in models:
            if model != models[0]:
                raise CounterviewError(f"the workers loaded different models: {models[0]} and {model}")
        return models[0], min(batch_sizes)

    def answer_batches(
        self, conditions: Sequence[EvalCondition], batches: Sequence[Sequence[Item]]
    ) -> Iterator[list[AnswerRecord]]:
        """Image contents are sent with each batch, so the nodes need no shared file system."""
        from ray.util import ActorPool

        def submit_batch(actor: Any, items: Sequence[Item]) -> Any:
            image_contents = {path: path.read_bytes() for item in items for path in item.images if path.is_file()}
            return actor.answer_batch.remote(conditions, items, image_contents)

        yield from ActorPool(self._actors).map_unordered(submit_batch, batches)


class _WorkerActor:
    """Loads the model on the first call, since Ray would report an error in `__init__` as an actor death."""

    def __init__(self, config: PipelineConfig, plugins: Sequence[tuple[str, dict[str, bytes]]]) -> None:
        self._config, self._plugins, self._plugin_root = config, plugins, TemporaryDirectory()

    @cached_property
    def _worker(self) -> EvalWorker:
        for index, (file_name, sources) in enumerate(self._plugins):
            directory = Path(self._plugin_root.name, str(index))
            for path, source in sources.items():
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).write_bytes(source)
            load_plugin_file(directory / file_name)
        return EvalWorker(self._config)

    def describe_model(self) -> tuple[dict[str, Any], int]:
        return self._worker.describe_model()

    def answer_batch(self, *args: Any) -> list[AnswerRecord]:
        return self._worker.answer_batch(*args)
