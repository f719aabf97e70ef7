"""Where a command writes: checked before any work, so that nothing is destroyed or exposed."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .._atomic import EVERYONE, Readers, is_stream, naming_failures, replacing

STDIN, STDOUT = 0, 1
# How a saved imputer begins: it is torch's archive of a dictionary whose first key is "header".
MODEL = re.compile(rb"PK\x03\x04.*/data\.pkl.*X\x06\0\0\0header", re.DOTALL)


@contextmanager
def new_file(name: str, readers: Readers) -> Iterator[BinaryIO]:
    """A file that takes the place of `name` if the block ends well."""
    if name == "-" or _same_file(name, STDOUT):
        with naming_failures("standard output"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
    else:
        with replacing(name, readers) as file:
            yield file


def is_streamed(name: str) -> bool:
    """Whether what is written there cannot be taken back."""
    return name == "-" or _same_file(name, STDOUT) or is_stream(name)


def readers_of(output: str, table: str, reference: str | None = None) -> Readers:
    """Who may read the output. A file that is filled in place keeps the readers that it has."""
    if overwrites(output, table):
        return EVERYONE
    paths = [_input(name) for name in (table, reference) if name]
    paths += [inner for name in paths if isinstance(name, str) for inner in _contents(name)]
    return Readers.of(path for path in paths if os.path.exists(path) and not is_stream(path))


def overwrites(output: str, name: str) -> bool:
    """Whether the output is this input, under any name, link or redirection."""
    return _same_file(STDOUT if output == "-" else output, _input(name))


def protect(output: str, *inputs: str | None) -> None:
    """Refuse an output that is one of these files or folders, lies in one, or holds one."""
    target = Path(output).resolve()
    for name in filter(None, inputs):
        if overwrites(output, name):
            raise ValueError(f"writing {output} would destroy {name}; name another output")
        path = Path(name).resolve()
        nested = target.is_relative_to(path) or path.is_relative_to(target)
        linked = any(overwrites(output, part) for part in _contents(name))
        if linked or (nested and "-" not in (output, name)):
            raise ValueError(f"{output} overlaps the input {name}; name an output beside it")


def check_in_place(name: str, keeps_everything: bool) -> None:
    """The input may be the only copy, so only a faithful one takes its place."""
    if name == "-" or not keeps_everything:
        raise ValueError(
            f"writing {name} would destroy the input, since the output is more than a filled copy "
            "of it; name another output"
        )
    if hasattr(os, "geteuid") and os.geteuid() not in (0, os.stat(name).st_uid):
        raise ValueError(f"{name} is another user's, and would become yours; name another output")


def check_file(name: str, is_model: bool = False) -> None:
    """Refuse a folder. A model replaces only a model, and a table never does."""
    if name == "-":
        return
    if os.path.isdir(name) or name.endswith(os.sep):
        raise ValueError(f"{name} is a folder; name a file")
    if os.path.isfile(name) and os.path.getsize(name):
        with open(name, "rb") as file:
            holds_model = bool(MODEL.match(file.read(512)))
        if holds_model != is_model:
            raise ValueError(
                f"writing {name} would destroy it, and it is {'a' if holds_model else 'no'} saved "
                "model; name another output, or remove that file"
            )


def check_writable(name: str) -> None:
    """Fail now rather than after the work."""
    if name == "-" or is_stream(name):
        return
    folder = Path(name).resolve().parent
    if not folder.is_dir():
        raise ValueError(f"cannot write {name}: its folder does not exist; create it first")
    if not all(os.access(path, os.W_OK) for path in (folder, name) if os.path.exists(path)):
        raise ValueError(f"cannot write {name}: permission denied")


def _input(name: str) -> str | int:
    return STDIN if name == "-" else name


def _contents(name: str) -> list[str]:
    """The files and folders of a data set, without those that Parquet's readers skip."""
    return [str(path) for path in Path(name).rglob("[!._]*")]


def _same_file(one: str | int, other: str | int) -> bool:
    return os.path.isfile(one) and os.path.isfile(other) and os.path.samefile(one, other)
