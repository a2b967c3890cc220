"""The check registry, and the coroutine form in which built-in checks are written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from counterview.agents.query_context import QueryContext
from counterview.agents.round_planner import RoundPlan
from counterview.core.lazy_image import LazyImage
from counterview.core.method import PLUGINS
from counterview.core.registry import Registry, get_docstring_summary
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine


class CheckInputs(NamedTuple):
    context: QueryContext
    decoder: FusionDecoder
    views: Mapping[str, Sequence[LazyImage]]  # those in the check's `view_names`


type CheckPredicate = Callable[[QueryContext, Draft], bool]
type CheckFunction = Callable[[CheckInputs, Draft], ModelCoroutine[Draft]]


@dataclass(frozen=True)
class RegisteredCheck:
    """A check and its predicate.

    Attributes:
        run: Verifies `draft.unverified_text` and returns the draft, which it may have truncated or extended. Whatever
            text is then unverified goes to the next check, and after the last it is streamed.
        applies: While it is true, decoding stops at each sentence's end and the text is held back.
        view_names: The views that `augment` builds for it.
    """

    run: CheckFunction
    applies: CheckPredicate
    description: str
    view_names: tuple[str, ...] = ()
    is_plugin: bool = False


CHECKS: Registry[RegisteredCheck] = Registry("check")
RENAMED_CHECKS = {"things": "claims"}  # method files and runs of release 0.3 store the first name


def register_builtin_check[F: CheckFunction](name: str, applies: CheckPredicate, *view_names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CHECKS.add(name, RegisteredCheck(function, applies, get_docstring_summary(function), view_names))
        return function

    return register


def resolve_checks(names: Iterable[str]) -> list[RegisteredCheck]:
    """Look up checks by name. `PLUGINS` stands for every check that a user has registered."""
    plugin_names = [name for name in CHECKS if CHECKS[name].is_plugin]
    expanded = (each for name in names for each in (plugin_names if name == PLUGINS else [name]))
    return [
        CHECKS[name]
        for name in dict.fromkeys(name if name in CHECKS else RENAMED_CHECKS.get(name, name) for name in expanded)
    ]


def list_applicable_checks(context: QueryContext, plan: RoundPlan, draft: Draft) -> list[RegisteredCheck]:
    """A continuation or a structured answer gets none, since a check needs whole sentences."""
    if context.query.assistant_prefix or context.query.response_format:
        return []
    return [check for check in resolve_checks(plan.checks) if check.applies(context, draft)]
