"""Rows in the order of their unit and time, and how far each cell lies from a known one.

A *point* is one unit at one stamp. Rows that repeat a stamp share a point, and a row without a
stamp is a unit of its own. Points are sorted by unit, then by stamp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Keys
from .columnwise import earliest_true, latest_true
from .seeded import mix, to_uniform

LONGEST_HOLE = 2**32  # steps; keeps their running count exact


class Timeline(NamedTuple):
    point: Tensor  # (rows,) each row's point
    first: Tensor  # (points,) the first point of the same unit
    last: Tensor  # (points,) and its last
    stamp: Tensor  # (points,) NaN where absent
    step: Tensor  # (points,) a count of usual steps; only differences within a unit mean anything

    @staticmethod
    def of(keys: Keys, usual: float) -> "Timeline":
        """Distinct stamps lie round(difference / usual) steps apart, and at least one."""
        unit = keys.unit
        stamp = torch.zeros_like(unit).double() if keys.stamp is None else keys.stamp
        order = sort_by(unit, stamp)
        unit, stamp = unit[order], stamp[order]
        opens = changes(unit) | stamp.isnan()
        fresh = opens | changes(stamp)
        point = torch.empty_like(order).index_copy(0, order, fresh.cumsum(0) - 1)
        opens, stamp = opens[fresh], stamp[fresh]
        apart = (stamp.diff(prepend=stamp[:1]) / usual).where(~opens, 1.0)
        step = (apart + 0.499).floor().clamp(1, LONGEST_HOLE).long().cumsum(0)
        return Timeline(point, *ends(opens), stamp, step)

    @property
    def opens(self) -> Tensor:
        """(points,) True at each unit's first point."""
        return changes(self.first)

    def pool(self, z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's mean over its rows, and whether it has one; (points, features)."""
        zeros = z.new_zeros(len(self.stamp), z.shape[1])
        count = zeros.index_add(0, self.point, observed.to(z.dtype))
        total = zeros.index_add(0, self.point, z.where(observed, 0.0))
        return total / count.clamp_min(1), count > 0

    def seen(self, observed: Tensor) -> Tensor:
        """(points, features) True where any of the point's rows has a value."""
        zeros = observed.new_zeros(len(self.stamp), observed.shape[1], dtype=torch.int32)
        return zeros.index_add_(0, self.point, observed.int()) > 0

    def nearest(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """The unit's closest seen point at or before each cell, and at or after it; else -1."""
        before, after = latest_true(seen), earliest_true(seen)
        first, last = self.first[:, None], self.last[:, None]
        return before.where(before >= first, -1), after.where(after <= last, -1)

    def interpolate(self, values: Tensor, seen: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        """Straight lines between seen points, level beyond them, and where either exists.

        With `causal`, the last value carried forward. Cells with neither are 0.
        """
        before, after = self.nearest(seen)
        if causal:
            return values.gather(0, before.clamp_min(0)).where(before >= 0, 0.0), before >= 0
        before, after = before.where(before >= 0, after), after.where(after >= 0, before)
        found, before, after = before >= 0, before.clamp_min(0), after.clamp_min(0)
        start, length = self.stamp[before], self.stamp[after] - self.stamp[before]
        share = ((self.stamp[:, None] - start) / length).where(length > 0, 0.0)
        line = values.gather(0, before).lerp(values.gather(0, after), share.to(values.dtype))
        return line.where(found, 0.0), found

    def run_lengths(self, observed: Tensor, usual: float, causal: bool) -> tuple[Tensor, Tensor]:
        """The length of the run of gaps around each cell, in steps and in the stamps' unit.

        Steps without a row count, so three lost hourly readings are 3 steps and 3 hours. A run
        stops at its unit's ends and, with `causal`, at the cell itself. Both are (rows, features).
        """
        seen = self.seen(observed)
        before, after = self.nearest(seen)
        lengths = []
        for clock, tick in ((self.step.double(), 1.0), (self.stamp, usual)):
            start = clock[before].where(before >= 0, clock[self.first, None] - tick)
            stop = clock[after].where(after >= 0, clock[self.last, None] + tick)
            length = clock[:, None] - start if causal else stop - start - tick
            lengths.append(length.nan_to_num(tick).clamp_min(0).where(~seen, 0.0)[self.point])
        return lengths[0], lengths[1]


def usual_step(keys: Keys) -> float:
    """The usual time between a unit's stamps: the mean of those near the median.

    The mean makes a month 30.4 days, so that counting steps keeps up with the calendar.
    """
    line = Timeline.of(keys, 1.0)
    apart = line.stamp.diff()[~line.opens[1:]]
    if not len(apart):
        return 1.0
    median = apart.median()
    return float(median + (apart - median)[(apart - median).abs() < 0.15 * median].mean())


def spaced(keys: Keys) -> Keys:
    """Give distinct stamps to rows that share one, if the clock says that they are in order."""
    clock = keys.clock
    if keys.stamp is None or not clock.spacing or not len(keys.stamp):
        return keys
    order = sort_by(keys.unit, keys.stamp)
    first, last = ends(changes(keys.unit[order]) | changes(keys.stamp[order]))
    place = torch.arange(len(order), device=order.device)
    earlier = place - first if clock.spacing > 0 else last - place
    spacing = (clock.step / (last - first + 1).double()).clamp_max(abs(clock.spacing))
    return keys._replace(stamp=keys.stamp.index_add(0, order, earlier * spacing))


def sort_by(*keys: Tensor) -> Tensor:
    """The order by the first key, then by the second, and so on. NaN sorts last."""
    keys = tuple(key.nan_to_num(torch.inf) if key.is_floating_point() else key for key in keys)
    order = keys[-1].argsort(stable=True)
    for key in reversed(keys[:-1]):
        order = order[key[order].argsort(stable=True)]
    return order


def changes(labels: Tensor) -> Tensor:
    """True at the first row, and wherever a row differs from the one before."""
    differs = labels != labels.roll(1, 0)
    differs[:1] = True
    return differs


def ends(opens: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last index of each element's stretch, given True where one opens."""
    starts, which = opens.nonzero()[:, 0], opens.cumsum(0) - 1
    return starts[which], (starts.roll(-1) - 1)[which] % max(len(opens), 1)


def look_up(units: Tensor, keys: Keys) -> Tensor:
    """Each row's place among the ascending `units`, whose last entry stands for all others."""
    place = torch.searchsorted(units[:-1], keys.unit)
    return place.where((units[place] == keys.unit) & keys.named, len(units) - 1)


def named_units(keys: Keys) -> Tensor:
    """The `units` for `look_up`: those that a later call can name."""
    return torch.nn.functional.pad(keys.unit[keys.named].unique(), (0, 1))


def windows(keys: Keys, reach: float, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Split the rows into runs of about `size`, each with the rows of its units within `reach`.

    Yields the rows, and True for those of the run itself. A run is made longer where the rows
    around it would outnumber its own. Without stamps, all the rows of a unit stay together.
    """
    stamp = torch.zeros_like(keys.unit).double() if keys.stamp is None else keys.stamp
    order = sort_by(keys.unit, stamp)
    unit, stamp = keys.unit[order], stamp[order].nan_to_num(torch.inf)

    def around(row: int) -> tuple[int, int]:
        first, stop = (int(torch.searchsorted(unit, unit[row], right=end)) for end in (False, True))
        low = torch.searchsorted(stamp[first:stop], stamp[row] - reach)
        high = torch.searchsorted(stamp[first:stop], stamp[row] + reach, right=True)
        # One more row on each side tells a long hole from the end of the unit.
        return max(first, first + int(low) - 1), min(stop, first + int(high) + 1)

    start = 0
    while start < len(order):
        low, high = around(start)
        stop = min(len(order), start + max(size - (high - low), high - low))
        high = around(stop - 1)[1]
        stop = high if keys.stamp is None or high == len(order) else stop
        place = torch.arange(low, high, device=order.device)
        yield order[low:high], (place >= start) & (place < stop)
        start = stop


def some_stretches(keys: Keys, usual: float, most: int, length: int) -> Tensor:
    """About `most` rows, in stretches of `length` consecutive points of a unit; ascending."""
    if len(keys.unit) <= most:
        return torch.arange(len(keys.unit), device=keys.unit.device)
    line = Timeline.of(keys, usual)
    index = torch.arange(len(line.first), device=line.first.device)
    start = index - (index - line.first) % length
    chance = (to_uniform(mix(start, 0)) + line.stamp.isnan())[line.point]
    return (chance <= chance.sort().values[most - 1]).nonzero()[:, 0]
