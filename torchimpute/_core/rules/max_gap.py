"""The `max_gap` option: a longer run of gaps stays unfilled."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._options import Options, seconds_in
from ..batch import Keys
from ..parts import Part
from ..timeline import Timeline, usual_step


@dataclass(frozen=True, eq=False)
class MaxGap(Part):
    name = "max_gap"

    length: float
    in_steps: bool  # or else in seconds
    step: float  # the usual time between stamps
    causal: bool  # a run then counts only up to each cell

    @classmethod
    def of(cls, options: Options, keys: Keys) -> Self:
        length = options.max_gap
        if isinstance(length, int):
            return cls(length, True, usual_step(keys), options.causal)
        if keys.clock.kind != "dates":
            raise ValueError(
                f"max_gap={length!r} is a duration, and the time is not dates; give a count "
                "of steps, or convert the time to dates"
            )
        return cls(seconds_in(str(length)) or 0.0, False, usual_step(keys), options.causal)

    @property
    def reach(self) -> float:
        return (self.length * self.step if self.in_steps else self.length) + 2 * self.step

    def exceeded(self, x: Tensor, keys: Keys) -> Tensor:
        """True at the gaps that lie in a longer run."""
        line = Timeline.of(keys, self.step)
        lengths = (
            line.run_lengths(~part.isnan(), self.step, self.causal) for part in x.split(2, 1)
        )
        limit = self.length * (1 + 1e-9)
        return torch.cat([(steps if self.in_steps else time) > limit for steps, time in lengths], 1)
