"""Fit the factor model of a wide table, with as many factors as its hidden cells gain from."""

import torch
from torch import Tensor

from ..._core.linalg.factors import Factors, principal_components

RANKS = (16, 32, 64, 128)
LEAST_RANK_GAIN = 0.03  # of the hidden cells' squared error, for another doubling to be tried
LEAST_STEP_GAIN = 0.02  # of it, for another step
MOST_STEPS = 12  # at each rank
SEARCH_FEATURES = 1024  # at most this many choose the rank; they fix the scores well enough


def fit_factors(z: Tensor, shown: Tensor, hidden: Tensor) -> Factors:
    """From the `shown` cells alone, so that no guess is ever evidence."""
    stride = -(-z.shape[1] // SEARCH_FEATURES)
    model = _grow(*(part[:, ::stride].contiguous() for part in (z, shown, hidden)))
    if stride == 1:
        return model
    scores = model.scores(z[:, ::stride], shown[:, ::stride])
    return model.update(z, shown, scores, model.noise.repeat_interleave(stride)[: z.shape[1]])


def _grow(z: Tensor, shown: Tensor, hidden: Tensor) -> Factors:
    """Double the rank until that no longer clearly helps the hidden cells."""
    width = z.shape[1]
    model = best = Factors(z.new_zeros(width, 1), z.new_zeros(width, 1), z.new_ones(width))
    least, fitted = torch.inf, torch.zeros_like(z)
    for rank in sorted({min(rank, max(1, 3 * min(z.shape) // 4)) for rank in RANKS}):
        model, error = _add_factors(model, (z - fitted) * shown, shown, rank), torch.inf
        scores = model.scores(z, shown)
        for step in range(MOST_STEPS):
            model = model.update(z, shown, scores, model.noise)
            scores = model.scores(z, shown)
            fitted = scores.mean @ model.loadings.T
            before, error = error, float((fitted - z)[hidden].square().sum())
            if step >= 2 and not error < before * (1 - LEAST_STEP_GAIN):
                break
        if error <= least * (1 + LEAST_STEP_GAIN):  # spare factors are shrunk, and cost only time
            best = model
        if not error < least * (1 - LEAST_RANK_GAIN):
            break
        least = error
    return best


def _add_factors(model: Factors, residuals: Tensor, shown: Tensor, rank: int) -> Factors:
    """The model with the residuals' principal components as further factors, up to `rank`."""
    count = rank + 1 - model.loadings.shape[1]
    _, scores = principal_components(residuals / model.noise.sqrt(), count)
    new = residuals.T @ scores / shown.sum(0).clamp_min(1).double().sqrt()[:, None]
    return Factors(
        torch.cat([model.loadings, new], 1),
        torch.cat([model.loading_variance, torch.zeros_like(new)], 1),
        model.noise / 2,
    )
