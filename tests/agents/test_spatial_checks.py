"""The checks on position and presence, `locate`, and aimed augmentations."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from counterview import CounterviewError, Pipeline, register_augmentation
from counterview.agents import steps
from counterview.core import DEFAULT_MODEL
from counterview.core.grounding_config import GroundingConfig
from counterview.core.image_io import read_image
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.grounding.calibration import store
from counterview.grounding.calibration.calibrator import calibrate_model
from counterview.grounding.calibration.schema import ModelCalibration
from counterview.grounding.calibration.store import CalibrationStore
from helpers.common import CAT, COFFEE, ONE_TILE, PHOTOS, ROOT, SMALL_MODEL
from helpers.fake_prober import FakeProber
from helpers.scripted_model import script_answers

SCENE = {
    "table": [(0.3, 0.3, 0.7, 0.8)],
    "lamp": [(0.05, 0.05, 0.2, 0.3)],
    "dog": [(0.75, 0.65, 0.95, 0.9)],
    "vase": [(0.44, 0.32, 0.56, 0.48)],
    "box": [(0.42, 0.7, 0.58, 0.86)],
    "plate": [(0.44, 0.7, 0.56, 0.8)],
    "chair": [(0.02, 0.5, 0.2, 0.9), (0.8, 0.3, 0.98, 0.6)],
    "key": [(0.26, 0.13, 0.31, 0.18)],
    "brown horse": [(0.55, 0.05, 0.95, 0.25)],
    "white horse": [(0.65, 0.05, 0.99, 0.25)],
}
FOUR_WAY = "Where is the {} in relation to the table? Answer with left, right, on or under."


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture
def make_scene_pipeline(make_pipeline, monkeypatch, cache_directory):
    """Return a factory of pipelines whose probes find SCENE in the coffee photo."""

    def make(is_accurate=False, written_words=()):
        monkeypatch.setenv("COUNTERVIEW_CACHE", str(cache_directory / str(is_accurate)))
        FakeProber(monkeypatch, is_accurate).add_scene(COFFEE, SCENE).written_words.update(written_words)
        return make_pipeline({"checks": ["presence", "position"]})

    return make


def check_reply(pipe, question, reply, image=COFFEE, by_prompt=(), **options):
    """Return the answer when the model's own is `reply`."""
    return script_answers(pipe, reply, by_prompt=by_prompt).ask(image, question, **options)


@pytest.mark.parametrize(
    ("question", "reply", "corrected"),
    [
        ("Is the lamp on the left?" + ONE_WORD_INSTRUCTION, "No.", "Yes"),
        ("Is the lamp to the right of the dog?", "Yes.", "No, the lamp is not to the right of the dog."),
        ("is the dog above the vase", "Yes, it is.", "No, the dog is not above the vase."),
        ("Which side is the dog on, left or right?", "Left.", "The dog is on the right of the image."),
        ("Where is the lamp?\nA. Bottom\nB. Top\nAnswer with the option's letter.", "A", "B"),
        ("Which is further left, the dog or the vase?", "The dog.", "The vase is further left."),
        ("Where is the dog?", "The dog is on the left.", "The dog is on the right of the image."),
        ("Is there a chair on the right?" + ONE_WORD_INSTRUCTION, "No.", "Yes"),
        ("Is there a dog on the left?" + ONE_WORD_INSTRUCTION, "Yes.", "No"),
        ("Is the key on the left?" + ONE_WORD_INSTRUCTION, "No.", "Yes"),
        (
            "Is the dog left of the vase?",
            "No, the dog is left of the vase.",
            "No, the dog is not to the left of the vase.",
        ),
        (FOUR_WAY.format("dog"), "Under.", "Right"),
        (FOUR_WAY.format("vase"), "Left.", "On"),
        (FOUR_WAY.format("box"), "On.", "Under"),
        ("Is there a key?", "No.", "Yes, there is a key in the image."),
        ("Is there a bus in the image?" + ONE_WORD_INSTRUCTION, "Yes.", "No"),
    ],
)
def test_a_wrong_answer_is_corrected(question, reply, corrected, make_scene_pipeline):
    answer = check_reply(make_scene_pipeline(), question, reply)
    assert (answer.text, [one.text for one in answer.struck]) == (corrected, [reply])
    assert answer.confidence > 0.5


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ("Is the lamp on the left?", "Yes, beside the wall."),
        ("Is the dog left of the vase?", "No, the vase is left of the dog."),
        ("Is the dog left of the vase?", "No, the dog is right of the vase."),
        ("Is the dog on the left?", "The dog is not on the left."),
        ("Is there a dog?", "There is a dog by the table."),
        ("Is the bus on the left?", "There is no bus here."),
        ("Is the bus on the left?", "No."),
        ("Is the bus on the right?", "No."),
        ("Is the bus above the dog?", "No."),
        ("Is the chair on the left?", "Yes."),
        ("Is the chair on the right?", "Yes."),
        ("Is the table on the left?", "No."),
        ("Is the table on the right?", "No."),
        ("Is the brown horse to the right of the white horse?", "Yes."),
        (FOUR_WAY.format("plate"), "On."),
        ("Where is the vase?", "On the table."),
        ("Where is the dog?", "At the bottom."),
        ("Is there a dog?", "Yes, a terrier."),
        ("What colour is the lamp on the right?", "Green."),
    ],
)
def test_a_right_or_unsettled_answer_stays(question, reply, make_scene_pipeline):
    assert check_reply(make_scene_pipeline(), question, reply).text == reply


def test_a_question_about_several_images_is_not_checked(make_scene_pipeline):
    assert check_reply(make_scene_pipeline(), "Is there a dog?", "No.", image=[COFFEE, CAT]).text == "No."


@pytest.mark.parametrize(
    ("reply", "rewording", "expected"),
    [
        ("Non.", "Oui, sur la gauche.", "Oui, sur la gauche."),
        ('{"answer": "no"}', '{"answer": "yes", "sure": true}', '{"answer": "yes", "sure": true}'),
        ("No, it is not.", "Yes, on the left, friend!", "Yes, on the left, friend!"),
        ("It is not on the left.", "It is not.", "Yes, the lamp is on the left of the image."),
        ("<p>Non</p>", "<p>Non</p>", "<p>Non</p>"),
    ],
)
def test_a_correction_keeps_the_system_prompts_format(reply, rewording, expected, make_scene_pipeline):
    by_prompt = {"the lamp is on the left of the image": rewording}
    answer = check_reply(
        make_scene_pipeline(), "Is the lamp on the left?", reply, by_prompt=by_prompt, system="Be odd."
    )
    assert answer.text == expected
    assert (answer.confidence < 0.5) == (expected == reply)


def test_written_labels_are_not_compared_by_position(make_scene_pipeline):
    question = "Is the dog higher than the lamp?"
    assert check_reply(make_scene_pipeline(), question, "Yes.").text.startswith("No")
    assert check_reply(make_scene_pipeline(written_words=["dog", "lamp"]), question, "Yes.").text == "Yes."


def test_it_is_the_thing_asked_about_before(make_scene_pipeline):
    history = [{"role": "user", "content": "Is there a dog?"}, {"role": "assistant", "content": "Yes."}]
    assert check_reply(make_scene_pipeline(), "And is it on the left?", "Yes.", history=history).text.startswith(
        "No, the dog"
    )


def test_an_accurate_model_is_left_alone_even_where_the_map_disagrees(make_scene_pipeline):
    pipe = make_scene_pipeline(is_accurate=True)
    for question in ("Is the lamp on the right?", "Is there a bus?"):
        answer = check_reply(pipe, question, "Yes.")
        assert (answer.text, answer.rounds[1:]) == ("Yes.", [])


def test_only_a_doubtful_thing_costs_a_zoom(make_scene_pipeline):
    pipe = make_scene_pipeline()
    assert [len(check_reply(pipe, f"Is there a {name}?", "No.").rounds[1:]) for name in ("dog", "bus", "key")] == [
        0,
        0,
        1,
    ]
    [zoom] = check_reply(pipe, "Is there a key?", "No.").rounds[1:]
    photo = np.array(read_image(COFFEE))
    places = [left for left in range(25, 80) if np.array_equal(np.array(zoom.image), photo[:160, left : left + 240])]
    assert len(places) == 1  # the key is at 171 pixels from the left, near the top


def test_an_unsure_answer_is_withheld(make_scene_pipeline):
    pipe = make_scene_pipeline()
    assert check_reply(pipe, "Is the table on the left?", "No.", min_confidence=0.9).text == steps.ABSTENTION
    assert check_reply(pipe, "Is the dog on the left?", "No.", min_confidence=0.9).text == "No."


def test_locate(make_scene_pipeline):
    pipe = make_scene_pipeline()
    dog, bus = pipe.locate(COFFEE, "the  dog"), pipe.locate(COFFEE, "<b>bus")
    assert (dog.x, dog.y) == pytest.approx((0.85, 0.78), abs=0.04) and dog.probability > 0.9 > 0.2 > bus.probability
    assert dog.heatmap.sum() == pytest.approx(1) and dog.heatmap[60:, 70:].sum() > 0.8
    redder = np.array(dog.image, int)[..., 0] - np.array(dog.image, int)[..., 2]
    assert redder[280:340, 470:550].mean() > 3 * redder[:200, :300].mean()
    assert "&lt;b&gt;bus" in bus.to_html() and "<b>bus" not in bus.to_html()
    for name in ("", " ", None, "cup " * 99):
        with pytest.raises(CounterviewError, match="object's name"):
            pipe.locate(COFFEE, name)
    with pytest.raises(CounterviewError, match="surrogate"):
        pipe.locate(COFFEE, "cup\ud800")


def test_the_locate_command(make_scene_pipeline, run_cli, tmp_path):
    make_scene_pipeline()
    status, out, _ = run_cli("locate", COFFEE, "lamp", "MODEL", "--json", "--report", tmp_path / "lamp.html")
    assert status == 0 and json.loads(out)["x"] == pytest.approx(0.125, abs=0.04)
    assert "data:image/jpeg" in (tmp_path / "lamp.html").read_text()
    assert run_cli("locate", COFFEE, "lamp", "MODEL", "--report", tmp_path / "photo.png")[0] == 2


@pytest.mark.parametrize("way", ["ask", "ask_many"])
def test_augmentations_aim_at_the_thing_asked_about(way, make_scene_pipeline):
    @register_augmentation("spotlight", aimed=True)
    def spotlight(image, generator, heatmap, floor=0.0):
        return heatmap.clamp(min=floor).expand_as(image)

    pipe, method = make_scene_pipeline(), {"contrast": ["aimed-mask", "aimed-zoom", "spotlight"], "score": "vcd"}
    options = {"method": method, "max_new_tokens": 1}
    question = "What colour is the dog?"
    answer = (
        pipe.ask(COFFEE, question, **options) if way == "ask" else pipe.ask_many([(COFFEE, question)], **options)[0]
    )
    photo, mask, zoom, light = (np.array(one.image) for one in answer.rounds)
    (height, width, _), grey = mask.shape, (mask == 128).all(-1)
    assert grey[int(0.78 * height), int(0.85 * width)] and not grey[: height // 3].any()
    assert light[int(0.78 * height), int(0.85 * width)].min() > 100 > light[: height // 2].max()
    assert zoom.shape == (160, 240, 3) and any(
        np.array_equal(zoom, photo[top : top + 160, 360:]) for top in range(200, 241)
    )


def test_vacode_as_an_override_compares_views_that_have_a_heatmap(make_scene_pipeline, make_pipeline):
    heatmaps = []

    @register_augmentation("spotlight", aimed=True, defeats="anything")
    def spotlight(image, generator, heatmap):
        heatmaps.append(heatmap)
        return image

    make_scene_pipeline()
    make_pipeline("self-aug", selector="vacode").select("What colour is the dog?", COFFEE)
    assert heatmaps and all(heatmap.min() < 0.1 for heatmap in heatmaps)


def test_with_nothing_to_aim_at_a_zoom_takes_the_middle(make_pipeline):
    answer = make_pipeline({"contrast": ["aimed-zoom"], "score": "vcd"}).ask(COFFEE, "Why?", max_new_tokens=1)
    photo, zoom = (np.array(one.image) for one in answer.rounds)
    assert np.array_equal(zoom, photo[120:280, 180:420])


def test_the_bundled_calibration_serves_a_real_model(pretrained_pipeline, monkeypatch):
    monkeypatch.setattr(store, "calibrate_model", None)
    spoon = pretrained_pipeline.locate(COFFEE, "spoon")
    assert 0.53 < spoon.x < 0.71 and 0.4 < spoon.y < 0.82 and spoon.probability > 0.8
    [answer] = pretrained_pipeline.ask_many([(COFFEE, "Is the spoon left of the cup?")])
    assert answer.text.startswith("No") and "is left of" not in answer.text and answer.confidence > 0.5


def test_the_docs_example_runs(pretrained_pipeline, monkeypatch, capsys):
    """The other examples run on a tiny model, which has no map."""
    monkeypatch.chdir(ROOT)
    blocks = [block.split("```")[0] for block in (ROOT / "docs/usage.md").read_text().split("```py\n")[1:]]
    exec(next(block for block in blocks if "locate" in block), {"pipe": pretrained_pipeline})
    assert capsys.readouterr().out.endswith("(96, 96) (600, 400)\n")


def test_each_default_model_and_tiling_has_a_calibration():
    calibrations = [
        ModelCalibration.model_validate_json(file.read_bytes())
        for file in (ROOT / "counterview/grounding/calibration/pretrained").iterdir()
    ]
    assert sorted(one.model for one in calibrations) == [SMALL_MODEL, SMALL_MODEL, DEFAULT_MODEL, DEFAULT_MODEL]
    assert all(c.head_weights and c.position.checked > 0.75 and c.visibility_margins[1] > 1 for c in calibrations)


# Pairs in the example photos, model-labelled: the first thing is left of the second, or above it.
LEFT_RIGHT_PAIRS = {
    "astronaut.png": [("flag", "woman"), ("flag", "helmet"), ("woman", "space shuttle")],
    "coffee.png": [("cup", "spoon")],
}
TOP_BOTTOM_PAIRS = {
    "astronaut.png": [("space shuttle", "helmet"), ("face", "helmet")],
    "chelsea.png": [("eye", "nose")],
}


@pytest.mark.slow
def test_the_gains_hold_on_the_example_photos(device):
    """Each photo is asked about as it is and mirrored, so a leaning toward a word scores a half."""
    pipe, asked = Pipeline(SMALL_MODEL, device=device, processor_kwargs=ONE_TILE), []
    for pairs, words in (
        (LEFT_RIGHT_PAIRS, ("to the left of", "to the right of")),
        (TOP_BOTTOM_PAIRS, ("above", "below")),
    ):
        for name, things in pairs.items():
            photo = Image.open(PHOTOS / name)
            for image, order in (
                (photo, words),
                (ImageOps.mirror(photo), words[:: -1 if pairs is LEFT_RIGHT_PAIRS else 1]),
            ):
                asked += [
                    (image, f"Is the {first} {word} the {second}?", right)
                    for first, second in things
                    for word, right in zip(order, ("Yes", "No"))
                ]
    scores = {}
    for method in ("plain", "fused"):
        answers = pipe.ask_many([one[:2] for one in asked], method=method, max_new_tokens=16)
        scores[method] = np.mean([answer.text.startswith(right) for answer, (*_, right) in zip(answers, asked)])
    assert scores["fused"] >= max(0.75, scores["plain"] + 0.2), scores

    store = CalibrationStore(pipe.backend)
    measured = replace(store.uncalibrated, calibration=pipe.engine.run(calibrate_model(store.uncalibrated)))
    bundled = pipe.engine.run(store.get_grounder(GroundingConfig())).calibration
    assert measured.improves_position and measured.improves_presence
    assert np.corrcoef(measured.calibration.head_weights, bundled.head_weights)[0, 1] > 0.9


@pytest.mark.parametrize(("min_decisive_offset", "expected"), [(0.15, ["probe"]), (1, ["probe", "horizontal-flip"])])
def test_the_mirror_image_is_skipped_for_a_decisive_offset(pretrained_pipeline, min_decisive_offset, expected):
    method = {"base": "fused", "grounding": {"min_decisive_offset": min_decisive_offset}}
    question = "Is the flag on the right side of the image?"
    answer = pretrained_pipeline.ask(PHOTOS / "astronaut.png", question, method=method, max_new_tokens=16)
    assert answer.text.startswith("No")
    assert [round_.name for round_ in answer.rounds if round_.role == "check"] == expected
