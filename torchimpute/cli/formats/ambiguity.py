"""Cells of a text file that could be read in two ways: which way it is, or an error that asks."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from ..._tables.cells import LIMIT_SIGNS, NUMERAL
from ..arguments import as_column, as_typed
from .column_profile import ColumnProfile
from .records import Record

MARKED = re.compile(r"[-+−]?[\d.,]*([.,])\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}([.,]\d{3})+")


def find_decimal(
    batches: Iterable[list[Record]], flags: Namespace
) -> tuple[str, dict[int, tuple[int, str]]]:
    """The decimal mark, from the first batch that shows it.

    If none does, also the first line and cell such as 1.036 of each column that has one.
    """
    if flags.decimal and flags.decimal == flags.thousands:
        raise ValueError("--decimal and --thousands are the same mark; change one")
    if flags.decimal or flags.thousands in (".", ","):
        return flags.decimal or ("," if flags.thousands == "." else "."), {}
    ambiguous: dict[int, tuple[int, str]] = {}
    for records in batches:
        marks: Counter[str] = Counter()
        for line, raw, cells in records:
            if marks.total() > 1000 or not ("." in raw or "," in raw):
                continue
            for j, cell in enumerate(map(str.strip, cells)):
                if THOUSANDS.fullmatch(cell):
                    ambiguous.setdefault(j, (line, cell))
                elif (found := MARKED.fullmatch(cell)) and cell.count(found[1]) == 1:
                    marks[found[1]] += 1  # and not a date or a time
        for mark, _ in marks.most_common(1):
            return mark, {}
    return ".", ambiguous


def refuse_thousands(line: int, cell: str, sep: str, profile: ColumnProfile) -> None:
    """A point is taken for a decimal one, but not after semicolons or beside numbers like 850."""
    mark = cell[-4]
    beside_hundreds = profile.hundreds and profile.places <= 3 and not profile.words
    if sep != mark and (mark == "," or sep == ";" or beside_hundreds):
        raise ValueError(
            f"{cell!r} on line {line} could have a decimal mark or a thousands separator; pass "
            f"--decimal {mark} or --thousands {mark}"
        )


def refuse_strays(numeric: Mapping[str, ColumnProfile]) -> None:
    """Refuse the first word in these columns, with the flag that would mend it."""
    strays = [(*profile.stray, name) for name, profile in numeric.items() if profile.words]
    if not strays:
        return
    line, word, name = min(strays, key=lambda stray: stray[0])
    side = next((side for side, signs in LIMIT_SIGNS.items() if word[0] in signs), None)
    exclude = as_typed("--exclude", as_column(name))
    if side and numeric[name].limits:
        remedy = "limits are filled on one side only, so put numbers in place of those on this side"
    elif side:
        remedy = f"if it is a detection limit, pass --censored {side}"
    elif NUMERAL.fullmatch(word) and set(word) & set(".,' \xa0\u202f"):
        remedy = f"name the marks with --decimal or --thousands, or pass {exclude}"
    elif len({stray[1] for stray in strays if stray[0] == line}) > 1:
        remedy = (
            f"other columns have words there too: pass --skip {line - 1} if it is the header, "
            f"or --ignore-lines {line} if it is not data"
        )
    else:
        remedy = (
            f"mend it, or pass {as_typed('--na', word)} if it marks a gap, --ignore-lines {line} "
            f"if the line is not data, or --categorical or {exclude}"
        )
    raise ValueError(
        f"line {line} has {word!r} in column {name!r}, which otherwise holds finite numbers; "
        + remedy
    )


def words_to_keep(
    profiles: Mapping[str, ColumnProfile],
    given: Mapping[str, Collection[str]],
    quoted: Collection[str],
) -> dict[str, list[str]]:
    """Default markers that are values in some columns of text, as NA is among regions.

    That is so where the column also has empty cells. NA, which is often a value, is one too if
    the file's numbers write their gaps otherwise: as empty cells, or bare where this column has it
    `quoted`, as R does. If the numbers do not tell, it is kept among codes in capitals.
    """
    numeric = {n: p for n, p in profiles.items() if not p.words and (p.numbers or p.markers["NA"])}
    with_na = [name for name, profile in numeric.items() if profile.markers["NA"]]
    empty = any(profile.markers[""] for profile in numeric.values())
    found: dict[str, list[str]] = {}
    for name, profile in profiles.items():
        if profile.words > profile.numbers and not profile.are_truths:
            if with_na:
                real = name in quoted and not any(other in quoted for other in with_na)
            else:
                real = empty or _are_capitals(profile.spellings)
            for word in (w for w in profile.markers if w[:1].isalpha() and w not in given[name]):
                if profile.markers[""] or (word == "NA" and real):
                    found.setdefault(word, []).append(name)
    return found


def _are_capitals(words: Collection[str]) -> bool:
    """Whether most are codes such as EU or APAC, of which NA could be one."""
    codes = [word for word in words if len(word) > 1 and word.isalpha() and word.isupper()]
    return 2 * len(codes) > len(words)
