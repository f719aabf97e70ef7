"""What a row's neighbours say about its gaps, under each method."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._options import Options
from .gaps import Gaps
from .neighbors import gather
from .reference import Reference
from .ridge import ROUNDING, TINY, Solver, pseudo_inverse, ridge, solve

MARGIN = 1.001  # puts the edge just past the last neighbour, for when all are equally far
SHARPNESS = 8.0  # how fast a neighbour's vote falls with its distance, in mean distances
DOUBT = 0.05  # the votes that it takes to apply half of the neighbours' mean residual


class Rows(NamedTuple):
    """A chunk of encoded rows and their neighbours."""

    z: Tensor
    observed: Tensor
    weights: Tensor  # (rows, features) of the distance; 0 at the gaps
    neighbors: Tensor
    n_gaps: int


class Local(NamedTuple):
    """Zero at the observed features, and meaningless for a row without neighbours."""

    estimates: Tensor  # (rows, estimates, features): three for "auto", else one
    variance: Tensor  # (rows, features) of the neighbours about the fit
    alpha: Tensor  # (rows, features)


class Neighborhood(NamedTuple):
    gaps: Gaps
    donors: Tensor  # (rows, K, features)
    differences: Tensor  # (rows, K, features) donor - row; 0 at the gaps
    targets: Tensor  # (rows, K, n_gaps)
    distances: Tensor  # (rows, K) squared
    present: Tensor  # (rows, K) False once the donors run out

    @staticmethod
    def of(rows: Rows, reference: Reference) -> "Neighborhood":
        gaps = Gaps.of(rows.observed, rows.n_gaps)
        donors = gather(reference.donors, rows.neighbors.clamp_min(0))
        differences = (donors - rows.z[:, None]) * rows.observed[:, None]
        distances = (rows.weights[:, None] @ differences.square().mT)[:, 0]
        present = rows.neighbors >= 0
        return Neighborhood(gaps, donors, differences, gaps.take(donors), distances, present)


class Regression(NamedTuple):
    shares: Tensor  # (rows, K) each neighbour's weight; they sum to 1
    prediction: Tensor  # (rows, 1, n_gaps)
    residuals: Tensor  # (rows, K, n_gaps)
    alpha: Tensor  # (rows, n_gaps)


def estimate(rows: Rows, reference: Reference, options: Options, solver: Solver = solve) -> Local:
    """The local estimates of each row's gaps."""
    near = Neighborhood.of(rows, reference)
    fit = regress(rows, near, reference, options, solver)
    if options.method == "auto":
        estimates, variance = _consult(rows, near, fit, reference)
    else:
        estimates, variance = fit.prediction, fit.shares[:, None] @ fit.residuals.square()
    table = near.gaps.put(torch.cat([estimates, variance, fit.alpha[:, None]], 1))
    return Local(table[:, :-2], table[:, -2], table[:, -1])


def regress(
    rows: Rows, near: Neighborhood, reference: Reference, options: Options, solver: Solver = solve
) -> Regression:
    if options.method == "auto":
        return _weighted(rows, near, reference, options, solver)
    return _published(rows, near, reference, options, solver)


def summed_slopes(rows: Rows, reference: Reference, options: Options) -> Tensor:
    """The sizes of the default method's local slopes, summed over the rows; (targets, inputs)."""
    near = Neighborhood.of(rows, reference)
    shares, design, targets, _, _ = _centre(rows, near)
    found, _ = _weighted_ridge(shares, design, targets, None, reference, options, solve)
    sizes = found.abs() * rows.weights.sqrt()[..., None]
    return near.gaps.indicators().T @ sizes.mT.flatten(0, 1)


def _published(
    rows: Rows, near: Neighborhood, reference: Reference, options: Options, solver: Solver
) -> Regression:
    """The paper's three methods. Their residuals are about the neighbours' plain mean."""
    present = near.present.double()
    shares, alpha = _normalize(present), torch.zeros_like(near.targets[:, 0])
    if options.method == "knn":
        closeness = present / (near.distances + TINY) if options.weights == "distance" else present
        prediction = _normalize(closeness)[:, None] @ near.targets
    else:
        design = near.donors * rows.observed[:, None] * present[..., None]
        targets, at = near.targets * present[..., None], rows.z[:, None]
        if options.method == "lls":
            prediction = at @ pseudo_inverse(design) @ targets
        else:
            prediction, alpha = ridge(
                design, targets, at, reference.alphas, present.sum(1).clamp_min(1),
                relative=options.alpha == "gcv", soft=False, solver=solver,
            )  # fmt: skip
    return Regression(shares, prediction, near.targets - shares[:, None] @ near.targets, alpha)


def _weighted(
    rows: Rows, near: Neighborhood, reference: Reference, options: Options, solver: Solver
) -> Regression:
    """Ridge with a free intercept and neighbour weights 1 - d²/d²ₖ₊₁."""
    shares, design, targets, origin, level = _centre(rows, near)
    at = torch.cat([origin, design], 1)
    fitted, alpha = _weighted_ridge(shares, design, targets, at, reference, options, solver)
    return Regression(shares, level + fitted[:, :1], targets - fitted[:, 1:], alpha)


def _centre(rows: Rows, near: Neighborhood) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The neighbours' weights; the design, targets and row about their means; the targets' mean.

    The last neighbour only marks the edge. Where there is none, the edge is twice as far out.
    """
    farthest = (near.distances * near.present).amax(1, keepdim=True)
    edge = torch.where(near.present[:, -1:], MARGIN * farthest, 2 * farthest) + ROUNDING
    tent = (1 - near.distances / edge) * near.present
    shares = _normalize(torch.nn.functional.pad(tent[:, :-1], (0, 1)))
    design = near.differences * rows.weights.sqrt()[:, None]
    centre, level = shares[:, None] @ design, shares[:, None] @ near.targets
    return shares, design - centre, near.targets - level, -centre, level


def _weighted_ridge(
    shares: Tensor,
    design: Tensor,
    targets: Tensor,
    at: Tensor | None,
    reference: Reference,
    options: Options,
    solver: Solver,
) -> tuple[Tensor, Tensor]:
    count = 1 / shares.square().sum(1).clamp_min(1e-6)
    root = (shares * count[:, None] + TINY).sqrt()[:, :-1, None]
    return ridge(
        design[:, :-1] * root, targets[:, :-1] * root, at, reference.alphas, count,
        relative=options.alpha == "gcv", soft=True, solver=solver,
    )  # fmt: skip


def _consult(
    rows: Rows, near: Neighborhood, fit: Regression, reference: Reference
) -> tuple[Tensor, Tensor]:
    """For each gap, let the neighbours that observed it vote, by a distance made for that gap.

    Returns three estimates (the regression, the regression corrected by the voters' residuals,
    and the voters' mean) and the variance of the residuals.
    """
    spans = near.differences.abs()
    if reference.relevance.numel():
        spans = spans @ gather(reference.relevance, near.gaps.index).sqrt().mT
    else:
        spans = spans.sum(2, keepdim=True)
    spans = spans / (fit.shares[:, None] @ spans + ROUNDING**0.5)
    shares = fit.shares[..., None] * near.present.sum(1)[:, None, None]
    taper = shares.clamp_max(1)  # a vote, like a weight, fades out at the edge
    if reference.known.numel():
        known = near.gaps.take(gather(reference.known, rows.neighbors.clamp_min(0)))
        taper = taper * (known.double() + 1e-6)
    votes = taper * torch.exp(-SHARPNESS * spans.clamp_max(20))
    total = votes.sum(1, keepdim=True) + TINY
    corrected = fit.prediction + (votes * fit.residuals).sum(1, keepdim=True) / (total + DOUBT)
    mean = (votes * near.targets).sum(1, keepdim=True) / total
    variance = (_normalize(taper) * fit.residuals.square()).sum(1, keepdim=True)
    return torch.cat([fit.prediction, corrected, mean], 1), variance


def _normalize(weights: Tensor) -> Tensor:
    total = weights.sum(1, keepdim=True)
    return weights / total.where(total > 0, 1.0)
