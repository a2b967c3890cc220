"""Writes spatial and presence questions, for `counterview eval`.

    python benchmarks/make_questions.py COCO OUT [WHATSUP]

COCO is a directory with `pope_style_skills.jsonl`, `pope_style_adversarial.jsonl` and `boxes.jsonl`. Each line of the
last is {"image": NAME, "boxes": {OBJECT: [[center x, center y, width, height], ...]}}, in normalized coordinates.

`skills.jsonl` is the skills file, with one more category that pools the guarded categories.
`places.jsonl` has every question type, each with and without a format instruction: pass `--no-instruction`.
`places-dense.jsonl` is its subset on the test images that have the most spatial questions.
`whatsup-validation.jsonl` and `whatsup-test.jsonl` have What'sUp's four-way question in both forms, split by object.
"""

import json
import random
import re
import sys
from collections import Counter
from itertools import combinations
from pathlib import Path

from counterview import Item

GUARDED_CATEGORIES = ("absent", "neither", "both")
RELATIONS = (("to the left of", "to the right of"), ("above", "below"))
AXES = (("left", "right"), ("top", "bottom"))
SPATIAL_QUESTION_PATTERN = (
    r"Is the (.+?) (?:(?:on|in|to) the )?(left|right|upper|lower|above|below) (?:\w+ of the image|(?:of )?the (.+))\?"
)
WORD_INSTRUCTION = "\nAnswer the question using a single word or phrase."
LETTER_INSTRUCTION = " Answer with the option's letter."
MIN_CENTER_DISTANCE = 0.12  # between the centers of two objects in the same half
DENSE_IMAGE_COUNT = 18


def get_image_half(box, axis):
    """Return 0 or 1 for a box that lies clearly in one half of the image along `axis`, else None."""
    center, radius = box[axis], box[axis + 2] / 2
    if center < 0.35 and center + radius < 0.58:
        return 0
    return 1 if center > 0.65 and center - radius > 0.42 else None


def generate_box_questions(boxes, rng):
    """Yield (category, question, answer, options) for objects that are unique and cover over 1% of the image."""
    eligible = {
        name: instances[0]
        for name, instances in boxes.items()
        if len(instances) == 1 and instances[0][2] * instances[0][3] > 0.01
    }
    for axis, words in enumerate(AXES):
        located = [(name, half) for name, box in eligible.items() if (half := get_image_half(box, axis)) is not None]
        if located:
            name, half = rng.choice(located)
            first, second = rng.sample(words, 2)
            questions = (
                f"Which side is the {name} on, {first} or {second}?",
                f"Is the {name} at the {first} or the {second}?",
            )
            yield "which side", questions[axis], words[half], []
            options = [f"Toward the {word}" for word in rng.sample(words, 2)]
            yield "multiple choice", f"Where is the {name} in the image?", f"Toward the {words[half]}", options
            if others := [other for other, other_half in located if other_half != half]:
                options = rng.sample([name, rng.choice(others)], 2)
                yield "multiple choice", f"Which of these is nearer the {words[half]} of the image?", name, options
        offsets = {name: box[axis] - 0.5 for name, box in eligible.items()}
        pairs = [
            (a, b)
            for a, b in combinations(offsets, 2)
            if offsets[a] * offsets[b] > 0 and abs(offsets[a] - offsets[b]) >= MIN_CENTER_DISTANCE
        ]
        for pair in rng.sample(pairs, min(2, len(pairs))):
            a, b = rng.sample(pair, 2)
            for relation, is_true in zip(RELATIONS[axis], (offsets[a] < offsets[b], offsets[a] > offsets[b])):
                yield "same side", f"Is the {a} {relation} the {b}?", "yes" if is_true else "no", []


def paraphrase_question(row, templates):
    """A question and its opposite get the same template."""
    a, word, b = re.fullmatch(SPATIAL_QUESTION_PATTERN, row["text"]).groups()
    axis = "horizontal" if word in ("left", "right") else "vertical"
    candidates = [entry for entry in templates if entry["axis"] == axis and ("{b}" in entry["template"]) == bool(b)]
    template = random.Random(f"{row['image']}{a}{b}{axis}").choice(candidates)
    return template["template"].format(a=a, b=b, w=template["words"][word in ("right", "lower", "below")])


def make_row_pair(image, category, question, answer, options=()):
    row = {"image": image, "answer": answer} | dict(zip("ABCD", options))
    yield row | {"question": question, "category": f"{category}, as typed"}
    yield row | {
        "question": question + (LETTER_INSTRUCTION if options else WORD_INSTRUCTION),
        "category": f"{category}, instructed",
    }


def generate_spatial_rows(coco_directory):
    templates = list(read_jsonl(Path(__file__).parent / "data" / "wordings.jsonl"))
    for row in read_jsonl(coco_directory / "pope_style_skills.jsonl"):
        yield from make_row_pair(row["image"], row["category"], row["text"], row["label"])
        if row["category"] in ("left-right", "above-below"):
            question = paraphrase_question(row, templates)
            yield {"image": row["image"], "question": question, "answer": row["label"], "category": "other wordings"}
    for row in read_jsonl(coco_directory / "pope_style_adversarial.jsonl"):
        yield from make_row_pair(row["image"], "presence", row["text"], row["label"])
    for record in read_jsonl(coco_directory / "boxes.jsonl"):
        for question in generate_box_questions(record["boxes"], random.Random(record["image"])):
            yield from make_row_pair(record["image"], *question)


def select_dense_rows(rows):
    is_spatial = re.compile("left-right|above-below|which side|multiple choice|same side").match
    counts = Counter(row["image"] for row in rows if get_split(row["image"]) == "test" and is_spatial(row["category"]))
    images = dict(counts.most_common(DENSE_IMAGE_COUNT))
    return [row for row in rows if row["image"] in images]


def generate_whatsup_rows(directory, split):
    for row in read_jsonl(directory / "questions.jsonl"):
        if get_split(row["thing"]) == split:
            fields = {"image": row["image"], "answer": row["answer"]}
            yield fields | {"question": row["question"].partition("?")[0] + "?", "category": "as typed"}
            yield fields | {"question": row["question"], "category": "instructed"}


def generate_skill_rows(coco_directory):
    for row in read_jsonl(coco_directory / "pope_style_skills.jsonl"):
        yield row | {"category": [row["category"], *["guards"] * (row["category"] in GUARDED_CATEGORIES)]}


def get_split(name):
    return Item(0, (Path(name),), "").split


def read_jsonl(path):
    return map(json.loads, path.read_text().splitlines())


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"id": number} | row) + "\n" for number, row in enumerate(rows)))


if __name__ == "__main__":
    coco_directory, output_directory, *whatsup_directories = map(Path, sys.argv[1:])
    rows = sorted(generate_spatial_rows(coco_directory), key=lambda row: row["image"])
    write_jsonl(output_directory / "skills.jsonl", generate_skill_rows(coco_directory))
    write_jsonl(output_directory / "places.jsonl", rows)
    write_jsonl(output_directory / "places-dense.jsonl", select_dense_rows(rows))
    for name in ("validation", "test") if whatsup_directories else ():
        write_jsonl(output_directory / f"whatsup-{name}.jsonl", generate_whatsup_rows(whatsup_directories[0], name))
