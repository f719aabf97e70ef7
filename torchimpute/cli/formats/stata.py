"""Stata. Fills go into a copy of the file's bytes, since writers lose types, notes and settings."""

from typing import Any, BinaryIO

import numpy as np

from ..filling import BatchFiller
from ..source import decoding
from . import dta
from .labelled import Labelled

OLDEST = 113  # the release of the format that came with Stata 8


class StataFile(Labelled):
    suffixes, magic, program = (".dta",), rb"<stata_dta>|[qrs][\x01\x02]\x01", "Stata"
    longest_name, name_characters = 32, "letters, digits and _"
    longest_label, longest_value_label = 320, 32_000

    def labels(self, same_format: bool) -> dict[str, Any]:
        found = super().labels(same_format)
        if same_format:
            codes = {name: list(own) for name, own in self.about.missing_user_values.items()}
            for name, own in self.about.variable_value_labels.items():
                codes[name] = sorted(
                    {*codes.get(name, ()), *(k for k in own if isinstance(k, str))}
                )
            found["missing_user_values"] = {name: own for name, own in codes.items() if own}
        return found

    def uncopied(self) -> list[str]:
        old, about = self._bytes(), self.about
        lost = ["notes and settings"] * (not old.is_current and bool(old["characteristics"]))
        unused = about.value_labels.keys() - about.variable_to_label.values()
        return lost + ["value labels that no column uses"] * bool(unused)

    def completed(self, written: bytes) -> bytes:
        """With the notes, and the settings such as svyset, that ReadStat leaves out."""
        old, new = self._bytes(), dta.Dta(written)
        self.notes.append("A Stata file with new columns stores its numbers as long or double.")
        if not old.is_current:
            return written
        return new.replace({"characteristics": old["characteristics"]})

    def rewrite(self, file: BinaryIO, filler: BatchFiller, suffix: str) -> None:
        if filler.added:
            return super().rewrite(file, filler, suffix)
        old, long_texts, changed = self._bytes(), dict[tuple[int, int], str](), set[int]()
        with decoding("a Stata file"):
            columns, sections = old.columns(), dict[str, bytes]()
        stored = columns.copy()
        for _, filled, start in self.fills(self.parts, filler.names, filler):
            for name, rows, fills in filled.changes:
                changed.add(j := self.names.index(name))
                if columns[j].dtype == dta.LONG_TEXT:
                    places = ((row, j) for row in (start + rows).tolist())
                    long_texts.update(zip(places, fills.to_pylist(), strict=True))
                    continue
                values = fills.to_numpy(zero_copy_only=False)
                if columns[j].dtype.kind == "S":
                    values = self._encoded(name, values, old)
                columns[j] = dta.widened(columns[j], values)
                columns[j][start + rows] = values
        for name, before, after in zip(self.names, stored, columns, strict=True):
            if before.itemsize != after.itemsize:
                self.note_widening(name, dta.type_name(before), dta.type_name(after))
        if long_texts:
            with decoding("a Stata file"):
                sections["strls"] = old.set_long_texts(columns, long_texts)
        if changed.intersection(old.sorted_by()):  # gaps sort last, and their fills do not
            sections["sortlist"] = bytes(len(old["sortlist"]))
        file.write(old.replace(sections | old.storing(columns)))

    def _bytes(self) -> dta.Dta:
        data = self.path.read_bytes()
        if not data.startswith(b"<") and data[0] < OLDEST:
            raise ValueError(f"{self.label} is from before Stata 8; write it as CSV or Parquet")
        return dta.Dta(data)

    def _encoded(self, name: str, texts: np.ndarray, old: dta.Dta) -> np.ndarray:
        encoded = np.char.encode(texts.astype(str), old.encoding, "ignore")
        if encoded.itemsize > old.longest_text or any(
            np.char.decode(encoded, old.encoding) != texts
        ):
            raise ValueError(
                f"{self.label}: a fill has more or other characters than column {name!r} can hold "
                "in this version of Stata; write CSV or Parquet"
            )
        return encoded
