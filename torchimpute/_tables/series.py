"""One column of a frame, as a Narwhals series: its distinct values, and fills in its own dtype."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import compress
from types import ModuleType
from typing import Any

import numpy as np

from .._extras import require
from . import widening
from .columns import Column, Label, label
from .settings import Setting


def narwhals() -> ModuleType:
    return require("narwhals.stable.v2", "frames")


def floats(series: Any) -> np.ndarray:
    """A numeric series, with NaN at its gaps. It may share the series' memory."""
    if series.implementation.is_polars():  # NumPy has nothing for its 128-bit types
        return series.to_native().cast(float).to_numpy()
    if not series.dtype.is_decimal():
        return series.to_numpy().astype(float, copy=False)
    values = np.full(len(series), np.nan)
    values[~series.is_null().to_numpy()] = series.drop_nulls().to_numpy()
    return values


def factorize(series: Any) -> tuple[np.ndarray, list[Any]]:
    """Each cell's index among the distinct values, or -1 at a gap, and the distinct values."""
    if series.implementation.is_pandas():  # Narwhals cannot look up pandas' objects
        index, found = series.to_native().factorize()
        values = list(found)
    else:
        cells, index = _decoded(series).drop_nulls(), np.full(len(series), -1)
        values = cells.unique(maintain_order=True).to_list()
        if values:
            places = cells.replace_strict(values, range(len(values)), return_dtype=narwhals().Int64)
            index[~series.is_null().to_numpy()] = places.to_numpy()
    return without(index, values, [value != value for value in values])  # NaN is a gap too


def without(index: np.ndarray, values: list[Any], gaps: list[bool]) -> tuple[np.ndarray, list[Any]]:
    """The result of `factorize` without the values where `gaps` is True."""
    kept = ~np.array(gaps, bool)
    return np.append(np.where(kept, kept.cumsum() - 1, -1), -1)[index], list(compress(values, kept))


def is_categorical(series: Any) -> bool:
    return series.dtype in (narwhals().Categorical, narwhals().Enum)


def _decoded(series: Any) -> Any:
    """A categorical series as its values; any other as it is."""
    nw, native = narwhals(), series.to_native()
    if not is_categorical(series):
        return series
    if series.implementation.is_pyarrow():
        return nw.from_native(native.cast(native.type.value_type), series_only=True)
    return series.cast(nw.String)


def levels_of(series: Any) -> tuple[Sequence[Any], bool]:
    """The levels that a categorical dtype declares, used or not, and whether they are ordered."""
    nw, native = narwhals(), series.to_native()
    if not is_categorical(series):
        return (), False
    if series.implementation.is_polars():  # only its Enum declares any
        return getattr(series.dtype, "categories", ()), series.dtype == nw.Enum
    if series.implementation.is_pandas() and native.dtype == "category":
        return native.cat.categories, native.cat.ordered
    cells = native.array.__arrow_array__() if series.implementation.is_pandas() else native
    levels = cells.unify_dictionaries().chunk(0).dictionary.to_pylist() if cells.num_chunks else ()
    return levels, cells.type.ordered


def step_of(series: Any) -> float:
    """What its dtype rounds a fill to, or 0."""
    dtype = series.dtype
    return 10.0 ** -getattr(dtype, "scale", 0) if dtype.is_integer() or dtype.is_decimal() else 0.0


def fill_series(
    series: Any, column: Column, rows: np.ndarray, fills: np.ndarray, setting: Setting | None
) -> Any:
    """`series` with `fills` at `rows`, in its own dtype if that can hold them, else in a wider."""
    nw, dtype = narwhals(), series.dtype
    if column.categories:
        values = np.array(column.categories, object)[fills.astype(int)].tolist()
        if is_categorical(series):
            return _fill_categorical(series, rows, values)
        suits = dtype.is_boolean() if isinstance(values[0], bool) else dtype == nw.String
        if len(rows) == len(series) and not suits:  # an empty column's dtype is arbitrary
            return like(series, values)
        if dtype.is_numeric() and all(map(_fits_a_float, column.categories)):
            return _fill_numbers(series, dtype, rows, np.array(values, float))
        return _scatter(series, rows, values)
    if len(rows) == len(series) and not (dtype.is_numeric() or dtype.is_boolean()):
        return like(series, fills)
    if dtype == nw.Object:  # pandas holds decimals as objects, and floats do not mix with them
        known = series.drop_nulls().to_list()
        if all(isinstance(value, Decimal) and value.is_finite() for value in known):
            dtype = nw.Decimal(scale=max(0, *(-value.as_tuple().exponent for value in known)))
    if setting and setting.limit is not None and (dtype.is_integer() or dtype.is_decimal()):
        # Rounding must not carry a censored fill onto its limit, or past it.
        steps = (1 if setting.side == "below" else -1) * 10.0 ** getattr(dtype, "scale", 0)
        last = np.ceil(round(setting.limit * steps, 6)) - 1
        fills = np.where(fills * steps > last, last / steps, fills)
    return _fill_numbers(series, dtype, rows, fills)


def _fits_a_float(category: Label) -> bool:
    return not isinstance(category, str) and abs(category) < widening.EXACT_INTEGERS


def _scatter(series: Any, rows: np.ndarray, values: Any) -> Any:
    # Text stays in its chunks, since one array of Arrow's holds only 2 GB of it.
    if not series.implementation.is_pyarrow() or series.dtype == narwhals().String:
        return series.scatter(like(series, rows), values)
    import pyarrow as pa

    from . import arrow

    # Narwhals is three times slower at it, and with Arrow 24 it corrupts booleans.
    fills = pa.array(values) if isinstance(values, list) else values.to_native().combine_chunks()
    filled = pa.chunked_array([arrow.scatter(series.to_native(), rows, fills)])
    return narwhals().from_native(filled, series_only=True).alias(series.name)


def _fill_categorical(series: Any, rows: np.ndarray, values: list[Label]) -> Any:
    """Categories of the reference that the series' dtype lacks are added to its end."""
    nw, native = narwhals(), series.to_native()
    if series.implementation.is_pandas() and native.dtype == "category":
        own = {label(category): category for category in native.cat.categories}
        native = native.cat.add_categories([v for v in dict.fromkeys(values) if v not in own])
        native.iloc[rows] = [own.get(value, value) for value in values]
        return nw.from_native(native, series_only=True)
    if series.implementation.is_polars():
        filled = _scatter(_decoded(series), rows, values)
        if series.dtype == nw.Enum:
            return filled.cast(nw.Enum(dict.fromkeys([*series.dtype.categories, *values])))
        return nw.from_native(filled.to_native().cast(native.dtype), series_only=True)
    if series.implementation.is_pyarrow():
        return _scatter(series, rows, values)
    import pyarrow as pa

    from . import arrow

    filled = arrow.scatter(pa.array(native), rows, pa.array(values))  # pandas' column of Arrow's
    native = type(native)(filled, native.index, type(native.dtype)(filled.type))
    return nw.from_native(native, series_only=True).alias(series.name)


def _fill_numbers(series: Any, dtype: Any, rows: np.ndarray, fills: np.ndarray) -> Any:
    """Fills are rounded to what `dtype` can hold, and never cut: the series widens instead."""
    nw, name = narwhals(), type(dtype).__name__.lower()
    if dtype.is_boolean():
        return _scatter(series, rows, like(series, fills > 0.5))
    if dtype.is_decimal():
        values, digits = widening.decimals(fills, dtype.scale)
        if digits > dtype.precision:
            series = series.cast(nw.Decimal(digits, dtype.scale))
        return _scatter(series, rows, like(series, values))
    fills = fills.round() if dtype.is_integer() else fills
    if not dtype.is_numeric() or name.endswith("128"):  # types that NumPy lacks
        return _scatter(series, rows, like(series, fills))
    kind = widening.type_for(np.dtype(name), fills, floats(series))
    values = like(series, widening.convert(fills, kind))
    return _scatter(series if kind == name else series.cast(values.dtype), rows, values)


def like(series: Any, values: Any) -> Any:
    """A new series of the same name and library."""
    return narwhals().new_series(series.name, values, backend=series.implementation)
