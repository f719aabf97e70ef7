"""Where the table lies in a text file: its separator, any title, and its header."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Container
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from .records import Dialect, Record

HEAD = 200  # records that the layout is judged by
SEPARATORS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
NUMERAL = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class Layout(NamedTuple):
    dialect: Dialect
    skip: int  # lines above the table
    header: int | None  # its line
    names: list[str]
    least: int  # cells in a row: unnamed columns at the end may be left off


def is_blank(record: Record) -> bool:
    """A lone `""` is not blank: it is how a table of one column writes a gap."""
    return not "".join(record.cells).strip() and record.raw.strip() != '""'


def find_layout(path: Path, flags: Namespace, markers: Container[str]) -> Layout:
    """What the flags say and, where they are silent, what the first records show."""
    dialects = [Dialect(flags.encoding, sep, flags.quote) for sep in flags.sep or SEPARATORS]
    heads = {dialect: _head(path, dialect, flags) for dialect in dialects}
    dialect = max(reversed(dialects), key=lambda d: (_evenness(heads[d]), _rank(d, heads[d])))
    head = heads[dialect]
    if not head:
        raise ValueError("the file is empty" + (f" below line {flags.skip}" if flags.skip else ""))
    width = _usual_width(head)
    if width == 1 and not flags.sep and all(" " in r.cells[0].strip() for r in head[-2:]):
        raise ValueError("no separator was found; name it with --sep, such as --sep ' '")
    titles = 0
    if flags.skip is None:
        titles = next((i for i, record in enumerate(head) if not _is_title(record, width)), 0)
    first, *body = head[titles:]
    named = _is_header(first, body, markers) if flags.header is None else flags.header
    if titles and not named:
        raise ValueError(
            f"line {head[0].line} looks like a title, but no header follows it; pass --skip "
            f"{first.line - 1} if it is one, or else --skip 0 and perhaps --sep"
        )
    skip = first.line - 1 if titles else flags.skip or 0
    if not named:
        names = [str(j) for j in range(len(first.cells))]
        return Layout(dialect, skip, None, names, len(names))
    least = max(j + 1 for j, cell in enumerate(first.cells) if cell.strip() or not j)
    return Layout(dialect, skip, first.line, _names(first.cells), least)


def _head(path: Path, dialect: Dialect, flags: Namespace) -> list[Record]:
    records = dialect.read(path, flags.skip or 0, flags.ignore_lines, strict=False)
    return list(islice((record for record in records if not is_blank(record)), HEAD))


def _usual_width(head: list[Record]) -> int:
    counts = Counter(len(record.cells) for record in head)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _evenness(head: list[Record]) -> float:
    """The share of the records that a separator splits into the same number of cells."""
    width = _usual_width(head)
    return sum(len(record.cells) == width for record in head) / len(head) if width > 1 else 0


def _rank(dialect: Dialect, head: list[Record]) -> int:
    """Breaks ties. A single column counts as comma-separated."""
    return -SEPARATORS.find(dialect.sep) if _usual_width(head) > 1 else 0


def _is_title(record: Record, width: int) -> bool:
    first, *rest = (cell.strip() for cell in record.cells)
    if len(record.cells) != width and (first.startswith("#") or 2 * len(record.cells) <= width):
        return True
    return width > 2 and not any(rest) and not NUMERAL.fullmatch(first)


def _is_header(first: Record, body: list[Record], markers: Container[str]) -> bool:
    """Whether `first` holds names, judged by what stands above the columns of numbers."""
    words, repeats, texts = 0, 0, 0
    numbers: list[tuple[float, list[float]]] = []
    for j, top in enumerate(map(str.strip, first.cells)):
        cells = [record.cells[j].strip() for record in body if j < len(record.cells)]
        cells = [cell for cell in cells if cell not in markers]
        values = [_value(cell) for cell in cells if NUMERAL.fullmatch(cell)]
        if top in markers:
            continue
        if cells and 2 * len(values) <= len(cells):
            repeats, texts = repeats + (top in cells), texts + 1
        elif NUMERAL.fullmatch(top):
            numbers.append((_value(top), values))
        else:
            words += bool(values)
    if (numbers and words) or _are_labels(numbers):
        raise ValueError(
            f"line {first.line} could be column names or data; pass --header or --no-header"
        )
    return bool(words) or (not numbers and 2 * repeats <= texts)


def _are_labels(numbers: list[tuple[float, list[float]]]) -> bool:
    """Whether the top numbers of columns read like positions, years or wavelengths."""
    tops = [top for top, _ in numbers]
    steps = {after - before for before, after in pairwise(tops)}
    if not steps or min(steps) * max(steps) <= 0:
        return False
    if steps == {1} and (tops[0] == 0 or 1800 < tops[0] < 2200):
        return True
    return all(
        len(below) >= 5 and not 2 * min(below) - max(below) <= top <= 2 * max(below) - min(below)
        for top, below in numbers
    )


def _value(numeral: str) -> float:
    return float(numeral.replace(",", ".").replace("−", "-"))


def _names(cells: list[str]) -> list[str]:
    """Distinct names, made as pandas makes them, so that a model serves both."""
    given = [cell.strip() or f"Unnamed: {j}" for j, cell in enumerate(cells)]
    taken, names = set(given), dict[str, None]()
    for name in given:
        distinct, copies = name, 0
        while distinct in names or (copies and distinct in taken):
            copies += 1
            distinct = f"{name}.{copies}"
        names[distinct] = None
    return list(names)
