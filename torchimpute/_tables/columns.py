"""What each column of a data frame is to the imputer: a number, a category, or left alone."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._core.encodings import MAX_CATEGORIES, TooManyCategories

Label = str | int | float | bool

TIME, GROUP, DATES = "the time", "the group", "dates or times"  # reasons to pass a column through
FEW = 10  # distinct texts are categories if any of them repeats; more must repeat twice on average
ENOUGH = 20  # values, to overrule a gap or a vague name in judging a column to hold identifiers
IDENTIFIER = re.compile(
    r"(?i:(.*[\W_]|user|customer|patient|passenger|subject|sample|order|item|row)?id"
    r"|row_?names?|unnamed: 0|__index_level_0__)|.*[a-z]I[dD]"
)
ROW_NUMBER = re.compile(r"(?i)|[#01]|index|no\.?|nr\.?|obs|row|column[ _]?[01]")
WHEN = re.compile(r"(?i)year|date|datetime|timestamp|time|wave|visit")
WHOSE = re.compile(r"(?i)(station|site|sensor|device|patient|subject|participant|country|firm)s?")
DATE = re.compile(
    r"(\d{1,4}([-/.])\d\d?\2\d\d?(\d\d)?|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4})([ T].*)?"
    r"|\d\d?:\d\d(:[\d.]+)?( ?[AP]M)?"
)
NUMERAL = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s*")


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


def floats(series: Any) -> np.ndarray:
    """The cells of a numeric Narwhals series that are not null."""
    cells = series.drop_nulls() if series.null_count() else series
    if cells.implementation.is_polars():  # NumPy has nothing for its 128-bit types
        cells = cells.to_native().cast(float)
    return cells.to_numpy().astype(float, copy=False)


def classify(series: Any, declared: bool) -> Column:
    """The role of a Narwhals series. It is `declared` if `categorical` names it."""
    name, dtype = label(series.name), series.dtype
    if declared and dtype.is_integer() and (np.abs(floats(series)) >= 2**53).any():
        return _by_values(name, series.drop_nulls(), declared, typed=True)  # floats would blur them
    if dtype.is_numeric():
        if not declared and _is_identifier(series):
            return Column(name, "passed", reason="identifiers")
        return Column(name, "category" if declared else "number")
    if dtype.is_boolean():
        return Column(name, "category", (False, True))
    kind = type(dtype).__name__
    if series.null_count() == len(series):
        reason = "no values"
    elif dtype.is_temporal():
        reason = DATES
    elif kind not in ("String", "Object", "Categorical", "Enum"):
        reason = "an unsupported dtype"
    else:
        return _by_values(name, series.drop_nulls(), declared, kind in ("Categorical", "Enum"))
    if declared and reason != "no values":
        raise TypeError(f"categorical column {name!r} has dtype {dtype}; convert it to text")
    return Column(name, "passed", reason=reason)


def likely_keys(frame: Any, columns: Sequence[Column]) -> tuple[str | None, str | None]:
    """The names of a Narwhals frame's columns that plainly hold a time and a unit, if any do."""
    time = group = None
    for j, column in enumerate(columns):
        name, numeric = str(column.name), column.role == "number"
        if column.reason == DATES or (numeric and WHEN.fullmatch(name)):
            time = time or name
        elif not group and (IDENTIFIER.fullmatch(name) or WHOSE.fullmatch(name)):
            unusable = column.reason in ("an unsupported dtype", "no values")
            group = name if not unusable and 1 < frame[:, j].n_unique() <= len(frame) / 2 else None
    return time, group


def _by_values(name: Label, present: Any, declared: bool, typed: bool) -> Column:
    try:
        values = present.unique().to_list()
    except TypeError:  # lists or dictionaries in a pandas column
        return Column(name, "passed", reason="an unsupported dtype")
    if not typed and all(map(is_number, values)):
        return Column(name, "category" if declared else "number")
    if len(values) > MAX_CATEGORIES and declared:
        raise TooManyCategories(str(name), len(values))
    if not (declared or typed) and (reason := _doubt(values, len(present))):
        return Column(name, "passed", reason=reason)
    if len(values) > MAX_CATEGORIES:
        return Column(name, "passed", reason=f"more than {MAX_CATEGORIES} categories")
    labels = sorted(set(map(label, values)), key=lambda value: (isinstance(value, str), value))
    return Column(name, "category", tuple(labels))


def _doubt(values: list[Any], count: int) -> str:
    """Why these distinct values of `count` cells are not categories, if they are not."""
    texts = [str(value) for value in values[:1000]]
    if all(DATE.fullmatch(text) for text in texts):
        return DATES
    if len(texts) > FEW and sum(bool(NUMERAL.fullmatch(text)) for text in texts) > 0.9 * len(texts):
        return "numbers stored as text"
    most = max(1, min(FEW, count - 1), count // 2)
    return "identifiers or free text" if len(values) > most else ""


def _is_identifier(series: Any) -> bool:
    """Whole numbers could as well be years or counts, so the name has to agree."""
    named, blank = (pattern.fullmatch(str(series.name)) for pattern in (IDENTIFIER, ROW_NUMBER))
    if not (named or (blank and series.dtype.is_integer())):
        return False
    values = floats(series)
    values = values[~np.isnan(values)]
    complete, enough = len(values) == len(series), len(values) >= ENOUGH
    likely = (complete or enough) if named else complete and enough and (np.diff(values) > 0).all()
    return bool(likely and (values == values.round()).all())
