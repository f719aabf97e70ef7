"""NumPy's .npy files, read a batch at a time."""

import math
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from ..._tables.columns import Column
from ..filling import BatchFiller
from ..source import batch_rows, counted_rows, reading
from .typed import with_gaps


class ArrayFile:
    kind = ".npy"
    censored: Collection[str] = ()
    named = False

    def __init__(self, path: Path, label: str, flags: Namespace) -> None:
        self.path, self.label, self.flags, self.notes = path, label, flags, list[str]()
        with reading(label):
            array = np.load(path, mmap_mode="r")
            if array.ndim < 2 or array.dtype.kind not in "biuf" or array.itemsize > 8:
                raise ValueError(
                    f"the array has shape {array.shape} and dtype {array.dtype}; save numbers of "
                    "at most 64 bits with shape (rows, columns)"
                )
        self._shape, self._dtype = array.shape, array.dtype
        self.names, self.rows = list(map(str, range(array.shape[-1]))), math.prod(array.shape[:-1])

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        return {}

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        return (table for _, table in self._batches(names))

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        if len(self._shape) > 2:
            raise ValueError(
                f"{self.label} has shape {self._shape}, and --time and --group take (rows, "
                "columns); fill it in Python, or give each series a number in a column"
            )
        for block, _ in self._batches([]):
            yield counted_rows({name: block[:, int(name)] for name in names}, len(block))

    def values(self, columns: list[Column]) -> Iterator[pa.Table]:
        return self.tables([str(column.name) for column in columns])

    def match(self, columns: list[Column]) -> list[Column]:
        if texts := [column.name for column in columns if column.categories]:
            raise ValueError(
                f"{self.label}: column {texts[0]} holds text categories in the model, which an "
                "array cannot; use CSV or Parquet"
            )
        return columns

    def rewrite(self, file: BinaryIO, filler: BatchFiller) -> None:
        dtype = np.dtype(float) if filler.added and self._dtype.kind != "f" else self._dtype
        shape = (*self._shape[:-1], len(self.names) + len(filler.added))
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for block, table in self._batches(filler.names):
            filled = filler.fill(table)
            for name, gaps in zip(filler.names, filled.missing.T, strict=True):
                block[gaps, int(name)] = filled.table[name].to_numpy()[gaps]
            file.write(np.column_stack([block, *filled.added]).astype(dtype).tobytes())

    def _batches(self, names: list[str]) -> Iterator[tuple[np.ndarray, pa.Table]]:
        step, done = batch_rows(math.prod(self._shape[1:])), 0
        for start in range(0, self._shape[0], step):
            # Mapped anew each time, so that the pages already read leave this process.
            block = np.load(self.path, mmap_mode="r")[start : start + step]
            block = np.array(block, self._dtype.newbyteorder("=")).reshape(-1, len(self.names))
            with reading(self.label):
                table = pa.table({name: block[:, int(name)] for name in names})
                table = with_gaps(table, self.flags.na, done)
            yield block, table
            done += len(block)
