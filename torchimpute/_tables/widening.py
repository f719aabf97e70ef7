"""The next type of number that holds a column's fills, where its own type does not."""

from decimal import Decimal

import numpy as np

EXACT_INTEGERS = 2**53  # in a float64
INTEGERS = [np.dtype(f"{sign}{size}") for size in (1, 2, 4, 8) for sign in "ui"]
FLOATS = [np.dtype(f"f{size}") for size in (2, 4, 8)]


def type_for(dtype: np.dtype, fills: np.ndarray, observed: np.ndarray) -> np.dtype:
    """The narrowest type that holds the fills and all that `dtype` does.

    Past a 64-bit integer there is none, so the type need only hold the fills and the `observed`.
    """
    if _holds(dtype, fills):
        return dtype
    values = np.r_[fills, np.nextafter(observed, np.inf)]  # as a float, 2**63 would pass for int64
    for kind in FLOATS if dtype.kind == "f" else INTEGERS:
        if (np.can_cast(dtype, kind) or kind == np.int64) and _holds(kind, values):
            return kind
    if (np.abs(observed) >= EXACT_INTEGERS).any():
        raise ValueError(
            f"no integer type holds a fill of {max(fills, key=abs):g}, and floats would round the "
            "column's other values; convert the column to floats, or set bounds"
        )
    return FLOATS[-1]


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    ends = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return not ((values < float(ends.min)) | (values > float(ends.max))).any()


def convert(fills: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The fills in `dtype`. The largest 64-bit integer is capped, since as a float it rounds up."""
    if dtype.kind != "f":
        fills = np.minimum(fills, np.floor(np.nextafter(np.iinfo(dtype).max + 1.0, 0)))
    return fills.astype(dtype)


def decimals(fills: np.ndarray, scale: int) -> tuple[list[Decimal], int]:
    """The fills with `scale` decimal places, and the most digits that any of them then has."""
    values = [Decimal(f"{fill:.{scale}f}") for fill in fills]
    return values, max((len(value.as_tuple().digits) for value in values), default=1)
