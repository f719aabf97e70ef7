"""Fitting, from top to bottom: encode, fit the estimators, blend them on hidden cells, refit."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.batch import Batch, Keys, Limits
from .._core.encodings.codes import find_codes
from .._core.marginals import Marginals
from .._core.rules.rules import Rules
from .._core.runner import Runner
from .._core.stage import Stage
from .._core.timeline import sort_by, spaced
from .._core.training import Training
from .._estimators.neighbors.fitting import with_validated_guesses
from .._options import Options
from . import inspection
from .chained import Lesson
from .constraints import where_empty_rows_stay, with_far_readings, with_final_bounds, with_rules
from .encoding import plain_training
from .findings import Finding
from .match_choice import with_matches
from .methods import Method, methods
from .model import Model, Summary
from .predict import fill
from .selection import Trial, select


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
) -> tuple[Model, Iterator[Finding], Lesson | None]:
    """A model of the batch's rows, its findings, and its draws' lesson. Both are worked out later.

    A model that is not `lasting` serves one fill, and learns nothing that only more would need.
    `numbers` are the rows' own in the user's table, which has `n_rows`, if they are a sample.
    """
    batch = batch._replace(keys=batch.keys and spaced(batch.keys)).to(device := batch.x.device)
    numbers = torch.arange(len(batch.x), device=device) if numbers is None else numbers.to(device)
    if (order := _in_time(batch.keys)) is not None:  # so that no tie goes by the rows' order
        batch, numbers = batch.take(order), numbers[order]
        limits = limits and limits._replace(cells=batch.limits)
    given, stages, fits = batch.x, list[Stage](), list[inspection.Fit]()
    codes = find_codes(given, categorical)
    for method in methods(options, limits):
        if stages:
            batch = batch._replace(x=fill(batch, Runner(stages[-1], options, backend)))
        training = plain_training(
            batch, numbers, categorical, codes, limits, options, backend,
            published=method.published, in_runs=method.blended, lasting=lasting,
        )  # fmt: skip
        training = training.replace(fit_another=partial(_stage_of, options, backend, lasting))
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
    findings = inspection.inspect(given, codes, fits, batch.leaves_skips(options.skips))
    return model, findings, Lesson.of(fits[-1]) if lasting else None


def _in_time(keys: Keys | None) -> Tensor | None:
    """The order of the rows by stamp and unit; None if they are in it, or have no stamps."""
    if keys is None or keys.stamp is None or keys.clock.kind == "order":
        return None
    order = sort_by(keys.stamp, keys.unit)
    return None if (order.diff() > 0).all() else order


def _stage_of(options: Options, backend: Backend, lasting: bool, batch: Batch) -> Stage:
    """Of a table of numbers that an estimator has made, and so without the options on columns."""
    names = "time", "causal", "method", "n_neighbors", "keep_rows", "memory_limit"
    plain = Options(**{name: getattr(options, name) for name in names})
    return fit(batch, (), None, plain, backend, lasting=lasting)[0].stages[0]


def fit_stage(method: Method, training: Training) -> inspection.Fit:
    stage = Stage(
        training.encoding, Marginals.fit(training), (), None, Rules(training.encoding.bounds)
    )
    if method.blended:
        stage, validation = select(method.estimators, Trial(stage, training)).finished()
    else:
        kind = next(kind for kind in method.estimators if kind.applies(training))
        stage, validation = stage.adding(kind.fit(training, stage)), None
    if not method.published:
        stage = with_matches(stage, validation, training)
        stage = with_validated_guesses(stage, validation, training) if validation else stage
    for estimator in stage.estimators:
        stage = stage.swapping(estimator.refit(training, stage))
    stage = with_final_bounds(stage, validation, training, method)
    stage = with_far_readings(stage, training, method)
    return inspection.Fit(with_rules(stage, validation, training, method), training, validation)
