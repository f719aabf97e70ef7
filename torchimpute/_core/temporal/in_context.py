"""The estimators that a table's time and units allow, and the stratum of each gap."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..parts import Part
from .along_time import AlongTime
from .timeline import Context, Timeline
from .units import UnitLevels

EDGES = (0.25, 0.7, 1.5, 4.0)  # a lone gap is at 0.5, and the middle of a run of n at (n + 1) / 4


class Candidates(NamedTuple):
    estimates: Tensor  # (rows, 1 to 3, features)
    variance: Tensor  # (rows, features)
    strata: Tensor  # (rows, features) uint8: 2 · class of distance + (the row has other evidence)


@dataclass(frozen=True, eq=False)
class InContext(Part):
    name = "in_context"

    along: AlongTime | None
    units: UnitLevels | None
    edges: tuple[float, ...]  # between the classes of distance; one more class is "no value"

    @property
    def n_strata(self) -> int:
        return 2 * (len(self.edges) + 2)

    @property
    def reach(self) -> float:
        """In the stamps' unit: rows further than this from a row never change its result."""
        return self.along.reach if self.along else 0.0

    @staticmethod
    def fit(
        z: Tensor, observed: Tensor, context: Context, causal: bool = False, anchored: bool = True
    ) -> "InContext":
        along = (
            None if context.stamp is None else AlongTime.fit(z, observed, context, causal, anchored)
        )
        model = InContext(along, None, EDGES)
        if along and (context.unit == context.unit[0]).all():
            return model
        return replace(model, units=UnitLevels.fit(z, observed, context, model.reach, causal))

    def refit(self, z: Tensor, observed: Tensor, context: Context) -> "InContext":
        along = self.along.refit(z, observed, context) if self.along else None
        units = self.units.refit(z, observed, context) if self.units else None
        return InContext(along, units, self.edges)

    def predict(
        self, z: Tensor, observed: Tensor, context: Context, evidence: Tensor
    ) -> Candidates:
        """`evidence` (rows,) is True where a row has a value that the row-wise fill can use."""
        line = Timeline.of(context, self.along.step if self.along else 1.0)
        strata = torch.cat([self._classes(part, line) for part in observed.split(2, 1)], 1)
        if self.along:
            estimates, variance = self.along.predict(z, observed, context)
        if self.units:
            level, scatter = self.units.predict(z, observed, context)
            # Without a value in the call, the unit's fitted level is all there is to go by.
            recalled = (strata > len(self.edges)) & self.units.knows(context.unit)
            strata[recalled] = len(self.edges) if self.along else 0
            if self.along:
                estimates.mT[recalled], variance[recalled] = level.mT[recalled], scatter[recalled]
                estimates = torch.cat([estimates, level], 1)
            else:
                estimates, variance = level, scatter
        return Candidates(estimates, variance, 2 * strata + evidence[:, None])

    def _classes(self, observed: Tensor, line: Timeline) -> Tensor:
        """By 1 / (1 / steps back + 1 / steps ahead) to a value: a random walk's variance there."""
        back, ahead = line.distances(observed)
        if self.along:
            back.masked_fill_(back > self.along.tiling.margin, torch.inf)
            ahead.masked_fill_((ahead > self.along.tiling.margin) | self.along.causal, torch.inf)
        distance = (1 / (1 / back + 1 / ahead)).contiguous()
        return torch.bucketize(distance, distance.new_tensor(self.edges)).byte() + distance.isinf()
