"""Invalid settings, faults of the server, and the order of requests."""

import socket
import threading
import traceback
from functools import partial

import pytest
from PIL import Image

from counterview import CounterviewError, Pipeline, RemoteModel, load_method
from counterview.core.errors import UpstreamServiceError
from counterview.engine.remote.request_queue import RequestQueue
from helpers.common import COFFEE, read_jsonl, write_jsonl
from helpers.simulated_server import API_KEY, compute_random_logits, create_pipeline, serve_simulated

IMAGE = Image.new("RGB", (32, 32), "orange")
GREEDY = load_method("plain").with_settings({"confidence.enabled": False})


@pytest.fixture
def server():
    with serve_simulated() as server:
        yield server


@pytest.mark.parametrize("fault", [429, 500, 503, "stall", "truncate"])
def test_a_transient_fault_is_retried(server, fault):
    pipe = create_pipeline(server, GREEDY, timeout=2)
    expected = pipe.ask(IMAGE, "Why?").text
    server.faults.append(fault)
    assert pipe.ask(IMAGE, "Why?").text == expected and not server.faults


@pytest.mark.parametrize(("fault", "message"), [(401, "status 401"), (500, "status 500"), ("garbage", "at choices")])
def test_a_persistent_fault_fails_one_query_and_hides_the_key(server, fault, message):
    pipe = create_pipeline(server, GREEDY, max_retries=0)
    server.faults.append(fault)
    error, answer = pipe.ask_many([(IMAGE, "Why?"), (IMAGE, "How?")])
    assert isinstance(error, UpstreamServiceError) and message in str(error) and answer.text
    assert API_KEY not in "".join(traceback.format_exception(error)) + repr(pipe.model) + answer.to_html()


def test_a_long_prompt_is_an_input_error_and_is_not_retried(server):
    error, answer = create_pipeline(server, GREEDY).ask_many([(IMAGE, "why " * 2000), (IMAGE, "How?")])
    assert isinstance(error, CounterviewError) and not isinstance(error, UpstreamServiceError)
    assert "exceeds the context size" in str(error) and answer.text and len(server.requests) == 2


def test_a_timeout_fails_the_queued_requests_at_once(server):
    pipe = create_pipeline(server, GREEDY, timeout=1, max_retries=0)
    server.faults.append("stall")
    errors = pipe.ask_many([(IMAGE, f"Why {index}?") for index in range(5)])
    assert all("timed out" in str(error) for error in errors) and len(server.requests) == 1
    assert pipe.ask(IMAGE, "Why?").text


def test_connection_errors_name_the_server_but_not_its_password(server):
    with pytest.raises(UpstreamServiceError, match=r"status 404.*It serves: toy"):
        Pipeline(RemoteModel("other", server.url))
    with socket.socket() as unused:  # bound but not listening
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with pytest.raises(UpstreamServiceError, match=f"toy at http://{address}/v1 is unreachable"):
            Pipeline(RemoteModel("toy", f"http://user:password@{address}/v1", max_retries=0))


def test_the_key_comes_from_our_variable_and_never_from_openais(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-service")
    Pipeline(RemoteModel("toy", server.url))
    monkeypatch.setenv("COUNTERVIEW_MODEL_API_KEY", API_KEY)
    Pipeline(RemoteModel("toy", server.url))
    assert server.authorizations == {"Bearer no-key-needed", f"Bearer {API_KEY}"}


def test_invalid_settings_are_refused(server):
    create_model = partial(RemoteModel, "toy", server.url)
    calls = {
        "base_url must": lambda: RemoteModel("toy", server.url.removeprefix("http://")),
        "api_key must": lambda: create_model("key\n"),
        "max_concurrency must": lambda: create_model(max_concurrency=0),
        "timeout must": lambda: create_model(timeout=float("nan")),
        "--model-url": lambda: Pipeline(server.url),
        "dtype cannot be set": lambda: Pipeline(create_model(), dtype="float32"),
        "enable_thinking": lambda: create_pipeline(server).ask(
            IMAGE, "?", chat_template_kwargs={"enable_thinking": True}
        ),
        "attention": lambda: create_pipeline(server).locate(IMAGE, "cup"),
    }
    for message, call in calls.items():
        with pytest.raises(CounterviewError, match=message):
            call()


def test_a_model_that_always_reasons_is_refused():
    def think(question, images, reply):
        return compute_random_logits(question, images, reply) | {"<think>": 50.0}

    with serve_simulated(compute_logits=think) as server, pytest.raises(CounterviewError, match="thinking turned off"):
        create_pipeline(server)


def test_requests_fill_the_limit_and_wait_for_their_prefix():
    barrier, lock, events, running_counts = threading.Barrier(3, timeout=20), threading.Lock(), [], []

    def send(key):
        with lock:
            events.append(("start", key))
            running_counts.append(sum(1 if kind == "start" else -1 for kind, _ in events))
        barrier.wait()
        with lock:
            events.append(("end", key))
        return key

    keys = list("aaabbbccc")
    assert RequestQueue(3).run_requests([(key, partial(send, key)) for key in keys]) == keys
    assert max(running_counts) == 3
    assert all([kind for kind, each in events if each == key][:2] == ["start", "end"] for key in "abc")


def test_a_batch_resumes_after_an_outage_and_stores_no_key(server, run_cli, tmp_path):
    rows = []
    for index in range(3):
        Image.open(COFFEE).resize((20 + index, 20)).save(tmp_path / f"{index}.png")
        rows.append({"image": f"{index}.png", "question": f"Why {index}?"})
    arguments = ["batch", write_jsonl(tmp_path / "in.jsonl", rows), "--out", tmp_path / "out.jsonl"]
    arguments += ["--model toy --model-concurrency 1 --method plain --set confidence.enabled=false"]
    arguments += ["--model-url", server.url, "--model-api-key", API_KEY]
    questions = []

    def fail_after_first_question(question, images, reply):
        if images and not reply:
            questions.append(question)
            server.faults += [503] * 4 * (len(questions) == 1)
        return compute_random_logits(question, images, reply)

    server.compute_logits = fail_after_first_question
    exit_code, _, errors = run_cli(*arguments)
    assert exit_code == 2 and "status 503" in errors and API_KEY not in errors
    assert run_cli(*arguments)[0] == 0
    assert sorted(questions) == [row["question"] for row in rows]
    assert all(row["answer"] for row in read_jsonl(tmp_path / "out.jsonl"))
    assert not any(API_KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
