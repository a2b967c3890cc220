"""Flattens structured answers into table columns: one for each field, and one for its confidence."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from counterview.core.response_schema import ResponseSchema

ROOT_TITLE = "value"  # of an answer that is not an object
MIN_UNDOUBTED_CONFIDENCE = 0.5


class FieldColumn(NamedTuple):
    """A cell's key, which cannot collide with the name of a standard column. `str` gives the column's title."""

    name: str  # the dotted path
    is_confidence: bool

    def __str__(self) -> str:
        return (self.name or ROOT_TITLE) + ("_confidence" if self.is_confidence else "")


def get_field_cells(text: str, confidences: Mapping[str, float], min_confidence: float) -> dict[Any, Any]:
    """Return a row's cells. An array is one cell, with the lowest confidence of its leaves."""
    threshold = min_confidence or MIN_UNDOUBTED_CONFIDENCE
    doubted = [name or ROOT_TITLE for name, confidence in confidences.items() if confidence < threshold]
    cells: dict[Any, Any] = {"doubted": ", ".join(doubted)}
    values = dict(_flatten_objects(json.loads(text)))
    cells |= {FieldColumn(name, False): value for name, value in values.items()}
    array_names = [name for name, value in values.items() if isinstance(value, list)]
    for leaf_name, confidence in confidences.items():
        name = next((name for name in array_names if not name or leaf_name.startswith(f"{name}.")), leaf_name)
        cells[FieldColumn(name, True)] = min(confidence, cells.get(FieldColumn(name, True), 1.0))
    return cells


def list_field_columns(schema: ResponseSchema, rows: Iterable[Mapping[Any, Any]]) -> list[FieldColumn]:
    """Return the schema's columns in order, then those that only the answers have."""
    paths = [field.path for field in schema.fields if field.path and None not in field.path]
    parent_paths = {path[:-1] for path in paths}
    names = [".".join(map(str, path)) for path in paths if path not in parent_paths]
    names += [key.name for row in rows for key in row if isinstance(key, FieldColumn)]
    return [FieldColumn(name, is_confidence) for name in dict.fromkeys(names) for is_confidence in (False, True)]


def _flatten_objects(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from _flatten_objects(child, (*path, key))
    else:
        yield ".".join(path), value
