"""How sure to be, as the hidden cells teach it."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .._core.encodings import Encoding
from .._core.linalg.ridge import TINY
from .._core.parts import Form, Part
from .._core.trial import NINETY, Trial

PRIOR_CELLS = 30  # the weight of all the columns' experience beside one column's own


@dataclass(frozen=True, eq=False)
class Calibration(Part):
    """variance = gain · raw variance + floor."""

    name = "calibration"

    gain: Annotated[Tensor, Form("features")]
    floor: Annotated[Tensor, Form("features")]

    @classmethod
    def identity(cls, like: Tensor) -> Self:
        return cls(torch.ones_like(like), torch.zeros_like(like))

    @classmethod
    def fit(cls, z: Tensor, raw: Tensor, trial: Trial, encoding: Encoding, whole: Tensor) -> Self:
        """Scale the variances so that ± 1.645 deviations cover 90% of the hidden cells.

        A category keeps its raw variance: its errors are too far from normal for a quantile.
        """
        judged = trial.hidden & encoding.level.isnan()
        raw = raw.where(judged, torch.nan)
        floor = 0.05 * raw.nanmedian(0).values.nan_to_num() + 1e-12 * whole
        ratios = (z - trial.truth).square() / (raw + floor + TINY)
        own, pooled = (
            (part.nanquantile(0.9, dim=0) / NINETY**2).nan_to_num(1.0).clamp(1e-4, 1e4).log()
            for part in (ratios, ratios.flatten())
        )
        counts = judged.sum(0)
        pooled = pooled * counts.sum() / (counts.sum() + 5)
        gain = ((counts * own + PRIOR_CELLS * pooled) / (counts + PRIOR_CELLS)).exp()
        gain = gain.where(encoding.level.isnan(), 1.0)
        return cls(gain, gain * floor)

    def __call__(self, raw: Tensor) -> Tensor:
        return self.gain * raw + self.floor
