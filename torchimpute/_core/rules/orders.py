"""Pairs of columns in which one is never above the other, as a day's low and its high."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor

from ..constants import SURPRISE, TYPOS
from ..parts import Form, Part
from .identity_search import centred

MOST_PAIRS, MOST_COLUMNS = 2048, 64
NEAR = (
    2.5  # deviations of its difference, or errors of its fills: a pair further apart needs no rule
)
SHARP = 30  # rows that keep a rule as narrowly as a typing error breaks it, for each such error


@dataclass(frozen=True, eq=False)
class Orders(Part):
    name = "orders"

    # For each term: all those that are never above it, and never below it, padded by itself.
    under: Annotated[Tensor, Form("terms", "most under", below="terms")]
    over: Annotated[Tensor, Form("terms", "most over", below="terms")]

    @classmethod
    def of(cls, pairs: np.ndarray, count: int) -> Self:
        """From (lower, higher) pairs among `count` terms."""
        below = np.eye(count)
        below[pairs[:, 0], pairs[:, 1]] = 1
        for _ in range(count.bit_length()):
            below = np.minimum(below @ below, 1)

        def listed(flags: np.ndarray) -> Tensor:
            index = np.argsort(-flags, 1, kind="stable")[:, : int(flags.sum(1).max())]
            real = np.take_along_axis(flags, index, 1) > 0
            return torch.from_numpy(np.where(real, index, np.arange(count)[:, None]))

        return cls(listed(below.T), listed(below))

    def ends(self, x: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value that the `known` cells allow each cell of their row."""
        low = x.masked_fill(~known, -torch.inf)[:, self.under].amax(2)
        return low, x.masked_fill(~known, torch.inf)[:, self.over].amin(2)

    def sort(self, x: Tensor, free: Tensor, known: Tensor) -> Tensor:
        """x with its `free` cells in order. Two that are the wrong way round meet half way."""
        low, high = self.ends(x, known)
        x = x.maximum(low).minimum(high).where(free, x)
        low, high = (end.where(free, x) for end in self.ends(x, free))
        return low.where(low == high, low / 2 + high / 2)


def find_orders(x: np.ndarray, sample: np.ndarray, copies: float, errors: np.ndarray) -> np.ndarray:
    """The (lower, higher) pairs of x's columns. The `sample` is of its rows, in no order.

    The `errors` are those of the columns' fills.
    """
    first = sample[:48]
    above = (first[:, :, None] > first[:, None]).view(np.uint8).sum(0, np.uint8)
    overlap = np.fmax.reduce(sample)[:, None] > np.fmin.reduce(sample)
    pairs = np.argwhere(
        (above <= 3) & (above <= above.T / 4) & overlap & ~np.eye(len(above), dtype=bool)
    )
    if not len(pairs):
        return pairs
    pairs = pairs[
        np.argsort(-above[pairs[:, 1], pairs[:, 0]].astype(int), kind="stable")[:MOST_PAIRS]
    ]
    rooms = sample.T[pairs[:, 1]] - sample.T[pairs[:, 0]]
    known = ~np.isnan(rooms)
    spread, count = centred(rooms.T)[1], np.count_nonzero(known, 1)
    hopeful = np.count_nonzero(rooms < 0, 1) <= TYPOS * count + 1
    hopeful &= (rooms > 0).any(1)  # a copy is an identity
    closest = np.where(rooms >= 0, rooms, np.inf).min(1)
    hopeful &= closest < NEAR * np.minimum(spread, errors[pairs].sum(1))
    found, columns = list[np.ndarray](), set[int]()
    least = SURPRISE + np.log(above.size)
    for pair, rows in zip(pairs[hopeful], known[hopeful], strict=True):
        low, high = sample[rows, pair[0]], sample[rows, pair[1]]
        if len(low) < least or len(columns.union(pair)) > MOST_COLUMNS:
            continue
        # How many rows would break it, had the two columns nothing to do with each other.
        expected = np.searchsorted(np.sort(high), low).sum() / len(low)
        if expected / copies > least + 10 * np.count_nonzero(low > high) and _holds(x[:, pair]):
            found.append(pair)
            columns.update(pair)
    return np.array(found, int).reshape(-1, 2)


def _holds(cells: np.ndarray) -> bool:
    """Whether any rows that break the order are typing errors, and not the tail of the others."""
    room = cells[:, 1] - cells[:, 0]
    if not len(broken := -room[room < 0]):
        return True
    kept = np.count_nonzero((room >= 0) & (room < np.median(broken)))
    return bool(kept >= SHARP * len(broken))
