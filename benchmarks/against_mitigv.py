"""Times Counterview's VCD against that of the `mitigv` package, on a small LLaVA with random weights.

    python benchmarks/against_mitigv.py PYTHON

PYTHON is the interpreter of another environment that has `mitigv[transformers]`.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from timing import TABLE_HEADER, print_row, run_generate, time_call

QUESTION = "Is there a cup in the image?"
TOKEN_COUNTS = (3, 64)


def time_generation(generate):
    """For each of `TOKEN_COUNTS`, return the mean seconds of `generate(image, token_count)` on uncached images."""
    image = Image.open(Path(__file__).parent.parent / "examples/photos/coffee.png")
    generate(image, 3)
    return [
        sum(time_call(generate, image.rotate(count + run), count)[0] for run in range(2)) / 2 for count in TOKEN_COUNTS
    ]


def load_model(directory):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    return AutoModelForImageTextToText.from_pretrained(directory), AutoProcessor.from_pretrained(directory)


def time_mitigv(directory):
    from mitigv import mitigate
    from mitigv.algorithms.vcd import VCDConfig

    model, processor = load_model(directory)
    prompt = f"user\n<image>{QUESTION}</s>assistant\n"
    with mitigate("vcd", VCDConfig(do_sample=False), model=model, processor=processor, device="cpu") as vcd:
        print(*time_generation(lambda image, count: vcd(image, prompt, max_new_tokens=count)))


def main(mitigv_python):
    from shapes import build_small_llava

    from counterview import Pipeline
    from counterview.models.loader.checkpoint import resolve_dtype

    with TemporaryDirectory() as directory:
        model, processor = build_small_llava("cpu")
        for component in (model.to(resolve_dtype(None, model.device)), processor):
            component.save_pretrained(directory)
        output = subprocess.check_output([mitigv_python, __file__, "--mitigv", directory], text=True)
        mitigv_times = map(float, output.split()[-len(TOKEN_COUNTS) :])
        pipe, baseline = Pipeline(directory, "vcd", device="cpu"), load_model(directory)
        times = time_generation(lambda image, count: pipe.ask(image, QUESTION, max_new_tokens=count))
        baseline_times = time_generation(
            lambda image, count: run_generate(*baseline, [(image, QUESTION)], count, suppress_eos=True)
        )
    print(TABLE_HEADER)
    for count, seconds, mitigv_seconds, baseline_seconds in zip(TOKEN_COUNTS, times, mitigv_times, baseline_times):
        print_row(f"Counterview's VCD, {count} tokens", seconds, baseline_seconds)
        print_row(f"mitigv's VCD, {count} tokens", mitigv_seconds, baseline_seconds)


if __name__ == "__main__":
    time_mitigv(sys.argv[2]) if sys.argv[1] == "--mitigv" else main(sys.argv[1])
