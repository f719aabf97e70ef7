"""CSV and TSV. A first pass learns what each column holds; the last replaces only the gaps."""

import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._core.encodings import MAX_CATEGORIES
from ..._tables.columns import Column, Label
from ..filling import BatchFiller, Filled
from ..source import bar, batch_rows, counted_rows, reading, resolve
from .cells import GROUPED, MARKERS, Cells, Notation, Profile, fold, places
from .layout import find_layout, is_blank
from .records import Record

BATCH_CHARACTERS = 2**24
MARKED = re.compile(r"[-+−]?[\d.,]*([.,])\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}([.,]\d{3})+")
TOTAL = re.compile(r"(grand ?)?(totals?|sum):?", re.IGNORECASE)


class Batch(NamedTuple):
    records: list[Record]  # all of them, titles and blank lines too
    data: list[Record]


class TextFile:
    kind = "text"
    censored: Collection[str] = ()

    def __init__(self, path: Path, label: str, flags: Namespace) -> None:
        self.path, self.label, self.flags = path, label, flags
        markers = {"", *map(str.strip, flags.na), *(() if flags.no_default_na else MARKERS)}
        self.rows, self.notes, self._profiles = 0, list[str](), dict[str, Profile]()
        self._texts = set[str]()  # the surveyed columns that are not read as numbers
        with reading(label):
            self._layout = layout = find_layout(path, flags, markers)
            self.names, self.named = layout.names, layout.header is not None
            self._positions = {name: j for j, name in enumerate(self.names)}
            self._notation = Notation(frozenset(markers), self._decimal(), flags.thousands or "")
        if layout.skip and flags.skip is None:
            self.notes.append(f"The header is on line {layout.header}; what is above is not read.")
        if not self.named and flags.header is None:
            self.notes.append("There is no header, so the columns are numbered from 0 (--header).")

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        self._profile(names)
        numeric = set(resolve(self.flags.numeric, self.names, "--numeric"))
        free = {name: self._profiles[name] for name in names if name not in categorical}
        self._refuse_strays([name for name, p in free.items() if name in numeric or p.has_strays])
        self._texts = {name for name in names if self._profiles[name].words}
        alone = {
            n: "no values"
            for n in names
            if not (self._profiles[n].numbers or self._profiles[n].limits or n in self._texts)
        }
        for name, profile in free.items():
            if profile.words and (profile.numbers or profile.are_amounts):
                line, word = profile.stray
                what = "units or symbols" if profile.are_amounts else "both numbers and words"
                self.notes.append(
                    f"Column {name!r} holds {what} ({word!r} on line {line}), and is read as text."
                )
            elif profile.are_codes and name not in numeric:
                alone[name] = "codes or identifiers; see --categorical and --numeric"
        self._texts |= {n for n in names if n in categorical and self._profiles[n].are_codes}
        for name in names:
            profile = self._profiles[name]
            if (
                profile.words
                and not profile.are_truths
                and len(profile.spellings) <= MAX_CATEGORIES
            ):
                self._note_alike(name, profile.spellings)
        self._note_sentinel()
        return alone

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        for batch in self._batches():
            yield pa.table(
                {name: self._typed(name, cells) for name, cells in self._read(batch, names)}
            )

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        """As text, in which only an empty cell is a gap: NA is a country, and 007 is not 7."""
        for batch in self._batches():
            cells = {
                n: [r.cells[self._positions[n]].strip() or None for r in batch.data] for n in names
            }
            yield counted_rows(
                {n: pa.array(c, pa.string()) for n, c in cells.items()}, len(batch.data)
            )

    def values(self, columns: list[Column]) -> Iterator[pa.Table]:
        return (self._values(batch, columns) for batch in self._batches())

    def match(self, columns: list[Column]) -> list[Column]:
        self._profile([str(column.name) for column in columns])
        self._refuse_strays([str(column.name) for column in columns if not column.categories])
        return [c._replace(categories=self._spellings(c)) if c.categories else c for c in columns]

    def rewrite(self, file: BinaryIO, filler: BatchFiller) -> None:
        dialect, width = self._layout.dialect, len(self.names)
        needed = [places(values) for values in filler.known_values()]
        text = TextIOWrapper(file, dialect.encoding, newline="")
        try:
            for batch in self._batches():
                edits = self._edits(batch, filler, needed) if batch.data else {}
                if filler.added and self._layout.header:
                    edits[self._layout.header] = {}, filler.added
                for record in batch.records:
                    edit = edits.get(record.line)
                    text.write(
                        dialect.edit(record, edit[0], width, edit[1]) if edit else record.raw
                    )
        finally:
            text.detach()

    def _batches(self) -> Iterator[Batch]:
        layout, width, most = self._layout, len(self.names), batch_rows(len(self.names))
        batch, size = Batch([], []), 0
        for record in layout.dialect.read(self.path, layout.skip, self.flags.ignore_lines):
            batch.records.append(record)
            if record.line != layout.header and not is_blank(record):
                batch.data.append(record if len(record.cells) == width else self._pad(record))
            size += len(record.raw)
            if len(batch.records) == most or size > BATCH_CHARACTERS:
                yield batch
                batch, size = Batch([], []), 0
        yield batch

    def _pad(self, record: Record) -> Record:
        """A row may have more or fewer separators at its end, where no column has a name."""
        cells, width = record.cells, len(self.names)
        if len(cells) < self._layout.least or "".join(cells[width:]).strip():
            raise ValueError(
                f"the first row has {width} cells and line {record.line} has {len(cells)}; mend "
                f"it, or pass --ignore-lines {record.line} if it is not data, --skip N if the "
                f"table starts lower, or --sep if {self._layout.dialect.sep!r} is not the separator"
            )
        return record._replace(cells=(cells + [""] * width)[:width])

    def _read(self, batch: Batch, names: Sequence[str]) -> Iterator[tuple[str, Cells]]:
        """All the columns are parsed in one call, which matters in a wide table."""
        rows, positions = (
            [record.cells for record in batch.data],
            [self._positions[n] for n in names],
        )
        text, numbers, _ = self._notation.read([row[j] for j in positions for row in rows])
        for i, name in enumerate(names):
            own = slice(i * len(rows), (i + 1) * len(rows))
            cells = Cells(text[own], numbers[own])
            yield name, self._notation.with_limits(cells) if name in self.censored else cells

    def _decimal(self) -> str:
        """The decimal mark, from the first batch that shows it."""
        flags, sep, doubtful = self.flags, self._layout.dialect.sep, None
        if flags.decimal and flags.decimal == flags.thousands:
            raise ValueError("--decimal and --thousands are the same mark; change one")
        if flags.decimal or flags.thousands in (".", ","):
            return flags.decimal or ("," if flags.thousands == "." else ".")
        for batch in islice(self._batches(), 1 if sep == "," else None):
            marks: Counter[str] = Counter()
            for line, raw, cells in batch.data:
                if marks.total() > 1000 or not ("." in raw or "," in raw):
                    continue
                for found in filter(None, map(MARKED.fullmatch, map(str.strip, cells))):
                    if THOUSANDS.fullmatch(found[0]):
                        doubtful = doubtful or (line, found[0], found[1])
                    elif found[0].count(found[1]) == 1:  # unlike a date or a time
                        marks[found[1]] += 1
            for mark, _ in marks.most_common(1):
                if mark == sep:
                    self.notes.append("Commas inside quoted numbers are decimal marks (--decimal).")
                return mark
        if doubtful and sep != "," and (doubtful[2] == "," or sep == ";"):
            line, cell, mark = doubtful
            raise ValueError(
                f"{cell!r} on line {line} could have a decimal mark or a thousands separator; "
                f"pass --decimal {mark} or --thousands {mark}"
            )
        return "."

    def _profile(self, names: list[str]) -> None:
        """Read the whole file, unless these columns have been read."""
        if self._profiles.keys() >= set(names):
            return
        self._profiles = {name: Profile() for name in names}
        empty, last = 0, None
        with reading(self.label), bar(self.flags, "reading") as progress:
            for batch in self._batches():
                lines = [record.line for record in batch.data]
                for name, cells in self._read(batch, names):
                    self._profiles[name].add(cells, lines, self._notation.decimal)
                empty += sum(len(r.cells) > 1 and is_blank(r) for r in batch.records)
                self.rows, last = self.rows + len(lines), batch.data[-1] if lines else last
                progress.update(len(lines))
        if empty:
            self.notes.append(f"Rows with nothing in any cell stay empty: {empty:,}.")
        if last and TOTAL.fullmatch(next(filter(None, map(str.strip, last.cells)))):
            self.notes.append(
                f"Line {last.line} looks like totals but is read as data; pass --ignore-lines "
                f"{last.line} to leave it out."
            )

    def _refuse_strays(self, numeric: list[str]) -> None:
        strays = [(*self._profiles[n].stray, n) for n in numeric if self._profiles[n].words]
        if not strays:
            return
        line, word, name = min(strays, key=lambda stray: stray[0])
        if word[:1] in "<>≤≥":
            side = "below" if word[0] in "<≤" else "above"
            remedy = f"if it is a detection limit, pass --censored {side}"
        elif GROUPED.fullmatch(word) and set(word) & set(".,' \xa0\u202f"):
            remedy = f"name the marks with --decimal or --thousands, or pass --exclude {name!r}"
        elif len({stray[1] for stray in strays if stray[0] == line}) > 1:
            remedy = (
                f"other columns have words there too: pass --skip {line - 1} if it is the header, "
                f"or --ignore-lines {line} if it is not data"
            )
        else:
            remedy = (
                f"mend it, or pass --na {word!r} if it marks a gap, --ignore-lines {line} if the "
                f"line is not data, or --categorical or --exclude {name!r}"
            )
        raise ValueError(
            f"{self.label}: line {line} has {word!r} in column {name!r}, which otherwise holds "
            f"finite numbers; {remedy}"
        )

    def _note_sentinel(self) -> None:
        lows = Counter(p.least for p in self._profiles.values() if p.least <= -9)
        for low, count in lows.most_common(1):
            if count >= 3:
                self.notes.append(
                    f"{low:g} is the least value of {count} columns; if it marks gaps, pass "
                    f"--na {low:g}."
                )

    def _typed(self, name: str, cells: Cells) -> pa.Array:
        profile = self._profiles[name]
        if name in self._texts:
            truths = profile.are_truths
            return pc.equal(pc.utf8_lower(cells.text), "true") if truths else cells.text
        if profile.limits:
            return cells.with_limits_as_text()
        numbers = pa.array(cells.numbers, from_pandas=True)
        return numbers if profile.places or profile.huge else numbers.cast(pa.int64(), safe=False)

    def _spellings(self, column: Column) -> tuple[Label, ...]:
        """A model's categories as this file writes them: True may be TRUE, and 1.0 may be 1."""
        words = self._profiles[str(column.name)].spellings
        seen = {fold(word): word for word in words}
        tidy = Notation(frozenset()).read([str(category) for category in column.categories]).text
        spellings = tuple(
            text if isinstance(category, str) else seen.get(fold(text), text.removesuffix(".0"))
            for category, text in zip(column.categories, tidy.to_pylist(), strict=True)
        )
        self._note_alike(str(column.name), [*spellings, *words])
        return spellings

    def _note_alike(self, name: str, words: Collection[str]) -> None:
        alike = defaultdict(list)
        for word in sorted(set(words)):
            alike[fold(word)].append(word)
        if group := next((group for group in alike.values() if len(group) > 1), None):
            self.notes.append(
                f"In column {name!r}, {group[0]!r} and {group[1]!r} count as different "
                "categories; spell them alike if they are one."
            )

    def _values(self, batch: Batch, columns: list[Column]) -> pa.Table:
        read = zip(columns, self._read(batch, [str(c.name) for c in columns]), strict=True)
        return pa.table(
            {
                name: cells.text
                if column.categories
                else cells.with_limits_as_text()
                if self._profiles[name].limits
                else cells.numbers
                for column, (name, cells) in read
            }
        )

    def _edits(
        self, batch: Batch, filler: BatchFiller, needed: list[int]
    ) -> dict[int, tuple[dict[int, str], list[str]]]:
        """For each line that changes, its new cells by position and the cells to append."""
        names, decimal = filler.names, self._notation.decimal
        filled = filler.fill(self._values(batch, filler.columns))
        edits = {
            record.line: (dict[int, str](), more)
            for record, more in zip(batch.data, _appended(filled, decimal), strict=False)
        }
        for name, gaps, count in zip(names, filled.missing.T, needed, strict=True):
            fills = filled.table[name].filter(gaps).to_pylist()
            if pa.types.is_floating(filled.table[name].type):
                fills = self._profiles[name].spell(fills, count, decimal)
            for row, fill in zip(np.flatnonzero(gaps), fills, strict=True):
                changes, _ = edits.setdefault(batch.data[row].line, ({}, []))
                changes[self._positions[name]] = fill
        return edits


def _appended(filled: Filled, decimal: str) -> Iterator[list[str]]:
    """The deviations and indicators of each row, to three digits."""

    def spell(value: float) -> str:
        if value != value:  # a gap that was left
            return ""
        text = np.format_float_positional(value, 3, fractional=False, trim="-") if value else "0"
        return text.replace(".", decimal)

    for row in zip(*(values.astype(float).tolist() for values in filled.added), strict=True):
        yield [spell(value) for value in row]
