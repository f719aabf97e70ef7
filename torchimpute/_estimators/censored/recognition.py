"""Recognize gaps that look censored, in a table that was not said to be."""

import torch
from torch import Tensor
from torch.special import ndtri

from ..._core.columnwise import quantiles
from ..._core.constants import FEWEST_CELLS
from ..._core.linalg import ridge

HINT_ROWS = 512
HINT_COLUMNS = 32
SIGNIFICANT = 3.0  # standard errors
AGREEING = 0.6  # the share of the tested columns that must point the same way
ABRUPT = 0.45  # see `_cut_off`: a normal has about 1.2, or 0.3 without its lowest quarter
BEYOND_CHANCE = 1.3  # times the squared correlation that chance gives
MANY_COLUMNS = 100


def looks_censored(sample: Tensor) -> int:
    """1 if the gaps look censored below, −1 if above, and else 0; (rows, numeric columns).

    Under censoring, a column has its gaps where the other columns predict a low (or high) value.
    That also happens when its gaps depend on a correlated column. So a column counts only if its
    own prediction explains its gaps better than any other column, or its values end abruptly.
    """
    sample = sample[:HINT_ROWS]
    if sample.shape[1] >= MANY_COLUMNS and (found := _across_columns(sample)):
        return found
    step = max(1, sample.shape[1] // HINT_COLUMNS)
    x = sample[:, ::step][:, :HINT_COLUMNS]
    gaps, rows = x.isnan(), len(x)
    judged = (gaps.sum(0) >= FEWEST_CELLS) & ((~gaps).sum(0) >= FEWEST_CELLS)
    if judged.sum() < 2:
        return 0
    pattern = _unit_length(gaps.double())
    if not _follows_anything(x, pattern[:, judged]):
        return 0
    z = _unit_length(_normal_scores(x))
    own = (pattern * _unit_length(_predictions(z, ~gaps))).sum(0)
    side = -own.sign()
    fuller = gaps.sum(0)[:, None] < gaps.sum(0) / 2  # only a column that is there can drive gaps
    rival = ((z.T @ pattern).abs() * fuller).amax(0)
    clear = judged & (own.abs() > SIGNIFICANT / rows**0.5)
    votes = side * (clear & ((own.abs() > 1.1 * rival) | _cut_off(x, side)))
    verdict = votes.sum() / judged.sum()
    return int(verdict.sign() * (verdict.abs() >= AGREEING))


def _follows_anything(x: Tensor, pattern: Tensor) -> bool:
    """Whether the gaps correlate with any column. Random gaps stop at this cheap test."""
    signs = _unit_length((x - x.nanmean(0)).sign().nan_to_num().double())
    return bool((signs.T @ pattern).square().mean() * len(x) > BEYOND_CHANCE)


def _predictions(z: Tensor, observed: Tensor) -> Tensor:
    """Each column's ridge regression on the others, fitted where it is observed."""
    design = z * observed.T[..., None]  # (columns, rows, columns)
    penalty = torch.full_like(z[0], 0.05 + 2 * z.shape[1] / len(z))
    own = torch.ones_like(penalty).diag()[..., None]  # picks column j of the jth inverse
    precision = ridge.slopes(design.mT @ design, own, penalty)[..., 0].T
    return z - z @ precision / precision.diagonal()


def _cut_off(x: Tensor, side: Tensor) -> Tensor:
    """True for a column that ends abruptly on that side, with no tail and no heap of ties."""
    x = side * x.log().where(~(x <= 0).any(0), x).double()
    end, next_in, near, middle = quantiles(x, 0, 0.03, 0.1, 0.5)
    return (next_in > end) & (near - end < ABRUPT * (middle - near))


def _across_columns(x: Tensor) -> int:
    """With many columns from one instrument, those with the lowest values have the most gaps."""
    x = x[:, (~x.isnan()).any(0)]
    pair = torch.stack([x.nanmean(0).double(), x.isnan().double().mean(0)], 1)
    correlation = _unit_length(_normal_scores(pair)).prod(1).sum()
    return int(-correlation.sign() * (correlation.abs() > 0.5)) if len(pair) >= MANY_COLUMNS else 0


def _normal_scores(x: Tensor) -> Tensor:
    """Φ⁻¹ of each value's mid-rank in its column, and 0 at gaps."""
    columns = x.T.nan_to_num(torch.inf).contiguous()
    ordered = columns.sort(1).values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    return ndtri(ranks.T.double() / (2 * (~x.isnan()).sum(0))).where(~x.isnan(), 0.0)


def _unit_length(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x - x.mean(0), dim=0)
