"""Solve (G + λI) x = c for many small matrices G and many λ at once.

With G's eigenvalues σᵢ², GCV needs only these solutions and tr (G + λI)⁻¹ = Σᵢ 1 / (σᵢ² + λ).
Neither needs `eigh` or `svd`, which visit one matrix at a time on the CPU, and on CUDA too above
32 × 32. Nothing here waits for the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .cholesky import inverse_root


class Path(NamedTuple):
    """The solutions x(λ), as far as GCV needs them. The rows are last, for long vectors."""

    fit: Tensor  # (targets, penalties, rows) cᵀx
    norm: Tensor  # (targets, penalties, rows) xᵀx
    trace: Tensor  # (penalties, rows) tr (G + λI)⁻¹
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


def by_cholesky(gram: Tensor, right: Tensor, alphas: Tensor) -> Path:
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    root = inverse_root(gram[:, None] + alphas[..., None, None] * identity)
    half = root @ right[:, None]
    x = root.mT @ half
    return Path(
        half.square().sum(2).permute(2, 1, 0),
        x.square().sum(2).permute(2, 1, 0),
        root.square().sum((2, 3)).T,
        lambda weights: (weights.permute(2, 1, 0)[:, :, None] * x).sum(1),
    )


def by_tridiagonal(gram: Tensor, right: Tensor, alphas: Tensor) -> Path:
    """Reduce G = Q T Qᵀ once, after which each λ costs O(n) (Eldén, 1984).

    The rows are the last dimension throughout, so every step is one long vector operation. Most
    of a step's time is its dispatch, so the steps are few and work in place.
    """
    n = gram.shape[1]
    t = torch.cat([gram, right], 2).flatten(1).T.contiguous().unflatten(0, (n, -1))  # [G, c]
    mirrors = [_eliminate(t[i:, i:]) for i in range(n - 2)]
    below, c = t.diagonal(-1).unbind(1), t[:, n:, None].unbind()

    # T + λI = L D Lᵀ, with `ratios` under L's diagonal. The pivots become the inverse's diagonal.
    diagonal = t.diagonal().T.contiguous()[:, None] + alphas.T.contiguous()  # (n, penalties, rows)
    x = t.new_empty(n, right.shape[2], *diagonal.shape[1:])  # (n, targets, penalties, rows)
    pivots, lines, ratios = diagonal.unbind(), x.unbind(), []
    lines[0].copy_(c[0])
    for i in range(n - 1):
        ratios.append(below[i] / pivots[i])
        pivots[i + 1].addcmul_(ratios[i], below[i], value=-1)
        torch.addcmul(c[i + 1], ratios[i], lines[i], value=-1, out=lines[i + 1])
    diagonal.reciprocal_()
    fit, norm = torch.zeros_like(lines[0]), torch.zeros_like(lines[0])
    for i, line in reversed(list(enumerate(lines))):
        line.mul_(pivots[i])
        if i < n - 1:
            line.addcmul_(ratios[i], lines[i + 1], value=-1)
            pivots[i].addcmul_(ratios[i].square_(), pivots[i + 1])
        fit.addcmul_(line, c[i])
        norm.addcmul_(line, line)

    def mix(weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(x[:, :, 0])
        for solutions, weight in zip(x.unbind(2), weights.unbind(1), strict=True):
            mixed.addcmul_(solutions, weight)
        for i, v in reversed(list(enumerate(mirrors))):
            rest = mixed[i + 1 :]
            rest.addcmul_(v, (rest * v).sum(0), value=-1)
        return mixed.permute(2, 0, 1).contiguous()

    return Path(fit, norm, diagonal.sum(0), mix)


def _eliminate(t: Tensor) -> Tensor:
    """Clear the first column of t = [G, c] below the subdiagonal with I - vvᵀ, in place.

    Returns v as (n - 1, 1, rows). It takes the place of G's first row, past the diagonal.
    """
    n = len(t)
    v, rest = t[0, 1:n], t[1:, 1:]
    head, column = v[0], v[:, None]
    length = (v * v).sum(0).sqrt_().copysign_(head)
    v.mul_((head.add_(length) * length).clamp_min_(1e-280).rsqrt_())
    torch.neg(length, out=t[1, 0])
    products = (rest * column).sum(0)
    p = products[: n - 1]
    p.addcmul_(v, (p * v).sum(0), value=-0.5)
    rest.addcmul_(column, products, value=-1)[:, : n - 1].addcmul_(p[:, None], v, value=-1)
    return column
