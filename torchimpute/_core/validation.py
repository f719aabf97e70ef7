"""Fill a holdout's rows, and learn from its hidden cells how to blend and how sure to be."""

from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Batch
from .blend import Blend, Estimates
from .calibration import Calibration
from .columnwise import any_in_row
from .estimator import Chunk, Estimator, Prediction
from .holdout.holdout import Holdout
from .runner import Runner
from .stage import Stage
from .training import Training


class Validation(NamedTuple):
    """The estimates at some cells of a holdout.

    To spare memory, each feature's cells are moved up to rows 1, 2, 3 and so on. Row 0 stays empty.
    """

    holdout: Holdout  # packed alike, and without the cells that no estimator could say anything of
    found: Estimates
    slots: Tensor  # (rows, features) where each cell went; 0 for the others
    distances: Tensor  # (rows,) to the nearest donor; NaN for a row with no cell to judge by
    shown: Tensor  # (rows, columns) the rows that were filled
    estimates: Tensor | None  # (rows, estimates, features) at all their gaps, if donors want them

    @staticmethod
    def of(runner: Runner, batch: Batch, holdout: Holdout) -> "Validation":
        """`batch` has the shown rows of the encoded `holdout`."""
        stage, cells = runner.stage, holdout.hidden
        slots = cells.T.contiguous().cumsum(1).T * cells
        depth, counts = int(slots.max()) + 1, [each.n_estimates for each in stage.estimators]
        packed = holdout.truth.new_zeros(depth, sum(counts) + len(counts) + 3, cells.shape[1])
        distances, has_variance = packed.new_full((len(cells),), torch.nan), [False] * len(counts)
        estimates = None
        if stage.reference and not stage.contextual:
            estimates = packed.new_zeros(len(cells), sum(counts), cells.shape[1])

        def work(chunk: Chunk) -> tuple[Tensor, ...]:
            found, zeros = stage.estimate(chunk), torch.zeros_like(chunk.z)
            more = [*(each.variance for each in found.predictions), found.strata]
            has_variance[:] = [each is not None for each in more[:-1]]
            distance = found.by_neighbors.distance if found.by_neighbors else None
            distance = zeros[:, 0] if distance is None else distance
            more = [zeros if each is None else each for each in more]
            return found.values, distance, ~found.unfounded, *more  # type: ignore[arg-type]

        for rows, (values, distance, founded, *more) in runner.over(work, batch):
            row, feature = (own := cells[rows]).nonzero().unbind(1)
            others = [each[row, feature].double() for each in (*more, founded)]
            others.append(holdout.truth[rows[row], feature])
            table = torch.cat([values[row, :, feature], torch.stack(others, 1)], 1)
            packed[slots[rows[row], feature], :, feature] = table
            distances[rows] = distance.where(any_in_row(own & founded), torch.nan)
            if estimates is not None:
                estimates[rows] = values
        values, variances, rest = packed.split([sum(counts), len(counts), 3], 1)
        strata, hidden, truth = rest[:, 0], rest[:, 1] > 0, rest[:, 2]
        each = zip(values.split(counts, 1), variances.unbind(1), has_variance, strict=True)
        predictions = [Prediction(own, variance if has else None) for own, variance, has in each]
        found = Estimates(values, predictions, ~hidden, strata if stage.contextual else None)
        holdout = holdout._replace(truth=truth, hidden=hidden)
        return Validation(holdout, found, slots, distances, batch.x, estimates)

    def without(self, stage: Stage, dropped: Estimator) -> "Validation":
        """What the stage's other estimators found."""
        kept = [each is not dropped for each in stage.estimators]
        predictions = list(compress(self.found.predictions, kept))
        values = torch.cat([each.estimates for each in predictions], 1)
        found = self.found._replace(values=values, predictions=predictions)
        return self._replace(found=found, distances=self.distances * 0)

    def blend(self, stage: Stage) -> Blend:
        return Blend.fit(self.found, self.holdout, stage.encoding, stage.estimators)

    def calibrated(self, blend: Blend, stage: Stage, training: Training) -> Blend:
        mean, count = blend.mean(self.found), sum(each.n_estimates for each in stage.row_wise)
        calibration = Calibration.fit(
            mean, blend.raw_variance(self.found, mean), self.found.strata, self.distances,
            blend.weights[:, :count].sum(1), self.holdout, training,
        )  # fmt: skip
        return blend.replace(calibration=calibration)


def first_guesses(runner: Runner, x: Tensor, z: Tensor) -> Tensor:
    """z, the encoded rows of x, with the stage's fills at x's gaps.

    If it has no blend, or one that needs other rows, they are its first estimate.
    """
    stage = runner.stage
    if stage.blend is None or stage.contextual:
        stage = stage.replace(estimators=stage.estimators[:1], blend=None)

    def work(chunk: Chunk) -> tuple[Tensor]:
        guess = stage.predict(chunk).z if stage.blend else stage.estimate(chunk).values[:, 0]
        return (chunk.z.where(chunk.observed, guess),)

    guessed = z.clone()
    for rows, (part,) in runner._replace(stage=stage).over(work, Batch(x), detailed=False):
        guessed[rows] = part
    return guessed
