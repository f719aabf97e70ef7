"""Choose a log transform for columns whose changes grow with their level.

    y = log(1 + (z - the least z) / unit)

A unit far above the column's range leaves it nearly straight.
"""

import torch
from torch import Tensor

from ..._core.encodings.log_transform import LogTransform

CANDIDATES = 15  # units, from a hundred ranges down to five decades under the range
JUMPY = 0.1  # a `_jumpiness` above this weakens the transform, and twice this removes it
MOST_EVIDENCE = 200  # cap the count of pairs, for stability


def logs_by_changes(z: Tensor, seen: Tensor, linked: Tensor) -> LogTransform:
    """The transform under which the changes between successive rows are likeliest.

    `linked` (rows,) is True where a row follows on from the one before.
    """
    low = z.where(seen, torch.inf).amin(0).nan_to_num(posinf=0.0)
    above = (z - low).where(seen, 0.0)
    span = above.amax(0).clamp_min(1e-3)
    pairs = seen & seen.roll(1, 0) & linked[:, None]
    # Many values at the minimum would favour any logarithm, so pairs with one are left out.
    pairs &= (above > 0) & (above.roll(1, 0) > 0)
    count = pairs.sum(0).clamp_min(1)
    decades = torch.linspace(-2, 5, CANDIDATES, dtype=z.dtype, device=z.device)
    losses = []
    for each in decades:
        unit = span / 10**each
        y = (above / unit).log1p()
        change = (y - y.roll(1, 0)) * pairs * unit
        spread = ((change - change.sum(0) / count).square() * pairs).sum(0) / count
        slope = ((y + y.roll(1, 0)) * pairs).sum(0) / (2 * count)
        losses.append((spread + 1e-20).log() / 2 + slope)
    evidence = count.clamp_max(MOST_EVIDENCE)
    chosen = decades @ (-evidence * torch.stack(losses) - (decades[:, None] + 2)).softmax(0)
    fade = (_jumpiness(above, pairs, span / 10**chosen) / JUMPY - 1).clamp(0, 1)
    unit = span / 10 ** chosen.lerp(decades[0], fade)
    columns = torch.arange(z.shape[1], device=z.device)
    return LogTransform(columns, low - unit, unit, torch.zeros_like(unit), knee=1.0)


def _jumpiness(above: Tensor, pairs: Tensor, unit: Tensor) -> Tensor:
    """How far the log moves the midpoint of successive values, relative to their half-distance.

    It is large where a column jumps between its minimum and high values. The likelihood favours a
    logarithm there too, but fills across a jump would stay near the minimum, and be far too low.
    """
    y, before = (above / unit).log1p(), above.roll(1, 0)
    moved = ((y + y.roll(1, 0)) / 2).expm1() * unit - (above + before) / 2
    distances = ((above - before).square() * pairs).sum(0) / 4
    return (moved.square() * pairs).sum(0) / (distances + 1e-12)
