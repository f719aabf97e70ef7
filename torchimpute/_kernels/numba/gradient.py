"""The gradient of `LocalRidge.predict` at its rows, for more neighbours than features.

The forward steps run again, and are then undone from last to first. Once it is centred, the design
depends on the row only through the neighbours' shares, so nearly everything flows into those.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._core.estimator import Prediction
from ..._core.linalg.ridge import LEAST_RESIDUAL, ROUNDING, TINY
from ..._estimators.neighbors.local_ridge import LocalRidge
from ..._estimators.neighbors.neighborhood import Query, unpack
from . import local
from .lanes import if_less, larger, like, numbers, smaller, sqrt
from .launch import array, builder, kernel, step
from .local import (
    Job,
    Near,
    add_up,
    centre,
    gather,
    new_near,
    regress,
    run_jobs,
    sizes,
    span,
    weigh,
)
from .logarithms import exp
from .ridge import (
    WIDTH,
    Lanes,
    System,
    divide,
    dot,
    gram_trace,
    new_system,
    product,
    rotate,
    rotate_back,
    weigh_path,
    zeros,
)


class Gradients(NamedTuple):
    """As lanes: the gradient at each quantity of the forward pass."""

    results: ndarray  # (4, targets) the three estimates and the variance
    spans: ndarray  # (targets, K)
    residuals: ndarray  # (K,) of one target
    slopes: ndarray  # (targets, inputs)
    right: ndarray  # (targets, inputs) AᵀB
    total: ndarray  # (targets,) ‖B‖²
    gram: ndarray  # (inputs, inputs) AᵀA
    unused: ndarray  # (penalties,) n - df
    alphas: ndarray  # (penalties,) log λ
    shares: ndarray  # (K,)
    point: ndarray  # (inputs,)


class Room(NamedTuple):
    """What the forward steps overwrite, and some working space."""

    differences: ndarray  # (inputs, K) donor - row
    distances: ndarray  # (K,)
    by_neighbor: ndarray  # (K,)
    by_input: ndarray  # (inputs,)
    by_both: ndarray  # (inputs, K)


def predict(estimator: LocalRidge, rows: Query) -> Prediction:
    """`local.predict`, which autograd can follow back to `rows.z` once. λ has no gradient."""
    if not local.is_primal(rows):
        return estimator.predict(rows)
    return unpack(_Predict.apply(rows.z, estimator, rows))


class _Predict(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, estimator: LocalRidge, rows: Query) -> Tensor:
        ctx.estimator, ctx.rows = estimator, rows._replace(z=z.detach())
        return local.run(estimator, rows)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return pull_back(ctx.estimator, ctx.rows, gradient), None, None


def pull_back(estimator: LocalRidge, rows: Query, gradient: Tensor) -> Tensor:
    """The gradient at `rows.z`, given that at the table which `local.run` makes."""
    out = np.zeros(rows.z.shape)
    run_jobs(lambda job, at: _pull_back(job, out[at]), estimator, rows, array(gradient))
    return torch.from_numpy(out)


@kernel
def _pull_back(job: Job, out: ndarray) -> None:
    """The job's table holds the gradients that are given."""
    rows, k = job.neighbors.shape
    inputs, targets = sizes(job.observed)
    near, system = new_near(job, inputs, targets), new_system(inputs, targets, len(job.alphas))
    room = Room(zeros(inputs, k), zeros(k), zeros(k), zeros(inputs), zeros(inputs, k))
    for start in range(0, rows, WIDTH):
        inputs, targets = sizes(job.observed[start : start + WIDTH])
        if targets == 0:
            continue
        grad, lanes = _new_gradients(inputs, targets, k, len(job.alphas)), min(WIDTH, rows - start)
        gather(job, near, start, inputs, targets)
        for lane in range(lanes):
            for t in range(job.z.shape[1] - near.inputs[lane]):
                gap = near.features[lane, near.inputs[lane] + t]
                for result in range(4):
                    numbers(grad.results)[result, t, lane] = job.table[start + lane, result, gap]
        for i in range(inputs):
            for n in range(k):
                room.differences[i, n] = near.design[i, n] - near.point[i]
        weigh(job, near, inputs)
        span(job, near, inputs, targets)
        centre(near, inputs, targets)
        regress(job, near, system, inputs, targets, k - 1)

        effective = 1.0 / larger(dot(near.shares, near.shares), 1e-6)
        at_effective = like(effective, 0.0)
        for t in range(targets):
            _undo_vote(job, near, grad, room, t)
            _undo_plane(near, system, grad, t)
            at_effective += _undo_average(job, near, system, grad, room, t, effective)
        _undo_penalties(job, system, grad, room)
        _undo_products(near, system, grad, room, effective, at_effective)
        _undo_distances(job, near, grad, room)
        for lane in range(lanes):
            for i in range(near.inputs[lane]):
                out[start + lane, near.features[lane, i]] = numbers(grad.point)[i, lane]


@builder
def _new_gradients(inputs: int, targets: int, k: int, penalties: int) -> Gradients:
    return Gradients(
        zeros(4, targets),
        zeros(targets, k),
        zeros(k),
        zeros(targets, inputs),
        zeros(targets, inputs),
        zeros(targets),
        zeros(inputs, inputs),
        zeros(penalties),
        zeros(penalties),
        zeros(k),
        zeros(inputs),
    )


@step
def _undo_vote(job: Job, near: Near, grad: Gradients, room: Room, t: int) -> None:
    """From one target's results to its residuals and spans, and to the shares."""
    edge, count, decays = len(near.present) - 1, add_up(near.present), room.by_neighbor
    spans, shares = near.spans[t], near.shares
    closeness = 1.0 / (dot(shares, spans) + ROUNDING**0.5)
    votes = residuals = values = tapers = squares = at_closeness = like(count, 0.0)
    for n in range(edge):
        decays[n] = exp(-job.sharpness * smaller(spans[n] * closeness, 20.0))
        taper = smaller(shares[n] * count, 1.0) * near.known[t, n]
        vote, residual = taper * decays[n], near.targets[t, n] - near.fitted[t, n]
        votes, residuals = votes + vote, residuals + vote * residual
        values += vote * near.targets[t, n]
        tapers, squares = tapers + taper, squares + taper * residual * residual
    votes, tapers = votes + TINY, if_less(0.0, tapers, tapers, 1.0)
    correction, at_residuals = (
        residuals / (votes + job.prior_votes),
        grad.results[1, t] / (votes + job.prior_votes),
    )
    mean, at_values = values / votes, grad.results[2, t] / votes
    variance, at_squares = squares / tapers, grad.results[3, t] / tapers

    for n in range(edge):
        taper = smaller(shares[n] * count, 1.0) * near.known[t, n]
        vote, residual = taper * decays[n], near.targets[t, n] - near.fitted[t, n]
        grad.residuals[n] = at_residuals * vote + 2.0 * at_squares * taper * residual
        at_vote = at_residuals * (residual - correction) + at_values * (near.targets[t, n] - mean)
        at_taper = at_vote * decays[n] + at_squares * (residual * residual - variance)
        grad.shares[n] += if_less(1.0, shares[n] * count, 0.0, at_taper * near.known[t, n] * count)
        at_span = if_less(20.0, spans[n] * closeness, 0.0, -job.sharpness * vote * at_vote)
        grad.spans[t, n] = at_span * closeness
        at_closeness += at_span * spans[n]
    for n in range(edge):
        grad.spans[t, n] -= at_closeness * closeness * closeness * shares[n]
        grad.shares[n] -= at_closeness * closeness * closeness * spans[n]


@step
def _undo_plane(near: Near, system: System, grad: Gradients, t: int) -> None:
    """From one target's prediction and residuals to its slopes, the row and the shares."""
    edge, at_prediction = len(near.present) - 1, grad.results[0, t] + grad.results[1, t]
    for i in range(len(grad.point)):
        column = near.design[i]
        grad.slopes[t, i] = at_prediction * column[edge] - dot(grad.residuals, column)
        grad.point[i] += at_prediction * system.right[t, i] * sqrt(near.weights[i])
    at_intercept = at_prediction - add_up(grad.residuals)
    for n in range(edge):
        grad.shares[n] += at_intercept * (near.targets[t, n] - near.fitted[t, n])


@step
def _undo_average(
    job: Job, near: Near, system: System, grad: Gradients, room: Room, t: int, effective: Lanes
) -> Lanes:
    """From one target's slopes to the normal equations, where the Gram matrix is tridiagonal.

    Returns the gradient at the effective number of neighbours.
    """
    n, edge, x, at_slopes = len(grad.point), len(near.present) - 1, system.x, grad.slopes[t]
    unused, rss, scores = system.scores[0], system.scores[1], system.scores[2]
    at_weights, weights, at_x = system.scores[3], system.scores[4], room.by_input
    for j in range(edge):  # the solutions have taken the place of AᵀB
        room.by_neighbor[j] = near.targets[t, j] * near.roots[j]
    for i in range(n):
        system.right[t, i] = dot(room.by_neighbor[:edge], near.weighted[i])
    rotate(system, n, system.right[t])
    rotate(system, n, at_slopes)
    total = weigh_path(system, n, t, effective, n > edge, job.inflation)
    at_effective = like(total, 0.0)
    for a in range(len(weights)):
        weights[a], at_weights[a] = weights[a] / total, like(total, 0.0)
        for i in range(n):
            at_weights[a] += at_slopes[i] * x[i, a]
    usual = dot(weights, at_weights)

    for a in range(len(weights)):
        at_log_weight, alpha = weights[a] * (at_weights[a] - usual), system.alphas[a]
        free = 1.0 - job.inflation * ((1 + n) - unused[a]) / effective
        at_free = if_less(free, 1e-3, 0.0, at_log_weight / free)  # over `effective`
        grad.unused[a] += at_free * job.inflation
        at_effective += at_free * (1.0 - free) - 0.5 * at_log_weight * scores[a]
        at_rss = -0.5 * effective * at_log_weight / (rss[a] + TINY)
        floor = LEAST_RESIDUAL * system.total[t]
        grad.total[t] += at_rss * if_less(floor, rss[a], 1.0, LEAST_RESIDUAL)
        at_rss = if_less(floor, rss[a], at_rss, 0.0)
        for i in range(n):
            at_x[i] = weights[a] * at_slopes[i] - 2.0 * alpha * at_rss * x[i, a]
        divide(system, n, a, at_x)
        for i in range(n):
            grad.alphas[a] -= alpha * at_x[i] * x[i, a]
            grad.right[t, i] += at_x[i] - 2.0 * at_rss * x[i, a]
            left = at_rss * x[i, a] - at_x[i]
            for j in range(n):
                grad.gram[i, j] += left * x[j, a]
    rotate_back(system, n, grad.right[t])
    return at_effective


@step
def _undo_penalties(job: Job, system: System, grad: Gradients, room: Room) -> None:
    """From n - df = λ tr (G + λI)⁻¹, and from each λ that follows G's trace, to G."""
    n, column = len(grad.point), room.by_input
    trace = gram_trace(system, n)
    at_trace = like(trace, 0.0)
    for a in range(len(job.alphas)):
        alpha, at_unused = system.alphas[a], grad.unused[a]
        at_alpha = grad.alphas[a] + at_unused * system.scores[0, a]
        for j in range(n):
            for i in range(n):
                column[i] = alpha * (i == j)
            divide(system, n, a, column)
            at_alpha -= at_unused * dot(column[:n], column)
            divide(system, n, a, column)
            for i in range(n):
                grad.gram[j, i] -= at_unused * column[i]
        at_trace += at_alpha if job.relative else if_less(job.alphas[a], alpha, at_alpha, 0.0)
    for i in range(n):
        grad.gram[i, i] += if_less(ROUNDING, trace, at_trace / trace, 0.0)


@step
def _undo_products(
    near: Near, system: System, grad: Gradients, room: Room, effective: Lanes, at_effective: Lanes
) -> None:
    """From AᵀA, AᵀB and ‖B‖² to the shares. Each is flat in the mean that it was centred on."""
    (targets, n), edge = grad.right.shape, len(near.present) - 1
    for i in range(n):
        rotate_back(system, n, grad.gram[i])
    for i in range(n):
        for j in range(i):
            grad.gram[i, j], grad.gram[j, i] = grad.gram[j, i], grad.gram[i, j]
    for i in range(n):
        rotate_back(system, n, grad.gram[i])
    design = near.design[:n, :edge].T
    product(room.by_both, grad.gram[:n, :n], design, False)
    product(near.fitted, grad.right[:targets, :n], design, False)
    for j in range(edge):
        at_weight = like(effective, 0.0)
        for i in range(n):
            at_weight += room.by_both[i, j] * design[j, i]
        for t in range(targets):
            target = near.targets[t, j]
            at_weight += target * (near.fitted[t, j] + grad.total[t] * target)
        grad.shares[j] += at_weight * effective
        at_effective += at_weight * near.shares[j]
    for j in range(edge):
        grad.shares[j] -= 2.0 * at_effective * effective * effective * near.shares[j]


@step
def _undo_distances(job: Job, near: Near, grad: Gradients, room: Room) -> None:
    """From the shares and the spans to the row."""
    (targets, inputs), edge, present = grad.right.shape, len(near.present) - 1, near.present
    distances, at_distances = room.distances, room.by_neighbor
    zero = like(present[0], 0.0)
    farthest = total = at_farthest = ties = zero
    for n in range(edge + 1):
        distances[n] = zero
        for i in range(inputs):
            distances[n] += near.weights[i] * room.differences[i, n] * room.differences[i, n]
        distances[n] *= present[n]
        farthest = larger(farthest, distances[n])
    margin = if_less(0.0, present[edge], job.margin, 2.0)
    closeness = 1.0 / (farthest * margin + ROUNDING)
    for n in range(edge):
        total += (1.0 - distances[n] * closeness) * present[n]
    scale, usual = closeness / if_less(0.0, total, total, 1.0), dot(grad.shares, near.shares)
    for n in range(edge + 1):
        at_distances[n] = (usual - grad.shares[n]) * scale * present[n] * (n < edge)
        at_farthest -= at_distances[n] * distances[n] * closeness * margin
        ties += if_less(distances[n], farthest, 0.0, 1.0)
    for n in range(edge + 1):  # those that are equally far share it, as in torch
        at_distances[n] += if_less(distances[n], farthest, 0.0, at_farthest / ties)

    for i in range(inputs):
        grad.point[i] -= 2.0 * near.weights[i] * dot(at_distances, room.differences[i])
        for n in range(edge):
            at_size, difference = zero, room.differences[i, n]
            for t in range(targets):
                at_span = grad.spans[t, n]
                at_size += at_span * near.relevance[t, i] if len(job.relevance) else at_span
            grad.point[i] += if_less(difference, 0.0, at_size, 0.0)
            grad.point[i] -= if_less(0.0, difference, at_size, 0.0)
