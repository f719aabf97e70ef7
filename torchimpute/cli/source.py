"""What the commands need from a file, whatever its format."""

import re
from abc import ABC, abstractmethod
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from tqdm import tqdm

from .._tables.cells import NUMERAL
from .._tables.columns import Column, listing
from .filling import BatchFiller

BATCH_CELLS = 2**19
BATCH_ROWS = 2**15


class Source(ABC):
    """A table on disk, which can be read in batches any number of times. One class a format."""

    suffixes: tuple[str, ...]
    magic = rb"(?!)"  # a pattern for how such a file begins
    names: list[str]
    named = True  # False where the names are only positions
    in_place = False  # whether the output replaces this file, so that nothing may be lost
    rows = 0  # known after `survey` or `match`
    censored: Mapping[str, str] = {}  # by column, the side on which a cell such as <0.3 is a gap
    nominal: Collection[str] = ()  # numeric columns that the file declares to be categories,
    ordinal: Collection[str] = ()  # and those of them that are ordered
    time_index: Sequence[str] = ()  # the column that holds a pandas index of times

    def __init__(self, path: Path, label: str, flags: Namespace) -> None:
        self.path, self.label, self.flags = path, label, flags  # `label` is as the user named it
        # What the summary will say.
        self.notes: list[str] = []
        self.alone: dict[str, str] = {}  # the columns that are not filled, each with the reason
        self.marked = defaultdict[str, set[str]](set)  # by column, the markers that were met
        with naming_errors(self):
            self.open()

    def __str__(self) -> str:
        return self.label  # which `open` may extend, as by a sheet's name

    @abstractmethod
    def open(self) -> None:
        """Find the names of the columns."""

    @abstractmethod
    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        """Check these columns before learning from them. Returns why some cannot be used."""

    @abstractmethod
    def match(self, columns: list[Column]) -> list[Column]:
        """Check a model's columns before filling them. Returns them as this file spells them."""

    @abstractmethod
    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        """The surveyed columns, with the same types in every batch and null at the gaps."""

    @abstractmethod
    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        """Time and group columns, in the batches of `tables`, whether surveyed or not."""

    def values(self, columns: list[Column]) -> Iterator[pa.Table]:
        """The columns that `match` returned, as the filler gets them."""
        return self.tables([str(column.name) for column in columns])

    @abstractmethod
    def filled(self, filler: BatchFiller) -> Iterator[pa.Table]:
        """All the columns, with the gaps filled, for any format's `write`."""

    @abstractmethod
    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        """Write a copy in the same format, with the gaps filled."""

    @staticmethod
    @abstractmethod
    def write(tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: "Source") -> None:
        """Write a new file in this format, from one or more tables that came from `origin`."""

    def check_conversion(self, kind: type["Source"], filled: Collection[str]) -> None:  # noqa: B027
        """Refuse, or add to the notes, what a new file of this `kind` would lose."""

    def flags_to_save(self) -> dict[str, Any]:
        """What a model keeps of how this file was read, besides the markers."""
        return {"no_default_na": self.flags.no_default_na}

    def follow(self, saved: Mapping[str, Any]) -> None:
        """Read this file as the one that a model was fitted on, given its `flags_to_save`."""
        self.flags.no_default_na |= saved.get("no_default_na", False)

    def mark(self, name: str, markers: Iterable[Any]) -> None:
        """Add a model's markers to those of the flags."""
        self.markers[name] = {str(m).removesuffix(".0"): "" for m in markers} | self.markers[name]

    @cached_property
    def markers(self) -> dict[str, dict[str, str]]:
        """For each column, the markers that the flags give it, each with its --na if it has one."""
        found: dict[str, dict[str, str]] = {name: {} for name in self.names}
        for column, values in self.flags.options.get("missing_values", ()):
            strict = not self.flags.input_columns  # a reference may lack a column of the input
            names = (
                resolve([column], self.names, "--missing-values", strict) if column else self.names
            )
            for name in names:
                found[name] |= dict.fromkeys(values, "")
        for given in self.flags.na:
            names, marker = self.names, given
            if pair := re.fullmatch(r"(.*[^<>])=(.*)", given):  # <=0.3 is a marker as a whole
                # So is x=y, if there is no column x. In x=99, x has to be a column.
                in_input = resolve([pair[1]], self.flags.input_columns, "--na", strict=False)
                strict = bool(NUMERAL.fullmatch(pair[2])) and not in_input
                if (columns := resolve([pair[1]], self.names, "--na", strict)) or in_input:
                    names, marker = columns, pair[2]
            for name in names:
                found[name][marker] = given
        return found


def counted_rows(columns: dict[str, Any], rows: int) -> pa.Table:
    """A table of these columns, which has its length even if there are none."""
    return pa.table(columns or {"": pa.nulls(rows)})


def batch_rows(width: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_CELLS // max(1, width)))


def bar(flags: Namespace, task: str, total: int | None = None) -> Any:
    """A progress bar over rows, if one is wanted."""
    quiet = not flags.progress
    return tqdm(desc=task, total=total, unit=" rows", unit_scale=True, leave=False, disable=quiet)


def resolve(
    wanted: Iterable[str] | None, names: Sequence[str], flag: str, strict: bool = True
) -> list[str]:
    """The columns that a flag lists by name, by position or by a pattern such as LFQ*."""
    found = []
    for word in wanted or ():
        literal = word.replace("[", "[[]")  # as in 'Coverage * [%]'
        if word in names:
            found.append(word)
        elif word.removeprefix("-").isdecimal() and -len(names) <= int(word) < len(names):
            found.append(names[int(word)])
        elif matches := [n for n in names if fnmatchcase(n, word) or fnmatchcase(n, literal)]:
            found += matches
        elif len(alike := [n for n in names if n.casefold() == word.casefold()]) == 1:
            found += alike
        elif strict:
            raise ValueError(f"{flag} names {word!r}, but the file has {listing(names, 20)}")
    return found


@contextmanager
def naming_errors(label: object) -> Iterator[None]:
    """Name the file in errors about its contents."""
    try:
        yield
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"{label}: {error}") from error


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Around a library that parses a file. Each has errors of its own for damaged input."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # not the file's fault
            raise
        raise ValueError(
            f"this is damaged, or not {kind} ({str(error).strip()}); save or fetch it again"
        ) from error
