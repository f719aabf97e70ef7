"""Columns that never fall along time, such as a meter's reading, or that never rise."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..batch import Keys
from ..constants import SURPRISE, TYPOS
from ..parts import Form, Part
from ..timeline import Timeline, sort_by

GLANCE = 256  # rows, in which most columns already go both ways


@dataclass(frozen=True, eq=False)
class Rising(Part):
    name = "rising"

    causal: bool
    reach: float  # in the stamps' unit: twice the longest run of gaps that was seen
    columns: Annotated[Tensor, Form("rising", below="columns")]
    signs: Annotated[Tensor, Form("rising")]  # -1 for a column that never rises

    @classmethod
    def fit(cls, x: Tensor, numbers: Tensor, keys: Keys, causal: bool) -> Self | None:
        """Each change is a toss of a coin. A reset is no typing error, since its fall lasts."""
        if keys.stamp is None:
            return None
        order = sort_by(keys.unit, keys.stamp)
        steps = x[order[:GLANCE]].diff(dim=0) * (keys.unit[order[:GLANCE]].diff() == 0)[:, None]
        up, down = (steps > 0).sum(0), (steps < 0).sum(0)
        hopeful = (numbers & (up.minimum(down) <= 3 + 0.1 * (up + down))).nonzero()[:, 0]
        line, found, longest = Timeline.of(keys, 1.0) if len(hopeful) else None, [], 0.0
        for j in hopeful.tolist():
            assert line is not None
            values, seen = (own[:, 0] for own in line.pool(x[:, [j]].double(), ~x[:, [j]].isnan()))
            values, unit, stamp = values[seen], line.first[seen], line.stamp[seen]
            steps = values.diff() * (unit.diff() == 0)
            steps = steps * (sign := float(steps.sign().sum().sign()))
            rises, falls = int((steps > 0).sum()), (steps < 0).nonzero()[:, 0]
            around = torch.nn.functional.pad(steps, (1, 1))
            resets = int((steps[falls] + around[falls].maximum(around[falls + 2]) < 0).sum())
            chance = 0.69 * rises < SURPRISE + 10 * len(falls)
            if not (
                chance or len(falls) > TYPOS * rises or resets > 1 + TYPOS * int(line.opens.sum())
            ):
                found.append((j, sign))
                longest = max(
                    longest, float((stamp.diff() * (unit.diff() == 0)).nan_to_num().max())
                )
        if not found:
            return None
        columns, signs = x.new_tensor(found, dtype=torch.float64).T.contiguous()
        return cls(causal, 2 * longest, columns.long(), signs)

    def apply(self, known: Tensor, free: Tensor, filled: Tensor, keys: Keys) -> Tensor:
        """`filled` with its `free` cells between the `known` ones around them, and in order.

        Between two readings that fall, as at a reset, it changes nothing.
        """
        line, given = Timeline.of(keys, 1.0), filled[:, self.columns]
        own, free = given.double() * self.signs, free[:, self.columns]
        readings, seen = line.pool(own, known[:, self.columns])
        values, live = line.pool(own, free)
        before, after = line.nearest(seen)
        low = readings.gather(0, before.clamp_min(0)).masked_fill(before < 0, -torch.inf)
        high = readings.gather(0, after.clamp_min(0)).masked_fill(after < 0, torch.inf)
        high = high.masked_fill(~seen, torch.inf) if self.causal else high
        values = values.maximum(low).minimum(high)
        run = before.maximum(line.first[:, None] - 1) + line.first[:, None] * len(line.first)
        rising = _running_max(values.masked_fill(~live, -torch.inf), run)
        if not self.causal:
            values = -_running_max(-values.masked_fill(~live, torch.inf).flip(0), run.flip(0)).flip(
                0
            )
            rising = rising.where((rising == values) | seen, rising / 2 + values / 2)
        found = (rising * self.signs)[line.point].to(given.dtype)
        return filled.index_copy(
            1, self.columns, found.where(free & (low <= high)[line.point], given)
        )


def _running_max(values: Tensor, run: Tensor) -> Tensor:
    """Down each column, from the start of each cell's run, by doubling."""
    reach = 1
    while reach < len(values) and (same := run[reach:] == run[:-reach]).any():
        later = values[reach:]
        later = values[:-reach].where(same & (values[:-reach] > later), later)
        values, reach = torch.cat([values[:reach], later]), 2 * reach
    return values
