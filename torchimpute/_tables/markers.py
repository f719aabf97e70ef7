"""The `missing_values` option: further values that stand for a gap."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._options import Options, by_column
from . import keys
from .columns import Column, Label, locate

Markers = list[tuple[Any, ...]]  # for each column of a table


def for_columns(options: Options, names: Sequence[Label]) -> Markers:
    """Empty if there are none at all. The time and the group have none."""
    option = by_column(options.missing_values)
    found: Markers = [()] * len(names) if option else []
    for column, values in option:
        places = range(len(names)) if column is None else [locate(column, names, "missing_values")]
        for place in places:
            found[place] += values
    for place in chain(*keys.positions(options, names)) if found else ():
        found[place] = ()
    return found


def as_table(markers: Markers, columns: Sequence[Column] | None) -> Tensor | None:
    """The markers that a tensor of the used columns can hold; (markers, columns), padded by NaN.

    A category that a frame had by name is only its position there, which is no marker.
    """
    if columns and markers:
        pairs = zip(markers, columns, strict=True)
        markers = [() if c.categories else own for own, c in pairs if c.role != "passed"]
    numbers = [[value for value in own if not isinstance(value, str)] for own in markers]
    if not (most := max(map(len, numbers), default=0)):
        return None
    padded = [own + [torch.nan] * (most - len(own)) for own in numbers]
    return torch.tensor(padded, dtype=torch.float64, device="cpu").T


def blank(x: Tensor, table: Tensor | None) -> Tensor:
    """x with NaN wherever it holds one of its column's markers."""
    if table is None:
        return x
    return x.masked_fill((x[:, None] == table.to(x)).any(1), torch.nan)
