"""Gaps in columns that have a type already, as in Parquet and .npy."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Notation


def with_gaps(table: pa.Table, markers: Sequence[str], start: int) -> pa.Table:
    """The table with null at every gap. Its first row is row `start` of the file."""
    sentinels = Notation(frozenset()).read(markers).numbers
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_float16(column.type):
            column = column.cast(pa.float32())
        if pa.types.is_string_view(column.type) or pa.types.is_large_string(column.type):
            column = column.cast(pa.string())
        gaps = _gaps(table[name].type, column, markers, sentinels)
        if gaps is not None and gaps.any():
            column = pc.if_else(gaps, pa.scalar(None, column.type), column)
        if pa.types.is_floating(column.type) and (row := _first_infinity(column)) >= 0:
            raise ValueError(
                f"row {start + row:,} (from 0) has {column[row]} in column {name!r}; mend it, or "
                f"pass --na={column[row]} if it marks a gap"
            )
        columns[name] = column
    return pa.table(columns)


def _gaps(
    stored: pa.DataType, column: pa.ChunkedArray, markers: Sequence[str], sentinels: np.ndarray
) -> np.ndarray | None:
    if pa.types.is_floating(stored):
        infinite = [float(marker) for marker in markers if marker in ("inf", "-inf")]
        with np.errstate(over="ignore"):
            held = np.array([*sentinels, *infinite], stored.to_pandas_dtype())  # as it was rounded
        values = column.to_numpy()
        return np.isnan(values) | np.isin(values, held)
    if not markers:
        return None
    if pa.types.is_string(column.type):
        return pc.is_in(column, pa.array(markers)).to_numpy()
    if pa.types.is_integer(stored) or pa.types.is_decimal(stored):
        return np.isin(column.cast(pa.float64(), safe=False).to_numpy(), sentinels)
    return None


def _first_infinity(column: pa.ChunkedArray) -> int:
    return pc.index(pc.abs(column), math.inf).as_py()
