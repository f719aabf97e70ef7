"""Stata. ReadStat's writer loses storage types, notes and settings.

So fills that fit their cells are set in a copy of the file's bytes, and only a file that needs
wider or further columns is written anew.
"""

from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._tables.arrow import scatter
from ..filling import BatchFiller
from .labelled import Labelled

# NumPy's type for each storage type's code, up to Stata 12 and after it. Any other code is the
# width of a text. A strL (V8) refers to a text that is stored elsewhere in the file.
OLD_TYPES = {251: "i1", 252: "i2", 253: "i4", 254: "f4", 255: "f8"}
TYPES = {65530: "i1", 65529: "i2", 65528: "i4", 65527: "f4", 65526: "f8", 32768: "V8"}
MISSING_CODES = 27  # the largest integers of each type stand for ., and .a to .z


class Sections(NamedTuple):
    """The arrays are views of the file's bytes."""

    records: np.ndarray
    sorted_by: np.ndarray  # columns, numbered from 1, up to the first 0
    encoding: str
    has_notes: bool  # or settings such as svyset; Stata calls both "characteristics"


class StataFile(Labelled):
    suffixes, magic, program = (".dta",), rb"<stata_dta>|[qrs][\x01\x02]\x01", "Stata"
    longest_name, name_characters = 32, "letters, digits and _"
    longest_label, longest_value_label = 320, 32_000

    def labels(self, same_format: bool) -> dict[str, Any]:
        found = super().labels(same_format)
        if same_format:
            codes = {name: set(own) for name, own in self.about.missing_user_values.items()}
            for name, labels in self.about.variable_value_labels.items():
                codes.setdefault(name, set()).update(key for key in labels if isinstance(key, str))
            found["missing_user_values"] = {name: sorted(own) for name, own in codes.items() if own}
            self.notes.append("The Stata file is written anew, with numbers as long or double.")
        return found

    def uncopied(self) -> list[str]:
        lost = []
        if self._sections(bytearray(self.path.read_bytes())).has_notes:
            lost.append("notes and settings")
        if self.about.value_labels.keys() - self.about.variable_to_label.values():
            lost.append("value labels that no column uses")
        return lost

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        if filler.added or self.untyped:
            return super().rewrite(file, filler, suffix)
        changes = [
            (name, start + rows, fills)
            for _, filled, start in self.fills(self.parts, filler.names, filler)
            for name, rows, fills in filled.changes
        ]
        data = bytearray(self.path.read_bytes())
        records, sorted_by, encoding, _ = self._sections(data)
        for name, rows, fills in changes:
            if records[name].dtype.kind == "V":
                cells = self._shared_texts(name, records[name], rows, fills)
            elif (cells := _as_cells(fills, records[name].dtype, encoding)) is None:
                self.notes.append(f"Column {name!r} is widened, to hold its fills.")
            if cells is None:
                return self._write_anew(file, changes)
            records[name][rows] = cells
            if self.names.index(name) + 1 in sorted_by:  # gaps sort last, and their fills do not
                sorted_by[:] = 0
        file.write(data)

    def _shared_texts(
        self, name: str, column: np.ndarray, rows: np.ndarray, fills: pa.Array
    ) -> np.ndarray | None:
        """An empty strL cell may share the text of a cell above it, but not of one below."""
        first = pc.index_in(fills, self.table[name].combine_chunks()).fill_null(self.rows)
        valid = (first.to_numpy() < rows).all() and not any(column[rows].tobytes())
        return column[first.to_numpy()] if valid else None

    def _write_anew(self, file: BinaryIO, changes: list[tuple[str, np.ndarray, pa.Array]]) -> None:
        columns = {name: self.table[name] for name in self.names}
        for name, rows, fills in changes:
            columns[name] = scatter(columns[name], rows, fills)
        self.write(iter([pa.table(columns)]), file, ".dta", self)

    def _sections(self, data: bytearray) -> Sections:
        """The offsets are those of Stata's `help dta`."""
        width = len(self.names)
        if data.startswith(b"<stata_dta>"):  # from Stata 13 on, a map gives each section's place
            order, release = "<" if b"<byteorder>LSF" in data[:80] else ">", int(data[28:31])
            at = np.frombuffer(data, f"{order}u8", 14, data.index(b"</header><map>") + 14).tolist()
            codes = np.frombuffer(data, f"{order}u2", width, at[2] + len("<variable_types>"))
            kinds = [TYPES.get(code, f"S{code}") for code in codes]
            sort, start = at[4] + len("<sortlist>"), at[9] + len("<data>")
            has_notes = data.startswith(b"<characteristics><ch>", at[8])
        elif (release := data[0]) >= 113:
            order = "<" if data[1] == 2 else ">"
            kinds = [OLD_TYPES.get(code, f"S{code}") for code in data[109 : 109 + width]]
            sort, start = 109 + 34 * width, 111 + width * (162 if release == 113 else 199)
            has_notes = bool(data[start])
            while data[start]:  # each note states its length, and five zeros follow the last
                start += 5 + int(np.frombuffer(data, f"{order}u4", 1, start + 1)[0])
            start += 5
        else:
            raise ValueError(f"{self.label} is from before Stata 8; write it as CSV or Parquet")
        record = np.dtype([(n, order + kind) for n, kind in zip(self.names, kinds, strict=True)])
        return Sections(
            np.frombuffer(data, record, self.rows, start),
            np.frombuffer(data, f"{order}u{4 if release > 118 else 2}", width, sort),
            "utf-8" if release > 117 else "cp1252",
            has_notes,
        )


def _as_cells(fills: pa.Array, dtype: np.dtype[Any], encoding: str) -> np.ndarray | None:
    """The fills as a column of this type stores them, or None if it cannot."""
    values = fills.to_numpy(zero_copy_only=False)
    if dtype.kind == "S":
        cells = np.char.encode(values.astype(str), encoding, "ignore").astype(dtype)
        return cells if (np.char.decode(cells, encoding, "ignore") == values).all() else None
    if dtype.kind == "i":
        most = np.iinfo(dtype).max
        return values if -most <= values.min() and values.max() <= most - MISSING_CODES else None
    # The upper half of a float's range stands for missing values.
    return values if np.abs(values).max() <= np.finfo(dtype).max / 2 else None
