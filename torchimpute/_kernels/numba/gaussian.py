"""`gaussian.condition`, with one small Cholesky factor for each row."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .launch import array, inlined, kernel, launch


def condition(
    z: Tensor, observed: Tensor, mean: Tensor, precision: Tensor, n_gaps: int
) -> tuple[Tensor, Tensor]:
    filled, mask, model = array(z).copy(), array(observed), (array(mean), array(precision))

    def task(rows: slice) -> ndarray:
        summed = np.zeros(precision.shape)
        _condition(filled[rows], mask[rows], *model, summed)
        return summed

    summed = sum(launch(task, len(z), 8 * n_gaps * (z.shape[1] + n_gaps**2 // 4)))
    return torch.from_numpy(filled), torch.from_numpy(summed)


@kernel
def _condition(
    z: ndarray, observed: ndarray, mean: ndarray, precision: ndarray, summed: ndarray
) -> None:
    width = z.shape[1]
    gaps, lower = np.empty(width + 1, np.uint32), np.empty((width, width))
    centred, pull, root = np.empty(width), np.empty(width), np.empty((width, width))
    for row in range(len(z)):
        n = 0
        for j in range(width):
            centred[j] = (z[row, j] - mean[j]) * observed[row, j]
            gaps[n] = j
            n += not observed[row, j]
        for i in range(n):  # Pₘₘ = L Lᵀ, with the reciprocals of L's diagonal kept in its place
            for j in range(i):
                rest = precision[gaps[i], gaps[j]] - _dot(lower[i], lower[j], 0, j)
                lower[i, j] = rest * lower[j, j]
            lower[i, i] = 1 / np.sqrt(precision[gaps[i], gaps[i]] - _dot(lower[i], lower[i], 0, i))
            rest = _dot(precision[gaps[i]], centred, 0, width) - _dot(lower[i], pull, 0, i)
            pull[i] = rest * lower[i, i]
        for i in range(n - 1, -1, -1):
            pull[i] *= lower[i, i]
            z[row, gaps[i]] = mean[gaps[i]] - pull[i]
            for j in range(i):
                pull[j] -= lower[i, j] * pull[i]
        for i in range(n):  # row i of `root` is column i of L⁻¹
            root[i, i] = lower[i, i]
            for j in range(i + 1, n):
                root[i, j] = -_dot(lower[j], root[i], i, j) * lower[j, j]
            for j in range(i + 1):
                covariance = _dot(root[i], root[j], i, n)
                summed[gaps[i], gaps[j]] += covariance
                summed[gaps[j], gaps[i]] += covariance * (j < i)


@inlined
def _dot(a: ndarray, b: ndarray, start: int, end: int) -> float:
    total = 0.0
    for i in range(np.uint64(start), np.uint64(end)):
        total += a[i] * b[i]
    return total
