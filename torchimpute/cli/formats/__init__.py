"""The formats, and which of them a file or an output name stands for."""

import re
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..source import Source, naming_errors
from . import compression
from .delimited import TextFile
from .excel import Workbook
from .ipc import ArrowFile
from .npy import ArrayFile
from .parquet import ParquetData
from .sas import SasFile
from .spss import SpssFile
from .stata import StataFile

FORMATS = (TextFile, ParquetData, ArrowFile, ArrayFile, Workbook, StataFile, SpssFile, SasFile)
SUFFIXES: dict[str, type[Source]] = {suffix: kind for kind in FORMATS for suffix in kind.suffixes}
FOREIGN = re.compile(
    r"\.(jsonl?|ndjson|xml|html?|ya?ml|md|pdf|docx?|xlsb?|ods|numbers|por|rds|rda|rdata|fst|mat"
    r"|h5|h5ad|hdf5?|nc|zarr|npz|pt|pkl|pickle|orc|avro|db|sqlite3?|duckdb|dbf|arff"
    r"|zip|7z|rar|tar|tgz|lz4|lzma|br|z)"
)
CHOICE = ".csv, .tsv, .parquet, .arrow, .xlsx, .dta, .sav or .npy"


def suffix_of(name: str) -> str:
    """That of the table's format, under any compression."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in compression.CODECS else path.suffix


@contextmanager
def open_source(name: str, flags: Namespace) -> Iterator[Source]:
    path, label, suffix = Path(name), "standard input" if name == "-" else name, suffix_of(name)
    if name != "-" and path.is_dir():
        yield ParquetData(path, name, flags)
        return
    if FOREIGN.fullmatch(suffix):
        raise ValueError(f"cannot read {name}; unpack it, or save it as {CHOICE}")
    with ExitStack() as stack:
        if name == "-" or not path.is_file():  # a stream can be read only once
            stream = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
            path = _scratch(stack)
            with compression.scratch_failures(label), path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        if codec := compression.codec_of(_start(path)):
            with naming_errors(label), compression.scratch_failures(label):
                compression.unpack(codec, path, path := _scratch(stack))
        start = _start(path)
        begun = (kind for kind in FORMATS if re.match(kind.magic, start) and b"\0" in start)
        yield next(begun, SUFFIXES.get(suffix, TextFile))(path, label, flags)


def format_of(output: str, source: Source) -> type[Source]:
    """The format that an output's name asks for. A name that asks for none keeps the input's."""
    suffix = suffix_of(output)
    kind = SUFFIXES.get(suffix, type(source))
    if FOREIGN.fullmatch(suffix) or kind is SasFile:
        raise ValueError(f"cannot write {output} in that format; end its name in {CHOICE}")
    if type(source) is Workbook and {suffix, suffix_of(source.flags.input)} == {".xlsx", ".xlsm"}:
        raise ValueError(f"cannot write {output}: .xlsm is for macros; keep the input's suffix")
    return kind


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torchimpute-")), "input")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)
