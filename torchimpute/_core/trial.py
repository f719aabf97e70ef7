"""A trial: hide known cells, fill them, and score the fills. `fit` and `evaluate` both run one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .encodings import Encoding

NINETY = 1.645  # deviations on each side of a 90% interval

# From a table to some of its rows, and the cells to hide in them.
Hiding = Callable[[Tensor], tuple[Tensor, Tensor]]


class Trial(NamedTuple):
    """Some rows of a table, in the user's units or encoded. Scores are by column."""

    rows: Tensor  # (rows,) where they lie in the table
    truth: Tensor  # (rows, columns)
    hidden: Tensor  # (rows, columns)

    @staticmethod
    def of(x: Tensor, hiding: Hiding) -> "Trial":
        rows, hidden = hiding(x)
        return Trial(rows, x[rows], hidden)

    @property
    def shown(self) -> Tensor:
        """The rows to fill: those of the trial, with NaN at the hidden cells too."""
        return self.truth.masked_fill(self.hidden, torch.nan)

    def encoded(self, encoding: Encoding) -> "Trial":
        return Trial(self.rows, encoding.encode(self.truth)[0], self.hidden[:, encoding.source])

    def mean(self, cells: Tensor) -> Tensor:
        """The mean over each column's hidden cells; NaN where it has none."""
        return cells.double().where(self.hidden, 0.0).sum(0) / self.hidden.sum(0)

    def squared_error(self, filled: Tensor) -> Tensor:
        return self.mean((filled - self.truth).square())

    def coverage(self, filled: Tensor, std: Tensor) -> Tensor:
        """The share of the hidden cells inside their 90% interval."""
        return self.mean((filled - self.truth).abs() <= NINETY * std)
