"""Choose the donors, guess at their gaps, and learn which features make a donor near."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from ..._core.batch import Batch
from ..._core.columnwise import any_in_row, positions
from ..._core.constants import MOST_LEARNT
from ..._core.donors import Reference
from ..._core.estimator import Chunk, Estimator
from ..._core.runner import Runner
from ..._core.stage import Stage
from ..._core.training import Training
from ..._core.validation import Validation, first_guesses
from ..column_mean import ColumnMean
from ..columns.estimator import ColumnNeighbors
from ..mixture.estimator import Mixture
from .local_ridge import LocalRidge
from .neighborhood import LocalFit
from .published import LeastSquares, NeighborMean, Tikhonov

if TYPE_CHECKING:
    from .estimator import Neighbors

Kind = TypeVar("Kind", bound="Neighbors")

LOCAL_FITS: dict[str, type[LocalFit]] = {
    "auto": LocalRidge, "rlls": Tikhonov, "lls": LeastSquares, "knn": NeighborMean,
}  # fmt: skip
# The first of these that applies guesses the donors' gaps for the paper's methods.
GUESSERS: list[type[Estimator]] = [ColumnNeighbors, Mixture, ColumnMean]

VERY_WIDE, FEW_NEIGHBORS = 4096, 8  # past this many features, more neighbouring rows only cost time
FIRST_DONORS, GROWTH = 2**14, 4  # under keep_rows="auto"; growing stops at `MOST_LEARNT`
# What they must earn: more in a long table, since they make each fill about ten times as costly.
LEAST_PRICE, MOST_PRICE = 0.005, 0.04
SMALL = 2**13  # rows; with time or groups, a longer table's guesses are not refreshed
WORTH_REFRESHING = 0.4  # of the blend: for each such share that they have, they refresh once
FINE, BESIDE_FINE = 100, 24  # components of a mixture, and the neighbours beside it
RELEVANCE_ROWS, FEWEST_RELEVANCE_ROWS = 48, 96  # at most, for each feature; at least, in all
LEAST_RELEVANCE = 0.05
CERTAIN = 1e-3  # a category's chance that lies so near to 0 or 1


def price(training: Training, stage: Stage) -> float | None:
    if training.options.needs_every_row:
        return None
    if stage.reference:  # more donors add far less to the cost than the first did
        return 2 * LEAST_PRICE
    return min(max(LEAST_PRICE, MOST_PRICE * len(training.x) / FIRST_DONORS), MOST_PRICE)


def fit(kind: Callable[[Reference, LocalFit], Kind], training: Training, stage: Stage) -> Kind:
    """The estimator without the hidden cells, which would leak into the donors' guesses.

    Until `refit`, its `rows` are places in the training table, and its `values` are unused.
    """
    local = LOCAL_FITS[training.options.method].fit(training)
    published = not isinstance(local, LocalRidge)
    z = training.z if published else training.known_rows(slice(1))[0]  # `_among` picks the donors
    rows = torch.arange(len(z), device=z.device)
    usual = local.n_neighbors if published else _count(local, training, stage)
    reference = Reference(
        training.x, z, training.known, rows, stage.marginals.variance, None,
        n_neighbors=training.options.n_neighbors or usual, edge=not published,
        censored=tuple(positions(training.limits.side != 0)) if training.limits else (),
    )  # fmt: skip
    if published:
        return kind(_with_complete_rows(reference, training, stage), local)
    count = len(training.x) if training.options.needs_every_row else FIRST_DONORS
    estimator = _among(count, kind(reference, local), training, stage)
    # In a wide table, relevance would be noise.
    return _with_relevance(estimator, training, stage) if training.is_narrow else estimator


def grown(estimator: Kind, training: Training, stage: Stage) -> Kind | None:
    count = len(estimator.reference.donors)
    if training.options.needs_every_row or count >= min(len(training.x), MOST_LEARNT):
        return None
    return _among(GROWTH * count, estimator, training, stage)


def refit(estimator: Kind, training: Training, stage: Stage) -> Kind:
    """With the hidden cells restored. In a small table they were a good part of the evidence."""
    reference = estimator.reference
    rows = reference.rows if len(reference.rows) < len(training.x) else slice(None)
    z, observed = training.known_rows(rows)
    known = None if observed.all() else observed
    estimator = estimator.with_reference(
        values=training.x[rows].to(torch.float64, memory_format=torch.contiguous_format, copy=True),
        donors=z if known is None else z.where(known, reference.donors),
        known=known,
        rows=training.numbers[rows],
    )
    if known is None or reference.relevance is None or len(z) < len(training.x):
        return estimator
    count = int(stage.share_of(estimator.name) / WORTH_REFRESHING)
    # Without time or groups, the validation has served as the first refresh.
    for _ in range(count * (len(z) <= SMALL) if stage.contextual else count - 1):
        estimator = _refreshed(estimator, known, training, stage)
    return estimator


def with_validated_guesses(stage: Stage, validation: Validation, training: Training) -> Stage:
    """With the validation's fills as the guesses of the donors that it has filled."""
    reference, estimates = stage.reference, validation.estimates
    if not (reference and stage.blend) or estimates is None:
        return stage
    if reference.relevance is None or len(reference.rows) < len(training.x):  # as in `refit`
        return stage
    rows, fills = validation.holdout.rows, (estimates * stage.blend.weights[0]).sum(1)
    guessed = reference.donors[rows].where(training.shown[rows], _on_levels(fills, stage))
    reference = reference.replace(donors=reference.donors.index_copy(0, rows, guessed))
    owner = next(each for each in stage.estimators if each.name == "neighbors")
    return stage.swapping(owner.replace(reference=reference))


def _refreshed(estimator: Kind, known: Tensor, training: Training, stage: Stage) -> Kind:
    """With the whole stage's fills as the donors' guesses."""
    runner = _runner(stage.swapping(estimator), training)
    donors = estimator.reference.donors.clone()
    for own, (guess,) in runner.over(lambda c: (runner.stage.predict(c).z,), training.batch, False):
        donors[own] = donors[own].where(known[own], _on_levels(guess, stage))
    return estimator.with_reference(donors=donors)


def _on_levels(guesses: Tensor, stage: Stage) -> Tensor:
    """With an all but certain category exactly on its level.

    A donor that is a rounding error away from a tie would be ranked differently by each back end.
    """
    encoding = stage.encoding
    if not len(encoding.categorical):
        return guesses
    chance = guesses * encoding.scale + encoding.offset
    certain = ((chance - chance.round()).abs() < CERTAIN) & encoding.level.isfinite()
    exact = (chance.round() - encoding.offset) / encoding.scale
    return exact.where(certain & (encoding.scale > 0), guesses)


def _count(local: LocalFit, training: Training, stage: Stage) -> int:
    """The default method's neighbours. Beside a fine mixture, only the nearest add anything."""
    if len(training.encoding.source) > VERY_WIDE:
        return FEW_NEIGHBORS
    sizes = [len(each.components) for each in stage.estimators if isinstance(each, Mixture)]
    is_fine = sum(sizes) >= FINE and not training.options.needs_every_row
    return BESIDE_FINE if is_fine else local.n_neighbors


def _among(count: int, estimator: Kind, training: Training, stage: Stage) -> Kind:
    """With this many donors, or all if few would be left. The other estimators guess their gaps."""
    rows = training.first_rows(count if 3 * count < 2 * len(training.x) else len(training.x))
    x = training.holdout.hide(training.x)[rows]
    places = torch.arange(len(training.x), device=x.device)
    return estimator.with_reference(
        donors=first_guesses(_runner(stage, training), x, training.known_rows(rows)[0]),
        known=training.shown[rows],
        rows=places[rows],
    )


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


def _with_relevance(estimator: Kind, training: Training, stage: Stage) -> Kind:
    """Relevance is each feature's squared mean local slope on a gap, scaled to a mean of 1."""
    run, local = training.backend.kernel("slopes", LocalRidge.slopes), estimator.local
    assert isinstance(local, LocalRidge)

    count = min(RELEVANCE_ROWS * len(training.encoding.source), len(training.x) // 6, 1024)
    rows = training.sample.select(slice(max(count, FEWEST_RELEVANCE_ROWS))).shown

    def work(chunk: Chunk) -> tuple[Tensor, Tensor]:
        observed = chunk.observed.double()
        return run(local, estimator.search(chunk)), (1 - observed).T @ observed

    slopes = pairs = torch.zeros_like(stage.marginals.mean).diag()
    for _, (summed, counted) in _runner(stage.adding(estimator), training).over(work, Batch(rows)):
        slopes, pairs = slopes + summed, pairs + counted
    squares = (slopes / pairs.clamp_min(1)).square() + 1e-12  # a lesser slope is rounding
    return estimator.with_reference(
        relevance=squares / squares.mean(1, keepdim=True) + LEAST_RELEVANCE
    )


def _runner(stage: Stage, training: Training) -> Runner:
    return Runner(stage, training.options, training.backend)
