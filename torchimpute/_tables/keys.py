"""The `time` and `group` options: when each row was taken, and whose it is."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Clock, Keys
from .._core.holdout.duplicates import occurrences
from .._core.seeded import mix
from .._options import Options
from . import index_levels, stamps, time_parts
from .columns import GROUP, TIME, Label, label
from .dates import NUMERALS
from .series import factorize
from .settings import names_in

REASONS = TIME, GROUP  # for which a column is passed through
NAMELESS = 0  # the hash of a gap in a group column


def of_array(
    x: Tensor, series: Tensor | None, options: Options, fitted: Clock | None = None
) -> Keys:
    """x is (rows, columns). `series` numbers the entries of a (..., steps, columns) table."""
    time, group = names_in(options, range(x.shape[1]))
    cells = {j: x[:, int(j)].detach().double().cpu() for j in (*time, *group)}
    spellings = _spellings(fitted, len(time))
    when = [stamps.of_numbers(j, cells[j].numpy(), s) for j, s in zip(time, spellings, strict=True)]
    hashes = [_hash_numbers(cells[j]) for j in group]
    return _keys(len(x), when, fitted, hashes, series, options)


def of_frame(
    frame: Any,
    time: Sequence[Label],
    group: Sequence[Label],
    options: Options,
    fitted: Clock | None = None,
    start: int = 0,
) -> Keys:
    """From a Narwhals frame's columns, or levels of its index, of these names.

    It begins at row `start` of its table.
    """
    columns, whose = ([index_levels.column(frame, name) for name in own] for own in (time, group))
    if options.time is True and (index := index_levels.time_of(frame)) is not None:
        others = index_levels.beside_time(frame)
        if not (others and fitted and fitted.kind == "order"):  # as format 2 read such an index
            columns, whose = [index], whose or others
    spellings = _spellings(fitted, len(columns))
    when = [stamps.read(*pair, start) for pair in zip(columns, spellings, strict=True)]
    return _keys(len(frame), when, fitted, list(map(_hash_series, whose)), None, options, start)


def _spellings(fitted: Clock | None, count: int) -> Sequence[str]:
    """How the time's columns were read at `fit`. Format 2 saved none for an array's."""
    if fitted is None:
        return [""] * count
    return fitted.spellings if len(fitted.spellings) == count else [NUMERALS] * count


def _keys(
    count: int,
    when: Sequence[stamps.Stamps],
    fitted: Clock | None,
    hashes: list[Tensor],
    series: Tensor | None,
    options: Options,
    start: int = 0,
) -> Keys:
    rows = torch.arange(start, start + count, device="cpu")
    unit, named = torch.zeros_like(rows), torch.full_like(rows, bool(hashes), dtype=torch.bool)
    for own in hashes:
        unit, named = mix(unit, own), named & (own != NAMELESS)
    if hashes:  # a row without a name is a unit of its own
        unit = unit.where(named, mix(rows, 1))
    if series is not None and options.time is not None and not (when and hashes):
        unit, named = mix(unit, series), torch.zeros_like(named)
    if not when and options.time is True:
        return Keys(unit, named, occurrences(unit).double() + start, Clock("order"))
    if not when:
        return Keys(unit, named, None, Clock("none"))
    if len(when) == 1:
        values, spellings = when[0].values, tuple(column.spelling for column in when)
    else:
        known = _spellings(fitted, len(when)) if fitted else ()
        values, spellings = time_parts.combine(when, known, start)
    counted = all(own == NUMERALS or own.startswith(stamps.LEVELS) for own in spellings)
    clock = (fitted or Clock("")).replace(
        kind="numbers" if counted else "dates", spellings=spellings
    )
    return Keys(unit, named, torch.tensor(values, dtype=torch.float64, device="cpu"), clock)


def _hash_series(series: Any) -> Tensor:
    """A unit's hash is the same in any dtype, so 7, 7.0 and "7" are one unit."""
    index, values = factorize(series)
    if series.dtype.is_float():
        hashes = _hash_numbers(torch.tensor(values, dtype=torch.float64, device="cpu")).numpy()
    else:
        hashes = np.array([_hash_value(label(value)) for value in values], np.int64)
    return torch.from_numpy(np.append(hashes, NAMELESS)[index])


def _hash_numbers(values: Tensor) -> Tensor:
    whole = (values == values.round()) & (values.abs() < 2**62)
    bits = values.where(whole, 0.0).long().where(whole, values.contiguous().view(torch.long))
    return (2 * bits + 1).where(~values.isnan(), NAMELESS)


def _hash_value(value: Label) -> int:
    if isinstance(value, str) and value.isascii() and value.removeprefix("-").isdecimal():
        value = int(value) if len(value) < 19 and str(int(value)) == value else value
    if not isinstance(value, str) and abs(value) < 2**62 and value == int(value):
        return 2 * int(value) + 1
    digest = hashlib.blake2b(str(value).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
