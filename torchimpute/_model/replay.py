"""`causal` in one call: each row is filled by a model that has seen no later row.

A model is fitted anew whenever the rows so far have doubled, so the cost is about that of two more
fits. Where a column had too few readings for that model to know it, the last one is carried
forward, and a gap before a column's first reading stays a gap.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.batch import Batch, Keys
from .._core.columnwise import positions
from .._core.encodings.outliers import unbounded
from .._core.timeline import Timeline, changes, spaced
from .._tables.reading import Prepared
from .findings import Finding, NothingEarlier
from .fitted import Fitted, learn
from .model import Model
from .predict import Explained

ENOUGH = 200  # readings of a column; a model of fewer may do worse than the last of them


class Replay(Fitted):
    """Its own `model` has seen the whole table, and fills only the rows without a stamp."""

    def __init__(self, whole: Fitted, table: Prepared) -> None:
        super().__init__(whole.model, whole.columns, whole.options)
        assert table.keys is not None
        self._whole, self._table, self._stamp = whole, table, _stamps(table.keys)
        self._fitted: dict[float, tuple[Fitted, Tensor]] = {}
        stamps, counts = self._stamp[~self._stamp.isnan()].unique(return_counts=True)
        doublings = counts.cumsum(0).double().log2().floor()
        doublings = doublings.where(2**doublings > ENOUGH, doublings // 2)  # fewer fits at first
        self._starts = stamps[changes(doublings)]  # where each model takes over

    def replace(self, model: Model | None = None, **options: Any) -> "Replay":
        return Replay(self._whole.replace(model, **options), self._table)

    def complete(self, batch: Batch, seed: Tensor | None = None) -> Tensor:
        return self._by_model(batch, lambda fitted, rows: [fitted.complete(rows, seed)])[0]

    def explain(self, batch: Batch) -> Explained:
        """Without the neighbours, since each model has its own number of them."""

        def work(fitted: Fitted, rows: Batch) -> Sequence[Tensor]:
            found = fitted.explain(rows)
            return found._replace(neighbors=torch.full_like(found.neighbors[:, :1], -1))

        found = Explained(*self._by_model(batch, work))
        return found._replace(std=found.std.masked_fill(found.values.isnan(), torch.nan))

    def draw(
        self, batch: Batch, n: int, generator: torch.Generator | None, start: int = 0
    ) -> Tensor:
        def work(fitted: Fitted, rows: Batch) -> Sequence[Tensor]:
            if generator is not None:  # so that a row's draw is the same in any batch
                generator.set_state(state)
            return [fitted.draw(rows, n, generator, start).transpose(0, 1)]

        state = batch.x if generator is None else generator.get_state()
        return self._by_model(batch, work, cut=False)[0].transpose(0, 1)

    def _by_model(
        self, batch: Batch, work: Callable[[Fitted, Batch], Sequence[Tensor]], cut: bool = True
    ) -> list[Tensor]:
        """Each row's results from its own model. The first are values, (rows, ..., columns)."""
        every, out = torch.arange(len(batch.x), device="cpu"), list[Tensor]()
        for fitted, scarce, own, needed in self._models(batch):
            rows = every[needed] if cut else every
            part, places = batch.take(rows), every[own].to(batch.x.device)
            values, *others = work(fitted, part)
            found = [_carried(values, part, scarce.to(values.device), fitted), *others]
            out = out or [each.new_empty(len(every), *each.shape[1:]) for each in found]
            for whole, each in zip(out, found, strict=True):
                whole[places] = each[own[rows].to(each.device)]
        return out or list(work(self._whole, batch))

    def _models(self, batch: Batch) -> Iterator[tuple[Fitted, Tensor, Tensor, Tensor]]:
        """Each model, its scarce columns, the rows that it fills, and those that it reads."""
        assert batch.keys is not None
        stamp = _stamps(batch.keys)
        index = torch.searchsorted(self._starts, stamp.nan_to_num(), right=True).clamp_min(1) - 1
        index = index.masked_fill(stamp.isnan() | (not len(self._starts)), -1)
        for number in index.unique().tolist():
            own = index == number
            if number < 0:
                yield self._whole, own.new_zeros(self.width), own, own
            else:
                needed = (index <= number) & (index >= 0)
                yield *self._fitted_until(float(self._starts[number])), own, needed

    def _fitted_until(self, stamp: float) -> tuple[Fitted, Tensor]:
        if stamp not in self._fitted:
            table, rows = self._table, (self._stamp <= stamp).nonzero()[:, 0]
            limits = table.censored
            past = Batch(table.x, table.keys, limits.cells if limits else None).take(rows)
            # No model outlives the call, and the first have too few rows to do without them.
            table = table._replace(
                x=past.x, keys=past.keys, censored=limits and limits._replace(cells=past.limits),
                numbers=rows, options=dataclasses.replace(table.options, keep_rows="auto"),
            )  # fmt: skip
            options = dataclasses.replace(self.options, keep_rows="auto", progress=False)
            fitted = _with_open_bounds(learn(table, options, self.model.device)[0])
            encoding = fitted.model.encoding
            few = ((~past.x.isnan()).sum(0) < ENOUGH).to(self.model.device)
            self._fitted[stamp] = fitted, few | (encoding.scale[encoding.first] == 0)
        return self._fitted[stamp]


def for_own_rows(
    fitted: Fitted, noticed: Iterator[Finding], table: Prepared
) -> tuple[Fitted, Iterator[Finding]]:
    """What fills the very table that `fitted` was learnt from, in the same call."""
    if not fitted.options.causal or table.keys is None:
        return fitted, noticed
    stamp, gaps = _stamps(table.keys).nan_to_num(torch.inf), table.x.isnan().cpu()
    late = positions(gaps[stamp == stamp.min()].all(0) & ~gaps.all(0))
    return Replay(fitted, table), itertools.chain(noticed, [NothingEarlier(late)] if late else [])


def _stamps(keys: Keys) -> Tensor:
    stamp = spaced(keys).stamp
    assert stamp is not None
    return stamp.cpu()


def _with_open_bounds(fitted: Fitted) -> Fitted:
    """Keep outlier bounds only in columns that had outliers. A series may outgrow its start."""
    model, stages = fitted.model, []
    for stage in model.stages:
        bounds, free = stage.encoding.outlier_bounds, unbounded(stage.encoding.outlier_bounds)
        free[:, list(model.outlying)] = bounds[:, list(model.outlying)]
        encoding = stage.encoding.replace(outlier_bounds=free if stage.blend else bounds)
        stages.append(stage.replace(encoding=encoding))
    return fitted.replace(model.replace(stages=tuple(stages), outlying=tuple(range(fitted.width))))


def _carried(values: Tensor, batch: Batch, scarce: Tensor, fitted: Fitted) -> Tensor:
    """The values with the unit's last reading at the gaps of the `scarce` columns."""
    assert batch.keys is not None
    x, model = batch.x, fitted.model
    if model.side is not None:
        scarce = scarce & (model.side.to(x.device) == 0)
    if not scarce.any():
        return values
    keys, empty = spaced(batch.keys).to(x.device), model.encoding.empty.to(x.device)
    last = _last_readings(x, keys)
    if empty.any():  # the model cannot serve a unit that has no reading yet, so any unit's does
        anyones = _last_readings(x, keys._replace(unit=torch.zeros_like(keys.unit)))
        last = anyones.where(last.isnan() & empty, last)
    replaced = x.isnan() & scarce & (~last.isnan() | empty)
    last = last.clamp(*model.stages[-1].rules.bounds.to(x))
    if values.ndim > 2:
        last, replaced = last[:, None], replaced[:, None]
    return last.where(replaced & ~values.isnan(), values)


def _last_readings(x: Tensor, keys: Keys) -> Tensor:
    """Each cell's latest reading in its unit, or NaN."""
    line = Timeline.of(keys, 1.0)
    # One of the readings at a stamp, since the mean of two codes is no category.
    ones = x.new_full((len(line.stamp), x.shape[1]), -torch.inf).scatter_reduce(
        0, line.point[:, None].expand_as(x), x.nan_to_num(-torch.inf), "amax"
    )
    last, found = (own[line.point] for own in line.interpolate(ones, ones > -torch.inf, True))
    return last.where(found, torch.nan)
