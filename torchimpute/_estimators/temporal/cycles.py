"""Find a series' cycle, such as the day, and each column's profile over it and over seven."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._core.batch import Clock
from ..._core.columnwise import totals_by
from ..._core.linalg import ridge
from ..._core.parts import Form, Part
from ..._core.timeline import Timeline, ends

LONGEST_PERIOD = 400  # steps, among those that the calendar does not suggest
CALENDAR = (3600.0, 86400.0, 604800.0, 31557600.0)  # an hour, a day, a week and a year, in seconds
YEAR = CALENDAR[-1]
FEWEST_CYCLES = 4
LONG_HOLE = 64  # steps without a row, which end a stretch
HARMONICS = 12
WEEKLY_HARMONICS = 27
YEARLY_HARMONICS = 3
CHANCE = 8.0  # the power of a wave, in variances of its estimate, up to which it is left out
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
    def fit(y: Tensor, seen: Tensor, line: Timeline, usual: float, clock: Clock) -> "Cycle":
        """Regress the changes of y (points, features) on those of the waves, ignoring trends."""
        change, pairs, linked = _changes(y, seen, line)
        count, span = pairs.sum(0).clamp_min(1), _span(line)
        period = _main_period(change, pairs, line, usual, clock)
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
        kept = (1 - CHANCE / power.view(2, -1).sum(0).clamp_min(CHANCE)).repeat(2)
        # A row's number does not tell the phase in another call.
        amplitudes = amplitudes * kept[:, None] * (clock.kind != "order")
        cycle = Cycle(round(period), frequencies, amplitudes)
        if YEAR not in _calendar(line, usual, clock) or period * usual > YEAR / 2:
            return cycle
        return cycle._with_year(y - cycle.at(line.stamp), seen, line)

    def _with_year(self, y: Tensor, seen: Tensor, line: Timeline) -> "Cycle":
        """The year is too slow to show in single steps. Its waves are fitted to the levels, in
        even and in odd years, and kept as far as the two agree."""
        frequencies = torch.arange(1, YEARLY_HARMONICS + 1, dtype=y.dtype, device=y.device) / YEAR
        seen, unit = (seen & ~line.stamp.isnan()[:, None]).double(), line.opens.cumsum(0) - 1
        total, count = (totals_by(unit, own, int(unit[-1]) + 1) for own in (y * seen, seen))
        y = y - (total / count.clamp_min(1))[unit]
        years = ((line.stamp - line.stamp.nan_to_num(torch.inf).min()) / YEAR).nan_to_num()
        terms = torch.column_stack(
            [_waves(line.stamp, frequencies), years - years.mean(), years**0]
        )
        products, halves = (terms[..., None] * terms[:, None]).flatten(1), []
        for parity in range(2):
            own = seen * (years.floor() % 2 == parity)[:, None]
            gram = (own.T @ products).unflatten(1, (terms.shape[1], -1))
            penalty = (0.01 * own.sum(0) + 1)[:, None].expand(-1, terms.shape[1])
            slopes = ridge.slopes(gram, ((y * own).T @ terms)[..., None], penalty)
            halves.append(slopes[:, :-2, 0].T.unflatten(0, (2, -1)))
        mean, apart = (halves[0] + halves[1]) / 2, (halves[0] - halves[1]) / 2
        kept = (1 - 3 * apart.square().sum(0) / (mean.square().sum(0) + 1e-12)).clamp_min(0)
        amplitudes = torch.cat([self.amplitudes.unflatten(0, (2, -1)), mean * kept], 1)
        return Cycle(
            self.period, torch.cat([self.frequencies, frequencies]), amplitudes.flatten(0, 1)
        )

    def at(self, stamp: Tensor) -> Tensor:
        """The profile; (stamps, features), and 0 where the stamp is absent."""
        return _waves(stamp, self.frequencies) @ self.amplitudes


def _waves(stamp: Tensor, frequencies: Tensor) -> Tensor:
    angle = 2 * math.pi * (stamp[:, None] * frequencies).frac()
    return torch.cat([angle.cos(), angle.sin()], 1).nan_to_num()


def find_periods(
    y: Tensor, seen: Tensor, line: Timeline, usual: float, clock: Clock
) -> list[float]:
    """In the stamps' unit: the series' own cycle, and then any others that the calendar offers."""
    main = _main_period(*_changes(y, seen, line)[:2], line, usual, clock) * usual
    others = [own for own in _calendar(line, usual, clock) if abs(own - main) > usual / 2]
    return [main] * (main > 0) + others


def _span(line: Timeline) -> int:
    return int((line.step[line.last] - line.step[line.first]).max()) + 1


def _calendar(line: Timeline, usual: float, clock: Clock) -> list[float]:
    """Those of the day, the week and the year that the series repeats, and has steps within."""
    periods = CALENDAR[1:] if clock.kind == "dates" else ()
    fewest = {own: 2 if own == YEAR else FEWEST_CYCLES for own in periods}
    return [own for own in periods if 2 < own / usual <= (_span(line) + 1) / fewest[own]]


def _changes(y: Tensor, seen: Tensor, line: Timeline) -> tuple[Tensor, Tensor, Tensor]:
    """Each step's change less the mean change, where there is one, and the steps that may have."""
    linked = ~line.opens & (line.step.diff(prepend=line.step[:1]) == 1)
    pairs = seen & seen.roll(1, 0) & linked[:, None]
    change = (y - y.roll(1, 0)) * pairs
    return (change - change.sum(0) / pairs.sum(0).clamp_min(1)) * pairs, pairs, linked


def _main_period(
    change: Tensor, pairs: Tensor, line: Timeline, usual: float, clock: Clock
) -> float:
    """In steps, or 0. The calendar's shortest cycle that shows, unless another explains far more.

    A spectrum is smeared where nights or weekends have no rows, but the hour of the day is not.
    """
    spectral = _find_period(change, line, usual, _span(line))
    if (
        spectral * usual and abs(spectral * usual - CALENDAR[0]) < usual / 2
    ) or clock.kind != "dates":
        return spectral
    rival = _explained(change, pairs, line.stamp / usual, spectral) if spectral else 0.0
    for period in _calendar(line, usual, clock):
        share = _explained(change, pairs, line.stamp / usual, period / usual)
        if share > 0 and CALENDAR_BONUS * share >= rival:
            return period / usual
    return spectral


def _explained(change: Tensor, pairs: Tensor, steps: Tensor, period: float) -> float:
    """The share of the changes' variance that their phase explains; 0 if chance could do that."""
    slots = min(round(period), 4 * HARMONICS)
    slot = ((steps / period).frac() * slots + 0.25).nan_to_num().floor().long() % slots
    scores = (change / (change.square().sum(0) / pairs.sum(0).clamp_min(1) + 1e-18).sqrt()).clamp(
        -4, 4
    )
    total, count = (totals_by(slot, own, slots) for own in (scores, pairs.double()))
    variance = scores.square().sum(0) / count.sum(0).clamp_min(1) + 1e-18
    freedom = ((count > 0).sum(0) - 1).clamp_min(1)
    excess = (total.square() / count.clamp_min(1)).sum(0) / variance - freedom  # over χ²'s mean
    shows = (excess > 6 * (2 * freedom).sqrt()).any()
    return float(shows * (excess / count.sum(0).clamp_min(1)).mean())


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
