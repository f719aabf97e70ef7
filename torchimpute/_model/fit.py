"""Fitting, from top to bottom: encode, fit the estimators, guess, validate on hidden cells."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._core import copy_masking
from .._core.backend import Backend
from .._core.columnwise import extremes, moments
from .._core.donors import Reference
from .._core.encodings import Encoding, fit_encoding
from .._core.estimators.contract import Training
from .._core.linalg.ridge import ROUNDING
from .._core.outliers import find_fences, mask_outliers, no_fences
from .._core.seeded import some_rows
from .._core.trial import trial_rows
from .._options import Options
from . import first_guesses, inspection, validation
from .blend import Blend
from .calibration import Calibration
from .findings import Finding
from .methods import METHODS, Method
from .model import Model

HIDDEN_SHARE = 0.1


def fit(
    x: Tensor,
    categorical: Sequence[int],
    options: Options,
    backend: Backend,
    *,
    std: bool,
    encoding: Encoding | None = None,
) -> tuple[Model, list[Finding]]:
    """Learn a model from x's rows. Without `std`, its variances are left uncalibrated.

    A model that is given the `encoding` of another answers in the same units.
    """
    method, rows = METHODS[options.method], some_rows(len(x), options.max_reference, x.device)
    x = x if len(rows) == len(x) else x[rows]
    encoding = encoding or _fit_encoding(x, categorical, method, options)
    training = _training(x, encoding, options, backend)
    reference = _reference(training, rows, method)
    noticed = inspection.inspect(x, training, reference.apart)

    # `blind` never learns from the trial's hidden cells, which would leak into the donors' guesses.
    estimators = tuple(kind.fit(training) for kind in method.estimators if kind.applies(training))
    blind = Model(
        training.encoding,
        reference,
        estimators,
        Blend.even(sum(estimator.n_estimates for estimator in estimators), training.z),
        Calibration.identity(training.mean),
    )
    whole = blind.replace(estimators=tuple(estimator.refit(training) for estimator in estimators))

    if method.published:
        whole, chosen = first_guesses.choose_complete_rows(whole, training, noticed)
        model = validation.calibrate_published(whole, chosen, training) if std else whole
    else:
        blind, whole = first_guesses.guess_every_gap(blind, whole, training)
        model = validation.refine(blind, whole, training, std, noticed)
    if model.reference.known is not None and model.reference.known.all():
        model = model.replace(reference=model.reference.replace(known=None))
    return model, noticed


def _fit_encoding(
    x: Tensor, categorical: Sequence[int], method: Method, options: Options
) -> Encoding:
    fences = no_fences(x) if method.published else find_fences(x, categorical)
    x = mask_outliers(x, fences)
    encoding = fit_encoding(x, categorical, options.standardize)
    bounds = _bounds(x, method, options)
    bounds[:, encoding.categorical] = no_fences(x)[:, :1]
    return encoding.replace(fences=fences, bounds=bounds)


def _training(x: Tensor, encoding: Encoding, options: Options, backend: Backend) -> Training:
    x = mask_outliers(x, encoding.fences)
    z, known = encoding.encode(x)
    mean, variance = torch.zeros_like(encoding.scale), torch.ones_like(encoding.scale)
    if len(encoding.categorical) or not options.standardize:
        mean, deviation, _ = moments(z.where(known, torch.nan))
        variance = deviation.square().where(deviation.square() > ROUNDING, 1.0)
    hide = partial(
        copy_masking.alike, share=HIDDEN_SHARE, most_rows=trial_rows(z.shape[1]), empty_rows=False
    )
    return Training(x, z, known, mean, variance, encoding, hide, options, backend)


def _bounds(x: Tensor, method: Method, options: Options) -> Tensor:
    """The range of each column's fills; (2, columns)."""
    if options.bounds == "observed" or (options.bounds == "auto" and not method.published):
        return extremes(x)
    bounds = no_fences(x)
    for side, bound in enumerate(options.bounds if isinstance(options.bounds, tuple) else ()):
        if isinstance(bound, tuple) and len(bound) != x.shape[1]:
            raise ValueError(
                f"bounds has {len(bound)} values on one side and the table has {x.shape[1]} "
                "columns; give one number, or one for each column"
            )
        if bound is not None:
            bounds[side] = bounds.new_tensor(bound)
    return bounds


def _reference(training: Training, rows: Tensor, method: Method) -> Reference:
    """Every row as a donor, with 0 at its gaps."""
    return Reference(
        donors=training.z,
        known=training.known,
        rows=rows,
        mean=training.mean,
        variance=training.variance,
        relevance=None,
        apart=inspection.never_together(training),
        n_neighbors=training.options.n_neighbors or method.n_neighbors,
        edge=not method.published,
    )
