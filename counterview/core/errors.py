"""Exception types, and context managers that attach a cause to them."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CounterviewError(ValueError):
    """Invalid input or settings. The message is one line; the command line prints it and exits with status 2."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class PluginError(CounterviewError):
    """A registered function raised, exited or returned an invalid value."""


class UpstreamServiceError(CounterviewError):
    """A request to another server failed. The query itself is valid, so a run stops and can be resumed."""


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> CounterviewError:
    return CounterviewError(f"unknown {kind} {name!r}; choose from: {', '.join(choices)}")


def unwrap_result[T](result: T | Exception) -> T:
    """Return `result`, or raise it if it is an exception."""
    if isinstance(result, Exception):
        raise result
    return result


def redact_secrets(text: str, *secrets: str) -> str:
    """Replace the given secrets, the values of `*API_KEY` variables, and anything shaped like an OpenAI key."""
    for secret in (*secrets, *(value for name, value in os.environ.items() if name.endswith("API_KEY"))):
        text = text.replace(secret, "[key]") if len(secret) >= 6 else text
    return re.sub(r"\bsk-[\w*-]{6,}", "[key]", text)


@contextmanager
def wrap_plugin_errors(plugin_name: str) -> Iterator[None]:
    """Convert what a plug-in raises, including `SystemExit` and `CancelledError`, to a `PluginError` that names it."""
    try:
        yield
    except (CounterviewError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise PluginError(f"{plugin_name} failed: {type(error).__name__}: {error}") from error


@contextmanager
def attach_error_path(path: object) -> Iterator[None]:
    """Set `filename` on an `OSError` that has none, such as ENOSPC from a write."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed optional import to an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"in Counterview's directory, run: pip install '.[{extra}]'"
        raise CounterviewError(f"{error.name} is missing. It comes with the `{extra}` extra: {advice}") from None
