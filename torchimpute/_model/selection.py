"""Choose a stage's estimators, and their sizes: each must lower the hidden cells' error to stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._core.blend import Blend
from .._core.columnwise import quantiles, totals_by
from .._core.constants import FEWEST_CELLS
from .._core.estimator import Estimator
from .._core.runner import Runner
from .._core.stage import Stage
from .._core.training import Training
from .._core.validation import Validation

NEGLIGIBLE = 1e-4  # of a column's variance: a squared error that is not worth lowering
CHANCE_IN_SCORE = 0.03  # a gain in it that says nothing
CLOSEST, MUCH_LESS = 0.03, 0.7  # of the rows, and of the squared error in them


@dataclass
class Trial:
    """A stage without a blend, and how it does on the hidden cells once that is asked for."""

    stage: Stage
    training: Training

    def adding(self, estimator: Estimator) -> "Trial":
        return Trial(self.stage.adding(estimator), self.training)

    def without(self, estimator: Estimator) -> "Trial":
        others = tuple(each for each in self.stage.estimators if each is not estimator)
        trial = Trial(self.stage.replace(estimators=others), self.training)
        trial.validation = self.validation.without(self.stage, estimator)
        return trial

    @cached_property
    def validation(self) -> Validation:
        stage, training = self.stage, self.training
        holdout = training.holdout if stage.contextual else training.sample  # a gap needs its run
        batch = training.batch.take(holdout.rows)._replace(x=holdout.shown)
        runner = Runner(stage, training.options, training.backend)
        return Validation.of(runner, batch, training.encoded(holdout))

    @cached_property
    def blend(self) -> Blend:
        return self.validation.blend(self.stage)

    @property
    def so_far(self) -> Stage:
        """The stage for the next estimator to build on, with its blend if that is known."""
        return self.stage.replace(blend=vars(self).get("blend"))

    def finished(self) -> tuple[Stage, Validation | None]:
        """The stage with its blend, and with its calibration if variances will be needed."""
        stage, training = self.stage, self.training
        if training.lasting or stage.encoding.log:  # the mean of a log needs its variance
            blend = self.validation.calibrated(self.blend, stage, training)
        elif sum(each.n_estimates for each in stage.estimators) > 1:
            blend = self.blend
        else:
            return stage.replace(blend=Blend(stage.encoding.scale[None, None] * 0 + 1)), None
        return stage.replace(blend=blend), self.validation

    def gain_over(self, other: "Trial") -> float:
        """The share by which its error is lower, as a root mean square over the hidden cells.

        Each column counts by its own error, so that those which nothing predicts hide no gain in
        the others. Deviations that clearly follow the errors better are a gain too. With too few
        cells to judge by, it is infinite.
        """
        counts = self.validation.holdout.hidden[:, self.stage.encoding.first].sum(0).double()
        if counts.sum() < FEWEST_CELLS:
            return torch.inf
        in_error, in_score = 1 - (self._errors / other._errors).sqrt()
        gains = in_error.maximum(in_score - CHANCE_IN_SCORE)
        mean = float((counts * gains * gains.abs()).sum() / counts.sum())
        return max(mean, 0.0) ** 0.5

    def has_near_copies(self, estimator: Estimator) -> bool:
        """Whether it errs much less than the others in the rows that lie nearest to a donor.

        A sample of the donors has few of the near copies that all of them would have.
        """
        holdout, found, slots, distances, *_ = self.validation
        closest = distances < quantiles(distances[:, None], CLOSEST)[0]
        cells = torch.zeros_like(holdout.hidden).scatter_(0, slots[closest], True) & holdout.hidden
        errors = [
            ((each.estimates - holdout.truth[:, None]).square() * cells[:, None]).sum((0, 2)).min()
            for each in found.predictions
        ]
        own = errors.pop(self.stage.estimators.index(estimator))
        return bool(own < MUCH_LESS * min(errors))

    @cached_property
    def _errors(self) -> Tensor:
        """Each column's mean squared error, and the same from its Gaussian log score; (2, columns).

        The second is the error of a constant variance that would score as the cells' own ones do.
        """
        encoding, (holdout, found, *_) = self.stage.encoding, self.validation
        mean, least = self.blend.mean(found), NEGLIGIBLE * self.stage.marginals.variance
        squares = (mean - holdout.truth).square() + least
        plain = holdout.mean(squares)
        variance = self.blend.raw_variance(found, mean) + 0.1 * plain
        scored = holdout.mean(squares / variance) * holdout.mean(variance.log()).exp()
        errors = torch.stack([plain, scored.minimum(plain)], 1).nan_to_num(1.0)
        return totals_by(encoding.source, errors, len(encoding.first)).T


def select(kinds: Sequence[type[Estimator]], trial: Trial) -> Trial:
    """Add each kind that applies, and grow it for as long as it earns its price."""
    training = trial.training
    for kind in kinds:
        before = trial
        candidate = kind.fit(training, before.so_far) if kind.applies(training) else None
        while candidate is not None:
            larger = trial.adding(candidate)
            if _earns(candidate, larger, trial):
                trial = larger
            elif not larger.has_near_copies(candidate):
                break
            candidate = candidate.grown(training, before.so_far)
    # What a row's own cells gave may be worth nothing beside the rows around it.
    for estimator in trial.stage.row_wise[1:] if trial.stage.contextual else ():
        if estimator.price(training, trial.stage) is not None:
            smaller = trial.without(estimator)
            trial = trial if _earns(estimator, trial, smaller) else smaller
    return trial


def _earns(estimator: Estimator, having: Trial, lacking: Trial) -> bool:
    price = estimator.price(having.training, lacking.stage)
    return price is None or having.gain_over(lacking) >= price
