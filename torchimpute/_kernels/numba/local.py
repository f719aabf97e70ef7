"""The local estimators, fused: gather, weigh, regress and vote, for one row in each SIMD lane.

A row's observed features are packed into its `inputs` and its gaps into its `targets`, so rows
with different gaps run side by side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._core.estimator import Prediction
from ..._core.linalg.ridge import ROUNDING, TINY
from ..._estimators.neighbors.local_ridge import LocalRidge
from ..._estimators.neighbors.neighborhood import Query, unpack
from ..._estimators.neighbors.published import NeighborMean, Tikhonov
from .lanes import if_less, larger, like, numbers, prefetch, smaller, sqrt
from .launch import array, builder, kernel, launch, optional, step
from .logarithms import exp
from .ridge import WIDTH, Lanes, System, dot, new_system, product, solve, zeros

AUTO, RLLS, KNN, MEAN = range(4)

Estimator = LocalRidge | Tikhonov | NeighborMean


class Job(NamedTuple):
    z: ndarray
    observed: ndarray
    weights: ndarray
    neighbors: ndarray
    table: ndarray  # (rows, estimates + 2, features) the result: estimates, variance and λ
    slopes: ndarray  # (targets, inputs) their summed sizes; empty unless they are wanted
    donors: ndarray
    known: ndarray
    relevance: ndarray
    alphas: ndarray
    method: int
    relative: bool = False
    inflation: float = 1.0
    margin: float = 1.0
    sharpness: float = 0.0
    prior_votes: float = 0.0


class Near(NamedTuple):
    """The neighbourhoods of WIDTH rows, as lanes. K counts the neighbour that marks the edge."""

    features: ndarray  # (WIDTH, features) plain numbers: each row's inputs, then its targets
    inputs: ndarray  # (WIDTH,) plain numbers: how many each row has
    places: ndarray  # (K,) plain numbers: where one row's donors start
    point: ndarray  # (inputs,) the row itself
    weights: ndarray  # (inputs,)
    design: ndarray  # (inputs, K + 1) the donors, and room for the row
    weighted: ndarray  # (inputs, K + 1)
    targets: ndarray  # (targets, K)
    known: ndarray  # (targets, K)
    spans: ndarray  # (targets, K) the distances made for each target
    fitted: ndarray  # (targets, K + 1)
    square: ndarray  # (K + 1, K + 1) products of the design's rows
    relevance: ndarray  # (targets, inputs), and the slopes afterwards
    present: ndarray  # (K,)
    shares: ndarray  # (K,)
    roots: ndarray  # (K,) of the regression's weights
    results: ndarray  # (estimates + 2, targets)


def predict(estimator: Estimator, rows: Query) -> Prediction:
    return unpack(run(estimator, rows)[0])


def slopes(estimator: LocalRidge, rows: Query) -> Tensor:
    return run(estimator, rows, rows.z.shape[1])[1]


def is_primal(rows: Query) -> bool:
    """Whether every row has more neighbours, less the edge, than inputs."""
    return rows.neighbors.shape[1] - 1 > rows.z.shape[1]


def _settings(estimator: Estimator) -> tuple[Any, ...]:
    """The last fields of a `Job`."""
    if isinstance(estimator, NeighborMean):
        return np.ones(1), KNN if estimator.by_distance else MEAN
    if isinstance(estimator, Tikhonov):
        return array(estimator.alphas), RLLS, estimator.relative
    constants = estimator.inflation, estimator.margin, estimator.sharpness, estimator.prior_votes
    return array(estimator.alphas), AUTO, estimator.relative, *map(float, constants)


def run(estimator: Estimator, rows: Query, slopes: int = 0) -> tuple[Tensor, Tensor]:
    """A `Job`'s table and its slopes."""
    count, width = rows.z.shape
    table = np.zeros((count, estimator.n_estimates + 2, width))

    def task(job: Job, at: slice) -> ndarray:
        summed = np.zeros((slopes, slopes))
        _estimate(job._replace(slopes=summed))
        return summed

    return torch.from_numpy(table), torch.from_numpy(sum(run_jobs(task, estimator, rows, table)))


def run_jobs(
    task: Callable[[Job, slice], Any], estimator: Estimator, rows: Query, table: ndarray
) -> list[Any]:
    """The results of `task` on the job of each slice of the rows."""
    (count, width), k, reference = rows.z.shape, rows.neighbors.shape[1], rows.reference
    z, observed, weights, neighbors = map(array, rows[:4])
    settings = _settings(estimator)
    shared: tuple[Any, ...] = (
        np.empty((0, 0)),
        array(reference.donors),
        optional(reference.known, width, bool).view(np.uint8),  # LLVM would branch on a bool
        optional(reference.relevance, width, float),
        *settings,
    )

    def on_slice(at: slice) -> Any:
        return task(Job(z[at], observed[at], weights[at], neighbors[at], table[at], *shared), at)

    n = min(k, width)
    scratch = 8 * WIDTH * (6 * k * width + 2 * n * n + 3 * n * len(settings[0]))
    return launch(on_slice, count, 16 * k * width, max(1, rows.memory // scratch))


@kernel
def _estimate(job: Job) -> None:
    rows, k = job.neighbors.shape
    inputs, targets = sizes(job.observed)
    near = new_near(job, inputs, targets)
    system = new_system(min(inputs, k), targets, len(job.alphas))
    for start in range(0, rows, WIDTH):
        inputs, targets = sizes(job.observed[start : start + WIDTH])
        if targets == 0:
            continue
        gather(job, near, start, inputs, targets)
        if job.method == AUTO:
            weigh(job, near, inputs)
            span(job, near, inputs, targets)
            centre(near, inputs, targets)
            regress(job, near, system, inputs, targets, k - 1)
            _vote(job, near, system, targets)
        else:
            _average(job, near, inputs, targets)
            if job.method == RLLS:
                regress(job, near, system, inputs, targets, k)
                for t in range(targets):
                    near.results[0, t], near.results[2, t] = near.fitted[t, k], system.alpha[t]
        _scatter(job, near, start)


@step
def sizes(observed: ndarray) -> tuple[int, int]:
    """The most inputs that one of these rows has, but at least 1, and the most targets."""
    inputs, targets = 1, 0
    for row in range(len(observed)):
        count = 0
        for j in range(observed.shape[1]):
            count += observed[row, j]
        inputs, targets = max(inputs, count), max(targets, observed.shape[1] - count)
    return inputs, targets


@builder
def new_near(job: Job, inputs: int, targets: int) -> Near:
    width, k = job.z.shape[1], job.neighbors.shape[1]
    dual = k + 1 if inputs >= k - 1 else 0
    return Near(
        np.empty((WIDTH, width), np.uint32),
        np.empty(WIDTH, np.int64),
        np.empty(k, np.uint64),
        zeros(inputs),
        zeros(inputs),
        zeros(inputs, k + 1),
        zeros(inputs, k + 1),
        zeros(targets, k),
        zeros(targets, k),
        zeros(targets, k),
        zeros(targets, k + 1),
        zeros(dual, dual),
        zeros(targets if len(job.relevance) or len(job.slopes) else 0, inputs),
        zeros(k),
        zeros(k),
        zeros(k),
        zeros(job.table.shape[1], targets),
    )


@step
def gather(job: Job, near: Near, start: int, inputs: int, targets: int) -> None:
    """Copy each row's neighbourhood into its lane. The last row fills any lanes that are left."""
    width, k = job.z.shape[1], job.neighbors.shape[1]
    design, values, known = numbers(near.design), numbers(near.targets), numbers(near.known)
    donors, flags = job.donors.flat, job.known.flat
    for lane in range(WIDTH):
        row, features = min(start + lane, len(job.z) - 1), near.features[lane]
        own, back = 0, width - 1
        for j in range(width):
            features[own if job.observed[row, j] else back] = j
            own, back = own + job.observed[row, j], back - (not job.observed[row, j])
        near.inputs[lane], gaps = own, features[own:]
        for i in range(inputs):
            numbers(near.point)[i, lane] = job.z[row, features[i]] if i < own else 0.0
            numbers(near.weights)[i, lane] = job.weights[row, features[i]] if i < own else 0.0
        for t in range(targets if len(job.relevance) else 0):
            for i in range(inputs):
                real = t < len(gaps) and i < own
                relevance = job.relevance[gaps[t], features[i]] if real else 0.0
                numbers(near.relevance)[t, i, lane] = relevance
        for n in range(k):
            following = job.neighbors[min(row + 1, len(job.z) - 1), n]
            prefetch(job.donors[following], 8 * min(width, 64))
            prefetch(job.known[following], 1 if len(job.known) else 0)
            near.places[n] = max(0, job.neighbors[row, n]) * width
            numbers(near.present)[n, lane] = job.neighbors[row, n] >= 0
        for i in range(own):
            for n in range(k):
                design[i, n, lane] = donors[near.places[n] + features[i]]
        for t, gap in enumerate(gaps):
            for n in range(k):
                values[t, n, lane] = donors[near.places[n] + gap]
                known[t, n, lane] = flags[near.places[n] + gap] + 1e-6 if len(job.known) else 1.0
        design[own:inputs, :, lane] = 0.0
        values[len(gaps) : targets, :, lane] = 0.0


@step
def _scatter(job: Job, near: Near, start: int) -> None:
    results, slopes = numbers(near.results), numbers(near.relevance)
    for lane in range(min(WIDTH, len(job.z) - start)):
        features, own = near.features[lane], near.inputs[lane]
        for t, gap in enumerate(features[own:]):
            for result in range(len(results)):
                job.table[start + lane, result, gap] = results[result, t, lane]
            for i in range(own if len(job.slopes) else 0):
                job.slopes[gap, features[i]] += abs(slopes[t, i, lane])


@step
def _measure(near: Near, inputs: int) -> None:
    """The squared distances, left in `shares`."""
    for n in range(len(near.shares)):
        total = like(near.point[0], 0.0)
        for i in range(inputs):
            difference = near.design[i, n] - near.point[i]
            total += near.weights[i] * difference * difference
        near.shares[n] = total


@step
def _average(job: Job, near: Near, inputs: int, targets: int) -> None:
    """The paper's "knn", the variance for all its methods, and the design for its "rlls"."""
    k, present = len(near.present), near.present
    if job.method == KNN:
        _measure(near, inputs)
    for n in range(k):
        near.roots[n] = present[n]
        near.shares[n] = present[n] / (near.shares[n] + TINY) if job.method == KNN else present[n]
    _normalize(near.shares)
    count = larger(add_up(present), 1.0)
    for t in range(targets):
        values = near.targets[t]
        mean, variance = dot(present, values) / count, like(count, 0.0)
        for n in range(k):
            variance += present[n] * (values[n] - mean) * (values[n] - mean)
        near.results[0, t], near.results[1, t] = dot(near.shares, values), variance / count
    for i in range(inputs):
        near.design[i, k] = near.point[i]


@step
def weigh(job: Job, near: Near, inputs: int) -> None:
    """The default method's weights."""
    edge, present, shares = len(near.present) - 1, near.present, near.shares
    _measure(near, inputs)
    farthest = like(shares[0], 0.0)
    for n in range(edge + 1):
        farthest = larger(farthest, shares[n] * present[n])
    closeness = 1.0 / (farthest * if_less(0.0, present[edge], job.margin, 2.0) + ROUNDING)
    for n in range(edge + 1):
        shares[n] = (1.0 - shares[n] * closeness) * present[n] * (n < edge)
    _normalize(shares)
    effective = 1.0 / larger(dot(shares, shares), 1e-6)
    for n in range(edge):
        near.roots[n] = sqrt(shares[n] * effective + TINY)


@step
def span(job: Job, near: Near, inputs: int, targets: int) -> None:
    """For each target, the neighbours' distances by the inputs that are relevant to it."""
    edge = len(near.present) - 1
    for i in range(inputs):
        for n in range(edge):
            near.weighted[i, n] = abs(near.design[i, n] - near.point[i])
    if len(job.relevance):
        for t in range(targets):
            for i in range(inputs):
                near.relevance[t, i] = sqrt(near.relevance[t, i])
        product(
            near.spans, near.relevance[:targets, :inputs], near.weighted[:inputs, :edge].T, False
        )
    else:
        for n in range(edge):
            near.spans[:targets, n] = add_up(near.weighted[:inputs, n])


@step
def centre(near: Near, inputs: int, targets: int) -> None:
    """On the neighbourhood's weighted mean, with the row in the edge's place."""
    edge, shares = len(near.present) - 1, near.shares
    for i in range(inputs):
        column, scale, point = near.design[i], sqrt(near.weights[i]), near.point[i]
        for n in range(edge):
            column[n] -= point
        column[edge] = like(point, 0.0)
        mean = dot(shares, column)
        for n in range(edge + 1):
            column[n] = (column[n] - mean) * scale
    for t in range(targets):
        near.results[0, t] = level = dot(shares, near.targets[t])
        for n in range(edge):
            near.targets[t, n] -= level


@step
def regress(job: Job, near: Near, system: System, inputs: int, targets: int, k: int) -> None:
    """`ridge.ridge` on k neighbours, fitted at each of them and at the row, which comes last."""
    soft, dual, roots = job.method == AUTO, k <= inputs, near.roots
    design, values = near.design[:inputs, : k + 1], near.fitted[:targets, :k]
    for t in range(targets):
        for n in range(k):
            values[t, n] = near.targets[t, n] * roots[n]
        system.total[t] = dot(values[t], values[t])
    if dual:
        product(near.square, design.T, design.T, True)
        for i in range(k):
            for n in range(k):
                system.gram[i, n] = near.square[i, n] * roots[i] * roots[n]
            for t in range(targets):
                system.right[t, i] = values[t, i]
    else:
        weighted = near.weighted[:inputs, :k]
        for i in range(inputs):
            for n in range(k):
                weighted[i, n] = design[i, n] * roots[n]
        product(system.gram, weighted, weighted, True)
        product(system.right, values, weighted, False)
    if soft:
        effective = 1.0 / larger(dot(near.shares, near.shares), 1e-6)
    else:
        effective = larger(add_up(near.present), 1.0)
    order = k if dual else inputs
    solve(system, order, targets, job.alphas, effective, job.relative, dual, soft, job.inflation)

    x = system.right[:targets, :order]
    for t in range(targets if dual else 0):
        for n in range(k):
            x[t, n] *= roots[n]
    basis, first = near.square[: k + 1, :k] if dual else design.T, 0 if soft else k
    product(near.fitted[:, first:], x, basis[first:], False)
    if len(job.slopes):
        if dual:
            product(near.relevance, x, design[:, :k], False)
        for t in range(targets):
            for i in range(inputs):
                slope = near.relevance[t, i] if dual else x[t, i]
                near.relevance[t, i] = slope * sqrt(near.weights[i])


@step
def _vote(job: Job, near: Near, system: System, targets: int) -> None:
    edge, count = len(near.present) - 1, add_up(near.present)
    for t in range(targets):
        spans, level = near.spans[t], near.results[0, t]
        closeness = 1.0 / (dot(near.shares[:edge], spans) + ROUNDING**0.5)
        votes = residuals = values = tapers = squares = like(level, 0.0)
        for n in range(edge):
            taper = smaller(near.shares[n] * count, 1.0) * near.known[t, n]
            vote = taper * exp(-job.sharpness * smaller(spans[n] * closeness, 20.0))
            residual = near.targets[t, n] - near.fitted[t, n]
            votes, residuals = votes + vote, residuals + vote * residual
            values += vote * (near.targets[t, n] + level)
            tapers, squares = tapers + taper, squares + taper * residual * residual
        prediction = level + near.fitted[t, edge]
        near.results[0, t] = prediction
        near.results[1, t] = prediction + residuals / (votes + TINY + job.prior_votes)
        near.results[2, t] = values / (votes + TINY)
        near.results[3, t] = squares / if_less(0.0, tapers, tapers, 1.0)
        near.results[4, t] = system.alpha[t]


@step
def _normalize(shares: ndarray) -> None:
    total = add_up(shares)
    scale = 1.0 / if_less(0.0, total, total, 1.0)
    for n in range(len(shares)):
        shares[n] *= scale


@step
def add_up(values: ndarray) -> Lanes:
    total = like(values[0], 0.0)
    for n in range(len(values)):
        total += values[n]
    return total
