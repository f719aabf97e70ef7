"""The scale of each feature along time: y = (log transform of z - centre) / scale."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..._core.columnwise import moments, quantiles
from ..._core.encodings.log_transform import LogTransform
from ..._core.parts import Form, Part
from ..._core.readings import Readings
from ..._core.timeline import Timeline
from .log_choice import logs_by_changes
from .spikes import find_spikes, spike_limits

# Between the classes of remoteness. A lone gap is at 0.5, the middle of n at (n + 1) / 4.
EDGES = (0.25, 0.7, 1.5, 4.0)


@dataclass(frozen=True, eq=False)
class Scales(Part):
    """Its tables are (points, features)."""

    name = "scales"

    # A reading this far from both its neighbours is no evidence.
    spike: Annotated[Tensor, Form("varied", finite=False)]
    # A little wider than the fitted range, which trends outgrow.
    bounds: Annotated[Tensor, Form(2, "varied")]
    log: LogTransform
    centre: Annotated[Tensor, Form("varied")]
    scale: Annotated[Tensor, Form("varied")]
    widest: float = 2.0  # deviation of the logs that a variance follows

    def is_consistent(self) -> bool:
        return self.log.columns.tolist() == list(range(len(self.scale)))

    @classmethod
    def fit(cls, x: Tensor, seen: Tensor, line: Timeline, causal: bool) -> tuple[Self, Tensor]:
        """Also `seen` without the spikes."""
        spike = spike_limits(x, seen, line)
        seen = seen & ~find_spikes(x, seen, line, spike, causal)
        log = logs_by_changes(x, seen, ~line.opens)
        centre, scale, _ = moments(log.forward(x).where(seen, torch.nan))
        low, lower, upper, high = quantiles(x.where(seen, torch.nan), 0, 0.02, 0.98, 1).nan_to_num()
        bounds = torch.stack([2 * low - lower, 2 * high - upper])  # a pile at an end stays
        return cls(spike, bounds, log, centre, scale.where(scale > 1e-9, 1 / log.unit)), seen

    def forward(self, x: Tensor) -> Tensor:
        return (self.log.forward(x) - self.centre) / self.scale

    def backward(self, y: Tensor) -> Tensor:
        return self.log.backward(y * self.scale + self.centre)

    def variance(self, y: Tensor, deviation: Tensor) -> Tensor:
        """In z, from the width of y ± one deviation."""
        y, deviation = y.detach(), deviation.minimum(self.widest / self.scale)
        width = self.backward(y + deviation) - self.backward(y - deviation)
        return width.clamp_max(1e100).square() / 4

    def restrain(self, mean: Tensor, straight: Tensor) -> Tensor:
        """Within the bounds, unless the line between the nearest readings lies outside them."""
        slack = 2 * (straight - straight.clamp(*self.bounds)).abs()
        return mean.clamp(self.bounds[0] - slack, self.bounds[1] + slack)


def remoteness(around: Readings, edges: tuple[float, ...] = EDGES) -> Tensor:
    """Each cell's class of distance to a reading, for the blend; (points, features)."""
    distance = around.distance.masked_fill(around.seen, 0).T.contiguous()
    return torch.bucketize(distance, distance.new_tensor(edges)).byte() + distance.isinf()
