"""Rows that share a stamp, as hourly readings do under a date, may be in the order of time."""

import torch
from torch import Tensor

from .._core.batch import Clock, Keys
from .._core.constants import SEARCHED_ROWS
from .._core.timeline import changes, ends, some_stretches, sort_by, usual_step

CLOSER = 0.85  # the change between successive rows, over that between rows further apart


def with_spacing(x: Tensor, keys: Keys) -> Clock:
    """The clock, with the time between such rows if their readings show that they are in order.

    Successive rows must then be alike across the end of a stamp too, which interleaved units that
    are sorted by size are not. In a table that begins with its latest row, the spacing is negative.
    """
    if keys.stamp is None or keys.clock.kind == "order":
        return keys.clock
    step = usual_step(keys)
    rows = some_stretches(keys, step, SEARCHED_ROWS, 64)
    keys, y = keys.take(rows), x[rows.to(x.device)].detach().cpu().double()
    assert keys.stamp is not None
    clock, least = keys.clock, CLOSER
    for sign in 1, -1:
        order = sort_by(keys.unit, sign * keys.stamp)
        opens = changes(keys.unit[order]) | keys.stamp[order].isnan()
        fresh = opens | changes(keys.stamp[order])
        first, last = ends(fresh)
        if (count := int((last - first + 1).median())) < 4:
            break
        place, own = torch.arange(len(order), device="cpu"), y[order]
        across = first + (place - first + count // 3) % (last - first + 1)
        change, far = (own - own.roll(1, 0)).abs(), (own - own[across]).abs().nanmean(0)
        near, turn = change[~fresh].nanmean(0) / far, change[fresh & ~opens].nanmean(0) / far
        if (turning := float(turn[near < CLOSER].mean())) < least:
            clock, least = clock.replace(step=step, spacing=sign * step / count), turning
    return clock
