"""A loopback chat-completions server with a table-driven model, which imitates other servers' dialects and faults."""

import base64
import io
import json
import math
import random
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from counterview import Pipeline, RemoteModel

API_KEY = "the-model-key-123"
STOP = "<stop>"
WORDS = [f" w{index:02}" for index in range(60)]
CONTEXT_CHARACTERS = 5000


@dataclass(frozen=True)
class ServerDialect:
    stop_text: str | None = "<|im_end|>"  # None omits the stop token's position
    template_adds_space: bool = False
    can_continue: bool = True
    echoes_prefix: bool = False
    has_token_ids: bool = False
    forcing: str | None = None  # with `logit_bias`, log-probabilities are "raw" or "biased"
    rejected_fields: tuple[str, ...] = ()
    omitted_field: str | None = None


DIALECTS = {
    "vllm": ServerDialect(template_adds_space=True, forcing="raw"),
    "sglang": ServerDialect(forcing="biased", rejected_fields=("reasoning_effort",)),
    "llama.cpp": ServerDialect(stop_text="", echoes_prefix=True, has_token_ids=True, forcing="raw"),
    "ollama": ServerDialect(stop_text=None),
}


def compute_random_logits(question, images, reply):
    """A model whose every round differs, and whose answers end after five words."""
    pixels = [image.resize((2, 2)).tobytes() for image in images]
    rng = random.Random(repr((question, pixels, reply)))
    return {word: rng.gauss(0, 2) for word in WORDS} | {STOP: 30.0 if len(reply.split()) >= 5 else -30.0}


def normalize_logits(logits):
    normalizer = math.log(sum(map(math.exp, logits.values())))
    return {token: logit - normalizer for token, logit in logits.items()}


def create_pipeline(server, method="plain", **options):
    """Connect, and forget the capability probes."""
    pipeline = Pipeline(RemoteModel("toy", server.url, API_KEY, **options), method)
    server.requests.clear()
    return pipeline


@contextmanager
def serve_simulated(dialect=DIALECTS["vllm"], compute_logits=compute_random_logits):
    """`server.faults` holds the next faults: a status code, "stall", "truncate" or "garbage"."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.dialect, server.compute_logits, server.requests, server.faults = dialect, compute_logits, [], []
    server.url, server.is_closing = f"http://127.0.0.1:{server.server_port}/v1", threading.Event()
    server.authorizations = set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.is_closing.set()
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send_json(200, {"data": [{"id": "toy", "owned_by": "tests"}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.authorizations.add(self.headers["Authorization"])
        if self.path == "/tokenize" and server.dialect.forcing:
            return self._send_json(
                200, {"tokens": [WORDS.index(body["prompt"])] if body["prompt"] in WORDS else [0, 1]}
            )
        if self.path != "/v1/chat/completions" or body["model"] != "toy":
            return self._send_error(404, "not found")
        server.requests.append(body)
        fault = server.faults.pop(0) if server.faults else None
        if fault == "stall":
            return server.is_closing.wait()
        if isinstance(fault, int):
            return self._send_error(fault, f"a fault for {self.headers['Authorization']}")
        if rejected := body.keys() & set(server.dialect.rejected_fields):
            return self._send_error(400, f"unsupported: {rejected}")
        question, images, reply = _parse_messages(server.dialect, body["messages"])
        if len(question) > CONTEXT_CHARACTERS:
            return self._send_error(400, "the prompt exceeds the context size")
        completion = _generate_completion(server, body, question, images, reply)
        self._send_json(200, {"choices": "none"} if fault == "garbage" else completion, fault == "truncate")

    def _send_error(self, status, message):
        self._send_json(status, {"error": {"message": message}})

    def _send_json(self, status, payload, is_truncated=False):
        data = json.dumps(payload).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            headers = {"Content-Type": "application/json", "Content-Length": len(data), "Retry-After": 0.001}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if is_truncated else data)

    def log_message(self, *_):
        pass


def _parse_messages(dialect, messages):
    reply = ""
    if messages[-1]["role"] == "assistant":
        *messages, last = messages
        reply = " " * dialect.template_adds_space + last["content"] if dialect.can_continue else ""
    contents = [message["content"] for message in messages]
    parts = [part for c in contents for part in ([{"text": c}] if isinstance(c, str) else c)]
    encoded_images = (part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part)
    images = [Image.open(io.BytesIO(base64.b64decode(encoded))) for encoded in encoded_images]
    return "".join(part.get("text", "") for part in parts), images, reply


def _generate_completion(server, body, question, images, prefix):
    dialect, reply, entries, finish_reason = server.dialect, prefix, [], "length"
    bias = {WORDS[int(index)]: value for index, value in body.get("logit_bias", {}).items()}

    def build_entry(token, logprob):
        text = dialect.stop_text or "" if token == STOP else token
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())} | {
            "id": 0 if dialect.has_token_ids else None
        }

    while len(entries) < body["max_tokens"] and finish_reason == "length":
        logits = server.compute_logits(question, images, reply)
        biased = {token: logit + bias.get(token, 0) for token, logit in logits.items()}
        token, logprobs = (
            max(biased, key=biased.get),
            normalize_logits(biased if dialect.forcing == "biased" else logits),
        )
        top = sorted(logprobs.items(), key=lambda pair: -pair[1])[: body["top_logprobs"]]
        top_entries = [] if dialect.omitted_field == "top_logprobs" else [build_entry(*pair) for pair in top]
        if token != STOP or dialect.stop_text is not None:
            entries.append(build_entry(token, logprobs[token]) | {"top_logprobs": top_entries})
        finish_reason, reply = ("stop", reply) if token == STOP else ("length", reply + token)
    choice = {"message": {"content": reply if dialect.echoes_prefix else reply[len(prefix) :]}}
    choice |= {"finish_reason": finish_reason}
    choice |= {"logprobs": {"content": entries} if entries and dialect.omitted_field != "logprobs" else None}
    return {"choices": [choice], "usage": {"prompt_tokens": len((question + prefix).split())}}
