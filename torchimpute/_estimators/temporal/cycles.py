"""What the autoregression knows of a cycle: a smooth profile, and the cycles around each step."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._core.batch import Clock
from ..._core.linalg import ridge
from ..._core.parts import Form, Part
from ..._core.timeline import Timeline
from .periods import FEWEST_CYCLES, centred_changes, longest_span

HARMONICS = 12
WEEKLY_HARMONICS = 27
CHANCE = 8.0  # a wave is left out unless its power is over this many variances of its estimate


@dataclass(frozen=True, eq=False)
class Cycle(Part):
    """profile(stamp) = Σ a cos(2π f stamp) + b sin(2π f stamp)."""

    name = "cycle"

    period: int  # in steps; 0 for none
    frequencies: Annotated[Tensor, Form("harmonics")]  # per unit of the stamps
    amplitudes: Annotated[Tensor, Form(None, "varied")]  # of the cosines, and then of the sines

    def is_consistent(self) -> bool:
        return len(self.amplitudes) == 2 * len(self.frequencies)

    @staticmethod
    def fit(
        y: Tensor, seen: Tensor, line: Timeline, period: float, usual: float, clock: Clock
    ) -> "Cycle":
        """The waves of `period` steps, and of seven such periods, in y (points, features).

        Its changes are regressed on those of the waves, so that a trend does not matter.
        """
        change, pairs, linked = centred_changes(y, seen, line)
        count = pairs.sum(0).clamp_min(1)
        harmonics = [h / period for h in range(1, HARMONICS + 1) if 2 * h <= period]
        if period and longest_span(line) >= 7 * period * FEWEST_CYCLES:
            weekly = (h / 7 for h in range(1, WEEKLY_HARMONICS + 1) if h % 7)
            harmonics += [h / period for h in weekly if 2 * h < period]
        frequencies = y.new_tensor(harmonics) / usual
        waves = _waves(line.stamp, frequencies)
        waves = (waves - waves.roll(1, 0)) * linked[:, None]
        gram = waves.T @ waves / linked.sum().clamp_min(1)
        amplitudes = ridge.slopes(gram, waves.T @ change, 0.01 * gram.diag() + 1e-9) / count
        # One shrinkage for all columns keeps the linear relations between them.
        noise = change.square().sum(0) / count**2 + 1e-30
        power = (amplitudes.square() / noise).mean(1) * gram.diag()
        kept = (1 - CHANCE / power.view(2, -1).sum(0).clamp_min(CHANCE)).repeat(2)
        # A row's number does not tell the phase in another call.
        amplitudes = amplitudes * kept[:, None] * (clock.kind != "order")
        return Cycle(round(period), frequencies, amplitudes)

    def at(self, stamp: Tensor) -> Tensor:
        """The profile; (stamps, features), and 0 where the stamp is absent."""
        return _waves(stamp, self.frequencies) @ self.amplitudes


def _waves(stamp: Tensor, frequencies: Tensor) -> Tensor:
    angle = 2 * math.pi * (stamp[:, None] * frequencies).frac()
    return torch.cat([angle.cos(), angle.sin()], 1).nan_to_num()


def seasonal_lags(
    y: Tensor, seen: Tensor, age: Tensor, left: Tensor, lags: tuple[int, ...]
) -> Tensor:
    """What each column did at the same point of nearby cycles; (steps, 3 features).

    That is its mean change into the step, into the step before, and its mean level.
    """
    both = torch.stack([(y - y.roll(1, 0)), y])
    usable = torch.stack([(seen | seen.roll(1, 0)) & (age > 0)[:, None], seen]).to(y.dtype)
    both = both * usable
    total, count = torch.zeros_like(both), torch.full_like(both, 0.5)
    for lag in lags:
        weight = ((age >= lag) & (left >= -lag))[:, None].to(y.dtype) * (lags[0] / abs(lag)) ** 0.5
        total = total.addcmul(both.roll(lag, 1), weight)
        count = count.addcmul(usable.roll(lag, 1), weight)
    change, level = total / count
    return torch.cat([change, change.roll(1, 0) * (age > 0)[:, None], level], 1)
