"""From a table to a `Training`: set outliers aside, choose the encoding, and hide some cells."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.batch import Batch, Limits
from .._core.columnwise import extremes
from .._core.encodings import outliers
from .._core.encodings.angles import Angle
from .._core.encodings.bounds import find_bounds
from .._core.encodings.encoding import fit_encoding
from .._core.encodings.log_choice import choose_logs
from .._core.encodings.outliers import mask_outliers, unbounded
from .._core.holdout import copy_masking, runs
from .._core.holdout.holdout import HIDDEN_SHARE, Holdout, sample_size
from .._core.holdout.ranks import Ranks
from .._core.networks import Networks
from .._core.training import Training
from .._options import Options, listed


def plain_training(
    batch: Batch,
    numbers: Tensor,
    categorical: Sequence[int],
    codes: Mapping[int, list[float]],
    limits: Limits | None,
    options: Options,
    backend: Backend,
    *,
    published: bool,
    in_runs: bool,
    lasting: bool,
) -> Training:
    """With each column standardized as it is. Cells are hidden `in_runs` if the rows have keys.

    `codes` are the values that look like marks for a gap, by column.
    """
    outlier_bounds = outliers.bounds_inside(codes, batch.x)
    x = mask_outliers(batch.x, outlier_bounds)
    if not published:
        outlier_bounds = outliers.tighter(
            outlier_bounds, outliers.find_outlier_bounds(x, categorical)
        )
        x = mask_outliers(x, outlier_bounds)
    angles = Angle.find(x, categorical, batch.keys) if in_runs and options.standardize else ()
    encoding = fit_encoding(x, categorical, options.standardize, listed(options.ordinal), angles)
    bounds = find_bounds(x, options, by_default=not published).where(encoding.numbers, unbounded(x))
    encoding = encoding.replace(outlier_bounds=outlier_bounds, bounds=bounds)

    networks = None
    if batch.keys is not None and in_runs:
        networks = Networks.fit(x[:, encoding.numbers], batch.keys, options.causal)
    ranks = cache(partial(Ranks.of, x))

    @cache
    def hide() -> Holdout:
        width = len(encoding.source)
        if batch.keys is not None and in_runs:
            return runs.runs(
                x, batch.keys, HIDDEN_SHARE, runs.sample_size(width), networks=networks
            )
        return copy_masking.alike(
            x, HIDDEN_SHARE, sample_size(width), empty_rows=False, ranks=ranks()
        )

    return Training(
        batch._replace(x=x), numbers, limits, encoding, hide, options, backend, lasting, batch.x,
        networks, ranks=ranks,
    )  # fmt: skip


def with_logs(training: Training) -> Training:
    """With those columns logged that are better predicted so from the rest of their rows.

    Rows alone cannot tell that of a series, so there the estimator along time chooses for itself.
    """
    x, plain, keys = training.x, training.encoding, training.batch.keys
    if not plain.standardized or (keys is not None and keys.stamp is not None):
        return training
    numeric, sample = plain.numbers & (plain.scale[plain.first] > 0), training.sample.truth
    log = choose_logs(sample, extremes(x)[0], numeric, torch.zeros_like(numeric), training.backend)
    return training.replace(encoding=plain.with_log(x, log)) if log else training


def with_scores(training: Training) -> Training:
    """With like levels of a column of many near one another. Hidden cells have no say in that."""
    encoding = training.encoding
    if not encoding.scored:
        return training
    scored = tuple(own.learn(training.x, training.z, training.shown) for own in encoding.scored)
    return training.replace(encoding=encoding.replace(scored=scored))
