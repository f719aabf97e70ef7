"""The path that a panel's units have in common, such as inflation or the weather."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._core.columnwise import running_sum
from ..._core.parts import Form, Part
from ..._core.timeline import Timeline, changes

PASSES = 5
FEWEST_UNITS = 3


@dataclass(frozen=True, eq=False)
class SharedPath(Part):
    """Straight lines between the fitted stamps, and level before and after them."""

    name = "shared_path"

    stamps: Annotated[Tensor, Form("knots", finite=False)]  # ascending; none without a panel
    levels: Annotated[Tensor, Form("knots", "varied")]

    @staticmethod
    def fit(y: Tensor, seen: Tensor, line: Timeline, usual: float) -> "SharedPath":
        """Add up the units' mean change at each step. Levels would jump as units come and go."""
        width, dated = y.shape[1], ~line.stamp.isnan()
        start = line.stamp.nan_to_num(torch.inf).min()
        ticks = ((line.stamp - start) / usual + 0.499).floor().where(dated, 0.0)
        _, knot = ticks.unique(return_inverse=True)
        linked = ~changes(line.first) & (knot == knot.roll(1) + 1)
        zeros = y.new_zeros(int(knot.max()) + 1, width)
        units = zeros[:, 0].index_add(0, knot, linked.double())[:, None]
        if units.sum() < FEWEST_UNITS * max(1, len(units) - 1):
            return SharedPath(y.new_empty(0), zeros[:0])
        stamps = zeros[:, 0].index_add(0, knot, (line.stamp - start).nan_to_num())
        stamps = start + stamps / zeros[:, 0].index_add(0, knot, dated.double())
        parts = [_steps(*part, line, knot, linked, units) for part in zip(y.T, seen.T, strict=True)]
        levels = running_sum(torch.stack(parts, 1))
        return SharedPath(stamps, levels - levels.mean(0))

    def at(self, stamp: Tensor) -> Tensor:
        """The path; (stamps, features), and its mean of 0 where the stamp is absent."""
        if not len(self.stamps):
            return self.levels.new_zeros(len(stamp), self.levels.shape[1])
        after = torch.searchsorted(self.stamps, stamp).clamp(1, len(self.stamps) - 1)
        start, stop = self.stamps[after - 1], self.stamps[after]
        share = ((stamp - start) / (stop - start)).clamp(0, 1)[:, None]
        return self.levels[after - 1].lerp(self.levels[after], share).nan_to_num()

    def covers(self, stamp: Tensor, usual: float) -> Tensor:
        """(stamps,) True where the path is known."""
        if not len(self.stamps):
            return torch.zeros_like(stamp, dtype=torch.bool)
        after = torch.searchsorted(self.stamps, stamp).clamp(1, len(self.stamps) - 1)
        away = (stamp - self.stamps[after - 1]).abs().minimum((stamp - self.stamps[after]).abs())
        return away < 0.75 * usual


def _steps(
    y: Tensor, seen: Tensor, line: Timeline, knot: Tensor, linked: Tensor, units: Tensor
) -> Tensor:
    """One feature's mean change into each knot, shrunk where it rests on few units."""
    zeros = torch.zeros_like(units[:, 0])
    before, after = (side[:, 0] for side in line.nearest(seen[:, None]))
    bridged = linked & (before.roll(1) >= 0) & (after >= 0)
    start, stop = before.roll(1)[bridged], after[bridged]
    knots, first, last = knot[bridged], knot[start], knot[stop]
    rise, length = y[stop] - y[start], (last - first).clamp_min(1)
    count = zeros.index_add(0, knots, torch.ones_like(rise))
    steps = zeros
    for _ in range(PASSES):  # a unit's change across a gap is spread along the path so far
        levels = running_sum(steps)
        own = (rise - levels[last] + levels[first]) / length
        steps = steps + zeros.index_add(0, knots, own) / count.clamp_min(1)
    within = (own.square() * length).sum() / (count - 1).clamp_min(0).sum().clamp_min(1) + 1e-18
    drift = (steps * count).sum() / count.sum().clamp_min(1)
    between = ((steps - drift).square() * count - within)[count > 0].sum() / count.sum().clamp_min(
        1
    )
    between = between.clamp_min(0)
    trust = count * between / (count * between + within) * (count > 1)
    return drift + trust * (steps - drift)
