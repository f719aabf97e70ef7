"""What Stata, SPSS and SAS share: ReadStat, labels, and declared codes for missing values."""

import datetime
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ..._extras import require
from ..._tables.columns import DATES, listing
from ..source import Source, decoding
from .compression import scratch_failures
from .typed import Typed
from .values import simple_values, without_durations

TYPES = {"float": "float32"}  # where ReadStat's name for a type is not Arrow's
# Display formats: the usual ones of numbers and text, and dates that ReadStat does not know.
UNDATED = re.compile(r"[AF]\d|%-?[\d.]+[efgs]|\$|BEST|$")
DAY = re.compile(r"%-?t?d|(QYR|MOYR|WKYR)\d")
MOMENT = re.compile(r"%-?t[cC]")
STATA_TIME = re.compile(r"%-?t")  # also weeks, months and quarters, which stay counts from 1960


class Labelled(Typed):
    """Read whole, by ReadStat. In `table`, a cell with a declared code is null."""

    program: str
    name_characters: str
    longest_name: int
    longest_label: int  # in bytes, of a column
    longest_value_label: int

    def load(self, **keywords: Any) -> tuple[dict[str, list[Any]], Any]:
        read = getattr(require("pyreadstat", "stats"), reader := self.reader())
        if reader == "read_xport":
            keywords.pop("user_missing", None)
        with decoding(f"a {self.program} file"):
            return read(self.path, output_format="dict", **keywords)

    def reader(self) -> str:
        return f"read_{self.suffixes[0][1:]}"

    def open(self) -> None:
        self.cells, self.about = self.load(user_missing=True, disable_datetime_conversion=True)
        self.codes: dict[str, np.ndarray] = {}  # each cell's declared code, or ""
        self.set_table(pa.table({name: self._column(name) for name in self.cells} | self._times()))
        self.nominal = [name for name in self.about.variable_value_labels if self._is_coded(name)]
        self.ordinal = [n for n in self.nominal if self.about.variable_measure[n] == "ordinal"]

    def survey(self, names: list[str], categorical: Collection[str]) -> dict[str, str]:
        periods = [n for n in names if STATA_TIME.match(self._format(n)) and n not in categorical]
        return super().survey(names, categorical) | dict.fromkeys(periods, DATES)

    def with_gaps(self, name: str, column: pa.ChunkedArray, start: int) -> pa.ChunkedArray:
        if name in self.codes:
            codes = self.codes[name][start : start + len(column)]
            self.marked[name].update(filter(None, codes.tolist()))
        return super().with_gaps(name, column, start)

    def kept(self, names: list[str], start: int, count: int) -> np.ndarray | None:
        if not self.flags.no_default_na:
            return None
        return np.column_stack([self._kept(name)[start : start + count] for name in names])

    def check_conversion(self, kind: type[Source], filled: Collection[str]) -> None:
        if kind is type(self):
            return
        if not issubclass(kind, Labelled):
            self.notes.append("The output has values and codes, but that format has no labels.")
        coded, spared = [n for n, own in self.codes.items() if any(own)], self.flags.no_default_na
        if left := [n for n in coded if n not in filled or (spared and self._kept(n).any())]:
            self.notes.append(f"Unfilled missing codes are plain gaps now, in {listing(left)}.")

    def declared(self, name: str, cells: list[Any]) -> dict[Any, str]:
        """Those of the cells that lie in SPSS's missing ranges, each with its spelling."""
        ranges = self.about.missing_ranges.get(name)
        known = set(cells) - {None} if ranges else ()
        coded = (cell for cell in known if any(own["lo"] <= cell <= own["hi"] for own in ranges))
        return {cell: str(cell).removesuffix(".0") for cell in coded}

    def readings(self, name: str) -> list[Any]:
        """A column's distinct values, without gaps, markers and codes."""
        return self.with_gaps(name, self.table[name], 0).drop_null().unique().to_pylist()

    def _kept(self, name: str) -> np.ndarray:
        """The cells with a declared code that --na does not name."""
        return ~np.isin(self.codes.get(name, np.full(self.rows, "")), ["", *self.markers[name]])

    def _format(self, name: str) -> str:
        return self.about.original_variable_types[name] or ""

    def _column(self, name: str) -> pa.Array:
        kind, cells = self.about.readstat_variable_types[name], self.cells[name]
        codes = {letter: f".{letter}" for letter in self.about.missing_user_values.get(name, ())}
        codes |= self.declared(name, cells)
        if codes:
            self.codes[name] = np.array([codes.get(cell, "") for cell in cells])
        # These formats have no other gap in text than the empty one.
        cells = [None if cell in codes or cell == "" else cell for cell in cells]
        return pa.array(cells).cast(TYPES.get(kind, kind))

    def _times(self) -> dict[str, pa.Array]:
        """The columns that ReadStat reads as dates or times, in a second pass without the codes."""
        names = [name for name in self.cells if not UNDATED.match(self._format(name))]
        formats, found = set(map(self._format, names)), {}
        extra = {
            "extra_date_formats": list(filter(DAY.match, formats)),
            "extra_datetime_formats": list(filter(MOMENT.match, formats)),
        }
        for name, cells in self.load(usecols=names, **extra)[0].items() if names else ():
            times = pa.array(cells, from_pandas=True)
            if pa.types.is_time(times.type) and self.program != "Stata":  # which has no durations
                seconds = self._column(name).to_pylist()
                if any(not 0 <= own < 86_400 for own in seconds if own is not None):
                    spans = (
                        own if own is None else datetime.timedelta(seconds=own) for own in seconds
                    )
                    times = pa.array(spans)  # durations, since a time of day ends at 24 hours
            if pa.types.is_temporal(times.type):
                found[name] = times
        return found

    def _is_coded(self, name: str) -> bool:
        """Whether every value has a label, as in a category."""
        if pa.types.is_string(self.table[name].type):
            return False
        values = self.readings(name)
        return len(values) > 1 and self.about.variable_value_labels[name].keys() >= set(values)

    @classmethod
    def write(cls, tables: Iterator[pa.Table], file: BinaryIO, suffix: str, origin: Source) -> None:
        pandas, table = require("pandas", "stats"), pa.concat_tables(tables)
        columns = {n: simple_values(n, without_durations(table[n])) for n in table.column_names}
        own = origin if isinstance(origin, cls) else None
        if own:
            own._report_uncopied()
            columns |= own._as_stored(table, columns) if len(table) else {}
        keywords = origin.labels(own is not None) if isinstance(origin, Labelled) else {}
        cls._check_labels(keywords)
        series = {n: _series(pandas, cells, table[n].type) for n, cells in columns.items()}
        keywords |= cls.settings(series, suffix)
        with scratch_failures(origin.flags.output):
            data = cls._bytes_of(pandas.DataFrame(series), keywords)
        file.write(data)

    @classmethod
    def settings(cls, names: Collection[str], suffix: str) -> dict[str, Any]:
        """The writer's further keywords, for a file with these columns."""
        return {}

    def uncopied(self) -> list[str]:
        """What this file holds that would be missing from one written anew."""
        return []

    def labels(self, same_format: bool) -> dict[str, Any]:
        """What a writer takes of this file's metadata."""
        about = self.about
        found = {
            "file_label": about.file_label or "",
            "column_labels": about.column_names_to_labels,
        }
        labels = about.variable_value_labels
        if same_format:
            formats = {name: own for name, own in about.original_variable_types.items() if own}
            return found | {"variable_value_labels": labels, "variable_format": formats}
        whole = {  # Stata labels only whole numbers
            name: {int(k): text for k, text in own.items() if not isinstance(k, str) and k % 1 == 0}
            for name, own in labels.items()
        }
        return found | {"variable_value_labels": {name: own for name, own in whole.items() if own}}

    def _report_uncopied(self) -> None:
        if not (lost := ", ".join(self.uncopied())):
            return
        if self.in_place:
            raise ValueError(
                f"writing {self.label} would destroy what cannot be copied ({lost}); name another "
                "output"
            )
        self.notes.append(f"Not copied, and so only in the input: {lost}.")

    def _as_stored(self, table: pa.Table, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Dates and unfilled codes go back as the numbers and letters that they were."""
        found = {}
        for name, stored in self.cells.items():
            dated = pa.types.is_temporal(table[name].type)
            pairs = zip(stored * (len(table) // self.rows), columns[name], strict=True)
            found[name] = [old if dated or new is None else new for old, new in pairs]
            if width := re.fullmatch(r"A(\d+)", self._format(name)):
                # ReadStat makes a column as wide as its longest text, so one is padded.
                first = (found[name][0] or "").encode()
                found[name][0] = first.ljust(int(width[1])).decode()
        return found

    @classmethod
    def _check_labels(cls, keywords: dict[str, Any]) -> None:
        """ReadStat would cut them, so that two answers could get one label."""
        labels = [
            (n, text, cls.longest_label) for n, text in keywords.get("column_labels", {}).items()
        ]
        for name, own in keywords.get("variable_value_labels", {}).items():
            labels += [(name, text, cls.longest_value_label) for text in own.values()]
        for name, text, most in labels:
            if text and len(text.encode()) > most:
                raise ValueError(
                    f"the label {text[:40]!r}... of column {name!r} is longer than the {most} "
                    f"bytes that {cls.program} allows; shorten it, or use CSV or Parquet"
                )

    @classmethod
    def _bytes_of(cls, frame: Any, keywords: dict[str, Any]) -> bytes:
        readstat, suffix = require("pyreadstat", "stats"), cls.suffixes[0][1:]
        with TemporaryDirectory(prefix="torchimpute-") as folder:
            path = Path(folder, "output")  # ReadStat writes only to a path

            def failure(frame: Any, **keywords: Any) -> str:
                """ReadStat can miss a failed write, so the file is read back."""
                try:
                    getattr(readstat, f"write_{suffix}")(frame, path, **keywords)
                    read = getattr(readstat, f"read_{suffix}")
                    read(path, usecols=[frame.columns[0]], disable_datetime_conversion=True)
                except (readstat.ReadstatError, readstat.PyreadstatError) as error:
                    return str(error)
                finally:
                    _check_room(path)
                return ""

            if not (cause := failure(frame, **keywords)):
                return path.read_bytes()
            if odd := next((n for n in frame if failure(type(frame)({n: [0.0]}))), None):
                cause = (
                    f"{cls.program} allows no column name {odd!r}, but only up to "
                    f"{cls.longest_name} {cls.name_characters} that are no reserved word"
                )
        raise ValueError(f"{cause}; change that, or use CSV or Parquet")


def _check_room(path: Path) -> None:
    """Raise the system's own error if the file cannot grow. ReadStat reports no cause."""
    with path.open("ab") as file:
        size = file.tell()
        file.write(bytes(2**16))
        file.truncate(size)


def _series(pandas: Any, cells: list[Any], kind: pa.DataType) -> Any:
    """A column as ReadStat's writer needs it."""
    if "string" in str(kind):
        cells = [cell or "" for cell in cells]  # None would fail in a strL
    elif any(type(cell) is int and abs(cell) > 2**30 for cell in cells):
        cells = [float(c) if type(c) is int else c for c in cells]  # its integers have 32 bits
    return pandas.Series(cells, dtype=float if all(cell is None for cell in cells) else object)
