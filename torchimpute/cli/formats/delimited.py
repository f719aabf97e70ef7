"""CSV and TSV. A first pass learns what each column holds; the last replaces only the gaps."""

import codecs
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, dropwhile, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..._tables.arrow import scatter
from ..._tables.cells import MARKERS
from ..._tables.columns import NO_VALUES, Column, Label, listing
from ..filling import DRAW, BatchFiller, places
from ..source import Source, bar, batch_rows, counted_rows, naming_errors, resolve
from ..summary import CODES, alike, fold
from .ambiguity import find_decimal, refuse_strays, refuse_thousands, words_to_keep
from .cells import Cells, TextParser, as_exact, exact_type, three_digits
from .column_profile import ColumnProfile
from .layout import HEAD, find_dialect, find_layout, is_blank
from .records import Record
from .values import for_csv

BATCH_CHARACTERS = 2**24
Changes = dict[str, tuple[list[int], list[str]]]  # by column: rows of a batch, and their fills


class TextBatch(NamedTuple):
    records: list[Record]  # all of them, titles and blank lines too
    data: list[Record]


class TextFile(Source):
    suffixes: tuple[str, ...] = (".csv", ".tsv", ".tab", ".txt")
    decimal = ""  # the mark, once it is known
    totals: Collection[int] = ()  # in a workbook, the lines whose formulas sum up a column

    def open(self) -> None:
        flags, self._profiles = self.flags, dict[str, ColumnProfile]()
        self._texts = set[str]()  # the surveyed columns that are not read as numbers
        self._saved_marks = "", ""  # the --decimal and --thousands of a model's `fit`
        self._words = defaultdict[str, set[str]](set)  # default markers that are categories
        self._exact: dict[str, pa.DataType] = {}  # for a conversion, the types of unused columns
        self._empty_rows: list[int] = []  # for each, the number of data rows above it
        given = (text.strip() for na in flags.na for text in (na, na.rpartition("=")[2]))
        self.layout = layout = find_layout(self.head(), flags, {"", *self._defaults, *given})
        self.names, self.named = layout.names, layout.header is not None
        self.positions = {name: j for j, name in enumerate(self.names)}
        self.notes += layout.notes

    @property
    def _defaults(self) -> frozenset[str]:
        return frozenset(() if self.flags.no_default_na else MARKERS)

    def flags_to_save(self) -> dict[str, Any]:
        told = self.flags.decimal or self.flags.thousands
        marks = {"marks": [self.decimal, self.flags.thousands]} if told else {}
        return super().flags_to_save() | marks

    def follow(self, saved: Mapping[str, Any]) -> None:
        super().follow(saved)
        if not (self.flags.decimal or self.flags.thousands):
            self._saved_marks = saved.get("marks", self._saved_marks)

    def head(self) -> list[Record]:
        self.dialect, head = find_dialect(self.path, self.flags)
        return head

    def records(self, skip: int) -> Iterator[Record]:
        return self.dialect.read(self.path, skip, self.flags.ignore_lines)

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        profiles = self._profile(names)
        numeric = set(resolve(self.flags.numeric, self.names, "--numeric"))
        beside = [n for n in self._beside(profiles) if n not in {*categorical, *numeric}]
        free = {n: profiles[n] for n in names if n not in categorical and n not in beside}
        with naming_errors(self.label):
            refuse_strays({n: p for n, p in free.items() if n in numeric or p.has_strays})
        self._texts = {n for n, p in profiles.items() if p.words or (p.are_codes and n not in free)}
        alone = dict.fromkeys(beside, "beside the table")
        alone |= {name: NO_VALUES for name, profile in profiles.items() if profile.is_empty}
        for name, profile in free.items():
            if profile.words and (profile.numbers or profile.are_amounts):
                line, word = profile.stray
                what = "units or symbols" if profile.are_amounts else "both numbers and words"
                self.notes.append(
                    f"Column {name!r} holds {what} ({word[:40]!r} on line {line}), and is read as "
                    "text."
                )
            elif profile.are_codes and name not in numeric:
                alone[name] = CODES
        return alone

    def match(self, columns: list[Column]) -> list[Column]:
        profiles = self._profile([str(column.name) for column in columns])
        for column in columns:  # what the model has as a category is no gap
            if kept := self._defaults.intersection(column.categories):
                self._words[str(column.name)] |= kept
                self.marked[str(column.name)] -= kept.difference(self.markers[str(column.name)])
        with naming_errors(self.label):
            refuse_strays({str(c.name): profiles[str(c.name)] for c in columns if not c.categories})
        return [c._replace(categories=self._spellings(c)) if c.categories else c for c in columns]

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        for batch in self.batches():
            yield pa.table({n: self._typed(n, own) for n, own in self._read(batch, names).items()})

    def keys(self, names: list[str]) -> Iterator[pa.Table]:
        """As text, in which only an empty cell is a gap: NA is a country, and 007 is not 7."""
        for batch in self.batches():
            cells = {n: _texts([cell.strip() for cell in self._cells(batch, n)]) for n in names}
            yield counted_rows(cells, len(batch.data))

    def values(self, columns: list[Column]) -> Iterator[pa.Table]:
        return (self._values(batch, columns) for batch in self.batches())

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        layout, dialect, width = self.layout, self.dialect, len(self.names)
        encoder = codecs.getincrementalencoder(dialect.encoding)()
        if suffix == (".csv" if dialect.sep == "\t" else ".tsv"):
            self.notes.append(f"The output keeps the input's separator, {dialect.sep!r}.")
        for batch in self.batches():
            changes, added = self.fill(batch, filler)
            more = zip(*(three_digits(own, self.decimal) for own in added.values()), strict=True)
            edits = defaultdict[int, tuple[dict[int, str], int, list[str]]](lambda: ({}, width, []))
            for record, cells in zip(batch.data, more, strict=False):
                edits[record.line][2].extend(cells)
            for name, (rows, fills) in changes.items():
                for row, fill in zip(rows, fills, strict=True):
                    edits[batch.data[row].line][0][self.positions[name]] = fill
            if filler.added and layout.header:
                edits[layout.header] = {}, width - layout.row_names, list(filler.added)
            texts = (
                dialect.edit(record, *edits[record.line]) if record.line in edits else record.raw
                for record in batch.records
            )
            file.write(encoder.encode("".join(texts)))

    def filled(self, filler: BatchFiller) -> Iterator[pa.Table]:
        """Each column gets its type by the first of these rules that applies to it.

        parsed    It is filled, so it has the numbers or categories that the model reads.
        stored    A workbook stores all its cells in one type.
        evidence  It is used as numbers but not filled, and floats lose nothing of it.
        exact     It becomes integers or floats only if they are spelt as its cells are.
        """
        categorical = {column.name for column in filler.columns if column.categories}
        parsed = [name for name in filler.names if name in filler.wanted]
        stored, start = self.stored([name for name in self.names if name not in parsed]), 0
        evidence = [n for n in filler.names if n not in {*parsed, *stored, *categorical}]
        evidence = [n for n in evidence if _are_plain(self._profiles[n])]
        exact = self._exact_types({*self.names} - {*parsed, *stored, *evidence})
        parser = TextParser(frozenset(), self.decimal, self.flags.thousands or "")
        for batch in filter(lambda batch: batch.data, self.batches()):
            (changes, added), rows = self.fill(batch, filler), len(batch.data)
            columns = {name: own[start : start + rows] for name, own in stored.items()}
            for name, kind in exact.items():
                columns[name] = as_exact(_texts(self._cells(batch, name)), kind, self.decimal)
            for name in evidence:  # a marker such as -99.9 that is not filled stays as it is
                numbers = parser.read(self._cells(batch, name)).numbers
                needed = places(parser.read([*self.markers[name]]).numbers)
                columns[name] = self._profiles[name].typed(numbers, needed)
            for name, cells in self._read(batch, parsed).items():
                profile, (at, fills) = self._profiles[name], changes.get(name, ([], []))
                if name in categorical:
                    words = scatter(_texts(self._cells(batch, name)), at, _texts(fills))
                    columns[name] = _booleans(words) if profile.are_truths else words
                else:
                    cells.numbers[at] = list(map(number, fills))
                    columns[name] = profile.typed(cells.numbers, filler.places[name])
            table = pa.table({name: columns[name] for name in self.names} | added)
            yield self._with_empty_rows(table, start, added)
            start += rows

    @staticmethod
    def write(tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: Source) -> None:
        sep = "\t" if suffix in (".tsv", ".tab", ".txt") else ","
        for i, table in enumerate(tables):
            columns = [for_csv(name, table[name]) for name in table.column_names]
            options = pyarrow.csv.WriteOptions(include_header=origin.named and not i, delimiter=sep)
            pyarrow.csv.write_csv(pa.table(columns, table.column_names), file, options)

    def stored(self, names: list[str]) -> dict[str, pa.Array]:
        """Those of the columns that are stored with a type, whole."""
        return {}

    def kept(self, batch: TextBatch, names: list[str]) -> np.ndarray | None:
        """The gaps in these rows that must not be filled."""
        return None

    def fill(self, batch: TextBatch, filler: BatchFiller) -> tuple[Changes, dict[str, np.ndarray]]:
        """The fills, spelt like their columns, and the columns to append."""
        if not batch.data:
            return {}, {}
        filler.as_text = True
        filled = filler.fill(self._values(batch, filler.columns), self.kept(batch, filler.names))
        changes = {}
        for name, rows, fills in filled.changes:
            texts = fills.to_pylist()
            if pa.types.is_floating(fills.type):
                texts = self._profiles[name].spell(texts, filler.places[name], self.decimal)
            changes[name] = rows.tolist(), texts
        return changes, filled.added

    def batches(self) -> Iterator[TextBatch]:
        layout, width, most = self.layout, len(self.names), batch_rows(len(self.names))
        batch, size, footer, apart = TextBatch([], []), 0, list[Record](), False
        for record in self.records(layout.skip):
            batch.records.append(record)
            size += len(record.raw)
            if record.line == layout.header or is_blank(record):
                apart = record.line != layout.header and bool(batch.data or footer)
            elif record.line in self.totals or layout.could_be_footer(record, apart):
                footer.append(record)
                apart = True
            else:
                batch.data.extend(map(layout.pad, footer))  # they were data after all
                batch.data.append(record if len(record.cells) == width else layout.pad(record))
                footer, apart = [], False
            if not footer and (len(batch.records) >= most or size > BATCH_CHARACTERS):
                yield batch
                batch, size = TextBatch([], []), 0
        self._footer = footer
        yield batch

    def _cells(self, batch: TextBatch, name: str) -> list[str]:
        j = self.positions[name]
        return [record.cells[j] for record in batch.data]

    def _read(self, batch: TextBatch, names: Sequence[str]) -> dict[str, Cells]:
        """Columns with the same markers are parsed in one call, which matters in a wide table."""
        groups, rows, found = defaultdict(list), len(batch.data), {}
        for name in names:
            markers = self._defaults.difference(self._words[name])
            groups[markers.union(map(str.strip, self.markers[name]))].append(name)
        for markers, group in groups.items():
            parser = TextParser(markers, self.decimal, self.flags.thousands or "")
            every = parser.read([cell for name in group for cell in self._cells(batch, name)])
            for i, name in enumerate(group):
                cells = Cells(*(part[i * rows : (i + 1) * rows] for part in every[:3]))
                side = self.censored.get(name)
                found[name] = parser.with_limits(cells, side) if side else cells
        return {name: found[name] for name in names}

    def _profile(self, names: list[str]) -> dict[str, ColumnProfile]:
        """Read the whole file, unless these columns have been read."""
        if self._profiles.keys() >= set(names):
            return self._profiles
        profiles, quoted = {name: ColumnProfile() for name in names}, set[str]()
        others = {name: ColumnProfile() for name in self.names if name not in profiles}
        top, self.rows, self._empty_rows = self.layout.header or self.layout.skip, 0, []
        with naming_errors(self.label), bar(self.flags, "reading") as progress:
            ambiguous = {} if self.decimal else self._find_marks()
            for batch in self.batches():
                lines = [record.line for record in batch.data]
                for name, cells in self._read(batch, names).items():
                    profiles[name].add(cells, lines, self.decimal)
                if any(own.words and own.markers["NA"] for own in profiles.values()):
                    # NA may be a value there. That depends on how all the columns write gaps.
                    quoted.update(self._quoting_na(batch))
                    for name, cells in self._read(batch, [*others]).items():
                        others[name].add(cells, lines, self.decimal)
                blanks = [
                    r.line for r in batch.records if r.line > top and r.cells[1:] and is_blank(r)
                ]
                self._empty_rows += (self.rows + np.searchsorted(lines, blanks)).tolist()
                self.rows += len(lines)
                progress.update(len(lines))
            for j, (line, cell) in ambiguous.items():
                if self.names[j] in profiles:
                    refuse_thousands(line, cell, self.dialect.sep, profiles[self.names[j]])
        self._profiles = profiles
        self._keep_as_values(words_to_keep(profiles | others, self.markers, quoted))
        self.marked.update({name: set(own.markers) - {""} for name, own in profiles.items()})
        self._note_oddities()
        if self._footer:  # the empty rows just above it belong to it
            self._empty_rows = [above for above in self._empty_rows if above < self.rows]
        return profiles

    def _keep_as_values(self, words: Mapping[str, list[str]]) -> None:
        """Read each of these default markers as a category, in the columns listed for it."""
        for word, columns in words.items():
            if not (names := [name for name in columns if name in self._profiles]):
                continue
            for name in names:
                self._words[name].add(word)
                self._profiles[name].spellings[word] = self._profiles[name].markers.pop(word)
            self.notes.append(
                f"In {listing(names)}, {word!r} is read as a value; pass --na {word} or --na "
                f"COLUMN={word} if it marks gaps."
            )

    def _note_oddities(self) -> None:
        if self._empty_rows:
            self.notes.append(
                f"Rows with nothing in any cell stay empty: {len(self._empty_rows):,}."
            )
        if self._footer:
            line, text = self._footer[0].line, " ".join(self._footer[0].cells).strip()
            self.notes.append(
                f"The footer from line {line} ({text[:40]!r}) is not read or filled; pass "
                "--ignore-lines 0 if it is data."
            )
        if names := [
            name for name, own in self._profiles.items() if own.lettered and not own.words
        ]:
            line, cell = self._profiles[names[0]].stray
            self.notes.append(
                f"In {listing(names)}, a letter or star after a number ({cell!r} on line {line}) "
                "is read as its status. Where such a column is filled, a file of another format "
                "keeps only the number."
            )

    def _find_marks(self) -> dict[int, tuple[int, str]]:
        """Set the decimal mark. Returns cells such as 1.036 that could be read in two ways."""
        sep, (decimal, thousands) = self.dialect.sep, self._saved_marks
        batches = islice(self.batches(), 1 if sep == "," else None)
        self.decimal, ambiguous = find_decimal((batch.data for batch in batches), self.flags)
        if decimal and (ambiguous or decimal == self.decimal):  # unless this file shows otherwise
            self.decimal, self.flags.thousands, ambiguous = decimal, thousands, {}
        if self.decimal == sep:
            self.notes.append("Commas inside quoted numbers are decimal marks (--decimal).")
        return ambiguous

    def _quoting_na(self, batch: TextBatch) -> Iterator[str]:
        """The columns that have "NA" in quotes, in the first rows where any has."""
        for record in islice((record for record in batch.data if '"NA"' in record.raw), HEAD):
            spans = self.dialect.spans(record, len(self.names))
            cells = zip(self.names, record.cells, spans, strict=True)
            yield from (name for name, cell, (_, _, quoted) in cells if quoted and cell == "NA")

    def _beside(self, profiles: dict[str, ColumnProfile]) -> list[str]:
        """The unnamed columns past an empty one, which hold notes and are no part of the table."""
        unnamed = [name for name in self.names[self.layout.least :] if name in profiles]
        return list(dropwhile(lambda name: not profiles[name].is_empty, unnamed))

    def _with_empty_rows(self, table: pa.Table, start: int, added: Mapping[str, Any]) -> pa.Table:
        """Put the empty rows back, so that each row has the number that it had in the input."""
        at = np.array(self._empty_rows, int) - start
        if not len(at := at[((at > 0) | (at + start == 0)) & (at >= 0) & (at <= len(table))]):
            return table
        rows = np.insert(np.arange(len(table)), at, -1)
        table = table.take(pa.array(rows, mask=rows < 0))
        if DRAW in added:
            j = table.column_names.index(DRAW)
            table = table.set_column(j, DRAW, table[j].fill_null(added[DRAW][0]))
        return table

    def _exact_types(self, names: set[str]) -> dict[str, pa.DataType]:
        self._exact |= (kinds := {n: pa.int64() for n in names if n not in self._exact})
        for batch in self.batches() if kinds else ():
            for name in kinds:
                cells = _texts(self._cells(batch, name))
                self._exact[name] = exact_type(cells, self._exact[name], self.decimal)
        return {name: self._exact[name] for name in names}

    def _typed(self, name: str, cells: Cells) -> pa.Array:
        profile = self._profiles[name]
        if name in self._texts:
            return _booleans(cells.text) if profile.are_truths else cells.text
        return cells.with_limits_as_text() if profile.limits else profile.typed(cells.numbers)

    def _spellings(self, column: Column) -> tuple[Label, ...]:
        """A model's categories as this file writes them: True may be TRUE, and 1.0 may be 1."""
        words = self._profiles[str(column.name)].spellings
        seen = {fold(word): word for word in words}
        tidy = TextParser().read(list(map(str, column.categories))).text.fill_null("")
        spellings = tuple(
            text if isinstance(category, str) else seen.get(fold(text), text.removesuffix(".0"))
            for category, text in zip(column.categories, tidy.to_pylist(), strict=True)
        )
        self.notes += alike(column.name, chain(spellings, words))
        return spellings

    def _values(self, batch: TextBatch, columns: list[Column]) -> pa.Table:
        read, found = self._read(batch, [str(column.name) for column in columns]), {}
        for column, (name, cells) in zip(columns, read.items(), strict=True):
            numbers = cells.with_limits_as_text() if self._profiles[name].limits else cells.numbers
            found[name] = cells.text if column.categories else numbers
        return pa.table(found)


def number(fill: str) -> float:
    """The value of a fill that is spelt with either decimal mark."""
    return float(fill.replace(",", "."))


def _are_plain(profile: ColumnProfile) -> bool:
    """Whether a column of numbers loses nothing as floats."""
    return not (profile.limits or profile.huge or profile.lettered)


def _booleans(words: pa.Array) -> pa.Array:
    """True and false as booleans. Any other text marks a gap that was not filled."""
    found = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(words)), pa.array(["false", "true"]))
    return found.cast(pa.bool_())


def _texts(cells: list[str]) -> pa.Array:
    return pa.array([cell or None for cell in cells], pa.string())
