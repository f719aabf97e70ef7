"""The options that name columns, resolved once to what they say about each column."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.batch import Limits
from .._options import Options, by_column, listed, several
from .columns import GROUP, TIME, Column, Label, locate


class Setting(NamedTuple):
    """What the options say about one column."""

    markers: tuple[Any, ...] = ()  # from `missing_values`
    side: str = ""  # "below" or "above", if it is censored
    limit: float | None = None  # the detection limit, if that is given
    categorical: bool = False  # whether it is named in `categorical` or `ordinal`
    levels: tuple[Any, ...] | None = None  # if it is named in `ordinal`: those listed, if any
    key: str = ""  # TIME or GROUP, which no other option applies to


def for_columns(options: Options, names: Sequence[Label]) -> list[Setting]:
    """One for each of the table's columns."""
    settings = [Setting()] * len(names)

    def places(column: int | str | None, option: str) -> Sequence[int]:
        return range(len(names)) if column is None else [locate(column, names, option)]

    for column in options.categorical or ():
        settings[locate(column, names, "categorical")] = Setting(categorical=True)
    for column, levels in listed(options.ordinal):
        settings[locate(column, names, "ordinal")] = Setting(categorical=True, levels=levels)
    for named, markers in by_column(options.missing_values):
        for j in places(named, "missing_values"):
            settings[j] = settings[j]._replace(markers=settings[j].markers + markers)
    for named, (side, *limit) in by_column(options.censored):
        for j in places(named, "censored"):
            settings[j] = settings[j]._replace(side=side, limit=limit[0] if limit else None)
    for key, positions in zip((TIME, GROUP), key_positions(options, names), strict=True):
        for j in positions:
            settings[j] = Setting(key=key)
    return settings


def names_in(options: Options, names: Sequence[Label]) -> tuple[list[Label], list[Label]]:
    """Of the time's columns and the group's, among which there may be levels of an index."""
    given = {"time": () if options.time is True else options.time, "group": options.group}
    time, group = (
        [own if isinstance(own, str) else names[locate(own, names, key)] for own in several(value)]
        for key, value in given.items()
    )
    return time, group


def key_positions(options: Options, names: Sequence[Label]) -> list[list[int]]:
    """Where the time's columns are, and where the group's."""
    return [[names.index(n) for n in own if n in names] for own in names_in(options, names)]


def demand_keys(options: Options, names: Sequence[Label], levels: Sequence[str] = ()) -> None:
    """Each name of a time or a group must be a column's, or one of an index's `levels`."""
    for key, own in zip(("time", "group"), names_in(options, names), strict=True):
        for name in own:
            if isinstance(name, str) and name not in levels:
                locate(name, names, key)


def bounds_for(kept: Sequence[Label], bounds: Any, names: Sequence[Label]) -> Any:
    """The `bounds` of the `kept` columns, where a side has one for each of the table's `names`."""
    if not isinstance(bounds, tuple | list):
        return bounds
    place = {name: j for j, name in enumerate(names)}
    return [
        [side[place[name]] for name in kept]
        if isinstance(side, tuple | list) and len(side) == len(names)
        else side
        for side in bounds
    ]


def numeric_markers(settings: Sequence[Setting], coded: Sequence[int]) -> Tensor | None:
    """The markers that a tensor can hold; (markers, columns), padded by NaN.

    The `coded` columns get none, since there a tensor holds the codes of categories.
    """
    numbers = [[m for m in setting.markers if not isinstance(m, str)] for setting in settings]
    for j in coded:
        numbers[j] = []
    if not (most := max(map(len, numbers), default=0)):
        return None
    padded = [own + [math.nan] * (most - len(own)) for own in numbers]
    return torch.tensor(padded, dtype=torch.float64, device="cpu").T


def demand_censored_numbers(options: Options, columns: Sequence[Column]) -> None:
    names = [column.name for column in columns]
    for named, _ in by_column(options.censored):
        if named is not None and columns[j := locate(named, names, "censored")].role != "number":
            raise ValueError(
                f"censored names column {names[j]!r}, which is not one of numbers to fill; leave "
                "it out, or name the words in it in missing_values"
            )


def limits(
    columns: Sequence[Column], settings: Sequence[Setting], cells: Tensor | None
) -> Limits | None:
    """The `censored` option for these columns, of which it applies to those of numbers."""
    pairs = [
        ({"below": 1, "above": -1}[own.side], math.nan if own.limit is None else own.limit)
        if own.side and column.role == "number"
        else (0, math.nan)
        for column, own in zip(columns, settings, strict=True)
    ]
    side, limit = torch.tensor(pairs, dtype=torch.float64, device="cpu").T.contiguous()
    return Limits(side, limit, cells) if side.any() else None
