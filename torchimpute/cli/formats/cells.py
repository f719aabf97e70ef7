"""From the text of cells to numbers, words and gaps."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._tables.cells import LIMIT_SIGNS, STATUS, STATUS_LETTERS, CellParser
from ..._tables.series import narwhals


class Cells(NamedTuple):
    text: pa.Array  # trimmed, and null at the gaps
    numbers: np.ndarray  # NaN at the gaps and the words
    markers: pa.Array  # the marker at each gap, and null elsewhere
    limits: pa.Array | None = None  # such as "<0.3", with a decimal point; None if there are none

    def with_limits_as_text(self) -> pa.Array:
        """The numbers and the limits, as the library reads them in a censored column."""
        numbers = pa.array(self.numbers, from_pandas=True).cast(pa.string())
        return numbers if self.limits is None else pc.coalesce(self.limits, numbers)


class TextParser(CellParser):
    """The shared parser of cells, applied to a batch of a file's text."""

    def read(self, cells: Sequence[str]) -> Cells:
        text = pa.array(cells, pa.string())
        if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():  # Arrow's NFC needs 26+
            text = pa.array([unicodedata.normalize("NFC", cell) for cell in cells], pa.string())
        text = pc.utf8_trim_whitespace(text)
        series = _series(text)
        numbers = self.numbers(series)
        rest = np.flatnonzero(np.isnan(numbers))
        if len(rest := rest[ends_with_status(text.take(rest))]):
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


def ends_with_status(text: pa.Array) -> np.ndarray:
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
