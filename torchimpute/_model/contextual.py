"""What a model holds for `time` and `group`."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._core.parts import Form, Part
from .._core.temporal.clock import Clock, Keys
from .._core.temporal.constants import UnitConstants
from .._core.temporal.in_context import InContext
from .._core.temporal.strata import StratifiedBlend
from .._core.temporal.timeline import Context, Timeline


@dataclass(frozen=True, eq=False)
class Contextual(Part):
    name = "context"

    clock: Clock
    roll: Annotated[Tensor, Form("units", dtype=torch.long)]  # see `Keys.enrol`
    live: Annotated[Tensor, Form("live features", below="features")]  # those that are estimated
    bounds: Annotated[Tensor, Form(2, "columns", finite=False)]  # in place of the encoding's
    estimators: InContext
    blend: StratifiedBlend
    constants: UnitConstants | None
    max_steps: float | None  # a longer run of gaps stays unfilled
    max_seconds: float | None

    @property
    def step(self) -> float:
        return self.estimators.along.step if self.estimators.along else 1.0

    def context(self, keys: Keys) -> Context:
        if keys.clock.kind != self.clock.kind and not (
            keys.stamp is not None and keys.stamp.isnan().all()
        ):
            words = {"order": "the order of the rows", "dates": "dates", "numbers": "numbers"}
            raise ValueError(
                f"the time of x is {words[keys.clock.kind]}, and the imputer was fitted on "
                f"{words[self.clock.kind]}; give the time in the same way"
            )
        return keys.look_up(self.roll)

    def left_open(self, x: Tensor, context: Context) -> Tensor | None:
        """True at the gaps that lie in a run longer than `max_gap`."""
        if not self.estimators.along or (self.max_steps is None and self.max_seconds is None):
            return None
        line, causal = Timeline.of(context, self.step), self.estimators.along.causal
        limit, which = (self.max_seconds, 1) if self.max_steps is None else (self.max_steps, 0)
        lengths = (line.run_lengths(~part.isnan(), self.step, causal) for part in x.split(2, 1))
        return torch.cat([pair[which] > (limit or 0) * (1 + 1e-9) for pair in lengths], 1)
