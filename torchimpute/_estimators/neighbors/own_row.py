"""Keep a fitted row from being its own donor once some of its cells are masked."""

from torch import Tensor

from ..._core.donors import Reference
from ..._core.estimator import Chunk


def without_own_row(found: Tensor, chunk: Chunk, reference: Reference) -> Tensor:
    """The neighbours that were `found`, with one to spare, less each row's own."""
    own = chunk.batch.own
    assert own is not None
    itself = (reference.rows[found] == own[:, None]) & (found >= 0)
    kept = found.masked_fill(itself, -1).gather(1, itself.byte().argsort(dim=1, stable=True))
    return kept[:, : reference.k + reference.edge]
