"""Times Counterview on a GPU, on a model of real size, relative to greedy `generate`.

    python benchmarks/gpu.py [--shape qwen2_vl|qwen3_vl|smolvlm] [--passed-in] [--compile] [--only short,long,…]
    python benchmarks/gpu.py --device cpu --shape tiny --shrink 8 --photos 1 --warm-ups 1 --tokens 5 --clients 2

The second command is a smoke test. With random weights every token has several candidates, so every round runs at
every step. The default method gets a calibration that puts every probability near 0.5, so its checks run in full.
"""

import argparse
import base64
import copy
import os
import socket
import statistics
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, cycle

import shapes
import uvicorn
from openai import OpenAI
from PIL import Image
from timing import TABLE_HEADER, print_row, run_generate, time_call, time_per_token

from counterview import Pipeline
from counterview.core.image_io import encode_png
from counterview.core.presets import get_presets
from counterview.entrypoints.server.app import create_app
from counterview.entrypoints.server.config import ServerConfig
from counterview.models.loader.optimizations import optimize_model
from helpers.calibration_file import write_calibration  # importing `shapes` adds the tests to `sys.path`

NOUNS = ["cup", "dog", "car", "fork", "chair", "bird", "boat", "bench", "cat", "clock", "vase", "kite", "bowl"]
QUESTION_TEMPLATES = {"presence": "Is there a {} in the image?", "position": "Is the {} to the left of the plate?"}
QUESTIONS = [QUESTION_TEMPLATES["presence"].format(noun) for noun in NOUNS[:6]]
SHORT_ANSWER_TOKENS = 3
UNCERTAIN_MARGINS = (-380, 620)  # absent and present; a margin near 0 then maps to a presence probability of 0.5


class GPUBenchmark:
    """Every query has a new image. Caches are never cleared, because that would also discard the CUDA graphs."""

    def __init__(self, options):
        self.options, self.counter = options, count()
        self.source_image = Image.open(shapes.IMAGE_PATH).convert("RGB")
        layer_counts = [options.layers] * 2 if options.layers else ()
        self.model, self.processor = getattr(shapes, f"build_{options.shape}")(options.device, *layer_counts)
        self.baseline_seconds = self.measure_median(self.run_baseline, self.make_query)

        model = copy.deepcopy(self.model)
        if not options.passed_in:
            optimize_model(model)  # as `Pipeline` does for a model that it loads
        self.pipe = Pipeline(model, processor=self.processor, compile=options.compile)
        # Most random token ids are outside the tiny vocabulary, and would leave no text to check.
        self.pipe.model.prompt_encoder.vocabulary.decode_tokens = lambda token_ids: "Yes " * len(token_ids)
        write_calibration(self.pipe.model, *UNCERTAIN_MARGINS)

    def make_image(self, size=(640, 480)):
        rotated = self.source_image.rotate(0.37 * next(self.counter))
        return rotated.resize([length // self.options.shrink for length in size])

    def make_query(self, size=(640, 480), question=QUESTIONS[0]):
        return [(self.make_image(size), question)]

    def make_batch(self):
        images = [self.make_image() for _ in range(self.options.photos)]
        return [(image, question) for image in images for question in QUESTIONS]

    def run_baseline(self, queries, token_count=SHORT_ANSWER_TOKENS):
        return run_generate(self.model, self.processor, queries, token_count, suppress_eos=True)

    def run_method(self, method, queries, token_count=SHORT_ANSWER_TOKENS):
        return self.pipe.ask(*queries[0], method=method, max_new_tokens=token_count)

    def measure_median(self, run, make_input, run_count=None):
        """Return the median seconds of `run(make_input())`, after warm-up runs that capture and validate graphs."""
        total_runs = self.options.warm_ups + (run_count or self.options.photos)
        return statistics.median([time_call(run, make_input())[0] for _ in range(total_runs)][self.options.warm_ups :])

    def measure_per_token(self, generate):
        queries = self.make_query()
        generate(queries, self.options.tokens)  # warms up every sequence length
        return time_per_token(partial(generate, queries), SHORT_ANSWER_TOKENS, self.options.tokens)

    def time_short_answers(self):
        print_row("sci7: first query", time_call(self.run_method, "sci7", self.make_query())[0], self.baseline_seconds)
        for method in ("plain", "sci3", "sci5", "sci7"):
            seconds = self.measure_median(partial(self.run_method, method), self.make_query)
            print_row(f"{method}: one short answer", seconds, self.baseline_seconds)

    def time_checks(self):
        """Each question is new, so the selector runs too."""
        for kind, template in QUESTION_TEMPLATES.items():
            queries = (self.make_query(question=question) for question in cycle(map(template.format, NOUNS)))
            seconds = self.measure_median(partial(self.run_method, "fused"), partial(next, queries))
            print_row(f"fused: a {kind} question", seconds, self.baseline_seconds)
            if not self.run_method("fused", next(queries)).checks:
                raise SystemExit("the default method ran no check")

    def time_interfaces(self):
        options = {"method": "sci5", "max_new_tokens": SHORT_ANSWER_TOKENS}
        interfaces = {
            "stream": lambda queries: list(self.pipe.stream(*queries[0], **options)),
            "graph.invoke": lambda queries: self.pipe.graph.invoke(
                dict(zip(("image", "question"), *queries)) | options
            ),
        }
        for name, run in interfaces.items():
            print_row(f"sci5: through `{name}`", self.measure_median(run, self.make_query), self.baseline_seconds)

    def time_distinct_sizes(self):
        """No size recurs, so the vision encoder is never replayed. The baseline gets the same sizes."""
        sizes = [(28 * width, 28 * height) for width in (20, 22, 24, 26) for height in (15, 18, 19)]
        seconds, baseline_seconds = (
            self.measure_median(run, partial(next, map(self.make_query, cycle(sizes))))
            for run in (partial(self.run_method, "sci5"), self.run_baseline)
        )
        print_row("sci5: images of distinct sizes", seconds, baseline_seconds)

    def time_long_answers(self):
        baseline_seconds = self.measure_per_token(lambda *args: self.run_baseline(*args).shape[1])
        for method in ("plain", "sci7"):
            seconds = self.measure_per_token(lambda *args, method=method: len(self.run_method(method, *args).token_ids))
            print_row(f"{method}: per token of a long answer", seconds, baseline_seconds)

    def time_batches(self):
        def measure_per_query(run):
            return self.measure_median(run, self.make_batch, run_count=1) / (self.options.photos * len(QUESTIONS))

        print_row(
            "`generate`: six questions per image, batched", measure_per_query(self.run_baseline), self.baseline_seconds
        )
        for method in ("plain", "sci5", "fused"):
            seconds = measure_per_query(partial(self.pipe.ask_many, method=method, max_new_tokens=SHORT_ANSWER_TOKENS))
            print_row(f"{method}: six questions per image, `ask_many`", seconds, self.baseline_seconds)

    def time_large_images(self):
        measure_median = partial(self.measure_median, make_input=partial(self.make_query, (1920, 1080)), run_count=3)
        baseline_seconds = measure_median(self.run_baseline)
        for method in ("plain", "sci5"):
            print_row(f"{method}: a 1080p image", measure_median(partial(self.run_method, method)), baseline_seconds)

    def time_selection(self):
        seconds = self.measure_median(self.pipe.select, lambda: f"What color is cup number {next(self.counter)}?")
        print_row("selection for a new question", seconds, self.baseline_seconds)

    def time_server(self):
        """The clients are threads of this process, so the time includes their work."""
        client_count = self.options.clients
        app = create_app(self.pipe, "shape", get_presets(), ServerConfig())
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))

        def make_image_urls():
            images = (encode_png(self.make_image()) for _ in range(client_count))
            return ["data:image/png;base64," + base64.b64encode(image).decode() for image in images]

        def post_request(url):
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTIONS[0]}]
            messages = [{"role": "user", "content": content}]
            client.chat.completions.create(
                model="sci5", messages=messages, max_tokens=SHORT_ANSWER_TOKENS, temperature=0
            )

        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(client_count) as pool:
            client = OpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none", max_retries=0)
            (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
            seconds = self.measure_median(lambda urls: list(pool.map(post_request, urls)), make_image_urls, run_count=1)
            server.should_exit = True
            thread.join()
        print_row(
            f"sci5: per request, with {client_count} server clients", seconds / client_count, self.baseline_seconds
        )

    def print_graph_statistics(self):
        for name, cache in zip(("language model", "vision encoder"), self.pipe.model.runner.graph_caches):
            print(f"\n{name}: {len(cache.graphs)} shapes captured, {len(cache.rejection_reasons)} rejected")
            for reason in sorted(set(cache.rejection_reasons.values())):
                print(f"- {reason}")


SCENARIOS = {
    "short": GPUBenchmark.time_short_answers,
    "checks": GPUBenchmark.time_checks,
    "interfaces": GPUBenchmark.time_interfaces,
    "sizes": GPUBenchmark.time_distinct_sizes,
    "long": GPUBenchmark.time_long_answers,
    "batch": GPUBenchmark.time_batches,
    "large": GPUBenchmark.time_large_images,
    "selection": GPUBenchmark.time_selection,
    "server": GPUBenchmark.time_server,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="qwen2_vl")
    parser.add_argument("--passed-in", action="store_true", help="do not optimize the model, as if the user loaded it")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--shrink", type=int, default=1, help="divide each image's width and height by this")
    parser.add_argument("--photos", type=int, default=8)
    parser.add_argument("--warm-ups", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--only", default=",".join(SCENARIOS), help="comma-separated scenarios (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["COUNTERVIEW_CACHE"]:
        benchmark = GPUBenchmark(options)
        print(TABLE_HEADER)
        for scenario in options.only.split(","):
            SCENARIOS[scenario](benchmark)
        benchmark.print_graph_statistics()
