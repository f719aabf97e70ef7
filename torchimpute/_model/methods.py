"""A method is a list of estimators, and a choice of donors for them."""

from typing import NamedTuple

from .._core.estimators import local_ridge
from .._core.estimators.column_mean import ColumnMean
from .._core.estimators.contract import Estimator, GlobalEstimator
from .._core.estimators.gaussian import Gaussian
from .._core.estimators.published import LeastSquares, NeighborMean, Tikhonov
from .._core.estimators.wide.estimator import ColumnNeighbors


class Method(NamedTuple):
    estimators: list[type[Estimator]]
    n_neighbors: int
    # As published, the donors are the complete rows, no cell is wild and fills have no bounds.
    published: bool = True


# The first of these that applies makes the donors' first guesses.
GUESSERS: list[type[GlobalEstimator]] = [ColumnNeighbors, Gaussian, ColumnMean]

METHODS = {
    "auto": Method([local_ridge.LocalRidge, *GUESSERS], local_ridge.NEIGHBORS, published=False),
    "rlls": Method([Tikhonov], 20),
    "lls": Method([LeastSquares], 20),
    "knn": Method([NeighborMean], 5),
}
