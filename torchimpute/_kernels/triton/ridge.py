"""`ridge.solve` in Triton: one program takes a row from its Gram matrix to its solutions.

It reduces G = Q T Qᵀ by reflections, in registers. Each step finishes one row of T, and so one
step of T + λI = L D Lᵀ for every λ at once. GCV needs cᵀx, xᵀx and tr (G + λI)⁻¹. The second is
-d/dλ of the first and the third is d/dλ log det, so carrying derivatives gives all three in that
same pass. A pass back then solves, mixes the solutions and undoes the reflections.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._core.linalg import ridge
from .tiles import at_least, entry, launch, own_rows, padded, pick

LARGEST_SIDE = 64
MOST_CELLS = 10240  # that a program can hold in registers
LEAST_RESIDUAL = tl.constexpr(ridge.LEAST_RESIDUAL)
TILT = tl.constexpr(ridge.TILT)
TINY = tl.constexpr(ridge.TINY)


def covers(n: int, targets: int, penalties: int) -> bool:
    n, targets, penalties = padded(n), padded(targets), padded(penalties)
    cells = n * (n + targets) + 4 * penalties * targets
    return cells <= MOST_CELLS and max(n, targets, penalties) <= LARGEST_SIDE


def solve(problem: ridge.Problem) -> tuple[Tensor, Tensor]:
    """The solutions (rows, n, targets) and their λ (rows, targets)."""
    gram, right, total, alphas, count, dual, soft, inflation = problem
    (rows, n, targets), penalties = right.shape, alphas.shape[1]
    if not covers(n, targets, penalties) or gram.requires_grad or right.requires_grad:
        return ridge.solve(problem)
    x, alpha = gram.new_empty(rows, n, targets), gram.new_empty(rows, targets)
    steps = gram.new_empty(rows, n, n + penalties * (1 + targets))
    sides = {"N": padded(n), "TARGETS": padded(targets), "PENALTIES": padded(penalties)}
    cells = max(sides["N"], 2 * sides["PENALTIES"]) * max(sides["N"], sides["TARGETS"])
    launch(
        _solve, rows, *(tensor.contiguous() for tensor in (gram, right, total, alphas, count)),
        x, alpha, steps, rows, n, targets, penalties,
        DUAL=dual, SOFT=soft, INFLATION=inflation, **sides, num_warps=min(8, cells // 256),
    )  # fmt: skip
    return x, alpha


@triton.jit
def _eliminate(t: tl.tensor, i: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Clear t's column i below the subdiagonal with I - vvᵀ. Returns t, v, tᵢᵢ and tᵢ₊₁ᵢ."""
    j = tl.arange(0, t.shape[1])[None, :]
    column = pick(t, i)
    v, head = tl.where(j > i, column, 0.0), entry(column, i + 1)
    length = tl.sqrt(tl.sum(v * v, 1, keep_dims=True))
    length = tl.where(head < 0, -length, length)
    size = length * (head + length)
    v = tl.where(j == i + 1, head + length, v)
    v *= tl.where(size > 1e-280, 1 / tl.sqrt(at_least(size, 1e-280)), 0.0)
    p = tl.sum(t * v[:, :, None], 1)
    p -= 0.5 * tl.sum(p * v, 1, keep_dims=True) * v
    t -= v[:, :, None] * p[:, None, :] + p[:, :, None] * v[:, None, :]
    return t, v, entry(column, i), -length


@triton.jit
def _reflect(c: tl.tensor, v: tl.tensor) -> tl.tensor:
    return c - v[:, :, None] * tl.sum(c * v[:, :, None], 1, keep_dims=True)


@triton.jit
def _weigh(
    rss: tl.tensor, unused: tl.tensor, count: tl.tensor, n: tl.tensor, offered: tl.tensor,
    SOFT: tl.constexpr, INFLATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weight of each λ, by GCV; (rows, penalties, targets), or 1 for targets if shared."""
    if SOFT:
        free = at_least(1 - (1 + n - unused) * INFLATION / count, 1e-3)[:, :, None]
        score = -count[:, :, None] / 2 * tl.log((rss + TINY) / (free * free))
        score = tl.where(offered[:, :, None], score, -1e300)
        weights = tl.exp(score - tl.max(score, 1, keep_dims=True))
        weights /= tl.sum(weights, 1, keep_dims=True)
    else:
        free, a = count - n + unused, tl.arange(0, rss.shape[1])[None, :]
        score = tl.sum(rss, 2) / (free * free) * (a.to(tl.float64) * TILT + 1)
        chosen = tl.argmin(tl.where(offered, score, 1e300), 1)[:, None] == a
        weights = chosen.to(tl.float64)[:, :, None]
    return weights


@triton.jit(do_not_specialize=["rows", "n", "targets", "penalties"])
def _solve(
    gram: tl.tensor, right: tl.tensor, total: tl.tensor, alphas: tl.tensor, count: tl.tensor,
    solution: tl.tensor, chosen: tl.tensor, steps: tl.tensor,
    rows: tl.tensor, n: tl.tensor, targets: tl.tensor, penalties: tl.tensor,
    DUAL: tl.constexpr, SOFT: tl.constexpr, INFLATION: tl.constexpr,
    N: tl.constexpr, TARGETS: tl.constexpr, PENALTIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, j = own_rows(rows, ROWS), tl.arange(0, N)[None, :]
    m, a = tl.arange(0, TARGETS)[None, :], tl.arange(0, PENALTIES)[None, :]
    line, inside, asked, offered = (row * n + j)[:, :, None], j < n, m < targets, a < penalties
    t = tl.load(gram + line * n + j[:, None, :], inside[:, :, None] & inside[:, None, :], 0.0)
    cell, filled = line * targets + m[:, None, :], inside[:, :, None] & asked[:, None, :]
    c = tl.load(right + cell, filled, 0.0)
    alpha = tl.load(alphas + row * penalties + a, offered, 1e100)

    # For each step, `steps` holds the reflection, L's subdiagonal, and D⁻¹L⁻¹c.
    stride = n + penalties * (1 + targets)
    pair = (n + penalties + a * targets)[:, :, None] + m[:, None, :]
    paired = offered[:, :, None] & asked[:, None, :]
    lines = tl.zeros((ROWS, PENALTIES), tl.float64)
    planes = tl.zeros((ROWS, PENALTIES, TARGETS), tl.float64)
    pivot, d_pivot, trace = alpha, lines + 1, lines  # the pivots lack tᵢᵢ until their step
    y, d_y, fit, norm = planes, planes, planes, planes
    for i in range(n):
        y += pick(c, i)[:, None, :]
        t, v, diagonal, below = _eliminate(t, i)
        c = _reflect(c, v)
        inverse = 1 / (pivot + diagonal)
        u, growth, ratio = y * inverse[:, :, None], d_pivot * inverse, below * inverse
        fit += y * u
        norm += u * (y * growth[:, :, None] - 2 * d_y)
        trace += growth
        step = steps + (row * n + i) * stride
        tl.store(step + j, v, inside)
        tl.store(step + n + a, ratio, offered)
        tl.store(step[:, :, None] + pair, u, paired)
        y, d_y = -ratio[:, :, None] * y, ratio[:, :, None] * (y * growth[:, :, None] - d_y)
        pivot, d_pivot = alpha - ratio * below, 1 + ratio * ratio * d_pivot
    tl.debug_barrier()  # other threads read the steps

    if DUAL:
        rss = (alpha * alpha)[:, :, None] * at_least(norm, 0.0)
    else:
        whole = tl.load(total + row * targets + m, asked, 0.0)[:, None, :]
        rss = tl.maximum(whole - fit - alpha[:, :, None] * norm, whole * LEAST_RESIDUAL)
    weights = _weigh(rss, alpha * trace, tl.load(count + row), n, offered, SOFT, INFLATION)
    tl.store(
        chosen + row * targets + m, tl.exp(tl.sum(weights * tl.log(alpha)[:, :, None], 1)), asked
    )

    x, mixed = planes, tl.zeros((ROWS, N, TARGETS), tl.float64)
    for back in range(n):
        i = n - 1 - back
        step = steps + (row * n + i) * stride
        ratio = tl.load(step + n + a, offered, 0.0)
        x = tl.load(step[:, :, None] + pair, paired, 0.0) - ratio[:, :, None] * x
        mixed = _reflect(mixed, tl.load(step + j, inside, 0.0))
        mixed = tl.where(j[:, :, None] == i, tl.sum(weights * x, 1, keep_dims=True), mixed)
    tl.store(solution + cell, mixed, filled)
