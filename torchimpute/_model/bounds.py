"""The `bounds` option."""

from torch import Tensor

from .._core.columnwise import extremes
from .._core.outliers import no_fences
from .._options import Options


def find_bounds(x: Tensor, options: Options, by_default: bool = True) -> Tensor:
    """The range of each column's fills; (2, columns). "auto" is the observed one `by_default`."""
    if options.bounds == "observed" or (options.bounds == "auto" and by_default):
        return extremes(x)
    bounds = no_fences(x)
    for side, bound in enumerate(options.bounds if isinstance(options.bounds, tuple) else ()):
        if isinstance(bound, tuple) and len(bound) != x.shape[1]:
            raise ValueError(
                f"bounds has {len(bound)} values on one side and the table has {x.shape[1]} "
                "columns; give one number, or one for each column"
            )
        if bound is not None:
            bounds[side] = bounds.new_tensor(bound)
    return bounds
