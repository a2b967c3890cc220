"""Runs one coroutine on behalf of many."""

from collections.abc import Callable
from typing import Any

from counterview.engine.coroutines import ModelCoroutine, WorkItem


class SharedCoroutine[T]:
    """Every waiter yields the shared coroutine's work items, and the first to get their results resumes it.

    Any waiter may leave. If the last one leaves, or Ctrl-C interrupts the coroutine, it is restarted on demand.
    """

    def __init__(self, create_coroutine: Callable[[], ModelCoroutine[T]]) -> None:
        self._create_coroutine = create_coroutine
        self._waiter_count = 0
        self._restart()

    def wait_for_result(self) -> ModelCoroutine[T]:
        self._waiter_count += 1
        try:
            while self._outcome is None:
                items = self._items
                results = None if items is None else (yield items)
                if items is self._items and self._outcome is None:
                    self._resume(results)
            if isinstance(self._outcome, StopIteration):
                return self._outcome.value
            raise self._outcome
        finally:
            self._waiter_count -= 1
            if not self._waiter_count and not isinstance(self._outcome, StopIteration):
                self._restart()

    def _restart(self) -> None:
        self._coroutine = self._create_coroutine()
        self._items: list[WorkItem] | None = None
        self._outcome: Exception | None = None

    def _resume(self, results: Any) -> None:
        try:
            self._items = self._coroutine.send(results)
        except Exception as outcome:
            self._outcome = outcome
        except BaseException:
            self._restart()
            raise
