"""Rows that are copies of one another, wholly or in some columns, as after a join.

Copies share their gaps, so a real gap has no duplicate to read it from. A hidden cell must not
have one either, so a holdout hides the same cells in every copy.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..seeded import mix, sort_keys
from .ranks import Ranks

UNLIKELY = 4.0  # equal rows are copies if a row has under e⁻⁴ such equals by chance
MOST_WINDOWS = 6
MOST_PAIRS = 1024
LEAST_SHARE = 0.02  # of the rows that must have a duplicate, for a join to matter


class Family(NamedTuple):
    """Columns that are copied together."""

    columns: Tensor  # (columns,) True for its members
    keys: Tensor  # (rows,) equal for copies, and otherwise as good as random


def families(ranks: Ranks) -> list[Family]:
    """The columns that a join has repeated, if there are such, and then the others."""
    keys = _without_coincidences(ranks)
    joined = _joined_columns(ranks, keys)
    if not joined.any() or joined.all():
        return [Family(torch.ones_like(joined), keys)]
    return [Family(joined, ranks.keys(joined)), Family(~joined, keys)]


def occurrences(keys: Tensor) -> Tensor:
    """How many earlier rows have the same key."""
    ordered, order = sort_keys(keys)
    places = torch.arange(len(keys), device=keys.device)
    first = (places * (ordered != ordered.roll(1))).cummax(0).values
    return torch.empty_like(keys).scatter_(0, order, places - first)


def _without_coincidences(ranks: Ranks) -> Tensor:
    """A key for each row. Equal rows share one, unless they may well be equal by chance."""
    keys = ranks.keys()
    repeats = occurrences(keys)
    (later,) = repeats.nonzero(as_tuple=True)
    chance = later[~_is_unlikely(ranks.ties[later], len(keys))]
    return keys.index_copy(0, chance, mix(keys[chance], repeats[chance]))


def _is_unlikely(ties: Tensor, count: int) -> Tensor:
    """Whether another of `count` rows would hardly equal all these cells by chance."""
    return (count / ties.double()).log().sum(1) > math.log(count) + UNLIKELY


def _joined_columns(ranks: Ranks, keys: Tensor) -> Tensor:
    """Pair the rows that agree on a few adjacent columns, and see what else they agree on.

    It is a join if they share their other gaps too. Columns that merely determine one another
    lose their cells independently.
    """
    shuffled = sort_keys(keys)[1]
    for window in _windows(ranks, shuffled[:MOST_PAIRS]) if ranks.gaps.any() else ():
        if not (pairs := _pairs(ranks, window, shuffled)):
            continue
        elsewhere = _agreement(*pairs) & ~window
        first, second = (own.gaps[:, elsewhere] for own in pairs)
        if int((first & second).sum()) >= max(3, 0.7 * int((first | second).sum())):
            # The window may straddle the join, so pair the rows again by the columns outside it.
            return _agreement(*(_pairs(ranks, elsewhere, shuffled) or pairs))
    return torch.zeros_like(ranks.gaps[0])


def _pairs(ranks: Ranks, columns: Tensor, shuffled: Tensor) -> tuple[Ranks, Ranks] | None:
    """Some pairs of rows that agree on these columns beyond chance, unless there are too few."""
    count = len(shuffled)
    ordered, order = sort_keys(ranks.keys(columns)[shuffled])
    rows = shuffled[order]
    (tied,) = (ordered[1:] == ordered[:-1]).nonzero(as_tuple=True)
    tied = tied[_is_unlikely(ranks.ties[rows[tied]][:, columns], count)]
    if len(tied) < max(5, LEAST_SHARE * count):
        return None
    tied = tied[:: len(tied) // MOST_PAIRS + 1]
    return ranks.of_cells(rows[tied], slice(None)), ranks.of_cells(rows[tied + 1], slice(None))


def _agreement(first: Ranks, second: Ranks) -> Tensor:
    """The columns in which nearly all the pairs are equal."""
    return (first.codes() == second.codes()).double().mean(0) >= 0.85


def _windows(ranks: Ranks, sample: Tensor) -> list[Tensor]:
    """A few runs of columns, each with enough values between them to identify a row."""
    count = len(ranks.ties)
    entropies = (count / ranks.ties[sample].double()).log().mean(0).tolist()
    windows, start, held = [], 0, 0.0
    for column, entropy in enumerate(entropies):
        held += entropy
        if held > math.log(count) + UNLIKELY + 1:
            windows.append((start, column))
            start, held = column + 1, 0.0
    columns = torch.arange(len(entropies), device=sample.device)
    spread = windows[:: max(0, len(windows) - 1) // MOST_WINDOWS + 1]
    return [(columns >= first) & (columns <= last) for first, last in spread]
