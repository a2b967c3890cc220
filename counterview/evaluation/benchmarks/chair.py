"""CHAIR: object hallucination in image descriptions."""

from collections.abc import Iterator, Sequence
from typing import Any

from counterview.core.errors import CounterviewError
from counterview.core.seeds import derive_seed
from counterview.evaluation.benchmarks.base import (
    Benchmark,
    CountSums,
    SampleCounts,
    compute_ratio,
    get_common_fields,
    register_benchmark,
)
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.source import DatasetSource, parse_list_cell
from counterview.evaluation.datasets.table_reader import read_json
from counterview.evaluation.scoring.coco_synonyms import extract_coco_classes, extract_common_coco_classes

PROMPT = "Describe this image in detail."


@register_benchmark("chair")
class Chair(Benchmark):
    """CHAIR, from COCO's `instances_*.json`, or from rows of image, objects and captions."""

    headline = "chair_i"
    compared = ("invented_objects", "recall")
    fractions = ("chair_i", "chair_s", "recall", "unreadable")
    lower_is_better = True
    max_new_tokens = 512

    def read(self, source: DatasetSource) -> Iterator[Item]:
        if source.path.name.startswith("instances_"):
            yield from _read_coco_annotations(source)
            return
        for row in source.rows("index.jsonl"):
            row.need("objects")
            fields = get_common_fields(row, source, id=row.need("image"))
            objects = [row.get("objects")] if isinstance(row.get("objects"), str) else row.get("objects")
            yield _make_item([*objects, *parse_list_cell(row.get("captions") or [])], **fields)

    def format_reference(self, item: Item) -> str:
        return ", ".join(item.extra["present"])

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        tallies: list[SampleCounts] = []
        for item, reply in zip(items, replies):
            mentioned, present = extract_coco_classes(reply), set(item.extra["present"])
            absent = [name for name in mentioned if name not in present]
            counts = {"rows": 1, "right": not absent, "empty": not reply, "words": len(reply.split())}
            counts |= {"mentions": len(mentioned), "absent_mentions": len(absent), "absent_classes": len(set(absent))}
            tallies.append({**counts, "present_classes": len(present), "recalled": len(present & set(mentioned))})
        return tallies

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return {
            "chair_i": compute_ratio(sums["absent_mentions"], sums["mentions"]),
            "chair_s": compute_ratio(sums["rows"] - sums["right"], sums["rows"]),
            "invented_objects": compute_ratio(sums["absent_classes"], sums["rows"]),
            "recall": compute_ratio(sums["recalled"], sums["present_classes"]),
            "words": compute_ratio(sums["words"], sums["rows"]),
            "unreadable": compute_ratio(sums["empty"], sums["rows"]),
        }


def _make_item(labels_and_captions: list[str], **fields: Any) -> Item:
    """As in the original CHAIR, an object named in a ground-truth caption counts as present.

    `answers` is part of the dataset hash, so it uses only the common synonyms, which never change.
    """
    answers = sorted({name for text in labels_and_captions for name in extract_common_coco_classes(text)})
    present = sorted({name for text in labels_and_captions for name in extract_coco_classes(text)})
    return Item(**fields, question=PROMPT, answers=tuple(answers), extra={"present": present})


def _read_coco_annotations(source: DatasetSource) -> Iterator[Item]:
    captions_path = source.path.with_name(source.path.name.replace("instances_", "captions_"))
    instances = read_json(source.path)
    try:
        class_names = {category["id"]: category["name"] for category in instances["categories"]}
        texts: dict[int, list[str]] = {image["id"]: [] for image in instances["images"]}
        for annotation in instances["annotations"]:
            texts[annotation["image_id"]].append(class_names[annotation["category_id"]])
        for annotation in read_json(captions_path)["annotations"]:
            texts.get(annotation["image_id"], []).append(annotation["caption"])
    except (KeyError, TypeError) as error:
        raise CounterviewError(f"{source.path} or its captions file is not in COCO format: no {error}") from None
    # Pseudorandom order, so that --limit takes an unbiased sample.
    for image in sorted(instances["images"], key=lambda image: derive_seed(image["id"])):
        path = source.resolve_image_path(image["file_name"])
        yield _make_item(texts[image["id"]], id=image["id"], images=(path,), location=f"image {image['id']}")
