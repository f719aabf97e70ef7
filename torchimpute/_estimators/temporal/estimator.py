"""The estimator along time.

    log transform of z = the cycle's profile + the units' shared path + a vector autoregression

The gaps are the autoregression's conditional means. Plain straight lines are a second estimate.
In long gaps the first takes the lead.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.batch import Keys
from ..._core.columnwise import earliest_true, extremes, latest_true
from ..._core.constants import TINY
from ..._core.encodings.bounds import same_sign
from ..._core.encodings.outliers import unbounded
from ..._core.holdout.holdout import HIDDEN_SHARE
from ..._core.parts import Form
from ..._core.readings import Readings
from ..._core.stage import Stage
from ..._core.timeline import Timeline, some_stretches
from ..._core.training import Training
from ..feature_groups import LARGEST_GROUP, related_features
from .autoregression import absences, improve, random_walk
from .base import Temporal
from .cycles import Cycle, seasonal_lags
from .scales import EDGES, remoteness
from .shared import SharedPath
from .smoother import Grid, forecast, smooth
from .spikes import find_spikes, step_changes
from .tiles import MOST_CELLS

PASSES = 2  # of EM in each round. `fit` takes two rounds, and `refit` one more
# The order and the largest group, from the richest model down. The solver's work is about
# gaps · (order · group)², and the first is taken that stays under MOST_WORK.
SIZES = ((3, 48), (3, LARGEST_GROUP), (2, LARGEST_GROUP))
MOST_WORK = 1e9
STEPS_PER_TERM = 20
FIT_STEPS = 2**13  # to fit the autoregression
SHARED_UNITS = 200


@dataclass(frozen=True, eq=False)
class AlongTime(Temporal):
    name = "along_time"
    n_estimates = 2

    roughness: Annotated[Tensor, Form("varied")]  # the variance of one step's change in z
    cycle: Cycle
    shared: SharedPath
    groups: Annotated[tuple[Tensor, ...], Form(None, below="varied")]  # of related features
    # Each group's autoregression: of the series itself, and of the series less the shared path.
    # The second is used at the stamps that the path covers.
    plain: Annotated[tuple[Tensor, ...], Form(None, None, None)] = ()
    relative: Annotated[tuple[Tensor, ...], Form(None, None, None)] = ()
    anchor: float = 1e-3  # see `smooth`
    edges: tuple[float, ...] = EDGES
    # That a column cannot pass: a value that readings pile up on, or else 0. Without them, a long
    # gap is filled as any other.
    limits: Annotated[Tensor | None, Form(2, "varied")] = None
    far: tuple[float, float] = (8.0, 24.0)  # distances over which a gap comes to count as long
    sure: float = 2.5  # deviations past the bounds, from which a long gap's fill may leave them

    def is_consistent(self) -> bool:
        def fits(weights: Tensor, group: Tensor) -> bool:
            terms = (len(weights) + 3 * bool(self.lags)) * len(group) + 1
            return len(weights) > 1 and weights.shape[1:] == (len(group), terms)

        models = (self.plain, self.relative) if len(self.shared.stamps) else (self.plain,)
        whole = all(
            len(own) == len(self.groups) and all(map(fits, own, self.groups)) for own in models
        )
        return whole and len(self.edges) == 4 and self.far[0] < self.far[1]

    @classmethod
    def applies(cls, training: Training) -> bool:
        return super().applies(training) and not training.options.is_stepwise

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        common, (line, x, seen, period) = cls.fit_common(training)
        y, width = common.scales.forward(x), x.shape[1]
        order, largest = _size(training.known[:, common.features], line)
        if width > LARGEST_GROUP < largest:  # the lags would double a wide group's regressors
            common = common.replace(lags=())
        index = torch.arange(len(y), device=y.device)
        absent = absences(seen, index - line.first, line.last - index).sum(0)
        groups = related_features(step_changes(y, seen, line).nan_to_num(), largest)
        bounds, encoding = common.scales.bounds, training.encoding
        signs = same_sign(training.x).where(encoding.numbers, unbounded(training.x))
        piled = bounds == extremes(x.where(seen, torch.nan))
        model = cls(
            **vars(common),
            roughness=step_changes(x, seen, line).square().nanmean(0).nan_to_num(2.0),
            cycle=Cycle.fit(y, seen, line, period, common.step, training.keys.clock),
            shared=SharedPath(x.new_empty(0), x.new_empty(0, width)),
            groups=tuple(own[absent[own].argsort(stable=True)] for own in groups),
            limits=bounds.where(piled, encoding.ends(signs)[:, common.features]),
        )
        return model._learn(training, training.shown, order)._learn(training, training.shown)

    def refit(self, training: Training, stage: Stage) -> Self:
        return self._learn(training, training.known)

    def fill(self, x: Tensor, seen: Tensor, line: Timeline, detailed: bool) -> dict[str, Tensor]:
        around = Readings.of(seen.T.contiguous(), line, self.tiling.margin, self.causal)
        seen = seen & ~find_spikes(x.detach(), seen, line, self.scales.spike, self.causal)
        free, variance = self._autoregress(x, seen, line)
        straight, found = line.interpolate(x, seen, self.causal)
        mean, long = self.scales.restrain(free, straight), {}
        distance = around.distance.nan_to_num(posinf=0.0).T * ~seen
        if self.limits is not None and (distance > self.far[0]).any():
            far = ((distance - self.far[0]) / (self.far[1] - self.far[0])).clamp(0, 1)
            free = self._rested(free, far, x, seen, line)
            mean, bounds = self.scales.restrain(free, straight), self.scales.bounds
            # In a new season, the other columns may plainly carry one past all its readings.
            low, high = (3 * bounds - 2 * bounds.flip(0)).clamp(*self.limits)
            past = (free - mean).abs() / (variance.detach() + TINY).sqrt()
            share = far * (past / self.sure - 1).clamp(0, 1)
            mean = mean.lerp(free.clamp(low.minimum(mean), high.maximum(mean)), share)
            # The other estimates along time stay near the line, and were weighed on shorter gaps.
            long = {"lead": far}
        # A gap beside a reading at its own stamp differs from it by about a step.
        variance = variance.where(~seen, self.roughness / 2)
        return long | {
            "estimates": torch.stack([mean, straight.where(found, mean)], 1),
            "variance": variance.detach(),
            "remoteness": remoteness(around, self.edges),
        }

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        return 8 * n_gaps

    def _learn(self, training: Training, observed: Tensor, order: int = 0) -> Self:
        """Fit the shared path anew, and improve the autoregression or begin one of this order."""
        model, z, keys = self, training.z, training.keys
        panel = keys.clock.kind != "order" and (keys.unit != keys.unit[0]).any()
        # The path holds a value for each stamp, which keep_rows=False forbids. A network does
        # the same job, and on later rows too.
        if panel and training.options.keep_rows is not False and not training.networks:
            model = self.replace(shared=self._shared_path(z, observed, keys))
        rows = some_stretches(keys, self.step, FIT_STEPS, FIT_STEPS // 8)
        x, seen, line = self._points(z, observed, keys, rows)
        plain = model._improve(x, seen, line, False, order)
        relative = model._improve(x, seen, line, True, order) if len(model.shared.stamps) else ()
        return model.replace(plain=plain, relative=relative)

    def _points(
        self, z: Tensor, observed: Tensor, keys: Keys, rows: Tensor
    ) -> tuple[Tensor, Tensor, Timeline]:
        """These rows in the order of their timeline, and where they are evidence."""
        line, cells = Timeline.of(keys.take(rows), self.step), (rows[:, None], self.features)
        x, seen = line.pool(z[cells], observed[cells])
        for part in torch.arange(x.shape[1], device=x.device).split(2):  # to spare memory
            spikes = find_spikes(
                x[:, part], seen[:, part], line, self.scales.spike[part], self.causal
            )
            seen[:, part] &= ~spikes
        return x, seen, line

    def _shared_path(self, z: Tensor, observed: Tensor, keys: Keys) -> SharedPath:
        """From whole units: all of them, or enough for about `SHARED_UNITS` at each step."""
        assert keys.stamp is not None
        ticks = ((keys.stamp - self.tiling.origin) / self.step).nan_to_num().floor().unique()
        rows = some_stretches(keys, self.step, max(2**16, SHARED_UNITS * len(ticks)), len(z))
        y, seen, line = self._points(z, observed, keys, rows)
        for part, stamp in zip(y.split(MOST_CELLS), line.stamp.split(MOST_CELLS), strict=True):
            part.copy_(self.scales.forward(part) - self.cycle.at(stamp))
        return SharedPath.fit(y, seen, line, self.step)

    def _improve(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool, order: int
    ) -> tuple[Tensor, ...]:
        y, seen, _ = self._residuals(x, seen, line, relative)
        variance = step_changes(y, seen, line).square().nanmean(0).nan_to_num(1.0)
        known, weights = self.relative if relative else self.plain, []
        for index, group in enumerate(self.groups):
            grid, _ = self._grid(y[:, group], seen[:, group], line)
            start = known[index] if known else random_walk(grid, variance[group], order)
            # Or a few rough steps would decide a wide group's slopes, or a few units a panel's.
            robust = len(group) > LARGEST_GROUP or len(self.shared.stamps) > 0
            weights.append(improve(grid, start, self.anchor, PASSES, robust))
        return tuple(weights)

    def _rested(self, mean: Tensor, far: Tensor, x: Tensor, seen: Tensor, line: Timeline) -> Tensor:
        """A path that passes a limit in a long gap has rested there, as an empty store does.

        Then the reading after the gap tells only of the steps near it. The others are forecasts.
        """
        assert self.limits is not None
        rests = (far > 0) & (mean != mean.clamp(*self.limits))
        if self.causal or not rests.any():
            return mean
        before = earliest_true(rests) < earliest_true(seen).minimum(line.last[:, None] + 1)
        after = latest_true(rests) > latest_true(seen).maximum(line.first[:, None] - 1)
        ahead = self.replace(causal=True)._autoregress(x, seen, line)[0]
        return mean.lerp(ahead, (far * after).maximum(before))

    def _autoregress(self, x: Tensor, seen: Tensor, line: Timeline) -> tuple[Tensor, Tensor]:
        """`_regress`, with the shared path where it is known."""
        covered = self.shared.covers(line.stamp, self.step)
        mean, variance = torch.zeros_like(x), torch.zeros_like(x)
        for relative, where in ((True, covered), (False, ~covered)):
            if where.any():
                fills = self._regress(x, seen, line, relative)
                mean[where], variance[where] = (part[where] for part in fills)
        return mean, variance

    def _regress(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool
    ) -> tuple[Tensor, Tensor]:
        """The autoregression's mean in z, and its variance."""
        y, seen, expected = self._residuals(x, seen, line, relative)
        mean, variance = torch.zeros_like(y), torch.zeros_like(y)
        models = self.relative if relative else self.plain
        for group, weights in zip(self.groups, models, strict=True):
            grid, place = self._grid(y[:, group], seen[:, group], line)
            fills = (forecast if self.causal else smooth)(grid, weights, self.anchor)
            mean[:, group], variance[:, group] = (part[place] for part in fills)
        deviation = variance.detach().clamp(0, 1 / self.anchor).sqrt()
        mean = mean + expected
        return self.scales.backward(mean), self.scales.variance(mean, deviation)

    def _residuals(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What an autoregression is to explain, where it is evidence, and what was taken off."""
        expected = self.cycle.at(line.stamp)
        if relative:
            expected = expected + self.shared.at(line.stamp)
            seen = seen & self.shared.covers(line.stamp, self.step)[:, None]
        return self.scales.forward(x) - expected, seen, expected

    def _grid(self, y: Tensor, seen: Tensor, line: Timeline) -> tuple[Grid, Tensor]:
        """The points on even steps, with empty steps in the holes; and each point's step."""
        place = self.tiling.places(line.step)
        index = torch.arange(int(place[-1]) + 1, device=y.device)
        latest = torch.searchsorted(place, index, right=True) - 1
        values = line.interpolate(y, seen, self.causal)[0][latest]
        seen = seen[latest] & (place[latest] == index)[:, None]
        age, left = index - place[line.first[latest]], place[line.last[latest]] - index
        cycles = [seasonal_lags(values, seen, age, left, self.lags)] if self.lags else []
        inputs = torch.cat([*cycles, torch.ones_like(values[:, :1])], 1)
        return Grid(values, seen, inputs, age, left), place


def _size(known: Tensor, line: Timeline) -> tuple[int, int]:
    """The richest of `SIZES` that the table has the readings for, and that can be afforded."""
    width, gaps = known.shape[1], float((~known).sum() + HIDDEN_SHARE * known.sum())
    steps = int((torch.arange(len(line.first), device=line.first.device) - line.first > 2).sum())
    for order, largest in SIZES[:-1] if 2 * gaps < known.numel() else ():
        terms = order * -(-width // -(-width // largest))
        if gaps * terms**2 <= MOST_WORK and STEPS_PER_TERM * terms <= steps:
            return order, largest
    return SIZES[-1]
