"""Fill batches of a file with a fitted imputer, and count what was done."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from .. import _frames
from .._columns import Column
from ..module import Imputer


class Filled(NamedTuple):
    table: pa.Table
    missing: np.ndarray  # (rows, columns) True at the cells to write
    added: list[np.ndarray]  # the columns to append


@dataclass
class Tally:
    rows: int = 0
    fallbacks: int = 0
    cells: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Tally") -> "Tally":
        cells = self.cells + other.cells
        return Tally(self.rows + other.rows, self.fallbacks + other.fallbacks, cells)


class Filler:
    """`columns` are the imputer's, under the file's names. Only the `wanted` ones are filled."""

    def __init__(
        self, imputer: Imputer, columns: list[Column], wanted: Collection[str], std: bool
    ) -> None:
        self.imputer, self.columns, self.tally = imputer, columns, Tally()
        self.wanted = wanted
        self.progress: Any = None
        self.names = [str(column.name) for column in columns]
        self._written = np.array([name in wanted for name in self.names])
        filled = np.flatnonzero(self._written).tolist()
        self._with_std = [j for j in filled if std and columns[j].role == "number"]
        self._indicated = filled if imputer._options.add_indicator else []
        self.added = [f"{self.names[j]}_std" for j in self._with_std]
        self.added += [_frames.indicator_name(self.names[j]) for j in self._indicated]
        self.added_types = [pa.float64()] * len(self._with_std) + [pa.bool_()] * len(
            self._indicated
        )

    def fill(self, table: pa.Table) -> Filled:
        rows = _frames.read(_frames.wrap(table), self.columns, "the file")
        found = self.imputer.explain(rows.x)
        missing, std = found.missing.numpy() & self._written, found.std.numpy()
        fallbacks = int((found.fallback.numpy() & missing.any(1)).sum())
        cells = Counter(dict(zip(self.names, missing.sum(0).tolist(), strict=True)))
        self.tally += Tally(len(table), fallbacks, cells)
        if self.progress is not None:
            self.progress.update(len(table))
        added = [std[:, j] for j in self._with_std] + [missing[:, j] for j in self._indicated]
        return Filled(rows.filled(found.values), missing, added)

    def known_values(self) -> Iterator[np.ndarray]:
        """For each column, the numbers that a fill must be able to equal when it is rounded."""
        reference = self.imputer._state().reference
        values = reference.encoding.decode(reference.donors)
        if reference.known.numel():
            values = values.where(reference.known[:, reference.encoding.first], torch.nan)
        if isinstance(self.imputer._options.bounds, tuple):
            values = torch.cat([values, reference.bounds])
        return iter(values.T.cpu().numpy())
