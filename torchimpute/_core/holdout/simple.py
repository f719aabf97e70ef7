"""Ways to hide cells that only `evaluate` offers. Each leaves every column a known cell."""

import torch
from torch import Tensor

from ..columnwise import sort_columns
from ..seeded import mix, uniforms
from .holdout import Holdout

FEWEST_LEFT = 3  # values that a column keeps under a raised limit


def scattered(x: Tensor, share: float, most_rows: int, seed: int) -> Holdout:
    """A share of each column's known cells, at random."""
    rows = _shuffled(x, seed)[:most_rows].sort().values
    return Holdout(rows, x[rows], _least(x[rows], uniforms(mix(rows, seed, 1), x.shape[1]), share))


def extreme(x: Tensor, share: float, seed: int, *, high: bool) -> Holdout:
    """Each column's lowest or highest values, as a detection limit would take them."""
    rows = _shuffled(x, seed)
    return Holdout(rows, x[rows], _least(x[rows], -x[rows] if high else x[rows], share))


def given(x: Tensor, mask: Tensor, seed: int) -> Holdout:
    """The known cells of a mask."""
    rows = _shuffled(x, seed)
    return Holdout(rows, x[rows], (mask & ~x.isnan())[rows])


def raise_limit(x: Tensor, side: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Hide about `share` of each censored column's values, from the end where its gaps lie.

    x is (rows, columns) with NaN at gaps, and `side` (columns,) is 1, −1 or 0. Returns the hidden
    cells, and each column's raised limit, NaN where nothing is hidden. Ties stay together.
    """
    signed = side * x
    count = (~x.isnan()).sum(0, keepdim=True)
    place = (share * count).ceil().long().minimum(count - FEWEST_LEFT).clamp_min(0)
    limit = sort_columns(signed).T.gather(0, place)[0]
    hidden = signed < limit
    return hidden, (side * limit).where(hidden.any(0), torch.nan)


def has_runs(x: Tensor) -> bool:
    """Whether a gap makes one in the next row far likelier, in columns that have many runs."""
    gaps = x.isnan()
    counts, followed = gaps.sum(0).double(), (gaps[1:] & gaps[:-1]).sum(0)
    chance, several = counts.square() / len(x), counts - followed >= 3
    beyond, possible = (followed - chance)[several].sum(), (counts - chance)[several].sum()
    return bool(beyond >= 10 and beyond > 0.6 * possible)


def _shuffled(x: Tensor, seed: int) -> Tensor:
    return mix(torch.arange(len(x), device=x.device), seed).argsort()


def _least(x: Tensor, keys: Tensor, share: float) -> Tensor:
    """True at this share of each column's known cells: those with the least keys."""
    known = ~x.isnan()
    counts = (share * known.sum(0).double()).round().clamp_min(1).clamp_max(known.sum(0) - 1)
    return keys.where(known, torch.inf).argsort(dim=0, stable=True).argsort(0) < counts
