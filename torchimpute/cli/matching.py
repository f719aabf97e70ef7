"""Match a model's columns to those of a file."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .._core.batch import Keys
from .._model.fitted import Fitted
from .._tables import frames
from .._tables.columns import Column, Label, listing, passed, used
from .._tables.settings import names_in
from .source import Source, resolve


class FileModel(NamedTuple):
    fitted: Fitted
    columns: list[Column]  # the model's, under the names that the file gives them


def censored_sides(model: FileModel) -> dict[str, str]:
    """Those of the file's columns that the model takes for censored."""
    side = model.fitted.model.side
    sides = () if side is None else side.tolist()
    pairs = zip(model.columns, sides, strict=False)
    return {str(column.name): "below" if side > 0 else "above" for column, side in pairs if side}


def key_reader(model: FileModel, source: Source) -> Callable[[], Iterator[Keys]]:
    """A function that reads the model's time and group from the file, in batches."""
    reader = model.fitted.read
    own = spellings(reader.names, source.names)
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


def align(fitted: Fitted, source: Source, flags: Namespace, origin: str) -> FileModel:
    """Match columns by name or, where either side has no names, by position."""
    chosen = selected(source, flags)
    columns = columns_of(fitted, list(map(str, fitted.names)))
    named = not all(str(column.name).isdecimal() for column in columns)
    columns = tuple(column._replace(name=str(column.name)) for column in columns)
    in_file, allowed = spellings([c.name for c in columns], source.names), set(chosen)
    own = {name: spelt for name, spelt in in_file.items() if spelt in allowed}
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
    source.alone |= left_alone(columns)
    return FileModel(fitted, used(columns))


def spellings(wanted: Sequence[Label], names: list[str]) -> dict[Label, str]:
    """The file's name for each wanted one: the same, or the only one that differs just in case."""
    found: dict[Label, str] = {name: name for name in set(map(str, wanted)).intersection(names)}

    def unmatched(side: Iterable[str]) -> dict[str, str]:
        rest = [(name.strip().casefold(), name) for name in side if name not in found]
        counts = Counter(key for key, _ in rest)
        return {key: name for key, name in rest if counts[key] == 1}

    left, right = unmatched(map(str, wanted)), unmatched(names)
    return found | {left[key]: right[key] for key in left.keys() & right.keys()}


def columns_of(fitted: Fitted, names: list[str]) -> tuple[Column, ...]:
    """The model's columns. If it was fitted on an array, they get these names."""
    pairs = zip(names, fitted.model.encoding.numbers.tolist(), strict=True)
    return fitted.columns or tuple(Column(n, "number" if own else "category") for n, own in pairs)


def left_alone(columns: tuple[Column, ...]) -> dict[str, str]:
    return {str(name): reason for name, reason in passed(columns).items()}


def selected(source: Source, flags: Namespace) -> list[str]:
    """The file's columns that --columns and --exclude leave."""
    wanted = set(resolve(flags.columns, source.names, "--columns") or source.names)
    wanted -= set(resolve(flags.exclude, source.names, "--exclude", strict=not flags.input_columns))
    return [name for name in source.names if name in wanted]
