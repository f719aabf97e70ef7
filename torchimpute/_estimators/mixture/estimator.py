"""The mixture as an estimator. It holds no row, so a fill costs the same for any size of table."""

from dataclasses import dataclass
from typing import Annotated, Self

from torch import Tensor

from ..._core.backend import Backend
from ..._core.columnwise import count_true
from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.linalg.gaussian import Normal
from ..._core.noise import Noise
from ..._core.parts import Form
from ..._core.stage import Answer, Stage
from ..._core.training import Training
from . import fitting
from .components import Components
from .noise import ComponentNoise

# Components: as many as the rows allow, after a cheap trial if that is many. A model that may keep
# no rows is for a layer, which wants it small, and gets half as many.
TRIAL, MOST = 16, 512
FEWEST_ROWS_EACH, BESIDE_NEIGHBORS = 30, 128  # for a component: alone, and if rows may be kept
MOST_CELLS = 2**20  # in all the precisions
PRICE = 0.005
CHANCE = 12  # over the rows: what two more estimates gain only because the blend is fitted to them
MOST_FLOOR = 1e-4  # of a feature's variance; the pooled covariance regularizes a local one


@dataclass(frozen=True, eq=False)
class Mixture(Estimator):
    name = "mixture"
    parametric = True

    components: Components
    shrinkage: float  # of the first component: its covariance is S + shrinkage · diag(variance)
    known_shares: Annotated[Tensor, Form("features")]  # of the rows, which observe each feature

    @property
    def n_estimates(self) -> int:  # type: ignore[override]
        return 1 if len(self.components) == 1 else 3

    @classmethod
    def applies(cls, training: Training) -> bool:
        return training.is_narrow

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        """With one component."""
        whole, shrinkage = fitting.fit_gaussian(training)
        shares = count_true(training.known).clamp_min(1).double() / len(training.known)
        return cls(whole, shrinkage, shares)

    def grown(self, training: Training, stage: Stage) -> Self | None:
        count, width = self.components.means.shape
        rows = int(len(training.x) / training.holdout.copies)
        if training.options.keep_rows is False:
            most = min(rows // max(FEWEST_ROWS_EACH, width), MOST // 2)
        else:  # finer detail costs a short table less from neighbours
            most = min(rows // BESIDE_NEIGHBORS, rows * training.x.shape[1] // (8 * width**2), MOST)
        most = min(most, MOST_CELLS // width**2)
        size = TRIAL if count == 1 and most > 12 * TRIAL else most
        if count > TRIAL or size < 2 * count + 2:
            return None
        grown = fitting.with_local(self.components, size, self._floor(training), training)
        return self.replace(components=grown) if len(grown) > len(self.components) else None

    def price(self, training: Training, stage: Stage) -> float | None:
        return None if len(self.components) == 1 else PRICE + CHANCE / len(training.x)

    def refit(self, training: Training, stage: Stage) -> Self:
        own = self.components
        if len(training.x) > 4 * len(training.sample.rows):
            return self  # few of its cells were hidden
        normal = Normal(own.centre, own.precisions[0])
        whole = fitting.settled(normal, self.shrinkage, training.z, training.known, 1, training)
        if len(own) == 1:
            return self.replace(components=whole)
        refitted = fitting.refit_local(whole, own, self._floor(training), training)
        return self.replace(components=refitted) if len(refitted) > 1 else self

    def predict(self, chunk: Chunk) -> Prediction:
        run = chunk.backend.kernel("mixture", Components.estimate)
        return Prediction(
            *run(self.components, chunk.z, chunk.observed, chunk.n_gaps, chunk.detailed)
        )

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        return ComponentNoise.of(self.components, self.known_shares, chunk, answer)

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        count, width = self.components.means.shape
        if backend.fuses("mixture") and not n_draws:
            return 0
        each = min(count, self.components.candidates) * (5 * n_gaps**2 + 8 * width)
        return count + each + n_draws * (width**2 + n_gaps**2 + 40 * width)

    def _floor(self, training: Training) -> Tensor:
        return min(self.shrinkage, MOST_FLOOR) * training.moments.variance
