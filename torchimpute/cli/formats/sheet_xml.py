"""Change single cells in a workbook's XML, and leave the rest of it as it is."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from xml.sax.saxutils import escape

from ..._extras import require

MOST_ROWS, MOST_COLUMNS, LONGEST_TEXT = 2**20, 2**14, 32_767
ROW = re.compile(r"<(?P<prefix>(?:\w+:)?)row\b(?P<head>[^>]*?)(?:/>|>(?P<cells>.*?)</\1row>)", re.S)
CELL = re.compile(r"<((?:\w+:)?)c\b(?P<head>[^>]*?)(?:/>|>.*?</\1c>)", re.S)
RESULT = re.compile(r"<((?:\w+:)?v)\b[^>/]*>.*?</\1>", re.S)
BEFORE_CALC = re.compile(  # the format puts calcPr after the last of these elements
    r"^.*</?(\w+:)?(sheets|functionGroups|externalReferences|definedNames)\b[^>]*>", re.S
)
UNSAFE = re.compile("[\0-\b\v-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def edited(
    xml: str,
    values: Mapping[int, Mapping[int, Any]],
    outdated: Mapping[int, Collection[int]],
    header: int | None,
) -> str:
    """A sheet with new `values`, and no results in its `outdated` cells; by line and column."""
    letter, pieces, copied = require("openpyxl.utils", "excel").get_column_letter, [], 0
    styles: dict[int, str] = {}  # a new cell looks like the last one above it
    for line, row in _numbered(ROW, xml, 1):
        own = {j: cell[0] for j, cell in _numbered(CELL, row["cells"] or "", 0)}
        for j, cell in own.items() if line != header else ():
            styles[j] = "".join(re.findall(r' s="\d+"', cell.partition(">")[0]))
        for j in own.keys() & outdated.get(line, ()):
            own[j] = RESULT.sub("", own[j])
        for j, value in values.get(line, {}).items():
            own[j] = _cell(row["prefix"], f'r="{letter(j + 1)}{line}"{styles.get(j, "")}', value)
        if line in values or line in outdated:
            tag, head = row["prefix"] + "row", re.sub(r' spans="[^"]*"', "", row["head"])
            body = "".join(own[j] for j in sorted(own))
            pieces += [xml[copied : row.start()], f"<{tag}{head}>{body}</{tag}>"]
            copied = row.end()
    return "".join([*pieces, xml[copied:]])


def recalculating(workbook: str) -> str:
    """The workbook's own XML, set to calculate every formula on opening."""
    workbook = re.sub(r"""\sfullCalcOnLoad=["']\w+["']""", "", workbook)
    workbook, found = re.subn(r"(<(\w+:)?calcPr)\b", r'\1 fullCalcOnLoad="1"', workbook)
    return workbook if found else BEFORE_CALC.sub(r'\g<0><\1calcPr fullCalcOnLoad="1"/>', workbook)


def escaped(text: str) -> str:
    """Escape control characters as in _x000D_, and the _ of text that looks like an escape."""
    return UNSAFE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def unescaped(text: str) -> str:
    units = require("openpyxl.utils.escape", "excel").unescape(text)  # of UTF-16
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _numbered(
    pattern: re.Pattern[str], xml: str, first: int
) -> Iterator[tuple[int, re.Match[str]]]:
    """A row or a cell that does not state its place follows the one before."""
    number, index = first - 1, require("openpyxl.utils", "excel").column_index_from_string
    for found in pattern.finditer(xml):
        place = re.search(r"""\br=["']([A-Z]+|\d+)""", found["head"])
        number = number + 1 if not place else int(place[1]) if first else index(place[1]) - 1
        yield number, found


def _cell(prefix: str, head: str, value: Any) -> str:
    def element(tag: str, body: str, attributes: str = "") -> str:
        return f"<{prefix}{tag}{attributes}>{body}</{prefix}{tag}>"

    if isinstance(value, bool):
        return element("c", element("v", f"{value:d}"), f' {head} t="b"')
    if isinstance(value, int | float):
        number = element("v", repr(value).removesuffix(".0")) if math.isfinite(value) else ""
        return element("c", number, f" {head}")
    text = element("t", escape(escaped(str(value))), ' xml:space="preserve"')
    return element("c", element("is", text), f' {head} t="inlineStr"')
