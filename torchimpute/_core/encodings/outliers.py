"""Outliers: cells so far from all the others that they are kept, but are no evidence.

A long tail is no outlier, and neither is a far group of rows that another column sets apart.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..columnwise import by_columns, count_known, extremes, positions
from ..constants import FEWEST_CELLS
from .codes import FAR, stands_out

SUSPECT = 30  # central ranges outside the column's central range, from which a cell is suspect
LEAP = 30  # a tail ends where a value is this many times as far out as the one before it


def unbounded(x: Tensor) -> Tensor:
    """Limits that every value is inside; (2, columns)."""
    return x.new_tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, x.shape[1])


def find_outlier_bounds(x: Tensor, categorical: Sequence[int]) -> Tensor:
    """Limits past which a number is an outlier; (2, columns).

    They are measured from the range of the central 98% of each column or, if that is a constant,
    from its size. A column has none with under ten values, or if that constant is 0.
    """
    count = count_known(x)[None]
    trim, deepest = (count // 100).clamp_min(1), min(len(x), max(1, len(x) // 100) + 1)

    def tails(columns: Tensor) -> Tensor:
        signed = torch.stack([-columns, columns]).nan_to_num_(-torch.inf)
        return signed.topk(deepest).values.double()

    low, high = torch.cat(by_columns(tails, x), 1).mT
    low = -low
    low, high = (end.gather(0, trim.clamp_max(deepest - 1))[0] for end in (low, high))
    reach = torch.where(high > low, SUSPECT * (high - low), SUSPECT**4 * low.abs())
    reach = reach.where((count[0] >= FEWEST_CELLS) & (reach > 0), torch.inf)
    reach[list(categorical)] = torch.inf
    bounds = torch.stack([low.nan_to_num() - reach, high.nan_to_num() + reach])
    least, most = extremes(x)
    for column in positions(most > bounds[1]):
        bounds[1, column] = _past_the_tail(x, column, 1, low[column], high[column], reach[column])
    for column in positions(least < bounds[0]):
        edges = -high[column], -low[column]
        bounds[0, column] = -_past_the_tail(x, column, -1, *edges, reach[column])
    return bounds


def bounds_inside(codes: Mapping[int, list[float]], x: Tensor) -> Tensor:
    """Outlier bounds halfway between these codes and the other values of their columns."""
    bounds = unbounded(x)
    for column, values in codes.items():
        cells, own = x[:, column].double(), bounds.new_tensor(values)
        others = cells[~cells.isnan() & ~torch.isclose(cells[:, None], own, 1e-6, 0).any(1)]
        low, high = others.aminmax()
        bounds[0, column] = own.lerp(low, 0.5).where(own < low, -torch.inf).max()
        bounds[1, column] = own.lerp(high, 0.5).where(own > high, torch.inf).min()
    return bounds


def tighter(one: Tensor, other: Tensor) -> Tensor:
    return torch.stack([one[0].maximum(other[0]), one[1].minimum(other[1])])


def for_later_rows(x: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """What makes a later reading an outlier: bounds, and a code on each side; both (2, columns).

    A trend may take a reading more than `FAR` ranges outside x. Such a reading is an outlier only
    if it has a sign that its column never had, or is a code such as 999. Only the nearest number
    of all nines is listed, since the next lies past the usual outlier bounds anyway.
    """
    low, high = extremes(x)
    judged = numbers & (high > low) & (count_known(x) >= FEWEST_CELLS)
    sign = torch.stack([-torch.ones_like(low), torch.ones_like(low)])
    far = (sign * torch.stack([low, high]) + FAR * (high - low)).clamp_min(0)
    across = judged & torch.stack([low >= 0, high <= 0])
    nines = (10 ** (far + 1).log10().ceil().clamp(2, 9)).round() - 1
    nines = nines.where(judged & (nines >= far), torch.inf)
    nines = torch.full_like(far, 99).masked_fill(far > 999, 999).where(across, nines)
    return sign * far.where(across, torch.inf), sign * nines


def mask_outliers(x: Tensor, bounds: Tensor) -> Tensor:
    """x with gaps in place of its outliers."""
    low, high = bounds.to(x.dtype)
    return x.masked_fill((x < low) | (x > high), torch.nan) if bounds.isfinite().any() else x


def _past_the_tail(
    x: Tensor, column: int, sign: int, low: Tensor, high: Tensor, reach: Tensor
) -> Tensor:
    """The upper outlier bound of sign · column, moved out past the far values that are real."""
    values = sign * x[:, column].double()
    out, repeats = (values[values > high] - low).unique(return_counts=True)
    before = torch.cat([(high - low)[None], out[:-1]])
    suspect = out > reach + high - low
    # A code for "missing" is one value, repeated. A tail is not.
    breaks = positions(suspect & ((out > LEAP * before) | (repeats > 1) & (out > 3 * before)))
    for start, end in zip(breaks, [*breaks[1:], len(out)], strict=False):
        group = (values - low >= out[start]) & (values - low <= out[end - 1])
        if end - start < 2 or not stands_out(x, column, group):
            return torch.maximum(high + reach, low + 2 * before[start])
    return (low + LEAP * out[-1]).clamp_max(torch.finfo(out.dtype).max)
