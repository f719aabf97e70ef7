"""Cholesky factors of many small positive definite matrices, without a wait for the host.

Only the lower triangles are read. `cholesky_solve` and `cholesky_inverse` would wait on CUDA.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MOST_MATRICES = 2**16 - 1  # in one call: CUDA's batched solvers lay their batch along a grid axis


def factor(matrices: Tensor) -> Tensor:
    """L, where L Lᵀ is each matrix."""
    return _in_batches(lambda part: torch.linalg.cholesky_ex(part).L, matrices)


def substitute(triangles: Tensor, right: Tensor, upper: bool = False) -> Tensor:
    """T⁻¹ right, for triangular matrices T."""
    return _in_batches(
        lambda *parts: torch.linalg.solve_triangular(*parts, upper=upper), triangles, right
    )


def solve(matrices: Tensor, right: Tensor) -> Tensor:
    lower = factor(matrices)
    return substitute(lower.mT, substitute(lower, right), upper=True)


def inverse_root(matrices: Tensor) -> Tensor:
    """R = L⁻¹, so that RᵀR is each matrix's inverse."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    return substitute(factor(matrices), identity)


def inverse(matrices: Tensor) -> Tensor:
    root = inverse_root(matrices)
    return root.mT @ root


def _in_batches(function: Callable[..., Tensor], matrices: Tensor, *others: Tensor) -> Tensor:
    leading = matrices.shape[:-2]
    if leading.numel() <= MOST_MATRICES:
        return function(matrices, *others)
    flat = (each.expand(*leading, -1, -1).flatten(0, -3) for each in (matrices, *others))
    batches = zip(*(each.split(MOST_MATRICES) for each in flat), strict=True)
    return torch.cat([function(*batch) for batch in batches]).unflatten(0, leading)
