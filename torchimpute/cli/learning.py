"""From flags and a file to a fitted model."""

import os
from argparse import Namespace
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from .._core.encodings.encoding import MAX_FEATURES
from .._model import saving
from .._model.fitted import learn
from .._model.replay import for_own_rows
from .._options import RUNTIME, Options
from .._runtime.devices import available, fastest
from .._tables import reading
from .._tables.columns import GROUP, TIME, Column, by_reason, used
from .._tables.settings import bounds_for
from .._tables.streams import DEFAULT_CAP
from . import summary
from .arguments import as_column, as_typed, flag, with_numbers
from .formats import open_source
from .formats.npy import ArrayFile
from .matching import FileModel, align, columns_of, left_alone, selected, spellings
from .source import Source, bar, resolve

AT_FILL = (*RUNTIME, "add_indicator", "skips")  # the options that may differ from a saved model's
# The options that name columns, and so wait until the file is open.
BY_COLUMN = ("categorical", "ordinal", "missing_values", "censored", "time", "group")
WITH_TIME = ("max_gap", "causal")  # valid only beside `time` or `group`


class TrainingData(NamedTuple):
    """What the library is given to learn from."""

    table: reading.Prepared
    names: list[str]
    options: Options


def options_of(flags: Namespace) -> dict[str, Any]:
    """The library's options, apart from the device and those that name columns."""
    later = (*BY_COLUMN, *WITH_TIME, "device")
    return {name: value for name, value in flags.options.items() if name not in later}


def device_for(flags: Namespace, cells: int) -> str:
    """Where to work on so many cells. A launcher's LOCAL_RANK says which GPU is this process's."""
    device, gpus = flags.options.get("device", "auto"), range(torch.cuda.device_count())
    if shared := gpus and "LOCAL_RANK" in os.environ:
        first = int(os.environ["LOCAL_RANK"]) % len(gpus)
        gpus = gpus[first : first + 1]
    if device == "auto":
        device = str(fastest(flags.options.get("backend", "auto"), cells, gpus))
    elif device == "cuda" and shared:
        device = f"cuda:{gpus[0]}"
    if shared and device.startswith("cuda"):  # or each rank would also take memory on GPU 0
        torch.cuda.set_device(available(device))
    return device


def check_options(flags: Namespace) -> None:
    """Refuse a wrong value before any reading."""
    device = flags.options.get("device", "auto")
    available(Options(**options_of(flags), device=None if device == "auto" else device).device)


def fill_options(flags: Namespace) -> dict[str, Any]:
    return {name: value for name, value in options_of(flags).items() if name in AT_FILL}


def training_data(
    source: Source, flags: Namespace, absent: frozenset[str] = frozenset()
) -> TrainingData:
    """The usable columns of `source`, other than the `absent` ones, in batches."""
    given = flags.options.get("time")
    time = source.time_index if given is True else resolve(given, source.names, "--time")
    group = resolve(flags.options.get("group"), source.names, "--group")
    keys = dict.fromkeys(time, TIME) | dict.fromkeys(group, GROUP)
    chosen = [name for name in selected(source, flags) if name not in absent and name not in keys]
    numeric = set(resolve(flags.numeric, source.names, "--numeric"))
    categorical = resolve(flags.options.get("categorical"), source.names, "--categorical")
    orders = dict(_by_name(source, flags, "ordinal", chosen))
    source.censored = {n: side for n, (side, *_) in _by_name(source, flags, "censored", chosen)}
    names = _usable(source, chosen, {*categorical, *orders}, keys)
    # What the file declares of its columns holds where the flags say nothing.
    orders = orders or {name: () for name in source.ordinal if name not in {*numeric, *categorical}}
    categorical += [name for name in source.nominal if name not in numeric]
    options = options_of(flags) | _column_options(source, flags, names, categorical, orders)
    options |= {"time": time or given is True or [], "group": group}
    if "bounds" in options:
        options["bounds"] = bounds_for([*names, *keys], options["bounds"], source.names)
    most = options.get("max_reference") or DEFAULT_CAP
    rows = source.rows if flags.command == "fill" else min(source.rows, most)
    options["device"] = device_for(flags, rows * len(names))
    if source.rows > most:
        source.notes.append(
            f"The reference is a sample of {most:,} of {source.rows:,} rows (--max-reference)."
        )
    checked = Options(**options)
    batches = _batches(source, [*names], [*keys], flags)
    table = reading.prepare(batches, None, checked, source.label, numeric)
    columns = used(table.columns or [Column(name, "number") for name in names])
    source.notes += summary.suspects(columns, table.x.numpy())
    source.alone |= left_alone(table.columns or ())
    return TrainingData(table, [*names], checked)


def _usable(
    source: Source, chosen: list[str], categorical: set[str], keys: dict[str, str]
) -> dict[str, int]:
    """The `chosen` columns that can be learnt from, numbered. The others go to `source.alone`."""
    if len(chosen) > MAX_FEATURES:
        raise ValueError(
            f"{source.label} has {len(chosen):,} columns and the limit is {MAX_FEATURES:,}; fill "
            "some at a time with --columns"
        )
    reasons = keys | source.survey(chosen, categorical)
    names = {name: j for j, name in enumerate(name for name in chosen if name not in reasons)}
    source.alone |= {n: reasons.get(n, "not selected") for n in source.names if n not in names}
    if chosen and not source.rows:
        raise ValueError(f"{source.label} has no rows of data to learn from")
    if not names:
        why = ", ".join(by_reason(source.alone))
        raise ValueError(f"{source.label} has no column to learn from: {why}")
    return names


def new_model(
    source: Source, flags: Namespace, absent: frozenset[str] = frozenset(), own_rows: bool = False
) -> FileModel:
    """`own_rows` says that it is to fill this very file."""
    given = training_data(source, flags, absent)
    fitted, noticed = learn(given.table, given.options, torch.device("cpu"))
    if own_rows:
        fitted, noticed = for_own_rows(fitted, noticed, given.table)
    source.notes += summary.findings(noticed, given.table.names)
    return FileModel(fitted, used(columns_of(fitted, given.names)))


def model_for(source: Source, flags: Namespace) -> FileModel:
    """The model that `fill` applies to `source`."""
    if flags.reference:
        return _from_reference(source, flags)
    if not flags.model:
        return new_model(source, flags, own_rows=True)
    allowed = (*AT_FILL, "snap", "missing_values")
    if fixed := [name for name in flags.options if name not in allowed]:
        raise ValueError(
            f"{flag(fixed[0])} was fixed when the model was fitted; give it to `fit`, and "
            "leave it out here"
        )
    fitted = saving.load(flags.model, fill_options(flags))
    source.follow(fitted.file_flags)
    if (snap := flags.options.get("snap", fitted.options.snap)) != fitted.options.snap:
        fitted = fitted.replace(fitted.model.snapping(snap), snap=snap)
    return align(fitted, source, flags, "model")


def _from_reference(source: Source, flags: Namespace) -> FileModel:
    """A model of the columns that both files have."""
    lines = flags.ignore_lines & {0}  # the others are lines of the input
    own = Namespace(**vars(flags) | {"ignore_lines": lines, "input_columns": source.names})
    try:
        with open_source(flags.reference, own) as reference:
            by_name = reference.named and source.named
            shared = spellings(reference.names, source.names) if by_name else reference.names
            absent = frozenset(reference.names).difference(shared)
            fitted = new_model(reference, own, absent).fitted
    except ValueError as error:
        if "--ignore-lines" not in str(error):
            raise
        raise ValueError(
            f"{error}. For a reference, give --ignore-lines to `fit`, and fill with --model"
        ) from error
    model = align(fitted, source, flags, "reference")
    source.alone |= {name: why for name, why in reference.alone.items() if name in source.alone}
    source.notes += [f"{reference.label}: {note}" for note in reference.notes]
    return model


def _markers_to_save(source: Source, places: dict[str, int]) -> dict[int, list[Any]] | None:
    """Each column's markers as text and as numbers, since a later table may hold either."""
    found = {j: with_numbers([*source.markers[name]]) for name, j in places.items()}
    return {j: markers for j, markers in found.items() if markers} or None


def _by_name(
    source: Source, flags: Namespace, option: str, every: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """The values of a flag such as --censored, for the columns that it names or `every` one."""
    for column, values in flags.options.get(option, ()):
        for name in every if column is None else resolve([column], source.names, flag(option)):
            yield name, values


def _column_options(
    source: Source,
    flags: Namespace,
    places: dict[str, int],
    categorical: list[str],
    orders: dict[str, Any],
) -> dict[str, Any]:
    """The options that name columns, by their `places` among those that the library is given."""
    options = {name: flags.options[name] for name in WITH_TIME if name in flags.options}
    if categorical:
        options["categorical"] = [places[name] for name in categorical if name in places]
    for name in (name for name in orders if name in places):
        options.setdefault("ordinal", {})[places[name]] = orders[name]
        kind = next(source.tables([name])).schema.field(0).type
        if not orders[name] and kind in (pa.string(), pa.large_string()):
            raise ValueError(
                f"column {name!r} holds text, whose order is not known; list its levels, as in "
                + as_typed("--ordinal", f"{as_column(name)}=low,mid,high")
            )
    if sides := flags.options.get("censored"):
        named = {
            places[n]: own for n, own in _by_name(source, flags, "censored", places) if n in places
        }
        options["censored"] = sides[0][1] if len(sides) == 1 and sides[0][0] is None else named
    if flags.command == "fit":  # the source has applied them already; the model only keeps them
        options["missing_values"] = _markers_to_save(source, places)
    return options


def _batches(source: Source, names: list[str], keys: list[str], flags: Namespace) -> Iterator[Any]:
    """A whole .npy file is given as arrays, so that in Python its model takes arrays too."""
    array = isinstance(source, ArrayFile) and names == source.names
    beside = source.keys(keys) if keys else iter(())
    with bar(flags, "sampling", source.rows) as progress:
        for table in source.tables(names):
            if keys:
                own = next(beside)
                table = pa.table([*table.columns, *own.columns], [*names, *keys])
            yield np.column_stack(table.columns).astype(float) if array else table
            progress.update(len(table))
