"""Runs requests concurrently, in an order that lets the server reuse an image's prefix."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from counterview.engine.remote.client import UnreachableServerError

MAX_TRACKED_PREFIXES = 64


@dataclass(eq=False)
class _Job:
    prefix_key: Hashable
    send: Callable[[], Any]
    outcome: Future[Any] = field(default_factory=Future)


class RequestQueue:
    """First in, first out, except that the first request on a prefix ends before others on that prefix start.

    Its threads are daemons, unlike those of a `ThreadPoolExecutor`, so Ctrl-C does not wait for a response.
    """

    def __init__(self, max_concurrency: int) -> None:
        self._lock = threading.Lock()
        self._free_slot_count = max_concurrency
        self._waiting: list[_Job] = []
        self._prefilling_keys: set[Hashable] = set()
        self._cached_keys: LRUCache[Hashable, None] = LRUCache(MAX_TRACKED_PREFIXES)

    def run_requests(self, requests: Sequence[tuple[Hashable, Callable[[], Any]]]) -> list[Any]:
        """Return the result or the exception of each (prefix key, function). An empty key marks no shared prefix."""
        jobs = [_Job(*request) for request in requests]
        with self._lock:
            self._waiting += jobs
            self._start_jobs()
        return [job.outcome.result() for job in jobs]

    def _start_jobs(self) -> None:
        for job in list(self._waiting):
            if self._free_slot_count and job.prefix_key not in self._prefilling_keys:
                if job.prefix_key and job.prefix_key not in self._cached_keys:
                    self._prefilling_keys.add(job.prefix_key)
                self._waiting.remove(job)
                self._free_slot_count -= 1
                threading.Thread(target=self._run_job, args=(job,), daemon=True).start()

    def _run_job(self, job: _Job) -> None:
        try:
            outcome = job.send()
        except Exception as error:
            outcome = error
        with self._lock:
            finished = [job]
            if isinstance(outcome, UnreachableServerError):  # each waiting request would repeat all the retries
                finished, self._waiting = [job, *self._waiting], []
            self._free_slot_count += 1
            self._prefilling_keys.discard(job.prefix_key)
            self._cached_keys[job.prefix_key] = None
            self._start_jobs()
        for finished_job in finished:
            finished_job.outcome.set_result(outcome)
