"""The K nearest donors under a masked, weighted distance: d² = Σⱼ wⱼ (zⱼ - donorⱼ)².

The search has two steps. A matrix product gives the least distance in each small group of
donors, and the K nearest donors lie in the K groups with the least minima. Those few are then
measured by direct differences. Both steps rank on (distance rounded to float32, index), so a tie
goes to the lower index on every device, however the rows are batched. A distance under ROUNDING
counts as 0, or the last bits of the donors' guesses would choose among a row's copies.

On the CPU, where asking which rows are settled costs nothing, a quicker shortlist is tried first.
"""

import math

import torch
from torch import Tensor

from ..linalg.ridge import ROUNDING
from .shortlist import Shortlister, middle

SPARE_GROUPS = 2  # for minima that the product's rounding puts in the wrong order
CACHED_PAIRS = 2**18  # a tile of distances that stays in a CPU's cache
SCARCEST = 0.5  # the least share of qualified donors that a shortlist allows for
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

    def __call__(self, z: Tensor, weights: Tensor, wanted: Tensor, memory: int) -> Tensor:
        """Indices of the k nearest donors, nearest first, and -1 once they run out; (rows, k).

        `weights` is 0 at a row's gaps.
        """
        return _search(z, weights, wanted, self.donors, self.known, self.k, memory)


def _search(
    z: Tensor,
    weights: Tensor,
    wanted: Tensor,
    donors: Tensor,
    known: Tensor | None,
    k: int,
    memory: int,
) -> Tensor:
    longest = _shortlist_length(k, SCARCEST if known is not None else 1.0)
    shortlister = Shortlister.of(donors, len(z), longest, memory // 2)
    if shortlister is None:
        return _by_groups(z, weights, wanted, donors, known, k, memory)
    step = max(1, min(256, memory // 2 // (longest * (10 * z.shape[1] + 80) + 2**12)))
    blocks = zip(z.split(step), weights.split(step), wanted.split(step), strict=True)
    found = torch.cat([_by_shortlist(*rows, donors, known, k, shortlister) for rows in blocks])
    del shortlister
    if len(rest := (found[:, -1] < 0).nonzero()[:, 0]):
        found[rest] = _by_groups(z[rest], weights[rest], wanted[rest], donors, known, k, memory)
    return found


def _by_shortlist(
    z: Tensor,
    weights: Tensor,
    wanted: Tensor,
    donors: Tensor,
    known: Tensor | None,
    k: int,
    shortlister: Shortlister,
) -> Tensor:
    """As `Search`, with -1 last where a donor off the shortlist might be among the nearest."""
    share = 1.0
    if known is not None:  # of the donors that qualify, judged by a sample
        sample = known[:: len(known) // 128 + 1].T.double()
        share = float((wanted.double() @ sample).clamp_max_(1).mean(1).quantile(0.1))
    candidates, floor = shortlister(z, weights, _shortlist_length(k, max(share, SCARCEST)))
    found = rank(z, weights, wanted, donors, known, candidates, k)
    farthest = (weights * (donors[found[:, -1]] - z).square()).sum(1)
    found[:, -1].masked_fill_(~(farthest.clamp_min(ROUNDING) < floor), -1)
    return found


def _shortlist_length(k: int, share: float) -> int:
    """Enough for k donors that qualify, by three deviations, and a few more for ties."""
    return math.ceil((k + 3 * math.sqrt(k * (1 - share))) / share) + k // 16 + 4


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
    keys = distances.float().view(torch.int32).long() << 32 | index
    return indices(keys.topk(k, largest=False).values)


def indices(keys: Tensor) -> Tensor:
    """The indices in keys of the form distance << 32 | index; -1 for an infinite distance."""
    return (keys & 0xFFFFFFFF).masked_fill_(keys >= INFINITE << 32, -1)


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
