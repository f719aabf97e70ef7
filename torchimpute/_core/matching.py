"""A gap's distribution over real values: those of some donors, reweighted to suit its fill.

This is predictive mean matching (Little, 1988) without its bias towards the donors' mean, since
the weights are tilted until their own mean is the fill (Hainmueller, 2012).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from .constants import TINY

STRICT_FREEDOM, FREEDOM = 100, 6  # of Student's densities: normal ones would wipe out a long tail
# Donors that vary less than this share of their column's variance are not bent far to reach the
# fill, unless the match is strict. In a heap with a long tail, the fill is itself noisy.
SLACK = 0.1
# Student's density has more variance than its scale, which is lessened to suit. But it is widened
# by the squared share of donors at one end: a variance that suits 90% of a heap hides its tail.
SCALE, FOR_A_HEAP = 0.8, 6.0
MARGIN = 1e-4  # of the donors' range: no finite tilt takes their mean to its end
NEWTON_STEPS = 6
WHOLE = 2**52  # a CDF counts up to this in whole numbers, since CUDA sums floats in no fixed order


class Choices(NamedTuple):
    values: Tensor  # (cells, candidates) ascending
    cdf: Tensor  # (cells, candidates)
    response: Tensor  # (cells,) the correlation of a value with the normal score that picks it

    @staticmethod
    def of(
        values: Tensor,
        z: Tensor,
        shares: Tensor,
        fill: Tensor,
        variance: Tensor,
        whole: Tensor,
        strict: Tensor,
    ) -> "Choices":
        """The first three are (cells, candidates). `whole` is the column's variance.

        `strict` is (cells, 1), and says whether the fill and its variance can be relied on.
        """
        values, z, shares = _distinct(values, z, shares)
        centre = (shares * z).sum(1, keepdim=True)
        spread = (shares * (z - centre).square()).sum(1, keepdim=True) + 1e-12 * whole[:, None]
        t, aim = (z - centre) / spread.sqrt(), (fill[:, None] - centre) / spread.sqrt()
        reachable, least = _reach(t.where(shares > 0, 0.0), shares > 0, aim)
        aim, target = reachable.where(strict, aim), variance[:, None] / spread
        heap = shares.where((z == z[:, :1]) | (z == z[:, -1:]), 0.0).amax(1, keepdim=True)
        widening = SCALE + FOR_A_HEAP * heap.square()
        target = target.maximum(least).where(strict, widening * target).clamp(1e-6, 1)
        freedom = torch.where(strict, STRICT_FREEDOM, FREEDOM)
        slack, sides = SLACK * whole[:, None] / spread, _sides(t - aim)

        def narrowed(narrowing: Tensor) -> Tensor:
            ratio = (freedom + (t - aim).square() / narrowing) / (freedom + t.square())
            return shares.log() - (freedom + 1) / 2 * ratio.log()

        tilt, base = torch.zeros_like(aim), narrowed(target)
        for step in range(NEWTON_STEPS + 1):
            weights = torch.softmax(base + tilt * t, 1)
            mean = (weights * t).sum(1, keepdim=True)
            scatter = (weights * (t - mean).square()).sum(1, keepdim=True)
            most = 2 * 0.7**step  # a far candidate makes Newton's method overshoot
            loose = ((aim - mean - slack * tilt) / (scatter + slack)).clamp(-most, most)
            tilt = tilt + _balancing_step(weights, sides).where(strict, loose)
            if step == NEWTON_STEPS // 3:  # near the end of a scale, the tilt narrows them too
                lack = (target / (scatter + TINY)).clamp(1, 2).where(strict, 1.0)
                base = narrowed((target * lack.square()).clamp_max(1))
        cdf = cumulate(weights)
        scores = ndtri((cdf[:, :-1].double() / WHOLE).clamp(1e-12, 1 - 1e-12))
        covariance = ((-scores.square() / 2).exp() * t.diff(dim=1)).sum(1) / math.sqrt(2 * math.pi)
        response = (covariance / (scatter[:, 0] + TINY).sqrt()).clamp(0.5, 1)
        return Choices(values, cdf, response)

    def at(self, ranks: Tensor) -> Tensor:
        """The values at these quantiles; (cells, draws)."""
        return self.values.gather(1, pick(self.cdf, ranks))


def _distinct(values: Tensor, z: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each value that has a share once, in the order of z, and padded by the last with no share.

    Many donors have few values among them, and the matching takes time for each candidate.
    """
    last = z.where(shares > 0, -torch.inf).argmax(1, keepdim=True)
    pairs = [own.where(shares > 0, own.gather(1, last)) for own in (values, z)]
    z, order = pairs[1].sort(dim=1, stable=True)
    place = (z.diff(dim=1, prepend=z[:, :1]) != 0).cumsum(1)
    wanted = torch.arange(int(place.max()) + 1 if len(z) else 1, device=z.device)
    ends = torch.searchsorted(place, wanted.repeat(len(z), 1), right=True) - 1
    totals = cumulate(shares.gather(1, order) / shares.sum(1, keepdim=True)).gather(1, ends)
    shares = totals.diff(dim=1, prepend=0 * totals[:, :1]).to(z.dtype) / WHOLE
    return pairs[0].gather(1, order.gather(1, ends)), z.gather(1, ends), shares


def _reach(values: Tensor, offered: Tensor, aim: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest mean to `aim` that a mix of the `offered` values has, and its least variance.

    That is p(1 - p) if the values are 0 and 1.
    """
    low, high = values.aminmax(dim=1, keepdim=True)
    aim = aim.clamp(low.lerp(high, MARGIN), high.lerp(low, MARGIN))
    under = values.where(offered & (values <= aim), low).amax(1, keepdim=True)
    over = values.where(offered & (values >= aim), high).amin(1, keepdim=True)
    return aim, (aim - under) * (over - aim)


def _sides(offsets: Tensor) -> Tensor:
    """How far each donor is under and over the aim, and the squares; (cells, candidates, 4)."""
    sides = torch.stack([-offsets, offsets], 2).clamp_min(0)
    return torch.cat([sides, sides.square()], 2)


def _balancing_step(weights: Tensor, sides: Tensor) -> Tensor:
    """Newton's step for the log of the pull from under the aim, over that from above it.

    This is linear in the tilt for two values, and nearly so for a few. The mean itself is flat
    where one value has most of the weight, so a step on it leaps to the other end.
    """
    under, over, under_arm, over_arm = (weights[:, None] @ sides).unbind(2)
    step = (under.log() - over.log()) / (under_arm / under + over_arm / over)
    return step.nan_to_num(0.0, 0.0, 0.0)  # the donors may all have one value


def cumulate(weights: Tensor) -> Tensor:
    """The CDF of weights that sum to 1 along the last dimension."""
    return (weights * WHOLE).long().cumsum(-1)


def pick(cdf: Tensor, uniform: Tensor) -> Tensor:
    """The entries of a CDF that uniform numbers pick."""
    height = (uniform * cdf[..., -1:]).long().minimum(cdf[..., -1:] - 1).contiguous()
    return torch.searchsorted(cdf, height, right=True).clamp_max(cdf.shape[-1] - 1)
