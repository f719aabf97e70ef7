"""The options that every front takes: defined, documented and checked once."""

import inspect
import math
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
    "backend": ("auto", "torch", "numba", "triton"),
}
MAX_NEIGHBORS = 1024
MIN_MEMORY = 2**20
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
    progress: bool = _option(False, "Show a progress bar on long work.")

    def __post_init__(self) -> None:
        for name in HELP:
            object.__setattr__(self, name, _plain(getattr(self, name)))
        for name, choices in CHOICES.items():
            self._demand(name, getattr(self, name) in choices, f"use one of {choices}")
        for name in ("standardize", "add_indicator", "progress"):
            self._demand(name, isinstance(getattr(self, name), bool), "use True or False")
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


def by_column(option: Any) -> ByColumn:
    """The values of an option that may be given for all columns, or in a mapping by column."""

    def several(value: Any) -> tuple[Any, ...]:
        return value if isinstance(value, tuple) else () if value is None else (value,)

    pairs = several(option)
    if all(isinstance(p, tuple) and len(p) == 2 and type(p[0]) in (int, str) for p in pairs):
        return tuple((column, several(values)) for column, values in pairs)
    return ((None, pairs),)


def _plain(value: Any) -> Any:
    """`value` in plain, immutable Python types, which can be compared, hashed and saved."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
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


def _is_device(device: Any) -> bool:
    try:
        return device is None or torch.device(device).type in ("cpu", "cuda")
    except (RuntimeError, TypeError):
        return False
