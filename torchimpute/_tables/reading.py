"""Read any kind of table: to learn from it, or to fill it as one that was learnt from."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._core.encodings import MAX_FEATURES
from .._options import Options
from . import frames, markers, streams
from .arrays import Table, read_array, refuse_infinity
from .columns import Column, Label, by_reason, classify, label, locate, passed, used
from .frames import Frame, is_frame


class Prepared(NamedTuple):
    """A checked table that a reference can be learnt from."""

    x: Tensor  # (rows, used columns)
    names: Sequence[Label]  # of those columns; an array's are their positions
    columns: tuple[Column, ...] | None
    categorical: list[int]
    options: Options  # with bounds for x's columns alone
    numbers: Tensor | None  # each row's place in its stream


def prepare(data: Any, observed: Any, options: Options, name: str) -> Prepared:
    """Read a table, a frame or batches, and decide what each column is."""
    numbers = None
    if streams.is_stream(data):
        if observed is not None:
            raise TypeError("observed cannot go with batches; put NaN at the gaps of each batch")
        data, numbers = streams.sample(data, options.max_reference)
    if is_frame(data):
        frame = _wrap(data, observed)
        _demand_table(frame.shape, name)
        rows, columns = _read_new(frame, options, name)
        x, names, options = rows.x, rows.names, _for_used(options, columns)
        categorical = [j for j, column in enumerate(rows.columns) if column.role == "category"]
    else:
        table = read_array(data, observed, name)
        _demand_table((*table.leading, table.x.shape[1]), name)
        x, names, columns = table.x.detach(), list(range(table.x.shape[1])), None
        categorical = _positions(options, names)
        x = markers.blank(x, markers.as_table(markers.for_columns(options, names), None))
    refuse_infinity(x, name, names)
    return Prepared(x, names, columns, categorical, options, numbers)


class Reader:
    """Reads rows with the `columns` of a fitted frame, by name, or else with `width` of them."""

    def __init__(self, columns: Sequence[Column] | None, width: int, options: Options) -> None:
        self.columns, self.width = columns, width
        names = [column.name for column in columns] if columns else range(width)
        self.markers = markers.for_columns(options, names)
        self.numeric_markers = markers.as_table(self.markers, columns)

    def __call__(self, data: Any, observed: Any = None) -> Table | Frame:
        if isinstance(data, Tensor) or not is_frame(data):
            table = read_array(data, observed)
            _demand_width(table.x.shape[1], self.width)
            return table._replace(x=markers.blank(table.x, self.numeric_markers))
        frame = _wrap(data, observed)
        if self.columns is None:
            _demand_width(frame.shape[1], self.width)
        columns = self.columns or [Column(label(name), "number") for name in frame.columns]
        rows = self.frame(frame, columns, "x")
        refuse_infinity(rows.x, "x", rows.names)
        return rows

    def frame(self, frame: Any, columns: Sequence[Column], name: str) -> Frame:
        """`columns` stand for the used ones, in their order, under the names in this frame."""
        own = self.markers
        if own and self.columns:
            own = [m for m, c in zip(own, self.columns, strict=True) if c.role != "passed"]
        by_name = dict(zip((column.name for column in used(columns)), own, strict=False))
        return frames.read(frame, columns, name, frames.blanked(frame, by_name) if own else None)


def read_alone(data: Any, observed: Any, options: Options) -> Table | Frame:
    """A table that no reference gives a meaning to."""
    if not is_frame(data):
        return read_array(data, observed)
    return _read_new(_wrap(data, observed), options, "x")[0]


def _read_new(frame: Any, options: Options, name: str) -> tuple[Frame, tuple[Column, ...]]:
    names = [label(own) for own in frame.columns]
    own = dict(zip(names, markers.for_columns(options, names), strict=False))
    blank = frames.blanked(frame, own) if own else frame
    columns = _survey(blank, options)
    return frames.read(frame, columns, name, blank), columns


def _demand_width(found: int, width: int) -> None:
    if found != width:
        raise ValueError(
            f"x has {found} columns and the imputer was fitted on {width}; pass the same "
            "columns, in the last dimension"
        )


def _wrap(data: Any, observed: Any) -> Any:
    if observed is not None:
        raise TypeError("observed cannot go with a data frame; mark its gaps as null or NaN")
    return frames.wrap(data)


def _demand_table(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            f"cannot fit {name}, of shape {shape}; pass (rows, columns) with at least one of each"
            + (f", or {name}[:, None] for a single column" if len(shape) < 2 else "")
        )
    if shape[-1] > MAX_FEATURES:
        raise ValueError(
            f"{name} has {shape[-1]:,} columns and the limit is {MAX_FEATURES:,}; impute it in "
            "groups of columns"
        )


def _survey(frame: Any, options: Options) -> tuple[Column, ...]:
    declared = _positions(options, [label(name) for name in frame.columns])
    columns = tuple(classify(one, j in declared) for j, one in enumerate(frame.iter_columns()))
    if not used(columns):
        reasons = ", ".join(by_reason(passed(columns)))
        raise ValueError(
            f"the frame has no column of numbers or categories: {reasons}; convert some to "
            "numbers, or name them in categorical"
        )
    return columns


def _positions(options: Options, names: Sequence[Label]) -> list[int]:
    """Where the columns named in `categorical` are."""
    return [locate(column, names, "categorical") for column in options.categorical or ()]


def _for_used(options: Options, columns: Sequence[Column]) -> Options:
    """The options without the bounds of the columns that are passed through."""
    if not isinstance(options.bounds, tuple):
        return options
    sides: list[Any] = list(options.bounds)
    for i, side in enumerate(sides):
        if isinstance(side, tuple) and len(side) == len(columns):
            sides[i] = [b for b, c in zip(side, columns, strict=True) if c.role != "passed"]
    return dataclasses.replace(options, bounds=(sides[0], sides[1]))
