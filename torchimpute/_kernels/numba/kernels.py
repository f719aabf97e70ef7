"""The Numba back end as a whole."""

from types import SimpleNamespace
from typing import Any

import torch

from ..._core.backend import Backend
from ..._core.linalg.gaussian import Normal
from ..._estimators.mixture.fitting import alone
from ..._estimators.neighbors.local_ridge import LocalRidge
from ..._estimators.neighbors.neighborhood import Query
from . import fill, gaussian, gradient, local, mixture, search

KERNELS: dict[str, Any] = {
    "search": search.Search,
    "condition": gaussian.condition,
    "mixture": mixture.estimate,
    "expect": mixture.expect,
    "fill": fill.fill,
    "slopes": local.slopes,
    **dict.fromkeys(("local_ridge", "rlls", "knn"), local.predict),
}


def load() -> Backend:
    """Run each kernel on one row. Every job has the same types, so none will compile again."""
    backend = Backend(
        "numba", KERNELS, fused=True, differentiable={"local_ridge": gradient.predict}
    )
    donors = torch.eye(4, 2, dtype=torch.float64, device="cpu")
    z, observed = donors[:1], donors[:1] > 0
    gaussian.condition(z, observed, z[0], donors[:2], 1)
    whole = alone(Normal(z[0], donors[:2]), 1)
    mixture.estimate(whole, z, observed, 1, True)
    mixture.expect(whole, z, observed, 1)
    fill.warm_up(whole)
    found = search.Search(donors, None, 4)(z, z, ~observed, 2**20)
    reference: Any = SimpleNamespace(donors=donors, known=None, relevance=None)
    rows = Query(z, observed, z, found, 1, 2**20, reference, backend)
    estimator = LocalRidge(z[0, :1], True)
    gradient.pull_back(estimator, rows, local.run(estimator, rows)[0])
    return backend
