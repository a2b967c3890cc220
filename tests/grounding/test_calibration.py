"""Estimating and caching a model's calibration, and heatmaps."""

import json
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterview import CounterviewError, Pipeline
from counterview.core.grounding_config import GroundingConfig
from counterview.engine.coroutines import gather_results
from counterview.engine.task import Task
from counterview.grounding.calibration import calibrator, head_regression
from counterview.grounding.calibration.schema import ModelCalibration
from counterview.grounding.calibration.store import CalibrationStore
from counterview.grounding.calibration.synthetic_data import IMAGE_SIZE, make_synthetic_image
from counterview.grounding.heatmap import Heatmap
from counterview.models.types import ImageAttention
from helpers import tiny_models
from helpers.common import COFFEE, ROOT
from helpers.fake_prober import LOCALIZING_ROW, TOKEN_BOXES, FakeProber

CONFIG = GroundingConfig()


def calibrate(pipe):
    return pipe.engine.run(CalibrationStore(pipe.backend).get_grounder(CONFIG))


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("COUNTERVIEW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fits"


def test_calibration_finds_the_localizing_head(make_pipeline, monkeypatch):
    FakeProber(monkeypatch)
    grounder, planted_index = calibrate(make_pipeline()), 3 * LOCALIZING_ROW[0] + LOCALIZING_ROW[1]
    calibration = grounder.calibration
    assert calibration.localization_heads[0] == planted_index == torch.tensor(calibration.head_weights).argmax()
    assert (calibration.absent_margin, calibration.present_margin, calibration.position.baseline) == (-7, 6, 0.5)
    assert grounder.improves_position and grounder.improves_presence


def test_an_accurate_model_gains_nothing_and_takes_no_crop(make_pipeline, monkeypatch):
    prober = FakeProber(monkeypatch, is_accurate=True)
    grounder = calibrate(make_pipeline())
    assert (grounder.calibration.position.baseline, grounder.calibration.presence.baseline) == (1, 1)
    assert grounder.has_heatmaps and not grounder.improves_position and not grounder.improves_presence
    assert len(prober.probe_counts) == calibrator.IMAGE_COUNT


def test_random_attention_gives_no_heatmaps(make_pipeline, monkeypatch):
    FakeProber(monkeypatch, localizes=False)
    grounder = calibrate(make_pipeline())
    assert grounder.detects_presence and not grounder.has_heatmaps and not grounder.improves_position


def test_a_random_model_is_not_checked_and_says_so(make_pipeline):
    pipe, question = make_pipeline({"checks": ["position"]}), "Is the spoon left of the cup?"
    answer = pipe.ask(COFFEE, question, max_new_tokens=4)
    assert answer.token_ids == pipe.ask(COFFEE, question, max_new_tokens=4, method="plain").token_ids
    assert "no usable heatmaps" in answer.explanation and not answer.checks
    with pytest.raises(CounterviewError, match="no usable heatmaps"):
        pipe.locate(COFFEE, "cup")


def test_a_calibration_is_computed_once(make_pipeline, monkeypatch, cache_directory):
    prober, pipe = FakeProber(monkeypatch), make_pipeline()
    store = CalibrationStore(pipe.backend)
    first, second = (g.calibration for g in pipe.engine.run(gather_results(store.get_grounder(CONFIG) for _ in "12")))
    probe_count = prober.probe_counts.total()
    assert first is second and calibrate(make_pipeline()).calibration == first
    assert prober.probe_counts.total() == probe_count
    [file] = cache_directory.iterdir()
    for damaged in ("{", first.model_dump_json().replace('"format":1', '"format":9'), '{"pointers": [3]}'):
        file.write_text(damaged)
        prober.probe_counts.clear()
        assert calibrate(make_pipeline()).calibration.localization_heads[0] == first.localization_heads[0]
        assert prober.probe_counts.total() == probe_count
        assert ModelCalibration.model_validate_json(file.read_text()).head_weights


def test_a_calibration_file_of_release_0_3_is_read_and_written_unchanged():
    for file in (ROOT / "counterview/grounding/calibration/pretrained").iterdir():
        stored = json.loads(file.read_text())
        assert ModelCalibration.model_validate(stored).model_dump(mode="json") == stored


def test_calibration_continues_when_its_first_caller_leaves(make_pipeline, monkeypatch):
    FakeProber(monkeypatch)
    pipe = make_pipeline()
    store = CalibrationStore(pipe.backend)
    tasks = [Task(store.get_grounder(CONFIG)) for _ in range(2)]
    leaving, staying = map(pipe.engine.iter_steps, tasks)
    for steps in (leaving, staying, leaving):
        next(steps)
    leaving.close()
    list(staying)
    assert tasks[1].get_result().has_heatmaps and not tasks[0].is_done


def test_other_queries_run_during_the_regression(make_pipeline, monkeypatch):
    FakeProber(monkeypatch)
    pipe, answers, fit_heads = make_pipeline("plain"), [], calibrator.fit_heads

    def fit_after_a_query(samples):
        query = threading.Thread(target=lambda: answers.append(pipe.ask(COFFEE, "Why?", max_new_tokens=2)))
        query.start()
        query.join(30)
        return fit_heads(samples)

    monkeypatch.setattr(calibrator, "fit_heads", fit_after_a_query)
    assert calibrate(pipe).has_heatmaps and len(answers) == 3


def test_a_large_models_attention_is_subsampled_to_a_byte_limit():
    weights, boxes = torch.rand(28 * 28, 3, 13 * 256), TOKEN_BOXES.repeat(13, 1)  # InternVL3-8B on 13 tiles
    attention = ImageAttention(torch.empty(0), (), weights, torch.zeros(len(boxes)), boxes)
    sample = head_regression.AttentionSample.from_attention(attention, (0, 0, 0.5, 0.5))
    assert sample.log_attention.untyped_storage().nbytes() <= head_regression.MAX_SAMPLE_BYTES
    assert float(sample.coverage.mean()) == pytest.approx(0.25, abs=0.08)


def test_a_center_crop_hides_no_pasted_object(device, monkeypatch, cache_directory):
    model, processor = tiny_models.get_shared_model("llava", device)
    pipe = Pipeline(model, "plain", processor=processor)
    visible_box = pipe.backend.get_visible_box(IMAGE_SIZE)
    assert visible_box == pytest.approx((0.125, 0, 0.875, 1), abs=0.01)
    for scene in (make_synthetic_image(seed, visible_box) for seed in range(calibrator.IMAGE_COUNT)):
        assert all(left >= 0.12 and right <= 0.88 for left, _, right, _ in scene.boxes.values())
    FakeProber(monkeypatch, visible_box=visible_box)
    calibration = calibrate(pipe).calibration
    [file] = cache_directory.iterdir()
    assert calibration.head_weights and ModelCalibration.model_validate_json(file.read_text()) == calibration


def test_an_object_that_no_token_covers_is_left_out_of_the_regression():
    attention = ImageAttention(torch.empty(0), (), torch.rand(2, 3, 256), torch.zeros(256), TOKEN_BOXES / 2)
    hidden, visible = (head_regression.AttentionSample.from_attention(attention, (x, 0, x + 0.2, 1)) for x in (0.7, 0))
    assert head_regression.fit_heads([hidden, visible]) == head_regression.fit_heads([visible])


def test_an_unwritable_cache_only_costs_time(make_pipeline, monkeypatch, cache_directory):
    FakeProber(monkeypatch)
    cache_directory.parent.write_text("a file in place of the directory")
    assert calibrate(make_pipeline()).has_heatmaps


def test_the_fingerprint_depends_on_weights_and_tiling(tiny_model_directory):
    def compute_fingerprint(model=tiny_model_directory, **options):
        return Pipeline(model, "plain", **options).backend.compute_fingerprint()

    model, processor = tiny_models.build_model("idefics3")
    expected = compute_fingerprint(model, processor=processor)
    assert compute_fingerprint(dtype="float32") == compute_fingerprint(dtype="bfloat16") == expected
    assert compute_fingerprint(processor_kwargs={"do_image_splitting": False}) != expected
    for weight in model.parameters():
        weight.data += 0.01
    assert compute_fingerprint(model, processor=processor) != expected


def test_clear_caches_drops_the_calibration_and_the_selectors_classifier(monkeypatch, cache_directory):
    FakeProber(monkeypatch).add_scene(COFFEE, {})
    model, processor = tiny_models.build_model("idefics3")
    pipe = Pipeline(model, processor=processor)
    for version in (1, 2):
        pipe.select("Is there a cup?")
        pipe.locate(COFFEE, "cup")
        assert [len(list((cache_directory.parent / name).iterdir())) for name in ("fits", "likeness")] == [version] * 2
        for weight in model.parameters():
            weight.data *= 1.5
        Pipeline(pipe).clear_caches()


def test_synthetic_images_are_reproducible_and_their_objects_disjoint():
    for seed in range(calibrator.IMAGE_COUNT):
        scene = make_synthetic_image(seed)
        assert (
            scene == make_synthetic_image(seed) and len(scene.boxes) >= 3 and not scene.boxes.keys() & {*scene.absent}
        )
        coverage = torch.zeros(200, 200)
        for left, top, right, bottom in (torch.tensor(box).mul(200).int() for box in scene.boxes.values()):
            coverage[top:bottom, left:right] += 1
        assert coverage.max() == 1


def test_the_regression_ends_where_autograd_finds_no_gradient():
    generator = torch.Generator().manual_seed(0)
    features = 3 * torch.randn(9, 5, 12, generator=generator)
    targets = torch.rand(9, 12, generator=generator).mul(9).softmax(1)
    with torch.inference_mode():
        solution = head_regression.fit_softmax_regression(features, targets)
    weights = solution.clone().requires_grad_()
    penalty = head_regression.RIDGE_PENALTY * weights.square().sum()
    (torch.nn.functional.cross_entropy(weights @ features, targets) + penalty).backward()
    assert weights.grad.abs().max() < 1e-3 < weights.abs().max()


@given(left=st.floats(0, 0.5), top=st.floats(0, 0.5), width=st.floats(0.1, 0.5), height=st.floats(0.1, 0.5))
def test_a_uniform_box_has_its_center_and_extent(left, top, width, height):
    heatmap = Heatmap.from_token_weights(torch.tensor([0.3]), torch.tensor([[left, top, left + width, top + height]]))
    assert heatmap.center == pytest.approx((left + width / 2, top + height / 2), abs=0.005)
    inner = left + width / 10, top + height / 10, left + 0.9 * width, top + 0.9 * height
    assert heatmap.get_box(0.1) == pytest.approx(inner, abs=0.005)
    assert heatmap.get_mass_beyond("right", left + width / 4) == pytest.approx(0.75, abs=0.01)
    assert heatmap.get_mass_beyond("upper", top + height / 4) == pytest.approx(0.25, abs=0.01)
