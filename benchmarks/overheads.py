"""Measures the command line's startup time, and memory growth over many queries and rows. Linux only.

python benchmarks/overheads.py startup|resident|queries|rows
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from PIL import Image
from timing import time_call

from counterview.core import DEFAULT_MODEL

COFFEE = Path(__file__).parent.parent / "examples/photos/coffee.png"
QUESTION = "Is there a cup? Answer yes or no."
BASELINE_SCRIPT = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
from PIL import Image
from timing import run_generate
from transformers import AutoModelForImageTextToText, AutoProcessor
model = AutoModelForImageTextToText.from_pretrained({DEFAULT_MODEL!r}, dtype="{{dtype}}")
processor = AutoProcessor.from_pretrained({DEFAULT_MODEL!r}, do_image_splitting=False)
"""


def run_python(*arguments):
    """Run Python with `arguments`, and return its peak memory in MiB."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_maxrss / 1024


def measure_startup():
    import torch

    from counterview.models.loader.checkpoint import resolve_dtype

    load_script = BASELINE_SCRIPT.format(dtype=str(resolve_dtype(None, torch.device("cpu"))).removeprefix("torch."))
    answer_script = f"run_generate(model, processor, [(Image.open({str(COFFEE)!r}), {QUESTION!r})], 8)"
    ask_command = ["-m", "counterview", "ask", COFFEE, QUESTION, "--processor", "do_image_splitting=false", "--method"]
    commands = {
        "`counterview --help`": ["-m", "counterview", "--help"],
        "stock: import and load": ["-c", load_script],
        "stock: import, load and answer": ["-c", load_script + answer_script],
        **{f"`counterview ask --method {method}`": [*ask_command, method] for method in ("plain", "fused")},
    }
    repetitions = [[time_call(run_python, *command)[0] for command in commands.values()] for _ in range(3)]
    for label, seconds in zip(commands, zip(*repetitions)):
        print(f"| {label} | {median(seconds):.2f} s |")


def measure_resident_memory():
    """After loading the default model and answering twice, in a fresh process."""
    ask = "[{} for _ in range(2)]\n"
    ask += "print(*[line for line in open('/proc/self/status') if line[:5] in ('VmRSS', 'VmHWM')])"
    stock_call = f"run_generate(model, processor, [(Image.open({str(COFFEE)!r}), {QUESTION!r})], 8)"
    load_pipeline = "import counterview; pipe = counterview.Pipeline(processor_kwargs={'do_image_splitting': False})\n"
    scripts = {
        "stock": BASELINE_SCRIPT.format(dtype="float32") + ask.format(stock_call),
        "Counterview": load_pipeline + ask.format(f"pipe.ask({str(COFFEE)!r}, {QUESTION!r}, max_new_tokens=8)"),
    }
    for label, script in scripts.items():
        print(label, flush=True)
        subprocess.run([sys.executable, "-c", script], check=True)


def measure_query_memory():
    """Each query has a new image. `cache_bytes` is small, so the cache fills early."""
    from counterview import Pipeline

    options = {"processor_kwargs": {"do_image_splitting": False}, "cache_bytes": 64 * 2**20}
    pipeline = Pipeline("HuggingFaceTB/SmolVLM-256M-Instruct", "sci3", **options)
    image = Image.open(COFFEE).resize((1024, 768))
    for number in range(1, 501):
        pipeline.ask(image.rotate(number / 2), QUESTION, max_new_tokens=1)
        if number % 100 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"| {number} queries | {pages * os.sysconf('SC_PAGE_SIZE') >> 20} MiB |", flush=True)


def measure_eval_memory():
    """Run `eval` on the tiny test model, whose weights use little memory. Five rows share each 50 kB image."""
    import base64

    import shapes

    from counterview.core.image_io import encode_png

    with TemporaryDirectory() as name:
        directory = Path(name)
        for part in shapes.tiny_models.build_model("idefics3"):
            part.save_pretrained(directory / "model")
        for row_count in (1_000, 10_000):
            with (directory / "rows.jsonl").open("w") as file:
                for row in range(row_count):
                    image = Image.frombytes("RGB", (128, 128), random.Random(row // 5).randbytes(3 * 128**2))
                    cells = {"question_id": row, "text": f"Is it {row}?", "label": "no"}
                    print(json.dumps(cells | {"image": base64.b64encode(encode_png(image)).decode()}), file=file)
            options = ["--model", directory / "model", "--method", "plain", "--max-new-tokens", 1, "--timing", 0]
            peak_mib = run_python(
                "-m", "counterview", "eval", "pope", file.name, *options, "--out", directory / str(row_count)
            )
            print(f"| {row_count:,} rows | {peak_mib:.0f} MiB |", flush=True)


if __name__ == "__main__":
    measurements = {"startup": measure_startup, "resident": measure_resident_memory}
    (measurements | {"queries": measure_query_memory, "rows": measure_eval_memory})[sys.argv[1]]()
