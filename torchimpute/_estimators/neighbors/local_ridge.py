"""The default method's local estimates: a weighted ridge among the neighbours, and their vote."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from ..._core.constants import ROUNDING, TINY
from ..._core.estimator import Prediction
from ..._core.linalg.ridge import at_penalty, ridge, solve
from ..._core.parts import Form
from ..._core.search.neighbors import gather
from ..._core.training import Training
from .neighborhood import LocalFit, Neighborhood, Query, Regression, Residuals, normalize, penalties


class Plane(NamedTuple):
    """A weighted ridge fit, which passes through the neighbourhood's weighted mean."""

    shares: Tensor  # (rows, K) the weights
    slopes: Tensor  # (rows, features, n_gaps)
    prediction: Tensor  # (rows, 1, n_gaps) at the row itself
    alpha: Tensor  # (rows, n_gaps)


@dataclass(frozen=True, eq=False)
class LocalRidge(LocalFit):
    """Ridge with a free intercept and neighbour weights 1 - d²/d²ₖ₊₁.

    Its three estimates are the regression, the regression corrected by the voters' residuals, and
    the voters' mean.
    """

    name = "local_ridge"
    n_estimates = 3
    n_neighbors = 64

    alphas: Annotated[Tensor, Form("penalties")]
    relative: bool
    inflation: float = 1.4  # on the degrees of freedom, since GCV under-smooths at small K
    margin: float = 1.001  # puts the edge just past the last neighbour, for when all are as far
    sharpness: float = 8.0  # how fast a neighbour's vote falls with its distance, in mean distances
    prior_votes: float = 0.05  # with this many votes, half of the voters' mean residual applies

    def is_consistent(self) -> bool:
        return len(self.alphas) > 0

    @classmethod
    def fit(cls, training: Training) -> Self:
        alphas, relative = penalties(training, (-4, 1.5, 10))
        side = min(len(training.encoding.source), training.options.n_neighbors or cls.n_neighbors)
        return cls(alphas / side if relative else alphas, relative)

    def predict(self, rows: Query) -> Prediction:
        near = Neighborhood.of(rows)
        fit = self.regress(rows, near)
        return near.prediction(*self._vote(rows, near, fit), fit.alpha)

    def regress(self, rows: Query, near: Neighborhood) -> Regression:
        shares, slopes, prediction, alpha = self._solve(rows, near)
        residuals = near.targets - _product(near.differences, slopes) - prediction
        return Regression(shares, prediction, residuals, alpha)

    def residuals(self, rows: Query, alpha: Tensor) -> Residuals:
        """A row at the rim of its neighbourhood leans on the slopes, and so on their error."""
        near = Neighborhood.of(rows)
        shares, alpha = self.weigh(near), shared_penalty(rows, alpha)
        design = near.differences * rows.weights.sqrt()[:, None]
        centre = shares[:, None] @ design
        design, targets = design.sub_(centre), near.targets - shares[:, None] @ near.targets
        count = 1 / shares.square().sum(1, keepdim=True).clamp_min(1e-6)
        weights = (shares * count)[..., None]
        fitted, hat = at_penalty(design, weights, targets, -centre.mT, alpha)
        inside = torch.nn.functional.pad(torch.ones_like(hat[:, 1:]), (0, 0, 0, 1))  # not the edge
        return Residuals(shares, (targets - fitted) * inside, (1 + hat * count[..., None]) * inside)

    def slopes(self, rows: Query) -> Tensor:
        """The sizes of the local slopes, summed over the rows; (targets, inputs)."""
        near = Neighborhood.of(rows)
        return near.gaps.indicators().T @ self._solve(rows, near).slopes.abs().mT.flatten(0, 1)

    def weigh(self, near: Neighborhood) -> Tensor:
        """The last neighbour only marks the edge. Without it, the edge is twice as far out."""
        farthest = (near.distances * near.present).amax(1, keepdim=True)
        edge = torch.where(near.present[:, -1:], self.margin * farthest, 2 * farthest) + ROUNDING
        tent = (1 - near.distances / edge) * near.present
        return normalize(torch.nn.functional.pad(tent[:, :-1], (0, 1)))

    def _solve(self, rows: Query, near: Neighborhood) -> Plane:
        """Each feature is scaled as in the search, so the penalty spares the relevant ones."""
        shares, scales = self.weigh(near), rows.weights.sqrt()[:, None]
        centre, level = shares[:, None] @ near.differences, shares[:, None] @ near.targets
        count = 1 / shares.square().sum(1).clamp_min(1e-6)
        root = (shares * count[:, None] + TINY).sqrt()[:, :-1, None]
        slopes, alpha = ridge(
            (near.differences[:, :-1] - centre).mul_(scales).mul_(root),
            (near.targets[:, :-1] - level) * root, None, self.alphas, count,
            relative=self.relative, soft=True, inflation=self.inflation,
            solver=rows.backend.kernel("solve", solve),
        )  # fmt: skip
        slopes = slopes * scales.mT
        return Plane(shares, slopes, level - centre @ slopes, alpha)

    def _vote(self, rows: Query, near: Neighborhood, fit: Regression) -> tuple[Tensor, Tensor]:
        """For each gap, the neighbours that observed it vote, by a distance made for that gap.

        Returns the three estimates, and the variance of the voters' residuals.
        """
        reference, spans = rows.reference, near.differences.abs()
        if reference.relevance is None:
            spans = spans.sum(2, keepdim=True)
        else:
            spans = _product(spans, gather(reference.relevance, near.gaps.index).sqrt().mT)
        spans = spans / (fit.shares[:, None] @ spans + ROUNDING**0.5)
        shares = fit.shares[..., None] * near.present.sum(1)[:, None, None]
        taper = shares.clamp_max(1)  # a vote, like a weight, fades out at the edge
        if reference.known is not None:
            known = near.gaps.take(gather(reference.known, rows.neighbors.clamp_min(0)))
            taper = taper * (known.double() + 1e-6)
        votes = taper * torch.exp(-self.sharpness * spans.clamp_max(20))
        total = votes.sum(1, keepdim=True) + TINY
        correction = (votes * fit.residuals).sum(1, keepdim=True) / (total + self.prior_votes)
        mean = (votes * near.targets).sum(1, keepdim=True) / total
        variance = (normalize(taper) * fit.residuals.square()).sum(1, keepdim=True)
        return torch.cat([fit.prediction, fit.prediction + correction, mean], 1), variance


def shared_penalty(rows: Query, alpha: Tensor) -> Tensor:
    """The geometric mean of each row's λ, so that one factorization serves all its gaps."""
    real = ~rows.observed & (alpha > 0)
    return (alpha.where(real, 1.0).log().sum(1) / real.sum(1).clamp_min(1)).exp()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, laid out in memory as `Gaps.take` lays out the targets."""
    return (b.mT @ a.mT).mT
