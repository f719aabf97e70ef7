"""The encoding of a table with censored columns: their logs, their scales and their bounds."""

import torch
from torch import Tensor

from ..._core.columnwise import extremes, quantiles, sort_columns
from ..._core.constants import FEWEST_CELLS
from ..._core.encodings.bounds import find_bounds
from ..._core.encodings.log_choice import choose_logs
from ..._core.encodings.outliers import mask_outliers, tighter, unbounded
from ..._core.holdout.holdout import MOST_ROWS
from ..._core.training import Training
from .cells import STRAY_SHARE, last_values
from .learning import PRIOR_ROWS

NEGLIGIBLE = 0.1  # of a column's median: a reading this far under 0 is noise about 0
FEWEST_LEVELS = 10  # among fewer distinct values, such as ratings, a frequent 0 is one more
FARTHEST = 100  # no fill lies further than this factor beyond the last reading


def for_censored(training: Training) -> Training:
    """Positive censored columns are logged, and the bounds are open on the censored side."""
    assert training.limits is not None
    x, cells, plain = training.x, training.batch.limits, training.encoding
    side, limit = (own.to(x.device) for own in training.limits[:2])
    given = torch.cat([limit[None], *(() if cells is None else (cells,))])
    given = given.nan_to_num(torch.inf).amin(0).where(side > 0, torch.inf)
    logged = (side != 0) & (given > 0) & _is_positive(x.double(), side)
    # A reading under the floor has no logarithm that could be trusted, and becomes an outlier.
    floor = last_values(x.double().log().where(x > 0, torch.nan)).exp().minimum(given) / FARTHEST
    lowest, highest = unbounded(x)
    outlier_bounds = torch.stack([floor.where(logged, lowest), highest])
    x, sample = (mask_outliers(t, outlier_bounds) for t in (x, training.holdout.truth[:MOST_ROWS]))
    plain = plain.replace(outlier_bounds=tighter(plain.outlier_bounds, outlier_bounds))

    counts, (least, most) = (~x.isnan()).sum(0), extremes(x)
    least = least.where(counts > 0, torch.inf).minimum(given)
    finite = least.where(least < 1e308, torch.nan)
    log = choose_logs(sample, finite, plain.numbers, side != 0, training.backend)
    encoding = plain.with_log(x, log) if log else plain
    scale = moderate(encoding.scale, counts[encoding.source], logged[encoding.source])

    low, high = find_bounds(x, training.options, True)
    if training.options.bounds in ("auto", "observed"):
        # A column without negative values gets no negative fill, unless its cells have limits.
        low = low.where(side <= 0, floor.where(logged, lowest.masked_fill(least >= 0, 0.0)))
        ceiling = FARTHEST * most.fmax(limit)
        high = high.where(side >= 0, ceiling.where(logged, highest))
        if cells is not None:
            low, high = low.where(side >= 0, lowest), high.where(side <= 0, highest)
    low = low.fmax(limit.where(side < 0, torch.nan))
    high = high.fmin(limit.where(side > 0, torch.nan))
    low, high = low.minimum(high).where(side > 0, low), high.maximum(low).where(side < 0, high)
    bounds = torch.stack([low, high]).where(side != 0, unbounded(x))
    encoding = encoding.replace(scale=scale, bounds=bounds)
    return training.replace(batch=training.batch._replace(x=x), encoding=encoding)


def _is_positive(x: Tensor, side: Tensor) -> Tensor:
    """True for the columns of amounts, which may hold zeros and small negative readings too.

    Those count as readings under a lower limit. A few larger negative values are allowed as errors.
    """
    count, positive = (~x.isnan()).sum(0), x.where(x > 0, torch.nan)
    forgiven = (STRAY_SHARE * count).long() + (count >= FEWEST_CELLS)
    ordered = sort_columns(positive)
    levels = ((ordered.diff() > 0) & (ordered[:, 1:] < torch.inf)).sum(1) + 1
    smooth = levels >= (x > 0).sum(0).clamp(2, FEWEST_LEVELS)
    small = x >= -NEGLIGIBLE * quantiles(positive, 0.5)[0]
    slips = (x <= 0) & ~(small & smooth & (side > 0))
    return (x > 0).any(0) & (slips.sum(0) <= forgiven)


def moderate(scale: Tensor, counts: Tensor, logged: Tensor) -> Tensor:
    """The columns' deviations, with those of plain logs shrunk to their median (Smyth, 2004).

    Logs share a unit. Two values that happen to agree then do not pin down a column's gaps, and a
    column with one value is not taken for a constant.
    """
    judged = logged & (scale > 0)
    if not judged.any():
        return scale
    squares = counts * scale.square() + PRIOR_ROWS * scale[judged].median().square()
    return (squares / (counts + PRIOR_ROWS)).sqrt().where(judged | logged & (counts == 1), scale)
