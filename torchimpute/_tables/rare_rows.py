"""The few rows of a long stream that a uniform sample would miss, and a model needs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from .._core.encodings.encoding import MAX_CATEGORIES
from .._options import Options
from . import contents, settings
from .arrays import blank_markers
from .columns import label
from .series import narwhals

ENOUGH_VALUES = 4096  # of a column that few rows have
ENOUGH_OF_A_LEVEL = 32


def need(table: Any, keys: np.ndarray, options: Options) -> np.ndarray:
    """For each row, under 1 if it is needed, and the lower the more so.

    Needed are a column's least and greatest value, and by their random `keys` the first rows that
    have a value in a column, or a given category. So a row that is not needed among some rows is
    not needed among more of them either.
    """
    found, order = np.ones(len(keys)), keys.argsort(kind="stable")
    for cells, is_category in _columns(table, options):
        if not (known := ~np.isnan(cells)).any():
            continue
        rows = order if known.all() else order[known[order]]
        first = rows[:ENOUGH_VALUES]
        found[first] = np.minimum(found[first], np.arange(len(first)) / ENOUGH_VALUES)
        if not is_category:
            for end in np.fmin.reduce(cells), np.fmax.reduce(cells):
                tied = np.flatnonzero(cells == end)
                found[tied[keys[tied].argmin()]] = 0
            continue
        rows = rows[cells[rows].argsort(kind="stable")]
        places = np.arange(len(rows)) - np.searchsorted(cells[rows], cells[rows])
        if (places == 0).sum() <= MAX_CATEGORIES:  # or else they are names, and not categories
            found[rows] = np.minimum(found[rows], places / ENOUGH_OF_A_LEVEL)
    return found


def _columns(table: Any, options: Options) -> Iterator[tuple[np.ndarray, bool]]:
    """Each column that may be used, as floats with NaN at the gaps; and whether they are codes."""
    if isinstance(table, Tensor):
        every = settings.for_columns(options, range(table.shape[1]))
        table = blank_markers(table, settings.numeric_markers(every, ()))
        for j, own in enumerate(every):
            yield table[:, j].double().contiguous().cpu().numpy(), own.categorical
        return
    nw, names = narwhals(), list(map(label, table.columns))
    for series, own in zip(table.iter_columns(), settings.for_columns(options, names), strict=True):
        if series.dtype.is_float() or series.dtype.is_integer():
            yield contents.read(series, own.markers).numbers("x"), own.categorical
        elif series.dtype in (nw.String, nw.Categorical, nw.Enum, nw.Boolean):
            index = contents.read(series, own.markers).cells
            yield np.where(index < 0, np.nan, index), True
