"""How much each estimate counts, as the hidden cells teach it.

Gaps fall into strata, each with weights of its own. A stratum is 2 · the gap's remoteness from its
unit's values + whether its row has other evidence. Without time or groups there is one stratum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from .calibration import Calibration, by_stratum
from .columnwise import totals_by
from .constants import FEWEST_CELLS, PRIOR_CELLS, ROUNDING, TINY
from .encodings.encoding import Encoding
from .estimator import NO_VALUE, Estimator, Prediction
from .holdout.holdout import Holdout
from .linalg.simplex import least_on_simplex
from .parts import Form, Part

N_STRATA = 2 * (NO_VALUE + 1)
CLEARLY = 1.5  # times the best squared error, from which a last resort is left out
RUN = 3  # cells along time that tell as much as one scattered cell
OUTLIER = 10.0  # a squared error this many times its column's mean counts half
BARRED = 1e3  # times the best squared error: what an estimate is charged to keep it out


class Estimates(NamedTuple):
    """What all of a stage's estimators say about some rows."""

    values: Tensor  # (rows, estimates, features)
    predictions: Sequence[Prediction]  # as each estimator gave it
    unfounded: Tensor  # (rows, features) True where none of them had anything to go on
    strata: Tensor | None  # (rows, features)

    @property
    def by_neighbors(self) -> Prediction | None:
        return next((each for each in self.predictions if each.neighbors is not None), None)


@dataclass(frozen=True, eq=False)
class Blend(Part):
    """A convex combination of the estimates, and the variance of its error."""

    name = "blend"

    weights: Annotated[Tensor, Form("strata", "estimates", "features")]
    calibration: Calibration | None = None

    def is_consistent(self) -> bool:
        return len(self.weights) in (1, N_STRATA)

    @classmethod
    def fit(
        cls, found: Estimates, holdout: Holdout, encoding: Encoding, estimators: Sequence[Estimator]
    ) -> Self:
        """The weights with the least squared error on each column's hidden cells in each stratum.

        They are drawn toward those that suit all the columns in the stratum, and toward those that
        suit the column in all the strata.
        """
        cells = [holdout.hidden]
        if found.strata is not None:
            cells = [holdout.hidden & (found.strata == stratum) for stratum in range(N_STRATA)]
        errors = found.values - holdout.truth[:, None]
        own = torch.stack([_error_products(errors, each, encoding) for each in cells])
        counts = torch.stack([each.sum(0)[encoding.first] for each in cells]).double()
        counts = counts[..., None, None]  # own is (strata, columns, estimates, estimates)

        # With few cells in a column, its own errors are mostly chance.
        scarcity = 1 + FEWEST_CELLS / counts.sum(0).mean().clamp_min(1)
        prior = 2 * PRIOR_CELLS * holdout.copies * scarcity
        # Columns are pooled by their mean error: by the best, one that an estimate gets exactly
        # right would outweigh all the others.
        shapes = counts * own / (_diagonal(own).mean(-1) + ROUNDING)[..., None, None]
        relative = counts * _relative(own)
        others = prior
        if found.strata is not None:
            # The errors in a run of gaps are alike, so a column's own cells tell less. In a row
            # without any evidence all the columns err together, and tell no more than one of them.
            empty = torch.arange(N_STRATA, device=own.device).view(-1, 1, 1, 1) % 2 == 0
            others = torch.where(empty, counts.amax(1, keepdim=True).minimum(prior), RUN * prior)
        total = relative + _pooled(shapes, counts, 1, others)
        if found.strata is not None:
            unfounded = _unfounded(estimators, own)[:, None]
            total = total + _pooled(relative, counts, 0, prior)
            total = total + torch.diag_embed(unfounded * prior)

        resorts = [each.last_resort for each in estimators for _ in range(each.n_estimates)]
        worse = (_diagonal(_relative(own.sum(0))) - CLEARLY).clamp(0, BARRED)
        barred = BARRED * worse * _diagonal(total) * own.new_tensor(resorts)
        total = total + torch.diag_embed(barred + 1e-9)
        weights = least_on_simplex(total.flatten(0, 1)).unflatten(0, own.shape[:2])
        return cls(weights[:, encoding.source].mT.contiguous())

    def mean(self, found: Estimates) -> Tensor:
        return (found.values * self.weights_at(found)).sum(1)

    def weights_at(self, found: Estimates) -> Tensor:
        """(estimates, features), or with strata (rows, estimates, features)."""
        if found.strata is None:
            return self.weights[0]
        return by_stratum(self.weights.mT, found.strata).mT

    def raw_variance(self, found: Estimates, mean: Tensor) -> Tensor:
        """The estimators' variances, each by its share of the blend, plus their disagreement."""
        weights = self.weights_at(found)
        apart = (found.values - mean[:, None]).square() * weights
        disagreement = apart.sum(1)
        counts = [each.estimates.shape[1] for each in found.predictions]
        given = [
            (each.variance, own)
            for each, own in zip(found.predictions, weights.split(counts, -2), strict=True)
            if each.variance is not None
        ]
        if len(given) <= 1:
            return given[0][0] + disagreement if given else disagreement
        if found.strata is not None:
            # To a small unit, an estimate on the scale of all units lies far off. It moves the
            # fill only by its weight, so under a tenth it counts by the square of that.
            disagreement = (apart * (10 * weights).clamp_max(1)).sum(1)
        shares = torch.stack([own.sum(-2) + 1e-9 for _, own in given], -2)
        variances = torch.stack([variance for variance, _ in given], 1)
        return (variances * shares).sum(1) / shares.sum(-2) + disagreement


def _error_products(errors: Tensor, cells: Tensor, encoding: Encoding) -> Tensor:
    """Σ e eᵀ over each column's `cells`, with outliers damped; (columns, estimates, estimates)."""
    errors = errors * cells[:, None]
    sizes = errors.square().mean(1)
    usual = sizes.sum(0) / cells.sum(0).clamp_min(1)
    errors = (errors * (1 + sizes / (OUTLIER * usual + TINY)).rsqrt()[:, None]).permute(2, 1, 0)
    products = errors @ errors.mT
    if not len(encoding.categorical):
        return products
    return totals_by(encoding.source, products, len(encoding.first))  # indicators share weights


def _pooled(shapes: Tensor, counts: Tensor, dim: int, prior: Tensor) -> Tensor:
    """The error products over all strata (dim 0) or columns (1), worth at most `prior` cells."""
    pooled, count = shapes.sum(dim, keepdim=True), counts.sum(dim, keepdim=True)
    pooled = pooled + torch.diag_embed(_diagonal(pooled)) * 3 / count.clamp_min(1)
    return count.minimum(prior) * _relative(pooled)


def _unfounded(estimators: Sequence[Estimator], like: Tensor) -> Tensor:
    """A charge on the estimates that have nothing to go on in a stratum; (strata, estimates).

    What a column's other strata teach does not hold for those. The row-wise ones also pay a
    trifle everywhere, so that the others are trusted where no cell was hidden.
    """
    by_row = [each.reach is None for each in estimators for _ in range(each.n_estimates)]
    strata = torch.arange(N_STRATA, device=like.device)[:, None]
    by_unit = (strata // 2 == NO_VALUE).double()
    return torch.where(
        like.new_tensor(by_row) > 0, (1 - strata % 2) * (1 - by_unit) + 1e-9, by_unit
    )


def _relative(products: Tensor) -> Tensor:
    """Scaled so that the best estimate's squared error is 1."""
    return products / (_diagonal(products).amin(-1)[..., None, None] + ROUNDING)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)
