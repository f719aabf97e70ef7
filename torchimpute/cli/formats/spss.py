"""SPSS. ReadStat writes the file anew, and knows only part of its dictionary."""

import re
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..filling import BatchFiller, BatchFills
from ..source import Source
from .labelled import Labelled
from .typed import FilePart

# The dictionary's extension records that ReadStat does not write, by their subtype.
RECORDS = {5: "variable sets", 7: "response sets", 19: "response sets"}
RECORDS |= {17: "attributes", 18: "attributes"}
DEFAULT_ROLE = b"$@Role('0'\n)"  # an attribute that SPSS gives every variable
LONGEST_FILE_LABEL = 64


class SpssFile(Labelled):
    suffixes, magic, program = (".sav", ".zsav"), rb"\$FL[23]", "SPSS"
    longest_name, name_characters = 64, "letters, digits and ._@#$"
    longest_label, longest_value_label = 256, 120
    _output_declares_codes = True

    def check_conversion(self, kind: type[Source], filled: Collection[str]) -> None:
        super().check_conversion(kind, filled)
        self._output_declares_codes = kind is SpssFile

    def fills(
        self, parts: Sequence[FilePart], stored: list[str], filler: BatchFiller
    ) -> Iterator[tuple[pa.Table, BatchFills, int]]:
        """A fill on a declared code would be read as a gap, so it moves to the nearest reading."""
        numbers = {column.name for column in filler.columns if column.role == "number"}
        for table, filled, start in super().fills(parts, stored, filler):
            for i, (name, rows, fills) in enumerate(
                filled.changes if self._output_declares_codes else ()
            ):
                values = fills.to_pylist()
                if not (codes := self.declared(name, values)):
                    continue
                known = self.readings(name)
                if name not in numbers or name in self.censored or not known:
                    raise ValueError(
                        f"{self.label} declares {min(codes.values())} missing in column {name!r}, "
                        "where it would be a fill; remove that declaration, or use CSV or Parquet"
                    )
                nearest = {code: known[np.abs(np.subtract(known, code)).argmin()] for code in codes}
                filled.changes[i] = name, rows, pa.array([nearest.get(v, v) for v in values])
            yield table, filled, start

    @classmethod
    def settings(cls, names: Collection[str], suffix: str) -> dict[str, Any]:
        first: dict[str, str] = {}
        for name in names:
            if (other := first.setdefault(name.lower(), name)) != name:
                raise ValueError(
                    f"SPSS takes {other!r} and {name!r} for one name; rename one, or use CSV or "
                    "Parquet"
                )
        return {"compress" if suffix == ".zsav" else "row_compress": True}

    def labels(self, same_format: bool) -> dict[str, Any]:
        found = super().labels(same_format)
        if same_format:
            own = ("missing_ranges", "variable_display_width", "variable_measure")
            found |= {key: getattr(self.about, key) for key in own}
            found["note"] = self.about.notes or None
        return found

    def uncopied(self) -> list[str]:
        data = self.path.read_bytes()
        order, lost = "<" if data[64] else ">", ["weight"] * any(data[76:80])
        for subtype, what in RECORDS.items():
            for head in re.finditer(re.escape(struct.pack(f"{order}3i", 7, subtype, 1)), data):
                (size,) = struct.unpack_from(f"{order}i", data, head.end())
                text = data[head.end() + 4 :][:size].replace(DEFAULT_ROLE, b"")
                if re.search(rb"[=(]", text):
                    lost.append(what)
        if len((self.about.file_label or "").encode()) > LONGEST_FILE_LABEL:  # once it is UTF-8
            lost.append("file label's end")
        return list(dict.fromkeys(lost))
