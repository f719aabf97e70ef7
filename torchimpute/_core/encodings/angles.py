"""A circular encoding for angles, such as the wind's direction: a cosine and a sine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..batch import Keys
from ..columnwise import extremes, positions
from ..constants import FEWEST_CELLS
from ..parts import Part
from ..timeline import changes, sort_by

TURNS = (2 * math.pi, 360.0)
CLEARLY = 0.9  # of the error on a straight scale


@dataclass(frozen=True, eq=False)
class Angle(Part):
    """Its values lie from `start` to `start + turn`."""

    name = "angle"

    column: int
    start: float
    turn: float
    first: int = 0  # its cosine's feature; the sine's is the next

    def is_consistent(self) -> bool:
        return self.turn > 0

    @property
    def features(self) -> slice:
        return slice(self.first, self.first + 2)

    def forward(self, x: Tensor) -> Tensor:
        """From (rows, columns) to (rows, 2)."""
        radians = x[:, self.column].double().nan_to_num(0, 0, 0) * (2 * math.pi / self.turn)
        return torch.stack([radians.cos(), radians.sin()], 1)

    def inverse(self, features: Tensor) -> Tensor:
        """From (rows, features) to (rows,)."""
        cosine, sine = features[:, self.features].unbind(1)
        angle = sine.atan2(cosine + 1e-9) * (self.turn / (2 * math.pi))
        return (angle - self.start) % self.turn + self.start

    def std(self, features: Tensor, variance: Tensor) -> Tensor:
        """Along the circle, and at most that of a direction that could be any."""
        point, variance = features[:, self.features], variance[:, self.features]
        across = (variance * point.square().flip(1)).sum(1) + 1e-18
        radians = (across.sqrt() / point.square().sum(1)).clamp_max(math.pi / 3**0.5)
        return radians * (self.turn / (2 * math.pi))

    @classmethod
    def find(cls, x: Tensor, categorical: Sequence[int], keys: Keys | None) -> tuple[Self, ...]:
        """The columns of a series whose readings are better predicted around a circle."""
        if keys is None or keys.stamp is None:
            return ()
        (low, high), found = extremes(x), {}
        for turn in TURNS:
            for start in -turn / 2, 0.0:
                fits = (low >= start - turn / 1e3) & (high <= start + turn * 1.001)
                for j in set(positions(fits & (high - low > 0.85 * turn))) - set(categorical):
                    found[j] = cls(j, start, turn)
        order = sort_by(keys.unit, keys.stamp) if found else None
        return tuple(
            found[j] for j in sorted(found) if found[j]._suits(x[order, j], keys.unit[order])
        )

    def _suits(self, values: Tensor, unit: Tensor) -> bool:
        """Each reading is held out in turn, and predicted from the two around it."""
        known = ~values.isnan()
        turns, linked = (values[known].double() - self.start) / self.turn, ~changes(unit[known])
        # An angle jumps across its range. So do rain and switches, but from their minimum, and
        # they jump half of the range more often.
        above = turns > turns.min()
        change = turns[above].diff().abs()[~changes(unit[known][above])[1:]]
        wraps, leaps = (change > 0.75).sum(), ((change - 0.5).abs() < 0.1).sum()
        distinct = turns.unique()
        holes = distinct.diff()[((distinct[1:] < 0.25) | (distinct[:-1] > 0.75))]
        seam = 1 - (distinct[-1] - distinct[0])
        if wraps < leaps + FEWEST_CELLS / 2 or not (seam <= 2 * holes).any():
            return False
        points = torch.polar(torch.ones_like(turns), 2 * math.pi * turns)
        around = (points.roll(1) + points.roll(-1)).angle() / (2 * math.pi)
        straight, tested = (turns.roll(1) + turns.roll(-1)) / 2, linked & linked.roll(-1)
        errors = [
            ((own - turns + 0.5) % 1 - 0.5)[tested].square().sum() for own in (around, straight)
        ]
        return bool(errors[0] < CLEARLY * errors[1])
