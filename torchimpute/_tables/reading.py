"""Read any kind of table: to learn from it, or to fill it as one that was learnt from."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.batch import Clock, Keys
from .._core.encodings.encoding import MAX_FEATURES
from .._options import Options
from . import contents, frames, hints, keys, orders, settings, streams
from .arrays import Table, blank_markers, read_array, refuse_infinity
from .batches import is_stream
from .columns import GROUP, NO_VALUES, TIME, Column, Label, by_reason, label, passed, used
from .frames import Frame, is_frame
from .roles import classify
from .settings import Limits, Setting


class Prepared(NamedTuple):
    """The rows that a reference is learnt from: at most `max_reference`, and checked."""

    x: Tensor  # (rows, used columns)
    names: Sequence[Label]  # of those columns; an array's are their positions
    columns: tuple[Column, ...] | None
    categorical: list[int]
    options: Options  # with bounds and orders for x's columns alone, by position
    numbers: Tensor | None  # each row's place in its table or stream, if that was sampled
    n_rows: int | None  # of the table; a stream may hold other rows the next time
    keys: Keys | None = None
    aside: tuple[int, ...] = ()  # an array's time and group columns, which x holds as 0
    unused: tuple[hints.Time, str | None] = (None, None)  # a likely time and group
    censored: Limits | None = None


def prepare(
    data: Any, observed: Any, options: Options, name: str, numeric: Collection[Label] = ()
) -> Prepared:
    """Read a table, a frame or batches, and decide what each column is.

    The `numeric` columns are numbers even if they look like identifiers, dates or tick boxes.
    """
    if not is_stream(data):
        if is_frame(data):
            return _prepare_frame(_wrap(data, observed), options, name, numeric)
        return _prepare_array(read_array(data, observed, name), options, name)
    if observed is not None:
        raise TypeError("observed cannot go with batches; put NaN at the gaps of each batch")
    data, numbers, series = streams.sample(data, options.max_reference, options.in_context)
    if is_frame(data):
        found = _prepare_frame(frames.wrap(data), options, name, numeric)
    else:
        found = _prepare_array(read_array(data), options, name, series)
    one_series = options.time is True and options.group is None and series is None
    if one_series and found.keys and found.keys.clock.kind == "order":
        # The stretches of a sample do not follow on from one another.
        found = found._replace(keys=found.keys._replace(stamp=numbers.double()))
    elif found.keys:
        streams.refuse_shuffled(found.keys, numbers)
    return found._replace(numbers=numbers, n_rows=None)


def _prepare_array(
    table: Table, options: Options, name: str, series: Tensor | None = None
) -> Prepared:
    _demand_table((*table.leading, table.x.shape[1]), name)
    names = list(range(table.x.shape[1]))
    table = Reader(None, len(names), options, None).array(table, series)
    refuse_infinity(table.x, name)
    x, own_keys = table.x.detach(), table.keys
    if (kept := streams.kept_rows(len(x), own_keys, options.max_reference)) is not None:
        x, own_keys = x[kept.to(x.device)], own_keys and own_keys.take(kept)
    categorical = sorted(settings.declared_categories(options, names).difference(table.aside))
    given = {j: o for j, o in settings.orders_given(options, names).items() if j in categorical}
    censored = None
    if options.censored:
        numeric = dict.fromkeys(names, True) | dict.fromkeys([*categorical, *table.aside], False)
        censored = settings.limits(options, names, numeric, None)
    options = dataclasses.replace(options, ordinal=orders.of_array(x, given))
    return Prepared(
        x, names, None, categorical, options, kept, len(table.x), own_keys, table.aside,
        censored=censored,
    )  # fmt: skip


def _prepare_frame(frame: Any, options: Options, name: str, numeric: Collection[Label]) -> Prepared:
    _demand_table(frame.shape, name)
    rows, columns, kept = _survey(frame, options, name, numeric)
    refuse_infinity(rows.x, name, rows.names)
    time: hints.Time = None
    group = None
    if len(frame) >= 20 and rows.x.isnan().any():
        time = hints.likely_time(frame, columns) if options.time is None else None
        group = hints.likely_group(frame, columns) if options.group is None else None
    if kept is not None:
        limits = None if rows.limits is None else rows.limits[kept]
        rows = rows._replace(x=rows.x[kept], keys=rows.keys and rows.keys.take(kept), limits=limits)
    names = [column.name for column in columns]
    is_number = {column.name: column.role == "number" for column in rows.columns}
    censored = settings.limits(options, names, is_number, rows.limits) if options.censored else None
    given = {names[j]: levels for j, levels in settings.orders_given(options, names).items()}
    ordinal = orders.of_frame(rows, None if options.ordinal is None else given)
    categorical = [j for j, column in enumerate(rows.columns) if column.role == "category"]
    options = dataclasses.replace(options, ordinal=ordinal, bounds=_used_bounds(options, columns))
    return Prepared(
        rows.x, rows.names, columns, categorical, options, kept, len(frame), rows.keys,
        unused=(time, group), censored=censored,
    )  # fmt: skip


def _survey(
    frame: Any, options: Options, name: str, numeric: Collection[Label] = ()
) -> tuple[Frame, tuple[Column, ...], Tensor | None]:
    """A new frame as numbers, the roles of all its columns, and the rows to keep.

    Roles are judged on all the rows. Categories are listed from the kept ones, since the saved
    model names them.
    """
    names = [label(own) for own in frame.columns]
    time, group = ([names[j] for j in js] for js in settings.key_positions(options, names))
    own_keys = keys.of_frame(frame, time, group, options) if options.in_context else None
    kept = streams.kept_rows(len(frame), own_keys, options.max_reference)
    reasons = dict.fromkeys(time, TIME) | dict.fromkeys(group, GROUP)
    declared, given = (
        settings.declared_categories(options, names),
        settings.for_columns(options, names),
    )
    columns, held = [], []
    for j, (own, series) in enumerate(zip(names, frame.iter_columns(), strict=True)):
        if own in reasons:
            columns.append(Column(own, "passed", reason=reasons[own]))
            continue
        column, found = classify(series, given[j], j in declared, own in numeric)
        if found and found.values is not None:
            categories = found.categories(slice(None) if kept is None else kept.numpy())
            column = column._replace(categories=categories)
            if not categories:
                column, found = Column(own, "passed", reason=f"{NO_VALUES} in the sample"), None
        columns.append(column)
        held += [found] if found else []
    if not held:
        raise ValueError(
            f"the frame has no column of numbers or categories: "
            f"{', '.join(by_reason(passed(columns)))}; convert some to numbers, or name them in "
            "categorical"
        )
    rows = frames.encode(frame, used(columns), held, name)
    return rows._replace(keys=own_keys), tuple(columns), kept


def read_alone(data: Any, observed: Any, options: Options) -> Table | Frame:
    """A table that no reference gives a meaning to."""
    if not is_frame(data):
        return read_array(data, observed)
    return _survey(_wrap(data, observed), options, "x")[0]


class Reader:
    """Reads rows with the `columns` of a fitted frame, by name, or else with `width` of them."""

    def __init__(
        self, columns: Sequence[Column] | None, width: int, options: Options, clock: Clock | None
    ) -> None:
        self.columns, self.width, self.options, self.clock = columns, width, options, clock
        self.names = [column.name for column in columns] if columns else list(range(width))
        self.time, self.group = settings.key_positions(options, self.names)
        self.settings = settings.for_columns(options, self.names)  # of the used columns
        self.coded = [j for j, column in enumerate(used(columns or ())) if column.categories]
        if columns:
            pairs = zip(self.settings, columns, strict=True)
            self.settings = [setting for setting, column in pairs if column.role != "passed"]
        self.numeric_markers = settings.numeric_markers(self.settings, self.coded)

    def __call__(self, data: Any, observed: Any = None) -> Table | Frame:
        if isinstance(data, Tensor) or not is_frame(data):
            table = read_array(data, observed)
            if self.columns and (self.time or self.group):
                raise TypeError(
                    "the imputer was fitted on a data frame with time or group columns, which an "
                    "array lacks; pass a data frame, or fit on an array and give their positions"
                )
            _demand_width(table.x.shape[1], self.width)
            table = self.array(table)
            if self.coded and not torch.compiler.is_compiling():
                self._demand_codes(table.x)
            return table
        frame, names = _wrap(data, observed), self.names
        if self.columns is None:
            _demand_width(frame.shape[1], self.width)
            names = [label(name) for name in frame.columns]
        rows = self.frame(frame, self.columns or [Column(name, "number") for name in names], "x")
        refuse_infinity(rows.x, "x", rows.names)
        if not self.options.in_context:
            return rows
        time, group = ([names[j] for j in own] for own in (self.time, self.group))
        if self.columns is None:
            rows.x[:, self.time + self.group] = 0.0
        return rows._replace(keys=self.keys(frame, time, group))

    def array(self, table: Table, series: Tensor | None = None) -> Table:
        table = table._replace(x=blank_markers(table.x, self.numeric_markers))
        if not self.options.in_context or torch.compiler.is_compiling():  # the operator reads keys
            return table
        refuse_infinity(table.x)
        series = keys.series_of(table.leading) if series is None else series
        found = keys.of_array(table.x, series, self.options, self.clock)
        return table.with_keys(self.time + self.group, found)

    def keys(
        self, frame: Any, time: Sequence[Label], group: Sequence[Label], start: int = 0
    ) -> Keys:
        """Those of a Narwhals frame, whose first row is row `start` of a longer table."""
        return keys.of_frame(frame, time, group, self.options, self.clock, start)

    def frame(self, frame: Any, columns: Sequence[Column], name: str) -> Frame:
        """`columns` stand for the used ones, in their order, under the names in this frame."""
        columns = used(columns)
        every = frames.select(frame, [column.name for column in columns], name).iter_columns()
        return frames.encode(frame, columns, map(_contents, every, columns, self.settings), name)

    def markers_of(self, columns: Sequence[Column]) -> dict[Label, tuple[Any, ...]]:
        """The markers of the used columns, under the names that `columns` give them."""
        pairs = zip(used(columns), self.settings, strict=True)
        return {column.name: setting.markers for column, setting in pairs if setting.markers}

    def _demand_codes(self, x: Tensor) -> None:
        """An array stands for a fitted frame's categories by their positions."""
        codes = x[:, self.coded].detach()
        if len(wrong := (codes.frac().abs() > 0).nonzero()):
            row, place = wrong[0].tolist()
            column = used(self.columns or ())[self.coded[place]]
            raise ValueError(
                f"x holds {codes[row, place].item():g} at row {row} of column {column.name!r}, "
                "which is no code; give a category as its position in that column's `categories` "
                "(see Imputer.columns), or pass the data frame"
            )


def _contents(series: Any, column: Column, setting: Setting) -> contents.Contents:
    found = contents.read(series, setting.markers, as_values=bool(column.categories))
    return found.as_censored(setting) if column.role == "number" else found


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


def _used_bounds(options: Options, columns: Sequence[Column]) -> Any:
    """`bounds` without those of the columns that are passed through."""
    if not isinstance(options.bounds, tuple):
        return options.bounds
    return [
        [bound for bound, column in zip(side, columns, strict=True) if column.role != "passed"]
        if isinstance(side, tuple) and len(side) == len(columns)
        else side
        for side in options.bounds
    ]
