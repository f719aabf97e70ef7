"""A seeded sample of the rows of a table, or of an iterable of batches."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.batch import Keys
from .._core.seeded import mix, some_rows, to_uniform
from .._options import Options
from . import frames, padding, rare_rows
from .arrays import read_array, refuse_infinity
from .batches import tables_in
from .columns import label

DEFAULT_CAP = 100_000  # rows of a stream, without `max_reference`
STRETCHES = 8  # of consecutive rows, in a sample for `time` or `group`


class Sample(NamedTuple):
    table: Any
    numbers: Tensor  # each row's place in the stream
    series: Tensor | None  # each row's series, if the batches are (..., steps, columns)


def sample(
    batches: Any, most: int | None, stretches: bool = False, rare: Options | None = None
) -> Sample:
    """At most `most` of the rows, in their order, as one table or frame.

    Row i gets the i-th key of a seeded sequence and the least keys win, so the sample does not
    depend on where the batches end. Little more than twice `most` rows are held at once. With
    `stretches`, consecutive rows share a key, so that they are kept or dropped together. With the
    options for `rare` rows, up to a quarter more are kept, so that the sample misses nothing.
    """
    most, generator = most or DEFAULT_CAP, np.random.default_rng(0)
    parts: list[Any] = []
    tags: list[np.ndarray] = []  # the (key, row number, series) of each row in `parts`
    seen, held, threshold = 0, 0, 1.0
    for batch in tables_in(batches):
        part = _read(batch, parts[0] if parts else None, seen)
        numbers, shape = seen + np.arange(len(part)), np.shape(batch)
        series = np.full_like(numbers, -1)
        keys = _by_stretch(numbers, most) if stretches else generator.random(len(part))
        if len(shape) > 2 and len(part):  # a series is known by the number of its first row
            series = numbers - (numbers - seen) % shape[-2]
            keys[padding.unlearnt(part.view(shape), None, stretches).cpu().numpy()] = np.inf
        chosen = np.flatnonzero(keys < threshold)
        if len(chosen) or not parts:
            parts.append(part[chosen])  # a copy: a loader may reuse its memory
            tags.append(np.stack([keys[chosen], numbers[chosen], series[chosen]], 1))
        seen, held = seen + len(part), held + len(chosen)
        if held > 2 * most:
            kept, tag = _least(parts, tags, most, rare)
            parts, tags, held, threshold = [kept], [tag], len(tag), 1 if rare else tag[:, 0].max()
    if not seen:
        raise ValueError("the batches hold no rows; if they come from a generator, it is used up")
    kept, tag = _least(parts, tags, most, rare)
    rows, whose = torch.tensor(tag[:, 1:]).long().T.contiguous()
    table = kept if isinstance(kept, Tensor) else kept.to_native()
    return Sample(table, rows, whose if (whose >= 0).any() else None)


def kept_rows(count: int, keys: Keys | None, most: int | None) -> Tensor | None:
    """At most `most` of a table's rows, ascending, or None for all.

    With a time or a group they are stretches of a unit's consecutive rows.
    """
    if most is None or count <= most:
        return None
    if keys is None:
        return some_rows(count, most, torch.device("cpu"))
    order = np.lexsort([key.numpy() for key in (keys.stamp, keys.unit) if key is not None])
    chosen = _by_stretch(np.arange(count), most).argsort(kind="stable")[:most]
    return torch.from_numpy(np.sort(order[chosen]))


def refuse_shuffled(keys: Keys, numbers: Tensor) -> None:
    """A small sample of a shuffled stream holds too few consecutive steps to learn from.

    `numbers` are the sampled rows' places in the stream.
    """
    places, length = numbers.numpy(), len(numbers) // STRETCHES + 1
    if keys.stamp is None or places[-1] < 2 * len(places):
        return
    unit, stamp = keys.unit.numpy(), keys.stamp.numpy()
    as_read, by_time = np.lexsort([places, unit]), np.lexsort([stamp, unit])
    same_unit = np.diff(unit[as_read]) == 0
    steps, jumps = np.diff(stamp[as_read])[same_unit], np.diff(places[by_time])[same_unit]
    both_ways = min((steps > 0).sum(), (steps < 0).sum()) > len(steps) / 4
    if both_ways and (abs(jumps) > length).sum() > len(jumps) / 2:
        raise ValueError(
            f"the rows are in no order of time, so a sample of {len(places):,} holds few that "
            "follow one another; sort them by time, or raise max_reference to their number"
        )


def _by_stretch(numbers: np.ndarray, most: int) -> np.ndarray:
    """A random number in [0, 1) for each row, the same within a stretch of consecutive rows."""
    return to_uniform(mix(torch.from_numpy(numbers // (most // STRETCHES + 1)), 0)).numpy()


def _read(batch: Any, first: Any, start: int) -> Any:
    """A tensor of rows or a Narwhals frame, with the columns of the `first` batch."""
    name = f"the batch from row {start:,}"
    if frames.is_frame(batch):
        part = frames.wrap(batch)
    else:
        part = read_array(batch, name=name).x.detach()
        refuse_infinity(part, name)
    if first is None:
        return part
    if _layout(part) != _layout(first):
        raise ValueError(
            f"{name} differs from the first in its kind or its columns ({part.shape[1]} against "
            f"{first.shape[1]}); give every batch the same columns"
        )
    if isinstance(part, Tensor):
        return part
    return frames.select(part, list(map(label, first.columns)), name)


def _layout(part: Any) -> Any:
    return part.shape[1] if isinstance(part, Tensor) else (part.implementation, set(part.columns))


def _least(
    parts: list[Any], tags: list[np.ndarray], most: int, rare: Options | None
) -> tuple[Any, np.ndarray]:
    table = (torch.cat if isinstance(parts[0], Tensor) else frames.concat)(parts)
    tag = np.concatenate(tags)
    chosen, others = np.split(tag[:, 0].argsort(kind="stable"), [most])
    if rare and len(others):
        need = rare_rows.need(table, tag[:, 0], rare)[others]
        others = others[need < 1][need[need < 1].argsort(kind="stable")]
        chosen = np.concatenate([chosen, others[: most // 4]])
    chosen.sort()
    return table[chosen], tag[chosen]
