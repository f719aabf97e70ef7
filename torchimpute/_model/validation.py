"""What the trial teaches: how to weigh the features and the estimates, and how sure to be."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.estimators.contract import Training
from .._core.estimators.gaussian import is_narrow
from .._core.estimators.local_ridge import LocalRidge
from .._core.trial import Trial
from . import inspection
from .blend import Blend
from .calibration import Calibration
from .fill import Filler, nearest_distance
from .findings import Finding
from .model import Model

ROUGH_NEIGHBORS = 24  # for the donors' first refresh, which gains next to nothing from more
ROUGH_ROWS = 1024  # for the relevance that it goes by
SMALL = 2**13  # rows; a larger table gains too little from a second pass to pay for it
LEAST_RELEVANCE = 0.05


class Outcome(NamedTuple):
    """The estimators' answers at some cells of the trial, each feature's packed at its top."""

    trial: Trial  # packed alike, and without the cells that the estimators had no say in
    estimates: Tensor  # (depth, estimates, features)
    variance: Tensor  # (depth, features)
    slots: Tensor  # (rows, features) where each cell went; 0, which holds nothing, for the others
    distances: Tensor  # (rows with a hidden cell,) to their nearest donors


def refine(
    blind: Model, whole: Model, training: Training, std: bool, noticed: list[Finding]
) -> Model:
    """Improve the donors' guesses, learn from the hidden cells, and hand that on to `whole`."""
    trial, small, rough = training.encoded_trial, len(training.x) <= SMALL, None
    if is_narrow(training) and not training.known.all():  # a wide table's first guesses are best
        filler = _learn_relevance(_prepare(_roughened(blind), training), training, ROUGH_ROWS)
        outcome = _run(filler, training, ~training.shown[trial.rows])
        rough = Blend.fit(outcome.estimates, outcome.trial, training.encoding, blind.estimators)
        filler = filler._replace(model=filler.model.replace(blend=rough))
        others = training.concealed.conceal(training.x).index_fill_(0, trial.rows, 0.0)
        donors = _refresh(others, training.shown, filler)
        guessed = rough(outcome.estimates).gather(0, outcome.slots)
        donors[trial.rows] = trial.truth.where(outcome.slots == 0, guessed)
        blind = _with(blind, donors=donors, relevance=filler.model.reference.relevance)
        del others, guessed, outcome

    filler = _prepare(blind, training)
    if small or rough is None:
        filler = _learn_relevance(filler, training, len(trial.rows))
    outcome = _run(filler, training, trial.hidden)
    blend = Blend.fit(outcome.estimates, outcome.trial, training.encoding, blind.estimators)
    noticed += inspection.censoring(training)
    noticed += inspection.unpredictable(blend(outcome.estimates), outcome.trial, training)

    donors = training.z.where(training.known, blind.reference.donors)
    model = _with(whole, donors=donors, relevance=filler.model.reference.relevance)
    model = model.replace(blend=blend)
    if small and rough:  # the hidden cells were a good part of a small table's evidence
        filler = _prepare(model, training)
        model = _with(model, donors=_refresh(training.x, training.known, filler))
    return model.replace(calibration=_calibrate(blend, outcome, training)) if std else model


def calibrate_published(model: Model, chosen: Tensor, training: Training) -> Model:
    """The donors are the `chosen` rows. Without its hidden cells, none is its own neighbour."""
    filler = _prepare(_with(model, known=training.shown[chosen]), training)
    outcome = _run(filler, training, training.encoded_trial.hidden)
    return model.replace(calibration=_calibrate(model.blend, outcome, training))


def _run(filler: Filler, training: Training, cells: Tensor) -> Outcome:
    """Fill the trial's rows, and keep only the answers at `cells`, to spare memory."""
    trial, slots = training.encoded_trial, cells.cumsum(0) * cells
    depth, (count, width) = int(slots.max()) + 1, filler.model.blend.weights.shape
    answers, tested = trial.truth.new_zeros(depth, count + 1, width), torch.zeros_like(cells)
    distances = trial.truth.new_zeros(len(cells))

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor, Tensor, Tensor]:
        found = filler.find_neighbors(x, n_gaps, memory)
        guess = filler.guess(found)
        both = torch.cat([guess.estimates, guess.variance[:, None]], 1)
        return both, guess.unfounded, nearest_distance(found)

    for rows, (both, unfounded, distance) in filler.over(work, training.trial.shown):
        answers.scatter_(0, slots[rows, None].expand_as(both), both)
        tested[rows], distances[rows] = trial.hidden[rows] & ~unfounded, distance
    answers[0] = 0
    truth, hidden = (
        part.new_zeros(depth, width).scatter_(0, slots, part * cells)
        for part in (trial.truth, tested)
    )
    packed = trial._replace(truth=truth, hidden=hidden)
    return Outcome(packed, answers[:, :-1], answers[:, -1], slots, distances[tested.any(1)])


def _calibrate(blend: Blend, outcome: Outcome, training: Training) -> Calibration:
    raw = outcome.variance + blend.disagreement(outcome.estimates)
    return Calibration.fit(
        blend(outcome.estimates), raw, outcome.distances, outcome.trial, training
    )


def _learn_relevance(filler: Filler, training: Training, rows: int) -> Filler:
    """Relevance is each feature's squared mean local slope on a gap, scaled to a mean of 1."""
    if not is_narrow(training):
        return filler
    run, local = filler.backend.twin("slopes", LocalRidge.slopes), filler.model.local
    assert isinstance(local, LocalRidge)

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor, Tensor]:
        rows = filler.find_neighbors(x, n_gaps, memory)
        return run(local, rows), (~rows.observed).double().T @ rows.observed.double()

    slopes = pairs = training.z.new_zeros(len(training.mean), len(training.mean))
    for _, (summed, counted) in filler.over(work, training.trial.shown[:rows]):
        slopes, pairs = slopes + summed, pairs + counted
    squares = (slopes / pairs.clamp_min(1)).square() + 1e-12  # a lesser slope is rounding
    relevance = squares / squares.mean(1, keepdim=True) + LEAST_RELEVANCE
    return filler._replace(model=_with(filler.model, relevance=relevance))


def _refresh(x: Tensor, known: Tensor, filler: Filler) -> Tensor:
    """The donors, with new guesses at the gaps of x's incomplete rows."""

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor]:
        guess = filler.guess(filler.find_neighbors(x, n_gaps, memory))
        return (filler.model.blend(guess.estimates),)

    donors = filler.model.reference.donors.clone()
    for rows, (z,) in filler.over(work, x):
        donors[rows] = donors[rows].where(known[rows], z)
    return donors


def _prepare(model: Model, training: Training) -> Filler:
    return Filler.prepare(model, training.options, training.backend)


def _roughened(model: Model) -> Model:
    return _with(model, n_neighbors=min(model.reference.n_neighbors, ROUGH_NEIGHBORS))


def _with(model: Model, **fields: Tensor | int | None) -> Model:
    """The model with these fields of its reference changed."""
    return model.replace(reference=model.reference.replace(**fields))
