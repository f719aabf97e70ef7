"""From flags and a file to a fitted imputer, and the file's columns that it applies to."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from .._core.batch import Keys
from .._core.encodings.encoding import MAX_FEATURES
from .._model import saving
from .._model.fitted import Fitted, learn
from .._model.replay import for_own_rows
from .._options import RUNTIME, Options
from .._runtime.devices import available, fastest
from .._tables import frames, reading
from .._tables.columns import GROUP, TIME, Column, Label, by_reason, listing, passed, used
from .._tables.keys import names_in
from .._tables.streams import DEFAULT_CAP
from . import summary
from .arguments import as_column, as_typed, flag, with_numbers
from .formats import open_source
from .formats.npy import ArrayFile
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


class FileModel(NamedTuple):
    fitted: Fitted
    columns: list[Column]  # the model's, under the names that the file gives them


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
    chosen = [name for name in _selected(source, flags) if name not in absent and name not in keys]
    if len(chosen) > MAX_FEATURES:
        raise ValueError(
            f"{source.label} has {len(chosen):,} columns and the limit is {MAX_FEATURES:,}; fill "
            "some at a time with --columns"
        )
    numeric = set(resolve(flags.numeric, source.names, "--numeric"))
    categorical = resolve(flags.options.get("categorical"), source.names, "--categorical")
    orders = dict(_by_name(source, flags, "ordinal", chosen))
    source.censored = {n: side for n, (side, *_) in _by_name(source, flags, "censored", chosen)}
    reasons = source.survey(chosen, {*categorical, *orders})
    names = {name: j for j, name in enumerate(name for name in chosen if name not in reasons)}
    for name in source.names:
        if name not in names:
            source.alone[name] = reasons.get(name) or keys.get(name, "not selected")
    if chosen and not source.rows:
        raise ValueError(f"{source.label} has no rows of data to learn from")
    if not names:
        why = ", ".join(by_reason(source.alone))
        raise ValueError(f"{source.label} has no column to learn from: {why}")
    orders = orders or {name: () for name in source.ordinal if name not in {*numeric, *categorical}}
    categorical += [name for name in source.nominal if name not in numeric]
    options = options_of(flags) | _column_options(source, flags, names, categorical, orders)
    options |= {"time": time or given is True or [], "group": group}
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
    source.alone |= _passed(table.columns or ())
    return TrainingData(table, [*names], checked)


def new_model(
    source: Source, flags: Namespace, absent: frozenset[str] = frozenset(), own_rows: bool = False
) -> FileModel:
    """`own_rows` says that it is to fill this very file."""
    given = training_data(source, flags, absent)
    fitted, noticed = learn(given.table, given.options, torch.device("cpu"))
    if own_rows:
        fitted, noticed = for_own_rows(fitted, noticed, given.table)
    columns = fitted.columns or _numbered(fitted, given.names)
    source.notes += summary.findings(noticed, given.table.names)
    return FileModel(fitted, used(columns))


def model_for(source: Source, flags: Namespace) -> FileModel:
    """The model that `fill` applies to `source`."""
    if flags.model:
        allowed = (*AT_FILL, "snap", "missing_values")
        if fixed := [name for name in flags.options if name not in allowed]:
            raise ValueError(
                f"{flag(fixed[0])} was fixed when the model was fitted; give it to `fit`, and "
                "leave it out here"
            )
        fitted = saving.load(flags.model, fill_options(flags))
        source.follow(fitted.file_flags)
        if flags.options.get("snap", fitted.options.snap) != fitted.options.snap:
            fitted = fitted.replace(
                fitted.model.snapping(flags.options["snap"]), snap=flags.options["snap"]
            )
        return _align(fitted, source, flags, "model")
    return (
        _from_reference(source, flags)
        if flags.reference
        else new_model(source, flags, own_rows=True)
    )


def _from_reference(source: Source, flags: Namespace) -> FileModel:
    """A model of the columns that both files have."""
    lines = flags.ignore_lines & {0}  # the others are lines of the input
    own = Namespace(**vars(flags) | {"ignore_lines": lines, "input_columns": source.names})
    try:
        with open_source(flags.reference, own) as reference:
            by_name = reference.named and source.named
            shared = _spellings(reference.names, source.names) if by_name else reference.names
            absent = frozenset(reference.names).difference(shared)
            fitted = new_model(reference, own, absent).fitted
    except ValueError as error:
        if "--ignore-lines" not in str(error):
            raise
        raise ValueError(
            f"{error}. For a reference, give --ignore-lines to `fit`, and fill with --model"
        ) from error
    model = _align(fitted, source, flags, "reference")
    source.alone |= {name: why for name, why in reference.alone.items() if name in source.alone}
    source.notes += [f"{reference.label}: {note}" for note in reference.notes]
    return model


def censored_sides(model: FileModel) -> dict[str, str]:
    """Those of the file's columns that the model takes for censored."""
    side = model.fitted.model.side
    sides = () if side is None else side.tolist()
    pairs = zip(model.columns, sides, strict=False)
    return {str(column.name): "below" if side > 0 else "above" for column, side in pairs if side}


def key_reader(model: FileModel, source: Source) -> Callable[[], Iterator[Keys]]:
    """A function that reads the model's time and group from the file, in batches."""
    reader = model.fitted.read
    own = _spellings(reader.names, source.names)
    if not reader.columns and (reader.time or reader.group):
        raise ValueError("the model's time or group is a position in an array; fit it on a file")
    time, group = ([*map(str, own)] for own in names_in(reader.options, reader.names))
    if absent := [name for name in (*time, *group) if name not in own]:
        raise ValueError(f"{source.label} lacks {listing(absent)}, the model's time or group")
    time, group = [own[name] for name in time], [own[name] for name in group]

    def read() -> Iterator[Keys]:
        start = 0
        for table in source.keys([*time, *group]):
            yield reader.keys(frames.wrap(table), time, group, start)
            start += len(table)

    return read


def _align(fitted: Fitted, source: Source, flags: Namespace, origin: str) -> FileModel:
    """Match columns by name or, where either side has no names, by position."""
    chosen = _selected(source, flags)
    columns = fitted.columns or _numbered(fitted, list(map(str, fitted.names)))
    named = not all(str(column.name).isdecimal() for column in columns)
    columns = tuple(column._replace(name=str(column.name)) for column in columns)
    in_file, selected = _spellings([c.name for c in columns], source.names), set(chosen)
    own = {name: spelt for name, spelt in in_file.items() if spelt in selected}
    absent = [column.name for column in used(columns) if column.name not in own]
    if fitted.columns and not absent:
        columns = tuple(c._replace(name=own[c.name]) for c in columns if c.name in own)
    elif named and source.named:
        if unselected := [in_file[name] for name in absent if name in in_file]:
            raise ValueError(
                f"the {origin} needs {listing(unselected)}, which --columns or --exclude leaves "
                "out; choose the columns to fill with --only"
            )
        raise ValueError(
            f"{source.label} lacks {listing(absent)} of the {origin}; add what is absent, even if "
            "empty, and choose the columns to fill with --only"
        )
    else:
        columns = columns if len(columns) == len(chosen) else tuple(used(columns))
        if len(columns) != len(chosen):
            raise ValueError(
                f"{source.label} has {len(chosen)} columns and the {origin} has {len(columns)}; "
                "without names they are matched by position, so pick them with --columns"
            )
        columns = tuple(c._replace(name=name) for c, name in zip(columns, chosen, strict=True))
    matched = {column.name for column in columns}
    source.alone = {name: f"not in the {origin}" for name in source.names if name not in matched}
    source.alone |= _passed(columns)
    return FileModel(fitted, used(columns))


def _spellings(wanted: Sequence[Label], names: list[str]) -> dict[Label, str]:
    """The file's name for each wanted one: the same, or else the one alike but for case."""
    found: dict[Label, str] = {name: name for name in set(map(str, wanted)).intersection(names)}

    def unmatched(side: Iterable[str]) -> dict[str, str]:
        rest = [(name.strip().casefold(), name) for name in side if name not in found]
        counts = Counter(key for key, _ in rest)
        return {key: name for key, name in rest if counts[key] == 1}

    left, right = unmatched(map(str, wanted)), unmatched(names)
    return found | {left[key]: right[key] for key in left.keys() & right.keys()}


def _numbered(fitted: Fitted, names: list[str]) -> tuple[Column, ...]:
    """The columns of an imputer that was fitted on an array."""
    pairs = zip(names, fitted.model.encoding.numbers.tolist(), strict=True)
    return tuple(Column(name, "number" if number else "category") for name, number in pairs)


def _passed(columns: tuple[Column, ...]) -> dict[str, str]:
    return {str(name): reason for name, reason in passed(columns).items()}


def _selected(source: Source, flags: Namespace) -> list[str]:
    wanted = set(resolve(flags.columns, source.names, "--columns") or source.names)
    wanted -= set(resolve(flags.exclude, source.names, "--exclude", strict=not flags.input_columns))
    return [name for name in source.names if name in wanted]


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
    if isinstance(bounds := flags.options.get("bounds"), tuple | list):
        options["bounds"] = [_subset(side, source.names, places) for side in bounds]
    return options


def _subset(side: Any, names: list[str], kept: Collection[str]) -> Any:
    """One bound for each of the file's columns, without those of the columns left alone."""
    if isinstance(side, tuple | list) and len(side) == len(names):
        return [bound for name, bound in zip(names, side, strict=True) if name in kept]
    return side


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
