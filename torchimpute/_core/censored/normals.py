"""Two forms of z ~ N(μ, Σ), conditioned on a row's observed cells and on sites at its gaps.

`Full` takes any Σ and costs gaps³ a row. `Factors` takes Σ = W Wᵀ + diag(d) and is linear in the
width. Both answer with cavities: each cell's distribution given all of its row but itself.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..parts import Part
from .detection import Sites

ROUNDING = 1e-12
LEAST_NOISE = 1e-9  # a variance that keeps exact copies of a column invertible


class Normal(NamedTuple):
    mean: Tensor
    variance: Tensor


@dataclass(frozen=True, eq=False)
class Full(Part):
    name = "full_normal"

    mean: Tensor  # (features,)
    precision: Tensor  # (features, features) P = Σ⁻¹

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor) -> Self:
        root = inverse_root(covariance + LEAST_NOISE * torch.ones_like(mean).diag())
        return cls(mean, root.T @ root)

    def cavities(self, z: Tensor, observed: Tensor, sites: Sites) -> Normal:
        """Every cell's cavity; (rows, features)."""
        index, root = self._root(observed, sites)
        filled, variance = self._condition(z, observed, sites, index, root)
        at_gaps = _without(Normal(filled, variance), sites)
        precision = self.precision.diagonal() - (root @ self.precision[index]).square().sum(1)
        precision = precision.where(observed, 1.0).clamp_min(ROUNDING)
        mean = z - (filled - self.mean) @ self.precision / precision
        return Normal(
            mean.where(observed, at_gaps.mean), (1 / precision).where(observed, at_gaps.variance)
        )

    def gap_cavities(self, z: Tensor, observed: Tensor, sites: Sites) -> Normal:
        """`cavities` at less cost, with placeholders at the observed cells."""
        return _without(self._condition(z, observed, sites, *self._root(observed, sites)), sites)

    def expect(self, z: Tensor, observed: Tensor, sites: Sites) -> tuple[Tensor, Normal, Tensor]:
        """z with its gaps' means, the cavities of the gaps only, and the summed covariances."""
        index, root = self._root(observed, sites)
        filled, variance = self._condition(z, observed, sites, index, root)
        pairs = index[:, :, None] * z.shape[1] + index[:, None]
        spread = z.new_zeros(self.precision.numel())
        spread.index_put_((pairs.flatten(),), (root.mT @ root).flatten(), accumulate=True)
        return filled, _without(Normal(filled, variance), sites), spread.view_as(self.precision)

    def correlate(self, observed: Tensor, sites: Sites, noise: Tensor) -> Tensor:
        """Standard normals, (rows, n, noise_width), made to correlate as the row's gaps do."""
        index, root = self._root(observed, sites)
        index = index[:, None].expand(-1, noise.shape[1], -1)
        unit = root / root.norm(dim=1, keepdim=True).clamp_min(ROUNDING)
        return noise.scatter(2, index, noise.gather(2, index) @ unit)

    @property
    def noise_width(self) -> int:
        return len(self.mean)

    def _root(self, observed: Tensor, sites: Sites) -> tuple[Tensor, Tensor]:
        """Each row's gaps m, padded, and R with RᵀR = (Pₘₘ + sites)⁻¹, which is 0 at the pads."""
        most = max(1, int((~observed).sum(1).max()))
        index = observed.to(torch.uint8).argsort(dim=1, stable=True)[:, :most]
        real = ~observed.gather(1, index)
        block = self.precision[index[:, :, None], index[:, None]]
        block = block * (real[:, :, None] & real[:, None])
        block = block + torch.diag_embed(sites.precision.gather(1, index) + ~real)
        return index, inverse_root(block) * real[:, None]

    def _condition(
        self, z: Tensor, observed: Tensor, sites: Sites, index: Tensor, root: Tensor
    ) -> Normal:
        """zₘ = μₘ + (Pₘₘ + precision)⁻¹ (shift − precision · μₘ − Pₘₒ (zₒ − μₒ))."""
        pull = sites.shift - sites.precision * self.mean
        pull = (pull - ((z - self.mean) * observed) @ self.precision).gather(1, index)
        step = (pull[:, None] @ root.mT @ root)[:, 0]
        filled = z.where(observed, self.mean).scatter_add(1, index, step)
        return Normal(filled, observed.to(z.dtype).scatter_add(1, index, root.square().sum(1)))


@dataclass(frozen=True, eq=False)
class Factors(Part):
    name = "factor_normal"

    mean: Tensor  # (features,)
    loadings: Tensor  # (features, rank) W
    noise: Tensor  # (features,) d

    def cavities(self, z: Tensor, observed: Tensor, sites: Sites) -> Normal:
        """Every cell's cavity; (rows, features)."""
        weights, weighted = evidence(z, observed, sites, self.noise)
        prior = torch.ones_like(self.loadings[0])
        _, left_out = regress(self.loadings, prior, weights, weighted - weights * self.mean)
        return Normal(self.mean + left_out.mean, left_out.variance + self.noise)

    gap_cavities = cavities

    def correlate(self, observed: Tensor, sites: Sites, noise: Tensor) -> Tensor:
        """Standard normals, (rows, n, noise_width), made to correlate as the row's gaps do."""
        weights, _ = evidence(sites.shift, observed, sites, self.noise)
        root = _posterior_root(self.loadings, torch.ones_like(self.loadings[0]), weights)
        own, scores = noise.split(list(self.loadings.shape), 2)
        own_variance = (self.noise * (1 + sites.precision * self.noise))[:, None]
        variance = (root.mT @ root).flatten(1) @ _outer(self.loadings).T
        total = own * own_variance.sqrt() + scores @ root @ self.loadings.T
        return total / (own_variance + variance[:, None]).sqrt()

    @property
    def noise_width(self) -> int:
        return sum(self.loadings.shape)

    @property
    def covariance(self) -> Tensor:
        return self.loadings @ self.loadings.T + self.noise.diag()


def evidence(z: Tensor, observed: Tensor, sites: Sites, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell as a noisy reading of W t + μ: its weight, and its weight times the reading."""
    blur = 1 + sites.precision * noise
    return (
        torch.where(observed, 1 / noise, sites.precision / blur),
        torch.where(observed, z / noise, sites.shift / blur),
    )


def regress(
    design: Tensor, prior: Tensor, weights: Tensor, weighted: Tensor
) -> tuple[Tensor, Normal]:
    """β = (Xᵀ diag(w) X + diag(1 / prior))⁻¹ Xᵀ (w y), for many w and y on one design X.

    `design` is (points, rank), and `weights` and `weighted` (w y) are (problems, points). Returns
    β, (problems, rank), and the distribution of X β at each point when that point is left out.
    """
    root = _posterior_root(design, prior, weights)
    covariance = root.mT @ root
    slopes = ((weighted @ design)[:, None] @ covariance)[:, 0]
    variance = (covariance.flatten(1) @ _outer(design).T).clamp_min(0)
    rest = (1 - weights * variance).clamp_min(ROUNDING)
    return slopes, Normal((slopes @ design.T - variance * weighted) / rest, variance / rest)


def inverse_root(matrices: Tensor) -> Tensor:
    """R with RᵀR = A⁻¹, for positive definite matrices A."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    factor = torch.linalg.cholesky_ex(matrices).L
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def _posterior_root(design: Tensor, prior: Tensor, weights: Tensor) -> Tensor:
    gram = (weights @ _outer(design)).unflatten(1, (len(prior), len(prior)))
    return inverse_root(gram + (1 / prior).diag())


def _outer(design: Tensor) -> Tensor:
    return (design[:, :, None] * design[:, None]).flatten(1)


def _without(posterior: Normal, sites: Sites) -> Normal:
    rest = (1 - sites.precision * posterior.variance).clamp_min(ROUNDING)
    mean = (posterior.mean - posterior.variance * sites.shift) / rest
    return Normal(mean, posterior.variance / rest)
