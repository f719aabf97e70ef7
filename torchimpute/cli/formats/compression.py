"""Compressed files. The input is known by its first bytes, and the output by its name."""

import bz2
import gzip
import lzma
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from ..._atomic import naming_failures
from ..source import decoding

SMALL, MOST_EXPANSION = 2**26, 200  # past this many bytes, at most this many times the packed size


def _zstd(file: BinaryIO, mode: str) -> Any:
    return (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd")


CODECS: dict[str, tuple[bytes, Callable[[BinaryIO, str], Any]]] = {
    ".gz": (rb"\x1f\x8b", lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0)),
    ".bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
    ".xz": (rb"\xfd7zXZ\x00", lzma.open),
    ".zst": (rb"\(\xb5/\xfd|P\*M\x18", _zstd),
}


def codec_of(start: bytes) -> str | None:
    return next((codec for codec, (magic, _) in CODECS.items() if re.match(magic, start)), None)


def scratch_failures(name: str) -> AbstractContextManager[None]:
    """Around the writing of a temporary copy, whose disk may be another than the file's own."""
    return naming_failures(f"{name}, by way of TMPDIR={tempfile.gettempdir()}")


def unpack(codec: str, path: Path, target: Path) -> None:
    with path.open("rb") as file, CODECS[codec][1](file, "rb") as stream, target.open("wb") as out:
        while True:
            with decoding(f"a {codec} file"):
                if not out.write(stream.read(2**20)):
                    return
            limit_expansion(file.tell(), out.tell(), "unpack it yourself")


def limit_expansion(packed: int, unpacked: int, remedy: str) -> None:
    if unpacked > max(SMALL, MOST_EXPANSION * packed):
        raise ValueError(
            f"it unpacks to over {SMALL >> 20} MiB and {MOST_EXPANSION} times its size, which is "
            f"the limit; if you trust it, {remedy}"
        )


@contextmanager
def compressing(file: BinaryIO, name: str) -> Iterator[BinaryIO]:
    """`file`, or a stream that compresses into it if `name` says so."""
    if not (codec := CODECS.get(Path(name).suffix.lower())):
        yield file
        return
    # Arrow closes the file that it writes to, so the codec gets a second file object.
    with open(file.fileno(), "wb", closefd=False) as second, codec[1](second, "wb") as stream:
        yield stream
