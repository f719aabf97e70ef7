"""The reference: the rows that a model holds, and the search among them."""

import threading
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
from .seeded import mix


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
    # To know a fitted row again: the censored columns, whose fills change once a cell is masked,
    # and the hashes of the fitted rows that are no donors.
    censored: tuple[int, ...] = ()
    other_rows: Annotated[Tensor | None, Form(None, dtype=torch.long)] = None

    def is_consistent(self) -> bool:
        censored = set(self.censored) <= set(range(self.values.shape[1]))
        return censored and len(self.donors) > 0 and self.n_neighbors in range(1, MAX_NEIGHBORS + 1)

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

    def search(self, backend: Backend, spare: bool = False) -> Callable[..., Tensor]:
        """For at least a row's neighbours and the edge, and one more if a `spare` is asked for."""
        kind = backend.kernel("search", Search)
        count = min(self.k + self.edge + spare, len(self.donors))
        with self._preparing:  # several threads may ask at once
            prepared = self._searches.get(kind)
            if prepared is None or prepared[0] < count:
                with torch.inference_mode(False), torch.no_grad():  # it outlives the call
                    prepared = self._searches[kind] = count, kind(self.donors, self.known, count)
        return prepared[1]

    def holds(self, x: Tensor) -> Tensor:
        """True for the rows that equal a fitted one, gaps included, in single precision."""
        hashes, wanted = self._hashes, self.hash(x)
        return hashes[torch.searchsorted(hashes[:-1], wanted)] == wanted

    def as_given(self, x: Tensor) -> Tensor:
        """x without its censored columns; (..., columns)."""
        if not self.censored:
            return x
        return x.index_fill(-1, x.new_tensor(self.censored, dtype=torch.long), torch.nan)

    def hash(self, x: Tensor) -> Tensor:
        bits = (self.as_given(x).float() + 0.0).nan_to_num(torch.inf).contiguous().view(torch.int32)
        return (bits * mix(torch.arange(x.shape[1], device=x.device), 0)).sum(1)

    def weigh(self, evidence: Tensor, gaps: Tensor) -> Tensor:
        """Each feature's weight in a row's distances, by its relevance to the row's gaps."""
        weights = evidence.double()
        if self.relevance is None:
            return weights
        weights = weights * (gaps.double() @ (self.relevance + self.even_share))
        return weights / weights.amax(1, keepdim=True).clamp_min(self.even_share)

    @cached_property
    def _preparing(self) -> threading.Lock:
        return threading.Lock()

    @cached_property
    def _searches(self) -> dict[Any, tuple[int, Callable[..., Tensor]]]:
        """By kind: how many donors it finds, and the search."""
        return {}

    @cached_property
    def _hashes(self) -> Tensor:
        with torch.inference_mode(False):
            others = [] if self.other_rows is None else [self.other_rows]
            return torch.cat([self.hash(self.values), *others]).sort().values
