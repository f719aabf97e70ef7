"""The paper's three methods, for a row y whose neighbours are A at its cells and B at its gaps."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..linalg.ridge import GCV_GRID, TINY, pseudo_inverse, ridge, solve
from ..parts import Form
from .contract import Rows, Training
from .neighborhood import LocalEstimator, Neighborhood, Regression, normalize, penalties


@dataclass(frozen=True, eq=False)
class NeighborMean(LocalEstimator):
    """The mean of B's rows, with equal weights or with 1/d²."""

    name = "knn"

    by_distance: bool

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(training.options.weights == "distance")

    def regress(self, rows: Rows, near: Neighborhood) -> Regression:
        closeness = near.present.double()
        if self.by_distance:
            closeness = closeness / (near.distances + TINY)
        return _about_the_mean(near, normalize(closeness)[:, None] @ near.targets)


@dataclass(frozen=True, eq=False)
class LeastSquares(LocalEstimator):
    """y A⁺B."""

    name = "lls"

    def regress(self, rows: Rows, near: Neighborhood) -> Regression:
        design, targets = _equations(rows, near)
        return _about_the_mean(near, rows.z[:, None] @ pseudo_inverse(design) @ targets)


@dataclass(frozen=True, eq=False)
class Tikhonov(LocalEstimator):
    """y (AᵀA + λI)⁻¹ AᵀB, at the λ with the least GCV."""

    name = "rlls"

    alphas: Annotated[Tensor, Form("penalties")]
    relative: bool

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(*penalties(training, GCV_GRID))

    def regress(self, rows: Rows, near: Neighborhood) -> Regression:
        count = near.present.double().sum(1).clamp_min(1)
        prediction, alpha = ridge(
            *_equations(rows, near), rows.z[:, None], self.alphas, count,
            relative=self.relative, soft=False, solver=rows.backend.twin("solve", solve),
        )  # fmt: skip
        return _about_the_mean(near, prediction)._replace(alpha=alpha)


def _equations(rows: Rows, near: Neighborhood) -> tuple[Tensor, Tensor]:
    """A and B, with zeros for the neighbours that are lacking."""
    present = near.present[..., None]
    return near.donors * rows.observed[:, None] * present, near.targets * present


def _about_the_mean(near: Neighborhood, prediction: Tensor) -> Regression:
    """With so few neighbours a fit's own residuals are too small, so take the plain scatter."""
    shares = normalize(near.present.double())
    residuals = near.targets - shares[:, None] @ near.targets
    return Regression(shares, prediction, residuals, torch.zeros_like(prediction[:, 0]))
