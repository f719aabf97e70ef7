"""A few donors for each row that very likely hold its nearest, and a floor under all the others.

The product runs in float32, at twice the speed, and ignores which donors qualify. Neither can
change a result: the caller trusts a shortlist only if its k-th neighbour is under the floor.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FAN = 8  # groups of donors merge this many at a time
BLOCK = 64  # rows for each product
FEWEST_ROWS = 16  # for a product to repay the making of its terms


class Shortlister(NamedTuple):
    """d² = [w, -2wz] · [r², r] + Σwz², about the donors' centre."""

    centre: Tensor  # (features,)
    terms: Tensor  # (donors and padding, 2 · features) float32 [r², r]
    n_donors: int
    room: Tensor  # (rows, donors and padding) for one block's distances

    @staticmethod
    def of(donors: Tensor, rows: int, length: int, memory: int) -> "Shortlister | None":
        """None where a shortlist of `length` would not pay, not fit or not be sound."""
        count, width = donors.shape
        padded = count + -count % FAN ** max(0, int(math.log(count / length, FAN)))
        block = min(BLOCK, (memory - 8 * width * (padded + 4096)) // (6 * padded + 200 * length))
        if not donors.is_cpu or count < 8 * length or min(rows, block) < FEWEST_ROWS:
            return None
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        if precision not in ("none", "ieee"):
            return None
        centre = middle(donors)
        terms = donors.new_zeros(padded, 2 * width, dtype=torch.float32)
        for part, into in zip(donors.split(4096), terms[:count].split(4096), strict=True):
            torch.square(into[:, width:].copy_(part - centre), out=into[:, :width])
        return Shortlister(centre, terms, count, terms.new_empty(min(rows, block), padded))

    def __call__(self, z: Tensor, weights: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """(rows, length) donors, and (rows,) a squared distance that no other donor is under."""
        z = z - self.centre
        factors = torch.cat([weights, -2 * weights * z], 1).float()
        listed, cutoffs = [], []
        for block in factors.split(len(self.room)):
            distances = self.room[: len(block)].view(-1, len(block))
            torch.mm(self.terms, block.T, out=distances)  # autocast ignores a call with `out`
            distances[self.n_donors :] = torch.inf
            values, places = _least(distances, length)
            listed.append(places)
            cutoffs.append(values.amax(1))
        # The terms' sizes sum to at most 5(Σwz² + d²). Each is rounded 4 times, and then added.
        norms, doubt = (weights * z * z).sum(1), 5 * (2 * z.shape[1] + 8) * 2.0**-24
        floor = (torch.cat(cutoffs) + norms * (1 - doubt)) / (1 + doubt) - 1e-30
        return torch.cat(listed), floor


def middle(donors: Tensor) -> Tensor:
    """A centre about which products cancel little, even with a wild donor: a sample's medians."""
    sample = donors[:: len(donors) // 63 + 1].sort(0).values
    return sample[len(sample) // 2]


def _least(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.T.topk`, in any order. The k least lie in the k groups with the least minima."""
    groups, rest = divmod(len(values), FAN)
    if rest or groups < 2 * k:
        return values.T.topk(k, largest=False, sorted=False)
    _, chosen = _least(values.unflatten(0, (FAN, groups)).amin(0), k)
    starts = torch.arange(0, len(values), groups, device=values.device)
    members = (chosen[:, None] + starts[:, None]).flatten(1)
    least, which = values.T.gather(1, members).topk(k, largest=False, sorted=False)
    return least, members.gather(1, which)
