"""MME, from its directory of subtasks or from a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from counterview.evaluation.benchmarks.base import Benchmark, CountSums, SampleCounts, compute_ratio, register_benchmark
from counterview.evaluation.benchmarks.pope import make_yes_no_item
from counterview.evaluation.datasets.image_directory import IMAGE_SUFFIXES
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.datasets.table_reader import Row, open_text

PERCEPTION = ("existence", "count", "position", "color", "posters", "celebrity", "scene", "landmark", "artwork", "ocr")
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")


@register_benchmark("mme")
class Mme(Benchmark):
    """MME: two yes/no questions per image, in 14 subtasks."""

    headline = "score"
    hub = ("lmms-lab-encoder/MME", "data/test-*.parquet")

    def read(self, source: DatasetSource) -> Iterator[Item]:
        children = source.path.iterdir() if source.path.is_dir() else ()
        subtasks = sorted(path for path in children if path.name.lower() in PERCEPTION + COGNITION)
        items = (item for path in subtasks for item in _read_subtask(source, path)) if subtasks else _read_table(source)
        id_counts: Counter[str] = Counter()
        for item in items:
            id_counts[str(item.id)] += 1  # both questions on an image may have the same id
            count = id_counts[str(item.id)]
            yield replace(item, id=f"{item.id}#{count}") if count > 1 else item

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        return [
            counts | {f"{item.categories[0].lower()}/{key}": count for key, count in counts.items()}
            for item, counts in zip(items, super().tally(items, replies))
        ]

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        scores = {}
        for subtask in [key.removesuffix("/rows") for key in sums if key.endswith("/rows")]:
            accuracy = compute_ratio(sums[f"{subtask}/right"], sums[f"{subtask}/rows"])
            pair_accuracy = compute_ratio(sums[f"{subtask}/groups_right"], sums[f"{subtask}/groups"])
            scores[subtask] = np.nan_to_num(100 * (accuracy + pair_accuracy))
        return super().metrics(sums) | {
            "score": sum(scores.values()),
            "perception": sum(scores.get(subtask, 0) for subtask in PERCEPTION),
            "cognition": sum(scores.get(subtask, 0) for subtask in COGNITION),
        }


def _read_table(source: DatasetSource) -> Iterator[Item]:
    for row in source.rows():
        item = make_yes_no_item(row, source)
        image_name = row.get_text("image_path", "question_id") or item.image_key
        yield replace(item, group=f"{row.need('category')}/{image_name}")


def _read_subtask(source: DatasetSource, directory: Path) -> Iterator[Item]:
    paths = sorted(path for path in directory.rglob("*") if not path.name.startswith("."))
    image_by_stem = {path.stem: path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}
    for path in (path for path in paths if path.suffix.lower() == ".txt"):
        with open_text(path) as file:
            lines = [(number, line.strip()) for number, line in enumerate(file, 1) if line.strip()]
        name = f"{directory.name}/{path.stem}"
        fields = {"id": name, "group": name, "extra": {"image_key": name}, "categories": (directory.name,)}
        for number, line in lines:
            question, _, answer = line.rpartition("\t")
            row = Row({"question": question, "answer": answer}, path, number)
            if path.stem not in image_by_stem:
                raise row.make_error(f"there is no image named {path.stem}")
            yield make_yes_no_item(row, source, images=(image_by_stem[path.stem],), **fields)
