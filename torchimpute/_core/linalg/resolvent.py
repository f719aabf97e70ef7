"""Solve (G + λI) x = c for many small matrices G and many λ at once.

With G's eigenvalues σᵢ², GCV needs only these solutions and tr (G + λI)⁻¹ = Σᵢ 1 / (σᵢ² + λ).
Neither needs `eigh` or `svd`, which visit one matrix at a time on the CPU, and on CUDA too above
32 × 32. Nothing here waits for the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MOST_MATRICES = 2**16 - 1  # in one call: CUDA's batched solvers lay their batch along a grid axis


class Path(NamedTuple):
    """The solutions x(λ), as far as GCV needs them."""

    fit: Tensor  # (rows, penalties, targets) cᵀx
    norm: Tensor  # (rows, penalties, targets) xᵀx
    trace: Tensor  # (rows, penalties) tr (G + λI)⁻¹
    mix: Callable[[Tensor], Tensor]  # weights, shaped as `fit` -> Σ weight · x; (rows, n, targets)


def resolve(gram: Tensor, right: Tensor, alphas: Tensor) -> Path:
    """gram is (rows, n, n), right (rows, n, targets) and alphas (rows, penalties).

    Tridiagonalization does the least arithmetic but takes O(n) calls, and its derivative is
    unstable where G is singular. Small batches and gradients take a Cholesky factor for each λ.
    """
    few = alphas.numel() * gram.shape[1] <= (2**12 if gram.is_cpu else 2**19)
    if few or alphas.shape[1] == 1 or gram.requires_grad or right.requires_grad:
        return by_cholesky(gram, right, alphas)
    return by_tridiagonal(gram, right, alphas)


def inverse(matrices: Tensor) -> Tensor:
    """The inverses of positive definite matrices. `cholesky_inverse` would wait for the host."""
    root = _inverse_root(matrices)
    return root.mT @ root


def by_cholesky(gram: Tensor, right: Tensor, alphas: Tensor) -> Path:
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    root = _inverse_root(gram[:, None] + alphas[..., None, None] * identity)
    half = root @ right[:, None]
    x = root.mT @ half
    return Path(
        half.square().sum(2),
        x.square().sum(2),
        root.square().sum((2, 3)),
        lambda weights: (weights[:, :, None] * x).sum(1),
    )


def by_tridiagonal(gram: Tensor, right: Tensor, alphas: Tensor) -> Path:
    """Reduce G = Q T Qᵀ once, after which each λ costs O(n) (Eldén, 1984).

    The rows are the last dimension throughout, so every step is one long vector operation.
    """
    n = gram.shape[1]
    t, c = (a.permute(1, 2, 0).clone(memory_format=torch.contiguous_format) for a in (gram, right))
    mirrors = [_eliminate(t[i:, i:]) for i in range(n - 2)]
    for i, mirror in enumerate(mirrors):
        _reflect(c[i + 1 :], mirror)

    # T + λI = L D Lᵀ, with `ratios` under L's diagonal.
    pivots = t.diagonal().T[:, None] + alphas.T  # (n, penalties, rows)
    ratios = torch.zeros_like(pivots)
    x = c.new_empty(*c.shape[:2], *pivots.shape[1:])  # (n, targets, penalties, rows)
    x[0] = c[0, :, None]
    for i in range(n - 1):
        torch.div(t[i + 1, i], pivots[i], out=ratios[i])
        pivots[i + 1].addcmul_(ratios[i], t[i + 1, i], value=-1)
        torch.addcmul(c[i + 1, :, None], ratios[i], x[i], value=-1, out=x[i + 1])
    diagonal = pivots.reciprocal_()  # becomes the diagonal of the inverse
    fit, norm = torch.zeros_like(x[0]), torch.zeros_like(x[0])
    for i, line in reversed(list(enumerate(x))):
        line *= diagonal[i]
        if i < n - 1:
            line.addcmul_(ratios[i], x[i + 1], value=-1)
            diagonal[i].addcmul_(ratios[i].square(), diagonal[i + 1])
        fit.addcmul_(line, c[i, :, None])
        norm.addcmul_(line, line)

    def mix(weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(c)
        for a, weight in enumerate(weights.permute(1, 2, 0).contiguous()):
            mixed.addcmul_(x[:, :, a], weight)
        for i, mirror in reversed(list(enumerate(mirrors))):
            _reflect(mixed[i + 1 :], mirror)
        return mixed.permute(2, 0, 1).contiguous()

    return Path(fit.permute(2, 1, 0), norm.permute(2, 1, 0), diagonal.sum(0).T, mix)


def _inverse_root(matrices: Tensor) -> Tensor:
    """L⁻¹, where L Lᵀ is each matrix."""
    if matrices.shape[:-2].numel() > MOST_MATRICES:
        parts = matrices.flatten(0, -3).split(MOST_MATRICES)
        return torch.cat([_inverse_root(part) for part in parts]).view(matrices.shape)
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    lower = torch.linalg.cholesky_ex(matrices).L
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _eliminate(t: Tensor) -> Tensor:
    """Clear t's first column below the subdiagonal with I - vvᵀ, in place, and return v."""
    v = t[1:, 0].clone()
    length = v.square().sum(0).sqrt().copysign(v[0])
    v[0] += length
    v *= (length * v[0]).clamp_min(1e-280).rsqrt()
    t[1, 0] = -length
    rest = t[1:, 1:]
    p = (rest * v[:, None]).sum(0)
    p.addcmul_(v, (p * v).sum(0), value=-0.5)
    rest.addcmul_(v[:, None], p, value=-1).addcmul_(p[:, None], v, value=-1)
    return v


def _reflect(c: Tensor, v: Tensor) -> None:
    c.addcmul_(v[:, None], (c * v[:, None]).sum(0), value=-1)
