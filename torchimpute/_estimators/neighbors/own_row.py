"""Keep a fitted row from being its own donor once some of its cells are masked."""

import torch
from torch import Tensor

from ..._core.batch import UNKNOWN_ROW
from ..._core.donors import Reference
from ..._core.estimator import Chunk

NEAREST = 4  # donors that are compared with the row; one that equals it is at distance 0


def without_own_row(found: Tensor, chunk: Chunk, reference: Reference) -> Tensor:
    """The neighbours that were `found` without each row's own, and then that one or -1."""
    assert chunk.batch.own is not None
    own = chunk.batch.own[:, None]
    itself = reference.rows[found] == own
    copy = _unmasked_copy(found[:, :NEAREST], chunk, reference)
    itself[:, :NEAREST] |= copy & (own == UNKNOWN_ROW)
    itself &= found >= 0
    others = found.masked_fill(itself, -1).gather(1, itself.byte().argsort(dim=1, stable=True))
    return torch.cat([others, found.masked_fill(~itself, -1).amax(1, keepdim=True)], 1)


def _unmasked_copy(found: Tensor, chunk: Chunk, reference: Reference) -> Tensor:
    """True at the first donor that has all of the row's values.

    A fitted row with only its own gaps has not been masked, so such a donor is another row.
    Where all the nearest have those values they are common, and give nothing away.
    """
    x = chunk.batch.x.detach()
    x = reference.as_given(x.where(chunk.encoding.inliers(x), torch.nan))
    same = ((reference.values[found].to(x.dtype) == x[:, None]) | x.isnan()[:, None]).all(2)
    masked = ~reference.holds(x) & ~same.all(1)
    return same & (same.cumsum(1) == 1) & masked[:, None]
