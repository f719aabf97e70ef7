"""Fit on and fill a table that Polars, Dask, Spark or Ray holds. The engine does the distributing.

Each engine has an adapter here, which is imported when it is used and has these functions:

    count(data)                  The number of rows.
    numbered(data)               With a column ROW, which rises in the order of the rows.
    sample(data, share)          Each row of a numbered table with that chance, seeded.
    collect(data)                The rows as a pandas, Polars or Arrow frame.
    apply(data, task, by_unit)   A `Task` on each batch, lazily. With `by_unit`, all the rows that
                                 have one value in the column UNIT are in one batch.
"""

import dataclasses
import math
from types import ModuleType
from typing import Any

import torch

from .._core.batch import Clock
from .._extras import require
from .._model.fitted import Fitted
from .._options import Options
from .._tables import frames, reading
from .._tables.lazy import engine_of
from .._tables.streams import DEFAULT_CAP
from .tasks import ROW, UNIT, Fill, NameUnits, SampleStretches, Task

REMEDIES = {
    "observed": "mark its gaps as null or NaN",
    "lengths": "name its series with group",
    "rows": "leave it out",
    "draw": "call eval() for the fills, or draw from a part that fits in memory",
}


def prepare(data: Any, options: Options, name: str) -> reading.Prepared:
    """A short table whole, and of a longer one a sample that the engine takes."""
    engine, most = _adapter(data, options), options.max_reference or DEFAULT_CAP
    count, data = engine.count(data), engine.numbered(data)
    # The engine takes somewhat too many rows, and `reading.prepare` keeps `most` of them.
    share = (3 * most if options.in_context else most + 6 * math.sqrt(most) + 10) / max(count, 1)
    if share < 1 and options.in_context:
        data = _by_unit(engine, data, NameUnits(options), SampleStretches(options, most, share))
    elif share < 1:
        data = engine.sample(data, share)
    frame = frames.wrap(engine.collect(data)).sort(ROW)
    numbers = torch.tensor(frame[ROW].to_numpy().astype(int))
    options = dataclasses.replace(options, max_reference=most)
    table = reading.prepare(frame.drop(ROW, UNIT, strict=False).to_native(), None, options, name)
    if share >= 1:
        return table
    return reading.as_sample(table, numbers if table.numbers is None else numbers[table.numbers])


def fill(fitted: Fitted, data: Any) -> Any:
    """The same kind of table, still lazy."""
    engine, options = _adapter(data, fitted.options, fitted.model.clock), fitted.options
    if not options.in_context:
        return engine.apply(data, Fill(fitted))
    return _by_unit(engine, engine.numbered(data), NameUnits(options, fitted.model), Fill(fitted))


def refuse(data: Any, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"{name} cannot go with a lazy {type(data).__name__}; {REMEDIES[name]}")


def _by_unit(engine: ModuleType, data: Any, naming: NameUnits, task: Task) -> Any:
    return engine.apply(engine.apply(data, naming), task, by_unit=True)


def _adapter(data: Any, options: Options, clock: Clock | None = None) -> ModuleType:
    name = str(engine_of(data))
    if options.time is not None and options.group is None and name != "polars":
        raise ValueError(
            f"{name.title()} cannot share out time without group, since the whole table is then "
            "one series; name its units in group, or write it to a file for `torchimpute fill`, "
            "which reads a window at a time"
        )
    if name == "spark" and (options.time is True or (clock and clock.spacing)):
        which = "time=True goes" if options.time is True else "rows that share a time are taken"
        raise ValueError(
            f"{which} by the order of the rows, which Spark does not keep; name in time the "
            "columns that order each unit's rows fully"
        )
    return require(f"{__name__}.{name}", name)
