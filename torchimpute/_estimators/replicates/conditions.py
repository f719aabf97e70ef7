"""Find which columns are replicates of one condition. y is (rows, samples), with NaN at gaps.

Replicates go missing together, and deviate from a row's level together. So a split into two
conditions is a vector of two values that lies in the span of the leading principal axes of the gaps
or of those deviations. A continuous factor, such as age, has an axis too, but no such vector.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..._core.columnwise import quantiles
from ..._core.constants import LEAST_VARIANCE, TINY
from ..._core.linalg import ridge
from ..._core.linalg.factors import principal_axes

FEWEST_SAMPLES = 4  # two conditions of two
MOST_CONDITIONS = 16
MOST_FACTORS = 10
INSIDE = 0.85  # of a split's squared length; a cut through a normal factor has 0.64
HEAVIER = 1.1  # the tails of the changes along a split, over those of the noise
MARGIN = 1.0  # in deviations, on the largest singular value that noise would give
STARTING_ROWS = 32
FEWEST_ROWS = 4  # whose gaps follow a split


def align(y: Tensor) -> Tensor:
    """The shift that brings each sample to the level of the others; (samples,)."""
    shift = -quantiles(y, 0.5)[0].nan_to_num()
    for _ in range(3):
        level = (y + shift).nanmean(1, keepdim=True)
        shift = quantiles((level - y)[_high(y + shift)], 0.5)[0].nan_to_num()
    return shift


def typical_noise(y: Tensor, members: Tensor) -> Tensor:
    """The median variance of a row's readings within these groups; NaN if no row has one."""
    return quantiles(_within(y, members)[1], 0.5)[0, 0]


def slope_spread(y: Tensor, members: Tensor) -> Tensor:
    """How far the slopes of a condition's samples on its mean are from 1, beyond chance."""
    y = y[_high(y)]
    deviations = _within(y, members)[0]
    means = y - deviations
    means = (means - means.nanmean(0)).nan_to_num()
    terms = means * (deviations - deviations.mean(0)) / (means.square().sum(0) + TINY)
    excess = terms.sum(0).square() - terms.square().sum(0)
    return (excess.sum() / (len(members) - members.shape[1])).clamp_min(0).sqrt()


def find_conditions(y: Tensor) -> Tensor:
    """(samples, conditions), with a 1 for each sample's own."""
    waiting, found = [torch.arange(y.shape[1], device=y.device)], list[Tensor]()
    while waiting:
        own = waiting.pop(0)
        room = len(waiting) + len(found) + 2 <= MOST_CONDITIONS
        half = _split(y[:, own]) if room and len(own) >= FEWEST_SAMPLES else None
        if half is None:
            found.append(own)
        else:
            half = half == half[0]  # an axis has either sign, and the order must not follow it
            waiting += [own[half], own[~half]]
    return torch.stack([torch.zeros_like(y[0]).index_fill(0, own, 1.0) for own in found], 1)


def find_factors(y: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """What varies within the conditions: loadings in noise deviations, and the noise's variance."""
    total, y, free = typical_noise(y, members), y[_high(y)], len(members) - members.shape[1]
    deviations, seen = _deviations(y, members), (~y.isnan()).double()
    pairs, averaging = seen.T @ seen + 1, members / members.sum(0) @ members.T
    centring = torch.ones_like(y[0]).diag() - averaging
    values, axes = principal_axes(centring @ (deviations.T @ deviations / pairs) @ centring)
    noise = values[(free - 1) // 2].clamp_min(LEAST_VARIANCE)
    sizes = (values / noise - 1).where(values / noise > _edge(deviations, free), 0.0).sqrt()
    # A factor moves the conditions' means too, and that must not pass for a change.
    own, variance = _within(y, members)
    means = ((y - y.nanmean(1, keepdim=True)).nan_to_num() - own) * _weights(variance)
    between = averaging @ (means.T @ deviations / pairs) @ axes / noise
    loadings = axes * sizes + between * sizes / (sizes.square() + 1)
    loadings = loadings[:, : int((sizes > 0).sum().clamp(1, MOST_FACTORS))]
    return loadings, total / (1 + loadings.square().sum(1).mean())


def _split(y: Tensor) -> Tensor | None:
    """True for one side of the clearest split of these columns; None if none is clear."""
    width, counts = y.shape[1], (~y.isnan()).sum(1)
    # Gaps tell most where the row's readings are too high for the limit to explain them.
    gaps = y[_high(y) & (counts < width - 1)].isnan().double()
    gaps = gaps - gaps.mean(1, keepdim=True)
    gaps = gaps - gaps.mean(0)  # or a sample with many gaps would look like a condition
    halves = _candidates(gaps)
    scores = gaps @ _contrasts(halves)
    halves = halves[
        :, (scores.square() > 0.5 * gaps.square().sum(1, True) + TINY).sum(0) >= FEWEST_ROWS
    ]
    if halves.shape[1]:
        return halves[:, (gaps @ _contrasts(halves)).norm(dim=0).argmax()]
    # A batch effect moves every row a little. A condition moves a few rows far: it has heavy tails.
    deviations = _deviations(y, torch.ones_like(y[:1].T))
    halves, full = _candidates(deviations), deviations[counts > 0.7 * width]
    gram = full.T @ full  # by generalized least squares, so that no factor blurs the changes
    penalty = (gram.trace() / width / 100 + TINY).expand(width)
    tails = _tails(full @ ridge.slopes(gram, _contrasts(halves), penalty))
    return halves[:, tails.argmax()] if (tails > HEAVIER * _tails(full[full != 0])).any() else None


def _candidates(deviations: Tensor) -> Tensor:
    """The splits that lie in the span of the axes which stand out from noise; (samples, splits)."""
    deviations = normalize(deviations, dim=0)
    (values, axes), free = principal_axes(deviations.T @ deviations), deviations.shape[1] - 1
    axes = axes[:, values > values[free // 2] * _edge(deviations, free) + LEAST_VARIANCE]
    projection = axes @ axes.T
    # A row that changed much shows the split itself, and is a good start.
    unusual = (deviations @ axes / values[: axes.shape[1]].sqrt()).norm(dim=1)
    rows = deviations[unusual.topk(min(STARTING_ROWS, len(unusual))).indices]
    halves = torch.cat([axes, projection, projection @ rows.T], 1) > 0
    for _ in range(8):  # two means, from each of those starts
        along = projection @ _contrasts(halves)
        means = [(along * own).sum(0) / own.sum(0).clamp_min(1) for own in (halves, ~halves)]
        halves = along > (means[0] + means[1]) / 2
    inside = (axes.T @ _contrasts(halves)).square().sum(0) > INSIDE
    return halves[:, inside & (halves.sum(0) > 1) & ((~halves).sum(0) > 1)]


def _high(y: Tensor) -> Tensor:
    """True for the half of the rows with the highest values, which lose few cells to the limit."""
    level = y.nanmean(1)
    return level >= quantiles(level[:, None], 0.5)[0]


def _contrasts(halves: Tensor) -> Tensor:
    return normalize(halves.double() - halves.double().mean(0), dim=0)


def _tails(scores: Tensor) -> Tensor:
    """Each column's mean square over its squared mean size, which is π / 2 for a normal."""
    return scores.square().mean(0) / scores.abs().mean(0).square()


def _within(y: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Deviations from the row's means in these groups, 0 at gaps; and its variance, or NaN."""
    counts = (~y.isnan()).double() @ members
    deviations = (y - y.nan_to_num() @ members / counts.clamp_min(1) @ members.T).nan_to_num()
    free = (counts - 1).clamp_min(0).sum(1, keepdim=True)
    return deviations, (deviations.square().sum(1, keepdim=True) / free).where(free > 0, torch.nan)


def _deviations(y: Tensor, members: Tensor) -> Tensor:
    deviations, variance = _within(y, members)
    return deviations * _weights(variance)


def _weights(variance: Tensor) -> Tensor:
    """Weights that scale down the rows of largest variance, which would dominate."""
    return (variance.nan_to_num() + 4 * variance.nan_to_num().mean() + TINY).rsqrt()


def _edge(deviations: Tensor, free: int) -> Tensor:
    """Noise's largest eigenvalue over its typical one (Marchenko and Pastur, 1967)."""
    squares = deviations.square().sum(1)
    rows = squares.sum().square() / (squares.square().sum() + TINY)
    return (1 + (math.sqrt(free) + MARGIN) / rows.clamp_min(1).sqrt()).square()
