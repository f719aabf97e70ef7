"""The levels of a pandas index, which may serve as the time and the group as columns do."""

from typing import Any

from . import frames
from .columns import Label, label
from .series import narwhals

TIMES = ("DatetimeIndex", "TimedeltaIndex", "PeriodIndex")


def names(frame: Any) -> list[str]:
    """Of the levels of a Narwhals frame's index, apart from those that a column has too."""
    return [name for name in _levels(frame) if isinstance(name, str) and name not in frame.columns]


def column(frame: Any, name: Label) -> Any:
    """The column of that name, or else the level."""
    if name in names(frame):
        return _series(_levels(frame)[name], name)
    return frames.select(frame, [name], "x")[:, 0]


def time_of(frame: Any) -> Any:
    """The index or its one level that holds times, if there is one."""
    found = [own for own in _every(frame) if type(own).__name__ in TIMES]
    return _series(found[0], "the index") if len(found) == 1 else None


def beside_time(frame: Any) -> list[Any]:
    """The other levels, which tell the units of a panel apart."""
    return [_series(own, "level") for own in _every(frame) if type(own).__name__ not in TIMES]


def _every(frame: Any) -> list[Any]:
    if not frame.implementation.is_pandas():
        return []
    index = frame.to_native().index
    return [index.get_level_values(level) for level in range(index.nlevels)]


def _levels(frame: Any) -> dict[Label, Any]:
    return {label(own.name): own for own in _every(frame) if own.name is not None}


def _series(level: Any, name: Label) -> Any:
    return narwhals().from_native(level.to_series(name=name), series_only=True)
