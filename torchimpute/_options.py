"""The options that every front takes: defined, documented and checked once."""

import datetime
import inspect
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch

CHOICES = {
    "method": ("auto", "rlls", "lls", "knn"),
    "weights": ("distance", "uniform"),
    "skips": (None, "leave", "fill"),
    "backend": ("auto", "torch", "numba", "triton"),
}
MAX_NEIGHBORS = 1024
MIN_MEMORY = 2**20
SECONDS = {
    word: seconds
    for words, seconds in [
        ("ms millisecond", 0.001),
        ("s sec second", 1),
        ("min minute", 60),
        ("h hr hour", 3600),
        ("d day", 86_400),
        ("w week", 604_800),
    ]
    for word in words.split()
}
RUNTIME = ("backend", "device", "memory_limit", "progress")  # the machine's options: never saved

Bound = float | Sequence[float] | None
ByColumn = tuple[tuple[int | str | None, tuple[Any, ...]], ...]  # None stands for every column
Front = TypeVar("Front")


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Keyword options of `impute`, `Imputer`, `LLSImputer`, `evaluate` and the command line."""

    method: str = _option("auto", '"auto", or the paper\'s "rlls", "lls" or "knn".')
    n_neighbors: int | None = _option(
        None, "How many neighbours, capped at the donors there are. None leaves it to the method."
    )
    keep_rows: bool | str = _option(
        "auto",
        "True: neighbours among the reference rows always take part. False: the model holds no "
        'row. "auto": it keeps as many as lower the error on hidden cells, which may be none.',
    )
    alpha: str | float | Sequence[float] = _option(
        "gcv", 'The Tikhonov penalty λ: "gcv", a fixed value, or a sequence for GCV to choose from.'
    )
    weights: str = _option("distance", 'For "knn": "distance" (1/d²) or "uniform".')
    standardize: bool = _option(True, "Scale the columns inside, and answer in the original units.")
    bounds: str | tuple[Bound, Bound] | None = _option(
        "auto",
        'The range of the fills: "observed", None, or (low, high), each a number, one number for '
        'each column, or None. "auto" is None for the paper\'s methods. For the default method it '
        "is the observed range, where a gap in the reference that the other columns determine "
        "almost exactly counts as observed.",
    )
    categorical: Sequence[int | str] | None = _option(
        None, "Positions or names of the columns that hold categories."
    )
    ordinal: Any = _option(
        None,
        "The columns whose categories are ordered, or a mapping from each to its levels in order. "
        "None takes a frame's ordered dtypes.",
    )
    snap: bool = _option(
        False, "Fill only with values that the column can hold, such as whole numbers."
    )
    skips: str | None = _option(
        None,
        '"leave" or "fill" a gap that does not apply, such as cigarettes a day for a non-smoker. '
        "None leaves it in frames and files, and fills it where a model is fed: in arrays, in "
        "tensors, in encode and in LLSImputer.",
    )
    time: bool | int | str | Sequence[int | str] | None = _option(
        None,
        "The column that orders the rows (dates, times or numbers), or several, such as a year "
        "and a month. True is a pandas time index, or else the rows' own order.",
    )
    group: int | str | Sequence[int | str] | None = _option(
        None, "The column or columns that name a unit, such as a patient or a station."
    )
    max_gap: int | str | datetime.timedelta | None = _option(
        None, 'With time: leave longer runs unfilled. A count of steps, or a duration such as "6h".'
    )
    causal: bool = _option(False, "With time: no fill depends on a later row of the same call.")
    censored: Any = _option(
        None,
        '"below" or "above": gaps tend to be values beyond what could be measured. A mapping '
        "gives it by column, as a side or (side, limit).",
    )
    missing_values: Any = _option(
        None,
        'Further values that mean "missing": one, a list, or either in a mapping by column, as in '
        '{"q1": [98, 99]}.',
    )
    add_indicator: bool = _option(False, "Append the full-width mask of missing cells.")
    backend: str = _option("auto", '"auto", "torch", "numba" or "triton".')
    device: str | torch.device | None = _option(
        None, "Where to compute. The result returns to where the input was."
    )
    max_reference: int | None = _option(
        None, "Keep a seeded sample of at most this many reference rows."
    )
    memory_limit: int | None = _option(
        None,
        "Bytes of working memory for one call, besides the table, its result, 24 bytes a row, the "
        "reference and, in `fit`, a few copies of the reference.",
    )
    progress: bool | str = _option(
        "auto", 'Show the progress of long work. "auto" does so in a terminal or a notebook.'
    )

    def __post_init__(self) -> None:
        for name in HELP:
            object.__setattr__(self, name, _plain(getattr(self, name)))
        for name, choices in CHOICES.items():
            self._demand(name, getattr(self, name) in choices, f"use one of {choices}")
        for name in ("standardize", "add_indicator", "causal", "snap"):
            self._demand(name, isinstance(getattr(self, name), bool), "use True or False")
        for name in ("keep_rows", "progress"):
            valid = isinstance(getattr(self, name), bool) or getattr(self, name) == "auto"
            self._demand(name, valid, 'use True, False or "auto"')
        for name, least, most, rule in (
            ("n_neighbors", 1, MAX_NEIGHBORS, f"a whole number from 1 to {MAX_NEIGHBORS}"),
            ("max_reference", 1, math.inf, "a whole number of rows, at least 1"),
            ("memory_limit", MIN_MEMORY, math.inf, f"a whole number of bytes from {MIN_MEMORY}"),
        ):
            count = getattr(self, name)
            valid = count is None or (type(count) is int and least <= count <= most)
            self._demand(name, valid, f"use None or {rule}")
        self._demand(
            "alpha",
            self.alpha == "gcv" or _all_numbers(self.alpha, lambda a: 0 < a < math.inf),
            'use "gcv", a positive number or a sequence of them (for no penalty, method="lls")',
        )
        self._demand(
            "bounds",
            self.bounds in ("auto", "observed", None) or _is_range(self.bounds),
            'use "auto", "observed", None or (low, high) with low <= high, each a number, '
            "one number for each column or None",
        )
        self._demand(
            "categorical",
            isinstance(self.categorical, tuple | None)
            and all(type(column) in (int, str) for column in self.categorical or ()),
            "use a list of column positions or names",
        )
        self._demand(
            "ordinal",
            isinstance(self.ordinal, tuple | None)
            and all(_is_order(*pair) for pair in listed(self.ordinal)),
            "use a list of column positions or names, or a mapping from them to lists of levels",
        )
        self._check_keep_rows()
        self._check_context()
        self._demand(
            "censored",
            all(_is_side(*own) for _, own in by_column(self.censored)),
            'use "below" or "above", or a mapping from columns to a side or (side, limit)',
        )
        if self.censored and not self.standardize:
            raise ValueError("censored cannot go with standardize=False; leave one of them out")
        markers = [value for _, values in by_column(self.missing_values) for value in values]
        self._demand(
            "missing_values",
            all(type(value) in (int, float, str) for value in markers),
            "use a number or a text, a list of them, or a mapping from columns to either",
        )
        self._demand("device", _is_device(self.device), 'use None, "cpu", "cuda" or "cuda:N"')

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """The options, with an error that lists them if a name is unknown."""
        if unknown := sorted(keywords.keys() - HELP.keys()):
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(HELP)}")
        return cls(**keywords)

    @property
    def is_stepwise(self) -> bool:
        """Whether this is a layer for sequences, which runs in every step of a training loop."""
        return self.causal and self.keep_rows is False

    @property
    def in_context(self) -> bool:
        return self.time is not None or self.group is not None

    @property
    def needs_every_row(self) -> bool:
        """Whether neighbours among all the reference rows take part, whatever they gain."""
        return self.keep_rows is True or self.n_neighbors is not None or self.method != "auto"

    def _check_keep_rows(self) -> None:
        for name, usual in (("method", "auto"), ("n_neighbors", None)):
            if self.keep_rows is False and (value := getattr(self, name)) != usual:
                raise ValueError(
                    f"{name}={value!r} fills from neighbouring rows, and with keep_rows=False the "
                    "model holds none; leave one of them out"
                )

    def _check_context(self) -> None:
        for name, unset in (("time", False), ("time", ()), ("group", ())):
            if getattr(self, name) == unset and type(getattr(self, name)) is type(unset):
                object.__setattr__(self, name, None)
        time, group = (
            all(type(c) in (int, str) for c in several(o)) for o in (self.time, self.group)
        )
        self._demand("time", time or self.time is True, "use a column's name or position, or True")
        self._demand("group", group, "use the name or position of a column, or a list of them")
        gap = self.max_gap
        self._demand(
            "max_gap",
            gap is None or (gap >= 0 if type(gap) is int else seconds_in(str(gap)) is not None),
            'use a whole number of steps, or a duration such as "90min", "6h" or "2d"',
        )
        self._demand("max_gap", gap is None or self.time is not None, "it needs time")
        self._demand("causal", not self.causal or self.time is not None, "it needs time")

    def _demand(self, name: str, valid: bool, rule: str) -> None:
        if not valid:
            raise ValueError(f"{name}={getattr(self, name)!r} is not valid; {rule}")


HELP: dict[str, str] = {option.name: option.metadata["help"] for option in fields(Options)}


def documents_options(front: Front) -> Front:
    """Append the options' documentation to that of a function or class that takes them."""
    listed = "\n".join(
        textwrap.fill(f"{name}: {meaning}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, meaning in HELP.items()
    )
    front.__doc__ = f"{inspect.cleandoc(front.__doc__ or '')}\n\nKeyword Args:\n{listed}"
    return front


def with_present_defaults(pickled: dict[str, Any]) -> dict[str, Any]:
    """Before `keep_rows` there was no progress="auto", and False was the default."""
    older = "keep_rows" not in pickled and pickled.get("progress") is False
    return pickled | {"progress": "auto"} if older else pickled


def several(value: Any) -> tuple[Any, ...]:
    """The values of an option that takes none, one or a list."""
    return value if isinstance(value, tuple) else () if value is None else (value,)


def seconds_in(duration: str) -> float | None:
    """A duration such as "6h" or "1.5 days"; None for any other text."""
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+?)\s*", duration.lower())
    unit = found and (SECONDS.get(found[2]) or SECONDS.get(found[2].removesuffix("s")))
    return float(found[1]) * unit if found and unit else None


def by_column(option: Any) -> ByColumn:
    """The values of an option that may be given for all columns, or in a mapping by column."""
    pairs = several(option)
    if all(isinstance(p, tuple) and len(p) == 2 and type(p[0]) in (int, str) for p in pairs):
        return tuple((column, several(values)) for column, values in pairs)
    return ((None, pairs),)


def listed(option: Any) -> tuple[tuple[Any, Any], ...]:
    """The columns of an option that is a list or a mapping, each with its values if it has any."""
    return tuple(p if isinstance(p, tuple) and len(p) == 2 else (p, ()) for p in several(option))


def _plain(value: Any) -> Any:
    """`value` in plain, immutable Python types, which can be compared, hashed and saved."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, Mapping):  # as pairs, since JSON would turn a position into a name
        return _plain([*value.items()])
    if isinstance(value, list | tuple | range | set | frozenset):
        return tuple(_plain(item) for item in value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return str(value) if isinstance(value, torch.device) else value


def _all_numbers(value: Any, holds: Any) -> bool:
    """Whether `value` is a number, or some numbers, for which `holds` is true."""
    items = value if isinstance(value, tuple) else (value,)
    return bool(items) and all(type(item) in (int, float) and holds(item) for item in items)


def _is_range(bounds: Any) -> bool:
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        return False
    low = -math.inf if bounds[0] is None else bounds[0]
    high = math.inf if bounds[1] is None else bounds[1]
    return (
        _all_numbers(low, lambda bound: bound < math.inf)
        and _all_numbers(high, lambda bound: bound > -math.inf)
        and len({np.size(low), np.size(high)} - {1}) <= 1
        and bool(np.all(np.less_equal(low, high)))
    )


def _is_order(column: Any, levels: Any) -> bool:
    listing = isinstance(levels, tuple) and all(isinstance(v, int | float | str) for v in levels)
    return type(column) in (int, str) and listing


def _is_side(side: Any = None, limit: Any = None, *rest: Any) -> bool:
    finite = limit is None or (type(limit) in (int, float) and math.isfinite(limit))
    return side in ("below", "above") and finite and not rest


def _is_device(device: Any) -> bool:
    try:
        return device is None or torch.device(device).type in ("cpu", "cuda")
    except (RuntimeError, TypeError):
        return False
