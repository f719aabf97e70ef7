"""How much each estimate counts, as the hidden cells teach it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .._core.encodings import Encoding
from .._core.estimators.contract import Estimator
from .._core.linalg.ridge import ROUNDING, TINY
from .._core.linalg.simplex import least_on_simplex
from .._core.parts import Form, Part
from .._core.trial import Trial

PRIOR_CELLS = 60  # the weight of all the columns' experience beside one column's own
FEW_CELLS = 10  # in each column: the weight doubles, since its own errors are mostly chance
CLEARLY = 1.5  # times the best squared error, from which a last resort is left out
OUTLIER = 10.0  # a squared error this many times its column's mean counts half


@dataclass(frozen=True, eq=False)
class Blend(Part):
    """A convex combination of any number of estimates, (rows, estimates, features)."""

    name = "blend"

    weights: Annotated[Tensor, Form("estimates", "features")]

    @classmethod
    def even(cls, n_estimates: int, like: Tensor) -> Self:
        return cls(like.new_full((n_estimates, like.shape[-1]), 1 / n_estimates))

    @classmethod
    def fit(
        cls, estimates: Tensor, trial: Trial, encoding: Encoding, estimators: Sequence[Estimator]
    ) -> Self:
        """The weights with the least squared error on each column's hidden cells."""
        errors = (estimates - trial.truth[:, None]) * trial.hidden[:, None]
        counts = trial.hidden.sum(0)
        sizes = errors.square().mean(1)
        damping = (1 + sizes / (OUTLIER * sizes.sum(0) / counts.clamp_min(1) + TINY)).rsqrt()
        errors = (errors * damping[:, None]).permute(2, 1, 0)
        own = errors @ errors.mT  # (features, estimates, estimates)
        if len(encoding.categorical):  # a column's indicators share their weights
            own = torch.zeros_like(own[encoding.first]).index_put_((encoding.source,), own, True)
        counts = counts[encoding.first, None, None]
        squares = own.diagonal(dim1=1, dim2=2)[..., None]
        pooled = (counts * own / (squares.mean(1, keepdim=True) + ROUNDING)).sum(0)
        pooled = pooled + torch.diag(pooled.diag() * 3 / counts.sum().clamp_min(1) + 1e-9)
        best = squares.amin(1, keepdim=True) / counts.clamp_min(1) + ROUNDING
        scarcity = 1 + FEW_CELLS / counts.double().mean().clamp_min(1)
        prior = PRIOR_CELLS * trial.copies * scarcity * best * pooled / pooled.diag().min()
        resorts = [each.last_resort for each in estimators for _ in range(each.n_estimates)]
        worse = (squares / (squares.amin(1, keepdim=True) + ROUNDING) - CLEARLY).clamp(0, 1e3)
        barred = (1e3 * worse * squares)[..., 0] * own.new_tensor(resorts)
        weights = least_on_simplex(own + prior + torch.diag_embed(barred))
        return cls(weights[encoding.source].T.contiguous())

    def __call__(self, estimates: Tensor) -> Tensor:
        return (estimates * self.weights).sum(1)

    def disagreement(self, estimates: Tensor) -> Tensor:
        """The variance of the estimates about their blend."""
        return self((estimates - self(estimates)[:, None]).square())
