"""Validates a value against a JSON Schema in polynomial time, since a server's clients supply the schema."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import pydantic
from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaError
from referencing import Registry

from counterview.core.errors import CounterviewError
from counterview.core.schema_traversal import Schema, resolve_reference


def validate_against_metaschema(schema: Any) -> None:
    if not isinstance(schema, dict):
        raise CounterviewError("the schema must be a JSON object")
    if error := next(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema), None):
        raise CounterviewError(f"not a JSON Schema at {error.json_path:.100}: {error.message:.200}")
    if schema and not schema.keys() & {*Draft202012Validator.VALIDATORS, "title", "description"}:
        raise CounterviewError('the schema has no JSON Schema keyword; put the fields under "properties"')


def find_violation(root: Schema, value: Any) -> str | None:
    """Return the first reason why `value` does not match the schema, or None if it does."""
    first_errors: dict[tuple[str, int], ValidationError | None] = {}

    def validate_reference(validator: Any, reference: str, instance: Any, schema: Schema) -> Iterator[ValidationError]:
        """Memoized, because branches that share a definition would otherwise take exponential time."""
        if (key := (reference, id(instance))) not in first_errors:
            first_errors[key] = ValidationError(f"{reference} refers to itself")
            first_errors[key] = next(validator.descend(instance, resolve_reference(root, reference)), None)
        if error := first_errors[key]:
            yield ValidationError(error.message, path=error.path)

    validator_class = validators.extend(
        Draft202012Validator, {"$ref": validate_reference, "pattern": _validate_pattern}
    )
    error = next(validator_class(root, registry=Registry()).iter_errors(value), None)  # it retrieves no document
    return error and f"{error.json_path}: {error.message:.200}"


def _validate_pattern(validator: Any, pattern: str, instance: Any, schema: Schema) -> Iterator[ValidationError]:
    """Match with pydantic's linear-time engine, because `re` takes exponential time on some patterns."""
    if isinstance(instance, str):
        with suppress(SchemaError):  # the grammar has accepted a pattern that this engine does not support
            try:
                pydantic.TypeAdapter(Annotated[str, pydantic.Field(pattern=pattern)]).validate_python(instance)
            except pydantic.ValidationError:
                yield ValidationError(f"{instance!r} does not match {pattern!r}")
