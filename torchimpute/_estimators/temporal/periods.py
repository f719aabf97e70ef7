"""Find the length of a series' cycle: one of the calendar's, or a peak of the spectrum."""

import math

import torch
from torch import Tensor

from ..._core.batch import Clock
from ..._core.columnwise import totals_by
from ..._core.timeline import Timeline, ends

LONGEST_PERIOD = 400  # steps, among those that the calendar does not suggest
CALENDAR = (3600.0, 86400.0, 604800.0, 31557600.0)  # an hour, a day, a week and a year, in seconds
YEAR = CALENDAR[-1]
FEWEST_CYCLES = 4
LONG_HOLE = 64  # steps without a row, which end a stretch
MOST_PHASES = 48
CALENDAR_BONUS = 1.5
AS_GOOD = 0.75  # of the best score, for a shorter period to be preferred
LEAST_PEAK = 3.0  # of a spectral line over its surroundings


def main_period(y: Tensor, seen: Tensor, line: Timeline, usual: float, clock: Clock) -> float:
    """In steps, or 0. The calendar's shortest cycle that shows, unless another explains far more.

    A spectrum is smeared where nights or weekends have no rows, but the hour of the day is not.
    """
    change, pairs, _ = centred_changes(y, seen, line)
    spectral = _spectral_period(change, line, usual, longest_span(line))
    is_hourly = spectral > 0 and abs(spectral - CALENDAR[0] / usual) < 0.5
    if is_hourly or clock.kind != "dates":
        return spectral
    rival = _explained(change, pairs, line.stamp / usual, spectral) if spectral else 0.0
    for period in calendar_periods(line, usual, clock):
        share = _explained(change, pairs, line.stamp / usual, period / usual)
        if share > 0 and CALENDAR_BONUS * share >= rival:
            return period / usual
    return spectral


def longest_span(line: Timeline) -> int:
    """The steps from a unit's first point to its last."""
    return int((line.step[line.last] - line.step[line.first]).max()) + 1


def calendar_periods(line: Timeline, usual: float, clock: Clock) -> list[float]:
    """In seconds: the day, week and year, if several fit in the series and each spans 3 steps."""
    periods = CALENDAR[1:] if clock.kind == "dates" else ()
    fewest = {own: 2 if own == YEAR else FEWEST_CYCLES for own in periods}
    return [own for own in periods if 2 < own / usual <= (longest_span(line) + 1) / fewest[own]]


def centred_changes(y: Tensor, seen: Tensor, line: Timeline) -> tuple[Tensor, Tensor, Tensor]:
    """Each step's change less the mean change, and True where it is known; (points, features).

    Also True for the points that lie one step after another of their unit; (points,).
    """
    linked = ~line.opens & (line.step.diff(prepend=line.step[:1]) == 1)
    pairs = seen & seen.roll(1, 0) & linked[:, None]
    change = (y - y.roll(1, 0)) * pairs
    return (change - change.sum(0) / pairs.sum(0).clamp_min(1)) * pairs, pairs, linked


def _explained(change: Tensor, pairs: Tensor, steps: Tensor, period: float) -> float:
    """The share of the changes' variance that their phase explains; 0 if chance could do that."""
    slots = min(round(period), MOST_PHASES)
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


def _spectral_period(change: Tensor, line: Timeline, usual: float, span: int) -> float:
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
