"""What each cell of a censored column says: a value, that it is past a limit, or nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.batch import Batch
from ..._core.columnwise import sort_columns
from ..._core.encodings.encoding import Encoding
from ..._core.training import Training

NO_LIMIT = 1e3  # in z: a limit this far out tells nothing of a value
# A stray is a reading that lies apart from the others, past the limit. See `last_values`.
STRAY_SHARE = 0.02  # a column may have one stray, and this share of its values more
NEXT_VALUES = 10
APART = 1.5  # times the span of the next values. At a hard limit such a jump has chance 10⁻⁴
FEWEST_VALUES = 20  # a column with fewer keeps its strays


class Cells(NamedTuple):
    """The rows that a fit learns from, encoded."""

    z: Tensor  # (rows, features)
    observed: Tensor
    side: Tensor  # (features,) 1 below, −1 above, and 0 where gaps are ordinary
    limit: Tensor  # (features,) those that were given, and else NaN
    limits: Tensor  # (rows, features) likewise

    @staticmethod
    def of(training: Training) -> "Cells":
        """A stray reading beyond the limit counts as a gap, so that it cannot move the limit."""
        assert training.limits is not None
        encoding, rows, batch = training.encoding, training.some_rows, training.batch
        z, observed = training.z[rows], training.known[rows]
        side, limit = (own.to(z.device) for own in training.limits[:2])
        side, limit = side[encoding.source] * (encoding.scale > 0), encoding.place(limit[None])[0]
        if batch.keys is None or batch.keys.stamp is not None:  # a whole unit may truly be lower
            last = last_values((side * z).where(observed, torch.nan))
            observed = observed & ((side * z >= last) | (observed.sum(0) < FEWEST_VALUES))
        x = batch.x if training.given is None else training.given
        own = Batch(x[rows], None, None if batch.limits is None else batch.limits[rows])
        # A few such readings may be typing errors, so they do not count as censored either.
        aside = ~own.x.isnan()[:, encoding.source] & ~observed
        slips = aside & (aside.sum(0) <= 1 + STRAY_SHARE * observed.sum(0))
        limits = (side * NO_LIMIT).where(slips, cell_limits(own, encoding, side))
        return Cells(z * observed, observed, side, limit, limits)


def cell_limits(batch: Batch, encoding: Encoding, side: Tensor) -> Tensor:
    """Each cell's own limit in z, or NaN; (rows, features).

    An outlier is a gap to the model. On the censored side it is under the limit like any other,
    as a reading of 0 is. On the other side it gets `NO_LIMIT`, so that it tells nothing.
    """
    x = batch.x.detach()
    across = ~encoding.inliers(x)[:, encoding.source] & (side * encoding.place(x) > 0)
    limits = torch.nan if batch.limits is None else encoding.place(batch.limits)
    return (side * NO_LIMIT).where(across, limits)


def last_values(x: Tensor) -> Tensor:
    """Each column's least value but for a few that lie apart under the rest; inf if it has none."""
    ordered, count = sort_columns(x), (~x.isnan()).sum(0)[:, None]
    places = torch.arange(min(len(x), 2 + int(STRAY_SHARE * len(x))), device=x.device)
    values = ordered[:, places]
    # The span reaches past any ties, since rounded values are all a step apart.
    ends = torch.searchsorted(ordered, values, right=True)
    ends = ends.maximum(places + (count // 2).clamp_max(NEXT_VALUES)).clamp_max(len(x) - 1)
    apart = values.diff(prepend=values[:, :1]) > APART * (ordered.gather(1, ends) - values)
    apart &= (places <= 1 + STRAY_SHARE * count) & (count >= 4)
    return values.gather(1, (places * apart).amax(1, keepdim=True))[:, 0]
