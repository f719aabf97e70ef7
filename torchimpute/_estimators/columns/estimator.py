"""Local least squares turned sideways: a ridge regression of each column on the most similar ones.

    zⱼ = Σₖ slopeⱼₖ · z[neighborⱼₖ] + score_slopesⱼ · scores + e,    e ~ N(0, noiseⱼ)

The scores of a factor model stand for all the columns that are not neighbours. A column's
regression is fitted on the rows that observed it. To fill a row, the factor model guesses its gaps
from its observed cells, and then all the regressions are applied to it a few times over.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.linalg.factors import Factors
from ..._core.parts import Form
from ..._core.stage import Stage
from ..._core.training import Training
from .rank import fit_factors
from .regressions import Regressions

N_SCORES = 32  # the strongest factors, the intercept among them
FEWEST_SWEEPS = 3  # unless they clearly lose; they gain too little for few hidden cells to show it
MOST_SWEEPS = 10
LEAST_SWEEP_GAIN = 0.002  # of the hidden cells' squared error
MOST_ROUNDS = 3
LEAST_ROUND_GAIN = 0.25  # of it, for the regressions to be fitted again on their own fills


@dataclass(frozen=True, eq=False)
class ColumnNeighbors(Estimator):
    """Two estimates of each gap: the regressions', and that of the factors which they start at."""

    name = "column_neighbors"
    n_estimates = 2

    factors: Factors
    neighbors: Annotated[Tensor, Form("features", None, below="features")]
    slopes: Annotated[Tensor, Form("features", None)]  # on the neighbours, then on the scores
    residual_variance: Annotated[Tensor, Form("features")]
    priors: tuple[float, float]  # the slopes' prior variance in all: neighbours', then scores'
    chained: bool  # whether the slopes were fitted on earlier regressions' fills
    sweeps: int = 1
    damping: float = 0.7  # two gaps that predict each other would oscillate with full steps

    def is_consistent(self) -> bool:
        return 0 < self._n_scores <= self.factors.loadings.shape[1] and self.sweeps > 0

    @classmethod
    def applies(cls, training: Training) -> bool:
        """Where a full Gaussian is too large or singular, or has few rows to learn from."""
        rows, features = len(training.x), len(training.encoding.source)
        return not training.is_narrow or (features >= 32 and 4 * features > rows)

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        z, known, shown = (
            t[training.some_rows] for t in (training.z, training.known, training.shown)
        )
        return cls.learn(z, shown, known & ~shown)

    def refit(self, training: Training, stage: Stage) -> Self:
        return self.relearn(training.z[training.some_rows], training.known[training.some_rows])

    def predict(self, chunk: Chunk) -> Prediction:
        return self.regress(chunk.z, chunk.observed)

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        features, rank = self.factors.loadings.shape
        return features * (rank + 20) + 6 * rank * rank

    @classmethod
    def learn(cls, z: Tensor, shown: Tensor, hidden: Tensor) -> Self:
        """From the `shown` cells. The `hidden` ones choose the settings."""
        factors = fit_factors(z, shown, hidden)
        filled, scores = first = _start(factors, z, shown)
        models, errors = [], [_error(filled, z, hidden)]
        for done in range(MOST_ROUNDS):
            problem = Regressions.of(factors, filled, scores, shown)
            priors = problem.choose(z, hidden)
            model = cls(factors, *problem.solve(priors), priors, chained=done > 0)
            filled, sweeps = _best_sweep(model._sweep(*first, shown), z, hidden)
            models.append(model.replace(sweeps=sweeps))
            errors.append(_error(filled, z, hidden))
            if not errors[-1] < errors[-2] * (1 - LEAST_ROUND_GAIN):
                break
        return models[errors.index(min(errors[1:]), 1) - 1]

    def relearn(self, z: Tensor, observed: Tensor) -> Self:
        """From all the `observed` cells, with the same settings."""
        factors = self.factors
        factors = factors.update(z, observed, factors.scores(z, observed), factors.noise)
        filled, scores = _start(factors, z, observed)
        if self.chained:
            filled = self.regress(z, observed).estimates[:, 0]
        found = Regressions.of(factors, filled, scores, observed).solve(self.priors)
        return self.replace(
            factors=factors, neighbors=found[0], slopes=found[1], residual_variance=found[2]
        )

    def regress(self, z: Tensor, observed: Tensor) -> Prediction:
        scores = self.factors.scores(z, observed)
        (guess, unsure), strongest = self.factors.decode(scores), self._n_scores
        states = self._sweep(z.where(observed, guess), scores.mean[:, :strongest], observed)
        filled = next(itertools.islice(states, self.sweeps - 1, None))
        unknown = unsure * ~observed, scores.variance[:, :strongest]
        variance = self.residual_variance + _combine(*unknown, self.neighbors, self.slopes.square())
        return Prediction(torch.stack([filled, guess], 1), variance)

    @property
    def _n_scores(self) -> int:
        return self.slopes.shape[1] - self.neighbors.shape[1]

    def _sweep(self, filled: Tensor, scores: Tensor, observed: Tensor) -> Iterator[Tensor]:
        """The rows after each application of all the regressions at once, without end."""
        for step in itertools.chain([1.0], itertools.repeat(self.damping)):
            estimates = _combine(filled, scores, self.neighbors, self.slopes)
            filled = filled.where(observed, filled.lerp(estimates, step))
            yield filled


def _start(factors: Factors, z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """z with the factors' guesses at its gaps, and the strongest scores."""
    scores = factors.scores(z, observed).mean
    return z.where(observed, scores @ factors.loadings.T), scores[:, :N_SCORES]


def _combine(values: Tensor, scores: Tensor, neighbors: Tensor, slopes: Tensor) -> Tensor:
    """Σₖ slopeⱼₖ · values[neighborⱼₖ] + score_slopesⱼ · scores; (rows, features)."""
    k = neighbors.shape[1]
    if values.requires_grad:  # embedding_bag has no second derivative
        summed = (values[:, neighbors] * slopes[:, :k]).sum(2)
    else:  # the same sum, without a (rows, features, K) tensor
        table, bags = values.T.contiguous(), torch.nn.functional.embedding_bag
        summed = bags(neighbors, table, mode="sum", per_sample_weights=slopes[:, :k]).T
    return summed + scores @ slopes[:, k:].T


def _best_sweep(states: Iterator[Tensor], z: Tensor, hidden: Tensor) -> tuple[Tensor, int]:
    """The last state that gains on the hidden cells, and how many sweeps it took."""
    best, count = next(states), 1
    for state in itertools.islice(states, MOST_SWEEPS - 1):
        needed = LEAST_SWEEP_GAIN if count >= FEWEST_SWEEPS else -5 * LEAST_SWEEP_GAIN
        if not _error(state, z, hidden) < _error(best, z, hidden) * (1 - needed):
            break
        best, count = state, count + 1
    return best, count


def _error(filled: Tensor, z: Tensor, hidden: Tensor) -> float:
    return float(((filled - z) * hidden).square().sum())
