"""Features of a question that need no model, for the `likeness` selector on a served model."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from counterview.nlp.questions.parser import parse_question

FEATURE_COUNT = 4096
PARSE_WEIGHT = 2.0  # of the parser's features; a word has weight 1


def compute_lexical_features(questions: Sequence[str]) -> Tensor:
    """Return hashed words, word pairs and parser outputs, with unit norm: (questions, FEATURE_COUNT)."""
    features = torch.zeros(len(questions), FEATURE_COUNT)
    for row, question in zip(features, questions):
        for name, weight in _iter_features(question):
            row[xxh3_64_intdigest(name.encode()) % FEATURE_COUNT] = weight
    return torch.nn.functional.normalize(features)


def _iter_features(question: str) -> Iterator[tuple[str, float]]:
    words = re.findall(r"\w+", question.casefold())
    yield from ((name, 1.0) for name in (*words, *map(" ".join, pairwise(words))))
    parsed = parse_question(question)
    yield f"kind={parsed.kind}", PARSE_WEIGHT
    if parsed.kind == "position":
        yield f"is_horizontal={'left' in parsed.answer_options}", PARSE_WEIGHT
