"""Read one column of a frame, once: its numbers or its distinct values, its gaps and its limits."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .cells import MARKERS, CellParser
from .columns import Label, is_number, label
from .series import factorize, floats, like, narwhals, without
from .settings import Setting

UNSEEN = -1.0  # the code of a category that the reference does not have


class Contents(NamedTuple):
    series: Any  # the Narwhals series that the fills are written into
    cells: np.ndarray  # (rows,) numbers with NaN at the gaps, or places in `values` with -1
    values: list[Any] | None = None  # the distinct ones, unless the cells are numbers
    limits: np.ndarray | None = None  # (rows,) the 0.3 of "<0.3", and NaN in other cells

    @property
    def present(self) -> np.ndarray:
        """The cells that are not gaps."""
        return self.cells[~np.isnan(self.cells) if self.values is None else self.cells >= 0]

    def categories(self, rows: np.ndarray | slice) -> tuple[Label, ...]:
        """The values that these rows hold, sorted. A boolean column has both False and True."""
        if self.series.dtype.is_boolean():
            return False, True
        values, places = self.values or [], np.unique(self.cells[rows])
        labels = {label(values[place]) for place in places[places >= 0]}
        return tuple(sorted(labels, key=lambda value: (isinstance(value, str), value)))

    def codes(self, categories: Sequence[Label], table: str) -> np.ndarray:
        kinds = {isinstance(label(value), str) for value in self.values or ()}
        if kinds and kinds.isdisjoint(isinstance(category, str) for category in categories):
            fitted = "numbers" if True in kinds else "text"  # no cell could match a category
            raise self._mismatch((self.values or [])[0], fitted, table)
        known = {category: float(code) for code, category in enumerate(categories)}
        return self._by_cell([known.get(label(value), UNSEEN) for value in self.values or ()])

    def numbers(self, table: str) -> np.ndarray:
        if self.values is None:
            return self.cells
        for value in () if self.series.dtype.is_boolean() else self.values:
            if not is_number(value):
                raise self._mismatch(value, "numbers", table)
        return self._by_cell(self.values)

    def as_censored(self, setting: Setting) -> Self:
        """Text such as "0.52" and "<0.3" as numbers and limits. Other text is an error."""
        nw = narwhals()
        is_text = self.series.dtype in (nw.String, nw.Object)
        if not (setting.side and is_text and self.values) or all(map(is_number, self.values)):
            return self
        parser = CellParser(frozenset({*MARKERS, *map(str, setting.markers)}))
        text = like(self.series, [str(value).strip() for value in self.values])
        numbers, limits = parser.numbers(text), parser.limits(text, setting.side)
        gaps = parser.gaps(text, numbers) >= 0
        if len(words := np.flatnonzero(np.isnan(numbers) & np.isnan(limits) & ~gaps)):
            raise ValueError(
                f"column {self.series.name!r} is censored and holds text: "
                f"{self.values[words[0]]!r}; mend it, or name it in missing_values"
            )
        cells = self._by_cell(np.where(gaps, np.nan, numbers))
        return type(self)(like(self.series, cells), cells, None, self._by_cell(limits))

    def _mismatch(self, value: Any, fitted: str, table: str) -> TypeError:
        return TypeError(
            f"column {self.series.name!r} of {table} holds {value!r}, and the imputer was fitted "
            f"on {fitted} there; convert the column to {fitted}"
        )

    def _by_cell(self, by_value: Any) -> np.ndarray:
        return np.array([*by_value, np.nan], float)[self.cells]


def read(series: Any, markers: Sequence[Any], as_values: bool = False) -> Contents:
    """A Narwhals series. A text marker matches text, and a number matches numbers.

    Numbers are read `as_values` where they name categories, since floats would round large ones.
    """
    if series.dtype.is_numeric() and not as_values:
        cells = floats(series)
        if numbers := [marker for marker in markers if not isinstance(marker, str)]:
            precision = type(series.dtype).__name__.lower() if series.dtype.is_float() else float
            cells = np.where(np.isin(cells, np.array(numbers, precision)), np.nan, cells)
        return Contents(series, cells)
    if series.null_count() == len(series):
        return Contents(series, np.full(len(series), -1), [])
    index, values = factorize(series)
    if markers and not series.dtype.is_boolean():
        index, values = without(index, values, [label(value) in markers for value in values])
    return Contents(series, index, values)
