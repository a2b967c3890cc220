"""Loopback servers for tests, and builders for their requests."""

import base64
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
import uvicorn

from counterview.core.presets import get_presets
from counterview.entrypoints.server.app import create_app
from counterview.entrypoints.server.config import ServerConfig
from helpers.common import COFFEE, split_arguments


@contextmanager
def serve_in_thread(pipeline, *methods, **config):
    methods = get_presets() | {method.name: method for method in methods}
    app = create_app(pipeline, "tiny-model", methods, ServerConfig(**{"max_tokens": 24} | config))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        url = "http://{}:{}".format(*listener.getsockname())
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="open-sesame", max_retries=0)
        try:
            yield SimpleNamespace(url=url, address=listener.getsockname(), client=client, pipeline=pipeline, app=app)
        finally:
            server.should_exit = True
            thread.join()


def make_part(source):
    """Build a message content part from a text or an image path."""
    if isinstance(source, str):
        return {"type": "text", "text": source}
    url = "data:image/png;base64," + base64.b64encode(source.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def make_user_message(text, image=COFFEE):
    image_part = {"type": "image_url", "image_url": {"url": image}} if isinstance(image, str) else make_part(image)
    return {"role": "user", "content": [image_part, make_part(text)]}


def request_completion(server, text="What?", image=COFFEE, model="sci3", **options):
    return server.client.chat.completions.create(model=model, messages=[make_user_message(text, image)], **options)


def wait_until_health(server, **expected):
    for _ in range(400):
        if expected.items() <= httpx.get(f"{server.url}/health").json().items():
            return
        time.sleep(0.025)
    raise AssertionError(f"the server never reported {expected}")


@contextmanager
def serve_in_subprocess(model, *options):
    command = [sys.executable, "-m", "counterview", "serve", "--model", model, "--dtype float32 --port 0", *options]
    with subprocess.Popen(split_arguments(*command), stderr=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stderr.readline().split()[-1]
            process.client = openai.OpenAI(base_url=f"{process.url}/v1", api_key="open-sesame", max_retries=0)
            yield process
        finally:
            process.kill()
