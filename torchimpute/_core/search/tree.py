"""The donors in k-d order: leaves of 64, in branches of 16 leaves, each with its bounding box.

Under any mask and weights, the distance to a box is a lower bound for the donors inside it. It
rounds less than their scores do, so the error bound of a score covers it too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .screen import LEAF, points_in

FAN = 16  # leaves in a branch
SAMPLE = 32  # donors that choose the feature on which a node is split
# The shares of the boxes past which a row is better served by one product with all the donors.
MOST_BRANCHES, MOST_LEAVES = 0.6, 0.2


def kd_order(points: Tensor, count: int) -> Tensor:
    """The point at each place. Of the (features, places) `points`, those from `count` stay last.

    All the nodes of a level are halved at once, each along the feature that varies most in it.
    """
    places = points.shape[1]
    order, size = torch.arange(places, device=points.device), 1 << (places - 1).bit_length()
    while size > LEAF:
        nodes = torch.nn.functional.pad(order, (0, -places % size), value=places - 1).view(-1, size)
        sample = points[:, nodes[:, :: size // SAMPLE].clamp_max(count - 1)]
        widest = sample.sub_(sample.mean(2, keepdim=True)).square_().sum(2).argmax(0)
        ranks = points.take(nodes + widest[:, None] * places).argsort(dim=1, stable=True)
        order, size = nodes.gather(1, ranks).flatten()[:places], size // 2
    return order


class Tree(NamedTuple):
    """A box is its low corner and its high one."""

    branch_boxes: Tensor  # (2, features, branches)
    leaf_boxes: Tensor  # (branches, 2, features, FAN)
    mean_terms: Tensor  # (terms, leaves), which give a leaf's mean score

    @staticmethod
    def of(terms: Tensor) -> "Tree":
        """From terms in k-d order, for a whole number of branches."""
        low, high = points_in(terms).unflatten(1, (-1, FAN, LEAF)).aminmax(dim=3)
        return Tree(
            torch.stack([low.amin(2), high.amax(2)]),
            torch.stack([low, high]).permute(2, 0, 1, 3).contiguous(),
            terms.unflatten(1, (-1, LEAF)).mean(2),
        )

    def leaves_within(
        self, z: Tensor, weights: Tensor, limits: Tensor, most: int, memory: int
    ) -> tuple[Tensor, Tensor]:
        """The leaves whose boxes are within each row's limit, row after row, and their counts.

        A row with more than `most`, or with too many for pruning to pay, gets none.
        """
        near = _distances(z, weights, *self.branch_boxes) <= limits[:, None]
        crowded = near.sum(1) > MOST_BRANCHES * near.shape[1]
        rows, branches = (near & ~crowded[:, None]).nonzero().unbind(1)
        step, passed = max(1, memory // (16 * FAN * (z.shape[1] + 1))), []
        for row, branch in zip(rows.split(step), branches.split(step), strict=True):
            boxes = self.leaf_boxes.index_select(0, branch).unbind(1)
            bounds = _distances(z.index_select(0, row), weights.index_select(0, row), *boxes)
            passed.append(bounds <= limits[row, None])
        near = torch.cat(passed)
        counts = torch.zeros_like(crowded, dtype=torch.long).index_add_(0, rows, near.sum(1))
        crowded |= counts > min(most, MOST_LEAVES * self.mean_terms.shape[1])
        pairs, within = (near & ~crowded[rows, None]).nonzero().unbind(1)
        return branches[pairs] * FAN + within, counts.masked_fill_(crowded, 0)


def _distances(z: Tensor, weights: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """From (rows, features) to boxes, which lie along the last dimension; (rows, boxes)."""
    z = z[..., None]
    return z.clamp(low, high).sub_(z).square_().mul_(weights[..., None]).sum(1)
