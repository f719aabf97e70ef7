"""The search's first step: every distance on tensor cores, and two numbers kept from each bin.

The donors are dealt, layer by layer, into a few thousand bins. For each row and bin the scan keeps
the least distance, with its layer in the low bits, and the second least. Both stay in registers
until the last layer, so the inner loop neither writes nor reduces across threads.

d² = [w, -2wz] · [r², r] + Σwz², about the donors' centre. Each factor is scaled into float16's
range and split into a high and a low half, and three products give about float32's precision.
With Z = Σwz², the terms' sizes sum to at most 5(Z + d²), whence `relative_error`.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.linalg import ridge
from .tiles import at_least, launch, own_rows, padded

EMPTY = tl.constexpr(0x7F000000)  # the bits of a float32 above every distance
REACH = tl.constexpr(2.0**7)  # of a scaled donor; its square and a scaled row reach REACH²
UNDERFLOW = tl.constexpr(2.0**-24)  # float16's least step
ROUNDING = tl.constexpr(ridge.ROUNDING)
PACKED_CELLS = 1024  # for each program that packs


class Tile(NamedTuple):
    rows: int
    bins: int
    warps: int
    stages: int
    registers: int  # for each thread on sm_90; at 128, one program adds while another multiplies


# By padded width. Each fits the 99 KiB of shared memory that the smallest GPUs have.
TILES = {
    8: Tile(128, 64, 8, 3, 128),
    16: Tile(128, 64, 8, 3, 128),
    32: Tile(128, 64, 8, 3, 128),
    64: Tile(128, 32, 8, 2, 255),
    128: Tile(64, 16, 4, 2, 255),
}


class Packed(NamedTuple):
    """Donors or rows, as the tensor cores take them."""

    halves: Tensor  # (count, 2, 2 · padded width) float16: high, then low
    flags: Tensor  # (count, words) int32: a donor qualifies if it shares a bit with the row


class Frame(NamedTuple):
    """Where the donors lie; each is (features,)."""

    centre: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def of(donors: Tensor) -> "Frame":
        return Frame(donors[:: len(donors) // 256 + 1].mean(0), *donors.aminmax(dim=0))


def relative_error(width: int) -> float:
    """A scanned distance is within relative_error · (Z + d²) of the true one, underflow aside.

    Tensor cores truncate as they add. This allows one float32 step of the whole sum for each of
    the 2 · width terms, half as much again for partial sums, and 16 for the split into halves.
    """
    return 5 * (3 * width + 16) * 2.0**-23


def pack_donors(donors: Tensor, known: Tensor | None, frame: Frame, bins: int) -> Packed:
    """[r², r] for each slot, where slot = layer · bins + bin. No row qualifies an unused slot."""
    count, width = donors.shape
    side, slots = padded(width, 8), triton.cdiv(count, bins) * bins
    packed, block = _allocate(slots, side, donors.device), PACKED_CELLS // side
    launch(
        _pack_donors, slots, donors, known, *frame, *packed,
        slots, count, bins, width=width, SIDE=side, ROWS=block,
    )  # fmt: skip
    return packed


def pack_rows(
    z: Tensor, weights: Tensor, wanted: Tensor | None, frame: Frame
) -> tuple[Packed, Tensor]:
    """[w, -2wz], and (rows, 2): Z plus the slack, and the slack, all in a unit of the row's own.

    The slack bounds the part of the error that does not grow with d². Added in, it makes the
    scanned distance positive, so that its bits sort as it does.
    """
    count, width = z.shape
    side = padded(width, 8)
    packed, block = _allocate(count, side, z.device), PACKED_CELLS // side
    shifts = z.new_empty(count, 2, dtype=torch.float32)
    launch(
        _pack_rows, count, z, weights, wanted, *frame, *packed, shifts, count,
        relative_error(width), width=width, SIDE=side, ROWS=block,
    )  # fmt: skip
    return packed, shifts


def scan(rows: Packed, shifts: Tensor, donors: Packed, bins: int, layer_mask: int) -> Tensor:
    """(rows, 3, bins) int32: the least and second least distance, and room for a queue."""
    count, side = len(shifts), rows.halves.shape[2] // 2
    tile = TILES[side]
    registers = tile.registers if _is_hopper(shifts.device) else 255
    minima = shifts.new_empty(count, 3, bins, dtype=torch.int32)
    # Programs that run together differ in their rows, and so share their donors in the cache.
    launch(
        _scan, count, *rows, shifts, *donors, minima, count, bins, len(donors.flags) // bins,
        layer_mask, SIDE=side, ROWS=tile.rows, BINS=tile.bins, across=bins // tile.bins,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers,
    )  # fmt: skip
    return minima


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    """Whether the tensor cores read shared memory. Elsewhere their operands take registers too."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _allocate(count: int, side: int, device: torch.device) -> Packed:
    return Packed(
        torch.empty(count, 2, 2 * side, dtype=torch.float16, device=device),
        torch.empty(count, triton.cdiv(side, 32), dtype=torch.int32, device=device),
    )


@triton.jit
def donor_in(slot: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Each layer is rotated, so that a periodic table's like rows do not share a bin."""
    place = slot & (bins - 1)
    return slot - place + ((place + slot // bins * 157) & (bins - 1))


@triton.jit
def qualifies(
    row_flags: tl.tensor, row: tl.tensor, flags: tl.tensor, slot: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    WORDS: tl.constexpr = (SIDE + 31) // 32
    shared = tl.load(row_flags + row * WORDS) & tl.load(flags + slot * WORDS)
    for word in tl.static_range(1, WORDS):
        shared |= tl.load(row_flags + row * WORDS + word) & tl.load(flags + slot * WORDS + word)
    return shared != 0


@triton.jit
def _load_frame(
    centre: tl.tensor, low: tl.tensor, high: tl.tensor, j: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    middle = tl.load(centre + j, j < width, 0.0)
    below, above = tl.load(low + j, j < width, 0.0), tl.load(high + j, j < width, 0.0)
    return middle, tl.maximum(above - middle, middle - below) / REACH


@triton.jit
def _store_halves(high: tl.tensor, value: tl.tensor, SIDE: tl.constexpr) -> None:
    single = value.to(tl.float32)
    half = single.to(tl.float16)
    tl.store(high, half)
    tl.store(high + 2 * SIDE, (single - half.to(tl.float32)).to(tl.float16))


@triton.jit
def _store_flags(flags: tl.tensor, row: tl.tensor, on: tl.tensor, SIDE: tl.constexpr) -> None:
    WORDS: tl.constexpr = (SIDE + 31) // 32
    j = tl.arange(0, SIDE)[None, :]
    for word in tl.static_range(WORDS):
        bits = (on & (j // 32 == word)).to(tl.int32) << (j % 32)
        tl.store(flags + row * WORDS + word, tl.sum(bits, 1, keep_dims=True))


@triton.jit(do_not_specialize=["slots", "count", "bins"])
def _pack_donors(
    donors: tl.tensor, known: tl.tensor, centre: tl.tensor, low: tl.tensor, high: tl.tensor,
    halves: tl.tensor, flags: tl.tensor, slots: tl.tensor, count: tl.tensor, bins: tl.tensor,
    width: tl.tensor, SIDE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    slot, j = own_rows(slots, ROWS), tl.arange(0, SIDE)[None, :]
    donor = donor_in(slot, bins)
    real = (donor < count) & (j < width)
    middle, step = _load_frame(centre, low, high, j, width)
    r = tl.load(donors + donor * width + j, real, 0.0)
    r = tl.where(real, r - middle, 0.0) * (1 / at_least(step, 1e-150))
    _store_halves(halves + slot * 4 * SIDE + j, r * r, SIDE)
    _store_halves(halves + slot * 4 * SIDE + SIDE + j, r, SIDE)
    if known is not None:
        real &= tl.load(known + donor * width + j, real, 0) != 0
    _store_flags(flags, slot, real, SIDE)


@triton.jit(do_not_specialize=["rows"])
def _pack_rows(
    z: tl.tensor, weights: tl.tensor, wanted: tl.tensor,
    centre: tl.tensor, low: tl.tensor, high: tl.tensor,
    halves: tl.tensor, flags: tl.tensor, shifts: tl.tensor, rows: tl.tensor,
    relative_error: tl.tensor, width: tl.tensor, SIDE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, j = own_rows(rows, ROWS), tl.arange(0, SIDE)[None, :]
    real = (row < rows) & (j < width)
    middle, step = _load_frame(centre, low, high, j, width)
    w = tl.load(weights + row * width + j, real, 0.0)
    centred = tl.load(z + row * width + j, real, 0.0) - middle
    square, linear = w * step * step, -2 * w * centred * step
    norm = tl.sum(w * centred * centred, 1, keep_dims=True)
    largest = tl.max(tl.maximum(square, tl.abs(linear)), 1, keep_dims=True)
    scale = 1 / at_least(tl.maximum(largest / (REACH * REACH), norm * 2.0**-60), 2.0**-160)
    _store_halves(halves + row * 4 * SIDE + j, square * scale, SIDE)
    _store_halves(halves + row * 4 * SIDE + SIDE + j, linear * scale, SIDE)

    # Rounding; underflow in either factor; and distances that count as 0, which all tie.
    sizes = tl.sum(square + tl.abs(linear), 1, keep_dims=True)
    slack = (relative_error * norm + sizes * UNDERFLOW + 2 * ROUNDING) * scale
    slack += width * (UNDERFLOW * REACH * (REACH + 1))
    tl.store(shifts + 2 * row, (norm * scale + slack).to(tl.float32))
    tl.store(shifts + 2 * row + 1, slack.to(tl.float32))
    if wanted is not None:
        real &= tl.load(wanted + row * width + j, real, 0) != 0
    _store_flags(flags, row, real, SIDE)


@triton.jit(do_not_specialize=["rows", "layers", "layer_mask"])
def _scan(
    row_halves: tl.tensor, row_flags: tl.tensor, shifts: tl.tensor,
    halves: tl.tensor, flags: tl.tensor, minima: tl.tensor,
    rows: tl.tensor, bins: tl.tensor, layers: tl.tensor, layer_mask: tl.tensor,
    SIDE: tl.constexpr, ROWS: tl.constexpr, BINS: tl.constexpr,
) -> None:  # fmt: skip
    row, j = own_rows(rows, ROWS), tl.arange(0, 2 * SIDE)
    place = (tl.program_id(1) * BINS + tl.arange(0, BINS))[None, :]
    row_high = tl.load(row_halves + row * 4 * SIDE + j[None, :])
    row_low = tl.load(row_halves + row * 4 * SIDE + 2 * SIDE + j[None, :])
    shift = tl.load(shifts + 2 * row)
    least = tl.full((ROWS, BINS), EMPTY, tl.int32)
    second = tl.full((ROWS, BINS), EMPTY, tl.int32)
    for layer in range(layers):
        slot = (layer * bins + place).to(tl.int64)
        high = tl.load(halves + slot * 4 * SIDE + j[:, None])
        low = tl.load(halves + slot * 4 * SIDE + 2 * SIDE + j[:, None])
        small = tl.dot(row_high, low, tl.dot(row_low, high))  # first, or they would be truncated
        distance = tl.dot(row_high, high, small) + shift
        key = distance.to(tl.int32, bitcast=True) & ~layer_mask | layer
        key = tl.where(qualifies(row_flags, row, flags, slot, SIDE), key, EMPTY)
        second = tl.minimum(second, tl.maximum(least, key))
        least = tl.minimum(least, key)
    tl.store(minima + row * 3 * bins + place, least)
    tl.store(minima + row * 3 * bins + bins + place, second)
