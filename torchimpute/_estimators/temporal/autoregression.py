"""Fit the vector autoregression of `smoother` to a grid with gaps, by EM.

Each step's *change* is regressed on the last levels, the last changes and the inputs, by ridge
with GCV. Shrinking it all leaves a random walk, whose fills are straight lines.

A column that is absent for whole seasons comes last in its group, and follows the columns before
it without acting on them. Its equation is learnt where it is read. EM over its absences would learn
from its own first guess, a straight line, that nothing moves the column.
"""

import torch
from torch import Tensor

from ..._core.columnwise import earliest_true, latest_true, running_sum
from ..._core.constants import LEAST_VARIANCE
from ..._core.linalg import ridge
from ..._core.linalg.cholesky import inverse_root
from ..._core.timeline import changes, ends
from ..feature_groups import LARGEST_GROUP
from .smoother import Grid, expected_moments

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)  # of a regressor's own variance
OWN_PENALTY = 8.0  # in steps: the cap on the penalty of a column's own lags
LONG_GAP = 48  # steps; a longer run of gaps is an absence
SEASONAL = 0.2  # of the steps: a column's absences that earn it an equation of its own
MOST_APART = 3  # fits for such columns, which share them if they are more
DOUBT = 0.3  # in steps: the penalty on a regressor, by how far it strays in those absences


def random_walk(grid: Grid, variance: Tensor, order: int) -> Tensor:
    """The weights of independent random walks, whose steps have this variance (features,)."""
    width, terms = len(variance), (order + 1) * len(variance) + grid.inputs.shape[1]
    weights = variance.new_zeros(order + 1, width, terms)
    white = torch.diag((variance + LEAST_VARIANCE).rsqrt())
    weights[0, :, :width] = torch.diag(torch.ones_like(variance))
    weights[1:, :, : 2 * width] = torch.cat([white, -white], 1)
    return weights


def absences(seen: Tensor, age: Tensor, left: Tensor) -> Tensor:
    """True in the long gaps of the seasonal columns, while others are read; (steps, features)."""
    index = torch.arange(len(seen), device=seen.device)[:, None]
    back = (index - latest_true(seen)).minimum(age[:, None] + 1)
    long = back + (earliest_true(seen) - index).minimum(left[:, None] + 1) > LONG_GAP + 1
    long &= ~long.all(1, keepdim=True)
    return long & (long.sum(0) > SEASONAL * len(seen)) & ~long.all(0)


def improve(grid: Grid, weights: Tensor, anchor: float, passes: int, robust: bool) -> Tensor:
    """The weights after some passes of EM. See `expected_moments` for `robust`.

    They are triangular in a step's own features, so the last rows can be learnt apart.
    """
    absent, (size, width, n_terms) = absences(grid.seen, grid.age, grid.left), weights.shape
    steady = max(1, width - int(absent.any(0).flip(0).cumprod(0).sum()))
    feature = torch.arange(n_terms, device=weights.device) % width  # the constant's is 0
    learnt, used = torch.zeros_like(weights), feature < steady
    part = _part(grid, torch.ones_like(absent[:, 0]), used)
    learnt[:, :steady, used] = _passes(part, weights[:, :steady, used], anchor, passes, robust)
    each = max(1, -(-(width - steady) // MOST_APART))
    for first in range(steady, width, each):
        own, terms = slice(first, first + each), grid.terms(size - 1)
        used, away = feature < own.stop, absent[:, own].all(1)
        strays = ((terms[away] - terms[~away].mean(0)) * (feature < first))[:, used]
        penalty = strays.T @ strays * (feature[used] == feature[used, None])
        part, start = _part(grid, ~away, used), weights[:, : own.stop, used]
        found = _passes(part, start, anchor, passes, robust, DOUBT * penalty / max(1, len(strays)))
        learnt[:, own, used] = found[:, own]
    return learnt


def _part(grid: Grid, steps: Tensor, terms: Tensor) -> Grid:
    """With these steps alone, and the features that these terms have."""
    first, last = ends(changes(((grid.age == 0) | ~steps).cumsum(0)[steps]))
    index = torch.arange(len(first), device=first.device)
    values, seen, inputs = (own[steps][:, terms[: own.shape[1]]] for own in grid[:3])
    return Grid(values, seen, inputs, index - first, last - index)


def _passes(
    grid: Grid, weights: Tensor, anchor: float, passes: int, robust: bool, extra: Tensor | int = 0
) -> Tensor:
    order = len(weights) - 1
    usable = torch.stack([grid.age >= k for k in range(order + 1)]).to(weights.dtype)
    counts = usable @ grid.seen.to(weights.dtype)
    for turn in range(passes):
        # A step with many earlier ones also teaches the models that use fewer.
        moments = expected_moments(grid, weights, anchor, robust and turn > 0)
        moments = running_sum(moments.flip(0)).flip(0) + extra
        models = []
        for k in range(order + 1):
            if counts[k].max() > k + 2:
                models.append(_maximize(moments[k] / usable[k].sum(), counts[k], k, order))
            else:
                models.append(models[-1] if k > 1 else weights[k])
        weights = torch.stack(models)
    return weights


def _maximize(moments: Tensor, counts: Tensor, lags: int, order: int) -> Tensor:
    """The model that uses `lags` earlier steps, from the mean of v vᵀ; (features, terms)."""
    width = len(counts)
    eye = torch.eye(len(moments), dtype=moments.dtype, device=moments.device)
    levels = eye[: (lags + 1) * width]
    steps = levels[:-width] - levels[width:]
    target = steps[:width] if lags else levels
    regressors = torch.cat(
        [levels[width : 2 * width], steps[width:], eye[(order + 1) * width : -1]]
    )
    target, regressors = (part - part @ moments[:, -1:] * eye[-1] for part in (target, regressors))
    scale = (((regressors @ moments) * regressors).sum(1) + LEAST_VARIANCE).rsqrt()
    regressors = regressors * scale[:, None]
    slopes = _ridge(
        regressors @ moments @ regressors.T,
        target @ moments @ regressors.T,
        ((target @ moments) * target).sum(1),
        counts,
    )
    residual = target - slopes @ regressors
    covariance = residual @ moments @ residual.T
    # Few values cannot pin a correlation down, nor show that a variance is small.
    margin = covariance.diag() / (counts + 1) + (counts < 3) + LEAST_VARIANCE
    return inverse_root(covariance + torch.diag(margin)) @ residual


def _ridge(gram: Tensor, cross: Tensor, total: Tensor, counts: Tensor) -> Tensor:
    """Each feature's slopes, averaged over the penalties by GCV; (features, regressors)."""
    width, size = cross.shape
    if not size:
        return cross
    index, counts = torch.arange(size, device=gram.device), counts.clamp_min(1)[:, None]
    own = index % width == index[:width, None]
    penalty = gram.new_tensor(PENALTIES)[:, None].expand(width, -1, size)
    penalty = penalty.where(~own[:, None], penalty.minimum(OWN_PENALTY / counts[..., None]))
    slopes, root = ridge.posterior(gram, cross[:, None, :, None], penalty)
    slopes = slopes[..., 0]  # (features, penalties, regressors)
    error = total[:, None] - (slopes * (cross[:, None] + penalty * slopes)).sum(2)
    freedom = size - (root.square().sum(2) * penalty).sum(2)
    weights = ridge.gcv_weights(error.clamp_min(0) + LEAST_VARIANCE, freedom, counts, 0.25)
    if width > LARGEST_GROUP:  # one penalty for all, so that they forecast their common part alike
        weights = weights.mean(0, keepdim=True)
    return (weights[..., None] * slopes).sum(1)
