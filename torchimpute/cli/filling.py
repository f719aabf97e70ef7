"""Fill batches of a file with a fitted model, and count what was done."""

import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .._core.batch import Batch, Keys
from .._model import inspection
from .._model.findings import FarReadings
from .._model.fitted import Fitted
from .._notices import TableWarning
from .._tables import frames
from .._tables.columns import Column
from .windows import Windows

DRAW = "draw"  # the column that numbers the completions
EXACT_DIGITS = 15  # in a float64


class BatchFills(NamedTuple):
    changes: list[tuple[str, np.ndarray, pa.Array]]  # a column, its filled rows and their fills
    added: dict[str, np.ndarray]  # the columns to append


@dataclass
class Tally:
    rows: int = 0
    fallbacks: int = 0
    left: int = 0  # gaps in runs past --max-gap
    kept: int = 0  # gaps that hold a formula or a declared code, or are merged cells
    empty: int = 0  # rows of a censored table that have no reading
    cells: Counter[str] = field(default_factory=Counter)  # the fills in each column
    far: Counter[str] = field(default_factory=Counter)  # its batches with values far from the fit's
    early: int = 0  # gaps that a causal fill has no earlier reading for
    skipped: Counter[str] = field(default_factory=Counter)  # each column's gaps that do not apply
    signs: Counter[str] = field(default_factory=Counter)  # the columns that showed it

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: own + getattr(other, name) for name, own in vars(self).items()})


class BatchFiller:
    """`columns` are the model's, under the file's names. Only the `wanted` ones are filled.

    With `time` or `group` a fill depends on the rows around it, so the filler reads ahead by
    itself: `values` and `keys` each read the file from its start.
    """

    def __init__(
        self,
        fitted: Fitted,
        columns: list[Column],
        wanted: Collection[str],
        flags: Namespace,
        values: Callable[[], Iterator[pa.Table]],
        keys: Callable[[], Iterator[Keys]],
    ) -> None:
        self.fitted, self.columns, self._values, self._keys = fitted, columns, values, keys
        self.progress: Any = None
        self.as_text = False
        self.names = [str(column.name) for column in columns]
        self.wanted = set(self.names).intersection(wanted)
        self._written = np.array([name in wanted for name in self.names])
        filled, self._seed = np.flatnonzero(self._written).tolist(), flags.seed
        self._with_std = [j for j in filled if flags.std and columns[j].role == "number"]
        self._indicated = filled if fitted.options.add_indicator else []
        self.added = {f"{self.names[j]}_std": pa.float64() for j in self._with_std}
        self.added |= {frames.indicator_name(self.names[j]): pa.bool_() for j in self._indicated}
        self.added |= {DRAW: pa.int64()} if stacks(flags) else {}
        self.begin(1 if flags.draws else 0)

    def begin(self, draw: int = 0) -> None:
        """Go to the file's first row, for the fills or for a draw, which counts from 1."""
        self.tally, self._draw, self._windows = Tally(), draw, None
        if self.fitted.options.in_context:
            tables = (self._read(table).asked for table in self._values())
            self._windows = Windows(self.fitted, self._keys, tables, self._solve)

    def fill(self, table: pa.Table, kept: np.ndarray | None = None) -> BatchFills:
        """The file's next rows. The gaps that are `kept` inform no fill, and get none."""
        rows, windows = self._read(table), self._windows
        with self._counting_far_readings():
            found = (
                windows.take(len(table)) if windows else self._solve(rows.asked, self.tally.rows)
            )
        values, std, fallback = found
        gaps = rows.x.isnan().numpy() & self._written
        kept = np.zeros_like(gaps) if kept is None else gaps & kept
        missing = rows.written(values).numpy() & gaps & ~kept
        filled = rows.filled(values, warn=False)
        places = zip(self.names, map(np.flatnonzero, missing.T), strict=True)
        changes = [(n, at, filled[n].take(at).combine_chunks()) for n, at in places if len(at)]
        self._count_left(rows, values, gaps & ~kept & ~missing)
        fallbacks = int((fallback.numpy() & missing.any(1)).sum())
        cells = Counter({name: len(at) for name, at, _ in changes})
        self.tally += Tally(len(table), fallbacks, kept=int(kept.sum()), cells=cells)
        if self.progress is not None:
            self.progress.update(len(table))
        std = rows.blanked(std)
        added = [np.where(kept[:, j], np.nan, std[:, j].numpy()) for j in self._with_std]
        added += [missing[:, j] for j in self._indicated]
        added += [np.full(len(table), self._draw)]
        return BatchFills(changes, dict(zip(self.added, added, strict=False)))

    def _count_left(self, rows: frames.Frame, values: Tensor, gaps: np.ndarray) -> None:
        """Count the `gaps` that got no fill, each under its reason."""
        left, tally = torch.from_numpy(gaps), self.tally
        if (skipped := self.fitted.skipped(rows.asked, values)) is not None:
            skipped, left = skipped & left, left & ~skipped
            for found in inspection.skipped(self.fitted.model.stages[-1].rules.skips, skipped):
                tally.skipped.update(
                    {self.names[j]: int(skipped[:, j].sum()) for j in found.columns}
                )
                tally.signs.update(self.names[j] for j in found.signs)
        if rows.left is not None:
            tally.empty, left = tally.empty + int(rows.left.sum()), left[~rows.left]
        if self.fitted.options.max_gap is None:
            tally.early += int(left.sum())
        else:
            tally.left += int(left.sum())

    def _solve(self, rows: Batch, start: int) -> tuple[Tensor, ...]:
        """The values, deviations and fallbacks of rows that begin at the file's row `start`."""
        rows = rows._replace(skips="leave", steps=self._steps)
        if not self._draw:
            found = self.fitted.explain(rows)
            return found.values, found.std, found.fallback
        # All batches of a draw get the same generator, so they share the model's uncertainty.
        seed = np.random.SeedSequence([self._seed, self._draw]).generate_state(1).item()
        (values,) = self.fitted.draw(rows, 1, torch.Generator().manual_seed(seed), start)
        return values, values[:, :0], torch.zeros(len(values), dtype=torch.bool)

    @contextmanager
    def _counting_far_readings(self) -> Iterator[None]:
        """The library warns of them in each batch, and the summary names their columns once."""
        with warnings.catch_warnings(record=True) as caught:
            yield
        for warning in caught:
            match warning.message:
                case TableWarning(noticed=[FarReadings(columns)]):
                    self.tally.far.update(self.names[j] for j in columns)
                case other:
                    warnings.warn(other, stacklevel=1)

    def _read(self, table: pa.Table) -> frames.Frame:
        rows = self.fitted.read.frame(frames.wrap(table), self.columns, "the file")
        return self.fitted.for_writing(rows, "files")

    @cached_property
    def _steps(self) -> Tensor | None:
        """What the fills will be rounded to: as text, to their column's decimal places."""
        if not self.fitted.model.stages[-1].rules.relations:
            return None
        counts = torch.tensor(list(self.places.values()), dtype=torch.float64)
        return 10**-counts * ((counts == 0) | (self.as_text & (counts < EXACT_DIGITS / 2)))

    @cached_property
    def places(self) -> dict[str, int]:
        """For each column, the decimal places that the reference's values and the bounds need."""
        model, first = self.fitted.model, self.fitted.model.stages[0].encoding
        values = model.known_values()
        if isinstance(self.fitted.options.bounds, tuple):
            values = torch.cat([values, model.encoding.bounds])
        if model.side is not None:  # a censored fill may be tiny, so allow it three digits
            low, middle = first.decode(
                first.scale.new_tensor([[-3], [0]]).expand(2, len(first.scale))
            )
            sizes = torch.stack([low, middle - low]).abs()
            least = sizes.where(sizes > 0, torch.inf).amin(0).nan_to_num(posinf=1.0)
            values = (10 ** (least.log10().floor() - 2)).where(model.side != 0, values)
            given = [own.limit or torch.nan for own in self.fitted.read.settings]
            values = torch.cat([values, values.new_tensor([given])])  # so none is rounded past
        return dict(zip(self.names, map(places, values.T.cpu().numpy()), strict=True))


def stacks(flags: Namespace) -> bool:
    """Whether the output holds several completions. A single draw is a filled file like any."""
    return (flags.draws or 0) > 1


def places(values: np.ndarray) -> int:
    """The decimal places that these values need, apart from the noise of binary arithmetic."""
    values = values[np.isfinite(values)]
    noise = np.abs(values).max(initial=0) * 10.0 ** (1 - EXACT_DIGITS) / 2
    for count in range(300):
        values = values[np.abs(values.round(count) - values) > noise]
        if not len(values):
            break
    return count
