"""`LocalRidge` in Triton: three launches, where torch takes dozens.

One kernel forms each row's normal equations, `ridge.py` solves them, and another takes the
neighbours' vote. Both gather the neighbourhood for themselves, so it is never written. At sizes
that they do not cover, torch does all but the solve.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._core.estimator import Prediction
from ..._core.gaps import Gaps
from ..._core.linalg import ridge
from ..._estimators.neighbors.local_ridge import LocalRidge
from ..._estimators.neighbors.neighborhood import Query, unpack
from . import ridge as solver
from .tiles import at_least, launch, list_gaps, own_rows, padded

MOST_NEIGHBORS = 64
WIDEST = 32
LEAST_ALPHA = tl.constexpr(ridge.LEAST_ALPHA)
ROUNDING = tl.constexpr(ridge.ROUNDING)
TINY = tl.constexpr(ridge.TINY)


def predict(estimator: LocalRidge, rows: Query) -> Prediction:
    if not covers(estimator, rows):
        return estimator.predict(rows)
    near, tile = _arguments(estimator, rows)
    solution, alpha = _solve(estimator, rows, near, tile)
    known, relevance = (
        None if table is None else table.contiguous()
        for table in (rows.reference.known, rows.reference.relevance)
    )
    count, width = rows.z.shape
    table = rows.z.new_zeros(count, 5, width)
    launch(
        _vote, count, *near, solution.contiguous(), alpha.contiguous(), known, relevance, table,
        SHARPNESS=estimator.sharpness, PRIOR_VOTES=estimator.prior_votes, **tile,
    )  # fmt: skip
    return unpack(table)


def slopes(estimator: LocalRidge, rows: Query) -> Tensor:
    if not covers(estimator, rows):
        return estimator.slopes(rows)
    solution, _ = _solve(estimator, rows, *_arguments(estimator, rows))
    sizes = solution.abs() * rows.weights.sqrt()[..., None]
    return Gaps.of(rows.observed, rows.n_gaps).indicators().T @ sizes.mT.flatten(0, 1)


def covers(estimator: LocalRidge, rows: Query) -> bool:
    """Whether these kernels can do the work.

    They always solve (AᵀA + λI) x = AᵀB, which has a row for each feature. With no more neighbours
    than features AᵀA is singular, and torch solves the dual. The two agree for the default λ, which
    are tied to the trace of AᵀA, but a user's λ may be lost in rounding.
    """
    k, width = rows.neighbors.shape[1] - 1, rows.z.shape[1]
    return (
        k <= MOST_NEIGHBORS
        and width <= WIDEST
        and (estimator.relative or width < k)
        and solver.covers(width, rows.n_gaps, len(estimator.alphas))
        and not rows.z.requires_grad
    )


def _arguments(estimator: LocalRidge, rows: Query) -> tuple[list[Any], dict[str, Any]]:
    """What both kernels need to gather the neighbourhoods: leading arguments, and keywords."""
    (count, width), k = rows.z.shape, rows.neighbors.shape[1] - 1
    # Triton 3.6 cannot compile a float64 product whose operands depend on a narrower load.
    tables = rows.z, rows.observed.long(), rows.weights, rows.neighbors, rows.reference.donors
    return [*(table.contiguous() for table in tables), count, k, rows.n_gaps], {
        "width": width,
        "SIDE": padded(width),
        "K": padded(k),
        "GAPS": padded(rows.n_gaps),
        "MARGIN": estimator.margin,
        "num_warps": 4 if width <= 16 else 8,
    }


def _solve(
    estimator: LocalRidge, rows: Query, near: list[Any], tile: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The slopes on the weighted features (rows, features, n_gaps), and their λ (rows, n_gaps)."""
    (count, width), n_gaps, penalties = rows.z.shape, rows.n_gaps, len(estimator.alphas)
    shapes = (width, width), (width, n_gaps), (n_gaps,), (penalties,), ()
    gram, right, total, alphas, effective = (rows.z.new_empty(count, *shape) for shape in shapes)
    launch(
        _normal_equations, count, *near, estimator.alphas.contiguous(), penalties,
        gram, right, total, alphas, effective,
        RELATIVE=estimator.relative, PENALTIES=padded(penalties), **tile,
    )  # fmt: skip
    problem = ridge.Problem(gram, right, total, alphas, effective, False, True, estimator.inflation)
    return rows.backend.kernel("solve", ridge.solve)(problem)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b for each row. Triton would spread a batch's rows, not one product, over the warps."""
    if a.shape[0] == 1:
        left, right = a.reshape(a.shape[1], a.shape[2]), b.reshape(b.shape[1], b.shape[2])
        if a.shape[1] < 64:
            product = tl.dot(left, right, out_dtype=tl.float64)[None, :, :]
        else:  # for sm_100, Triton 3.6 and 3.7 would choose tensor cores that have no float64
            product = tl.dot(right.T, left.T, out_dtype=tl.float64).T[None, :, :]
    else:
        product = tl.dot(a, b, out_dtype=tl.float64)
    return product


@triton.jit
def _neighborhood(
    z: tl.tensor, observed: tl.tensor, weights: tl.tensor, neighbors: tl.tensor, donors: tl.tensor,
    row: tl.tensor, k: tl.tensor, MARGIN: tl.constexpr,
    width: tl.tensor, SIDE: tl.constexpr, K: tl.constexpr, GAPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """As `Neighborhood` and `LocalRidge._centre`, with the neighbour at the edge kept apart."""
    j, i = tl.arange(0, SIDE)[None, :], tl.arange(0, K)[None, :]
    seen = tl.load(observed + row * width + j, j < width, 1) != 0
    gap, used = list_gaps(seen, GAPS), seen & (j < width)
    own, w = tl.load(z + row * width + j, used, 0.0), tl.load(weights + row * width + j, used, 0.0)
    donor = tl.load(neighbors + row * (k + 1) + i, i < k, -1)
    last = tl.load(neighbors + row * (k + 1) + k)
    present, start = donor >= 0, tl.maximum(donor, 0)[:, :, None] * width
    differences = tl.load(donors + start + j[:, None, :], used[:, None, :], 0.0) - own[:, None, :]
    targets = tl.load(donors + start + gap[:, None, :], (gap < width)[:, None, :], 0.0)
    distances = tl.where(present, tl.sum(w[:, None, :] * differences * differences, 2), 0.0)
    beyond = tl.load(donors + tl.maximum(last, 0) * width + j, used, 0.0) - own
    farthest = tl.max(distances, 1, keep_dims=True)
    outermost = tl.maximum(farthest, tl.sum(w * beyond * beyond, 1, keep_dims=True))
    edge = tl.where(last >= 0, outermost * MARGIN, farthest * 2) + ROUNDING
    tent = tl.where(present, 1 - distances / edge, 0.0)
    shares = (tent / at_least(tl.sum(tent, 1, keep_dims=True), TINY))[:, :, None]
    number = tl.sum(present.to(tl.int32), 1, keep_dims=True) + (last >= 0).to(tl.int32)
    return gap, start, number, shares, differences, tl.sqrt(w)[:, None, :], targets


@triton.jit
def _mean(table: tl.tensor, shares: tl.tensor) -> tl.tensor:
    return tl.sum(table * shares, 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows", "k", "n_gaps", "penalties"])
def _normal_equations(
    z: tl.tensor, observed: tl.tensor, weights: tl.tensor, neighbors: tl.tensor, donors: tl.tensor,
    rows: tl.tensor, k: tl.tensor, n_gaps: tl.tensor, grid: tl.tensor, penalties: tl.tensor,
    gram: tl.tensor, right: tl.tensor, total: tl.tensor, alphas: tl.tensor, effective: tl.tensor,
    RELATIVE: tl.constexpr, PENALTIES: tl.constexpr, MARGIN: tl.constexpr,
    width: tl.tensor, SIDE: tl.constexpr, K: tl.constexpr, GAPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, j, m = own_rows(rows, ROWS), tl.arange(0, SIDE)[None, :], tl.arange(0, GAPS)[None, :]
    _gap, _start, _number, shares, differences, roots, targets = _neighborhood(
        z, observed, weights, neighbors, donors, row, k, MARGIN, width, SIDE, K, GAPS
    )
    count = 1 / at_least(tl.sum(shares * shares, 1), 1e-6)
    root = tl.sqrt(shares * count[:, :, None])
    design = (differences - _mean(differences, shares)) * roots * root
    targets = (targets - _mean(targets, shares)) * root
    line, inside, across = (row * width + j)[:, :, None], j < width, design.permute(0, 2, 1)
    square = inside[:, :, None] & inside[:, None, :]
    tl.store(gram + line * width + j[:, None, :], _product(across, design), square)
    oblong = inside[:, :, None] & (m < n_gaps)[:, None, :]
    tl.store(right + line * n_gaps + m[:, None, :], _product(across, targets), oblong)
    tl.store(total + row * n_gaps + m, tl.sum(targets * targets, 1), m < n_gaps)
    tl.store(effective + row, count)

    a = tl.arange(0, PENALTIES)[None, :]
    trace = tl.sum(tl.sum(design * design, 1), 1, keep_dims=True)
    trace, alpha = tl.where(trace > ROUNDING, trace, 1.0), tl.load(grid + a, a < penalties)
    alpha = trace * alpha if RELATIVE else tl.maximum(alpha, trace * LEAST_ALPHA)
    tl.store(alphas + row * penalties + a, alpha, a < penalties)


@triton.jit(do_not_specialize=["rows", "k", "n_gaps"])
def _vote(
    z: tl.tensor, observed: tl.tensor, weights: tl.tensor, neighbors: tl.tensor, donors: tl.tensor,
    rows: tl.tensor, k: tl.tensor, n_gaps: tl.tensor, solution: tl.tensor, alpha: tl.tensor,
    known: tl.tensor, relevance: tl.tensor, table: tl.tensor,
    SHARPNESS: tl.constexpr, PRIOR_VOTES: tl.constexpr, MARGIN: tl.constexpr,
    width: tl.tensor, SIDE: tl.constexpr, K: tl.constexpr, GAPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = own_rows(rows, ROWS)
    gap, start, number, shares, differences, roots, targets = _neighborhood(
        z, observed, weights, neighbors, donors, row, k, MARGIN, width, SIDE, K, GAPS
    )
    j, m = tl.arange(0, SIDE)[None, :, None], tl.arange(0, GAPS)[None, None, :]
    row, gap = row[:, :, None], gap[:, None, :]
    real = (gap < width) & (m < n_gaps)
    if relevance is not None:
        telling = tl.load(relevance + gap * width + j, (j < width) & real, 0.0)
        spans = _product(tl.abs(differences), tl.sqrt(telling))
    else:
        spans = tl.sum(tl.abs(differences), 2, keep_dims=True)
    spans /= _mean(spans, shares) + ROUNDING**0.5
    taper = tl.minimum(shares * number[:, :, None], 1.0)
    if known is not None:
        taper = taper * ((tl.load(known + start + gap, real, 0) != 0).to(tl.float64) + 1e-6)
    votes = taper * tl.exp(-tl.minimum(spans, 20.0) * SHARPNESS)
    turnout = tl.sum(votes, 1, keep_dims=True) + TINY
    cell = table + row * 5 * width + gap
    tl.store(cell + 2 * width, _mean(targets, votes) / turnout, real)

    slopes = tl.load(solution + (row * width + j) * n_gaps + m, (j < width) & real, 0.0)
    moved = targets - _product(differences * roots, slopes)  # to the row, along the fit
    prediction = _mean(moved, shares)
    residuals = moved - prediction
    variance = _mean(residuals * residuals, taper)
    tl.store(cell, prediction, real)
    tl.store(cell + width, prediction + _mean(residuals, votes) / (turnout + PRIOR_VOTES), real)
    tl.store(cell + 3 * width, variance / at_least(tl.sum(taper, 1, keep_dims=True), TINY), real)
    tl.store(cell + 4 * width, tl.load(alpha + row * n_gaps + m, real, 0.0), real)
