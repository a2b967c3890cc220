from pathlib import Path

from PIL import Image


def load_images(row):
    return [Image.open(Path(__file__).parent.parent / "photos" / row["image"]).convert("RGB")]


def build_prompt(row):
    return row["question"] + "\nAnswer the question using a single word or phrase."
