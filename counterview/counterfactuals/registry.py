"""The prompt variant registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from counterview.core.errors import CounterviewError, PluginError, wrap_plugin_errors
from counterview.core.method import RESERVED
from counterview.core.registry import Registry, get_docstring_summary

Role = Literal["support", "contrast"]
RewriteFunction = Callable[[str], str | None]


@dataclass(frozen=True)
class PromptVariant:
    """A registered prompt variant. `register_prompt_variant` documents the fields."""

    name: str
    function: RewriteFunction
    description: str
    brief: bool
    role: Role | None
    is_plugin: bool

    def __call__(self, question: str) -> str | None:
        with wrap_plugin_errors(f"prompt variant {self.name!r}"):
            text = self.function(question)
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise PluginError(f"prompt variant {self.name!r} returned {text!r:.60}; expected a non-empty str or None")
        return text


PROMPT_VARIANTS: Registry[PromptVariant] = Registry("prompt variant", RESERVED)


def register_prompt_variant[F: RewriteFunction](
    name: str,
    brief: bool = False,
    *,
    role: Role | None = "support",
    description: str | None = None,
    is_plugin: bool = True,
) -> Callable[[F], F]:
    """Return a decorator that registers `function(question)` as a prompt variant.

    The function returns the rewritten question, or None if the variant does not apply, which omits its rounds. It may
    be called from several threads at once. If it raises or returns anything else, the query fails with a
    `CounterviewError` that names the variant.

    Args:
        name: The name that methods use for it: letters, digits, `-` and `_`. An existing entry is replaced.
        brief: Whether its rounds request a one-word answer. This applies only if the rewritten text ends in `?` and
            the query has no `suffix`.
        role: How the default method uses it: "support" if it keeps the question's meaning, "contrast" if it reverses or
            removes it, and None to use it only in methods that name it.
        description: The text that `counterview list` prints. Defaults to the first line of the function's docstring.
        is_plugin: False marks Counterview's built-in variants. Leave it True.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        CounterviewError: If `name` is invalid or reserved, or `role` is unknown.
    """
    if not isinstance(name, str):
        raise CounterviewError('register_prompt_variant requires a name: @register_prompt_variant("name")')
    if role not in (*get_args(Role), None):
        raise CounterviewError(f'role must be "support", "contrast" or None, not {role!r:.40}')

    def register(function: F) -> F:
        summary = get_docstring_summary(function) if description is None else description
        PROMPT_VARIANTS.add(name, PromptVariant(name, function, summary, brief, role, is_plugin))
        return function

    return register
