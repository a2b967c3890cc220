"""The step loop (resume, schedule, execute), and the rule for which thread runs it."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from counterview.core.errors import CounterviewError
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine, WorkItem, is_copying_to_host
from counterview.engine.executor import Executor, WorkerThread
from counterview.engine.scheduler import Clock, Scheduler
from counterview.engine.task import Task


class Engine:
    """Runs any number of coroutines on one backend, with continuous batching.

    A thread that waits for a task runs the steps of all tasks, so a synchronous caller needs no extra thread. The main
    thread is the exception, because Ctrl-C can interrupt it anywhere: it steps only its own tasks, and only while no
    other thread waits. Asynchronous callers, and plug-ins that call the pipeline, share one background thread.
    """

    def __init__(self, backend: Backend, clock: Clock = time.monotonic) -> None:
        self.backend = backend
        self.scheduler = Scheduler(backend.scheduler_config, clock)
        self._executor = Executor(self.scheduler, backend.preemption_points, self._lock_and_notify)
        self._tasks: list[Task[Any]] = []
        self._condition = threading.Condition()
        self._stepping_thread: threading.Thread | None = None
        self._stepper_count = 0  # threads other than the main one that are ready to step
        self._has_background_thread = False

    @property
    def running_count(self) -> int:
        """The number of unfinished tasks."""
        return sum(not task.is_done for task in self._tasks)

    def run[T](self, coroutine: ModelCoroutine[T]) -> T:
        """Run a coroutine to its end, and return its result."""
        task = Task(coroutine)
        for _ in self.iter_steps(task):
            pass
        return task.get_result()

    def iter_steps(self, task: Task[Any]) -> Generator[None, None, None]:
        """Run a task, and yield after each step. Closing the generator cancels the task."""
        is_plugin_thread = isinstance(threading.current_thread(), WorkerThread)
        with self.run_in_background(task) if is_plugin_thread else self._register(task):
            while not task.is_done:
                task.is_on_main_thread = _is_main_thread()
                with self._count_stepper(not (task.is_on_main_thread or is_plugin_thread)):
                    self._step_or_wait(lambda: task.is_done)
                yield
        yield

    @contextmanager
    def run_in_background(self, task: Task[Any]) -> Iterator[None]:
        """Run a task on the background thread, which exits when no task is left. Leaving cancels the task."""
        with self._register(task):
            with self._condition:
                if not self._has_background_thread:
                    threading.Thread(target=self._run_until_idle, name="counterview-engine", daemon=True).start()
                    self._has_background_thread = True
            yield

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Wait for the current step to end, and let no other start."""
        with self._condition:
            self._condition.wait_for(lambda: not self._stepping_thread)
            yield

    @contextmanager
    def _register(self, task: Task[Any]) -> Iterator[None]:
        with self._lock_and_notify():
            self._tasks = [*self._tasks, task]
        try:
            yield
        finally:
            with self._lock_and_notify():
                self._tasks = [other for other in self._tasks if other is not task]

    @contextmanager
    def _count_stepper(self, can_step: bool) -> Iterator[None]:
        with self._condition:
            self._stepper_count += can_step
        try:
            yield
        finally:
            with self._condition:
                self._stepper_count -= can_step
                if can_step and not self._stepper_count:
                    self._condition.notify_all()

    @contextmanager
    def _lock_and_notify(self) -> Iterator[None]:
        with self._condition:
            yield
            self._condition.notify_all()

    def _run_until_idle(self) -> None:
        with self._count_stepper(True):
            while True:
                with self._condition:
                    if not self.running_count:
                        self._has_background_thread = False
                        return
                self._step_or_wait(lambda: not self.running_count)

    def _step_or_wait(self, is_finished: Callable[[], bool]) -> None:
        """Run one step, or wait until another thread has run one or the tasks have changed."""
        thread = threading.current_thread()
        if self._stepping_thread is thread:
            raise CounterviewError("the pipeline cannot be called from inside one of its model's forward passes")
        try:
            with self._condition:
                if is_finished():
                    return
                tasks = [task for task in self._tasks if task.pending or task.is_resumable]
                if _is_main_thread():
                    tasks = [task for task in tasks if task.is_on_main_thread and not self._stepper_count]
                if self._stepping_thread or not tasks or isinstance(thread, WorkerThread):
                    self._condition.wait()
                    return
                self._stepping_thread = thread
            self._step(tasks[: self.scheduler.config.max_tasks_per_step])
        finally:
            if self._stepping_thread is thread:
                with self._lock_and_notify():
                    self._stepping_thread = None

    def _step(self, tasks: Sequence[Task[Any]]) -> None:
        with self.backend.enter_inference_mode():
            self._resume(tasks)
            output = self.scheduler.schedule(tasks)
            self._executor.execute(output)
            self.scheduler.record_step(output)
            self._resume(tasks)

    def _resume(self, tasks: Sequence[Task[Any]]) -> None:
        """Resume the tasks that have all their results. Device-to-host copies that they request run at once."""
        while tasks:
            for task in tasks:
                if task.is_resumable:
                    task.resume()
            tasks = [task for task in tasks if is_copying_to_host(task.pending)]
            copies: dict[WorkItem, list[Task[Any]]] = {}
            for task in tasks:
                for item in task.pending:
                    copies.setdefault(item, []).append(task)
            if copies:
                self._executor.run_batch(copies)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
