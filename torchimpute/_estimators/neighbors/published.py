"""The paper's three methods, for a row y whose neighbours are A at its cells and B at its gaps."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.constants import TINY
from ..._core.linalg.ridge import GCV_GRID, pseudo_inverse, ridge, solve
from ..._core.parts import Form
from ..._core.training import Training
from .neighborhood import LocalFit, Neighborhood, Query, Regression, normalize, penalties


@dataclass(frozen=True, eq=False)
class NeighborMean(LocalFit):
    """The mean of B's rows, with equal weights or with 1/d²."""

    name = "knn"
    n_neighbors = 5

    by_distance: bool

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(training.options.weights == "distance")

    def regress(self, rows: Query, near: Neighborhood) -> Regression:
        closeness = near.present.double()
        if self.by_distance:
            closeness = closeness / (near.distances + TINY)
        return _about_the_mean(near, normalize(closeness)[:, None] @ near.targets)


@dataclass(frozen=True, eq=False)
class LeastSquares(LocalFit):
    """y A⁺B."""

    name = "lls"
    n_neighbors = 20

    steps: int = 50  # of `pseudo_inverse`; formats 1 and 2 do not name it

    def is_consistent(self) -> bool:
        return self.steps in range(1, 64)

    @classmethod
    def fit(cls, training: Training) -> Self:
        """More steps would invert what float32 rounding leaves of columns that are collinear."""
        return cls(steps=42)

    def regress(self, rows: Query, near: Neighborhood) -> Regression:
        design, targets = _equations(rows, near)
        return _about_the_mean(near, rows.z[:, None] @ pseudo_inverse(design, self.steps) @ targets)


@dataclass(frozen=True, eq=False)
class Tikhonov(LocalFit):
    """y (AᵀA + λI)⁻¹ AᵀB, at the λ with the least GCV."""

    name = "rlls"
    n_neighbors = 20

    alphas: Annotated[Tensor, Form("penalties")]
    relative: bool

    def is_consistent(self) -> bool:
        return len(self.alphas) > 0

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(*penalties(training, GCV_GRID))

    def regress(self, rows: Query, near: Neighborhood) -> Regression:
        count = near.present.double().sum(1).clamp_min(1)
        prediction, alpha = ridge(
            *_equations(rows, near), rows.z[:, None], self.alphas, count,
            relative=self.relative, soft=False, solver=rows.backend.kernel("solve", solve),
        )  # fmt: skip
        return _about_the_mean(near, prediction)._replace(alpha=alpha)


def _equations(rows: Query, near: Neighborhood) -> tuple[Tensor, Tensor]:
    """A and B, with zeros for the neighbours that are lacking."""
    present = near.present[..., None]
    return near.donors * rows.observed[:, None] * present, near.targets * present


def _about_the_mean(near: Neighborhood, prediction: Tensor) -> Regression:
    """With so few neighbours a fit's own residuals are too small, so take the plain scatter."""
    shares = normalize(near.present.double())
    residuals = near.targets - shares[:, None] @ near.targets
    return Regression(shares, prediction, residuals, torch.zeros_like(prediction[:, 0]))
