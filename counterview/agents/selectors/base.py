"""The selector protocol and registry."""

from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from PIL import Image

from counterview.core.answer import Selection
from counterview.core.method import ChoiceConfig
from counterview.core.registry import Registry
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine
from counterview.engine.engine import Engine
from counterview.models.types import Prompt


@dataclass(frozen=True, eq=False)
class Request:
    """A selector's input.

    Attributes:
        question: The question, without any suffix.
        options: The choices on offer, each with its `name`, `description`, `defeats` and `examples`.
        seed: The query's seed.
        backend: The model. Its coroutines can be called with `yield from`, or passed to `engine.run`.
        engine: Runs a model coroutine for a selector that is a plain function.
        prompt: Returns the query's prompt under an augmentation, or the unmodified one for None.
        cache: For a built-in selector's state. `Pipeline.clear_caches` empties it.
    """

    question: str
    options: tuple[ChoiceConfig, ...]
    seed: int
    backend: Backend
    engine: Engine
    prompt: Callable[[str | None], Prompt]
    cache: MutableMapping[Hashable, Any]

    @property
    def names(self) -> list[str]:
        return [option.name for option in self.options]

    @property
    def images(self) -> list[Image.Image]:
        return [image.pixels.copy() for image in self.prompt(None).lazy_images]


@runtime_checkable
class Selector(Protocol):
    """Returns one of `request.names`, as a string or as a `Selection` with a reason.

    `select` runs in a thread of its own, so it may block. If it is a generator, it is a model coroutine, and shares
    forward passes with other queries. A selector may also have a `name`, a batched `select_many(requests)`, and
    `question_only = True`, which allows its choice to be cached per question.
    """

    def select(self, request: Request) -> str | Selection | ModelCoroutine[str | Selection]: ...


class BuiltinSelector:
    """Marks a selector whose coroutine runs on the engine's thread."""


SELECTORS: Registry[Any] = Registry("selector")


def register_selector[T](name: str) -> Callable[[T], T]:
    """Return a decorator that registers a `function(request)`, a `Selector` or a class of selectors.

    A class is instantiated with the method's `selector_options` as keyword arguments.

    Args:
        name: What a method's `selector` setting calls it.

    Raises:
        CounterviewError: If `name` is invalid.
    """

    def register(selector: T) -> T:
        SELECTORS.add(name, selector)
        return selector

    return register
