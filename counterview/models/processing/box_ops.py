"""Arithmetic on image sizes in pixels and on boxes in normalized image coordinates."""

import torch
from torch import Tensor

type Size = tuple[int, int]  # width, height
type Box = tuple[float, float, float, float]  # left, top, right, bottom

FULL_BOX: Box = (0, 0, 1, 1)
EMPTY_BOX = torch.zeros(1, 4)  # for a token that covers no pixels, such as a row separator


def make_grid(column_count: int, row_count: int, box: Box = FULL_BOX) -> Tensor:
    """Split `box` into cells in row-major order: (cells, 4)."""
    x, y = torch.linspace(box[0], box[2], column_count + 1), torch.linspace(box[1], box[3], row_count + 1)
    return torch.cat([torch.cartesian_prod(y[:-1], x[:-1]).flip(1), torch.cartesian_prod(y[1:], x[1:]).flip(1)], 1)


def make_tiled_grid(column_count: int, row_count: int, cells_per_side: int, box: Box = FULL_BOX) -> Tensor:
    """Split `box` into tiles and each tile into a square grid, in tile-major order: (cells, 4)."""
    tiles = make_grid(column_count, row_count, box).tolist()
    return torch.cat([make_grid(cells_per_side, cells_per_side, tile) for tile in tiles])


def make_centered_box(window_size: tuple[float, float], image_size: tuple[float, float]) -> Box:
    """Return the box of a window centered on an image. Coordinates outside [0, 1] are padding."""
    half_width, half_height = window_size[0] / image_size[0] / 2, window_size[1] / image_size[1] / 2
    return 0.5 - half_width, 0.5 - half_height, 0.5 + half_width, 0.5 + half_height


def scale_size(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def fit_size(size: Size, max_size: Size) -> Size:
    """Scale `size` to fit `max_size`, preserving its aspect ratio."""
    return scale_size(size, min(max_size[0] / size[0], max_size[1] / size[1]))
