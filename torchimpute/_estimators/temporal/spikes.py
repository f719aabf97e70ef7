"""Spikes: readings that lie much further from their neighbours than a column usually moves."""

import torch
from torch import Tensor

from ..._core.columnwise import quantiles
from ..._core.timeline import Timeline

SPIKE = 6.0  # times the 98th percentile of a column's changes
LEAST_SPIKE = 3.0  # deviations


def spike_limits(x: Tensor, seen: Tensor, line: Timeline) -> Tensor:
    """(features,) the jump that makes a spike; inf for a column that seldom changes."""
    usual = quantiles(step_changes(x, seen, line).abs(), 0.98, lower=True)[0]
    return (SPIKE * usual).where(usual > 1e-9, torch.inf).clamp_min(LEAST_SPIKE)


def find_spikes(x: Tensor, seen: Tensor, line: Timeline, limit: Tensor, causal: bool) -> Tensor:
    """True at readings further than `limit` from the two nearest: around them, or else before."""
    if not len(x) or (x.amax(0) - x.amin(0) <= limit).all():
        return torch.zeros_like(seen)
    before, after = line.nearest(seen)
    before = before.roll(1, 0).where(~line.opens[:, None], -1)
    after = after.roll(-1, 0).where(~line.opens.roll(-1)[:, None] & (not causal), -1)
    one = before.where(before >= 0, after.gather(0, after.clamp_min(0)).where(after >= 0, -1))
    two = after.where(after >= 0, before.gather(0, before.clamp_min(0)).where(before >= 0, -1))
    for other in (one, two):
        seen = seen & (other >= 0) & ((x - x.gather(0, other.clamp_min(0))).abs() > limit)
    return seen


def step_changes(x: Tensor, seen: Tensor, line: Timeline) -> Tensor:
    """Each reading's change from the one before, per √step; NaN where there is none."""
    before = line.nearest(seen)[0].roll(1, 0).where(~line.opens[:, None], -1)
    change = (x - x.gather(0, before.clamp_min(0))) / (
        line.step[:, None] - line.step[before]
    ).double().sqrt()
    return change.where(seen & (before >= 0), torch.nan)
