"""Choose the columns that go on a log scale.

Skewed columns are candidates. A Gaussian is fitted to a sample twice, with them as they are and
with them logged, and a column is logged if its cells are then predicted better from the rest of
their rows. So a skewed column that is a sum of others stays linear.
"""

import math

import torch
from torch import Tensor

from ..backend import Backend
from ..columnwise import sort_columns
from ..constants import LEAST_VARIANCE
from ..linalg.gaussian import EM, Shrinkage, Sites
from .log_transform import LogTransform

# Skew is (99th percentile − median) / (median − 1st percentile).
LEAST_SKEW = 2.0  # of a candidate
STRONG_SKEW = 4.0  # some column must have this much, or no candidate is tried
FEWEST_VALUES = 8
SKEW_ROWS = 1024
TRIED_ROWS = 100  # of values in each column, or a quarter of the sample, if that is more
TRIED_COLUMNS = 64
ROWS_PER_COLUMN = 4
SHRINKAGES = (0.05, 0.005, 0.001)  # one for each step of EM
POOLED_CELLS = 100  # the weight of all the candidates' gain beside one column's own
DECADES = (2.5, 4.0)  # between these spans of a column, the raw error's weight falls to 0
LEAST_GAIN = 0.06  # in the log of the error; local regression makes up a smaller gain by itself


def choose_logs(
    sample: Tensor, least: Tensor, numeric: Tensor, censored: Tensor, backend: Backend
) -> LogTransform | None:
    """Choose from `sample`, (rows, columns) with NaN at gaps, of which only the first rows count.

    `least` (columns,) is the whole table's minimum. Only `numeric` columns may be logged. One
    that is `censored` and positive takes plain logs, since its gaps lie between 0 and its values.
    """
    plain = numeric & censored & (least > 0) & least.isfinite()
    sample = sample[:SKEW_ROWS].double()
    skew, unit = _shape(sample, least)
    skew = skew.where(numeric & ~censored, 0.0)
    unit, chosen = unit.where(~plain, least), plain
    if (skew > STRONG_SKEW).any():
        tried = sample[: max(int(TRIED_ROWS / sample.isfinite().double().mean()), len(sample) // 4)]
        chosen = plain | _gains(tried, least, unit, skew > LEAST_SKEW, plain, backend)
    columns = chosen.nonzero()[:, 0]
    found = LogTransform(
        columns, (least - unit)[columns], unit[columns], (~plain[columns]).double()
    )
    return found if len(columns) else None


def _shape(sample: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's skew, and how far under its minimum a shift makes the logs symmetric."""
    ordered, count = sort_columns(sample), (~sample.isnan()).sum(0)[:, None]
    last = (count - 1).clamp_min(0)
    places = torch.cat([last // 100, last // 2, last - last // 100], 1)
    low, middle, high = (ordered.gather(1, places) - least[:, None]).unbind(1)

    def reach(low: Tensor) -> Tensor:
        return (middle - low).square() / (high + low - 2 * middle) - low

    # Values that pile up at the minimum, as zeros do, must not end up far from all the others.
    ties = ((ordered == least[:, None]).sum(1) - 1).clamp_min(0) / count[:, 0]
    unit = torch.maximum(reach(low), reach(0 * low) / 2)
    unit = torch.maximum(unit, high / 4 * (2 * ties).clamp_max(1))
    usable = (count[:, 0] >= FEWEST_VALUES) & (unit > 0) & unit.isfinite()
    return ((high - middle) / (middle - low)).nan_to_num().where(usable, 0.0), unit


def _gains(
    sample: Tensor, least: Tensor, unit: Tensor, candidate: Tensor, plain: Tensor, backend: Backend
) -> Tensor:
    """True for the candidates whose error falls when they are logged.

    The error is judged on both scales alike, since each scale favours the model that works on it.
    Over many decades, though, the raw error is that of a few rows, and only the logs count.
    """
    tried = torch.arange(len(least), device=least.device)
    most = min(TRIED_COLUMNS, max(2, len(sample) // ROWS_PER_COLUMN))
    if len(tried) > most:  # the others follow the verdict on these
        tried = (~candidate).to(torch.uint8).argsort(stable=True)[:most]
    logged, seen = (candidate | plain)[tried], sample[:, tried].isfinite()
    x = (sample[:, tried] - least[tried]).where(seen, 0.0)
    x = x / unit[tried].where(logged, x.amax(0).clamp_min(1e-300))
    y = x.log1p().where(logged, x)
    linear = _left_out(y.where(plain[tried], x), seen, backend).clamp_min(0).minimum(x.amax(0))
    curved = _left_out(y, seen, backend).clamp_min(0).minimum(y.amax(0))
    errors = torch.stack([linear - x, linear.log1p() - y, curved.expm1() - x, curved - y])
    errors = ((errors.square() * seen).sum(1) + 1e-12).log() / 2
    raw = ((DECADES[1] - y.amax(0) / math.log(10)) / (DECADES[1] - DECADES[0])).clamp(0, 1) / 2
    own = torch.lerp(errors[1] - errors[3], errors[0] - errors[2], raw)
    counts = torch.zeros_like(least).index_copy(0, tried, seen.sum(0).double()) * candidate
    total = counts * torch.zeros_like(least).index_copy(0, tried, own).where(candidate, 0.0)
    pooled = total.sum() / counts.sum().clamp_min(1)
    return candidate & (pooled > LEAST_GAIN) & (total + POOLED_CELLS * pooled > 0)


def _left_out(x: Tensor, seen: Tensor, backend: Backend) -> Tensor:
    """Each seen cell's conditional mean given its row, under a Gaussian fitted without that row.

    With Q the inverse covariance of a row's seen cells, a = Q z and n rows, the residuals are
    a / (diag(Q) (1 − zᵀa / n) + a² / n), by Sherman and Morrison's formula.
    """
    (rows, width), count = x.shape, seen.sum(0).clamp_min(1)
    z = (x - (x * seen).sum(0) / count) * seen
    scale = (z.abs().sum(0) / count).clamp_min(1e-12)
    z = z / scale

    def shrink(shrinkage: float) -> Shrinkage:
        ridge = torch.full_like(scale, shrinkage + (width / rows) ** 4 + LEAST_VARIANCE).diag()
        return lambda covariance: covariance + ridge

    em = EM(z, seen, backend)
    model = em.maximize(z, (rows - count).double().diag() / 4, shrink(SHRINKAGES[0]))
    for shrinkage in SHRINKAGES[1:]:
        model, _ = em.step(model, shrink(shrinkage))
    mean, variance = em.cavities(model, Sites(torch.zeros_like(z), torch.zeros_like(z)))
    a = (z - mean) / variance * seen
    rest = 1 - (a * (z - model.mean)).sum(1, keepdim=True) / rows
    return x - scale * a / (rest / variance + a.square() / rows)
