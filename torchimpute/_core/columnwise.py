"""Summaries and scans of the columns of a table with gaps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.threads import side_by_side
from .constants import CACHED_CELLS


def suits_numpy(x: Tensor) -> bool:
    plain = type(x) is Tensor and x.is_cpu and not x.requires_grad
    return plain and x.dtype in (torch.float32, torch.float64)


def extremes(x: Tensor) -> Tensor:
    """The least and greatest value of each column, NaN aside; (2, columns), 0 where empty."""
    if suits_numpy(x) and len(x) > 1024 > x.shape[1]:
        # NumPy skips NaN without a copy, and is fastest along many rows laid side by side.
        cells, whole = x.numpy(force=True), len(x) // 64 * 64
        wide = cells[:whole].reshape(whole // 64, 64 * x.shape[1])
        parts = [end.reduce(wide).reshape(64, x.shape[1]) for end in (np.fmin, np.fmax)]
        x = torch.from_numpy(np.concatenate([*parts, cells[whole:]]))
    ends = torch.stack([x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)])
    return ends.double().nan_to_num(posinf=0.0, neginf=0.0)


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's mean, deviation and count: without overflow, and exact for a constant."""
    counts, (low, high) = count_known(x), extremes(x)
    unit, blocks = power_of_two(torch.maximum(low.abs(), high.abs())), in_blocks(x)

    def shifted(block: Tensor) -> Tensor:
        return block.to(torch.float64, copy=True).div_(unit).sub_(low / unit)

    mean = sum(shifted(block).nansum(0) for block in blocks) / counts.clamp_min(1)
    squares = sum(shifted(block).sub_(mean).square_().nansum(0) for block in blocks)
    return (mean + low / unit) * unit, (squares / counts.clamp_min(1)).sqrt() * unit, counts


def in_blocks(x: Tensor) -> Sequence[Tensor]:
    """Its rows, in blocks whose temporaries stay in a CPU's cache. Large ones cost page faults."""
    return x.split(max(1, CACHED_CELLS // max(1, x.shape[1]))) if x.is_cpu else [x]


def by_columns(work: Callable[[Tensor], Any], x: Tensor) -> list[Any]:
    """The results of `work` on each few of x's columns, as (columns, rows), on any lent threads."""
    size = max(1, CACHED_CELLS * (1 if x.is_cpu else 128) // max(1, len(x)))
    return side_by_side(work, torch.cat([block.T for block in in_blocks(x)], 1).split(size))


def count_true(flags: Tensor) -> Tensor:
    """flags.sum(0), which would first copy them all as int64."""
    return torch.stack([block.sum(0, dtype=torch.int32) for block in in_blocks(flags)]).sum(0)


def count_known(x: Tensor) -> Tensor:
    """The cells of each column that are not NaN."""
    return len(x) - count_true(x.isnan())


def sort_columns(x: Tensor) -> Tensor:
    """Each column in ascending order as a row, with inf for its gaps; (columns, rows).

    No NaN may reach a sort: CUDA puts it first or last by its sign bit, and 0/0 sets that bit.
    """
    columns = x.T.contiguous().nan_to_num(torch.inf, torch.inf, -torch.inf)
    if not suits_numpy(columns):
        return columns.sort(1).values
    columns.numpy().sort()  # NumPy's is vectorized
    return columns


def quantiles(x: Tensor, *levels: float, lower: bool = False) -> Tensor:
    """Of each column's values; (levels, columns), and NaN for a column that has none.

    Between two values they are interpolated, or else the `lower` one is taken.
    """
    if not len(x):
        return x.new_full((len(levels), x.shape[1]), torch.nan)
    ordered, last = sort_columns(x), (~x.isnan()).sum(0, dtype=torch.float64) - 1
    places = torch.stack([level * last for level in levels], 1).clamp_min(0)
    below = ordered.gather(1, places.long())
    if not lower:
        below = below.lerp(ordered.gather(1, places.ceil().long()), places.frac().to(x.dtype))
    return below.T.where(last >= 0, torch.nan)


def running_sum(x: Tensor, dim: int = 0) -> Tensor:
    """`cumsum`. It runs along the last axis, since CUDA scans any other on a single thread.

    In deterministic mode CUDA refuses a `cumsum` of floats, so there it is by doubling.
    """
    x = x.movedim(dim, -1)
    if not (x.is_floating_point() and torch.are_deterministic_algorithms_enabled()):
        return x.contiguous().cumsum(-1).movedim(-1, dim)
    reach = 1
    while reach < x.shape[-1]:
        x, reach = torch.cat([x[..., :reach], x[..., reach:] + x[..., :-reach]], -1), 2 * reach
    return x.movedim(-1, dim)


def latest_true(flags: Tensor) -> Tensor:
    """For each cell, the last row up to its own where its column is True, or -1."""
    rows = torch.arange(len(flags), device=flags.device)
    return rows.where(flags.T.contiguous(), -1).cummax(1).values.T  # see `running_sum`


def earliest_true(flags: Tensor) -> Tensor:
    """For each cell, the first row from its own on where its column is True, or len(flags)."""
    return len(flags) - 1 - latest_true(flags.flip(0)).flip(0)


def totals_by(labels: Tensor, values: Tensor, count: int) -> Tensor:
    """The sum of the rows under each label below `count`, in a fixed order on any device."""
    return values.new_zeros(count, *values.shape[1:]).index_put((labels,), values, accumulate=True)


def power_of_two(size: Tensor) -> Tensor:
    """A unit of about this size, which dividing by loses no digit."""
    return torch.where(size > 0, size, 1.0).log2().floor().clamp(-1022, 1023).exp2()


def any_in_row(flags: Tensor) -> Tensor:
    """flags.any(1), in a form that torch vectorizes."""
    return flags.contiguous().view(torch.uint8).amax(1) > 0


def positions(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
