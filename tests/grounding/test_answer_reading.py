"""Reading a wordy reply as yes or no. The replies and their labels are model-labelled."""

import pytest

from counterview.grounding.answer_reading import find_explicit_verdict, read_yes_or_no
from counterview.grounding.calibration.store import CalibrationStore


@pytest.mark.parametrize(
    ("reply", "is_yes"),
    [
        ("I cannot see a spoon in the image.", False),
        ("The image shows a cup without a spoon.", False),
        ("The picture lacks a spoon.", False),
        ("Based on the image, **yes**, there is a spoon, though not a fork.", True),
        ("Certainly! A teaspoon rests on the saucer.", True),
    ],
)
def test_a_real_model_reads_a_wordy_answer(pretrained_pipeline, reply, is_yes):
    grounder = CalibrationStore(pretrained_pipeline.backend).uncalibrated
    assert pretrained_pipeline.engine.run(read_yes_or_no(grounder, "Is there a spoon in the image?", reply)) is is_yes


@pytest.mark.parametrize(
    ("reply", "is_yes"),
    [
        ("Yes", True),
        ("The answer is no.", False),
        ('{"answer": "no"}', False),
        ("There is no spoon.", None),
        ("A spoon, no fork.", None),
        ("No-one holds it.", None),
    ],
)
def test_only_a_standalone_word_is_an_explicit_verdict(reply, is_yes):
    verdict = find_explicit_verdict(reply)
    assert (verdict and verdict.is_yes) is is_yes
