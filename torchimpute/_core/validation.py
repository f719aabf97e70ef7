"""Fill a holdout's rows, and learn from its hidden cells how to blend and how sure to be."""

from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Batch
from .blend import Blend, Estimates
from .calibration import Calibration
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

    @staticmethod
    def of(runner: Runner, batch: Batch, holdout: Holdout, cells: Tensor) -> "Validation":
        """`batch` has the shown rows of the encoded `holdout`. The `cells` include the hidden."""
        stage, slots = runner.stage, cells.T.contiguous().cumsum(1).T * cells
        depth, counts = int(slots.max()) + 1, [each.n_estimates for each in stage.estimators]
        packed = holdout.truth.new_zeros(depth, sum(counts) + len(counts) + 1, cells.shape[1])
        tested, distances = torch.zeros_like(cells), torch.full_like(packed[0, 0, :1], torch.nan)
        distances, has_variance = distances.repeat(len(cells)), [False] * len(counts)

        def work(chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
            found, zeros = stage.estimate(chunk), torch.zeros_like(chunk.z)
            more = [*(each.variance for each in found.predictions), found.strata]
            has_variance[:] = [each is not None for each in more[:-1]]
            stacked = torch.stack([zeros if each is None else each.double() for each in more], 1)
            distance = found.by_neighbors.distance if found.by_neighbors else None
            distance = zeros[:, 0] if distance is None else distance
            return torch.cat([found.values, stacked], 1), found.unfounded, distance

        for rows, (table, unfounded, distance) in runner.over(work, batch):
            packed.scatter_(0, slots[rows, None].expand_as(table), table)
            tested[rows], distances[rows] = holdout.hidden[rows] & ~unfounded, distance
        packed[0] = 0
        truth, hidden = (
            part.new_zeros(depth, cells.shape[1]).scatter_(0, slots, part * cells)
            for part in (holdout.truth, tested)
        )
        values, variances, strata = packed.split([sum(counts), len(counts), 1], 1)
        each = zip(values.split(counts, 1), variances.unbind(1), has_variance, strict=True)
        predictions = [Prediction(own, variance if has else None) for own, variance, has in each]
        found = Estimates(values, predictions, ~hidden, strata[:, 0] if stage.contextual else None)
        holdout = holdout._replace(truth=truth, hidden=hidden)
        distances = distances.where(tested.any(1), torch.nan)
        return Validation(holdout, found, slots, distances, batch.x)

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
