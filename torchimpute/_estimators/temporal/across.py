"""The estimator across units: each network is filled as one wide series, by a stage of its own.

So a table in long form gets all that it would with a column for each unit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.batch import Batch, Keys
from ..._core.columnwise import totals_by
from ..._core.estimator import NO_VALUE, Chunk, Estimator, Prediction
from ..._core.networks import Networks
from ..._core.parts import Form
from ..._core.runner import Runner
from ..._core.stage import Stage
from ..._core.training import Training
from ..._options import Options
from ..._runtime.chunks import collect
from ..feature_groups import varied_features, widened

MOST_REFITS = 8


class Wide(NamedTuple):
    """One network's rows, with a row for each step and columns for each unit."""

    number: int
    batch: Batch  # (steps, units · features) of z, with NaN at the gaps
    rows: Tensor  # where they lie in the long table
    cells: Tensor  # and in this one, as (steps · units, features)


@dataclass(frozen=True, eq=False)
class AcrossUnits(Estimator):
    name = "across_units"
    nests = True

    features: Annotated[Tensor, Form("numbers", below="features")]  # those that it models
    networks: Networks
    stages: tuple[Stage, ...]  # one for each

    def is_consistent(self) -> bool:
        widths = [size * len(self.features) for size in self.networks.sizes]
        each = [(len(own.encoding.first), own.reach is not None) for own in self.stages]
        return each == [(width, True) for width in widths]

    @property
    def reach(self) -> float:
        return max(own.reach or 0.0 for own in self.stages) + self.networks.step

    @classmethod
    def applies(cls, training: Training) -> bool:
        return training.networks is not None and len(_numbers(training)) > 0

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        assert training.networks is not None and training.fit_another is not None
        model = cls(_numbers(training), training.networks, ())
        tables = model._tables(training.z, training.shown, training.keys)
        return model.replace(stages=tuple(training.fit_another(wide.batch) for wide in tables))

    def refit(self, training: Training, stage: Stage) -> Self:
        """Fit the networks that had hidden cells again, unless they are many."""
        assert training.fit_another is not None
        hiding = self.networks.of(training.keys)[0][(training.known & ~training.shown).any(1)]
        stages, numbers = list(self.stages), set(hiding.unique().tolist())
        if len(numbers) > MOST_REFITS:
            return self
        for wide in self._tables(training.z, training.known, training.keys):
            if wide.number in numbers:
                stages[wide.number] = training.fit_another(wide.batch)
        return self.replace(stages=tuple(stages))

    def predict(self, chunk: Chunk) -> Prediction:
        """Where it has nothing to say, the remoteness makes it defer to the next estimator."""
        estimate, width = 0 * chunk.z[:, self.features], len(self.features)
        variance = torch.ones_like(estimate)
        remoteness = torch.full_like(estimate, NO_VALUE, dtype=torch.uint8)
        options = Options(memory_limit=max(chunk.memory, 2**20))
        for number, batch, rows, cells in self._tables(chunk.z, chunk.observed, chunk.keys):
            runner, x = Runner(self.stages[number], options, chunk.backend), batch.x
            found = [x.clone(), torch.zeros_like(x), torch.zeros_like(x, dtype=torch.uint8)]
            collect(found, runner.over(partial(_fill, runner.stage), batch))
            for out, part in zip((estimate, variance, remoteness), found, strict=True):
                out[rows] = part.view(-1, width)[cells]
        estimate, variance, remoteness = (
            widened(part, self.features, chunk.z.shape[1], other)
            for part, other in ((estimate[:, None], 0), (variance, 1), (remoteness, NO_VALUE))
        )
        return Prediction(estimate, variance, remoteness=remoteness)

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        return 128 * n_gaps  # with the stage's own windows

    def _tables(self, z: Tensor, observed: Tensor, keys: Keys) -> Iterator[Wide]:
        """Those of the networks that have rows here."""
        assert keys.stamp is not None
        (network, place), sizes = self.networks.of(keys), self.networks.sizes
        order = network.argsort(stable=True)
        numbers, counts = (
            t.tolist() for t in network[order].unique_consecutive(return_counts=True)
        )
        for number, rows in zip(numbers, order.split(counts), strict=True):
            if number >= 0:
                stamp, step = self.networks.rounded(keys.stamp[rows]).unique(return_inverse=True)
                cells, seen = step * sizes[number] + place[rows], observed[rows][:, self.features]
                total, count = (
                    totals_by(cells, own, len(stamp) * sizes[number]).view(len(stamp), -1)
                    for own in (z[rows][:, self.features] * seen, seen.to(z.dtype))
                )
                unit = torch.zeros_like(stamp, dtype=torch.long)
                x = (total / count.clamp_min(1)).where(count > 0, torch.nan)
                yield Wide(number, Batch(x, Keys(unit, unit > 0, stamp, keys.clock)), rows, cells)


def _fill(stage: Stage, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
    """The fills, their variance and their remoteness, which is below NO_VALUE given any reading."""
    answer = stage.predict(chunk)
    assert answer.variance is not None and answer.estimates.strata is not None
    std = stage.encoding.deviations(answer.z, answer.variance, torch.float64).detach()
    first, strata = stage.encoding.first, answer.estimates.strata
    remoteness = (strata // 2).minimum(NO_VALUE - strata % 2)[:, first]
    remoteness = remoteness.masked_fill(stage.encoding.scale[first] == 0, NO_VALUE)
    return stage.fill(chunk, answer), std.clamp_max(1e6).square(), remoteness


def _numbers(training: Training) -> Tensor:
    features = varied_features(training.encoding)
    return features[training.encoding.continuous[features]]
