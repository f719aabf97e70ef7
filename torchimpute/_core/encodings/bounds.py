"""The `bounds` option."""

import torch
from torch import Tensor

from ..._options import Options
from ..columnwise import extremes
from .outliers import unbounded


def find_bounds(x: Tensor, options: Options, by_default: bool) -> Tensor:
    """The range of each column's fills; (2, columns). "auto" is the observed one `by_default`."""
    if options.bounds == "observed" or (options.bounds == "auto" and by_default):
        return extremes(x)
    bounds = unbounded(x)
    for side, bound in enumerate(options.bounds if isinstance(options.bounds, tuple) else ()):
        if isinstance(bound, tuple) and len(bound) != x.shape[1]:
            raise ValueError(
                f"bounds has {len(bound)} values on one side and the table has {x.shape[1]} "
                "columns; give one number, or one for each column"
            )
        if bound is not None:
            bounds[side] = bounds.new_tensor(bound)
    return bounds


def same_sign(x: Tensor) -> Tensor:
    """Bounds of 0 for the columns whose values all lie on one side of it; (2, columns)."""
    (low, high), (lowest, highest) = extremes(x), unbounded(x)
    return torch.stack([lowest.masked_fill(low >= 0, 0.0), highest.masked_fill(high <= 0, 0.0)])
