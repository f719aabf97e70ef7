"""One Gaussian for the whole table, fitted by EM with a shrinkage that hidden cells choose."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from .._core.backend import Backend
from .._core.constants import FEWEST_CELLS
from .._core.estimator import Chunk, Estimator, Prediction
from .._core.holdout.holdout import stop_early
from .._core.linalg.gaussian import EM, Normal, Shrinkage, condition
from .._core.stage import Stage
from .._core.training import Training

COOLING = 0.4  # the shrinkage falls by this factor at each step, from 1 down to about 1e-9
MOST_STEPS = 24
UNCHECKED_STEPS = 4  # where there are too few hidden cells to judge by


@dataclass(frozen=True, eq=False)
class Gaussian(Estimator):
    """The conditional mean under Σ = S + shrinkage · diag(variance), for the expected scatter S."""

    name = "gaussian"

    normal: Normal
    shrinkage: float

    @classmethod
    def applies(cls, training: Training) -> bool:
        return training.is_narrow

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        """The shrinkage falls as EM runs, until the hidden cells stop gaining.

        So a table that is almost exactly linear keeps its exactness, and a short or noisy one
        stays regularized.
        """
        rows, z, hidden, _ = training.encoded(training.sample)
        (mean, variance), shown = training.moments, training.shown[rows]
        em, weights = EM(z, shown, training.backend), hidden / variance

        def steps(count: int) -> Iterator[tuple[Self, float]]:
            normal = em.maximize(z.where(shown, mean), 0.0, _shrinking(1.0, training))
            for step in range(count):
                improved, filled = em.step(normal, _shrinking(COOLING ** (step + 1), training))
                yield cls(normal, COOLING**step), float(((filled - z).square() * weights).sum())
                normal = improved

        if hidden.sum() < FEWEST_CELLS:
            return [*steps(UNCHECKED_STEPS)][-1][0]
        return stop_early(steps(MOST_STEPS), patience=2)

    def refit(self, training: Training, stage: Stage) -> Self:
        rows, normal = training.sample.rows, self.normal
        em = EM(training.z[rows], training.known[rows], training.backend)
        for _ in range(2):
            normal, _filled = em.step(normal, _shrinking(self.shrinkage, training))
        return self.replace(normal=normal)

    def predict(self, chunk: Chunk) -> Prediction:
        run, normal = chunk.backend.kernel("condition", condition), self.normal
        filled, _ = run(chunk.z, chunk.observed, normal.mean, normal.precision, chunk.n_gaps, False)
        return Prediction(filled[:, None])

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        return 0 if backend.fuses("condition") else 4 * n_gaps * len(self.normal.mean)


def _shrinking(shrinkage: float, training: Training) -> Shrinkage:
    return lambda covariance: covariance + (shrinkage * training.moments.variance).diag()
