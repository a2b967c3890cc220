"""Measures the latency that each kind of large request adds to a concurrent small one, on a running server.

    python benchmarks/stalls.py http://127.0.0.1:8000 [CASE ...]

Each small request has a unique image, so it always misses the prefix cache.
"""

import argparse
import base64
import io
import json
import random
import socket
import statistics
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
from PIL import Image

LONG_TEXT = ("The old harbour was quiet that morning, and the boats had not yet come in. " * 160)[:12_000]


def make_image_part(image):
    image.save(buffer := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def make_random_image_part():
    return make_image_part(Image.frombytes("RGB", (8, 6), random.randbytes(144)).resize((640, 480)))


def make_body(*parts, model="plain", history=()):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return json.dumps({"model": model, "max_tokens": 12, "messages": [*history, {"role": "user", "content": content}]})


CASES = {  # the request bodies, and the fraction of each that is sent
    "quotes": lambda: (
        [make_body(make_random_image_part(), "Is the cup left of the plate? " + "“" * 100_000, model="fused")],
        1,
    ),
    "turns": lambda: (
        [make_body(make_random_image_part(), "And?", history=[{"role": "user", "content": "word " * 200_000}] * 20)],
        1,
    ),
    "text-after": lambda: ([make_body(make_random_image_part(), LONG_TEXT, model="sci7")], 1),
    "text-before": lambda: ([make_body(LONG_TEXT, make_random_image_part(), model="sci7")], 1),
    "large-photos": lambda: (
        [make_body(*(make_image_part(Image.new("RGBA", (10_000, 6000), (n, 0, 0, 9))) for n in range(4)), "?")],
        1,
    ),
    "many-photos": lambda: ([make_body(*(make_random_image_part() for _ in range(32)), "Which?", model="sci3")], 1),
    "uploads": lambda: ([make_body(make_random_image_part(), "What?")] * 64, 0.5),
}


def main(options):
    def time_small_request():
        content, start = make_body(make_random_image_part(), "Describe this image."), time.perf_counter()
        httpx.post(f"{options.url}/v1/chat/completions", content=content, timeout=600).raise_for_status()
        return time.perf_counter() - start

    def send_request(text, sent_fraction):
        connection = socket.create_connection((address.hostname, address.port))
        headers = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(text)}\r\n\r\n"
        connection.sendall((headers + text[: int(sent_fraction * len(text))]).encode())
        return connection

    address = urlsplit(options.url)
    time_small_request()
    print("| beside | alone, s | beside it, s | longer, s |\n|---|--:|--:|--:|")
    for name in options.cases or CASES:
        bodies, sent_fraction = CASES[name]()
        baseline_seconds = statistics.mean(time_small_request() for _ in range(2))
        with ExitStack() as connections:
            for text in bodies:
                connections.enter_context(send_request(text, sent_fraction))
            time.sleep(options.after if name not in ("quotes", "turns") else 0)  # those two are rejected early
            contended_seconds = time_small_request()
        added_seconds = contended_seconds - baseline_seconds
        print(
            f"| {name} | {baseline_seconds:.1f} | {contended_seconds:.1f} | {added_seconds:+.1f} |",
            flush=True,
        )
        time_small_request()  # waits for any forward pass that the large request started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--after", type=float, default=1.0, help="the large request's head start, in seconds")
    main(parser.parse_args())
