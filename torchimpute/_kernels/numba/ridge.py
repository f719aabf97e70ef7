"""`ridge.solve` for one problem in each SIMD lane. Every array here holds lanes.

A lane with a smaller problem pads it with zeros, which changes neither its solution nor its GCV.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..._core.linalg.ridge import LEAST_ALPHA, LEAST_RESIDUAL, ROUNDING, TILT, TINY
from .lanes import copysign, if_less, lanes, larger, like, smaller, sqrt
from .launch import builder, inlined, step
from .logarithms import exp, log

WIDTH = 8  # lanes

Lanes = Any


class System(NamedTuple):
    """A `ridge.Problem` of order up to n, and the room to solve it."""

    gram: ndarray  # (n, n) becomes tridiagonal, with each row's reflector right of the diagonal
    right: ndarray  # (targets, n) becomes the solutions
    total: ndarray  # (targets,) ‖B‖²
    alpha: ndarray  # (targets,) the λ of each solution
    below: ndarray  # (n,) the subdiagonal
    spare: ndarray  # (n,)
    alphas: ndarray  # (penalties,)
    inverses: ndarray  # (n, penalties) 1 / D, where T + λI = L D Lᵀ
    ratios: ndarray  # (n, penalties) L's subdiagonal
    x: ndarray  # (n, penalties) one target's solutions
    scores: ndarray  # (5, penalties) n - df, RSS, log GCV, a spare, and the weights


@builder
def zeros(*shape: int) -> ndarray:
    return lanes(np.zeros((*shape, WIDTH)), WIDTH)


@builder
def new_system(n: int, targets: int, penalties: int) -> System:
    return System(
        zeros(n, n),
        zeros(targets, n),
        zeros(targets),
        zeros(targets),
        zeros(n),
        zeros(n),
        zeros(penalties),
        zeros(n, penalties),
        zeros(n, penalties),
        zeros(n, penalties),
        zeros(5, penalties),
    )


@step
def product(out: ndarray, a: ndarray, b: ndarray, symmetric: bool) -> None:
    """a bᵀ, into the corner of `out`. Tiles of 2 × 2 stay in registers; an odd edge repeats."""
    for i in range(0, len(a), 2):
        i1 = min(i + 1, len(a) - 1)
        for j in range(0, i + 1 if symmetric else len(b), 2):
            j1 = min(j + 1, len(b) - 1)
            a0, a1, b0, b1 = a[i], a[i1], b[j], b[j1]
            s00 = s01 = s10 = s11 = like(out[0, 0], 0.0)
            for k in range(np.uint64(a.shape[1])):
                s00, s01 = s00 + a0[k] * b0[k], s01 + a0[k] * b1[k]
                s10, s11 = s10 + a1[k] * b0[k], s11 + a1[k] * b1[k]
            out[i, j], out[i, j1], out[i1, j], out[i1, j1] = s00, s01, s10, s11
            if symmetric:
                out[j, i], out[j1, i], out[j, i1], out[j1, i1] = s00, s01, s10, s11


@step
def solve(
    system: System,
    n: int,
    targets: int,
    alphas: ndarray,
    effective: Lanes,
    relative: bool,
    dual: bool,
    soft: bool,
    inflation: float,
) -> None:
    """Replace the first `targets` right-hand sides by their solutions, with λ chosen by GCV."""
    trace = gram_trace(system, n)
    trace = if_less(ROUNDING, trace, trace, 1.0)
    for a, alpha in enumerate(alphas):
        system.alphas[a] = trace * alpha if relative else larger(alpha, LEAST_ALPHA * trace)
    tridiagonalize(system, n)
    for t in range(targets):
        rotate(system, n, system.right[t])
    factor(system, n, len(alphas))
    if soft:
        _average(system, n, targets, effective, dual, inflation)
    else:
        _choose(system, n, targets, effective, dual)
    for t in range(targets):
        rotate_back(system, n, system.right[t])


@inlined
def gram_trace(system: System, n: int) -> Lanes:
    trace = system.gram[0, 0]
    for i in range(1, n):
        trace += system.gram[i, i]
    return trace


@step
def _average(
    system: System, n: int, targets: int, effective: Lanes, dual: bool, inflation: float
) -> None:
    """Each target averages its solutions with weights GCV^(-K/2)."""
    logs, weights, penalties = system.scores[3], system.scores[4], len(system.alphas)
    for a in range(penalties):
        logs[a] = log(system.alphas[a])
    for t in range(targets):
        total = weigh_path(system, n, t, effective, dual, inflation)
        system.alpha[t] = exp(dot(weights, logs) / total)
        for i in range(n):
            system.right[t, i] = dot(weights, system.x[i]) / total


@step
def weigh_path(
    system: System, n: int, target: int, effective: Lanes, dual: bool, inflation: float
) -> Lanes:
    """One target's solution at each λ, with its log GCV and its weight. Returns their total."""
    unused, rss, scores = system.scores[0], system.scores[1], system.scores[2]
    weights, penalties = system.scores[4], len(system.alphas)
    _path(system, n, penalties, target, dual)
    best, total = like(effective, np.inf), like(effective, 0.0)
    for a in range(penalties):
        free = larger(1.0 - inflation * ((1 + n) - unused[a]) / effective, 1e-3)
        scores[a] = log((rss[a] + TINY) / (free * free))
        best = smaller(best, scores[a])
    for a in range(penalties):
        weights[a] = exp(0.5 * effective * (best - scores[a]))
        total += weights[a]
    return total


@step
def _choose(system: System, n: int, targets: int, effective: Lanes, dual: bool) -> None:
    """All the targets take the one λ with the least GCV."""
    unused, rss, summed = system.scores[0], system.scores[1], system.scores[3]
    penalties = len(system.alphas)
    summed[:] = like(effective, 0.0)
    for t in range(targets):
        _path(system, n, penalties, t, dual)
        for a in range(penalties):
            summed[a] += rss[a]
    best, chosen = like(effective, np.inf), system.alphas[0]
    for a in range(penalties):
        free = effective - n + unused[a]
        score = summed[a] / (free * free) * (1 + TILT * a)
        best, chosen = smaller(score, best), if_less(score, best, system.alphas[a], chosen)
    system.alphas[0] = chosen
    factor(system, n, 1)
    for t in range(targets):
        _path(system, n, 1, t, dual)
        system.alpha[t] = chosen
        for i in range(n):
            system.right[t, i] = system.x[i, 0]


@step
def tridiagonalize(system: System, n: int) -> None:
    """Householder's reduction, on the upper triangle."""
    gram, zero = system.gram, like(system.gram[0, 0], 0.0)
    for i in range(n - 2):
        v, p = gram[i, i + 1 : n], system.spare[: n - i - 1]
        length = copysign(sqrt(dot(v, v)), v[0])
        system.below[i] = zero - length
        v[0] += length
        scale = 1.0 / sqrt(larger(length * v[0], 1e-280))
        for j in range(len(v)):
            v[j], p[j] = v[j] * scale, zero
        for j in range(len(v)):
            row, vj, pj = gram[i + 1 + j, i + 1 : n], v[j], zero
            for k in range(np.uint64(j + 1), np.uint64(len(v))):
                pj += row[k] * v[k]
                p[k] += row[k] * vj
            p[j] += pj + row[j] * vj
        half = 0.5 * dot(p, v)
        for j in range(len(v)):
            p[j] -= half * v[j]
        for j in range(len(v)):
            row, vj, pj = gram[i + 1 + j, i + 1 : n], v[j], p[j]
            for k in range(np.uint64(j), np.uint64(len(v))):
                row[k] = row[k] - vj * p[k] - pj * v[k]
    if n > 1:
        system.below[n - 2] = gram[n - 2, n - 1]


@step
def factor(system: System, n: int, penalties: int) -> None:
    """T + λI = L D Lᵀ for each λ, and λ · tr (T + λI)⁻¹, which is n less the degrees of freedom."""
    inverses, ratios = system.inverses, system.ratios
    unused, diagonal = system.scores[0], system.scores[1]
    for a in range(penalties):
        inverses[0, a] = 1.0 / (system.gram[0, 0] + system.alphas[a])
    for i in range(n - 1):
        below, entry = system.below[i], system.gram[i + 1, i + 1]
        for a in range(penalties):
            ratios[i, a] = ratio = below * inverses[i, a]
            inverses[i + 1, a] = 1.0 / (entry + system.alphas[a] - ratio * below)
    for a in range(penalties):
        unused[a] = diagonal[a] = inverses[n - 1, a]
    for i in range(n - 2, -1, -1):
        for a in range(penalties):
            diagonal[a] = inverses[i, a] + ratios[i, a] * ratios[i, a] * diagonal[a]
            unused[a] += diagonal[a]
    for a in range(penalties):
        unused[a] *= system.alphas[a]


@step
def _path(system: System, n: int, penalties: int, target: int, dual: bool) -> None:
    """One target's solution and residual sum of squares at each λ."""
    x, ratios, right, total = system.x, system.ratios, system.right[target], system.total[target]
    for a in range(penalties):
        x[0, a] = value = right[0]
        for i in range(n - 1):
            x[i + 1, a] = value = right[i + 1] - ratios[i, a] * value
        x[n - 1, a] = value = value * system.inverses[n - 1, a]
        fit, norm = value * right[n - 1], value * value
        for i in range(n - 2, -1, -1):
            x[i, a] = value = x[i, a] * system.inverses[i, a] - ratios[i, a] * value
            fit, norm = fit + value * right[i], norm + value * value
        alpha = system.alphas[a]
        primal = larger(total - fit - alpha * norm, LEAST_RESIDUAL * total)
        system.scores[1, a] = alpha * alpha * norm if dual else primal


@step
def divide(system: System, n: int, penalty: int, c: ndarray) -> None:
    """c becomes (T + λI)⁻¹ c."""
    for i in range(n - 1):
        c[i + 1] -= system.ratios[i, penalty] * c[i]
    c[n - 1] *= system.inverses[n - 1, penalty]
    for i in range(n - 2, -1, -1):
        c[i] = c[i] * system.inverses[i, penalty] - system.ratios[i, penalty] * c[i + 1]


@step
def rotate(system: System, n: int, c: ndarray) -> None:
    """c becomes Qᵀc, where G = Q T Qᵀ."""
    for i in range(n - 2):
        _reflect(c[i + 1 : n], system.gram[i, i + 1 : n])


@step
def rotate_back(system: System, n: int, c: ndarray) -> None:
    for i in range(n - 3, -1, -1):
        _reflect(c[i + 1 : n], system.gram[i, i + 1 : n])


@inlined
def _reflect(c: ndarray, v: ndarray) -> None:
    size = dot(c, v)
    for i in range(len(c)):
        c[i] -= size * v[i]


@inlined
def dot(a: ndarray, b: ndarray) -> Lanes:
    total = like(a[0], 0.0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@inlined
def dot_over(a: ndarray, b: ndarray, start: int, end: int) -> Lanes:
    total = like(a[0], 0.0)
    for i in range(np.uint64(start), np.uint64(end)):
        total += a[i] * b[i]
    return total
