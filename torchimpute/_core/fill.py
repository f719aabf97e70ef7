"""The method, from top to bottom: encode, search, regress, blend, clip."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import Options
from .chunks import Work, run_chunks
from .encoding import FARTHEST, Encoding, any_in_row
from .local import Rows
from .reference import Reference
from .stages import Stages

DEFAULT_NEIGHBORS = {"auto": 64, "rlls": 20, "lls": 20, "knn": 5}
EVEN_SHARE = 0.2  # of a feature's weight in the search, whatever its relevance


class Guess(NamedTuple):
    """The method's answer for encoded rows."""

    estimates: Tensor  # (rows, estimates, features) to be blended
    variance: Tensor  # (rows, features) before calibration
    alpha: Tensor  # (rows, features)
    fallback: Tensor  # (rows,) True where the row has no evidence or no donor


class Filled(NamedTuple):
    values: Tensor
    std: Tensor
    alpha: Tensor
    neighbors: Tensor
    fallback: Tensor


class Filler(NamedTuple):
    """A fitted reference, and how to fill rows from it."""

    reference: Reference
    options: Options
    stages: Stages

    def search(self, z: Tensor, observed: Tensor, n_gaps: int, memory: int) -> Rows:
        """Find each row's neighbours, weighing features by their relevance to its gaps."""
        reference, gaps = self.reference, ~observed
        weights = (observed & (reference.encoding.scale > 0)).double()
        if reference.relevance.numel():
            weights = weights * (gaps.double() @ (reference.relevance + EVEN_SHARE))
            weights = weights / weights.amax(1, keepdim=True).clamp_min(EVEN_SHARE)
        k = self.n_neighbors
        asked = k + (self.options.method == "auto")  # one more marks the edge
        reached = min(asked, len(reference.donors))
        found = self.stages.search(
            z.detach(), weights, gaps, reference.donors, reference.known, reached, memory
        )
        if reached < asked:
            found = torch.nn.functional.pad(found, (0, asked - reached), value=-1)
        return Rows(z, observed, weights, found, n_gaps)

    def guess(self, rows: Rows) -> Guess:
        """Estimate the gaps from the neighbours and, by default, from the Gaussian too."""
        reference = self.reference
        estimates, variance, alpha = self.stages.estimate(rows, reference, self.options)
        fallback = (rows.neighbors[:, 0] < 0) | (rows.weights.sum(1) == 0)
        if reference.precision.numel():
            overall, _ = self.stages.condition(
                rows.z, rows.observed, reference.mean, reference.precision, rows.n_gaps, False
            )
        else:
            overall = reference.mean.expand_as(rows.z)
        if self.options.method == "auto":
            estimates = torch.cat([estimates, overall[:, None]], 1)
        estimates = torch.where(fallback[:, None, None], reference.average, estimates)
        return Guess(estimates, variance, alpha, fallback)

    def blend(self, estimates: Tensor) -> Tensor:
        """Clip each estimate to the bounds, and take their validated convex combination."""
        return (self.clip(estimates) * self.reference.blend).sum(1)

    def answer(self, x: Tensor, z: Tensor) -> Tensor:
        """x with its gaps taken from z, inside the bounds and the range of x's dtype."""
        values = self.reference.encoding.decode(z).clamp(*self.reference.bounds)
        largest = torch.finfo(x.dtype).max
        return torch.where(x.isnan(), values.clamp(-largest, largest).to(x.dtype), x)

    def consider(self, x: Tensor, n_gaps: int, memory: int) -> Guess:
        """The estimates for a chunk of rows."""
        return self.guess(self.search(*self.reference.encoding.encode(x), n_gaps, memory))

    def fill(self, x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor]:
        """A chunk of rows, filled."""
        return (self.answer(x, self.blend(self.consider(x, n_gaps, memory).estimates)),)

    def explain(self, x: Tensor, n_gaps: int, memory: int) -> Filled:
        """A chunk of rows, filled, with what lies behind each fill."""
        encoding, missing = self.reference.encoding, x.isnan()
        rows = self.search(*encoding.encode(x), n_gaps, memory)
        guess = self.guess(rows)
        z = self.blend(guess.estimates)
        chosen = encoding.choose(z)
        std = (self.variance(guess).sqrt() * encoding.scale).gather(1, chosen)
        std = std.where(missing, 0.0).clamp_max(torch.finfo(x.dtype).max)
        alpha = guess.alpha.gather(1, chosen)
        if not self.options.standardize:
            alpha = alpha * encoding.scale.max().square()
        alpha = alpha.where(missing & (alpha > 0) & ~guess.fallback[:, None], torch.nan)
        found = rows.neighbors[:, : self.n_neighbors]
        unused = guess.fallback | rows.observed.all(1)
        neighbors = self.reference.rows[found].where((found >= 0) & ~unused[:, None], -1)
        lone = guess.fallback & ~rows.observed.all(1)  # a constant column needs no neighbours
        fallback = lone | missing.all(1) | (missing & encoding.empty).any(1)
        return Filled(self.answer(x, z), std.to(x.dtype), alpha, neighbors, fallback)

    def clip(self, z: Tensor) -> Tensor:
        encoding = self.reference.encoding
        ends = (self.reference.bounds[:, encoding.source] - encoding.offset) / encoding.scale
        ends = ends.where(encoding.scale > 0, 0.0).clamp(-FARTHEST, FARTHEST)
        return z.clamp(ends[0], ends[1])

    def raw_variance(self, guess: Guess) -> Tensor:
        """The neighbours' scatter plus the disagreement between the estimates."""
        spread = (self.clip(guess.estimates) - self.blend(guess.estimates)[:, None]).square()
        return guess.variance + (spread * self.reference.blend).sum(1)

    def variance(self, guess: Guess) -> Tensor:
        """The calibrated predictive variance; for a fallback, the column's own."""
        gain, floor, whole = self.reference.noise
        return torch.where(guess.fallback[:, None], whole, gain * self.raw_variance(guess) + floor)

    def having(self, **tensors: Any) -> "Filler":
        """This filler with some of its reference's tensors replaced."""
        return self._replace(reference=self.reference._replace(**tensors))

    @property
    def n_neighbors(self) -> int:
        wanted = self.options.n_neighbors or DEFAULT_NEIGHBORS[self.options.method]
        return min(wanted, len(self.reference.donors))

    def row_bytes(self, n_gaps: int) -> int:
        """An upper bound on the working memory of one row, apart from the search."""
        k, width = self.n_neighbors + 1, self.reference.donors.shape[1]
        cells = 32 * width + 4 * k
        if not self.stages.fused:
            n, penalties = min(k, width), len(self.reference.alphas)
            cells += 8 * k * (width + n_gaps) + penalties * (3 * n + 8) * (n_gaps + 1)
            cells += 4 * n * n + (4 * n_gaps * width if self.reference.precision.numel() else 0)
        return 8 * cells

    def over(
        self, work: Work, x: Tensor, *more: Tensor, cost: int = 1
    ) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """Run `work`, which takes `cost` times the memory of a fill, over x's incomplete rows."""
        encoding, device = self.reference.encoding, self.reference.donors.device
        if x.device != device:
            encoding = Encoding(*(tensor.to(x.device) for tensor in encoding))
        gaps = torch.cat([_count_gaps(part, encoding) for part in x.split(self._block)])
        return run_chunks(
            work, (x, *more), gaps, lambda n: cost * self.row_bytes(n), self.options, device
        )

    @property
    def _block(self) -> int:
        return max(1, (self.options.memory_limit or 2**30) // 64 // self.reference.donors.shape[1])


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
    out = Filled(
        x.clone(memory_format=torch.contiguous_format),
        x.new_zeros(x.shape),
        x.new_full(x.shape, torch.nan, dtype=torch.float64),
        x.new_full((len(x), filler.n_neighbors), -1, dtype=torch.long),
        x.new_zeros(len(x), dtype=torch.bool),
    )
    for rows, parts in filler.over(filler.explain, x):
        for whole, part in zip(out, parts, strict=True):
            whole[rows] = part
    return out
