"""Many small positive definite systems that lie along the first dimensions: (n, n, ...).

On a CPU they are eliminated side by side, so that each step is one long vector operation. That is
faster than a solver's call for each, and needs no operator that ONNX lacks. A GPU, which pays for
each step, has its batched solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .cholesky import inverse_root

MOST_ELIMINATED = 32  # a side; past it, a solver's blocks are faster

# Some rows and columns of all the systems. They are gathered as needed, which is half of them.
Matrices = Callable[[slice, slice], Tensor]


class Solved(NamedTuple):
    """For A x = b, and 0 at the unknowns that were left out."""

    solution: Tensor  # (n, ...) x
    quadratic: Tensor  # (...) bᵀx
    log_determinant: Tensor  # (...)
    root: Tensor | None  # (n, n, ...) R, where RᵀR = A⁻¹


def solve(matrices: Matrices, right: Tensor, used: Tensor, with_root: bool) -> Solved:
    """Each system over its `used` unknowns, (n, ...), whatever the other rows and columns hold."""
    n = right.shape[0]
    if right.is_cpu and n <= MOST_ELIMINATED:
        return _eliminate(matrices, right, used.to(right.dtype), with_root)
    used, right = used.movedim(0, -1), right.movedim(0, -1)
    identity = torch.eye(n, dtype=right.dtype, device=right.device)
    whole = matrices(slice(None), slice(None)).movedim((0, 1), (-2, -1))
    root = inverse_root(whole.where(used[..., None] & used[..., None, :], identity))
    log_determinant = -2 * root.diagonal(0, -2, -1).log().sum(-1)
    root = root * used[..., None, :]
    half = (root * right[..., None, :]).sum(-1)
    solution = (root * half[..., None]).sum(-2).movedim(-1, 0)
    return Solved(solution, half.square().sum(-1), log_determinant, root.movedim((-2, -1), (0, 1)))


def _eliminate(matrices: Matrices, right: Tensor, used: Tensor, with_root: bool) -> Solved:
    """A = L D Lᵀ, a column at a time. An unknown is left out by giving it 0 for 1 / D."""
    n, shape = right.shape[0], right.shape[1:]
    right, used = right.flatten(1), used.expand_as(right).flatten(1)
    columns, scales = list[Tensor](), list[Tensor]()  # of L D with the right side last; 1 / D
    earlier = None  # the columns so far, from the present row on
    for i in range(n):
        column = torch.cat(
            [matrices(slice(i, i + 1), slice(i, n)).reshape(n - i, -1), right[i : i + 1]]
        )
        if earlier is not None:
            column = column - (earlier * (earlier[:, 0] * torch.cat(scales))[:, None]).sum(0)
        columns.append(column)
        scales.append(used[i : i + 1] / column[:1])
        earlier = column[None, 1:] if earlier is None else torch.cat([earlier, column[None]])[:, 1:]
    assert earlier is not None
    reduced, scale = earlier[:, 0], torch.cat(scales)

    def back(sides: Tensor) -> Tensor:
        """L⁻ᵀ sides, for (n, count, systems)."""
        solved = sides[n - 1 :]
        for i in reversed(range(n - 1)):
            rest = (columns[i][1:-1, None] * solved).sum(0) * scales[i]
            solved = torch.cat([sides[i : i + 1] - rest, solved])
        return solved

    root = None
    if with_root:
        identity = torch.eye(n, dtype=right.dtype, device=right.device)
        root = back(identity[..., None] * scale.sqrt()).transpose(0, 1).unflatten(2, shape)
    return Solved(
        back((reduced * scale)[:, None]).view(n, *shape),
        (reduced.square() * scale).sum(0).view(shape),
        -(scale + (1 - used)).log().sum(0).view(shape),
        root,
    )
