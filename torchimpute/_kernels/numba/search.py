"""`neighbors.Search`, fused: no distance is stored unless it may be among the K least.

Each step costs more than the last and sees fewer donors. A row skips the leaves of a k-d tree whose
boxes are too far, sifts the others by their 4-bit codes, and screens the rest in float32. What
passes goes into a pool, which is thinned when it fills. Every step allows for its own rounding, and
the survivors are ranked in float64, so the result is exact.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._core.linalg.ridge import ROUNDING
from .lanes import (
    add_bytes,
    at_most,
    count_bits,
    if_less,
    lanes,
    larger,
    like,
    look_up,
    lowest,
    lowest_bit,
    prefetch,
    smaller,
)
from .launch import array, builder, inlined, kernel, launch, optional, step
from .tree import BINS, FAN, LEAF, Tree, build

BLOCK = 64  # rows that screen a leaf while it is in cache; one bit each in a mask
CODED = (12, 128)  # widths; below them the boxes do as well, and above a byte is too coarse
SEED_BRANCHES = 4
ONE = np.uint64(1)
UNBOUNDED = 3e38  # below the infinite distance to an unused box

Bits = Any  # unsigned, so that Numba neither mixes it with floats nor checks it for a minus sign

TERM = np.dtype([("feature", np.uint32), ("scale", np.float32), ("scaled", np.float32)])
STATE = np.dtype(
    [
        ("row", np.uint64),
        ("terms", np.uint64),  # how many features have weight
        ("wanted", np.uint64),
        ("pooled", np.uint64),
        ("latest", np.int64),  # only a donor with a lower index can still enter
        ("limit", np.float32),  # only a donor with at most this screened distance can still enter
        ("slack", np.float32),  # the screen's absolute error in a distance's root
        ("unit", np.float32),  # what a distance of 1 counts in the row's tables
        ("most", np.uint64),  # what the limit counts there
        ("even", np.int64),  # whether every scale is 1
    ]
)


class Job(NamedTuple):
    z: ndarray
    weights: ndarray
    wanted: ndarray
    donors: ndarray
    homes: ndarray  # (rows, SEED_BRANCHES) the branches whose means are nearest
    found: ndarray  # (rows, k) the result


class Block(NamedTuple):
    """The working memory for BLOCK rows. A screened distance is Σ (donor · scale - scaled)²."""

    state: ndarray  # (BLOCK,) of STATE
    terms: ndarray  # (BLOCK, features) of TERM
    tables: ndarray  # (BLOCK, features or 0, BINS) a floor under each bin's term, as a byte
    floors: ndarray  # (1, BINS) one table, before it is rounded
    wanted: ndarray  # (BLOCK, features) the positions of the wanted ones
    bounds: ndarray  # (BLOCK, ⌈branches / FAN⌉, FAN) on the distance to each branch
    seeded: ndarray  # (branches, BLOCK) a bit for each leaf that the row has seen
    distances: ndarray  # (BLOCK, pool / FAN, FAN) screened
    members: ndarray  # (BLOCK, pool) the donors that they belong to
    guide: ndarray  # (SEED_BRANCHES, FAN) distances to the means of leaves
    visitors: ndarray  # (FAN,) for each leaf of a branch, a bit for each row that needs it
    totals: ndarray  # (BLOCK, LEAF) the distances to one leaf
    keys: ndarray  # (pool,) exact distance and index


class Search:
    def __init__(self, donors: Tensor, known: Tensor | None, k: int) -> None:
        self.donors, self.complete, self.k = array(donors), known is None, k
        self.tree = build(self.donors, optional(known, donors.shape[1], bool))

    def __call__(self, z: Tensor, weights: Tensor, wanted: Tensor, memory: int) -> Tensor:
        tree, gaps, rows = self.tree, array(wanted), np.arange(len(z))
        if self.complete:  # every donor offers every feature, so any one will do
            gaps = np.zeros_like(gaps)
            gaps[:, 0] = True
        homes, found = (np.empty((len(z), n), np.int64) for n in (SEED_BRANCHES, self.k))
        job = Job(array(z), array(weights), gaps, self.donors, homes, found)
        launch(lambda part: _locate(job, tree, rows[part]), len(z), tree.branch_boxes.size // 8)
        rows = homes[:, 0].argsort()  # a block's rows then need the same leaves, which stay cached
        scratch = BLOCK * (32 * z.shape[1] + 24 * self.k + 4 * len(tree.leaf_boxes) + 2048)
        threads = max(1, memory // scratch)
        launch(lambda part: _search(job, tree, rows[part]), len(z), self.donors.size // 8, threads)
        return torch.from_numpy(found)


@kernel
def _locate(job: Job, tree: Tree, rows: ndarray) -> None:
    boxes, terms = lanes(tree.branch_boxes, FAN), np.empty(job.z.shape[1], TERM)
    guide = np.empty((len(boxes), FAN), np.float32)
    for row in rows:
        own = terms[: _list_terms(job, tree, row, terms)]
        for group in range(len(boxes)):
            lanes(guide, FAN)[group] = _to_means(boxes[group], own)
        for i in range(SEED_BRANCHES):
            job.homes[row, i] = _take_least(guide)


@kernel
def _search(job: Job, tree: Tree, rows: ndarray) -> None:
    k, width = job.found.shape[1], job.z.shape[1]
    size, pool = min(len(rows), BLOCK), (2 * k + 2 * LEAF + FAN) // FAN * FAN
    block = Block(
        np.empty(size, STATE),
        np.empty((size, width), TERM),
        np.empty((size, width if CODED[0] <= width <= CODED[1] else 0, BINS), np.uint8),
        np.empty((1, BINS), np.float32),
        np.empty((size, width), np.uint32),
        np.empty((size, len(tree.branch_boxes), FAN), np.float32),
        np.empty((len(tree.leaf_boxes), size), np.uint16),
        np.empty((size, pool // FAN, FAN), np.float32),
        np.empty((size, pool), np.uint32),
        np.empty((SEED_BRANCHES, FAN), np.float32),
        np.empty(FAN, np.uint64),
        np.empty((size, LEAF), np.float32),
        np.empty(pool, np.int64),
    )
    for start in range(0, len(rows), size):
        count = min(size, len(rows) - start)
        block.seeded[:] = 0
        for slot in range(count):
            _begin(job, tree, block, rows[start + slot], slot)
            _seed(job, tree, block, slot)
        for branch in _route(block, count, len(tree.leaf_boxes)):
            _sweep(job, tree, block, count, branch)
        for slot in range(count):
            _thin(block, slot, k)
            _rank(job, block, slot)


@builder
def _route(block: Block, count: int, branches: int) -> ndarray:
    """The branches that some row needs. The most needed come first, since they lower the limits."""
    demand = np.zeros(block.bounds.shape[1:], np.float32)
    totals, bounds = lanes(demand, FAN), lanes(block.bounds, FAN)
    for slot in range(count):
        limit = block.state[slot].limit
        for group in range(len(totals)):
            share = bounds[slot, group] * (1 / limit)
            totals[group] += if_less(limit, bounds[slot, group], 0.0, 1.01 - share)
    needed = np.flatnonzero(demand.ravel()[:branches])
    return needed[np.argsort(-demand.ravel()[needed])]


@step
def _list_terms(job: Job, tree: Tree, row: int, terms: ndarray) -> int:
    """Write a term for each of the row's features that has weight, and count them."""
    count = 0
    for j in range(job.z.shape[1]):
        term, scale = terms[count], np.sqrt(job.weights[row, j])
        term.feature, term.scale, term.scaled = j, scale, scale * (job.z[row, j] - tree.centre[j])
        count += scale > 0
    return count


@step
def _begin(job: Job, tree: Tree, block: Block, row: int, slot: int) -> None:
    state, gaps, size, even = block.state[slot], 0, 0.0, True
    terms = block.terms[slot, : _list_terms(job, tree, row, block.terms[slot])]
    for term in terms:
        size, even = size + term.scaled * term.scaled, even & (term.scale == 1)
    for j in range(job.z.shape[1]):
        block.wanted[slot, gaps] = j
        gaps += job.wanted[row, j]
    state.row, state.terms, state.wanted, state.even, state.pooled = row, len(terms), gaps, even, 0
    state.latest, state.limit = len(job.donors), UNBOUNDED if gaps else -1.0
    state.slack, state.unit = 1e-6 * np.sqrt(size), 0.0


@step
def _tabulate(tree: Tree, block: Block, slot: int) -> None:
    """Keep the row's tables fine enough for its limit, which only falls."""
    state, bins, tables = block.state[slot], lanes(tree.bins, BINS), block.tables[slot]
    if len(tables) and state.limit * state.unit < 160:
        state.unit, tables[:] = 254 / state.limit, 0  # a sum that stops at 255 is too far
        for term in block.terms[slot, : state.terms]:
            floors = _squared_gap(bins[term.feature], term) * state.unit
            lanes(block.floors, BINS)[0] = smaller(floors, 255.0)
            for i in range(BINS):
                tables[term.feature, i] = np.int32(block.floors[0, i])
    state.most = state.limit * state.unit + 0.5


@step
def _seed(job: Job, tree: Tree, block: Block, slot: int) -> None:
    """Screen the few leaves whose means are nearest, so that the sweep begins with a low limit."""
    terms, guide = block.terms[slot, : block.state[slot].terms], lanes(block.guide, FAN)
    boxes, k = lanes(tree.branch_boxes, FAN), job.found.shape[1]
    homes = job.homes[block.state[slot].row]
    for group in range(len(boxes)):
        lanes(block.bounds, FAN)[slot, group] = _bound(boxes[group], terms)
    for i, branch in enumerate(homes):
        absent = np.inf if branch < 0 else 0.0
        guide[i] = _to_means(lanes(tree.leaf_boxes, FAN)[branch], terms) + absent
    for _ in range(2 + 3 * k // LEAF):
        least = _take_least(block.guide)
        if least >= 0:
            branch, leaf = homes[least // FAN], least % FAN
            block.seeded[branch, slot] |= 1 << leaf
            _screen(job, tree, block, ONE << np.uint64(slot), branch * FAN + leaf)
    _thin(block, slot, k)


@inlined
def _take_least(distances: ndarray) -> Any:
    """The flat position of the least distance, which then becomes infinite; -1 if they all are."""
    groups = lanes(distances, FAN)
    least = like(groups[0], UNBOUNDED)
    for group in range(len(groups)):
        least = smaller(groups[group], least)
    for group in range(len(groups)):
        hits = at_most(groups[group], lowest(least))
        if hits:
            lane = np.int64(lowest_bit(hits))
            distances[group, lane] = np.inf
            return group * FAN + lane
    return -1


@inlined
def _to_means(boxes: ndarray, terms: ndarray) -> ndarray:
    total = if_less(boxes[0, 1], boxes[0, 0], np.inf, 0.0)
    for term in terms:
        difference = boxes[term.feature, 2] * term.scale - term.scaled
        total += difference * difference
    return total


@inlined
def _bound(boxes: ndarray, terms: ndarray) -> ndarray:
    """The screened distances to FAN boxes."""
    total = if_less(boxes[0, 1], boxes[0, 0], np.inf, 0.0)
    for term in terms:
        total += _squared_gap(boxes[term.feature], term)
    return total


@inlined
def _squared_gap(ends: ndarray, term: Any) -> ndarray:
    """The least that a term can be for values between ends[0] and ends[1]."""
    below, above = ends[0] * term.scale - term.scaled, term.scaled - ends[1] * term.scale
    gap = larger(larger(below, above), 0.0)
    return gap * gap


@step
def _sweep(job: Job, tree: Tree, block: Block, count: int, branch: int) -> None:
    """Screen each leaf of a branch for all the rows that are near enough to its box."""
    block.visitors[:] = 0
    for slot in range(count):
        state = block.state[slot]
        if block.bounds[slot, branch // FAN, branch % FAN] <= state.limit:
            _tabulate(tree, block, slot)
            bounds = _bound(lanes(tree.leaf_boxes, FAN)[branch], block.terms[slot, : state.terms])
            near = at_most(bounds, state.limit) & ~np.uint64(block.seeded[branch, slot])
            for leaf in range(FAN):
                block.visitors[leaf] |= (near >> np.uint64(leaf) & ONE) << np.uint64(slot)
    for leaf in range(FAN):
        if block.tables.shape[1]:
            block.visitors[leaf] = _sift(tree, block, block.visitors[leaf], branch * FAN + leaf)
            if block.visitors[leaf]:
                prefetch(tree.leaves[branch * FAN + leaf], tree.leaves.strides[0])
    for leaf in range(FAN):
        if block.visitors[leaf]:
            _screen(job, tree, block, block.visitors[leaf], branch * FAN + leaf)


@inlined
def _sift(tree: Tree, block: Block, slots: Bits, leaf: int) -> Bits:
    """Those of the `slots` for which some donor of a leaf may be near enough, by its codes.

    Rows go in pairs, which share the loads.
    """
    tables, kept = lanes(block.tables, BINS), np.uint64(0)
    while slots:
        codes = lanes(tree.codes, LEAF)[leaf]
        a, slots = lowest_bit(slots), slots & (slots - ONE)
        b, slots = lowest_bit(slots) if slots else a, slots & (slots - ONE)
        first = second = like(codes[0], 0)
        for j in range(np.uint64(len(codes))):
            first = add_bytes(first, look_up(tables[a, j], codes[j]))
            second = add_bytes(second, look_up(tables[b, j], codes[j]))
        kept |= np.uint64(at_most(first, block.state[a].most) != 0) << a
        kept |= np.uint64(at_most(second, block.state[b].most) != 0) << b
    return kept


@inlined
def _screen(job: Job, tree: Tree, block: Block, slots: Bits, leaf: int) -> None:
    """Measure a leaf for the rows in `slots`. No branch waits on a sum until all are done."""
    values, totals = lanes(tree.leaves, LEAF)[leaf], lanes(block.totals, LEAF)
    hopeful = np.uint64(0)
    while slots:
        slot = lowest_bit(slots)
        state, slots = block.state[slot], slots & (slots - ONE)
        totals[slot] = total = _measure(values, block.terms[slot], state.terms, state.even)
        near = (lowest(total) <= state.limit) & (tree.earliest[leaf] < state.latest)
        hopeful |= np.uint64(near) << slot
    while hopeful:
        slot, hopeful = lowest_bit(hopeful), hopeful & (hopeful - ONE)
        passed = at_most(totals[slot], block.state[slot].limit)
        _pool(job, tree, block, slot, np.uint64(leaf), passed)


@inlined
def _pool(job: Job, tree: Tree, block: Block, slot: int, leaf: Bits, passed: Bits) -> None:
    """Add to a row's pool those of the `passed` donors that have something to offer."""
    state, offered = block.state[slot], np.uint64(0)
    for i in range(state.wanted):
        offered |= tree.offers[leaf, block.wanted[slot, i]]
    passed &= offered
    pooled, pool, members = state.pooled, block.distances[slot].flat, block.members[slot]
    while passed:
        lane = lowest_bit(passed)
        donor = tree.order[leaf * np.uint64(LEAF) + lane]
        pool[pooled], members[pooled] = block.totals[slot, lane], donor
        pooled, passed = pooled + np.uint64(donor < state.latest), passed & (passed - ONE)
    state.pooled, k = pooled, job.found.shape[1]
    if pooled >= k + max(k, LEAF) // 2 + 8:
        _thin(block, slot, k)
        if state.pooled > k + max(k, LEAF) // 4:  # ties, which only the exact ranking can break
            _rank(job, block, slot)


@inlined
def _measure(values: ndarray, terms: ndarray, count: int, even: int) -> ndarray:
    total = like(values[0], 0.0)
    if even:
        for i in range(count):
            difference = terms[i].scaled - values[terms[i].feature]
            total += difference * difference
    else:
        for i in range(count):
            difference = values[terms[i].feature] * terms[i].scale - terms[i].scaled
            total += difference * difference
    return total


@step
def _thin(block: Block, slot: int, k: int) -> None:
    """Lower the limit, by bisection, until little more than k of the pool are within it."""
    state, members, pool = block.state[slot], block.members[slot], block.distances[slot].flat
    pooled, groups = np.int64(state.pooled), lanes(block.distances, FAN)[slot]
    if pooled <= k:
        return
    for i in range(FAN):
        pool[pooled + i] = np.inf
    low, high = np.float32(0.0), state.limit
    if high == np.float32(UNBOUNDED):
        high = low
        for i in range(pooled):
            high = max(high, pool[i])
    for _ in range(12):
        middle, count = (low + high) * np.float32(0.5), 0
        for group in range((pooled + FAN - 1) // FAN):
            count += count_bits(at_most(groups[group], middle))
        low, high = (middle, high) if count < k else (low, middle)
        if k <= count <= k + 2:
            break
    root = np.sqrt(high) * (1 + 1e-6 + 2e-7 * state.terms) + state.slack
    state.limit = limit = min(state.limit, np.float32(root * root + 2 * ROUNDING))
    kept = np.uint64(0)
    for i in range(state.pooled):
        distance = pool[i]  # read once: a second read would wait for the write
        pool[kept], members[kept] = distance, members[i]
        kept += np.uint64(distance <= limit)
    state.pooled = kept


@step
def _rank(job: Job, block: Block, slot: int) -> None:
    """Write the pool's k nearest to the result, in order, and drop the others from the pool."""
    state, members, pool = block.state[slot], block.members[slot], block.distances[slot].flat
    z, weights, found = job.z[state.row], job.weights[state.row], job.found[state.row]
    keys, pooled = block.keys, np.int64(state.pooled)
    for i in range(pooled):
        keys[i] = members[i]
        prefetch(job.donors[keys[i]], 8 * min(len(z), 64))
    for i in range(pooled):
        donor, distance = job.donors[keys[i]], 0.0
        for j in range(len(z)):
            distance += weights[j] * (donor[j] - z[j]) * (donor[j] - z[j])
        keys[i] |= np.int64(np.float32(distance * (distance > ROUNDING)).view(np.int32)) << 32
    found[:] = -1
    kept = 0
    for i in range(pooled):
        rank = 0
        for other in range(pooled):
            rank += keys[other] < keys[i]
        if rank < len(found):
            found[rank] = keys[i] & 0xFFFFFFFF
            pool[kept], members[kept] = pool[i], members[i]
            kept += 1
        if rank == len(found) - 1 and keys[i] >> 32 == 0:  # nothing is nearer than 0
            state.latest = keys[i]
    state.pooled = kept
