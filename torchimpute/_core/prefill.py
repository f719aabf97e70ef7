"""A first guess at every gap: the conditional mean of a Gaussian."""

import torch
from torch import Tensor

from .gaps import Gaps
from .resolvent import inverse


def condition(
    z: Tensor, observed: Tensor, mean: Tensor, precision: Tensor, n_gaps: int, spread: bool
) -> tuple[Tensor, Tensor]:
    """zₘ = μₘ - Pₘₘ⁻¹ Pₘₒ (zₒ - μₒ), for a row's missing (m) and observed (o) features.

    Returns z with its gaps filled and, if `spread` is asked for, the conditional covariances
    Pₘₘ⁻¹ summed over the rows, (features, features), which EM needs.
    """
    gaps = Gaps.of(observed, n_gaps)
    both = gaps.real[:, :, None] & gaps.real[:, None]
    block = precision[gaps.index[:, :, None], gaps.index[:, None]]
    covariance = inverse(block.where(both, torch.eye(n_gaps, dtype=z.dtype, device=z.device)))
    pull = gaps.take((((z - mean) * observed) @ precision)[:, None])
    filled = z.where(observed, mean - gaps.put(pull @ covariance)[:, 0])
    if not spread:
        return filled, z.new_empty(0)
    return filled, gaps.indicators().T @ gaps.put(covariance).flatten(0, 1)
