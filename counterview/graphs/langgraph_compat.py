"""Every use of LangGraph's private API. `tests/graphs/test_langgraph_compat.py` fails if one of them changes."""

from collections.abc import Iterable
from typing import Any, Self

from langgraph.channels.last_value import LastValueAfterFinish
from langgraph.checkpoint.serde import _msgpack
from langgraph.graph.state import CompiledStateGraph


def allow_checkpoint_types(types: Iterable[tuple[str, str]]) -> None:
    """Let every checkpointer in the process load these (module, class) pairs, including a parent graph's."""
    _msgpack.SAFE_MSGPACK_TYPES |= set(types)


def accept_undeferred_checkpoints(graph: CompiledStateGraph[Any, Any, Any, Any], node: str) -> None:
    """Let a deferred node resume from a checkpoint that was written before the node was deferred."""
    key = f"branch:to:{node}"
    if not isinstance(graph.channels[key], LastValueAfterFinish):
        raise TypeError(f"LangGraph's channel {key} is no longer a LastValueAfterFinish")
    graph.channels[key] = _MigratingTrigger(Any, key)


class _MigratingTrigger(LastValueAfterFinish[Any]):
    """A deferred node's trigger is stored as (value, is_finished). That of an ordinary node is stored as None."""

    def from_checkpoint(self, checkpoint: Any) -> Self:
        return super().from_checkpoint((None, True) if checkpoint is None else checkpoint)
