"""`Components.estimate` and `expect`, a row at a time, with one candidate in each SIMD lane."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._estimators.mixture.components import Components
from .lanes import (
    at_most,
    count_bits,
    lanes,
    larger,
    like,
    lowest,
    lowest_bit,
    smaller,
    sqrt,
    total,
    vectors,
)
from .launch import array, builder, inlined, kernel, launch
from .logarithms import exp, log
from .ridge import dot_over

LANES = 8
BLOCK = 32  # components whose diagonal distances are summed at once


class Tables(NamedTuple):
    """`Components`, with the features padded to whole lanes and the components to whole blocks."""

    centre: ndarray
    means: ndarray  # (components, padded)
    pulls: ndarray  # likewise
    precisions: ndarray  # (components, features, padded)
    log_heights: ndarray
    sizes: ndarray
    diagonals: ndarray  # (blocks, features, 3, BLOCK)
    constants: ndarray  # (blocks, BLOCK) for a complete row; huge for those never to be found
    freedom: float
    temperature: float
    soft_temperature: float
    reach: float
    far_share: float


class Row(NamedTuple):
    """Working memory. The last dimension is the candidates', where it is LANES long."""

    z: ndarray  # less the centre, and 0 at the gaps
    gaps: ndarray
    seen: ndarray  # the other features
    chosen: ndarray
    distances: ndarray  # (blocks, BLOCK)
    near: ndarray  # the components that may be among the nearest
    near_distances: ndarray
    pulls: ndarray  # (candidates, features)
    lower: ndarray  # (gaps, gaps, LANES) L, where L Lᵀ = P_gg, with reciprocals on its diagonal
    root: ndarray  # (gaps, gaps, LANES) (L⁻¹)ᵀ
    fills: ndarray  # (gaps, LANES)
    facts: ndarray  # (4, LANES) by the names below


PRIOR, SPREAD, LOG_ODDS, SHARES = range(4)
_models: "WeakKeyDictionary[Components, tuple[Any, ...]]" = WeakKeyDictionary()


def packed(components: Components) -> tuple[Any, ...]:
    """The fields of `Tables`. Numba takes a plain tuple many times faster than a named one."""
    if (model := _models.get(components)) is None:
        count, width = components.means.shape

        def in_lanes(table: Tensor) -> ndarray:
            padded = aligned((*table.shape[:-1], -(-width // LANES) * LANES))
            padded[..., :width] = table.numpy()
            return padded

        terms = np.zeros((3, width, -(-count // BLOCK) * BLOCK))
        terms[..., 1:count] = components.diagonals.numpy()[..., 1:]
        constants = terms[2].sum(0)
        constants[0], constants[count:] = 1e300, 1e300
        diagonals = aligned((len(constants) // BLOCK, width, 3, BLOCK))
        diagonals[:] = terms.reshape(3, width, -1, BLOCK).transpose(2, 1, 0, 3)
        model = _models[components] = (
            array(components.centre), in_lanes(components.means), in_lanes(components.pulls),
            in_lanes(components.precisions), array(components.log_heights),
            array(components.sizes), diagonals, constants.reshape(-1, BLOCK),
            float(components.freedom), float(components.temperature),
            float(components.soft_temperature), float(components.reach),
            float(components.far_share),
        )  # fmt: skip
    return model


def aligned(shape: tuple[int, ...]) -> ndarray:
    """Zeros that start at a cache line, so that no vector straddles two."""
    size = int(np.prod(shape))
    room = np.zeros(size + LANES)
    start = -room.ctypes.data // 8 % LANES
    return room[start : start + size].reshape(shape)


def row_work(components: Components) -> int:
    count, width = components.means.shape
    return 2000 + width * (count + 4 * width * min(count, LANES))


def estimate(
    components: Components, z: Tensor, observed: Tensor, n_gaps: int, detailed: bool
) -> tuple[Tensor, Tensor | None]:
    model, rows, mask = packed(components), array(z), array(observed)
    count = 1 if len(components) == 1 else 3
    found = np.zeros((len(z), count + detailed, z.shape[1]))
    launch(
        lambda own: _estimate(model, rows[own], mask[own], found[own]), len(z), row_work(components)
    )
    table = torch.from_numpy(found)
    return table[:, :count], table[:, count] if detailed else None


def expect(
    components: Components, z: Tensor, observed: Tensor, n_gaps: int
) -> tuple[Tensor, Tensor]:
    model, rows, mask = packed(components), array(z), array(observed)
    count, width = components.means.shape

    def task(own: slice) -> tuple[ndarray, ndarray]:
        counts, sums = np.zeros(count), aligned((count, width + 1, (width // LANES + 1) * LANES))
        _expect(model, rows[own], mask[own], components.least_share, counts, sums)
        return counts, sums

    results = launch(task, len(z), row_work(components), tasks_each=1)
    counts, sums = (sum(parts[1:], parts[0]) for parts in zip(*results, strict=True))
    sums = sums[..., : width + 1]
    return torch.from_numpy(counts), torch.from_numpy(sums)


@kernel
def _estimate(fields: Any, z: ndarray, observed: ndarray, found: ndarray) -> None:
    model = Tables(*fields)
    row = working_memory(model)
    detailed = found.shape[1] % 2 == 0
    for i in range(len(z)):
        summarize(model, row, condition(model, row, z[i], observed[i]), detailed, found[i])


@kernel
def _expect(
    fields: Any, z: ndarray, observed: ndarray, least: float, counts: ndarray, sums: ndarray
) -> None:
    model = Tables(*fields)
    row, width = working_memory(model), z.shape[1]
    filled, covariance = np.zeros(sums.shape[2]), np.empty((width, width, LANES))
    for i in range(len(z)):
        n = condition(model, row, z[i], observed[i])
        facts = lanes(row.facts, LANES)
        facts[SHARES] = _shares(facts, model.temperature) - least
        _accumulate(model, row, n, filled, covariance, counts, sums)


@builder
def working_memory(model: Tables) -> Row:
    width, padded = len(model.centre), model.means.shape[1]
    slots = model.constants.size + LANES
    return Row(
        np.zeros(padded), np.empty(width + 1, np.uint32), np.empty(width + 1, np.uint32),
        np.zeros(LANES + 1, np.uint32), np.empty(model.constants.shape), np.empty(slots, np.uint32),
        np.empty(slots), np.empty((LANES, padded)), np.ones((width, width, LANES)),
        np.empty((width, width, LANES)), np.zeros((width, LANES)),
        np.zeros((4, LANES)),
    )  # fmt: skip


@inlined
def condition(model: Tables, row: Row, z: ndarray, observed: ndarray) -> int:
    """`Components.given`. It returns the number of gaps."""
    n, width = 0, len(model.centre)
    for j in range(width):
        row.z[j] = (z[j] - model.centre[j]) * observed[j]
        row.gaps[n], row.seen[j - n] = j, j
        n += not observed[j]
    count = _choose(model, row, n)
    _gather(model, row, n, count)

    lower, fills = lanes(row.lower, LANES), lanes(row.fills, LANES)
    facts = lanes(row.facts, LANES)
    distance, log_odds, product = facts[SPREAD], facts[LOG_ODDS], like(facts[PRIOR], 1.0)
    for i in range(n):
        pivot, rest = lower[i, i], fills[i]
        for j in range(i):
            entry = lower[i, j]
            for k in range(j):
                entry -= lower[i, k] * lower[j, k]
            entry = entry * lower[j, j]
            lower[i, j] = entry
            pivot, rest = pivot - entry * entry, rest - entry * fills[j]
        scale = 1.0 / sqrt(pivot)
        lower[i, i], fills[i] = scale, rest * scale
        distance, product = distance - fills[i] * fills[i], product * scale
        if i % 8 == 7:  # before it leaves the range of a float
            log_odds, product = log_odds + log(product), like(product, 1.0)
    for i in range(n - 1, -1, -1):
        solved = fills[i] * lower[i, i]
        fills[i] = 0.0 - solved
        for j in range(i):
            fills[j] -= lower[i, j] * solved
    distance, freedom = larger(distance, 0.0) + model.freedom, width - n + model.freedom
    log_odds = log_odds + log(product) - log(distance) * (freedom / 2)
    facts[SPREAD], facts[LOG_ODDS] = distance / freedom, log_odds + lowest(0.0 - log_odds)
    return n


@inlined
def _choose(model: Tables, row: Row, n: int) -> int:
    """The candidates and how far each has faded. It returns how many there are."""
    count = len(model.means)
    if count <= LANES:
        for t in range(LANES):
            row.chosen[t], row.facts[PRIOR, t] = t * (t < count), t < count
        return count
    terms, distances = lanes(model.diagonals, BLOCK), lanes(row.distances, BLOCK)
    constants = lanes(model.constants, BLOCK)
    least = like(constants[0], 1e300)
    for block in range(len(constants)):
        summed = constants[block]
        for j in row.gaps[:n]:
            summed -= terms[block, j, 2]
        for j in row.seen[: len(model.centre) - n]:
            summed += (terms[block, j, 0] * row.z[j] + terms[block, j, 1]) * row.z[j]
        distances[block], least = summed, smaller(least, summed)

    # Each lane's least is some component's, so the LANES-th of those bounds the LANES nearest.
    minima, bound = row.near_distances[:BLOCK], 1e299
    vectors(minima, BLOCK)[0] = least
    for value in minima:
        bound = min(bound, value if count_bits(at_most(least, value)) >= LANES else bound)
    found = 0
    for block in range(len(constants)):
        bits = at_most(distances[block], bound)
        while bits:
            lane = np.int64(lowest_bit(bits))
            row.near[found], row.near_distances[found] = (
                block * BLOCK + lane,
                row.distances[block, lane],
            )
            found, bits = found + 1, bits & (bits - np.uint64(1))
    # The place of each is the number that come before it. Those past the edge share a spare one.
    for i in range(LANES):
        row.near_distances[found + i] = 1e301
    others, taken = vectors(row.near_distances, LANES), 0
    for i in range(found):
        value, place = row.near_distances[i], 0
        for part in range((found + LANES - 1) // LANES):
            place += LANES - count_bits(at_most(like(others[part], value), others[part]))
        while place < LANES and taken >> place & 1:  # a tie
            place += 1
        if place < LANES:
            taken |= 1 << place
            row.chosen[place + 1], row.facts[SHARES, place] = row.near[i], value
    row.facts[PRIOR, 0] = 1.0
    for t in range(1, LANES):
        row.facts[PRIOR, t] = (
            min(row.facts[SHARES, LANES - 1] - row.facts[SHARES, t - 1], 1) + 1e-12
        )
    return LANES


@inlined
def _gather(model: Tables, row: Row, n: int, count: int) -> None:
    """Each candidate's rᵀP r, (P r)_g and P_gg, into its lane. A spare lane repeats the first."""
    precisions, width = vectors(model.precisions, LANES), len(model.centre)
    means, own = vectors(model.means, LANES), vectors(model.pulls, LANES)
    z, pulls = vectors(row.z, LANES), vectors(row.pulls, LANES)
    for t in range(0, count, 4):  # four sums at once hide each other's latency
        a, b, c, d = row.chosen[t], row.chosen[t + 1], row.chosen[t + 2], row.chosen[t + 3]
        for v in range(len(z)):
            pa, pb, pc, pd = 0.0 - own[a, v], 0.0 - own[b, v], 0.0 - own[c, v], 0.0 - own[d, v]
            for j in row.seen[: width - n]:
                pa += precisions[a, j, v] * row.z[j]
                pb += precisions[b, j, v] * row.z[j]
                pc += precisions[c, j, v] * row.z[j]
                pd += precisions[d, j, v] * row.z[j]
            pulls[t, v], pulls[t + 1, v], pulls[t + 2, v], pulls[t + 3, v] = pa, pb, pc, pd
    table = model.precisions
    if count == 1:
        lower, fills = lanes(row.lower, LANES), lanes(row.fills, LANES)
        for i in range(n):
            fills[i] = like(z[0], row.pulls[0, row.gaps[i]])
            for j in range(i + 1):
                lower[i, j] = like(z[0], table[0, row.gaps[i], row.gaps[j]])
    for t in range(LANES):
        m, source = row.chosen[t], t * (t < count)
        summed = like(z[0], 0.0)
        for v in range(len(z)):
            summed += (z[v] - means[m, v]) * pulls[source, v]
        row.facts[SPREAD, t], row.facts[LOG_ODDS, t] = total(summed), model.log_heights[m]
        row.facts[PRIOR, t] *= model.sizes[m]
        for i in range(n if count > 1 else 0):
            gap = row.gaps[i]
            row.fills[i, t] = row.pulls[source, gap]
            for j in range(i + 1):
                row.lower[i, j, t] = table[m, gap, row.gaps[j]]


@inlined
def summarize(model: Tables, row: Row, n: int, detailed: bool, found: ndarray) -> None:
    """Write the estimates at the gaps, and after them the variance if it is `detailed`."""
    facts, fills = lanes(row.facts, LANES), lanes(row.fills, LANES)
    local, root = len(model.means) > 1, lanes(row.root, LANES)
    shares, soft = _shares(facts, model.temperature), _shares(facts, model.soft_temperature)
    kept = sqrt(model.reach / larger(facts[SPREAD], model.reach))
    if detailed:
        _invert(row, n)
    for i in range(n):
        gap, first = row.gaps[i], row.fills[i, 0]
        found[0, gap] = first + model.centre[gap]
        fill = model.far_share * first + kept * (fills[i] - model.far_share * first)
        mean = total(fill * shares)
        if local:
            found[1, gap] = total(fill * soft) + model.centre[gap]
            found[2, gap] = mean + model.centre[gap]
        if detailed:
            variance = dot_over(root[i], root[i], i, n) * facts[SPREAD] + (fill - mean) * (
                fill - mean
            )
            found[-1, gap] = total(variance * shares)


@inlined
def _accumulate(
    model: Tables, row: Row, n: int, filled: ndarray, covariance: ndarray, counts: ndarray,
    sums: ndarray,
) -> None:  # fmt: skip
    """Add the row to the sums of each candidate that has a share of it."""
    facts, root, width = lanes(row.facts, LANES), lanes(row.root, LANES), len(model.centre)
    _invert(row, n)
    weighted = lanes(covariance, LANES)
    for i in range(n):
        for j in range(i + 1):
            weighted[i, j] = weighted[j, i] = dot_over(root[i], root[j], i, n) * facts[SHARES]
    parts, lines = vectors(filled, LANES), vectors(sums, LANES)
    for j in range(width):
        filled[j] = row.z[j]
    filled[width] = 1.0
    bits = ~at_most(facts[SHARES], 0.0) & np.uint64(2**LANES - 1)
    while bits:
        t, bits = lowest_bit(bits), bits & (bits - np.uint64(1))
        m, weight = row.chosen[t], row.facts[SHARES, t] / row.facts[SPREAD, t]
        counts[m] += row.facts[SHARES, t]
        for i in range(n):
            filled[row.gaps[i]] = row.fills[i, t]
            for j in range(n):
                sums[m, row.gaps[i], row.gaps[j]] += covariance[i, j, t]
        for v in range(len(parts)):
            scaled = parts[v] * weight
            for j in range(width + 1):
                lines[m, j, v] += scaled * filled[j]


@inlined
def _shares(facts: Any, temperature: float) -> Any:
    odds = facts[PRIOR] * exp(facts[LOG_ODDS] / temperature)
    return odds / total(odds)


@inlined
def _invert(row: Row, n: int) -> None:
    lower, root = lanes(row.lower, LANES), lanes(row.root, LANES)
    for i in range(n):
        root[i, i] = lower[i, i]
        for j in range(i + 1, n):
            root[i, j] = 0.0 - dot_over(lower[j], root[i], i, j) * lower[j, j]
