"""The bytes of a Stata file, and the parts of them that a fill changes. See Stata's `help dta`."""

import struct
import sys
from typing import Any, Literal, NamedTuple

import numpy as np


class Number(NamedTuple):
    """One of Stata's storage types. Its largest values stand for ., .a, .b and so on."""

    name: str
    dtype: str
    missing: float  # the value of .
    step: float  # from each code to the next

    def holds(self, values: np.ndarray) -> bool:
        return bool(((values < self.missing) & (values >= -self.missing - 26)).all())


NUMBERS = (  # in the order of their codes in a file
    Number("byte", "i1", 101, 1),
    Number("int", "i2", 32_741, 1),
    Number("long", "i4", 2_147_483_621, 1),
    Number("float", "f4", 2.0**127, 2.0**115),
    Number("double", "f8", 2.0**1023, 2.0**1011),
)
LONG_TEXT = "V8"  # a strL's cell: the variable and the observation under which its text is stored
SECTIONS = {"variable_types": 2, "sortlist": 4, "characteristics": 8, "data": 9, "strls": 10}


class Dta:
    def __init__(self, data: bytes) -> None:
        self.data, tagged = data, data.startswith(b"<stata_dta>")
        self.release = int(data[28:31]) if tagged else data[0]
        little = b"<byteorder>LSF" in data[:80] if tagged else data[1] == 2
        self.order = "<" if little else ">"
        self.encoding = "utf-8" if self.release > 117 else "cp1252"
        self.is_current = self.release > 117 and little == (sys.byteorder == "little")  # as if new
        self.longest_text = 2045 if tagged else 244
        self._code_type = f"{self.order}u2" if tagged else "u1"
        codes = range(65_530, 65_525, -1) if tagged else range(251, 256)
        self._kinds = dict(zip(codes, (n.dtype for n in NUMBERS), strict=True))
        self._kinds |= {32_768: LONG_TEXT} | {n: f"S{n}" for n in range(1, self.longest_text + 1)}
        self._map_at = data.index(b"</header><map>") + 14 if tagged else 0
        self._map = np.frombuffer(data, f"{self.order}u8", 14 * tagged, self._map_at)
        self._spans = self._tagged_spans() if tagged else self._plain_spans()

    def __getitem__(self, section: str) -> bytes:
        return self.data[self._spans[section]]

    def replace(self, sections: dict[str, bytes]) -> bytes:
        """The file with these sections, and a map that says where each now begins."""
        data, offsets = bytearray(self.data), self._map.astype(int)
        for name in sorted(sections, key=SECTIONS.__getitem__, reverse=True):
            span = self._spans[name]
            data[span] = sections[name]
            offsets[self._map >= span.stop] += len(sections[name]) - (span.stop - span.start)
        data[self._map_at : self._map_at + self._map.nbytes] = offsets.astype(self._map.dtype).data
        return bytes(data)

    def columns(self) -> list[np.ndarray]:
        records = np.frombuffer(self["data"], self._record(self["variable_types"])).copy()
        return [records[name] for name in records.dtype.names or ()]

    def storing(self, columns: list[np.ndarray]) -> dict[str, bytes]:
        """The sections that hold these columns."""
        codes = {kind: code for code, kind in self._kinds.items()}
        types = np.array([codes[own.dtype.str[1:]] for own in columns], self._code_type).tobytes()
        records = np.rec.fromarrays(columns, self._record(types))
        return {"variable_types": types, "data": records.tobytes()}

    def sorted_by(self) -> list[int]:
        """The positions of the columns by which the file says that it is sorted."""
        size = 4 if self.release > 118 else 2
        numbers = np.frombuffer(self["sortlist"], f"{self.order}u{size}").tolist()
        return [number - 1 for number in numbers[: [*numbers, 0].index(0)]]

    def set_long_texts(self, columns: list[np.ndarray], fills: dict[tuple[int, int], str]) -> bytes:
        """Put `fills` at their rows and columns, and return the section that stores the strLs.

        A cell may only refer to itself or to an earlier one, so every cell is numbered anew.
        """
        key = struct.Struct(f"{self.order}3sI{'Q' if self.release > 117 else 'I'}")
        head, section, at = struct.Struct(f"{self.order}BI"), self["strls"], 0
        texts = {self._reference(0, 0): b""}  # each with its head: its kind and its length
        while at < len(section):
            _, variable, observation = key.unpack_from(section, at)
            start = at + key.size
            at = start + head.size + head.unpack_from(section, start)[1]
            texts[self._reference(variable, observation)] = section[start:at]
        first, stored = {b"": self._reference(0, 0)}, []
        long = [j for j, column in enumerate(columns) if column.dtype == LONG_TEXT]
        for row, j in ((row, j) for row in range(len(columns[0])) for j in long):
            text = texts[columns[j][row].tobytes()]
            if (row, j) in fills:
                spelt = fills[row, j].encode(self.encoding) + b"\0"
                text = head.pack(130, len(spelt)) + spelt  # 130 is text, and 129 binary
            if text not in first:
                first[text] = self._reference(j + 1, row + 1)
                stored.append(key.pack(b"GSO", j + 1, row + 1) + text)
            columns[j][row] = first[text]
        return b"".join(stored)

    def _reference(self, variable: int, observation: int) -> bytes:
        size = {117: 4, 118: 2, 119: 3}[self.release]
        order: Literal["little", "big"] = "little" if self.order == "<" else "big"
        return variable.to_bytes(size, order) + observation.to_bytes(8 - size, order)

    def _record(self, types: bytes) -> np.dtype[Any]:
        codes = np.frombuffer(types, self._code_type).tolist()
        return np.dtype([("", self.order + self._kinds[code]) for code in codes])

    def _tagged_spans(self) -> dict[str, slice]:
        """From Stata 13 on, a section lies between <name> and </name>."""
        starts = self._map.tolist()
        return {
            name: slice(starts[i] + len(f"<{name}>"), starts[i + 1] - len(f"</{name}>"))
            for name, i in SECTIONS.items()
        }

    def _plain_spans(self) -> dict[str, slice]:
        width, rows = struct.unpack_from(f"{self.order}HI", self.data, 4)
        types, sort = slice(109, 109 + width), 109 + 34 * width
        start = end = 111 + width * (162 if self.release == 113 else 199)
        while self.data[end]:  # each characteristic states its length
            end += 5 + struct.unpack_from(f"{self.order}I", self.data, end + 1)[0]
        size = rows * self._record(self.data[types]).itemsize
        return {
            "variable_types": types,
            "sortlist": slice(sort, sort + 2 * width + 2),
            "characteristics": slice(start, end),
            "data": slice(end + 5, end + 5 + size),
        }


def type_name(column: np.ndarray) -> str:
    return f"str{column.itemsize}" if column.dtype.kind == "S" else _number(column).name


def widened(column: np.ndarray, fills: np.ndarray) -> np.ndarray:
    """The column, in the first type from its own on that holds the fills."""
    if column.dtype.kind == "S":
        return column.astype(np.result_type(column, fills))
    old = _number(column)
    if old.holds(fills):
        return column
    # A float has fewer digits than a long, so it is never the wider type.
    wider = [own for own in NUMBERS[NUMBERS.index(old) :] if own.name != "float"]
    new, values = (
        next((own for own in wider if own.holds(fills)), NUMBERS[-1]),
        column.astype(float),
    )
    coded = values >= old.missing
    values[coded] = new.missing + (values[coded] - old.missing) / old.step * new.step
    return values.astype(new.dtype)


def _number(column: np.ndarray) -> Number:
    return next(own for own in NUMBERS if own.dtype == column.dtype.str[1:])
