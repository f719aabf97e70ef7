"""What each column usually does at each point of a cycle, such as the hours of the day.

Unlike the smooth waves of `cycles`, a table can hold a night of zeros or a reset at midnight.
Tables of cells are (features, points).
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .columnwise import running_sum, totals_by
from .parts import Form, Part
from .readings import Readings, shares
from .timeline import Timeline

MOST_SLOTS = 1440
SUDDEN = 10.0  # times the usual pace
FEWEST_READINGS = 4  # in a slot, as a rule


@dataclass(frozen=True, eq=False)
class Profile(Part):
    name = "profile"

    origin: float  # a stamp in the middle of the first slot
    period: float  # in the stamps' unit
    mean: Annotated[Tensor, Form("series", "slots")]
    spread: Annotated[Tensor, Form("series", "slots")]  # the deviation about it
    pace: Annotated[Tensor, Form("series", "slots")]  # a step's mean square, over the usual one

    def is_consistent(self) -> bool:
        return self.period > 0 and self.mean.shape[1] > 0 and bool((self.spread > 0).all())

    @classmethod
    def fit(
        cls, y: Tensor, seen: Tensor, line: Timeline, step: float, period: float, fewest: int
    ) -> Self:
        """A slot with under `fewest` readings is taken to be like all the others."""
        slots = max(
            2, min(round(period / step), MOST_SLOTS, y.shape[1] // max(fewest, FEWEST_READINGS))
        )
        origin = float(line.stamp.nan_to_num(torch.inf).min().nan_to_num(posinf=0.0))
        empty = y.new_zeros(len(y), slots)
        slot = cls(origin, period, empty, empty, empty).slot(line.stamp)
        seen = seen & ~line.stamp.isnan()

        def by_slot(values: Tensor, where: Tensor, prior: float) -> Tensor:
            totals, counts = (
                totals_by(slot, t.T, slots).T for t in (values * where, where.double())
            )
            usual = totals.sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp_min(1)
            return ((totals + prior * usual) / (counts + prior)).where(
                counts >= max(fewest, 1), usual
            )

        mean = by_slot(y, seen, 1e-6)
        left = y - mean[:, slot]
        spread = (by_slot(left.square(), seen, 0.1) + 1e-12).sqrt()
        steps, pairs = (y - y.roll(1, 1)).square(), seen & seen.roll(1, 1) & ~line.opens
        pace = by_slot(steps, pairs, 1e-6)
        # Keep only a pace far above the usual one. Smaller differences may be chance.
        usual = pace.median(1, keepdim=True).values.maximum(0.01 * pace.mean(1, keepdim=True))
        pace = (pace / (usual + 1e-12) - SUDDEN).clamp_min(0) + 1
        return cls(origin, period, mean, spread, pace)

    def slot(self, stamp: Tensor) -> Tensor:
        slots = self.mean.shape[1]
        phase = ((stamp - self.origin) / self.period).frac()
        return (phase * slots + 0.499).nan_to_num().floor().long() % slots

    def was_read(self, stamp: Tensor) -> Tensor:
        """True where the slot had readings of its own. Those without all have one mean."""
        return (self.mean != self.mean.roll(1, 1))[:, self.slot(stamp)]

    def paths(self, y: Tensor, around: Readings) -> tuple[Tensor, Tensor]:
        """The mean at each point, and that plus a line between the readings' scores."""
        slot = self.slot(around.timeline.stamp)
        mean, spread = self.mean[:, slot], self.spread[:, slot]
        return mean, mean + spread * around.line(((y - mean) / spread).clamp(-4, 4))

    def paced(self, around: Readings) -> Readings:
        """With lines that jump where the readings usually do, as a counter does at midnight."""
        if len(around.sides) == 1:
            return around
        line = around.timeline
        apart = line.step.diff(prepend=line.step[:1]).where(~line.opens, 1).clamp_max(2**16)
        clock = running_sum(self.pace[:, self.slot(line.stamp)] * apart, 1)
        away = [
            (clock.gather(1, side.nearest) - clock)
            .abs()
            .clamp_min(0.5)
            .where(side.share > 0, torch.inf)
            for side in around.sides
        ]
        pairs = zip(around.sides, shares(*away), strict=True)
        sides = tuple(side._replace(share=share) for side, share in pairs)
        return Readings(line, around.seen, sides, around.distance)


def nearby_cycles(
    values: Tensor, seen: Tensor, line: Timeline, lags: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The sum and the count of the unit's readings so many steps before each point."""
    both = torch.nn.functional.pad(torch.cat([values * seen, seen]).T, (0, 0, 0, 1)).contiguous()
    total = torch.zeros_like(both[1:])
    for lag in lags:
        other = torch.searchsorted(line.step, line.step - lag).clamp(line.first, line.last)
        total = total + both[other.where(line.step[other] == line.step - lag, len(other))]
    return total.T[: len(values)], total.T[len(values) :]
