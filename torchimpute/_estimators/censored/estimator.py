"""Fill gaps that are values beyond a detection limit.

    p(gaps | row) ∝ N(z; μ, Σ) · Π over the gaps of P(missing | z)

Expectation propagation (Minka, 2001) stands a Gaussian site in for each factor of the product, so
the gaps of a row inform one another, however collinear their columns are.

No holdout can weigh this estimator against others. The cells just inside a limit are the only ones
that can be hidden, and the limit itself would be the best fill for them. So it has a stage of its
own, whose fills then serve the next stage as evidence.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.constants import WIDEST_COVARIANCE
from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.linalg.factors import Factors
from ..._core.linalg.gaussian import Moments, Normal, Sites
from ..._core.matching import cumulate, pick
from ..._core.noise import Noise, normal_scores
from ..._core.parts import Form
from ..._core.seeded import mix, uniforms
from ..._core.stage import Answer, Stage
from ..._core.training import Training
from .cells import Cells, cell_limits
from .detection import DAMPING, Detection
from .learning import learn
from .tail import Tail
from .unit_effects import UnitEffects


@dataclass(frozen=True, eq=False)
class Censored(Estimator):
    name = "censored"

    model: Normal | Factors
    detection: Detection
    tail: Tail
    gain: Annotated[Tensor, Form("features")]  # on the variance, from hidden cells
    effects: UnitEffects | None = None
    sweeps: int = 8  # a fixed number keeps a row independent of its batch
    damping: float = DAMPING

    @property
    def reach(self) -> float | None:
        return None if self.effects is None else 0.0

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        """It restores the hidden cells itself, so `refit` has nothing to do."""
        rows, keys = training.some_rows, training.batch.keys
        z, observed, side, limit, limits = Cells.of(training)
        hidden = observed & ~training.shown[rows]
        model, detection, gain, cavity = learn(z, observed, hidden, side, limit, limits)
        for_cells = detection.for_cells(limits)
        tail = Tail.fit(z, observed, cavity, for_cells)
        if keys is None or keys.stamp is not None:  # along time, a unit's level does not stay put
            return cls(model, detection, tail, gain)
        effects = UnitEffects.fit(z, observed, tail.correct(cavity), for_cells, keys.unit[rows])
        return cls(model, detection, tail, gain, effects)

    def predict(self, chunk: Chunk) -> Prediction:
        z, gaps, (detection, cavity, _) = chunk.z, ~chunk.observed, self._propagate(chunk)
        if self.effects is None:
            mean, variance = detection.given_missing(*cavity)
        else:
            weights, cavity, detection = self.effects.mixture(
                z, ~gaps, cavity, detection, chunk.keys.unit
            )
            means, variances = detection.given_missing(*cavity)
            mean = (weights * means).sum(0)
            variance = (weights * (variances + (means - mean).square())).sum(0)
            mean, variance = (torch.zeros_like(z).masked_scatter(gaps, t) for t in (mean, variance))
        # Nothing is known of a gap in a column that has one value or none.
        variance = (self.gain * variance * gaps).where(chunk.encoding.scale > 0, torch.inf)
        return Prediction(mean.where(gaps, z)[:, None], variance)

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        """Each gap has its exact distribution given its cavity, so it respects a hard limit.

        A Gaussian copula joins the gaps of a row, and a unit's rows share its effect in a draw.
        """
        z, gaps, (detection, cavity, sites) = chunk.z, ~chunk.observed, self._propagate(chunk)
        cavity, n_gaps = Moments(cavity.mean, self.gain * cavity.variance), self._n_gaps(chunk)
        white = (normal_scores(chunk.batch, self.model.noise_width, stream) for stream in range(2))
        scores = torch.stack([self.model.correlate(~gaps, n_gaps, sites, own) for own in white])
        scores = scores.transpose(1, 2)  # (2, draws, rows, features)
        if self.effects is None:
            drawn = detection.draw(*cavity, scores).where(gaps, z)
        else:
            units, seeds = chunk.keys.unit, chunk.batch.draw_seeds
            assert seeds is not None
            weights, cavity, detection = self.effects.mixture(z, ~gaps, cavity, detection, units)
            shared = uniforms(mix(seeds[:, None], units), z.shape[1])[:, gaps]
            nodes = pick(cumulate(weights.T.contiguous()), shared.T).T
            drawn = detection.draw(cavity.mean.gather(0, nodes), cavity.variance, scores[..., gaps])
            drawn = z.expand(len(drawn), -1, -1).masked_scatter(gaps, drawn)
        return Noise(scores[0].transpose(0, 1), drawn.transpose(0, 1))

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        width = len(self.gain)
        return width * (128 + 6 * min(width, WIDEST_COVARIANCE) + 32 * n_draws)

    def _propagate(self, chunk: Chunk) -> tuple[Detection, Moments, Sites]:
        """The detection with the cells' own limits, every cell's cavity, and the sites."""
        z = chunk.z
        observed = chunk.observed
        n_gaps = self._n_gaps(chunk)
        limits = cell_limits(chunk.batch, chunk.encoding, self.detection.side)
        detection = self.detection.for_cells(limits)
        sites = Sites(torch.zeros_like(z), torch.zeros_like(z))
        for _ in range(self.sweeps):
            cavity = self.model.gap_cavities(z, observed, n_gaps, sites)
            sites = detection.update(sites, cavity, ~observed, self.damping)
        return detection, self.tail.correct(self.model.cavities(z, observed, n_gaps, sites)), sites

    def _n_gaps(self, chunk: Chunk) -> int:
        """The rows of whole units have not had their gaps counted."""
        return chunk.n_gaps if self.reach is None else max(1, int((~chunk.observed).sum(1).max()))
