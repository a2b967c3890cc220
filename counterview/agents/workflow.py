"""The one definition of a query's steps and their order.

`graphs.builder` compiles this table to a LangGraph graph. `run_workflow` runs the same table as a single coroutine, for
streaming and batches.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from counterview.agents import steps
from counterview.agents.checks.registry import list_applicable_checks
from counterview.agents.confidence import needs_short_answer
from counterview.agents.query_context import QueryContext
from counterview.agents.round_inputs import list_plans
from counterview.agents.state import QueryState, apply_update, merge_views
from counterview.augmentations import AUGMENTATIONS
from counterview.core.answer import Selection
from counterview.core.errors import PluginError, wrap_plugin_errors
from counterview.counterfactuals import PROMPT_VARIANTS
from counterview.counterfactuals.short_answer import SHORT_ANSWER_VARIANT
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, gather_results, run_in_thread
from counterview.reports import Answer

type UserNode = Callable[[dict[str, Any]], Mapping[str, Any] | None]

FIRST_STEP, END = "select", "__end__"
USER_WRITABLE_KEYS = ("selection", "views", "prompts")


class Branch(NamedTuple):
    """One execution of a step. A fan-out step runs once per `name`."""

    step: str
    name: str | None = None


@dataclass(frozen=True)
class WorkflowStep:
    """A step, and either its only successor or the function that chooses among its successors."""

    run: Callable[..., ModelCoroutine[QueryState]]
    successors: tuple[str, ...]
    route: Callable[[QueryContext, QueryState], list[Branch]] | None = None


type Workflow = Mapping[str, WorkflowStep]


def build_workflow(user_nodes: Mapping[str, UserNode]) -> Workflow:
    """select → (augment, vary)… → user nodes → decode ⇄ check → END."""
    join, *later = [*user_nodes, "decode"]
    return {
        "select": WorkflowStep(steps.run_select, ("augment", "vary", join), partial(_fan_out, join)),
        "augment": WorkflowStep(steps.run_augment, (join,)),
        "vary": WorkflowStep(steps.run_vary, (join,)),
        **{
            name: WorkflowStep(partial(_run_user_node, name, node), (successor,))
            for (name, node), successor in zip(user_nodes.items(), later)
        },
        "decode": WorkflowStep(steps.run_decode, ("check",)),
        "check": WorkflowStep(steps.run_check, ("decode", END), _repeat_until_final),
    }


def run_workflow(
    workflow: Workflow, context: QueryContext, state: QueryState, first_step: str = FIRST_STEP
) -> ModelCoroutine[Answer]:
    """Run from `first_step` to the end, and update `state` in place."""
    branches: Sequence[Branch] = [Branch(first_step)]
    while branches[0].step != END:
        for update in (yield from gather_results(run_branch(workflow, context, state, branch) for branch in branches)):
            apply_update(state, update)
        step = workflow[branches[0].step]  # parallel branches have the same successor
        branches = step.route(context, state) if step.route else [Branch(step.successors[0])]
    return state["answer"]


def run_branch(
    workflow: Workflow, context: QueryContext, state: QueryState, branch: Branch
) -> ModelCoroutine[QueryState]:
    arguments = () if branch.name is None else (branch.name,)
    return workflow[branch.step].run(context, state, *arguments)


def _fan_out(join: str, context: QueryContext, state: QueryState) -> list[Branch]:
    plans = list_plans(context, state)
    checks = list_applicable_checks(context, plans[-1], Draft())
    branches = [Branch("augment", name) for plan in plans for name in plan.view_names]
    branches += [Branch("augment", name) for check in checks for name in check.view_names]
    branches += [Branch("vary", name) for plan in plans for name in plan.variant_names]
    branches += [Branch("vary", SHORT_ANSWER_VARIANT)] if plans[-1].checks and needs_short_answer(context) else []
    return list(dict.fromkeys(branches)) or [Branch(join)]


def _repeat_until_final(context: QueryContext, state: QueryState) -> list[Branch]:
    return [Branch(END if state["draft"].is_final else "decode")]


def _run_user_node(name: str, node: UserNode, context: QueryContext, state: Any) -> ModelCoroutine[QueryState]:
    def call_node() -> Any:
        inputs: dict[str, Any] = {
            "question": context.query.question,
            "images": [image.pixels.copy() for image in context.images],
        }
        inputs |= {"selection": state["selection"]} | {key: dict(state.get(key, {})) for key in ("views", "prompts")}
        with wrap_plugin_errors(f"node {name!r}"):
            update = dict(node(inputs) or {})
        if invalid_keys := update.keys() - set(USER_WRITABLE_KEYS):
            raise PluginError(
                f"node {name!r} returned {min(invalid_keys)!r}; it can set {', '.join(USER_WRITABLE_KEYS)}"
            )
        if not isinstance(update.get("selection"), Selection | None):
            raise PluginError(f"node {name!r} returned selection={update['selection']!r:.60}, which is no Selection")
        for key, registry in (("views", AUGMENTATIONS), ("prompts", PROMPT_VARIANTS)):
            if not isinstance(update.get(key, {}), Mapping) or any(n not in registry for n in update.get(key, {})):
                raise PluginError(f"node {name!r} must return {key} as a mapping with keys among {', '.join(registry)}")
        if not all(isinstance(text, str | tuple | list | None) for text in update.get("prompts", {}).values()):
            raise PluginError(f"node {name!r} returned a prompt that is neither text nor None")
        return update | ({"views": merge_views({}, update["views"])} if "views" in update else {})

    return (yield from run_in_thread(call_node))
