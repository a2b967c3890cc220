"""Crops and masks of fixed regions, for support rounds.

A crop is cut from the full-resolution image, and the processor enlarges it. A mask preserves sizes and shapes.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor

from counterview.augmentations.registry import register_augmentation

MASK_VALUE = 0.5

SideFraction = Annotated[float, Field(gt=0, le=1)]


def _register_crop(name: str, default_fraction: float) -> None:
    description = f"Zooms in on the {name.replace('-', ' ')}."

    @register_augmentation(name, description=description, full_size=True, is_plugin=False)
    def crop_region(image: Tensor, generator: Generator, share: SideFraction = default_fraction) -> Tensor:
        return image[_get_region_slices(image, name.split("-"), share)]


def _register_mask(edge: str) -> None:
    # The default is below 0.5, so that an object at the center is on neither side.
    @register_augmentation(f"{edge}-only", description=f"Hides all but the {edge} side.", is_plugin=False)
    def mask_outside_region(image: Tensor, generator: Generator, share: SideFraction = 0.42) -> Tensor:
        view, region = torch.full_like(image, MASK_VALUE), _get_region_slices(image, [edge], share)
        view[region] = image[region]
        return view


def _get_region_slices(image: Tensor, edges: list[str], fraction: float) -> tuple[slice, slice, slice]:
    """Index the region that lies within `fraction` of the side length from each of `edges`."""
    height, width = (max(1, round(length * fraction)) for length in image.shape[1:])
    rows = slice(height) if "upper" in edges else slice(-height if "lower" in edges else None, None)
    columns = slice(width) if "left" in edges else slice(-width if "right" in edges else None, None)
    return slice(None), rows, columns


for _vertical_edge in ("upper", "lower"):
    _register_crop(f"{_vertical_edge}-half", 0.5)
for _horizontal_edge in ("left", "right"):
    _register_crop(f"{_horizontal_edge}-half", 0.5)
    for _vertical_edge in ("upper", "lower"):
        _register_crop(f"{_vertical_edge}-{_horizontal_edge}", 0.6)
for _edge in ("upper", "lower", "left", "right"):
    _register_mask(_edge)
