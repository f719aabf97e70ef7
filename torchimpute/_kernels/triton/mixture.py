"""`Components.estimate` in three launches: choose the candidates, condition each, and average."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._estimators.mixture.components import Components
from .tiles import entry, launch, list_gaps, own_rows, padded, pick

WIDEST = 64
CANDIDATES = tl.constexpr(8)


def estimate(
    components: Components, z: Tensor, observed: Tensor, n_gaps: int, detailed: bool
) -> tuple[Tensor, Tensor | None]:
    own, (rows, width), count = components, z.shape, len(components)
    if width > WIDEST or z.requires_grad:
        return own.estimate(z, observed, n_gaps, detailed)
    z, observed, each = z.contiguous(), observed.contiguous(), min(count, own.candidates)
    chosen, priors = z.new_empty(rows, each, dtype=torch.int32), z.new_empty(rows, each)
    launch(
        _choose, rows, z, observed, own.centre.contiguous(), own.diagonals.contiguous(),
        own.sizes.contiguous(), chosen, priors, rows, width, count,
        COUNT=512 if count <= 512 else padded(count), num_warps=1,
    )  # fmt: skip
    cells, odds, gaps = z.new_empty(rows * each, 3, width), z.new_empty(rows * each), padded(n_gaps)
    tables = (t.contiguous() for t in (own.centre, own.means, own.precisions, own.log_heights))
    launch(
        _condition, rows * each, z, observed, chosen, *tables, cells, odds, rows * each, width,
        each, own.freedom, own.reach, SIDE=padded(width), GAPS=gaps,
        num_warps=8 if width > 32 else padded(width) // 16,  # with fewer, Triton 3.6 spills
    )  # fmt: skip
    found = z.new_empty(rows, 4, width)
    launch(
        _average, rows, cells, odds, priors, observed, own.centre.contiguous(), found, rows, width,
        each, own.temperature, own.soft_temperature, own.far_share,
        SIDE=padded(width), num_warps=1,
    )  # fmt: skip
    return found[:, : 3 if count > 1 else 1], found[:, 3] if detailed else None


@triton.jit(do_not_specialize=["rows", "width", "count"])
def _choose(
    z: tl.tensor, observed: tl.tensor, centre: tl.tensor, diagonals: tl.tensor, sizes: tl.tensor,
    chosen: tl.tensor, priors: tl.tensor, rows: tl.tensor, width: tl.tensor, count: tl.tensor,
    COUNT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, m, t = (
        own_rows(rows, ROWS),
        tl.arange(0, COUNT)[None, :],
        tl.arange(0, CANDIDATES)[None, :],
    )
    places = tl.zeros((ROWS, CANDIDATES), tl.int32) + t
    tapers = tl.full((ROWS, CANDIDATES), 1, tl.float64)
    if count > CANDIDATES:
        distances = tl.zeros((ROWS, COUNT), tl.float64)
        for j in range(width):
            value = tl.load(z + row * width + j) - tl.load(centre + j)
            terms = diagonals + j * count + m
            term = tl.load(terms, m < count, 0.0) * value
            term = (term + tl.load(terms + width * count, m < count, 0.0)) * value
            term += tl.load(terms + width * count * 2, m < count, 0.0)
            distances += tl.where(tl.load(observed + row * width + j) != 0, term, 0.0)
        distances = tl.where((m > 0) & (m < count), distances, float("inf"))
        least = tl.zeros((ROWS, CANDIDATES), tl.float64)
        for i in range(1, CANDIDATES):
            nearest = tl.min(distances, 1, keep_dims=True)
            place = tl.min(tl.where(distances == nearest, m, count - 1), 1, keep_dims=True)
            places, least = tl.where(t == i, place, places), tl.where(t == i, nearest, least)
            distances = tl.where(m == place, float("inf"), distances)
        room = tl.min(distances, 1, keep_dims=True) - least
        tapers = tl.where((t > 0) & (room < 1), room + 1e-12, tapers)
    each = tl.minimum(count, CANDIDATES)
    tl.store(chosen + row * each + t, places, t < each)
    tl.store(priors + row * each + t, tapers * tl.load(sizes + places, t < each, 0.0), t < each)


@triton.jit(do_not_specialize=["pairs", "width", "each"])
def _condition(
    z: tl.tensor, observed: tl.tensor, chosen: tl.tensor, centre: tl.tensor, means: tl.tensor,
    precisions: tl.tensor, log_heights: tl.tensor, cells: tl.tensor, odds: tl.tensor,
    pairs: tl.tensor, width: tl.tensor, each: tl.tensor, freedom: tl.tensor, reach: tl.tensor,
    SIDE: tl.constexpr, GAPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """For a row and a candidate: each gap's fill, the share of it kept, its variance; the odds."""
    pair, j, g = own_rows(pairs, ROWS), tl.arange(0, SIDE)[None, :], tl.arange(0, GAPS)[None, :]
    row, m = pair // each, tl.load(chosen + pair).to(tl.int64)
    seen = tl.load(observed + row * width + j, j < width, 1) != 0
    gap, used = list_gaps(seen, GAPS), seen & (j < width)
    real, mean = gap < width, means + m * width
    r = tl.load(z + row * width + j, used, 0.0) - tl.load(centre + j, used, 0.0)
    r -= tl.load(mean + j, used, 0.0)
    lines = (precisions + m * width * width)[:, :, None] + j[:, :, None] * width
    products = tl.load(lines + j[:, None, :], used[:, :, None] & used[:, None, :], 0.0)
    distance = tl.sum(tl.sum(products * r[:, :, None], 1) * r, 1, keep_dims=True)
    links = tl.load(lines + gap[:, None, :], used[:, :, None] & real[:, None, :], 0.0)
    pull = tl.sum(links * r[:, :, None], 1)
    block = (precisions + m * width * width)[:, :, None] + gap[:, :, None] * width + gap[:, None, :]
    block = tl.load(block, real[:, :, None] & real[:, None, :], 0.0)
    diagonal = g[:, :, None] == g[:, None, :]
    block = tl.where(diagonal & ~real[:, None, :], 1.0, block)

    # Sweeping every pivot turns `block` into -P_gg⁻¹, and `pull` into P_gg⁻¹ pull.
    log_determinant = tl.zeros((ROWS, 1), tl.float64)
    for i in range(tl.max(tl.sum(real.to(tl.int32), 1))):
        line = pick(block, i)
        pivot, own = entry(line, i), entry(pull, i)
        scaled = tl.where(g == i, -1.0, line) / pivot
        block = tl.where(
            g[:, :, None] == i,
            scaled[:, None, :],
            tl.where(
                g[:, None, :] == i,
                scaled[:, :, None],
                block - line[:, :, None] * scaled[:, None, :],
            ),
        )
        pull = tl.where(g == i, own / pivot, pull - own * scaled)
        distance, log_determinant = distance - own * own / pivot, log_determinant + tl.log(pivot)

    distance = tl.where(distance > 0, distance, 0.0) + freedom
    total = tl.sum(used.to(tl.float64), 1, keep_dims=True) + freedom
    spread = distance / total
    kept = tl.where(spread > reach, tl.sqrt(reach / spread), 1.0)
    level = tl.load(mean + gap, real, 0.0) + tl.load(centre + gap, real, 0.0)
    out = cells + pair * width * 3 + gap
    tl.store(out, level - pull, real)
    tl.store(out + width, kept + tl.zeros((ROWS, GAPS), tl.float64), real)
    tl.store(out + width * 2, -tl.sum(tl.where(diagonal, block, 0.0), 1) * spread, real)
    tl.store(
        odds + pair, tl.load(log_heights + m) - (log_determinant + total * tl.log(distance)) / 2
    )


@triton.jit(do_not_specialize=["rows", "width", "each"])
def _average(
    cells: tl.tensor, odds: tl.tensor, priors: tl.tensor, observed: tl.tensor, centre: tl.tensor,
    found: tl.tensor, rows: tl.tensor, width: tl.tensor, each: tl.tensor, temperature: tl.tensor,
    soft_temperature: tl.tensor, far_share: tl.tensor, SIDE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, j, t = own_rows(rows, ROWS), tl.arange(0, SIDE)[None, :], tl.arange(0, CANDIDATES)[None, :]
    gap, pair = tl.load(observed + row * width + j, j < width, 1) == 0, row * each + t
    log_odds = tl.load(odds + pair, t < each, float("-inf"))
    log_odds -= tl.max(log_odds, 1, keep_dims=True)
    tapers = tl.load(priors + pair, t < each, 0.0)
    sharp, soft = (
        tapers * tl.exp(log_odds / temperature),
        tapers * tl.exp(log_odds / soft_temperature),
    )
    sharp = (sharp / tl.sum(sharp, 1, keep_dims=True))[:, :, None]
    soft = (soft / tl.sum(soft, 1, keep_dims=True))[:, :, None]
    own, wanted = (
        cells + pair[:, :, None] * width * 3 + j[:, None, :],
        (t < each)[:, :, None] & gap[:, None, :],
    )
    first = tl.load(cells + row * each * width * 3 + j, gap, 0.0)
    middle = tl.load(centre + j, j < width, 0.0)
    cautious = (middle + far_share * (first - middle))[:, None, :]
    fills = cautious + tl.load(own + width, wanted, 0.0) * (tl.load(own, wanted, 0.0) - cautious)
    mean = tl.sum(fills * sharp, 1)
    apart = fills - mean[:, None, :]
    variance = tl.sum((tl.load(own + width * 2, wanted, 0.0) + apart * apart) * sharp, 1)
    out = found + row * width * 4 + j
    tl.store(out, first, j < width)
    tl.store(out + width, tl.sum(fills * soft, 1), j < width)
    tl.store(out + width * 2, mean, j < width)
    tl.store(out + width * 3, variance, j < width)
