"""The default method on a simulated model that sees colored squares, affirms too much and confuses left and right."""

import re

import pytest
from PIL import Image

from counterview.grounding.calibration.calibrator import IMAGE_COUNT
from counterview.grounding.calibration.synthetic_data import make_synthetic_image
from helpers.common import read_json, write_jsonl
from helpers.simulated_server import STOP, WORDS, compute_random_logits, create_pipeline, serve_simulated

COLORS = {"cup": (255, 0, 0), "plate": (0, 0, 255)}
IMAGE = Image.new("RGB", (100, 40), "white")
IMAGE.paste(COLORS["cup"], (5, 10, 25, 30))
IMAGE.paste(COLORS["plate"], (75, 10, 95, 30))
REPLIES = {
    "What color is the dog?": " The dog is brown.",
    "Describe the image.": " There is a cup, a dog and a plate.",
    "Is the cup on the left or the right?": " The cup is on the right.",
}


@pytest.fixture(scope="module")
def server():
    scenes = map(make_synthetic_image, range(IMAGE_COUNT))
    names_by_pixels = {scene.image.pixels.tobytes(): [entity.name for entity in scene.boxes] for scene in scenes}

    def list_objects(image):
        if image.width > IMAGE.width:
            return names_by_pixels[image.tobytes()]
        colors = {color for _, color in image.getcolors()}
        return [name for name, color in COLORS.items() if color in colors]

    def compute_logits(question, images, reply):
        if not images:
            return compute_random_logits(question, images, reply)
        logits = dict.fromkeys(WORDS, -20.0)
        if question in REPLIES and not reply.endswith("."):
            return logits | {next(iter(re.findall(r" ?\w+|\W", REPLIES[question].removeprefix(reply))), STOP): 0.0}
        if reply:
            return logits | {STOP: 0.0}
        is_present = any(name in question for name in list_objects(images[0]))
        margin = 1.0 if re.search("left|right", question) else 8.0 if is_present else 0.5
        return logits | {" Yes": margin - 4 * ("clearly" in question), " No": 0.0}

    with serve_simulated(compute_logits=compute_logits) as server:
        yield server


@pytest.fixture(scope="module")
def pipe(server):
    return create_pipeline(server, "fused")


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is there a dog?", "There is no dog"),
        ("Is there a cup?", "Yes"),
        ("What color is the dog?", "There is no dog"),
        ("Describe the image.", "There is a cup and a plate."),
        ("Is the cup to the left of the plate?", "Yes"),
        ("Is the cup to the right of the plate?", "No"),
        ("Is the plate on the left side of the image?", "No"),
        ("Is the cup on the left or the right?", "left"),
    ],
)
def test_checks_correct_the_answer(pipe, question, expected):
    answer = pipe.ask(IMAGE, question)
    assert expected.lower() in answer.text.lower() and answer.is_exact
    assert answer.confidence > 0.5 and len(answer.steps) < 12
    assert answer.checks and "<html" in answer.to_html()


def test_a_text_is_checked_and_the_calibration_is_cached(server, pipe):
    pipe.check(IMAGE, "A cup.")
    checks = create_pipeline(server).check(IMAGE, "A cup and a bicycle.")
    assert {check.text: check.passed for check in checks if check.kind == "object"} == {"cup": True, "bicycle": False}
    assert len(server.requests) == 3 + 4  # the sentence, both objects, and each quadrant for the bicycle


def test_an_open_question_on_position_is_left_unchanged(pipe):
    answer = pipe.ask(IMAGE, "Where is the cup?")
    assert answer.text == "Yes" and "only attention could check it" in answer.explanation


def test_eval_scores_the_gain_over_greedy_decoding(server, run_cli, tmp_path):
    IMAGE.save(tmp_path / "scene.png")
    rows = [
        {"question_id": name, "image": "scene.png", "text": f"Is there a {name} in the image?", "label": label}
        for name, label in (("cup", "yes"), ("dog", "no"))
    ]
    options = ["--images", tmp_path, "--out", tmp_path / "run", "--model toy --model-url", server.url]
    exit_code, _, errors = run_cli("eval", "pope", write_jsonl(tmp_path / "pope.jsonl", rows), *options, "--timing 0")
    assert exit_code == 0, errors
    scores = read_json(tmp_path / "run" / "scores.json")["methods"]
    assert (scores["plain"]["accuracy"], scores["fused"]["accuracy"]) == (0.5, 1)
