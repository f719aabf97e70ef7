"""The Numba back end as a whole."""

import torch

from ..._core.backend import Backend
from ..._core.donors import Reference
from ..._core.estimators.contract import Rows
from ..._core.estimators.published import NeighborMean
from . import gaussian, local, search

KERNELS = {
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
    reference = Reference(donors, None, found[0], z[0], z[0], None, 1, False)
    local.predict(NeighborMean(True), Rows(z, observed, z, found, 1, 2**20, reference, backend))
    return backend
