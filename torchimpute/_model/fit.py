"""Fitting, from top to bottom: encode, fit the estimators, blend them on hidden cells, refit."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.batch import Batch, Limits
from .._core.blend import Blend
from .._core.encodings.codes import find_codes
from .._core.marginals import Marginals
from .._core.rules.rules import Rules
from .._core.runner import Runner
from .._core.stage import Stage
from .._core.training import Training
from .._core.validation import Validation
from .._options import Options
from . import inspection
from .constraints import where_empty_rows_stay, with_far_readings, with_final_bounds, with_rules
from .encoding import plain_training
from .findings import Finding
from .methods import Method, methods
from .model import Model, Summary
from .predict import fill


def fit(
    batch: Batch,
    categorical: Sequence[int],
    limits: Limits | None,
    options: Options,
    backend: Backend,
    *,
    lasting: bool = True,
    numbers: Tensor | None = None,
    n_rows: int | None = None,
) -> tuple[Model, Iterator[Finding]]:
    """A model of the batch's rows, and its findings, which are worked out when they are read.

    A model that is not `lasting` serves one fill, and learns nothing that only more would need.
    `numbers` are the rows' own in the user's table, which has `n_rows`, if they are a sample.
    """
    batch = batch.to(device := batch.x.device)
    numbers = torch.arange(len(batch.x), device=device) if numbers is None else numbers.to(device)
    given, stages, fits = batch.x, list[Stage](), list[inspection.Fit]()
    codes = find_codes(given, categorical)
    for method in methods(options, limits):
        if stages:
            batch = batch._replace(x=fill(batch, Runner(stages[-1], options, backend)))
        training = plain_training(
            batch, numbers, categorical, codes, limits, options, backend,
            published=method.published, in_runs=method.blended, lasting=lasting,
        )  # fmt: skip
        for change in method.encoding:
            training = change(training)
        fits.append(fit_stage(method, training))
        stages.append(fits[-1].stage)
    summary = Summary.of(training.x, training.encoding) if lasting else None
    outlying = inspection.outlying(given, fits[0].training)
    model = Model(
        tuple(stages), summary, batch.keys.clock if batch.keys else None, n_rows, outlying
    )
    model = model.replace(leaves_empty_rows=where_empty_rows_stay(given, batch.keys, limits))
    return model, inspection.inspect(given, codes, fits)


def fit_stage(method: Method, training: Training) -> inspection.Fit:
    stage = Stage(
        training.encoding, Marginals.fit(training), (), None, Rules(training.encoding.bounds)
    )
    for kind in method.estimators:
        if (method.blended or not stage.estimators) and kind.applies(training):
            stage = stage.adding(kind.fit(training, stage))
    validation = None
    if method.blended:
        stage, validation = _blended(stage, training)
    for estimator in stage.estimators:
        stage = stage.swapping(estimator.refit(training, stage))
    stage = with_final_bounds(stage, validation, training, method)
    stage = with_far_readings(stage, training, method)
    return inspection.Fit(with_rules(stage, training, method), training, validation)


def _blended(stage: Stage, training: Training) -> tuple[Stage, Validation | None]:
    """The stage with the blend and the calibration that its hidden cells call for."""
    # The mean of a log needs its variance.
    calibrated = training.lasting or stage.encoding.log is not None
    if sum(each.n_estimates for each in stage.estimators) == 1 and not calibrated:
        return stage.replace(blend=Blend(torch.ones_like(stage.encoding.scale)[None, None])), None
    holdout = training.holdout if stage.contextual else training.sample  # a gap needs its run
    batch = training.batch.take(holdout.rows)._replace(x=holdout.shown)
    holdout = training.encoded(holdout)
    runner = Runner(stage, training.options, training.backend)
    validation = Validation.of(runner, batch, holdout, holdout.hidden)
    blend = validation.blend(stage)
    blend = validation.calibrated(blend, stage, training) if calibrated else blend
    return stage.replace(blend=blend), validation
