"""Find a row that adds up all the others, whatever its label and wherever it stands."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

LEAST_ODDS = 1000  # against a row of data matching the sums by chance


@dataclass
class ColumnSum:
    """A column's sum and its largest value, which is half of the sum if it is a total."""

    total: float = 0.0
    squares: float = 0.0
    nonzero: int = 0
    complete: bool = True
    largest: float = 0.0
    line: int = 0  # of the largest

    def add(self, numbers: np.ndarray, lines: Sequence[int]) -> None:
        self.complete &= not np.isnan(numbers).any()
        numbers = np.nan_to_num(numbers)
        self.nonzero += int(np.count_nonzero(numbers))
        with np.errstate(over="ignore", invalid="ignore"):
            self.total += float(numbers.sum())
            self.squares += float(numbers @ numbers)
        if len(numbers) and abs(numbers[row := np.abs(numbers).argmax()]) > abs(self.largest):
            self.largest, self.line = float(numbers[row]), lines[row]

    def odds(self, places: int) -> float:
        """The odds against chance, if the largest is the sum of the rest up to rounding; else 0."""
        rounding = 10.0**-places * math.sqrt(self.nonzero) / 2
        if not self.nonzero or not abs(2 * self.largest - self.total) <= rounding:
            return 0.0
        # If a few values make up the rest, a match is no surprise: take 1, 2, 4, 8, 16.
        if self.squares > 1.25 * self.largest * self.largest:
            return 1.0
        return abs(self.largest) / (2 * rounding)


def find_total(columns: Iterable[tuple[ColumnSum, int]]) -> int | None:
    """The line of the totals, from each column's sum and its decimal places.

    A column with gaps cannot speak against a total, which may include what is missing.
    """
    odds, against = defaultdict(list), 0
    for column, places in columns:
        if own := column.odds(places):
            odds[column.line].append(own)
        else:
            against += column.complete
    for line, matches in odds.items():
        if len(matches) >= against and math.prod(matches) >= LEAST_ODDS:
            return line
    return None
