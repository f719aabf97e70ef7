"""Fit the vector autoregression of `smoother` to a grid with gaps, by EM.

Each step's *change* is regressed on the last levels, the last changes and the inputs, by ridge
with GCV. Shrinking it all leaves a random walk, whose fills are straight lines.
"""

import torch
from torch import Tensor

from ..._core.columnwise import running_sum
from ..._core.constants import LEAST_VARIANCE
from ..._core.linalg import ridge
from ..._core.linalg.cholesky import inverse_root
from ..feature_groups import LARGEST_GROUP
from .smoother import Grid, expected_moments

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)  # of a regressor's own variance
OWN_PENALTY = 8.0  # in steps: the cap on the penalty of a column's own lags


def random_walk(grid: Grid, variance: Tensor, order: int) -> Tensor:
    """The weights of independent random walks, whose steps have this variance (features,)."""
    width, terms = len(variance), (order + 1) * len(variance) + grid.inputs.shape[1]
    weights = variance.new_zeros(order + 1, width, terms)
    white = torch.diag((variance + LEAST_VARIANCE).rsqrt())
    weights[0, :, :width] = torch.diag(torch.ones_like(variance))
    weights[1:, :, : 2 * width] = torch.cat([white, -white], 1)
    return weights


def improve(grid: Grid, weights: Tensor, anchor: float, passes: int, robust: bool) -> Tensor:
    """The weights after some passes of EM. See `expected_moments` for `robust`."""
    order = len(weights) - 1
    usable = torch.stack([grid.age >= k for k in range(order + 1)]).to(weights.dtype)
    counts = usable @ grid.seen.to(weights.dtype)
    for turn in range(passes):
        # A step with many earlier ones also teaches the models that use fewer.
        moments = running_sum(
            expected_moments(grid, weights, anchor, robust and turn > 0).flip(0)
        ).flip(0)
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
