"""Values such as -999 or 99, which look like codes for "missing"."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..columnwise import extremes, positions
from ..constants import SEARCHED_ROWS

MOST_CODES = 3  # at one end of a column, as in 97, 98 and 99
CODE = re.compile(r"-?(9+[5-9]?|77+|88+)(\.9+)?|-[1-9]0*")
# A value lies apart if it is this many ranges from the rest: NEAR if it matches CODE, else FAR.
NEAR, FAR = 0.5, 3.0
COINCIDENCE = 0.05  # the significance level of `stands_out`


def find_codes(x: Tensor, categorical: Sequence[int]) -> dict[int, list[float]]:
    """By column, the repeated values that lie apart at either end, unless they are readings."""
    x = x[:: len(x) // SEARCHED_ROWS + 1]
    repeated = (x[:, None] == extremes(x).to(x.dtype)).sum(0, dtype=torch.int32).amax(0) > 1
    repeated[list(categorical)] = False
    columns = positions(repeated)
    found = {
        j: _apart(*np.unique(values[values == values], return_counts=True))
        for j, values in zip(columns, x[:, columns].T.double().cpu().numpy(), strict=True)
    }
    cells = {(j, v): (x[:, j] - v).abs() <= 1e-6 * abs(v) for j in found for v in found[j]}
    if not cells:
        return {}
    evidence = x.clone()
    for (column, _), group in cells.items():
        evidence[group, column] = torch.nan
    # A 9, or a value that is no usual code, is a reading if another column sets its rows apart.
    for (column, value), group in cells.items():
        may_be_real = value == 9 or not _looks_like_a_code(value)
        if may_be_real and stands_out(evidence, column, group):
            found[column].remove(value)
    return {column: values for column, values in found.items() if values}


def stands_out(x: Tensor, column: int, group: Tensor) -> bool:
    """Whether few other rows lie among the group's values in some other column, as with a flag."""
    step = len(x) // 1024 + 1  # a sample of the other rows tells as much
    rest = ~group & ~x[:, column].isnan()
    inside, outside = x[group], x[::step][rest[::step]]
    low, high = extremes(inside)
    members, others = ((~part.isnan()).sum(0).double() for part in (inside, outside))
    among = ((outside >= low) & (outside <= high)).sum(0)

    def log_ways(outsiders: Tensor) -> Tensor:
        return (members + outsiders).lgamma() - (outsiders + 1.0).lgamma()

    # The chance that members drawn at random lie so close together, in any of the columns.
    chance = members * (log_ways(among) - log_ways(others)).exp() * (x.shape[1] - 1)
    apart = (chance < COINCIDENCE) & (members >= 2) & (among < COINCIDENCE * others)
    apart[column] = False
    return bool(apart.any())


def _looks_like_a_code(value: float) -> bool:
    return bool(CODE.fullmatch(f"{value:.7g}")) and value != 9.9


def _apart(values: np.ndarray, counts: np.ndarray) -> list[float]:
    """The codes at both ends of a column, given its distinct values in order and their counts."""
    if len(values) > 4 * MOST_CODES:  # only the ends matter
        ends = [*range(2 * MOST_CODES), *range(-2 * MOST_CODES, 0)]
        total, values, counts = int(counts.sum()), values[ends], counts[ends]
    else:
        total = int(counts.sum())
    numbers, repeats = [float(f"{value:.7g}") for value in values.tolist()], counts.tolist()
    step = float(np.diff(values).min()) if len(values) > 1 else 0.0
    # Among negative fractions, such as -2.4, a small whole number is one more reading.
    fractions = any(-9 < own < 0 and own % 1 for own in numbers)

    def is_code(place: int, gap: float, span: float) -> bool:
        if repeats[place] == 1:
            return False
        if _looks_like_a_code(numbers[place]) and not (fractions and -9 < numbers[place] < 0):
            return gap >= max(NEAR * span * (1 + (numbers[place] == 9)), 2 * step)
        # Repeated zeros are real: a machine that is off, or a dose that was not given.
        apart = gap > FAR * span and numbers[place] != 0
        return 2 < repeats[place] < total / 2 and apart and len(numbers) > 10

    cuts = [(low, high) for low in range(MOST_CODES + 1) for high in range(MOST_CODES + 1)]
    for low, high in sorted(cuts, key=sum, reverse=True):
        end = len(numbers) - high
        if end - low >= 2:
            span = numbers[end - 1] - numbers[low]
            below = all(is_code(i, numbers[low] - numbers[i], span) for i in range(low))
            above = range(end, len(numbers))
            if below and all(is_code(i, numbers[i] - numbers[end - 1], span) for i in above):
                return numbers[:low] + numbers[end:]
    return []
