"""The scheduling policy: which work items run in the next step. It owns no thread and no tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterview.engine.config import SchedulerConfig
from counterview.engine.coroutines import BatchFunction, ExecutionMode, WorkItem
from counterview.engine.task import Task

type Clock = Callable[[], float]


@dataclass
class SchedulerOutput:
    """The work of one step.

    Attributes:
        batched: Per batch function, each distinct item and the tasks that wait for it.
        unbatched: Per task, its unbatched and preemptible items. They run in order until its time slice ends.
        threaded: Per task, the items to dispatch to threads.
        prefill_task: The prefill-bound task that this step admitted, if any.
    """

    start_time: float
    prefill_task: Task[Any] | None = None
    batched: dict[BatchFunction, dict[WorkItem, list[Task[Any]]]] = field(default_factory=dict)
    unbatched: dict[Task[Any], list[WorkItem]] = field(default_factory=dict)
    threaded: dict[Task[Any], list[WorkItem]] = field(default_factory=dict)


class Scheduler:
    """Runs every decode-bound task in every step, and at intervals the prefill-bound task that has had least time."""

    def __init__(self, config: SchedulerConfig, clock: Clock) -> None:
        self.config, self.clock = config, clock
        self._next_prefill_time = 0.0

    def schedule(self, tasks: Sequence[Task[Any]]) -> SchedulerOutput:
        """Choose the work of the next step from the tasks' pending items."""
        output = SchedulerOutput(self.clock())
        prefill_bound = [task for task in tasks if self._is_prefill_bound(task)]
        admitted = [task for task in tasks if task.pending and task not in prefill_bound]
        if prefill_bound and (not admitted or output.start_time >= self._next_prefill_time):
            output.prefill_task = min(prefill_bound, key=lambda task: task.prefill_seconds)
            admitted.append(output.prefill_task)
        for task in admitted:
            self._add_items(task, output)
        return output

    def record_step(self, output: SchedulerOutput) -> None:
        """Charge a finished step to its prefill-bound task, and start the backoff."""
        if output.prefill_task:
            duration = self.clock() - output.start_time
            output.prefill_task.prefill_seconds += duration
            self._next_prefill_time = output.start_time + (1 + self.config.prefill_backoff_ratio) * duration

    def _is_prefill_bound(self, task: Task[Any]) -> bool:
        """Whether the task prefills one long prompt or many short ones."""
        has_long_prompt = any(item.mode is ExecutionMode.PREEMPTIBLE for item in task.pending)
        token_count = sum(item.token_count for item in task.pending)
        return has_long_prompt or 2 * token_count >= self.config.max_tokens_per_task

    def _add_items(self, task: Task[Any], output: SchedulerOutput) -> None:
        token_budget = self.config.max_tokens_per_task
        for item in task.pending:
            if item.mode is ExecutionMode.THREADED:
                output.threaded.setdefault(task, []).append(item)
            elif item.mode is not ExecutionMode.BATCHED:
                output.unbatched.setdefault(task, []).append(item)
            elif token_budget > 0:
                token_budget -= item.token_count
                output.batched.setdefault(item.function, {}).setdefault(item, []).append(task)
