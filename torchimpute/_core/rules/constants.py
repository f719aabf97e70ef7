"""Columns that never vary within a unit, such as a patient's sex. They are copied, not estimated.

This works on the columns as given, with NaN at gaps, so that the copy is exact to the last bit.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..batch import Keys
from ..parts import Form, Part
from ..timeline import Timeline, look_up, named_units


@dataclass(frozen=True, eq=False)
class UnitConstants(Part):
    name = "unit_constants"

    causal: bool
    reach: float  # in the stamps' unit: how far off a row of the call may be, and still count
    columns: Annotated[Tensor, Form("constants", below="columns")]
    units: Annotated[Tensor, Form("units", dtype=torch.long)]  # see `look_up`
    values: Annotated[Tensor, Form("units", "constants", finite=False)]  # NaN where it had none

    def is_consistent(self) -> bool:
        return len(self.units) > 0

    @classmethod
    def fit(cls, x: Tensor, keys: Keys, reach: float, causal: bool) -> Self | None:
        """A column is constant if some unit repeats a value in it, and no unit has two."""
        every, unit = keys.unit.unique(return_inverse=True)
        low, high = _extremes(x.double(), unit)
        repeated = (~x.isnan()).sum(0) > (low <= high).sum(0)
        columns = (repeated & ~(low < high).any(0)).nonzero()[:, 0]
        if not len(columns) or (len(every) == 1 and keys.stamp is not None):
            return None
        units, values = named_units(keys), low.where(low == high, torch.nan)[:, columns]
        values = values[torch.searchsorted(every, units[:-1])]
        values = torch.nn.functional.pad(values, (0, 0, 0, 1), value=torch.nan)
        return cls(causal, reach, columns, units, values)

    def fill(self, x: Tensor, keys: Keys) -> Tensor:
        """x with those gaps filled that its unit's rows settle, or else the fitted ones."""
        own, line = x[:, self.columns], Timeline.of(keys, 1.0)
        low, high = _extremes(own, line.point)
        value = self.values[look_up(self.units, keys)].to(x.dtype)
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
