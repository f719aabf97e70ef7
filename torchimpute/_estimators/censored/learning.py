"""Fit the model of censored values by EM, with one sweep of expectation propagation in each E step.

A factor model comes first, and is all that a wide table gets. Otherwise the covariance then moves
from the factors' to the table's own, Σ = (1 − α) S + α (W Wᵀ + diag(d)), while hidden cells gain.
"""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.constants import FEWEST_CELLS, LEAST_VARIANCE, PRIOR_CELLS, WIDEST_COVARIANCE
from ..._core.holdout.holdout import stop_early
from ..._core.linalg.factors import Factors, Targets, left_out, principal_components
from ..._core.linalg.gaussian import EM, Moments, Normal, Sites
from .detection import DAMPING, Detection, DetectionLearner

MOST_FACTORS = 20
STEPS = 8  # of the factor model, and of the last model once the hidden cells are restored
COOLING = 0.6  # α falls by this factor at each step
MOST_STEPS = 40
MOST_PRIOR_ROWS = 10  # for each feature: the cap on α · rows, the factor model's weight
MOST_LEVERAGE = 0.6
PRIOR_ROWS = 3  # the weight of the typical feature's noise beside one feature's own


def learn(
    z: Tensor, observed: Tensor, hidden: Tensor, side: Tensor, limit: Tensor, limits: Tensor | None
) -> tuple[Normal | Factors, Detection, Tensor, Moments]:
    """The model of the rows, the detection, a gain on the variances, and every cell's cavity.

    The `hidden` cells choose α and the gain, and are then restored. `side` (features,) is 1 below,
    −1 above and 0 where gaps are ordinary. `limit` (features,) and `limits` (rows, features) are
    the limits that were given, in z's units, and NaN elsewhere.
    """
    state = _State(z, observed, hidden, DetectionLearner(z, observed, side, limit), limits)
    for _ in range(STEPS):
        state.factor_step()
    if z.shape[1] <= WIDEST_COVARIANCE and hidden.sum() >= FEWEST_CELLS:
        state = stop_early(state.cool(), patience=4)
    gain = _gain(z, state.cavity, hidden)
    state.shown, em = observed, EM(z, observed)
    for _ in range(STEPS):
        state.learner = state.learner.hardened()
        state.factor_step() if state.shrinkage == 1 else state.full_step(em)
    model = state.model
    cavity = em.cavities(model, state.sites) if isinstance(model, Normal) else state.cavity
    return model, state.learner.detection, gain, cavity


class _State:
    """EM in progress. A step replaces its tensors, so a shallow copy is a snapshot."""

    def __init__(
        self,
        z: Tensor,
        observed: Tensor,
        hidden: Tensor,
        learner: DetectionLearner,
        limits: Tensor | None,
    ) -> None:
        self.z, self.gaps, self.hidden, self.shown = z, ~observed, hidden, observed & ~hidden
        self.learner, self.limits = learner, limits
        self.sites = Sites(torch.zeros_like(z), torch.zeros_like(z))
        self.cavity = Moments(torch.zeros_like(z), torch.ones_like(z))
        self.filled, self.noise, self.shrinkage = z * self.shown, torch.ones_like(z[0]), 1.0
        none = z.new_zeros(z.shape[1], 2)
        self.factors = Factors(none, none, self.noise)
        self.model: Normal | Factors = self.factors

    def factor_step(self) -> None:
        """Regress each feature on the leading scores, then fill each row from the loadings."""
        scores, prior = _scores(self.filled, self.noise)
        cells = Targets.of(self.z, self.shown, self.noise, self.sites)
        loadings, fitted = left_out(cells.T, Moments(scores, 0 * scores), 1 / prior)
        # With few rows each cell sways the loadings, so its cavity must leave it out of them.
        cavity = Moments(fitted.mean.T, fitted.variance.T + self.noise)
        mean, variance = self._absorb(cavity)
        trust, typical = self.noise / cavity.variance, self.noise.log().mean().exp()
        squares = (trust.square() * ((mean - cavity.mean).square() + variance)).sum(0)
        noise = (squares + PRIOR_ROWS * typical) / (trust.sum(0) + PRIOR_ROWS)
        self.noise = noise.clamp_min(LEAST_VARIANCE)
        self.factors = Factors(loadings, 0 * loadings, self.noise + fitted.variance.mean(1))
        self.model, self.cavity = (
            self.factors,
            self.factors.cavities(self.z, self.shown, 0, self.sites),
        )
        self.filled, _ = self._moments(self.cavity)

    def full_step(self, em: EM) -> None:
        target, model = self.factors.covariance, self.model
        least = LEAST_VARIANCE * torch.ones_like(self.noise).diag()
        if isinstance(model, Factors):
            model = Normal.of(model.loadings[:, 0], target + least)
        self.cavity = em.cavities(model, self.sites, gaps_only=True)
        self._absorb(self.cavity)
        self.model, self.filled = em.step(
            model, lambda own: own.lerp(target, self.shrinkage) + least, self.sites
        )

    def cool(self) -> Iterator[tuple["_State", float]]:
        """The state as α falls, with the hidden cells' mean absolute error.

        The squared error would be dominated by a few rows with no evidence.
        """
        em = EM(self.z, self.shown)
        for step in range(MOST_STEPS + 1):
            if step:
                self.shrinkage = COOLING**step
                self.full_step(em)
            # A long table needs little shrinkage, whatever a few hidden cells may suggest.
            if self.shrinkage * len(self.z) <= MOST_PRIOR_ROWS * self.z.shape[1]:
                yield copy.copy(self), float((self.filled - self.z)[self.hidden].abs().mean())

    def _absorb(self, cavity: Moments) -> Moments:
        """Update the detection and the sites. Returns the moments of every cell."""
        unexplained = self.gaps if self.limits is None else self.gaps & self.limits.isnan()
        self.learner = self.learner.step(*cavity, unexplained)
        detection = self.learner.detection.for_cells(self.limits)
        self.sites = detection.update(self.sites, cavity, self.gaps, DAMPING)
        return self._moments(cavity)

    def _moments(self, cavity: Moments) -> Moments:
        mean, variance = self.learner.detection.for_cells(self.limits).given_missing(*cavity)
        mean = self.z.where(self.shown, mean.where(self.gaps, cavity.mean))
        return Moments(mean, variance.where(self.gaps, cavity.variance) * ~self.shown)


def _gain(z: Tensor, cavity: Moments, hidden: Tensor) -> Tensor:
    """The hidden cells' mean squared standardized error, shrunk to the table's; (features,)."""
    ratios = ((z - cavity.mean).square() / cavity.variance).clamp_max(16) * hidden
    pooled = (ratios.sum() + FEWEST_CELLS) / (hidden.sum() + FEWEST_CELLS)
    own = (ratios.sum(0) + PRIOR_CELLS * pooled) / (hidden.sum(0) + PRIOR_CELLS)
    # Censored gaps are extrapolated, so errors in the slopes add more there than at hidden cells.
    return own.clamp_min(1) * (1 + min(z.shape[1] / len(z), MOST_LEVERAGE))


def _scores(filled: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A constant and the leading principal scores, (rows, 1 + rank), and a prior on each slope.

    A slope's variance is what its eigenvalue has above those that noise alone would give.
    """
    rows, width = filled.shape
    rank = max(1, min(MOST_FACTORS, rows // 2, width // 2))
    centred = (filled - filled.mean(0)) / (noise + 0.05 * noise.mean()).sqrt()
    centred = centred / centred.norm().clamp_min(LEAST_VARIANCE)
    values, scores = principal_components(centred, rank)
    bulk = values[rank:].sum() / max(1, min(rows - 1, width) - rank)
    edge = bulk * (1 + math.sqrt(min(rows, width) / max(rows, width)))
    prior = (values[:rank] - edge).clamp_min(LEAST_VARIANCE**2)
    constant = filled.new_ones(rows, 1)
    return torch.cat([constant, scores * rows**0.5], 1), torch.cat([10 * constant[0], prior])
