"""Schema validation, the instruction, and the leaves of a JSON text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from counterview import CounterviewError
from counterview.core.json_leaves import list_json_leaves
from counterview.core.query import Query
from counterview.core.response_schema import ResponseSchema

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a":,\\[}é '),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text('b":\\{'), children, max_size=3),
)


class EndlessNode(BaseModel):
    child: "EndlessNode"


class Tree(BaseModel):
    parent: "Tree | None"
    children: list["Tree"]


def nest_arrays(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def make_doubling_schema(depth):
    definitions = {
        f"d{level}": {"properties": {key: {"$ref": f"#/$defs/d{level + 1}"} for key in "ab"}} for level in range(depth)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{depth}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (EndlessNode, "recursive without end"),
        ({"$ref": "#"}, "recursive without end"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "recursive without end"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "recursive without end"),
        ({"type": "array", "minItems": 10**9}, "requires over 50,000"),
        ({"type": "string", "minLength": 10**400}, "bound that is too large"),
        ({"enum": list(range(20_000))}, "over 50,000 bytes"),
        (make_doubling_schema(40), "over 1,000 fields"),
        (nest_arrays(1500), "nested too deeply"),
        ({"$ref": "other.json"}, "not a JSON Pointer"),
        ({"$ref": "#/$defs/missing"}, "not a JSON Pointer"),
        ({"type": "array", "uniqueItems": True}, 'unsupported schema: Unimplemented keys: ."uniqueItems".$'),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "text box"}, r"not a JSON Schema at \$.type"),
        ({"color": "string"}, "no JSON Schema keyword"),
        ({"const": {1}}, "not a JSON Schema"),
        ({"const": "\ud800"}, "not a JSON Schema"),
        ({"type": "json_schema", "json_schema": {"schema": 3}}, "not a JSON Schema"),
        (int, "expected a pydantic model class"),
        ("schema.json", "expected a pydantic model class"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_schema_is_refused_with_its_cause(source, message):
    with pytest.raises(CounterviewError, match=f"response_format: .*{message}"):
        Query.parse({"question": "?", "response_format": source})


def test_a_continuation_is_refused():
    with pytest.raises(CounterviewError, match="assistant_prefix"):
        Query.parse({"question": "?", "response_format": {"type": "null"}, "assistant_prefix": "n"})


def test_recursion_that_can_end_is_accepted():
    paths = [field.path for field in ResponseSchema.from_source(Tree).fields]
    assert paths == [(), ("parent",), ("children",), ("children", None)]


def test_the_instruction_lists_nested_fields_with_descriptions_and_no_enum_values():
    class Item(BaseModel):
        size: str = Field(description="How large?", json_schema_extra={"enum": ["S", "M"]})

    class Shelf(BaseModel):
        items: list[Item]

    expected = "\nAnswer in JSON with these fields:\nitems\nitems.size: How large?"
    assert ResponseSchema.from_source(Shelf).instruction == expected
    assert ResponseSchema.from_source({"type": "json_object"}).instruction == "\nAnswer in JSON."


@pytest.mark.parametrize(
    ("text", "message"),
    [("{'a': 1}", "not valid JSON"), ('{"a": 1e999}', "not a finite"), (f'{{"a": "{"a" * 60}!"}}', r"at \$.a")],
)
def test_an_invalid_reply_is_refused_with_its_cause(text, message):
    schema = ResponseSchema.from_source({"properties": {"a": {"pattern": "^(a+)+$"}}})
    with pytest.raises(CounterviewError, match=message):
        schema.parse_json(text)


def test_branches_that_share_a_definition_are_validated_once():
    """Without memoization, this takes 2**40 steps."""
    definitions = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(40)}
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    schema = ResponseSchema.from_source(dialect | {"$ref": "#/$defs/d0", "$defs": definitions | {"d40": {"const": 1}}})
    assert schema.find_violation(1) is None and schema.find_violation(2)
    assert ResponseSchema.from_source({"anyOf": [{"$ref": "#"}, {"type": "null"}]}).parse_json("null") is None


def iter_leaves(value, path=()):
    if not (isinstance(value, list | dict) and value):
        yield path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from iter_leaves(child, (*path, key))


@given(JSON_VALUES, st.sampled_from([None, 1]), st.booleans())
def test_leaves_match_a_recursive_walk(value, indent, ensure_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    leaves = list_json_leaves(text)
    assert [(leaf.path, leaf.value) for leaf in leaves] == list(iter_leaves(value))
    assert all(json.loads(text[leaf.start : leaf.end]) == leaf.value for leaf in leaves)


def test_a_repeated_key_keeps_its_last_value():
    assert [(leaf.name, leaf.value) for leaf in list_json_leaves('{"a": [1, 2], "a": 3}')] == [("a", 3)]
