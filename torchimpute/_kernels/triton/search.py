"""`neighbors.Search` in Triton, with the same answer on every input.

The scan leaves the two least distances in each bin, with a bound on their error. The k-th least of
the bins' minima, widened by that bound, is a limit that every true neighbour is under. A bin with
one distance under the limit offers that donor, and a bin with more offers all its donors. These
are measured by direct differences in float64. So ties, duplicates and cancellation cost time, at
worst a row's exhaustive search, and never change the answer or need a word from the host.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.search import neighbors
from . import scan
from .scan import EMPTY, ROUNDING, Frame, donor_in, qualifies
from .tiles import launch, own_rows, padded

MOST_NEIGHBORS = 256
MOST_LAYERS = 2**10  # a layer's number takes the low bits of a distance
MEASURED_CELLS = 512  # at once, by each warp
VACANT = tl.constexpr(neighbors.INFINITE << 32)  # the least key that is no donor's
SPENT = tl.constexpr(2**63 - 1)


class Slab(NamedTuple):
    """As many donors as one scan can take, packed for it."""

    first: int
    donors: Tensor
    frame: Frame
    packed: scan.Packed


def prepare(donors: Tensor, known: Tensor | None, k: int) -> "Search | neighbors.Search":
    covered = padded(donors.shape[1], 8) in scan.TILES and k <= MOST_NEIGHBORS
    return (Search if covered else neighbors.Search)(donors, known, k)


class Search:
    def __init__(self, donors: Tensor, known: Tensor | None, k: int) -> None:
        self.k, self.bins, self.complete = k, count_bins(len(donors), k), known is None
        self.slabs, size = [], MOST_LAYERS * self.bins
        for first in range(0, len(donors), size):
            part = donors[first : first + size].contiguous()
            flags = None if known is None else known[first : first + size].contiguous()
            frame = Frame.of(part)
            packed = scan.pack_donors(part, flags, frame, self.bins)
            self.slabs.append(Slab(first, part, frame, packed))

    def __call__(self, z: Tensor, weights: Tensor, wanted: Tensor, memory: int) -> Tensor:
        k, bins = self.k, self.bins
        step = max(1, memory // (12 * bins + 8 * padded(z.shape[1], 8) + 16 + 48 * k))
        z, weights, wanted = (table.contiguous() for table in (z, weights, wanted))
        keys = z.new_empty(len(z), k, dtype=torch.long)
        for first, donors, frame, packed in self.slabs:
            for start in range(0, len(z), step):
                rows = slice(start, start + step)
                wish = None if self.complete else wanted[rows]
                found = _nearest(z[rows], weights[rows], wish, donors, packed, frame, bins, k)
                if first:
                    found = torch.cat([keys[rows], found + first], 1)
                keys[rows] = found.topk(k, largest=False).values
        return neighbors.indices(keys)


def count_bins(donors: int, k: int) -> int:
    """Balance the bins' own bytes against the k² / (2 · bins) bins that hold two neighbours."""
    return max(_fold(k), 2 ** round(math.log2(8 * k * k * donors) / 3))


def _fold(k: int) -> int:
    """The limit comes from the bins merged into this many, which is barely looser."""
    return padded(3 * k, 128)


def _nearest(
    z: Tensor,
    weights: Tensor,
    wanted: Tensor | None,
    donors: Tensor,
    packed: scan.Packed,
    frame: Frame,
    bins: int,
    k: int,
) -> Tensor:
    """The k least (float32 distance, index) keys, in any order."""
    count, width = z.shape
    side, layers = padded(width, 8), len(packed.flags) // bins
    layer_mask = padded(layers, 1) - 1
    rows, shifts = scan.pack_rows(z, weights, wanted, frame)
    minima = scan.scan(rows, shifts, packed, bins, layer_mask)
    keys, warps = z.new_empty(count, k, dtype=torch.long), max(1, padded(k) // 128)
    margin = 1 + 4 * (scan.relative_error(width) + layer_mask * 2.0**-23)
    launch(
        _select, count, z, weights, rows.flags, shifts, donors, packed.flags, minima, keys,
        count, k, bins, layers, layer_mask, margin,
        width=width, SIDE=side, KEPT=padded(k, 32), FOLD=_fold(k),
        BLOCK=min(16, warps * MEASURED_CELLS // side), num_warps=warps,
    )  # fmt: skip
    return keys


@triton.jit
def _kth_least(
    least: tl.tensor, k: tl.tensor, bins: tl.tensor, FOLD: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """A scanned distance that k donors do not exceed, found bit by bit."""
    folded = tl.full((ROWS, FOLD), EMPTY, tl.int32)
    for start in range(0, bins, FOLD):
        folded = tl.minimum(folded, tl.load(least + start + tl.arange(0, FOLD)[None, :]))
    kth = tl.zeros((ROWS, 1), tl.int32)
    for bit in range(31):
        trial = kth | (0x40000000 >> bit)
        kth = tl.where(tl.sum((folded < trial).to(tl.int32), 1, keep_dims=True) < k, trial, kth)
    return kth.to(tl.float32, bitcast=True)


@triton.jit
def _enqueue(
    least: tl.tensor, limit: tl.tensor, bins: tl.tensor, layer_mask: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Queue the lone candidates' slots from the front and the crowded bins from the back."""
    queue = least + 2 * bins
    lone, crowded = tl.zeros((ROWS, 1), tl.int32), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, bins, 128):
        place = start + tl.arange(0, 128)[None, :]
        key = tl.load(least + place)
        many = tl.load(least + bins + place) <= limit
        one = (key <= limit) & ~many
        slot = (key & layer_mask) * bins + place
        tl.store(queue + lone + tl.cumsum(one.to(tl.int32), 1) - 1, slot, one)
        tl.store(queue + bins - crowded - tl.cumsum(many.to(tl.int32), 1), place, many)
        lone += tl.sum(one.to(tl.int32), 1, keep_dims=True)
        crowded += tl.sum(many.to(tl.int32), 1, keep_dims=True)
    tl.debug_barrier()  # other threads read the queue
    return lone, crowded


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _admit(best: tl.tensor, worst: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Let each of `keys` that is better replace the worst of the `best`."""
    key = tl.min(keys, 1, keep_dims=True)
    while _any(key < worst):
        best = tl.where(best == worst, tl.minimum(key, worst), best)
        keys = tl.where(keys == key, SPENT, keys)
        key, worst = tl.min(keys, 1, keep_dims=True), tl.max(best, 2, keep_dims=True)
    return best, worst


@triton.jit(do_not_specialize=["rows", "k", "layers", "layer_mask"])
def _select(
    z: tl.tensor, weights: tl.tensor, row_flags: tl.tensor, shifts: tl.tensor,
    donors: tl.tensor, flags: tl.tensor, minima: tl.tensor, found: tl.tensor,
    rows: tl.tensor, k: tl.tensor, bins: tl.tensor, layers: tl.tensor, layer_mask: tl.tensor,
    margin: tl.tensor, width: tl.tensor, SIDE: tl.constexpr, KEPT: tl.constexpr,
    FOLD: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = own_rows(rows, ROWS)
    least = minima + row * 3 * bins
    limit = (_kth_least(least, k, bins, FOLD, ROWS) + 2 * tl.load(shifts + 2 * row + 1)) * margin
    limit = tl.minimum(limit.to(tl.int32, bitcast=True), EMPTY - 1)
    lone, crowded = _enqueue(least, limit, bins, layer_mask, ROWS)

    # Candidates lie along the second dimension, and features and the best along the third. On one
    # dimension with the candidates, the best would be copied into every thread.
    row, least = row[:, :, None], least[:, :, None]
    lone, crowded = lone[:, :, None], crowded[:, :, None]
    j, rank = tl.arange(0, SIDE)[None, None, :], tl.arange(0, KEPT)[None, None, :]
    own = tl.load(z + row * width + j, j < width, 0.0)
    w = tl.load(weights + row * width + j, j < width, 0.0)
    best = tl.where(rank < k, tl.full((ROWS, 1, KEPT), VACANT, tl.int64) + rank, -1)
    worst = tl.max(best, 2, keep_dims=True)

    # The lone candidates come first, and then the crowded bins, a layer at a time.
    total, across = lone + crowded * layers, tl.maximum(crowded, 1)
    done = 0
    # At distance 0 a key is an index, so k copies of the row end the search early.
    while _any((done < total) & (worst >= tl.maximum(done - lone, 0) // across * bins)):
        turn = done + tl.arange(0, BLOCK)[None, :, None]
        later = tl.maximum(turn - lone, 0)
        entry = tl.where(turn < lone, turn, bins - 1 - later % across)
        slot = tl.load(least + 2 * bins + entry, turn < total, 0)
        slot = tl.where(turn < total, slot + later // across * bins, 0)
        valid = (turn < total) & qualifies(row_flags, row, flags, slot, SIDE)
        donor = donor_in(slot, bins).to(tl.int64)
        r = tl.load(donors + donor * width + j, valid & (j < width), 0.0)
        distance = tl.sum(w * ((r - own) * (r - own)), 2, keep_dims=True)
        distance = tl.where(distance > ROUNDING, distance, 0.0).to(tl.float32)
        keys = distance.to(tl.int32, bitcast=True).to(tl.int64) << 32 | donor
        best, worst = _admit(best, worst, tl.where(valid & (keys < VACANT), keys, SPENT))
        done += BLOCK
    tl.store(found + row * k + rank, best, rank < k)
