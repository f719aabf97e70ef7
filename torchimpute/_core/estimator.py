"""What an estimator is given, and what it must provide.

An estimator is a `Part` in plain torch. It runs on any device, and autograd can follow it.
`tests/core/test_estimators.py` holds every estimator to this.
"""

from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from torch import Tensor

from .backend import Backend
from .batch import Batch, Keys
from .encodings.encoding import Encoding
from .encodings.levels import Candidates
from .parts import Part

if TYPE_CHECKING:
    from .noise import Noise
    from .stage import Answer, Stage
    from .training import Training

# `Prediction.remoteness` runs from 0, for a gap right beside a value of its unit, to these two.
SAME_UNIT, NO_VALUE = 4, 5


class Chunk(NamedTuple):
    """Some of a batch's rows, encoded."""

    batch: Batch
    z: Tensor  # (rows, features)
    observed: Tensor  # (rows, features)
    encoding: Encoding
    n_gaps: int
    memory: int  # bytes that may be used besides those of `Estimator.cells`
    backend: Backend
    detailed: bool = True  # False where nothing but the estimates will be read

    @property
    def keys(self) -> Keys:
        """Only an estimator with a reach gets them."""
        assert self.batch.keys is not None
        return self.batch.keys

    @property
    def evidence(self) -> Tensor:
        """`observed` without the constant features, which tell nothing."""
        return self.observed & (self.encoding.scale > 0)


class Prediction(NamedTuple):
    """Finite everywhere, and meaningful at the gaps only. All but the estimates are optional."""

    estimates: Tensor  # (rows, n_estimates, features) for the blend to weigh
    variance: Tensor | None = None  # (rows, features)
    alpha: Tensor | None = None  # (rows, features) the penalty
    remoteness: Tensor | None = None  # (rows, features) uint8; the blend has weights for each
    # (rows, features) the local scale over the usual one, for the variances of all estimators.
    spread: Tensor | None = None
    # (rows, features) how far its first estimate takes the place of those that are `led`.
    lead: Tensor | None = None
    firm: Tensor | None = None  # (rows, features) True where it gives way to no `lead`
    # From an estimator that holds rows:
    neighbors: Tensor | None = None  # (rows, K or more) among its donors; -1 for none
    distance: Tensor | None = None  # (rows,) to the nearest, as a root mean square over features
    own: Tensor | None = None  # (rows,) the donor that was left out as the row itself; -1 for none
    levels: tuple[Candidates, ...] = ()  # for each column of many levels


class Estimator(Part):
    """Subclass it as a frozen dataclass with a `name`, and list it in `_model/methods.py`."""

    n_estimates: ClassVar[int] = 1
    # Then its variance gives way to the neighbours' scatter, which is more local. Without them, it
    # grows by what the bounds cut off the last estimate.
    parametric: ClassVar[bool] = False
    led: ClassVar[bool] = False  # its estimates give way to a `Prediction.lead`
    last_resort: ClassVar[bool] = False  # it is blended in only where nothing is clearly better

    @property
    def reach(self) -> float | None:
        """How far in time the rows of a gap's unit may matter; None if only its own row does.

        With a reach, `predict` and `noise` get all those rows in one chunk, with their keys.
        Without one they get chunks of rows with about as many gaps, and never wait for the host.
        """
        return None

    @classmethod
    def applies(cls, training: "Training") -> bool:
        return True

    @classmethod
    def fit(cls, training: "Training", stage: "Stage") -> Self:
        """Learn from the `shown` cells. The hidden ones may only choose among a few settings.

        `stage` has the estimators that are listed before this one.
        """
        return cls()

    def grown(self, training: "Training", stage: "Stage") -> Self | None:
        """A version that costs more and may be more accurate, if any. `stage` is as for `fit`."""
        return None

    def price(self, training: "Training", stage: "Stage") -> float | None:
        """The share by which it must lower this stage's error; None if it is kept anyway."""
        return None

    def refit(self, training: "Training", stage: "Stage") -> Self:
        """Learn from the hidden cells too, keeping the settings. `stage` now has its blend."""
        return self

    def predict(self, chunk: Chunk) -> Prediction:
        raise NotImplementedError

    def noise(self, chunk: Chunk, answer: "Answer") -> "Noise | None":
        """How draws scatter about the answer. A stage takes the last estimator's that has any.

        An estimator with a reach is asked before the blend, so the answer that it gets is its own.
        """
        return None

    def warm_up(self, backend: Backend) -> None:
        """Do now whatever the first `predict` on this back end would have to do."""

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        """How many numbers `predict` and `noise` hold for a row, beyond a few for each feature."""
        return 0
