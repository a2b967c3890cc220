"""The `Benchmark` base class, its registry, and helpers for readers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from counterview.core.registry import Registry
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.datasets.table_reader import Row
from counterview.evaluation.scoring.answer_extraction import extract_answer, is_correct

SampleCounts = dict[str, float]
CountSums = Mapping[str, Any]  # scalars, or arrays with one entry per bootstrap resample

_FORMAT_INSTRUCTION = re.compile(r"(?i)(?<!\s)\s+(please )?answer (yes or no|with |in |using |the question )[^?\n]*$")


class Benchmark:
    """A dataset reader and its scorer. A subclass defines `read`; the default metric is accuracy.

    Scoring has two stages, `tally` and `metrics`, so that any metric can be resampled and split by category.

    Attributes:
        headline: The primary metric, which is compared with greedy decoding.
        compared: Further metrics whose difference from greedy decoding gets a confidence interval.
        fractions: The metrics that are fractions of 1. Tables and plots show these, and no others, as percentages.
        lower_is_better: The direction of `headline`.
        max_new_tokens: The default generation limit.
        hub: The Hub dataset repository and file pattern that lmms-eval uses.
    """

    headline = "accuracy"
    compared: tuple[str, ...] = ()
    fractions: tuple[str, ...] = ("accuracy", "unreadable")
    lower_is_better = False
    max_new_tokens = 32
    hub: tuple[str, str] | None = None

    def read(self, source: DatasetSource) -> Iterable[Item]:
        """Return the items of `source`, which provides `rows()` and `images(row)`."""
        raise NotImplementedError

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        """Compute additive counts for each item.

        Args:
            items: The dataset's items.
            replies: One method's response to each item.

        Returns:
            One dict of counts per item. The count `right` determines fixed and broken answers and calibration error.
        """
        tallies: list[SampleCounts] = [
            {"rows": 1, "right": is_correct(item, reply), "unreadable": extract_answer(item, reply) is None}
            for item, reply in zip(items, replies)
        ]
        groups: dict[str, list[SampleCounts]] = {}
        for item, counts in zip(items, tallies):
            groups.setdefault(item.group or f"row {item.id}", []).append(counts)
        for members in groups.values():
            members[0] |= {"groups": 1, "groups_right": all(member["right"] for member in members)}
        return tallies

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        """Compute the metrics from summed counts.

        Args:
            sums: The sum of each count from `tally`. During the bootstrap, each is a NumPy array.

        Returns:
            Each metric by name, including `headline`.
        """
        return {
            "accuracy": compute_ratio(sums["right"], sums["rows"]),
            "unreadable": compute_ratio(sums["unreadable"], sums["rows"]),
        }

    def resolve_for_file(self, file_name: str) -> "Benchmark":
        """Return the benchmark that scores a file named `file_name`."""
        return self

    def get_weight(self, item: Item) -> int:
        """Return how many times `item` counts in the overall score."""
        return 1

    def format_reference(self, item: Item) -> str:
        """Return the reference answer for `changes.csv`."""
        return " | ".join(f"{key}. {item.options[key]}" if key in item.options else key for key in item.answers)


BENCHMARKS: Registry[Benchmark] = Registry("benchmark")


def register_benchmark[B: type[Benchmark]](name: str) -> Callable[[B], B]:
    """Register a subclass of `Benchmark`.

    Args:
        name: The name for `counterview eval`. It replaces any benchmark of that name.

    Returns:
        A class decorator, which raises `CounterviewError` if `name` is invalid.
    """

    def register_class(benchmark_class: B) -> B:
        BENCHMARKS.add(name, benchmark_class())
        return benchmark_class

    return register_class


def compute_ratio(numerator: Any, denominator: Any) -> Any:
    """Divide elementwise, with NaN where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def split_instruction(text: str, default_instruction: str = "") -> dict[str, Any]:
    """Return the `Item` fields for a question and its answer-format instruction."""
    if match := _FORMAT_INSTRUCTION.search(text):
        return {"question": text[: match.start()], "suffix": match[0], "is_suffix_from_file": True}
    return {"question": text, "suffix": default_instruction}


def get_common_fields(row: Row, source: DatasetSource, **overrides: Any) -> dict[str, Any]:
    """Return the `Item` fields that most datasets store under conventional column names."""
    item_id = row.get_text("question_id", "index", "id") or f"{row.path.stem}-{row.number}"
    categories = row.get("category", "question_type")
    if not isinstance(categories, list):
        categories = filter(None, [row.get_text("category", "question_type")])
    return {
        "id": int(item_id) if re.fullmatch(r"0|[1-9]\d{0,17}", item_id) else item_id,
        "images": overrides.get("images") or source.images(row),
        "categories": tuple(categories),
        "location": f"{row.path}, row {row.number}",
    } | overrides
