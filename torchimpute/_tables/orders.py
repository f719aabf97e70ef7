"""The `ordinal` option: which categories are ordered, and how."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.encodings.categories import follows_order
from .columns import Column, Label, label
from .series import levels_of

ORDER_ROWS = 2**14  # at most, to test an order on


def order_of(
    x: Tensor, j: int, column: Column, series: Any, levels: Sequence[Any] | None
) -> tuple[float, ...] | None:
    """The values of x's column j from lowest to highest, or () if they sort as numbers.

    Without `levels` from the option, an ordered dtype counts only if the other columns rise or
    fall with it, and otherwise the column has no order. An array has no `series`.
    """
    typed = () if series is None else _of_dtype(series)
    if levels is not None:
        return _codes(column, x[:, j], levels or typed or _of_numerals(column))
    codes = _codes(column, x[:, j], typed) if column.categories else ()
    return codes if codes and _order_holds(x[:: len(x) // ORDER_ROWS + 1], j, codes) else None


def _of_dtype(series: Any) -> tuple[Label, ...]:
    levels, ordered = levels_of(series)
    return tuple(map(label, levels)) if ordered else ()


def _of_numerals(column: Column) -> tuple[Label, ...]:
    words = [c for c in column.categories if math.isnan(_value(c))]
    if words:
        raise ValueError(
            f"ordinal column {column.name!r} holds words such as {words[0]!r}, whose order is not "
            f"known; list them, as in ordinal={{{column.name!r}: ['low', 'high']}}, or give the "
            "column an ordered dtype"
        )
    return tuple(sorted(column.categories, key=_value))


def _value(level: Label) -> float:
    try:
        return float(level.replace(",", ".")) if isinstance(level, str) else level
    except ValueError:
        return math.nan


def _codes(column: Column, cells: Tensor, levels: Sequence[Any]) -> tuple[float, ...]:
    """Each level's value in `cells`. A level that is absent is -inf, and so keeps its rank."""
    if not levels:
        return ()
    if column.categories:
        code = {category: float(i) for i, category in enumerate(column.categories)}
    else:
        code = {value: value for value in cells[~cells.isnan()].unique().tolist()}
        levels = [v if isinstance(v, str) else cells.new_tensor(v).item() for v in levels]
    if len(set(levels)) < len(levels):
        raise ValueError(f"ordinal lists a level of column {column.name!r} twice; list each once")
    if absent := code.keys() - set(levels):
        raise ValueError(
            f"ordinal does not list {min(absent, key=str)!r}, which column {column.name!r} holds; "
            "add it in its place, or name it in missing_values"
        )
    return tuple(code.get(level, -math.inf) for level in levels)


def _order_holds(x: Tensor, column: int, codes: Sequence[float]) -> bool:
    order, present = x.new_tensor(codes), ~x[:, column].isnan()
    if not present.any():
        return False
    ranks = order.argsort()[torch.searchsorted(order.sort().values, x[:, column].nan_to_num())]
    others = torch.cat([x[:, :column], x[:, column + 1 :]], 1)
    return follows_order(ranks.double().where(present, torch.nan), others)
