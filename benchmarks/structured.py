"""Measures structured answers: validity, field accuracy, field confidence and speed.

    python benchmarks/structured.py accuracy DATA [--images N] [--split test] [--method fused] [--keys-only]
    python benchmarks/structured.py speed DATA --images 3

DATA has `coco/index.jsonl`, `coco/pope_style_adversarial.jsonl` and `vqa/vqav2.jsonl`. Each image gets a schema of five
fields in random order: a color question from VQAv2 if it has one, an object count, and presence flags.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import inflect
from make_questions import get_split, read_jsonl
from timing import time_call

from counterview import Pipeline
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.evaluation.metrics.calibration_error import compute_calibration

QUESTION = "Describe the image."
FIELD_COUNT = 5
COLORS = ["black", "white", "gray", "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown"]
MAX_COUNT = 6
ZERO_COUNT_FRACTION = 0.3


class LabelledField(NamedTuple):
    kind: str
    key: str
    schema: dict
    question: str
    correct_values: list


def make_key(text):
    return "_".join(re.findall(r"[a-z]+", text.lower().replace("'", "")))


def read_color_fields(data_directory):
    fields = defaultdict(list)
    for row in read_jsonl(data_directory / "vqa/vqav2.jsonl"):
        match = re.fullmatch(r"What color (?:is|are) the (.+)\?", row["question"])
        colors = [color for color in COLORS if row["answers"].count(color) >= (3 if row["ten_answers"] else 1)]
        if match and colors:
            field = LabelledField("color", f"{make_key(match[1])}_color", {"enum": COLORS}, row["question"], colors)
            fields[Path(row["image"]).name].append(field)
    return fields


def build_cases(data_directory, split):
    """Return (image path, fields) pairs. Images that have a color question come first."""
    color_fields, presence_fields, cases = read_color_fields(data_directory), defaultdict(list), []
    for row in read_jsonl(data_directory / "coco/pope_style_adversarial.jsonl"):
        key = "has_" + make_key(re.fullmatch(r"Is there an? (.+) in the image\?", row["text"])[1])
        field = LabelledField("presence", key, {"type": "boolean"}, row["text"], [row["label"] == "yes"])
        presence_fields[row["image"]].append(field)
    rows = list(read_jsonl(data_directory / "coco/index.jsonl"))
    vocabulary = [field for fields in presence_fields.values() for field in fields]
    for row in sorted(rows, key=lambda row: row["image"] not in color_fields):
        name, rng = row["image"], random.Random(row["image"])
        counts = [(noun, count) for noun, count in row["objects"].items() if count <= MAX_COUNT]
        if get_split(name) != split or not counts:
            continue
        absent_nouns = [
            noun for other in rng.sample(rows, 20) for noun in other["objects"] if noun not in row["objects"]
        ]
        noun, count = (absent_nouns[0], 0) if rng.random() < ZERO_COUNT_FRACTION else rng.choice(counts)
        question = f"How many {inflect.engine().plural(noun)} are in the image?"
        fields = [LabelledField("count", f"{make_key(noun)}_count", {"type": "integer"}, question, [count])]
        fields += color_fields[name][:2]
        flags = presence_fields[name]
        if not flags:  # derive them from the object labels: the present objects, and as many frequent absent ones
            present_keys = {f"has_{make_key(noun)}" for noun in row["objects"]}
            known = {field.key: field._replace(correct_values=[field.key in present_keys]) for field in vocabulary}
            absent_keys = dict.fromkeys(f.key for f in rng.sample(vocabulary, 50) if f.key not in present_keys)
            keys = [*sorted(present_keys & known.keys())[:2], *list(absent_keys)[:3]]
            flags = [known[key] for key in keys]
        fields += rng.sample(flags, min(len(flags), FIELD_COUNT - len(fields)))
        cases.append((data_directory / "coco/images" / name, rng.sample(fields, len(fields))))
    return cases


def build_schema(fields, has_descriptions=True):
    properties = {f.key: f.schema | ({"description": f.question} if has_descriptions else {}) for f in fields}
    return {"type": "object", "properties": properties, "required": list(properties)}


def measure_accuracy(pipeline, cases, arguments):
    records, valid_count = defaultdict(list), 0
    for image, fields in cases:
        schema = build_schema(fields, not arguments.keys_only)
        [answer] = pipeline.ask_many([(image, QUESTION)], response_format=schema)
        if isinstance(answer, Exception):
            print(f"{image.name}: {answer}")
            continue
        valid_count += 1
        decoded = json.loads(answer.struck[0].text if answer.struck else answer.text)  # what check_mode="flag" keeps
        for field in fields:
            value, confidence = answer.parsed[field.key], answer.field_confidence[field.key]
            for mode, mode_value in (("correct", value), ("flag", decoded[field.key])):
                record = {"confidence": confidence if mode_value == value else 1 - confidence}
                for kind in (field.kind, "all"):
                    records[f"{mode}, {kind}"].append(record | {"right": mode_value in field.correct_values})
    print(f"{valid_count} of {len(cases)} replies are valid\n")
    print("| check mode, fields | count | accuracy | AUROC | calibration error |\n|---|--:|--:|--:|--:|")
    for kind, scores in sorted((kind, compute_calibration(rows)) for kind, rows in records.items()):
        auroc = "–" if scores.auroc is None else f"{scores.auroc:.2f}"
        print(f"| {kind} | {scores.answers} | {scores.accuracy:.0%} | {auroc} | {scores.error:.2f} |")


def measure_speed(pipeline, cases, arguments):
    """Every time excludes the image's prefill, which is measured separately."""
    seconds = defaultdict(float)
    pipeline.ask(cases[0][0], QUESTION, response_format={"type": "boolean"})  # builds the grammar's token trie
    for image, fields in cases:
        pipeline.clear_caches()
        seconds["image prefill"] += time_call(pipeline.ask, image, "?", method="plain", max_new_tokens=1)[0]
        elapsed, answer = time_call(pipeline.ask, image, QUESTION, response_format=build_schema(fields))
        seconds["one five-field query"] += elapsed
        options = {"max_new_tokens": len(answer.token_ids), "method": {"confidence": {"enabled": False}}}
        elapsed, unconstrained = time_call(pipeline.ask, image, "Describe the image in great detail.", **options)
        seconds["as many unconstrained tokens"] += elapsed * len(answer.token_ids) / len(unconstrained.token_ids)
        for field in fields:
            elapsed, _ = time_call(pipeline.ask, image, QUESTION, response_format=build_schema([field]))
            seconds["five one-field queries"] += elapsed
            seconds["five one-word questions"] += time_call(pipeline.ask, image, field.question + ONE_WORD_INSTRUCTION)[
                0
            ]
    print(json.dumps({name: round(total / len(cases), 2) for name, total in seconds.items()}, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("measurement", choices=["accuracy", "speed"])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--split", default="test")
    parser.add_argument("--method", default="fused")
    parser.add_argument("--keys-only", action="store_true", help="leave the fields' descriptions out")
    arguments = parser.parse_args()
    pipeline = Pipeline(method=arguments.method, processor_kwargs={"do_image_splitting": False})
    cases = build_cases(arguments.data_directory, arguments.split)[: arguments.images]
    {"accuracy": measure_accuracy, "speed": measure_speed}[arguments.measurement](pipeline, cases, arguments)
