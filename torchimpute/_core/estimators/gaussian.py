"""One Gaussian for the whole table, fitted by EM with a shrinkage that hidden cells choose."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._runtime.chunks import run_chunks
from ..backend import Backend
from ..donors import Reference
from ..gaps import Gaps
from ..linalg.resolvent import inverse
from ..parts import Form
from .contract import GlobalEstimator, Training

WIDEST = 256  # features; a wider table never forms a features × features matrix
COOLING = 0.4  # the shrinkage falls by this factor at each step, from 1 down to about 1e-9
MOST_STEPS = 24
PATIENCE = 2  # steps without a gain
LEAST_GAIN = 0.003  # of the squared error
UNCHECKED_STEPS = 4  # where there are too few hidden cells to judge by
FEWEST_CELLS = 10


def is_narrow(training: Training) -> bool:
    """Whether a features × features matrix can be afforded, and estimated."""
    rows, features = training.z.shape
    return features <= min(rows, WIDEST)


@dataclass(frozen=True, eq=False)
class Gaussian(GlobalEstimator):
    """The conditional mean under Σ = S + shrinkage · diag(variance), for the expected scatter S."""

    name = "gaussian"

    mean: Annotated[Tensor, Form("features")]
    precision: Annotated[Tensor, Form("features", "features")]  # Σ⁻¹
    shrinkage: float

    @classmethod
    def applies(cls, training: Training) -> bool:
        return is_narrow(training)

    @classmethod
    def fit(cls, training: Training) -> Self:
        """The shrinkage cools as EM runs, until the hidden cells stop gaining.

        So a table that is almost exactly linear keeps its exactness, and a short or noisy one
        stays regularized.
        """
        rows, z, hidden, _ = training.encoded_trial
        shown = training.shown[rows]
        judged = int(hidden.sum()) >= FEWEST_CELLS
        model = cls._maximize(z.where(shown, training.mean), 0.0, 1.0, training)
        best, best_step, least = model, 0, torch.inf
        for step in range(MOST_STEPS if judged else UNCHECKED_STEPS):
            filled, spread = model._expect(z, shown, training)
            error = float(((filled - z).square() / training.variance * hidden).sum())
            if error < least * (1 - LEAST_GAIN) or not judged:
                best, best_step, least = model, step, error
            elif step - best_step >= PATIENCE:
                break
            model = cls._maximize(filled, spread, COOLING ** (step + 1), training)
        return best

    def refit(self, training: Training) -> Self:
        rows, z, *_ = training.encoded_trial
        model = self
        for _step in range(2):
            filled, spread = model._expect(z, training.known[rows], training)
            model = self._maximize(filled, spread, self.shrinkage, training)
        return model

    def complete(self, z: Tensor, observed: Tensor, n_gaps: int, backend: Backend) -> Tensor:
        run = backend.twin("condition", condition)
        return run(z, observed, self.mean, self.precision, n_gaps, False)[0]

    def cells(self, reference: Reference, n_gaps: int, backend: Backend) -> int:
        return 0 if backend.fuses("condition") else 4 * n_gaps * len(self.mean)

    def _expect(self, z: Tensor, observed: Tensor, training: Training) -> tuple[Tensor, Tensor]:
        """z with conditional means at its gaps, and the sum of the conditional covariances."""
        run = training.backend.twin("condition", condition)

        def work(z: Tensor, observed: Tensor, n_gaps: int, memory: int) -> tuple[Tensor, Tensor]:
            return run(z, observed, self.mean, self.precision, n_gaps, True)

        def row_bytes(n_gaps: int) -> int:
            return 8 * z.shape[1] * (8 if training.backend.fuses("condition") else 8 + 12 * n_gaps)

        filled, total = z.clone(), torch.zeros_like(self.precision)
        for rows, (part, summed) in run_chunks(
            work, (z, observed), (~observed).sum(1), row_bytes, training.options, z.device
        ):
            filled[rows] = part
            total += summed
        return filled, total

    @classmethod
    def _maximize(
        cls, filled: Tensor, spread: Tensor | float, shrinkage: float, training: Training
    ) -> Self:
        mean = filled.mean(0)
        centred = filled - mean
        covariance = (centred.T @ centred + spread) / len(filled)
        return cls(mean, inverse(covariance + torch.diag(shrinkage * training.variance)), shrinkage)


def condition(
    z: Tensor, observed: Tensor, mean: Tensor, precision: Tensor, n_gaps: int, spread: bool
) -> tuple[Tensor, Tensor]:
    """zₘ = μₘ - Pₘₘ⁻¹ Pₘₒ (zₒ - μₒ), for a row's missing (m) and observed (o) features.

    Returns z with its gaps filled and, if `spread` is asked for, the conditional covariances
    Pₘₘ⁻¹ summed over the rows, (features, features), which EM needs.
    """
    gaps = Gaps.of(observed, n_gaps)
    both = gaps.real[:, :, None] & gaps.real[:, None]
    block = precision[gaps.index[:, :, None], gaps.index[:, None]]
    covariance = inverse(block.where(both, torch.eye(n_gaps, dtype=z.dtype, device=z.device)))
    pull = gaps.take((((z - mean) * observed) @ precision)[:, None])
    filled = z.where(observed, mean - gaps.put(pull @ covariance)[:, 0])
    if not spread:
        return filled, z.new_empty(0)
    return filled, gaps.indicators().T @ gaps.put(covariance).flatten(0, 1)
