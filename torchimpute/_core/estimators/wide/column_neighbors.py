"""Local least squares turned sideways: a ridge regression of each column on its look-alikes.

    zⱼ = Σₖ slopeⱼₖ · z[neighborⱼₖ] + score_slopesⱼ · scores + e,    e ~ N(0, noiseⱼ)

The scores of a low-rank Gaussian stand for all the columns that are not neighbours. A column's
regression is fitted on the rows that observed it. To fill a row, the Gaussian guesses its gaps from
its observed cells, and then all the regressions are applied to it a few times over.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...parts import Part
from .column_ridge import Regressions
from .low_rank import LowRankGaussian

N_SCORES = 32  # the strongest factors, the intercept among them
FEWEST_SWEEPS = 3  # unless they clearly lose; they gain too little for few hidden cells to show it
MOST_SWEEPS = 10
LEAST_SWEEP_GAIN = 0.002  # of the hidden cells' squared error
MOST_ROUNDS = 3
LEAST_ROUND_GAIN = 0.25  # of it, for the regressions to be fitted again on their own fills


@dataclass(frozen=True, eq=False)
class ColumnRegressions(Part):
    """Two estimates of each gap: the regressions', and that of the Gaussian which they start at."""

    name = "column_regressions"

    gaussian: LowRankGaussian
    neighbors: Tensor  # (features, K)
    slopes: Tensor  # (features, K + scores) on the neighbours, then on the scores
    noise: Tensor  # (features,)
    priors: tuple[float, float]  # the slopes' prior variance in all: neighbours', then scores'
    chained: bool  # whether the slopes were fitted on earlier regressions' fills
    sweeps: int = 1
    damping: float = 0.7  # two gaps that predict each other would oscillate with full steps

    @staticmethod
    def fit(z: Tensor, observed: Tensor, hidden: Tensor) -> "ColumnRegressions":
        """Fit without the `hidden` cells, which choose the settings. All are (rows, features)."""
        shown = observed & ~hidden
        gaussian = LowRankGaussian.fit(z, observed, hidden)
        filled, scores = first = _start(gaussian, z, shown)
        models, errors = [], [_error(filled, z, hidden)]
        for done in range(MOST_ROUNDS):
            problem = Regressions.of(gaussian, filled, scores, shown)
            priors = problem.choose(z, hidden)
            model = ColumnRegressions(gaussian, *problem.solve(priors), priors, chained=done > 0)
            filled, sweeps = _best_sweep(model._sweep(*first, shown), z, hidden)
            models.append(replace(model, sweeps=sweeps))
            errors.append(_error(filled, z, hidden))
            if not errors[-1] < errors[-2] * (1 - LEAST_ROUND_GAIN):
                break
        return models[errors.index(min(errors[1:]), 1) - 1]

    def refit(self, z: Tensor, observed: Tensor) -> "ColumnRegressions":
        """Fit on all the `observed` cells, with the same settings."""
        gaussian = self.gaussian.refit(z, observed)
        filled, scores = _start(gaussian, z, observed)
        if self.chained:
            filled = self.complete(z, observed)
        problem = Regressions.of(gaussian, filled, scores, observed)
        neighbors, slopes, noise = problem.solve(self.priors)
        return replace(self, gaussian=gaussian, neighbors=neighbors, slopes=slopes, noise=noise)

    def predict(self, z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Estimates (rows, 2, features) and the variance (rows, features), meant for the gaps."""
        scores = self.gaussian.scores(z, observed)
        guess, doubt = self.gaussian.decode(scores)
        strongest = self.slopes.shape[1] - self.neighbors.shape[1]
        states = self._sweep(z.where(observed, guess), scores.mean[:, :strongest], observed)
        filled = next(itertools.islice(states, self.sweeps - 1, None))
        unknown = doubt * ~observed, scores.variance[:, :strongest]
        variance = self.noise + _combine(*unknown, self.neighbors, self.slopes.square())
        return torch.stack([filled, guess], 1), variance

    def complete(self, z: Tensor, observed: Tensor) -> Tensor:
        """z with the regressions' estimates at its gaps: the donors' first guesses."""
        return self.predict(z, observed)[0][:, 0]

    def row_bytes(self) -> int:
        """An upper bound on the working memory of one row in `predict`, without autograd."""
        return self.gaussian.row_bytes() + 8 * 12 * len(self.noise)

    def _sweep(self, filled: Tensor, scores: Tensor, observed: Tensor) -> Iterator[Tensor]:
        """The rows after each application of all the regressions at once, without end."""
        for step in itertools.chain([1.0], itertools.repeat(self.damping)):
            estimates = _combine(filled, scores, self.neighbors, self.slopes)
            filled = filled.where(observed, filled.lerp(estimates, step))
            yield filled


def _start(gaussian: LowRankGaussian, z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """z with the Gaussian's guesses at its gaps, and the strongest scores."""
    scores = gaussian.scores(z, observed).mean
    return z.where(observed, scores @ gaussian.loadings.T), scores[:, :N_SCORES]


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
