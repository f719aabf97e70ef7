"""Open a file, a folder or the standard input by what it holds."""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..source import Source
from .delimited import TextFile
from .npy import ArrayFile
from .parquet import ParquetData

SUFFIXES = {".csv": "text", ".tsv": "text", ".parquet": "Parquet", ".pq": "Parquet", ".npy": ".npy"}
PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz", ".xls", ".xlsx", ".ods")


@contextmanager
def open_source(name: str, flags: Namespace) -> Iterator[Source]:
    path = Path(name)
    if path.suffix.lower() in PACKED and path.is_file():
        raise ValueError(f"{name} is compressed or a workbook; unpack it, or save it as CSV")
    if name != "-" and path.is_dir():
        yield ParquetData(path, name, flags)
    elif name != "-" and path.is_file():
        yield _open_file(path, name, flags)
    else:  # a stream can be read only once
        with tempfile.TemporaryDirectory(prefix="torchimpute-") as folder:
            copy = Path(folder, "input")
            stream = nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb")
            with stream as incoming, copy.open("wb") as file:
                shutil.copyfileobj(incoming, file)
            yield _open_file(copy, "standard input" if name == "-" else name, flags)


def _open_file(path: Path, label: str, flags: Namespace) -> Source:
    with path.open("rb") as file:
        start = file.read(6)
    kind = SUFFIXES.get(path.suffix.lower())
    if kind == "Parquet" or (kind is None and start.startswith(b"PAR1")):
        return ParquetData(path, label, flags)
    if start == b"\x93NUMPY":
        return ArrayFile(path, label, flags)
    if kind == ".npy":
        raise ValueError(f"{label} is not a .npy file; write it with numpy.save")
    return TextFile(path, label, flags)
