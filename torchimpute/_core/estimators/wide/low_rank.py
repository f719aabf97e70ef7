"""A Gaussian whose covariance is low-rank plus diagonal, at a cost linear in the width.

    z = mean + loadings · scores + e,    scores ~ N(0, I),    e ~ N(0, diag(noise))

It is fitted by variational Bayes on the observed cells alone, so no guess is ever evidence. Scores
and loadings are regressed on each other in turn, and each regression allows for the other side's
posterior variance. That shrinks the factors which the table cannot support.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...parts import Part

RANKS = (16, 32, 64, 128)
LEAST_RANK_GAIN = 0.03  # of the hidden cells' squared error, for another doubling to be tried
LEAST_STEP_GAIN = 0.02  # of it, for another step
MOST_STEPS = 12  # at each rank
SEARCH_FEATURES = 1024  # at most this many choose the rank; they fix the scores well enough
PRIOR_CELLS = 2  # the weight of the typical noise beside one feature's own
LEAST_NOISE = 1e-9
CHUNK_CELLS = 2**20


class Posterior(NamedTuple):
    mean: Tensor  # (rows or features, rank + 1)
    variance: Tensor  # the same shape; covariances between factors are dropped


@dataclass(frozen=True, eq=False)
class LowRankGaussian(Part):
    """The conditional mean of a row's gaps. Factor 0 is the intercept: its score is always 1."""

    name = "low_rank"

    loadings: Tensor  # (features, rank + 1)
    loading_variance: Tensor  # (features, rank + 1)
    noise: Tensor  # (features,)

    @staticmethod
    def applies(rows: int, features: int) -> bool:
        """Where a full Gaussian is too large or singular, or has few rows to learn from."""
        return features > min(rows, 256) or (features >= 32 and 4 * features > rows)

    @staticmethod
    def fit(z: Tensor, observed: Tensor, hidden: Tensor) -> "LowRankGaussian":
        """Fit without the `hidden` cells, doubling the rank while they gain."""
        shown = observed & ~hidden
        stride = -(-z.shape[1] // SEARCH_FEATURES)
        sample = (part[:, ::stride].contiguous() for part in (z, shown, hidden))
        model = _grow(*sample)
        if stride == 1:
            return model
        scores = model.scores(z[:, ::stride], shown[:, ::stride])
        noise = model.noise.repeat_interleave(stride)[: z.shape[1]]
        return _update(z, shown, *model._rotate(scores), noise)

    def refit(self, z: Tensor, observed: Tensor) -> "LowRankGaussian":
        """One more step, on all the `observed` cells."""
        return _update(z, observed, *self._rotate(self.scores(z, observed)), self.noise)

    def predict(self, z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Estimates (rows, 1, features) and their variance (rows, features)."""
        guess, variance = self.decode(self.scores(z, observed))
        return guess[:, None], variance

    def complete(self, z: Tensor, observed: Tensor) -> Tensor:
        """z with the estimates at its gaps."""
        return z.where(observed, self.scores(z, observed).mean @ self.loadings.T)

    def row_bytes(self) -> int:
        """An upper bound on the working memory of one row in `predict`."""
        features, rank = self.loadings.shape
        return 8 * (features * (rank + 8) + 6 * rank * rank)

    def scores(self, z: Tensor, observed: Tensor) -> Posterior:
        """Each row's scores, given its observed cells."""
        factors = Posterior(self.loadings[:, 1:], self.loading_variance[:, 1:])
        mean, variance = _regress(z - self.loadings[:, 0], observed / self.noise, factors, 1.0)
        pad = torch.nn.functional.pad
        return Posterior(pad(mean, (1, 0), value=1.0), pad(variance, (1, 0)))

    def decode(self, scores: Posterior) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the rows that have these scores; (rows, features)."""
        doubt = _product_variance(scores, Posterior(self.loadings, self.loading_variance))
        return scores.mean @ self.loadings.T, self.noise + doubt

    def _rotate(self, scores: Posterior) -> tuple[Posterior, Tensor]:
        """The scores whitened and turned to the principal axes, and the variance along each.

        The fit is the same in any basis, but plain alternation takes very long to find this one,
        in which the priors and the diagonal posteriors are right.
        """
        mean, variance = scores.mean[:, 1:], scores.variance[:, 1:]
        mean, loadings = mean - mean.mean(0), self.loadings[:, 1:]
        root = torch.linalg.cholesky_ex(_second_moment(mean, variance)).L
        moment = _second_moment(loadings, self.loading_variance[:, 1:])
        strengths, axes = torch.linalg.eigh(root.T @ moment @ root)
        strengths, axes = strengths.flip(0), axes.flip(1)  # the strongest first
        turn = torch.linalg.solve_triangular(root.T, axes, upper=True)
        pad = torch.nn.functional.pad
        turned = Posterior(pad(mean @ turn, (1, 0), value=1.0), pad(variance @ turn**2, (1, 0)))
        return turned, pad(strengths.clamp_min(1e-14), (1, 0), value=1.0)


def _grow(z: Tensor, shown: Tensor, hidden: Tensor) -> LowRankGaussian:
    """Double the rank until that no longer clearly helps the hidden cells."""
    width = z.shape[1]
    model = best = LowRankGaussian(z.new_zeros(width, 1), z.new_zeros(width, 1), z.new_ones(width))
    least, fitted = torch.inf, torch.zeros_like(z)
    for rank in sorted({min(rank, max(1, 3 * min(z.shape) // 4)) for rank in RANKS}):
        model, error = _add_factors(model, (z - fitted) * shown, shown, rank), torch.inf
        scores = model.scores(z, shown)
        for step in range(MOST_STEPS):
            model = _update(z, shown, *model._rotate(scores), model.noise)
            scores = model.scores(z, shown)
            fitted = scores.mean @ model.loadings.T
            before, error = error, float((fitted - z)[hidden].square().sum())
            if step >= 2 and not error < before * (1 - LEAST_STEP_GAIN):
                break
        if error <= least * (1 + LEAST_STEP_GAIN):  # spare factors are shrunk, and cost only time
            best = model
        if not error < least * (1 - LEAST_RANK_GAIN):
            break
        least = error
    return best


def _add_factors(
    model: LowRankGaussian, residuals: Tensor, shown: Tensor, rank: int
) -> LowRankGaussian:
    """The model with the residuals' principal components as further factors, up to `rank`."""
    count = rank + 1 - model.loadings.shape[1]
    scale = model.noise.sqrt()
    scaled = residuals / scale
    if len(scaled) < scaled.shape[1]:
        new = scaled.T @ torch.linalg.eigh(scaled @ scaled.T).eigenvectors[:, -count:]
    else:
        values, vectors = torch.linalg.eigh(scaled.T @ scaled)
        new = vectors[:, -count:] * values[-count:].clamp_min(0).sqrt()
    new = new * (scale / shown.sum(0).clamp_min(1).double().sqrt())[:, None]
    return LowRankGaussian(
        torch.cat([model.loadings, new], 1),
        torch.cat([model.loading_variance, torch.zeros_like(new)], 1),
        model.noise / 2,
    )


def _update(
    z: Tensor, observed: Tensor, scores: Posterior, strengths: Tensor, noise: Tensor
) -> LowRankGaussian:
    """Regress each feature on the scores of the rows that have it, and measure what is left."""
    loadings = _regress(z.T, observed.T / noise[:, None], scores, 1 / strengths)
    squares = (z - scores.mean @ loadings.mean.T).square() + _product_variance(scores, loadings)
    squares, counts = (squares * observed).sum(0), observed.sum(0)
    varied = (z * observed).ne(0).any(0)  # a constant feature says nothing of the others' noise
    logs = (squares / counts.clamp_min(1) + LEAST_NOISE).log()
    typical = ((logs * varied).sum() / varied.sum().clamp_min(1)).exp()
    noise = (squares + PRIOR_CELLS * typical) / (counts + PRIOR_CELLS)
    return LowRankGaussian(*loadings, noise.where(varied, 1.0).clamp_min(LEAST_NOISE))


def _regress(
    targets: Tensor, weights: Tensor, design: Posterior, prior: Tensor | float
) -> Posterior:
    """b = (E[XᵀWX] + diag(prior))⁻¹ E[X]ᵀW t for each row t of `targets`, and its variance.

    targets, weights: (problems, cells). design: (cells, rank). Returns (problems, rank).
    """
    (cells, rank), means, variances = design.mean.shape, [], []
    identity = torch.eye(rank, dtype=targets.dtype, device=targets.device)
    size = max(1, CHUNK_CELLS // max(1, rank * max(cells, rank)))
    transposed = design.mean.T.contiguous()
    for target, weight in zip(targets.split(size), weights.split(size), strict=True):
        weight = weight.contiguous()
        precision = (weight[:, None] * transposed) @ design.mean
        precision = precision + torch.diag_embed(weight @ design.variance + prior)
        root = torch.linalg.cholesky_ex(precision).L
        half = torch.linalg.solve_triangular(root, identity, upper=False)
        pull = ((weight * target) @ design.mean)[..., None]
        means.append((half.mT @ (half @ pull))[..., 0])
        variances.append(half.square().sum(1))
    return Posterior(torch.cat(means), torch.cat(variances))


def _product_variance(scores: Posterior, loadings: Posterior) -> Tensor:
    """The variance of scores · loadings; (rows, features)."""
    squares = scores.mean.square() + scores.variance
    return squares @ loadings.variance.T + scores.variance @ loadings.mean.square().T


def _second_moment(mean: Tensor, variance: Tensor) -> Tensor:
    return mean.T @ mean / len(mean) + variance.mean(0).diag()
