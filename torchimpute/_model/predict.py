"""Filling, from top to bottom. `Stage.predict` and `Stage.fill` do the work on each chunk."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.batch import Batch
from .._core.constants import CACHED_CELLS, WIDEST_COVARIANCE
from .._core.estimator import Chunk
from .._core.runner import Runner
from .._core.stage import Answer, Stage
from .._runtime.chunks import collect
from .._runtime.threads import lent_to_kernels

SMALL_STEPS = 2**23  # cells of a table, up to which torch gains little from its threads


class Explained(NamedTuple):
    """The fields of `Explanation`, as tensors."""

    values: Tensor
    std: Tensor
    alpha: Tensor
    neighbors: Tensor
    fallback: Tensor


def fill(batch: Batch, runner: Runner, found: Tensor | None = None) -> Tensor:
    """A copy of the rows with one stage's gaps filled.

    Their neighbours are written to `found`, and after them any donor that is the row itself.
    """
    stage, kernel = runner.stage, runner.backend.kernels.get("fill")
    if kernel and not stage.matches and (out := kernel(stage, batch.x)) is not None:
        return _in_rows(stage, batch.x, out) if stage.rules.relations or stage.rules.skips else out

    def work(chunk: Chunk) -> tuple[Tensor, ...]:
        answer = stage.predict(chunk)
        values, by_neighbors = stage.fill(chunk, answer), answer.estimates.by_neighbors
        if found is None or by_neighbors is None or by_neighbors.neighbors is None:
            return (values,)
        own = [] if by_neighbors.own is None else [by_neighbors.own[:, None]]
        return values, torch.cat([by_neighbors.neighbors, *own], 1).int()

    out = batch.x.clone(memory_format=torch.contiguous_format)
    censored = stage.rules.side is not None
    # A small batch's time is mostly dispatch, which inference mode shortens.
    with torch.inference_mode(), sparing_torch(batch, runner.backend, censored):
        collect(
            [out] if found is None else [out, found], runner.over(work, batch, stage.needs_details)
        )
    return out


def _in_rows(stage: Stage, x: Tensor, out: Tensor) -> Tensor:
    """A kernel's fills within the rules."""
    rules, given, filled = stage.rules, x.numpy(force=True), out.numpy()
    size = 1 + 32 * CACHED_CELLS // (rules.relations.cells if rules.relations else 16 * x.shape[1])
    for start in range(0, len(x), size):
        block = given[start : start + size], filled[start : start + size]
        wanted = rules.relations.may_move(*block) if rules.relations else False
        if rules.skips:
            wanted |= np.isnan(block[0][:, rules.skips.signs.numpy()]).any(1)
        if len(rows := start + np.flatnonzero(wanted)):
            with torch.inference_mode():
                own = torch.from_numpy(given[rows]), torch.from_numpy(filled[rows])
                filled[rows] = rules.in_rows(*own, stage.encoding, False).numpy()
    return out


def finish(batch: Batch, runner: Runner, filled: Tensor, drawn: bool = False) -> Tensor:
    """The last steps of a fill or of one draw, which need all its rows or know where it goes."""
    stage = runner.stage.near(filled)
    rules = stage.rules
    if rules.joins_rows and len(filled):
        rules = runner.stage.rules_for_draws.to(filled.device) if drawn else rules
        filled = rules.across_rows(batch, filled, stage.encoding, drawn)
    if rules.relations and batch.steps is not None:
        filled = rules.relations.on_grid(batch.x, filled, stage.encoding, batch.steps)
    if rules.skips and batch.leaves_skips(runner.options.skips):
        filled = filled.masked_fill(rules.skips.at_all(batch.x, filled.detach()), torch.nan)
    return filled


def sparing_torch(batch: Batch, backend: Backend, censored: bool) -> AbstractContextManager[None]:
    """Where kernels do all the heavy work on these rows, they get torch's threads."""
    plain = batch.keys is None and not censored and batch.x.shape[1] <= WIDEST_COVARIANCE
    return lent_to_kernels(backend.fused and plain and batch.x.numel() <= SMALL_STEPS)


@torch.no_grad()
def explain(batch: Batch, runners: Sequence[Runner]) -> Explained:
    """The rows filled by each stage in turn, with what lies behind each fill."""
    x, std = batch.x.detach(), torch.zeros_like(batch.x)
    for runner in runners:
        stage = runner.stage
        out = Explained(
            x.clone(memory_format=torch.contiguous_format),
            x.new_zeros(x.shape),
            x.new_full(x.shape, torch.nan, dtype=torch.float64),
            x.new_full((len(x), stage.reference.k if stage.reference else 1), -1, dtype=torch.long),
            x.new_zeros(len(x), dtype=torch.bool),
        )
        work = partial(_explain, stage, leaves=batch.leaves_skips(runner.options.skips))
        collect(out, runner.over(work, batch._replace(x=x)))
        x, std = finish(batch._replace(x=x), runner, out.values), out.std.add_(std)
    left = x.isnan()
    out.alpha.masked_fill_(left, torch.nan)
    return out._replace(values=x, std=std.masked_fill_(left, torch.nan))


def _explain(stage: Stage, chunk: Chunk, leaves: bool = False) -> Explained:
    answer, encoding, x = stage.predict(chunk), stage.encoding, chunk.batch.x
    assert answer.variance is not None
    values, estimated = stage.fill(chunk, answer), stage.rules.to_fill(x)
    std = encoding.deviations(answer.z, answer.variance, x.dtype)
    std = std.where(estimated & ~stage.rules.settled(chunk.batch), 0.0)
    if relations := stage.rules.relations:
        known = chunk.batch.prepared.get("rules.constants", x)
        exact = relations.settled(known, values, encoding)
        std = std.where(exact.isnan(), exact)
    if heaps := stage.rules.heaps:
        std = heaps.narrowed(std, chunk.batch.prepared["rules.off_heap"])
    alpha, neighbors = _sources(stage, chunk, answer)
    alpha = (alpha.gather(1, encoding.choose(answer.z)) * encoding.alpha_unit).where(
        estimated, torch.nan
    )
    unfounded = answer.estimates.unfounded & ~chunk.observed
    if answer.estimates.predictions[0].neighbors is None:  # or else such gaps get the means
        unfounded = unfounded & ~stage.marginals.bridged(chunk)
    if leaves and stage.rules.skips:
        unfounded = unfounded & ~stage.rules.skips.at(x, values)[:, encoding.source]
    fallback = unfounded.any(1)
    if stage.blend:  # an estimator that answers alone has its own way with such rows
        fallback = fallback | (estimated & encoding.empty).any(1)
        fallback = fallback if stage.contextual else fallback | x.isnan().all(1)
    return Explained(values, std, alpha, neighbors, fallback)


def _sources(stage: Stage, chunk: Chunk, answer: Answer) -> tuple[Tensor, Tensor]:
    """Each feature's penalty, and each row's neighbours by their numbers; NaN and -1 for none."""
    own, reference = answer.estimates.by_neighbors, stage.reference
    if own is None or own.alpha is None or own.neighbors is None or reference is None:
        return torch.full_like(chunk.z, torch.nan), torch.full_like(chunk.z[:, :1], -1).long()
    found = own.neighbors[:, : reference.k]
    used = (found[:, :1] >= 0) & chunk.evidence.any(1, keepdim=True) & ~chunk.observed.all(1, True)
    alpha = own.alpha.where((own.alpha > 0) & used, torch.nan)
    return alpha, reference.rows[found].where((found >= 0) & used, -1)
