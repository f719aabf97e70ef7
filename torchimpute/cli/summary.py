"""What a command says on standard error when it has finished."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from .. import _notices
from .._model.findings import FarReadings, Finding, RowsLeft, Skipped
from .._tables.columns import (
    FLAGS,
    FREE_TEXT,
    IDENTIFIERS,
    TICKS,
    Column,
    Label,
    by_reason,
    counted,
    listing,
    printable,
)
from .arguments import as_typed
from .filling import Tally
from .source import Source

# Reasons to leave a column alone, besides the library's.
CODES, EVIDENCE_ONLY = "codes or identifiers", "used, but not filled"
PLACEHOLDER = re.compile(r"(?i)[-–—._?]+|\\N|#[A-Z/0]+[!?]|#?n[./]a\.?|\(?(missing|null|blank)\)?")


def filled(tally: Tally, names: list[str]) -> list[str]:
    counts = {printable(name): f"{tally.cells[name]:,}" for name in names if tally.cells[name]}
    width = max((len(name + count) for name, count in counts.items()), default=0) + 2
    lines = [f"Filled {counted(tally.cells.total(), 'cell')} in {counted(tally.rows, 'row')}."]
    lines += [f"  {name}{count.rjust(width - len(name))}" for name, count in counts.items()]
    if tally.left:
        lines.append(f"Left unfilled: {counted(tally.left, 'cell')} in runs past --max-gap.")
    if tally.early:
        lines.append(
            f"Left unfilled: {counted(tally.early, 'cell')} before any reading (--causal)."
        )
    if tally.empty:
        lines += findings([RowsLeft(tally.empty)], names)
    if tally.skipped:
        columns, signs = (
            [j for j, name in enumerate(names) if own[name]] for own in (tally.skipped, tally.signs)
        )
        lines += findings([Skipped(columns, signs, tally.skipped.total())], names)
    if tally.kept:
        lines.append(
            f"Left unfilled: {counted(tally.kept, 'cell')} with a formula, merge or declared code."
        )
    if tally.fallbacks:
        lines.append(
            f"Fallbacks: {counted(tally.fallbacks, 'row')} had no evidence or no neighbours, and "
            "got means or the most frequent categories."
        )
    if far := [j for j, name in enumerate(names) if tally.far[name]]:
        lines += findings([FarReadings(far)], names)
    return lines


def fitted(rows: int, columns: list[Column]) -> list[str]:
    lines = [f"Fitted on {counted(rows, 'row')}."]
    for role, title in (("number", "Numbers"), ("category", "Categories")):
        if names := [column.name for column in columns if column.role == role]:
            lines.append(f"{title}: {listing(names, 20)}.")
    return lines


def findings(noticed: Iterable[Finding], names: Sequence[Label]) -> list[str]:
    return [_notices.describe(finding, names, shell=True) for finding in noticed]


def _markers(source: Source) -> list[str]:
    """Each marker that was read as a gap, with its columns, and each --na that met no cell."""
    columns, met = defaultdict(list), set()
    for name in (n for n in source.names if source.alone.get(n) in (None, EVIDENCE_ONLY)):
        for marker in sorted(source.marked[name]):
            columns[marker].append(name)
        given = source.markers[name].items()
        met |= {flag for marker, flag in given if marker.strip() in source.marked[name] | {""}}
    lines = [f"Read as missing: {m!r} in {listing(names, 20)}." for m, names in columns.items()]
    return lines + [f"No used cell matches --na {na!r}." for na in source.flags.na if na not in met]


def suspects(columns: Sequence[Column], x: np.ndarray) -> list[str]:
    """Values of the reference that may be gaps or typing errors. x has the used `columns`."""
    notes, zeros = [], []
    for column, values in zip(columns, x.T, strict=True):
        notes += alike(column.name, column.categories)
        for word in [c for c in column.categories if PLACEHOLDER.fullmatch(str(c))][:1]:
            notes.append(
                f"In column {column.name!r}, {word!r} is read as a category; if it marks gaps, "
                f"pass {as_typed('--na', f'{column.name}={word}')}."
            )
        if column.role == "number" and _has_stray_zeros(values[~np.isnan(values)]):
            zeros.append(column.name)
    if zeros:
        notes.append(
            f"Zeros lie far below all other values in {listing(zeros)}; if they mark gaps, pass "
            f"--na 0, or {as_typed('--na', f'{zeros[0]}=0')} for one column."
        )
    return notes


def _has_stray_zeros(values: np.ndarray) -> bool:
    """Whether zeros lie far below the rest, as among intensities or their logarithms."""
    rest = np.unique(values[values != 0])
    if len(rest) < 10 or (values == 0).mean() < 0.05:
        return False
    return bool(rest[0] >= 1000 or 3 * rest[0] > max(rest[-1], 30))


def alike(name: Label, words: Iterable[Label]) -> list[str]:
    """A note on the first two of a column's categories that differ only in case or spacing."""
    first: dict[str, str] = {}
    for word in sorted({word for word in words if isinstance(word, str)}):
        if (twin := first.setdefault(fold(word), word)) != word:
            return [
                f"In column {name!r}, {twin!r} and {word!r} count as different categories; spell "
                "them alike if they are one."
            ]
    return []


def fold(word: object) -> str:
    """What is left of a word without its case, width, spaces and final stop."""
    return "".join(unicodedata.normalize("NFKC", str(word)).casefold().split()).rstrip(".\0")


def say(lines: list[str], source: Source, fitted_earlier: bool) -> None:
    """Print a command's own lines, and then what it noticed about its input."""
    lines = lines + _markers(source)
    lines += [f"Left alone: {group}." for group in by_reason(source.alone, 20)]
    if {CODES, FLAGS, FREE_TEXT, IDENTIFIERS, TICKS}.intersection(source.alone.values()):
        when = " when you fit the model" if fitted_earlier else ""
        lines.append(
            f"To have such a column used and filled, name it in --categorical or --numeric{when}."
        )
    lines += dict.fromkeys(source.notes)
    if lines:
        print(*lines, sep="\n", file=sys.stderr)
