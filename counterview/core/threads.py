"""Keeps idle OpenMP thread pools from slowing the model."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_temporary_thread[T](function: Callable[[], T]) -> T:
    """Call `function` in a thread that exits afterwards.

    A thread that has used torch keeps an OpenMP pool until it exits. With more pool threads than cores, OpenMP stops
    spin-waiting, and forward passes on a CPU take about a quarter longer.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # a daemon, so that Ctrl-C does not wait for it
    thread.start()
    thread.join()
    return future.result()
