"""The generic name-to-entry registry that plug-ins extend."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.core.plugins import load_installed_plugins


class Registry[T]:
    """Iterates over names in registration order. Installed plug-ins load on the first lookup."""

    def __init__(self, kind: str, reserved: tuple[str, ...] = ()) -> None:
        self.kind = kind
        self._reserved = reserved
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        """Register `entry`, replacing any entry with the same name."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
            raise CounterviewError(f"invalid {self.kind} name {name!r}: use only letters, digits, - and _")
        if name in self._reserved:
            raise CounterviewError(f"invalid {self.kind} name {name!r}: it is reserved")
        self._entries[name] = entry

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise make_unknown_name_error(self.kind, name, self)
        return self._entries[name]

    def __contains__(self, name: str) -> bool:
        load_installed_plugins()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        load_installed_plugins()
        return iter(list(self._entries))


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, whose annotations may use names imported only under `TYPE_CHECKING`."""
    if sys.version_info < (3, 14):  # for the GPU tests: see ruff's target-version in pyproject.toml
        return inspect.signature(function).parameters
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def get_docstring_summary(documented: object) -> str:
    """Return the first line of the docstring, or an empty string."""
    return (documented.__doc__ or "").strip().partition("\n")[0]
