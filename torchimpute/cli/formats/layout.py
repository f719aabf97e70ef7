"""Where the table lies in a text file: its separator, any title, and its header."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Container, Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ..._tables.cells import NUMERAL, STATUS
from ..._tables.dates import DATE
from .records import BOM, Dialect, Record

HEAD, HEAD_CELLS = 200, 2**17  # the most records, and cells, that the layout is found from
HEAD_COLUMNS = 1000  # the header is found from so many columns
SEPARATORS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
LETTER = re.compile(r"[^\W\d_]")
TOTAL = re.compile(r"(?i:(grand ?)?(total[es]?|sum)|mean|average|median|summe|(ins)?gesamt):?|All")
SOURCE_NOTE = re.compile(r"(?i)(data )?(sources?|notes?|footnotes?|quelle|fuente)\s?:|[#*†‡©]\W*\w")


class Layout(NamedTuple):
    skip: int  # lines above the table
    header: int | None  # its line
    names: list[str]
    least: int  # the fewest cells in a row, since unnamed columns at the end may be left off
    row_names: bool  # whether the header lacks its first cell, as R writes it
    labels: Counter[str]  # the first cells of the first rows
    longest_label: int | None  # the most words in such a cell; None turns footers off
    notes: list[str]

    def could_be_footer(self, record: Record, apart: bool) -> bool:
        """Whether this is a labelled total, a source note, or a lone text that is no row's label.

        It is a footer only if no data follows. It stands `apart` if it follows a blank line, or
        another line of a footer.
        """
        first = record.cells[0].strip()
        if NUMERAL.fullmatch(re.sub(STATUS, "", first.lstrip("<>≤≥="))):
            return False
        if self.longest_label is None or not LETTER.search(first) or self.labels.get(first, 0) > 1:
            return False
        if "".join(record.cells[1:]).strip():
            return bool(TOTAL.fullmatch(first) or (":" in first and SOURCE_NOTE.match(first)))
        unlike = SOURCE_NOTE.match(first) or len(first.split()) > self.longest_label
        return bool(apart or unlike) and not DATE.fullmatch(first)

    def pad(self, record: Record) -> Record:
        """A row may have more or fewer separators at its end, where no column has a name."""
        cells, width = record.cells, len(self.names)
        if len(cells) < self.least or "".join(cells[width:]).strip():
            raise ValueError(
                f"the first row has {width} cells and line {record.line} has {len(cells)}; mend "
                f"it, or pass --ignore-lines {record.line} if it is not data, --skip N if the "
                "table starts lower, or --sep if the separator is another"
            )
        return record._replace(cells=(cells + [""] * width)[:width])


def is_blank(record: Record) -> bool:
    """A lone `""` is not blank: it is how a table of one column writes a gap."""
    return not "".join(record.cells).strip() and record.raw.strip() != '""'


def find_dialect(path: Path, flags: Namespace) -> tuple[Dialect, list[Record]]:
    """The dialect that splits the first records most evenly, and those records."""
    encoding = flags.encoding
    if encoding in ("utf-16", "utf-32"):  # name the byte order, so that the mark is not added twice
        with path.open("rb") as file:
            start, orders = file.read(4), (f"{encoding}-le", f"{encoding}-be")
        encoding = next((own for own in orders if start.startswith(BOM.encode(own))), encoding)
    dialects = [Dialect(encoding, sep, flags.quote) for sep in flags.sep or SEPARATORS]
    heads = {d: head_of(d.read(path, flags.skip or 0, flags.ignore_lines, False)) for d in dialects}
    dialect = max(reversed(dialects), key=lambda d: (_evenness(heads[d]), _preference(d, heads[d])))
    head = heads[dialect]
    spaced = head and all(" " in record.cells[0].strip() for record in head[-2:])
    if _usual_width(head) == 1 and not flags.sep and spaced:
        raise ValueError("no separator was found; name it with --sep, such as --sep ' '")
    return dialect, head


def head_of(records: Iterable[Record]) -> list[Record]:
    head: list[Record] = []
    for record in records:
        head += [record] * (not is_blank(record))
        if len(head) == HEAD or (len(head) > 8 and len(head) * len(record.cells) > HEAD_CELLS):
            break
    return head


def find_layout(head: list[Record], flags: Namespace, markers: Container[str]) -> Layout:
    """The layout that the flags give, with the rest found from the first records."""
    if not head:
        raise ValueError("the file is empty" + (f" below line {flags.skip}" if flags.skip else ""))
    width, titles, notes = _usual_width(head), 0, []
    if flags.skip is None:
        titles = next((i for i, record in enumerate(head) if not _is_title(record, width)), 0)
    first, *body = head[titles:]
    if row_names := flags.header is not False and _lacks_first_name(first, body):
        first = first._replace(cells=["", *first.cells])
        notes.append("The header is one cell short, so the first column holds row names.")
    named = _is_header(first, body, markers) if flags.header is None else flags.header
    if titles and not named:
        raise ValueError(
            f"line {head[0].line} looks like a title, but no header follows it; pass --skip "
            f"{first.line - 1} if it is one, or else --skip 0 and perhaps --sep"
        )
    if titles:
        notes.append(f"The header is on line {first.line}; what is above is not read.")
    if named:
        names = _names(first.cells)
        least = max(j + 1 for j, cell in enumerate(first.cells) if cell.strip() or not j)
    else:
        names, least = list(map(str, range(len(first.cells)))), len(first.cells)
        if flags.header is None:
            notes.append("There is no header, so the columns are numbered from 0 (--header).")
    labels = Counter(record.cells[0].strip() for record in body)
    lengths = [max(1, len(r.cells[0].split())) for r in body if any(r.cells[1:])]
    longest = None if 0 in flags.ignore_lines else max(lengths, default=None)
    skip, header = first.line - 1 if titles else flags.skip or 0, first.line if named else None
    return Layout(skip, header, names, least, row_names, labels, longest, notes)


def _lacks_first_name(first: Record, body: list[Record]) -> bool:
    """Whether every row has one more cell than the header, and begins with a name of its own."""
    even = all(len(record.cells) == len(first.cells) + 1 for record in body)
    named = not any(NUMERAL.fullmatch(cell.strip()) for cell in first.cells)
    distinct = len({record.cells[0] for record in body} - {""}) == len(body)
    return even and named and distinct and any(record.cells[-1].strip() for record in body)


def _usual_width(head: list[Record]) -> int:
    counts = Counter(len(record.cells) for record in head)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _evenness(head: list[Record]) -> float:
    """The share of the records that a separator splits into the same number of cells."""
    width = _usual_width(head)
    return sum(len(record.cells) == width for record in head) / len(head) if width > 1 else 0


def _preference(dialect: Dialect, head: list[Record]) -> int:
    """Breaks ties between separators. A single column counts as comma-separated."""
    return -SEPARATORS.find(dialect.sep) if _usual_width(head) > 1 else 0


def _is_title(record: Record, width: int) -> bool:
    first, *rest = (cell.strip() for cell in record.cells)
    if len(record.cells) != width and (first.startswith("#") or 2 * len(record.cells) <= width):
        return True
    return width > 2 and not any(rest) and not NUMERAL.fullmatch(first)


def _is_header(first: Record, body: list[Record], markers: Container[str]) -> bool:
    """Whether `first` holds names, judged by what stands above the columns of numbers."""
    words = 0  # columns of numbers under a word, which speak for a header
    texts, repeats = 0, 0  # columns of text, and those of them whose top cell recurs, as data does
    numbers: list[tuple[float, list[float]]] = []  # columns of numbers under a number
    for j, top in enumerate(map(str.strip, first.cells[:HEAD_COLUMNS])):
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
    """Roughly, since the last point or comma is taken for the decimal mark."""
    plain = re.sub(r"[.,](?=.*[.,])|['’\s]", "", numeral)
    return float(plain.replace(",", ".").replace("−", "-"))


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
