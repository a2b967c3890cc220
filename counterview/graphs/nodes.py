"""Adapts the workflow's steps to LangGraph nodes: parses the input, streams events and supports cancellation."""

import asyncio
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.config import get_stream_writer
from langgraph.graph.message import push_message
from langgraph.types import Send

from counterview.agents.query_context import QueryContext
from counterview.agents.steps import get_published_text
from counterview.agents.streaming import iter_text_deltas
from counterview.agents.workflow import FIRST_STEP, Branch, Workflow, run_branch, run_workflow
from counterview.core.errors import CounterviewError
from counterview.core.messages import parse_messages
from counterview.core.query import Query, QueryOptions
from counterview.engine.coroutines import ModelCoroutine
from counterview.engine.task import Task
from counterview.graphs.chat_model import to_ai_message

type Update = dict[str, Any]

MIN_REMAINING_STEPS = 4  # with fewer, another round of decode and check could exceed LangGraph's recursion limit


class GraphNodes:
    def __init__(self, workflow: Workflow, create_context: Callable[[Query], QueryContext]) -> None:
        self._workflow, self._create_context = workflow, create_context

    def create_node(self, step: str) -> RunnableLambda[Any, Update]:
        """In an async run the step gets a thread, which stops when the run is cancelled."""
        run = partial(self._run_node, step)

        def run_sync(state: Any, config: RunnableConfig) -> Update:
            return run(state, config, Event())

        async def run_async(state: Any, config: RunnableConfig) -> Update:
            is_cancelled = Event()
            try:
                return await asyncio.to_thread(run, state, config, is_cancelled)
            finally:
                is_cancelled.set()

        return RunnableLambda(run_sync, run_async, name=step)

    def create_router(self, step: str) -> Callable[[Any], list[Send | str]]:
        def route(state: Any) -> list[Send | str]:
            choose_branches = self._workflow[step].route
            assert choose_branches
            branches = choose_branches(self._get_context(state), state)
            return [b.step if b.name is None else Send(b.step, {**state, "name": b.name}) for b in branches]

        return route

    def _run_node(self, step: str, state: Any, config: RunnableConfig, is_cancelled: Event) -> Update:
        update = _start_run(state) if step == FIRST_STEP else {}
        state = {**state, **update}
        context, emit = self._get_context(state), _get_event_writer(config)
        context.sink.text = get_published_text(context, state["draft"]) if step != FIRST_STEP else ""

        task = Task(self._run_step(step, context, state))
        with closing(iter_text_deltas(context, task)) as deltas:
            for delta in deltas:
                if is_cancelled.is_set():
                    break
                if delta:
                    emit({"text": delta})
                    push_message(AIMessageChunk(content=delta, id=state["reply_id"]), state_key=None)
        update |= task.get_result()

        if step == FIRST_STEP:
            emit({"selection": update["selection"]})
        if "answer" not in update:
            return update if "name" in state else update | {"context": context}
        messages = [to_ai_message(update["answer"], id=state["reply_id"])] if state["is_chat"] else []
        return update | ({"messages": messages} if messages else {})

    def _run_step(self, step: str, context: QueryContext, state: Any) -> ModelCoroutine[Any]:
        """Near the recursion limit, the `check` node finishes the loop itself, so an answer can have any length."""
        if step == "check" and state["remaining_steps"] < MIN_REMAINING_STEPS:
            answer = yield from run_workflow(self._workflow, context, state, step)
            return {"draft": state["draft"], "answer": answer}
        return (yield from run_branch(self._workflow, context, state, Branch(step, state.get("name"))))

    def _get_context(self, state: Mapping[str, Any]) -> QueryContext:
        return state.get("context") or self._create_context(_parse_query(state))


def _start_run(state: Mapping[str, Any]) -> Update:
    """Reset what a checkpointed thread's previous run left in the state."""
    inputs = [state.get("question"), state["messages"][-1].id if state.get("messages") else None]
    is_chat = bool(state.get("messages"))
    if is_chat and "question" in state:
        # A question takes precedence, unless it is left over from the previous run and the messages are new.
        previous = state.get("taken")
        is_left_over = previous is not None and inputs[0] == previous[0] and inputs[1] != previous[1]
        is_chat = is_left_over and state["messages"][-1].type == "human"
    reply_id = f"counterview-{uuid.uuid4()}"
    return {"is_chat": is_chat, "taken": inputs, "reply_id": reply_id, "views": None, "prompts": None, "context": None}


def _parse_query(state: Mapping[str, Any]) -> Query:
    options = {key: state[key] for key in QueryOptions.__annotations__ if key in state}
    if state["is_chat"]:
        images = {} if "question" in state else {"image": state.get("image")}
        return Query.parse(options | images | parse_messages([*(state.get("history") or ()), *state["messages"]]))
    if "image" not in state:  # LangGraph silently drops a misspelled key
        raise CounterviewError("the graph's input needs `image` (one, a list, or None) and `question`, or `messages`")
    return Query.parse(options | {key: state[key] for key in ("image", "question") if key in state})


def _get_event_writer(config: RunnableConfig) -> Callable[[dict[str, Any]], None]:
    """Events go to the config's `listener`, on the node's thread, or else to the `custom` stream."""
    return config.get("configurable", {}).get("listener") or get_stream_writer()
