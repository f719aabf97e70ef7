"""NumPy's .npy files, read a batch at a time."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ..._tables.arrow import plain
from ..._tables.columns import Column
from ..filling import BatchFiller
from ..source import Source, batch_rows, decoding
from .typed import FilePart, Typed


class ArrayFile(Typed):
    suffixes = (".npy",)
    magic = rb"\x93NUMPY"
    named = False

    def open(self) -> None:
        with decoding("a file from numpy.save"):
            array = np.lib.format.open_memmap(self.path, "r")
        if array.ndim < 2 or array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise ValueError(
                f"the array has shape {array.shape} and dtype {array.dtype}; save numbers of at "
                "most 64 bits with shape (rows, columns)"
            )
        self.shape, self.dtype = array.shape, array.dtype
        kind = pa.from_numpy_dtype(array.dtype.newbyteorder("="))
        schema = pa.schema((str(j), kind) for j in range(array.shape[-1]))
        self.set_schema(schema, [FilePart(self.label, math.prod(array.shape[:-1]), self.path)])

    def read(self, part: FilePart, names: list[str]) -> Iterator[pa.Table]:
        step = batch_rows(math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            # Mapped anew each time, so that the pages already read leave this process.
            block = np.load(self.path, mmap_mode="r")[start : start + step]
            block = np.array(block, self.dtype.newbyteorder("=")).reshape(-1, len(self.names))
            yield pa.table({name: block[:, int(name)] for name in names})

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        if len(self.shape) > 2:
            raise ValueError(
                f"{self.label} has shape {self.shape}, and --time and --group take (rows, "
                "columns); fill it in Python, or give each series a number in a column"
            )
        return super().keys(names)

    def match(self, columns: list[Column]) -> list[Column]:
        if texts := [column.name for column in columns if column.categories]:
            raise ValueError(
                f"{self.label}: column {texts[0]} holds text categories in the model, which an "
                "array cannot; use CSV or Parquet"
            )
        return columns

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        kinds = self.widened(self.schema, filler).types[: len(self.names)]
        dtype = np.result_type(*{kind.to_pandas_dtype() for kind in kinds})  # one for all columns
        dtype = np.dtype(float) if filler.added and dtype.kind != "f" else dtype
        dtype = dtype.newbyteorder(self.dtype.byteorder)
        shape = (*self.shape[:-1], len(self.names) + len(filler.added))
        _write(self.filled(filler), file, shape, dtype)

    @staticmethod
    def write(tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: Source) -> None:
        first = next(tables)
        shape = (origin.rows * (origin.flags.draws or 1), first.num_columns)
        _write(chain([first], tables), file, shape, np.dtype(float))


def _write(tables: Iterator[pa.Table], file: BinaryIO, shape: tuple[int, ...], dtype: Any) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for table in tables:
        columns = list(map(plain, table.columns))
        for name, column in zip(table.column_names, columns, strict=True):
            values = column.drop_null().to_numpy()
            exact = values.dtype.kind in "bf" or not len(values)
            if not (exact or (values.dtype.kind in "iu" and _fit(values, dtype))):
                raise ValueError(
                    f"column {name!r} does not hold numbers that fit {dtype}; use CSV or Parquet"
                )
        file.write(np.column_stack(columns).astype(dtype).tobytes())


def _fit(integers: np.ndarray, dtype: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((integers.astype(dtype).astype(integers.dtype) == integers).all())
