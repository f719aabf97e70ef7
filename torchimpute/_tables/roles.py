"""Decide whether a frame's column is a number or a category, or is left alone."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from .._core.encodings.encoding import MAX_CATEGORIES, TooManyCategories
from . import contents, dates
from .cells import NUMERAL, STATUS
from .columns import (
    DATES,
    FLAGS,
    FREE_TEXT,
    IDENTIFIERS,
    NO_VALUES,
    TICKS,
    UNSUPPORTED,
    Column,
    is_number,
    label,
)
from .contents import Contents
from .series import is_categorical, levels_of
from .settings import Setting
from .widening import EXACT_INTEGERS

FEW = 10  # distinct texts are categories if any of them repeats; more must repeat twice on average
MANY = 100  # more distinct texts than this must be short, and repeat three times on average
ENOUGH = 20  # values, before a pattern in them is taken as a sign of what the column is
MOSTLY_BLANK = 0.8  # in a column of text with a larger share of gaps, a blank means "no flag"
FLAG_NAME = re.compile(r"(.*[\W_])?(?i:[qms]?flags?|qc|qa|qualifiers?)([\W_].*)?|.*[a-z](Flag|QC)")
IDENTIFIER = re.compile(
    r"(?i:(.*[\W_]|user|customer|patient|passenger|subject|sample|order|item|row)?id"
    r"|(u?subj|case|pat|pt|hh|person|record|resp|study|site|g?u|uu)id|seqn|mrn"
    r"|row[_.]?names?|unnamed: 0|__index_level_0__)|.*[a-z]I[dD]"
)
SERIAL = re.compile(  # names that hold identifiers only if the numbers rise from row to row
    r"(?i).*(id|ident|identifier|key|code|seq|sequence|serial|no\.?|nr\.?|num|number|#)"
    r"|accession|case|participant|patient|person|record|respondent|sample|subject"
)
DATE_NAME = re.compile(r"(.*[\W_])?(?i:date|datum|dob|datetime|timestamp)([\W_].*)?|.*[a-z]Date")
MONTH_NAME = re.compile(r"(?i).*(month|period|yyyymm)")
ROW_NUMBER = re.compile(r"(?i)|[#01]|index|no\.?|nr\.?|obs|row|column[ _]?[01]")
WHEN = re.compile(r"(?i)year|date|datetime|timestamp|time|wave|visit")


def classify(series: Any, setting: Setting, numeric: bool) -> tuple[Column, Contents | None]:
    """The role of a Narwhals series and, if it is used, what it holds.

    If `numeric`, its numbers are taken for quantities. A category's values are left for the caller
    to list, from the rows that the reference keeps.
    """
    name, declared = label(series.name), setting.categorical
    found = setting.key or _read(series, setting)
    if isinstance(found, str):
        if declared and found != NO_VALUES:
            raise TypeError(
                f"categorical column {name!r} has dtype {series.dtype}; convert it to text"
            )
        return Column(name, "passed", reason=found), None
    if found.values is None:
        reason = "" if declared or numeric else _against_numbers(found)
    else:
        reason = "" if declared else _against_categories(found)
    if not reason and len(found.values or ()) > MAX_CATEGORIES:
        if declared:
            raise TooManyCategories(str(name), len(found.values or ()))
        reason = f"more than {MAX_CATEGORIES:,} categories"
    if reason:
        return Column(name, "passed", reason=reason), None
    return Column(name, "category" if declared or found.values is not None else "number"), found


def _read(series: Any, setting: Setting) -> Contents | str:
    """What the series holds, or why it is neither numbers nor categories."""
    dtype, declared = series.dtype, setting.categorical
    if dtype.is_numeric() or dtype.is_boolean():
        found = contents.read(series, setting.markers)
        inexact = declared and dtype.is_integer() and (abs(found.cells) >= EXACT_INTEGERS).any()
        return contents.read(series, setting.markers, as_values=True) if inexact else found
    if series.null_count() == len(series):
        return NO_VALUES
    if type(dtype).__name__ not in ("String", "Object", "Categorical", "Enum"):
        return DATES if dtype.is_temporal() else UNSUPPORTED
    try:
        found = contents.read(series, setting.markers)
    except TypeError:  # lists or dictionaries in a pandas column
        return UNSUPPORTED
    if not found.values:
        return NO_VALUES
    if not is_categorical(series) and all(map(is_number, found.values)):
        return Contents(series, found.numbers("x"))
    with suppress(ValueError):  # text with other words in it stays text
        censored = found if declared else found.as_censored(setting)
        if censored.limits is not None and not np.isnan(censored.limits).all():
            return censored
    return found


def _against_categories(found: Contents) -> str:
    """The reason not to take these values for categories, or "" if there is none."""
    series, values, count = found.series, found.values or [], len(found.present)
    if series.dtype.is_boolean():
        return TICKS if values == [True] and count < len(series) else _as_flags(found)
    typed, texts = is_categorical(series), [str(value) for value in values[:1000]]
    if not typed and all(dates.DATE.fullmatch(text) for text in texts):
        return DATES
    only_value = len(texts) == 1 and len(levels_of(series)[0]) <= 1
    if only_value or {text.strip().lower() for text in texts} == {"x"}:
        return TICKS
    if not any(text.strip(";,| ") for text in texts):  # separators alone, as in an empty list
        return NO_VALUES
    if typed:
        reason = FREE_TEXT if MANY < len(values) == count else ""
    else:
        reason = _against_text(str(series.name), texts, len(values), count)
    return reason or (FLAGS if count < (1 - MOSTLY_BLANK) * len(series) else _as_flags(found))


def _against_text(name: str, texts: list[str], distinct: int, count: int) -> str:
    """`texts` are some of the `distinct` values of `count` cells."""
    bare = (re.sub(STATUS, "", text) for text in texts)
    numerals = sum(all(map(NUMERAL.fullmatch, text.split(";"))) for text in bare)
    if len(texts) > FEW and numerals > 0.9 * len(texts):
        return "numbers stored as text"
    if distinct > MANY:
        prose = sum(text.count(" ") for text in texts) > 6 * len(texts)
        if prose or 3 * distinct > count or IDENTIFIER.fullmatch(name):
            return FREE_TEXT
    return FREE_TEXT if distinct > max(1, min(FEW, count - 1), count // 2) else ""


def _as_flags(found: Contents) -> str:
    """FLAGS if the name is like "Temp Flag" and a blank is the commonest entry, else empty."""
    if not FLAG_NAME.fullmatch(str(found.series.name)):
        return ""
    counts = np.unique(found.present, return_counts=True)[1]
    return FLAGS if len(found.cells) - counts.sum() > counts.max(initial=0) else ""


def _against_numbers(found: Contents) -> str:
    """The reason not to take these numbers for quantities, or "" if there is none."""
    name, values, rows = str(found.series.name), found.present, len(found.cells)
    if not all((part == part.round()).all() for part in (values[:ENOUGH], values)):
        return ""
    if not len(values) or np.isinf(values).any():
        return ""
    if _are_identifiers(name, values, len(values) == rows, found.series.dtype.is_integer()):
        return IDENTIFIERS
    if rows - len(values) >= 3 and (values == 1).all():
        return TICKS
    if _are_dates(name, values):
        return DATES
    return _as_flags(found) if len(np.unique(values[:1000])) <= FEW else ""


def _are_identifiers(name: str, whole: np.ndarray, complete: bool, integer: bool) -> bool:
    """Whole numbers may be years or counts too, so the name must suggest an identifier."""
    enough, rising = len(whole) >= ENOUGH, len(whole) > 2 and bool((np.diff(whole) > 0).all())
    if IDENTIFIER.fullmatch(name):
        return complete or enough or rising
    vague = SERIAL.fullmatch(name) or (ROW_NUMBER.fullmatch(name) and complete and integer)
    return bool(vague) and enough and rising


def _are_dates(name: str, whole: np.ndarray) -> bool:
    """Dates such as 20240301 and, under a date's name, counts of days or seconds such as 45352."""
    if whole.min() < 10_000:
        return False
    if DATE_NAME.fullmatch(name):
        return True
    values = np.unique(whole[:1000])
    digits = len(f"{values[0]:.0f}")
    # One number in 27 of those near 20,000,000 is a date, so five of them are no accident.
    telling = len(values) >= 5 and digits > 6
    if not (telling or WHEN.fullmatch(name) or MONTH_NAME.fullmatch(name)):
        return False
    texts = (f"{value:.0f}" for value in values)
    return len(dates.parse(texts, dates.COMPACT.get(digits, ""))) == len(values)
