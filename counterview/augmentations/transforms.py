"""Random crop and mask, flips and color inversion.

Kornia is slow to import, so it loads on use. Import only the top-level package: two threads that import different
submodules at once can deadlock on their circular imports.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor

from counterview.augmentations.few_shot_examples import EXAMPLES
from counterview.augmentations.registry import register_augmentation

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

SideRatio = Annotated[float, Field(ge=1)]  # the image's shorter side divided by the square's side


@register_augmentation(
    "random-crop",
    description="Keeps one small square and enlarges it.",
    defeats="the whole scene, and things at its edge",
    examples=EXAMPLES["scene"],
    is_plugin=False,
)
def crop_random_square(image: Tensor, generator: Generator, ratio: SideRatio = 2.5) -> Tensor:
    import kornia

    return kornia.geometry.transform.resize(image[_sample_square(image, generator, ratio)], image.shape[1:])


@register_augmentation(
    "random-mask",
    description="Hides one square under grey.",
    defeats="what is present, and how many",
    examples=EXAMPLES["presence"],
    is_plugin=False,
)
def mask_random_square(image: Tensor, generator: Generator, ratio: SideRatio = 2.0) -> Tensor:
    view = image.clone()
    view[_sample_square(image, generator, ratio)] = image.new_tensor(CLIP_MEAN).view(3, 1, 1)
    return view


@register_augmentation(
    "horizontal-flip",
    description="Mirrors the image from side to side.",
    defeats="left and right",
    examples=EXAMPLES["horizontal"],
    is_plugin=False,
)
def flip_horizontally(image: Tensor, generator: Generator) -> Tensor:
    import kornia

    return kornia.geometry.transform.hflip(image)


@register_augmentation(
    "vertical-flip",
    description="Turns the image upside down.",
    defeats="above and below",
    examples=EXAMPLES["vertical"],
    is_plugin=False,
)
def flip_vertically(image: Tensor, generator: Generator) -> Tensor:
    import kornia

    return kornia.geometry.transform.vflip(image)


@register_augmentation(
    "color-inversion",
    description="Replaces every colour with its opposite.",
    defeats="colour",
    examples=EXAMPLES["color"],
    is_plugin=False,
)
def invert_colors(image: Tensor, generator: Generator) -> Tensor:
    import kornia

    return kornia.enhance.invert(image, image.new_tensor(1.0))


def _sample_square(image: Tensor, generator: Generator, ratio: float) -> tuple[slice, slice, slice]:
    side = max(1, int(min(image.shape[1:]) / ratio))
    top, left = (
        int(torch.randint(length - side + 1, (), generator=generator, device=image.device))
        for length in image.shape[1:]
    )
    return slice(None), slice(top, top + side), slice(left, left + side)
