"""Delimited text as records that remember their spelling, so that single cells can be replaced."""

import csv
from collections.abc import Container, Iterable, Iterator, Mapping
from copy import copy
from itertools import chain, tee
from pathlib import Path
from typing import Any, NamedTuple

BOM = "\ufeff"
LONGEST_CELL = 2**24  # characters; an unclosed quote is found before it fills the memory


class Record(NamedTuple):
    line: int  # where it starts, from 1
    raw: str  # as it stands in the file, with its line end
    cells: list[str]  # none for a blank or ignored line


class Dialect(NamedTuple):
    encoding: str
    sep: str
    quote: str  # empty where quotes are ordinary characters

    def read(
        self, path: Path, skip: int = 0, ignored: Container[int] = (), strict: bool = True
    ) -> Iterator[Record]:
        """Every record of the file. Their `raw` texts, joined, are the file."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            with path.open(encoding=self.encoding, newline="") as file:
                (texts,), hidden_until = tee(file, 1), skip
                for number, text in enumerate(texts, 1):
                    bare = text.removeprefix(BOM) if number == 1 else text
                    if not taken and number > hidden_until and number in ignored:
                        hidden_until = (
                            number - 1 + self._lines_of_record(chain([bare], copy(texts)))
                        )
                    taken.append(text)
                    yield "" if number <= hidden_until else bare

        csv.field_size_limit(LONGEST_CELL)
        reader = self._reader(lines(), strict)
        line = 1
        try:
            for cells in reader:
                yield Record(line, "".join(taken), cells)
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            raise ValueError(
                f"line {line} has a quote that is not closed at the end of its cell ({error}); "
                "mend it, or pass --quote '' if quotes are ordinary characters in this file"
            ) from None
        except UnicodeError:
            raise ValueError(
                f"the text is not {self.encoding}; name its encoding with --encoding, such as "
                "cp1252 or utf-16 for a file from Windows"
            ) from None

    def edit(self, record: Record, changes: Mapping[int, str], width: int, more: list[str]) -> str:
        """The record's text with `changes` to its cells, and `more` cells after `width` of them."""
        raw, pieces, copied = record.raw, [], 0
        spans = self.spans(record, width if more else max(changes) + 1)
        for j in sorted(changes):
            start, end, quoted = spans[j]
            pieces += [raw[copied:start], self._spell(changes[j], quoted)]
            copied = end
        end = spans[-1][1]
        added = [""] * (width - len(record.cells)) + more if more else []
        pieces += [raw[copied:end], *(self.sep + self._spell(cell, False) for cell in added)]
        return "".join(pieces) + raw[end:]

    def spans(self, record: Record, count: int) -> list[tuple[int, int, bool]]:
        """Where the first cells start and end in the record's text, and whether they are quoted."""
        raw, spans = record.raw, []
        end = (record.line == 1 and raw.startswith(BOM)) - 1
        for cell in record.cells[:count]:
            start = end + 1
            while raw.startswith(" ", start):
                start += 1
            quoted = bool(self.quote) and raw.startswith(self.quote, start)
            end = start + len(cell) + (cell.count(self.quote) + 2 if quoted else 0)
            spans.append((start, end, quoted))
        return spans

    def _reader(self, lines: Iterable[str], strict: bool) -> Any:
        return csv.reader(
            lines,
            delimiter=self.sep,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )

    def _lines_of_record(self, lines: Iterable[str]) -> int:
        """Quoted line breaks belong to the first record, but a stray quote ends with its line."""
        reader = self._reader(lines, strict=True)
        try:
            next(reader)
        except csv.Error:
            return 1
        return reader.line_num

    def _spell(self, cell: str, quoted: bool) -> str:
        if not quoted and not any(mark in cell for mark in self.sep + self.quote + "\r\n"):
            return cell
        if not self.quote:
            raise ValueError(f"{cell!r} cannot be written without quotes; leave out --quote ''")
        return self.quote + cell.replace(self.quote, 2 * self.quote) + self.quote
