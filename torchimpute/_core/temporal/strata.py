"""Blend weights and variance gains for each stratum of each column, from the hidden cells.

The first estimate is the row-wise fill. The last two strata hold the cells whose unit has no value.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..linalg.simplex import least_on_simplex
from ..parts import Part
from ..trial import NINETY
from .timeline import sort_by

STRATUM_CELLS = 40  # the weight of the other columns' experience in a stratum
COLUMN_CELLS = 40  # and of the column's own in the other strata
GAIN_CELLS = 50
COVERED = 0.91  # over 90%, as the blend has been fitted to the same cells
OUTLIER = 5.0  # a squared error this many times the usual counts half
TINY = 1e-12


@dataclass(frozen=True, eq=False)
class StratifiedBlend(Part):
    name = "stratified_blend"

    weights: Tensor  # (strata, features, estimates) convex
    gain: Tensor  # (strata, features)

    @staticmethod
    def fit(
        estimates: Tensor,
        variances: Tensor,
        strata: Tensor,
        truth: Tensor,
        hidden: Tensor,
        source: Tensor,
        n_strata: int,
    ) -> "StratifiedBlend":
        """Features with the same `source` (features,) are one column's, and share their weights."""
        row, feature = hidden.nonzero().unbind(1)
        errors = estimates[row, :, feature] - truth[row, feature, None]
        stratum, column, width = strata[row, feature].long(), source[feature], int(source.max()) + 1
        weights = _weights(errors, stratum * width + column, n_strata, width)[:, source]
        blend = StratifiedBlend(weights, torch.ones_like(weights[..., 0]))
        z, variance = blend.apply(estimates, variances, strata)
        ratios = ((z - truth).square() / variance)[row, feature]
        gain = torch.ones_like(blend.gain)
        for labels, shape in (
            (0 * stratum, (1, 1)),
            (feature, (1, len(source))),
            (stratum, (n_strata, 1)),
        ):
            left = ratios / gain[stratum, feature]
            gain = gain * _gain(left, labels, shape[0] * shape[1]).view(shape)
        return replace(blend, gain=gain)

    def apply(self, estimates: Tensor, variances: Tensor, strata: Tensor) -> tuple[Tensor, Tensor]:
        """The fills and their variance, both (rows, features).

        `estimates` is (rows, estimates, features). `variances` is (rows, 2, features): that of the
        row-wise fill, and that of the others.
        """
        cells = strata.long(), torch.arange(strata.shape[1], device=strata.device)
        weights = self.weights[cells].mT
        z = (weights * estimates).sum(1)
        disagreement = (weights * (estimates - z[:, None]).square()).sum(1)
        variance = variances[:, 1].lerp(variances[:, 0], weights[:, 0]) + disagreement
        return z, self.gain[cells] * (variance + TINY)


def _weights(errors: Tensor, cell: Tensor, n_strata: int, width: int) -> Tensor:
    """The convex weights with the least squared error; (strata, columns, estimates)."""
    n, sizes = errors.shape[1], errors.square().amin(1) + errors.square().mean(1) / 100
    zeros = errors.new_zeros(n_strata * width)
    counts = zeros.index_add(0, cell, torch.ones_like(sizes))
    usual = zeros.index_add(0, cell, sizes) / counts.clamp_min(1) + TINY
    errors = errors * (1 + sizes / (OUTLIER * usual[cell])).rsqrt()[:, None]
    own = errors.new_zeros(len(zeros), n, n).index_add(0, cell, errors[:, None] * errors[..., None])
    own, counts = own.view(n_strata, width, n, n), counts.view(n_strata, width, 1, 1)
    shapes = own / (own.diagonal(0, 2, 3).mean(2)[..., None, None] + TINY) * counts

    # With nothing to go by, trust the context; or the row-wise fill, where the unit has no value.
    eye = torch.eye(n, dtype=errors.dtype, device=errors.device)
    default = (1 + eye * (1 - eye[1]) / 4).repeat(n_strata, 1, 1, 1)
    default[-2:] = 1 + eye * (1 - eye[0]) / 4
    by_column = _relative(shapes[:-2].sum(0) + 1e-3 * default[0]).repeat(n_strata, 1, 1, 1)
    by_column[-2:] = default[-2:]
    by_stratum = _relative(shapes.sum(1, keepdim=True) + 1e-3 * default)
    known = counts.sum(1, keepdim=True).clamp_max(STRATUM_CELLS)
    total = counts * _relative(own) + known * by_stratum + COLUMN_CELLS * by_column
    return least_on_simplex(total.view(-1, n, n)).view(n_strata, width, n)


def _relative(squares: Tensor) -> Tensor:
    """Matrices of the errors' products, scaled so that the best estimate's error is 1."""
    squares = squares + TINY * torch.eye(squares.shape[-1], device=squares.device)
    return squares / squares.diagonal(0, -2, -1).amin(-1)[..., None, None]


def _gain(ratios: Tensor, labels: Tensor, count: int) -> Tensor:
    """The factor that makes ± 1.645 deviations cover 90% under each label, shrunk towards 1."""
    sizes = labels.bincount(minlength=count)
    ordered = torch.cat([ratios[sort_by(labels, ratios)], ratios.new_ones(1)])
    quantile = ordered[sizes.cumsum(0) - sizes + (COVERED * sizes).long()]
    return (quantile / NINETY**2).clamp(1e-4, 1e4) ** (sizes.double() / (sizes + GAIN_CELLS))
