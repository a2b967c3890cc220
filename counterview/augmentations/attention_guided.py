"""Crops and masks that follow an attention heatmap."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from counterview.augmentations.regions import MASK_VALUE, SideFraction
from counterview.augmentations.registry import register_augmentation

DEFAULT_CROP_FRACTION = 0.4
GRID_SIZE = 64  # cells per side, for placing a window


@register_augmentation(
    "aimed-zoom", description="Zooms in on the thing asked about.", aimed=True, full_size=True, is_plugin=False
)
def crop_peak(
    image: Tensor, generator: Generator, heatmap: Tensor, share: SideFraction = DEFAULT_CROP_FRACTION
) -> Tensor:
    left, top, right, bottom = get_peak_window(heatmap, share)
    return image[:, top:bottom, left:right]


@register_augmentation("aimed-mask", description="Hides the thing asked about under grey.", aimed=True, is_plugin=False)
def mask_peak(image: Tensor, generator: Generator, heatmap: Tensor, share: SideFraction = 0.5) -> Tensor:
    left, top, right, bottom = get_peak_window(heatmap, share)
    view = image.clone()
    view[:, top:bottom, left:right] = MASK_VALUE
    return view


@register_augmentation(
    "question-crop",
    description="Crops to the region that the question attends to.",
    aimed="question",
    full_size=True,
    is_plugin=False,
)
def crop_densest_window(image: Tensor, generator: Generator, heatmap: Tensor, share: SideFraction = 0.55) -> Tensor:
    if heatmap.min() > 0.999:  # the model has no usable attention
        return image
    # Squaring favors a sharp peak, and the bias breaks ties toward the center.
    cells = adaptive_avg_pool2d(heatmap[None].cpu(), GRID_SIZE).square()
    masses = avg_pool2d(cells, max(1, round(GRID_SIZE * share)), stride=1)[0]
    offsets = torch.linspace(-1, 1, len(masses)).square()
    index = int((masses * (1 - 1e-3 * (offsets[:, None] + offsets))).argmax())
    (top, bottom), (left, right) = (
        _get_centered_interval(start / GRID_SIZE + share / 2, share, length)
        for start, length in zip(divmod(index, len(masses)), heatmap.shape)
    )
    return image[:, top:bottom, left:right]


def get_peak_window(heatmap: Tensor, share: float, size: tuple[int, int] | None = None) -> tuple[int, int, int, int]:
    """Return the pixel box (left, top, right, bottom) around the heatmap's peak that spans a fraction of each side.

    `size` is the image's width and height, and defaults to the heatmap's.
    """
    row_count, column_count = heatmap.shape
    row, column = (heatmap >= 0.99 * heatmap.max()).nonzero().median(0).values.tolist()  # the peak may be a plateau
    width, height = size or (column_count, row_count)
    left, right = _get_centered_interval((column + 0.5) / column_count, share, width)
    top, bottom = _get_centered_interval((row + 0.5) / row_count, share, height)
    return left, top, right, bottom


def _get_centered_interval(center: float, fraction: float, length: int) -> tuple[int, int]:
    window_length = max(1, round(length * fraction))
    start = min(max(0, round(center * length - window_length / 2)), length - window_length)
    return start, start + window_length
