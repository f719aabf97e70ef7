"""`gaussian.condition`, with a small Cholesky factor for one row in each SIMD lane."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .lanes import like, numbers, sqrt
from .launch import array, inlined, kernel, launch, step
from .local import sizes
from .ridge import WIDTH, dot_over, zeros


def condition(
    z: Tensor, observed: Tensor, mean: Tensor, precision: Tensor, n_gaps: int
) -> tuple[Tensor, Tensor]:
    filled, mask, model = array(z).copy(), array(observed), (array(mean), array(precision))

    def task(rows: slice) -> ndarray:
        summed = np.zeros(precision.shape)
        _condition(filled[rows], mask[rows], *model, summed)
        return summed

    summed = sum(launch(task, len(z), 3 * n_gaps * (z.shape[1] + n_gaps**2 // 4)))
    return torch.from_numpy(filled), torch.from_numpy(summed + np.tril(summed, -1).T)


@kernel
def _condition(
    z: ndarray, observed: ndarray, mean: ndarray, precision: ndarray, summed: ndarray
) -> None:
    """It adds to the lower triangle of `summed`. Rows with fewer gaps are padded by identity."""
    width, most = z.shape[1], sizes(observed)[1]
    gaps, counts = np.zeros((WIDTH, width + 1), np.uint32), np.empty(WIDTH, np.int64)
    lower, pull, centred = zeros(most, most), zeros(most), np.empty(width)
    blocks, pulls = numbers(lower), numbers(pull)
    for start in range(0, len(z), WIDTH):
        n, used = sizes(observed[start : start + WIDTH])[1], min(WIDTH, len(z) - start)
        for i in range(n):
            lower[i, :i], lower[i, i] = like(pull[i], 0.0), like(pull[i], 1.0)
        for lane in range(used):
            row, own, count = start + lane, gaps[lane], 0
            for j in range(width):
                centred[j], own[count] = (z[row, j] - mean[j]) * observed[row, j], j
                count += not observed[row, j]
            counts[lane], pulls[count:n, lane] = count, 0.0
            for i in range(count):
                line = precision[own[i]]
                pulls[i, lane] = _inner(line, centred)
                for j in range(i + 1):
                    blocks[i, j, lane] = line[own[j]]
        _solve(lower, pull, n)
        for lane in range(used):
            own = gaps[lane]
            for i in range(counts[lane]):
                z[start + lane, own[i]], line = mean[own[i]] - pulls[i, lane], summed[own[i]]
                for j in range(i + 1):
                    line[own[j]] += blocks[i, j, lane]


@step
def _solve(a: ndarray, pull: ndarray, n: int) -> None:
    """The lower triangle of `a` becomes that of its inverse, and `pull` becomes a⁻¹ pull."""
    for i in range(n):  # a = L Lᵀ, with the reciprocals of L's diagonal kept in its place
        for j in range(i):
            a[i, j] = (a[i, j] - dot_over(a[i], a[j], 0, j)) * a[j, j]
        a[i, i] = 1.0 / sqrt(a[i, i] - dot_over(a[i], a[i], 0, i))
        pull[i] = (pull[i] - dot_over(a[i], pull, 0, i)) * a[i, i]
    for i in range(n):  # L⁻ᵀ goes in the upper triangle
        for j in range(i + 1, n):
            a[i, j] = (0.0 - dot_over(a[j], a[i], i, j)) * a[j, j]
    for i in range(n):
        pull[i] = dot_over(a[i], pull, i, n)
        for j in range(i + 1):
            a[i, j] = dot_over(a[i], a[j], i, n)


@inlined
def _inner(a: ndarray, b: ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
