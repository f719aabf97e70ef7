"""The neighbours: search the reference for a row's nearest donors, and fit them locally."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._core.backend import Backend
from ..._core.constants import TINY
from ..._core.donors import Reference
from ..._core.encodings.levels import Candidates
from ..._core.estimator import Chunk, Estimator, Prediction
from ..._core.noise import Noise
from ..._core.stage import Answer, Stage
from ..._core.training import Training
from . import fitting
from .neighborhood import LocalFit, Neighborhood, Query
from .noise import ResidualNoise
from .own_row import without_own_row


@dataclass(frozen=True, eq=False)
class Neighbors(Estimator):
    name = "neighbors"

    reference: Reference
    local: LocalFit

    @property
    def n_estimates(self) -> int:  # type: ignore[override]
        return self.local.n_estimates

    @classmethod
    def fit(cls, training: Training, stage: Stage) -> Self:
        return fitting.fit(cls, training, stage)

    def grown(self, training: Training, stage: Stage) -> Self | None:
        return fitting.grown(self, training, stage)

    def price(self, training: Training, stage: Stage) -> float | None:
        return fitting.price(training, stage)

    def refit(self, training: Training, stage: Stage) -> Self:
        return fitting.refit(self, training, stage)

    def with_reference(self, **fields: Tensor | int | None) -> Self:
        return self.replace(reference=self.reference.replace(**fields))

    def warm_up(self, backend: Backend) -> None:
        self.reference.search(backend, spare=True)

    def search(self, chunk: Chunk) -> Query:
        """The chunk with its neighbours, which a backward pass has from the forward one."""
        reference, batch, gaps = self.reference, chunk.batch, ~chunk.observed
        weights = reference.weigh(chunk.evidence, gaps)
        if (found := batch.prepared.get("neighbors")) is None:
            search = reference.search(chunk.backend, spare=batch.own is not None)
            found = search(chunk.z.detach(), weights, gaps, chunk.memory)
            found = found if batch.own is None else without_own_row(found, chunk, reference)
        own = None
        if batch.own is not None:
            found, own = found[:, :-1], found[:, -1].long()
        if lacking := reference.k + reference.edge - found.shape[1]:  # a spare one is cut off
            found = torch.nn.functional.pad(found, (0, lacking), value=-1)
        return Query.of(chunk, weights, found.long(), reference)._replace(own=own)

    def predict(self, chunk: Chunk) -> Prediction:
        query, local = self.search(chunk), self.local
        prediction = chunk.backend.kernel(local.name, type(local).predict)(local, query)
        prediction = prediction._replace(neighbors=query.neighbors, own=query.own)
        if not chunk.detailed:
            return prediction
        return prediction._replace(distance=_distance(query), levels=self._levels(chunk, query))

    def noise(self, chunk: Chunk, answer: Answer) -> Noise:
        return ResidualNoise.of(self.reference, self.local, chunk, answer)

    def cells(self, n_gaps: int, n_draws: int, backend: Backend) -> int:
        k, width = self.reference.k + 1, self.reference.donors.shape[1]
        cells = 4 * k + self.local.cells(k, width, n_gaps, backend)
        if width > self.reference.values.shape[1]:  # there may be columns of many levels
            cells += k * (2 * k + 6 * width + n_gaps)
        return cells + (k * (6 * width + 28 * n_gaps + 15 * n_draws) if n_draws else 0)

    @torch.no_grad()
    def _levels(self, chunk: Chunk, query: Query) -> tuple[Candidates, ...]:
        """The neighbours' own levels, with their shares; none for a row with nothing to go on."""
        if not chunk.encoding.scored:
            return ()
        shares = self.local.weigh(Neighborhood.of(query)) * query.weights.any(1)[:, None]
        return tuple(query.levels(scores, shares) for scores in chunk.encoding.scored)


def _distance(query: Query) -> Tensor:
    reference = query.reference
    squares = (reference.donors[query.neighbors[:, 0]] - query.z).square() * query.weights
    return (squares.sum(1) / (query.weights @ reference.variance + TINY) + TINY).sqrt()
