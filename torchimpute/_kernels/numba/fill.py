"""A whole stage in one kernel, where it is a mixture over columns of numbers.

It encodes a row, estimates, blends and decodes, as `Stage.predict` and `Stage.fill` do. So a small
batch pays for one call and not a hundred, and a long table needs no memory besides its result.
"""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..._core.encodings.log_transform import LogTransform
from ..._core.stage import Stage
from ..._estimators.column_mean import ColumnMean
from ..._estimators.mixture.components import Components
from ..._estimators.mixture.estimator import Mixture
from ..._runtime.progress import advance
from . import mixture
from .launch import inlined, kernel, launch

FARTHEST, LARGEST = 1e12, 1e300  # as in the encoding; a kernel takes no constant from there
BLOCK = 2**16  # rows between two reports of progress

# What is known of each column, in the order of the table that `_pack` makes.
(
    LOW, HIGH, LOW_CODE, HIGH_CODE, OFFSET, SCALE, LEAST_FILL, MOST_FILL, MEAN, VARIANCE, LOW_END,
    HIGH_END, PLAIN_MEAN, SHIFT, UNIT, MEAN_SHARE, GAIN, FLOOR, CEILING, LEAST, WEIGHTS,
) = range(21)  # fmt: skip


class Packed(NamedTuple):
    model: tuple[Any, ...]
    columns: ndarray  # (columns, facts)
    knee: float  # 0 without a log transform
    widest: float
    work: int


_stages: "WeakKeyDictionary[Stage, dict[torch.dtype, Packed | None]]" = WeakKeyDictionary()


def fill(stage: Stage, x: Tensor) -> Tensor | None:
    """`predict.fill`, or None where this kernel does not cover the stage or the tensor."""
    if type(x) is not Tensor or not x.is_cpu:
        return None
    by_dtype = _stages.get(stage) or _stages.setdefault(stage, {})
    if x.dtype not in by_dtype:
        by_dtype[x.dtype] = _pack(stage, x.dtype) if _covers(stage, x.dtype) else None
    if (packed := by_dtype[x.dtype]) is None:
        return None
    out = x.clone(memory_format=torch.contiguous_format)
    cells = out.numpy(force=True)

    def task(rows: ndarray) -> None:
        exact = rows.astype(np.float64)
        _fill(packed.model, packed.columns, packed.knee, packed.widest, exact)
        rows[:] = exact

    for start in range(0, len(cells), BLOCK):
        block = cells[start : start + BLOCK]
        launch(lambda rows, block=block: task(block[rows]), len(block), packed.work)  # type: ignore[misc]
        advance(len(block))
    return out


def warm_up(components: Components) -> None:
    width = len(components.centre)
    _fill(mixture.packed(components), np.zeros((width, WEIGHTS + 2)), 0.0, 0.0, np.ones((1, width)))


def _covers(stage: Stage, dtype: torch.dtype) -> bool:
    encoding, rules = stage.encoding, stage.rules
    return (
        dtype in (torch.float32, torch.float64)
        and type(stage) is Stage
        and [type(each) for each in stage.estimators] == [Mixture, ColumnMean]
        and bool(encoding.numbers.all())
        and (encoding.log is None or type(encoding.log) is LogTransform)
        and stage.marginals.apart is None
        and not (rules.snap or rules.reach is not None or rules.side is not None)
    )


def _pack(stage: Stage, dtype: torch.dtype) -> Packed:
    encoding, marginals, blend = stage.encoding, stage.marginals, stage.blend
    (own, plain), log = stage.estimators, encoding.log
    assert isinstance(own, Mixture) and isinstance(plain, ColumnMean) and blend is not None
    table = encoding.scale.new_zeros(WEIGHTS + blend.weights.shape[1], len(encoding.scale))
    table[LOW : HIGH + 1] = encoding.outlier_bounds.to(dtype)
    table[LOW_CODE : HIGH_CODE + 1] = (
        torch.nan if encoding.codes is None else encoding.codes.to(dtype)
    )
    table[OFFSET], table[SCALE], largest = encoding.offset, encoding.scale, torch.finfo(dtype).max
    table[LEAST_FILL : MOST_FILL + 1] = encoding.bounds.clamp(-largest, largest)
    table[MEAN], table[VARIANCE], table[PLAIN_MEAN] = marginals.mean, marginals.variance, plain.mean
    table[LOW_END : HIGH_END + 1], table[WEIGHTS:] = marginals.ends, blend.weights[0]
    if log:
        table[SHIFT : MEAN_SHARE + 1, log.columns] = torch.stack(
            [log.shift, log.unit, log.mean_share]
        )
    table[GAIN] = 1.0
    if fitted := blend.calibration:
        table[GAIN : LEAST + 1] = torch.stack(
            [fitted.gain[0], fitted.floor[0], fitted.ceiling, fitted.least]
        )
    return Packed(
        mixture.packed(own.components), table.T.contiguous().numpy(), float(log.knee if log else 0),
        float(log.widest if log else 0), mixture.row_work(own.components),
    )  # fmt: skip


@kernel
def _fill(fields: Any, columns: ndarray, knee: float, widest: float, x: ndarray) -> None:
    model, width, count = mixture.Tables(*fields), len(columns), columns.shape[1] - WEIGHTS
    row, z, observed = mixture.working_memory(model), np.empty(width), np.empty(width, np.bool_)
    found = np.zeros((count, width))  # the mixture's estimates, and then their variance
    for cells in x:
        gaps, evidence, logged = 0, 0, False
        for j in range(width):
            value, own = cells[j], columns[j]
            usable = (own[LOW] <= value) & (value <= own[HIGH]) & (own[SCALE] > 0)
            usable &= (value != own[LOW_CODE]) & (value != own[HIGH_CODE])
            z[j], observed[j] = (
                _encode(value if usable else 0.0, own, knee) * usable,
                usable | (own[SCALE] == 0),
            )
            gaps, evidence = gaps + math.isnan(value), evidence + usable
            logged |= math.isnan(value) & (own[UNIT] > 0)
        if not gaps:
            continue
        mixture.summarize(model, row, mixture.condition(model, row, z, observed), logged, found)
        for j in range(width):
            if math.isnan(cells[j]):
                cells[j] = _answer(found, j, columns[j], evidence > 0, widest)


@inlined
def _encode(value: float, own: ndarray, knee: float) -> float:
    if own[UNIT] > 0 and math.isfinite(value):
        over = min(max((value - own[SHIFT]) / (knee * own[UNIT]) - 1, -LARGEST), LARGEST)
        value = math.copysign(math.log1p(abs(over)), over) + math.log(knee)
    return min(max((value - own[OFFSET]) / (own[SCALE] + (own[SCALE] == 0)), -FARTHEST), FARTHEST)


@inlined
def _answer(found: ndarray, j: int, own: ndarray, founded: bool, widest: float) -> float:
    """The blend of column j's estimates, in the user's unit. `own` is its row of `_pack`."""
    mean = squares = 0.0
    for e in range(len(found)):
        estimate = found[e, j] if e < len(found) - 1 else own[PLAIN_MEAN]
        estimate = min(max(estimate if founded else own[MEAN], own[LOW_END]), own[HIGH_END])
        mean, squares = mean + own[WEIGHTS + e] * estimate, squares + own[WEIGHTS + e] * estimate**2
    value = mean * own[SCALE] + own[OFFSET]
    if own[UNIT] > 0:
        cut = max(own[LOW_END] - found[-2, j], found[-2, j] - own[HIGH_END], 0)
        raw = found[-1, j] + cut**2 + squares - mean**2
        variance = own[GAIN] * raw + own[FLOOR] + max(1 - own[GAIN], 0) * max(raw - own[CEILING], 0)
        variance = min(max(variance if founded else own[VARIANCE], own[LEAST]), FARTHEST)
        value += own[MEAN_SHARE] * min(variance * min(own[SCALE], FARTHEST) ** 2, widest) / 2
        value = min(own[SHIFT] + own[UNIT] * math.exp(min(max(value, -500), 500)), LARGEST)
    return min(max(value, own[LEAST_FILL]), own[MOST_FILL])
