"""From a table to a reference: encode it, fill its own gaps, and validate on hidden cells."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._options import Options
from .encoding import Encoding, any_in_row, extremes, find_fences, fit_encoding, moments, tame
from .fill import DEFAULT_NEIGHBORS, Filler
from .gaussian import Learner
from .reference import Reference
from .ridge import ROUNDING
from .seeded import some_rows
from .stages import Stages
from .validation import Trial, calibrate, learn_blend, learn_relevance

FENCE_ROWS = 4096
WIDEST_GAUSSIAN = 256  # features; a wider table never forms a features × features matrix
PASS_BUDGET = 2**14  # rows refreshed in all, though every table gets one pass
MOST_PASSES = 4
LEAST_GAIN = 0.01  # of the squared error, for another pass to be worth its time
LEAST_LOSS = 1e-4  # of it, for a pass to be undone; a smaller one may be rounding
EXACT = 0.02  # in deviations: the error under which other columns determine a column


class Problems(NamedTuple):
    """What is wrong with a reference, for a front to word."""

    empty: list[int]  # columns
    wild: list[int]  # columns
    complete: int | None  # how many rows are complete, where the method needed more


def fit(
    x: Tensor, categorical: Sequence[int], options: Options, stages: Stages, *, std: bool
) -> tuple[Reference, Problems]:
    """Learn a reference from x's rows. Without `std`, its variances are left uncalibrated."""
    rows = some_rows(len(x), options.max_reference, x.device)
    x = x if len(rows) == len(x) else x[rows]
    filler = Filler(_encode(x, rows, categorical, options), options, stages)
    encoding = filler.reference.encoding
    problems = Problems(_positions(encoding.empty), [], None)
    if options.method == "auto":
        tamed = tame(x, encoding.fences)
        problems = problems._replace(wild=_positions((tamed.isnan() ^ x.isnan()).any(0)))
        reference = _refine(tamed, filler, std)
    else:
        complete = ~any_in_row(x.isnan() & ~encoding.empty)
        if complete.sum() < filler.n_neighbors:
            problems = problems._replace(complete=int(complete.sum()))
            filler = filler.having(donors=_prefill(Trial.of(x, filler), filler)[1].donors)
            complete = torch.ones_like(complete)
        reference = _publish(x, filler, complete, std)
    if reference.known.all():
        reference = reference._replace(known=reference.known.new_empty(0))
    return reference, problems


def _refine(x: Tensor, filler: Filler, std: bool) -> Reference:
    """The default method: pre-fill, then refresh the donors' guesses while hidden cells gain."""
    trial = Trial.of(x, filler)
    shown, whole = _prefill(trial, filler)
    filler, least = filler._replace(reference=shown), torch.inf
    passes = min(MOST_PASSES, max(1, PASS_BUDGET // len(x)))
    if whole.known.all():
        passes = 0
    others = x.index_fill(0, trial.rows, 0.0)  # the trial's rows have been guessed already
    for done in range(passes + 1):
        if shown.precision.numel() and (done == 0 or passes > 1):
            filler = filler.having(relevance=learn_relevance(trial, filler))
        guess = trial.guess(filler)
        filler = filler.having(blend=learn_blend(trial, guess, filler))
        z = filler.blend(guess.estimates)
        error = float((trial.squared_errors(z) / shown.noise[2]).nanmean())
        if not error > least * (1 + LEAST_LOSS):
            best, best_guess = filler, guess
        if done == passes or not error < least * (1 - LEAST_GAIN):
            break
        least, donors = error, _refresh(others, filler)
        donors[trial.rows] = donors[trial.rows].where(shown.known[trial.rows], z)
        filler = filler.having(donors=donors)
    if std:
        best = best.having(noise=calibrate(trial, best_guess, best))
    donors = whole.donors.where(whole.known, best.reference.donors)
    best = best.having(donors=donors, known=whole.known, mean=whole.mean, precision=whole.precision)
    if passes > 1:  # the hidden cells were a tenth of a small table's evidence
        best = best.having(donors=_refresh(x, best))
    return best.reference


def _refresh(x: Tensor, filler: Filler) -> Tensor:
    """The donors, with new guesses at the gaps of x's incomplete rows."""

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor]:
        return (filler.blend(filler.consider(x, n_gaps, memory).estimates),)

    donors, known = filler.reference.donors.clone(), filler.reference.known
    for rows, (z,) in filler.over(work, x):
        donors[rows] = donors[rows].where(known[rows], z)
    return donors


def _prefill(trial: Trial, filler: Filler) -> tuple[Reference, Reference]:
    """The reference with a first guess at every gap, without and with the trial's hidden cells."""
    whole = filler.reference
    z, known = whole.donors, whole.known
    shown = whole._replace(known=known.index_copy(0, trial.rows, known[trial.rows] & ~trial.hidden))
    if z.shape[1] > min(len(z), WIDEST_GAUSSIAN):
        return (
            shown._replace(donors=z.where(shown.known, whole.mean)),
            whole._replace(donors=z.where(known, whole.mean)),
        )
    learner = Learner(whole.noise[2], filler.options, filler.stages)
    blind, model = learner.fit(trial.truth, known[trial.rows], trial.hidden, whole.mean)
    filled, _ = learner.expect(z, known, model, spread=False)
    guessed, _ = learner.expect(trial.truth, shown.known[trial.rows], blind, spread=False)
    if filler.options.bounds == "auto" and filler.options.method == "auto":
        filler = filler.having(bounds=_widen(whole, filled, trial, guessed))
    whole = filler.having(donors=z.where(known, filler.clip(filled)), **model._asdict()).reference
    guessed = guessed.where(shown.known[trial.rows], filler.clip(guessed))
    donors = whole.donors.index_copy(0, trial.rows, guessed)
    return whole._replace(donors=donors, known=shown.known, **blind._asdict()), whole


def _widen(reference: Reference, filled: Tensor, trial: Trial, guessed: Tensor) -> Tensor:
    """Bounds that also cover the reference's own gaps, in columns that the others determine.

    In a spectrum, the brightest sample may lack a channel. Its value is then known almost
    exactly, and clipping it to the observed range would be by far the table's largest error.
    """
    encoding, (low, high) = reference.encoding, reference.bounds
    error = trial.squared_errors(guessed).sqrt()
    exact = (error < EXACT * reference.noise[2].sqrt()) & (trial.hidden.sum() >= 100)
    margin = (3 * error * encoding.scale).where(exact, torch.inf)[encoding.first]
    least, most = (extremes(filled) * encoding.scale + encoding.offset)[:, encoding.first]
    return torch.stack(
        [least.where(least < low - margin, low), most.where(most > high + margin, high)]
    )


def _publish(x: Tensor, filler: Filler, chosen: Tensor, std: bool) -> Reference:
    """The paper's methods: the `chosen` rows are the donors."""
    whole = filler.reference
    if not chosen.all():
        filler = filler.having(
            donors=whole.donors[chosen], known=whole.known[chosen], rows=whole.rows[chosen]
        )
    if not std:
        return filler.reference
    trial = Trial.of(x, filler)
    shown = whole.known.index_copy(0, trial.rows, whole.known[trial.rows] & ~trial.hidden)
    guess = trial.guess(filler.having(known=shown[chosen]))  # no row is then its own neighbour
    return filler.having(noise=calibrate(trial, guess, filler)).reference


def _encode(x: Tensor, rows: Tensor, categorical: Sequence[int], options: Options) -> Reference:
    """A reference that has learnt nothing yet, with 0 at its donors' gaps."""
    fences = x.new_tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, x.shape[1])
    if options.method == "auto":
        fences = find_fences(x[some_rows(len(x), FENCE_ROWS, x.device)])
        fences[0, list(categorical)], fences[1, list(categorical)] = -torch.inf, torch.inf
    encoding = fit_encoding(x, categorical, fences, options.standardize)
    z, known = encoding.encode(x)
    mean, variance = torch.zeros_like(encoding.scale), torch.ones_like(encoding.scale)
    if len(encoding.categorical) or not options.standardize:
        mean, deviation, _ = moments(z.where(known, torch.nan))
        variance = deviation.square().where(deviation.square() > ROUNDING, 1.0)
    estimates = 4 if options.method == "auto" else 1
    return Reference(
        encoding=encoding,
        donors=z,
        known=known,
        rows=rows,
        bounds=_bounds(x, encoding, options),
        alphas=_alphas(encoding, options),
        average=mean,
        mean=mean,
        precision=z.new_empty(0),
        relevance=z.new_empty(0),
        blend=z.new_full((estimates, z.shape[1]), 1 / estimates),
        noise=torch.stack([torch.ones_like(mean), torch.zeros_like(mean), variance]),
    )


def _bounds(x: Tensor, encoding: Encoding, options: Options) -> Tensor:
    unbounded = encoding.fences.new_tensor([[-torch.inf], [torch.inf]])
    bounds = unbounded.repeat(1, x.shape[1])
    if isinstance(options.bounds, tuple):
        for side, bound in enumerate(options.bounds):
            if isinstance(bound, tuple) and len(bound) != x.shape[1]:
                raise ValueError(
                    f"bounds has {len(bound)} values on one side and the table has {x.shape[1]} "
                    "columns; give one number, or one for each column"
                )
            if bound is not None:
                bounds[side] = bounds.new_tensor(bound)
    elif options.bounds == "observed" or options.bounds == options.method == "auto":
        bounds = extremes(tame(x, encoding.fences))
    bounds[:, encoding.categorical] = unbounded
    return bounds


def _alphas(encoding: Encoding, options: Options) -> Tensor:
    """The penalties: the user's in z's units, or a grid in units of the Gram matrix's trace."""
    scale = encoding.scale
    if options.alpha != "gcv":
        unit = 1.0 if options.standardize else scale.max().clamp_min(1e-140).square()
        return (scale.new_tensor(options.alpha).flatten() / unit).clamp(1e-100, 1e100)
    if options.method == "auto":
        width = min(len(scale), options.n_neighbors or DEFAULT_NEIGHBORS["auto"])
        return torch.logspace(-4, 1.5, 10, dtype=scale.dtype, device=scale.device) / width
    return torch.logspace(-8, 1, 37, dtype=scale.dtype, device=scale.device)


def _positions(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
