"""Columns that never vary within a unit, such as a patient's sex. They are copied, not estimated.

This works on the columns as given, with NaN at gaps, so that the copy is exact to the last bit.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..parts import Part
from .timeline import Context, Timeline


@dataclass(frozen=True, eq=False)
class UnitConstants(Part):
    name = "unit_constants"

    causal: bool
    reach: float  # in the stamps' unit: how far off a row of the call may be, and still count
    columns: Tensor  # (constants,)
    values: Tensor  # (units, constants) of the fitted table; NaN where a unit had none

    @staticmethod
    def fit(
        x: Tensor, context: Context, reach: float = 0.0, causal: bool = False
    ) -> "UnitConstants":
        """A column is constant if some unit repeats a value in it, and no unit has two."""
        low, high = _extremes(x, context.unit)
        repeated = (~x.isnan()).sum(0) > (low <= high).sum(0)
        columns = (repeated & ~(low < high).any(0)).nonzero()[:, 0]
        return UnitConstants(causal, reach, columns, low.where(low == high, torch.nan)[:, columns])

    def fill(self, x: Tensor, context: Context) -> Tensor:
        """x with those gaps filled that its unit's rows settle, or else the fitted ones."""
        if not len(self.columns) or not len(x):
            return x
        own, line = x[:, self.columns], Timeline.of(context, 1.0)
        low, high = _extremes(own, line.point)
        known = context.unit < len(self.values)
        value = (
            self.values[context.unit.where(known, 0)].where(known[:, None], torch.nan).to(x.dtype)
        )
        before, after = line.nearest(low == high)
        for side in (before,) if self.causal else (after, before):
            near = (side >= 0) & ~((line.stamp[side] - line.stamp[:, None]).abs() > self.reach)
            value = low.gather(0, side.clamp_min(0))[line.point].where(near[line.point], value)
        return x.index_copy(1, self.columns, own.where(~own.isnan(), value))


def _extremes(x: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest value under each label; inf and -inf where there is none."""
    index, gaps = label[:, None].expand_as(x), x.isnan()
    none = x.new_full((int(label.max()) + 1, x.shape[1]), torch.inf)
    low = none.scatter_reduce(0, index, x.masked_fill(gaps, torch.inf), "amin")
    return low, (-none).scatter_reduce(0, index, x.masked_fill(gaps, -torch.inf), "amax")
