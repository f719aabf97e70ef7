"""What an estimator is given, and what it must provide.

An estimator is a `Part` in plain torch. It runs on any device without waiting for the host, and
autograd can follow it. `tests/core/test_estimators.py` holds every estimator to this.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from torch import Tensor

from ..._options import Options
from ..backend import Backend
from ..donors import Reference
from ..encodings import Encoding
from ..parts import Part
from ..trial import Hiding, Trial, trial_rows


@dataclass(frozen=True)
class Training:
    """The table that is being fitted."""

    x: Tensor  # (rows, columns) without its wild cells
    z: Tensor  # (rows, features)
    known: Tensor  # (rows, features)
    mean: Tensor  # (features,) of the known cells
    variance: Tensor  # (features,) likewise, and 1 for an inert feature
    encoding: Encoding
    hiding: Hiding
    options: Options
    backend: Backend

    @cached_property
    def concealed(self) -> Trial:
        """Every row that hides a cell. Made on demand: the paper's methods can do without."""
        trial, live = self.hiding(self.x), self.encoding.scale[self.encoding.first] > 0
        return trial._replace(hidden=trial.hidden & live)

    @cached_property
    def trial(self) -> Trial:
        """Those of them that are filled and scored."""
        return self.concealed.select(slice(trial_rows(self.z.shape[1])))

    @cached_property
    def encoded_trial(self) -> Trial:
        rows, _, hidden, copies = self.trial
        return Trial(rows, self.z[rows], hidden[:, self.encoding.source], copies)

    @cached_property
    def shown(self) -> Tensor:
        """`known` without the hidden cells."""
        rows, hidden = self.concealed.rows, self.concealed.hidden
        return self.known.index_copy(0, rows, self.known[rows] & ~hidden[:, self.encoding.source])


class Rows(NamedTuple):
    """A chunk of encoded rows, after the one search that all the estimators share."""

    z: Tensor  # (rows, features)
    observed: Tensor  # (rows, features)
    weights: Tensor  # (rows, features) of the distance; 0 at the gaps
    neighbors: Tensor  # (rows, K), and one more if the reference marks the edge
    n_gaps: int
    memory: int  # bytes that may be used besides those of `Estimator.cells`
    reference: Reference
    backend: Backend


class Prediction(NamedTuple):
    """Finite everywhere, and meaningful at the gaps only."""

    estimates: Tensor  # (rows, n_estimates, features) for the blend to weigh
    variance: Tensor | None = None  # (rows, features), if the estimator can tell
    alpha: Tensor | None = None  # (rows, features) the penalty, if there was one


class Estimator(Part):
    """Subclass it as a frozen dataclass with a `name`, and list it in `_model/methods.py`."""

    n_estimates: ClassVar[int] = 1
    last_resort: ClassVar[bool] = False  # it is blended in only where nothing is clearly better

    @classmethod
    def applies(cls, training: Training) -> bool:
        return True

    @classmethod
    def fit(cls, training: Training) -> Self:
        """Learn from the `shown` cells. The hidden ones may only choose among a few settings."""
        return cls()

    def refit(self, training: Training) -> Self:
        """Learn from the hidden cells too, keeping the settings."""
        return self

    def predict(self, rows: Rows) -> Prediction:
        """A row's prediction depends on no other row of the chunk."""
        raise NotImplementedError

    def cells(self, reference: Reference, n_gaps: int, backend: Backend) -> int:
        """How many numbers `predict` holds for a row at most, beyond a few for each feature."""
        return 0


class GlobalEstimator(Estimator):
    """One that needs no neighbours, and so can make the donors' first guesses."""

    def complete(self, z: Tensor, observed: Tensor, n_gaps: int, backend: Backend) -> Tensor:
        """z with an estimate at each gap."""
        raise NotImplementedError

    def predict(self, rows: Rows) -> Prediction:
        return Prediction(self.complete(rows.z, rows.observed, rows.n_gaps, rows.backend)[:, None])
