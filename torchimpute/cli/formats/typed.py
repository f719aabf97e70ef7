"""Files whose columns have a type already. Each format says how to read it as Arrow tables."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._tables.arrow import masked, plain, scatter, with_types
from ..._tables.columns import NO_VALUES, UNSUPPORTED, Column
from ..filling import BatchFiller, BatchFills, places
from ..source import Source, batch_rows, counted_rows, naming_errors
from .cells import TextParser
from .values import is_bulky


class FilePart(NamedTuple):
    """A stretch of the table that is stored by itself, such as one file of a folder."""

    label: str
    rows: int
    path: Path
    name: str = ""  # its path inside an output folder
    keys: Mapping[str, Any] = {}  # hive partition values, which are in the path and not the file
    group: int | None = None  # one row group, rather than the whole file
    start: int = 0  # its first row, in its own file


class TooNarrow(RuntimeError):
    """A fill needs a wider type than the output began with. The next attempt will have it."""


class Typed(Source):
    schema: pa.Schema  # of all the columns, and wide enough for every part
    parts: Sequence[FilePart]
    untyped: Collection[str] = ()  # empty columns that the model fills with text
    _whole: Collection[str] | None = None  # float and decimal columns of whole numbers
    _wider: Mapping[str, pa.DataType] = {}  # the types that fills have turned out to need

    def set_table(self, table: pa.Table) -> None:
        """For the formats that are read whole."""
        self.table = table
        self.set_schema(table.schema, [FilePart(self.label, len(table), self.path)])

    def set_schema(self, schema: pa.Schema, parts: Sequence[FilePart]) -> None:
        self.schema, self.parts, self.names = schema, parts, schema.names
        self.rows = sum(part.rows for part in parts)
        if len(set(self.names)) < len(self.names):
            raise ValueError("two columns have the same name; rename one")
        self._index = (schema.pandas_metadata or {}).get("index_columns", [])
        if len(self._index) == 1 and self._index[0] in self.names:
            kind = schema.field(self._index[0]).type
            self.time_index = self._index if pa.types.is_temporal(kind) else ()

    def read(self, part: FilePart, names: list[str]) -> Iterator[pa.Table]:
        """These columns as they are stored, in batches whose ends do not depend on `names`."""
        step = batch_rows(len(self.names))
        return (self.table.select(names).slice(i, step) for i in range(0, self.rows, step))

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        alone = {n: UNSUPPORTED for n in names if is_bulky(self.schema.field(n).type)}
        alone |= {name: "the index" for name in names if name in self._index}
        return alone | dict.fromkeys(self._empty([n for n in names if n not in alone]), NO_VALUES)

    def match(self, columns: list[Column]) -> list[Column]:
        texts = [str(c.name) for c in columns if c.categories and isinstance(c.categories[0], str)]
        odd = [name for name in texts if pa.types.is_primitive(self.schema.field(name).type)]
        self.untyped = self._empty(odd)  # pandas stores a column of nothing as floats
        if odd := [name for name in odd if name not in self.untyped]:
            raise ValueError(
                f"{self.label}: column {odd[0]!r} has type {self.schema.field(odd[0]).type}, and "
                "the model has text there; convert the column to text"
            )
        return columns

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        return (table for _, table, _ in self.batches(self.parts, names, names))

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        for stored, _, _ in self.batches(self.parts, names or self.names[:1], []):
            yield counted_rows({name: stored[name] for name in names}, len(stored))

    def filled(self, filler: BatchFiller) -> Iterator[pa.Table]:
        """pandas keeps an index such as 1001, 1002, ... only in its metadata; here it is stored."""
        tables = self.filled_as(self.widened(self.schema, filler), self.parts, filler)
        for index in self._index:
            if isinstance(index, dict) and index["name"] not in (None, *self.names):
                numbers = range(index["start"], index["stop"], index["step"])
                if len(numbers) == self.rows:
                    return _with_index(tables, str(index["name"]), numbers)
        return tables

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        schema = self.widened(self.schema, filler)
        tables = self.filled_as(schema, self.parts, filler)
        self.write(tables if self.rows else iter([schema.empty_table()]), file, suffix, self)

    def filled_as(
        self, schema: pa.Schema, parts: Sequence[FilePart], filler: BatchFiller
    ) -> Iterator[pa.Table]:
        """These parts with the gaps filled, in a schema from `widened`."""
        names = [name for name in schema.names if name not in filler.added]
        narrow: list[str] = []
        for stored, filled, _ in self.fills(parts, self.names, filler):
            columns = {n: _as(stored[n], schema.field(n).type) for n in names}
            for name, rows, fills in filled.changes:
                columns[name] = scatter(columns[name], rows, fills)
                if columns[name].type != schema.field(name).type:
                    self._wider = {**self._wider, name: columns[name].type}
                    schema = with_types(schema, {name: columns[name].type})
                    narrow.append(name)
            if not narrow:  # or else go on without writing, to find every type that must widen
                yield pa.table(columns | filled.added, schema)
        if narrow:
            raise TooNarrow(
                f"a fill in column {narrow[0]!r} needs the wider type {self._wider[narrow[0]]}, "
                "and the output has begun; write to a named file or folder, without torchrun"
            )

    def fills(
        self, parts: Sequence[FilePart], stored: list[str], filler: BatchFiller
    ) -> Iterator[tuple[pa.Table, BatchFills, int]]:
        """Each batch's `stored` columns, its fills and its first row. Whole numbers stay whole."""
        if self._whole is None:
            self._whole = self._whole_columns(filler)
        for columns, table, start in self.batches(parts, stored, filler.names):
            filled = filler.fill(table, self.kept(filler.names, start, len(table)))
            for i, (name, rows, fills) in enumerate(filled.changes):
                if name in self._whole:  # adding 0 turns -0.0 into 0.0
                    filled.changes[i] = name, rows, pa.array(_numbers(fills).round() + 0.0)
            yield columns, filled, start

    def widened(self, stored: pa.Schema, filler: BatchFiller) -> pa.Schema:
        """The schema with the new columns, and types that can hold the fills."""
        types = {}
        for name, column in zip(filler.names, filler.columns, strict=True):
            untyped = name in self.untyped
            if name in filler.wanted and (untyped or pa.types.is_null(stored.field(name).type)):
                types[name] = self.schema.field(name).type
                if untyped or pa.types.is_null(types[name]):
                    types[name] = pa.array(column.categories or [0.0]).type
        for name, wider in self._wider.items():
            own = stored.field(name).type
            both = [pa.schema({name: own}), pa.schema({name: wider})]
            types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            if types[name] != own:
                self.notes.append(
                    f"Column {name!r} is widened from {own} to {types[name]}, to hold its fills."
                )
        schema = with_types(stored, types)
        return pa.schema([*schema, *starmap(pa.field, filler.added.items())], schema.metadata)

    def kept(self, names: list[str], start: int, count: int) -> np.ndarray | None:
        """The gaps in these rows that must not be filled."""
        return None

    def batches(
        self, parts: Sequence[FilePart], stored: list[str], names: list[str]
    ) -> Iterator[tuple[pa.Table, pa.Table, int]]:
        """Each batch's `stored` columns, its `names` with null at the gaps, and its first row."""
        for part in parts:
            with naming_errors(part.label):
                start = part.start
                for table in self.read(part, stored):
                    columns = {name: self.with_gaps(name, table[name], start) for name in names}
                    yield table, pa.table(columns), start
                    start += len(table)

    def with_gaps(self, name: str, column: pa.ChunkedArray, start: int) -> pa.ChunkedArray:
        kind = self.schema.field(name).type
        column = _as(column, kind, safe=False)
        values = plain(column)
        gaps = np.isnan(values.to_numpy()) if pa.types.is_floating(values.type) else None
        for marker in self.markers[name]:
            if (found := _equals(values, kind, marker)).any():
                self.marked[name].add(marker)
                gaps = found if gaps is None else gaps | found
        column = column if pa.types.is_dictionary(kind) else values  # keep the order of levels
        if gaps is not None and (gaps & column.is_valid().to_numpy()).any():
            column = masked(column, gaps)
        if pa.types.is_floating(kind) and (row := pc.index(pc.abs(column), math.inf).as_py()) >= 0:
            raise ValueError(
                f"row {start + row:,} (from 0) has {column[row]} in column {name!r}; mend it, or "
                f"pass --na={column[row]} if it marks a gap"
            )
        return column

    def _empty(self, names: list[str]) -> list[str]:
        return self._always(names, lambda column: column.null_count == len(column))

    def _whole_columns(self, filler: BatchFiller) -> list[str]:
        """Those with only whole numbers, here and in the model, in a type that allows others."""
        numbers = [self.schema.field(c.name) for c in filler.columns if c.role == "number"]
        names = [
            field.name
            for field in numbers
            if pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
        ]
        names = self._always(names, lambda column: not places(_numbers(column)))
        return [name for name in names if not filler.places[name]]

    def _always(self, names: list[str], holds: Callable[[pa.ChunkedArray], bool]) -> list[str]:
        """Those of the columns for which this holds in every batch. Most fail in the first."""
        for table in self.tables(names) if names else ():
            if not (names := [name for name in names if holds(table[name])]):
                break
        return names


def _numbers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _with_index(tables: Iterator[pa.Table], name: str, numbers: range) -> Iterator[pa.Table]:
    for table in tables:
        about, kind = table.schema.pandas_metadata, {"pandas_type": "int64", "numpy_type": "int64"}
        about["columns"].append({"name": name, "field_name": name, "metadata": None} | kind)
        changed = {b"pandas": json.dumps(about | {"index_columns": [name]})}
        own, numbers = numbers[: len(table)], numbers[len(table) :]
        table = table.append_column(name, pa.array(own, pa.int64()))
        yield table.replace_schema_metadata(table.schema.metadata | changed)


def _as(column: pa.ChunkedArray, kind: pa.DataType, safe: bool = True) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type) and pa.types.is_string(kind):  # NaN is not "nan"
        column = pc.if_else(pc.is_nan(column), None, column)
    return column if column.type == kind else column.cast(kind, safe=safe)


def _equals(values: pa.ChunkedArray, stored: pa.DataType, marker: str) -> np.ndarray:
    """Text is matched by its spelling, and a number by its value as the column would round it."""
    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pc.equal(values, marker).fill_null(False).to_numpy()
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)):
        return np.zeros(len(values), bool)
    number = float(marker) if marker in ("inf", "-inf") else TextParser().read([marker]).numbers[0]
    with np.errstate(over="ignore"):
        held = np.array(number, stored.to_pandas_dtype() if pa.types.is_floating(stored) else float)
    return _numbers(values) == held
