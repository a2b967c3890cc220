"""Times a token of `sci5` against greedy `generate`, on a random-weight Qwen3.5-0.8B in bfloat16.

    python benchmarks/hybrid.py [--device cuda] [--tokens 16] [--cpu-time]

All five rounds run at every token. The time per token is the median interval between forward passes.
"""

import argparse
import statistics
import time
from itertools import pairwise

import shapes
import torch
from PIL import Image
from timing import TABLE_HEADER, print_row, run_generate

from counterview import Pipeline
from counterview.models.loader.optimizations import optimize_model

PROMPT = "Describe this image in detail."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--cpu-time", action="store_true", help="measure process CPU time, for a busy machine")
    options = parser.parse_args()
    model, processor = shapes.build_qwen3_5(options.device)
    image, timestamps = Image.open(shapes.IMAGE_PATH).convert("RGB").resize((448, 320)), []

    def record_timestamp(*_):
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        timestamps.append(time.process_time() if options.cpu_time else time.perf_counter())

    def get_seconds_per_token():
        return statistics.median(end - start for start, end in pairwise(timestamps[1 - options.tokens :]))

    def time_method(method):
        Pipeline(model, method, processor=processor).ask(image, PROMPT, max_new_tokens=options.tokens, explain=True)
        return get_seconds_per_token()

    model.register_forward_hook(record_timestamp)
    run_generate(model, processor, [(image, PROMPT)], options.tokens, suppress_eos=True)
    baseline_seconds = get_seconds_per_token()
    print(TABLE_HEADER)
    print_row("sci5, unmodified model", time_method("sci5"), baseline_seconds)
    optimize_model(model)
    for method in ("plain", "sci5"):
        print_row(f"{method}, optimized model", time_method(method), baseline_seconds)


if __name__ == "__main__":
    main()
