"""A Gaussian whose covariance is low-rank plus diagonal, at a cost linear in the width.

    z = loadings · scores + e,    scores ~ N(0, I),    e ~ N(0, diag(noise))

Factor 0 is the intercept: its score is always 1. Scores and loadings are regressed on each other in
turn, and each regression allows for the other side's posterior variance (variational Bayes). That
shrinks the factors which the table cannot support.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..constants import BLOCK_CELLS, LEAST_VARIANCE
from ..parts import Form, Part
from . import cholesky, ridge
from .gaussian import CANCELLED, Moments, Sites

PRIOR_ROWS = 2  # the weight of the typical feature's noise beside one feature's own


class Targets(NamedTuple):
    """The targets of a weighted regression. A gap has weight 0, unless a site informs it."""

    weights: Tensor  # 1 / the variance of each cell's noise
    weighted: Tensor  # the weight times the cell's value

    @staticmethod
    def of(z: Tensor, observed: Tensor, noise: Tensor, sites: Sites | None = None) -> "Targets":
        weights = observed / noise
        if sites is None:
            return Targets(weights, weights * z)
        blur = 1 + sites.precision * noise
        return Targets(
            weights.where(observed, sites.precision / blur),
            (weights * z).where(observed, sites.shift / blur),
        )

    @property
    def T(self) -> "Targets":
        return Targets(self.weights.T, self.weighted.T)


@dataclass(frozen=True, eq=False)
class Factors(Part):
    name = "factors"

    loadings: Annotated[Tensor, Form("features", "factors")]
    loading_variance: Annotated[Tensor, Form("features", "factors")]
    noise: Annotated[Tensor, Form("features")]

    @property
    def noise_width(self) -> int:
        return sum(self.loadings.shape) - 1

    @property
    def covariance(self) -> Tensor:
        return self.loadings[:, 1:] @ self.loadings[:, 1:].T + self.noise.diag()

    def scores(self, z: Tensor, observed: Tensor) -> Moments:
        """Each row's scores given its observed cells, without the covariances between factors."""
        mean, variance = regress(self._targets(z, observed, None), self._design, 1.0)
        return Moments(pad(mean, (1, 0), value=1.0), pad(variance, (1, 0)))

    def decode(self, scores: Moments) -> Moments:
        """Of the rows that have these scores; (rows, features)."""
        unsure = _product_variance(scores, Moments(self.loadings, self.loading_variance))
        return Moments(scores.mean @ self.loadings.T, self.noise + unsure)

    def cavities(self, z: Tensor, observed: Tensor, n_gaps: int, sites: Sites) -> Moments:
        """Each cell's distribution given the rest of its row; (rows, features)."""
        _, found = left_out(self._targets(z, observed, sites), self._design, 1.0)
        return Moments(self.loadings[:, 0] + found.mean, found.variance + self.noise)

    gap_cavities = cavities

    def correlate(self, observed: Tensor, n_gaps: int, sites: Sites, noise: Tensor) -> Tensor:
        """Standard normals, (rows, n, noise_width), made to correlate as the row's gaps do."""
        _, root = _posterior(self._targets(sites.shift, observed, sites), self._design, 1.0)
        shared = root @ self._design.mean.T
        own, scores = noise.split(list(self._design.mean.shape), 2)
        own_variance = (self.noise * (1 + sites.precision * self.noise))[:, None]
        total = own * own_variance.sqrt() + scores @ shared
        return total / (own_variance + shared.square().sum(1, keepdim=True)).sqrt()

    def update(self, z: Tensor, observed: Tensor, scores: Moments, noise: Tensor) -> "Factors":
        """One step: regress each feature on the scores of the rows that have it."""
        scores, strengths = self._rotate(scores)
        loadings = regress(Targets.of(z, observed, noise).T, scores, 1 / strengths)
        squares = (z - scores.mean @ loadings.mean.T).square() + _product_variance(scores, loadings)
        squares, counts = (squares * observed).sum(0), observed.sum(0)
        varied = (z * observed).ne(0).any(0)  # a constant feature says nothing of the others' noise
        logs = (squares / counts.clamp_min(1) + LEAST_VARIANCE).log()
        typical = ((logs * varied).sum() / varied.sum().clamp_min(1)).exp()
        noise = (squares + PRIOR_ROWS * typical) / (counts + PRIOR_ROWS)
        return Factors(*loadings, noise.where(varied, 1.0).clamp_min(LEAST_VARIANCE))

    @property
    def _design(self) -> Moments:
        return Moments(self.loadings[:, 1:], self.loading_variance[:, 1:])

    def _targets(self, z: Tensor, observed: Tensor, sites: Sites | None) -> Targets:
        weights, weighted = Targets.of(z, observed, self.noise, sites)
        return Targets(weights, weighted - weights * self.loadings[:, 0])

    def _rotate(self, scores: Moments) -> tuple[Moments, Tensor]:
        """The scores whitened and turned to the principal axes, and the variance along each.

        The fit is the same in any basis, but plain alternation takes very long to find this one,
        in which the priors and the diagonal posteriors are right.
        """
        mean, variance = scores.mean[:, 1:], scores.variance[:, 1:]
        mean = mean - mean.mean(0)
        root = cholesky.factor(_second_moment(mean, variance))
        strengths, axes = principal_axes(root.T @ _second_moment(*self._design) @ root)
        turn = cholesky.substitute(root.T, axes, upper=True)
        turned = Moments(pad(mean @ turn, (1, 0), value=1.0), pad(variance @ turn**2, (1, 0)))
        return turned, pad(strengths.clamp_min(1e-14), (1, 0), value=1.0)


def principal_axes(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of one small covariance, the largest first.

    Only `fit` calls it. It runs on the host: CUDA's solver would wait for the host as well, and
    takes longer over one small matrix than the two copies do.
    """
    values, vectors = torch.linalg.eigh(matrix.cpu())
    return values.flip(0).clamp_min(0).to(matrix.device), vectors.flip(1).to(matrix.device)


def principal_components(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues of xᵀx, and the first `count` scores at unit length; (rows, count)."""
    wide = x.shape[1] > len(x)
    values, vectors = principal_axes(x @ x.T if wide else x.T @ x)
    scores = vectors[:, :count] if wide else x @ vectors[:, :count]
    return values, torch.nn.functional.normalize(scores, dim=0)


def regress(cells: Targets, design: Moments, penalty: Tensor | float) -> Moments:
    """b = (E[XᵀWX] + diag(penalty))⁻¹ E[X]ᵀW t for many W and t, and its variance.

    W and t are (problems, cells), the design X is (cells, rank) and b is (problems, rank).
    """
    found = (_posterior(part, design, penalty) for part in _blocks(cells, design))
    means, variances = zip(*((mean, root.square().sum(1)) for mean, root in found), strict=True)
    return Moments(torch.cat(means), torch.cat(variances))


def left_out(cells: Targets, design: Moments, penalty: Tensor | float) -> tuple[Tensor, Moments]:
    """`regress`'s b, and the distribution of X b at each cell when that cell is left out."""
    slopes, variances = [], []
    for part in _blocks(cells, design):
        mean, root = _posterior(part, design, penalty)
        slopes.append(mean)
        variances.append((root.flatten(0, 1) @ design.mean.T).square().view(*mean.shape, -1).sum(1))
    found, variance = torch.cat(slopes), torch.cat(variances)
    rest = (1 - cells.weights * variance).clamp_min(CANCELLED)
    mean = found @ design.mean.T - variance * cells.weighted
    return found, Moments(mean / rest, variance / rest)


def _blocks(cells: Targets, design: Moments) -> list[Targets]:
    count, rank = design.mean.shape
    size = max(1, BLOCK_CELLS // max(1, rank * max(count, rank)))
    return [Targets(*pair) for pair in zip(*(part.split(size) for part in cells), strict=True)]


def _posterior(cells: Targets, design: Moments, penalty: Tensor | float) -> tuple[Tensor, Tensor]:
    weights = cells.weights.contiguous()
    gram = (weights[:, None] * design.mean.T.contiguous()) @ design.mean
    right = (cells.weighted @ design.mean)[..., None]
    slopes, root = ridge.posterior(gram, right, weights @ design.variance + penalty)
    return slopes[..., 0], root


def _product_variance(scores: Moments, loadings: Moments) -> Tensor:
    """The variance of scores · loadings; (rows, features)."""
    squares = scores.mean.square() + scores.variance
    return squares @ loadings.variance.T + scores.variance @ loadings.mean.square().T


def _second_moment(mean: Tensor, variance: Tensor) -> Tensor:
    return mean.T @ mean / len(mean) + variance.mean(0).diag()
