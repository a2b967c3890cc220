"""The graph's input, output and state schemas."""

from typing import Annotated, Any, TypedDict

from langchain_core.messages import AnyMessage
from langgraph.channels import UntrackedValue
from langgraph.graph import add_messages
from langgraph.managed import RemainingSteps

from counterview.agents.state import QueryState
from counterview.agents.state import View as View  # checkpoints of release 0.3 name it by this module
from counterview.core.answer import Selection
from counterview.core.query import QueryOptions
from counterview.reports import Answer


class GraphInput(QueryOptions, total=False):
    messages: Annotated[list[AnyMessage], add_messages]  # answered unless `question` is given
    image: Any  # a path, a data URL, bytes or a PIL image, or a list of them
    question: Any  # a string, or a list of strings and images


class GraphOutput(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    selection: Selection | None
    answer: Answer


class GraphState(GraphInput, QueryState, total=False):
    reply_id: str
    is_chat: bool  # whether this run answers `messages`
    taken: list[Any]  # the previous run's question and last message id. Checkpoints store it under this key
    context: Annotated[Any, UntrackedValue(Any, guard=False)]  # the `QueryContext`, which is rebuilt after a resume
    remaining_steps: RemainingSteps
