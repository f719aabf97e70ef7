"""The options that every front takes: defined, documented and checked once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import numpy as np
import torch

CHOICES = {
    "method": ("auto", "rlls", "lls", "knn"),
    "weights": ("distance", "uniform"),
    "backend": ("auto", "torch", "numba", "triton"),
}
MAX_NEIGHBORS = 1024
MIN_MEMORY = 2**20

Bound = float | Sequence[float] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """Keyword options of `impute`, `Imputer` and `LLSImputer`.

    Attributes:
        method: "auto", or the paper's "rlls", "lls" or "knn".
        n_neighbors: How many neighbours, capped at the donors there are. None leaves it to the
            method.
        alpha: The Tikhonov penalty λ: "gcv", a fixed value, or a sequence for GCV to choose from.
        weights: For "knn": "distance" (1/d²) or "uniform".
        standardize: Scale the columns inside, and answer in the original units.
        bounds: The range of the fills: "observed", None, or (low, high), each a number, one
            number for each column, or None. "auto" is None for the paper's methods. For the
            default method it is the observed range, where a gap in the reference that the
            other columns determine almost exactly counts as observed.
        categorical: Positions or names of the columns that hold categories.
        add_indicator: Append the full-width mask of missing cells.
        backend: "auto", "torch", "numba" or "triton".
        device: Where to compute. The result returns to where the input was.
        max_reference: Keep a seeded sample of at most this many reference rows.
        memory_limit: Bytes of working memory for one call, besides the table, its result, 24
            bytes a row, the reference and, in `fit`, a few copies of the reference.
        progress: Show a progress bar on long work.
    """

    method: str = "auto"
    n_neighbors: int | None = None
    alpha: str | float | Sequence[float] = "gcv"
    weights: str = "distance"
    standardize: bool = True
    bounds: str | tuple[Bound, Bound] | None = "auto"
    categorical: Sequence[int | str] | None = None
    add_indicator: bool = False
    backend: str = "auto"
    device: str | torch.device | None = None
    max_reference: int | None = None
    memory_limit: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _plain(getattr(self, field.name)))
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
        self._demand("device", _is_device(self.device), 'use None, "cpu", "cuda" or "cuda:N"')

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """The options, with an error that lists them if a name is unknown."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(keywords.keys() - known):
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**keywords)

    def _demand(self, name: str, valid: bool, rule: str) -> None:
        if not valid:
            raise ValueError(f"{name}={getattr(self, name)!r} is not valid; {rule}")


def _plain(value: Any) -> Any:
    """`value` in plain, immutable Python types, which can be compared, hashed and saved."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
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
