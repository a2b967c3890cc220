"""Requests per second and latency of a running OpenAI-compatible server, at 1, 8 and 32 clients.

    python benchmarks/serving.py http://127.0.0.1:8000/v1 MODEL QUESTIONS.jsonl [--per-photo 1]

The file is in POPE's format. No image is reused across concurrency levels; restart the server before each run, to
clear its prefix cache.
"""

import argparse
import base64
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice

from openai import OpenAI

from counterview.evaluation.datasets.loader import load_dataset

REQUEST_COUNTS = {1: 6, 8: 16, 32: 32}  # the total request count, by client count


def main(options):
    client = OpenAI(base_url=options.url, api_key="none", timeout=600, max_retries=0)
    items_by_image = groupby(load_dataset("pope", options.file).items, lambda item: item.image_key)
    groups = (list(group) for _, group in items_by_image)

    def time_request(item):
        url = "data:image/jpeg;base64," + base64.b64encode(item.images[0].read_bytes()).decode()
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": item.question + item.suffix},
        ]
        start = time.perf_counter()
        messages = [{"role": "user", "content": parts}]
        client.chat.completions.create(model=options.model, messages=messages, max_tokens=16, temperature=0)
        return time.perf_counter() - start

    time_request(next(groups)[0])
    print("| clients | requests per second | median latency, s | slowest, s |\n|--:|--:|--:|--:|")
    for client_count, request_count in REQUEST_COUNTS.items():
        candidates = (
            item for n, group in enumerate(groups) for item in (group * 2)[n % len(group) :][: options.per_photo]
        )
        items, start = list(islice(candidates, request_count)), time.perf_counter()
        with ThreadPoolExecutor(client_count) as executor:
            latencies = list(executor.map(time_request, items))
        rate = len(items) / (time.perf_counter() - start)
        print(
            f"| {client_count} | {rate:.2f} | {statistics.median(latencies):.2f} | {max(latencies):.2f} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("url", "model", "file"):
        parser.add_argument(name)
    parser.add_argument("--per-photo", type=int, default=1)
    main(parser.parse_args())
