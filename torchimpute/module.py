"""`Imputer`, a layer that is fitted once, and `impute`, which fits and fills in one call."""

import warnings
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from . import _kernels
from ._core import fill, fitting
from ._core.reference import Reference
from ._inputs import Table, read, refuse_infinity
from ._options import Options


class Explanation(NamedTuple):
    """A filled table, and what lies behind each fill.

    Attributes:
        values: The filled table; (..., columns).
        std: Each filled cell's predictive standard deviation; 0 at observed cells.
        missing: True at the cells that were filled.
        neighbors: Row numbers in the fitted table, nearest first; (..., K). -1 where a row is
            complete or has too few donors.
        alpha: The penalty λ behind each filled cell; NaN where there was none.
        fallback: True for a row that was filled without neighbours; (...).
    """

    values: Any
    std: Any
    missing: Any
    neighbors: Any
    alpha: Any
    fallback: Any


class Imputer(nn.Module):
    """Fills the gaps in rows from a reference that `fit` learns. Keywords as for `Options`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = Options.from_keywords(options)
        self._reference: Reference | None = None

    def fit(self, x: Any, observed: Any = None) -> Self:
        """Learn the reference from a table, which may have gaps of its own."""
        return self._fit(read(x, observed), std=True)

    def forward(self, x: Any, observed: Any = None) -> Any:
        """x with its gaps filled; (..., columns). `observed` marks the gaps where NaN does not."""
        table = read(x, observed)
        values = fill.fill(table.x, self._filler(table.x))
        if self._options.add_indicator:
            values = torch.cat([values, table.x.isnan().to(values.dtype)], 1)
        return table.restore(values)

    @torch.no_grad()
    def explain(self, x: Any, observed: Any = None) -> Explanation:
        """Fill x, and say how sure each fill is and where it came from."""
        table = read(x, observed)
        parts = fill.explain(table.x, self._filler(table.x))._asdict()
        parts["missing"] = table.x.isnan()
        return Explanation(**{name: table.restore(part) for name, part in parts.items()})

    @torch.no_grad()
    def _fit(self, table: Table, std: bool) -> Self:
        if not table.leading or not len(table.x):
            raise ValueError(
                f"cannot fit a table of shape {(*table.leading, table.x.shape[1])}; pass "
                "(rows, columns) with at least one row, or x[:, None] for a single column"
            )
        refuse_infinity(table.x)
        options = self._options
        x = table.x.detach().to(options.device or table.x.device)
        stages = _kernels.choose(options, x.device, x.numel())
        categorical = [_position(column, x.shape[1]) for column in options.categorical or ()]
        self._reference, problems = fitting.fit(x, categorical, options, stages, std=std)
        _warn(problems, options)
        return self

    def _filler(self, x: Tensor) -> fill.Filler:
        reference = self._reference
        if reference is None:
            raise RuntimeError("this Imputer is not fitted; call fit(table) or load a saved one")
        if x.shape[1] != len(reference.encoding.first):
            raise ValueError(
                f"x has {x.shape[1]} columns and the imputer was fitted on "
                f"{len(reference.encoding.first)}; pass the same columns, in the last dimension"
            )
        refuse_infinity(x)
        cells = max(x.numel(), reference.donors.numel())
        stages = _kernels.choose(self._options, reference.donors.device, cells)
        return fill.Filler(reference, self._options, stages)


def impute(x: Any, reference: Any = None, *, observed: Any = None, **options: Any) -> Any:
    """x with its gaps filled from `reference`, or from x itself. Keywords as for `Options`."""
    source = read(x, observed) if reference is None else read(reference, name="reference")
    return Imputer(**options)._fit(source, std=False)(x, observed)


def _position(column: int | str, width: int) -> int:
    if isinstance(column, str) or not -width <= column < width:
        raise ValueError(
            f"categorical names column {column!r}, which the table does not have; use positions "
            f"from 0 to {width - 1}"
        )
    return column % width


def _warn(problems: fitting.Problems, options: Options) -> None:
    found = []
    if problems.empty:
        found.append(f"column {problems.empty} has no observed value, so its gaps get 0")
    if problems.wild:
        found.append(f"column {problems.wild} has wild values, which are kept but inform no fill")
    if problems.complete is not None:
        found.append(
            f"only {problems.complete} rows are complete, too few for method={options.method!r}, "
            "so pre-filled rows serve as donors"
        )
    if found:
        warnings.warn("in the reference, " + "; ".join(found), stacklevel=4)
