"""Fit the Gaussian that pre-fills, by EM, with a shrinkage that hidden cells choose."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._options import Options
from .chunks import run_chunks
from .resolvent import inverse
from .stages import Stages

COOLING = 0.55  # the shrinkage falls by this factor at each step, from 1 down to about 1e-9
MOST_STEPS = 36
PATIENCE = 2  # steps without a gain
LEAST_GAIN = 0.003  # of the squared error
UNCHECKED_STEPS = 5  # where there are too few hidden cells to judge by
FEWEST_CELLS = 10


class Gaussian(NamedTuple):
    mean: Tensor  # (features,)
    precision: Tensor  # (features, features) the inverse covariance


class Learner(NamedTuple):
    """EM for Σ = S + shrinkage · diag(variance), where S is the expected covariance."""

    variance: Tensor  # (features,) of the observed cells; 1 for an inert feature
    options: Options
    stages: Stages

    def fit(
        self, z: Tensor, observed: Tensor, hidden: Tensor, mean: Tensor
    ) -> tuple[Gaussian, Gaussian]:
        """The Gaussians fitted without and with the `hidden` cells.

        The shrinkage cools as EM runs, until the hidden cells stop gaining. So a table that is
        almost exactly linear keeps its exactness, and a short or noisy one stays regularized.
        """
        shown = observed & ~hidden
        judged = int(hidden.sum()) >= FEWEST_CELLS
        model = self.maximize(z.where(shown, mean), 0.0, 1.0)
        best, best_step, least = model, 0, torch.inf
        for step in range(MOST_STEPS if judged else UNCHECKED_STEPS):
            filled, spread = self.expect(z, shown, model, spread=True)
            error = float(((filled - z).square() / self.variance * hidden).sum())
            if error < least * (1 - LEAST_GAIN) or not judged:
                best, best_step, least = model, step, error
            elif step - best_step >= PATIENCE:
                break
            model = self.maximize(filled, spread, COOLING ** (step + 1))
        whole = best
        for _ in range(2):
            whole = self.maximize(*self.expect(z, observed, whole, spread=True), COOLING**best_step)
        return best, whole

    def expect(
        self, z: Tensor, observed: Tensor, model: Gaussian, spread: bool
    ) -> tuple[Tensor, Tensor]:
        """z with conditional means at its gaps, and the sum of the conditional covariances."""

        def work(z: Tensor, observed: Tensor, n_gaps: int, memory: int) -> tuple[Tensor, Tensor]:
            return self.stages.condition(z, observed, *model, n_gaps, spread)

        def row_bytes(n_gaps: int) -> int:
            return 8 * z.shape[1] * (8 if self.stages.fused else 8 + 12 * n_gaps)

        filled, total = z.clone(), torch.zeros_like(model.precision)
        gaps = (~observed).sum(1)
        for rows, (part, summed) in run_chunks(
            work, (z, observed), gaps, row_bytes, self.options, z.device
        ):
            filled[rows] = part
            if spread:
                total += summed
        return filled, total

    def maximize(self, filled: Tensor, spread: Tensor | float, shrinkage: float) -> Gaussian:
        mean = filled.mean(0)
        centred = filled - mean
        covariance = (centred.T @ centred + spread) / len(filled)
        return Gaussian(mean, inverse(covariance + torch.diag(shrinkage * self.variance)))
