"""The options that name columns, resolved once to what they say about each column."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.batch import Limits
from .._options import Options, by_column, listed, several
from .columns import Label, locate


class Setting(NamedTuple):
    """How one column's cells are read."""

    markers: tuple[Any, ...] = ()  # from `missing_values`
    side: str = ""  # "below" or "above", if it is censored
    limit: float = math.nan  # if that is given


def for_columns(options: Options, names: Sequence[Label]) -> list[Setting]:
    """One for each of the table's columns. The time and the group are read as they are."""
    settings = [Setting()] * len(names)

    def places(column: int | str | None, option: str) -> Sequence[int]:
        return range(len(names)) if column is None else [locate(column, names, option)]

    for column, markers in by_column(options.missing_values):
        for j in places(column, "missing_values"):
            settings[j] = Setting(settings[j].markers + markers)
    for column, (side, *rest) in by_column(options.censored):
        limit = rest[0] if rest and rest[0] is not None else math.nan
        for j in places(column, "censored"):
            settings[j] = Setting(settings[j].markers, side, limit)
    time, group = key_positions(options, names)
    for j in (*time, *group):
        settings[j] = Setting()
    return settings


def key_positions(options: Options, names: Sequence[Label]) -> tuple[list[int], list[int]]:
    """Where the time's columns and the group's are."""
    time = () if options.time is True else several(options.time)
    return (
        [locate(column, names, "time") for column in time],
        [locate(column, names, "group") for column in several(options.group)],
    )


def orders_given(options: Options, names: Sequence[Label]) -> dict[int, tuple[Any, ...]]:
    """The positions of the columns in `ordinal`, each with its levels if they are listed."""
    return {locate(column, names, "ordinal"): levels for column, levels in listed(options.ordinal)}


def declared_categories(options: Options, names: Sequence[Label]) -> set[int]:
    """The positions of the columns in `categorical` or `ordinal`."""
    found = {locate(column, names, "categorical") for column in options.categorical or ()}
    return found | orders_given(options, names).keys()


def numeric_markers(settings: Sequence[Setting], coded: Sequence[int]) -> Tensor | None:
    """The markers that a tensor can hold; (markers, columns), padded by NaN.

    In the `coded` columns a tensor holds a category's position, which is no marker.
    """
    numbers = [[m for m in setting.markers if not isinstance(m, str)] for setting in settings]
    for j in coded:
        numbers[j] = []
    if not (most := max(map(len, numbers), default=0)):
        return None
    padded = [own + [math.nan] * (most - len(own)) for own in numbers]
    return torch.tensor(padded, dtype=torch.float64, device="cpu").T


def limits(
    options: Options, names: Sequence[Label], numeric: Mapping[Any, bool], cells: Tensor | None
) -> Limits | None:
    """`names` are all the table's columns. `numeric` says of each used one whether it is so."""
    for column, _ in by_column(options.censored):
        if column is not None and not numeric.get(name := names[locate(column, names, "censored")]):
            raise ValueError(
                f"censored names column {name!r}, which is not one of numbers to fill; leave it "
                "out, or name the words in it in missing_values"
            )
    given = dict(zip(names, for_columns(options, names), strict=True))
    own = [given[name] if is_numeric else Setting() for name, is_numeric in numeric.items()]
    pairs = [({"below": 1, "above": -1, "": 0}[setting.side], setting.limit) for setting in own]
    side, limit = torch.tensor(pairs, dtype=torch.float64, device="cpu").T.contiguous()
    return Limits(side, limit, cells) if side.any() else None
