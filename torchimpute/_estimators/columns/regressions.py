"""Fit a ridge regression of each column on its neighbours and on the rows' factor scores.

    slopesⱼ = (XᵀX + noiseⱼ · diag(1 / prior))⁻¹ Xᵀzⱼ,    X = [z[neighborsⱼ], scores]

Only the rows that observed column j count. A slope's prior variance grows with its neighbour's
weight, and the noise is what the factor model leaves, so an exact table gets an exact fit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.constants import BLOCK_CELLS, LEAST_VARIANCE
from ..._core.linalg import ridge
from ..._core.linalg.factors import Factors
from .search import nearest_columns

N_NEIGHBORS = 32
PRIORS = (0.2, 0.08, 0.5, 2.0, 10.0, 100.0, 1000.0)  # the first is used if no cell is hidden
SCORE_PRIORS = (0.3, 0.1, 0.03, 1.0, 3.0, 0.0)  # likewise
SEARCH_CELLS = 2**16  # whole columns with about this many cells choose between them
SHARED = 0.5  # of the factors' part is left out of the search, since the scores bring it anyway


class Regressions(NamedTuple):
    """Every column's least-squares problem, for any prior."""

    factors: Factors
    columns: Tensor  # (features, rows) the filled table, transposed
    observed: Tensor  # (features, rows)
    scores: Tensor  # (rows, scores)
    neighbors: Tensor  # (features, K)
    weights: Tensor  # (features, K) the prior variances of their slopes

    @staticmethod
    def of(factors: Factors, filled: Tensor, scores: Tensor, observed: Tensor) -> "Regressions":
        """From a table with guesses at its gaps, (rows, features), and its rows' scores."""
        shared = scores @ factors.loadings[:, : scores.shape[1]].T
        found = nearest_columns(filled - SHARED * shared, N_NEIGHBORS)
        return Regressions(factors, filled.T.contiguous(), observed.T.contiguous(), scores, *found)

    def choose(self, z: Tensor, hidden: Tensor) -> tuple[float, float]:
        """The neighbours' prior, and then the scores', with the least error on hidden cells."""
        prior, _ = self._best([(prior, SCORE_PRIORS[0]) for prior in PRIORS], z, hidden)
        return self._best([(prior, other) for other in SCORE_PRIORS], z, hidden)

    def solve(self, priors: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        """The neighbours (features, K), the slopes (features, K + scores) and the noise."""
        slopes, explained = [], []
        for targets in self._chunks(1):
            _, gram, moment = self._equations(targets)
            found = self._ridge(targets, gram, moment, priors)
            slopes.append(found[..., 0])
            explained.append((found * moment).sum((1, 2)))
        # This is the residual plus the penalty, which a close fit to few rows cannot bring to 0.
        squares = (self.columns.square() * self.observed).sum(1) - torch.cat(explained)
        noise = (squares + self.factors.noise) / (self.observed.sum(1) + 1)
        return self.neighbors, torch.cat(slopes), noise.clamp_min(LEAST_VARIANCE)

    def _best(
        self, choices: list[tuple[float, float]], z: Tensor, hidden: Tensor
    ) -> tuple[float, float]:
        errors = z.new_zeros(len(choices))
        for targets in self._chunks(-(-z.numel() // max(SEARCH_CELLS, 64 * len(z)))):
            design, gram, moment = self._equations(targets)
            slopes = torch.cat([self._ridge(targets, gram, moment, one) for one in choices], 2)
            misses = design.mT @ slopes - z.T[targets, :, None]
            errors += (misses.square() * hidden.T[targets, :, None]).sum((0, 1))
        return choices[int(errors.argmin())]

    def _chunks(self, stride: int) -> tuple[Tensor, ...]:
        (features, rows), inputs = self.columns.shape, N_NEIGHBORS + self.scores.shape[1]
        targets = torch.arange(0, features, stride, device=self.columns.device)
        return targets.split(max(1, BLOCK_CELLS // (inputs * max(rows, inputs))))

    def _equations(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Xᵀ (targets, inputs, rows), and XᵀX and Xᵀy over the rows that observed the target."""
        scores = self.scores.T.expand(len(targets), -1, -1)
        design = torch.cat([self.columns[self.neighbors[targets]], scores], 1)
        kept = design * self.observed[targets, None]
        return design, kept @ design.mT, kept @ self.columns[targets, :, None]

    def _ridge(
        self, targets: Tensor, gram: Tensor, moment: Tensor, priors: tuple[float, float]
    ) -> Tensor:
        """(XᵀX + noise / prior)⁻¹ Xᵀy."""
        pad, count = torch.nn.functional.pad, self.scores.shape[1]
        prior = pad(priors[0] * self.weights[targets], (0, 1), value=1.0)  # the intercept's
        prior = pad(prior, (0, count - 1), value=priors[1] / count)
        return ridge.slopes(
            gram, moment, (self.factors.noise[targets, None] / prior).clamp(1e-9, 1e30)
        )
