"""With `keep_rows=False`, hide from the fit whatever would single out fewer than ten rows.

The covariances of a category that one row has are that row, and so are those of a column that is
0 in all rows but one. What no part is shown, no part can store.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .._core.batch import Batch, Limits
from .._core.columnwise import extremes, positions, quantiles
from .._core.constants import FEWEST_CELLS, SEARCHED_ROWS
from .findings import Withheld


def withhold(
    batch: Batch, categorical: Sequence[int], ordered: Collection[int], limits: Limits | None
) -> tuple[Batch, Withheld]:
    """The batch with gaps for such cells, and with units that no later call can name."""
    x = batch.x.clone()
    for j in (j for j in categorical if j not in ordered):  # an ordered one counts as a number
        cells = x[:, j].nan_to_num(torch.inf)
        _, level, counts = cells.unique(return_inverse=True, return_counts=True)
        x[:, j].masked_fill_(counts[level] < FEWEST_CELLS, torch.nan)
    steady = positions(_unusual(x[:SEARCHED_ROWS]).sum(0) < 2 * FEWEST_CELLS)
    unusual, counts = _unusual(x[:, steady]), (~x[:, steady].isnan()).sum(0)
    few = unusual.sum(0) < (counts / 2).clamp_max(FEWEST_CELLS)
    x[:, steady] = x[:, steady].masked_fill(unusual & few, torch.nan)

    scarce = (~x.isnan()).sum(0) < FEWEST_CELLS
    if scarce.all():
        raise ValueError(
            f"with keep_rows=False, what the model holds must rest on {FEWEST_CELLS} rows or more, "
            "and no column has that many values; fit on more rows, or leave keep_rows out"
        )
    changed = (x.isnan() & ~batch.x.isnan()).any(0) & ~scarce
    scarce &= ~batch.x.isnan().all(0)
    # Such a column keeps one cell, made from its range: a constant is related to no other column.
    low, high = extremes(batch.x)
    value = low / 2 + high / 2
    value[list(categorical)] = low[list(categorical)]
    if limits:  # in a censored column, even having a value tells something of a row
        value.masked_fill_(limits.side.to(x.device) != 0, torch.nan)
    x.masked_fill_(scarce, torch.nan)
    x[0] = value.where(scarce, x[0])
    keys = batch.keys and batch.keys._replace(named=torch.zeros_like(batch.keys.named))
    return batch._replace(x=x, keys=keys), Withheld(positions(changed), positions(scarce))


def _unusual(x: Tensor) -> Tensor:
    """True at the cells that differ from their column's median."""
    return (x != quantiles(x, 0.5, lower=True)) & ~x.isnan()
