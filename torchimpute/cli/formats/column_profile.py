"""What a column of a text file holds, which decides how it is read and how its fills are spelt."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._core.encodings.encoding import MAX_CATEGORIES
from ..._tables.cells import NUMERAL
from ..filling import EXACT_DIGITS, places
from .cells import Cells, ends_with_status

FEW_WORDS = 3  # among numbers, up to this many distinct words are taken for slips or markers
AMOUNT = re.compile(r"[-(]?[$€£¥]? ?-?\d[\d,'’\s]*(\.\d+)?(\s?[%€)-]|\s[^\W\d]{1,6}|\s?°[CF]?)?")


@dataclass
class ColumnProfile:
    """Gathered over the whole file."""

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
        lettered, wordy = numeric & ends_with_status(cells.text), present & ~numeric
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
