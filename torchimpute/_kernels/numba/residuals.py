"""`LocalRidge.residuals`, for more neighbours than features."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._core.linalg.ridge import LEAST_ALPHA, ROUNDING
from ..._estimators.neighbors.local_ridge import LocalRidge, shared_penalty
from ..._estimators.neighbors.neighborhood import Query, Residuals
from .lanes import larger, numbers
from .launch import array, kernel, step
from .local import Job, Near, centre, gather, is_primal, new_near, run_jobs, sizes, weigh
from .ridge import (
    WIDTH,
    System,
    divide,
    dot,
    factor,
    gram_trace,
    new_system,
    product,
    rotate,
    rotate_back,
    tridiagonalize,
    zeros,
)


def residuals(estimator: LocalRidge, rows: Query, alpha: Tensor) -> Residuals:
    if not is_primal(rows):
        return estimator.residuals(rows, alpha)
    out = np.zeros((len(rows.z), rows.n_gaps + 2, rows.neighbors.shape[1]))
    penalty = array(shared_penalty(rows, alpha))
    unused = np.empty((len(rows.z), 1, 0))
    run_jobs(lambda job, at: _residuals(job, penalty[at], out[at]), estimator, rows, unused)
    table = torch.from_numpy(out).mT
    return Residuals(table[..., 0], table[..., 2:], table[..., 1:2])


@kernel
def _residuals(job: Job, penalty: ndarray, out: ndarray) -> None:
    """`out` is (rows, 2 + n_gaps, K): the shares, the leverage, and each gap's residuals."""
    rows, k = job.neighbors.shape
    inputs, targets = sizes(job.observed)
    near, system = new_near(job, inputs, targets), new_system(inputs, targets + 1, 1)
    fitted = zeros(targets + 1, k)
    for start in range(0, rows, WIDTH):
        inputs, targets = sizes(job.observed[start : start + WIDTH])
        gather(job, near, start, inputs, targets)
        weigh(job, near, inputs)
        centre(near, inputs, targets)
        for lane in range(WIDTH):
            numbers(system.alphas)[0, lane] = penalty[min(start + lane, rows - 1)]
        _fit(near, system, fitted, inputs, targets)
        for lane in range(min(WIDTH, rows - start)):
            own, gaps = out[start + lane], job.z.shape[1] - near.inputs[lane]
            for n in range(k - 1):
                own[0, n] = numbers(near.shares)[n, lane]
                own[1, n] = numbers(fitted)[targets, n, lane]
            for t in range(gaps):  # `gather` packs the gaps from last to first
                for n in range(k - 1):
                    own[1 + gaps - t, n] = numbers(fitted)[t, n, lane]


@step
def _fit(near: Near, system: System, out: ndarray, inputs: int, targets: int) -> None:
    """Each target's residuals and then the leverage, for which the row is one more right side."""
    edge = len(near.present) - 1
    weighted, values = near.weighted[:inputs, :edge], near.fitted[:targets, :edge]
    for n in range(edge):
        for i in range(inputs):
            weighted[i, n] = near.design[i, n] * near.roots[n]
        for t in range(targets):
            values[t, n] = near.targets[t, n] * near.roots[n]
    product(system.gram, weighted, weighted, True)
    product(system.right, values, weighted, False)
    for i in range(inputs):
        system.right[targets, i] = near.design[i, edge]
    least = LEAST_ALPHA * gram_trace(system, inputs) + ROUNDING
    system.alphas[0] = larger(system.alphas[0], least)
    tridiagonalize(system, inputs)
    factor(system, inputs, 1)
    for t in range(targets + 1):
        rotate(system, inputs, system.right[t])
        divide(system, inputs, 0, system.right[t])
        rotate_back(system, inputs, system.right[t])
    product(out, system.right[: targets + 1, :inputs], near.design[:inputs, :edge].T, False)
    effective = 1.0 / larger(dot(near.shares, near.shares), 1e-6)
    for n in range(edge):
        out[targets, n] = 1.0 + out[targets, n] * effective
        for t in range(targets):
            out[t, n] = near.targets[t, n] - out[t, n]
