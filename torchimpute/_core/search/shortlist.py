"""A few donors for each row that very likely hold its nearest, and a floor under all the others.

The screen runs in float32 and ignores which donors qualify. Neither can change a result: the
caller trusts a shortlist only if its k-th neighbour is under the floor.
"""

from bisect import bisect

import torch
from torch import Tensor

from . import screen
from .screen import LEAF, score_all, score_leaves
from .selection import lowest
from .tree import FAN, Tree, kd_order

FEWEST_PRUNED = 2**15  # donors; for fewer, a product with all of them is as quick as the tree
SEEDS = 6  # donors scanned for a first limit, for each one on the shortlist
# For one step on one thread, to suit a CPU's caches. A GPU's steps are larger.
CPU_ROWS, CPU_DONORS, CPU_BYTES = 64, 2**16, 2**23
GPU_ROWS = 1024


class Shortlister:
    """The donors, packed for the screen. Each has a place, and padding fills the last places."""

    def __init__(self, donors: Tensor) -> None:
        count = len(donors)
        # Pad to whole branches, which `lowest` can group, unless the donors are few.
        grain = FAN * LEAF if count >= min(2**13, FEWEST_PRUNED) else LEAF
        places = count + LEAF + -(count + LEAF) % grain  # the last leaf holds no donor
        self.centre = screen.middle(donors)
        self.terms = screen.make_terms(donors, self.centre, places)
        self.order = self.tree = None
        if count >= FEWEST_PRUNED:
            self.order = kd_order(screen.points_in(self.terms), count)
            for term in self.terms.split(8):  # a few at a time, to need no second copy
                term.copy_(term.index_select(1, self.order))
            self.tree = Tree.of(self.terms)

    def __call__(
        self, z: Tensor, weights: Tensor, length: int, memory: int
    ) -> tuple[Tensor, Tensor]:
        """(rows, length) donors, some out of range, and a d² that no other donor is under."""
        z = z - self.centre
        factors = screen.make_factors(z, weights)
        if self.tree is None or self.order is None:
            cutoffs, listed = self._scan_all(factors, length, memory)
        else:
            leaves, width = self.terms.shape[1] // LEAF, z.shape[1]
            row_bytes = leaves * (16 + width // 2) + _count_seeds(length) * self._leaf_bytes
            step = max(1, memory // 2 // row_bytes)
            blocks = zip(factors.split(step), z.float().split(step), strict=True)
            parts = [self._prune(self.tree, *block, length, memory // 2) for block in blocks]
            cutoffs, places, crowded = map(torch.cat, zip(*parts, strict=True))
            if len(rest := crowded.nonzero()[:, 0]):
                cutoffs[rest], places[rest] = self._scan_all(factors[rest], length, memory)
            listed = self.order[places]
        return listed, screen.floor_under(cutoffs, z, weights)

    def _scan_all(self, factors: Tensor, length: int, memory: int) -> tuple[Tensor, Tensor]:
        """A score that no unlisted donor is under, and the listed places."""
        places = self.terms.shape[1]
        rows = CPU_ROWS * torch.get_num_threads() if factors.is_cpu else GPU_ROWS
        rows = max(1, min(rows, len(factors), memory // (600 * length)))
        most = memory // 2 // (6 * rows + len(self.terms))
        most = min(most, CPU_DONORS) if factors.is_cpu else most
        slab = places if places <= most else 1 << (max(most, 2 * length).bit_length() - 1)
        cutoffs, listed = [], []
        for block in factors.chunk(-(-len(factors) // rows)):
            scores, best = lowest(score_all(block, self.terms[:, :slab]), length)
            for start in range(slab, places, slab):
                more, others = lowest(score_all(block, self.terms[:, start : start + slab]), length)
                scores, kept = lowest(torch.cat([scores, more], 1), length)
                best = torch.cat([best, others + start], 1).gather(1, kept)
            cutoffs.append(scores.amax(1))
            listed.append(best)
        return torch.cat(cutoffs), torch.cat(listed)

    def _prune(
        self, tree: Tree, factors: Tensor, z: Tensor, length: int, memory: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `_scan_all`, and True for the rows that it must do: their boxes rule out too little.

        The leaves that are nearest on average give a limit that the whole shortlist is within.
        Only the leaves whose boxes are within it too need a scan.
        """
        _, seeds = lowest(score_all(factors, tree.mean_terms), _count_seeds(length))
        limits, places = self._scan_leaves(factors, seeds, length)
        room = min(memory, CPU_BYTES * torch.get_num_threads()) if z.is_cpu else memory
        weights, most = factors[:, : z.shape[1]], memory // self._leaf_bytes
        leaves, counts = tree.leaves_within(z, weights, limits, most, room)

        # A block of rows is padded to its longest list of leaves, so like rows go together.
        firsts, empty = counts.cumsum(0) - counts, self.terms.shape[1] // LEAF - 1
        leaves = torch.nn.functional.pad(leaves, (0, 1), value=empty)
        ascending, order = counts.sort()
        lengths = ascending.tolist()
        end = len(lengths)
        while end and (longest := lengths[end - 1]):
            padded = max(longest, -(-length // LEAF))
            step = max(1, room // self._leaf_bytes // padded)
            start = max(bisect(lengths, longest // 2), end - step)
            rows, turns = order[start:end], torch.arange(padded, device=z.device)
            block = leaves[(firsts[rows, None] + turns).where(turns < counts[rows, None], -1)]
            cutoffs, places[rows] = self._scan_leaves(factors[rows], block, length)
            limits[rows], end = torch.minimum(cutoffs, limits[rows]), start
        return limits, places, counts == 0

    def _scan_leaves(self, factors: Tensor, leaves: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """As `_scan_all`, among the donors in (rows, leaves)."""
        scores, which = lowest(score_leaves(factors, self.terms, leaves), length)
        return scores.amax(1), leaves.gather(1, which // LEAF) * LEAF + which % LEAF

    @property
    def _leaf_bytes(self) -> int:
        """What `_scan_leaves` needs for one leaf of one row, with the row's share of `lowest`."""
        return 20 * LEAF + 12 * len(self.terms)


def _count_seeds(length: int) -> int:
    return -(-SEEDS * length // LEAF)
