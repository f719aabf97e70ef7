"""What `fit` learns."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .._core.batch import Clock
from .._core.chained.equations import Equations
from .._core.columnwise import moments, positions
from .._core.donors import Reference
from .._core.encodings.encoding import Encoding
from .._core.parts import Form, Part
from .._core.stage import Stage


@dataclass(frozen=True, eq=False)
class Summary(Part):
    """Of the fitted table's columns, for `Imputer.encode`."""

    name = "summary"

    mean: Annotated[Tensor, Form("columns")]
    deviation: Annotated[Tensor, Form("columns")]
    categorical: tuple[int, ...]
    levels: Annotated[tuple[Tensor, ...], Form(None)]  # of each of those, ascending

    def is_consistent(self) -> bool:
        ascending = all((own.diff() > 0).all() for own in self.levels)
        return ascending and len(self.levels) == len(self.categorical)

    @classmethod
    def of(cls, x: Tensor, encoding: Encoding) -> Self:
        categorical = tuple(positions(~encoding.numbers))
        levels = tuple(x[:, j][~x[:, j].isnan()].unique().double() for j in categorical)
        return cls(*moments(x)[:2], categorical, levels)


@dataclass(frozen=True, eq=False)
class Model(Part):
    """Stages that each fill some columns. One stage's fills are evidence for the next."""

    name = "model"

    stages: tuple[Stage, ...]
    summary: Summary | None  # None in a model that only serves one call of `impute`
    clock: Clock | None  # with `time` or `group`
    n_rows: int | None  # of the table that was fitted, if that is known
    outlying: tuple[int, ...] = ()  # the columns in which that table had outliers
    # What may pad a series at its ends: "nan", and "zero" unless that table had rows of zeros.
    padded_by: tuple[str, ...] = ()
    leaves_empty_rows: tuple[str, ...] = ()  # in "files" and in "frames"; with `censored` only
    equations: Equations | None = None  # for draws; see `Fitted.equations`

    def named_sizes(self) -> dict[str, int]:
        heaps = len(self.equations.heaped) if self.equations else 0
        predictors = 1 + heaps + len(self.encoding.source) * (2 if self.clock else 1)
        return {"columns": len(self.encoding.first), "predictors": predictors}

    def is_consistent(self) -> bool:
        columns = self.equations.columns if self.equations else ()
        return all(j in range(len(self.encoding.first)) for j in columns)

    @property
    def encoding(self) -> Encoding:
        return self.stages[-1].encoding

    @property
    def reference(self) -> Reference | None:
        return self.stages[-1].reference

    @property
    def device(self) -> torch.device:
        return self.encoding.scale.device

    @property
    def reach(self) -> float | None:
        """In the stamps' unit: rows further than this from a row never change its result."""
        reaches = [stage.reach for stage in self.stages if stage.reach is not None]
        return sum(reaches) + self.stages[-1].rules.joint_reach if reaches else None

    @property
    def side(self) -> Tensor | None:
        """For each column: 1 if it is censored below, -1 above, and else 0. None if none is."""
        return self.stages[0].rules.side

    def known_values(self) -> Tensor:
        """The rows that it holds, or else some values of each column; NaN or inf for none."""
        support = self.stages[-1].rules.support
        if self.reference:
            return self.reference.values
        return support.quantiles.T if support else self.encoding.bounds

    def snapping(self, snap: bool) -> Self:
        """With or without `snap`. What it needs follows from the rows, so a model can gain it."""
        *earlier, last = self.stages
        rules = last.rules_for_draws if snap else last.rules
        rules = rules.replace(snap=snap and rules.support is not None)
        return self.replace(stages=(*earlier, last.replace(rules=rules)))
