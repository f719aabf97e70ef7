"""From the text of cells to numbers, words and gaps, and from fills back to text."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._core.encodings.encoding import MAX_CATEGORIES
from ..._tables.cells import LIMIT_SIGNS, NUMERAL, STATUS, STATUS_LETTERS, CellParser
from ..._tables.series import narwhals
from ..filling import EXACT_DIGITS, places

FEW_WORDS = 3  # among numbers, up to this many distinct words are taken for slips or markers
AMOUNT = re.compile(r"[-(]?[$€£¥]? ?-?\d[\d,'’\s]*(\.\d+)?(\s?[%€)-]|\s[^\W\d]{1,6}|\s?°[CF]?)?")


class Cells(NamedTuple):
    text: pa.Array  # trimmed, and null at the gaps
    numbers: np.ndarray  # NaN at the gaps and the words
    markers: pa.Array  # the marker at each gap, and null elsewhere
    limits: pa.Array | None = None  # such as "<0.3", with a decimal point; None if there are none

    def with_limits_as_text(self) -> pa.Array:
        """The numbers and the limits, as the library reads them in a censored column."""
        numbers = pa.array(self.numbers, from_pandas=True).cast(pa.string())
        return numbers if self.limits is None else pc.coalesce(self.limits, numbers)


class Notation(CellParser):
    """The shared parser of cells, applied to a batch of a file's text."""

    def read(self, cells: Sequence[str]) -> Cells:
        text = pa.array(cells, pa.string())
        if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():  # Arrow's NFC needs 26+
            text = pa.array([unicodedata.normalize("NFC", cell) for cell in cells], pa.string())
        text = pc.utf8_trim_whitespace(text)
        series = _series(text)
        numbers = self.numbers(series)
        rest = np.flatnonzero(np.isnan(numbers))
        if len(rest := rest[_ends_with_status(text.take(rest))]):
            bare = pc.replace_substring_regex(text.take(rest), STATUS, "")
            numbers[rest] = self.numbers(_series(bare))
        found = self.gaps(series, numbers)
        gaps = found >= 0
        markers = pa.array(self.gap_spellings).take(pa.array(found, mask=~gaps))
        return Cells(pc.if_else(gaps, None, text), np.where(gaps, np.nan, numbers), markers)

    def with_limits(self, cells: Cells, side: str) -> Cells:
        """The cells with gaps in place of the limits on this side, such as <0.3 below."""
        limits = self.limits(_series(cells.text.fill_null("")), side)
        if np.isnan(limits).all():
            return cells
        spelt = pa.array(limits, from_pandas=True).cast(pa.string())
        spelt = pc.binary_join_element_wise(LIMIT_SIGNS[side][0], spelt, "")
        return cells._replace(text=pc.if_else(np.isnan(limits), cells.text, None), limits=spelt)


def _ends_with_status(text: pa.Array) -> np.ndarray:
    """By the last character alone, which is much quicker than the whole pattern."""
    last = pc.utf8_slice_codeunits(text, -1)
    return pc.is_in(last, pa.array([*STATUS_LETTERS, "*"])).to_numpy(False)


def _series(text: pa.Array) -> Any:
    return narwhals().from_native(pa.chunked_array([text]), series_only=True)


def exact_type(text: pa.Array, kind: pa.DataType, decimal: str) -> pa.DataType:
    """`kind`, or else the next of integers, floats and text that spells these cells as they are."""
    if kind == pa.string():
        return kind
    with suppress(pa.ArrowInvalid):
        again = pc.replace_substring(as_exact(text, kind, decimal).cast(pa.string()), ".", decimal)
        if again.equals(pc.replace_substring_regex(text, f"[{decimal}]0$", "")):
            return kind
    return exact_type(text, pa.float64() if kind == pa.int64() else pa.string(), decimal)


def as_exact(text: pa.Array, kind: pa.DataType, decimal: str) -> pa.Array:
    return text if kind == pa.string() else pc.replace_substring(text, decimal, ".").cast(kind)


def three_digits(values: np.ndarray, decimal: str) -> Iterator[str]:
    """The text of deviations and indicators. A gap that was left has none."""
    for value in values.astype(float).tolist():
        text = np.format_float_positional(value, 3, fractional=False, trim="-") if value else "0"
        yield text.replace(".", decimal).replace("nan", "")


@dataclass
class Profile:
    """What one column holds, over the whole file."""

    numbers: int = 0
    lettered: int = 0  # numbers with a status, such as "12.5 p"
    other_words: int = 0
    limits: bool = False  # whether any cell is a detection limit
    spellings: Counter[str] = field(default_factory=Counter)  # of all but plain numbers
    stray: tuple[int, str] = (0, "")  # the first word with its line, or else the first status
    markers: Counter[str] = field(default_factory=Counter)  # at the gaps
    hundreds: bool = False  # whether any number is 100 or more, and written without decimals
    places: int = 0  # decimal places that the values need
    padding: float = math.inf  # the fewest places that are written
    lengths: set[int] = field(default_factory=set)  # the shortest and longest of each batch
    digits_only: bool = True
    zeros: bool = False  # whether any number has leading zeros
    exponents: bool = False
    huge: bool = False  # beyond the whole numbers that a float holds

    def add(self, cells: Cells, lines: Sequence[int], decimal: str) -> None:
        self.limits |= cells.limits is not None
        self.markers.update(_counts(cells.markers.drop_null()))
        present, numeric = cells.text.is_valid().to_numpy(False), ~np.isnan(cells.numbers)
        lettered, wordy = numeric & _ends_with_status(cells.text), present & ~numeric
        first = wordy if wordy.any() or self.lettered else lettered
        if first.any() and not self.other_words:
            self.stray = lines[first.argmax()], cells.text[first.argmax()].as_py()
        self.lettered += int(lettered.sum())
        self.other_words += int(wordy.sum())
        if (wordy | lettered).any() and len(self.spellings) < MAX_CATEGORIES:
            self.spellings.update(_counts(cells.text.filter(wordy | lettered)))
        if (plain := numeric & ~lettered).any():
            self._add_numbers(cells.text.filter(plain), cells.numbers[plain], decimal)
        if lettered.any():
            self.places = max(self.places, places(cells.numbers[lettered]))

    def _add_numbers(self, text: pa.Array, values: np.ndarray, decimal: str) -> None:
        def found(pattern: str) -> bool:
            return pc.any(pc.match_substring_regex(text, pattern)).as_py()

        self.numbers += len(values)
        self.places = max(self.places, places(values))
        self.huge |= bool(np.abs(values).max() >= 10**EXACT_DIGITS)
        self.digits_only = self.digits_only and not found(r"\D")
        self.zeros = self.zeros or found(r"^0\d")
        self.exponents = self.exponents or found("[eE]")
        lengths, marks = pc.binary_length(text).to_numpy(), pc.find_substring(text, decimal)
        written = np.where(marks.to_numpy() < 0, 0, lengths - marks.to_numpy() - 1)
        self.padding = 0 if self.exponents else min(self.padding, written.min())
        self.hundreds |= bool(((written == 0) & (np.abs(values) >= 100)).any())
        self.lengths |= {lengths.min(), lengths.max()}

    @property
    def words(self) -> int:
        """The cells that are no numbers. If every number has a letter, that is a unit or a name."""
        return self.other_words + (0 if self.numbers else self.lettered)

    @property
    def is_empty(self) -> bool:
        return not (self.numbers or self.limits or self.words)

    @property
    def width(self) -> int:
        """The length that leading zeros pad every number to, if they do."""
        return (
            min(self.lengths) if self.zeros and self.digits_only and len(self.lengths) == 1 else 0
        )

    @property
    def are_codes(self) -> bool:
        """Postal codes and serial numbers. Two padded digits are more often an hour or a month."""
        return self.width > 2 or (self.huge and self.digits_only)

    @property
    def are_truths(self) -> bool:
        return not self.numbers and sorted(map(str.lower, self.spellings)) == ["false", "true"]

    @property
    def are_amounts(self) -> bool:
        """Whether the words are numbers in another notation, or with a unit."""
        return all(AMOUNT.fullmatch(word) or NUMERAL.fullmatch(word) for word in self.spellings)

    @property
    def has_strays(self) -> bool:
        """Whether this is a column of numbers with some words in it, and not one of mixed codes."""
        numbers, words, kinds = self.numbers, self.words, len(self.spellings)
        if not words or all(map(NUMERAL.fullmatch, self.spellings)):
            return bool(words)
        rare = 10 * words <= numbers or (numbers > 0 and self.are_amounts)
        repeated = words <= numbers and 2 * kinds <= words
        return rare or repeated or (kinds <= min(FEW_WORDS, numbers) and words <= 10 * numbers)

    def typed(self, numbers: np.ndarray, needed: int = 0) -> pa.Array:
        """As integers if the column is whole and no decimal places are `needed`, else as floats."""
        column = pa.array(numbers, from_pandas=True)
        return column if needed or self.places or self.huge else column.cast(pa.int64(), safe=False)

    def spell(self, values: Sequence[float], needed: int, decimal: str) -> list[str]:
        """Fills, written like the column's other numbers, with at least `needed` places."""
        padding = int(self.padding) if self.numbers else 0
        count = max(needed, self.places)
        count = count and max(count, padding)  # 1.0, 2.0 and 5.0 are whole numbers
        texts = []
        for value in values:
            value = round(value, count) + 0.0
            text = repr(value)
            if not (self.exponents and "e" in text):
                whole, _, fraction = np.format_float_positional(value).partition(".")
                text = f"{whole.zfill(self.width)}.{fraction.ljust(padding, '0')}".rstrip(".")
            texts.append(text.replace(".", decimal))
        return texts


def _counts(texts: pa.Array) -> dict[str, int]:
    values, counts = texts.value_counts()[:MAX_CATEGORIES].flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))
