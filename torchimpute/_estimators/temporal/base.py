"""What the estimators along time share: a first look at the series, and filling it tile by tile."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.noise import Noise
from ..._core.parts import Form
from ..._core.stage import Answer
from ..._core.timeline import Timeline, some_stretches, usual_step
from ..._core.training import Training
from ..feature_groups import varied_features, widened
from .paths import paths_of
from .periods import main_period
from .scales import Scales
from .tiles import Tiling

SAMPLE_CELLS, SAMPLE_STRETCH = 2**19, 2**14  # to find the log transform and the cycle


class Sample(NamedTuple):
    """Some stretches of the training table. Its tables are (points, features)."""

    line: Timeline
    x: Tensor
    seen: Tensor  # without the spikes
    period: float  # of the main cycle, in steps; 0 if there is none


@dataclass(frozen=True, eq=False)
class Temporal(Estimator):
    led = True

    features: Annotated[Tensor, Form("varied", below="features")]  # those that it models
    causal: bool
    step: float  # the usual time between stamps
    tiling: Tiling
    scales: Scales
    lags: tuple[int, ...]  # steps back to the same point of nearby cycles

    def named_sizes(self) -> dict[str, int]:
        return dict.fromkeys(("varied", "inputs"), len(self.features))

    @property
    def reach(self) -> float:
        return (self.tiling.length + self.tiling.margin) * self.step

    @classmethod
    def applies(cls, training: Training) -> bool:
        return training.batch.keys is not None and training.batch.keys.stamp is not None

    @staticmethod
    def fit_common(training: Training) -> tuple["Temporal", Sample]:
        """The fields above, and the sample that they were learnt from."""
        keys, causal = training.keys, training.options.causal
        features, step = varied_features(training.encoding), usual_step(keys)
        rows = some_stretches(keys, step, max(1024, SAMPLE_CELLS // len(features)), SAMPLE_STRETCH)
        line = Timeline.of(keys.take(rows), step)
        x, seen = line.pool(training.z[rows][:, features], training.shown[rows][:, features])
        scales, seen = Scales.fit(x, seen, line, causal)
        period = main_period(scales.forward(x), seen, line, step, keys.clock)
        tiling = Tiling.fit(keys, line, step, round(period))
        common = Temporal(
            features, causal, step, tiling, scales, tiling.lags(round(period), causal)
        )
        return common, Sample(line, x, seen, period)

    def predict(self, chunk: Chunk) -> Prediction:
        whole = Timeline.of(chunk.keys, self.step)
        x, seen = whole.pool(chunk.z[:, self.features], chunk.observed[:, self.features])
        tables: dict[str, Any] = {}
        for points, home, line in self.tiling.batches(whole, chunk, self.step, self.causal):
            for name, part in self.fill(x[points], seen[points], line, chunk.detailed).items():
                if name not in tables:
                    tables[name] = part.new_zeros(len(x), *part.shape[1:])
                tables[name][points[home]] = part[home]
        for name, table in tables.items():
            tables[name] = widened(table[whole.point], self.features, chunk.z.shape[1])
        return Prediction(**tables)

    def fill(self, x: Tensor, seen: Tensor, line: Timeline, detailed: bool) -> dict[str, Tensor]:
        """The fields of a `Prediction`, for the points of some tiles and the modelled features."""
        raise NotImplementedError

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        return paths_of(chunk, answer, self.step, self.causal)
