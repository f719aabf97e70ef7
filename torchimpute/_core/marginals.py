"""What is known of each feature on its own. Estimates from a gap's row fall back on it."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .columnwise import count_true
from .constants import BLOCK_CELLS, FEWEST_CELLS
from .estimator import Chunk, Prediction
from .parts import Form, Part
from .training import Training

WIDEST_PAIRED = 2048  # features, for the search for those that are never seen together


@dataclass(frozen=True, eq=False)
class Marginals(Part):
    name = "marginals"

    mean: Annotated[Tensor, Form("features")]
    variance: Annotated[Tensor, Form("features")]  # 1 for a constant
    ends: Annotated[Tensor, Form(2, "features")]  # the range of the estimates from a gap's row
    # True for features that no rows have both of. None where there are no such pairs.
    apart: Annotated[Tensor | None, Form("features", "features", dtype=torch.bool)]

    @classmethod
    def fit(cls, training: Training) -> Self:
        ends = training.encoding.ends(training.encoding.bounds)
        return cls(*training.moments, ends, _never_together(training.known))

    def restrain(self, chunk: Chunk, predictions: list[Prediction]) -> tuple[Tensor, Tensor]:
        """The estimates side by side and in range, and True at the cells where they are unfounded.

        A row with no evidence, or with no donor, gets the means. A gap that was never seen with
        the row's evidence gets the first estimate, which reads nothing into the donors' guesses.
        """
        values, evidence = torch.cat([each.estimates for each in predictions], 1), chunk.evidence
        found = [each.neighbors for each in predictions if each.neighbors is not None]
        lone = found[0][:, :1] < 0 if found else torch.zeros_like(evidence[:, :1])
        lone = lone | ~evidence.any(1, keepdim=True)
        unfounded = lone.expand_as(evidence)
        if self.apart is not None:
            untested = (evidence.double() @ self.apart.double() > 0) & ~chunk.observed
            overall = values[:, :1] if predictions[0].neighbors is None else self.mean
            values, unfounded = torch.where(untested[:, None], overall, values), lone | untested
        return torch.where(lone[:, None], self.mean, values).clamp(*self.ends), unfounded

    def bridged(self, chunk: Chunk) -> Tensor:
        """True at the gaps that are apart from some of the row's evidence, but not from all."""
        if self.apart is None:
            return torch.zeros_like(chunk.observed)
        count = chunk.evidence.double() @ self.apart.double()
        return (count > 0) & (count < chunk.evidence.sum(1, keepdim=True))


def _never_together(known: Tensor) -> Tensor | None:
    """True for pairs of features that hardly any row has both of, though many have each."""
    counts = count_true(known).double()
    if known.shape[1] > WIDEST_PAIRED or 2 * counts.min() > len(known) + FEWEST_CELLS:
        return None
    blocks = known.split(max(1, BLOCK_CELLS // known.shape[1]))
    together = sum(part.T.double() @ part.double() for part in blocks)
    expected = counts.outer(counts) / len(known)
    apart = (together < FEWEST_CELLS / 2) & (expected > FEWEST_CELLS + 5 * together)
    return apart if apart.any() else None
