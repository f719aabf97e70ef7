"""The two ways in which a model of format 2 fills along time that a new one does not."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._core.blend import N_STRATA, Blend, Estimates
from ..._core.calibration import by_stratum
from ..._core.estimator import NO_VALUE, Chunk, Prediction
from ..._core.parts import Form, Part
from ..._core.stage import Answer, Stage


@dataclass(frozen=True, eq=False)
class TwoBlends(Stage):
    """It blends the row-wise estimates first, and then their answer with the others."""

    name = "two_blends"

    weights: Annotated[Tensor, Form(N_STRATA, None, "features")]
    gain: Annotated[Tensor, Form(N_STRATA, "features")]

    def named_sizes(self) -> dict[str, int]:
        return super().named_sizes() | {
            "estimates": sum(each.n_estimates for each in self.row_wise)
        }

    def is_consistent(self) -> bool:
        count = 1 + sum(each.n_estimates for each in self.contextual)
        return self._first().is_consistent() and self.weights.shape[1] == count

    def predict(self, chunk: Chunk) -> Answer:
        first, (others, remoteness) = self._first().predict(chunk), self.recall(chunk)
        assert first.variance is not None and others[0].variance is not None
        assert self.blend is not None and self.blend.calibration is not None
        values = torch.cat([first.z[:, None], *(each.estimates for each in others)], 1)
        strata = 2 * remoteness + chunk.evidence.any(1, keepdim=True)
        unfounded = first.estimates.unfounded & (remoteness == NO_VALUE)
        found = Estimates(values, [Prediction(values)], unfounded, strata)
        blend = Blend(self.weights)
        z, weights = blend.mean(found), blend.weights_at(found)
        variance = others[0].variance.lerp(first.variance.clamp_max(1e6), weights[:, 0])
        variance = by_stratum(self.gain, strata) * (variance + blend.raw_variance(found, z) + 1e-12)
        found = first.estimates._replace(unfounded=unfounded)
        return Answer(z, variance.maximum(self.blend.calibration.least), found)

    @property
    def needs_details(self) -> bool:
        return True

    def _first(self) -> Stage:
        return Stage(self.encoding, self.marginals, self.row_wise, self.blend, self.rules)


@dataclass(frozen=True, eq=False)
class StraightTailedLog(Part):
    """y = log(1 + rate · (z - low)) between `low` and `high`, and straight beyond them."""

    name = "straight_tailed_log"

    low: Annotated[Tensor, Form("varied")]
    high: Annotated[Tensor, Form("varied")]
    rate: Annotated[Tensor, Form("varied")]

    @property
    def columns(self) -> Tensor:
        return torch.arange(len(self.low), device=self.low.device)

    def forward(self, z: Tensor) -> Tensor:
        above = self.rate * (z - self.low)
        inside = above.clamp_min(0).minimum(self.rate * (self.high - self.low))
        return inside.log1p() + (above - inside) / (1 + inside)

    def backward(self, y: Tensor) -> Tensor:
        inside = y.clamp_min(0).minimum((self.rate * (self.high - self.low)).log1p())
        return self.low + (inside.expm1() + (y - inside) * inside.exp()) / self.rate
