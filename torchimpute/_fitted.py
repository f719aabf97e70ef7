"""Between a user's table and the core: fit a reference, and read later tables against it."""

import dataclasses
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from . import _frames, _kernels, _streams
from ._columns import Column, Label, classify, label, passed, used
from ._core import fitting
from ._core.encoding import MAX_FEATURES, TooManyCategories
from ._core.reference import Reference
from ._frames import Frame, by_reason, is_frame, listing
from ._inputs import Table, read_array, refuse_infinity
from ._options import Options

PASSED = "Passed through, neither used nor filled"


class Fitted(NamedTuple):
    reference: Reference
    columns: tuple[Column, ...] | None  # None unless the table was a data frame

    @property
    def width(self) -> int:
        return self.reference.encoding.first.shape[0]

    @property
    def empty(self) -> Tensor:
        """True for the used columns that had no value."""
        return self.reference.encoding.empty

    def read(self, data: Any, observed: Any) -> Table | Frame:
        """Rows to fill. Frames are matched by name where the reference has names."""
        if isinstance(data, Tensor) or not is_frame(data):
            table = read_array(data, observed)
            self._demand_width(table.x.shape[1])
            return table
        frame = _wrap(data, observed)
        if self.columns is None:
            self._demand_width(frame.shape[1])
        by_position = [Column(label(name), "number") for name in frame.columns]
        rows = _frames.read(frame, self.columns or by_position)
        refuse_infinity(rows.x, "x", rows.names)
        return rows

    def _demand_width(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"x has {width} columns and the imputer was fitted on {self.width}; pass the same "
                "columns, in the last dimension"
            )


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
    if _streams.is_stream(data):
        if observed is not None:
            raise TypeError("observed cannot go with batches; put NaN at the gaps of each batch")
        data, numbers = _streams.sample(data, options.max_reference)
    if is_frame(data):
        frame = _wrap(data, observed)
        _demand_table(frame.shape, name)
        columns = _survey(frame, options)
        rows = _frames.read(frame, columns, name)
        x, names, options = rows.x, rows.names, _for_used(options, columns)
        categorical = [j for j, column in enumerate(rows.columns) if column.role == "category"]
    else:
        table = read_array(data, observed, name)
        _demand_table((*table.leading, table.x.shape[1]), name)
        x, names, columns = table.x.detach(), list(range(table.x.shape[1])), None
        categorical = _positions(options, names)
    refuse_infinity(x, name, names)
    return Prepared(x, names, columns, categorical, options, numbers)


def learn(prepared: Prepared, home: torch.device, std: bool) -> Fitted:
    """Fit on the options' device, else on the table's GPU, else on `home`. Warn once."""
    x, names, columns, categorical, options, numbers = prepared
    x = x.to(available(options.device) or (x.device if x.is_cuda else home))
    stages = _kernels.choose(options, x.device, x.numel())
    try:
        reference, problems = fitting.fit(x, categorical, options, stages, std=std)
    except TooManyCategories as error:
        column = names[int(error.column)]
        raise TooManyCategories(cast(int | str, column), error.count) from None
    if numbers is not None:
        reference = reference._replace(rows=numbers.to(x.device)[reference.rows])
    _warn(_notices(problems, names, columns or (), options))
    return Fitted(reference, columns)


def read_alone(data: Any, observed: Any, options: Options) -> Table | Frame:
    """A table that no reference gives a meaning to."""
    if not is_frame(data):
        return read_array(data, observed)
    frame = _wrap(data, observed)
    return _frames.read(frame, _survey(frame, options))


def available(device: str | torch.device | None) -> torch.device | None:
    """The device that the options ask for, if this machine has it."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"device={str(device)!r} is not available: torch {torch.__version__} finds "
            f'{torch.cuda.device_count()} CUDA devices here; use device="cpu" or leave it out'
        )
    return device


def _wrap(data: Any, observed: Any) -> Any:
    if observed is not None:
        raise TypeError("observed cannot go with a data frame; mark its gaps as null or NaN")
    return _frames.wrap(data)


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
        raise ValueError(
            f"the frame has no column of numbers or categories: {_passed(columns)}; convert some "
            "to numbers, or name them in categorical"
        )
    return columns


def _positions(options: Options, names: Sequence[Label]) -> list[int]:
    """Where the columns named in `categorical` are."""
    positions, width = [], len(names)
    for column in options.categorical or ():
        if not (column in names if isinstance(column, str) else -width <= column < width):
            raise ValueError(
                f"categorical names column {column!r}, which the table does not have; use "
                f"positions from 0 to {width - 1}, or the names in a data frame"
            )
        positions.append(names.index(column) if isinstance(column, str) else column % width)
    return positions


def _for_used(options: Options, columns: Sequence[Column]) -> Options:
    """The options without the bounds of the columns that are passed through."""
    if not isinstance(options.bounds, tuple):
        return options
    sides: list[Any] = list(options.bounds)
    for i, side in enumerate(sides):
        if isinstance(side, tuple) and len(side) == len(columns):
            sides[i] = [b for b, c in zip(side, columns, strict=True) if c.role != "passed"]
    return dataclasses.replace(options, bounds=(sides[0], sides[1]))


def _passed(columns: Sequence[Column]) -> str:
    return ", ".join(by_reason(passed(columns)))


def _notices(
    problems: fitting.Problems, names: Sequence[Label], columns: Sequence[Column], options: Options
) -> list[str]:
    notices = []
    if passed(columns):
        notices.append(f"{PASSED}: {_passed(columns)}.")
    if problems.empty:
        notices.append(
            f"The reference has no value in {listing([names[j] for j in problems.empty])}, so "
            "gaps there are filled with 0, or the bound nearest to it."
        )
    if problems.wild:
        notices.append(
            f"The reference has values far from all the others in "
            f"{listing([names[j] for j in problems.wild])}. They are kept but inform no fill; if "
            "they mark gaps, replace them with NaN."
        )
    if problems.complete is not None:
        notices.append(
            f"The reference has too few complete rows ({problems.complete}) for "
            f"method={options.method!r}, so pre-filled rows serve as donors."
        )
    return notices


def _warn(notices: list[str]) -> None:
    """One warning, at the line where the user's code called into the libraries."""
    libraries = ("torchimpute", "torch", "sklearn", "joblib")
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        frame, level = frame.f_back, level + 1
    if notices:
        warnings.warn(" ".join(notices), stacklevel=level)
