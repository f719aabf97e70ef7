"""Fill batches of a file with a fitted model, and count what was done."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from .._model.fitted import Fitted
from .._tables import frames
from .._tables.columns import Column
from .source import Source
from .windows import Windows


class Filled(NamedTuple):
    table: pa.Table
    missing: np.ndarray  # (rows, columns) True at the cells to write
    added: list[np.ndarray]  # the columns to append


@dataclass
class Tally:
    rows: int = 0
    fallbacks: int = 0
    cells: Counter[str] = field(default_factory=Counter)
    left: int = 0  # gaps in runs past --max-gap

    def __add__(self, other: "Tally") -> "Tally":
        cells = self.cells + other.cells
        return Tally(
            self.rows + other.rows, self.fallbacks + other.fallbacks, cells, self.left + other.left
        )


class BatchFiller:
    """`columns` are the model's, under the file's names. Only the `wanted` ones are filled."""

    def __init__(
        self, fitted: Fitted, columns: list[Column], wanted: Collection[str], std: bool
    ) -> None:
        self.fitted, self.columns, self.tally = fitted, columns, Tally()
        self.wanted = wanted
        self.progress: Any = None
        self.windows: Windows | None = None  # with `time` or `group`
        self.names = [str(column.name) for column in columns]
        self._written = np.array([name in wanted for name in self.names])
        filled = np.flatnonzero(self._written).tolist()
        self._with_std = [j for j in filled if std and columns[j].role == "number"]
        self._indicated = filled if fitted.options.add_indicator else []
        self.added = [f"{self.names[j]}_std" for j in self._with_std]
        self.added += [frames.indicator_name(self.names[j]) for j in self._indicated]
        self.added_types = [pa.float64()] * len(self._with_std) + [pa.bool_()] * len(
            self._indicated
        )

    def fill(self, table: pa.Table) -> Filled:
        rows = self._read(table)
        found = self.windows.take(len(table)) if self.windows else self.fitted.explain(rows.asked)
        gaps, std = rows.x.isnan().numpy() & self._written, found.std.numpy()
        missing = rows.written(found.values).numpy() & gaps
        fallbacks = int((found.fallback.numpy() & missing.any(1)).sum())
        cells = Counter(dict(zip(self.names, missing.sum(0).tolist(), strict=True)))
        self.tally += Tally(len(table), fallbacks, cells, int((gaps & ~missing).sum()))
        if self.progress is not None:
            self.progress.update(len(table))
        added = [std[:, j] for j in self._with_std] + [missing[:, j] for j in self._indicated]
        return Filled(rows.filled(found.values), missing, added)

    def read_ahead(self, source: Source, keys: tuple[list[str], list[str]]) -> None:
        """Fill each batch in the context of the rows around it. They must come in order."""
        tables = (self._read(table).asked for table in source.values(self.columns))
        self.windows = Windows(source, self.fitted, keys, tables)

    def _read(self, table: pa.Table) -> frames.Frame:
        return self.fitted.read.frame(frames.wrap(table), self.columns, "the file")

    def known_values(self) -> Iterator[np.ndarray]:
        """For each column, the numbers that a fill must be able to equal when it is rounded."""
        encoding, reference = self.fitted.model.encoding, self.fitted.model.reference
        values = encoding.decode(reference.donors)
        if reference.known is not None:
            values = values.where(reference.known[:, encoding.first], torch.nan)
        if isinstance(self.fitted.options.bounds, tuple):
            values = torch.cat([values, encoding.bounds])
        if censoring := self.fitted.model.censoring:  # the donors hold its fills, of any length
            least = values.abs().where(values.abs() > 0, torch.inf).amin(0).nan_to_num(posinf=1.0)
            values = (10 ** (least.log10().floor() - 2)).where(censoring.side != 0, values)
        return iter(values.T.cpu().numpy())
