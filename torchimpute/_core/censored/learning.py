"""Fit `Censored` by EM, with one sweep of expectation propagation in each E step.

A factor model comes first, and is all that a wide table gets. Otherwise the covariance then moves
from the factors' to the table's own, Σ = (1 − α) S + α (W Wᵀ + diag(d)), while hidden cells gain.
"""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .detection import DetectionLearner, Sites
from .estimator import DAMPING, Censored
from .normals import LEAST_NOISE, Factors, Full, Normal, evidence, regress
from .tail import Tail
from .unit_effects import UnitEffects

MOST_FACTORS = 20
FACTOR_STEPS = 8
WIDEST_FULL = 256
COOLING = 0.6  # α falls by this factor at each step
MOST_STEPS = 40
PATIENCE = 3  # steps without a gain
LEAST_GAIN = 0.003  # of the hidden cells' error
REFIT_STEPS = 8
FEWEST_CELLS = 10
MOST_LEVERAGE = 0.6
PRIOR_CELLS = 30  # the weight of all the features' gain beside one feature's own
PRIOR_ROWS = 3  # the weight of the typical feature's noise beside one feature's own
CHUNK = 2**22  # numbers in one batch of matrices


def fit_censored(
    z: Tensor,
    observed: Tensor,
    hidden: Tensor,
    side: Tensor,
    limit: Tensor,
    limits: Tensor | None = None,
    units: Tensor | None = None,
) -> Censored:
    """Learn from z's rows. The `hidden` cells choose α and the gain, and are then restored.

    `side` (features,) is 1 below, −1 above and 0 where gaps are ordinary. `limit` (features,) and
    `limits` (rows, features) are the limits that were given, in z's units, and NaN elsewhere.
    """
    state = _State(z, observed, hidden, DetectionLearner(z, observed, side, limit), limits)
    for _ in range(FACTOR_STEPS):
        state.factor_step()
    best = _cool(state) if z.shape[1] <= WIDEST_FULL and hidden.sum() >= FEWEST_CELLS else state
    gain = _gain(z, best.cavity, hidden)
    best.shown = observed
    for _ in range(REFIT_STEPS):
        best.learner = best.learner.hardened()
        best.factor_step() if best.shrinkage == 1 else best.full_step()
    detection = best.learner.detection
    cavity, for_cells = best.all_cavities(), detection.for_cells(limits)
    tail = Tail.fit(z, observed, cavity, for_cells)
    if units is None:
        return Censored(best.model, detection, tail, gain)
    effects = UnitEffects.fit(z, observed, tail.correct(cavity), for_cells, units)
    return Censored(best.model, detection, tail, gain, effects)


def moderate(scale: Tensor, counts: Tensor, logged: Tensor) -> Tensor:
    """The columns' deviations, with those of plain logs shrunk to their median (Smyth, 2004).

    Logs share a unit. Two values that happen to agree then do not pin down a column's gaps, and a
    column with one value is not taken for a constant.
    """
    judged = logged & (scale > 0)
    if not judged.any():
        return scale
    squares = counts * scale.square() + PRIOR_ROWS * scale[judged].median().square()
    return (squares / (counts + PRIOR_ROWS)).sqrt().where(judged | logged & (counts == 1), scale)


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
        self.cavity = Normal(torch.zeros_like(z), torch.ones_like(z))
        self.filled, self.noise, self.shrinkage = z * self.shown, torch.ones_like(z[0]), 1.0
        self.factors = Factors(torch.zeros_like(z[0]), z.new_zeros(z.shape[1], 1), self.noise)
        self.model: Full | Factors = self.factors

    def factor_step(self) -> None:
        """Regress each feature on the leading scores, then fill each row from the loadings."""
        scores, prior = _scores(self.filled, self.noise)
        weights, weighted = evidence(self.z, self.shown, self.sites, self.noise)
        slopes, left_out = regress(scores, prior, weights.T, weighted.T)
        # With few rows, only a cavity that leaves out the cell's own pull on the loadings is fair.
        cavity = Normal(left_out.mean.T, left_out.variance.T + self.noise)
        mean, variance = self._absorb(cavity)
        squares = (mean - cavity.mean).square() + variance
        trust = self.noise / cavity.variance
        typical = self.noise.log().mean().exp()
        noise = ((trust.square() * squares).sum(0) + PRIOR_ROWS * typical) / (
            trust.sum(0) + PRIOR_ROWS
        )
        self.noise = noise.clamp_min(LEAST_NOISE)
        doubt = left_out.variance.mean(1)
        self.model = self.factors = Factors(slopes[:, 0], slopes[:, 1:], self.noise + doubt)
        self.cavity = self.model.cavities(self.z, self.shown, self.sites)
        self.filled, _ = self._moments(self.cavity)

    def full_step(self) -> None:
        if isinstance(self.model, Factors):
            self.model = Full.of(self.model.mean, self.model.covariance)
        self._expect(self.model)
        self._absorb(self.cavity)
        filled, spread = self._expect(self.model)
        centred = filled - filled.mean(0)
        own = (centred.T @ centred + spread) / len(filled)
        self.model = Full.of(filled.mean(0), own.lerp(self.factors.covariance, self.shrinkage))

    def all_cavities(self) -> Normal:
        if isinstance(self.model, Factors):
            return self.cavity
        chunks, back = self._chunks()
        return _join([self.model.cavities(*chunk) for chunk in chunks], back)

    def _expect(self, model: Full) -> tuple[Tensor, Tensor]:
        chunks, back = self._chunks()
        filled, cavities, spreads = zip(*(model.expect(*chunk) for chunk in chunks), strict=True)
        self.cavity = _join(cavities, back)
        return torch.cat(filled)[back], torch.stack(spreads).sum(0)

    def _chunks(self) -> tuple[list[tuple[Tensor, Tensor, Sites]], Tensor]:
        """The rows in chunks with about as many gaps, and the order that puts them back."""
        counts = (~self.shown).sum(1)
        order = counts.argsort()
        size = CHUNK // max(1, int(counts.max())) // self.z.shape[1]
        chunks = [
            (self.z[rows], self.shown[rows], Sites(*(part[rows] for part in self.sites)))
            for rows in order.split(min(size, max(64, math.ceil(len(order) / 4))))
        ]
        return chunks, order.argsort()

    def _absorb(self, cavity: Normal) -> Normal:
        """Update the detection and the sites. Returns the moments of every cell."""
        unexplained = self.gaps if self.limits is None else self.gaps & self.limits.isnan()
        self.learner = self.learner.step(*cavity, unexplained)
        wanted = self.learner.detection.for_cells(self.limits).sites(*cavity)
        self.sites = self.sites.toward(wanted, DAMPING, self.gaps)
        return self._moments(cavity)

    def _moments(self, cavity: Normal) -> Normal:
        mean, variance = self.learner.detection.for_cells(self.limits).given_missing(*cavity)
        mean = self.z.where(self.shown, mean.where(self.gaps, cavity.mean))
        return Normal(mean, variance.where(self.gaps, cavity.variance) * ~self.shown)


def _cool(state: _State) -> _State:
    """Lower α until the hidden cells stop gaining, and return the best state on the way."""
    best, least, waited = copy.copy(state), _error(state), 0
    for step in range(MOST_STEPS):
        state.shrinkage = COOLING ** (step + 1)
        state.full_step()
        error, waited = _error(state), waited + 1
        if error < least * (1 - LEAST_GAIN):
            best, least, waited = copy.copy(state), error, 0
        elif waited > PATIENCE:
            break
    return best


def _error(state: _State) -> float:
    """The hidden cells' mean absolute error, which a few rows with no evidence do not rule."""
    return float((state.cavity.mean - state.z)[state.hidden].abs().mean())


def _gain(z: Tensor, cavity: Normal, hidden: Tensor) -> Tensor:
    """The hidden cells' mean squared standardized error, shrunk to the table's; (features,)."""
    ratios = ((z - cavity.mean).square() / cavity.variance).clamp_max(16) * hidden
    pooled = (ratios.sum() + FEWEST_CELLS) / (hidden.sum() + FEWEST_CELLS)
    own = (ratios.sum(0) + PRIOR_CELLS * pooled) / (hidden.sum(0) + PRIOR_CELLS)
    # Gaps lie outside the values that the model saw, where the error of its slopes counts for more.
    return own.clamp_min(1) * (1 + min(z.shape[1] / len(z), MOST_LEVERAGE))


def _scores(filled: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A constant and the leading principal scores, (rows, 1 + rank), and a prior on each slope.

    A slope's variance is what its eigenvalue has above those that noise alone would give.
    """
    rows, width = filled.shape
    rank = max(1, min(MOST_FACTORS, rows // 2, width // 2))
    centred = (filled - filled.mean(0)) / (noise + 0.05 * noise.mean()).sqrt()
    centred = centred / centred.norm().clamp_min(LEAST_NOISE)
    wide = width > rows
    values, vectors = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    values, vectors = values.flip(0).clamp_min(0), vectors.flip(1)[:, :rank]
    scores = torch.nn.functional.normalize(vectors if wide else centred @ vectors, dim=0)
    bulk = values[rank:].sum() / max(1, min(rows - 1, width) - rank)
    edge = bulk * (1 + math.sqrt(min(rows, width) / max(rows, width)))
    prior = (values[:rank] - edge).clamp_min(LEAST_NOISE**2)
    constant = filled.new_ones(rows, 1)
    return torch.cat([constant, scores * rows**0.5], 1), torch.cat([10 * constant[0], prior])


def _join(parts: Sequence[Normal], order: Tensor) -> Normal:
    return Normal(*(torch.cat(part)[order] for part in zip(*parts, strict=True)))
