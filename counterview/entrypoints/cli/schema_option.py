"""The `--schema` option."""

import json
from pathlib import Path
from typing import Any

import click

from counterview.core.errors import CounterviewError

MAX_SCHEMA_FILE_BYTES = 2**20


def _read_schema(context: click.Context, parameter: click.Parameter, path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    with path.open("rb") as file:
        data = file.read(MAX_SCHEMA_FILE_BYTES + 1)
    if len(data) > MAX_SCHEMA_FILE_BYTES:
        raise CounterviewError(f"--schema {path}: the file has over {MAX_SCHEMA_FILE_BYTES:,} bytes")
    try:
        schema = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CounterviewError(f"--schema {path}: not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise CounterviewError(f"--schema {path}: the schema must be a JSON object")
    return schema


schema_option = click.option(
    "--schema",
    "response_format",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.json",
    callback=_read_schema,
    help="Answer in JSON that matches this JSON Schema, with a confidence for each field.",
)
