"""The `time` and `group` options: when each row was taken, and whose it is."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Clock, Keys
from .._core.holdout.duplicates import occurrences
from .._core.seeded import mix
from .._options import Options
from . import frames, stamps, time_parts
from .columns import Label, label
from .dates import NUMERALS
from .series import factorize, narwhals
from .settings import key_positions

NAMELESS = 0  # the hash of a gap in a group column


def of_array(
    x: Tensor, series: Tensor | None, options: Options, fitted: Clock | None = None
) -> Keys:
    """x is (rows, columns). `series` numbers the entries of a (..., steps, columns) table."""
    time, group = key_positions(options, range(x.shape[1]))
    cells = {j: x[:, j].detach().double().cpu() for j in (*time, *group)}
    spellings = zip(time, _spellings(fitted, len(time)), strict=True)
    when = [stamps.of_numbers(j, cells[j].numpy(), spelling) for j, spelling in spellings]
    hashes = [_hash_numbers(cells[j]) for j in group]
    return _keys(len(x), *_stamp(when, fitted), hashes, series, options)


def of_frame(
    frame: Any,
    time: Sequence[Label],
    group: Sequence[Label],
    options: Options,
    fitted: Clock | None = None,
    start: int = 0,
) -> Keys:
    """From a Narwhals frame's columns of these names. It begins at row `start` of its table."""
    nw, native = narwhals(), frame.to_native()
    columns = list(frames.select(frame, time, "x").iter_columns()) if time else []
    if options.time is True and has_time_index(native):
        columns = [nw.from_native(native.index.to_series(name="the index"), series_only=True)]
    spellings = zip(columns, _spellings(fitted, len(columns)), strict=True)
    when = [stamps.read(series, spelling, start) for series, spelling in spellings]
    whose = frames.select(frame, group, "x").iter_columns() if group else ()
    hashes = list(map(_hash_series, whose))
    return _keys(len(frame), *_stamp(when, fitted, start), hashes, None, options, start)


def _spellings(fitted: Clock | None, count: int) -> Sequence[str]:
    """How the time's columns were read at `fit`. Version 0.2.0 saved none for an array's."""
    if fitted is None:
        return [""] * count
    return fitted.spellings if len(fitted.spellings) == count else [NUMERALS] * count


def _stamp(
    columns: Sequence[stamps.Stamps], fitted: Clock | None, start: int = 0
) -> tuple[Tensor | None, Clock]:
    if not columns:
        return None, Clock("none")
    if len(columns) == 1:
        _, values, kind, spelling = columns[0]
        clock = Clock("numbers" if kind == "number" else "dates", (spelling,))
    else:
        known = _spellings(fitted, len(columns)) if fitted else ()
        values, spellings = time_parts.combine(columns, known, start)
        clock = Clock("dates", spellings)
    return torch.tensor(values, dtype=torch.float64, device="cpu"), clock


def series_of(leading: tuple[int, ...]) -> Tensor | None:
    """Each row's entry in a table of shape (*leading, columns), if it has several."""
    if len(leading) < 2:
        return None
    return torch.arange(math.prod(leading[:-1]), device="cpu").repeat_interleave(leading[-1])


def has_time_index(native: Any) -> bool:
    kinds = ("DatetimeIndex", "TimedeltaIndex", "PeriodIndex")
    return type(getattr(native, "index", None)).__name__ in kinds


def _keys(
    count: int,
    stamp: Tensor | None,
    clock: Clock,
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
    if series is not None and options.time is not None and (stamp is None or not hashes):
        unit, named = mix(unit, series), torch.zeros_like(named)
    if stamp is None and options.time is True:
        return Keys(unit, named, occurrences(unit).double() + start, Clock("order"))
    return Keys(unit, named, stamp, clock)


def _hash_series(series: Any) -> Tensor:
    """A name's hash is the same in any dtype, so 7, 7.0 and "7" are one unit."""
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
