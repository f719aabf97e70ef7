"""The donors in k-d order: leaves of 64 rows, in branches of 16 leaves, each with its box.

Under any mask and weights, the distance to a box is a lower bound for the rows inside it. Each
cell also has a code, which names the one of its feature's 16 bins that it lies in.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from .lanes import if_less, lanes, like
from .launch import inlined, kernel, step

LEAF = 64
FAN = 16
BINS = 16


class Tree(NamedTuple):
    """Coordinates are float32, about `centre`. A box is (low, high, mean).

    An unused box is inside out, and so infinitely far from everything.
    """

    centre: ndarray  # (features,)
    order: ndarray  # (donors,) the donor at each place
    leaves: ndarray  # (leaves, features, LEAF)
    codes: ndarray  # (leaves, features, LEAF) bytes
    bins: ndarray  # (features, 2, BINS) the least and the greatest cell in each
    offers: ndarray  # (leaves, features) bit i: the leaf's row i has observed the feature
    earliest: ndarray  # (leaves,) the lowest donor index in each
    leaf_boxes: ndarray  # (branches, features, 3, FAN)
    branch_boxes: ndarray  # (⌈branches / FAN⌉, features, 3, FAN)


def build(donors: ndarray, known: ndarray) -> Tree:
    """`known` has no rows if every cell is."""
    count, width = -(-len(donors) // LEAF), donors.shape[1]
    branches = -(-count // FAN)
    leaf_boxes, branch_boxes = (_aligned(n, width, 3, FAN) for n in (branches, -(-branches // FAN)))
    bins, sample = _aligned(width, 2, BINS), donors[:: 1 + len(donors) // 256]
    for boxes in (leaf_boxes, branch_boxes):
        boxes[:] = np.array([[np.inf], [-np.inf], [0.0]])
    bins[:] = np.array([[np.inf], [-np.inf]])
    tree = Tree(
        sample.mean(0),
        np.arange(len(donors)),
        _aligned(count, width, LEAF),
        _aligned(count, width, LEAF, dtype=torch.uint8),
        bins,
        np.zeros((count, width), np.uint64),
        np.empty(count, np.int64),
        leaf_boxes,
        branch_boxes,
    )
    cuts = np.sort(sample - tree.centre, 0)[np.arange(1, BINS) * len(sample) // BINS]
    _arrange(donors, tree.order)
    _pack(donors, known, tree)
    _code(tree, np.array(cuts.T, np.float32, order="C"))
    return tree


def _aligned(*shape: int, dtype: torch.dtype = torch.float32) -> ndarray:
    """Unlike NumPy, torch starts an array on a cache line."""
    return torch.empty(shape, dtype=dtype, device="cpu").numpy()


@kernel
def _arrange(donors: ndarray, order: ndarray) -> None:
    """Halve the rows along their widest feature, at a whole number of branches or leaves."""
    values = np.empty(len(order))
    sums = np.empty((2, donors.shape[1]))
    pending = [(0, len(order))]
    while pending:
        start, end = pending.pop()
        if end - start > LEAF:
            unit = LEAF * FAN if end - start > LEAF * FAN else LEAF
            middle = start + (end - start + unit - 1) // unit // 2 * unit
            widest = _widest(donors, order[start:end], sums)
            for i in range(start, end):
                values[i] = donors[order[i], widest]
            _partition(values, order, start, middle, end)
            pending.append((start, middle))
            pending.append((middle, end))


@step
def _widest(donors: ndarray, rows: ndarray, sums: ndarray) -> int:
    """The feature that varies most in a sample of the rows."""
    sums[:] = 0.0
    sample = range(0, len(rows), 1 + len(rows) // 96)
    for i in sample:
        for j in range(donors.shape[1]):
            value = donors[rows[i], j] - donors[rows[0], j]
            sums[0, j] += value
            sums[1, j] += value * value
    widest, most = 0, 0.0
    for j in range(donors.shape[1]):
        scatter = sums[1, j] - sums[0, j] * sums[0, j] / len(sample)
        if scatter > most:
            widest, most = j, scatter
    return widest


@step
def _partition(values: ndarray, order: ndarray, start: int, middle: int, end: int) -> None:
    """Quickselect without branches. It may stop short, which costs only tighter boxes."""
    for attempt in range(40):
        pivot = values[start + (attempt + 1) * 2654435761 % (end - start)]
        split = start
        for i in range(start, end):
            value, index = values[i], order[i]
            values[i], order[i] = values[split], order[split]
            values[split], order[split] = value, index
            split += (value < pivot) | ((value == pivot) & (attempt % 2 == 1))
        if split == middle:
            return
        start, end = (split, end) if split < middle else (start, split)


@kernel
def _pack(donors: ndarray, known: ndarray, tree: Tree) -> None:
    centre, order, leaves, _, _, offers, earliest, leaf_boxes, branch_boxes = tree
    for leaf in range(len(leaves)):
        rows, branch = order[leaf * LEAF : (leaf + 1) * LEAF], leaf // FAN
        earliest[leaf] = rows.min()
        for slot in range(LEAF):
            row = rows[min(slot, len(rows) - 1)]  # the last one pads its leaf
            for j in range(len(centre)):
                leaves[leaf, j, slot] = donors[row, j] - centre[j]
        for slot, row in enumerate(rows):
            for j in range(len(centre)):
                offers[leaf, j] |= np.uint64(known[row, j] if len(known) else 1) << np.uint64(slot)
        for j in range(len(centre)):
            values = leaves[leaf, j]
            low, high, mean = values[0], values[0], 0.0
            for value in values:
                low, high, mean = min(low, value), max(high, value), mean + value / LEAF
            _include(leaf_boxes[branch, j, :, leaf % FAN], low, high, mean)
            share = mean / min(FAN, len(leaves) - branch * FAN)
            _include(branch_boxes[branch // FAN, j, :, branch % FAN], low, high, share)


@kernel
def _code(tree: Tree, cuts: ndarray) -> None:
    """`cuts` is (features, BINS - 1), in ascending order."""
    counts = np.empty((1, LEAF), np.float32)
    for leaf in range(len(tree.leaves)):
        for j in range(len(cuts)):
            values = lanes(tree.leaves, LEAF)[leaf, j]
            count = like(values, 0.0)
            for cut in cuts[j]:
                count += if_less(values, cut, 0.0, 1.0)
            lanes(counts, LEAF)[0] = count
            low, high = tree.bins[j, 0], tree.bins[j, 1]
            for slot in range(LEAF):
                code, value = np.uint8(counts[0, slot]), tree.leaves[leaf, j, slot]
                tree.codes[leaf, j, slot] = code
                low[code], high[code] = min(low[code], value), max(high[code], value)


@inlined
def _include(box: ndarray, low: float, high: float, mean: float) -> None:
    box[0], box[1], box[2] = min(box[0], low), max(box[1], high), box[2] + mean
