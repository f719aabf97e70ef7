"""Columns that never vary within a unit, such as a patient's sex. They are copied, not estimated.

This works on the columns as given, with NaN at gaps, so that the copy is exact to the last bit.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..batch import Keys
from ..columnwise import totals_by
from ..constants import SURPRISE, TYPOS
from ..parts import Form, Part
from ..timeline import Timeline, changes, look_up, named_units, sort_by

CHANCE = 0.01  # of a false find. It is lenient, since a small table has few units to go by
UNSHARED = 1e-3  # units that count as having a value which no other has


@dataclass(frozen=True, eq=False)
class UnitConstants(Part):
    name = "unit_constants"

    causal: bool
    reach: float  # in the stamps' unit: how far off a row of the call may be, and still count
    columns: Annotated[Tensor, Form("constants", below="columns")]
    units: Annotated[Tensor, Form("units", dtype=torch.long)]  # see `look_up`
    values: Annotated[Tensor, Form("units", "constants", finite=False)]  # NaN where it had none
    # Whether a unit with no reading gets one value for all its rows. In format 2 it did not.
    shared: bool = False
    lacking: bool = False  # whether the fitted table had such units

    def is_consistent(self) -> bool:
        return len(self.units) > 0

    @classmethod
    def fit(cls, x: Tensor, keys: Keys, reach: float, causal: bool) -> Self | None:
        """A column is constant if its units repeat their values beyond chance, but for typos."""
        every, unit = keys.unit.unique(return_inverse=True)
        if len(every) == 1 and keys.stamp is not None:
            return None
        low, high = _extremes(x.double(), unit)
        counts = totals_by(unit, (~x.isnan()).double(), len(every))
        repeated, varied = (counts > 1).sum(0), (low < high).sum(0)
        hopeful = (repeated > 0) & (varied <= 0.25 * repeated)
        columns, values = list[int](), list[Tensor]()
        for j in hopeful.nonzero()[:, 0].tolist():
            value, agreeing = _commonest(x[:, j].double(), unit, len(every))
            odd, seen = counts[:, j] - agreeing, agreeing > 0
            _, kind, sharing = value[seen].unique(return_inverse=True, return_counts=True)
            chance = (sharing[kind] - 1 + UNSHARED) / (len(kind) - 1 + UNSHARED)  # of each repeat
            repeats, wrong = agreeing[seen] - 1, odd.sum()
            # A value that changes for good, or often, is no typing error.
            typos = wrong <= TYPOS * repeats.sum() and (odd > 1).sum() <= varied[j] / 4
            least = math.log(x.shape[1] / CHANCE) + SURPRISE * wrong.sqrt()
            if typos and (-(repeats * chance.log()).sum() > least):
                columns.append(j)
                values.append(value)
        if not columns:
            return None
        units, table = named_units(keys), torch.stack(values, 1)
        lacking, table = bool(table.isnan().any()), table[torch.searchsorted(every, units[:-1])]
        table = torch.nn.functional.pad(table, (0, 0, 0, 1), value=torch.nan)
        return cls(causal, reach, unit.new_tensor(columns), units, table, True, lacking)

    def fill(self, x: Tensor, keys: Keys) -> Tensor:
        """x with those gaps filled that its unit's rows settle, or else the fitted ones."""
        own, line = x[:, self.columns], Timeline.of(keys, 1.0)
        value, trusted = self.values[look_up(self.units, keys)].to(x.dtype), own
        if self.shared and not self.causal:
            unit = keys.unit.unique(return_inverse=True)[1]
            low, high = _extremes(own.detach(), unit)
            for j in (low < high).any(0).nonzero()[:, 0].tolist():  # outvote a typing error
                usual, count = _commonest(own[:, j].detach(), unit, len(low))
                odd = (own[:, j] != usual[unit]) & (count[unit] > 1)
                trusted = trusted.index_put(
                    (odd.nonzero()[:, 0], unit.new_tensor(j)), own.new_tensor(torch.nan)
                )
        low, high = _extremes(trusted, line.point)
        before, after = line.nearest(low == high)
        for side in (before,) if self.causal else (after, before):
            near = (side >= 0) & ~((line.stamp[side] - line.stamp[:, None]).abs() > self.reach)
            value = low.gather(0, side.clamp_min(0))[line.point].where(near[line.point], value)
        return x.index_copy(1, self.columns, own.where(~own.isnan(), value))

    def share(self, x: Tensor, filled: Tensor, keys: Keys, means: Tensor | None) -> Tensor:
        """`filled` with one value for all of a unit's gaps that no reading settles.

        It is the mean of their fills in the columns of `means`, and else the commonest. A draw,
        which has no `means`, or a causal fill takes the first row's: a mean of draws is too steady.
        """
        own = filled[:, self.columns]
        free = self.fill(x, keys)[:, self.columns].isnan() & ~own.isnan()
        if not free.any():
            return filled
        every, unit = keys.unit.unique(return_inverse=True)
        if means is None or self.causal:
            rank = sort_by(unit if keys.stamp is None else keys.stamp).argsort().double()
            first = rank[:, None] == _extremes(rank[:, None].where(free, torch.nan), unit)[0][unit]
            value = totals_by(unit, own.where(first & free, 0.0), len(every))
        else:
            counts = totals_by(unit, free.double(), len(every)).clamp_min(1)
            value = totals_by(unit, own.where(free, 0.0) / counts[unit], len(every)).to(own.dtype)
            for j in (free.any(0) & ~means[self.columns]).nonzero()[:, 0].tolist():
                cells = own[:, j].detach().where(free[:, j], torch.nan)
                value[:, j] = _commonest(cells, unit, len(every))[0]
        return filled.index_copy(1, self.columns, value[unit].where(free, own))


def _commonest(cells: Tensor, unit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each unit's commonest value, or NaN, and how many of its cells have it."""
    cells, unit = cells[~cells.isnan()], unit[~cells.isnan()]
    order = sort_by(unit, cells)
    cells, unit = cells[order], unit[order]
    starts = (changes(unit) | changes(cells)).nonzero()[:, 0]
    sizes = starts.diff(append=starts.new_tensor([len(cells)]))
    best = sort_by(unit[starts], -sizes)
    best = best[changes(unit[starts[best]])]
    at = unit[starts[best]]
    value = cells.new_full((count,), torch.nan).index_copy(0, at, cells[starts[best]])
    return value, sizes.new_zeros(count).index_copy(0, at, sizes[best])


def _extremes(x: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest value under each label; inf and -inf where there is none."""
    index, gaps = label[:, None].expand_as(x), x.isnan()
    none = x.new_full((int(label.max()) + 1, x.shape[1]), torch.inf)
    low = none.scatter_reduce(0, index, x.masked_fill(gaps, torch.inf), "amin")
    return low, (-none).scatter_reduce(0, index, x.masked_fill(gaps, -torch.inf), "amax")
