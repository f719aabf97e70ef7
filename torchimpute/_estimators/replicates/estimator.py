"""Fill and draw the censored gaps of a table whose columns are replicates of a few conditions."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor
from torch.special import ndtr

from ..._core.backend import Backend
from ..._core.constants import TINY, WIDEST_COVARIANCE
from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.gaps import Gaps
from ..._core.matching import cumulate, pick
from ..._core.noise import Noise, normal_scores
from ..._core.parts import Form
from ..._core.stage import Answer, Stage
from ..._core.training import Training
from ..censored.cells import Cells, cell_limits
from ..censored.detection import Detection
from .conditions import (
    FEWEST_SAMPLES,
    align,
    find_conditions,
    find_factors,
    slope_spread,
    typical_noise,
)
from .learning import learn
from .levels import Levels

FEWEST_ROWS, ROWS_PER_SAMPLE = 100, 2
# Replicates differ within a row by a share of the variance in this range, and have like slopes.
# Other columns are left to `Censored`, whose full covariance suits them better.
LEAST_NOISE, MOST_NOISE = 2e-4, 0.5
MOST_SLOPE_SPREAD = 0.08


@dataclass(frozen=True, eq=False)
class Replicates(Estimator):
    name = "replicates"

    columns: Annotated[Tensor, Form("samples", below="features")]
    slope: Annotated[Tensor, Form("samples")]  # y = slope · z + shift puts them all on one scale
    shift: Annotated[Tensor, Form("samples")]
    levels: Levels
    # A t-test treats draws as readings, so a change that is drawn by chance becomes a false
    # discovery. Draws therefore take this quantile of the posterior over the kinds of change.
    least_chance: float = 0.3
    # And they take so many of the least kinds for no change. Between the halves of a cohort most
    # rows differ a little, and gaps that repeated the readings' difference would make it look sure.
    slight: int = 1

    def named_sizes(self) -> dict[str, int]:
        return {"samples": len(self.columns)}

    @classmethod
    def applies(cls, training: Training) -> bool:
        return _Design.of(training) is not None

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        design = _Design.of(training)
        assert design is not None
        return cls(*design[:3], learn(design.y, design.members, design.limit))

    def predict(self, chunk: Chunk) -> Prediction:
        (y, observed, detection), model = self._read(chunk), self.levels
        found, gaps = model.posterior(y, observed), Gaps.of(observed, chunk.n_gaps)
        # At each node, a condition's level and noise are averaged over the kinds and the noises.
        weights, (level, variance) = model.marginals(found), found.levels
        terms = torch.ones_like(model.noises), level, level.square() + variance, model.noises
        sums = torch.stack([(weights * term).sum(2) for term in terms], 2)
        row = torch.arange(len(y), device=y.device)[:, None]
        sums = (sums[:, :-1] + sums[:, -1:])[row, model.members.argmax(1)[gaps.index]]
        weights = sums[:, :, 0]  # (rows, gaps, nodes)
        level, square, noise = (sums[:, :, 1:] / (sums[:, :, :1] + TINY)).unbind(2)

        def at_gaps(cells: Tensor) -> Tensor:
            return cells.expand_as(y).gather(1, gaps.index)[..., None]

        offset, spread = map(at_gaps, found.factors)
        variance = (square - level**2).clamp_min(0) + spread * noise.clamp_min(model.noises[0])
        means, variances = detection.map(at_gaps).given_missing(level + offset, variance)
        mean = (weights * means).sum(2, keepdim=True)
        variance = (weights * (variances + (means - mean).square())).sum(2, keepdim=True)
        variance = gaps.put(variance.mT)[:, 0] / self.slope.square()
        # Nothing is known of a gap in a column that has one value or none.
        variance = torch.full_like(chunk.z, torch.inf).index_copy(1, self.columns, variance)
        return Prediction(self._as_features(chunk, gaps.put(mean.mT)), variance)

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        """Draw a row's σ and common level, then each condition's level, then each gap."""
        (y, observed, detection), model = self._read(chunk), self.levels
        found, (width, count) = model.posterior(y, observed), model.members.shape
        scores = normal_scores(chunk.batch, chunk.z.shape[1])
        more = normal_scores(chunk.batch, width + 2 * count + 2, 1)
        second, picks, nudges = more.split([width, count + 1, count + 1], 2)

        kind = (found.joint.sum((2, 3)).cumsum(1) < self.least_chance).sum(1, keepdim=True)
        kind = kind * (kind > self.slight)
        row = torch.arange(len(y), device=y.device)[:, None]
        state = _pick(found.joint[row, kind].flatten(1), picks[..., -1])  # (rows, draws)
        noise, common = state // len(model.nodes), state % len(model.nodes)
        odds = found.likelihood[row, :, noise] * model.moves[kind - 1, common][:, :, None]
        nodes = torch.cat([_pick(odds, picks[..., :-1, None]), common[..., None, None]], 2)
        mean, variance = (part[row, :, noise].gather(3, nodes)[..., 0] for part in found.levels)
        levels = mean + variance.sqrt() * nudges  # (rows, draws, groups)
        levels = (levels[..., :-1] @ model.members.T).where(kind[..., None] > 0, levels[..., -1:])
        drawn = detection.map(lambda cells: cells.expand_as(y)[:, None]).draw(
            levels + found.factors.mean[:, None],
            model.noises[noise] * found.factors.variance[:, None],
            torch.stack([scores[..., self.columns], second]),
        )
        return Noise(scores, self._as_features(chunk, drawn))

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        model = self.levels
        (width, groups), nodes = model.groups.shape, len(model.nodes)
        posterior = groups * model.prior.numel() * (12 + 4 * len(model.moves))
        posterior += width * (2 * groups + 4 * model.loadings.shape[1])
        return posterior + 32 * nodes * n_gaps + n_draws * (40 * width + 8 * groups * nodes)

    def _read(self, chunk: Chunk) -> tuple[Tensor, Tensor, Detection]:
        """y, where it is observed, and the detection with the cells' own limits."""
        side = torch.zeros_like(chunk.z[0]).index_copy(0, self.columns, self.slope.sign())
        y, limits = (
            each[:, self.columns] * self.slope + self.shift
            for each in (chunk.z, cell_limits(chunk.batch, chunk.encoding, side))
        )
        return y, chunk.observed[:, self.columns], self.levels.detection.for_cells(limits)

    def _as_features(self, chunk: Chunk, y: Tensor) -> Tensor:
        """The chunk's z with its gaps from y; (rows, n, features)."""
        z = chunk.z[:, None].expand(-1, y.shape[1], -1)
        filled = z.index_copy(2, self.columns, (y - self.shift) / self.slope)
        return z.where(chunk.observed[:, None], filled)


class _Design(NamedTuple):
    """A table's censored columns as samples on one scale, and their conditions."""

    columns: Tensor
    slope: Tensor
    shift: Tensor
    y: Tensor  # (rows that have a reading, samples) NaN at the gaps
    limit: Tensor
    members: Tensor

    @staticmethod
    def of(training: Training) -> "_Design | None":
        """None unless the table is of that kind, and shows two conditions or more."""
        if training.batch.keys is not None or training.batch.limits is not None:
            return None
        cells, scale = Cells.of(training), training.encoding.scale
        columns = cells.side.nonzero()[:, 0]
        slope = (cells.side * scale / scale.max())[columns]
        y = cells.z.where(cells.observed, torch.nan)[:, columns] * slope
        y = y[~y.isnan().all(1)]
        enough = len(y) >= max(FEWEST_ROWS, ROWS_PER_SAMPLE * len(columns))
        if not (enough and FEWEST_SAMPLES <= len(columns) <= WIDEST_COVARIANCE):
            return None
        shift = align(y)
        unit = (y + shift)[~y.isnan()].std()
        y, slope, shift = (y + shift) / unit, slope / unit, shift / unit
        if not typical_noise(y, torch.ones_like(y[:1].T)) < MOST_NOISE:
            return None
        limit, members = cells.limit[columns] * slope + shift, find_conditions(y)
        if members.shape[1] == 1 or not slope_spread(y, members) < MOST_SLOPE_SPREAD:
            return None
        noisy = find_factors(y, members)[1] > LEAST_NOISE
        return _Design(columns, slope, shift, y, limit, members) if noisy else None


def _pick(odds: Tensor, scores: Tensor) -> Tensor:
    """The entries along the last dimension that these standard normals pick."""
    return pick(cumulate(odds / odds.sum(-1, keepdim=True)), ndtr(scores))
