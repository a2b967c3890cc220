"""Variants that reduce a yes/no position question to existence questions about one side of the image."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview.counterfactuals import PROMPT_VARIANTS
from counterview.counterfactuals.existence_variants import build_existence_prompts
from helpers import reference_decoder, tiny_models
from helpers.common import COFFEE, ROOT

DOG, CUP = "Is there a dog in the image?", "Is there a cup in the image?"


def make_fixed_method(augmentation, **overrides):
    return {"base": "fused@0.2", "selector": "fixed", "selector_options": {"augmentation": augmentation}} | overrides


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is the dog on the left side of the image?", {"left": DOG}),
        ("is there a dog in the lower half of this picture", {"lower": DOG}),
        ("Would you say the dog is toward the right?", {"right": DOG}),
        ("The dog sits in the top part of this photo, correct?", {"upper": DOG}),
        ("In this photo, is the dog lying on the left-hand side?", {"left": DOG}),
        ("Is the dog on the left, right?", {"left": DOG}),
        ("Is the dog to the right of the cup?", {"right": DOG, "left": CUP}),
        ("Is there any dog to the left of a cup?", {"left": DOG, "right": CUP}),
        ("Is the dog further left than the cup?", {"left": DOG, "right": CUP}),
        ("Is it true that the dog is located beneath the cup?", {"lower": DOG, "upper": CUP}),
        ("Is the dog higher in the picture than the cup?", {"upper": DOG, "lower": CUP}),
        ("Look. Is the dog on the left?\nA. Yes\nB. No", {"left": "Look. Is there a dog in the image?\nA. Yes\nB. No"}),
        ("True or false: the dog is on the left.", {"left": "True or false: There is a dog in the image."}),
        ("The dog is on the left. Is this correct?", {"left": "There is a dog in the image. Is this correct?"}),
        ("Could you please tell me if the dog is in the image's top half?", {"upper": DOG}),
        ("From the viewer's perspective, can the dog be found on the left?", {"left": DOG}),
        ("Is the dog closer to the top of the frame than the cup?", {"upper": DOG, "lower": CUP}),
        ("Do you see any cars on the right?", {"right": "Are there cars in the image?"}),
        ("Is the old bus on the right?", {"right": "Is there an old bus in the image?"}),
        ("Is the man in red shoes on the left?", {"left": "Is there a man in red shoes in the image?"}),
    ],
)
def test_position_claims_become_existence_prompts(question, expected):
    assert list(build_existence_prompts(question).items()) == list(expected.items())


@pytest.mark.parametrize(
    "question",
    [
        "Is the dog not on the left?",
        "Isn't the dog on the left?",
        "Is the dog missing on the left?",
        "Is the dog on the left or the right?",
        "Is the dog on the left? Why?",
        "The dog is on the left.",
        "The dog is on the left. Is it asleep?",
        "Is the dog on the left asleep?",
        "Is the man on the left above the dog?",
        "Is the man taller than the woman on the left?",
        "Is the man looking to the left?",
        "Is the tower tilted to the left?",
        "Does the road curve to the left?",
        "Is the sky darker on the left?",
        "Are there two dogs on the left?",
        "Is it on the left?",
        "Is the car to the left of the bus red?",
        "Is the woman left of the bus wearing glasses?",
        "From the man's perspective, is the cup on the left?",
        "From the man's perspective: is the cup on the left?",
        "Is the mirror above the sink oval?",
        "Is the plate left of the orange clean?",
        "Is the lamp on the left side of the room?",
        "Is the ham on the left half of the sandwich?",
        "Is the dog left of the center?",
        "The dog doesn't appear on the left, correct?",
        "The dog cannot be on the left. True or false?",
        "The cup is on the left. True or false: it is full.",
        "Are there seven wine glasses on the left?",
        "Is the tallest man on the left?",
        "Is the grass greener on the left?",
        "Is the watch on the left hand?",
        "Find the laptop. Is the mouse to the right of it?",
        "Is the animal shown below a dog?",
        "Is there a dog in the image on the left?",
        "What lies to the left?",
        "Is the cat on top of the table?",
        "Is the price above the average?",
        "Is there any cake left of the pizza?",
        "Is the man in the right?",
        "Is this the right answer?",
        'Does the sign say "the exit is on the left"?',
        "Is the dog on the rıght?",
        "杯子在左边吗？",
        pytest.param("Is the dog on the left? " + "Go on. " * 200, id="too long"),
    ],
)
def test_other_questions_yield_no_existence_prompt(question):
    assert build_existence_prompts(question) == {}


WORDS = re.findall(r"[^ ]+", "Is is the there a dog cup on to of in left right above below image side than ? . , : \n")
NAMES = st.sampled_from(["dog", "wine glass", "skis", "red teddy bear", "man's hat", "tall building"])


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=12).map(" ".join))
def test_every_variant_accepts_arbitrary_text(text):
    assert all(isinstance(PROMPT_VARIANTS[name](text), str | None) for name in PROMPT_VARIANTS)


@given(NAMES, NAMES, st.sampled_from([("left of", "to the right of"), ("above", "below"), ("higher than", "under")]))
def test_converse_relations_yield_the_same_prompts(first, second, relations):
    prompts = build_existence_prompts(f"Is the {first} {relations[0]} the {second}?")
    assert len(prompts) == 2
    assert prompts == build_existence_prompts(f"Is the {second} {relations[1]} the {first}?")


@pytest.mark.parametrize(
    ("choice", "question", "expected"),
    [
        ("horizontal-flip", "Is the dog on the right?", [("right-only", "support", DOG), ("", "contrast", DOG)]),
        (
            "vertical-flip",
            "Is the dog below the cup?",
            [
                ("upper-only", "support", CUP),
                ("lower-only", "support", DOG),
                ("lower-only", "contrast", CUP),
                ("upper-only", "contrast", DOG),
                ("", "contrast", CUP),
            ],
        ),
    ],
)
@pytest.mark.parametrize("explain", [False, True])
def test_tokens_match_the_reference_decoder(choice, question, expected, explain, make_pipeline, device):
    answer = make_pipeline(make_fixed_method(choice)).ask(COFFEE, question, max_new_tokens=6, explain=explain)
    rounds = [(round_.name.rpartition("+")[0], round_.role, round_.prompt.splitlines()[0]) for round_ in answer.rounds]
    assert rounds[1:] == expected
    assert answer.token_ids == reference_decoder.decode(
        *tiny_models.get_shared_model("idefics3", device), answer, reference_decoder.claims
    )
    assert answer.steps[0].candidates[0].score is not None


@pytest.mark.parametrize("question", ["What is left of the cup?", "Is the dog above the cup, to the left?"])
def test_other_questions_use_the_fusion_config_of_the_choice(question, make_pipeline):
    answer = make_pipeline(make_fixed_method("horizontal-flip")).ask(COFFEE, question, max_new_tokens=1)
    assert answer.settings["score"] == "balance"


@pytest.mark.parametrize(
    ("instruction", "suffix", "expected_suffix"),
    [
        ("", "", "\nAnswer the question using a single word or phrase."),
        (" Be brief.", "", " Be brief."),
        ("", " Y/n", " Y/n"),
    ],
)
def test_existence_prompts_have_exactly_one_format_instruction(instruction, suffix, expected_suffix, make_pipeline):
    question = f"Is the dog on the left?{instruction}"
    answer = make_pipeline(make_fixed_method("horizontal-flip")).ask(COFFEE, question, suffix=suffix, max_new_tokens=1)
    assert [round_.prompt for round_ in answer.rounds] == [
        question + suffix,
        DOG + expected_suffix,
        DOG + expected_suffix,
    ]


def test_region_masks_preserve_the_pixels_of_their_side(make_pipeline):
    answer = make_pipeline(make_fixed_method("horizontal-flip")).ask(
        COFFEE, "Is the dog left of the cup?", max_new_tokens=1
    )
    left, right = (np.asarray(round_.image) for round_ in answer.rounds[1:3])
    original = np.asarray(answer.rounds[0].image.resize(answer.rounds[1].image.size))
    width = round(0.42 * original.shape[1])
    assert (left[:, :width] == original[:, :width]).all()
    assert (right[:, -width:] == original[:, -width:]).all()
    assert {*left[:, width:].flat, *right[:, :-width].flat} == {128}


def test_overriding_the_score_preserves_the_existence_rounds(make_pipeline):
    answer = make_pipeline(make_fixed_method("horizontal-flip", score="vcd")).ask(
        COFFEE, "Is the dog on the left?", max_new_tokens=1
    )
    assert (answer.rounds[1].name, answer.settings["score"]) == ("left-only+claimed-left", "vcd")


def test_existence_rounds_correct_the_pretrained_model(pretrained_pipeline):
    """The flag is at the image's left edge."""
    image = ROOT / "examples/photos/astronaut.png"
    questions = [(image, f"Is the flag on the {side}? Answer yes or no.") for side in ("left", "right")]
    baseline, fused = (
        [answer.text.rstrip(".") for answer in pretrained_pipeline.ask_many(questions, method=method)]
        for method in ("plain", make_fixed_method("horizontal-flip"))
    )
    assert fused == ["Yes", "No"] != baseline
