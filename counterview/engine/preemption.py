"""Suspends a long forward pass between two layers, so that other tasks can use the model."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

import torch

type ShouldSuspend = Callable[[], bool]


class PreemptibleForward[T]:
    """Runs `function` in a thread that only holds its stack: the thread runs only while `resume` waits for it.

    Dropping the object cancels the function.
    """

    def __init__(self, layers: Sequence[torch.nn.Module], function: Callable[[], T]) -> None:
        self._commands: SimpleQueue[ShouldSuspend | None] = SimpleQueue()  # None cancels
        self._outcomes: SimpleQueue[T | BaseException | None] = SimpleQueue()  # None means suspended
        arguments = (layers, function, self._commands, self._outcomes)
        threading.Thread(target=_run_preemptibly, args=arguments, daemon=True).start()
        weakref.finalize(self, self._commands.put, None).atexit = False

    def resume(self, should_suspend: ShouldSuspend) -> T | None:
        """Return the function's result, or None if `should_suspend()` was true at the start of a layer."""
        self._commands.put(should_suspend)
        try:
            outcome = self._outcomes.get()
        except KeyboardInterrupt:
            self._outcomes.get()  # the model must be idle before another thread steps it
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def _run_preemptibly(
    layers: Sequence[torch.nn.Module],
    function: Callable[[], Any],
    commands: SimpleQueue[ShouldSuspend | None],
    outcomes: SimpleQueue[Any],
) -> None:
    hooks, thread = ExitStack(), threading.current_thread()

    def wait_for_resume() -> None:
        if (should_suspend := commands.get()) is None:
            raise GeneratorExit

        def suspend_if_requested(*_: Any) -> None:
            if threading.current_thread() is thread and should_suspend():
                hooks.close()  # other tasks must find the model without hooks
                outcomes.put(None)
                wait_for_resume()

        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(suspend_if_requested))

    try:
        with hooks, torch.no_grad():
            wait_for_resume()
            outcome = function()
    except BaseException as error:
        outcome = None if isinstance(error, GeneratorExit) else error
    outcomes.put(outcome)
