"""The estimator along time.

    log transform of z = the cycle's profile + the units' shared path + a vector autoregression

The gaps are the autoregression's conditional means. Plain straight lines are a second estimate.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.batch import Keys
from ..._core.columnwise import moments, quantiles
from ..._core.encodings.log_transform import LogTransform
from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.noise import Noise, normal_scores
from ..._core.parts import Form
from ..._core.stage import Answer, Stage
from ..._core.timeline import Timeline, some_stretches, usual_step
from ..._core.training import Training
from ..feature_groups import related_features, varied_features, widened
from .autoregression import improve, random_walk
from .cycles import Cycle, seasonal_lags
from .log_choice import logs_by_changes
from .paths import path_noise
from .shared import SharedPath
from .smoother import Grid, forecast, smooth
from .spikes import find_spikes, spike_limits, step_changes
from .tiles import Tiling

ORDER = 2
PASSES, REFIT_PASSES = 5, 2
SURVEY_CELLS = 2**19  # to find the log transform and the cycle
FIT_STEPS = 2**13  # to fit the autoregression
SHARED_UNITS = 200
SOLVED_CELLS = 2**16  # in one banded system, at most; more would fall out of a CPU's cache
CELL_BYTES = 1024  # that the banded system holds for each
MARGIN = 512
CYCLES = 7  # on each side of a step, for its seasonal lags
HOLES = (128, 64, 32, 16, 8, 4)  # the longest is kept that leaves a fifth of the steps with rows


@dataclass(frozen=True, eq=False)
class AlongTime(Estimator):
    name = "along_time"
    n_estimates = 2

    features: Annotated[Tensor, Form("varied", below="features")]  # those that it models
    causal: bool
    step: float  # the usual time between stamps
    tiling: Tiling
    lags: tuple[int, ...]  # steps back to the same point of nearby cycles
    # A reading this far from both its neighbours is no evidence.
    spike: Annotated[Tensor, Form("varied", finite=False)]
    roughness: Annotated[Tensor, Form("varied")]  # the variance of one step's change in z
    # A little wider than the fitted range, which trends outgrow.
    bounds: Annotated[Tensor, Form(2, "varied")]
    log: LogTransform
    centre: Annotated[Tensor, Form("varied")]  # y = (log transform of z - centre) / scale
    scale: Annotated[Tensor, Form("varied")]
    cycle: Cycle
    shared: SharedPath
    groups: Annotated[tuple[Tensor, ...], Form(None, below="varied")]  # are modelled together
    # Each group's autoregression: where the shared path is not known, and of what it leaves.
    plain: Annotated[tuple[Tensor, ...], Form(None, None, None)] = ()
    relative: Annotated[tuple[Tensor, ...], Form(None, None, None)] = ()
    anchor: float = 1e-3  # see `smooth`
    widest: float = 2.0  # deviation of the logs that a variance follows
    # Between the classes of remoteness. A lone gap is at 0.5, the middle of n at (n + 1) / 4.
    edges: tuple[float, ...] = (0.25, 0.7, 1.5, 4.0)

    def is_consistent(self) -> bool:
        def fits(weights: Tensor, group: Tensor) -> bool:
            terms = (len(weights) + 3 * bool(self.lags)) * len(group) + 1
            return len(weights) > 1 and weights.shape[1:] == (len(group), terms)

        models = (self.plain, self.relative) if len(self.shared.stamps) else (self.plain,)
        whole = all(
            len(own) == len(self.groups) and all(map(fits, own, self.groups)) for own in models
        )
        logged = self.log.columns.tolist() == list(range(len(self.features)))
        return whole and logged and len(self.edges) == 4

    def named_sizes(self) -> dict[str, int]:
        return {"varied": len(self.features), "inputs": len(self.features)}

    @property
    def reach(self) -> float:
        return (self.tiling.length + self.tiling.margin) * self.step

    @classmethod
    def applies(cls, training: Training) -> bool:
        return training.batch.keys is not None and training.batch.keys.stamp is not None

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        keys, causal = training.keys, training.options.causal
        features, step = varied_features(training.encoding), usual_step(keys)
        rows = some_stretches(keys, step, max(1024, SURVEY_CELLS // len(features)), 2**14)
        line = Timeline.of(keys.take(rows), step)
        x, seen = line.pool(training.z[rows][:, features], training.shown[rows][:, features])
        spike = spike_limits(x, seen, line)
        seen = seen & ~find_spikes(x, seen, line, spike, causal)
        log = logs_by_changes(x, seen, ~line.opens)
        centre, scale, _ = moments(log.forward(x).where(seen, torch.nan))
        scale = scale.where(scale > 1e-9, 1 / log.unit)
        y = (log.forward(x) - centre) / scale
        cycle = Cycle.fit(y, seen, line, step)
        if keys.clock.kind == "order":  # a row's number does not tell the phase in another call
            cycle = cycle.replace(amplitudes=0 * cycle.amplitudes)
        tiling = _tiling(keys, line, step, cycle.period)
        lags = tuple(k * cycle.period for k in range(1, CYCLES + 1))
        lags = tuple(lag for lag in lags if 0 < lag <= tiling.margin)
        low, lower, upper, high = quantiles(x.where(seen, torch.nan), 0, 0.02, 0.98, 1).nan_to_num()
        model = cls(
            features=features,
            causal=causal,
            step=step,
            tiling=tiling,
            lags=lags if causal else lags + tuple(-lag for lag in lags),
            spike=spike,
            roughness=step_changes(x, seen, line).square().nanmean(0).nan_to_num(2.0),
            bounds=torch.stack([2 * low - lower, 2 * high - upper]),  # a pile at an end stays
            log=log,
            centre=centre,
            scale=scale,
            cycle=cycle,
            shared=SharedPath(x.new_empty(0), x.new_empty(0, len(features))),
            groups=related_features(step_changes(y, seen, line).nan_to_num()),
        )
        return model._learn(training, training.shown, PASSES)

    def refit(self, training: Training, stage: Stage) -> Self:
        return self._learn(training, training.known, REFIT_PASSES)

    def predict(self, chunk: Chunk) -> Prediction:
        """The autoregression's fills and straight lines."""
        whole, observed = Timeline.of(chunk.keys, self.step), chunk.observed[:, self.features]
        values, known = whole.pool(chunk.z[:, self.features], observed)
        estimates = values.new_zeros(len(values), 2, len(self.features))
        variance = values.new_zeros(values.shape)
        most = max(64, min(SOLVED_CELLS, chunk.memory // CELL_BYTES) // len(self.features))
        for points, home, line in self.tiling.batches(whole, self.step, self.causal, most):
            found = self._fill(values[points], known[points], line)
            estimates[points[home]], variance[points[home]] = (part[home] for part in found)
        remoteness = torch.cat([self._remoteness(part, whole) for part in observed.split(2, 1)], 1)
        parts = estimates[whole.point], variance[whole.point], remoteness
        estimates, variance, remoteness = (
            widened(t, self.features, chunk.z.shape[1]) for t in parts
        )
        return Prediction(estimates, variance.detach(), remoteness=remoteness)

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        """Each run of gaps is a random path."""
        assert answer.variance is not None
        white = normal_scores(chunk.batch, chunk.z.shape[1]).transpose(0, 1)
        paths = path_noise(
            white, answer.variance, ~chunk.observed, chunk.keys, self.step, self.causal
        )
        return Noise(paths.transpose(0, 1))

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        return (8 + 6 * n_draws) * n_gaps

    def _remoteness(self, observed: Tensor, line: Timeline) -> Tensor:
        """By 1 / (1 / steps back + 1 / steps ahead) to a value: a random walk's variance there."""
        back, ahead = line.distances(observed)
        back.masked_fill_(back > self.tiling.margin, torch.inf)
        ahead.masked_fill_((ahead > self.tiling.margin) | self.causal, torch.inf)
        distance = (1 / (1 / back + 1 / ahead)).contiguous()
        return torch.bucketize(distance, distance.new_tensor(self.edges)).byte() + distance.isinf()

    def _learn(self, training: Training, observed: Tensor, passes: int) -> Self:
        """Learn the shared path anew, and carry on fitting the autoregression."""
        model, z, keys = self, training.z, training.keys
        panel = keys.clock.kind != "order" and (keys.unit != keys.unit[0]).any()
        if panel and training.options.keep_rows is not False:  # the path has a point for each stamp
            model = self.replace(shared=self._shared_path(z, observed, keys))
        rows = some_stretches(keys, self.step, FIT_STEPS, FIT_STEPS // 8)
        x, seen, line = self._points(z, observed, keys, rows)
        plain = model._improve(x, seen, line, False, passes)
        relative = model._improve(x, seen, line, True, passes) if len(model.shared.stamps) else ()
        return model.replace(plain=plain, relative=relative)

    def _points(
        self, z: Tensor, observed: Tensor, keys: Keys, rows: Tensor
    ) -> tuple[Tensor, Tensor, Timeline]:
        """These rows in the order of their timeline, and where they are evidence."""
        line, cells = Timeline.of(keys.take(rows), self.step), (rows[:, None], self.features)
        x, seen = line.pool(z[cells], observed[cells])
        for part in torch.arange(x.shape[1], device=x.device).split(2):  # to spare memory
            spikes = find_spikes(x[:, part], seen[:, part], line, self.spike[part], self.causal)
            seen[:, part] &= ~spikes
        return x, seen, line

    def _shared_path(self, z: Tensor, observed: Tensor, keys: Keys) -> SharedPath:
        """From whole units: all of them, or enough for about `SHARED_UNITS` at each step."""
        assert keys.stamp is not None
        ticks = ((keys.stamp - self.tiling.origin) / self.step).nan_to_num().floor().unique()
        rows = some_stretches(keys, self.step, max(2**16, SHARED_UNITS * len(ticks)), len(z))
        y, seen, line = self._points(z, observed, keys, rows)
        for part, stamp in zip(y.split(SOLVED_CELLS), line.stamp.split(SOLVED_CELLS), strict=True):
            part.copy_(self._forward(part) - self.cycle.at(stamp))
        return SharedPath.fit(y, seen, line, self.step)

    def _improve(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool, passes: int
    ) -> tuple[Tensor, ...]:
        y, seen, _ = self._residuals(x, seen, line, relative)
        variance = step_changes(y, seen, line).square().nanmean(0).nan_to_num(1.0)
        known, weights = self.relative if relative else self.plain, []
        for index, group in enumerate(self.groups):
            grid, _ = self._grid(y[:, group], seen[:, group], line)
            start = known[index] if known else random_walk(grid, variance[group], ORDER)
            weights.append(improve(grid, start, self.anchor, passes))
        return tuple(weights)

    def _fill(self, x: Tensor, seen: Tensor, line: Timeline) -> tuple[Tensor, Tensor]:
        """Both estimates of these points, and the variance."""
        seen = seen & ~find_spikes(x.detach(), seen, line, self.spike, self.causal)
        covered = self.shared.covers(line.stamp, self.step)
        mean, variance = torch.zeros_like(x), torch.zeros_like(x)
        for relative, where in ((True, covered), (False, ~covered)):
            if where.any():
                fills = self._regress(x, seen, line, relative)
                mean[where], variance[where] = (part[where] for part in fills)
        straight, found = line.interpolate(x, seen, self.causal)
        slack = (straight - straight.clamp(*self.bounds)).abs()  # later rows may lie outside
        mean = mean.clamp(self.bounds[0] - 2 * slack, self.bounds[1] + 2 * slack)
        # A gap beside a reading at its own stamp differs from it by about a step.
        variance = variance.where(~seen, self.roughness / 2)
        return torch.stack([mean, straight.where(found, mean)], 1), variance

    def _regress(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool
    ) -> tuple[Tensor, Tensor]:
        """The autoregression's mean in z, and its variance: from the width of ± one deviation."""
        y, seen, expected = self._residuals(x, seen, line, relative)
        mean, variance = torch.zeros_like(y), torch.zeros_like(y)
        models = self.relative if relative else self.plain
        for group, weights in zip(self.groups, models, strict=True):
            grid, place = self._grid(y[:, group], seen[:, group], line)
            fills = (forecast if self.causal else smooth)(grid, weights, self.anchor)
            mean[:, group], variance[:, group] = (part[place] for part in fills)
        logs, back = (mean + expected) * self.scale + self.centre, self.log.backward
        deviation = variance.detach().clamp(0, 1 / self.anchor).sqrt() * self.scale
        deviation = deviation.clamp_max(self.widest)
        width = back(logs.detach() + deviation) - back(logs.detach() - deviation)
        return back(logs), width.clamp_max(1e100).square() / 4

    def _forward(self, x: Tensor) -> Tensor:
        return (self.log.forward(x) - self.centre) / self.scale

    def _residuals(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What an autoregression is to explain, where it is evidence, and what was taken off."""
        expected = self.cycle.at(line.stamp)
        if relative:
            expected = expected + self.shared.at(line.stamp)
            seen = seen & self.shared.covers(line.stamp, self.step)[:, None]
        return self._forward(x) - expected, seen, expected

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


def _tiling(keys: Keys, line: Timeline, step: float, period: int) -> Tiling:
    assert keys.stamp is not None
    margin, apart = max(MARGIN, min(2 * period, 8 * MARGIN)), line.step.diff(prepend=line.step[:1])
    hole = next((n for n in HOLES if apart.clamp_max(n).sum() <= 5 * len(apart)), 2)
    start = float(keys.stamp.nan_to_num(torch.inf).min().nan_to_num(posinf=0.0))
    return Tiling(start - step / 3, 8 * margin, margin, hole)
