"""From a column of dates, times, numbers or text to plain numbers. Dates become seconds."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import dates
from .columns import Label, is_number, label
from .dates import COMPACT, FORMATS, ISO, NUMERALS
from .series import factorize, floats, narwhals


class Stamps(NamedTuple):
    name: Label
    values: np.ndarray  # (rows,) NaN where absent
    kind: str  # "number", or in seconds a "date" or a "time", which may be a duration
    spelling: str = ""  # the format of their text or digits, which later rows are read in


def read(series: Any, spelling: str = "", start: int = 0) -> Stamps:
    """A Narwhals series. Text is tried in `spelling` first. Errors count rows from `start`."""
    nw, name, dtype = narwhals(), label(series.name), series.dtype
    if dtype.is_numeric():
        return of_numbers(name, floats(series), spelling, start)
    if dtype in (nw.Datetime, nw.Date, nw.Duration):
        cells, values = series.drop_nulls(), np.full(len(series), np.nan)
        ticks = cells.dt.total_microseconds() if dtype == nw.Duration else cells.dt.timestamp("us")
        values[~series.is_null().to_numpy()] = floats(ticks) / 1e6
        return Stamps(name, values, "time" if dtype == nw.Duration else "date")
    index, distinct = factorize(series)

    def fault(place: int) -> str:
        row = start + int((index == place).argmax())
        return f"time column {name!r} holds {distinct[place]!r} at row {row:,}"

    if all(isinstance(value, str) for value in distinct):
        found, kind, own = _of_texts(distinct, spelling, fault)
    else:
        (found, kind), own = _of_objects(distinct, fault), ""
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
    if not spelling and not np.isnan(values).all():
        spelling = COMPACT.get(len(f"{np.nanmin(values):.15g}"), "")
    if spelling in COMPACT.values():
        distinct, index = np.unique(values, return_inverse=True)  # NaN comes last
        seconds = dates.parse_compact(distinct, spelling)
        if len(seconds) == (~np.isnan(distinct)).sum():
            return Stamps(name, np.array([*seconds, np.nan])[index], "date", spelling)
        if fitted_as_dates:
            row = int((index == len(seconds)).argmax())
            raise ValueError(
                f"time column {name!r} holds {values[row]:.15g} at row {start + row:,}, which is "
                "no date like those that the imputer was fitted on; mend it"
            )
    return Stamps(name, values, "number", NUMERALS)


def _of_objects(values: Sequence[Any], fault: Callable[[int], str]) -> tuple[list[Any], str]:
    seconds = [dates.seconds(value) for value in values]
    if None in seconds:
        raise ValueError(f"{fault(seconds.index(None))}; convert the column to dates or numbers")
    if all(map(is_number, values)):
        return seconds, "number"
    times = all(isinstance(value, datetime.time | datetime.timedelta) for value in values)
    return seconds, "time" if times else "date"


def _of_texts(
    texts: Sequence[str], spelling: str, fault: Callable[[int], str]
) -> tuple[list[float], str, str]:
    """The values, their kind and their format."""
    if spelling and spelling not in FORMATS:  # it was fitted on digits
        spelling = NUMERALS
    if not spelling or len(found := dates.parse(texts, spelling)) < len(texts):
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
            "those before it; mend it, or write the column as in 2024-03-01 18:00"
        )
    first = readings[fitting[0]]
    for other in fitting[1:] if fitting[0] not in (NUMERALS, ISO) else ():
        if (differs := abs(np.subtract(first, readings[other])) > 0).any():
            raise ValueError(
                f"{fault(int(differs.argmax()))}, which could have the day or the month first; "
                "write the column as in 2024-03-01"
            )
    return first, fitting[0]
