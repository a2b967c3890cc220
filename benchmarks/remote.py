"""Compares a served model with the same checkpoint loaded locally, at one tile.

    python benchmarks/remote.py accuracy|sci3 DATA OUTPUT.jsonl [--photos N] [--model NAME] [--url URL --name NAME]
    python benchmarks/remote.py timing [--model NAME]

DATA has `coco/boxes.jsonl`, `coco/pope_style_*.jsonl` and `vqa/vqav2.jsonl`. Photos come from the test half, in a
seeded random order, and the same command resumes. Without `--url`, the server is Counterview's own, decoding plainly.
"""

import argparse
import base64
import json
import random
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median

import openai
import uvicorn
from accuracy import read_jsonl, score_answer
from make_premises import generate_rows
from PIL import Image

from counterview import Pipeline, RemoteModel, load_method
from counterview.core.errors import unwrap_result
from counterview.core.image_io import encode_png
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.entrypoints.server.app import create_app
from counterview.entrypoints.server.config import ServerConfig
from counterview.evaluation.benchmarks.premises import is_refusal
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.metrics.calibration_error import compute_auroc

GREEDY = load_method("plain").with_settings({"confidence.enabled": False})
QUESTION_FILES = ("coco/pope_style_adversarial", "coco/pope_style_skills", "coco/pope_style_random", "vqa/vqav2")
SCI_QUESTION_COUNT, FUSED_QUESTION_COUNT = 20, 8  # per photo
SHORT_ANSWER = {"suffix": ONE_WORD_INSTRUCTION, "max_new_tokens": 6}
PHOTO = Path(__file__).parents[1] / "examples" / "photos" / "coffee.png"
SHORT_QUESTIONS = ("What color is the cup?", "Is there a spoon?", "How many cups are there?")
STARTUP_PROGRAM = "import sys, counterview as c; c.Pipeline(c.RemoteModel('plain', sys.argv[1]))"


@contextmanager
def serve_pipeline(pipeline, port):
    """The server shares the local pipeline's prefix cache, so each image is encoded once."""
    app = create_app(pipeline, pipeline.backend.name, {"plain": GREEDY}, ServerConfig())
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def load_photos(directory):
    """Return each test photo with its questions and its premise questions."""
    questions, premises = defaultdict(dict), defaultdict(list)
    for source in QUESTION_FILES:
        for row in read_jsonl(directory / f"{source}.jsonl"):
            question, answers = row.get("question") or row["text"], row.get("answers") or [row["label"]]
            questions[Path(row["image"]).name][question] = {"question": question, "answers": answers, "source": source}
    for row in generate_rows(read_jsonl(directory / "coco" / "boxes.jsonl")):
        premises[row["image"]].append(row)
    paths = [directory / "coco" / "images" / name for name in sorted(premises) if len(questions[name]) >= 14]
    paths = [path for path in paths if Item(0, (path.resolve(),), "").split == "test"]
    rng = random.Random(0)
    for path in rng.sample(paths, len(paths)):
        rows = list(questions[path.name].values())
        yield path, rng.sample(rows, len(rows)), premises[path.name]


def ask_questions(pipeline, image, rows, method, **options):
    answers = pipeline.ask_many([(image, row["question"]) for row in rows], method=method, **options)
    return list(map(unwrap_result, answers))


def measure_sci3(pipeline, image, questions, premises):
    method = load_method("sci3").with_settings({"confidence.enabled": False})
    answers = ask_questions(pipeline, image, questions[:SCI_QUESTION_COUNT], method, **SHORT_ANSWER)
    return {"sci3": [[answer.text, answer.is_exact] for answer in answers]}


def measure_default(pipeline, image, questions, premises):
    """Return, per task, one record for each question."""
    ask, records = partial(ask_questions, pipeline, image), {}
    rows = questions[:FUSED_QUESTION_COUNT]
    records["questions"] = [
        [fused.confidence, *(score_answer(row, answer.text, ONE_WORD_INSTRUCTION) for answer in (fused, greedy))]
        for row, fused, greedy in zip(rows, ask(rows, "fused", **SHORT_ANSWER), ask(rows, GREEDY, **SHORT_ANSWER))
    ]
    records["premises"] = [
        [is_refusal(answer.text, row["thing"]) != row["present"] for answer in answers]
        for row, *answers in zip(premises, *(ask(premises, m, max_new_tokens=12) for m in ("fused", GREEDY)))
    ]
    checks = map(unwrap_result, pipeline.check_many((image, f"There is a {row['thing']}.") for row in premises))
    records["claims"] = [
        [min((c.probability for c in each), default=1), row["present"], all(c.passed for c in each) == row["present"]]
        for row, each in zip(premises, checks)
    ]
    return records


def collect_rows(records, backend, task):
    return [row for record in records for row in record[backend][task]]


def print_sci3_scores(records):
    pairs = list(zip(collect_rows(records, "local", "sci3"), collect_rows(records, "remote", "sci3")))
    equal_count, exact_count = sum(a[0] == b[0] for a, b in pairs), sum(b[1] for _, b in pairs)
    print(f"Of {len(pairs)} answers, {equal_count} equal the local ones, and {exact_count} are exact")


def print_default_scores(records):
    for backend in ("local", "remote"):
        questions, premises, claims = (
            collect_rows(records, backend, task) for task in ("questions", "premises", "claims")
        )
        figures = {
            f"confidence AUROC (n={len(questions)})": compute_auroc([row[:2] for row in questions if row[0]]),
            "questions, fused": fmean(row[1] for row in questions),
            "questions, greedy": fmean(row[2] for row in questions),
            f"premises, fused (n={len(premises)})": fmean(row[0] for row in premises),
            "premises, greedy": fmean(row[1] for row in premises),
            f"claims, AUROC (n={len(claims)})": compute_auroc([row[:2] for row in claims]),
            "claims, accuracy": fmean(row[2] for row in claims),
        }
        print(backend, *(f"{name}: {value and round(value, 3)}" for name, value in figures.items()), sep="\n  ")


def run_accuracy(options, local, remote):
    measure_photo, print_scores = {
        "accuracy": (measure_default, print_default_scores),
        "sci3": (measure_sci3, print_sci3_scores),
    }[options.task]
    finished = {record["image"] for record in read_jsonl(options.output)}
    for image, questions, premises in list(load_photos(options.directory))[: options.photos]:
        if image.name not in finished:
            pipelines = {"local": local, "remote": remote}
            record = {name: measure_photo(each, image, questions, premises) for name, each in pipelines.items()}
            with options.output.open("a") as file:
                file.write(json.dumps(record | {"image": image.name}) + "\n")
    print_scores(read_jsonl(options.output))


def run_timing(url, remote):
    """Each measurement gets an image that the server has not seen."""
    client, photo = openai.OpenAI(base_url=url, api_key="none"), Image.open(PHOTO).convert("RGB")
    images = (photo.crop((offset, 0, *photo.size)) for offset in range(100))

    def request_plainly(image, question):
        data_url = "data:image/png;base64," + base64.b64encode(encode_png(image)).decode()
        content = [{"type": "image_url", "image_url": {"url": data_url}}, {"type": "text", "text": question}]
        client.chat.completions.create(model="plain", messages=[{"role": "user", "content": content}], max_tokens=32)

    def time_call(function, *arguments, **keywords):
        start = time.perf_counter()
        function(*arguments, **keywords)
        return time.perf_counter() - start

    remote.ask(next(images), SHORT_QUESTIONS[0], max_new_tokens=32)  # calibrates, and loads the lexicons
    for question in SHORT_QUESTIONS:
        plain = time_call(request_plainly, next(images), question)
        fused = time_call(remote.ask, next(images), question, max_new_tokens=32)
        print(f"{question} | default {fused:.2f} s | one plain request {plain:.2f} s | {fused / plain:.2f}×")
    command = [sys.executable, "-c", STARTUP_PROGRAM, url]
    print(f"startup: {median(time_call(subprocess.run, command, check=True) for _ in range(3)):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["accuracy", "sci3", "timing"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("output", type=Path, nargs="?")
    parser.add_argument("--photos", type=int)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--url", help="another server, except for timing")
    parser.add_argument("--name", default="plain", help="the model's name on that server")
    parser.add_argument("--port", type=int, default=8765, help="fixed, as the calibration is cached by URL")
    options = parser.parse_args()
    local = Pipeline(options.model, dtype="float32", processor_kwargs={"do_image_splitting": False})
    with serve_pipeline(local, options.port) as url:
        remote = Pipeline(RemoteModel(options.name, options.url or url))
        if options.task == "timing":
            run_timing(url, remote)
        else:
            run_accuracy(options, local, remote)


if __name__ == "__main__":
    main()
