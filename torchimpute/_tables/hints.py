"""Find a likely time and group in a frame, so that `fit` can advise the options."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._options import Options
from . import stamps, time_parts
from .columns import DATES, NO_VALUES, UNSUPPORTED, Column
from .keys import has_time_index
from .roles import ENOUGH, IDENTIFIER, WHEN

WHOSE = re.compile(r"(?i)(station|site|sensor|device|patient|subject|participant|country|firm)s?")
TRIED_ROWS = 256

Time = str | tuple[str, ...] | bool | None


def unused_keys(frame: Any, columns: Sequence[Column], options: Options) -> tuple[Time, str | None]:
    enough = len(frame) >= ENOUGH
    return (
        _likely_time(frame, columns) if enough and options.time is None else None,
        _likely_group(frame, columns) if enough and options.group is None else None,
    )


def _likely_time(frame: Any, columns: Sequence[Column]) -> Time:
    """True for a time index; else the first column of times, with any others that refine it."""
    if has_time_index(frame.to_native()):
        return True
    dated = [j for j, column in enumerate(columns) if column.reason == DATES]
    names = {j: str(c.name).lower() for j, c in enumerate(columns) if c.role != "passed"}
    named = [j for j in names if columns[j].role == "number" and WHEN.fullmatch(names[j])]
    if not (chosen := (dated or named)[:1]):
        return None
    parts = [j for words in time_parts.WORDS.values() for j in names if names[j] in words]
    rows = list(range(0, len(frame), len(frame) // TRIED_ROWS + 1))
    for j in [j for j in dated[:3] + parts if j not in chosen]:
        with suppress(ValueError):
            time_parts.combine([stamps.read(frame[:, own][rows]) for own in (*chosen, j)])
            chosen.append(j)
    found = tuple(str(columns[j].name) for j in chosen)
    return found if found[1:] else found[0]


def _likely_group(frame: Any, columns: Sequence[Column]) -> str | None:
    for j, (name, _, _, reason) in enumerate(columns):
        named = IDENTIFIER.fullmatch(str(name)) or WHOSE.fullmatch(str(name))
        usable = named and reason not in (DATES, NO_VALUES, UNSUPPORTED)
        if usable and 1 < frame[:, j].n_unique() <= len(frame) / 2:
            return str(name)
    return None
