"""The estimator along time.

    warp(z) = the cycle's profile + the units' shared path + a vector autoregression

The gaps are the autoregression's conditional means. Plain straight lines are a second estimate.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..parts import Part
from .autoregression import improve, random_walk
from .bend import Bend
from .cycles import Cycle, echoes
from .groups import related_features
from .shared import SharedPath
from .smoother import Grid, forecast, smooth
from .spikes import find_spikes, spike_limits, step_changes
from .tiles import Tiling
from .timeline import Context, Timeline, some_stretches, usual_step

ORDER = 2
PASSES, REFIT_PASSES = 5, 2
SURVEY_CELLS = 2**19  # to find the warp and the cycle
FIT_STEPS = 2**13  # to fit the autoregression
SHARED_UNITS = 200
CHUNK_CELLS = 2**16
MARGIN = 512
ECHOES = 7  # cycles on each side
HOLES = (128, 64, 32, 16, 8, 4)  # the longest is kept that leaves a fifth of the steps with rows


@dataclass(frozen=True, eq=False)
class AlongTime(Part):
    name = "along_time"

    causal: bool
    anchored: bool  # whether a stamp means the same in every call, as the order of rows does not
    step: float  # the usual time between stamps
    tiling: Tiling
    lags: tuple[int, ...]  # steps back to the same point of nearby cycles
    anchor: float  # see `smooth`
    spike: Tensor  # (features,) a reading this far from both its neighbours is no evidence
    roughness: Tensor  # (features,) the variance of one step's change in z
    bounds: Tensor  # (2, features) a little wider than the fitted range, which trends outgrow
    warp: Bend
    cycle: Cycle
    shared: SharedPath
    groups: tuple[Tensor, ...]  # the features that are modelled together
    plain: tuple[Tensor, ...]  # each group's autoregression, for where the path is not known
    relative: tuple[Tensor, ...]  # and that of what the shared path leaves; none without one

    @property
    def reach(self) -> float:
        """In the stamps' unit: rows further than this from a row never change its result."""
        return (self.tiling.length + self.tiling.margin) * self.step

    @staticmethod
    def fit(
        z: Tensor, observed: Tensor, context: Context, causal: bool = False, anchored: bool = True
    ) -> "AlongTime":
        assert context.stamp is not None
        step = usual_step(context)
        rows = some_stretches(context, step, max(1024, SURVEY_CELLS // z.shape[1]), 2**14)
        line = Timeline.of(context.take(rows), step)
        x, seen = line.pool(z[rows], observed[rows])
        spike = spike_limits(x, seen, line)
        seen = seen & ~find_spikes(x, seen, line, spike, causal)
        warp = Bend.fit(x, seen, ~line.opens)
        y = warp.forward(x)
        cycle = Cycle.fit(y, seen, line, step)
        margin = max(MARGIN, min(2 * cycle.period, 8 * MARGIN))
        lags = tuple(
            k * cycle.period for k in range(1, ECHOES + 1) if 0 < k * cycle.period <= margin
        )
        apart = line.step.diff(prepend=line.step[:1])
        hole = next((n for n in HOLES if apart.clamp_max(n).sum() <= 5 * len(apart)), 2)
        start = float(context.stamp.nan_to_num(torch.inf).min().nan_to_num(posinf=0.0))
        model = AlongTime(
            causal=causal,
            anchored=anchored,
            step=step,
            tiling=Tiling(start - step / 3, 8 * margin, margin, hole),
            lags=lags if causal else lags + tuple(-lag for lag in lags),
            anchor=1e-3,
            spike=spike,
            roughness=step_changes(x, seen, line).square().nanmean(0).nan_to_num(2.0),
            bounds=_bounds(x, seen),
            warp=warp,
            cycle=cycle.replace(amplitudes=cycle.amplitudes * anchored),
            shared=SharedPath(z.new_empty(0), z.new_empty(0, z.shape[1])),
            groups=related_features(step_changes(y, seen, line).nan_to_num()),
            plain=(),
            relative=(),
        )
        return model.refit(z, observed, context, PASSES)

    def refit(
        self, z: Tensor, observed: Tensor, context: Context, passes: int = REFIT_PASSES
    ) -> "AlongTime":
        """Learn the shared path anew, and carry on fitting the autoregression."""
        model = self
        if self.anchored and (context.unit != context.unit[0]).any():
            model = replace(self, shared=self._shared_path(z, observed, context))
        rows = some_stretches(context, self.step, FIT_STEPS, FIT_STEPS // 8)
        line = Timeline.of(context.take(rows), self.step)
        x, seen = line.pool(z[rows], observed[rows])
        seen = seen & ~find_spikes(x, seen, line, self.spike, self.causal)
        plain = model._learn(x, seen, line, False, passes)
        relative = model._learn(x, seen, line, True, passes) if len(model.shared.stamps) else ()
        return replace(model, plain=plain, relative=relative)

    def predict(self, z: Tensor, observed: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """(rows, 2, features) the autoregression's fills and straight lines, and the variance."""
        whole = Timeline.of(context, self.step)
        values, known = whole.pool(z, observed)
        estimates = z.new_zeros(len(values), 2, z.shape[1])
        variance = z.new_zeros(values.shape)
        most = max(64, CHUNK_CELLS // z.shape[1])
        for points, home, line in self.tiling.batches(whole, self.step, self.causal, most):
            x = values[points]
            seen = known[points]
            seen = seen & ~find_spikes(x.detach(), seen, line, self.spike, self.causal)
            covered = self.shared.covers(line.stamp, self.step)
            mean, spread = torch.zeros_like(x), torch.zeros_like(x)
            for relative, where in ((True, covered), (False, ~covered)):
                if where.any():
                    fills = self._fill(x, seen, line, relative)
                    mean[where], spread[where] = (part[where] for part in fills)
            straight, found = line.interpolate(x, seen, self.causal)
            slack = (straight - straight.clamp(*self.bounds)).abs()  # later rows may lie outside
            mean = mean.clamp(self.bounds[0] - 2 * slack, self.bounds[1] + 2 * slack)
            estimates[points[home]] = torch.stack([mean, straight.where(found, mean)], 1)[home]
            # A gap beside a reading at its own stamp differs from it by about a step.
            variance[points[home]] = spread.where(~seen, self.roughness / 2)[home]
        del values  # a table's worth of memory
        return estimates[whole.point], variance[whole.point]

    def _shared_path(self, z: Tensor, observed: Tensor, context: Context) -> SharedPath:
        """From whole units: all of them, or enough for about `SHARED_UNITS` at each step."""
        assert context.stamp is not None
        ticks = ((context.stamp - self.tiling.origin) / self.step).nan_to_num().floor().unique()
        rows = some_stretches(context, self.step, max(2**16, SHARED_UNITS * len(ticks)), len(z))
        line = Timeline.of(context.take(rows), self.step)
        y, seen = line.pool(z[rows], observed[rows])
        for part in torch.arange(z.shape[1], device=z.device).split(2):
            limit = self.spike[part]
            seen[:, part] &= ~find_spikes(y[:, part], seen[:, part], line, limit, self.causal)
        for part, stamp in zip(y.split(CHUNK_CELLS), line.stamp.split(CHUNK_CELLS), strict=True):
            part.copy_(self.warp.forward(part) - self.cycle.at(stamp))
        return SharedPath.fit(y, seen, line, self.step)

    def _learn(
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

    def _fill(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool
    ) -> tuple[Tensor, Tensor]:
        y, seen, expected = self._residuals(x, seen, line, relative)
        mean, variance = torch.zeros_like(y), torch.zeros_like(y)
        for group, weights in zip(
            self.groups, self.relative if relative else self.plain, strict=True
        ):
            grid, place = self._grid(y[:, group], seen[:, group], line)
            fills = (forecast if self.causal else smooth)(grid, weights, self.anchor)
            mean[:, group], variance[:, group] = (part[place] for part in fills)
        return self.warp.inverse(mean + expected, variance.clamp(0, 1 / self.anchor))

    def _residuals(
        self, x: Tensor, seen: Tensor, line: Timeline, relative: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What an autoregression is to explain, where it is evidence, and what was taken off."""
        expected = self.cycle.at(line.stamp)
        if relative:
            expected = expected + self.shared.at(line.stamp)
            seen = seen & self.shared.covers(line.stamp, self.step)[:, None]
        return self.warp.forward(x) - expected, seen, expected

    def _grid(self, y: Tensor, seen: Tensor, line: Timeline) -> tuple[Grid, Tensor]:
        """The points on even steps, with empty steps in the holes; and each point's step."""
        place = self.tiling.places(line.step)
        index = torch.arange(int(place[-1]) + 1, device=y.device)
        latest = torch.searchsorted(place, index, right=True) - 1
        values = line.interpolate(y, seen, self.causal)[0][latest]
        seen = seen[latest] & (place[latest] == index)[:, None]
        age, left = index - place[line.first[latest]], place[line.last[latest]] - index
        cycles = [echoes(values, seen, age, left, self.lags)] if self.lags else []
        inputs = torch.cat([*cycles, torch.ones_like(values[:, :1])], 1)
        return Grid(values, seen, inputs, age, left), place


def _bounds(x: Tensor, seen: Tensor) -> Tensor:
    """The extremes, moved out by the length of their tails. A floor where values pile up stays."""
    levels = x.new_tensor([0, 0.02, 0.98, 1])
    low, lower, upper, high = x.where(seen, torch.nan).nanquantile(levels, 0).nan_to_num()
    return torch.stack([2 * low - lower, 2 * high - upper])
