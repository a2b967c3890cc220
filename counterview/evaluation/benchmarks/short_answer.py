"""Short-answer benchmarks that define their own per-answer metric."""

import re
from collections.abc import Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from counterview.evaluation.benchmarks.base import CountSums, SampleCounts, register_benchmark
from counterview.evaluation.benchmarks.multiple_choice import Vqa
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.scoring.answer_extraction import extract_answer
from counterview.evaluation.scoring.normalization import ARTICLES, DIGITS_BY_WORD, normalize_answer

_VQA_DIGITS = {word: digits for word, digits in DIGITS_BY_WORD.items() if int(digits) <= 10} | {"none": "0"}


class ShortAnswerBenchmark(Vqa):
    fractions = ("vqa_accuracy", "relaxed_accuracy", "anls", "unreadable")

    def score_answer(self, answer: str, references: Sequence[str]) -> float:
        """Return a score from 0 to 1."""
        raise NotImplementedError

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        scores = [
            self.score_answer(_extract_short_answer(item, reply), item.answers) for item, reply in zip(items, replies)
        ]
        return [{"rows": 1, "right": score, "unreadable": not reply.strip()} for score, reply in zip(scores, replies)]

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        metrics = super().metrics(sums)
        return {self.headline: metrics.pop("accuracy")} | metrics


@register_benchmark("textvqa")
class TextVqa(ShortAnswerBenchmark):
    """TextVQA, VQAv2 and VizWiz: VQA accuracy, with full credit for matching three of ten references."""

    headline = "vqa_accuracy"

    def score_answer(self, answer: str, references: Sequence[str]) -> float:
        """Average over the leave-one-out subsets of `references`. A single reference requires an exact match."""
        matches = [_normalize_vqa_answer(reference) == _normalize_vqa_answer(answer) for reference in references]
        if len(matches) == 1:
            return matches[0]
        return sum(min(1, (sum(matches) - held_out) / 3) for held_out in matches) / len(matches)


@register_benchmark("chartqa")
class ChartQa(ShortAnswerBenchmark):
    """ChartQA: relaxed accuracy, with a 5% tolerance on numbers and exact match on other text."""

    headline = "relaxed_accuracy"

    def score_answer(self, answer: str, references: Sequence[str]) -> float:
        def matches_reference(reference: str) -> bool:
            predicted, expected = _parse_number(answer), _parse_number(reference)
            if predicted is not None and expected:
                return abs(predicted - expected) / abs(expected) <= 0.05
            return answer.lower() == reference.lower()

        return any(map(matches_reference, references))


@register_benchmark("docvqa")
class DocVqa(ShortAnswerBenchmark):
    """DocVQA and InfographicVQA: normalized Levenshtein similarity to the nearest reference, or 0 below 0.5."""

    headline = "anls"

    def score_answer(self, answer: str, references: Sequence[str]) -> float:
        prediction, *targets = (" ".join(text.lower().split()) for text in (answer, *references))
        return max(Levenshtein.normalized_similarity(prediction, target, score_cutoff=0.5) for target in targets)


def _extract_short_answer(item: Item, response: str) -> str:
    """Without a format instruction, a response that states a reference in a sentence counts as that reference."""
    extracted = None if item.suffix else extract_answer(item, response)
    return next((reference for reference in item.answers if normalize_answer(reference) == extracted), response.strip())


def _normalize_vqa_answer(text: str) -> list[str]:
    """Lowercase, remove punctuation and articles, and convert small numbers to digits. Plurals are preserved."""
    words = re.findall(r"\d+(?:[.:]\d+)+|[^\W_]+", re.sub(r"(?<=\d),(?=\d)|'", "", text.lower()))
    return [_VQA_DIGITS.get(word, word) for word in words if word not in ARTICLES]


def _parse_number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
