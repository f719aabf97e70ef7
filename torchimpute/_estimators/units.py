"""The estimator for units: z = the unit's level + the row's own deviation from it.

Levels and deviations are each Gaussian across the features. So a unit with few values in a column
is shrunk, and one with none borrows from its levels in the other columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.batch import Keys
from .._core.columnwise import running_sum, totals_by
from .._core.constants import LEAST_VARIANCE
from .._core.estimator import NO_VALUE, SAME_UNIT, Chunk, Estimator, Prediction
from .._core.holdout.holdout import MOST_ROWS
from .._core.holdout.ranks import Ranks
from .._core.linalg.gaussian import EM, Conditional, Normal, Sites
from .._core.noise import Noise, normal_scores
from .._core.parts import Form
from .._core.seeded import mix
from .._core.stage import Answer, Stage
from .._core.timeline import Timeline, look_up, named_units
from .._core.training import Training
from .feature_groups import LARGEST_GROUP, related_features, varied_features, widened

PASSES = 12
OBSERVED = 1e9  # the precision of an observed cell


@dataclass(frozen=True, eq=False)
class UnitLevels(Estimator):
    name = "unit_levels"

    features: Annotated[Tensor, Form("varied", below="features")]  # those that it models
    causal: bool
    span: float  # in the stamps' unit: how far off a row of the call may be, and still count
    units: Annotated[Tensor, Form("units", dtype=torch.long)]  # of the fitted table; see `look_up`
    totals: Annotated[Tensor, Form("units", "varied")]
    counts: Annotated[Tensor, Form("units", "varied")]
    bounds: Annotated[Tensor, Form(2, "varied")]  # the fitted range
    centre: Annotated[Tensor, Form("varied")]  # of the levels
    scatter: Annotated[Tensor, Form("varied")]  # the variance of the deviations
    groups: Annotated[tuple[Tensor, ...], Form(None, below="varied")]  # are modelled together
    between: Annotated[tuple[Tensor, ...], Form(None, None)]  # each one's precision of the levels
    within: Annotated[tuple[Tensor, ...], Form(None, None)]  # and of the deviations

    def is_consistent(self) -> bool:
        shapes = [(len(group), len(group)) for group in self.groups]
        fits = all([own.shape for own in kind] == shapes for kind in (self.between, self.within))
        return fits and len(self.units) > 0

    @property
    def reach(self) -> float:
        return self.span

    @classmethod
    def applies(cls, training: Training) -> bool:
        """Not to a single series, whose level its own steps tell better."""
        keys = training.batch.keys
        if keys is None or training.options.is_stepwise:
            return False
        return keys.stamp is None or bool((keys.unit != keys.unit[0]).any())

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        return cls._learn(training, training.shown, stage.reach or 0.0)

    def refit(self, training: Training, stage: Stage) -> Self:
        return self._learn(training, training.known, self.span)

    def predict(self, chunk: Chunk) -> Prediction:
        z, observed, keys = chunk.z[:, self.features], chunk.observed[:, self.features], chunk.keys
        place = look_up(self.units, keys)
        estimates, variance = torch.zeros_like(z), z.new_zeros(z.shape)
        has_value = self.counts[place] > 0
        for rows, total, count in self._sums(chunk, (~observed).any(1)):
            before = self.counts[place[rows]]
            means = (total + self.totals[place[rows]]) / (count + before).clamp_min(1)
            # The call may be the fitted table itself, whose rows must not count twice.
            precision = count.maximum(before) / self.scatter
            if keys.stamp is None:  # or else it is for the estimator along time to say
                has_value[rows] = precision > 0
            for g, between, within in zip(self.groups, self.between, self.within, strict=True):
                cells = rows[:, None], g
                level, unsure = _given(
                    between, means[:, g] - self.centre[g], precision[:, g]
                ).moments
                level = level + self.centre[g]
                own, scatter = _given(within, z[cells] - level, OBSERVED * observed[cells]).moments
                low, high = self.bounds[:, g]
                estimates[cells] = (level + own).clamp(
                    low.minimum(means[:, g]), high.maximum(means[:, g])
                )
                variance[cells] = (unsure + scatter).detach()
        parts = estimates[:, None], variance, torch.where(has_value, SAME_UNIT, NO_VALUE).byte()
        estimates, variance, remoteness = (
            widened(t, self.features, chunk.z.shape[1]) for t in parts
        )
        return Prediction(estimates, variance, remoteness=remoteness)

    def noise(self, chunk: Chunk, answer: Answer) -> Noise | None:
        """An error of the level, which a unit's rows share, plus each row's own deviation."""
        if chunk.keys.stamp is not None:
            return None
        z, observed, batch = (
            chunk.z[:, self.features],
            chunk.observed[:, self.features],
            chunk.batch,
        )
        place, width = look_up(self.units, chunk.keys), chunk.z.shape[1]
        fitted = torch.zeros_like(observed[:, 0]) if batch.own is None else batch.own >= 0
        scores, levels, shares = normal_scores(batch, width), 0 * chunk.z, 0 * chunk.z
        common = normal_scores(batch._replace(row_seeds=chunk.keys.unit), width, 1)
        for rows, total, count in self._sums(chunk, torch.ones_like(fitted)):
            # The unit's other rows: those of the call, unless more were fitted.
            stored = count < self.counts[place[rows]]
            inside = observed[rows] & (~stored | fitted[rows, None])
            total = self.totals[place[rows]].where(stored, total) - z[rows] * inside
            count = self.counts[place[rows]].maximum(count) - inside.double()
            means, precision = total / count.clamp_min(1) - self.centre, count / self.scatter
            for g, between, within in zip(self.groups, self.between, self.within, strict=True):
                cells = rows[:, None], self.features[g]
                level = _given(between, means[:, g], precision[:, g])
                own = _given(within, 0 * level.filled, OBSERVED * observed[rows][:, g]).root
                # An error in the level of an observed cell moves its deviation, and so the gaps'.
                shared = level.root @ within @ own.mT @ own
                variance = shared.square().sum(1) + own.square().sum(1)
                steps = shared.mT @ common.mT[cells] + own.mT @ scores.mT[cells]
                scores.mT[cells] = steps * variance.rsqrt()[..., None]
                levels[cells], shares[cells] = level.filled, shared.square().sum(1) / variance
        return Noise(scores, None, levels, shares, common)

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        return (8 + 10 * n_draws) * n_gaps

    def _sums(self, chunk: Chunk, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The `wanted` rows in blocks, with the totals and counts of their units in the chunk."""
        z, observed = chunk.z[:, self.features], chunk.observed[:, self.features]
        line = Timeline.of(chunk.keys, 1.0)
        start, stop = (end[line.point] for end in _within_reach(line, self.span, self.causal))
        totals, counts = (_running(cells, line) for cells in (z * observed, observed.int()))
        size = max(1, chunk.memory // (8 * (16 * z.shape[1] + 8 * LARGEST_GROUP**2)))
        for rows in wanted.nonzero()[:, 0].split(size):
            total, count = (t[stop[rows]] - t[start[rows]] for t in (totals, counts))
            yield rows, total, count

    @classmethod
    def _learn(cls, training: Training, observed: Tensor, span: float) -> Self:
        keys, features = training.keys, varied_features(training.encoding)
        observed, (every, unit) = observed[:, features], keys.unit.unique(return_inverse=True)
        z = training.z[:, features] * observed
        totals, counts = (totals_by(unit, t, len(every)) for t in (z, observed.to(z.dtype)))
        means = totals / counts.clamp_min(1)
        centre = means.sum(0) / (counts > 0).sum(0).clamp_min(1)

        rows = _some_rows(training.x, keys)
        n = counts[unit[rows]]
        telling = observed[rows] & (n > 1)
        deviations = (z[rows] - means[unit[rows]]) * (n / (n - 1).clamp_min(1)).sqrt() * telling
        squares, freedom = deviations.square().sum(0), telling.sum(0)
        scatter = (squares + 0.5 * (freedom < 3)) / freedom.clamp_min(1) + 1e-6

        some = mix(every, 0).argsort()[:MOST_ROWS]
        some = some[counts[some].sum(1) > 0] if counts[some].any() else some
        levels, precision = (means[some] - centre) * (counts[some] > 0), counts[some] / scatter
        groups = related_features(z[rows])
        between = tuple(_fit(levels[:, g], precision[:, g], 1 + 0 * scatter[g]) for g in groups)
        within = tuple(_fit(deviations[:, g], OBSERVED * telling[:, g], scatter[g]) for g in groups)

        units = named_units(keys)
        named = torch.searchsorted(every, units[:-1])
        totals, counts = (torch.nn.functional.pad(t[named], (0, 0, 0, 1)) for t in (totals, counts))
        return cls(
            features, training.options.causal, span, units, totals, counts,
            torch.stack(z.aminmax(dim=0)), centre, scatter, groups, between, within,
        )  # fmt: skip


def _running(cells: Tensor, line: Timeline) -> Tensor:
    """Row k is the sum over the points before point k; (points + 1, features)."""
    return running_sum(totals_by(line.point + 1, cells, len(line.first) + 1))


def _within_reach(line: Timeline, reach: float, causal: bool) -> tuple[Tensor, Tensor]:
    """The range of the unit's points in each point's span of time, or in the spans beside it.

    Spans are half of `reach` long.
    """
    index = torch.arange(len(line.first), device=line.first.device)
    span = (2 * line.stamp / reach).nan_to_num().floor() if reach else torch.zeros_like(line.stamp)
    span = span.diff(prepend=span[:1]).clamp_max(2).where(~line.opens, 2.0).long().cumsum(0)
    stop = index + 1 if causal else torch.searchsorted(span, span + 1, right=True)
    return torch.searchsorted(span, span - 1), stop


def _given(prior: Tensor, readings: Tensor, precision: Tensor) -> Conditional:
    """A centred Gaussian with precision `prior`, given readings of it that are this precise."""
    sites, none = _sites(readings, precision), torch.zeros_like(readings, dtype=torch.bool)
    return Normal(0 * prior[0], prior).given(readings, none, len(prior), sites)


def _fit(readings: Tensor, precision: Tensor, variance: Tensor) -> Tensor:
    """The inverse covariance behind such readings, by EM from a diagonal of this variance."""
    counts = (precision > 0).sum(0).double()
    ridge = variance * (1 + len(variance) / 2) / (counts + 1) * counts / len(readings)
    em = EM(readings, torch.zeros_like(readings, dtype=torch.bool))
    sites = _sites(readings, precision)
    model = Normal(0 * variance, torch.diag(1 / variance))
    for _ in range(PASSES):
        model, _filled = em.step(model, lambda own: own + (ridge + LEAST_VARIANCE).diag(), sites)
    return model.precision


def _sites(readings: Tensor, precision: Tensor) -> Sites:
    return Sites(precision.double(), precision.double() * readings)


def _some_rows(x: Tensor, keys: Keys) -> Tensor | slice:
    """A bounded sample, whatever the order of the rows."""
    if len(x) <= MOST_ROWS:
        return slice(None)
    return mix(keys.unit, Ranks.of(x).keys()).topk(MOST_ROWS).indices
