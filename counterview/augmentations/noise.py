"""Augmentations that degrade the whole image: DDPM forward noise, Gaussian noise and a black image."""

import threading
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field, ValidationInfo
from torch import Generator, Tensor

from counterview.augmentations.few_shot_examples import EXAMPLES
from counterview.augmentations.registry import register_augmentation
from counterview.augmentations.transforms import CLIP_MEAN, CLIP_STD

_import_lock = threading.Lock()  # diffusers replaces its own module object while it is being imported


def _validate_step(step: int, info: ValidationInfo) -> int:
    """`step` must be the last parameter, so that `info.data` holds the schedule."""
    step_count = len(info.data.get("trained_betas") or ()) or info.data.get("num_train_timesteps")
    if step_count and step >= step_count:
        raise ValueError(f"must be at most {step_count - 1} in a schedule of {step_count} timesteps, not {step}")
    return step


Beta = Annotated[float, Field(gt=0, lt=1)]
BetaSchedule = Literal["linear", "scaled_linear", "squaredcos_cap_v2", "laplace", "sigmoid"]
Timestep = Annotated[int, Field(ge=0, validate_default=True), AfterValidator(_validate_step)]


def _register_forward_noise(name: str, default_step: int, normalize: bool, **registration: Any) -> None:
    """The keyword parameters are those of `DDPMScheduler` that affect `add_noise`, with the papers' defaults."""

    @register_augmentation(name, is_plugin=False, **registration)
    def add_forward_noise(
        image: Tensor,
        generator: Generator,
        beta_schedule: BetaSchedule = "sigmoid",
        beta_start: Beta = 1e-5,
        beta_end: Beta = 5e-3,
        num_train_timesteps: Annotated[int, Field(ge=2, le=100_000)] = 1000,
        trained_betas: Annotated[tuple[Beta, ...], Field(min_length=2)] | None = None,
        rescale_betas_zero_snr: bool = False,
        step: Timestep = default_step,
    ) -> Tensor:
        with _import_lock:
            from diffusers import DDPMScheduler

        scheduler = DDPMScheduler(
            beta_schedule=beta_schedule,
            beta_start=beta_start,
            beta_end=beta_end,
            num_train_timesteps=num_train_timesteps,
            trained_betas=trained_betas,
            rescale_betas_zero_snr=rescale_betas_zero_snr,
        )
        noise, timesteps = _sample_normal(image, generator), torch.tensor([step])
        if not normalize:
            return scheduler.add_noise(image, noise, timesteps).clamp(0, 1)
        mean, std = image.new_tensor([CLIP_MEAN, CLIP_STD]).view(2, 3, 1, 1)
        return (scheduler.add_noise((image - mean) / std, noise, timesteps) * std + mean).clamp(0, 1)


_register_forward_noise(
    "noise",
    default_step=500,
    normalize=True,
    description="Covers the image in grain.",
    defeats="fine detail, texture and small text",
    examples=EXAMPLES["detail"],
)
_register_forward_noise(
    "heavy-noise-500",
    default_step=500,
    normalize=False,
    description="Diffusion noise on the raw pixels, about four times as strong as `noise`.",
)
_register_forward_noise(
    "heavy-noise-400", default_step=400, normalize=False, description="The same, at an earlier step."
)


@register_augmentation("gaussian-noise", description="Adds Gaussian noise.", is_plugin=False)
def add_gaussian_noise(image: Tensor, generator: Generator, sigma: Annotated[float, Field(ge=0)] = 0.2) -> Tensor:
    return (image + sigma * _sample_normal(image, generator)).clamp(0, 1)


@register_augmentation("black", description="Shows nothing.", is_plugin=False)
def fill_black(image: Tensor, generator: Generator) -> Tensor:
    return torch.zeros_like(image)


def _sample_normal(image: Tensor, generator: Generator) -> Tensor:
    return torch.randn(image.shape, generator=generator, device=image.device)
