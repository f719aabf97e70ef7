"""`gaussian.condition` in one launch, by Gauss-Jordan elimination in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.linalg import gaussian
from .tiles import entry, launch, list_gaps, own_rows, padded, pick

WIDEST = 64


def condition(
    z: Tensor, observed: Tensor, mean: Tensor, precision: Tensor, n_gaps: int, spread: bool
) -> tuple[Tensor, Tensor]:
    """z with conditional means at its gaps. Torch has the covariances and the gradients."""
    rows, width = z.shape
    if spread or width > WIDEST or z.requires_grad:
        return gaussian.condition(z, observed, mean, precision, n_gaps, spread)
    filled, gaps = z.clone(memory_format=torch.contiguous_format), padded(n_gaps)
    launch(
        _condition, rows, filled, observed.contiguous(), mean.contiguous(), precision.contiguous(),
        rows, width=width, SIDE=padded(width), GAPS=gaps, num_warps=gaps // 8,
    )  # fmt: skip
    return filled, z.new_empty(0)


@triton.jit(do_not_specialize=["rows"])
def _condition(
    z: tl.tensor, observed: tl.tensor, mean: tl.tensor, precision: tl.tensor, rows: tl.tensor,
    width: tl.tensor, SIDE: tl.constexpr, GAPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, j, m = own_rows(rows, ROWS), tl.arange(0, SIDE)[None, :], tl.arange(0, GAPS)[None, :]
    seen = tl.load(observed + row * width + j, j < width, 1) != 0
    gap, used = list_gaps(seen, GAPS), seen & (j < width)
    real = gap < width
    centred = tl.load(z + row * width + j, used, 0.0) - tl.load(mean + j, used, 0.0)
    column = precision + gap[:, None, :]
    links = tl.load(column + j[:, :, None] * width, used[:, :, None] & real[:, None, :], 0.0)
    pull = tl.sum(links * centred[:, :, None], 1)
    block = tl.load(column + gap[:, :, None] * width, real[:, :, None] & real[:, None, :], 0.0)
    block = tl.where((m[:, :, None] == m[:, None, :]) & ~real[:, None, :], 1.0, block)

    # `block` holds Pₘₘ's columns along its middle dimension, where `pick` is cheap.
    for i in range(tl.max(tl.sum(real.to(tl.int32), 1))):
        pivots = pick(block, i)
        line = tl.sum(tl.where(m[:, None, :] == i, block, 0.0), 2, keep_dims=True)
        scaled = 1 / entry(pivots, i)
        factors = pivots * scaled
        block = tl.where(
            m[:, None, :] == i, line * scaled[:, :, None], block - line * factors[:, None, :]
        )
        pull = tl.where(m == i, pull * scaled, pull - entry(pull, i) * factors)
    tl.store(z + row * width + gap, tl.load(mean + gap, real, 0.0) - pull, real)
