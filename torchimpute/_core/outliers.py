"""Wild cells: so far from all the others that they are kept, but are no evidence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .seeded import some_rows

WILD = 30  # central ranges outside the column's central range
FENCE_ROWS = 4096


def no_fences(x: Tensor) -> Tensor:
    """Limits that every value is inside; (2, columns)."""
    return x.new_tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, x.shape[1])


def find_fences(x: Tensor, categorical: Sequence[int]) -> Tensor:
    """Limits past which a number is wild, from the central 98% of each column; (2, columns).

    A constant centre is judged by its size. Under ten values, or a centre of zeros, say nothing.
    """
    sample = x[some_rows(len(x), FENCE_ROWS, x.device)]
    ordered = sample.double().sort(0).values  # NaN sorts last
    count = (~sample.isnan()).sum(0, keepdim=True)
    trim = (count // 100).clamp_min(1)
    low = ordered.gather(0, trim.clamp_max(len(sample) - 1))
    high = ordered.gather(0, (count - 1 - trim).clamp_min(0))
    reach = torch.where(high > low, WILD * (high - low), WILD**4 * low.abs())
    reach = reach.where((count >= 10) & (reach > 0), torch.inf)
    reach[:, list(categorical)] = torch.inf
    return torch.cat([low.nan_to_num() - reach, high.nan_to_num() + reach])


def mask_outliers(x: Tensor, fences: Tensor) -> Tensor:
    """x with gaps in place of its wild cells."""
    low, high = fences.to(x.dtype)
    return x.masked_fill((x < low) | (x > high), torch.nan) if fences.isfinite().any() else x
