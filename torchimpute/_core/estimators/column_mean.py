"""The estimate that assumes nothing."""

from dataclasses import dataclass
from typing import Annotated, Self

from torch import Tensor

from ..backend import Backend
from ..parts import Form
from .contract import GlobalEstimator, Training


@dataclass(frozen=True, eq=False)
class ColumnMean(GlobalEstimator):
    """Each feature's mean, which is the best fill where the other columns tell nothing."""

    name = "column_mean"
    last_resort = True

    mean: Annotated[Tensor, Form("features")]

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(training.mean)

    def complete(self, z: Tensor, observed: Tensor, n_gaps: int, backend: Backend) -> Tensor:
        return z.where(observed, self.mean)
