"""An engine needs a result's types before any fill is known, and the same in every batch.

So a column gets a type that holds whatever the model may put there, and not only what it does.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from .._model.fitted import Fitted
from .._model.model import Model
from .._tables import frames, widening
from .._tables.columns import Column, label
from .._tables.frames import Frame
from .._tables.series import is_categorical, levels_of, like, narwhals


def with_room(rows: Frame, fitted: Fitted, warn: bool) -> Frame:
    """The rows in the types of the result."""
    series, changed = list(rows.series), []
    for j, (one, column) in enumerate(zip(rows.series, rows.columns, strict=True)):
        dtype = one.dtype
        if column.categories:
            series[j] = _for_categories(one, column)
        elif rows.source.get_column(one.name).dtype.is_float() or dtype.is_boolean():
            continue
        elif dtype.is_integer() or dtype.is_decimal():
            series[j] = _for_numbers(one, _ranges(fitted.model)[j])
        elif not _holds_objects(one) or fitted.read.settings[j].side:
            series[j] = like(one, rows.x[:, j].numpy().copy())  # text such as "<0.3", or nulls
        changed += [series[j]] * (series[j] is not one)
    if warn:
        frames.warn_of_wider_types(rows.series, changed)
    source = frames.wrap(frames.with_series(rows.source, changed)) if changed else rows.source
    return rows._replace(series=series, source=source)


def as_promised(filled: Any, rows: Frame) -> Any:
    """The filled frame in the types of `with_room`. A batch without a value may have lost them."""
    frame, changed = frames.wrap(filled), []
    for one, column in zip(rows.series, rows.columns, strict=True):
        cells, kind = frame.get_column(one.name).to_native(), _native_type(one.to_native())
        if _native_type(cells) == kind:
            continue
        if one.dtype.is_numeric() and not column.categories:
            raise ValueError(
                f"a fill in column {column.name!r} does not fit {one.dtype}, and a lazy table "
                f"cannot change its types; cast the column to {frame.schema[one.name]} first"
            )
        cells = cells.astype(kind) if one.implementation.is_pandas() else cells.cast(kind)
        changed.append(narwhals().from_native(cells, series_only=True).alias(one.name))
    return frames.with_series(frame, changed) if changed else filled


def _native_type(cells: Any) -> Any:
    return cells.dtype if hasattr(cells, "dtype") else cells.type


def _holds_objects(series: Any) -> bool:
    """Narwhals would judge by the values, which differ from batch to batch."""
    return series.implementation.is_pandas() and series.to_native().dtype == object


@lru_cache(4)
def _ranges(model: Model) -> np.ndarray:
    """Each column's least and greatest fill; (columns, 2).

    Where fills have no bound, it is the fitted range and as much again on that side.
    """
    bounds = model.encoding.bounds
    if model.side is not None:
        bounds = model.stages[0].encoding.bounds.where(model.side != 0, bounds)
    known = model.known_values().nan_to_num(torch.nan, torch.nan, torch.nan).cpu().numpy()
    low, high = np.nan_to_num([np.fmin.reduce(known), np.fmax.reduce(known)])
    return np.where(bounds.isfinite().cpu(), bounds.cpu(), [2 * low - high, 2 * high - low]).T


def _for_numbers(series: Any, ends: np.ndarray) -> Any:
    nw, dtype, name = narwhals(), series.dtype, type(series.dtype).__name__.lower()
    if dtype.is_decimal():
        digits = widening.decimals(ends, dtype.scale)[1]
        return series.cast(nw.Decimal(digits, dtype.scale)) if digits > dtype.precision else series
    if not dtype.is_integer() or name.endswith("128"):
        return series
    kind = widening.type_for(np.dtype(name), ends.round(), np.empty(0))
    if kind == name or not np.can_cast(name, kind) or kind.kind == "f":  # 64 bits stay as they are
        return series
    return series.cast(like(series, np.empty(0, kind)).dtype)


def _for_categories(series: Any, column: Column) -> Any:
    nw, native, dtype = narwhals(), series.to_native(), series.dtype
    if is_categorical(series):
        own = list(levels_of(series)[0])
        known = set(map(label, own))
        new = [category for category in column.categories if category not in known]
        if new and dtype == nw.Enum and series.implementation.is_polars():
            return series.cast(nw.String).cast(nw.Enum([*own, *new]))
        if new and hasattr(native, "cat") and series.implementation.is_pandas():
            return nw.from_native(native.cat.add_categories(new), series_only=True)
        return series
    if _holds_objects(series):
        return series
    kind = like(series, list(column.categories)).dtype
    if dtype == nw.Unknown or (dtype == nw.String) != (kind == nw.String):  # it holds no value
        return nw.new_series(series.name, [None] * len(series), kind, backend=series.implementation)
    if not dtype.is_numeric():
        return series
    return _for_numbers(series, np.array(column.categories, float))
