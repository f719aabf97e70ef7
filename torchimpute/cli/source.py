"""What the commands need from a file, whatever its format."""

from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

import pyarrow as pa
from tqdm import tqdm

from .._tables.columns import Column, listing

if TYPE_CHECKING:
    from .filling import BatchFiller

BATCH_CELLS = 2**19
BATCH_ROWS = 2**15


class Source(Protocol):
    """A table on disk, which can be read in batches any number of times."""

    kind: str  # "text", "Parquet" or ".npy"
    label: str  # as the user named it
    names: list[str]
    named: bool  # False where the names are only positions
    rows: int  # known after `survey` or `match`
    notes: list[str]  # what the user should know about how it was read
    censored: Collection[str]  # the columns in which a cell such as <0.3 is a gap with a limit

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        """Check these columns before learning from them. Returns why some cannot be used."""

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        """The surveyed columns, with the same types in every batch and null at the gaps."""

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        """Time and group columns, in the batches of `tables`, whether surveyed or not."""

    def values(self, columns: list[Column]) -> Iterator[pa.Table]:
        """The columns that `match` returned, as `rewrite` hands them to its filler."""

    def match(self, columns: list[Column]) -> list[Column]:
        """Check a model's columns before filling them. Returns them as this file spells them."""

    def rewrite(self, file: BinaryIO, filler: "BatchFiller") -> None:
        """Write a copy with the gaps filled."""


def counted_rows(columns: dict[str, Any], rows: int) -> pa.Table:
    """A table of these columns, which has its length even if there are none."""
    return pa.table(columns or {"": pa.nulls(rows)})


def batch_rows(width: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_CELLS // max(1, width)))


def bar(flags: Namespace, task: str, total: int | None = None) -> Any:
    """A progress bar over rows, if one is wanted."""
    quiet = not flags.progress
    return tqdm(desc=task, total=total, unit=" rows", unit_scale=True, leave=False, disable=quiet)


def resolve(wanted: Sequence[str] | None, names: list[str], flag: str) -> list[str]:
    """The columns that a flag lists by name, by position or by a pattern such as LFQ*."""
    found = []
    for word in wanted or ():
        if word in names:
            found.append(word)
        elif word.removeprefix("-").isdecimal() and -len(names) <= int(word) < len(names):
            found.append(names[int(word)])
        elif matches := [name for name in names if fnmatchcase(name, word)]:
            found += matches
        else:
            raise ValueError(f"{flag} names {word!r}, but the file has {listing(names, 20)}")
    return found


@contextmanager
def reading(label: object) -> Iterator[None]:
    """Name the file in errors about its contents."""
    try:
        yield
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"{label}: {error}") from error
