"""What a command says on standard error when it has finished."""

import sys
from collections.abc import Iterable

from .._tables.columns import Column, by_reason, counted, listing, printable
from .filling import Tally


def filled(tally: Tally, columns: list[Column]) -> list[str]:
    counts = {printable(c.name): f"{n:,}" for c in columns if (n := tally.cells[str(c.name)])}
    width = max((len(name + count) for name, count in counts.items()), default=0) + 2
    lines = [f"Filled {counted(tally.cells.total(), 'cell')} in {counted(tally.rows, 'row')}."]
    lines += [f"  {name}{count.rjust(width - len(name))}" for name, count in counts.items()]
    if tally.left:
        lines.append(f"Left unfilled: {counted(tally.left, 'cell')} in runs past --max-gap.")
    if tally.fallbacks:
        lines.append(
            f"Fallbacks: {counted(tally.fallbacks, 'row')} had no evidence or no neighbours, and "
            "got means or the most frequent categories."
        )
    return lines


def fitted(rows: int, columns: list[Column]) -> list[str]:
    lines = [f"Fitted on {counted(rows, 'row')}."]
    for role, title in (("number", "Numbers"), ("category", "Categories")):
        if names := [column.name for column in columns if column.role == role]:
            lines.append(f"{title}: {listing(names, 20)}.")
    return lines


def say(lines: list[str], alone: dict[str, str], notes: Iterable[str]) -> None:
    lines = lines + [f"Left alone: {group}." for group in by_reason(alone, 20)]
    lines += dict.fromkeys(notes)
    if lines:
        print(*lines, sep="\n", file=sys.stderr)
