"""Migrates a method of format 1, stored in a file or in a run."""

from collections.abc import Callable
from typing import Any

from counterview.core.method import FORMAT, FUSION_KEYS

Table = dict[str, Any]

FUSED_OF_FORMAT_1 = "fused@0.2"


def migrate_method(table: Table, get_preset: Callable[[str], Table]) -> Table:
    """In format 1 a choice could hold an `instead`, which is now a choice of its own that `replaces` it."""
    if table.get("format", 1) != 1:
        return table
    table = table | {"format": FORMAT}
    if table.get("base") == "fused" and "checks" not in table and table.keys() & {*FUSION_KEYS, "choices", "params"}:
        table["base"] = FUSED_OF_FORMAT_1  # these settings refer to its rounds
    inherited = get_preset(FUSED_OF_FORMAT_1)["choices"] if table.get("base") == FUSED_OF_FORMAT_1 else {}
    if not isinstance(stored_choices := table.get("choices", {}), dict) or not all(
        isinstance(c, dict) for c in stored_choices.values()
    ):
        return table
    choices = {
        name: {key: value for key, value in choice.items() if key != "instead"}
        for name, choice in stored_choices.items()
    }
    for name in list(inherited | stored_choices):
        instead, replacement = stored_choices.get(name, {}).get("instead"), get_replacement_choice_name(name)
        if instead is None and replacement not in inherited:
            continue
        parent_settings = {key: value for key, value in choices.get(name, {}).items() if key in FUSION_KEYS}
        if replacement in inherited and instead is None and _ROUND_KEYS & {*table, *parent_settings}:
            instead = {"support": [], "opening": []}  # other rounds or another score override it
        elif replacement in inherited:
            parent_settings = {key: value for key, value in parent_settings.items() if key not in _ROUND_KEYS}
        elif not _has_support(instead):
            continue
        choices[replacement] = parent_settings | (instead or {}) | {"replaces": name}
    return table | ({"choices": choices} if choices else {})


def get_replacement_choice_name(choice: str) -> str:
    return f"{choice}-instead"


def _has_support(config: Any) -> bool:
    return isinstance(config, dict) and bool(config.get("support") or config.get("opening"))


_ROUND_KEYS = {"round0", "support", "opening", "contrast", "score"}
