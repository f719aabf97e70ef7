"""Parquet, as one file or a folder of them. Each keeps its own schema, metadata and codec."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from ..._tables.arrow import with_types, without_views
from ..filling import BatchFiller
from ..source import Source, batch_rows, decoding
from .typed import FilePart, Typed

STAMP = b"torchimpute"  # the key, in a part's metadata, of what the part was made from
ARROW_SCHEMA = b"ARROW:schema"
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"  # Spark trusts it over the file's own
ZONED_TIME = "Time with a zone"
# The logical types that Arrow writes as it read them. Any other would turn into plain bytes.
COPIED = {"None", "Null", "String", "JSON", "UUID", "Int", "Float16", "Decimal"}
COPIED |= {"Date", "Time", "Timestamp", ZONED_TIME}


class ParquetData(Typed):
    suffixes = (".parquet", ".pq")
    magic = rb"PAR1"

    def open(self) -> None:
        with decoding("Parquet"):
            data = _dataset(self.path) if self.path.is_dir() else None
        keys = _partition_values(data) if data else {str(self.path): {}}
        if not keys:
            raise ValueError("the folder holds no Parquet files")
        self._unit = _int96_unit(list(keys))
        parts, schemas = list[FilePart](), list[pa.Schema]()
        for path in sorted(keys):
            name = str(Path(path).relative_to(self.path))
            with _open(path, self._unit) as opened:
                label, rows = str(Path(self.label, name)), opened.metadata.num_rows
                parts.append(FilePart(label, rows, Path(path), name, keys[path]))
                schemas.append(_schema(opened))
            self.set_schema(schemas[-1], [])  # refuses a repeated name
            if odd := sorted(set(self.names) ^ set(schemas[0].names)):
                raise ValueError(
                    f"only one of {parts[0].name} and {name} has column {odd[0]!r}; fill files "
                    "with different columns separately"
                )
        stored = pa.unify_schemas(schemas, promote_options="permissive")
        added = [field for field in (data.schema if data else ()) if field.name not in stored.names]
        self.partitions = [field.name for field in added]
        self.set_schema(pa.schema([*stored, *added], stored.metadata), parts)

    def read(self, part: FilePart, names: list[str]) -> Iterator[pa.Table]:
        stored = [name for name in names if name not in self.partitions]
        groups, step = None if part.group is None else [part.group], batch_rows(len(self.names))
        with _open(part.path, self._unit) as opened:
            for batch in opened.iter_batches(step, groups, stored, use_threads=False):
                table = pa.Table.from_batches([batch])
                for key in map(self.schema.field, set(names).difference(stored)):
                    value = pa.scalar(part.keys.get(key.name), key.type)
                    table = table.append_column(key, pa.repeat(value, len(batch)))
                yield table

    def widened(self, stored: pa.Schema, filler: BatchFiller) -> pa.Schema:
        schema = super().widened(stored, filler)
        metadata = dict(schema.metadata or {})
        if not schema.equals(stored):
            metadata.pop(SPARK_SCHEMA, None)
        return pa.schema(schema, metadata)

    def check_conversion(self, kind: type[Source], filled: Collection[str]) -> None:
        for part in self.parts:
            if kind is ParquetData:
                _settings(part)  # refuses the types that Arrow cannot write
                continue
            stored = pq.read_metadata(part.path)
            # Older versions of Arrow declared every time of day to be in UTC.
            by_arrow = ARROW_SCHEMA in (stored.metadata or {})
            for name, own in _logical_types(stored).items():
                if own == "Interval" or (own == ZONED_TIME and not by_arrow):
                    raise _refusal(part, name, own, "which that format would lose")

    def row_groups(self) -> list[FilePart]:
        """A single file, in parts."""
        stored = pq.read_metadata(self.path)
        sizes = [stored.row_group(i).num_rows for i in range(stored.num_row_groups)]
        return [
            FilePart(self.label, rows, self.path, f"part-{i:06}.parquet", {}, i, end - rows)
            for i, (rows, end) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        ]

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        self.rewrite_part(self.parts[0], file, filler)

    def rewrite_part(
        self, part: FilePart, file: BinaryIO, filler: BatchFiller, stamp: str = ""
    ) -> None:
        with _open(part.path, self._unit) as opened:
            schema = self.widened(_schema(opened), filler)
        with pq.ParquetWriter(file, schema, **_settings(part)) as writer:
            for table in self.filled_as(schema, [part], filler):
                writer.write_table(table)
            if stamp:
                writer.add_key_value_metadata({STAMP: stamp})

    @staticmethod
    def write(tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: Source) -> None:
        settings = _settings(origin.parts[0]) if isinstance(origin, ParquetData) else {}
        tables = map(without_views, tables)  # the writer cannot take Polars' categories
        first = next(tables)
        with pq.ParquetWriter(file, first.schema, **settings) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def stamp_of(path: Path) -> str | None:
    """What a part of an output folder was made from; None for any other file."""
    try:
        stamp = (pq.read_metadata(path).metadata or {}).get(STAMP)
    except (OSError, pa.ArrowException):
        return None
    return stamp and stamp.decode()


def _dataset(path: Path) -> ds.Dataset:
    """A partition's values are numbers only if that loses no spelling, as it would in site=007."""
    data = ds.dataset(path, partitioning="hive")
    texts = {
        key
        for file, values in _partition_values(data).items()
        for key, value in values.items()
        if isinstance(value, int) and f"{key}={value}" not in map(unquote, Path(file).parts)
    }
    if not texts:
        return data
    schema = with_types(data.partitioning.schema, dict.fromkeys(texts, pa.string()))
    return ds.dataset(path, partitioning=ds.partitioning(schema, flavor="hive"))


def _partition_values(data: ds.Dataset) -> dict[str, dict[str, Any]]:
    return {f.path: ds.get_partition_keys(f.partition_expression) for f in data.get_fragments()}


def _schema(opened: pq.ParquetFile) -> pa.Schema:
    """With the footer's keys, which Arrow leaves out if the file stores an Arrow schema."""
    metadata = (opened.schema_arrow.metadata or {}) | (opened.metadata.metadata or {})
    kept = {key: value for key, value in metadata.items() if key not in (STAMP, ARROW_SCHEMA)}
    return pa.schema(opened.schema_arrow, kept)


@contextmanager
def _open(path: Path | str, int96_unit: str = "ns") -> Iterator[pq.ParquetFile]:
    """The file, set to be read page by page rather than a row group at a time."""
    settings = {"page_checksum_verification": True, "coerce_int96_timestamp_unit": int96_unit}
    with (
        decoding("Parquet"),
        pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False, **settings) as f,
    ):
        yield f


def _int96_unit(paths: list[str]) -> str:
    """The unit that holds the INT96 timestamps of Spark and Hive exactly.

    Nanoseconds overflow outside the years 1677 to 2262, and microseconds round.
    """
    far = fine = False
    for path in paths:
        with _open(path, "ns") as finer, _open(path, "us") as wider:
            for name in (column.path for column in finer.schema if column.physical_type == "INT96"):
                batches = (own.iter_batches(columns=[name]) for own in (finer, wider))
                for pair in zip(*batches, strict=True):
                    nanos, micros = (_ticks(batch[0]) for batch in pair)
                    far |= bool((abs(micros) >= 2**63 // 1000).any())
                    fine |= bool((nanos != micros * 1000).any())  # both sides overflow alike
    if far and fine:
        raise ValueError(
            "its INT96 timestamps have both nanoseconds and years outside 1677 to 2262, which "
            "cannot be copied exactly; store them in microseconds"
        )
    return "us" if far else "ns"


def _ticks(times: pa.Array) -> np.ndarray:
    while pa.types.is_nested(times.type):
        times = times.field(0) if pa.types.is_struct(times.type) else times.values
    return times.drop_null().cast(pa.int64()).to_numpy()


def _logical_types(stored: pq.FileMetaData) -> dict[str, str]:
    types = {column.path: json.loads(column.logical_type.to_json()) for column in stored.schema}
    return {
        name: ZONED_TIME if own["Type"] == "Time" and own["isAdjustedToUTC"] else own["Type"]
        for name, own in types.items()
    }


def _refusal(part: FilePart, name: str, kind: str, reason: str) -> ValueError:
    return ValueError(
        f"{part.label}: column {name!r} has Parquet's type {kind}, {reason}; save it as text"
    )


def _settings(part: FilePart) -> dict[str, Any]:
    """How to write a file like this part."""
    stored = pq.read_metadata(part.path)
    types = _logical_types(stored)
    for name, kind in types.items():
        if kind not in COPIED:
            raise _refusal(part, name, kind, "which Arrow cannot write")
        if kind == ZONED_TIME and "Time" in types.values():
            raise _refusal(part, name, kind, "which Arrow cannot write beside a Time without one")
    group = range(stored.num_columns if stored.num_row_groups else 0)
    codecs = (stored.row_group(0).column(j).compression for j in group)
    codec = next((codec for codec in codecs if codec != "UNCOMPRESSED"), "NONE")
    int96 = any(column.physical_type == "INT96" for column in stored.schema)
    return {
        "compression": codec.removesuffix("_RAW"),
        "use_deprecated_int96_timestamps": int96 and "Timestamp" not in types.values(),
        "write_time_adjusted_to_utc": ZONED_TIME in types.values(),
        "write_page_checksum": True,
    }
