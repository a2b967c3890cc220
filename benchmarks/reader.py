"""Scores the question parser on `data/typed.jsonl` and `data/typed-lookalikes.jsonl`, and lists its errors.

    python benchmarks/reader.py

A parse is *correct* if its type, entities and claimed direction all match the labels. It is *missed* if it holds only
a subset of them, and otherwise *misparsed*. A hard negative is misparsed if it gets the type that it resembles.
"""

import json
from collections import Counter
from pathlib import Path

from counterview.nlp.questions.parser import parse_question

CLOSED_ENDED_TYPES = ("presence", "count", "position")


def read_rows(file_name):
    return map(json.loads, (Path(__file__).parent / "data" / file_name).read_text().splitlines())


def score_question(row):
    parsed = parse_question(row["question"])
    is_closed_ended = parsed.kind in CLOSED_ENDED_TYPES
    entities = (parsed.subject, parsed.reference) if is_closed_ended else parsed.presuppositions
    names = [entity.name.lower() for entity in entities if entity]
    if (parsed.kind, names, parsed.claimed_direction) == (row["kind"], row["things"], row["claimed"]):
        return "correct"
    return "missed" if not is_closed_ended and set(names) <= set(row["things"]) else "misparsed"


def score_hard_negative(row):
    parsed = parse_question(row["question"])
    matches_type = {"premise": bool(parsed.presuppositions), "description": parsed.expects_free_text}
    return "misparsed" if parsed.kind in CLOSED_ENDED_TYPES or matches_type.get(row["resembles"]) else "rejected"


if __name__ == "__main__":
    results = [(row["kind"], score_question(row), row["question"]) for row in read_rows("typed.jsonl")]
    for row in read_rows("typed-lookalikes.jsonl"):
        results.append((f"resembles {row['resembles']}", score_hard_negative(row), row["question"]))
    for category, outcome, question in results:
        if outcome in ("missed", "misparsed"):
            print(f"{outcome}, {category}: {question!r}")
    counts = Counter((category, outcome) for category, outcome, _ in results)
    for (category, outcome), count in sorted(counts.items()):
        print(f"{category}: {count} {outcome}")
