"""How text spells numbers, gaps and detection limits, in frames and files alike.

The parser takes a Narwhals series of trimmed text without nulls, so its patterns must mean the
same to Python, Polars and Arrow.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from .series import like, narwhals

MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", "Null", "?")
LIMIT_SIGNS = {"below": "<≤", "above": ">≥"}
SPACE = "[ \t\xa0\u2000-\u200a\u202f\u205f\u3000]"
EXPONENT = "(?:[eE][-+]?[0-9]+)?"
# A number with any decimal mark and any thousands separator.
NUMERAL = re.compile(rf"\s*[-+−]?(\d+([.,'’\s]\d{{3}})*([.,]\d*)?|[.,]\d+){EXPONENT}\s*")
# Statistical offices mark a figure as provisional (p), estimated (e, s), revised (r), a forecast
# (f), unreliable (u), a break (b) or defined otherwise (d). Units such as k, m and g do not match.
STATUS_LETTERS = "bdefprsu"
STATUS = rf"(?:{SPACE}[{STATUS_LETTERS}]{{1,3}}|{SPACE}?\*+)$"


@dataclass(frozen=True)
class CellParser:
    markers: frozenset[str] = frozenset()  # of gaps, besides the empty cell
    decimal: str = "."
    thousands: str = ""

    @property
    def gap_spellings(self) -> list[str]:
        return sorted({"", *self.markers})

    def numbers(self, text: Any) -> np.ndarray:
        """Each cell's value, or NaN if it is no finite number."""
        mark, whole = f"[{self.decimal}]", "[0-9]+"
        group = SPACE if self.thousands == " " else re.escape(self.thousands)
        if group:
            whole = f"(?:[0-9]+|[0-9]{{1,3}}(?:{group}[0-9]{{3}})+)"
        numeric = text.str.contains(f"^[-+−]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+){EXPONENT}$")
        plain = text.filter(numeric)
        plain = plain.str.replace_all(group, "") if group else plain
        plain = plain.str.replace_all(",", ".", literal=True) if self.decimal == "," else plain
        plain = plain.str.replace_all("−", "-", literal=True)
        numbers = np.full(len(text), np.nan)
        numbers[numeric.to_numpy()] = plain.cast(narwhals().Float64).to_numpy()
        return np.where(np.isinf(numbers), np.nan, numbers)

    def gaps(self, text: Any, numbers: np.ndarray) -> np.ndarray:
        """Each cell's place in `gap_spellings`, or -1. The marker -200 covers -200,0 too."""
        nw, spellings = narwhals(), self.gap_spellings
        places = range(len(spellings))
        found = text.replace_strict(spellings, places, default=-1, return_dtype=nw.Int64).to_numpy()
        either_mark = [*spellings, *(marker.replace(".", ",") for marker in spellings)]
        numerals = any(map(NUMERAL.fullmatch, spellings))
        for place, number in enumerate(self.numbers(like(text, either_mark)) if numerals else ()):
            if not np.isnan(number):
                found = np.where(numbers == number, place % len(spellings), found)
        return found

    def limits(self, text: Any, side: str) -> np.ndarray:
        """The number in each cell such as <0.3, if `side` is "below", and NaN in the others."""
        sign = f"^[{LIMIT_SIGNS[side]}]=?{SPACE}*"
        signed, limits = text.str.contains(sign), np.full(len(text), np.nan)
        if signed.any():
            limits[signed.to_numpy()] = self.numbers(text.filter(signed).str.replace(sign, ""))
        return limits
