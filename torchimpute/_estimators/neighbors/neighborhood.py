"""A row's neighbours, and what every local fit to them has in common."""

from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.donors import Reference
from ..._core.encodings.categories import Scores
from ..._core.encodings.levels import Candidates
from ..._core.estimator import Chunk, Prediction
from ..._core.gaps import Gaps
from ..._core.parts import Part
from ..._core.search.neighbors import gather
from ..._core.training import Training


class Query(NamedTuple):
    """A chunk of encoded rows, after the search."""

    z: Tensor  # (rows, features)
    observed: Tensor  # (rows, features)
    weights: Tensor  # (rows, features) of the distance; 0 at the gaps
    neighbors: Tensor  # (rows, K), and one more if the reference marks the edge
    n_gaps: int
    memory: int
    reference: Reference
    backend: Backend
    own: Tensor | None = None  # as in `Prediction`

    @staticmethod
    def of(chunk: Chunk, weights: Tensor, neighbors: Tensor, reference: Reference) -> "Query":
        z, observed, n_gaps, memory = chunk.z, chunk.observed, chunk.n_gaps, chunk.memory
        return Query(z, observed, weights, neighbors, n_gaps, memory, reference, chunk.backend)

    def levels(self, scores: Scores, shares: Tensor) -> Candidates:
        """The neighbours' own, in a column of many levels. One that has none gets no share."""
        places, known = scores.find(self.reference.values[self.neighbors, scores.column].flatten())
        count = (shares > 0).sum(1, keepdim=True)
        return Candidates(places.view(shares.shape), shares * known.view(shares.shape), count)


class Neighborhood(NamedTuple):
    gaps: Gaps
    donors: Tensor  # (rows, K, features)
    differences: Tensor  # (rows, K, features) donor - row; 0 at the gaps
    targets: Tensor  # (rows, K, n_gaps)
    distances: Tensor  # (rows, K) squared
    present: Tensor  # (rows, K) False once the donors run out

    @staticmethod
    def of(rows: Query) -> "Neighborhood":
        gaps = Gaps.of(rows.observed, rows.n_gaps)
        donors = gather(rows.reference.donors, rows.neighbors.clamp_min(0))
        observed = rows.observed.double()[:, None]
        differences = torch.addcmul(-rows.z[:, None] * observed, donors, observed)
        distances = (rows.weights[:, None] @ differences.square().mT)[:, 0]
        present = rows.neighbors >= 0
        return Neighborhood(gaps, donors, differences, gaps.take(donors), distances, present)

    def prediction(self, estimates: Tensor, variance: Tensor, alpha: Tensor) -> Prediction:
        """From (rows, estimates, n_gaps), (rows, 1, n_gaps) and (rows, n_gaps)."""
        return unpack(self.gaps.put(torch.cat([estimates, variance, alpha[:, None]], 1)))


class Regression(NamedTuple):
    shares: Tensor  # (rows, K) each neighbour's weight; they sum to 1
    prediction: Tensor  # (rows, 1, n_gaps)
    residuals: Tensor  # (rows, K, n_gaps)
    alpha: Tensor  # (rows, n_gaps)


class Residuals(NamedTuple):
    shares: Tensor  # (rows, K)
    values: Tensor  # (rows, K, n_gaps)
    leverage: Tensor  # (rows, K, 1) how much more than its share each counts, through the slopes


class LocalFit(Part):
    """A way to fit a row's neighbours. Draws borrow its residuals."""

    n_estimates: ClassVar[int] = 1
    n_neighbors: ClassVar[int]  # unless the user says otherwise

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls()

    def regress(self, rows: Query, near: Neighborhood) -> Regression:
        raise NotImplementedError

    def weigh(self, near: Neighborhood) -> Tensor:
        """Each neighbour's share; (rows, K)."""
        return normalize(near.present.double())

    def residuals(self, rows: Query, alpha: Tensor) -> Residuals:
        """About a fit with this λ, (rows, features). It is here a plain mean."""
        near = Neighborhood.of(rows)
        shares = self.weigh(near)
        scatter = near.targets - shares[:, None] @ near.targets
        return Residuals(shares, scatter, torch.ones_like(shares)[..., None])

    def predict(self, rows: Query) -> Prediction:
        near = Neighborhood.of(rows)
        fit = self.regress(rows, near)
        variance = fit.shares[:, None] @ fit.residuals.square()
        return near.prediction(fit.prediction, variance, fit.alpha)

    def cells(self, k: int, width: int, n_gaps: int, backend: Backend) -> int:
        if backend.fuses(self.name):
            return 0
        n, penalties = min(k, width), len(getattr(self, "alphas", ()))
        return 8 * k * (width + n_gaps) + penalties * (3 * n + 8) * (n_gaps + 1) + 4 * n * n


def unpack(table: Tensor) -> Prediction:
    """From (rows, estimates + 2, features), where the variance and λ come last."""
    return Prediction(table[:, :-2], table[:, -2], table[:, -1])


def penalties(training: Training, grid: tuple[float, float, int]) -> tuple[Tensor, bool]:
    """The values of λ, and whether they are in units of the Gram matrix's trace.

    They are the user's, or else the powers of ten in `grid`: first, last and how many.
    """
    z, alpha = training.encoding.scale, training.options.alpha
    if alpha == "gcv":
        return torch.logspace(*grid, dtype=z.dtype, device=z.device), True
    given = z.new_tensor(alpha).flatten() / training.encoding.alpha_unit.clamp_min(1e-280)
    return given.clamp(1e-100, 1e100), False


def normalize(weights: Tensor) -> Tensor:
    total = weights.sum(1, keepdim=True)
    return weights / total.where(total > 0, 1.0)
