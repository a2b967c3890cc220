"""Writes `changes.csv`: the answers that each method fixed or broke."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from counterview.core.file_io import open_atomic_path
from counterview.core.image_io import read_image
from counterview.evaluation.datasets.loader import Dataset
from counterview.evaluation.datasets.table_writer import write_rows
from counterview.evaluation.metrics.bootstrap import Tallies, iter_changes
from counterview.evaluation.runs.conditions import GREEDY, EvalCondition

COLUMNS = ["method", "seed", "change", "id", "image", "question", "expected", "greedy", "answer"]
MAX_SAVED_PIXELS = 2**21


def write_changes(
    output_directory: Path,
    dataset: Dataset,
    conditions: Sequence[EvalCondition],
    responses: Mapping[str, Sequence[Sequence[str]]],
    tallies: Tallies,
    baseline: str,
) -> None:
    """`responses` is indexed like `tallies`. The baseline's column is named after it."""
    columns = [baseline if column == "greedy" and baseline not in (GREEDY, *COLUMNS) else column for column in COLUMNS]

    def iter_rows() -> Iterator[dict[str, Any]]:
        for name in tallies:
            seeds = [c.sampling.seed for c in conditions if c.name == name] or [conditions[0].sampling.seed]
            for index, seed_index, change in iter_changes(
                tallies[name], tallies[baseline][0], range(len(dataset.items))
            ):
                item = dataset.items[index]
                images = " | ".join(str(_persist_image(image, dataset, output_directory)) for image in item.images)
                item_cells = item.id, images, item.question + item.suffix, dataset.benchmark.format_reference(item)
                response_cells = responses[baseline][0][index], responses[name][seed_index][index]
                yield dict(zip(columns, (name, seeds[seed_index], change, *item_cells, *response_cells)))

    with open_atomic_path(output_directory / "changes.csv") as temporary_path:
        write_rows(temporary_path, ".csv", columns, iter_rows(), escaped_columns=columns)


def _persist_image(image: Path, dataset: Dataset, output_directory: Path) -> Path:
    """Return a path that outlives `dataset`, by copying an embedded image into the run directory."""
    if not dataset.source.is_embedded(image):
        return image.absolute()
    path = output_directory / "photos" / f"{image.name}.jpg"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with open_atomic_path(path) as temporary_path:
            read_image(image, MAX_SAVED_PIXELS).save(temporary_path, "JPEG", quality=90)
    return path.absolute()
