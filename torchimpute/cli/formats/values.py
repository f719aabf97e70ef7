"""Arrow columns as the simpler formats can hold them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..._tables.arrow import masked, plain
from ..filling import EXACT_DIGITS


def is_bulky(kind: pa.DataType) -> bool:
    """Lists, images and the like, which a sample should not have to hold."""
    return pa.types.is_nested(kind) or "binary" in str(kind) or hasattr(kind, "storage_type")


def simple_values(name: str, column: pa.ChunkedArray) -> list[Any]:
    """Python values for a format that has only text, doubles and milliseconds without a zone.

    What would lose digits or its zone there becomes text.
    """
    column = plain(column)
    if is_bulky(kind := column.type):
        raise ValueError(f"column {name!r} has type {kind}; use Parquet or Arrow")
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        finer = pc.max(pc.add(pc.microsecond(column), pc.nanosecond(column))).as_py()
        if finer or getattr(kind, "tz", None):
            return column.cast(pa.string()).to_pylist()
    values = [None if value != value else value for value in column.to_pylist()]
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        if any(len(str(value).strip("-0.").replace(".", "")) > EXACT_DIGITS for value in values):
            return column.cast(pa.string()).to_pylist()
        if pa.types.is_decimal(kind):
            return [None if value is None else float(value) for value in values]
    return values


def for_csv(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """For Arrow's CSV writer, which would spell out NaN, and a duration's count of ticks."""
    column = without_durations(plain(column))
    if is_bulky(column.type) and "binary" not in str(column.type):
        raise ValueError(f"column {name!r} has type {column.type}; use Parquet or Arrow")
    return masked(column, column.is_null(nan_is_null=True).to_numpy())


def without_durations(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """They become text such as 26:00:30."""
    if not pa.types.is_duration(column.type):
        return column
    digits = {"s": 0, "ms": 3, "us": 6, "ns": 9}[column.type.unit]

    def spell(ticks: int) -> str:
        seconds, rest = divmod(abs(ticks), 10**digits)
        clock = f"{'-' * (ticks < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return f"{clock}.{rest:0{digits}}".rstrip("0") if rest else clock

    ticks = column.cast(pa.int64()).to_pylist()
    return pa.chunked_array([[None if own is None else spell(own) for own in ticks]], pa.string())
