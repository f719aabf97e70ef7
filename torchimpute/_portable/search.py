"""A `Search` whose steps do not depend on the data."""

import torch
from torch import Tensor

from .._core.constants import ROUNDING, TINY
from .._core.search.neighbors import gather
from .._core.search.screen import middle

BLOCK = 8192  # donors whose distances are held at once, unless that makes too many blocks
MOST_BLOCKS = 64  # each adds operators to the graph
SPARE = 16  # candidates, for those that the product's rounding puts in the wrong order
TILT = 2.0**-48  # on each further donor's distance, so that ties favour the first, as in `Search`


class BlockSearch:
    """A product with each block of donors picks candidates, and direct differences rank them."""

    def __init__(self, donors: Tensor, known: Tensor | None, k: int) -> None:
        self.donors, self.known, self.k = donors, known, k
        self.centre, self.size = middle(donors), max(BLOCK, -(-len(donors) // MOST_BLOCKS))
        centred = donors - self.centre
        places = torch.arange(len(donors)).to(donors)[:, None]
        self.terms = torch.cat([centred.square(), centred, TILT * places], 1)

    def __call__(self, z: Tensor, weights: Tensor, wanted: Tensor, memory: int) -> Tensor:
        """Indices of the k nearest donors, nearest first, and -1 once they run out; (rows, k)."""
        scores, candidates = self._candidates(z - self.centre, weights, wanted)
        squares = (gather(self.donors, candidates) - z[:, None]).square()
        distances = (squares * weights[:, None]).sum(2)
        distances = distances.where(distances > ROUNDING, 0.0).float().double()
        # The bits that rounding to float32 has cleared take the index, which breaks ties.
        keys = (distances + TINY) * (1 + candidates.double() * 2.0**-51)
        keys, order = keys.where(scores < torch.inf, torch.inf).topk(self.k, largest=False)
        return candidates.gather(1, order).where(keys < torch.inf, -1)

    def _candidates(self, z: Tensor, weights: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The least scores, infinite for a donor that does not qualify, and whose they are."""
        size = 1 + (weights * z.square()).sum(1, keepdim=True)  # which the rounding grows with
        factors = torch.cat([weights, -2 * weights * z, size], 1)
        count, least, places = min(self.k + SPARE, len(self.donors)), [], []
        for start in range(0, len(self.donors), self.size):
            block = slice(start, start + self.size)
            scores = factors @ self.terms[block].T
            if self.known is not None:
                offered = wanted.float() @ self.known[block].T.float()
                scores = scores.where(offered > 0, torch.inf)
            found = scores.topk(min(count, scores.shape[1]), largest=False)
            least.append(found.values)
            places.append(found.indices + start)
        scores, order = torch.cat(least, 1).topk(count, largest=False)
        return scores, torch.cat(places, 1).gather(1, order)
