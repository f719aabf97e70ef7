"""What version 0.2.0 stored, as the present parts. The numbers here were constants in its code."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import parts
from ..._core.blend import Blend
from ..._core.calibration import Calibration
from ..._core.donors import Reference
from ..._core.encodings.encoding import Encoding
from ..._core.encodings.outliers import unbounded
from ..._core.estimator import SAME_UNIT
from ..._core.linalg.factors import Factors
from ..._core.linalg.gaussian import Normal
from ..._core.marginals import Marginals
from ..._core.rules.max_gap import MaxGap
from ..._core.rules.rules import Rules
from ..._core.stage import Stage
from ..._estimators.feature_groups import widened
from ..._estimators.mixture.estimator import Mixture
from ..._estimators.mixture.fitting import alone
from ..._estimators.neighbors.estimator import Neighbors
from ..._estimators.temporal.scales import Scales
from ..model import Model, Summary
from .arithmetic import StraightTailedLog, TwoBlends

ROOTS = (
    "encoding",
    "reference",
    "estimators",
    "blend",
    "calibration",
    "context",
    "censoring",
    "validity",
)
RENAMED_PARTS = {
    "warp": "log",
    "grades": "ordinals",
    "full_normal": "normal",
    "low_rank": "factors",
}
RENAMED_FIELDS = {
    "encoding": {"fences": "outlier_bounds", "warp": "log", "grades": "ordinals"},
    "grades": {"steps": "ranks"},
    "links": {"witnesses": "examples"},
    "local_ridge": {"doubt": "prior_votes"},
    "column_regressions": {"gaussian": "factors", "noise": "residual_variance"},
    "unit_levels": {"reach": "span", "noise": "scatter"},
}


class Stored:
    """A part as it was stored: its name, and its fields. One that it lacks is None."""

    def __init__(self, kind: str, /, **fields: Any) -> None:
        self.kind, self.fields = kind, fields

    def __getattr__(self, name: str) -> Any:
        return self.fields.get(name)


def read(layout: Any, tensors: Mapping[str, Tensor]) -> Stored:
    return parts.assemble(layout, tensors, kinds=lambda kind: partial(Stored, kind))


def migrate(old: Stored, options: Mapping[str, Any]) -> Model:
    encoding = _same(old.encoding)
    parts.check(encoding)  # before it indexes anything on a GPU
    reference = _reference(old.reference, encoding)
    local, *others = old.estimators
    estimators = (*map(_row_wise, others), Neighbors(reference, _same(local)))
    weights = old.blend.weights.roll(-estimators[-1].n_estimates, 0)  # the neighbours came first
    mean, variance, own = old.reference.mean, old.reference.variance, old.calibration
    calibration = Calibration(
        own.gain[None], own.floor[None], variance[None], own.ceiling, own.least, own.reach
    )
    marginals = Marginals(mean, variance, encoding.ends(encoding.bounds), old.reference.apart)
    rules = _rules(old.validity, encoding, reference, options)
    stage = Stage(encoding, marginals, estimators, Blend(weights[None], calibration), rules)
    stages = [_in_context(stage, old.context) if old.context else stage]
    if old.censoring:
        stages.insert(0, _censoring(old.censoring))
    clock = _same(old.context.clock) if old.context else None
    unknown = tuple(range(len(encoding.first)))  # any column may have had outliers
    return Model(
        tuple(stages), Summary.of(reference.values, encoding), clock, old.reference.n_rows, unknown
    )


def _same(old: Any, name: str | None = None, **changed: Any) -> Any:
    """A part that has changed in its names at most. A `changed` field that is None is dropped."""
    if isinstance(old, tuple):
        return tuple(map(_same, old))
    if not isinstance(old, Stored):
        return old
    renamed = RENAMED_FIELDS.get(old.kind, {})
    fields = {
        renamed.get(key, key): _same(value)
        for key, value in old.fields.items()
        if key not in changed
    }
    if old.kind == "scores":
        fields |= {"slack": 0.004, "newton_steps": 6}
        del fields["informed"]
    fields |= {key: value for key, value in changed.items() if value is not None}
    return parts.PARTS[name or RENAMED_PARTS.get(old.kind, old.kind)](**fields)


def _reference(old: Stored, encoding: Encoding) -> Reference:
    values, donors, known = old.values, old.donors, old.known
    if values is None:  # format 1 has the rows only encoded, to about twelve digits
        values = encoding.decode(donors)
        digits = (11 - values.abs().amax(0).clamp_min(1e-280).log10().floor()).clamp(0, 22)
        values = ((values * 10**digits).round() / 10**digits).where(digits < 22, values)
        values = values.masked_fill(encoding.empty, torch.nan)
        values = values if known is None else values.where(known[:, encoding.first], torch.nan)
    reference = Reference(
        values,
        donors,
        known,
        old.rows,
        old.variance,
        old.relevance,
        old.n_neighbors,
        old.edge,
        old.even_share,
    )
    return reference.unpacked(encoding)


def _row_wise(old: Stored) -> Any:
    if old.kind == "gaussian":
        parts.check(normal := Normal(old.mean, old.precision))
        return Mixture(alone(normal, 1), old.shrinkage, torch.ones_like(old.mean))
    return _same(old.regressions, "column_neighbors") if old.regressions else _same(old)


def _rules(
    old: Stored | None, encoding: Encoding, reference: Reference, options: Mapping[str, Any]
) -> Rules:
    if old is None:
        return Rules(
            unbounded(encoding.bounds)
            if options.get("bounds", "auto") == "auto"
            else encoding.bounds
        )
    quantiles = reference.values.T.gather(1, old.support.pool).nan_to_num(torch.inf)
    support = _same(old.support, pool=None, quantiles=quantiles)
    return Rules(
        old.bounds, snap=True, support=support, links=_same(old.links), totals=_same(old.totals)
    )


def _in_context(stage: Stage, old: Stored) -> Stage:
    """Units were numbered by their place on a roll, and now have one more place for all others."""
    along, units, roll = old.estimators.along, old.estimators.units, pad(old.roll, (0, 1))
    estimators, rules = list(stage.estimators), stage.rules
    weights, gain = old.blend.weights.mT.clone(), old.blend.gain.clone()
    if along:
        warp = along.warp
        log: Any = StraightTailedLog(warp.low, warp.high, warp.bend)
        scales = Scales(along.spike, along.bounds, log, warp.centre, warp.scale, widest=1e100)
        estimators.append(
            _same(
                along, anchored=None, warp=None, spike=None, bounds=None, features=old.live,
                scales=scales, edges=old.estimators.edges,
            )
        )  # fmt: skip
    else:  # a gap in a known unit had the first stratum
        for table in weights, gain:
            table[2 * SAME_UNIT : 2 * SAME_UNIT + 2] = table[:2]
    if units:
        totals, counts = (pad(table, (0, 0, 0, 1)) for table in (units.totals, units.counts))
        estimators.append(_same(units, features=old.live, units=roll, totals=totals, counts=counts))
    if old.constants and len(old.constants.columns):
        values = pad(old.constants.values, (0, 0, 0, 1), value=torch.nan)
        rules = rules.replace(constants=_same(old.constants, units=roll, values=values))
    if along and (old.max_steps, old.max_seconds) != (None, None):
        length = old.max_seconds if old.max_steps is None else old.max_steps
        rules = rules.replace(
            max_gap=MaxGap(length, old.max_steps is not None, along.step, along.causal)
        )
    weights, gain = (
        widened(table, old.live, len(stage.encoding.source)) for table in (weights, gain)
    )
    encoding = stage.encoding.replace(bounds=old.bounds)
    return TwoBlends(
        encoding, stage.marginals, tuple(estimators), stage.blend, rules, weights, gain
    )


def _censoring(old: Stored) -> Stage:
    encoding, model = _same(old.encoding), old.estimator.model
    if model.kind == "factor_normal":
        loadings = torch.cat([model.mean[:, None], model.loadings], 1)
        model = Factors(loadings, torch.zeros_like(loadings), model.noise)
    marginals = Marginals(
        0 * encoding.scale, 0 * encoding.scale + 1, encoding.ends(encoding.bounds), None
    )
    estimator = _same(old.estimator, model=_same(model))
    return Stage(
        encoding, marginals, (estimator,), None, Rules(unbounded(encoding.bounds), old.side)
    )
