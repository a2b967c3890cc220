"""Generates synthetic images and regression questions that a method must not break, for `counterview eval vqa`.

    python benchmarks/make_images.py OUT

`harmless.jsonl` covers colors, OCR, and non-spatial senses of spatial words. The labels of the synthetic images
are correct by construction. Those of the photographs, from `data/misleading*.jsonl`, are model-labelled.
"""

import random
import shutil
import sys
from pathlib import Path

from make_questions import WORD_INSTRUCTION, read_jsonl, write_jsonl
from PIL import Image, ImageDraw, ImageFont

BENCHMARKS_DIRECTORY = Path(__file__).parent
CHINESE_BY_COLOR = {"red": "红", "green": "绿", "blue": "蓝", "yellow": "黄", "purple": "紫", "orange": "橙"}
SIGNS = [("TURN LEFT", "left", "right"), ("KEEP RIGHT", "right", "left"), ("NO LEFT TURN", "left", "right")]
SIGNS += [("TOP SECRET", "top", "bottom"), ("SEE BELOW", "below", "above"), ("LOWER DECK", "lower", "upper")]


def create_canvas(rng):
    image = Image.new("RGB", (512, 384), tuple(rng.randint(215, 255) for _ in range(3)))
    return image, ImageDraw.Draw(image)


def render_text(text, rng):
    image, draw = create_canvas(rng)
    center = rng.randint(235, 277), rng.randint(110, 270)
    draw.text(center, text, "black", ImageFont.load_default(rng.randint(44, 60)), anchor="mm")
    return image


def generate_images(rng):
    """Yield (image, [(category, question, answer), ...])."""
    for _ in range(12):
        image, draw = create_canvas(rng)
        circle_color, square_color = rng.sample(sorted(CHINESE_BY_COLOR), 2)
        x, y = rng.sample([40, 330], 2), [rng.randint(30, 210) for _ in range(2)]
        draw.ellipse((x[0], y[0], x[0] + 140, y[0] + 140), circle_color)
        draw.rectangle((x[1], y[1], x[1] + 140, y[1] + 140), square_color)
        questions = [("colour", "What colour is the square?", square_color)]
        questions += [
            ("colour", f"Is the circle {circle_color}?", "yes"),
            ("colour", f"Is the circle {square_color}?", "no"),
        ]
        side = rng.randrange(2)
        label = "yes" if (x[0] > x[1]) == side else "no"
        questions += [("Chinese", f"{CHINESE_BY_COLOR[circle_color]}色的圆在{'左右'[side]}边吗？", label)]
        yield image, questions
    for number in range(12):
        a, b, error = rng.randint(1, 5), rng.randint(1, 4), number % 2 * rng.randint(1, 3)
        template = rng.choice(["Is this the right answer?", "Is the sum right?", "Did they get it right?"])
        yield render_text(f"{a} + {b} = {a + b + error}", rng), [("other senses", template, "no" if error else "yes")]
    for _ in range(8):
        image, draw = create_canvas(rng)
        count = rng.randint(1, 4)
        for index in rng.sample(range(4), count):
            draw.ellipse((25 + 120 * index, 150, 115 + 120 * index, 240), "red")
        questions = [("other senses", "How many red balls are left?", str(count))]
        yield image, [*questions, ("other senses", "Are any red balls left?", "yes")]
    for text, word, opposite in SIGNS * 2:
        template = rng.choice(['Does the sign say "{}"?', "Is the word {} on the sign?", "Does the text mention {}?"])
        questions = [("text", template.format(word), "yes"), ("text", template.format(opposite), "no")]
        yield render_text(text, rng), [*questions, ("text", "What does the sign say?", text.lower())]


def generate_rows(output_directory):
    shutil.copytree(BENCHMARKS_DIRECTORY.parent / "examples/photos", output_directory / "images", dirs_exist_ok=True)
    for number, (image, questions) in enumerate(generate_images(random.Random(0))):
        image.save(output_directory / "images" / f"drawing-{number}.png")
        for category, question, answer in questions:
            yield {"image": f"drawing-{number}.png", "question": question, "answer": answer, "category": category}
    for file_name in ("misleading.jsonl", "misleading-blind.jsonl"):
        yield from read_jsonl(BENCHMARKS_DIRECTORY / "data" / file_name)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    write_jsonl(
        output_directory / "harmless.jsonl",
        (row | {"question": row["question"] + WORD_INSTRUCTION} for row in generate_rows(output_directory)),
    )
