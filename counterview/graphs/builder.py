"""Compiles the workflow to a LangGraph `StateGraph`."""

import copy
from collections.abc import Callable
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from counterview.agents.query_context import QueryContext
from counterview.agents.workflow import FIRST_STEP, Workflow
from counterview.core.query import Query
from counterview.graphs.langgraph_compat import accept_undeferred_checkpoints
from counterview.graphs.nodes import GraphNodes
from counterview.graphs.serialization import CheckpointSerializer
from counterview.graphs.state import GraphInput, GraphOutput, GraphState

Graph = CompiledStateGraph[GraphState, None, GraphInput, GraphOutput]

JOIN_STEP = "decode"  # deferred, so that it also waits for any node that a user adds to `graph.builder`


def build_graph(workflow: Workflow, create_context: Callable[[Query], QueryContext], checkpointer: Any = None) -> Graph:
    nodes = GraphNodes(workflow, create_context)
    builder: Any = StateGraph(GraphState, input_schema=GraphInput, output_schema=GraphOutput)
    builder.add_edge(START, FIRST_STEP)
    for name, step in workflow.items():
        builder.add_node(name, nodes.create_node(name), defer=name == JOIN_STEP)
        if step.route:
            builder.add_conditional_edges(name, nodes.create_router(name), list(step.successors))
        else:
            builder.add_edge(name, *step.successors)
    if isinstance(checkpointer, BaseCheckpointSaver):
        checkpointer = copy.copy(checkpointer)  # shares the storage, and leaves the user's object unmodified
        checkpointer.serde = CheckpointSerializer(checkpointer.serde)
    # False, unlike None, keeps a parent graph from checkpointing these images with a serializer that cannot store them.
    graph = builder.compile(checkpointer or False, name="counterview")
    accept_undeferred_checkpoints(graph, JOIN_STEP)
    return graph
