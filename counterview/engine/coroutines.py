"""Model coroutines: generators that yield work items and are sent their results.

One coroutine calls another with `yield from`, so selectors, the decoder and checks are ordinary control flow. The
engine batches the work items of all running coroutines.
"""

import math
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from counterview.core.errors import unwrap_result

type BatchFunction = Callable[[list[Any]], Sequence[Any]]  # returns one result, or one exception, per argument


class ExecutionMode(Enum):
    BATCHED = auto()  # one call for the items of all tasks
    UNBATCHED = auto()  # one forward pass per item
    PREEMPTIBLE = auto()  # one long forward pass per item, which is suspended between layers
    THREADED = auto()  # may block or run user code, so it runs outside the engine's step


@dataclass(frozen=True)
class WorkItem:
    """One argument to a batch function. Equal items are computed once."""

    function: BatchFunction
    argument: Hashable
    mode: ExecutionMode = ExecutionMode.BATCHED
    token_count: int = 1  # an estimate, for the scheduler's budget
    locality: Hashable = None  # items with equal keys share a prefix, and are scheduled together


type ModelCoroutine[T] = Generator[list[WorkItem], list[Any], T]


def submit_work(items: Iterable[WorkItem]) -> ModelCoroutine[list[Any]]:
    """Return the items' results, and raise the first that is an exception."""
    items = list(items)
    return list(map(unwrap_result, (yield items))) if items else []


def run_in_thread[T](function: Callable[[], T]) -> ModelCoroutine[T]:
    """Call `function` in a thread of its own, where it may block or call the pipeline."""
    [result] = yield from submit_work([WorkItem(partial(_call_once, function), None, ExecutionMode.THREADED)])
    return result


def call_isolated[T](function: Callable[[], T], is_plugin: bool) -> ModelCoroutine[T]:
    """Call built-in code inline, and user code in a thread of its own."""
    return (yield from run_in_thread(function)) if is_plugin else function()


def isolate_coroutine[T](coroutine: ModelCoroutine[T]) -> ModelCoroutine[T]:
    """Run a user's coroutine. Its code runs in threads, while its work items are batched like any others."""

    def resume(results: Any) -> tuple[bool, Any]:
        try:
            return False, coroutine.send(results)
        except StopIteration as stop:
            return True, stop.value

    is_done, output = yield from run_in_thread(partial(resume, None))
    while not is_done:
        is_done, output = yield from run_in_thread(partial(resume, (yield output)))
    return output


def _call_once(function: Callable[[], Any], _: list[None]) -> list[Any]:
    return [function()]


def copy_to_host(tensor: Tensor) -> ModelCoroutine[Any]:
    """Return a small tensor as a list or a number. All such requests in a step share one device-to-host copy."""
    if not tensor.is_cpu:
        [tensor] = yield from submit_work([WorkItem(_copy_batch_to_host, tensor)])
    return tensor.tolist()


def is_copying_to_host(items: Sequence[WorkItem]) -> bool:
    """Such items run immediately, so that a coroutine that copies stays in the same batch as those that do not."""
    return bool(items) and all(item.function is _copy_batch_to_host for item in items)


def _copy_batch_to_host(tensors: list[Tensor]) -> list[Tensor]:
    joined = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors)]


def gather_results[T](
    coroutines: Iterable[ModelCoroutine[T]], max_concurrency: float = math.inf
) -> ModelCoroutine[list[T]]:
    """Run coroutines concurrently, so that they share forward passes. Return their results in order."""
    unstarted = enumerate(coroutines)
    results: dict[int, T] = {}
    running: dict[int, tuple[ModelCoroutine[T], list[WorkItem]]] = {}

    def resume(index: int, coroutine: ModelCoroutine[T], item_results: Any) -> None:
        running.pop(index, None)
        try:
            running[index] = coroutine, coroutine.send(item_results)
        except StopIteration as stop:
            results[index] = stop.value

    while True:
        while len(running) < max_concurrency and (entry := next(unstarted, None)):
            resume(*entry, None)
        if not running:
            return [results[index] for index in sorted(results)]
        waiting = {index: entry for index, entry in running.items() if is_copying_to_host(entry[1])} or dict(running)
        item_results = iter((yield [item for _, items in waiting.values() for item in items]))
        for index, (coroutine, items) in waiting.items():
            resume(index, coroutine, list(islice(item_results, len(items))))


def catch_exception[T](coroutine: ModelCoroutine[T]) -> ModelCoroutine[T | Exception]:
    """Return the coroutine's result or its exception, so that a failure does not end the coroutines beside it."""
    try:
        return (yield from coroutine)
    except Exception as error:
        return error
