"""From a pandas, Polars or Arrow frame to a table of floats, and back. Narwhals does the rest."""

import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Batch, Keys
from .caller import warn_caller
from .columns import Column, Label, by_reason, label, listing
from .contents import Contents
from .series import fill_series, like, narwhals
from .settings import Setting

FRAMES = ("pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch")


def is_frame(data: Any, kinds: Sequence[str] = FRAMES) -> bool:
    """Whether `data` is a frame, found out without importing anything."""
    paths = (kind.split(".") for kind in kinds)
    return isinstance(data, tuple(getattr(sys.modules.get(m), name, ()) for m, name in paths))


def wrap(data: Any) -> Any:
    if is_frame(data, FRAMES[2:]):
        from . import arrow

        frame = narwhals().from_native(arrow.without_views(data), eager_only=True)
        frame.given = data  # for `with_series`, since a result keeps its class and its types
        return frame
    frame = narwhals().from_native(data, eager_only=True)
    if frame.implementation.is_pandas():
        views = {kind for kind in set(data.dtypes) if "string_view" in str(kind)}
        if views and (odd := [name for name, kind in data.dtypes.items() if kind in views]):
            raise TypeError(
                f"pandas cannot pick rows from the Arrow text views in {listing(odd)}; pass the "
                "Arrow table itself, or convert it to pandas without Arrow dtypes"
            )
    if frame.implementation.is_polars():
        for name in frame.columns:
            if name == "*" or (name.startswith("^") and name.endswith("$")):
                raise ValueError(f"Polars takes the column name {name!r} for a pattern; rename it")
    return frame


class Frame(NamedTuple):
    """A frame as the core takes it. Its methods mirror those of `arrays.Table`."""

    x: Tensor  # (rows, used columns) float64, with codes for categories and NaN at the gaps
    columns: list[Column]  # the used ones
    series: list[Any]  # their cells
    source: Any  # the whole frame
    keys: Keys | None = None
    limits: Tensor | None = None
    # For writing censored columns: what the options say of each, and the rows that get no fill.
    settings: Sequence[Setting] = ()
    left: Tensor | None = None
    skips: str = "leave"  # these two are as in `Batch`
    steps: Tensor | None = None

    @property
    def asked(self) -> Batch:
        return Batch(self.x, self.keys, self.limits, skips=self.skips, steps=self.steps)

    @property
    def gaps(self) -> Tensor:
        return self.x.isnan()

    @property
    def names(self) -> list[Label]:
        return [column.name for column in self.columns]

    def filled(self, values: Tensor, indicator: bool = False, warn: bool = True) -> Any:
        """The frame with `values` at its gaps. No other cell passes through a float."""
        missing, written = self.x.isnan().numpy().T, self.written(values).numpy().T
        changed = [
            fill_series(series, column, np.flatnonzero(gaps), fills[gaps], setting)
            for series, column, gaps, fills, setting in zip_longest(
                self.series, self.columns, written, values.numpy().T, self.settings
            )
            if gaps.any()
        ]
        if warn:
            warn_of_wider_types(self.series, changed)
        if indicator:
            marks = dict(zip(map(indicator_name, self.names), missing, strict=True))
            if taken := [name for name in self.source.columns if name in marks]:
                raise ValueError(f"add_indicator would overwrite column {taken[0]!r}; rename it")
            changed += [like(self.series[0], gaps).alias(name) for name, gaps in marks.items()]
        return with_series(self.source, changed)

    def written(self, values: Tensor) -> Tensor:
        """True at the gaps that `values` fills."""
        return self.x.isnan() & ~self.blanked(values).isnan()

    def blanked(self, cells: Tensor) -> Tensor:
        """With NaN in the rows that are left as they are."""
        return cells if self.left is None else cells.masked_fill(self.left[:, None], torch.nan)

    def cells(self, result: Tensor, blank: float) -> Any:
        """A frame with one result for each cell, and `blank` in the columns that are not used."""
        found = dict(zip(self.names, result.numpy().T, strict=True))
        rest = result.new_full((len(result),), blank).numpy()
        series = [like(one, found.get(label(one.name), rest)) for one in self.source.iter_columns()]
        return with_series(self.source, series)

    def rows(self, result: Tensor) -> Any:
        return result.numpy()

    def draws(self, values: Tensor) -> Any:
        return [self.filled(draw) for draw in values]


def warn_of_wider_types(before: list[Any], after: list[Any]) -> None:
    old = {one.name: one.dtype for one in before if one.dtype.is_numeric()}
    wider = {
        one.name: f"{old[one.name]} to {one.dtype}"
        for one in after
        if one.name in old and one.dtype.is_numeric() and one.dtype != old[one.name]
    }
    if wider:
        warn_caller(f"Widened to hold the fills: {', '.join(by_reason(wider))}.")


def indicator_name(name: Label) -> str:
    return f"missingindicator_{name}"


def select(frame: Any, names: Sequence[Label], name: str) -> Any:
    """The columns of a Narwhals frame that have these `names`, in that order."""
    place = {label(own): j for j, own in enumerate(frame.columns)}
    if absent := [wanted for wanted in names if wanted not in place]:
        raise ValueError(
            f"{name} lacks {listing(absent)}, which the reference has; add what is absent, with "
            "every cell missing if need be"
        )
    positions = [place[wanted] for wanted in names]
    return frame if positions == list(range(frame.shape[1])) else frame[:, positions]


def concat(frames: list[Any]) -> Any:
    """Narwhals frames one under the other, in dtypes wide enough for them all."""
    kind, natives = frames[0].implementation, [frame.to_native() for frame in frames]
    library = kind.to_native_namespace()
    if kind.is_pyarrow():
        return wrap(library.concat_tables(natives, promote_options="permissive"))
    return wrap(
        library.concat(natives, **({"how": "vertical_relaxed"} if kind.is_polars() else {}))
    )


def encode(frame: Any, columns: list[Column], contents: Iterable[Contents], name: str) -> Frame:
    """A Narwhals frame with the `contents` of its used `columns` as numbers and codes."""
    x, series, limits = np.empty((len(frame), len(columns))), [], None
    for j, (column, own) in enumerate(zip(columns, contents, strict=True)):
        x[:, j] = own.codes(column.categories, name) if column.categories else own.numbers(name)
        series.append(own.series)
        if own.limits is not None:
            limits = np.full_like(x, np.nan) if limits is None else limits
            limits[:, j] = own.limits
    cells = None if limits is None else torch.from_numpy(limits)
    return Frame(torch.from_numpy(x), columns, series, frame, limits=cells)


def with_series(frame: Any, series: list[Any]) -> Any:
    """A native frame like the Narwhals `frame`, with `series` added or put in by name."""
    if frame.implementation.is_pyarrow():
        from . import arrow

        given = getattr(frame, "given", frame.to_native())
        return arrow.with_columns(given, {one.name: one.to_native() for one in series})
    if frame.implementation.is_polars():
        return (frame.with_columns(series) if series else frame.clone()).to_native()
    # Narwhals would lose what only pandas has: attrs, column levels, names that are not text.
    native, pandas = frame.to_native(), frame.implementation.to_native_namespace()
    new = {one.name: one.to_native().set_axis(native.index) for one in series}
    kept = [new.pop(name, cells) for name, cells in native.items()]
    out = pandas.concat([*kept, *new.values()], axis=1, ignore_index=True).copy()
    out.columns = native.columns.append(pandas.Index(new)) if new else native.columns
    return out.__finalize__(native)
