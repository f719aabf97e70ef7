"""The published method's three building blocks, as plain functions of tensors or arrays.

They neither standardize nor fit anything. They compute in float64, on the first argument's device,
and answer in its kind and dtype. `memory_limit` bounds the bytes used besides inputs and results.
"""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core.columnwise import extremes, quantiles
from ._core.linalg.ridge import GCV_GRID, ridge
from ._core.search.neighbors import least
from ._options import Options
from ._runtime import chunks
from ._tables.arrays import Table, read_array, refuse_infinity

__all__ = ["Neighbors", "Ridge", "masked_distances", "nearest_neighbors", "ridge_gcv"]

_CANCELLED = 1e-5  # a d² below this share of the squared norms has lost digits, and is recomputed
_TILE = 2**18  # pairs of rows at a time, which a CPU's cache can hold


class Neighbors(NamedTuple):
    """Each row's neighbours, nearest first; both (..., n_neighbors)."""

    distances: Any
    indices: Any


class Ridge(NamedTuple):
    """The `coefficients` (..., columns, targets) and the `alpha` (...) behind them."""

    coefficients: Any
    alpha: Any


def masked_distances(x: Any, reference: Any = None, *, memory_limit: int | None = None) -> Any:
    """d(a, b) = √ Σⱼ (aⱼ - bⱼ)², over the columns j where neither row is NaN.

    Rows with no column in common are infinitely far apart.

    Args:
        x: (..., columns).
        reference: (references, columns); x itself by default.

    Returns:
        (..., references).
    """
    table, others = _pair(x, reference)
    unit = _unit(table.x, others)
    out = table.x.new_empty(len(table.x), len(others))
    for rows, tile, squares in _tiles(table.x, others, unit, Options(memory_limit=memory_limit)):
        out[rows, tile] = _root(squares) * unit
    return table.rows(out)


def nearest_neighbors(
    x: Any, reference: Any = None, n_neighbors: int = 5, *, memory_limit: int | None = None
) -> Neighbors:
    """The reference rows nearest to each row of x, by `masked_distances`.

    Distances that are equal in single precision go to the lower index. Where too few rows share a
    column with a row, its last indices are -1 and their distances infinite.

    Args:
        x: (..., columns).
        reference: (references, columns). By default x itself, and no row is its own neighbour.
        n_neighbors: How many, capped at the rows there are.
    """
    if not isinstance(n_neighbors, Integral) or n_neighbors < 1:
        raise ValueError(f"n_neighbors={n_neighbors!r} is not valid; use a whole number from 1")
    options = Options(memory_limit=memory_limit)
    table, others = _pair(x, reference)
    k = max(0, min(n_neighbors, len(others) - (reference is None)))
    unit, device = _unit(table.x, others), others.device
    distances = table.x.new_empty(len(table.x), k)
    indices = torch.empty_like(distances, dtype=torch.long)
    for rows, tile, squares in _tiles(table.x, others, unit, options, kept=k):
        index = torch.arange(tile.start, tile.stop, device=device).expand_as(squares)
        if reference is None:
            own = torch.arange(rows.start, rows.stop, device=device)
            squares = squares.masked_fill(index == own[:, None], torch.inf)
        if tile.start == 0:
            best, found = squares.new_full((len(index), k), torch.inf), indices[rows].fill_(-1)
        squares, index = torch.cat([best, squares], 1), torch.cat([found, index], 1)
        chosen = least(squares.detach(), torch.arange(index.shape[1], device=device), k)
        best = squares.gather(1, chosen.clamp_min(0)).where(chosen >= 0, torch.inf)
        found = index.gather(1, chosen.clamp_min(0)).where(chosen >= 0, -1)
        if tile.stop == len(others):
            distances[rows], indices[rows] = _root(best) * unit, found
    return Neighbors(table.rows(distances), table.rows(indices))


def ridge_gcv(
    design: Any,
    targets: Any,
    alpha: str | float | Sequence[float] = "gcv",
    *,
    memory_limit: int | None = None,
) -> Ridge:
    """Z = (AᵀA + λI)⁻¹ AᵀB for a batch of problems, with no intercept.

    Each problem takes the λ with the least GCV(λ) = K ‖B - HB‖² / tr(I - H)², where K is the
    number of equations and H = A (AᵀA + λI)⁻¹ Aᵀ.

    Args:
        design: A; (..., equations, columns).
        targets: B; (..., equations, targets), or (..., equations) for a single target, whose
            coefficients are then (..., columns).
        alpha: A fixed λ, some to choose from, or "gcv" for 37 values from 1e-8 to 10 times tr AᵀA.
    """
    options = Options(alpha=alpha, memory_limit=memory_limit)
    left, right = read_array(design, name="design"), read_array(targets, name="targets")
    single = (*right.leading, right.x.shape[1]) == left.leading
    if not left.leading or not left.leading[-1] or not (single or right.leading == left.leading):
        raise ValueError(
            f"design has shape {(*left.leading, left.x.shape[1])} and targets has shape "
            f"{(*right.leading, right.x.shape[1])}; pass (..., equations, columns) and "
            "(..., equations, targets), with at least one equation"
        )
    k, width, count = left.leading[-1], left.x.shape[1], 1 if single else right.x.shape[1]
    a, b = left.x.reshape(-1, k, width), right.x.reshape(-1, k, count)
    relative = options.alpha == "gcv"
    grid = torch.logspace(*GCV_GRID, dtype=torch.float64) if relative else options.alpha
    alphas = torch.as_tensor(grid, dtype=torch.float64).flatten().to(a.device)

    n = min(k, width)
    size = 8 * (6 * k * (width + count) + 4 * n * n + len(alphas) * (3 * n + 8) * (n + count))
    step = max(1, chunks.memory_limit(options, a.device) // size)
    coefficients = a.new_empty(len(a), width, count)
    chosen = a.new_empty(len(a), dtype=torch.float64)
    for start in range(0, len(a), step):
        part = slice(start, start + step)
        coefficients[part], chosen[part] = _ridge(a[part], b[part], alphas, relative)
    coefficients = coefficients[..., 0] if single else coefficients
    batch = left._replace(leading=left.leading[:-1])
    return Ridge(batch.rows(coefficients), batch.rows(chosen[:, None])[..., 0])


def _ridge(a: Tensor, b: Tensor, alphas: Tensor, relative: bool) -> tuple[Tensor, Tensor]:
    """The core's ridge, in units where each problem's entries are at most 1."""
    a, b = a.to(alphas), b.to(alphas)
    across, up = (t.detach().abs().amax((1, 2), keepdim=True) for t in (a, b))
    if not (across.isfinite() & up.isfinite()).all():
        raise ValueError("design and targets must be finite; fill or drop their gaps first")
    across, up = across.where(across > 0, 1.0), up.where(up > 0, 1.0)
    alphas = alphas if relative else (alphas / across[:, 0].square()).clamp_max(1e100)
    count = a.new_full((len(a),), a.shape[1])
    slopes, alpha = ridge(a / across, b / up, None, alphas, count, relative=relative, soft=False)
    return slopes * (up / across), alpha[:, 0] * across.flatten().square()


def _pair(x: Any, reference: Any) -> tuple[Table, Tensor]:
    table = read_array(x)
    refuse_infinity(table.x)
    if reference is None:
        return table, table.x
    others = read_array(reference, name="reference").x
    refuse_infinity(others, "reference")
    if others.shape[1] != table.x.shape[1]:
        raise ValueError(
            f"x has {table.x.shape[1]} columns and reference has {others.shape[1]}; pass the same "
            "columns, in the last dimension"
        )
    return table, others.to(table.x.device)


def _unit(*tables: Tensor) -> float:
    """A power of two in which no squared difference overflows."""
    step = max(1, 2**15 // tables[0].shape[1])
    parts = (part for table in tables for part in table.detach().split(step) if len(part))
    largest = max((float(extremes(part).abs().max()) for part in parts), default=1.0)
    return math.ldexp(1.0, max(-1000, math.frexp(largest)[1] - 50))


def _tiles(
    x: Tensor, others: Tensor, unit: float, options: Options, kept: int = 0
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (rows, references, their d² in `unit`), leaving room for `kept` more pairs a row."""
    cells, width = chunks.memory_limit(options, x.device) // 128, x.shape[1]
    pairs = min(cells, _TILE) if x.is_cpu else cells
    height = max(1, min(len(x), math.isqrt(pairs) // 4, cells // (width + kept)))
    length = max(1, min(pairs // height, cells // width))
    for top in range(0, len(x), height):
        rows = slice(top, min(top + height, len(x)))
        for start in range(0, len(others), length):
            tile = slice(start, min(start + length, len(others)))
            yield rows, tile, _squares(x[rows].double() / unit, others[tile].double() / unit, cells)


def _squares(a: Tensor, b: Tensor, cells: int) -> Tensor:
    """Masked d² by matrix products, and by direct differences where those lose their digits."""
    centre = quantiles(b.detach(), 0.5, lower=True)[0].nan_to_num()
    (u, in_a), (v, in_b) = (((t - centre).nan_to_num(), (~t.isnan()).double()) for t in (a, b))
    norms = torch.cat([u * u, in_a], 1) @ torch.cat([in_b, v * v], 1).T
    squares = torch.addmm(norms, u, v.T, alpha=-2)
    for pairs in (squares < _CANCELLED * norms).nonzero().split(max(1, cells // a.shape[1])):
        i, j = pairs.T
        squares[i, j] = (a[i] - b[j]).nan_to_num().square().sum(1)
    return squares.masked_fill(in_a @ in_b.T == 0, torch.inf)


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient is 0, not infinite, at 0."""
    return squares.masked_fill(squares <= 0, 0.0).sqrt()
