"""What the trial teaches: how to weigh the features and the estimates, and how sure to be."""

import torch
from torch import Tensor

from .._core.estimators.contract import Training
from .._core.estimators.gaussian import is_narrow
from .._core.estimators.local_ridge import LocalRidge
from .._core.seeded import some_rows
from . import fill
from .blend import Blend
from .calibration import Calibration
from .fill import Filler, Guess
from .model import Model

PASS_BUDGET = 2**14  # rows refreshed in all, though every table gets one pass
MOST_PASSES = 4
LEAST_GAIN = 0.01  # of the squared error, for another pass to be worth its time
LEAST_LOSS = 1e-4  # of it, for a pass to be undone; a smaller one may be rounding
RELEVANCE_ROWS = 1024
LEAST_RELEVANCE = 0.05


def refine(blind: Model, whole: Model, training: Training, std: bool) -> Model:
    """Fill the donors' gaps again while the hidden cells gain, and give `whole` what was learnt."""
    trial = training.encoded_trial
    passes = min(MOST_PASSES, max(1, PASS_BUDGET // len(training.x))) * (not training.known.all())
    others = training.x.index_fill(0, trial.rows, 0.0)  # the trial's rows are guessed anyway
    least = torch.inf
    for done in range(passes + 1):
        filler = Filler.prepare(blind, training.options, training.backend)
        if is_narrow(training) and (done == 0 or passes > 1):
            filler = _learn_relevance(filler, training.trial.shown)
        guess = fill.guess(training.trial.shown, filler)
        blind = filler.model.replace(blend=Blend.fit(guess.estimates, trial, blind.encoding))
        filler, z = filler._replace(model=blind), blind.blend(guess.estimates)
        error = float((trial.squared_error(z) / training.variance).nanmean())
        if not error > least * (1 + LEAST_LOSS):
            best, best_guess = filler, guess
        if done == passes or not error < least * (1 - LEAST_GAIN):
            break
        least, donors = error, _refresh(others, training.shown, filler)
        donors[trial.rows] = donors[trial.rows].where(training.shown[trial.rows], z)
        blind = _with_donors(blind, donors)

    learnt = best.model.reference
    donors = training.z.where(training.known, learnt.donors)
    model = whole.replace(
        reference=learnt.replace(donors=donors, known=training.known),
        blend=best.model.blend,
        calibration=_calibrate(best, best_guess, training) if std else whole.calibration,
    )
    if passes > 1:  # the hidden cells were a good part of a small table's evidence
        filler = Filler.prepare(model, training.options, training.backend)
        model = _with_donors(model, _refresh(training.x, training.known, filler))
    return model


def calibrate_published(model: Model, chosen: Tensor, training: Training) -> Model:
    """The donors are the `chosen` rows. Without its hidden cells, none is its own neighbour."""
    blind = model.replace(reference=model.reference.replace(known=training.shown[chosen]))
    filler = Filler.prepare(blind, training.options, training.backend)
    guess = fill.guess(training.trial.shown, filler)
    return model.replace(calibration=_calibrate(filler, guess, training))


def _calibrate(filler: Filler, guess: Guess, training: Training) -> Calibration:
    trial = training.encoded_trial
    trial = trial._replace(hidden=trial.hidden & ~guess.fallback[:, None])
    z, raw = filler.model.blend(guess.estimates), filler.raw_variance(guess)
    return Calibration.fit(z, raw, trial, training.encoding, training.variance)


def _learn_relevance(filler: Filler, x: Tensor) -> Filler:
    """Relevance is each feature's squared mean local slope on a gap, scaled to a mean of 1."""
    model, width = filler.model, len(filler.model.encoding.source)
    run, local = filler.backend.twin("slopes", LocalRidge.slopes), model.local
    assert isinstance(local, LocalRidge)

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor, Tensor]:
        rows = filler.find_neighbors(x, n_gaps, memory)
        return run(local, rows), (~rows.observed).double().T @ rows.observed.double()

    slopes = pairs = model.reference.donors.new_zeros(width, width)
    for _, (summed, counted) in filler.over(work, x[some_rows(len(x), RELEVANCE_ROWS, x.device)]):
        slopes, pairs = slopes + summed, pairs + counted
    squares = (slopes / pairs.clamp_min(1)).square() + 1e-12  # a lesser slope is rounding
    relevance = squares / squares.mean(1, keepdim=True) + LEAST_RELEVANCE
    reference = model.reference.replace(relevance=relevance)
    return filler._replace(model=model.replace(reference=reference))


def _refresh(x: Tensor, known: Tensor, filler: Filler) -> Tensor:
    """The donors, with new guesses at the gaps of x's incomplete rows."""

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor]:
        guess = filler.guess(filler.find_neighbors(x, n_gaps, memory))
        return (filler.model.blend(guess.estimates),)

    donors = filler.model.reference.donors.clone()
    for rows, (z,) in filler.over(work, x):
        donors[rows] = donors[rows].where(known[rows], z)
    return donors


def _with_donors(model: Model, donors: Tensor) -> Model:
    return model.replace(reference=model.reference.replace(donors=donors))
