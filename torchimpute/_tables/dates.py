"""How text and numbers spell dates and times, in frames and files alike."""

import datetime
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from .cells import MARKERS
from .columns import is_number

NUMERALS = "numerals"
# ISO 8601 text and typed stamps, without a time zone and with one.
LOCAL, ZONED = "local ISO 8601", "zoned ISO 8601"
DAYS = [
    *(mark.join(order) for mark in "/.-" for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"))),
    *("%m/%d/%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
MONTHS, MONTH_NAMES = ["%Y-%m", "%Y/%m", "%b %Y"], ["%b", "%B"]
HOURS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H.%M.%S", "%I:%M %p", "%I:%M:%S %p"]
FORMATS = [NUMERALS, LOCAL, ZONED, *DAYS, *MONTHS, *MONTH_NAMES, *HOURS]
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


def parse(texts: Iterable[str], spelling: str) -> list[float]:
    """The texts as numbers or seconds, up to the first that does not have this format."""
    found = []
    with suppress(ValueError):
        for text in map(str.strip, texts):
            if (value := math.nan if text.lower() in ABSENT else _parse(text, spelling)) is None:
                break
            found.append(value)
    return found


def _parse(text: str, spelling: str) -> float | None:
    if spelling == NUMERALS:
        return float(text)
    if spelling in (LOCAL, ZONED):
        moment = datetime.datetime.fromisoformat(text)
        return seconds(moment) if bool(moment.tzinfo) == (spelling == ZONED) else None
    moment = datetime.datetime.strptime(text, spelling)
    if spelling in COMPACT.values():  # most numbers are no dates; 9999 is a common "no end"
        likely = 1800 < moment.year < 2200 or moment.year == 9999
        return seconds(moment) if likely and moment.strftime(spelling) == text else None
    if spelling in MONTH_NAMES:
        return moment.month
    return seconds(moment.time() if spelling in HOURS else moment)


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
