"""Many small regressions, one for each feature and class of gap, that borrow from one another."""

import torch
from torch import Tensor

from ..._core.columnwise import totals_by
from ..._core.linalg import cholesky

PRIOR = 100.0  # the weight of the pooled regression, in cells
PASSES = 3


def fit_weights(
    terms: Tensor, target: Tensor, worth: Tensor, cell: Tensor, shape: tuple[int, int]
) -> Tensor:
    """The weights of the (examples, terms) under Huber's loss; (terms, features, classes).

    `cell` is each example's place in a table of that `shape`, and `worth` how much it counts.
    """
    order = cell.argsort(stable=True)
    table, worth, cell = torch.column_stack([terms, target])[order], worth[order], cell[order]
    sizes = totals_by(cell, torch.ones_like(cell), shape[0] * shape[1])
    counts, weight = totals_by(cell, worth, len(sizes)).view(*shape, 1, 1), worth
    feature, noise = cell // shape[1], table.new_ones(())
    for _ in range(PASSES):
        parts = (table * weight.sqrt()[:, None]).split(sizes.tolist())
        weights = _solve(
            torch.stack([own.T @ own for own in parts]).unflatten(0, shape), counts, noise
        )
        error = (table[:, -1] - (table[:, :-1] * weights.flatten(0, 1)[cell]).sum(1)).abs()
        usual = (totals_by(cell, error, len(sizes)) / sizes.clamp_min(1))[cell] + 1e-9
        weight = worth * usual / error.maximum(usual)
        # The less that is left unexplained, the fewer cells it takes to pin the weights down.
        left, whole = (totals_by(feature, own.abs(), shape[0]) for own in (error, table[:, -1]))
        noise = ((left + 1e-9) / (whole + 1e-9)).square().mean().clamp(0.01, 1)
    return weights.permute(2, 0, 1).contiguous()


def _solve(gram: Tensor, counts: Tensor, noise: Tensor) -> Tensor:
    """One regression for all, a shift for each class, one for each feature, and one for both."""
    unit = (gram[..., -1:, -1:].sum(1, keepdim=True) + 1e-12) / (
        counts.sum(1, keepdim=True) + 1e-12
    )
    gram = gram / unit
    design, cross = gram[..., :-1, :-1], gram[..., :-1, -1:]
    usual = design.sum((0, 1)) / counts.sum().clamp_min(1)
    weights = torch.zeros_like(cross)
    for pooled, prior in ((0, 1), PRIOR / 2), (0, PRIOR), (1, PRIOR), (None, 4 * PRIOR):
        own, right, count = (
            t if pooled is None else t.sum(pooled, keepdim=True)
            for t in (design, cross - design @ weights, counts)
        )
        metric = (own + usual) / (count + 1)
        metric = metric + 0.02 * (metric.diagonal(0, -2, -1) + 1e-6).diag_embed()
        weights = weights + cholesky.solve(own + noise * prior * metric, right)
    return weights[..., 0]
