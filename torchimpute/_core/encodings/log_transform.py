"""A log scale for columns that span decades: y = log((x − shift) / unit).

`shift` and `unit` move with the column's own offset and unit, so y depends on neither.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ..constants import NINETY
from ..parts import Form, Part

LARGEST = 1e300


@dataclass(frozen=True, eq=False)
class LogTransform(Part):
    name = "log"

    columns: Annotated[Tensor, Form("logged", below="inputs")]  # the others pass through
    shift: Annotated[Tensor, Form("logged")]
    unit: Annotated[Tensor, Form("logged")]
    # 1 fills with the mean of x, and 0 with its geometric mean.
    mean_share: Annotated[Tensor, Form("logged")]
    knee: float = 1e-4  # in units above the shift
    widest: float = 1.0  # the cap on y's variance in that mean, or the far tail would dominate it

    def forward(self, x: Tensor) -> Tensor:
        """x on the log scale, as float64; (..., columns). NaN and ±inf stay as they are.

        Under the knee the curve is mirrored, so that it is finite, smooth and rising everywhere.
        """
        x = x.double()
        part = x[..., self.columns]
        finite = part.isfinite()
        knee = self.knee * self.unit
        over = ((part.where(finite, 0.0) - self.shift) / knee - 1).clamp(-LARGEST, LARGEST)
        sign = 1 - 2.0 * (over < 0)
        y = sign * (sign * over).log1p() + (knee / self.unit).log()
        return x.index_copy(-1, self.columns, y.where(finite, part))

    def backward(self, y: Tensor) -> Tensor:
        """The exact inverse of `forward`, which can go below the shift."""
        above = (y[..., self.columns] - math.log(self.knee)).clamp(-500, 500)
        sign = 1 - 2.0 * (above < 0)
        part = self.shift + self.knee * self.unit * (1 + sign * (sign * above).expm1())
        return y.index_copy(-1, self.columns, part)

    def inverse(self, y: Tensor) -> Tensor:
        """The way back for fills and draws, which is always above the shift; (..., columns)."""
        part = self.shift + self.unit * y[..., self.columns].clamp(-500, 500).exp()
        return y.index_copy(-1, self.columns, part.clamp_max(LARGEST))

    def fill(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The fill for y ~ N(mean, variance), in the user's units; (..., columns)."""
        return self.inverse(mean.index_add(-1, self.columns, self._lift(variance)))

    def std(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The `std` of that fill: the half-width that holds 90% of x, over 1.645.

        The log-normal's own deviation would be far wider, for the sake of its far tail.
        """
        deviation = variance.sqrt()
        spread = deviation[..., self.columns].clamp(1e-9, 50)
        centre = self._lift(variance).exp()
        upper = torch.full_like(spread, NINETY)  # the interval's upper end, in deviations of y
        for _ in range(6):
            lower = (2 * centre - (upper * spread).exp()).clamp_min(1e-300).log() / spread
            upper = (upper + ndtri((0.9 + ndtr(lower)).clamp_max(0.999))) / 2
        size = self.unit * mean[..., self.columns].clamp(-500, 500).exp()
        half_width = size * ((upper * spread).exp() - centre)
        return deviation.index_copy(-1, self.columns, half_width.clamp_max(LARGEST) / NINETY)

    def _lift(self, variance: Tensor) -> Tensor:
        """log E[exp(y)] − E[y]: the mean of the logs is not the log of the mean."""
        return self.mean_share * variance[..., self.columns].clamp_max(self.widest) / 2
