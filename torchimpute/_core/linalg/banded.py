"""Banded linear systems, solved by halving: linear work, in a logarithmic number of batches.

A band is held as square blocks. `diagonal[k]` is block (k, k) and `below[k]` is block (k, k - 1),
both (blocks, size, size), with below[0] = 0. Right-hand sides are (blocks, size, 1).
"""

import torch
from torch import Tensor

from . import cholesky
from .cholesky import inverse_root


def solve_tridiagonal(diagonal: Tensor, below: Tensor, rhs: Tensor) -> tuple[Tensor, ...]:
    """Q⁻¹ rhs for a positive definite Q, and the `diagonal` and `below` blocks of Q⁻¹.

    Cyclic reduction: eliminating the odd blocks leaves a system of the same form and half the size.
    """
    if len(diagonal) == 1:
        white = inverse_root(diagonal)
        return white.mT @ (white @ rhs), white.mT @ white, below
    white, evens = inverse_root(diagonal[1::2]), len(diagonal[::2])
    odds = len(white)
    left, right = white @ below[1::2], white @ _moved(below[2::2], 0, odds).mT
    own = white @ rhs[1::2]
    x, inverse, inverse_below = solve_tridiagonal(
        diagonal[::2] - _moved(left.mT @ left, 0, evens) - _moved(right.mT @ right, 1, evens),
        -_moved(right.mT @ left, 1, evens),
        rhs[::2] - _moved(left.mT @ own, 0, evens) - _moved(right.mT @ own, 1, evens),
    )
    left, right = white.mT @ left, white.mT @ right
    x_odd = white.mT @ own - left @ x[:odds] - right @ _moved(x[1:], 0, odds)
    across = _moved(inverse_below[1:], 0, odds)
    to_left = -(left @ inverse[:odds] + right @ across)
    to_right = -(left @ across.mT + right @ _moved(inverse[1:], 0, odds))
    inverse_odd = white.mT @ white - to_left @ left.mT - to_right @ right.mT
    return (
        _interleave(x, x_odd),
        _interleave(inverse, inverse_odd),
        _interleave(_moved(to_right.mT, 1, evens), to_left),
    )


def factor_tridiagonal(diagonal: Tensor, below: Tensor, rhs: Tensor) -> tuple[Tensor, ...]:
    """The `diagonal` and `below` blocks of Q's Cholesky factor L, and L⁻¹ rhs.

    No row of the result depends on a later row of the input.
    """
    zeros = torch.zeros_like
    schur, reduced = _eliminate(zeros(diagonal), zeros(rhs), below, diagonal, rhs)
    factor = cholesky.factor(schur)
    across = cholesky.substitute(factor[:-1], below[1:].mT).mT
    forward = cholesky.substitute(factor, reduced)
    return factor, _moved(across, 1, len(factor)), forward


def _eliminate(
    back: Tensor, back_rhs: Tensor, below: Tensor, diagonal: Tensor, rhs: Tensor
) -> tuple[Tensor, Tensor]:
    """Each diagonal block and right-hand side, once all the blocks before it are eliminated.

    A prefix scan. `back[k]` and `back_rhs[k]` are what block k adds to block k - 1.
    """
    if len(diagonal) == 1:
        return diagonal, rhs
    even, odd = slice(0, len(diagonal) // 2 * 2, 2), slice(1, None, 2)
    white = inverse_root(diagonal[even] + back[odd])
    left, right = white @ below[even], white @ below[odd].mT
    own = white @ (rhs[even] + back_rhs[odd])
    schur, reduced = _eliminate(
        back[even] - left.mT @ left,
        back_rhs[even] - left.mT @ own,
        -right.mT @ left,
        diagonal[odd] - right.mT @ right,
        rhs[odd] - right.mT @ own,
    )
    count = len(diagonal[2::2])
    white = inverse_root(schur[:count] + back[2::2])
    right, own = white @ below[2::2].mT, white @ (reduced[:count] + back_rhs[2::2])
    return (
        _interleave(diagonal[::2] - _moved(right.mT @ right, 1, count + 1), schur),
        _interleave(rhs[::2] - _moved(right.mT @ own, 1, count + 1), reduced),
    )


def _moved(blocks: Tensor, by: int, count: int) -> Tensor:
    """`count` blocks: `by` of zeros, then these, then zeros."""
    if by == 0 and len(blocks) == count:
        return blocks
    zeros = blocks.new_zeros(1, *blocks.shape[1:])
    return torch.cat([zeros[:by], blocks, zeros])[:count]


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    both = even.new_empty(len(even) + len(odd), *even.shape[1:])
    both[::2], both[1::2] = even, odd
    return both
