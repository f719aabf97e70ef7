"""Values such as -999 or 99, which look like codes for "missing"."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..columnwise import extremes, positions

MOST_ROWS = 8192
MOST_CODES = 3  # at one end of a column, as in 97, 98 and 99
CODE = re.compile(r"-?(9+[5-9]?|77+|88+)(\.9+)?|-[1-9]0*")
NEAR, FAR = 0.5, 3.0  # the gap that sets a value apart, in ranges of the rest: if a CODE, if not


def find_codes(x: Tensor, categorical: Sequence[int]) -> dict[int, list[float]]:
    """By column, the repeated values that lie apart at either end."""
    x = x[:: len(x) // MOST_ROWS + 1]
    repeated = (x[:, None] == extremes(x).to(x.dtype)).sum(0, dtype=torch.int32).amax(0) > 1
    repeated[list(categorical)] = False
    columns = positions(repeated)
    ordered = x[:, columns].T.double().contiguous().cpu().numpy()
    ordered.sort()
    found = {
        j: _apart(
            *torch.from_numpy(values[values == values]).unique_consecutive(return_counts=True)
        )
        for j, values in zip(columns, ordered, strict=True)
    }
    return {column: values for column, values in found.items() if values}


def _apart(values: Tensor, counts: Tensor) -> list[float]:
    """Of a column's distinct values in order, the most that can be peeled off its ends as codes."""
    if len(values) > 4 * MOST_CODES:  # only the ends matter
        ends = [*range(2 * MOST_CODES), *range(-2 * MOST_CODES, 0)]
        total, values, counts = int(counts.sum()), values[ends], counts[ends]
    else:
        total = int(counts.sum())
    numbers, repeats = [float(f"{value:.7g}") for value in values.tolist()], counts.tolist()
    step = float(values.diff().min()) if len(values) > 1 else 0.0

    def is_code(place: int, gap: float, span: float) -> bool:
        if CODE.fullmatch(f"{numbers[place]:.7g}") and numbers[place] != 9.9:
            return repeats[place] > 1 and gap >= max(
                NEAR * span * (1 + (numbers[place] == 9)), 2 * step
            )
        return 2 < repeats[place] < total / 2 and gap > FAR * span and len(numbers) > 10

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
