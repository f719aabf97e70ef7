"""Correct the cavities for the end of a column where its gaps lie.

    mean + a · deviation + b · (mean − pivot)        variance · exp(2 g)

One Gaussian serves a column's whole range, but noise and slopes often differ near the limit. So
the limit is raised to a pivot, and (a, b, g) are fitted to the values and the gaps beyond it. Of
the other cells, the likelihood knows only that they are not beyond it.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.columnwise import sort_columns
from ..._core.linalg import ridge
from ..._core.linalg.gaussian import Moments
from ..._core.parts import Form, Part
from .detection import Detection

SHARE = 0.3  # of the observed values lie beyond the pivot
PRIOR_SPREAD = 0.2
STEPS = 6
DAMPING = 0.7


@dataclass(frozen=True, eq=False)
class Tail(Part):
    name = "tail"

    pivot: Annotated[Tensor, Form("features")]
    size: Annotated[Tensor, Form("features")]  # the usual deviation, in which b is measured
    terms: Annotated[Tensor, Form("features", 3)]  # a, b and g
    reach: float = 3.0  # b acts no further than this from the pivot

    def correct(self, cavity: Moments) -> Moments:
        a, b, g = self.terms.unbind(1)
        mean = cavity.mean + a * cavity.variance.sqrt() + b * self._lever(cavity)
        return Moments(mean, cavity.variance * (2 * g).exp())

    @classmethod
    def fit(cls, z: Tensor, observed: Tensor, cavity: Moments, detection: Detection) -> Self:
        """Fisher scoring. A cell's scores are a normal's, averaged over what is known of it."""
        side, zero = detection.side, torch.zeros_like(z[0])
        ordered = sort_columns((side * z).where(observed, torch.inf)).T
        place = (SHARE * observed.sum(0, keepdim=True)).long()
        pivot = side * ordered.gather(0, place)[0].nan_to_num(posinf=0.0)
        inside, beyond = Detection(-side, pivot, zero, zero), observed & (side * (z - pivot) <= 0)
        tail = cls(pivot, cavity.variance.mean(0).sqrt(), z.new_zeros(len(zero), 3))
        penalty = z.new_full((3,), PRIOR_SPREAD**-2)
        for _ in range(STEPS):
            now = tail.correct(cavity)
            pairs = zip(inside.given_missing(*now), detection.given_missing(*now), strict=True)
            mean, variance = (torch.where(observed, *pair) for pair in pairs)
            error = z.where(beyond, mean) - now.mean
            by_mean = error / now.variance
            by_spread = (error.square() + variance * ~beyond) / now.variance - 1
            scores = [by_mean * cavity.variance.sqrt(), by_mean * tail._lever(cavity), by_spread]
            stacked = (torch.stack(scores, 2) * side.abs()[:, None]).transpose(0, 1)
            gradient = stacked.sum(1) - tail.terms * penalty
            step = ridge.slopes(stacked.mT @ stacked, gradient[..., None], penalty)[..., 0]
            tail = replace(tail, terms=tail.terms + DAMPING * step)
        return tail

    def _lever(self, cavity: Moments) -> Tensor:
        return (cavity.mean - self.pivot).clamp(-self.reach, self.reach) * self.size
