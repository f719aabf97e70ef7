"""Filling with `time` or `group`: the row-wise answer is one estimate among those from its unit.

Their estimators read all the rows of a call at once. So they run before the chunks, and what they
say of each row travels beside it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.special import ndtri

from .._core.encodings import Encoding
from .._core.linalg.ridge import TINY
from .._core.seeded import mix, uniforms
from .._core.temporal.clock import Keys
from .._core.temporal.in_context import Candidates, InContext
from .._core.temporal.paths import path_noise
from .._core.temporal.timeline import Context
from .._runtime.chunks import collect
from .contextual import Contextual
from .fill import Answer, Filled, Filler, decode


def explain(x: Tensor, keys: Keys, filler: Filler) -> Filled:
    """x filled, with what lies behind each fill. Autograd can follow the values."""
    out = Filled.of_complete(x, filler.model.reference.k)
    if not len(x):
        return out
    part, encoding = _part(filler), _decoding(filler)
    context = part.context(keys)

    def work(x: Tensor, *rest: Any) -> Filled:
        return decode(x, _answer(filler, x, *rest), encoding)

    collect(out, filler.over(work, x, *_candidates(x, context, filler)))
    values, settled = _settle(x, out.values, context, part)
    std = out.std.masked_fill(settled, 0.0).masked_fill(values.isnan(), torch.nan)
    return out._replace(values=values, std=std)


@torch.no_grad()
def draw(x: Tensor, keys: Keys, filler: Filler, n: int, seed: Tensor) -> Tensor:
    """n copies of x, where each run of gaps is a random path about its fills."""
    if not len(x):
        return x.expand(n, -1, -1).clone()
    part, encoding, device = _part(filler), _decoding(filler), filler.model.device
    context = part.context(keys)
    there = x.to(device)
    z, observed = encoding.encode(there)
    variance, candidates = torch.zeros_like(z), _candidates(there, context, filler)
    collect(
        (z, variance), filler.over(lambda *chunk: _answer(filler, *chunk)[:2], there, *candidates)
    )
    variance = variance.nan_to_num(posinf=0.0)
    rows, along, out = torch.arange(len(x), device=device), part.estimators.along, []
    for number in range(n):
        luck = uniforms(mix(seed, number, rows), z.shape[1])
        noise = ndtri(luck)
        if along:
            noise = path_noise(noise, variance, ~observed, context, along.step, along.causal)
        drawn = _draw_categories(z, noise, encoding).where(
            ~encoding.level.isnan(), z + variance.sqrt() * noise
        )
        out.append(_settle(x, encoding.fill_in(there, drawn).to(x.device), context, part)[0])
    return torch.stack(out)


def predict(
    estimators: InContext, z: Tensor, observed: Tensor, context: Context, live: Tensor
) -> Candidates:
    z, observed = z[:, live], observed[:, live]
    return estimators.predict(z, observed, context, observed.any(1))


def beside(answer: Answer, found: Candidates, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of the blend: the row-wise estimate and variance, and then the others."""
    variance = answer.variance[:, live].clamp_max(1e6)
    estimates = torch.cat([answer.z[:, None, live], found.estimates], 1)
    return estimates, torch.stack([variance, found.variance.detach()], 1), found.strata


def _candidates(x: Tensor, context: Context, filler: Filler) -> list[Tensor]:
    part, model = _part(filler), filler.model
    found = predict(part.estimators, *model.encoding.encode(x.to(model.device)), context, part.live)
    return [tensor.to(x.device) for tensor in found]


def _answer(
    filler: Filler,
    x: Tensor,
    estimates: Tensor,
    variance: Tensor,
    strata: Tensor,
    n_gaps: int,
    memory: int,
) -> Answer:
    part, answer = _part(filler), filler.answer(x, n_gaps, memory)
    live, found = part.live, Candidates(estimates, variance, strata)
    z, blended = part.blend.apply(*beside(answer, found, live))
    variance = answer.variance.index_copy(1, live, blended)
    alone = answer.unfounded[:, live] & (strata >= part.estimators.n_strata - 2)
    return answer._replace(
        z=answer.z.index_copy(1, live, z),
        variance=variance.maximum(filler.model.calibration.least),
        unfounded=answer.unfounded.index_copy(1, live, alone),
    )


def _settle(x: Tensor, values: Tensor, context: Context, part: Contextual) -> tuple[Tensor, Tensor]:
    """The values with each unit's constants, and with gaps past `max_gap`; and where the former."""
    there, settled = x.to(part.roll.device), torch.zeros_like(x, dtype=torch.bool)
    if part.constants:
        copied = part.constants.fill(there, context).to(x.device)
        settled = x.isnan() & ~copied.isnan()
        values = copied.where(settled, values)
    if (left := part.left_open(there, context)) is not None:
        values = values.masked_fill(left.to(x.device) & ~settled, torch.nan)
    return values, settled


def _draw_categories(z: Tensor, noise: Tensor, encoding: Encoding) -> Tensor:
    """Indicators whose largest is a draw with the probabilities in z: an exponential race."""
    odds = (z * encoding.scale + encoding.offset).clamp_min(TINY)
    race = odds / -torch.special.log_ndtr(noise).clamp_max(-TINY)
    return ((race - encoding.offset) / encoding.scale).where(encoding.scale > 0, 0.0)


def _decoding(filler: Filler) -> Encoding:
    return filler.model.encoding.replace(bounds=_part(filler).bounds)


def _part(filler: Filler) -> Contextual:
    assert filler.model.context is not None
    return filler.model.context
