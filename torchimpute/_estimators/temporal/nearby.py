"""A regression of each gap on what lies around it, in two steps.

    expected = line + Σ weight · term     from the column's own readings, and the calendar
    fill = line + Σ weight · term         from what was expected, and the row's other readings

`line` joins the nearest readings. The weights are learnt on cells that are hidden for the purpose,
for each feature and each class of distance to a reading. A fill is a few scans and lookups, and
solves no system. Tables are (features, points).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.columnwise import quantiles, totals_by
from ..._core.constants import FEWEST_CELLS, PRIOR_CELLS
from ..._core.holdout.runs import copy_runs, runs_of
from ..._core.parts import Form
from ..._core.profiles import Profile, nearby_cycles
from ..._core.readings import Readings
from ..._core.stage import Stage
from ..._core.timeline import Timeline
from ..._core.training import Training
from .base import Temporal
from .partners import Partners
from .periods import YEAR, calendar_periods
from .scales import remoteness
from .spikes import find_spikes
from .weights import fit_weights

EXAMPLES = 2**16  # hidden cells that are enough
MOST_MASKINGS = 6
LONG_RUN = 48  # steps, in one more masking


class Masking(NamedTuple):
    """The readings without some of them."""

    y: Tensor
    around: Readings
    hidden: Tensor  # their places in the flattened table


@dataclass(frozen=True, eq=False)
class Nearby(Temporal):
    name = "nearby"

    roughness: Annotated[Tensor, Form(2, "varied")]  # see `_local_roughness`
    # Of an error, at the usual roughness; for each class, without a partner and with one.
    deviation: Annotated[Tensor, Form("varied", "strata of distance")]
    weights: Annotated[tuple[Tensor, ...], Form(None, "varied", "strata of distance")] = ()
    profiles: tuple[Profile, ...] = ()
    partners: Partners | None = None
    widths: tuple[int, int, int] = (4, 32, 256)  # steps in the means
    edges: tuple[float, ...] = (0.6, 1.1, 2.1, 4.1, 8.1, 16.1, 1e9)  # between those classes

    def named_sizes(self) -> dict[str, int]:
        own = {"series": len(self.features), "strata of distance": 2 * len(self.edges) + 2}
        return super().named_sizes() | own

    def is_consistent(self) -> bool:
        terms = [5 + 3 * len(self.profiles) + 2 * bool(self.lags), 3][: 1 + bool(self.partners)]
        return list(map(len, self.weights)) == terms and len(self.widths) == 3

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> "Nearby":
        (common, sample), clock = cls.fit_common(training), training.keys.clock
        main, step = sample.period * common.step, common.step
        others = [p for p in calendar_periods(sample.line, step, clock) if abs(p - main) > step / 2]
        # A row's number does not tell the phase in another call.
        periods = [main, *others] if main and clock.kind != "order" else others
        unset = sample.x.new_empty(0)
        return cls(**vars(common), roughness=unset, deviation=unset)._learn(training, periods)

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        return (8 + 6 * n_draws) * n_gaps

    def fill(self, x: Tensor, seen: Tensor, line: Timeline, detailed: bool) -> dict[str, Tensor]:
        y, around = self._read(x, seen, line)
        straight, stratum = around.line(y), self._stratum(around)
        mean = _weigh(straight, self._terms(y, straight, around), self.weights[0], stratum)
        if self.partners:
            terms, informed = self.partners.terms(y, mean, around)
            stratum = stratum + informed
            mean = _weigh(straight, [mean - straight, *terms], self.weights[1], stratum)
        mean = y.where(around.seen, mean).T  # for a gap beside a reading at its own stamp
        estimate = self.scales.restrain(
            self.scales.backward(mean), self.scales.backward(straight.T)
        )
        found = {"estimates": estimate[:, None], "remoteness": remoteness(around)}
        if self.profiles and self.profiles[-1].period > YEAR / 2:
            # It knows the season from other years, which a step's changes hardly show.
            found["firm"] = self.profiles[-1].was_read(line.stamp).T
        if detailed:
            found["variance"] = self.scales.variance(mean, self.deviation.gather(1, stratum).T)
            found["spread"] = self._local_roughness(y, around).T
        return found

    def _read(self, x: Tensor, seen: Tensor, line: Timeline) -> tuple[Tensor, Readings]:
        """y, with 0 at the gaps."""
        seen = seen & ~find_spikes(x.detach(), seen, line, self.scales.spike, self.causal)
        y, seen = (self.scales.forward(x) * seen).T.contiguous(), seen.T.contiguous()
        return y, self._around(seen, line)

    def _around(self, seen: Tensor, line: Timeline) -> Readings:
        around = Readings.of(seen, line, self.tiling.margin, self.causal)
        return self.profiles[0].paced(around) if self.profiles else around

    def _stratum(self, around: Readings) -> Tensor:
        return 2 * torch.bucketize(around.distance, around.distance.new_tensor(self.edges))

    def _terms(self, y: Tensor, line: Tensor, around: Readings) -> Iterator[Tensor]:
        """The first step's. A cycle's path enters as its departure from its own line and mean."""
        yield from (torch.ones_like(y), line)
        yield from (around.mean(y, width) - line for width in self.widths)
        paths = []
        for profile in self.profiles:
            mean, scaled = profile.paths(y, around)
            paths.append(mean)
            yield scaled - line
        if self.lags:
            filled = y.where(around.seen, line)
            total, count = nearby_cycles(filled, around.found, around.timeline, self.lags)
            paths.append((total + 1e-6 * line) / (count + 1e-6))
        for path in paths:
            yield from (path - around.line(path), path - around.mean(path, self.widths[1]))

    def _local_roughness(self, y: Tensor, around: Readings) -> Tensor:
        """The mean change between the unit's readings near each cell, over the usual one.

        The first row of `roughness` is what a unit without readings gets, and the second the usual.
        """
        size, (typical, usual) = _changes(y, around), self.roughness[..., None]
        total, count = (
            [torch.stack(around.sums(own, width)).sum(0) for width in self.widths[1:]]
            for own in (size.nan_to_num(), (~size.isnan()).double())
        )
        # Units may differ by decades, so the wide mean is drawn to the typical one on a log scale.
        ratio = (total[1] / typical / count[1].clamp_min(1)).clamp_min(1e-3)
        wide = typical * (ratio.log() * count[1] / (count[1] + 0.5)).exp()
        return (total[0] + 8 * wide) / (count[0] + 8) / usual

    def _with_roughness(self, y: Tensor, around: Readings) -> "Nearby":
        size = _changes(y, around).T
        typical = quantiles(size, 0.5)[0].maximum(0.05 * size.nanmean(0))
        typical = typical.nan_to_num(1.0).clamp_min(1e-9)
        local = self.replace(roughness=typical.expand(2, -1))._local_roughness(y, around)
        return self.replace(
            roughness=torch.stack([typical, typical * local.square().mean(1).sqrt()])
        )

    def _learn(self, training: Training, periods: Sequence[float]) -> "Nearby":
        """Hide readings in several ways, and regress them on each step's terms in turn."""
        rows, fewest = training.holdout.rows, FEWEST_CELLS * (training.options.keep_rows is False)
        line = Timeline.of(training.keys.take(rows), self.step)
        cells = rows[:, None], self.features
        y, around = self._read(*line.pool(training.z[cells], training.shown[cells]), line)
        model = self._with_roughness(y, around)
        shape = len(y), 2 * len(self.edges) + 2
        first = torch.arange(len(y), device=y.device)[:, None] * shape[1]

        def profiled(seen: Tensor) -> "Nearby":
            """With profiles of these readings alone, so that no hidden one leaks into its terms."""
            found = (Profile.fit(y, seen, line, self.step, period, fewest) for period in periods)
            return model.replace(profiles=tuple(found))

        def gather(tables: Sequence[Tensor]) -> Tensor:
            """The hidden cells of each masking's table, side by side."""
            return torch.cat(
                [t.flatten(-2)[..., m.hidden] for t, m in zip(tables, masks, strict=True)], -1
            )

        model = profiled(around.seen)
        around = model._around(around.seen, line)
        masks = list(model._maskings(y, around))
        lines = [mask.around.line(mask.y) for mask in masks]
        strata = [self._stratum(mask.around) for mask in masks]
        terms = [
            torch.stack(list(profiled(mask.around.seen)._terms(mask.y, own, mask.around)))
            for mask, own in zip(masks, lines, strict=True)
        ]
        target = gather([y - own for own in lines])
        # The errors within one run of gaps are much alike, so each counts for less.
        distance = gather([mask.around.distance for mask in masks])
        worth = 1 / distance.nan_to_num(posinf=1.0).clamp(1, 8)
        examples, cell = gather(terms).T, gather([first + own for own in strata])
        model = model.replace(weights=(fit_weights(examples, target, worth, cell, shape),))
        if len(y) > 1:
            straight = around.line(y)
            expected = _weigh(
                straight, model._terms(y, straight, around), model.weights[0], self._stratum(around)
            )
            partners = Partners.fit(y, expected, around)
            for i, (mask, own) in enumerate(zip(masks, lines, strict=True)):
                expected = _weigh(own, terms[i], model.weights[0], strata[i])
                others, informed = partners.terms(mask.y, expected, mask.around)
                terms[i], strata[i] = torch.stack([expected - own, *others]), strata[i] + informed
            examples, cell = gather(terms).T, gather([first + own for own in strata])
            # The shrinkage is toward the first step's answer.
            weights = fit_weights(examples, target - examples[:, 0], worth, cell, shape)
            weights[0] += 1
            model = model.replace(partners=partners, weights=(*model.weights, weights))
        errors = (target - (examples * model.weights[-1].flatten(1).T[cell]).sum(1)).abs()
        spread = gather([model._local_roughness(mask.y, mask.around) for mask in masks])
        errors = errors / spread.clamp_min(0.1)  # or the smoothest units would set the scale
        return model.replace(deviation=_deviations(errors, cell, shape))

    def _maskings(self, y: Tensor, around: Readings) -> Iterator[Masking]:
        seen, line = around.seen.T, around.timeline
        count = min(MOST_MASKINGS, max(1, 10 * EXAMPLES // max(1, int(seen.sum()))))
        masks = [copy_runs(seen, line.opens, 0.1, seed + 1, False) for seed in range(count)]
        for hidden in (*masks, seen & runs_of(LONG_RUN, 0.1, line.first, len(y), 1)):
            shown = (seen & ~hidden).T.contiguous()
            yield Masking(y * shown, self._around(shown, line), hidden.T.flatten().nonzero()[:, 0])


def _weigh(start: Tensor, terms: Iterable[Tensor], weights: Tensor, stratum: Tensor) -> Tensor:
    for term, weight in zip(terms, weights, strict=True):
        start = start.addcmul(term, weight.gather(1, stratum))
    return start


def _changes(y: Tensor, around: Readings) -> Tensor:
    """The size of each reading's change from the one before; NaN where there is none."""
    before = around.sides[0]
    change = (y - y.gather(1, before.nearest)).detach().abs()
    return change.where(around.seen & (before.share > 0), torch.nan)


def _deviations(errors: Tensor, cell: Tensor, shape: tuple[int, int]) -> Tensor:
    """From each stratum's mean error, drawn toward its feature's level times its class's."""
    total, count = (
        totals_by(cell, t, shape[0] * shape[1]).view(shape)
        for t in (errors, torch.ones_like(errors))
    )
    level = (total.sum(1, keepdim=True) + 1e-6) / (count.sum(1, keepdim=True) + 1e-6)
    by_class = ((total / level).sum(0) / count.sum(0)).nan_to_num().view(-1, 2)
    # A class without examples is no surer than a nearer one.
    by_class = by_class.where(by_class > 0, by_class.amax(1, keepdim=True).cummax(0).values)
    prior = level * by_class.where(by_class > 0, 1.0).flatten()
    return (torch.pi / 2) ** 0.5 * (total + PRIOR_CELLS * prior) / (count + PRIOR_CELLS)
