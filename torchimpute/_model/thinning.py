"""The rows of a very long table that `fit` learns from, so that its time and memory are bounded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.columnwise import any_in_row, count_known
from .._core.constants import BLOCK_CELLS, MOST_LEARNT
from .._core.seeded import mix, to_uniform

ENOUGH_VALUES = 4096  # of a column that few rows have
ENOUGH_OF_A_LEVEL = 64


def learnt_rows(x: Tensor, categorical: Sequence[int]) -> Tensor:
    """A uniform sample of about `MOST_LEARNT`, and the few rows that it must not miss; ascending.

    Those have a value in a column that is nearly empty, a rare category, or a column's least or
    greatest value. The table is read a block at a time.
    """
    blocks = x.split(max(1, BLOCK_CELLS // x.shape[1]))
    counts = torch.stack([count_known(block) for block in blocks]).sum(0)
    rate = MOST_LEARNT / len(x)
    rates = ENOUGH_VALUES / counts.clamp_min(1)
    scarce = (rates > rate).nonzero()[:, 0]
    kept, start = [_at_extremes(blocks)], 0
    levels = {j: _level_rates(blocks, j) for j in categorical}
    for block in blocks:
        rows = torch.arange(start, start + len(block), device=x.device)
        chance = to_uniform(mix(rows, 0))
        taken = chance < rate
        if len(scarce):
            taken |= any_in_row(~block[:, scarce].isnan() & (chance[:, None] < rates[scarce]))
        for j, (values, own) in levels.items():
            places = torch.searchsorted(values[:-1], block[:, j].nan_to_num(torch.inf))
            taken |= chance < own[places]
        kept.append(rows[taken])
        start += len(block)
    return torch.cat(kept).unique()


def _level_rates(blocks: Sequence[Tensor], column: int) -> tuple[Tensor, Tensor]:
    """A column's levels, with inf for a gap, and the share of each one's rows that is enough."""
    values, counts = blocks[0].new_empty(0), blocks[0].new_empty(0, dtype=torch.long)
    for block in blocks:
        found, own = block[:, column].nan_to_num(torch.inf).unique(return_counts=True)
        values, places = torch.cat([values, found]).unique(return_inverse=True)
        counts = own.new_zeros(len(values)).index_add_(0, places, torch.cat([counts, own]))
        if len(values) > MOST_LEARNT:  # far too many to be categories, which `fit` will say
            break
    each = min(ENOUGH_OF_A_LEVEL, max(16, MOST_LEARNT // 8 // len(values)))
    return values, each / counts


def _at_extremes(blocks: Sequence[Tensor]) -> Tensor:
    """For each column, a row with its least value and one with its greatest."""
    rows = []
    for sign in -1, 1:
        tops = torch.stack([(sign * block).nan_to_num_(-torch.inf).amax(0) for block in blocks])
        for column, number in enumerate(tops.argmax(0).tolist()):
            cells = (sign * blocks[number][:, column]).nan_to_num_(-torch.inf)
            rows.append(number * len(blocks[0]) + cells.argmax())
    return torch.stack(rows)
