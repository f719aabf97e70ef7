"""Dates that ReadStat leaves as numbers: weeks, months, quarters, and days in a custom format."""

import re

import numpy as np
import pyarrow as pa

PERIOD = re.compile(r"%-?[td]|(QYR|MOYR|WKYR)\d")  # their display formats, in Stata and SPSS
MONTHS = {"m": 1, "q": 3, "h": 6}


def first_days(counts: pa.ChunkedArray, shown: str) -> pa.Array | pa.ChunkedArray:
    """When each period begins. A year, or a day of a business calendar, stays a number."""
    gaps = counts.is_null().to_numpy()
    numbers = np.floor(counts.fill_null(0).to_numpy().astype(float)).astype(np.int64)
    unit = re.sub(r"^%-?t?", "", shown)[0]
    if not shown.startswith("%"):
        days = np.datetime64("1582-10-14") + numbers // 86_400
    elif unit in "cC":
        return pa.array(np.datetime64("1960", "ms") + numbers, mask=gaps)
    elif unit == "d":
        days = np.datetime64("1960-01-01") + numbers
    elif unit == "w":  # Stata's year has 52 weeks, from the first of January
        days = (np.datetime64("1960") + numbers // 52).astype("M8[D]") + numbers % 52 * 7
    elif unit in MONTHS:
        days = (np.datetime64("1960-01") + numbers * MONTHS[unit]).astype("M8[D]")
    else:
        return counts
    return pa.array(days, mask=gaps)
