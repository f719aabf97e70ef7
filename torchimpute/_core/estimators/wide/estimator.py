"""The regressions among columns, behind the estimators' contract."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...backend import Backend
from ...donors import Reference
from ...ranks import Ranks
from ...trial import MOST_ROWS
from ..contract import GlobalEstimator, Prediction, Rows, Training
from .column_neighbors import ColumnRegressions
from .low_rank import LowRankGaussian


@dataclass(frozen=True, eq=False)
class ColumnNeighbors(GlobalEstimator):
    name = "column_neighbors"
    n_estimates = 2

    regressions: ColumnRegressions

    @classmethod
    def applies(cls, training: Training) -> bool:
        return LowRankGaussian.applies(*training.z.shape)

    @classmethod
    def fit(cls, training: Training) -> Self:
        rows = _sample(training)
        z, known = training.z[rows], training.known[rows]
        return cls(ColumnRegressions.fit(z, known, known & ~training.shown[rows]))

    def refit(self, training: Training) -> Self:
        rows = _sample(training)
        return self.replace(
            regressions=self.regressions.refit(training.z[rows], training.known[rows])
        )

    def predict(self, rows: Rows) -> Prediction:
        return Prediction(*self.regressions.predict(rows.z, rows.observed))

    def complete(self, z: Tensor, observed: Tensor, n_gaps: int, backend: Backend) -> Tensor:
        return self.regressions.complete(z, observed)

    def cells(self, reference: Reference, n_gaps: int, backend: Backend) -> int:
        return self.regressions.row_bytes() // 8


def _sample(training: Training) -> Tensor | slice:
    """The trial's rows, and others by their content, up to a bound."""
    if len(training.z) <= MOST_ROWS:
        return slice(None)
    keys = (
        Ranks.of(training.x).keys().index_fill(0, training.trial.rows, torch.iinfo(torch.long).min)
    )
    return keys.topk(MOST_ROWS, largest=False).indices
