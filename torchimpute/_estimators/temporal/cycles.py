"""Find a series' cycle, such as the day, and each column's profile over it and over seven."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._core.linalg import ridge
from ..._core.parts import Form, Part
from ..._core.timeline import Timeline, ends

LONGEST_PERIOD = 400  # steps, among those that the calendar does not suggest
CALENDAR = (3600.0, 86400.0, 604800.0, 31557600.0)  # an hour, a day, a week and a year, in seconds
FEWEST_CYCLES = 4
LONG_HOLE = 64  # steps without a row, which end a stretch
HARMONICS = 12
WEEKLY_HARMONICS = 27
CALENDAR_BONUS = 1.5
AS_GOOD = 0.75  # of the best score, for a shorter period to be preferred
LEAST_PEAK = 3.0  # of a spectral line over its surroundings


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
    def fit(y: Tensor, seen: Tensor, line: Timeline, usual: float) -> "Cycle":
        """Regress the changes of y (points, features) on those of the waves, ignoring trends."""
        linked = ~line.opens & (line.step.diff(prepend=line.step[:1]) == 1)
        pairs = seen & seen.roll(1, 0) & linked[:, None]
        count = pairs.sum(0).clamp_min(1)
        change = (y - y.roll(1, 0)) * pairs
        change = (change - change.sum(0) / count) * pairs
        span = int((line.step[line.last] - line.step[line.first]).max()) + 1
        period = _find_period(change, line, usual, span)
        harmonics = [h / period for h in range(1, HARMONICS + 1) if 2 * h <= period]
        if period and span >= 7 * period * FEWEST_CYCLES:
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
        kept = (1 - 3 / power.view(2, -1).sum(0).clamp_min(3)).repeat(2)
        return Cycle(round(period), frequencies, amplitudes * kept[:, None])

    def at(self, stamp: Tensor) -> Tensor:
        """The profile; (stamps, features), and 0 where the stamp is absent."""
        return _waves(stamp, self.frequencies) @ self.amplitudes


def _waves(stamp: Tensor, frequencies: Tensor) -> Tensor:
    angle = 2 * math.pi * (stamp[:, None] * frequencies).frac()
    return torch.cat([angle.cos(), angle.sin()], 1).nan_to_num()


def _find_period(change: Tensor, line: Timeline, usual: float, span: int) -> float:
    """The period, in steps, whose harmonics stand out most in the spectrum; 0 if none does."""
    calendar = [length / usual for length in CALENDAR if length / usual > 2]
    whole = [p for p in range(2, LONGEST_PERIOD + 1) if all(abs(p - c) > 0.5 for c in calendar)]
    periods = change.new_tensor([p for p in calendar + whole if p * FEWEST_CYCLES <= span])
    if not len(periods):
        return 0.0
    # A hole keeps its length, and so the phase, unless the holes would outgrow the rows.
    apart = line.step.diff(prepend=line.step[:1])
    places = (apart.clamp_max(most).cumsum(0) for most in (2**16, LONGEST_PERIOD))
    place = next(
        (own for own in places if own[-1] < max(8 * len(own), 2**16)), apart.clamp_max(8).cumsum(0)
    )
    length = int(place[-1]) + 1
    size = 2 ** math.ceil(math.log2(4 * length))
    power = change.new_zeros(size // 2 + 1)
    for part in change.split(8, 1):
        part = (part / (part.square().mean(0) + 1e-18).sqrt()).clamp(-4, 4)
        series = part.new_zeros(size, part.shape[1]).index_copy_(0, place, part)
        power += torch.fft.rfft(series, dim=0).abs().square().sum(1)

    harmonics = torch.arange(1, 7, device=change.device) / periods[:, None]
    bins = (harmonics * size).round().long().clamp_max(size // 2)
    # The shorter the stretches, the wider a line. It is compared with what lies just outside it.
    first, last = ends(line.opens | (apart > LONG_HOLE))
    stretch = int((place[last] - place[first]).max()) + 1
    sides = torch.linspace(1.5, 8, 12, device=change.device) * size / stretch
    around = (bins[..., None] + torch.cat([-sides, sides]).round().long()) % size
    around = (power[around.minimum(size - around)] + 1e-9).log().mean(2)
    peaks = ((power[bins] + 1e-9).log() - around) * (harmonics <= 0.5)
    least = math.log(LEAST_PEAK + 20 / change.shape[1])  # a mean over few columns is rougher
    scores = (peaks - least / 2).clamp_min(0).sum(1)
    scores *= (peaks[:, 0] > least / 2) & (peaks.amax(1) > least)
    # A multiple of the period has the same lines, and a few more that chance may lift.
    scores[: sum(p * FEWEST_CYCLES <= span for p in calendar)] *= CALENDAR_BONUS
    return float(periods[scores >= AS_GOOD * scores.max()].min()) if scores.max() > 0 else 0.0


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
