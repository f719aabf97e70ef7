"""Filling, from top to bottom: encode, search, estimate, blend, decode."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.columnwise import any_in_row
from .._core.encodings import Encoding
from .._core.estimators.contract import GlobalEstimator, Prediction, Rows
from .._core.linalg.ridge import TINY
from .._core.search.neighbors import Search
from .._options import Options
from .._runtime.chunks import Work, collect, run_chunks
from .model import Model


class Guess(NamedTuple):
    """What the estimators say about encoded rows."""

    estimates: Tensor  # (rows, estimates, features) inside the bounds
    variance: Tensor  # (rows, features) before blending and calibration
    alpha: Tensor  # (rows, features)
    fallback: Tensor  # (rows,) True where the row has no evidence or no donor
    unfounded: Tensor  # (rows, features) those rows, and gaps never seen with the row's evidence


class Answer(NamedTuple):
    """Their blend."""

    z: Tensor  # (rows, features)
    variance: Tensor  # (rows, features) calibrated
    alpha: Tensor  # (rows, features) NaN where there was none
    neighbors: Tensor  # (rows, K) rows of the fitted table; -1 where none was used
    unfounded: Tensor  # (rows, features) True at the gaps that had nothing to go on


class Filled(NamedTuple):
    values: Tensor
    std: Tensor
    alpha: Tensor
    neighbors: Tensor
    fallback: Tensor

    @staticmethod
    def of_complete(x: Tensor, k: int) -> "Filled":
        """What x's complete rows come to."""
        return Filled(
            x.clone(memory_format=torch.contiguous_format),
            x.new_zeros(x.shape),
            x.new_full(x.shape, torch.nan, dtype=torch.float64),
            x.new_full((len(x), k), -1, dtype=torch.long),
            x.new_zeros(len(x), dtype=torch.bool),
        )


class Filler(NamedTuple):
    """A model that is ready to fill chunks of rows, on its own device."""

    model: Model
    options: Options  # only those of the machine are read
    backend: Backend
    search: Search

    @staticmethod
    def prepare(model: Model, options: Options, backend: Backend) -> "Filler":
        reference = model.reference
        search = backend.twin("search", Search)
        return Filler(
            model, options, backend, search(reference.donors, reference.known, reference.searched)
        )

    def fill(self, x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor]:
        """A chunk of rows, filled."""
        rows = self.find_neighbors(x, n_gaps, memory)
        guess, encoding = self.guess(rows), self.model.encoding
        variance = self.variance(rows, guess) if encoding.warp else None  # which moves a log's mean
        return (encoding.fill_in(x, self.model.blend(guess.estimates), variance),)

    def find_neighbors(self, x: Tensor, n_gaps: int, memory: int) -> Rows:
        encoding, reference = self.model.encoding, self.model.reference
        z, observed = encoding.encode(x)
        gaps = ~observed
        weights = reference.weigh(observed & (encoding.scale > 0), gaps)
        found = self.search(z.detach(), weights, gaps, memory)
        if lacking := reference.k + reference.edge - reference.searched:
            found = torch.nn.functional.pad(found, (0, lacking), value=-1)
        return Rows(z, observed, weights, found, n_gaps, memory, reference, self.backend)

    def guess(self, rows: Rows) -> Guess:
        """Ask each estimator, or its kernel. A row with nothing to go on gets the means."""
        model, reference = self.model, self.model.reference
        predictions = [
            self.backend.twin(estimator.name, type(estimator).predict)(estimator, rows)
            for estimator in model.estimators
        ]
        estimates = torch.cat([prediction.estimates for prediction in predictions], 1)
        alpha = next(each.alpha for each in predictions if each.alpha is not None)
        total = rows.weights.sum(1)
        fallback = (rows.neighbors[:, 0] < 0) | (total == 0)
        unfounded = fallback[:, None].expand_as(rows.z)
        if reference.apart is not None:
            untested = (rows.weights @ reference.apart.double() > 0) & ~rows.observed
            estimates = torch.where(untested[:, None], self._overall(predictions), estimates)
            unfounded = unfounded | untested
        estimates = model.encoding.clip(
            torch.where(fallback[:, None, None], reference.mean, estimates)
        )
        return Guess(estimates, self._variance(predictions), alpha, fallback, unfounded)

    def answer(self, x: Tensor, n_gaps: int, memory: int) -> Answer:
        reference, rows = self.model.reference, self.find_neighbors(x, n_gaps, memory)
        guess, found = self.guess(rows), rows.neighbors[:, : reference.k]
        alpha = guess.alpha.where((guess.alpha > 0) & ~guess.fallback[:, None], torch.nan)
        unused = guess.fallback | rows.observed.all(1)
        neighbors = reference.rows[found].where((found >= 0) & ~unused[:, None], -1)
        unfounded = guess.unfounded & ~rows.observed  # a constant column needs no neighbours
        z = self.model.blend(guess.estimates)
        return Answer(z, self.variance(rows, guess), alpha, neighbors, unfounded)

    def explain(self, x: Tensor, n_gaps: int, memory: int) -> Filled:
        """A chunk of rows, filled, with what lies behind each fill."""
        filled = decode(x, self.answer(x, n_gaps, memory), self.model.encoding)
        return filled._replace(fallback=filled.fallback | x.isnan().all(1))

    def variance(self, rows: Rows, guess: Guess) -> Tensor:
        """The calibrated predictive variance; for an unfounded fill, the column's own."""
        calibration, whole = self.model.calibration, self.model.reference.variance
        raw = guess.variance + self.model.blend.disagreement(guess.estimates)
        calibrated = calibration(raw, nearest_distance(rows), whole)
        return torch.where(guess.unfounded, whole, calibrated).maximum(calibration.least)

    def over(
        self, work: Work, x: Tensor, *more: Tensor, cost: int = 1
    ) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """Run `work`, which takes `cost` times the memory of a fill, over x's incomplete rows."""
        encoding, device = self.model.encoding, self.model.device
        if x.device != device:
            encoding = encoding.to(x.device)
        block = max(1, (self.options.memory_limit or 2**30) // 64 // len(encoding.source))
        gaps = torch.cat([_count_gaps(part, encoding) for part in x.split(block)])
        return run_chunks(
            work, (x, *more), gaps, lambda n: cost * self.row_bytes(n), self.options, device
        )

    def row_bytes(self, n_gaps: int) -> int:
        """An upper bound on the working memory of one row, apart from the search."""
        reference, (n_estimates, width) = self.model.reference, self.model.blend.weights.shape
        own = sum(each.cells(reference, n_gaps, self.backend) for each in self.model.estimators)
        return 8 * (own + 8 * max(4, n_estimates) * width + 4 * (reference.k + 1))

    def _overall(self, predictions: list[Prediction]) -> Tensor:
        """An estimate that reads nothing into the donors' guesses; (rows, 1, features)."""
        for estimator, prediction in zip(self.model.estimators, predictions, strict=True):
            if isinstance(estimator, GlobalEstimator):
                return prediction.estimates[:, :1]
        return self.model.reference.mean

    def _variance(self, predictions: list[Prediction]) -> Tensor:
        """The mean of the variances that were given, each by its estimator's share of the blend."""
        counts = [estimator.n_estimates for estimator in self.model.estimators]
        given = [
            (prediction.variance, weights)
            for prediction, weights in zip(
                predictions, self.model.blend.weights.split(counts), strict=True
            )
            if prediction.variance is not None
        ]
        if len(given) == 1:
            return given[0][0]
        shares = torch.stack([weights.sum(0) + 1e-9 for _, weights in given])
        return (torch.stack([variance for variance, _ in given], 1) * shares).sum(1) / shares.sum(0)


def nearest_distance(rows: Rows) -> Tensor:
    """To each row's nearest donor, as a root mean square over its features; (rows,)."""
    reference = rows.reference
    squares = (reference.donors[rows.neighbors[:, 0]] - rows.z).square() * rows.weights
    return (squares.sum(1) / (rows.weights @ reference.variance + TINY) + TINY).sqrt()


def decode(x: Tensor, answer: Answer, encoding: Encoding) -> Filled:
    """An answer in x's columns and units."""
    missing, chosen = x.isnan(), encoding.choose(answer.z)
    std = encoding.deviations(answer.z.detach(), answer.variance.detach(), x.dtype)
    alpha = (answer.alpha.detach().gather(1, chosen) * encoding.alpha_unit).where(
        missing, torch.nan
    )
    fallback = answer.unfounded.any(1) | (missing & encoding.empty).any(1)
    values = encoding.fill_in(x, answer.z, answer.variance)
    return Filled(values, std.where(missing, 0.0), alpha, answer.neighbors, fallback)


def _count_gaps(x: Tensor, encoding: Encoding) -> Tensor:
    return (~encoding.observed(x)).sum(1, dtype=torch.int32).clamp_min(1) * any_in_row(x.isnan())


def fill(x: Tensor, filler: Filler) -> Tensor:
    """A copy of x with every gap filled."""
    out = x.clone(memory_format=torch.contiguous_format)
    with torch.inference_mode():  # a small batch's time is mostly dispatch
        for rows, (values,) in filler.over(filler.fill, x):
            out[rows] = values
    return out


def explain(x: Tensor, filler: Filler) -> Filled:
    """`fill`, with what lies behind each fill."""
    out = Filled.of_complete(x, filler.model.reference.k)
    collect(out, filler.over(filler.explain, x))
    return out
