"""Judge a table's keys: which ones it lacks that would help, and why those it has cannot work."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from .._core.batch import Keys
from .._core.timeline import changes, sort_by
from .._options import Options
from . import index_levels, keys, settings, stamps, time_parts
from .columns import DATES, NO_VALUES, UNSUPPORTED, Column
from .roles import ENOUGH, IDENTIFIER, WHEN

WHOSE = re.compile(r"(?i)(station|site|sensor|device|patient|subject|participant|country|firm)s?")
TRIED_ROWS = 256
JUDGED_ROWS = 2**13
TRIED_GROUPS = 8
ALIKE = 0.2  # the correlation of successive rows, from which they inform one another

Time = str | tuple[str, ...] | bool | None


def unused_keys(
    frame: Any, x: Tensor, columns: Sequence[Column], options: Options
) -> tuple[Time, str | None]:
    """A time and a group that are not given, and under which x's successive rows are alike."""
    if len(frame) < ENOUGH or (options.time not in (None, True) and options.group is not None):
        return None, None
    frame, x = frame[:JUDGED_ROWS], x[:JUDGED_ROWS]
    time = _likely_time(frame, columns) if options.time is None else None
    names = [column.name for column in columns]

    def keys_for(group: str | None) -> Keys | None:
        chosen = Options(time=time or options.time, group=group or options.group)
        with suppress(ValueError):
            return keys.of_frame(frame, *settings.names_in(chosen, names), chosen)
        return None

    alone, gappy = keys_for(None), x[:, x.isnan().any(0)]
    by_time = 0.0 if alone is None or alone.stamp is None else _likeness(gappy, alone)
    for group in _likely_groups(frame, columns, alone) if options.group is None else ():
        found = keys_for(group)
        if found is not None and (_likeness(gappy, found) > by_time or _tells_apart(found, alone)):
            return time if _likeness(gappy, found) else None, group
    return time if by_time else None, None


def _likely_time(frame: Any, columns: Sequence[Column]) -> Time:
    """True for a time index; else the first column of times, with any others that refine it."""
    if index_levels.time_of(frame) is not None:
        return True
    dated = [j for j, column in enumerate(columns) if column.reason == DATES]
    names = {j: str(c.name).lower() for j, c in enumerate(columns) if c.role != "passed"}
    named = [j for j in names if columns[j].role == "number" and WHEN.fullmatch(names[j])]
    if not (chosen := (dated or named)[:1]):
        return next((n for n in index_levels.names(frame) if WHEN.fullmatch(n.lower())), None)
    parts = [j for words in time_parts.WORDS.values() for j in names if names[j] in words]
    rows = list(range(0, len(frame), len(frame) // TRIED_ROWS + 1))
    for j in [j for j in dated[:3] + parts if j not in chosen]:
        with suppress(ValueError):
            time_parts.combine([stamps.read(frame[:, own][rows]) for own in (*chosen, j)])
            chosen.append(j)
    found = tuple(str(columns[j].name) for j in chosen)
    return found if found[1:] else found[0]


def _likely_groups(frame: Any, columns: Sequence[Column], alone: Keys | None) -> Iterator[str]:
    """Columns named like a unit, levels of the index, and where stamps repeat, any words."""
    usable = [c for c in columns if c.reason not in (DATES, NO_VALUES, UNSUPPORTED, *keys.REASONS)]
    named = [c for c in usable if IDENTIFIER.fullmatch(str(c.name)) or WHOSE.fullmatch(str(c.name))]
    words = [c for c in usable if c.role != "number"] if alone and _repeats(alone) > 0.5 else []
    levels = [name for name in index_levels.names(frame) if not WHEN.fullmatch(name.lower())]
    names = [c.name for c in named] + levels + [c.name for c in words]
    for name in [name for name in dict.fromkeys(names) if isinstance(name, str)][:TRIED_GROUPS]:
        if 1 < index_levels.column(frame, name).n_unique() <= len(frame) / 2:
            yield name


def _tells_apart(found: Keys, alone: Keys | None) -> bool:
    return alone is not None and _repeats(alone) > 0.5 and _repeats(found) < 0.1


def _repeats(found: Keys) -> float:
    """The share of rows that have the unit and the stamp of another."""
    if found.stamp is None:
        return 0.0
    order = sort_by(found.unit, found.stamp)
    fresh = changes(found.unit[order]) | changes(found.stamp[order])
    return float((~fresh | ~fresh.roll(-1)).double().mean())


def _likeness(x: Tensor, found: Keys) -> float:
    """The best correlation in a column between a unit's successive rows; 0 if it is chance."""
    order = sort_by(found.unit, found.unit if found.stamp is None else found.stamp)
    y = x[order].double()
    y = ((y := y - y.nanmean(0)) / (2 * y.abs().nanmean(0))).tanh()
    y = y - y.nanmean(0)
    products = (y * y.roll(1, 0))[~changes(found.unit[order])]
    correlation = (products.nanmean(0) / y.square().nanmean(0)).nan_to_num()
    least = (3 / (~products.isnan()).sum(0).sqrt()).clamp_min(ALIKE)
    return max(correlation[correlation > least].tolist(), default=0.0)
