"""What the Triton kernels share: tile sizes, and indexing for tables that lie in registers.

Every kernel has rows as its first dimension. Tile sizes are constants, in capitals, and the table's
own sizes are arguments, so that tables of similar width share one compiled kernel.

Write `x * CONSTANT`, never `CONSTANT * x`, which the interpreter takes for a constant.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .waiting import announced

# The rows for each program of a kernel that treats rows one by one. The interpreter pays for
# every operation, whatever its size, so it takes many at once.
ROWS = 64 if triton.knobs.runtime.interpret else 1


def launch(kernel: Any, rows: int, *arguments: Any, across: int = 1, **settings: Any) -> None:
    """Run `across` programs for every ROWS of the `rows`."""
    settings = {"ROWS": ROWS, "enable_fp_fusion": True, "maxnreg": 255} | settings
    device = arguments[0].device  # Triton launches on the current one, wherever the tensors are
    variant = kernel.__name__, device, *settings.values(), *(each is None for each in arguments)
    with torch.cuda.device(device if device.type == "cuda" else -1), announced(variant):
        kernel[-(-rows // settings["ROWS"]), across](*arguments, **settings)


def padded(size: int, least: int = 16) -> int:
    """The side of a tile that holds `size` elements."""
    return max(least, 1 << (size - 1).bit_length())


@triton.jit
def own_rows(rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows, in 64 bits; (ROWS, 1). Past the end, the last row is done again."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, rows - 1)[:, None]


@triton.jit
def at_least(x: tl.tensor, least: tl.constexpr) -> tl.tensor:
    """`tl.maximum` would round the constant to float32."""
    return tl.where(x > least, x, least)


@triton.jit
def pick(table: tl.tensor, i: tl.tensor) -> tl.tensor:
    """table[:, i], for a table in registers; (rows, n, m) -> (rows, m)."""
    return tl.sum(tl.where(tl.arange(0, table.shape[1])[None, :, None] == i, table, 0.0), 1)


@triton.jit
def entry(vector: tl.tensor, i: tl.tensor) -> tl.tensor:
    """vector[:, i], likewise; (rows, n) -> (rows, 1)."""
    chosen = tl.arange(0, vector.shape[1])[None, :] == i
    return tl.sum(tl.where(chosen, vector, 0.0), 1, keep_dims=True)


@triton.jit
def list_gaps(observed: tl.tensor, GAPS: tl.constexpr) -> tl.tensor:
    """Each row's unobserved features in order, then the tile's width; (rows, GAPS)."""
    passed = tl.cumsum((~observed).to(tl.int32), 1)
    return tl.sum((passed[:, :, None] <= tl.arange(0, GAPS)[None, None, :]).to(tl.int32), 1)
