"""`LocalRidge` for many more features than neighbours.

A graph solves for every feature, so the core's slopes would be features × features for each row.
Here the same products come in another order, and nothing is larger than neighbours × features.
"""

import torch
from torch import Tensor

from .._core.constants import TINY
from .._core.estimator import Prediction
from .._core.linalg.cholesky import inverse
from .._core.linalg.ridge import Problem, gcv_weights, ridge
from .._estimators.neighbors.local_ridge import LocalRidge
from .._estimators.neighbors.neighborhood import Neighborhood, Query, Regression

WIDE = 2  # features for each neighbour


def predict(estimator: LocalRidge, rows: Query) -> Prediction:
    wide = rows.z.shape[1] > WIDE * rows.reference.k
    return (_WithoutSlopes(**vars(estimator)) if wide else estimator).predict(rows)


class _WithoutSlopes(LocalRidge):
    def regress(self, rows: Query, near: Neighborhood) -> Regression:
        shares = self.weigh(near)
        count = 1 / shares.square().sum(1).clamp_min(1e-6)
        root = (shares * count[:, None] + TINY).sqrt()[:, :-1, None]
        level = shares[:, None] @ near.targets
        points = torch.nn.functional.pad(near.differences, (0, 0, 0, 1))  # the row itself is last
        points = (points - shares[:, None] @ near.differences) * rows.weights.sqrt()[:, None]
        offsets, alpha = ridge(
            points[:, :-2] * root, (near.targets[:, :-1] - level) * root, points, self.alphas,
            count, relative=self.relative, soft=True, inflation=self.inflation, solver=_solve,
        )  # fmt: skip
        fits = level + offsets
        return Regression(shares, fits[:, -1:], near.targets - fits[:, :-1], alpha)


def _solve(problem: Problem) -> tuple[Tensor, Tensor]:
    """`ridge.solve` for a soft, dual problem, holding the solutions of one λ at a time."""
    gram, right, alphas = problem.gram, problem.right, problem.alphas[..., None]
    n, count = gram.shape[1], problem.effective[:, None, None]
    inverses = inverse(gram[:, None] + alphas[..., None] * torch.eye(n, dtype=gram.dtype))
    each = inverses.unbind(1)
    rss = alphas.square() * torch.stack([(own @ right).square().sum(1) for own in each], 1)
    unused = alphas * inverses.diagonal(dim1=2, dim2=3).sum(2, keepdim=True)
    weights = gcv_weights(rss + TINY, problem.inflation * (1 + n - unused), count)
    mixed = torch.zeros_like(right)
    for own, weight in zip(each, weights.split(1, 1), strict=True):
        mixed = mixed + own @ (right * weight)
    return mixed, (weights * alphas.log()).sum(1).exp()
