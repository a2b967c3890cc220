"""A probability distribution over an image. Coordinates are normalized, with the origin at the top left."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from counterview.engine.backend import NormalizedBox

GRID_SIZE = 96
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "upper": (1, -1), "lower": (1, 1)}  # axis and sign

_CELL_EDGES = torch.linspace(0, 1, GRID_SIZE + 1)


@dataclass(frozen=True, eq=False)
class Heatmap:
    cells: Tensor  # (rows, columns), summing to 1

    @classmethod
    def from_token_weights(cls, weights: Tensor, boxes: Tensor) -> Self:
        """Spread each token's weight evenly over its box. Shapes are (tokens,) and (tokens, 4); boxes may overlap."""
        columns, rows = (
            compute_overlap(boxes[:, [axis]], boxes[:, [axis + 2]], _CELL_EDGES[:-1], _CELL_EDGES[1:])
            for axis in (0, 1)
        )
        cells = (rows * weights[:, None]).T @ columns
        return cls(cells / cells.sum())

    @property
    def center(self) -> tuple[float, float]:
        """The median on each axis, which outliers move less than the mean."""
        return self._get_quantile(0, 0.5), self._get_quantile(1, 0.5)

    def describe_position(self) -> str:
        x, y = self.center
        return f"{x:.0%} from the left and {y:.0%} from the top"

    def get_box(self, tail_mass: float) -> NormalizedBox:
        """Return the box that leaves `tail_mass` beyond each of its edges."""
        left, top, right, bottom = (self._get_quantile(axis, q) for q in (tail_mass, 1 - tail_mass) for axis in (0, 1))
        return left, top, right, bottom

    def raise_to_power(self, exponent: float) -> "Heatmap":
        cells = self.cells**exponent
        return Heatmap(cells / cells.sum())

    def get_mass_beyond(self, direction: str, coordinate: float) -> float:
        axis, sign = DIRECTIONS[direction]
        mass_before = float(np.interp(coordinate, _CELL_EDGES, self._get_cumulative_mass(axis)))
        return mass_before if sign < 0 else 1 - mass_before

    def get_intersection(self, other: "Heatmap") -> float:
        return float(torch.minimum(self.cells, other.cells).sum())

    def _get_cumulative_mass(self, axis: int) -> Tensor:
        return torch.cat([torch.zeros(1), self.cells.sum(axis).cumsum(0)])

    def _get_quantile(self, axis: int, quantile: float) -> float:
        return float(np.interp(quantile, self._get_cumulative_mass(axis), _CELL_EDGES))


def compute_overlap(start: Tensor, end: Tensor, other_start: Tensor | float, other_end: Tensor | float) -> Tensor:
    """Return the fraction of each interval that lies within the other interval."""
    return (end.clamp(max=other_end) - start.clamp(min=other_start)).clamp(min=0) / (end - start)
