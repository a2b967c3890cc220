import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import settings
from PIL import Image

from counterview import Pipeline
from counterview.agents import CHECKS, SELECTORS
from counterview.augmentations import AUGMENTATIONS
from counterview.counterfactuals import PROMPT_VARIANTS
from counterview.decoders import CANDIDATE_RULES, SCORES, detokenizer
from counterview.evaluation.benchmarks import BENCHMARKS
from helpers import tiny_models
from helpers.common import COFFEE, ONE_TILE, SMALL_MODEL, split_arguments, write_jsonl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the models run, such as cuda")


@pytest.fixture(scope="session")
def device(request):
    import torch

    torch.backends.cudnn.allow_tf32 = False
    return request.config.getoption("--device")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Fits found in tests stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTERVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_registries(monkeypatch):
    for registry in (AUGMENTATIONS, PROMPT_VARIANTS, SELECTORS, SCORES, CANDIDATE_RULES, CHECKS, BENCHMARKS):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))


@pytest.fixture
def disable_cuda_graphs(monkeypatch):
    """For a test that counts or spoils eager passes, which a GPU would replay."""
    monkeypatch.setattr("counterview.models.cuda_graphs.capture.create_graph_capturer", lambda device: None)


@pytest.fixture
def one_word_sentences(monkeypatch):
    """The tiny model writes no sentences, so every word counts as one."""
    monkeypatch.setattr(detokenizer, "SENTENCE_END", re.compile(r"\S(?=\s)"))


@pytest.fixture(scope="session")
def pretrained_pipeline(device):
    """SmolVLM-256M in float32, loaded by us."""
    return Pipeline(SMALL_MODEL, device=device, dtype="float32", processor_kwargs=ONE_TILE)


@pytest.fixture
def make_pipeline(device):
    """Makes pipelines on a tiny random model, whose every token is contested."""
    model, processor = tiny_models.get_shared_model("idefics3", device)
    return lambda method="sci5", **options: Pipeline(model, method, processor=processor, **options)


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in tiny_models.build_model("idefics3"):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run_cli(capsys, monkeypatch, tiny_model_directory):
    """Runs the command line in this process: (exit code, output, errors). `MODEL` stands for the tiny model."""
    from counterview.entrypoints.cli.main import main

    def run(*arguments):
        model = ["--model", tiny_model_directory, "--dtype float32"]
        words = split_arguments(*(part for word in arguments for part in (model if word == "MODEL" else [word])))
        monkeypatch.setattr("sys.argv", ["counterview", *words])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return (exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def pope(tmp_path):
    """A POPE file of 36 questions on 12 small photos."""
    (tmp_path / "images").mkdir()
    rows = []
    for number in range(12):
        Image.open(COFFEE).crop((number * 30, number * 10, number * 30 + 120, number * 10 + 90)).save(
            tmp_path / "images" / f"{number}.png"
        )
        for thing in ("cup", "dog", "spoon"):
            row = {"question_id": len(rows) + 1, "image": f"{number}.png", "text": f"Is there a {thing} in the image?"}
            rows.append(row | {"label": "no" if thing == "dog" else "yes", "category": thing})
    return write_jsonl(tmp_path / "pope.json", rows)


@pytest.fixture
def mock_llm_server(monkeypatch):
    """A loopback chat-completions server. `script` holds the next replies: text, a status code, or seconds to stall."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body)
            step = server.script.pop(0) if server.script else server.reply(body["messages"][0]["content"])
            if isinstance(step, float):
                threading.Event().wait(step)
                return
            message = {"role": "assistant", "content": step}
            reply = {
                "id": "1",
                "object": "chat.completion",
                "model": "m",
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            }
            failed = isinstance(step, int)
            data = json.dumps(
                {"error": {"message": f"{server.complaint}, {self.headers['Authorization']}"}} if failed else reply
            ).encode()
            self.send_response(step if failed else 200)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                "retry-after-ms": 1,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            server.requests.append(self.path)
            self.send_error(404)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.script, server.requests, server.reply = (
        [],
        [],
        lambda prompt: "Reason: It is about colour.\nChoice: color-inversion",
    )
    server.url, server.key = f"http://127.0.0.1:{server.server_port}/v1", "the-secret-key"
    server.complaint = "Bad luck"
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def browser():
    from shutil import which

    from playwright.sync_api import sync_playwright

    path = which("chromium") or which("chromium-browser") or which("google-chrome")
    if path is None:
        pytest.skip("Chromium isn't installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
