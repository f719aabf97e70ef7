"""Batched ridge regression: at a given penalty, at one chosen by GCV, and at none.

A design A is (rows, neighbors, features) and its targets B are (rows, neighbors, targets).
Nothing here knows of gaps: a missing feature or neighbour is a column or row of zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..constants import ROUNDING, TINY
from . import cholesky
from .cholesky import inverse
from .resolvent import resolve

GCV_GRID = (-8, 1, 37)  # as published: 37 powers of ten from -8 to 1, times the Gram trace
LEAST_ALPHA = 1e-13  # of the Gram matrix's trace; below it, λ is lost in rounding
LEAST_RESIDUAL = 1e-13  # of ‖B‖², likewise
TILT = 1e-9  # on each further λ's score, so that where GCV is flat rounding does not choose


class Problem(NamedTuple):
    """Ridge regressions reduced to their smaller side, n = min(neighbors, features)."""

    gram: Tensor  # (rows, n, n) AᵀA, or AAᵀ in the dual
    right: Tensor  # (rows, n, targets) AᵀB, or B in the dual
    total: Tensor  # (rows, targets) ‖B‖²
    alphas: Tensor  # (rows, penalties)
    effective: Tensor  # (rows,) the effective number of neighbours, K
    dual: bool
    soft: bool
    inflation: float  # on the degrees of freedom, if `soft`


Solver = Callable[[Problem], tuple[Tensor, Tensor]]


def slopes(gram: Tensor, right: Tensor, penalty: Tensor) -> Tensor:
    """(G + diag(penalty))⁻¹ c, for G (..., n, n), c (..., n, targets) and a penalty (..., n)."""
    return cholesky.solve(gram + torch.diag_embed(penalty), right)


def posterior(gram: Tensor, right: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """Those slopes, and R with RᵀR = (G + diag(penalty))⁻¹, their covariance under unit noise."""
    root = cholesky.inverse_root(gram + torch.diag_embed(penalty))
    return root.mT @ (root @ right), root


def gcv_weights(rss: Tensor, df: Tensor, count: Tensor, power: float = 0.5) -> Tensor:
    """Weights ∝ GCV^(-power · count) on the penalties, which lie along dimension 1."""
    free = (1 - df / count).clamp_min(1e-3)
    return torch.softmax(-power * count * (rss / free.square()).log(), 1)


def solve(problem: Problem) -> tuple[Tensor, Tensor]:
    """The solutions (rows, n, targets) and their λ (rows, targets).

    As published, a row takes the one λ that minimizes RSS / (K - df)², summed over its targets.
    With `soft`, each target averages its solutions with weights GCV^(-K/2), where df counts an
    intercept and is inflated; the λ reported is their geometric mean.
    """
    gram, right, total, alphas, count, dual, soft, inflation = problem
    path = resolve(gram, right, alphas)
    alphas, total = alphas.T.contiguous(), total.T.contiguous()[:, None]  # rows last, as in `path`
    if dual:
        rss = alphas.square() * path.norm
    else:
        rss = torch.maximum(total - path.fit - alphas * path.norm, LEAST_RESIDUAL * total)
    unused = alphas * path.trace  # df = n - unused
    if soft:
        weights = gcv_weights(rss + TINY, inflation * (1 + gram.shape[1] - unused), count)
    else:
        turns = torch.arange(len(alphas), dtype=alphas.dtype, device=alphas.device)[:, None]
        score = rss.sum(0) / (count - gram.shape[1] + unused).square() * (1 + TILT * turns)
        weights = (turns == score.argmin(0)).to(score.dtype)[None]
    return path.mix(weights), (weights * alphas.log()).sum(1).exp().T.expand(-1, right.shape[2])


def ridge(
    design: Tensor,
    targets: Tensor,
    at: Tensor | None,
    alphas: Tensor,
    count: Tensor,
    *,
    relative: bool,
    soft: bool,
    inflation: float = 1.0,
    solver: Solver = solve,
) -> tuple[Tensor, Tensor]:
    """at · (AᵀA + λI)⁻¹ AᵀB, and λ. With `at` None, the slopes themselves.

    `at` is (rows, points, features). `alphas` is (penalties,); if `relative`, in units of the
    Gram matrix's trace.
    """
    dual = design.shape[1] <= design.shape[2]
    gram = design @ design.mT if dual else design.mT @ design
    trace = gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
    trace = trace.where(trace > ROUNDING, 1.0)
    alphas = trace * alphas if relative else torch.maximum(alphas, LEAST_ALPHA * trace)
    right = targets if dual else design.mT @ targets
    total = targets.square().sum(1)
    x, alpha = solver(Problem(gram, right, total, alphas, count, dual, soft, inflation))
    if at is None:
        return (design.mT @ x if dual else x), alpha
    return (at @ design.mT if dual else at) @ x, alpha


def at_penalty(
    design: Tensor, weights: Tensor, targets: Tensor, point: Tensor, alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """A R AᵀWB and A R · point, for R = (AᵀWA + λI)⁻¹: the fitted values, and the hat's row.

    `weights` is (rows, neighbors, 1), `point` (rows, features, 1) and `alpha` (rows,).
    """
    root = (weights + 1e-12).sqrt()
    scaled, dual = design * root, design.shape[1] < design.shape[2]
    gram = scaled @ scaled.mT if dual else scaled.mT @ scaled
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += alpha[:, None].maximum(LEAST_ALPHA * diagonal.sum(1, keepdim=True) + ROUNDING)
    if dual:
        solved = inverse(gram) @ torch.cat([targets * root, scaled @ point], 2)
        return design @ (scaled.mT @ solved[..., :-1]), solved[..., -1:] / root
    both = design @ (inverse(gram) @ torch.cat([scaled.mT @ (targets * root), point], 2))
    return both[..., :-1], both[..., -1:]


def pseudo_inverse(design: Tensor, steps: int) -> Tensor:
    """A⁺ by the iteration X ← 2X - XAX (Ben-Israel, 1965), which needs no SVD.

    It inverts the singular values above about 2^(-steps / 2) of the largest, and the last product
    clears what rounding left in the null space.
    """
    if design.shape[1] < design.shape[2]:
        return pseudo_inverse(design.mT, steps).mT
    trace = design.square().sum((1, 2), keepdim=True)
    x = design.mT / trace.where(trace > ROUNDING, torch.inf)
    for _ in range(steps):
        x = torch.baddbmm(x, x @ design, x, beta=2, alpha=-1)
    return x @ design @ x
