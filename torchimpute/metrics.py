"""How close a filled table is to the truth, with one float64 score for each column.

Tables are tensors or arrays of shape (..., columns), and the scores come back as the kind that
`truth` is. A one-dimensional input is a single column. Cells that are NaN in `truth` are left out,
and a column with nothing to score gets NaN.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._core.columnwise import extremes
from ._tables.arrays import read_array, read_mask, refuse_infinity

__all__ = ["dac", "pac", "rmse"]


def rmse(truth: Any, filled: Any, missing: Any = None) -> Any:
    """√ mean (filled - truth)² over the cells where `missing` is True, or over all cells."""
    return _like(truth, _rmse(*_tables(truth, filled), _selection(truth, missing)))


def pac(truth: Any, filled: Any, missing: Any = None) -> Any:
    """Predictive accuracy: `rmse` as a percentage of the true column's range. Lower is better.

    A constant column has no range, and gets NaN.
    """
    true, made = _tables(truth, filled)
    low, high = extremes(true)
    share = _rmse(true, made, _selection(truth, missing)) / (high - low)
    return _like(truth, 100 * share.where(high > low, torch.nan))


def dac(truth: Any, filled: Any) -> Any:
    """Distributional accuracy: 100 · supₜ |F(t) - G(t)|. Lower is better.

    F and G are the empirical distribution functions of the whole true and the whole filled column,
    so this is their Kolmogorov–Smirnov statistic as a percentage.
    """
    true, made = _tables(truth, filled)
    known = ~true.isnan()
    true, made = (t.where(known, torch.inf).T.contiguous().sort(1).values for t in (true, made))
    steps = torch.cat([true, made], 1)
    below = [torch.searchsorted(table, steps, right=True) for table in (true, made)]
    return _like(truth, 100 * (below[0] - below[1]).abs().amax(1).double() / known.sum(0))


def _rmse(true: Tensor, made: Tensor, selected: Tensor) -> Tensor:
    scored = selected.to(true.device) & ~true.isnan()
    errors = (made - true).where(scored, 0.0)
    unit = errors.detach().abs().amax(0).clamp_min(1e-300)  # so that no square overflows
    return torch.linalg.vector_norm(errors / unit, dim=0) / scored.sum(0).double().sqrt() * unit


def _tables(truth: Any, filled: Any) -> tuple[Tensor, Tensor]:
    if np.shape(filled) != np.shape(truth):
        raise ValueError(
            f"filled has shape {tuple(np.shape(filled))} and truth has shape "
            f"{tuple(np.shape(truth))}; pass one value for each cell"
        )
    true, made = _columns(truth, "truth"), _columns(filled, "filled")
    made = made.to(true.device)
    if not len(true):
        raise ValueError("truth has no rows; pass at least one")
    if len(left := (made.isnan() & ~true.isnan()).nonzero()):
        raise ValueError(
            f"filled still has a gap at row {left[0, 0]}, column {left[0, 1]}; pass the true table "
            "first and the imputed one second"
        )
    return true, made


def _selection(truth: Any, missing: Any) -> Tensor:
    if missing is None:
        return torch.tensor(True)
    mask = read_mask(missing, np.shape(truth), "missing", "at the filled cells")
    return mask[:, None] if mask.ndim == 1 else mask.flatten(0, -2)


def _columns(data: Any, name: str) -> Tensor:
    x = read_array(data, name=name).x.double()
    x = x.T if np.ndim(data) == 1 else x
    refuse_infinity(x, name)
    return x


def _like(truth: Any, scores: Tensor) -> Any:
    scores = scores[0] if np.ndim(truth) == 1 else scores
    return scores if isinstance(truth, Tensor) else scores.detach().numpy()[()]
