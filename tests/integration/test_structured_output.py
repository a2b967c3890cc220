"""Structured answers through the pipeline, the graph, the command line and the server."""

import csv
import json
import math
import runpy
import shutil
from typing import Literal

import jsonschema
import openai
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, Field, field_validator

from counterview import CounterviewError, Pipeline, register_candidate_rule
from counterview.core.presets import get_presets
from counterview.core.response_schema import ResponseSchema
from counterview.decoders.grammar import GrammarMatcher
from counterview.grounding.prober import VisualProber
from counterview.models.loader import checkpoint
from counterview.models.model_adapter import ModelAdapter
from helpers import real_vocabularies, reference_decoder
from helpers.common import CAT, COFFEE, ROOT, read_jsonl, record_calls
from helpers.fake_prober import defer
from helpers.scripted_model import script_answers
from helpers.server_fixture import make_user_message, request_completion, serve_in_thread

THREAD = {"configurable": {"thread_id": "1"}}

LEAF_SCHEMAS = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "integer", "minimum": -5, "maximum": 20},
        {"type": ["string", "null"], "maxLength": 4},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
        {"enum": ["é", "猫", "</s>", 'a"b', 1.5, None]},
        {"const": "<image>"},
    ]
)
SCHEMAS = st.recursive(
    LEAF_SCHEMAS,
    lambda children: (
        children.map(lambda items: {"type": "array", "items": items, "maxItems": 2})
        | st.dictionaries(st.sampled_from(["a", "größe", "x y"]), children, min_size=1).map(
            lambda properties: {"type": "object", "properties": properties, "required": list(properties)[:1]}
        )
    ),
    max_leaves=4,
)


class Product(BaseModel):
    has_lid: bool
    color: Literal["red", "green", "blue"] | None = None
    tags: list[Literal["new", "used"]] = Field(min_length=2, max_length=2)


class Scene(BaseModel):
    has_dog: bool
    is_approved: bool
    cup_count: int | None
    color: str = "unknown"


@pytest.fixture
def scene_pipeline(make_pipeline, monkeypatch):
    """Its JSON says that there is a dog and two red cups. Its probes deny every claim, and count three red cups."""
    monkeypatch.setattr(VisualProber, "compute_prompt_margin", lambda self, prompt: defer(-6.0))
    text = '{"has_dog": true, "is_approved": true, "cup_count": 2, "color": "red"}'
    return script_answers(make_pipeline("fused"), text, by_prompt={"How many cup": "Three.", "the color?": "Red."})


@pytest.mark.parametrize("method", get_presets())
def test_every_method_gives_a_valid_answer(method, make_pipeline):
    answer = make_pipeline(method).ask(COFFEE, "What is it?", response_format=Product, explain=True)
    assert answer.parsed == Product.model_validate_json(answer.text) and Product.model_validate_json(answer.before)
    assert list(answer.field_confidence) == ["has_lid", "color", "tags.0", "tags.1"]
    assert answer.confidence == pytest.approx(math.prod(answer.field_confidence.values())) and answer.confidence < 1
    assert json.loads(answer.model_dump_json())["parsed"] == json.loads(answer.text)
    assert "structured answer" in answer.to_html()


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SCHEMAS, st.integers(0, 99), st.sampled_from([0, 0.9]))
def test_sampled_answers_match_random_schemas(make_pipeline, schema, seed, min_confidence):
    options = {"response_format": schema, "temperature": 1.5, "seed": seed, "min_confidence": min_confidence}
    stream = make_pipeline("vcd").stream(COFFEE, "What?", max_new_tokens=999, **options)
    assert json.loads("".join(stream)) == stream.answer.parsed
    jsonschema.validate(stream.answer.parsed, schema)


@pytest.mark.parametrize(
    "arguments",
    [("qwen2_5_vl", "qwen", "qwen2_5_vl"), ("llava_next", "sentencepiece-first", "llava_next")],
    ids=lambda arguments: arguments[1],
)
def test_real_vocabularies_spell_the_schema(arguments):
    model, processor = real_vocabularies.build_model(*arguments)
    schema = {
        "properties": {"größe 🐈": {"enum": ["猫", "犬"]}, "n": {"type": "boolean"}},
        "required": ["größe 🐈", "n"],
    }
    answer = Pipeline(model, "plain", processor=processor).ask(COFFEE, "What?", response_format=schema)
    jsonschema.validate(answer.parsed, schema)
    assert sum(bool(step.candidates) for step in answer.steps) <= 4


def test_a_bare_bracket_is_masked_only_where_merged_tokens_replace_it():
    model, processor = real_vocabularies.build_model("llava_next", "sentencepiece-first", "llava_next")
    tokenizer = Pipeline(model, "plain", processor=processor).backend.get_grammar_tokenizer()

    def list_allowed_openings(items):
        grammar = ResponseSchema.from_source({"type": "array", "items": items}).build_grammar(" ")
        mask = GrammarMatcher(tokenizer, grammar).compute_mask((), tokenizer.vocab_size)
        return [text for text in (" [", ' ["', " []") if mask[tokenizer.greedy_tokenize(text)].all()]

    assert list_allowed_openings({"type": "string"}) == [' ["', " []"]
    assert list_allowed_openings({"type": ["string", "integer"]}) == [" [", ' ["', " []"]


def test_the_candidate_set_is_taken_among_allowed_tokens(make_pipeline):
    """The reference masks uncached logits to the digits, and applies VCD's formula."""
    pipe = make_pipeline("vcd")
    answer = pipe.ask(COFFEE, "How many?", response_format={"enum": list(range(1, 10))})
    encoder = pipe.model.prompt_encoder
    rounds = [reference_decoder.NaiveRound(pipe.model.adapter.model, encoder.processor, r) for r in answer.rounds]
    digit_ids = encoder.tokenizer.convert_tokens_to_ids(list("123456789"))
    z, c = (round_.logits([])[digit_ids] for round_ in rounds)
    scores = reference_decoder.apc(2 * z - c, z, 0.1)
    assert answer.parsed - 1 == scores.argmax() and answer.steps[0].candidate_count == scores.isfinite().sum()
    assert answer.steps[0].model_logprob == pytest.approx(float(z.log_softmax(0)[answer.parsed - 1]), abs=1e-4)


def test_a_plugin_rule_cannot_admit_a_forbidden_token(make_pipeline):
    register_candidate_rule("everything")(lambda logits: torch.ones_like(logits.z, dtype=torch.bool))
    pipe = make_pipeline({"base": "tie", "candidates": "everything"})
    assert isinstance(pipe.ask(COFFEE, "What?", response_format=Product).parsed, Product)


@pytest.mark.usefixtures("disable_cuda_graphs")
def test_forced_tokens_take_no_forward_pass(make_pipeline, monkeypatch):
    pipe = make_pipeline({"confidence": {"enabled": False}})
    pipe.ask(COFFEE, "What?", max_new_tokens=1)
    passes = record_calls(monkeypatch, ModelAdapter, "forward")
    answer = pipe.ask(COFFEE, "What?", response_format=Product)
    assert len(passes) <= sum(bool(step.candidates) for step in answer.steps) < len(answer.steps) / 3
    assert not answer.is_changed


def test_a_constant_is_certain_and_counts_its_prompt(make_pipeline):
    answer = make_pipeline().ask(COFFEE, "What?", response_format={"const": {"a": "bcd", "e": "fgh"}})
    assert answer.parsed == {"a": "bcd", "e": "fgh"} and answer.prompt_tokens > 0
    assert answer.field_confidence["e"] == 1


def test_the_token_limit_fails_only_an_incomplete_answer(make_pipeline):
    pipe = make_pipeline()
    expected = pipe.ask(COFFEE, "What?", response_format=Product)
    token_count = len(expected.token_ids)
    assert pipe.ask(COFFEE, "What?", response_format=Product, max_new_tokens=token_count).parsed == expected.parsed
    with pytest.raises(CounterviewError, match=r"incomplete after .* increase max_new_tokens"):
        pipe.ask(COFFEE, "What?", response_format=Product, max_new_tokens=token_count - 1)
    with pytest.raises(CounterviewError, match="not valid JSON"):
        pipe.ask(COFFEE, "What?", response_format=Product, stop="color")


def test_a_validator_that_rejects_the_answer_fails_only_its_query(make_pipeline):
    class CheckedProduct(Product):
        @field_validator("has_lid")
        @classmethod
        def reject(cls, value):
            raise ValueError("not in the catalogue")

    queries = [{"image": COFFEE, "question": "What?", "response_format": cls} for cls in (CheckedProduct, Product)]
    error, answer = make_pipeline().ask_many(queries)
    assert "CheckedProduct.has_lid" in str(error) and "not in the catalogue" in str(error)
    assert isinstance(answer.parsed, Product)


def test_probes_correct_only_a_self_contained_boolean(scene_pipeline):
    stream = scene_pipeline.stream(COFFEE, "What?", response_format=Scene)
    assert Scene.model_validate_json("".join(stream)) == Scene(
        has_dog=False, is_approved=True, cup_count=2, color="red"
    )
    confidences = stream.answer.field_confidence
    assert [name for name in confidences if confidences[name] > 0.7] == ["has_dog", "color"]
    assert "corrected has_dog" in stream.answer.explanation and '"has_dog": true' in stream.answer.struck[0].text
    for options in ({"check_mode": "flag"}, {"method": "plain"}):
        answer = scene_pipeline.ask(COFFEE, "What?", response_format=Scene, **options)
        assert answer.parsed.has_dog and answer.field_confidence["has_dog"] == pytest.approx(1 - confidences["has_dog"])


def test_min_confidence_withholds_only_optional_fields(scene_pipeline):
    answer = scene_pipeline.ask(COFFEE, "What?", response_format=Scene, min_confidence=0.7)
    assert answer.parsed == Scene(has_dog=False, is_approved=True, cup_count=None, color="red")
    answer = scene_pipeline.ask(COFFEE, "What?", response_format=Scene, min_confidence=1)
    assert answer.text == '{"has_dog": false, "is_approved": true, "cup_count": null}'
    assert answer.parsed.color == "unknown" and "withheld cup_count, color" in answer.explanation


def test_a_backend_that_enforces_schemas_gets_the_schema_and_no_mask(make_pipeline, monkeypatch):
    pipe = script_answers(make_pipeline("plain"), '{ "b":1,"a":[] }', by_prompt={"Invalid": '{"b": "x"}'})
    session_class = type(pipe.backend.create_session())
    calls = record_calls(monkeypatch, session_class, "compute_logits", lambda _, prompts, *__: prompts[0])
    schema = {"properties": {"a": {"type": "array"}, "b": {"type": "integer"}}}
    pipe.ask(None, "What?", response_format={"type": "boolean"})
    assert calls and not any(prompt.response_schema for prompt in calls)
    pipe.backend.enforces_schemas = True
    assert pipe.ask(None, "What?", response_format=schema).parsed == {"b": 1, "a": []}
    assert json.loads(calls[-1].response_schema) == schema
    with pytest.raises(CounterviewError, match=r"does not match response_format at \$.b"):
        pipe.ask(None, "Invalid?", response_format=schema)


@pytest.mark.parametrize("node", ["decode", "check"])
def test_a_checkpointed_run_resumes_with_the_plain_schema(node, make_pipeline, caplog):
    pipe, query = make_pipeline(checkpointer=InMemorySaver()), {"image": CAT, "question": "What?"}
    expected = pipe.ask(**query, response_format=Product)
    assert isinstance(expected.parsed, Product)
    assert "answer" not in pipe.graph.invoke(query | {"response_format": Product}, THREAD, interrupt_before=[node])
    assert pipe.graph.invoke(None, THREAD)["answer"].parsed == expected.parsed.model_dump()
    assert pipe.graph.get_state(THREAD).values["answer"].field_confidence == pytest.approx(expected.field_confidence)
    assert pipe.ask(**query, config=THREAD, max_new_tokens=2).parsed is None and not caplog.records


def test_the_server_follows_openai(make_pipeline):
    with serve_in_thread(make_pipeline(), max_tokens=99) as server:
        arguments = {"model": "sci3", "messages": [make_user_message("What?")], "response_format": Product}
        completion = server.client.chat.completions.parse(**arguments)
        assert isinstance(parsed := completion.choices[0].message.parsed, Product)
        assert list(completion.counterview["field_confidence"]) == ["has_lid", "color", "tags.0", "tags.1"]
        with server.client.chat.completions.stream(**arguments) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == parsed
        with pytest.raises(openai.LengthFinishReasonError):
            server.client.chat.completions.parse(**arguments, max_tokens=4)
        completion = request_completion(server, response_format={"type": "json_object"}, max_tokens=4)
        assert completion.choices[0].message.content.startswith("{")
        endless_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": "#"}}}
        for response_format in (endless_format, {"type": "json_schema"}, {"type": "object"}, "json"):
            with pytest.raises(openai.BadRequestError, match="response_format"):
                request_completion(server, response_format=response_format)


def test_ask_prints_json_and_refuses_an_invalid_schema_file(run_cli, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(Product.model_json_schema()))
    code, output, errors = run_cli("ask", COFFEE, "What?", "MODEL", "--method plain --schema", path)
    assert code == 0 and Product.model_validate_json(output) and "% tags.1" in errors
    path.write_text("{'type': 'object'}")
    code, _, errors = run_cli("ask", COFFEE, "What?", "--schema", path)
    assert code == 2 and "not valid JSON" in errors
    code, _, errors = run_cli("ask", COFFEE, "What?", "--schema", tmp_path / "missing.json")
    assert code == 2 and "missing.json" in errors


def test_batch_writes_two_columns_for_each_field(run_cli, tmp_path):
    class Row(BaseModel):
        image: bool
        error: bool
        product: Product

    (tmp_path / "photos").mkdir()
    shutil.copy(COFFEE, tmp_path / "photos")
    (tmp_path / "photos" / "broken.png").write_bytes(COFFEE.read_bytes()[:99])
    (schema_path := tmp_path / "schema.json").write_text(json.dumps(Row.model_json_schema()))
    arguments = ["batch", tmp_path / "photos", "MODEL", "--question What? --method plain --schema", schema_path]
    for _ in range(2):  # the second run resumes
        assert run_cli(*arguments, "--out", tmp_path / "out.jsonl")[0] == 1
    failed_row, row = read_jsonl(tmp_path / "out.jsonl")
    assert failed_row["error"] and failed_row["product.color"] is None
    value = json.loads(row["answer"])
    assert (row["image"], row["error"]) == ("coffee.png", None)
    assert (row["counterview_image"], row["counterview_error"]) == (value["image"], value["error"])
    assert {key: row[f"product.{key}"] for key in Product.model_fields} == value["product"]
    [record] = [record for record in read_jsonl(tmp_path / "out.jsonl.run" / "answers.jsonl") if "text" in record]
    confidences = record["field_confidence"]
    assert row["product.tags_confidence"] == min(confidences["product.tags.0"], confidences["product.tags.1"])
    assert row["doubted"] == ", ".join(name for name in confidences if confidences[name] < 0.5)
    schema_path.write_text(json.dumps(Product.model_json_schema()))
    assert run_cli(*arguments, "--out", tmp_path / "out.jsonl")[0] == 2  # stored answers have another schema


def test_the_spreadsheet_example_writes_a_row_for_each_photo(make_pipeline, tmp_path, monkeypatch, capsys):
    model = make_pipeline().model
    monkeypatch.setattr(checkpoint, "load_checkpoint", lambda *_: (model.adapter.model, model.prompt_encoder.processor))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "spreadsheet.py")
    rows = list(csv.DictReader((tmp_path / "photos.csv").open(encoding="utf-8", newline="")))
    assert [row["has_animal"] in ("True", "False") for row in rows] == [True] * 4
    assert "review coffee.png, subject" in capsys.readouterr().out
