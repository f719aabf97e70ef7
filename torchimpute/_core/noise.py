"""How draws scatter about the fills: what an estimator tells the sampler."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from .batch import Batch
from .constants import TINY
from .encodings.categories import Scores
from .encodings.encoding import Encoding
from .encodings.levels import Candidates
from .matching import cumulate, pick
from .seeded import mix, uniforms

# Independent random streams.
SCORES, PICKS, MULTIPLIERS, CATEGORIES, RANKS, DONORS, REPAIRS, EQUATIONS = range(8)


class Donors(NamedTuple):
    """Real values that some gaps may take; each is (gaps, donors)."""

    values: Tensor  # in the user's units
    z: Tensor
    shares: Tensor


@dataclass(frozen=True)
class Noise:
    """Normal noise. An estimator that knows more overrides the methods."""

    # (rows, draws, features) standard normal: where each draw lies in its gap's distribution.
    scores: Tensor
    numbers: Tensor | None = None  # (rows, draws, features) the draws of z, if they are not normal
    # With `group`, for the chained equations:
    unit_levels: Tensor | None = None  # (rows, features) from the unit's other rows
    unit_shares: Tensor | None = None  # (rows, features) of a gap's variance, which they have too
    unit_scores: Tensor | None = None  # (rows, draws, features) the same in all of them

    def probabilities(self, z: Tensor, encoding: Encoding) -> Tensor:
        """Of each category, for fills z; (rows, draws or 1, features)."""
        return category_probabilities(z[:, None], encoding)

    def donors(self, row: Tensor, feature: Tensor) -> Donors | None:
        """For these gaps, besides random donors from the whole column."""
        return None

    def ranks(self, row: Tensor, feature: Tensor, response: Tensor) -> Tensor:
        """The quantiles at which these gaps take real values; (gaps, draws)."""
        return ndtr(self.scores[row, :, feature])

    def levels(self, scores: Scores, candidates: Candidates, raw: Tensor) -> Tensor:
        """For a column of many levels, the place of each draw's; (rows, draws).

        The candidates go in order, so that scores which change slowly seldom change the level.
        """
        candidates = candidates.with_nearest(scores, raw)
        places, order = candidates.places.sort(dim=1, stable=True)
        cdf = cumulate(candidates.probabilities(scores, raw).gather(1, order))
        return places.gather(1, pick(cdf, ndtr(self.scores[..., scores.first])))


def seeds(batch: Batch, *streams: Tensor | int) -> Tensor:
    """A key for each row in each draw; (rows, draws)."""
    assert batch.row_seeds is not None and batch.draw_seeds is not None
    return mix(batch.draw_seeds, *streams, batch.row_seeds[:, None])


def normal_scores(batch: Batch, width: int, stream: int = 0) -> Tensor:
    """Independent standard normals; (rows, draws, width)."""
    return ndtri(uniforms(seeds(batch, SCORES, stream), width))


def by_column(features: Tensor, encoding: Encoding) -> Tensor:
    """For each feature, the sum over its column's features; (..., features)."""
    sums = features.new_zeros(*features.shape[:-1], len(encoding.first))
    return sums.index_add_(-1, encoding.source, features)[..., encoding.source]


def normalized(odds: Tensor, encoding: Encoding) -> Tensor:
    odds = odds.clamp_min(TINY)
    return odds / by_column(odds, encoding)


def category_probabilities(z: Tensor, encoding: Encoding) -> Tensor:
    """From estimates of indicators, which may be negative.

    Cutting those off would favour the rare categories, so the excess is taken from all alike.
    """
    odds = (z * encoding.scale + encoding.offset).clamp_min(0)
    for _ in range(3):
        positive = by_column((odds > 0).to(torch.float64), encoding).clamp_min(1)
        odds = (odds - ((by_column(odds, encoding) - 1) / positive).clamp_min(0)).clamp_min(0)
    return normalized(odds, encoding)
