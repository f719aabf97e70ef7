"""Read any kind of table: with `prepare` to fit on it, and with a `Reader` to fill it."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.batch import Clock, Keys, Limits
from .._core.encodings.encoding import MAX_FEATURES
from .._options import Options
from .._runtime.devices import is_at_hand
from . import contents, frames, hints, index_levels, keys, padding, settings, streams, ties
from .arrays import Table, blank_markers, read_array, refuse_infinity
from .batches import is_stream
from .columns import NO_VALUES, Column, Label, by_reason, label, passed, used
from .frames import Frame, is_frame
from .orders import order_of
from .roles import classify
from .settings import Setting


class Prepared(NamedTuple):
    """The rows that a reference is learnt from: at most `max_reference`, and checked."""

    x: Tensor  # (rows, used columns)
    keys: Keys | None
    censored: Limits | None
    names: Sequence[Label]  # of x's columns; an array's are their positions
    categorical: list[int]
    options: Options  # with bounds and orders for x's columns alone, by position
    whole: Table | Frame  # with the rows that x leaves out, so that `impute` need not read again
    numbers: Tensor | None  # each row's place in its table or stream, if that was sampled
    n_rows: int | None  # of the table; a stream may hold other rows the next time
    columns: tuple[Column, ...] | None = None  # all of a frame's
    unused: tuple[hints.Time, str | None] = (None, None)  # a likely time and group, if not named
    padded_by: tuple[str, ...] = ()  # see `Model`


def prepare(
    data: Any,
    observed: Any,
    options: Options,
    name: str,
    numeric: Collection[Label] = (),
    lengths: Any = None,
) -> Prepared:
    """Read a table, a frame or batches, and decide what each column is.

    The `numeric` columns are numbers even if they look like identifiers, dates or tick boxes.
    """
    numbers = series = None
    if is_stream(data):
        if observed is not None:
            raise TypeError("observed cannot go with batches; put NaN at the gaps of each batch")
        if lengths is not None:
            raise TypeError("lengths cannot go with batches; pad each batch with NaN")
        most, in_context = options.max_reference, options.in_context
        rare = options if options.keep_rows is False and not (most or in_context) else None
        data, numbers, series = streams.sample(data, most, in_context, rare)
    if is_frame(data):
        found = _prepare_frame(_wrap(data, observed, lengths), options, name, numeric)
    else:
        found = _prepare_array(read_array(data, observed, name), options, name, series, lengths)
    if numbers is None:
        return found
    if found.keys and found.keys.clock.kind != "order":
        streams.refuse_shuffled(found.keys, numbers)
    return as_sample(found, numbers, series is None)


def as_sample(found: Prepared, numbers: Tensor, one_table: bool = True) -> Prepared:
    """The rows as those of a longer table that have these `numbers`."""
    keys = found.keys
    if keys and keys.clock.kind == "order" and found.options.group is None and one_table:
        # The sampled stretches lie apart, so each row's time is its place in the whole table.
        keys = keys._replace(stamp=numbers.double())
    return found._replace(keys=keys, numbers=numbers, n_rows=None)


def _prepare_array(
    table: Table, options: Options, name: str, series: Tensor | None, lengths: Any
) -> Prepared:
    _demand_table(shape := (*table.leading, table.x.shape[1]), name)
    settings.demand_keys(options, range(shape[-1]))
    steps = table.x.view(shape)
    reader = Reader(None, shape[-1], options, None, _padded_by(steps) if len(shape) > 2 else ())
    table = reader.array(table, lengths, series)
    columns = [
        Column(j, "passed" if setting.key else "category" if setting.categorical else "number")
        for j, setting in enumerate(reader.settings)
    ]
    if len(shape) == 2 and table.padding is None:
        kept = streams.kept_rows(len(table.x), table.keys, options.max_reference)
        return _prepared(table, columns, kept, options, name)
    left_out = padding.unlearnt(table.given.view(shape), table.padding, options.in_context)
    real = (~left_out).nonzero()[:, 0].cpu()
    _demand_table((len(real), shape[-1]), f"{name} without its padding")
    some = streams.kept_rows(len(real), table.keys and table.keys.take(real), options.max_reference)
    return _prepared(table, columns, real if some is None else real[some], options, name)


def _padded_by(x: Tensor) -> tuple[str, ...]:
    return ("nan",) if padding.zeros_are_data(x) else ("nan", "zero")


def _prepare_frame(frame: Any, options: Options, name: str, numeric: Collection[Label]) -> Prepared:
    _demand_table(frame.shape, name)
    table, columns, kept = _survey(frame, options, name, numeric)
    bounds = settings.bounds_for(table.names, options.bounds, [column.name for column in columns])
    options = dataclasses.replace(options, bounds=bounds)
    found = _prepared(table, columns, kept, options, name)._replace(columns=columns)
    if not table.x.isnan().any():
        return found
    return found._replace(unused=hints.unused_keys(frame, table.x, columns, options))


def _prepared(
    table: Table | Frame,
    columns: Sequence[Column],
    kept: Tensor | None,
    options: Options,
    name: str,
) -> Prepared:
    """The `kept` rows, with the options that name columns resolved to positions in x."""
    every = [column.name for column in columns]
    given = dict(zip(every, settings.for_columns(options, every), strict=True))
    settings.demand_censored_numbers(options, columns)
    own, series = (table.columns, table.series) if isinstance(table, Frame) else (columns, None)
    names = [column.name for column in own]
    refuse_infinity(table.x, name, names)
    if table.keys is not None:
        clock = ties.with_spacing(table.x, table.keys)
        table = table._replace(keys=table.keys._replace(clock=clock))
    rows = table.asked._replace(x=table.x.detach())
    rows = rows if kept is None else rows.take(kept)
    censored = settings.limits(own, [given[column.name] for column in own], rows.limits)
    categorical = [j for j, column in enumerate(own) if column.role == "category"]
    orders = {
        j: order_of(rows.x, j, own[j], series and series[j], given[names[j]].levels)
        for j in categorical
        if options.ordinal is None or given[names[j]].levels is not None
    }
    ordinal = {j: order for j, order in orders.items() if order is not None}
    options = dataclasses.replace(options, ordinal=ordinal)
    cells = table.given if isinstance(table, Table) else table.x
    return Prepared(
        rows.x, rows.keys, censored, names, categorical, options, table, kept, len(cells),
        padded_by=_padded_by(cells if kept is None else cells[kept.to(cells.device)]),
    )  # fmt: skip


def _survey(
    frame: Any, options: Options, name: str, numeric: Collection[Label] = ()
) -> tuple[Frame, tuple[Column, ...], Tensor | None]:
    """A new frame as numbers, the roles of all its columns, and the rows to keep.

    Roles are judged on all the rows. Categories are listed from the kept ones, since the saved
    model names them.
    """
    names = [label(own) for own in frame.columns]
    settings.demand_keys(options, names, index_levels.names(frame))
    own_keys = (
        keys.of_frame(frame, *settings.names_in(options, names), options)
        if options.in_context
        else None
    )
    kept = streams.kept_rows(len(frame), own_keys, options.max_reference)
    columns, held = [], []
    for series, setting in zip(
        frame.iter_columns(), settings.for_columns(options, names), strict=True
    ):
        column, found = classify(series, setting, label(series.name) in numeric)
        if found and found.values is not None:
            categories = found.categories(slice(None) if kept is None else kept.numpy())
            column = column._replace(categories=categories)
            if not categories:
                column = Column(column.name, "passed", (), f"{NO_VALUES} in the sample")
                found = None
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
    """A table read without a fitted model, as one with no rows has to be."""
    if not is_frame(data):
        return read_array(data, observed)
    return _survey(_wrap(data, observed), options, "x")[0]


class Reader:
    """Reads tables as `fit` did: a frame's `columns` by name, or else `width` by position."""

    def __init__(
        self,
        columns: Sequence[Column] | None,
        width: int,
        options: Options,
        clock: Clock | None,
        padded_by: tuple[str, ...] = (),
        waits: bool = True,
    ) -> None:
        """Unless it `waits`, it looks at no value that would have to come back from a GPU."""
        self.padded_by, self.waits, self.in_context = padded_by, waits, options.in_context
        self.columns, self.width, self.options, self.clock = columns, width, options, clock
        self.names = [column.name for column in columns] if columns else list(range(width))
        self.time, self.group = settings.key_positions(options, self.names)
        self.settings = settings.for_columns(options, self.names)  # of the used columns
        self.coded = [j for j, column in enumerate(used(columns or ())) if column.categories]
        if columns:
            pairs = zip(self.settings, columns, strict=True)
            self.settings = [setting for setting, column in pairs if column.role != "passed"]
        self.numeric_markers = settings.numeric_markers(self.settings, self.coded)

    def __call__(self, data: Any, observed: Any = None, lengths: Any = None) -> Table | Frame:
        if isinstance(data, Tensor) or not is_frame(data):
            table = read_array(data, observed)
            if self.columns and any(settings.names_in(self.options, self.names)):
                raise TypeError(
                    "the imputer was fitted on a data frame with time or group columns, which an "
                    "array lacks; pass a data frame, or fit on an array and give their positions"
                )
            _demand_width(table.x.shape[1], self.width)
            table = self.array(table, lengths)
            if self.coded and self.checks(table.x):
                self._demand_codes(table.x)
            return table
        frame, names = _wrap(data, observed, lengths), self.names
        if self.columns is None:
            _demand_width(frame.shape[1], self.width)
            names = [label(name) for name in frame.columns]
        rows = self.frame(frame, self.columns or [Column(name, "number") for name in names], "x")
        refuse_infinity(rows.x, "x", rows.names)
        if not self.options.in_context:
            return rows
        if self.columns is None:
            rows.x[:, self.time + self.group] = 0.0
        return rows._replace(keys=self.keys(frame, *settings.names_in(self.options, names)))

    def checks(self, x: Tensor) -> bool:
        """Whether x's values may be looked at, to refuse them or to warn of them."""
        return (self.waits or is_at_hand(x)) and not torch.compiler.is_compiling()

    def array(self, table: Table, lengths: Any = None, series: Tensor | None = None) -> Table:
        if self.numeric_markers is not None:
            table = table._replace(x=blank_markers(table.x, self.numeric_markers))
        if self.in_context and torch.compiler.is_compiling():  # the operator reads the rest
            return table
        batched = len(table.leading) > 1  # (..., steps, columns) holds a series in each entry
        if lengths is not None:
            table = table.with_padding(
                padding.past(lengths, table.leading, table.x.device).flatten()
            )
        elif batched and "zero" in self.padded_by and self.checks(table.x):
            ends = padding.zero_ends(table.x.view(*table.leading, self.width)).flatten()
            table = table.with_padding(ends) if ends.any() else table
        if not self.in_context:
            return table
        refuse_infinity(x := table.x)
        if batched:
            # An empty step that has no stamp, or no name, is apart from the others already.
            empty_start = "nan" in self.padded_by and not (self.time or self.group)
            steps = x.view(*table.leading, self.width)
            x, series = padding.split(steps, table.padding, empty_start, self.options.causal)
        elif table.padding is not None:
            series = table.padding.long().cpu()
        found = keys.of_array(x, series, self.options, self.clock)
        return table.with_keys(x, self.time + self.group, found)

    def keys(
        self, frame: Any, time: Sequence[Label], group: Sequence[Label], start: int = 0
    ) -> Keys:
        """The keys of a Narwhals frame, whose first row is row `start` of a longer table."""
        return keys.of_frame(frame, time, group, self.options, self.clock, start)

    def frame(self, frame: Any, columns: Sequence[Column], name: str) -> Frame:
        """`columns` are the fitted ones in their order, renamed as this frame spells them."""
        columns = used(columns)
        every = frames.select(frame, [column.name for column in columns], name).iter_columns()
        return frames.encode(frame, columns, map(_contents, every, columns, self.settings), name)

    def markers_of(self, columns: Sequence[Column]) -> dict[Label, tuple[Any, ...]]:
        """The markers of the used columns, under the names that `columns` give them."""
        pairs = zip(used(columns), self.settings, strict=True)
        return {column.name: setting.markers for column, setting in pairs if setting.markers}

    def _demand_codes(self, x: Tensor) -> None:
        """In an array, a category of the fitted frame must be given as its whole-number code."""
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


def _wrap(data: Any, observed: Any, lengths: Any = None) -> Any:
    if lengths is not None:
        raise TypeError("lengths cannot go with a data frame; name its series with group")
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
