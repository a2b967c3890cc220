"""`ResponseSchema`: a validated `response_format`, with its grammar, its instruction and its parser."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from llguidance import LLMatcher
from pydantic import BaseModel, PydanticUserError, ValidationError

from counterview.core.answer import AnswerData
from counterview.core.errors import CounterviewError, wrap_plugin_errors
from counterview.core.schema_traversal import (
    Schema,
    SchemaField,
    compute_min_size,
    iter_subschemas,
    list_alternatives,
    list_fields,
)

MAX_SCHEMA_BYTES = 50_000
MAX_REFERENCE_COUNT = 100  # distinct targets of `$ref`
MAX_INSTANCE_SIZE = 50_000  # values and characters in the smallest instance

# Fixed whitespace makes keys and punctuation forced tokens, and a model cannot loop on blank lines.
_GRAMMAR_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class IncompleteAnswerError(CounterviewError):
    """The token limit was reached before the JSON was complete. `answer` has the partial text."""

    answer: AnswerData


@dataclass(frozen=True)
class ResponseSchema:
    """An answer's format.

    Attributes:
        text: The JSON Schema, as JSON.
        model_class: The pydantic model that it was derived from, if any.
    """

    text: str
    model_class: type[BaseModel] | None = None

    @classmethod
    def from_source(cls, source: Any) -> Self | None:
        """Accept a pydantic model, a JSON Schema or OpenAI's `response_format` object. Free text gives None."""
        if source is None or isinstance(source, cls):
            return source
        if isinstance(source, str):  # a checkpoint stores JSON, which has no limit on the size of an integer
            with suppress(ValueError, RecursionError):
                source = json.loads(source)
        model_class = source if isinstance(source, type) and issubclass(source, BaseModel) else None
        if not (model_class or isinstance(source, Mapping)):
            raise CounterviewError(f"expected a pydantic model class or a JSON Schema as a dict, not {source!r:.60}")
        try:
            schema = model_class.model_json_schema() if model_class else _unwrap_openai_format(source)
            if schema is None:
                return None
            response_schema = cls(json.dumps(schema, ensure_ascii=False, allow_nan=False), model_class)
            response_schema._validate_schema()
        except CounterviewError:
            raise
        except (RecursionError, OverflowError):
            raise CounterviewError("the schema is nested too deeply, or has a bound that is too large") from None
        except (TypeError, ValueError, AttributeError, PydanticUserError) as error:
            raise CounterviewError(f"not a JSON Schema: {error!s:.200}") from None
        return response_schema

    @cached_property
    def schema(self) -> Schema:
        """The schema without `$schema`, on which jsonschema would switch to that dialect's stock validator."""
        schema = json.loads(self.text)
        for node in iter_subschemas(schema):
            node.pop("$schema", None)
        return schema

    @cached_property
    def fields(self) -> list[SchemaField]:
        return list_fields(self.schema)

    @cached_property
    def instruction(self) -> str:
        """The text that follows the question. It omits `enum` values, because a small model copies the first."""
        lines = []
        for path, description in self.fields:
            name = ".".join(key for key in path if key is not None)
            if description or path[-1:] not in ((), (None,)):
                lines.append(": ".join(filter(None, [name, description])))
        return "\n".join(["", "Answer in JSON with these fields:" if lines else "Answer in JSON.", *lines])

    def build_grammar(self, prefix: str = "") -> str:
        """Return llguidance's grammar for `prefix` followed by an instance."""
        schema = _restrict_objects(json.loads(self.text)) | {"x-guidance": _GRAMMAR_OPTIONS}
        return LLMatcher.grammar_from_lark(
            f"start: {prefix and json.dumps(prefix)} value\nvalue: %json {json.dumps(schema)}"
        )

    def find_violation(self, value: Any) -> str | None:
        """Return why `value` does not match the schema, or None if it does."""
        from counterview.core.schema_validation import find_violation

        return find_violation(self.schema, value)

    def parse_json(self, text: str) -> Any:
        """Return the plain value of a reply. Raise `CounterviewError` if it does not match the schema."""
        try:
            value = json.loads(text, parse_float=_parse_finite_float, parse_constant=_parse_finite_float)
            violation = self.find_violation(value)
        except (ValueError, RecursionError) as error:
            raise CounterviewError(f"the answer is not valid JSON ({error!s:.100}): {text!r:.200}") from None
        if violation:
            raise CounterviewError(f"the answer does not match response_format at {violation}")
        return value

    def parse_model(self, text: str) -> BaseModel:
        """Return an instance of `model_class`. This runs the user's validators."""
        assert self.model_class
        name = self.model_class.__name__
        with wrap_plugin_errors(f"a validator of {name}"):
            try:
                return self.model_class.model_validate_json(text)
            except ValidationError as error:
                details = error.errors()[0]
                path = ".".join(map(str, [name, *details["loc"]]))
                raise CounterviewError(f"the answer is not a valid {path}: {details['msg']}: {text!r:.200}") from None

    def _validate_schema(self) -> None:
        from counterview.core.schema_validation import validate_against_metaschema  # jsonschema is slow to import

        if len(self.text.encode()) > MAX_SCHEMA_BYTES:
            raise CounterviewError(f"the schema has over {MAX_SCHEMA_BYTES:,} bytes")
        validate_against_metaschema(json.loads(self.text))
        nodes = list(iter_subschemas(self.schema))
        if any("patternProperties" in node for node in nodes):  # jsonschema matches them with a backtracking engine
            raise CounterviewError("unsupported schema: patternProperties")
        if len({node["$ref"] for node in nodes if "$ref" in node}) > MAX_REFERENCE_COUNT:
            raise CounterviewError(f"the schema refers to over {MAX_REFERENCE_COUNT} definitions")
        if (size := compute_min_size(self.schema)) > MAX_INSTANCE_SIZE:
            cause = (
                "is recursive without end" if math.isinf(size) else f"requires over {MAX_INSTANCE_SIZE:,} characters"
            )
            raise CounterviewError(f"the schema {cause}")
        _ = self.fields  # raises past `MAX_FIELD_COUNT`
        is_error, messages = LLMatcher.validate_grammar_with_warnings(self.build_grammar())
        if is_error:
            cause = messages[0].split("failed to compile JSON schema: ")[-1].split("\n   1 | ")[0]
            raise CounterviewError(f"unsupported schema: {cause:.200}")


def _unwrap_openai_format(source: Mapping[str, Any]) -> Any:
    match source:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": Mapping() as wrapper}:
            description = {"description": wrapper["description"]} if wrapper.get("description") else {}
            return description | wrapper.get("schema", {"type": "object"})
    return dict(source)


def _restrict_objects(root: Schema) -> Schema:
    """Forbid undeclared keys, and require nullable ones, so that a model neither invents nor skips a field.

    A schema that intersects objects is unchanged, since one's keys are undeclared in the other.
    """
    nodes = list(iter_subschemas(root))
    objects = [node for node in nodes if node.get("properties")]
    if any("allOf" in node for node in nodes) or any(node.keys() & {"$ref", "anyOf", "oneOf"} for node in objects):
        return root
    for node in objects:
        properties, required = node["properties"], node.get("required", [])
        node.setdefault("type", "object")
        if properties.keys() >= set(required) and not node.keys() & {"minProperties", "maxProperties"}:
            node.setdefault("additionalProperties", False)
            node["required"] = [key for key in properties if key in required or _is_nullable(root, properties[key])]
    return root


def _is_nullable(root: Schema, schema: Any) -> bool:
    return any("null" in node.get("type", ()) for node in list_alternatives(root, schema))


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value
