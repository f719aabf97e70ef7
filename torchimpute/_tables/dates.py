"""How text and numbers spell dates and times, in frames and files alike."""

import datetime
import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from .cells import MARKERS
from .columns import is_number

ISO, NUMERALS = "ISO 8601", "numerals"
DAYS = [
    *(mark.join(order) for mark in "/.-" for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"))),
    *("%m/%d/%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
MONTHS, MONTH_NAMES = ["%Y-%m", "%Y/%m", "%b %Y"], ["%b", "%B"]
HOURS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H.%M.%S", "%I:%M %p", "%I:%M:%S %p"]
FORMATS = [NUMERALS, ISO, *DAYS, *MONTHS, *MONTH_NAMES, *HOURS]
FORMATS += map(" ".join, product(DAYS, HOURS))
# By their count of digits, the formats of numbers such as 20240301.
COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
ABSENT = {"", "nat", *map(str.lower, MARKERS)}
EPOCH = datetime.datetime(1970, 1, 1)


def _shapes(formats: Sequence[str]) -> str:
    """A pattern for text that has the shape of one of these formats, valid or not."""
    pattern = "|".join(formats).replace(".", r"\.").replace(" ", " ?")
    fields = {
        "Yy": r"\d{2,4}",
        "mdHIMS": r"\d\d?",
        "f": r"\d+",
        "bB": "[A-Za-z]{3,9}",
        "p": "[AP]M",
    }
    for letters, field in fields.items():
        for letter in letters:
            pattern = pattern.replace(f"%{letter}", field)
    return pattern


DATE = re.compile(f"({_shapes(DAYS)})([ T].*)?|{_shapes(HOURS)}")  # a date, a time, or both


def parse(texts: Sequence[str], spelling: str) -> list[float]:
    """The texts as numbers or seconds, up to the first that does not have this format."""
    found: list[Any] = []
    try:
        for text in map(str.strip, texts):
            if text.lower() in ABSENT:
                found.append(math.nan)
            elif spelling == NUMERALS:
                found.append(float(text))
            elif spelling == ISO:
                found.append(seconds(datetime.datetime.fromisoformat(text)))
            elif spelling in MONTH_NAMES:
                found.append(datetime.datetime.strptime(text, spelling).month)
            else:
                moment = datetime.datetime.strptime(text, spelling)
                found.append(seconds(moment.time() if spelling in HOURS else moment))
    except ValueError:
        pass
    return found


def parse_compact(numbers: np.ndarray, spelling: str) -> list[Any]:
    """Numbers such as 20240301 as seconds, up to the first that is no date in this format."""
    found = []
    for number in numbers:
        try:
            moment = datetime.datetime.strptime(text := f"{number:.15g}", spelling)
        except ValueError:
            break
        if moment.strftime(spelling) != text or 2200 <= moment.year < 9999 or moment.year <= 1800:
            break
        found.append(seconds(moment))
    return found


def seconds(value: Any) -> float | None:
    """A moment without a time zone is taken as it reads, whatever the machine's zone is."""
    value = value.start_time if hasattr(value, "start_time") else value  # a pandas period
    if isinstance(value, datetime.datetime):
        return value.timestamp() if value.tzinfo else (value - EPOCH).total_seconds()
    if isinstance(value, datetime.date):
        return (value - EPOCH.date()).total_seconds()
    if isinstance(value, datetime.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if is_number(value) else None
