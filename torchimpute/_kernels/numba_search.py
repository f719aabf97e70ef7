"""`neighbors.search`, fused: no distance is stored unless it may be among the K least.

A row screens the leaves of a k-d tree in float32, and skips those whose boxes are too far. What
passes goes into a pool, which is thinned when it fills. The screen allows for its own rounding,
and the survivors are ranked in float64, so the result is exact.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .numba_lanes import (
    at_most,
    count_bits,
    if_less,
    lanes,
    larger,
    like,
    lowest,
    lowest_bit,
    prefetch,
    smaller,
)
from .numba_launch import array, builder, inlined, kernel, launch, step
from .numba_tree import FAN, LEAF, Tree, tree_of

BLOCK = 64  # rows that screen a leaf while it is in cache; one bit each in a mask
HEAD = 16  # terms after which a leaf is dropped, if all its rows are too far already
SEED_BRANCHES = 4
ONE = np.uint64(1)
UNBOUNDED = 3e38  # below the infinite distance to an unused box

Bits = Any  # unsigned, so that Numba neither mixes it with floats nor checks it for a minus sign

TERM = np.dtype([("feature", np.uint32), ("scale", np.float32), ("scaled", np.float32)])
STATE = np.dtype(
    [
        ("row", np.uint64),
        ("terms", np.uint64),  # how many features have weight
        ("head", np.uint64),  # how many of them come first
        ("wanted", np.uint64),
        ("pooled", np.uint64),
        ("latest", np.int64),  # only a donor with a lower index can still enter
        ("limit", np.float32),  # only a donor with at most this screened distance can still enter
        ("slack", np.float32),  # the screen's absolute error in a distance's root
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
    wanted: ndarray  # (BLOCK, features) their positions
    bounds: ndarray  # (BLOCK, ⌈branches / FAN⌉, FAN) on the distance to each branch
    seeded: ndarray  # (branches, BLOCK) a bit for each leaf that the row has seen
    distances: ndarray  # (BLOCK, pool / FAN, FAN) screened
    members: ndarray  # (BLOCK, pool) the donors that they belong to
    guide: ndarray  # (SEED_BRANCHES, FAN) distances to the means of leaves
    visitors: ndarray  # (FAN,) for each leaf of a branch, a bit for each row that needs it
    totals: ndarray  # (BLOCK, LEAF) the distances to one leaf
    keys: ndarray  # (pool,) exact distance and index


def search(
    z: Tensor, weights: Tensor, wanted: Tensor, donors: Tensor, known: Tensor, k: int, memory: int
) -> Tensor:
    tree = tree_of(donors, known)
    gaps = array(wanted)
    if not known.numel():  # every donor offers every feature, so any one will do
        gaps = np.zeros_like(gaps)
        gaps[:, 0] = True
    homes, found = (np.empty((len(z), n), np.int64) for n in (SEED_BRANCHES, k))
    job, rows = Job(array(z), array(weights), gaps, array(donors), homes, found), np.arange(len(z))
    launch(lambda part: _locate(job, tree, rows[part]), len(z), tree.branch_boxes.size // 8)
    rows = homes[:, 0].argsort()  # a block's rows then need the same leaves, which stay in cache
    scratch = BLOCK * (16 * z.shape[1] + 24 * k + 4 * len(tree.leaf_boxes) + 2048)
    threads = max(1, memory // scratch)
    launch(lambda part: _search(job, tree, rows[part]), len(z), donors.numel() // 8, threads)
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
    state.head, state.slack = min(len(terms), HEAD), 1e-6 * np.sqrt(size)
    if len(terms) > HEAD:
        _lead(terms)


@step
def _lead(terms: ndarray) -> None:
    """Move to the front the HEAD terms that are likely to add most to a distance."""
    for i in range(HEAD):
        best, most = i, np.float32(0.0)
        for j in range(i, len(terms)):
            size = terms[j].scale * terms[j].scale + terms[j].scaled * terms[j].scaled
            best, most = j if size > most else best, max(size, most)
        a, b = terms[i], terms[best]
        a.feature, b.feature = b.feature, a.feature
        a.scale, b.scale, a.scaled, b.scaled = b.scale, a.scale, b.scaled, a.scaled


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
        below = boxes[term.feature, 0] * term.scale - term.scaled
        above = term.scaled - boxes[term.feature, 1] * term.scale
        gap = larger(larger(below, above), 0.0)
        total += gap * gap
    return total


@step
def _sweep(job: Job, tree: Tree, block: Block, count: int, branch: int) -> None:
    """Screen each leaf of a branch for all the rows that are near enough to its box."""
    block.visitors[:] = 0
    for slot in range(count):
        state = block.state[slot]
        if block.bounds[slot, branch // FAN, branch % FAN] <= state.limit:
            bounds = _bound(lanes(tree.leaf_boxes, FAN)[branch], block.terms[slot, : state.terms])
            near = at_most(bounds, state.limit) & ~np.uint64(block.seeded[branch, slot])
            for leaf in range(FAN):
                block.visitors[leaf] |= (near >> np.uint64(leaf) & ONE) << np.uint64(slot)
    for leaf in range(FAN):
        if block.visitors[leaf]:
            _screen(job, tree, block, block.visitors[leaf], branch * FAN + leaf)


@inlined
def _screen(job: Job, tree: Tree, block: Block, slots: Bits, leaf: int) -> None:
    """Measure a leaf for the rows in `slots`: all by their first terms, and then the hopeful."""
    values, totals = lanes(tree.leaves, LEAF)[leaf], lanes(block.totals, LEAF)
    following, loaded = tree.leaves[min(leaf + 1, len(tree.leaves) - 1)], 0
    hopeful, zero = np.uint64(0), np.uint64(0)
    while slots:
        slot = lowest_bit(slots)
        state, slots = block.state[slot], slots & (slots - ONE)
        prefetch(following[np.uint64(loaded)], 256)
        loaded = min(loaded + 1, len(following) - 1)
        total = _add(like(values[0], 0.0), values, block.terms[slot], zero, state.head, state.even)
        totals[slot] = total
        near = (lowest(total) <= state.limit) & (tree.earliest[leaf] < state.latest)
        hopeful |= np.uint64(near) << slot
    while hopeful:
        slot = lowest_bit(hopeful)
        state, hopeful = block.state[slot], hopeful & (hopeful - ONE)
        total = _add(totals[slot], values, block.terms[slot], state.head, state.terms, state.even)
        totals[slot], passed = total, at_most(total, state.limit)
        if passed:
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
def _add(
    total: ndarray, values: ndarray, terms: ndarray, start: int, end: int, even: int
) -> ndarray:
    if even:
        for i in range(start, end):
            difference = terms[i].scaled - values[terms[i].feature]
            total += difference * difference
    else:
        for i in range(start, end):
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
    state.limit = limit = min(state.limit, np.float32(root * root + 1e-30))
    kept = 0
    for i in range(pooled):
        pool[kept], members[kept] = pool[i], members[i]
        kept += pool[i] <= limit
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
        keys[i] |= np.int64(np.float32(distance).view(np.int32)) << 32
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
