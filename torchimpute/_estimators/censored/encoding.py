"""The encoding of a table with censored columns: their logs, their scales and their bounds."""

import torch
from torch import Tensor

from ..._core.columnwise import extremes
from ..._core.encodings.bounds import find_bounds
from ..._core.encodings.log_choice import choose_logs
from ..._core.encodings.outliers import unbounded
from ..._core.holdout.holdout import MOST_ROWS
from ..._core.training import Training
from .learning import PRIOR_ROWS


def for_censored(training: Training) -> Training:
    """Positive censored columns are logged, and the bounds are open on the censored side."""
    assert training.limits is not None
    x, cells, plain = training.x, training.batch.limits, training.encoding
    side, limit = (own.to(x.device) for own in training.limits[:2])
    given = torch.cat([limit[None], *(() if cells is None else (cells,))])
    counts = (~x.isnan()).sum(0)
    least = extremes(x)[0].where(counts > 0, torch.inf)
    least = least.minimum(given.nan_to_num(torch.inf).amin(0).where(side > 0, torch.inf))
    sample, finite = training.holdout.truth[:MOST_ROWS], least.where(least < 1e308, torch.nan)
    log = choose_logs(sample, finite, plain.numbers, side != 0, training.backend)
    encoding = plain.with_log(x, log) if log else plain
    logged = (side != 0) & (least > 0) & (counts > 0)
    scale = moderate(encoding.scale, counts[encoding.source], logged[encoding.source])

    (low, high), (lowest, highest) = find_bounds(x, training.options, True), unbounded(x)
    if training.options.bounds in ("auto", "observed"):
        # A column of no negative values keeps to that. Its cells' own limits may lie anywhere.
        low = low.where(side <= 0, lowest.masked_fill(least >= 0, 0.0))
        high = high.where(side >= 0, highest)
        if cells is not None:
            low, high = low.where(side >= 0, lowest), high.where(side <= 0, highest)
    low = low.fmax(limit.where(side < 0, torch.nan))
    high = high.fmin(limit.where(side > 0, torch.nan))
    low, high = low.minimum(high).where(side > 0, low), high.maximum(low).where(side < 0, high)
    bounds = torch.stack([low, high]).where(side != 0, unbounded(x))
    return training.replace(encoding=encoding.replace(scale=scale, bounds=bounds))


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
