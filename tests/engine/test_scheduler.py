"""The scheduling policy, without a model or a thread."""

from types import SimpleNamespace

from counterview.engine.config import SchedulerConfig
from counterview.engine.coroutines import ExecutionMode, WorkItem, submit_work
from counterview.engine.scheduler import Scheduler
from counterview.engine.task import Task


def start_task(*items):
    task = Task(submit_work(items))
    task.resume()
    return task


def test_equal_items_are_batched_once_within_each_tasks_token_budget():
    items = [WorkItem(list, index, token_count=6) for index in range(3)]
    first, second = start_task(*items), start_task(items[0])
    output = Scheduler(SchedulerConfig(max_tokens_per_task=12), lambda: 0).schedule([first])
    assert list(output.batched[list]) == items[:2]
    output = Scheduler(SchedulerConfig(), lambda: 0).schedule([first, second])
    assert output.batched[list] == {items[0]: [first, second], items[1]: [first], items[2]: [first]}


def test_prefill_bound_tasks_back_off_and_take_turns():
    clock = SimpleNamespace(now=0.0)
    scheduler = Scheduler(SchedulerConfig(prefill_backoff_ratio=4), lambda: clock.now)
    first, second = (start_task(WorkItem(list, name, ExecutionMode.PREEMPTIBLE)) for name in "ab")
    decoding, admitted = start_task(WorkItem(list, "token")), []
    for _ in range(11):
        output = scheduler.schedule([first, second, decoding])
        assert output.batched
        clock.now += 1
        scheduler.record_step(output)
        admitted.append(output.prefill_task)
    assert admitted == [first, *[None] * 4, second, *[None] * 4, first]
    assert scheduler.schedule([first, second]).prefill_task is second
