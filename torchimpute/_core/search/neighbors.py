"""The K nearest donors under a masked, weighted distance: d² = Σⱼ wⱼ (zⱼ - donorⱼ)².

The search has two steps. A screen in float32 makes a shortlist for each row, and those few donors
are then measured by direct differences in float64. They rank on (distance rounded to float32,
index), so a tie goes to the lower index on every device, however the rows are batched. A distance
under ROUNDING counts as 0, or the last bits of the donors' guesses would choose among a row's
copies.

Where a shortlist cannot be proved to hold a row's nearest, a product in float64 makes another. It
gives the least distance in each small group of donors, and the K nearest donors lie in the K
groups with the least minima. That needs no proof, and so no wait for the host, which is why a
small batch on a GPU goes straight to it.
"""

import math

import torch
from torch import Tensor

from ..constants import ROUNDING
from .screen import middle
from .selection import INDEX, least_keys, make_keys
from .shortlist import Shortlister

SPARE_GROUPS = 2  # for minima that the product's rounding puts in the wrong order
CACHED_PAIRS = 2**18  # a tile of distances that stays in a CPU's cache
FEWEST_SCREENED = 1024  # donors; for fewer, one product in float64 is quicker
SCARCEST = 0.25  # the least share of qualified donors that a first shortlist allows for
RETRY = 4  # how many times longer a second shortlist is
# A GPU waits for the host's check of a shortlist only in a batch with more than both of these.
SMALL_BATCH, FEW_PAIRS = 1024, 2**26
BARRED = 2.0**200  # infinite in float32
INFINITE = 0x7F800000  # the bits of float32's infinity


class Search:
    """Prepared once for some donors, and then asked about any rows.

    Unless `known` is None, a donor qualifies only if it has observed one of the row's `wanted`
    features. That keeps out donors with nothing but guesses to offer, and among them the row
    itself.
    """

    def __init__(self, donors: Tensor, known: Tensor | None, k: int) -> None:
        self.donors, self.known, self.k = donors, known, k
        self.longest = len(donors) // 4  # a longer shortlist would rule out too few to pay
        pays = len(donors) >= FEWEST_SCREENED and _length(k, 1.0) <= self.longest
        self.shortlister = Shortlister(donors) if pays else None
        self.sample = None if known is None else known[:: len(known) // 128 + 1].T.double()

    def __call__(self, z: Tensor, weights: Tensor, wanted: Tensor, memory: int) -> Tensor:
        """Indices of the k nearest donors, nearest first, and -1 once they run out; (rows, k).

        `weights` is 0 at a row's gaps, and at most 1.
        """
        if self.shortlister is None or not _may_wait(z, len(self.donors)):
            return _by_groups(z, weights, wanted, self.donors, self.known, self.k, memory)
        length = _length(self.k, max(self._qualified_share(wanted), SCARCEST))
        return self._search(z, weights, wanted, [length, RETRY * length], memory)

    def _search(
        self, z: Tensor, weights: Tensor, wanted: Tensor, lengths: list[int], memory: int
    ) -> Tensor:
        """Try a shortlist of each length on the rows that are still unsettled, then the groups."""
        if not lengths or lengths[0] > self.longest:
            return _by_groups(z, weights, wanted, self.donors, self.known, self.k, memory)
        step = max(1, memory // 2 // (lengths[0] * (10 * z.shape[1] + 80) + 64 * z.shape[1]))
        count = -(-len(z) // (min(step, 512) if z.is_cpu else step))
        blocks = zip(z.chunk(count), weights.chunk(count), wanted.chunk(count), strict=True)
        found = torch.cat([self._by_shortlist(*rows, lengths[0], memory // 2) for rows in blocks])
        if len(rest := (found[:, -1] < 0).nonzero()[:, 0]):
            found[rest] = self._search(z[rest], weights[rest], wanted[rest], lengths[1:], memory)
        return found

    def _by_shortlist(
        self, z: Tensor, weights: Tensor, wanted: Tensor, length: int, memory: int
    ) -> Tensor:
        """With -1 last where a donor off the shortlist might be among the nearest."""
        assert self.shortlister is not None
        candidates, floor = self.shortlister(z, weights, length, memory)
        found = rank(z, weights, wanted, self.donors, self.known, candidates, self.k)
        farthest = (weights * (self.donors[found[:, -1]] - z).square()).sum(1)
        found[:, -1].masked_fill_(~(farthest.clamp_min(ROUNDING) < floor), -1)
        return found

    def _qualified_share(self, wanted: Tensor) -> float:
        """Of the donors, for nine rows in ten, judged by a sample of each."""
        if self.sample is None:
            return 1.0
        shares = (wanted[:: len(wanted) // 64 + 1].double() @ self.sample).clamp_max_(1).mean(1)
        return float(shares.sort().values[len(shares) // 10])


def _may_wait(z: Tensor, n_donors: int) -> bool:
    """Whether the host may be asked which of these rows are settled. On a CPU that is free."""
    if z.is_cpu:
        return len(z) > 0
    return len(z) > SMALL_BATCH and len(z) * n_donors > FEW_PAIRS


def _length(k: int, share: float) -> int:
    """Enough for k donors that qualify, by three deviations, and a few more for ties."""
    return math.ceil((k + 3 * math.sqrt(k * (1 - share))) / share) + k // 32 + 3


def _by_groups(
    z: Tensor,
    weights: Tensor,
    wanted: Tensor,
    donors: Tensor,
    known: Tensor | None,
    k: int,
    memory: int,
) -> Tensor:
    count, width = donors.shape
    size = 2 ** max(0, round(math.log2(count / (k * width)) / 2))  # balances the two steps
    groups = -(-count // size)
    kept = min(k + SPARE_GROUPS, groups)
    row_bytes = 40 * groups + kept * size * (10 * width + 48)
    step = max(1, memory // 2 // row_bytes)
    if z.is_cpu:
        step = min(step, 256)
    within = torch.arange(size, device=z.device)
    found = []
    for rows in zip(z.split(step), weights.split(step), wanted.split(step), strict=True):
        minima = _group_minima(*rows, donors, known, size, memory // 2)
        nearest = least(minima, torch.arange(groups, device=z.device), kept)
        candidates = (nearest[:, :, None] * size + within).flatten(1)
        found.append(rank(*rows, donors, known, candidates, k))
    return torch.cat(found)


def rank(
    z: Tensor,
    weights: Tensor,
    wanted: Tensor,
    donors: Tensor,
    known: Tensor | None,
    candidates: Tensor,
    k: int,
) -> Tensor:
    """The k nearest of each row's `candidates`, some out of range, by direct differences."""
    index = candidates.clamp(0, len(donors) - 1)
    squares = gather(donors, index).sub_(z[:, None]).square_()
    distances = torch.threshold((weights[:, None] @ squares.mT)[:, 0], ROUNDING, 0.0)
    qualifies = index == candidates
    if known is not None:
        qualifies &= (gather(known, index) & wanted[:, None]).view(torch.uint8).amax(2) > 0
    return least(distances.where(qualifies, torch.inf), index, k)


def least(distances: Tensor, index: Tensor, k: int) -> Tensor:
    """The `index` of each row's k least (float32 distance, index) pairs; -1 for an infinite one."""
    keys = make_keys(distances.float().view(torch.int32), index)
    return indices(least_keys(keys, k, ordered=True))


def indices(keys: Tensor) -> Tensor:
    """The indices in keys of the form distance << 32 | index; -1 for an infinite distance."""
    return (keys & INDEX).masked_fill_(keys >= INFINITE << 32, -1)


def gather(table: Tensor, index: Tensor) -> Tensor:
    """table[index] for whole rows, which index_select copies several times faster."""
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)


def _group_minima(
    z: Tensor,
    weights: Tensor,
    wanted: Tensor,
    donors: Tensor,
    known: Tensor | None,
    size: int,
    memory: int,
) -> Tensor:
    """The least d² in each run of `size` donors, as [r², r] · [w, -2wz] + Σwz²; (rows, groups)."""
    centre = middle(donors)
    z = z - centre
    factors = torch.cat([weights, -2 * weights * z], 1).T
    norms = (weights * z * z).sum(1)
    bars = -2 * BARRED * wanted.T.double()
    tile = memory // (24 * len(z) + 40 * z.shape[1])
    if z.is_cpu:
        tile = min(tile, CACHED_PAIRS // len(z))
    tile = max(1, tile // size) * size
    minima = []
    for start in range(0, len(donors), tile):
        part = donors[start : start + tile] - centre
        distances = torch.cat([part * part, part], 1) @ factors
        if known is not None:  # BARRED for a donor with no wanted feature, else at most -BARRED
            barred = (known[start : start + tile].double() @ bars).add_(BARRED)
            torch.maximum(distances, barred, out=distances)
        if short := -len(part) % size:
            distances = torch.nn.functional.pad(distances, (0, 0, 0, short), value=BARRED)
        minima.append(distances.unflatten(0, (-1, size)).amin(1))
    lowest = torch.cat(minima).add_(norms)
    zero = lowest < 1e-13 * norms + ROUNDING  # what the product leaves of it
    return lowest.masked_fill_(zero, 0).T.contiguous()
