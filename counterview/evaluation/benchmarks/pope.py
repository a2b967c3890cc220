"""POPE, and the yes/no item format that MME shares."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.evaluation.benchmarks.base import (
    Benchmark,
    CountSums,
    SampleCounts,
    compute_ratio,
    get_common_fields,
    register_benchmark,
    split_instruction,
)
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.datasets.table_reader import Row
from counterview.evaluation.scoring.answer_extraction import extract_yes_no


@register_benchmark("pope")
class Pope(Benchmark):
    """POPE, on COCO or A-OKVQA: yes/no questions on object presence."""

    fractions = (*Benchmark.fractions, "precision", "recall", "f1", "yes_share")
    hub = ("lmms-lab-encoder/POPE", "data/test-*.parquet")

    def read(self, source: DatasetSource) -> Iterator[Item]:
        for row in source.rows():
            # The Hub copy concatenates three files whose `question_id` values repeat, and adds a unique `id`.
            overrides = {"id": row.get_text("id")} if row.get_text("id") and row.get_text("question_id") else {}
            item = make_yes_no_item(row, source, **overrides)
            # The VLMEvalKit copy stores a shared question once, with comma-separated categories.
            categories = (name.strip() for joined in item.categories for name in str(joined).split(","))
            yield replace(item, categories=tuple(dict.fromkeys(filter(None, categories))))

    def get_weight(self, item: Item) -> int:
        return len(item.categories) or 1

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        tallies = super().tally(items, replies)
        for counts, item, reply in zip(tallies, items, replies):
            predicted, actual = extract_yes_no(reply, item.question) == "yes", item.answers == ("yes",)
            counts |= {"predicted_yes": predicted, "actual_yes": actual, "true_positives": predicted and actual}
        return tallies

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return super().metrics(sums) | {
            "precision": compute_ratio(sums["true_positives"], sums["predicted_yes"]),
            "recall": compute_ratio(sums["true_positives"], sums["actual_yes"]),
            "f1": compute_ratio(2 * sums["true_positives"], sums["predicted_yes"] + sums["actual_yes"]),
            "yes_share": compute_ratio(sums["predicted_yes"], sums["rows"]),
        }


def make_yes_no_item(row: Row, source: DatasetSource, **overrides: Any) -> Item:
    raw_label = row.need("label", "answer")
    if (label := raw_label.lower().rstrip(".")) not in ("yes", "no"):
        raise row.make_error(f"the label is {raw_label!r:.40}, not yes or no")
    question_fields = split_instruction(row.need("text", "question"), ONE_WORD_INSTRUCTION)
    return Item(**get_common_fields(row, source, **overrides), **question_fields, answers=(label,), kind="yes-no")
