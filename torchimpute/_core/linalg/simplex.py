"""Convex weights with the least variance, for many small problems at once."""

import torch
from torch import Tensor

from .cholesky import inverse

RIDGE = 1e-6  # on the diagonal, so that estimates that are copies share their weight


def least_on_simplex(covariance: Tensor) -> Tensor:
    """argmin wᵀCw over w ≥ 0 with Σw = 1; (matrices, n, n) -> (matrices, n).

    w is u / Σu for the u ≥ 0 that minimizes uᵀCu / 2 - Σu. Principal pivoting finds which of its
    entries are positive: it flips the last one that breaks a condition, which always ends
    (Murty, 1974).
    """
    n, diagonal = covariance.shape[1], covariance.diagonal(dim1=1, dim2=2)
    covariance = (covariance + torch.diag_embed(RIDGE * diagonal)) / diagonal.amin(1)[:, None, None]
    identity = torch.eye(n, dtype=covariance.dtype, device=covariance.device)
    order = torch.arange(1, n + 1, device=covariance.device)
    support = torch.ones_like(diagonal, dtype=torch.bool)
    for _ in range(8 * n):
        kept = covariance.where(support[:, None] & support[..., None], identity)
        u = inverse(kept).sum(2) * support
        slack = (covariance @ u[..., None])[..., 0] - 1
        broken = torch.where(support, u < 0, slack < -1e-9) * order
        if not broken.any():
            break
        support = support ^ (order == broken.amax(1, keepdim=True))
    u = u.clamp_min(0)
    return u / u.sum(1, keepdim=True)
