"""The Numba back end as a whole."""

from types import SimpleNamespace
from typing import Any

import torch

from ..._core.backend import Backend
from ..._core.estimators.contract import Rows
from ..._core.estimators.published import NeighborMean
from . import gaussian, local, search

KERNELS: dict[str, Any] = {
    "search": search.Search,
    "condition": gaussian.condition,
    "slopes": local.slopes,
    **dict.fromkeys(("local_ridge", "rlls", "knn"), local.predict),
}


def load() -> Backend:
    """Run each kernel on one row. Every job has the same types, so none will compile again."""
    backend = Backend("numba", KERNELS, fused=True)
    donors = torch.eye(2, dtype=torch.float64, device="cpu")
    z, observed = donors[:1], donors[:1] > 0
    gaussian.condition(z, observed, z[0], donors, 1, True)
    found = search.Search(donors, None, 1)(z, z, ~observed, 2**20)
    reference: Any = SimpleNamespace(donors=donors, known=None, relevance=None)
    local.predict(NeighborMean(True), Rows(z, observed, z, found, 1, 2**20, reference, backend))
    return backend
