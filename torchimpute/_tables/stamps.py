"""From a column of dates, times, numbers or text to plain numbers. Dates become seconds."""

import datetime
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from . import dates
from .columns import Label, is_number, label
from .dates import COMPACT, FORMATS, LOCAL, NUMERALS, ZONED
from .series import factorize, floats, levels_of, narwhals

LEVELS = "levels "  # begins the spelling of an ordered category, which lists them


class Stamps(NamedTuple):
    name: Label
    values: np.ndarray  # (rows,) NaN where absent
    kind: str  # "number", or in seconds a "date" or a "time", which may be a duration
    spelling: str  # their format, which the model keeps to read later rows in


def read(series: Any, spelling: str = "", start: int = 0) -> Stamps:
    """A Narwhals series that `fit` may have read in `spelling`. Errors count rows from `start`."""
    if levels := _order(series, spelling):
        return _of_levels(series, levels, start)
    found = _read(series, spelling, start)
    # Format 2 did not record whether typed stamps or ISO 8601 text had a zone.
    known = spelling in (*FORMATS, *COMPACT.values()) and spelling != NUMERALS
    differs = known and found.kind == "date" and (found.spelling == ZONED) != (spelling == ZONED)
    if differs and not np.isnan(found.values).all():
        now, then = ("no", "with") if spelling == ZONED else ("a", "without")
        raise ValueError(
            f"time column {found.name!r} has {now} time zone and the imputer was fitted {then} "
            "one, which would shift the hours of the day; give the stamps as they were at fit, as "
            "with pandas' tz_localize"
        )
    return found


def _order(series: Any, spelling: str) -> list[str]:
    """The levels of an ordered category, such as visits, unless they spell times in that order."""
    if spelling:
        return json.loads(spelling.removeprefix(LEVELS)) if spelling.startswith(LEVELS) else []
    levels, ordered = levels_of(series)
    if not ordered or not all(isinstance(level, str) for level in levels):
        return []
    with suppress(ValueError):
        if (np.diff(_of_texts(list(levels), "", str)[0]) > 0).all():
            return []
    return list(levels)


def _of_levels(series: Any, levels: list[str], start: int) -> Stamps:
    index, distinct = factorize(series)
    name, places = label(series.name), {level: place for place, level in enumerate(levels)}
    for place, value in enumerate(distinct):
        if value not in places:
            raise ValueError(
                f"time column {name!r} holds {value!r} at row "
                f"{start + int((index == place).argmax()):,}, which is none of the levels that the "
                "imputer was fitted on; fit with a dtype that lists it in its place"
            )
    values = np.array([*(places[value] for value in distinct), np.nan])[index]
    return Stamps(name, values, "number", LEVELS + json.dumps(levels))


def _read(series: Any, spelling: str, start: int) -> Stamps:
    nw, name, dtype = narwhals(), label(series.name), series.dtype
    if dtype.is_numeric():
        return of_numbers(name, floats(series), spelling, start)
    if dtype in (nw.Datetime, nw.Date, nw.Duration):
        cells, values = series.drop_nulls(), np.full(len(series), np.nan)
        ticks = cells.dt.total_microseconds() if dtype == nw.Duration else cells.dt.timestamp("us")
        values[~series.is_null().to_numpy()] = floats(ticks) / 1e6
        zone = ZONED if getattr(dtype, "time_zone", None) else LOCAL
        return Stamps(name, values, "time" if dtype == nw.Duration else "date", zone)
    index, distinct = factorize(series)

    def fault(place: int) -> str:
        row = start + int((index == place).argmax())
        return f"time column {name!r} holds {distinct[place]!r} at row {row:,}"

    if all(isinstance(value, str) for value in distinct):
        found, kind, own = _of_texts(distinct, spelling, fault)
    else:
        found, kind, own = _of_objects(distinct, fault)
    values = np.array([*found, np.nan])[index]
    if kind == "number":
        return of_numbers(name, values, spelling, start)
    return Stamps(name, values, kind, own)


def of_numbers(name: Label, values: np.ndarray, spelling: str = "", start: int = 0) -> Stamps:
    """Numbers such as 20240301 are dates, or a month's end would be a gap of 70 days."""
    if np.isinf(values).any():
        row = start + int(np.isinf(values).argmax())
        raise ValueError(f"time column {name!r} is infinite at row {row:,}; mend that cell")
    fitted_as_dates = spelling in COMPACT.values()
    if spelling in ("", LOCAL, ZONED) and not np.isnan(values).all():
        spelling = COMPACT.get(len(f"{np.nanmin(values):.15g}"), "")
    if spelling in COMPACT.values():
        distinct, index = np.unique(values, return_inverse=True)
        seconds = dates.parse((f"{value:.15g}" for value in distinct), spelling)
        if len(seconds) == len(distinct):
            return Stamps(name, np.array(seconds)[index], "date", spelling)
        if fitted_as_dates:
            row = int((index == len(seconds)).argmax())
            raise ValueError(
                f"time column {name!r} holds {values[row]:.15g} at row {start + row:,}, which is "
                "no date like those that the imputer was fitted on; mend it"
            )
    return Stamps(name, values, "number", NUMERALS)


def _of_objects(values: Sequence[Any], fault: Callable[[int], str]) -> tuple[list[Any], str, str]:
    """The values, their kind and their format."""
    seconds = [dates.seconds(value) for value in values]
    zoned = [bool(getattr(value, "tzinfo", None)) for value in values]
    if None in seconds or len(set(zoned)) > 1:
        place = seconds.index(None) if None in seconds else zoned.index(not zoned[0])
        raise ValueError(
            f"{fault(place)}; convert the column to dates or numbers, with a time zone in every "
            "cell or in none"
        )
    if all(map(is_number, values)):
        return seconds, "number", NUMERALS
    times = all(isinstance(value, datetime.time | datetime.timedelta) for value in values)
    return seconds, "time" if times else "date", ZONED if zoned[0] else LOCAL


def _of_texts(
    texts: Sequence[str], spelling: str, fault: Callable[[int], str]
) -> tuple[list[float], str, str]:
    """The values, their kind and their format."""
    if spelling not in FORMATS or len(found := dates.parse(texts, spelling)) < len(texts):
        found, spelling = _find_format(texts, fault)
    if spelling in (NUMERALS, *dates.MONTH_NAMES):
        return found, "number", spelling
    return found, "time" if spelling in dates.HOURS else "date", spelling


def _find_format(texts: Sequence[str], fault: Callable[[int], str]) -> tuple[list[float], str]:
    readings = {spelling: dates.parse(texts, spelling) for spelling in FORMATS}
    fitting = [spelling for spelling, found in readings.items() if len(found) == len(texts)]
    if not fitting:
        raise ValueError(
            f"{fault(max(map(len, readings.values())))}, which is no date, time or number like "
            "those before it; mend it, or write the column as in 2024-03-01 18:00, with a time "
            "zone in every cell or in none. Number visits, or make them an ordered category"
        )
    first = readings[fitting[0]]
    for other in fitting[1:] if fitting[0] not in (NUMERALS, LOCAL, ZONED) else ():
        if (differs := abs(np.subtract(first, readings[other])) > 0).any():
            raise ValueError(
                f"{fault(int(differs.argmax()))}, which could have the day or the month first; "
                "write the column as in 2024-03-01"
            )
    return first, fitting[0]
