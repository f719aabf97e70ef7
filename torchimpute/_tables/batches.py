"""Find the table in each batch of a loader, a dataset or another iterable."""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from . import frames
from .arrays import read_array, refuse_ragged
from .caller import warn_caller
from .lazy import refuse_lazy

LABEL = re.compile(r"(?i)(\['|\.)(labels?|targets?)\b")  # in a name such as batch['label']


def is_stream(data: Any) -> bool:
    """Whether `data` holds batches. A list of rows is a table, and a list of tables is not."""
    refuse_ragged(data, "x")
    refuse_lazy(data, "x")
    if isinstance(data, list | tuple):
        entries = _entries(data[0], False).values() if data else ()
        return any(len(getattr(entry, "shape", ())) > 1 for entry in entries)
    if isinstance(data, Dataset):
        return not (hasattr(data, "shape") and hasattr(data, "__array__"))
    if hasattr(data, "shape") or isinstance(data, str | bytes | Mapping):
        return False
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return isinstance(data, Iterable) or (indexed and not hasattr(data, "__array__"))


def tables_in(stream: Any) -> Iterator[Any]:
    """The table in each batch. If a batch is more than x or (x, y), a warning names the choice."""
    collated = isinstance(stream, DataLoader) and stream.collate_fn is default_collate
    indexed, guess = not isinstance(stream, Iterable), None
    for batch in _by_index(stream) if indexed else stream:
        entries = _entries(batch, collated)
        names, columns = guess or _choose(entries, collated, indexed)
        is_pair = len(entries) == 2 and names == ["batch[0]"]  # (x, y)
        if guess is None and len(entries) > 1 and not is_pair:
            guess = names, columns
            warn_caller(_describe_choice(entries, names, columns))
        if absent := [name for name in names if name not in entries]:
            raise ValueError(f"a batch lacks {absent[0]}; give every batch the same entries")
        yield _side_by_side(entries, names) if columns else entries[names[0]]


def _by_index(dataset: Any) -> Iterable[Any]:
    """A map-style dataset's items. Python would go on asking until one raised IndexError."""
    if hasattr(dataset, "__len__"):
        return map(dataset.__getitem__, range(len(dataset)))
    try:
        dataset[sys.maxsize]
    except Exception:
        return dataset
    raise TypeError("the dataset has no length and an item at any index; give it a __len__")


def _entries(batch: Any, collated: bool, name: str = "batch") -> dict[str, Any]:
    """What a batch holds, under names such as batch['x'] and batch[0]."""
    refuse_ragged(batch, name)
    if isinstance(batch, Mapping):
        items = {f"[{key!r}]": value for key, value in batch.items()}
    elif is_dataclass(batch):
        items = {f".{field.name}": getattr(batch, field.name) for field in fields(batch)}
    elif not isinstance(batch, list | tuple) or not batch:
        return {name: batch}
    elif collated and name != "batch" and _are_vectors(batch):  # a row that was a list
        return {name: torch.stack([column.double() for column in batch], 1)}
    elif _is_table(batch, collated):
        return {name: batch}
    else:
        items = {f"[{position}]": value for position, value in enumerate(batch)}
    found = (_entries(value, collated, name + key) for key, value in items.items())
    return {key: value for own in found for key, value in own.items()}


def _are_vectors(items: Any) -> bool:
    shape = getattr(items[0], "shape", ())
    return len(shape) == 1 and all(_shape(item) == shape for item in items)


def _is_table(items: Any, collated: bool) -> bool:
    """Whether a list or tuple holds cells or rows, and not the parts of a batch such as (x, y)."""
    if collated:  # a DataLoader has made tensors of all numbers, and left lists only of text
        return isinstance(items[0], str | bytes)
    refuse_ragged(items[0], "batch[0]")
    if getattr(items[0], "shape", ()):
        return isinstance(items, list) and _are_vectors(items)
    if any(isinstance(item, Mapping) for item in items):
        return all(isinstance(item, Mapping) for item in items)  # for `read_array` to refuse
    return _shape(items) is not None or all(isinstance(item, list | tuple) for item in items)


def _choose(entries: dict[str, Any], collated: bool, indexed: bool) -> tuple[list[str], bool]:
    """The names of the entries to take, and whether each of them is one column.

    In order of preference: a tuple's first entry, if that is a table; the largest table, with
    floats before integers; all the numeric entries, as columns. A vector is a row if it comes from
    a dataset, and a column if it comes in a batch. Labels are left out, since new rows lack them.
    """
    if list(entries) == ["batch"] and not collated:
        return ["batch"], False
    if len(getattr(entries.get("batch[0]"), "shape", ())) > 1:
        return ["batch[0]"], False
    shapes = {name: _shape(entry) or () for name, entry in entries.items() if _kind(entry)}
    shapes = {name: shape for name, shape in shapes.items() if not LABEL.search(name)} or shapes
    if not shapes:
        raise TypeError(
            f"a batch holds no numbers in {_listed(list(entries)) or 'it'}; pass batches of "
            "tensors, arrays or data frames"
        )
    aligned = len(shapes) > 1 and len({shape[:1] for shape in shapes.values()}) == 1
    vectors = all(len(shape) == 1 for shape in shapes.values())
    batched = collated or (aligned and not indexed and not (vectors and "batch[0]" in shapes))
    tables = [name for name, shape in shapes.items() if len(shape) > batched]
    if "batch[0]" in tables:
        return ["batch[0]"], False
    if not tables:
        return list(shapes), True
    return [max(tables, key=lambda n: (_kind(entries[n]) == "f", math.prod(shapes[n])))], False


def _describe_choice(entries: dict[str, Any], names: list[str], columns: bool) -> str:
    left = [name for name in entries if name not in names]
    return (
        f"fit took {_listed(names)}{' as the columns' * columns}"
        + (f", and left out {_listed(left)}" if left else "")
        + ". To choose for yourself, pass the tables alone, as in "
        f"fit({'to_table(batch)' if columns else names[0]} for batch in batches)."
    )


def _listed(names: list[str]) -> str:
    """A long list keeps its last names too, since a label usually comes last."""
    return ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-5:]])


def _side_by_side(entries: dict[str, Any], names: list[str]) -> Tensor:
    columns = [_numbers(entries[name], name) for name in names]
    if len({column.shape for column in columns}) > 1:
        raise ValueError(f"the columns of a batch differ in length; give {names[0]}'s to them all")
    return torch.cat([column.double() for column in columns]).T


def _numbers(entry: Any, name: str) -> Tensor:
    return read_array([entry] if _shape(entry) == () else entry, name=name).x


def _shape(entry: Any) -> tuple[int, ...] | None:
    """None if it is ragged."""
    try:
        return tuple(np.shape(entry))
    except (TypeError, ValueError, RuntimeError):
        return None


def _kind(entry: Any) -> str:
    """As in NumPy: "f" for floats or a data frame, and "i" for other numbers. Else empty."""
    if isinstance(entry, Tensor):
        return "f" if entry.is_floating_point() else "i"
    if frames.is_frame(entry):
        return "f"
    try:
        _numbers(entry, "an entry")
    except (TypeError, ValueError):
        return ""
    return "i" if np.asarray(entry).dtype.kind in "biu" else "f"
