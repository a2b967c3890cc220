"""Runs the work items that the scheduler chose, and stores each result on its task."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from counterview.core.errors import CounterviewError, UpstreamServiceError
from counterview.engine.coroutines import ExecutionMode, WorkItem
from counterview.engine.preemption import PreemptibleForward
from counterview.engine.scheduler import Scheduler, SchedulerOutput
from counterview.engine.task import Task, contain_error


class WorkerThread(threading.Thread):
    """Runs threaded work items, which may be user code."""


class Executor:
    """An item stays pending until it has a result, so a step that Ctrl-C interrupted can simply be repeated.

    Args:
        scheduler: Supplies the clock and the time slice.
        layers: The modules before which a preemptible item can be suspended.
        lock_and_notify: Guards a result that arrives from another thread, and wakes the engine.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        layers: Sequence[torch.nn.Module],
        lock_and_notify: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._scheduler, self._layers, self._lock_and_notify = scheduler, layers, lock_and_notify

    def execute(self, output: SchedulerOutput) -> None:
        for task, items in output.threaded.items():
            task.pending = [item for item in task.pending if item.mode is not ExecutionMode.THREADED]
            for function in dict.fromkeys(item.function for item in items):
                batch = [item for item in items if item.function == function]
                WorkerThread(target=self._run_threaded, args=(task, batch), daemon=True).start()
        for task, items in output.unbatched.items():
            self._run_time_slice(task, items)
        for waiting_tasks in output.batched.values():
            self.run_batch(waiting_tasks)

    def run_batch(self, waiting_tasks: dict[WorkItem, list[Task[Any]]]) -> None:
        """Run items of one batch function in one call."""
        results = _compute_results(list(waiting_tasks))
        for item, tasks in waiting_tasks.items():
            for task in tasks:
                task.results[item] = results[item]
        for task in {task for tasks in waiting_tasks.values() for task in tasks}:
            task.pending = [item for item in task.pending if item not in task.results]

    def _run_time_slice(self, task: Task[Any], items: list[WorkItem]) -> None:
        clock = self._scheduler.clock
        deadline = clock() + self._scheduler.config.time_slice_seconds
        for item in items:
            if item.mode is ExecutionMode.UNBATCHED:
                task.results |= _compute_results([item])
            else:
                forward = task.suspended.pop(item, None)
                forward = forward or PreemptibleForward(self._layers, partial(_compute_results, [item]))
                if results := forward.resume(lambda: clock() >= deadline):
                    task.results |= results
                else:
                    task.suspended[item] = forward
            if clock() >= deadline:
                break
        task.pending = [item for item in task.pending if item not in task.results]

    def _run_threaded(self, task: Task[Any], items: list[WorkItem]) -> None:
        with torch.no_grad():
            results = _compute_results(items)
        with self._lock_and_notify():
            task.results.update(results)


def _compute_results(items: list[WorkItem]) -> dict[WorkItem, Any]:
    """After an input error, retry each item alone, so that only the query at fault fails."""
    try:
        return dict(zip(items, items[0].function([item.argument for item in items]), strict=True))
    except BaseException as raised:
        error = contain_error(raised)
    is_input_error = isinstance(error, CounterviewError) and not isinstance(error, UpstreamServiceError)
    if len(items) == 1 or not is_input_error:
        return dict.fromkeys(items, error)
    return {item: _compute_results([item])[item] for item in items}
