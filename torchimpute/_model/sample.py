"""Plausible completions of a row, for multiple imputation.

An estimator gives the `Noise` about the fills. From it a number gets its value, a category its
level, and a column of few values a real one. The columns that have a chained equation are
then drawn anew from that start. Last, each row is made to keep the rules.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.special import log_ndtr

from .._core import noise as streams
from .._core.batch import Batch
from .._core.chained.equations import Equations
from .._core.constants import TINY
from .._core.encodings.categories import Scores
from .._core.encodings.encoding import Encoding
from .._core.encodings.levels import Candidates
from .._core.estimator import Chunk
from .._core.matching import Choices
from .._core.noise import Donors, Noise
from .._core.rules.support import Support
from .._core.runner import Runner
from .._core.seeded import mix, to_uniform
from .._core.stage import Answer, Stage
from .._runtime.chunks import memory_limit
from .predict import fill, finish

RANDOM_DONORS, BESIDE_NEIGHBORS = 128, 24  # from the whole column: alone, and with a row's own
# The random donors' weight, where the neighbours have 1. In a column of few values it is large,
# because neighbours seldom have the extreme answers. In a column of many it is small, because only
# the neighbours show whether the row lies in a heap.
AMONG_MANY, AMONG_FEW = 0.1, 3.0
END_SHARE = 1e-3
DRAW_CELLS = 30  # numbers that one draw holds for each feature
EQUATION_CELLS = 400  # and for an equation's terms and bins
LEAST_SHAPE = 0.16  # of a gamma distribution; with less, nearly all draws lie far below the fill


def sample(
    batch: Batch,
    runners: Sequence[Runner],
    n: int,
    seed: Tensor,
    start: int = 0,
    equations: Equations | None = None,
) -> Tensor:
    """n copies of the rows, each with its gaps drawn at random; (n, rows, columns).

    They begin at row `start` of a longer table, whose other parts may be drawn with the same seed.
    """
    batch = batch._replace(x=batch.x.detach())
    out = batch.x.expand(n, -1, -1).clone(memory_format=torch.contiguous_format)
    places = torch.arange(start, start + len(batch.x), device=batch.x.device)
    for number, runner in enumerate(runners):
        stage, key = runner.stage, mix(seed, number)
        real, first = _real_features(stage, equations), 0
        seeded = batch._replace(row_seeds=mix(key.to(places.device), -1, places))
        every = mix(key.to(runner.device), torch.arange(n, device=runner.device))
        for seeds in every.split(_draws_at_once(runner, len(places))):
            block, seeded = out[first : first + len(seeds)], seeded._replace(draw_seeds=seeds)
            _write(
                block,
                runner,
                partial(_draw, stage, real),
                seeded,
                partial(_cells, stage, len(seeds)),
            )
            if equations:
                _redraw(block, runner, equations.to(runner.device), seeded)
            first += len(seeds)
        if runner is not runners[-1]:
            batch = batch._replace(x=fill(batch, runner))
    for drawn in out:
        drawn.copy_(finish(batch, runner, drawn, drawn=True))
    return out


@torch.inference_mode()
def _write(
    block: Tensor, runner: Runner, work: Callable[[Chunk], tuple[Tensor]], batch: Batch,
    cells: Callable[[int], int],
) -> None:  # fmt: skip
    """What `work` draws for each chunk, into the gaps of the block; (draws, rows, columns)."""
    for rows, (drawn,) in runner.over(work, batch, True, cells):
        block[:, rows] = drawn.where(batch.x[rows].isnan(), block[:, rows])


def _redraw(block: Tensor, runner: Runner, equations: Equations, batch: Batch) -> None:
    """A pass of its own, whose chunks are long since no estimator reads their rows."""
    stage, rules = runner.stage, runner.stage.rules_for_draws

    def work(chunk: Chunk) -> tuple[Tensor]:
        drawn = chunk.batch.prepared["drawn"].transpose(0, 1)
        values = equations.redraw(drawn, chunk.batch, stage.encoding)
        seeds = streams.seeds(chunk.batch, streams.REPAIRS, 1)
        return (rules.apply(chunk.batch, stage.encoding, values, seeds.T),)

    light = runner._replace(stage=stage.replace(estimators=stage.contextual, matches=None))
    cells = len(block) * (DRAW_CELLS * len(stage.encoding.source) + EQUATION_CELLS)
    batch = batch._replace(prepared={**batch.prepared, "drawn": block.transpose(0, 1)})
    _write(block, light, work, batch, lambda n_gaps: cells)


def _draw(stage: Stage, real: Tensor | None, chunk: Chunk) -> tuple[Tensor]:
    """(draws, rows, columns). `real` marks the features whose gaps take real values."""
    encoding, rules, x = stage.encoding, stage.rules_for_draws, chunk.batch.x
    answer = stage.predict(chunk)
    noise = stage.noise(chunk, answer)
    z = _normal(answer, noise, encoding, rules.support) if noise.numbers is None else noise.numbers
    if len(encoding.categorical):
        z = _with_categories(z, noise.probabilities(answer.z, encoding), noise, encoding)
    values = encoding.fill_in(x.repeat_interleave(z.shape[1], 0), z.flatten(0, 1))
    values = values.view(*z.shape[:2], -1)
    if rules.support and real is not None:
        row, feature = (real & ~chunk.observed).nonzero().unbind(1)
        choices = _choices(row, feature, stage, chunk, answer, noise)
        chosen = choices.at(noise.ranks(row, feature, choices.response))
        values[row, :, encoding.source[feature]] = chosen.to(values.dtype)
    for index, scores in enumerate(encoding.scored if rules.support else ()):
        candidates = _level_candidates(index, scores, stage, chunk, answer)
        places = noise.levels(scores, candidates, answer.z * encoding.scale)
        values[..., scores.column] = scores.table[places, 0].to(values.dtype)
    values = values.transpose(0, 1).where(x.isnan(), x)
    seeds = streams.seeds(chunk.batch, streams.REPAIRS)
    return (rules.apply(chunk.batch, encoding, values, seeds.T, answer.z),)


def _normal(answer: Answer, noise: Noise, encoding: Encoding, support: Support | None) -> Tensor:
    """Normal draws, or for numbers with one bound gamma ones with the same mean and variance.

    Far from the bound that changes little. Near it, as a rule at zero, normal draws would pile up.
    """
    assert answer.variance is not None and support is not None
    z, variance = answer.z[:, None], answer.variance.nan_to_num(posinf=0.0)[:, None]
    step = variance.sqrt() * noise.scores
    bounds, ends = encoding.place(encoding.bounds), encoding.place(support.ends)
    side = bounds[0].isfinite().double() - bounds[1].isfinite().double()
    bound, end = (pair[0].where(side > 0, pair[1]) for pair in (bounds, ends))
    margin, height = (side * (end - bound)).clamp_min(0), side * (z - bound)
    height = height.where(height > 0, margin)
    floor = margin.minimum(height / 2)  # the last known value, unless the fill is near or past it
    room = height - floor
    shape = (room.square() / variance.clamp_min(TINY)).clamp(LEAST_SHAPE, 1e12)
    skewed = floor + room * _gamma(shape, side * noise.scores)
    if encoding.log:  # these are skewed already, and only need to be kept in range
        top = side * (ends[1].maximum(z) + 1 / encoding.scale - bound)  # e times the largest value
        kept = floor + room * (step.clamp_max(0) / room.clamp_min(TINY)).exp() + step.clamp_min(0)
        logged = torch.isin(encoding.source, encoding.log.columns)
        skewed = kept.minimum(top).where(logged & (side > 0), skewed)
    applies = (side != 0) & encoding.numbers[encoding.source] & (encoding.scale > 0)
    return (bound + side * skewed).where(applies, z + step)


def _gamma(shape: Tensor, scores: Tensor) -> Tensor:
    """The quantiles of a gamma distribution with mean 1, at these normal scores.

    Wilson and Hilferty's cube is close except near 0, where the distribution is a power law.
    """
    cube = (1 - 1 / (9 * shape) + scores / (9 * shape).sqrt()) ** 3
    return cube.maximum(((log_ndtr(scores) + (shape + 1).lgamma()) / shape).exp() / shape)


def _with_categories(z: Tensor, probabilities: Tensor, noise: Noise, encoding: Encoding) -> Tensor:
    """Of a column's indicators, the largest is then a draw: the winner of an exponential race."""
    race = probabilities / -log_ndtr(noise.scores).clamp_max(-TINY)
    indicator = encoding.level.isfinite() & (encoding.scale > 0)
    return ((race - encoding.offset) / encoding.scale).where(indicator, z)


def _choices(
    row: Tensor, feature: Tensor, stage: Stage, chunk: Chunk, answer: Answer, noise: Noise
) -> Choices:
    """The real values that these gaps may take, weighted to suit their fills."""
    support, near = stage.rules_for_draws.support, noise.donors(row, feature)
    assert support is not None and answer.variance is not None
    few = support.few[stage.encoding.source[feature], None]
    donors = _random_donors(
        row, feature, RANDOM_DONORS if near is None else BESIDE_NEIGHBORS, stage, chunk
    )
    if near is not None:
        donors = donors._replace(shares=donors.shares * torch.where(few, AMONG_FEW, AMONG_MANY))
        donors = Donors(*(torch.cat(pair, 1) for pair in zip(near, donors, strict=True)))
    variance = answer.variance[row, feature].nan_to_num(posinf=0.0)
    whole = stage.marginals.variance[feature]
    return Choices.of(*donors, answer.z[row, feature], variance, whole, few)


def _random_donors(row: Tensor, feature: Tensor, count: int, stage: Stage, chunk: Chunk) -> Donors:
    """For each gap, `count` values from all through its column, and then the column's two ends.

    The ends have a tiny share, which is enough for a fill near one of them to draw it.
    """
    support, seeds = stage.rules_for_draws.support, chunk.batch.row_seeds
    assert support is not None and seeds is not None
    size, column = support.quantiles.shape[1], stage.encoding.source[feature, None]
    offset = to_uniform(mix(seeds[row], streams.DONORS, feature))[:, None]
    spaced = (torch.arange(count, device=row.device) + offset) / count
    places = torch.cat([(spaced * size).long(), 0 * column, 0 * column + size], 1)
    places = places.clamp_max(size - 1)
    ends = (END_SHARE * support.few[column].double()).expand(-1, 2)
    shares = torch.cat([torch.full_like(spaced, 1 / count), ends], 1)
    return Donors(
        support.quantiles[column, places], stage.encoded_quantiles[places, feature[:, None]], shares
    )


def _level_candidates(
    index: int, scores: Scores, stage: Stage, chunk: Chunk, answer: Answer
) -> Candidates:
    """The neighbours' levels in a column of many, or else levels from all through the column."""
    by_neighbors = answer.estimates.by_neighbors
    row = torch.arange(len(chunk.z), device=chunk.z.device)
    near = by_neighbors.levels[index] if by_neighbors else None
    count = RANDOM_DONORS if near is None else near.places.shape[1]
    donors = _random_donors(row, torch.full_like(row, scores.first), count, stage, chunk)
    values = donors.values[:, :count]
    places = scores.find(values.flatten())[0].view(values.shape)
    anyone = Candidates(places, torch.full_like(values, 1 / count), 0 * places[:, :1] + count)
    if near is None:
        return anyone
    has_any = near.shares.any(1, keepdim=True)
    return Candidates(*(own.where(has_any, other) for own, other in zip(near, anyone, strict=True)))


def _real_features(stage: Stage, equations: Equations | None) -> Tensor | None:
    """True for the features of heaped and ordered columns; None if there are none."""
    encoding, support = stage.encoding, stage.rules_for_draws.support
    if support is None:
        return None
    # Without a row's own donors, noise and rounding do better among many values that have no heap.
    has_heap = (
        support.quantiles == support.quantiles.roll(support.quantiles.shape[1] // 6, 1)
    ).any(1)
    real = support.heaped & (support.few | has_heap | _has_donors(stage)) | ~encoding.numbers
    real[equations.columns if equations else []] = False  # they will be drawn anew
    real = real[encoding.source] & encoding.level.isnan() & (encoding.scale > 0)
    return real if real.any() else None


def _has_donors(stage: Stage) -> bool:
    return stage.reference is not None and not stage.contextual


def _cells(stage: Stage, n_draws: int, n_gaps: int) -> int:
    donors = BESIDE_NEIGHBORS if _has_donors(stage) else RANDOM_DONORS
    return DRAW_CELLS * len(stage.encoding.source) * n_draws + 28 * donors * n_gaps


def _draws_at_once(runner: Runner, rows: int) -> int:
    """As many as fit, since each further block of draws fills the rows anew.

    There must be room for one row in a chunk, and for a tile or so of a series in a window.
    """
    each = runner.row_bytes(1, 2) - runner.row_bytes(1, 1) + 8 * _cells(runner.stage, 1, 0)
    if runner.stage.reach is not None:
        each = max(each, min(rows, 2**13) * (runner.window_bytes(1) - runner.window_bytes(0)))
    return max(1, memory_limit(runner.options, runner.device) // 8 // each)
