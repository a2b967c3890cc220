"""A server subprocess, called with the official OpenAI client."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest

from counterview import Pipeline
from helpers.common import CAT, COFFEE, PHOTOS, ROCKET
from helpers.server_fixture import (
    make_part,
    make_user_message,
    request_completion,
    serve_in_subprocess,
    wait_until_health,
)


@pytest.fixture(scope="module")
def image_host():
    host = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=PHOTOS.parent))
    threading.Thread(target=host.serve_forever, daemon=True).start()
    yield f"127.0.0.1:{host.server_port}"
    host.shutdown()


@pytest.fixture(scope="module")
def server(tiny_model_directory, image_host):
    with serve_in_subprocess(tiny_model_directory, "--max-tokens", "40", "--image-host", image_host) as process:
        yield process


@pytest.fixture(scope="module")
def pipeline(tiny_model_directory):
    return Pipeline(tiny_model_directory, dtype="float32")


def test_answer_matches_the_library(server, pipeline):
    response = request_completion(server, max_tokens=9, temperature=0.7, seed=3, extra_body={"beta": 0.01})
    answer = pipeline.ask(
        COFFEE, "What?", method={"base": "sci3", "beta": 0.01}, max_new_tokens=9, temperature=0.7, seed=3
    )
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (answer.text, "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (answer.prompt_tokens, 9)
    assert request_completion(server, max_tokens=9, temperature=0.7, seed=3).choices[0].message.content != answer.text
    assert {"fused", "plain", "sci7"} <= {model.id for model in server.client.models.list()}


def test_consecutive_user_messages_form_one_question(server, pipeline):
    contents = ["What?", [make_part(COFFEE)]]
    messages = [{"role": "user", "content": content} for content in contents]
    response = server.client.chat.completions.create(model="vcd", messages=messages, max_tokens=4)
    assert (
        response.choices[0].message.content
        == pipeline.ask(None, ["What?", COFFEE], method="vcd", max_new_tokens=4).text
    )
    card = server.client.models.retrieve("vcd")
    assert (card.id, card.description) == ("vcd", "Contrast with a noisy image")
    assert card.root.startswith("model")  # the directory's name, not its path


def test_streaming_with_system_and_history(server, pipeline):
    assistant_message = request_completion(server, max_tokens=3).choices[0].message
    messages = [
        {"role": "system", "content": "Be brief."},
        make_user_message("What?"),
        assistant_message.model_dump(),
        make_user_message("And this?", CAT),
    ]
    *chunks, last = server.client.chat.completions.create(
        model="fused", messages=messages, stream=True, stream_options={"include_usage": True}, max_tokens=10**6
    )
    history = [
        {"role": "user", "content": "What?", "images": 1},
        {"role": "assistant", "content": assistant_message.content},
    ]
    answer = pipeline.ask([COFFEE, CAT], "And this?", system="Be brief.", history=history, max_new_tokens=40)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.text
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 40)


def test_concurrent_answers_match_sequential_ones(server, pipeline):
    cases = [
        (f"Is it {n}?", (COFFEE, CAT, ROCKET)[n % 3], ("sci5", "plain", "vcd", "self-aug")[n % 4]) for n in range(32)
    ]
    with ThreadPoolExecutor(32) as executor:
        responses = list(
            executor.map(lambda case: request_completion(server, *case, max_tokens=8).choices[0].message.content, cases)
        )
    assert responses == [
        pipeline.ask(image, text, method=method, max_new_tokens=8).text for text, image, method in cases
    ]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"n": 2}, 400, "n=2"),
        ({"top_logprobs": 2}, 400, "logprobs=true"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"extra_body": {"betta": 0.5}}, 400, "betta"),
        ({"extra_body": {"beta": 7}}, 400, "beta"),
        ({"extra_body": {"contrast": ["black"]}}, 400, "contrast"),
        ({"model": "method.toml"}, 404, "choose from"),
        ({"image": str(COFFEE)}, 400, "data URLs"),
        ({"image": COFFEE.as_uri()}, 400, "data URLs"),
        ({"image": "data:image/png;base64,AAAA"}, 400, "not an image"),
        ({"text": "word " * 9000, "stream": True}, 400, "context"),
    ],
)
def test_invalid_requests_are_rejected(server, options, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as error_info:
        request_completion(server, **options)
    assert (error_info.value.status_code, error_info.value.type) == (status, "invalid_request_error")


def test_urls_are_fetched_only_from_allowlisted_hosts(server, image_host):
    assert (
        request_completion(server, image=f"http://{image_host}/photos/coffee.png").choices[0]
        == request_completion(server).choices[0]
    )
    with pytest.raises(openai.BadRequestError, match="data URLs"):
        request_completion(server, image=f"{server.url}/health")
    with pytest.raises(openai.BadRequestError, match="HTTPStatusError"):
        request_completion(server, image=f"http://{image_host}/photos")  # a redirect


def test_cross_origin_and_oversized_requests_are_rejected(server):
    post = partial(httpx.post, f"{server.url}/v1/chat/completions")
    body = {"model": "plain", "messages": [{"role": "user", "content": "Hi"}]}
    assert post(json=body, headers={"Origin": server.url}).status_code == 200
    assert post(json=body, headers={"Origin": "https://elsewhere.example"}).status_code == 403
    assert post(json=body, headers={"Host": "elsewhere.example"}).status_code == 403
    assert post(content=b" " * 49 * 2**20).status_code == 413
    assert post(content=b"{").json()["error"]["message"] == "the body is not valid JSON"


def test_non_loopback_host_requires_an_api_key(run_cli):
    exit_code, _, stderr = run_cli("serve", "--host", "0.0.0.0", "--model", "never-loaded")
    assert exit_code == 2
    assert "--api-key" in stderr


def test_api_key_queue_limit_disconnect_and_sigterm(tiny_model_directory):
    with serve_in_subprocess(
        tiny_model_directory, "--api-key", "open-sesame", "--max-queue", "1", "--max-tokens", "7000"
    ) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="guess").models.list()
        assert httpx.get(f"{server.url}/metrics").status_code == 401
        assert httpx.post(f"{server.url}/preview", content=COFFEE.read_bytes()).status_code == 401
        with request_completion(server, stream=True):
            wait_until_health(server, decoding=1)
            with pytest.raises(openai.RateLimitError):
                request_completion(server)
        wait_until_health(server, requests=0, decoding=0)
        with pytest.raises(openai.APITimeoutError):
            request_completion(server, timeout=0.5)
        wait_until_health(server, requests=0, decoding=0)
        stream = request_completion(server, stream=True, max_tokens=300)
        server.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        server.wait(20)
