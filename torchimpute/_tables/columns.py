"""A column of a data frame as the imputer knows it, and the words for columns in messages."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

Label = str | int | float | bool

# Reasons to pass a column through.
TIME, GROUP, DATES = "the time", "the group", "dates or times"
TICKS, IDENTIFIERS = "a single value, as in a tick box", "identifiers"
FREE_TEXT = "identifiers or free text"
FLAGS, NO_VALUES, UNSUPPORTED = "flags, mostly blank", "no values", "an unsupported dtype"


class Column(NamedTuple):
    """A column of the data frame that an imputer was fitted on.

    Attributes:
        name: The column's name.
        role: "number", "category", or "passed" for a column that is neither read nor filled.
        categories: A category's values, in the order of their codes. Empty for a numeric column
            named in `categorical`, whose numbers are their own codes.
        reason: Why the column is passed through.
    """

    name: Label
    role: str
    categories: tuple[Label, ...] = ()
    reason: str = ""


def used(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.role != "passed"]


def passed(columns: Sequence[Column]) -> dict[Label, str]:
    """The columns that are not used, each with the reason."""
    return {column.name: column.reason for column in columns if column.role == "passed"}


def printable(name: object) -> str:
    """A name on one line, without the characters that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(name))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table as text, with its first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )


def listing(names: Sequence[Label], most: int = 8) -> str:
    """As in "column 'a'", or "columns 1, 2 and 5"."""
    words = [repr(name) for name in names[:most]]
    if len(names) > most:
        words.append(f"{len(names) - most:,} more")
    return f"columns {', '.join(words[:-1])} and {words[-1]}" if words[1:] else f"column {words[0]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def locate(column: int | str, names: Sequence[Label], option: str) -> int:
    """The position of a column that an option gives by name or by position."""
    width = len(names)
    if not (column in names if isinstance(column, str) else -width <= column < width):
        raise ValueError(
            f"{option} names column {column!r}, which the table does not have; use positions "
            f"from 0 to {width - 1}, or the names in a data frame"
        )
    return names.index(column) if isinstance(column, str) else column % width


def by_reason(reasons: Mapping[Any, str], most: int = 8) -> list[str]:
    """As in ["columns 'a' and 'b' (identifiers)", "column 'c' (no values)"]."""
    groups: dict[str, list[Label]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return [f"{listing(names, most)} ({reason})" for reason, names in groups.items()]


def label(value: Any) -> Label:
    """A name or a category as a plain value that can be saved."""
    if isinstance(value, tuple):
        return str(tuple(map(label, value)))
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if isinstance(value, Label) else str(value)


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)
