"""Parquet, as one file or a folder of them. Each keeps its own schema, metadata and codec."""

import os
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from ..._tables.columns import Column
from ..filling import BatchFiller, Filled
from ..source import batch_rows, counted_rows, reading
from .typed import with_gaps

STAMP = "torchimpute"  # the key, in a part's metadata, of what the part was made from


class Part(NamedTuple):
    path: Path
    name: str  # its path inside an output folder
    rows: int
    keys: dict[str, Any]  # hive partition values, which stand in the path and not in the file
    group: int | None = None  # one row group, rather than the whole file


class ParquetData:
    kind = "Parquet"
    censored: Collection[str] = ()
    named = True

    def __init__(self, path: Path, label: str, flags: Namespace) -> None:
        self.path, self.label, self.flags, self.notes = path, label, flags, list[str]()
        self.parts, self._untyped, schemas = list[Part](), list[str](), []
        with reading(label):
            data = ds.dataset(path, partitioning="hive") if path.is_dir() else ds.dataset(path)
            for fragment in sorted(data.get_fragments(), key=lambda fragment: fragment.path):
                file, keys = (
                    Path(fragment.path),
                    ds.get_partition_keys(fragment.partition_expression),
                )
                with _open(file) as opened:
                    name = str(file.relative_to(path))
                    self.parts.append(Part(file, name, opened.metadata.num_rows, keys))
                    schemas.append(opened.schema_arrow)
            self._stored = self._unify(schemas)
        self._keys = [field for field in data.schema if field.name not in self._stored.names]
        self.names = self._stored.names + [field.name for field in self._keys]
        self.rows = sum(part.rows for part in self.parts)

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        index = (self._stored.pandas_metadata or {}).get("index_columns", ())
        bulky = {field.name for field in self._stored if _is_bulky(field.type)}
        alone = {name: "an unsupported dtype" for name in names if name in bulky}
        alone |= {name: "the index" for name in names if name in index}
        return alone | dict.fromkeys(self._empty([n for n in names if n not in alone]), "no values")

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        typed = {field.name for field in self._stored if pa.types.is_dictionary(field.type)}
        for part in self.parts:
            for _, table in self._batches(part, names, names):
                for name in typed.intersection(names):
                    table = table.set_column(
                        names.index(name), name, table[name].dictionary_encode()
                    )
                yield table

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        for part in self.parts:
            for stored, _ in self._batches(part, [], stored=names or self.names[:1]):
                own = {
                    n: stored[n] if n in stored.column_names else [part.keys.get(n)] * len(stored)
                    for n in names
                }
                yield counted_rows(own, len(stored))

    def values(self, columns: list[Column]) -> Iterator[pa.Table]:
        names = [str(column.name) for column in columns]
        return (table for part in self.parts for _, table in self._batches(part, names, names))

    def match(self, columns: list[Column]) -> list[Column]:
        texts = [str(c.name) for c in columns if c.categories and isinstance(c.categories[0], str)]
        kinds = {field.name: field.type for field in self._stored}
        odd = [name for name in texts if name in kinds and pa.types.is_primitive(kinds[name])]
        self._untyped = self._empty(odd)  # pandas stores a column of nothing as floats
        if odd := [name for name in odd if name not in self._untyped]:
            raise ValueError(
                f"{self.label}: column {odd[0]!r} has type {kinds[odd[0]]}, and the model has text "
                "there; convert the column to text"
            )
        return columns

    @property
    def partitions(self) -> list[str]:
        return [field.name for field in self._keys]

    def row_groups(self) -> list[Part]:
        """A single file, in parts."""
        with _open(self.path) as opened:
            groups = map(opened.metadata.row_group, range(opened.num_row_groups))
            return [
                Part(self.path, f"part-{i:06}.parquet", group.num_rows, {}, i)
                for i, group in enumerate(groups)
            ]

    def rewrite(self, file: BinaryIO, filler: BatchFiller) -> None:
        self.rewrite_part(self.parts[0], file, filler, None)

    def rewrite_part(
        self, part: Part, file: BinaryIO, filler: BatchFiller, stamp: str | None
    ) -> None:
        with _open(part.path) as opened:
            schema, settings = self._schema(opened.schema_arrow, filler), _settings(opened)
        with pq.ParquetWriter(file, schema, **settings) as writer:
            for stored, table in self._batches(part, filler.names, None):
                writer.write_table(_merge(stored, filler.fill(table), filler.names, schema))
            if stamp is not None:
                writer.add_key_value_metadata({STAMP: stamp})

    def _empty(self, names: list[str]) -> list[str]:
        """Those of the columns that have no value. Most show one in the first batch."""
        for table in self.tables(names) if names else ():
            if not (names := [name for name in names if table[name].null_count == len(table)]):
                break
        return names

    def _unify(self, schemas: list[pa.Schema]) -> pa.Schema:
        if not schemas:
            raise ValueError("the folder holds no Parquet files")
        for part, schema in zip(self.parts, schemas, strict=True):
            if len(set(schema.names)) < len(schema.names):
                raise ValueError("two columns have the same name; rename one")
            if odd := sorted(set(schema.names) ^ set(schemas[0].names)):
                raise ValueError(
                    f"only one of {self.parts[0].name} and {part.name} has column {odd[0]!r}; fill "
                    "files with different columns separately"
                )
        return pa.unify_schemas(schemas, promote_options="permissive")

    def _batches(
        self, part: Part, names: list[str], stored: list[str] | None
    ) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Each batch with its `stored` columns (None for all), and `names` for the imputer."""
        types = {field.name: field.type for field in (*self._stored, *self._keys)}
        keys, groups = self.partitions, None if part.group is None else [part.group]
        wanted = stored and [name for name in stored if name not in keys]
        with (
            reading(Path(self.label, part.name if self.path.is_dir() else "")),
            _open(part.path) as f,
        ):
            done = sum(f.metadata.row_group(i).num_rows for i in range(part.group or 0))
            for batch in f.iter_batches(batch_rows(len(types)), groups, wanted, use_threads=False):
                columns = {
                    name: pa.repeat(pa.scalar(part.keys.get(name), types[name]), len(batch))
                    if name in keys
                    else batch[name].cast(types[name], safe=False)
                    for name in names
                }
                yield pa.table(batch), with_gaps(pa.table(columns), self.flags.na, done)
                done += len(batch)

    def _schema(self, stored: pa.Schema, filler: BatchFiller) -> pa.Schema:
        """The part's own schema, with a type for each filled column that had none."""
        fields = list(stored)
        for column in filler.columns:
            j = stored.get_field_index(str(column.name))
            untyped = column.name in self._untyped
            if column.name in filler.wanted and (untyped or pa.types.is_null(fields[j].type)):
                kind = self._stored.field(column.name).type
                if untyped or pa.types.is_null(kind):
                    kind = pa.array(column.categories or [0.0]).type
                fields[j] = fields[j].with_type(kind)
        fields += map(pa.field, filler.added, filler.added_types)
        metadata = {k: v for k, v in (stored.metadata or {}).items() if k != STAMP.encode()}
        return pa.schema(fields, metadata or None)


def stamp_of(path: Path) -> str | None:
    """What a part of an output folder was made from; None for any other file."""
    try:
        stamp = (pq.read_metadata(path).metadata or {}).get(STAMP.encode())
    except (OSError, pa.ArrowException):
        return None
    return stamp and stamp.decode()


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    """The file, set to be read page by page rather than a row group at a time."""
    try:
        with pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as opened:
            yield opened
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise ValueError(f"the Parquet data is damaged ({str(error).strip()})") from error


def _is_bulky(kind: pa.DataType) -> bool:
    """Lists, images and the like, which a sample should not have to hold."""
    return pa.types.is_nested(kind) or "binary" in str(kind) or hasattr(kind, "storage_type")


def _settings(opened: pq.ParquetFile) -> dict[str, Any]:
    if not opened.num_row_groups:
        return {}
    chunks = list(map(opened.metadata.row_group(0).column, range(opened.metadata.num_columns)))
    codec = max((chunk.compression for chunk in chunks), key=lambda name: name != "UNCOMPRESSED")
    return {
        "compression": {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}.get(codec, codec),
        "use_deprecated_int96_timestamps": any(c.physical_type == "INT96" for c in chunks),
    }


def _merge(stored: pa.Table, filled: Filled, names: list[str], schema: pa.Schema) -> pa.Table:
    """The stored batch, with the fills at its gaps and the new columns after it."""
    columns = dict(zip(stored.column_names, stored.columns, strict=True))
    for name, gaps in zip(names, filled.missing.T, strict=True):
        if gaps.any():
            kind = schema.field(name).type
            old = columns[name].combine_chunks().cast(kind)
            columns[name] = _replace(old, pa.array(gaps), filled.table[name].combine_chunks())
    return pa.table([*columns.values(), *filled.added], schema=schema)


def _replace(old: pa.Array, gaps: pa.Array, new: pa.Array) -> pa.Array:
    kind = old.type
    if pa.types.is_dictionary(kind):  # keep the order of its categories, and add to the end
        fills = new.cast(kind.value_type)
        values = pa.concat_arrays([old.dictionary, fills.filter(gaps)]).unique()
        codes = pc.index_in(fills, values).cast(kind.index_type, safe=False)
        codes = pc.if_else(gaps, codes, old.indices)
        return pa.DictionaryArray.from_arrays(codes, values, ordered=kind.ordered)
    if pa.types.is_integer(kind) and pa.types.is_floating(new.type):  # floats in another part
        new = pc.round(new)
    if pa.types.is_float16(kind) or pa.types.is_string_view(kind):  # which if_else cannot take
        return pc.if_else(gaps, new, old.cast(new.type)).cast(kind)
    return pc.if_else(gaps, pc.if_else(gaps, new, None).cast(kind), old)
