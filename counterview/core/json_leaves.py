"""Finds the leaves of a JSON text, with their character spans."""

import json
import re
from typing import Any, NamedTuple

_JSON_TOKEN = re.compile(r'(?P<leaf>"(?:[^"\\]|\\.)*"|\[\s*\]|\{\s*\}|[^\s\[\]{},:]+)(?P<colon>\s*:)?|[\[\]{},]')


class JsonLeaf(NamedTuple):
    """A scalar, or an empty array or object."""

    path: tuple[str | int, ...]
    value: Any
    start: int
    end: int

    @property
    def name(self) -> str:
        """The dotted path, such as `tags.0`. It is empty for the root."""
        return ".".join(map(str, self.path))


def list_json_leaves(text: str) -> list[JsonLeaf]:
    """Return the leaves of valid JSON in order. As in `json.loads`, a repeated key keeps only its last value."""
    leaves: list[JsonLeaf] = []
    path: list[str | int] = []
    seen_paths: set[tuple[str | int, ...]] = set()
    for match in _JSON_TOKEN.finditer(text):
        if match["colon"]:
            path[-1] = json.loads(match["leaf"])
            if tuple(path) in seen_paths:
                leaves = [leaf for leaf in leaves if leaf.path[: len(path)] != tuple(path)]
            seen_paths.add(tuple(path))
        elif match["leaf"]:
            leaves.append(JsonLeaf(tuple(path), json.loads(match["leaf"]), *match.span()))
        elif match[0] in "[{":
            path.append(0 if match[0] == "[" else "")
        elif match[0] != ",":
            path.pop()
        elif isinstance(path[-1], int):
            path[-1] += 1
    return leaves
