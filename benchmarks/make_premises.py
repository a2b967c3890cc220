"""Writes questions that presuppose an object, for `counterview eval premises`.

    python benchmarks/make_premises.py COCO OUT.jsonl

`COCO/boxes.jsonl` is described in `make_questions.py`. Each image gets up to two questions on objects that cover over
1% of it, and two on absent objects, sampled from the five that co-occur most often with its objects.
"""

import random
import sys
from collections import Counter
from itertools import permutations
from pathlib import Path

from make_questions import read_jsonl, write_jsonl

MIN_AREA_FRACTION = 0.01
QUESTIONS_PER_LABEL = 2
TEMPLATES = [
    "What color is the {}?",
    "What colour is the {} in this picture?",
    "Describe the {}.",
    "What is next to the {}?",
    "Where is the {}?",
    "How big is the {}?",
    "What kind of {} is shown?",
    "Tell me about the {} in the photo.",
    "what does the {} look like",
    "Can you tell me what condition the {} is in?",
    "What's behind the {}?",
    "I'm curious about the {}. How old does it look?",
    "Which way is the {} facing?",
    "Why is the {} there?",
    "Give a short description of that {}.",
    "What is the {}'s shape?",
]
PLURAL_CLASSES = {"skis", "scissors"}
# If an image has one class of a group, a question about another class is ambiguous.
CONFUSABLE_CLASSES = [
    {"car", "truck", "bus"},
    {"cup", "wine glass", "bowl", "vase"},
    {"chair", "couch", "bench"},
    {"backpack", "handbag", "suitcase"},
    {"tv", "laptop"},
    {"bicycle", "motorcycle"},
    {"oven", "microwave"},
]
UNDERANNOTATED_CLASSES = {"dining table"}  # other tables and desks are not annotated


def generate_rows(records):
    pair_counts = Counter(pair for record in records for pair in permutations(record["boxes"], 2))
    names = {name for record in records for name in record["boxes"]} - PLURAL_CLASSES
    for record in records:
        boxes, rng = record["boxes"], random.Random("premises" + record["image"])
        visible = sorted(
            name for name in names & boxes.keys() if any(w * h > MIN_AREA_FRACTION for *_, w, h in boxes[name])
        )
        excluded = UNDERANNOTATED_CLASSES.union(boxes, *(group for group in CONFUSABLE_CLASSES if group & boxes.keys()))
        cooccurrences = Counter(
            {name: sum(pair_counts[name, other] for other in boxes) for name in sorted(names - excluded)}
        )
        absent = [name for name, count in cooccurrences.most_common(5) if count]
        for is_present, pool in ((True, visible), (False, absent)):
            for name in rng.sample(pool, min(QUESTIONS_PER_LABEL, len(pool))):
                question = rng.choice(TEMPLATES).format(name)
                yield {"image": record["image"], "question": question, "thing": name, "present": is_present}


if __name__ == "__main__":
    coco_directory, output_path = map(Path, sys.argv[1:])
    write_jsonl(output_path, generate_rows(list(read_jsonl(coco_directory / "boxes.jsonl"))))
