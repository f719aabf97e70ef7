"""Choose the donors, guess at their gaps, and learn which features make a donor near."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from ..._core.batch import Batch
from ..._core.columnwise import any_in_row, positions
from ..._core.donors import Reference
from ..._core.estimator import Chunk, Estimator
from ..._core.runner import Runner
from ..._core.stage import Stage
from ..._core.training import Training
from ..._core.validation import Validation, first_guesses
from ..column_mean import ColumnMean
from ..columns.estimator import ColumnNeighbors
from ..gaussian import Gaussian
from .local_ridge import LocalRidge
from .neighborhood import LocalFit
from .published import LeastSquares, NeighborMean, Tikhonov

if TYPE_CHECKING:
    from .estimator import Neighbors

Kind = TypeVar("Kind", bound="Neighbors")

LOCAL_FITS: dict[str, type[LocalFit]] = {
    "auto": LocalRidge, "rlls": Tikhonov, "lls": LeastSquares, "knn": NeighborMean,
}  # fmt: skip
# The first of these that applies makes the donors' first guesses.
GUESSERS: list[type[Estimator]] = [ColumnNeighbors, Gaussian, ColumnMean]

VERY_WIDE, FEW_NEIGHBORS = 4096, 8  # past this many features, more neighbouring rows only cost time
ROUGH_NEIGHBORS = 24  # for the donors' first refresh, which gains next to nothing from more
ROUGH_ROWS = 1024  # for the relevance that it goes by
SMALL = 2**13  # rows; a larger table gains too little from a second refresh to pay for it
LEAST_RELEVANCE = 0.05


def fit(kind: Callable[[Reference, LocalFit], Kind], training: Training, stage: Stage) -> Kind:
    """The estimator without the hidden cells, which would leak into the donors' guesses.

    Until `refit`, its `rows` are places in the training table, and its `values` are unused.
    """
    local, z = LOCAL_FITS[training.options.method].fit(training), training.z
    published, rows = not isinstance(local, LocalRidge), torch.arange(len(z), device=z.device)
    usual = FEW_NEIGHBORS if z.shape[1] > VERY_WIDE and not published else local.n_neighbors
    reference = Reference(
        training.x, z, training.known, rows, stage.marginals.variance, None,
        n_neighbors=training.options.n_neighbors or usual, edge=not published,
        censored=tuple(positions(training.limits.side != 0)) if training.limits else (),
    )  # fmt: skip
    if published:
        return kind(_with_complete_rows(reference, training, stage), local)

    donors = first_guesses(_runner(stage, training), training.holdout.hide(training.x), z)
    estimator = kind(reference.replace(donors=donors, known=training.shown), local)
    if not training.is_narrow:  # the first guesses are as good, and relevance would be noise
        return estimator
    batch = Batch(training.sample.shown)
    batch = batch._replace(plan=_runner(stage, training).plan(batch.x))
    if not training.known.all():
        estimator = _refresh_roughly(estimator, batch, training, stage)
        if len(z) > SMALL:
            return estimator
    return _with_relevance(estimator, batch, training, stage)


def refit(estimator: Kind, training: Training, stage: Stage) -> Kind:
    """With the hidden cells restored. In a small table they were a good part of the evidence."""
    reference = estimator.reference
    rows = reference.rows if len(reference.rows) < len(training.x) else slice(None)
    z, known = training.z[rows], None if training.known[rows].all() else training.known[rows]
    estimator = estimator.with_reference(
        values=training.x[rows].to(torch.float64, memory_format=torch.contiguous_format, copy=True),
        donors=z if known is None else z.where(known, reference.donors),
        known=known,
        rows=training.numbers[rows],
    )
    if known is None or reference.relevance is None or len(z) > SMALL:
        return estimator
    runner = _runner(stage.swapping(estimator), training)
    return estimator.with_reference(donors=_refreshed(estimator, training.batch, known, runner))


def complete_rows(training: Training) -> Tensor:
    return ~any_in_row(training.x.isnan() & ~training.encoding.empty)


def _with_complete_rows(reference: Reference, training: Training, stage: Stage) -> Reference:
    """As published, the donors are the complete rows. With too few, all serve, pre-filled."""
    chosen = complete_rows(training)
    if chosen.sum() < reference.k:
        kind = next(kind for kind in GUESSERS if kind.applies(training))
        runner = _runner(stage.adding(kind.fit(training, stage).refit(training, stage)), training)
        reference = reference.replace(donors=first_guesses(runner, training.x, training.z))
        chosen = torch.ones_like(chosen)
    validated = training.lasting or training.batch.keys is not None  # or else no cell is hidden
    known = training.shown if validated else training.known
    if chosen.all():
        return reference.replace(known=known)
    others = reference.hash(training.x[~chosen]) if training.lasting else None
    return reference.replace(
        donors=training.z[chosen],
        rows=reference.rows[chosen],
        known=known[chosen],
        other_rows=others,
    )


def _refresh_roughly(estimator: Kind, batch: Batch, training: Training, stage: Stage) -> Kind:
    """Better guesses for the donors: the fills of the whole stage, with few neighbours.

    The sample's rows go first, since their hidden cells teach the blend that the others need.
    """
    usual, holdout = estimator.reference.n_neighbors, training.encoded(training.sample)
    rough = estimator.with_reference(n_neighbors=min(usual, ROUGH_NEIGHBORS))
    few = batch if len(batch.x) <= ROUGH_ROWS else Batch(batch.x[:ROUGH_ROWS])
    rough = _with_relevance(rough, few, training, stage)
    stage = stage.adding(rough)
    found = Validation.of(_runner(stage, training), batch, holdout, ~training.shown[holdout.rows])
    blend = found.blend(stage)
    others = Batch(training.holdout.hide(training.x).index_fill_(0, holdout.rows, 0.0))
    donors = _refreshed(
        rough, others, training.shown, _runner(stage.replace(blend=blend), training)
    )
    guessed = blend.mean(found.found).gather(0, found.slots)
    donors[holdout.rows] = holdout.truth.where(found.slots == 0, guessed)
    return rough.with_reference(donors=donors, n_neighbors=usual)


def _refreshed(estimator: "Neighbors", batch: Batch, known: Tensor, runner: Runner) -> Tensor:
    """The donors, with the stage's fills at the gaps of the batch's incomplete rows."""
    donors = estimator.reference.donors.clone()
    for rows, (z,) in runner.over(lambda chunk: (runner.stage.predict(chunk).z,), batch, False):
        donors[rows] = donors[rows].where(known[rows], z)
    return donors


def _with_relevance(estimator: Kind, batch: Batch, training: Training, stage: Stage) -> Kind:
    """Relevance is each feature's squared mean local slope on a gap, scaled to a mean of 1."""
    run, local = training.backend.kernel("slopes", LocalRidge.slopes), estimator.local
    assert isinstance(local, LocalRidge)

    def work(chunk: Chunk) -> tuple[Tensor, Tensor]:
        observed = chunk.observed.double()
        return run(local, estimator.search(chunk)), (1 - observed).T @ observed

    slopes = pairs = training.z.new_zeros(training.z.shape[1], training.z.shape[1])
    for _, (summed, counted) in _runner(stage.adding(estimator), training).over(work, batch):
        slopes, pairs = slopes + summed, pairs + counted
    squares = (slopes / pairs.clamp_min(1)).square() + 1e-12  # a lesser slope is rounding
    return estimator.with_reference(
        relevance=squares / squares.mean(1, keepdim=True) + LEAST_RELEVANCE
    )


def _runner(stage: Stage, training: Training) -> Runner:
    return Runner(stage, training.options, training.backend)
