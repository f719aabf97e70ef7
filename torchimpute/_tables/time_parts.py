"""One stamp from several columns: a date and a time, or a year, a month, a day and so on."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._options import SECONDS
from .columns import listing
from .dates import NUMERALS
from .stamps import Stamps

DAY = SECONDS["day"]
WORDS = {  # in a column's name, from the coarsest part to the finest
    "year": ("year", "years", "yr", "yyyy", "yy"),
    "quarter": ("quarter", "qtr"),
    "month": ("month", "months", "mon", "mo", "mm"),
    "week": ("week", "weeks", "wk"),
    "day": ("day", "days", "dy", "dd", "doy", "yday"),
    "hour": ("hour", "hours", "hr", "hh"),
    "minute": ("minute", "minutes", "min", "mn", "mm"),
    "second": ("second", "seconds", "sec", "ss"),
}
RANGES = {  # (next coarser part, part): the part's range. Other pairs make no stamp.
    ("", "year"): (1000, 9999),
    ("", "month"): (1, 12),
    **{("", counter): (-math.inf, math.inf) for counter in WORDS if counter in SECONDS},
    ("year", "quarter"): (1, 4),
    ("year", "month"): (1, 12),
    ("year", "week"): (0, 53),
    ("year", "day"): (0, 366),
    ("month", "day"): (1, 31),
    ("week", "day"): (0, 7),
    ("day", "hour"): (0, 24),
    ("day", "minute"): (0, 1440),
    ("day", "second"): (0, DAY),
    ("hour", "minute"): (0, 60),
    ("minute", "second"): (0, 61),
}
REMEDY = "make one column of stamps from them, and name that as the time"


def combine(
    columns: Sequence[Stamps], fitted: Sequence[str] = (), start: int = 0
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's stamp in seconds, and the spellings that say how to read later rows.

    The spelling of a column of numbers is its part, such as "month". `fitted` are those of the
    model, if there is one. Errors count rows from `start`.
    """
    pairs = list(zip(fitted or _identify(columns), columns, strict=True))
    if any(np.isnan(column.values).all() for column in columns):  # its dtype is then arbitrary
        return np.full(len(columns[0].values), np.nan), tuple(part for part, _ in pairs)
    for part, column in pairs:
        if (part in (*WORDS, NUMERALS)) != (column.kind == "number"):
            raise ValueError(
                f"time column {column.name!r} holds {column.kind}s, unlike the one that the "
                "imputer was fitted on; give the time in the same way"
            )
    numbers = {part: column for part, column in pairs if part in WORDS}
    # Dates and times are in seconds already. Format 2 added up numbers too, and named no parts.
    plain = [column.values for part, column in pairs if part not in WORDS]
    _check_ranges(numbers, bool(plain), start)
    values = sum(plain) + _seconds({part: column.values for part, column in numbers.items()})
    return values, tuple(part for part, _ in pairs)


def _part_named(name: object, taken: Sequence[str]) -> str:
    """The part that a word in the name stands for. After a month or an hour, mm is the minute."""
    for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", str(name)):
        if found := [part for part, words in WORDS.items() if word.lower() in words]:
            return found[-1] if {"month", "hour"}.intersection(taken) else found[0]
    return ""


def _identify(columns: Sequence[Stamps]) -> list[str]:
    """Each column's spelling. Among the parts, a date counts as the day and a time as the hour."""
    names, parts = [column.name for column in columns], list[str]()
    dates = [column for column in columns if column.kind == "date"]
    # Spreadsheets give a bare time a dummy date, so the real date is the column that spans most.
    main = max(dates, key=lambda column: _span(column.values), default=None)
    unnamed = ["year", "month", "day", "hour", "minute", "second"][3 if dates else 0 :]
    for column in columns:
        if column.kind != "number":
            is_date = column is main or (column.kind == "date" and _span(column.values) >= DAY)
            parts.append("day" if is_date else "hour")
        elif str(column.name).isdecimal() and unnamed:
            parts.append(unnamed.pop(0))
        elif part := _part_named(column.name, parts):
            parts.append(part)
        else:
            raise ValueError(
                f"time column {column.name!r} is not known as a part of a date; name it as one of "
                f"{', '.join(WORDS)}, or {REMEDY}"
            )
    ordered = sorted(parts, key=[*WORDS].index)
    if not all(pair in RANGES for pair in zip(["", *ordered], ordered, strict=False)) or (
        main and (ordered[0] != "day" or ("hour" in parts and _has_hours(main.values)))
    ):
        raise ValueError(
            f"the time's {listing(names)} overlap or lack a part between them; pass each part "
            f"once, or {REMEDY}"
        )
    if parts == ["year", "month"] and str(names[1]).isdecimal() and not any(columns[1].values > 4):
        raise ValueError(f"time column {names[1]!r} could hold months or quarters; {REMEDY}")
    return [p if c.kind == "number" else c.spelling for p, c in zip(parts, columns, strict=True)]


def _check_ranges(numbers: Mapping[str, Stamps], beside_a_date: bool, start: int) -> None:
    coarser = "day" if beside_a_date and numbers.keys() <= {"hour", "minute", "second"} else ""
    for part in (part for part in WORDS if part in numbers):
        values = numbers[part].values
        low, high = RANGES.get((coarser, part), (-math.inf, math.inf))
        if coarser == "month":
            months = _months({own: column.values for own, column in numbers.items()})
            high = (_start_of(months + 1) - _start_of(months)) / DAY
        wrong = (values < low) | (values > high) | ((values % 1 > 0) & (part not in SECONDS))
        if wrong.any():
            row = int(wrong.argmax())
            raise ValueError(
                f"time column {numbers[part].name!r} holds {values[row]:.15g} at row "
                f"{start + row:,}, which is no {part}{f' of its {coarser}' * bool(coarser)}; mend "
                f"it, or {REMEDY}"
            )
        coarser = part


def _seconds(numbers: Mapping[str, np.ndarray]) -> Any:
    """What the parts that are numbers add to a stamp."""
    stamp: Any = 0.0
    if numbers.keys() & {"year", "month"}:
        stamp = _start_of(_months(numbers))
        if "week" in numbers:  # ISO 8601: week 1 holds 4 January, and 1 January 1970 is a Thursday
            stamp = stamp + (3 - (stamp // DAY + 6) % 7) * DAY
    for part in (part for part in SECONDS if part in numbers):
        stamp = stamp + (numbers[part] - (part in ("week", "day"))) * SECONDS[part]
    return stamp


def _months(numbers: Mapping[str, np.ndarray]) -> Any:
    """Months since 1970. Without a year it is 2000, a leap year, so that 29 February exists."""
    year, quarter = numbers.get("year", 2000), numbers.get("quarter", 1)
    return 12 * (year - 1970) + 3 * (quarter - 1) + numbers.get("month", 1) - 1


def _start_of(months: np.ndarray) -> np.ndarray:
    first = np.nan_to_num(months).astype(np.int64).astype("datetime64[M]")
    return np.where(np.isnan(months), np.nan, first.astype("datetime64[s]").astype(np.int64))


def _span(seconds: np.ndarray) -> float:
    return float(np.fmax.reduce(seconds, initial=-np.inf) - np.fmin.reduce(seconds, initial=np.inf))


def _has_hours(seconds: np.ndarray) -> bool:
    """Whether a day has several of these stamps. With summer time, a day may last 23 hours."""
    apart = np.diff(np.unique(seconds))
    return bool((apart < DAY - SECONDS["hour"]).any())
