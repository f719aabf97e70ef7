"""The estimate that assumes nothing."""

from dataclasses import dataclass
from typing import Annotated, Self

from torch import Tensor

from .._core.estimator import Chunk, Estimator, Prediction
from .._core.parts import Form
from .._core.stage import Stage
from .._core.training import Training


@dataclass(frozen=True, eq=False)
class ColumnMean(Estimator):
    """Each feature's mean, which is the best fill where the other columns tell nothing."""

    name = "column_mean"
    last_resort = True

    mean: Annotated[Tensor, Form("features")]

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        return cls(training.moments.mean)

    def predict(self, chunk: Chunk) -> Prediction:
        return Prediction(self.mean.expand(len(chunk.z), 1, -1))
