"""A trial: hide known cells, fill them, and score the fills. `fit` and `evaluate` both run one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

NINETY = 1.645  # deviations on each side of a 90% interval
HIDDEN_SHARE = 0.1  # in `fit`
MOST_ROWS = 4096
MOST_CELLS = 2**18


def trial_rows(features: int) -> int:
    """How many rows `fit` can afford to score."""
    return min(MOST_ROWS, max(64, MOST_CELLS // features))


class Trial(NamedTuple):
    """Some rows of a table, in the user's units or encoded. Scores are by column."""

    rows: Tensor  # (rows,) where they lie in the table
    truth: Tensor  # (rows, columns)
    hidden: Tensor  # (rows, columns)
    copies: float = 1.0  # how many of the rows there are for each distinct one

    @property
    def shown(self) -> Tensor:
        """The rows to fill: those of the trial, with NaN at the hidden cells too."""
        return self.truth.masked_fill(self.hidden, torch.nan)

    def select(self, chosen: Tensor | slice) -> "Trial":
        return Trial(self.rows[chosen], self.truth[chosen], self.hidden[chosen], self.copies)

    def conceal(self, x: Tensor) -> Tensor:
        """The whole table, with NaN at the hidden cells too."""
        return x.index_copy(0, self.rows, self.shown)

    def mean(self, cells: Tensor) -> Tensor:
        """The mean over each column's hidden cells; NaN where it has none."""
        return cells.double().where(self.hidden, 0.0).sum(0) / self.hidden.sum(0)

    def squared_error(self, filled: Tensor) -> Tensor:
        return self.mean((filled - self.truth).square())

    def coverage(self, filled: Tensor, std: Tensor) -> Tensor:
        """The share of the hidden cells inside their 90% interval."""
        return self.mean((filled - self.truth).abs() <= NINETY * std)


Hiding = Callable[[Tensor], Trial]  # the first rows of its trial are a fair sample of them all
