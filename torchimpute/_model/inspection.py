"""Look over a table for what its owner should know before trusting its fills."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.batch import Keys
from .._core.columnwise import any_in_row, count_known, count_true, positions, totals_by
from .._core.constants import BLOCK_CELLS, FEWEST_CELLS, SURPRISE, TINY, WIDEST_COVARIANCE
from .._core.rules.skips import Skips
from .._core.stage import Stage
from .._core.timeline import Timeline, spaced
from .._core.training import Training
from .._core.validation import Validation
from .._estimators.censored.recognition import looks_censored
from .._estimators.neighbors.fitting import complete_rows
from . import findings
from .findings import Finding

CLEAR_SHARE = 0.05  # of a column's variance, beyond chance, that another must explain


class Fit(NamedTuple):
    """A stage, and what it was learnt from."""

    stage: Stage
    training: Training
    validation: Validation | None


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def inspect(
    x: Tensor, codes: dict[int, list[float]], fits: Sequence[Fit], leaves_skips: bool
) -> Iterator[Finding]:
    """x is the table as it was given, with its outliers."""
    yield from _of_columns(x, codes, fits[0].training)
    stage, training, validation = fits[-1]
    encoding, method = training.encoding, training.options.method
    skips = stage.rules.skips if leaves_skips else None
    if stage.blend and not stage.contextual and (apart := stage.marginals.apart) is not None:
        apart = apart[encoding.first][:, encoding.first]
        if skips:  # what is left needs no fill
            apart[skips.signs] &= ~(skips.skipped & skips.levels.isnan()[:, None])
        if len(pairs := (apart | apart.T).triu().nonzero()):
            yield findings.ColumnsApart(len(pairs), tuple(pairs[0].tolist()))
    if stage.reference and method != "auto":
        if (count := int(complete_rows(training).sum())) < stage.reference.k:
            yield findings.FewCompleteRows(count, method)
    elif validation:
        if training.limits is None:
            yield from _censoring(training)
        if not stage.contextual:
            gaps = training.x.isnan()
            gaps = gaps & ~skips.at_all(training.x) if skips else gaps
            yield from _unpredictable(stage, validation, training, gaps)


def outlying(x: Tensor, training: Training) -> tuple[int, ...]:
    """The columns in which x has cells that the training has set aside."""
    return () if training.x is x else tuple(positions((training.x.isnan() ^ x.isnan()).any(0)))


def skipped(skips: Skips | None, left: Tensor) -> Iterator[findings.Skipped]:
    """`left` is True at the gaps that do not apply."""
    if skips and (columns := positions(left.any(0))):
        signs = skips.signs[skips.skipped[:, columns].any(1)].unique().tolist()
        yield findings.Skipped(columns, signs)


def empty_rows(x: Tensor) -> Iterator[Finding]:
    if count := len(x) - int(any_in_row(~x.isnan()).sum()):
        yield findings.EmptyRows(count)


def useless_keys(keys: Keys | None) -> Iterator[Finding]:
    """The first reason, if any, why the keys cannot inform most of the rows."""
    if keys is None or len(keys.unit) < 2 * FEWEST_CELLS:
        return
    _, unit, sizes = keys.unit.unique(return_inverse=True, return_counts=True)
    alone = sizes[unit] == 1
    causes = {"unnamed": alone & ~keys.named & keys.named.any(), "single": alone & keys.named}
    # Blank text is a name like any other, which then has nearly all the rows.
    if len(sizes) > 2 and int((sizes > 1).sum()) == 1:
        causes["unnamed"] = causes["unnamed"] | ~alone
    if keys.stamp is not None:
        point = Timeline.of(spaced(keys), 1.0).point
        causes |= {"undated": keys.stamp.isnan(), "shared": point.bincount()[point] > 2}
    for cause, rows in causes.items():
        if 2 * (count := int(rows.sum())) > len(rows):
            yield findings.UselessKey(cause, count)
            return


def _of_columns(x: Tensor, codes: dict[int, list[float]], training: Training) -> Iterator[Finding]:
    counts = count_known(x)
    if empty := positions(counts == 0):
        yield findings.EmptyColumns(empty)
    scarce = (counts > 0) & (counts < FEWEST_CELLS) & (4 * counts < len(x))
    if training.limits:  # there the gaps tell something too
        scarce &= training.limits.side.to(x.device) == 0
    if columns := positions(scarce):
        yield findings.ScarceColumns(dict(zip(columns, counts[columns].tolist(), strict=True)))
    if outliers := [column for column in outlying(x, training) if column not in codes]:
        yield findings.Outliers(outliers)
    if codes:
        yield findings.Codes(codes)


def _censoring(training: Training) -> Iterator[Finding]:
    """Whether the gaps look like values beyond a limit."""
    encoding = training.encoding
    numeric = encoding.numbers & (encoding.scale[encoding.first] > 0)
    if not training.known.all() and (side := looks_censored(training.sample.truth[:, numeric])):
        yield findings.LooksCensored("below" if side > 0 else "above")


def _unpredictable(
    stage: Stage, validation: Validation, training: Training, lost: Tensor
) -> Iterator[Finding]:
    """The columns with `lost` cells whose hidden cells' fills did not clearly beat the mean."""
    assert stage.blend is not None
    encoding, holdout = training.encoding, validation.holdout

    def errors(z: Tensor) -> Tensor:
        squares = (z - holdout.truth).square() * holdout.hidden
        return totals_by(encoding.source, squares.T, len(encoding.first)).T

    plain, counts = errors(stage.marginals.mean), holdout.hidden[:, encoding.first].sum(0)
    gains = plain - errors(stage.blend.mean(validation.found))
    gain, gaps = gains.sum(0), count_true(lost)
    std = (gains.square().sum(0) - gain.square() / counts.clamp_min(1)).clamp_min(0).sqrt()
    least = (2.5 * holdout.copies**0.5 * std).clamp(0.02 * plain.sum(0), 0.25 * plain.sum(0))
    weak = (gain < least) & (counts >= FEWEST_CELLS) & (gaps > 0)
    if weak.any() and (columns := positions(weak & ~_correlated(training, weak))):
        yield findings.Unpredictable(columns, int(gaps[columns].sum()))


def _correlated(training: Training, asked: Tensor) -> Tensor:
    """True for the `asked` columns that clearly go with one which most of their gaps' rows have.

    A few hidden cells can miss by chance what all the known ones show.
    """
    source = training.encoding.source
    z, known = training.known_rows(training.first_rows(BLOCK_CELLS // len(source) + 1))
    own, seen = asked[source].nonzero()[:WIDEST_COVARIANCE, 0], known.double()
    z = (z - training.moments.mean) * seen
    pairs, sizes = (
        seen[:, own].T @ seen,
        z[:, own].T.square() @ seen * (seen[:, own].T @ z.square()),
    )
    explained = (z[:, own].T @ z).square() / sizes.clamp_min(TINY)
    at_hand = (1 - seen[:, own]).T @ seen > (1 - seen[:, own]).sum(0)[:, None] / 2
    clear = (explained > CLEAR_SHARE + SURPRISE / pairs) & at_hand
    return torch.zeros_like(asked).index_fill(0, source[own[clear.any(1)]], True)
