"""Learn the chained equations of a table's incomplete columns, once draws or saving need them.

A fill is shrunk, smoothed and blended, and draws about it weaken slopes, curves and interactions.
So a column is drawn anew from an equation of its own, unless the fills predict it clearly better.
"""

from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from .._core.batch import Batch
from .._core.chained.equations import Equations
from .._core.chained.regression import Regression
from .._core.columnwise import extremes, totals_by
from .._core.constants import TINY
from .._core.encodings.encoding import Encoding
from .._core.holdout.duplicates import occurrences
from .._core.holdout.ranks import Ranks
from .._core.runner import Runner
from .._core.seeded import mix
from .._core.stage import Stage
from .._core.validation import Validation
from .inspection import Fit
from .predict import fill
from .sample import sample

MOST_ROWS, MOST_CELLS, MOST_EQUATIONS = 2**13, 2**18, 64
FEWEST_VALUES = 30
COMPLETED_ROWS, MOST_COPIES = 1500, 3  # a short table is completed several times, to lessen noise
# In deviations. A column with a lower error needs finer bins, and would hardly move in a sweep.
EXACT = 0.15
CLEARLY = 0.07  # the share by which the fills' error must be less than an equation's
PRIOR_CELLS = 60  # what the other columns' evidence on that is worth


@dataclass(frozen=True)
class Lesson:
    """What `fit` leaves for the equations to be learnt from. It is never saved."""

    table: Batch  # a sample of the rows
    shown: Batch  # the holdout's rows, with their numbers
    truth: Tensor
    validation: Validation

    @staticmethod
    def of(fit: Fit) -> "Lesson | None":
        """None where time, limits or the paper shape the draws, or no row may be held."""
        _, training, validation = fit
        options, keys = training.options, training.batch.keys
        plain = training.limits is None and (keys is None or keys.stamp is None)
        allowed = options.method == "auto" and options.keep_rows is not False
        if not (plain and allowed and training.is_narrow and validation):
            return None
        rows = training.first_rows(min(MOST_ROWS, MOST_CELLS // len(training.encoding.source)))
        table = Batch(training.x[rows].to(torch.float64, copy=True), keys and keys.take(rows))
        table = table._replace(own=training.numbers[rows] if keys else None)
        holdout = training.holdout if keys else training.sample
        if keys:  # the model knows named units by their hidden cells too
            keys = keys._replace(named=torch.zeros_like(keys.named)).take(holdout.rows)
        shown = Batch(validation.shown, keys, own=training.numbers[holdout.rows])
        return Lesson(table, shown, holdout.truth, validation) if table.x.isnan().any() else None

    def learn(self, runner: Runner) -> Equations | None:
        """None if no column gains by an equation."""
        stage, encoding, table = (
            runner.stage,
            runner.stage.encoding,
            _shuffled(self.table).to(runner.device),
        )
        equations, gaps = Equations.for_table(table.x, encoding), table.x.isnan()
        shown = self.shown._replace(x=self.shown.x.double()).to(runner.device)
        batch = _seeded(shown, runner, 1, 0)
        filled, truth = (
            equations.predictors(rows, encoding, batch)
            for rows in (fill(shown, runner), self.truth.to(shown.x))
        )
        errors = self._errors(stage, (filled - truth)[1 : 1 + len(encoding.source)].T)
        if not (columns := _worth_trying(table.x, encoding, errors)):
            return None

        alone = int(gaps.any(0).sum()) == 1  # then the rows that are learnt from are complete
        copies = min(max(COMPLETED_ROWS // len(gaps), 1), 1 if alone else MOST_COPIES)
        drawn, batch = (
            sample(table, [runner], copies, torch.tensor(0, device="cpu")),
            _seeded(table, runner, copies, 0),
        )
        completed, regressions, leads = (
            equations.predictors(drawn, encoding, batch),
            [],
            [],
        )
        for j in columns:
            regression = Regression.of(j, table.x[:, j], completed, equations, encoding)
            regression.grow(curves=False)
            regression.grow(curves=True)
            if regression.error > EXACT:
                regressions.append(regression)
                leads.append(_lead(regression, filled, truth, errors[:, j], encoding))
        if not leads or not (close := _close(*table.x.new_tensor(leads).T)).any():
            return None
        regressions = list(compress(regressions, close))

        for each in regressions if alone else ():
            each.grow(curves=True)  # the curves that were found let weaker ones in
        # The first completions were shrunk, and so were the terms that read them.
        for step in () if alone else (1, 2)[:copies]:
            batch = _seeded(table, runner, copies, step)
            so_far = equations.replace(equations=tuple(each.equation for each in regressions))
            drawn = so_far.redraw(drawn, batch, encoding)
            completed = equations.predictors(drawn, encoding, batch)
            for each in regressions:
                each.predictors = completed[..., ~gaps[:, each.equation.column]]
                if step == 1:
                    each.grow(curves=True)
                else:
                    each.maximize()
        return equations.replace(equations=tuple(each.finished() for each in regressions))

    def _errors(self, stage: Stage, final: Tensor) -> Tensor:
        """The fills' at the hidden cells, and NaN at the others; (rows, columns).

        The `final` model's, (rows, features), flatter it, and serve only for what it alone has.
        """
        holdout, found, slots, *_ = self.validation
        assert stage.blend is not None
        errors = stage.blend.to(slots.device).mean(found) - holdout.truth
        errors = errors.where(holdout.hidden, torch.nan).gather(0, slots).to(final.device)
        if stage.matches:
            errors[:, stage.matches.targets] = (final + 0 * errors)[:, stage.matches.targets]
        return totals_by(
            stage.encoding.source, errors.square().T, len(stage.encoding.first)
        ).T.sqrt()


def _shuffled(table: Batch) -> Batch:
    """In an order that follows from the rows' content, so that their own order does not matter."""
    keys = Ranks.of(table.x).keys() + (table.keys.unit if table.keys else 0)
    return table.take(mix(keys, occurrences(keys)).argsort())


def _seeded(batch: Batch, runner: Runner, n: int, seed: int) -> Batch:
    """Prepared for n draws."""
    rows, draws = (torch.arange(size, device=runner.device) for size in (len(batch.x), n))
    return runner.prepare(batch._replace(row_seeds=mix(rows, -1), draw_seeds=mix(draws, seed)))


def _worth_trying(x: Tensor, encoding: Encoding, errors: Tensor) -> list[int]:
    """The columns with the most gaps. Angles and categories of many levels have no equation."""
    gaps, (low, high) = x.isnan().sum(0), extremes(x)
    plain = (~encoding.level.isinf() & (encoding.scale > 0))[encoding.first] & (low < high)
    exact = errors.square().nanmean(0).sqrt() < EXACT
    gaps = gaps * (plain & ~exact & (len(x) - gaps >= FEWEST_VALUES))
    most = gaps.argsort(descending=True, stable=True)[:MOST_EQUATIONS]
    return sorted(most[gaps[most] > 0].tolist())


def _lead(
    regression: Regression, filled: Tensor, truth: Tensor, errors: Tensor, encoding: Encoding
) -> tuple[float, int]:
    """The share by which the fills' `errors` are less than the equation's, and their count.

    `filled` and `truth` are the holdout's predictors.
    """
    equation, hidden = regression.equation, ~errors.isnan()
    own = equation.own[equation.own <= len(encoding.source)]
    means, truth = equation.statistics[:, : len(own)], truth[own][:, hidden].T
    logits = equation.logits(equation.products(filled[:, hidden]), equation.coefficients)
    rounding = (truth[:, None] - means).square().sum(2).amin(1)
    squares = (logits.softmax(1) @ means - truth).square().sum(1) + rounding
    # Absolute errors favour sharp fills, but for a probability they would reward overconfidence.
    power = 2 if len(means) == 2 or len(own) > 1 else 1
    error = regression.optimism * squares.sqrt().norm(power) + TINY
    return max(float(1 - (errors[hidden].norm(power) + TINY) / error), -1), len(squares)


def _close(leads: Tensor, counts: Tensor) -> Tensor:
    """True where the fills have no clear lead. A few cells tell little, so other columns count."""
    others = leads.repeat(len(leads), 1).fill_diagonal_(0).quantile(0.5, 1, interpolation="lower")
    return leads.lerp(others, PRIOR_CELLS / (PRIOR_CELLS + counts)) < CLEARLY
