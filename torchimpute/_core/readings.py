"""Where the readings around each cell lie, and what a series amounts to there.

A cell's own reading never counts, so each reading can be treated as if it were a gap. Tables are
(features, points), so that every scan runs along the last axis. No shape depends on the gaps.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .columnwise import running_sum
from .timeline import Timeline


class Side(NamedTuple):
    """Before each cell, or after it."""

    nearest: Tensor  # the point of the nearest reading; the cell's own where there is none
    steps: Tensor  # to it, or inf
    share: Tensor  # its weight in a straight line


class SideWindow(NamedTuple):
    """The points from a side's nearest reading on, away from the cell."""

    start: Tensor
    stop: Tensor
    readings: Tensor  # how many
    weight: Tensor  # of each in a mean


@dataclass(frozen=True)
class Readings:
    timeline: Timeline
    seen: Tensor
    sides: tuple[Side, ...]  # with `causal`, only the one before
    distance: Tensor  # 1 / Σ (1 / steps): a random walk's variance at the cell
    _windows: dict[int, list[SideWindow]] = field(default_factory=dict)

    @classmethod
    def of(cls, seen: Tensor, line: Timeline, horizon: int, causal: bool) -> Self:
        """Those of each cell's unit, within `horizon` steps."""
        own, step = torch.arange(seen.shape[1], device=seen.device), line.step.double()

        def side(nearest: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
            steps = (step.expand_as(seen).gather(1, nearest.where(inside, own)) - step).abs_()
            inside = inside & (steps <= horizon)
            return nearest.where(inside, own), steps.masked_fill_(~inside, torch.inf)

        latest = pad(own.where(seen, -1).cummax(1).values, (1, -1), value=-1)
        before, back = side(latest, latest >= line.first)
        if causal:
            return cls(line, seen, (Side(before, back, (back < torch.inf).double()),), back)
        earliest = own.where(seen, len(own)).flip(1).cummin(1).values.flip(1)
        earliest = pad(earliest, (-1, 1), value=len(own))
        after, ahead = side(earliest, earliest <= line.last)
        early, late = shares(back, ahead)
        sides = Side(before, back, early), Side(after, ahead, late)
        return cls(line, seen, sides, 1 / (1 / back + 1 / ahead))

    @property
    def found(self) -> Tensor:
        return self.distance < torch.inf

    def line(self, values: Tensor) -> Tensor:
        """Straight lines between the values at the readings, level beyond them, and else 0."""
        return _total([values.gather(1, side.nearest) * side.share for side in self.sides])

    def mean(self, values: Tensor, width: int) -> Tensor:
        """Such lines between the means at the readings within `width` steps of those two."""
        pairs = zip(self.sums(values * self.seen, width), self.windows(width), strict=True)
        return _total([total * window.weight for total, window in pairs])

    def sums(self, values: Tensor, width: int) -> list[Tensor]:
        """Of all the values in those steps, on each side."""
        totals = _running(values)
        return [totals.gather(1, w.stop) - totals.gather(1, w.start) for w in self.windows(width)]

    def windows(self, width: int) -> list[SideWindow]:
        if width not in self._windows:
            line, counts, windows = self.timeline, _running(self.seen.long()), []
            for ahead, (nearest, _, share) in enumerate(self.sides):
                if ahead:
                    ends = torch.searchsorted(line.step, line.step + width).minimum(line.last + 1)
                    start, stop = nearest, ends.expand_as(nearest).gather(1, nearest)
                else:
                    ends = torch.searchsorted(line.step, line.step - width + 1).maximum(line.first)
                    start, stop = ends.expand_as(nearest).gather(1, nearest), nearest + 1
                stop = stop.where(share > 0, start)
                count = counts.gather(1, stop) - counts.gather(1, start)
                windows.append(SideWindow(start, stop, count, share / count.clamp_min(1)))
            self._windows[width] = windows
        return self._windows[width]


def shares(back: Tensor, ahead: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the two ends of a straight line, which lie this far off: 0 if that is inf."""
    early, late = 1 / back, 1 / ahead
    total = (early + late).clamp_min_(1e-300)
    return early / total, late / total


def _running(values: Tensor) -> Tensor:
    """Column k is the sum over the points before point k."""
    return running_sum(pad(values, (1, 0)), 1)


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
