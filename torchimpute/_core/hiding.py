"""Plain ways to choose the cells of a trial. Each leaves every column a known cell.

`copy_masking.py` has the way that `fit` uses.
"""

import torch
from torch import Tensor

from .trial import Trial

USUAL_RUN = 8  # rows, where a table's own gaps do not come in runs
MOST_SHIFTS = 16


def scattered(x: Tensor, share: float, most_rows: int, seed: int) -> Trial:
    """A share of each column's known cells, at random."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(len(x), generator=generator)[:most_rows].sort().values
    luck = torch.rand(x[rows].shape, generator=generator, dtype=torch.float64)
    return Trial(rows, x[rows], _unluckiest(x[rows], luck, share))


def extreme(x: Tensor, share: float, seed: int, *, high: bool) -> Trial:
    """Each column's lowest or highest values, as a detection limit would take them."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    return Trial(rows, x[rows], _unluckiest(x[rows], -x[rows] if high else x[rows], share))


def runs(x: Tensor, share: float, seed: int) -> Trial:
    """Runs of consecutive rows: copies of the table's own, or else `USUAL_RUN` in each column."""
    generator, gaps = torch.Generator().manual_seed(seed), x.isnan()
    stretches = torch.arange(len(x)) // min(USUAL_RUN, max(1, len(x) // 10))
    luck = torch.rand(int(stretches[-1]) + 1, x.shape[1], generator=generator, dtype=torch.float64)
    hidden = _unluckiest(x, luck[stretches], share)
    if has_runs(x):
        copied = _shifted(gaps, share, generator)
        usable = copied.any(0) & (~gaps & ~copied).any(0)
        hidden = copied.where(usable, _unluckiest(x, luck[stretches], share / 3))
    rows = torch.randperm(len(x), generator=generator)
    return Trial(rows, x[rows], hidden[rows])


def given(x: Tensor, mask: Tensor, seed: int) -> Trial:
    """The known cells of a mask."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    return Trial(rows, x[rows], (mask & ~x.isnan())[rows])


def has_runs(x: Tensor) -> bool:
    """Whether a gap makes one in the next row far likelier, in columns that have many runs."""
    gaps = x.isnan()
    counts, followed = gaps.sum(0).double(), (gaps[1:] & gaps[:-1]).sum(0)
    chance, several = counts.square() / len(x), counts - followed >= 3
    beyond, possible = (followed - chance)[several].sum(), (counts - chance)[several].sum()
    return bool(beyond >= 10 and beyond > 0.6 * possible)


def _shifted(gaps: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """The gaps moved to other rows, with their lengths and the columns that fail together."""
    hidden, wanted = torch.zeros_like(gaps), share * (~gaps).sum(0)
    stretches = torch.arange(len(gaps)) * 32 // len(gaps)
    density = gaps.double().mean(0)[gaps.any(0)].median()
    for _ in range(min(MOST_SHIFTS, int(share / density) + 1)):
        shift = int(torch.randint(len(gaps), (), generator=generator))
        kept = torch.randperm(32, generator=generator)[stretches] < 32 * share / density
        hidden |= gaps.roll(shift, 0) & kept[:, None] & ~gaps & (hidden.sum(0) < wanted)
    return hidden


def _unluckiest(x: Tensor, luck: Tensor, share: float) -> Tensor:
    known = ~x.isnan()
    counts = (share * known.sum(0).double()).round().clamp_min(1).clamp_max(known.sum(0) - 1)
    return luck.where(known, torch.inf).argsort(dim=0, stable=True).argsort(0) < counts
