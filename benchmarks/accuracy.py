"""Scores the default method against greedy decoding on the test half of public sets of questions and captions.

    python benchmarks/accuracy.py questions VQA_DIRECTORY OUTPUT.jsonl [--photos N] [--model NAME] [--tiled]
    python benchmarks/accuracy.py captions VQA_DIRECTORY OUTPUT.jsonl [--photos N]

The directory has a JSONL file per source, with `image`, `question` and `answers`. Photos are taken in a seeded random
order, with all their questions. The same command resumes, and `--photos 0` only prints the scores.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from make_questions import read_jsonl
from reliability import print_reliability

from counterview import Pipeline, RemoteModel
from counterview.core import DEFAULT_MODEL
from counterview.core.errors import unwrap_result
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.metrics.calibration_error import compute_calibration
from counterview.evaluation.scoring.answer_extraction import is_correct

SOURCES = {
    "questions": ["vqav2", "aokvqa", "daquar", "textvqa", "vsr", "object_removed", "vivqa"],
    "captions": ["sugarcrepe"],
}
SUFFIXES = {"typed": "", "one-word": ONE_WORD_INSTRUCTION}
METHODS = {"greedy": {"base": "plain", "confidence": {"enabled": False}}, "fused": "fused"}
INT8_CONFIG = {"quant_method": "bitsandbytes", "load_in_8bit": True, "llm_int8_threshold": 0.0}
INT8_CONFIG |= {"llm_int8_skip_modules": ["model.vision_model", "lm_head"]}
YES_OR_NO = {"true": "yes", "false": "no"}


def group_test_rows(directory, sources):
    groups = defaultdict(list)
    for source in sources:
        for row in read_jsonl(directory / f"{source}.jsonl"):
            image = (directory / row["image"]).resolve()
            if Item(0, (image,), "").split == "test":
                groups[image].append(row | {"source": source})
    return random.Random(0).sample(sorted(groups.items()), len(groups))


def score_answer(row, text, suffix):
    answers = tuple(YES_OR_NO.get(answer, answer) for answer in row["answers"])
    if row["source"] == "vsr":
        text = YES_OR_NO.get(text.lower().strip(" ."), text)
    item = Item(0, (), row["question"], answers, "exact", suffix=suffix)
    if set(answers) <= {"yes", "no"}:
        majority = (max(sorted(answers), key=answers.count),) if len(answers) == 10 else answers
        item = Item(0, (), row["question"], majority, "yes-no", suffix=suffix)
    return float(is_correct(item, text))


def answer_questions(pipeline, image, rows):
    for style, suffix in SUFFIXES.items():
        queries, options = [(image, row["question"]) for row in rows], {"suffix": suffix, "max_new_tokens": 32}
        answers = [map(unwrap_result, pipeline.ask_many(queries, method=m, **options)) for m in METHODS.values()]
        for row, greedy, fused in zip(rows, *answers):
            scores = {"greedy": score_answer(row, greedy.text, suffix), "right": score_answer(row, fused.text, suffix)}
            yield (
                row
                | scores
                | {
                    "style": style,
                    "texts": [greedy.text, fused.text],
                    "confidence": fused.confidence,
                    "choice": fused.selection.choice,
                    "is_denied": "and said so" in fused.explanation,
                }
            )


def check_captions(pipeline, image, rows):
    for row in rows:
        captions = [(image, row["true_caption"]), (image, row["false_caption"])]
        pair = list(map(unwrap_result, pipeline.check_many(captions)))
        true, false = ([check for check in checks if check.kind == "sentence"] for checks in pair)
        true_score, false_score = (min((c.probability for c in checks), default=1) for checks in (true, false))
        is_right = 0.5 if true_score == false_score else float(true_score > false_score)
        flagged = [not all(c.passed for c in checks) for checks in (true, false)]
        claims = [[(c.kind, (c.claim or c.text).lower(), c.probability) for c in checks] for checks in pair]
        yield row | {"right": is_right, "flagged": flagged, "claims": claims}


def print_question_scores(records):
    print("style | subset | questions | greedy | fused | fixed | broken | denied | AUROC | error | surer half")
    groups = defaultdict(list)
    for record in records:
        for subset in ("all", record["source"], f"choice {record['choice']}"):
            groups[record["style"], subset].append(record)
    for (style, subset), rows in sorted(groups.items()):
        scores = compute_calibration([row for row in rows if row["confidence"] is not None])
        accuracies = [f"{100 * fmean(row[key] for row in rows):.1f}" for key in ("greedy", "right")]
        counts = [sum(sign * (row["right"] - row["greedy"]) > 0 for row in rows) for sign in (1, -1)]
        counts.append(sum(row["is_denied"] for row in rows))
        metrics = [value and round(value, 3) for value in (scores.auroc, scores.error, scores.surer_half)]
        print(style, subset, f"{scores.answers}/{len(rows)}", *accuracies, *counts, *metrics, sep=" | ")


def print_caption_scores(records):
    print("change | pairs | true caption ranks first | true flagged | false flagged")
    for change in ["all", *sorted({record["type"] for record in records})]:
        rows = [[row["right"], *row["flagged"]] for row in records if change in ("all", row["type"])]
        print(change, len(rows), *(f"{100 * fmean(column):.0f}" for column in zip(*rows)), sep=" | ")

    # A claim counts as true if any true caption of its image makes it, and as false if only a changed caption does.
    claims = {
        (record["image"], kind, statement): (probability, is_true)
        for is_true in (False, True)
        for record in records
        for kind, statement, probability in record["claims"][not is_true]
    }
    for kinds in (["object"], ["attribute"], ["relation", "count"], ["sentence"]):
        print_reliability(", ".join(kinds), [claim for (_, kind, _), claim in claims.items() if kind in kinds])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=SOURCES)
    parser.add_argument("directory", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--photos", type=int)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--model-url", help="the server that runs the model")
    parser.add_argument("--int8", action="store_true", help="quantize the language model with bitsandbytes")
    parser.add_argument("--tiled", action="store_true", help="use the checkpoint's default tiling")
    options = parser.parse_args()
    run_task, print_scores = {
        "questions": (answer_questions, print_question_scores),
        "captions": (check_captions, print_caption_scores),
    }[options.task]

    options.output.touch()
    finished = {record["image"] for record in read_jsonl(options.output)}
    groups = group_test_rows(options.directory, SOURCES[options.task])[: options.photos]
    groups = [(image, rows) for image, rows in groups if rows[0]["image"] not in finished]
    if groups and options.model_url:
        pipeline = Pipeline(RemoteModel(options.model, options.model_url))
    elif groups:
        model_kwargs = {"quantization_config": INT8_CONFIG} if options.int8 else {}
        processor_kwargs = {"do_image_splitting": options.tiled}
        pipeline = Pipeline(options.model, processor_kwargs=processor_kwargs, model_kwargs=model_kwargs)
    for image, rows in groups:
        lines = [json.dumps(record) + "\n" for record in run_task(pipeline, image, rows)]
        with options.output.open("a") as file:
            file.writelines(lines)
    records = list(read_jsonl(options.output))
    print(len({record["image"] for record in records}), "photos")
    print_scores(records)


if __name__ == "__main__":
    main()
