"""Instantiates selectors, isolates them from the engine, validates their output and caches it."""

import inspect
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from counterview.agents.selectors.base import SELECTORS, BuiltinSelector, Request, Selector
from counterview.core.answer import Selection
from counterview.core.errors import CounterviewError, PluginError, make_unknown_name_error, wrap_plugin_errors
from counterview.core.method import ChoiceConfig, Method
from counterview.core.registry import get_parameters
from counterview.engine.coroutines import ExecutionMode, ModelCoroutine, WorkItem, isolate_coroutine, submit_work

MAX_SELECTOR_INSTANCES = 64


@dataclass(frozen=True, eq=False)
class ResolvedSelector:
    instance: Any
    name: str
    is_override: bool  # whether the user passed it in place of the method's own

    def select(self, request: Request) -> ModelCoroutine[Selection]:
        cache, key = request.cache, self.get_cache_key(request.question, request.options)
        # While a choice is being made, the cache holds the request, so equal requests become one work item.
        cached = cache.setdefault(key, request) if key else request
        if isinstance(cached, Selection):
            return cached.model_copy(deep=True)
        try:
            output = yield from self._call(request, cached)
        finally:
            if isinstance(cache.get(key), Request):
                del cache[key]
        selection = self._parse_output(output, request)
        if key:
            cache[key] = selection.model_copy(deep=True)
        return selection

    def get_cache_key(self, question: str, options: tuple[ChoiceConfig, ...]) -> Hashable | None:
        return (self, question, options) if getattr(self.instance, "question_only", False) else None

    def _call(self, request: Request, shared_request: Request) -> ModelCoroutine[Any]:
        function = getattr(self.instance, "select", self.instance)
        if not inspect.isgeneratorfunction(function):
            return (yield from submit_work([WorkItem(self._select_many, shared_request, ExecutionMode.THREADED)]))[0]

        def run() -> ModelCoroutine[Any]:
            with wrap_plugin_errors(f"selector {self.name!r}"):
                return (yield from function(request))

        return (yield from run() if isinstance(self.instance, BuiltinSelector) else isolate_coroutine(run()))

    def _select_many(self, requests: list[Request]) -> list[Any]:
        with wrap_plugin_errors(f"selector {self.name!r}"):
            if hasattr(self.instance, "select_many"):
                return [output for output, _ in zip(self.instance.select_many(requests), requests, strict=True)]
            return [getattr(self.instance, "select", self.instance)(request) for request in requests]

    def _parse_output(self, output: Any, request: Request) -> Selection:
        choice = output.choice or output.augmentation if isinstance(output, Selection) else output
        if choice not in request.names:
            names = ", ".join(request.names)
            raise PluginError(f"selector {self.name!r} chose {choice!r:.60}, which is not one of: {names}")
        augmentation = request.options[request.names.index(choice)].augmentation
        reason = output.model_dump(include={"reason", "is_generated"}) if isinstance(output, Selection) else {}
        return Selection(augmentation=augmentation, choice=choice, selector=self.name, pool=request.names, **reason)


class SelectorManager:
    """Finds the selector that serves a method. `override` replaces every method's own."""

    def __init__(self, override: str | Selector | None) -> None:
        if not (override is None or isinstance(override, str | Selector) or callable(override)):
            raise CounterviewError(f"selector must be a name or have select(request), unlike {type(override).__name__}")
        self._override = override
        self._lock = threading.Lock()
        self._instances: LRUCache[Hashable, ResolvedSelector] = LRUCache(MAX_SELECTOR_INSTANCES)

    def resolve(self, method: Method) -> ResolvedSelector | None:
        if method.selector is None:
            return None
        source = method.selector if self._override is None else self._override
        key = (source, id(SELECTORS[source]), repr(method.selector_options)) if isinstance(source, str) else None
        with self._lock:
            selector = self._instances.get(key)
        if selector is None:  # a constructor is user code, so it runs outside the lock
            if isinstance(source, str):
                selector = ResolvedSelector(
                    _instantiate(source, method.selector_options), source, self._override is not None
                )
            else:
                name = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
                selector = ResolvedSelector(source, str(name), is_override=True)
        with self._lock:
            return self._instances.setdefault(key, selector)


def _instantiate(name: str, options: Mapping[str, Any]) -> Any:
    entry = SELECTORS[name]
    parameters = get_parameters(entry) if isinstance(entry, type) else {}
    for key, value in options.items():
        if key not in parameters:
            raise make_unknown_name_error(f"option of selector {name}", key, parameters or ["(it has none)"])
        if isinstance(parameters[key].default, bool) and not isinstance(value, bool):
            raise CounterviewError(f"option {key} of selector {name} must be true or false, not {value!r}")
    with wrap_plugin_errors(f"selector {name!r}"):
        return entry(**options) if isinstance(entry, type) else entry
