"""Level probabilities for a column of many levels, whose estimate is a point among its `Scores`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..constants import TINY
from ..linalg import ridge
from .categories import Scores

ADDED_SHARE = 0.2  # of a level that is added to the candidates, beside their 1


class Candidates(NamedTuple):
    """Levels that each row may have, such as those of its neighbours."""

    places: Tensor  # (rows, candidates) in the table of the `Scores`
    shares: Tensor  # (rows, candidates) their weights before the estimate is known
    n_rows: Tensor  # (rows, 1) how many they come from; few cannot make a level certain

    def with_nearest(self, scores: Scores, raw: Tensor) -> "Candidates":
        """And the level nearest to the estimate, which may know more than the neighbours do."""
        nearest = scores.find(scores.nearest(raw))[0][:, None]
        shares = torch.nn.functional.pad(self.shares, (0, 1), value=ADDED_SHARE)
        return Candidates(torch.cat([self.places, nearest], 1), shares, self.n_rows)

    def places_or_commonest(self, scores: Scores) -> Tensor:
        """A row whose candidates have no share at all gets the commonest level."""
        return self.places.masked_fill(self.shares.sum(1, keepdim=True) <= 0, scores.commonest)

    def probabilities(self, scores: Scores, raw: Tensor) -> Tensor:
        """How likely each candidate is, given the estimate `raw`, (rows, features) unscaled.

        The shares are tilted as little as it takes for the mean of the levels' points to come near
        the estimate. An estimate that equals their mean already leaves them as they are.
        """
        estimate = raw[:, scores.features]
        base = (self.shares + TINY).log().masked_fill(self.shares <= 0, -1e6)
        offsets = scores.table[self.places, 1:] - estimate[:, None]
        tilt, slack = torch.zeros_like(estimate)[..., None], torch.full_like(estimate, scores.slack)
        for _ in range(scores.newton_steps):
            weights = torch.softmax(base[..., None] + offsets @ tilt, 1)
            mean = offsets.mT @ weights
            curvature = offsets.mT @ (weights * offsets) - mean @ mean.mT
            step, _ = ridge.posterior(curvature, mean + scores.slack * tilt, slack)
            tilt = tilt - step / (1 + (offsets @ step).abs().amax(1, keepdim=True) / 4)
        return torch.softmax(base + (offsets @ tilt)[..., 0], 1)

    def likeliest(self, scores: Scores, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The place of the likeliest level, (rows,), and its probability, (rows, 1)."""
        places = self.places_or_commonest(scores)
        same = (places[:, :, None] == places[:, None]).double()
        totals = (same @ self.probabilities(scores, raw)[..., None])[..., 0]
        best = totals.float().argmax(1, keepdim=True)  # rounding makes even odds a tie
        chance = 0.5 + (totals.gather(1, best).clamp(0, 1) - 0.5) * (1 - 1 / (1 + self.n_rows))
        return places.gather(1, best)[:, 0], chance
