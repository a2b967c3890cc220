"""Decoding on simulated servers, against a reference that reads their model's full logits."""

import json
import math
from dataclasses import replace

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from PIL import Image

from counterview import CounterviewError, Pipeline, RemoteModel, load_method
from counterview.core.lazy_image import LazyImage
from counterview.core.query import SamplingParams
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.models.types import Prompt
from helpers.simulated_server import (
    DIALECTS,
    STOP,
    WORDS,
    compute_random_logits,
    create_pipeline,
    normalize_logits,
    serve_simulated,
)

IMAGE, BLACK_IMAGE = Image.new("RGB", (32, 32), "orange"), Image.new("RGB", (32, 32))
NO_CONFIDENCE = {"confidence.enabled": False}
GREEDY = load_method("plain").with_settings(NO_CONFIDENCE)
CONTRAST = load_method("vcd").with_settings({"contrast": ["black"], "alpha": 1.0, "beta": 0.2} | NO_CONFIDENCE)
QUESTIONS = [f"Question {index}?" for index in range(6)]


def decode_reference(question, alpha=1.0, beta=0.2, top_count=None):
    """Return VCD's text and its number of contested tokens. Contrast logits are clamped at rank `top_count`."""
    reply, contested_count = "", 0
    while True:
        z, c = (normalize_logits(compute_random_logits(question, [image], reply)) for image in (IMAGE, BLACK_IMAGE))
        bound = sorted(c.values())[-top_count] if top_count else -math.inf
        candidates = [token for token in z if z[token] >= max(z.values()) + math.log(beta)]
        token = max(candidates, key=lambda token: z[token] + alpha * (z[token] - max(c[token], bound)))
        if token == STOP:
            return reply.strip(), contested_count
        reply, contested_count = reply + token, contested_count + (len(candidates) > 1)


def list_image_requests(server):
    """The capability probes have no image."""
    return [request for request in server.requests if isinstance(request["messages"][0]["content"], list)]


@pytest.mark.parametrize("name", DIALECTS)
def test_greedy_decoding_takes_one_request(name):
    with serve_simulated(DIALECTS[name]) as server:
        answer = create_pipeline(server, GREEDY).ask(IMAGE, "Why?")
    assert (answer.text, answer.finish_reason, answer.is_exact) == (decode_reference("Why?", 0)[0], "stop", True)
    assert len(server.requests) == 1
    first_logprobs = normalize_logits(compute_random_logits("Why?", [IMAGE], ""))
    assert answer.steps[0].model_logprob == pytest.approx(max(first_logprobs.values()), abs=1e-3)


@pytest.mark.parametrize("name", DIALECTS)
def test_fusion_is_exact_if_the_server_reports_forced_tokens_and_otherwise_bounded(name):
    is_exact = DIALECTS[name].forcing == "raw"
    with serve_simulated(DIALECTS[name]) as server:
        answers = create_pipeline(server, CONTRAST).ask_many([(IMAGE, question) for question in QUESTIONS])
    expected = [decode_reference(question, top_count=None if is_exact else 20)[0] for question in QUESTIONS]
    assert [answer.text for answer in answers] == expected
    assert {answer.is_exact for answer in answers} == {is_exact}
    assert expected != [decode_reference(question, top_count=20 if is_exact else None)[0] for question in QUESTIONS]


def test_a_contrast_round_is_requested_only_at_contested_tokens():
    with serve_simulated(DIALECTS["ollama"]) as server:
        create_pipeline(server, CONTRAST.with_settings({"beta": 0.7})).ask_many([(IMAGE, q) for q in QUESTIONS])
    image_parts = [request["messages"][0]["content"][0] for request in list_image_requests(server)]
    contested_count = sum(decode_reference(question, beta=0.7, top_count=20)[1] for question in QUESTIONS)
    assert 0 < sum(part != image_parts[0] for part in image_parts) <= contested_count < 20


def test_one_fused_token_takes_one_request_per_round():
    with serve_simulated(DIALECTS["ollama"]) as server:
        answer = create_pipeline(server, "sci3").ask(IMAGE, "Why?", max_new_tokens=1, explain=False)
    assert [request["max_tokens"] for request in list_image_requests(server)] == [1] * sum(
        each.ran for each in answer.rounds
    )

    assert not answer.is_exact  # SCI compares raw logits, which this server does not report


def test_sampling_is_seeded_and_exact_only_within_the_listed_tokens():
    with serve_simulated() as server:
        pipe, other = create_pipeline(server, GREEDY), create_pipeline(server, GREEDY)
        answers = [pipe.ask(IMAGE, "Why?", temperature=50, seed=seed) for seed in range(4)]
        assert other.ask(IMAGE, "Why?", temperature=50, seed=3).text == answers[3].text
        assert pipe.ask(IMAGE, "Why?", temperature=1, top_k=5).is_exact
    assert len({answer.text for answer in answers}) == 4 and not any(answer.is_exact for answer in answers)
    assert all(step.token in (*WORDS, "") for answer in answers for step in answer.steps)


def test_a_server_that_cannot_continue_decodes_greedily_and_refuses_fusion():
    with serve_simulated(replace(DIALECTS["ollama"], can_continue=False)) as server:
        pipe = create_pipeline(server)
        answer = pipe.ask(IMAGE, "Why?")
        with pytest.raises(CounterviewError, match="cannot continue an assistant message"):
            pipe.ask(IMAGE, "Why?", method=CONTRAST)
    assert answer.text == decode_reference("Why?", 0)[0] and 0 < answer.confidence < 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"omitted_field": "logprobs"}, "returned no `logprobs`"),
        ({"omitted_field": "top_logprobs"}, "returned no `top_logprobs`"),
        ({"rejected_fields": ("logprobs",)}, "needs logprobs=true"),
    ],
)
def test_a_server_without_logprobs_is_refused(changes, message):
    with (
        serve_simulated(replace(DIALECTS["vllm"], **changes)) as server,
        pytest.raises(CounterviewError, match=message),
    ):
        create_pipeline(server)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_continuation_is_scored_exactly_or_bounded(name):
    text = "".join(WORDS[:4])
    with serve_simulated(DIALECTS[name]) as server:
        pipe = create_pipeline(server)
        [logprobs] = pipe.engine.run(
            pipe.backend.compute_token_logprobs([(Prompt("Why?", assistant_prefix="So"), text)])
        )
    expected = []
    for index, word in enumerate(WORDS[:4]):
        row = normalize_logits(compute_random_logits("Why?", [], " So" + "".join(WORDS[:index])))
        expected.append(row[word] if DIALECTS[name].forcing == "raw" else max(row[word], sorted(row.values())[-20]))
    assert logprobs == pytest.approx(expected)


@pytest.mark.parametrize("selector", ["likeness", "sas", "sas-rank", "sas-paper", "vacode", "random"])
def test_every_selector_chooses(selector):
    with serve_simulated(DIALECTS["ollama"]) as server:
        method = load_method("self-aug").with_settings({"pool": ["noise", "horizontal-flip"]})
        selection = Pipeline(RemoteModel("toy", server.url), method, selector).select("Which?", IMAGE)
    assert (selection.selector, selection.choice in selection.pool) == (selector, True)


def test_the_default_selector_needs_no_request():
    expected = {
        "Is the zebra to the right of the tree?": "horizontal-flip",
        "Is the kite below the cloud?": "vertical-flip",
        "Is there a toaster?": "random-mask",
        "how many giraffes are grazing": "count",
        "What color is the bus?": "color-inversion",
        "Describe this.": "random-crop",
    }
    with serve_simulated() as server:
        pipe = create_pipeline(server, "fused")
        assert {question: pipe.select(question).choice for question in expected} == expected
    assert server.requests == []


def test_history_images_and_template_options_reach_the_server():
    history = [{"role": "user", "content": ["Look:", BLACK_IMAGE]}, {"role": "assistant", "content": "Dark."}]
    with serve_simulated() as server:
        pipe = Pipeline(create_pipeline(server), GREEDY, chat_template_kwargs={"style": "terse"})
        pipe.ask(IMAGE, "And this?", history=history, system="Be brief.", chat_template_kwargs={"level": 2})
    system, first, reply, last = server.requests[-1]["messages"]
    assert (system["content"], reply["content"]) == ("Be brief.", "Dark.")
    assert [part["type"] for part in first["content"] + last["content"]] == ["text", "image_url", "image_url", "text"]
    assert first["content"][1] != last["content"][0]
    assert server.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False, "style": "terse", "level": 2}


def test_a_response_schema_is_sent_with_one_request_for_the_whole_reply():
    schema = {"type": "object"}
    prompt = Prompt("Why?", (LazyImage(IMAGE),), response_schema=json.dumps(schema))
    with serve_simulated() as server:
        pipe = create_pipeline(server)
        decoder = FusionDecoder.for_prompt(pipe.backend, prompt, SamplingParams(max_new_tokens=200, temperature=5))
        draft = pipe.engine.run(decoder.generate_tokens(Draft()))
    [request] = server.requests
    assert (request["response_format"]["json_schema"]["schema"], request["max_tokens"]) == (schema, 200)
    assert draft.text == decode_reference("Why?", 0)[0]


def test_a_checkpoint_resumes_on_a_backend_that_has_not_met_its_tokens():
    saver, config = InMemorySaver(), {"configurable": {"thread_id": "1"}}
    query = {"image": IMAGE, "question": "Why?", "explain": True}
    with serve_simulated() as server:
        first, second = (Pipeline(RemoteModel("toy", server.url), CONTRAST, checkpointer=saver) for _ in range(2))
        first.graph.invoke(query, config, interrupt_before=["check"])
        answer = second.graph.invoke(None, config)["answer"]
    assert (answer.text, answer.before) == (decode_reference("Why?")[0], decode_reference("Why?", 0)[0])
    assert second.backend.decode_tokens(answer.token_ids).strip() == answer.text
