"""Loads and saves methods: presets, and users' TOML files."""

import os
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w

from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.core.method import Method
from counterview.core.method_migration import migrate_method

type MethodSource = str | os.PathLike[str] | Method | Mapping[str, Any]


def get_presets() -> dict[str, Method]:
    """Return the current presets. Earlier versions, such as `fused@0.2`, load by name but are not listed."""
    return _read_presets("papers.toml") | _read_presets("fused.toml")


def load_method(source: MethodSource) -> Method:
    """Load a method.

    Args:
        source: A preset's name, the path of a TOML file, a mapping of settings, or a `Method`. In a file or a mapping,
            `base` names a preset to start from.

    Returns:
        The method, migrated to the current format.

    Raises:
        CounterviewError: If the source cannot be read, or a setting is unknown or invalid.
    """
    if isinstance(source, Method):
        return source
    if isinstance(source, Mapping):
        return _parse_table(dict(source), "method", is_stored="format" in source)
    if isinstance(source, str) and source in _get_all_presets():
        return _get_all_presets()[source]
    path = Path(source if isinstance(source, str | os.PathLike) else repr(source))
    if path.suffix.lower() != ".toml" and not os.path.isfile(path):
        raise make_unknown_name_error("method", str(source)[:80], [*get_presets(), "or a .toml file"])
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CounterviewError(f"{path}: {getattr(error, 'strerror', f'not TOML in UTF-8 ({error})')}") from None
    return _parse_table({"name": path.stem, **table}, str(path), is_stored=True)


def save_method(method: Method, path: Path) -> None:
    table = {"format": method.format, **method.model_dump(exclude_unset=True, exclude_none=True)}
    path.write_text(tomli_w.dumps(table), "utf-8")


@cache
def _read_presets(file: str) -> dict[str, Method]:
    tables = tomllib.loads((files(__package__) / "methods" / file).read_text("utf-8"))
    return {name: Method.parse({"name": name, **table}) for name, table in tables.items()}


def _get_all_presets() -> dict[str, Method]:
    return get_presets() | _read_presets("legacy.toml")


def _parse_table(table: dict[str, Any], origin: str, is_stored: bool) -> Method:
    """A stored table without `format` has format 1, which allowed settings that have no effect."""
    is_format_1 = is_stored and table.get("format", 1) == 1
    if is_format_1:
        table = migrate_method(table, lambda name: _get_all_presets()[name].model_dump())
    if (base := table.pop("base", None)) is None:
        method = Method.parse(table | {"changed": list(_flatten_keys(table))}, origin)
    elif not isinstance(base, str) or base not in _get_all_presets():
        raise make_unknown_name_error("base method", base, get_presets())
    else:
        try:
            method = _get_all_presets()[base].with_settings(
                {"description": "", "name": "custom", **_flatten_keys(table)}
            )
        except CounterviewError as error:
            raise CounterviewError(f"{origin}: {error}") from None
    return method.model_copy(update={"changed": ()}) if is_format_1 or (base is None and is_stored) else method


def _flatten_keys(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
