"""Walks a JSON Schema: resolves references, lists fields, and bounds the size of its smallest instance."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from counterview.core.errors import CounterviewError

type Schema = dict[str, Any]
type FieldPath = tuple[str | None, ...]  # None stands for every index of an array

MAX_FIELD_COUNT = 1000

_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_KEYWORDS = ("items", "additionalProperties")


class SchemaField(NamedTuple):
    path: FieldPath
    description: str


def resolve_reference(root: Schema, reference: str) -> Schema | bool:
    """Return the target of a `$ref`, which must be a JSON Pointer into `root`."""
    target: Any = root if reference == "#" or reference.startswith("#/") else None
    for part in unquote(reference).split("/")[1:]:
        entries = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        target = entries.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(entries, dict) else None
    if not isinstance(target, dict | bool):
        raise CounterviewError(f"$ref {reference!r:.80} is not a JSON Pointer to a part of the same schema")
    return target


def iter_subschemas(schema: Any) -> Iterator[Schema]:
    """Yield `schema` and every schema nested in it, without following references."""
    if isinstance(schema, dict):
        yield schema
        children = [schema.get(keyword) for keyword in _SCHEMA_KEYWORDS]
        children += [child for keyword in _SCHEMA_LIST_KEYWORDS for child in schema.get(keyword, ())]
        children += [child for keyword in _SCHEMA_MAP_KEYWORDS for child in schema.get(keyword, {}).values()]
        for child in children:
            yield from iter_subschemas(child)


def list_alternatives(root: Schema, schema: Any) -> list[Schema]:
    """Return `schema` and the schemas that describe the same value through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    found: dict[int, Schema] = {}
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            pending += reversed([*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())])
            pending += [resolve_reference(root, node["$ref"])] if "$ref" in node else []
    return list(found.values())


def list_fields(root: Schema) -> list[SchemaField]:
    """Return the root and all that is nested in it, in order. A recursive definition is expanded once."""
    fields: list[SchemaField] = []

    def visit(path: FieldPath, schema: Any, ancestor_ids: frozenset[int]) -> None:
        if len(fields) > MAX_FIELD_COUNT:
            raise CounterviewError(f"the schema has over {MAX_FIELD_COUNT:,} fields")
        nodes = list_alternatives(root, schema)
        description = next((node["description"] for node in nodes if node.get("description")), "")
        fields.append(SchemaField(path, " ".join(description.split())))
        for node in nodes:
            children = [*node.get("properties", {}).items(), *([(None, node["items"])] if "items" in node else [])]
            for key, child in () if id(node) in ancestor_ids else children:
                visit((*path, key), child, ancestor_ids | {id(node)})

    visit((), root, frozenset())
    return fields


def compute_min_size(root: Schema) -> float:
    """Return a lower bound on the values and characters in an instance. It is infinite if recursion cannot end."""
    references = {node["$ref"] for node in iter_subschemas(root) if "$ref" in node}
    sizes = dict.fromkeys(references, math.inf)
    targets = {reference: resolve_reference(root, reference) for reference in sorted(references)}
    for _ in targets:  # each iteration finalizes at least one size
        previous_sizes = dict(sizes)
        for reference, target in targets.items():
            sizes[reference] = _compute_node_size(target, lambda reference: sizes.get(reference, 1))
        if sizes == previous_sizes:
            break
    return _compute_node_size(root, sizes.__getitem__)


def _compute_node_size(node: Any, get_reference_size: Callable[[str], float]) -> float:
    def get_size(child: Any) -> float:
        return _compute_node_size(child, get_reference_size)

    schema = _as_schema(node)
    item_count, prefix_items = int(schema.get("minItems", 0)), schema.get("prefixItems", [])
    other_item_count = max(0, item_count - len(prefix_items))
    size_by_type = {
        "object": sum(get_size(schema.get("properties", {}).get(key)) for key in schema.get("required", ())),
        "array": sum(map(get_size, prefix_items[:item_count]))
        + (other_item_count and other_item_count * get_size(schema.get("items"))),
        "string": schema.get("minLength", 0),
    }
    types = schema.get("type", "object" if "properties" in schema else "null")
    return max(
        1 + min(size_by_type.get(name, 0) for name in ([types] if isinstance(types, str) else types)),
        get_reference_size(schema["$ref"]) if "$ref" in schema else 0,
        sum(map(get_size, schema.get("allOf", ()))),
        *(min(map(get_size, schema[keyword])) for keyword in ("anyOf", "oneOf") if keyword in schema),
    )


def _as_schema(node: Any) -> Schema:
    return node if isinstance(node, dict) else {}
