"""A holdout: known cells that are hidden, filled and scored. `fit` and `evaluate` both have one."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..constants import NINETY

HIDDEN_SHARE = 0.1  # in `fit`
MOST_ROWS = 4096  # that an estimator needs to learn a few numbers for each pair of features
MOST_CELLS = 2**18  # that `fit` scores
LEAST_GAIN = 0.003  # of the hidden cells' error, for a step of an iteration to count

State = TypeVar("State")


def sample_size(features: int) -> int:
    """How many rows `fit` can afford to fill several times over."""
    return min(MOST_ROWS, max(64, MOST_CELLS // features))


class Holdout(NamedTuple):
    """Some rows of a table, in the user's units or encoded. The first few are a fair sample."""

    rows: Tensor  # (rows,) where they lie in the table
    truth: Tensor  # (rows, columns)
    hidden: Tensor  # (rows, columns)
    copies: float = 1.0  # how many of the rows there are for each distinct one

    @property
    def shown(self) -> Tensor:
        """The rows to fill: these rows with NaN at the hidden cells too."""
        return self.truth.masked_fill(self.hidden, torch.nan)

    def select(self, chosen: Tensor | slice) -> "Holdout":
        return Holdout(self.rows[chosen], self.truth[chosen], self.hidden[chosen], self.copies)

    def hide(self, x: Tensor) -> Tensor:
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


def stop_early(steps: Iterable[tuple[State, float]], patience: int) -> State:
    """The best of some states and their errors. It stops after `patience` steps without a gain."""
    remaining = iter(steps)
    (best, least), waited = next(remaining), 0
    for state, error in remaining:
        if error < least * (1 - LEAST_GAIN):
            best, least, waited = state, error, 0
        elif (waited := waited + 1) >= patience:
            break
    return best
