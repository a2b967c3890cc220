"""The state of one running coroutine."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from counterview.core.errors import CounterviewError
from counterview.engine.coroutines import ModelCoroutine, WorkItem
from counterview.engine.preemption import PreemptibleForward


class Task[T]:
    """A coroutine and the work items that it waits for. `on_progress` is called after each resumption."""

    def __init__(self, coroutine: ModelCoroutine[T], on_progress: Callable[[], object] = lambda: None) -> None:
        self.is_done = False
        self.is_on_main_thread = False  # whether the main thread waits for it
        self.pending: list[WorkItem] = []  # neither finished nor dispatched to a thread
        self.results: dict[WorkItem, Any] = {}
        self.suspended: dict[WorkItem, PreemptibleForward[dict[WorkItem, Any]]] = {}
        self.prefill_seconds = 0.0  # total duration of the steps in which it was prefill-bound
        self._coroutine, self._on_progress = coroutine, on_progress
        self._items: list[WorkItem] | None = None
        self._value: T | None = None
        self._error: Exception = CounterviewError("the query was stopped before it finished")
        self._has_value = False

    @property
    def is_resumable(self) -> bool:
        return not self.is_done and not self.pending and all(item in self.results for item in self._items or ())

    def resume(self) -> None:
        results: Any = None if self._items is None else [self.results[item] for item in self._items]
        self.results = {}
        try:
            self._items = self._coroutine.send(results)
            groups: dict[Hashable, list[WorkItem]] = {}
            for item in dict.fromkeys(self._items):
                groups.setdefault((item.function, item.locality), []).append(item)
            self.pending = [item for group in groups.values() for item in group]
        except StopIteration as stop:
            self._value, self._has_value, self._items, self.is_done = stop.value, True, [], True
        except BaseException as error:
            self._items, self.is_done = [], True
            self._error = contain_error(error)
        finally:
            self._on_progress()

    def get_result(self) -> T:
        if not self._has_value:
            raise self._error
        return self._value  # type: ignore[return-value]


def contain_error(error: BaseException) -> Exception:
    """Return `error` as an `Exception`, so that it fails one query and no thread. Ctrl-C is raised again."""
    if isinstance(error, Exception):
        return error
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    contained = CounterviewError(f"the query was aborted by {type(error).__name__}: {error}")
    contained.__cause__ = error
    return contained
