"""Fitting and scoring confidences."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from counterview import Pipeline
from counterview.evaluation.confidence_calibration import find_threshold, fit_platt_scaling
from counterview.evaluation.metrics.calibration_error import compute_auroc, compute_coverage_curve
from helpers.common import COFFEE, write_jsonl

SAMPLES = st.lists(st.tuples(st.sampled_from([0.1, 0.4, 0.5, 0.9]), st.sampled_from([0, 1])), min_size=1)


@given(SAMPLES)
def test_auroc_and_coverage_match_their_definitions(samples):
    wins = [
        (a > b) + (a == b) / 2 for a, is_right in samples for b, is_other_right in samples if is_right > is_other_right
    ]
    assert compute_auroc(samples) == (pytest.approx(np.mean(wins)) if wins else None)
    for threshold, coverage, accuracy in compute_coverage_curve(samples):
        kept = [score for confidence, score in samples if confidence >= threshold]
        assert (coverage, accuracy) == pytest.approx((len(kept) / len(samples), np.mean(kept)))


def test_platt_scaling_recovers_the_generating_map():
    generator = np.random.default_rng(0)
    log_odds = generator.normal(0, 2, 4000)
    scores = generator.random(4000) < 1 / (1 + np.exp(1 - 0.5 * log_odds))
    assert fit_platt_scaling(list(zip(1 / (1 + np.exp(-log_odds)), scores * 1.0))) == pytest.approx((0.5, -1), abs=0.1)


def test_the_threshold_is_the_lowest_that_reaches_the_target():
    samples = [(0.9, 1)] * 10 + [(0.6, 1), (0.6, 0)] * 5 + [(0.2, 0)] * 10
    assert [find_threshold(samples, target) for target in (0.9, 0.75, 0.5)] == [0.9, 0.6, 0.2]
    assert find_threshold(samples[5:], 0.9) is None  # five answers are too few


def test_calibrate_writes_a_method_whose_confidence_fits_the_labels(run_cli, tiny_model_directory, tmp_path):
    """Each label is the tiny model's own answer, so a fitted confidence must be high."""
    images = [tmp_path / f"{index}.png" for index in range(64)]
    for index, path in enumerate(images):
        Image.open(COFFEE).crop((8 * index, 0, 8 * index + 32, 32)).save(path)
    pipe = Pipeline(tiny_model_directory, "plain", dtype="float32")
    answers = pipe.ask_many([(path, "What?") for path in images], max_new_tokens=4)
    rows = [{"image": path.name, "question": "What?", "answer": answer.text} for path, answer in zip(images, answers)]
    arguments = ["MODEL", "--method plain --max-new-tokens 4 --out", tmp_path / "run"]

    code, output, errors = run_cli("calibrate", write_jsonl(tmp_path / "all.jsonl", rows), *arguments)
    assert not code, errors
    before, after = (float(re.search(rf"{row} *\| *([\d.]+)", output)[1]) for row in ("before", "after"))
    assert after < before / 3
    fitted = pipe.ask(images[0], "What?", method=tmp_path / "run" / "method.toml", max_new_tokens=4)
    assert fitted.confidence > 0.7 > 0.3 > answers[0].confidence

    code, _, errors = run_cli("calibrate", write_jsonl(tmp_path / "few.jsonl", rows[:9]), *arguments)
    assert code == 2 and "add questions on more images" in errors
