"""Excel. A sheet is read like a text file, and only its filled cells are written anew.

openpyxl reads it. Saving through it would drop the results of formulas, shapes and the last digit
of numbers, so the fills are set in the sheet's XML, and the rest of the workbook is copied.
"""

import datetime
import io
import math
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ..._extras import require
from ..._tables.columns import Column, listing
from ..filling import BatchFiller
from ..source import Source, decoding
from . import sheet_xml
from .compression import limit_expansion, scratch_failures
from .delimited import TextBatch, TextFile, number
from .formulas import Area, Cell, Formulas
from .layout import HEAD, head_of
from .records import Record
from .sheet_xml import LONGEST_TEXT, MOST_COLUMNS, MOST_ROWS
from .values import simple_values

KIND = "an Excel workbook"
MOST_CELLS = 50_000_000
MERGED = re.compile(r'<(?:\w+:)?mergeCell\b[^>]*?\bref="(\w+:\w+)"')


class Workbook(TextFile):
    suffixes, magic = (".xlsx", ".xlsm"), rb"PK\x03\x04"

    def head(self) -> list[Record]:
        require("openpyxl", "excel")
        with decoding(KIND), zipfile.ZipFile(self.path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limit_expansion(self.path.stat().st_size, size, "save the sheet as CSV")
        with self._book(data_only=True) as book:
            sheet = self._choose(book.worksheets)
            self._title, self._members = sheet.title, {s.title: s._worksheet_path for s in book}
            with decoding(KIND):
                self._rows = _rows_of(sheet)
                self._xml = book._archive.read(sheet._worksheet_path).decode()
        with self._book(data_only=False) as book, decoding(KIND):
            self._formulas = Formulas(book)
        self.decimal = self.flags.decimal or "."
        # Cells, as (line, column): those that are never filled, and formulas that use a gap.
        self._fixed = {(i, j) for sheet, i, j in self._formulas.inputs if sheet == self._title}
        self._unknown = set[tuple[int, int]]()
        rows = enumerate(self._rows, 1)
        taken = [(i, j) for i, row in rows for j, cell in enumerate(row) if cell is not None]
        height = max((line for line, _ in taken), default=0)  # empty rows may have a style
        self._width = max((j + 1 for _, j in chain(taken, self._fixed)), default=0)
        if height * self._width > MOST_CELLS:
            raise ValueError(f"the sheet spans over {MOST_CELLS:,} cells; clear those far out")
        self._rows = [
            row[: self._width] + [None] * (self._width - len(row)) for row in self._rows[:height]
        ]
        self.totals = set() if 0 in self.flags.ignore_lines else set(self._totals())
        self._read_merged()
        return head_of(self.records(self.flags.skip or 0))

    def records(self, skip: int) -> Iterator[Record]:
        for line, row in enumerate(self._rows, 1):
            hidden = line <= skip or line in self.flags.ignore_lines
            yield Record(line, "", [] if hidden else list(map(self._text, row)))

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        alone = super().survey(names, categorical)
        self._find_unknown([name for name in names if name not in alone])
        return alone

    def match(self, columns: list[Column]) -> list[Column]:
        columns = super().match(columns)
        self._find_unknown([str(column.name) for column in columns])
        return columns

    def kept(self, batch: TextBatch, names: list[str]) -> np.ndarray | None:
        """Formulas and merged cells, and rows that hold nothing else."""
        fixed = np.array(
            [[(r.line, j) in self._fixed for j in range(len(r.cells))] for r in batch.data]
        )
        entered = np.array([list(map(bool, row.cells)) for row in batch.data]) & ~fixed
        return fixed[:, [self.positions[name] for name in names]] | ~entered.any(1, keepdims=True)

    def filled(self, filler: BatchFiller) -> Iterator[pa.Table]:
        places = {j for _, j in self._unknown}
        if names := [name for name, j in self.positions.items() if j in places]:
            self.notes.append(
                f"Formulas that depend on a gap are left empty, in {listing(names)}; to have them "
                "calculated, write a workbook and open it in Excel."
            )
        return super().filled(filler)

    def stored(self, names: list[str]) -> dict[str, pa.Array]:
        lines, found = [record.line for batch in self.batches() for record in batch.data], {}
        for name in names:
            j = self.positions[name]
            values = [None if (i, j) in self._unknown else self._rows[i - 1][j] for i in lines]
            kinds = set(map(type, values)) - {type(None)}
            if len(kinds) == 1 or kinds == {int, float}:
                found[name] = pa.array(values, pa.float64() if float in kinds else None)
        return found

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        width = len(self.names)
        edits = defaultdict[int, dict[int, Any]](dict)  # by line and column
        if filler.added and self.layout.header:
            edits[self.layout.header] = dict(enumerate(filler.added, width))
        # A category is written as the column stores it elsewhere: as text, a truth or a number.
        stored = {c.name: self._by_text(str(c.name)) for c in filler.columns if c.categories}
        for batch in self.batches():
            changes, added = self.fill(batch, filler)
            for name, (rows, fills) in changes.items():
                for row, fill in zip(rows, fills, strict=True):
                    value = stored[name].get(fill, fill) if name in stored else number(fill)
                    edits[batch.data[row].line][self.positions[name]] = value
            for j, column in enumerate(added.values(), width):
                for record, value in zip(batch.data, column.tolist(), strict=True):
                    edits[record.line][j] = value
        file.write(self._copy(edits, wider=bool(filler.added)))

    @staticmethod
    def write(tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: Source) -> None:
        openpyxl, table = require("openpyxl", "excel"), pa.concat_tables(tables)
        if origin.rows * (origin.flags.draws or 1) >= MOST_ROWS or table.num_columns > MOST_COLUMNS:
            raise ValueError(f"a sheet holds {MOST_ROWS:,} rows of {MOST_COLUMNS:,} cells; use CSV")
        if suffix == ".xlsm":
            raise ValueError("a new workbook has no macros; name it .xlsx")
        columns = [simple_values(name, table[name]) for name in table.column_names]
        for text in (v for v in chain(table.column_names, *columns) if isinstance(v, str)):
            if len(sheet_xml.escaped(text)) > LONGEST_TEXT:
                raise ValueError(f"a cell cannot hold all of {text[:40]!r}...; use CSV or Parquet")
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()

        def cell(value: Any) -> Any:
            if isinstance(value, datetime.date) and value.year < 1900:  # before Excel's calendar
                value = str(value)
            if isinstance(value, str):
                value = sheet_xml.escaped(value)
            exact = type(value) is float  # openpyxl would keep 16 of its 17 digits
            made = openpyxl.cell.WriteOnlyCell(sheet, repr(value) if exact else value)
            if isinstance(made.value, str):  # so that =1+1 is no formula
                made.data_type = "n" if exact and math.isfinite(value) else "s"
            return made

        with scratch_failures(origin.flags.output):  # openpyxl keeps the rows there
            try:
                for row in chain([table.column_names] * origin.named, zip(*columns, strict=True)):
                    sheet.append(list(map(cell, row)))
                sheet.close()
            finally:  # after a failure, openpyxl's open writers would fail again when collected
                for writer in filter(None, (sheet._rows, sheet._writer)):
                    with suppress(OSError):
                        writer.close()
        book.save(archive := io.BytesIO())  # an archive needs to seek, which a stream cannot
        file.write(archive.getbuffer())

    @contextmanager
    def _book(self, data_only: bool) -> Iterator[Any]:
        """Opened for the results of its formulas, or else for the formulas."""
        openpyxl = require("openpyxl", "excel")
        # openpyxl warns of what it would lose in saving.
        with self.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            with decoding(KIND):
                book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            yield book

    def _depending_on(self, places: Iterable[tuple[int, int]]) -> set[Cell]:
        return self._formulas.depending_on(Cell(self._title, *place) for place in places)

    def _find_unknown(self, names: list[str]) -> None:
        """Find the formulas that use a gap. Excel took it for 0, so their results are wrong."""
        gaps = set[tuple[int, int]]()
        for batch in self.batches() if self._fixed else ():
            for name, cells in self._read(batch, names).items():
                rows = np.flatnonzero(cells.text.is_null())
                gaps.update((batch.data[row].line, self.positions[name]) for row in rows)
        found = self._depending_on(gaps - self._fixed) if gaps else ()
        self._unknown = {(line, j) for sheet, line, j in found if sheet == self._title}

    def _cells(self, batch: TextBatch, name: str) -> list[str]:
        j = self.positions[name]
        return ["" if (row.line, j) in self._unknown else row.cells[j] for row in batch.data]

    def _copy(self, edits: dict[int, dict[int, Any]], wider: bool) -> bytes:
        """The workbook with these `edits`, by line and column, and with no outdated result."""
        outdated = defaultdict[str, defaultdict[int, set[int]]](lambda: defaultdict(set))
        for cell in self._depending_on((line, j) for line in edits for j in edits[line]):
            outdated[self._members[cell.sheet]][cell.line].add(cell.column)
        if outdated:
            self.notes.append("Formulas that use a fill have no result until Excel opens the file.")
        archive = io.BytesIO()
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(archive, "w") as copy:
            for member in old.infolist():
                with decoding(KIND):
                    name, data = member.filename, old.read(member)
                if name == self._members[self._title]:
                    xml = sheet_xml.edited(self._xml, edits, outdated[name], self.layout.header)
                    if wider:  # a sheet need not state its size
                        xml = re.sub(r"<(\w+:)?dimension [^>]*/>", "", xml)
                    data = xml.encode()
                elif name in outdated:
                    data = sheet_xml.edited(data.decode(), {}, outdated[name], None).encode()
                elif name.endswith("workbook.xml") and self._formulas.inputs:
                    data = sheet_xml.recalculating(data.decode()).encode()
                copy.writestr(member, data)
        return archive.getvalue()

    def _choose(self, sheets: list[Any]) -> Any:
        titles, wanted = [sheet.title for sheet in sheets], self.flags.sheet
        if wanted is None and sheets:
            wanted = max(sheets, key=lambda s: (s.sheet_state == "visible", _has_table(s))).title
            if len(sheets) > 1:
                self.notes.append(f"Of {len(sheets)} sheets, only {wanted!r} is read (--sheet).")
        if wanted not in titles:
            raise ValueError(f"--sheet names {wanted!r}, but the sheets are {titles}")
        self.label += f" (its sheet {wanted!r})" * (len(sheets) > 1)
        return sheets[titles.index(wanted)]

    def _text(self, value: Any) -> str:
        text = "" if value is None else str(value)
        return text.replace(".", self.decimal) if isinstance(value, float) else text

    def _by_text(self, name: str) -> dict[str, Any]:
        values = (row[self.positions[name]] for row in self._rows)
        return {self._text(value).strip(): value for value in values}

    def _totals(self) -> Iterator[int]:
        """The lines with a formula over a column above them, and no number that was typed in."""
        for (sheet, line, _), areas in self._formulas.inputs.items():
            spans = [a.lines for a in areas if a.sheet == sheet and len(a.columns) == 1]
            if sheet == self._title and any(len(span) > 1 and span[-1] < line for span in spans):
                cells = enumerate(self._rows[line - 1] if line <= len(self._rows) else ())
                if all((line, j) in self._fixed for j, cell in cells if type(cell) in (int, float)):
                    yield line

    def _read_merged(self) -> None:
        """Merged cells are never filled, and their value stands in each of their rows."""
        for address in MERGED.findall(self._xml):
            _, lines, columns = Area.at(self._title, address)
            columns = range(columns.start, min(columns.stop, self._width))
            for line in range(lines.start, min(lines.stop, len(self._rows) + 1)) if columns else ():
                self._fixed.update((line, j) for j in columns)
                self._rows[line - 1][columns.start] = self._rows[lines.start - 1][columns.start]


def _rows_of(sheet: Any) -> list[list[Any]]:
    """The values, with their text as Excel shows it."""
    openpyxl, archive = require("openpyxl", "excel"), sheet.parent._archive
    # openpyxl drops the escape of a literal _x0041_ from shared text, so that is read again.
    for name in (name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")):
        texts = openpyxl.xml.functions.fromstring(archive.read(name)).iterfind("{*}si")
        sheet._shared_strings = [openpyxl.cell.text.Text.from_tree(t).content for t in texts]
    sheet.reset_dimensions()
    return [
        [sheet_xml.unescaped(v) if isinstance(v, str) and "_x" in v else v for v in row]
        for row in sheet.values
    ]


def _has_table(sheet: Any) -> bool:
    """Unlike a cover sheet, it has a few rows with several cells."""
    with decoding(KIND):
        sheet.reset_dimensions()  # some programs state them wrongly
        return sum(len(row) - row.count(None) > 1 for row in islice(sheet.values, HEAD)) > 2
