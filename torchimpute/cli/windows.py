"""Fill a file with `time` or `group` a window at a time, with the fills of the whole file.

A fill depends only on its unit's rows within the model's reach. One pass over the keys finds which
batches each batch needs. In a file sorted by time, or by unit and time, those are a few on each
side. In any other they may be all, which costs memory but changes no fill.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Batch, Keys
from .._core.holdout.duplicates import occurrences
from .._model.fitted import Fitted


class Spans(NamedTuple):
    """The first and last stamp of each unit in each batch."""

    batch: np.ndarray
    unit: np.ndarray
    first: np.ndarray
    last: np.ndarray


class Windows:
    """Gives the results for the file's next rows, having read as far ahead as they need."""

    def __init__(
        self,
        fitted: Fitted,
        keys: Callable[[], Iterator[Keys]],  # reads the file's times and units from the start
        tables: Iterator[Batch],
        solve: Callable[[Batch, int], tuple[Tensor, ...]],  # for rows, and the number of the first
    ) -> None:
        self.fitted, self.keys, self.solve = fitted, keys, solve
        self._results = self._fill(
            rows._replace(keys=own) for rows, own in zip(tables, keys(), strict=True)
        )
        self._ready: list[Tensor] = []

    def take(self, count: int) -> tuple[Tensor, ...]:
        while not self._ready or len(self._ready[0]) < count:
            more = next(self._results)
            self._ready = list(map(torch.cat, zip(self._ready, more, strict=False))) or list(more)
        taken, self._ready = (
            [part[cut] for part in self._ready] for cut in (slice(count), slice(count, None))
        )
        return tuple(taken)

    def _fill(self, batches: Iterator[Batch]) -> Iterator[list[Tensor]]:
        needs, held = self._needs(), dict[int, Batch]()
        start = read = done = 0
        while start < len(needs):
            end = min(len(needs), start + 1 + 2 * (needs[start, 1] - needs[start, 0]))
            low, high = needs[start:end, 0].min(), needs[start:end, 1].max()
            while read <= high:
                held[read], read = next(batches), read + 1
            sizes = [len(held[number][0]) for number in range(low, high + 1)]
            window = _join([held[number] for number in range(low, high + 1)])
            own = slice(sum(sizes[: start - low]), sum(sizes[: end - low]))
            yield [part[own] for part in self.solve(window, done - own.start)]
            done += own.stop - own.start
            start, oldest = end, needs[end:, 0].min(initial=len(needs))
            held = {number: batch for number, batch in held.items() if number >= oldest}

    def _needs(self) -> np.ndarray:
        """For each batch, the first and the last batch that its fills depend on; (batches, 2)."""
        reach, together = self.fitted.model.reach or 0.0, self.fitted.model.stages[-1].together
        found = [_spans(number, together(keys)) for number, keys in enumerate(self.keys())]
        needs = np.arange(len(found))[:, None].repeat(2, 1)
        spans = Spans(*map(np.concatenate, zip(*found, strict=True)))
        _, unit, counts = np.unique(spans.unit, return_inverse=True, return_counts=True)
        batch, unit, first, last = (part[counts[unit] > 1] for part in spans._replace(unit=unit))
        for number in range(len(found)):
            own, ends = batch == number, np.full((2, len(counts)), [[np.inf], [-np.inf]])
            ends[:, unit[own]] = (
                first[own] - reach,
                last[own] + reach,
            )
            near = batch[(last >= ends[0, unit]) & (first <= ends[1, unit])]
            needs[number] = near.min(initial=number), near.max(initial=number)
        return needs


def _spans(number: int, keys: Keys) -> Spans:
    units, index = np.unique(keys.unit.numpy(), return_inverse=True)
    first, last = np.full(len(units), np.inf), np.full(len(units), -np.inf)
    # Among interleaved units, the order of the rows says nothing of how far apart two steps are.
    timeless = keys.stamp is None or (keys.clock.kind == "order" and bool(keys.named.any()))
    stamps = np.zeros(len(index)) if timeless or keys.stamp is None else keys.stamp.numpy()
    np.fmin.at(first, index, stamps)
    np.fmax.at(last, index, stamps)
    return Spans(np.full(len(units), number), units, first, last)


def _join(batches: list[Batch]) -> Batch:
    tables, keys, limits = zip(*((own.x, own.keys, own.limits) for own in batches), strict=True)
    unit, named, stamps, clocks = zip(*keys, strict=True)
    stamp = None if stamps[0] is None else torch.cat(stamps)
    clock = next((each for each in clocks if each.kind == "dates"), clocks[0])
    if clock.kind == "order" and any(own.any() for own in named):
        stamp = occurrences(torch.cat(unit)).double()
    cells = None
    if any(own is not None for own in limits):
        pairs = zip(tables, limits, strict=True)
        cells = torch.cat([x * torch.nan if own is None else own for x, own in pairs])
    return Batch(torch.cat(tables), Keys(torch.cat(unit), torch.cat(named), stamp, clock), cells)
