"""Ways to choose the cells of a trial."""

import torch
from torch import Tensor

from .encodings import Encoding
from .seeded import some_rows, uniform

HIDDEN_SHARE = 0.1
MOST_ROWS = 4096
MOST_CELLS = 2**18


def scattered(x: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """A tenth of the usable cells in a bounded sample of the rows. Every row keeps one."""
    most = min(MOST_ROWS, max(64, MOST_CELLS // len(encoding.source)))
    rows = some_rows(len(x), most, x.device)
    usable = encoding.evidence(x[rows]) & (encoding.scale[encoding.first] > 0)
    hidden = usable & (uniform(*usable.shape, device=x.device) < HIDDEN_SHARE)
    return rows, hidden & (usable & ~hidden).any(1, keepdim=True)


def by_column(x: Tensor, share: float, seed: int, most_rows: int) -> tuple[Tensor, Tensor]:
    """A share of each column's known cells, at random. Every column keeps one."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(len(x), generator=generator)[:most_rows].sort().values
    known = ~x[rows].isnan()
    keys = torch.rand(known.shape, generator=generator, dtype=torch.float64).where(known, 2.0)
    counts = (share * known.sum(0).double()).round().clamp_min(1).clamp_max(known.sum(0) - 1)
    return rows, keys.argsort(0).argsort(0) < counts
