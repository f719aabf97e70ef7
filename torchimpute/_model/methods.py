"""A method says what one stage is made of."""

from collections.abc import Callable
from typing import NamedTuple

from .._core.batch import Limits
from .._core.estimator import Estimator
from .._core.training import Training
from .._estimators.censored.encoding import for_censored
from .._estimators.censored.estimator import Censored
from .._estimators.column_mean import ColumnMean
from .._estimators.columns.estimator import ColumnNeighbors
from .._estimators.mixture.estimator import Mixture
from .._estimators.neighbors.estimator import Neighbors
from .._estimators.replicates.estimator import Replicates
from .._estimators.temporal.across import AcrossUnits
from .._estimators.temporal.estimator import AlongTime
from .._estimators.temporal.nearby import Nearby
from .._estimators.units import UnitLevels
from .._options import Options
from .encoding import with_logs, with_scores


class Method(NamedTuple):
    estimators: list[type[Estimator]]  # those that apply are fitted, in this order
    encoding: list[Callable[[Training], Training]]  # what it changes in the plain one
    published: bool = False  # then no cell is an outlier, and fills have no bounds by default
    blended: bool = True  # or else the first estimator that applies answers alone


IN_CONTEXT: list[type[Estimator]] = [AcrossUnits, AlongTime, Nearby, UnitLevels]
DEFAULT = Method(
    [ColumnMean, ColumnNeighbors, Mixture, Neighbors, *IN_CONTEXT], [with_logs, with_scores]
)
PUBLISHED = Method([Neighbors, *IN_CONTEXT], [with_scores], published=True)
CENSORED = Method([Replicates, Censored], [for_censored], blended=False)


def methods(options: Options, limits: Limits | None) -> list[Method]:
    """For each stage. The censored columns go first, and the next stage fills any others."""
    usual = DEFAULT if options.method == "auto" else PUBLISHED
    if options.keep_rows is False:
        usual = usual._replace(estimators=[e for e in usual.estimators if e is not Neighbors])
    if limits is None:
        return [usual]
    return [CENSORED] if limits.side.all() else [CENSORED, usual]
