"""A Gaussian with a full covariance: conditioning on a row's observed cells, and EM.

With precision P, a row's missing (m) and observed (o) features, and optional `Sites` τ and ν,

    covariance of the gaps = (Pₘₘ + τ)⁻¹
    zₘ = μₘ + covariance · (ν - τ μₘ - Pₘₒ (zₒ - μₒ))
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from ..._runtime.chunks import Plan
from ..backend import Backend
from ..columnwise import totals_by
from ..constants import BLOCK_CELLS
from ..gaps import Gaps
from ..parts import Form, Part
from .cholesky import inverse, inverse_root

CANCELLED = 1e-12  # the least that a difference of precisions counts for


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


class Sites(NamedTuple):
    """A Gaussian factor exp(shift · z - precision · z² / 2) on each gap: partial knowledge of it.

    A noisy reading r with precision τ is the site (τ, τ r).
    """

    precision: Tensor
    shift: Tensor

    def take(self, rows: Tensor) -> "Sites":
        return Sites(self.precision[rows], self.shift[rows])

    def removed_from(self, posterior: Moments) -> Moments:
        """The cavities: what is known of each gap apart from its own site."""
        rest = (1 - self.precision * posterior.variance).clamp_min(CANCELLED)
        mean = (posterior.mean - posterior.variance * self.shift) / rest
        return Moments(mean, posterior.variance / rest)


class Conditional(NamedTuple):
    """The joint distribution of each row's gaps."""

    filled: Tensor  # (rows, features) z with the gaps' means
    gaps: Gaps
    root: Tensor  # (rows, n_gaps, n_gaps) R, where RᵀR is their covariance; 0 at the padding

    @property
    def moments(self) -> Moments:
        return Moments(self.filled, self.gaps.put(self.root.square().sum(1, keepdim=True))[:, 0])

    def summed_covariance(self) -> Tensor:
        """Over the rows; (features, features)."""
        index, width = self.gaps.index, self.gaps.width
        pairs = (index[:, :, None] * width + index[:, None]).flatten()
        return totals_by(pairs, (self.root.mT @ self.root).flatten(), width**2).view(width, width)


@dataclass(frozen=True, eq=False)
class Normal(Part):
    name = "normal"

    mean: Annotated[Tensor, Form("features")]
    precision: Annotated[Tensor, Form("features", "features")]

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor) -> Self:
        return cls(mean, inverse(covariance))

    @property
    def noise_width(self) -> int:
        return len(self.mean)

    def given(
        self, z: Tensor, observed: Tensor, n_gaps: int, sites: Sites | None = None
    ) -> Conditional:
        gaps, pull = Gaps.of(observed, n_gaps), ((self.mean - z) * observed) @ self.precision
        block = self.precision[gaps.index[:, :, None], gaps.index[:, None]]
        if sites is not None:
            block = block + torch.diag_embed(sites.precision.gather(1, gaps.index))
            pull = pull + sites.shift - sites.precision * self.mean
        identity = torch.eye(n_gaps, dtype=z.dtype, device=z.device)
        root = inverse_root(block.where(gaps.real[:, :, None] & gaps.real[:, None], identity))
        root = root * gaps.real[:, None]
        step = gaps.take(pull[:, None]) @ root.mT @ root
        return Conditional(z.where(observed, self.mean + gaps.put(step)[:, 0]), gaps, root)

    def gap_cavities(self, z: Tensor, observed: Tensor, n_gaps: int, sites: Sites) -> Moments:
        """Each gap's distribution given all of its row but its own site."""
        cavity = sites.removed_from(self.given(z, observed, n_gaps, sites).moments)
        return Moments(cavity.mean, cavity.variance.where(~observed, 1.0))

    def cavities(self, z: Tensor, observed: Tensor, n_gaps: int, sites: Sites) -> Moments:
        """Likewise, and each observed cell's distribution given the rest of its row."""
        found = self.given(z, observed, n_gaps, sites)
        at_gaps = sites.removed_from(found.moments)
        explained = (found.root @ self.precision[found.gaps.index]).square().sum(1)
        precision = (self.precision.diagonal() - explained).where(observed, 1.0)
        precision = precision.clamp_min(CANCELLED)
        mean = z - (found.filled - self.mean) @ self.precision / precision
        return Moments(
            mean.where(observed, at_gaps.mean), (1 / precision).where(observed, at_gaps.variance)
        )

    def correlate(self, observed: Tensor, n_gaps: int, sites: Sites, noise: Tensor) -> Tensor:
        """Standard normals, (rows, n, noise_width), made to correlate as the row's gaps do."""
        _, gaps, root = self.given(sites.shift, observed, n_gaps, sites)
        index = gaps.index[:, None].expand(-1, noise.shape[1], -1)
        unit = root / root.norm(dim=1, keepdim=True).clamp_min(CANCELLED)
        return noise.scatter(2, index, noise.gather(2, index) @ unit)


def condition(
    z: Tensor, observed: Tensor, mean: Tensor, precision: Tensor, n_gaps: int
) -> tuple[Tensor, Tensor]:
    """z with its gaps' means and their summed covariance.

    It is `Normal.given` without sites, in the form that the kernels take.
    """
    found = Normal(mean, precision).given(z, observed, n_gaps)
    return found.filled, found.summed_covariance()


Shrinkage = Callable[[Tensor], Tensor]  # from the rows' covariance to the model's


class EM:
    """Expectation-maximization on one table. Its rows are split into chunks once, for all steps."""

    def __init__(self, z: Tensor, observed: Tensor, backend: Backend | None = None) -> None:
        self.z, self.backend = z, backend or Backend()
        squares = 0 if self.backend.fuses("condition") else 6  # gaps × gaps matrices for a row
        chunks = Plan.of((~observed).sum(1)).chunks(
            lambda n_gaps: 4 * z.shape[1] + squares * n_gaps**2, BLOCK_CELLS
        )
        self.chunks = [(rows, z[rows], observed[rows], n_gaps) for rows, n_gaps in chunks]

    @staticmethod
    def maximize(filled: Tensor, spread: Tensor | float, shrink: Shrinkage) -> Normal:
        """The M step, from the rows' means and their summed covariance."""
        mean = filled.mean(0)
        centred = filled - mean
        return Normal.of(mean, shrink((centred.T @ centred + spread) / len(filled)))

    def step(
        self, model: Normal, shrink: Shrinkage, sites: Sites | None = None
    ) -> tuple[Normal, Tensor]:
        """The next model, and the rows as this one fills them."""
        filled, total = self.z.clone(), torch.zeros_like(model.precision)
        run = self.backend.kernel("condition", condition)
        for rows, z, observed, n_gaps in self.chunks:
            if sites is None:
                filled[rows], spread = run(z, observed, model.mean, model.precision, n_gaps)
            else:
                found = model.given(z, observed, n_gaps, sites.take(rows))
                filled[rows], spread = found.filled, found.summed_covariance()
            total += spread
        return self.maximize(filled, total, shrink), filled

    def cavities(self, model: Normal, sites: Sites, gaps_only: bool = False) -> Moments:
        """`Normal.cavities` or `gap_cavities` for the whole table."""
        diagonal = model.precision.diagonal()  # this is right for the complete rows
        mean = self.z - (self.z - model.mean) @ model.precision / diagonal
        variance = (1 / diagonal).repeat(len(self.z), 1)
        find = model.gap_cavities if gaps_only else model.cavities
        for rows, z, observed, n_gaps in self.chunks:
            mean[rows], variance[rows] = find(z, observed, n_gaps, sites.take(rows))
        return Moments(mean, variance)
