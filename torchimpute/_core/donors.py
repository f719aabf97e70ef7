"""The reference: the rows that a model holds, and the search among them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from .._options import MAX_NEIGHBORS
from .backend import Backend
from .encodings.encoding import Encoding
from .parts import Form, Part
from .search.neighbors import Search


@dataclass(frozen=True, eq=False)
class Reference(Part):
    name = "reference"

    # The rows as they were given, with NaN at gaps and outliers.
    values: Annotated[Tensor, Form("donors", "columns", finite=False)]
    donors: Annotated[Tensor, Form("donors", "features")]
    known: Annotated[Tensor | None, Form("donors", "features", dtype=torch.bool)]
    rows: Annotated[Tensor, Form("donors", dtype=torch.long)]  # in the table that was fitted
    variance: Annotated[Tensor, Form("features")]  # of the known cells, and 1 for a constant
    # Row j: how much each feature tells about feature j. None where all count alike.
    relevance: Annotated[Tensor | None, Form("features", "features")]
    n_neighbors: int
    edge: bool  # whether one more neighbour is found, to mark where the neighbourhood ends
    even_share: float = 0.2  # of a feature's weight in the search, whatever its relevance

    def is_consistent(self) -> bool:
        return len(self.donors) > 0 and self.n_neighbors in range(1, MAX_NEIGHBORS + 1)

    @property
    def k(self) -> int:
        """The neighbours of a row, capped at the donors there are."""
        return min(self.n_neighbors, len(self.donors))

    def replace(self, **fields: Any) -> Self:
        """A prepared search stays, for as long as the donors do."""
        changed = super().replace(**fields)
        if not fields.keys() & {"donors", "known"}:
            vars(changed)["_searches"] = self._searches
        return changed

    def packed(self, encoding: Encoding) -> Self:
        """With only the guesses as its donors, if the known cells follow from its values."""
        z, known = encoding.encode(self.values)
        if not torch.allclose(z, self.donors * known, rtol=1e-12, atol=1e-12):
            return self
        return self.replace(donors=self.donors[~known], known=None)

    def unpacked(self, encoding: Encoding) -> Self:
        """The inverse of `packed`."""
        if self.donors.ndim != 1:
            return self
        donors, known = encoding.encode(self.values)
        if len(self.donors) != (~known).sum():
            raise ValueError("its guesses do not match its gaps")
        donors[~known] = self.donors
        return self.replace(donors=donors, known=None if known.all() else known)

    def search(self, backend: Backend, spare: int = 0) -> Callable[..., Tensor]:
        """For a row's neighbours, the edge, and `spare` more. It is prepared once."""
        kind = backend.kernel("search", Search)
        key = kind, min(self.k + self.edge + spare, len(self.donors))
        if key not in self._searches:
            with torch.inference_mode(False), torch.no_grad():  # it outlives the call
                self._searches[key] = kind(self.donors, self.known, key[1])
        return self._searches[key]

    def weigh(self, evidence: Tensor, gaps: Tensor) -> Tensor:
        """Each feature's weight in a row's distances, by its relevance to the row's gaps."""
        weights = evidence.double()
        if self.relevance is None:
            return weights
        weights = weights * (gaps.double() @ (self.relevance + self.even_share))
        return weights / weights.amax(1, keepdim=True).clamp_min(self.even_share)

    @cached_property
    def _searches(self) -> dict[tuple[Any, int], Callable[..., Tensor]]:
        return {}
