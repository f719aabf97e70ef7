"""What a row's other readings say of a gap: how far its most related columns are off their course.

Each feature has a few partners, and one regression for every subset of them that a row may have.
A partner's departure is measured in two ways: from a straight line across the gap, which tells
more in a long gap, and from its own expected value. Tables are (features, points).
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.constants import FEWEST_CELLS
from ..._core.linalg import ridge
from ..._core.parts import Form, Part
from ..._core.readings import Readings
from ..feature_groups import WIDEST_SEARCH

PARTNERS = 4


@dataclass(frozen=True, eq=False)
class Partners(Part):
    name = "partners"

    features: Annotated[Tensor, Form("partners", "varied", below="varied")]
    slopes: Annotated[Tensor, Form("partners", 2, "varied", None)]  # for each subset

    def is_consistent(self) -> bool:
        return self.slopes.shape[3] == 2 ** len(self.features)

    @classmethod
    def fit(cls, y: Tensor, expected: Tensor, around: Readings) -> Self:
        """From each reading's own departures, as if it were a gap."""
        count, known = min(PARTNERS, len(y) - 1), around.seen & around.found
        own = torch.stack([y - around.line(y), y - expected]) * known
        size = own.abs().sum(2, keepdim=True) / (known.sum(1, keepdim=True) + 1) + 1e-9
        blocks = torch.arange(len(y), device=y.device).tensor_split(-(-len(y) // WIDEST_SEARCH))
        best = (b[_likeness(own[:, b] / size[:, b]).topk(count, 0).indices] for b in blocks)
        features = torch.cat(list(best), 1)

        subsets = torch.arange(2**count, device=y.device)[:, None]
        has = _subset(around.seen, features)[:, None]
        usable = (((has & subsets) == subsets) & known[:, None]).double()
        rows = usable.sum(2, keepdim=True)
        kept = ((subsets >> subsets[:count, 0]) & 1) * (rows >= FEWEST_CELLS)
        departures = torch.stack(
            [torch.stack(each) for each in _departures(y, expected, around, features)], 3
        )
        table = torch.cat([departures, own[..., None]], 3)
        # Scale a point down where a departure is over three times its usual size.
        scores = (table / torch.cat([size[:, features.T, 0], size], 2)[:, :, None]).abs().amax(3)
        table = table * (3 / scores.clamp_min(3))[..., None]
        gram = (usable @ (table[..., None] * table[..., None, :]).flatten(3)).unflatten(
            3, (count + 1, -1)
        )
        design = gram[..., :-1, :-1] * kept[..., None] * kept[..., None, :]
        penalty = design.diagonal(0, -2, -1) * (FEWEST_CELLS / rows.clamp_min(1) + 1e-4) + 1e-9
        slopes = ridge.slopes(design, gram[..., :-1, -1:] * kept[..., None], penalty)
        return cls(features, slopes[..., 0].permute(3, 0, 1, 2).contiguous())

    def terms(self, y: Tensor, expected: Tensor, around: Readings) -> tuple[list[Tensor], Tensor]:
        """Both estimates of each cell's departure, and True where a partner has a reading."""
        has, terms = _subset(around.seen, self.features), [torch.zeros_like(y)] * 2
        found = _departures(y, expected, around, self.features)
        for departures, slopes in zip(found, self.slopes, strict=True):
            each = zip(terms, departures, slopes, strict=True)
            terms = [total.addcmul(own, slope.gather(1, has)) for total, own, slope in each]
        return terms, has > 0


def _departures(
    y: Tensor, expected: Tensor, around: Readings, features: Tensor
) -> list[list[Tensor]]:
    filled = y.where(around.seen, expected)
    surprise = filled - expected
    return [[(own := filled[each]) - around.line(own), surprise[each]] for each in features]


def _subset(seen: Tensor, features: Tensor) -> Tensor:
    """Which of each cell's partners have a reading, as the bits of a number."""
    bits = seen.byte()
    return sum((bits[each] << k for k, each in enumerate(features)), 0 * bits).long()


def _likeness(departures: Tensor) -> Tensor:
    """Squared correlations, which are smaller for features that are seldom seen together."""
    scores = torch.nn.functional.normalize((departures / 3).tanh(), dim=2)
    return (scores @ scores.mT).square().sum(0).round(decimals=9).fill_diagonal_(-1)
