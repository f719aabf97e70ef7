"""The commands and their flags. The library's flags are derived from `Options`."""

import ast
import codecs
import csv
import re
import shlex
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn

from .. import __version__
from .._options import CHOICES, HELP, Options
from .._tables.streams import DEFAULT_CAP

IN_A_SHELL = {  # what differs from the library
    "keep_rows": 'With neither flag it is "auto".',
    "alpha": "Write a sequence as 0.1,1,10.",
    "bounds": "Write 0,100 or 0,none or [0,0],[1,9].",
    "device": "auto (the default: a GPU, where one is faster), cpu, cuda or cuda:N.",
    "max_reference": f"The default is {DEFAULT_CAP:,}.",
    "memory_limit": "Sizes such as 500M and 2G work too.",
    "missing_values": "Write -999 or q1=98,99; it may be repeated. The same as --na.",
    "time": "Write --time date or --time date,hour; --time alone is True.",
    "censored": "Write below, lead=below or lead=below,0.3; it may be repeated.",
    "ordinal": "Write q1,q2 or size=low,mid,high; it may be repeated.",
    "progress": 'With neither flag it is "auto".',
}


class Parser(ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")  # so that -1,1 is a value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchimpute: error: {message}; see {self.prog} --help\n")


def parse(argv: Sequence[str] | None) -> Namespace:
    """The flags. Those of the library that were given are gathered in `options`."""
    flags = _parser().parse_args(argv)
    if flags.command == "compile":
        return flags
    given = vars(flags)
    flags.options = {f.name: given.pop(f.name) for f in fields(Options) if f.name in given}
    flags.progress = flags.options.setdefault("progress", sys.stderr.isatty())
    flags.na = ["--" if na == [] else na for na in flags.na]  # argparse drops the -- of --na=--
    flags.ignore_lines = frozenset(flags.ignore_lines)
    flags.input_columns = ()  # set while a reference is read, since flags may name them too
    return flags


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def as_typed(name: str, value: str) -> str:
    """A flag and its value, for advice that can be pasted into a shell."""
    quoted = shlex.quote(value) if value.isprintable() else f"${value!r}"
    return f"{name}{'=' if value.startswith('-') else ' '}{quoted}"


def as_column(name: str) -> str:
    """A column's name as a flag that takes a list of them needs it."""
    return '"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name


def _parser() -> Parser:
    parser = Parser(prog="torchimpute", description="Fill the gaps in a table.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, needs: str, purpose: str) -> ArgumentParser:
        own = commands.add_parser(name, help=purpose, description=purpose)
        own.usage = f"%(prog)s IN {needs}[options]"
        own.add_argument(
            "input",
            metavar="IN",
            help="CSV, TSV, Parquet (a file or a folder), Arrow, Excel, Stata, SPSS, SAS or .npy, "
            "compressed or not; - for stdin",
        )
        _add_reading(own)
        _add_options(own)
        return own

    fill = command("fill", "-o OUT ", "Fill the gaps in a file. No other cell changes.")
    fill.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        required=True,
        help="the file or folder to write; - for stdout",
    )
    add = fill.add_mutually_exclusive_group().add_argument
    add("--model", help="fill from a model that `fit` or Imputer.save wrote")
    add("--reference", metavar="FILE", help="learn from this file rather than from IN")
    fill.add_argument("--only", **COLUMNS, help="fill only these; the others still inform")
    add = fill.add_mutually_exclusive_group().add_argument
    add("--std", action="store_true", help="append NAME_std, each fill's standard deviation")
    add("--draws", type=_count, metavar="N", help="write a random completion, or stack N of them")
    fill.add_argument("--seed", type=_count, help="makes the draws repeatable")

    fit = command("fit", "-o MODEL ", "Learn from a file once, to fill later files with --model.")
    fit.add_argument("-o", "--output", metavar="MODEL", required=True, help="the file to write")

    add = command("evaluate", "", "Hide known cells, and score their fills.").add_argument
    add("--hide", type=float, default=0.1, metavar="SHARE", help="of the known cells (0.1)")
    add(
        "--gaps",
        default="alike",
        metavar="KIND",
        help="what to hide: alike (the table's own gaps; the default), random, runs, low, high, or "
        "a .npy, CSV or Parquet file of IN's shape that is true or 1 at the cells to hide",
    )
    add("--seed", type=int, default=0, help="picks the hidden cells (0)")
    add("--json", action="store_true", help="print JSON rather than a table")
    add("--plot", metavar="FILE", help="draw the gaps and the fills as PNG, SVG or PDF")

    purpose = "Compile the CPU kernels now, as for a container image."
    commands.add_parser("compile", help=purpose, description=purpose)
    return parser


def _add_reading(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "columns", "Names, positions from 0 or patterns such as 'LFQ*', with commas."
    ).add_argument
    add("--columns", **COLUMNS, help="use and fill only these")
    add("--exclude", **COLUMNS, help="neither use nor fill these")
    add("--numeric", **COLUMNS, help="read these as numbers, whatever they look like")
    add = parser.add_argument_group("reading").add_argument
    add(
        "--na",
        action="append",
        default=[],
        metavar="[COLUMN=]MARKER",
        help="marks a gap; may be repeated, and a model keeps it",
    )
    add("--no-default-na", action="store_true", help="keep NA, ?, null and declared missing codes")
    add("--sheet", metavar="NAME", help="of a workbook (the first)")
    add("--encoding", type=_encoding, default="utf-8", help="of a text file (utf-8)")
    add("--sep", type=_separator, help="one character, or tab (found out by default)")
    add(
        "--quote",
        choices=['"', "'", ""],
        default='"',
        metavar="CHAR",
        help="\" or ', or '' for none",
    )
    add("--decimal", choices=list(".,"), metavar="MARK", help=". or , (found out by default)")
    add("--thousands", choices=list(",.' "), metavar="MARK", help="what groups digits, if anything")
    add("--header", action=BooleanOptionalAction, help="whether the first row holds names")
    add("--skip", type=_count, metavar="N", help="the number of lines above the table")
    add(
        "--ignore-lines",
        type=lambda text: list(map(_count, text.split(","))),
        action="extend",
        default=[],
        metavar="N,N",
        help="lines of IN that are not data, such as units; 0 if no line is a footer or total",
    )


def _add_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the library's options")
    for field in fields(Options):
        name, kind = field.name, dict[str, Any]()
        if name in CHOICES:
            kind["choices"] = [choice for choice in CHOICES[name] if choice]
        elif isinstance(field.default, bool):
            kind["action"] = BooleanOptionalAction
        else:
            kind = SPECIAL.get(name, {"type": _size, "metavar": "VALUE"})
        words = f"{HELP[name]} {IN_A_SHELL.get(name, '')}".replace("%", "%%")
        group.add_argument(flag(name), default=SUPPRESS, help=words, **kind)


def _size(text: str, kilo: int = 1000) -> Any:
    """A size such as 100K or 2GiB, or else a literal."""
    if size := re.fullmatch(r"(\d+\.?\d*)([KMG])(i?B)?", text, re.IGNORECASE):
        return round(float(size[1]) * kilo ** (1 + "KMG".index(size[2].upper())))
    return _literal(text)


def _literal(text: str) -> Any:
    """A number, none or a sequence, and otherwise the text itself."""
    try:
        return ast.literal_eval(re.sub(r"\bnone\b", "None", re.sub(r"(?i)\binf\b", "1e999", text)))
    except (SyntaxError, ValueError):
        return text


def _names(text: str) -> list[str]:
    """A name that holds a comma goes in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def with_numbers(texts: list[str]) -> list[Any]:
    """The texts, and then the value of each that is a number."""
    return [*texts, *(value for value in map(_literal, texts) if type(value) in (int, float))]


def _markers(text: str) -> tuple[str | None, list[str]]:
    """A column, if one is named, and its markers."""
    column, named, values = text.rpartition("=")
    return column if named else None, _names(values)


def _levels(text: str) -> list[tuple[str, list[Any]]]:
    """Columns, each with the levels that follow them: numbers if all are, and otherwise text."""
    columns, named, rest = text.partition("=")
    levels = _names(rest) if named else []
    numbers = with_numbers(levels)[len(levels) :]
    return [(name, numbers if len(numbers) == len(levels) else levels) for name in _names(columns)]


def _side(text: str) -> tuple[str | None, list[Any]]:
    column, named, rest = text.rpartition("=")
    return column if named else None, [_literal(word) for word in _names(rest)]


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _separator(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise ArgumentTypeError(f"{text!r} is not one character that can separate cells")
    return text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise ArgumentTypeError(f"{text!r} is not an encoding that Python knows") from None
    return codecs.lookup(text).name.removesuffix("-sig")  # a byte-order mark is kept in any case


COLUMNS: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "COLUMNS"}
SPECIAL: dict[str, dict[str, Any]] = {
    "keep_rows": {"action": BooleanOptionalAction},
    "progress": {"action": BooleanOptionalAction},
    "categorical": COLUMNS,
    "ordinal": {"type": _levels, "action": "extend", "metavar": "COLUMNS[=LEVELS]"},
    "memory_limit": {"type": partial(_size, kilo=1024), "metavar": "SIZE"},
    "time": {"type": _names, "nargs": "?", "const": True, "metavar": "COLUMNS"},
    "group": COLUMNS,
    "censored": {"type": _side, "action": "append", "metavar": "[COLUMN=]SIDE[,LIMIT]"},
    "missing_values": {"type": _markers, "action": "append", "metavar": "[COLUMN=]VALUES"},
}
