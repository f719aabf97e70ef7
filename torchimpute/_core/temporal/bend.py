"""A logarithm for columns whose changes grow with their level, whatever their unit and offset."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..parts import Part

BENDS = 15  # candidates, from nearly straight to a logarithm over five decades
JUMPY = 0.1  # see `_jumpiness`; from here the bend fades, and at twice this it is gone
MOST_EVIDENCE = 200  # pairs; more would make the choice sharp, and so touchy


@dataclass(frozen=True, eq=False)
class Bend(Part):
    """y = (log(1 + bend · (z - low)) - centre) / scale, and straight below `low`."""

    name = "bend"

    low: Tensor  # (features,)
    high: Tensor  # (features,) far above the fitted values; the inverse is straight from here
    bend: Tensor  # (features,)
    centre: Tensor  # (features,)
    scale: Tensor  # (features,)

    @staticmethod
    def fit(z: Tensor, seen: Tensor, linked: Tensor) -> "Bend":
        """Choose the bend under which the changes between successive rows are likeliest.

        `linked` (rows,) is True where a row follows on from the one before.
        """
        low = z.where(seen, torch.inf).amin(0).nan_to_num(posinf=0.0)
        above = (z - low).where(seen, 0.0)
        span = above.amax(0).clamp_min(1e-3)
        pairs = seen & seen.roll(1, 0) & linked[:, None]
        # A pile of values at the floor would reward any bend, so pairs that touch it have no say.
        pairs &= (above > 0) & (above.roll(1, 0) > 0)
        count = pairs.sum(0).clamp_min(1)
        powers = torch.linspace(-2, 5, BENDS, dtype=z.dtype, device=z.device)
        losses = []
        for power in powers:
            bend = 10**power / span
            y = (bend * above).log1p()
            change = (y - y.roll(1, 0)) * pairs / bend
            spread = ((change - change.sum(0) / count).square() * pairs).sum(0) / count
            slope = ((y + y.roll(1, 0)) * pairs).sum(0) / (2 * count)
            losses.append((spread + 1e-20).log() / 2 + slope)
        evidence = count.clamp_max(MOST_EVIDENCE)
        chances = (-evidence * torch.stack(losses) - (powers[:, None] + 2)).softmax(0)
        power = powers @ chances
        fade = (_jumpiness(above, pairs, 10**power / span) / JUMPY - 1).clamp(0, 1)
        bend = 10 ** power.lerp(powers[0], fade) / span
        y, count = (bend * above).log1p(), seen.sum(0).clamp_min(1)
        centre = y.sum(0) / count
        scale = (((y - centre).square() * seen).sum(0) / count).sqrt()
        return Bend(low, low + 2 * span, bend, centre, scale.where(scale > 1e-9, bend))

    def forward(self, z: Tensor) -> Tensor:
        above = self.bend * (z - self.low)
        inside = above.clamp_min(0).minimum(self._top)
        return (inside.log1p() + (above - inside) / (1 + inside) - self.centre) / self.scale

    def inverse(self, y: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The z that y stands for, and its variance: from the width of y ± one deviation."""
        deviation = variance.sqrt()
        width = self._inverse(y.detach() + deviation) - self._inverse(y.detach() - deviation)
        return self._inverse(y), width.square() / 4

    def _inverse(self, y: Tensor) -> Tensor:
        log = y * self.scale + self.centre
        inside = log.clamp_min(0).minimum(self._top.log1p())
        return self.low + (inside.expm1() + (log - inside) * inside.exp()) / self.bend

    @property
    def _top(self) -> Tensor:
        return self.bend * (self.high - self.low)


def _jumpiness(above: Tensor, pairs: Tensor, bend: Tensor) -> Tensor:
    """How far the bend moves the midpoint of successive values, relative to their half-distance.

    It is large where a column leaps between its floor and great heights. The likelihood favours a
    logarithm there too, but fills across a leap would hug the floor, and miss by far.
    """
    y, before = (bend * above).log1p(), above.roll(1, 0)
    moved = ((y + y.roll(1, 0)) / 2).expm1() / bend - (above + before) / 2
    return (moved.square() * pairs).sum(0) / (
        ((above - before).square() * pairs).sum(0) / 4 + 1e-12
    )
