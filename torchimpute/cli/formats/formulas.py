"""Which formulas of a workbook depend on given cells, directly or through other formulas."""

import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from ..._extras import require
from .sheet_xml import MOST_COLUMNS, MOST_ROWS

FORMULA = re.compile(rb"<(\w+:)?f\b")
COMPUTED_RANGE = re.compile(r"(?i)\b(INDIRECT|OFFSET)\(|:")  # the colon is that of A1:INDEX(...)


class Cell(NamedTuple):
    sheet: str
    line: int  # from 1
    column: int  # from 0


class Area(NamedTuple):
    sheet: str | None  # None for any sheet
    lines: range
    columns: range

    @classmethod
    def at(cls, sheet: str, address: str) -> "Area":
        """From an address such as B2:C9, B:C or 2:9."""
        left, top, right, bottom = require("openpyxl.utils", "excel").range_boundaries(address)
        lines = range(top or 1, (bottom or MOST_ROWS) + 1)
        return cls(sheet, lines, range((left or 1) - 1, right or MOST_COLUMNS))


ANYWHERE = Area(None, range(1, MOST_ROWS + 1), range(MOST_COLUMNS))


class Formulas:
    """A reference that cannot be resolved without calculating may read any cell."""

    def __init__(self, book: Any) -> None:
        """`book` is opened for its formulas, rather than their results."""
        self._book, self._tables = book, dict(_tables(book))
        self.inputs: dict[Cell, list[Area]] = {}
        for sheet in book.worksheets:
            if not FORMULA.search(book._archive.read(sheet._worksheet_path)):
                continue  # this is much quicker than reading its cells
            sheet.reset_dimensions()
            for cell in (cell for row in sheet.rows for cell in row if cell.data_type == "f"):
                formula = getattr(cell.value, "text", cell.value)
                inputs = self._areas(formula, sheet, cell.row)
                results = Area.at(sheet.title, getattr(cell.value, "ref", cell.coordinate))
                for line, j in product(results.lines, results.columns):  # an array has several
                    self.inputs[Cell(sheet.title, line, j)] = inputs

    def depending_on(self, cells: Iterable[Cell]) -> set[Cell]:
        changed = defaultdict[tuple[str, int], list[int]](list)  # sorted lines, by column
        for cell in sorted(cells):
            changed[cell.sheet, cell.column].append(cell.line)

        def has_changed(area: Area) -> bool:
            return any(
                bisect_left(lines, area.lines.start) < bisect_left(lines, area.lines.stop)
                for (sheet, j), lines in changed.items()
                if j in area.columns and area.sheet in (None, sheet)
            )

        found, rest = set[Cell](), list(self.inputs)
        while True:
            for cell in rest:
                if any(map(has_changed, self.inputs[cell])):
                    found.add(cell)
                    insort(changed[cell.sheet, cell.column], cell.line)
            if found.isdisjoint(rest):
                return found
            # Alternate the direction, since a chain of formulas may run up the sheet.
            rest = [cell for cell in reversed(rest) if cell not in found]

    def _areas(self, formula: Any, sheet: Any, line: int) -> list[Area]:
        tokenizer, areas = require("openpyxl.formula.tokenizer", "excel"), []
        if not isinstance(formula, str):  # a what-if table
            return [ANYWHERE]
        try:
            for token in tokenizer.Tokenizer(formula).items:
                if token.type == "FUNC" and COMPUTED_RANGE.search(token.value):
                    return [ANYWHERE]
                if token.subtype == "RANGE":
                    areas += self._resolve(token.value, sheet, line)
        except (IndexError, KeyError, RecursionError, ValueError, tokenizer.TokenizerError):
            return [ANYWHERE]
        return areas

    def _resolve(self, reference: str, sheet: Any, line: int) -> list[Area]:
        if re.match(r"'?\[\d+\]|_xlpm\.", reference):  # another workbook, or a variable of LET
            return []
        if (name := reference.partition("[")[0]) in self._tables:
            area, headers = self._tables[name]
            named = [j for j in area.columns if f"[{headers[j]}]" in reference] or area.columns
            lines = range(line, line + 1) if "[#This Row]" in reference else area.lines
            return [Area(area.sheet, lines, range(min(named), max(named) + 1))]
        title, _, address = reference.rpartition("!")
        sheet = self._book[title.strip("'").replace("''", "'")] if title else sheet
        if defined := sheet.defined_names.get(address) or self._book.defined_names.get(address):
            relative = re.search(r"![A-Z]|!\$[A-Z]+\d", defined.value)  # to the cell that uses it
            return [ANYWHERE] if relative else self._areas(f"={defined.value}", sheet, line)
        return [Area.at(sheet.title, address)]


def _tables(book: Any) -> Iterator[tuple[str, tuple[Area, dict[int, str]]]]:
    """Each of Excel's tables by name, with its headers. openpyxl's fast reader skips them."""
    openpyxl, archive = require("openpyxl", "excel"), book._archive
    links, kind = openpyxl.packaging.relationship, openpyxl.worksheet.table.Table
    for sheet in book.worksheets:
        if (member := links.get_rels_path(sheet._worksheet_path)) in archive.namelist():
            for link in links.get_dependents(archive, member).find(kind._rel_type):
                table = kind.from_tree(openpyxl.xml.functions.fromstring(archive.read(link.target)))
                area = Area.at(sheet.title, table.ref)
                headers = dict(enumerate(table.column_names, area.columns.start))
                yield table.displayName, (area, headers)
