"""Streams an answer's text as it passes its checks."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any, Self

from counterview.agents.query_context import QueryContext
from counterview.agents.state import QueryState
from counterview.agents.workflow import Workflow, run_workflow
from counterview.core.answer import Selection
from counterview.engine.task import Task
from counterview.reports import Answer


def iter_text_deltas(context: QueryContext, task: Task[Any]) -> Generator[str, None, None]:
    """Run a task, and yield the text that each engine step adds. Many deltas are empty."""
    sent_length = len(context.sink.text)
    for _ in context.runtime.engine.iter_steps(task):
        delta = context.sink.text[sent_length:]
        sent_length += len(delta)
        yield delta


class AnswerStream:
    """An iterator over an answer's text deltas. Closing it, or dropping it, cancels the query."""

    def __init__(self, workflow: Workflow, context: QueryContext) -> None:
        self._state: QueryState = {}
        self.task = Task(run_workflow(workflow, context, self._state))
        self.steps = iter_text_deltas(context, self.task)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if delta := next(filter(None, self.steps), None):
            return delta
        if self.task.is_done:
            self.task.get_result()  # raises the query's error, if any
        raise StopIteration

    def close(self) -> None:
        self.steps.close()

    @property
    def selection(self) -> Selection | None:
        """The selector's output, available from the first delta on."""
        return self._state.get("selection")

    @property
    def answer(self) -> Answer:
        """The complete answer. Reading it consumes the rest of the stream."""
        for _ in self:
            pass
        return self.task.get_result()


async def stream_events(workflow: Workflow, context: QueryContext) -> AsyncGenerator[str | Answer, None]:
    """Yield the text deltas and then the answer. The engine runs outside the event loop."""
    loop, has_progressed = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(has_progressed.set)

    task, is_done, sent_length = Task(run_workflow(workflow, context, {}), notify), False, 0
    with context.runtime.engine.run_in_background(task):
        while not is_done:
            await has_progressed.wait()
            has_progressed.clear()
            is_done = task.is_done
            if delta := context.sink.text[sent_length:]:
                sent_length += len(delta)
                yield delta
    yield task.get_result()
