"""The built-in augmentations."""

import hashlib
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from counterview import CounterviewError, register_augmentation
from counterview.augmentations import AUGMENTATIONS
from helpers.common import COFFEE

MEAN = torch.tensor([0.48145466, 0.4578275, 0.40821073]).view(3, 1, 1)
STD = torch.tensor([0.26862954, 0.26130258, 0.27577711]).view(3, 1, 1)
SEED = 7
IMAGE = torch.rand(3, 50, 80, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(3, 50, 80, generator=torch.Generator().manual_seed(SEED))
PAPER_BETAS = torch.linspace(-6, 6, 1000).sigmoid() * (5e-3 - 1e-5) + 1e-5


def add_reference_noise(image, step, betas=PAPER_BETAS):
    """DDPM's closed-form forward process."""
    alpha_bar = (1 - betas).cumprod(0)[step]
    return alpha_bar.sqrt() * image + (1 - alpha_bar).sqrt() * NOISE


@pytest.mark.parametrize("name", list(AUGMENTATIONS))
@settings(max_examples=12)
@given(height=st.integers(1, 40), width=st.integers(1, 40), seed=st.integers(0, 2**62))
def test_output_is_valid_and_deterministic_without_side_effects(name, device, height, width, seed):
    image = torch.rand(3, height, width, generator=torch.Generator().manual_seed(seed)).to(device)
    original, rng_state = image.clone(), torch.get_rng_state()
    function = AUGMENTATIONS[name].bind_heatmap(None).function
    view, repeated_view = (function(image, torch.Generator(device).manual_seed(seed)) for _ in range(2))
    assert view.shape == image.shape or (AUGMENTATIONS[name].full_size and len(view) == 3 and view.numel())
    assert view.device == image.device
    assert -1e-6 <= view.min() <= view.max() <= 1 + 1e-6
    assert torch.equal(view, repeated_view)
    assert torch.equal(image, original)
    assert torch.equal(rng_state, torch.get_rng_state())


REFERENCE_VIEWS = {
    "horizontal-flip": IMAGE.flip(2),
    "vertical-flip": IMAGE.flip(1),
    "color-inversion": 1 - IMAGE,
    "black": 0 * IMAGE,
    "gaussian-noise": IMAGE + 0.2 * NOISE,
    "noise": add_reference_noise((IMAGE - MEAN) / STD, 500) * STD + MEAN,
    "heavy-noise-500": add_reference_noise(IMAGE, 500),
    "heavy-noise-400": add_reference_noise(IMAGE, 400),
    "left-half": IMAGE[:, :, :40],
    "lower-half": IMAGE[:, 25:],
    "upper-right": IMAGE[:, :30, 32:],
}


@pytest.mark.parametrize("name", REFERENCE_VIEWS)
def test_view_is_bit_identical_to_the_reference(name):
    assert torch.equal(AUGMENTATIONS[name](IMAGE, SEED), REFERENCE_VIEWS[name].clamp(0, 1))


def test_reference_schedule_has_the_expected_signal_level():
    assert (1 - PAPER_BETAS).cumprod(0)[500] == pytest.approx(0.7448, abs=1e-4)


@pytest.mark.parametrize(
    ("params", "betas"),
    [
        ({"step": 999}, PAPER_BETAS),
        ({"step": 9, "beta_schedule": "linear", "beta_start": 1e-4, "beta_end": 0.2}, torch.linspace(1e-4, 0.2, 1000)),
        ({"step": 1500, "beta_schedule": "linear", "num_train_timesteps": 2000}, torch.linspace(1e-5, 5e-3, 2000)),
        ({"step": 1, "trained_betas": [0.1, 0.2, 0.3]}, torch.tensor([0.1, 0.2, 0.3])),
    ],
)
def test_params_configure_the_noise_schedule(params, betas):
    expected = add_reference_noise(IMAGE, params["step"], betas).clamp(0, 1)
    torch.testing.assert_close(AUGMENTATIONS["heavy-noise-500"](IMAGE, SEED, **params), expected)


def test_zero_terminal_snr_leaves_only_noise():
    view = AUGMENTATIONS["heavy-noise-400"](IMAGE, SEED, rescale_betas_zero_snr=True, step=999)
    torch.testing.assert_close(view, NOISE.clamp(0, 1))


@pytest.mark.parametrize("beta_schedule", ["linear", "scaled_linear", "squaredcos_cap_v2", "laplace"])
def test_method_params_select_the_beta_schedule(beta_schedule, make_pipeline):
    pipeline = make_pipeline("vcd")
    default_view, configured_view = (
        pipeline.ask(COFFEE, "What?", method=method, max_new_tokens=1).rounds[1].image
        for method in ("vcd", {"base": "vcd", "params": {"noise": {"beta_schedule": beta_schedule}}})
    )
    assert configured_view != default_view


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"step": 1000}, "step: must be at most 999"),
        ({"num_train_timesteps": 100}, "step: must be at most 99 .*not 500"),
        ({"trained_betas": [0.1, 0.2], "step": 2}, "step: must be at most 1 "),
        ({"beta_schedule": "cubic"}, "beta_schedule: .*'sigmoid'"),
        ({"beta_end": 1}, "beta_end"),
    ],
)
def test_invalid_noise_params_are_rejected_before_a_query(params, message, make_pipeline):
    with pytest.raises(CounterviewError, match=message):
        make_pipeline({"base": "vcd", "params": {"noise": params}})


def test_random_mask_fills_one_square_with_the_mean_color():
    view = AUGMENTATIONS["random-mask"](IMAGE, SEED)
    is_masked = (view != IMAGE).any(0)
    assert is_masked.sum() == 25 * 25
    assert torch.equal(view[:, is_masked], MEAN[..., 0].expand(3, 625))


def test_random_crop_spans_the_expected_columns():
    columns = AUGMENTATIONS["random-crop"](torch.arange(80).expand(3, 50, 80) / 80, SEED) * 80
    assert columns.max() - columns.min() == pytest.approx(19, abs=0.01)


def test_views_use_the_model_resolution_and_crops_the_original_resolution(make_pipeline):
    method = {"support": ["upper-left"], "contrast": ["noise", "color-inversion"], "score": "sci"}
    rounds = make_pipeline(method).ask(Image.new("RGB", (600, 200), "black"), "What?", max_new_tokens=1).rounds
    assert [round_.image.size for round_ in rounds] == [(600, 200), (360, 120), (64, 32), (64, 32)]
    assert rounds[-1].image.getextrema() == ((255, 255),) * 3  # white is not rescaled twice


def test_fully_masked_tile_is_decoded(make_pipeline):
    method = {"contrast": ["random-mask"], "score": "vcd", "params": {"random-mask": {"ratio": 1}}}
    answer = make_pipeline(method).ask(Image.open(COFFEE).resize((64, 64)), "What?", max_new_tokens=2)
    assert len(answer.rounds[1].image.getcolors()) == 1
    assert answer.steps[0].candidates[0].contrast is not None


def test_registration_order_and_prompt_text_match_release_0_3():
    """Selector prompts, `random` choices and the pool in `run.json` depend on both."""
    entries = [AUGMENTATIONS[name] for name in AUGMENTATIONS if name != "question-crop"]
    pool = [entry.name for entry in entries if entry.defeats]
    assert pool == ["random-crop", "random-mask", "horizontal-flip", "vertical-flip", "color-inversion", "noise"]
    text = repr([(entry.name, entry.description, entry.defeats, entry.examples) for entry in entries])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "91e35808c1910e63"


def test_only_user_augmentations_are_plugins():
    register_augmentation("alias")(AUGMENTATIONS["black"].function)
    assert [name for name in AUGMENTATIONS if AUGMENTATIONS[name].is_plugin] == ["alias"]


@pytest.mark.parametrize(("description", "expected"), [(None, "From the docstring."), ("Explicit.", "Explicit.")])
def test_description_defaults_to_the_first_docstring_line(description, expected):
    @register_augmentation("identity", description=description)
    def return_image(image, generator):
        """From the docstring.

        Further detail.
        """
        return image

    assert AUGMENTATIONS["identity"].description == expected


@pytest.mark.slow
def test_libraries_load_on_use_from_concurrent_threads():
    code = """
import sys, threading, torch
from concurrent.futures import ThreadPoolExecutor
from counterview.augmentations import AUGMENTATIONS

print({"diffusers", "kornia"} & {*sys.modules})
names = ["noise", "heavy-noise-400", "heavy-noise-500", "random-crop", "horizontal-flip", "color-inversion"]
barrier = threading.Barrier(len(names))

def apply(name):
    barrier.wait()
    return AUGMENTATIONS[name](torch.rand(3, 8, 8), 0)

print(len(list(ThreadPoolExecutor(len(names)).map(apply, names))))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n6\n"
