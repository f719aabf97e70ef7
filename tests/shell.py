"""Run the command line in this process, in a test's own folder."""

import csv
import io
import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from torchimpute.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Shell:
    def __init__(self, capture):
        self.capture = capture

    def run(self, *arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return Result(status, *self.capture.readouterr())

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.status == 0, result.err
        return result

    def refuses(self, *arguments):
        """The error, which must be one line and leave the folder as it was."""
        before = snapshot()
        status, out, err = self.run(*arguments)
        assert status in (1, 2) and out == ""
        assert err.startswith("torchimpute: error: ") and err.count("\n") == 1
        assert snapshot() == before
        return err

    def fill(self, text, *flags):
        """The filled text of a CSV file, and the summary."""
        Path("in.csv").write_bytes(text.encode())
        summary = self("fill", "in.csv", "-o", "out.csv", *flags).err
        return Path("out.csv").read_bytes().decode(), summary

    def refuses_text(self, text, *flags):
        Path("in.csv").write_bytes(text.encode())
        return self.refuses("fill", "in.csv", "-o", "out.csv", *flags)


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@contextmanager
def full_disk(size):
    """No file can grow past `size` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def umask(mask):
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def cells_of(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))
