"""Write a filled table in another format. Values carry over; their spelling does not."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from .formats import SUFFIXES, open_source
from .output import new_file
from .source import Source, reading


def is_conversion(source: Source, output: str) -> bool:
    return SUFFIXES.get(Path(output).suffix.lower(), source.kind) != source.kind


@contextmanager
def converting(source: Source, flags: Namespace) -> Iterator[Namespace]:
    """Flags that send the output to a scratch file, which is converted when the block ends."""
    with tempfile.TemporaryDirectory(prefix="torchimpute-") as folder:
        scratch = Namespace(**vars(flags) | {"output": str(Path(folder, "filled"))})
        yield scratch
        scratch.header = source.named
        with open_source(scratch.output, scratch) as filled, new_file(flags.output) as file:
            filled.survey(filled.names, categorical=filled.names)  # so no column is refused
            with reading(f"cannot write {flags.output}"):
                _write(filled, file, Path(flags.output).suffix.lower())


def _write(filled: Source, file: BinaryIO, suffix: str) -> None:
    tables = filled.tables(filled.names)
    if (first := next(tables, None)) is None:
        raise ValueError("there are no rows")
    if suffix == ".npy":
        return _write_array(chain([first], tables), (filled.rows, len(filled.names)), file)
    if SUFFIXES[suffix] == "Parquet":
        writer = pq.ParquetWriter(file, first.schema)
    else:
        sep = "\t" if suffix == ".tsv" else ","
        options = pyarrow.csv.WriteOptions(include_header=filled.named, delimiter=sep)
        writer = pyarrow.csv.CSVWriter(file, first.schema, write_options=options)
    with writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_array(tables: Iterator[pa.Table], shape: tuple[int, int], file: BinaryIO) -> None:
    header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for table in tables:
        columns = [column.to_numpy() for column in table.columns]
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.drop_null().to_numpy().dtype.kind not in "biuf":
                raise ValueError(f"column {name!r} does not hold numbers; use CSV or Parquet")
        file.write(np.column_stack(columns).astype(float).tobytes())
