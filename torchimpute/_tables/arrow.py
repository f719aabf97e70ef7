"""Arrow columns and tables, changed without losing their types, categories or metadata."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import widening

VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def without_views(data: Any) -> pa.Table:
    """A table or a record batch as a table that Arrow's compute functions can take."""
    table = data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    for j, field in enumerate(table.schema):
        if (kind := viewless(field.type)) != field.type:
            table = table.set_column(j, field.with_type(kind), table[j].cast(kind))
    return table


def viewless(kind: pa.DataType) -> pa.DataType:
    """The type with plain text in place of views, in which Polars keeps text and categories."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, viewless(kind.value_type), kind.ordered)
    return VIEWS.get(kind, kind)


def plain(column: Any) -> Any:
    """A column's values, in a type that compute functions and writers all take."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(kind := viewless(column.type)).cast(kind.value_type)
    kind = pa.float32() if pa.types.is_float16(column.type) else VIEWS.get(column.type)
    return column.cast(kind) if kind else column


def masked(column: Any, gaps: np.ndarray) -> Any:
    """`column` with null at the `gaps`."""
    return column.take(pa.array(np.arange(len(gaps)), mask=gaps))


def scatter(column: Any, rows: np.ndarray | list[int], fills: pa.Array) -> pa.Array:
    """`column` with `fills` at `rows`, in a wider type if they need one.

    Categories keep their order, and new ones come last.
    """
    old = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = old.type
    if pa.types.is_dictionary(kind):
        known = plain(old.dictionary)
        known = known.cast(_type_for(known, plain(fills)))
        fills = plain(fills).cast(known.type)
        values = pa.concat_arrays([known, fills.filter(pc.invert(pc.is_in(fills, known))).unique()])
        codes = scatter(old.indices, rows, pc.index_in(fills, values))
        values = values.cast(_type_for(old.dictionary, values))
        return pa.DictionaryArray.from_arrays(codes, values, ordered=kind.ordered)
    if pa.types.is_integer(kind) and pa.types.is_floating(fills.type):
        fills = pc.round(fills)
    kind = _type_for(old, plain(fills))
    places, wide = np.arange(len(old)), VIEWS.get(kind, kind)
    places[rows] = len(old) + np.arange(len(rows))
    return pa.concat_arrays([old.cast(wide), plain(fills).cast(wide)]).take(places).cast(kind)


def _type_for(column: pa.Array, fills: pa.Array) -> pa.DataType:
    """The column's type if it holds the fills, and else the next one that does."""
    kind = column.type
    if pa.types.is_decimal(kind):
        _, digits = widening.decimals(_floats(fills), kind.scale)
        wide = pa.decimal128 if digits <= 38 else pa.decimal256
        return kind if digits <= kind.precision else wide(digits, kind.scale)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return kind
    own = np.dtype(kind.to_pandas_dtype())
    return pa.from_numpy_dtype(widening.type_for(own, _floats(fills), _floats(column)))


def _floats(column: pa.Array) -> np.ndarray:
    return column.drop_null().cast(pa.float64(), safe=False).to_numpy()


def with_types(schema: pa.Schema, types: Mapping[str, pa.DataType]) -> pa.Schema:
    """The schema with these columns' types changed, in pandas' notes on them too.

    pandas would otherwise try to read a widened column in its old type.
    """
    fields = [field.with_type(types.get(field.name, field.type)) for field in schema]
    changed = {new.name: new.type for old, new in zip(schema, fields, strict=True) if new != old}
    notes = schema.pandas_metadata if changed else None
    if not notes:
        return pa.schema(fields, schema.metadata)
    for note in notes.get("columns", ()):
        if note.get("field_name") in changed:
            _describe(note, changed[note["field_name"]])
    return pa.schema(fields, schema.metadata | {b"pandas": json.dumps(notes)})


def _describe(note: dict[str, Any], kind: pa.DataType) -> None:
    """Make pandas' note on a column name this type, in the same family: int16, Int16 or Arrow's."""
    if note["numpy_type"].endswith("[pyarrow]"):
        note["numpy_type"] = f"{kind}[pyarrow]"
    if pa.types.is_decimal(kind):
        note["metadata"] = {"precision": kind.precision, "scale": kind.scale}
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        name = note["pandas_type"] = np.dtype(kind.to_pandas_dtype()).name
        if re.fullmatch(r"(U?Int|Float)\d+", note["numpy_type"]):
            note["numpy_type"] = name.capitalize().replace("Ui", "UI")
        elif not note["numpy_type"].endswith("[pyarrow]"):
            note["numpy_type"] = name


def with_columns(data: Any, changed: dict[str, Any]) -> Any:
    """A table or a record batch with these columns, each put in by name or added at the end."""
    schema, columns = data.schema, dict(zip(data.schema.names, data.columns, strict=True))
    for name, column in changed.items():
        if name not in columns:
            schema = schema.append(pa.field(name, column.type))
        elif viewless(columns[name].type) == column.type != columns[name].type:
            column = column.cast(columns[name].type)
        if isinstance(data, pa.RecordBatch) and isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        columns[name] = column
    schema = with_types(schema, {name: columns[name].type for name in changed})
    return type(data).from_arrays(list(columns.values()), schema=schema)
