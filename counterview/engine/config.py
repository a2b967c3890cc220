"""The scheduler's budgets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    """Limits that keep one large query from delaying the others.

    Attributes:
        max_tokens_per_task: A task's budget of batched tokens in one step.
        max_tasks_per_step: Later tasks wait until an earlier one finishes.
        time_slice_seconds: After this long in a step, a task starts no more unbatched items, and its preemptible item
            is suspended at the next layer.
        prefill_backoff_ratio: After a step that included a prefill-bound task, decode-bound tasks run alone for this
            multiple of that step's duration.
    """

    max_tokens_per_task: int = 512
    max_tasks_per_step: int = 64
    time_slice_seconds: float = 0.05
    prefill_backoff_ratio: float = 4.0


GPU_SCHEDULER_CONFIG = SchedulerConfig(max_tokens_per_task=8192)
