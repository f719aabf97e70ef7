"""The last steps of a stage's fit: the range of its fills, and the rules that they keep to."""

from functools import partial

import torch
from torch import Tensor

from .._core.batch import Keys, Limits
from .._core.columnwise import extremes, quantiles
from .._core.constants import FEWEST_CELLS, PRIOR_CELLS, ROUNDING
from .._core.encodings.bounds import same_sign
from .._core.encodings.outliers import for_later_rows, tighter, unbounded
from .._core.linalg.cholesky import inverse
from .._core.rules.constants import UnitConstants
from .._core.rules.heaps import Heaps
from .._core.rules.max_gap import MaxGap
from .._core.rules.relation_search import find_relations
from .._core.rules.relations import Relations
from .._core.rules.rising import Rising
from .._core.rules.rules import Rules
from .._core.rules.skips import Skips
from .._core.runner import Runner
from .._core.stage import Stage
from .._core.training import Training
from .._core.validation import Validation, first_guesses
from .._estimators.mixture.estimator import Mixture
from .._estimators.temporal.nearby import Nearby
from .methods import Method

EXACT = 0.15  # in deviations: the error under which other columns determine a column
PILE = 2  # more values than this at an end of a column mark a natural limit
HEAP = 3  # empty rows for each row of one reading; with more, the limit is not why they are empty


def with_final_bounds(
    stage: Stage, validation: Validation | None, training: Training, method: Method
) -> Stage:
    """Under bounds="auto", fills may leave the observed range where there is reason to."""
    if training.options.bounds != "auto" or validation is None:
        return stage
    if not method.published:
        stage = _widened(stage, validation, training)
    if not stage.contextual:
        return stage
    # A trend may carry a fill past the observed range, but not across zero.
    return stage.replace(encoding=stage.encoding.replace(bounds=same_sign(training.x)))


def with_far_readings(stage: Stage, training: Training, method: Method) -> Stage:
    """A later reading that lies far outside the fitted ones is an outlier too."""
    if method.published:
        return stage
    bounds, codes = for_later_rows(training.x, stage.encoding.numbers)
    bounds = tighter(bounds, stage.encoding.outlier_bounds)
    return stage.replace(encoding=stage.encoding.replace(outlier_bounds=bounds, codes=codes))


def with_rules(
    stage: Stage, validation: Validation | None, training: Training, method: Method
) -> Stage:
    x, keys, options = training.x, training.batch.keys, training.options
    rules = Rules(unbounded(x) if options.bounds == "auto" else stage.encoding.bounds)
    if keys is not None and options.max_gap is not None:
        rules = rules.replace(max_gap=MaxGap.of(options, keys))
    if not method.blended:
        assert training.limits is not None
        return stage.replace(rules=rules.replace(side=training.limits.side.to(x.device)))
    if keys is not None:
        rules = rules.replace(
            constants=UnitConstants.fit(x, keys, stage.reach or 0.0, options.causal)
        )
        rules = rules.replace(heaps=_heaps(stage, training))
    rules = rules.replace(skips=_skips(stage, training, method))
    if not method.published:
        rising = keys and Rising.fit(x, _straight(stage), keys, options.causal)
        errors = validation and _errors(stage, validation)
        relations = find_relations(
            x, stage.encoding, rules.bounds, training.holdout.copies, _covariance(stage), errors
        )
        rules = rules.replace(rising=rising, relations=relations, searched=True)
        if relations and validation:
            stage = _calibrated_for_open_gaps(stage, relations, validation, training)
    if stage.reference is None and (training.lasting or options.snap):  # the rows will be gone
        least = FEWEST_CELLS if options.keep_rows is False else 1
        rules = rules.learn(stage.encoding, x.double(), least)
    stage = stage.replace(rules=rules)
    return stage.replace(rules=stage.rules_for_draws.replace(snap=True)) if options.snap else stage


def where_empty_rows_stay(x: Tensor, keys: Keys | None, limits: Limits | None) -> tuple[str, ...]:
    """Where a censored table's rows without a reading get no fill, which would be made up.

    They get one if a limit was given, or if their unit tells of them. In a frame they also do
    where they are the tail of the rows with few readings: samples that were under every limit.
    """
    if limits is None or keys is not None or x.shape[1] == 1 or limits.limit.isfinite().any():
        return ()
    readings = (~x.isnan()).sum(1)
    none, one = (int((readings == count).sum()) for count in (0, 1))
    each_is_lost = bool(limits.side.all()) and bool((x.isnan().sum(0) > none).all())
    return ("files",) if each_is_lost and 0 < none <= HEAP * one else ("files", "frames")


def _straight(stage: Stage) -> Tensor:
    """True for the columns of numbers that are no angles."""
    return stage.encoding.numbers & stage.encoding.level.isnan()[stage.encoding.first]


def _covariance(stage: Stage) -> Tensor | None:
    """Of the features, if the stage has learnt it."""
    mixture = next((each for each in stage.estimators if isinstance(each, Mixture)), None)
    if mixture is None:
        return None
    penalty = 0.95 * mixture.shrinkage * stage.marginals.variance  # which would hide an identity
    return inverse(mixture.components.precisions[0]) - penalty.diag()


def _errors(stage: Stage, validation: Validation) -> Tensor:
    """Of the hidden cells' fills, in each column's deviations; NaN where it has none."""
    assert stage.blend is not None
    squares = validation.holdout.squared_error(stage.blend.mean(validation.found))
    return (squares / stage.marginals.variance).sqrt()[stage.encoding.first]


def _calibrated_for_open_gaps(
    stage: Stage, relations: Relations, validation: Validation, training: Training
) -> Stage:
    """Without the hidden cells that an identity settles, whose `std` is that of the rounding.

    They are most of their columns' cells and by far the easiest, so the others would look easy too.
    """
    blend, encoding, (holdout, found, slots, _, x, *_) = stage.blend, stage.encoding, validation
    if blend is None or blend.calibration is None or relations.identities is None:
        return stage
    filled = encoding.fill_in(x, blend.mean(found).gather(0, slots))
    std = relations.settled(x, relations.apply(x, filled, encoding), encoding)
    is_open = torch.zeros_like(holdout.hidden).scatter_(0, slots, std.isnan()[:, encoding.source])
    validation = validation._replace(holdout=holdout._replace(hidden=holdout.hidden & is_open))
    calibration = validation.calibrated(blend, stage, training).calibration
    assert calibration is not None
    # Few cells may be left, and those are too little evidence for narrower intervals.
    left, settled = ((holdout.hidden & each).sum(0) for each in (is_open, ~is_open))
    doubt = (2 * PRIOR_CELLS / (left + 2.0 * PRIOR_CELLS)).where(settled > left, 0.0)
    gain = calibration.gain / calibration.gain.clamp_max(1) ** doubt
    return stage.replace(blend=blend.replace(calibration=calibration.replace(gain=gain)))


def _skips(stage: Stage, training: Training, method: Method) -> Skips | None:
    skips = Skips.find(training)
    if skips is None or method.published:
        return skips
    runner = Runner(stage, training.options, training.backend)
    return skips.learn(training, partial(first_guesses, runner))


def _heaps(stage: Stage, training: Training) -> Heaps | None:
    """They follow the cycles that the regression on nearby readings has found."""
    nearby = next((each for each in stage.contextual if isinstance(each, Nearby)), None)
    if nearby is None:
        return None
    holdout, options = training.holdout, training.options
    heaps = Heaps.find(training.x, _straight(stage), options.causal, nearby.step, nearby.lags)
    if heaps is None:
        return None
    runner = Runner(stage, options, training.backend)
    shown = training.batch.take(holdout.rows)._replace(x=holdout.shown)
    estimates = runner.estimates_in(runner.prepare(shown).prepared)
    periods, fewest = (
        [own.period for own in nearby.profiles],
        FEWEST_CELLS * (options.keep_rows is False),
    )
    return heaps.learn(shown, holdout.truth, estimates, periods, fewest)


def _widened(stage: Stage, validation: Validation, training: Training) -> Stage:
    """With bounds that also cover the table's own gaps, in columns that the others determine.

    In a spectrum, the brightest sample may lack a channel. Its value is then known almost
    exactly, and clipping it to the observed range would be by far the table's largest error.
    """
    holdout, encoding = validation.holdout, stage.encoding
    variance = training.moments.variance
    error = (holdout.squared_error(validation.found.values[:, 0]) / variance).sqrt()
    error = error.where(~error.isnan(), _median(error))  # a wide table hides nothing in some
    if holdout.hidden.sum() < 100 or not (error < EXACT).any():
        return stage
    z, known = training.z, training.known
    observed = extremes(z.where(known, torch.nan))
    piled = torch.stack([((z == end) & known).sum(0) > holdout.copies * PILE for end in observed])
    exact = (error < EXACT) & ~piled
    if not exact.any():
        return stage
    free = stage.replace(
        marginals=stage.marginals.replace(ends=encoding.ends(unbounded(training.x))), blend=None
    )
    guesses = extremes(
        first_guesses(Runner(free, training.options, training.backend), training.x, z)
    )
    beyond = (guesses - observed).abs() > 2 * error * variance.sqrt() + ROUNDING**0.5
    widened = (exact & beyond)[:, encoding.first] & encoding.numbers
    if encoding.log:  # whose floor may lie under zero
        widened[0, encoding.log.columns] = False
    bounds = encoding.decode(guesses).where(widened, encoding.bounds)
    marginals = stage.marginals.replace(ends=encoding.ends(bounds))
    return stage.replace(encoding=encoding.replace(bounds=bounds), marginals=marginals)


def _median(values: Tensor) -> Tensor:
    return quantiles(values[:, None], 0.5, lower=True)[0]
