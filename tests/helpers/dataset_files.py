"""Writes and scores small dataset files."""

import base64
import csv

from PIL import Image

from counterview.core.image_io import encode_png
from counterview.evaluation.datasets.loader import load_dataset
from counterview.evaluation.metrics.bootstrap import summarize_scores
from helpers.common import CAT, COFFEE

PNG_BYTES, OTHER_PNG_BYTES = (encode_png(Image.open(path).resize((16, 16))) for path in (COFFEE, CAT))
PNG_BASE64, OTHER_PNG_BASE64 = base64.b64encode(PNG_BYTES).decode(), base64.b64encode(OTHER_PNG_BYTES).decode()


def score_responses(benchmark_name, path, responses):
    """Return one method's entry of `scores.json`."""
    dataset = load_dataset(benchmark_name, str(path))
    assert len(dataset.items) == len(responses)
    tallies = {"method": [dataset.benchmark.tally(dataset.items, responses)]}
    return summarize_scores(dataset.benchmark, dataset.items, tallies, "method")["method"].to_dict()


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path, rows, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **{"delimiter": "\t"} | dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path
