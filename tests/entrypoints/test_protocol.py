"""Request fields, response fields, limits and stalled clients."""

import asyncio
import json
import socket
from contextlib import ExitStack

import httpx
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from counterview import Pipeline
from counterview.models.processing.prompt_encoder import Prompt
from helpers import tiny_models
from helpers.common import CAT, COFFEE
from helpers.scripted_model import script_answers
from helpers.server_fixture import make_part, make_user_message, request_completion, serve_in_thread, wait_until_health

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def server(device):
    model, processor = tiny_models.get_shared_model("idefics3", device)
    with serve_in_thread(Pipeline(model, "plain", processor=processor)) as running_server:
        yield running_server


def request_text(server, *messages, model="plain", **options):
    response = server.client.chat.completions.create(model=model, messages=messages, max_tokens=6, extra_body=options)
    return response.choices[0].message.content


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True},
        {"functions": [TOOLS[0]["function"]], "function_call": "none"},
        {"service_tier": "flex", "store": True, "prompt_cache_retention": "24h", "verbosity": "medium"},
        {"top_p": 0, "temperature": 2},
        {"top_k": -1, "min_p": 0, "repetition_penalty": 1.0, "skip_special_tokens": True, "stop_token_ids": []},
        {"top_k": 0, "stop": [""], "n": 1, "seed": -1, "logprobs": False, "top_logprobs": 0, "audio": None},
        {"reasoning_effort": "none", "stream_options": {"include_usage": None, "include_obfuscation": True}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_neutral_fields_are_accepted(server, options):
    assert (
        request_text(server, make_user_message("What?"), **options)
        == server.pipeline.ask(COFFEE, "What?", max_new_tokens=6).text
    )


def test_client_hints_are_ignored(server):
    url = make_part(COFFEE)["image_url"]["url"]
    assistant_message = {"role": "assistant", "content": None, "refusal": "No.", "annotations": [], "tool_calls": []}
    expected = server.pipeline.ask(
        None, [COFFEE, "What?"], history=[("user", "Hi"), ("ai", "No.")], max_new_tokens=6
    ).text
    for image in ({"url": url, "detail": "original"}, url):
        content = [
            {"type": "image_url", "image_url": image},
            make_part("What?") | {"cache_control": {"type": "ephemeral"}},
        ]
        assert (
            request_text(
                server, {"role": "user", "content": "Hi"}, assistant_message, {"role": "user", "content": content}
            )
            == expected
        )
    with pytest.raises(openai.BadRequestError, match="tool calls"):
        request_text(server, {"role": "tool", "content": "4", "tool_call_id": "1"}, make_user_message("What?"))


def test_content_parts_keep_their_order(server):
    orders = [["Mine:", COFFEE, "Theirs:", CAT], ["Mine:", CAT, "Theirs:", COFFEE], [COFFEE, CAT, "Mine:"], [CAT]]
    texts = [request_text(server, {"role": "user", "content": list(map(make_part, parts))}) for parts in orders]
    assert texts == [server.pipeline.ask(None, parts, max_new_tokens=6).text for parts in orders]
    assert len(set(texts)) == len(orders)


def test_sampled_request_without_a_seed_gets_a_random_one(server):
    assert len({request_text(server, make_user_message("What?"), temperature=2) for _ in range(4)}) > 1
    assert len({request_text(server, make_user_message("What?"), temperature=2, seed=5) for _ in range(4)}) == 1


def test_response_includes_the_findings(server):
    answer = server.pipeline.ask(COFFEE, "What?", method="self-aug", max_new_tokens=24)
    extension = request_completion(server, model="self-aug", extra_body={"report": True}).counterview
    assert extension["before"] == server.pipeline.ask(COFFEE, "What?", max_new_tokens=24).text != answer.text
    assert extension["report"].startswith("<!doctype html>")
    assert request_completion(server, model="self-aug").counterview == answer.get_findings() | {
        "selection": answer.selection.model_dump()
    }


def test_logprobs_match_transformers(server, device):
    model, _ = tiny_models.get_shared_model("idefics3", device)
    encoder, answer = server.pipeline.model.prompt_encoder, server.pipeline.ask(COFFEE, "What?", max_new_tokens=1)
    prompt = Prompt("What?", tuple(answer.rounds[0].lazy_images))
    inputs = server.pipeline.model.adapter.move_inputs_to_device(
        encoder.build_model_inputs(encoder.render_prompt(prompt), prompt.lazy_images)
    )
    reference = model.generate(
        **inputs, do_sample=False, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(reference.logits).log_softmax(-1).topk(20)

    options = {"model": "plain", "max_tokens": 5, "logprobs": True, "top_logprobs": 20}
    content = request_completion(server, **options).choices[0].logprobs.content
    assert len(content) == 5
    for entry, values, tokens in zip(content, best.values.tolist(), best.indices.tolist()):
        assert [alternative.logprob for alternative in entry.top_logprobs] == pytest.approx(values, abs=1e-3)
        assert [alternative.token for alternative in entry.top_logprobs] == list(
            map(server.pipeline.backend.get_token_text, tokens)
        )
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert bytes(entry.bytes).decode(errors="replace") == entry.token
    chunks = [chunk.choices[0].logprobs for chunk in request_completion(server, stream=True, **options)]
    assert [entry.token for chunk in chunks if chunk for entry in chunk.content] == [entry.token for entry in content]


def test_logprobs_use_fused_scores_and_exclude_stop_tokens(server):
    answer = server.pipeline.ask(COFFEE, "What?", method="vcd", max_new_tokens=24)
    choice = request_completion(server, model="vcd", logprobs=True, top_logprobs=2).choices[0]
    assert choice.message.content == answer.text
    index, step = next((index, step) for index, step in enumerate(answer.steps) if step.changed)
    best, second = choice.logprobs.content[index].top_logprobs
    assert best.token == step.token
    assert best.logprob - second.logprob == pytest.approx(step.candidates[0].score - step.candidates[1].score, abs=1e-3)
    stopped = request_completion(
        server, model="vcd", logprobs=True, stop=answer.text[answer.steps[5].end :][:8]
    ).choices[0]
    assert (len(stopped.logprobs.content), stopped.logprobs.content[0].top_logprobs) == (6, [])


def test_logprob_bytes_spell_characters_that_span_tokens(make_pipeline):
    text = "咖啡 ☕"
    with serve_in_thread(script_answers(make_pipeline("plain"), text)) as server:
        choice = request_completion(server, model="plain", logprobs=True).choices[0]
    assert any("\ufffd" in entry.token for entry in choice.logprobs.content)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == text


def test_prometheus_metrics(make_pipeline):
    with serve_in_thread(make_pipeline("plain")) as server:
        responses = [
            request_completion(server, model="plain", max_tokens=3),
            request_completion(server, model="plain", max_tokens=4),
        ]
        list(request_completion(server, model="sci3", stream=True))
        for options in ({"model": "<private>"}, {"model": "sci3", "image": "data:,"}):
            with pytest.raises(openai.APIStatusError):
                request_completion(server, **options)
        wait_until_health(server, requests=0)
        text = httpx.get(f"{server.url}/metrics").text
    samples = {
        (sample.name.removeprefix("counterview_"), *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples.items() >= {
        (("requests_total", "plain", "200"), 2),
        (("requests_total", "sci3", "200"), 1),
        (("requests_total", "sci3", "400"), 1),
        (("requests_total", "", "404"), 1),
        (("completion_tokens_total", "plain"), 7),
        (("prompt_tokens_total", "plain"), 2 * responses[0].usage.prompt_tokens),
        (("first_text_seconds_count", "sci3"), 1),
        (("answer_seconds_count", "plain"), 2),
        (("answers_total", "false", "plain"), 2),
        (("answers_total", "true", "sci3"), 1),
        (("requests_in_flight",), 0),
    }
    assert "private" not in text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"messages": [{"role": "user", "content": "a" * 10**6}] * 20}, 400, "1,000,000 characters"),
        ({"messages": [{"role": "user", "content": "a"}] * 2001}, 400, "2,000 messages"),
        ({"messages": [{"role": "user", "content": [make_part("a")] * 4001}]}, 400, "4,000 parts"),
        ({"metadata": [[]] * 300_000}, 413, "commas"),
        ({"stop": ["a"] * 65}, 400, "stop"),
    ],
    ids=["characters", "messages", "parts", "values", "stops"],
)
def test_request_limits(server, body, status, message):
    body = {"model": "plain", "messages": [{"role": "user", "content": "Hi"}]} | body
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def start_stalled_upload(server, size=10):
    """Return a connection that has sent half of its request body."""
    connection = socket.create_connection(server.address, timeout=30)
    headers = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2 * size}\r\n\r\n"
    connection.sendall(headers.encode() + b" " * size)
    return connection


def test_stalled_uploads_do_not_count_as_in_flight(server):
    with ExitStack() as connections:
        for _ in range(64):
            connections.enter_context(start_stalled_upload(server))
        assert request_completion(server, max_tokens=2).usage.completion_tokens == 2
        wait_until_health(server, requests=0)


def test_upload_timeout_and_budget(make_pipeline):
    limits = {"idle_timeout_seconds": 0.1, "upload_budget_bytes": 2000, "small_body_bytes": 1000}
    with serve_in_thread(make_pipeline("plain"), **limits) as server:
        for size, status in ((1500, b"408"), (2500, b"429"), (1500, b"408")):
            with start_stalled_upload(server, size) as connection:
                assert connection.recv(100).split()[1] == status


def test_client_that_stops_reading_is_disconnected(make_pipeline):
    request = {"model": "plain", "stream": True, "messages": [make_user_message("What?")]}
    pending_messages = [{"type": "http.request", "body": json.dumps(request).encode()}]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}

    async def receive():
        return pending_messages.pop() if pending_messages else await asyncio.Future()

    async def send(message):
        assert message["status"] == 200
        await asyncio.Future()

    with serve_in_thread(make_pipeline("plain"), idle_timeout_seconds=0.1) as server:
        asyncio.run(asyncio.wait_for(server.app(scope | {"headers": [(b"host", b"localhost")]}, receive, send), 30))
        wait_until_health(server, requests=0, decoding=0)
