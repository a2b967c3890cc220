"""Adds controls to a CHAIR run of `fused`, and lists the claims that it removed.

    counterview eval chair COCO/index.jsonl --part test --out RUN ...
    python benchmarks/descriptions.py COCO RUN [--check]

The controls are the greedy text truncated to the word count of `fused`, and both texts without the words that CHAIR
maps to a class too freely. `--check` loads the model, and scores `check` on the greedy texts, which are the model's
own. An object is true if its class is annotated, and a sentence if all the classes that it mentions are.
"""

import json
import re
import sys
from pathlib import Path

from reliability import print_reliability

from counterview import Pipeline
from counterview.evaluation.datasets.loader import load_dataset
from counterview.evaluation.metrics.bootstrap import summarize_scores
from counterview.evaluation.scoring.coco_synonyms import extract_coco_classes

AMBIGUOUS_WORDS = re.compile(r"(?i)\b(?:desk|table|seat|monitor|computer)s?\b")


def label_claims(item, text, checks, kind):
    """Return (probability, is_true) for each distinct claim of `kind` that mentions an unambiguous COCO class."""
    claims = {}
    for check in (check for check in checks if check.kind == kind):
        preceding_words = text[: check.span[0]].split()[-1:] if kind == "object" else []  # "hot" of "hot dog"
        classes = set(extract_coco_classes(AMBIGUOUS_WORDS.sub("object", check.text)))
        if classes and classes == set(extract_coco_classes(" ".join([*preceding_words, check.text]))):
            claims[check.text.lower()] = check.probability, classes <= set(item.extra["present"])
    return list(claims.values())


def print_scores(dataset, items, texts):
    tallies = {name: [dataset.benchmark.tally(items, responses)] for name, responses in texts.items()}
    for name, scores in summarize_scores(dataset.benchmark, items, tallies, "plain").items():
        print(name, json.dumps(scores.to_dict()))


def main(coco_directory, run_directory, runs_check):
    manifest = json.loads((run_directory / "run.json").read_text())
    records = [json.loads(line) for line in (run_directory / "answers.jsonl").read_text().splitlines()]
    text_by_key = {(record["method"], record["id"]): record["text"] for record in records}
    dataset = load_dataset("chair", str(coco_directory / "index.jsonl"), coco_directory / "images")
    items = [item for item in dataset.items if ("fused", item.id) in text_by_key]
    texts = {method: [text_by_key[method, item.id] for item in items] for method in ("plain", "fused")}
    texts["cut"] = [
        " ".join(plain.split()[: len(fused.split())]) for plain, fused in zip(texts["plain"], texts["fused"])
    ]

    texts |= {f"{m}, unambiguous": [AMBIGUOUS_WORDS.sub("object", t) for t in texts[m]] for m in ("plain", "fused")}
    for record in records:
        if removed := [c["claim"] or c["text"] for c in record["checks"] if not (c["span"] or c["passed"])]:
            print(record["id"], "removed:", ", ".join(removed))
    print_scores(dataset, items, texts)
    if not runs_check:
        return

    settings = manifest["settings"]
    pipeline = Pipeline(settings["model"], "plain", dtype=settings["dtype"], processor_kwargs=settings["processor"])
    checks = [pipeline.check(item.images, text) for item, text in zip(items, texts["plain"])]
    for kind in ("object", "sentence"):
        rows = zip(items, texts["plain"], checks)
        print_reliability(kind, [claim for row in rows for claim in label_claims(*row, kind)])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), "--check" in sys.argv)
