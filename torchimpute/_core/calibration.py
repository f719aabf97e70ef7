"""How sure to be: as the hidden cells teach it, and less so where they can teach nothing."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from .columnwise import count_known, quantiles
from .constants import NINETY, PRIOR_CELLS, TINY
from .holdout.holdout import Holdout
from .parts import Form, Part
from .training import Training

FAMILIAR = 0.95  # the share of the holdout's distances and variances that count as tested
EASY = 60  # hidden cells; with about so few, the variances grow by a sixth
APART = 10  # times the typical variance, from which a cell is of a harder kind
SHORT = 6  # the strata before this one are those of gaps in runs of up to five steps
FEW, ENOUGH = 8, 20  # values in a column: up to FEW, nothing is known of it but their scatter


@dataclass(frozen=True, eq=False)
class Calibration(Part):
    """variance = gain · raw + floor + remote · (distance - reach)₊², and at least `least`.

    `distance` is to the row's nearest donor. The holdout has tested nothing past `reach`, where a
    value may change as fast as the row's features do. Nor has it tested raw variances above
    `ceiling`, so the gain does not shrink that part of them.
    """

    name = "calibration"

    gain: Annotated[Tensor, Form("strata", "features")]
    floor: Annotated[Tensor, Form("strata", "features")]
    remote: Annotated[Tensor, Form("strata", "features")]
    ceiling: Annotated[Tensor, Form("features", finite=False)]
    least: Annotated[Tensor, Form("features", finite=False)]
    reach: float | None

    @classmethod
    def fit(
        cls,
        mean: Tensor,
        raw: Tensor,
        strata: Tensor | None,
        distances: Tensor,
        row_share: Tensor,
        holdout: Holdout,
        training: Training,
    ) -> Self:
        """Scale the variances so that ± 1.645 deviations cover 90% of the hidden cells.

        `row_share` (strata, features) is the weight of the estimates that come from a gap's row.
        A category keeps its raw variance: its errors are too far from normal for a quantile.
        """
        numeric, whole = training.encoding.continuous, training.moments.variance
        judged = holdout.hidden & numeric
        raw, squares = raw.where(judged, torch.nan), (mean - holdout.truth).square()
        typical = quantiles(raw.maximum(squares / 4), 0.5)[0].nan_to_num()
        # The more of the neighbours are copies, the less their scatter tells. Along time, a small
        # unit truly has little.
        share = min(0.05 * holdout.copies**2, 1) if strata is None else 1e-4
        floor = share * typical + 1e-12 * whole

        ratios, counts = squares / (raw + floor + TINY), judged.sum(0).double() / holdout.copies
        pooled = _log_gain(ratios.view(-1, 1)) * counts.sum() / (counts.sum() + 5)
        gain = ((counts * _log_gain(ratios) + PRIOR_CELLS * pooled) / (counts + PRIOR_CELLS)).exp()
        gain = gain * _stratum_gains(ratios / gain, strata, len(row_share))[:, None]
        if strata is not None:  # a column's short gaps may need another factor than its long ones
            for kind in slice(SHORT), slice(SHORT, None):
                own = (ratios / by_stratum(gain, strata)).where(
                    (strata < SHORT) == (kind.stop == SHORT), torch.nan
                )
                sizes = (~own.isnan()).sum(0).double()
                gain[kind] *= (_log_gain(own) * sizes / (sizes + PRIOR_CELLS)).exp()
        # The same cells chose the estimators and their weights, so a few of them look too easy.
        # Among more, that is offset by their rows having more gaps than the table's.
        gain = gain * (1 + (EASY / (counts.sum() + 1.5 * EASY)) ** 2)
        gain = gain.where(numeric, 1.0)

        ceiling = quantiles(raw, FAMILIAR)[0].nan_to_num()
        # Where most cells are all but settled, as by a total, their gain may not suit the others.
        hard, scaled = raw > APART * typical, by_stratum(gain, strata) * (raw + floor)
        # Errors of two modes are all inside an interval that is narrow for their variance.
        missed, over = ((hard & (squares > each**2 * scaled)).sum(0) for each in (NINETY, 1))
        too_sure = (missed > 0.15 * hard.sum(0)) | (over > 0.5 * hard.sum(0))
        ceiling = ceiling.minimum(APART * typical).where(too_sure, ceiling)
        reach = float(quantiles(distances[:, None], FAMILIAR).nan_to_num())
        return cls(gain, gain * floor, whole * row_share, ceiling, _least_variance(training), reach)

    def __call__(self, raw: Tensor, strata: Tensor | None, distance: Tensor | None) -> Tensor:
        gain, floor = by_stratum(self.gain, strata), by_stratum(self.floor, strata)
        variance = gain * raw + floor + (1 - gain).clamp_min(0) * (raw - self.ceiling).clamp_min(0)
        if self.reach is None or distance is None:
            return variance
        excess = (distance[:, None] - self.reach).clamp_min(0)
        return variance + excess.square() * by_stratum(self.remote, strata)


def by_stratum(table: Tensor, strata: Tensor | None) -> Tensor:
    """From (strata, features, ...), the entry of each cell's stratum; (rows, features, ...)."""
    if strata is None:
        return table[0]
    return table[strata.long(), torch.arange(strata.shape[1], device=strata.device)]


def _log_gain(ratios: Tensor) -> Tensor:
    """For each column of squared errors over variances, the log of the factor that they need."""
    return (quantiles(ratios, 0.9)[0] / NINETY**2).nan_to_num(1.0).clamp(1e-4, 1e4).log()


def _stratum_gains(ratios: Tensor, strata: Tensor | None, count: int) -> Tensor:
    """The further factor that each stratum needs, shrunk toward 1; (count,)."""
    if strata is None:
        return ratios.new_ones(count)
    judged = ~ratios.isnan()
    members = strata[judged][:, None] == torch.arange(count, device=strata.device)
    sizes = members.sum(0).double()
    own = _log_gain(ratios[judged][:, None].where(members, torch.nan))
    return (own * sizes / (sizes + PRIOR_CELLS)).exp()


def _least_variance(training: Training) -> Tensor:
    """For a column with a handful of values: that of Student's interval for one more.

    Where they are all the same they give no scale, and it is infinite.
    """
    encoding = training.encoding
    counts = count_known(training.x).double()[encoding.source]
    if counts.min() >= ENOUGH:
        return torch.zeros_like(counts)
    from scipy.special import stdtrit  # slow to import

    freedom = (counts - 1).clamp_min(1)
    student = torch.from_numpy(stdtrit(freedom.cpu().numpy(), 0.95)).to(counts) / NINETY
    variance = training.moments.variance * student.square() * (counts + 1) / freedom
    variance = variance * ((ENOUGH - counts) / (ENOUGH - FEW)).clamp(0, 1) * encoding.level.isnan()
    return variance.where((encoding.scale > 0) | (counts > FEW), torch.inf)
