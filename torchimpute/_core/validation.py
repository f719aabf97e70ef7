"""What hidden cells teach: how to weigh the features and the estimates, and how sure to be.

The cells are hidden before the pre-fill. Hidden later, they would leak into the donors' guesses.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .fill import Filler, Guess
from .resolvent import inverse
from .ridge import ROUNDING, TINY
from .seeded import some_rows, uniform

HIDDEN_SHARE = 0.1
MOST_ROWS = 4096
MOST_CELLS = 2**18
RELEVANCE_ROWS = 1024
LEAST_RELEVANCE = 0.05
PRIOR_CELLS = 30  # the weight of all the columns' experience beside one column's own
OUTLIER = 10.0  # a squared error this many times its column's mean counts half


class Trial(NamedTuple):
    """A bounded sample of the reference, with some of its observed cells hidden."""

    rows: Tensor  # (rows,) where the sample lies in the reference
    x: Tensor  # (rows, columns) with NaN at the hidden cells too
    truth: Tensor  # (rows, features)
    hidden: Tensor  # (rows, features)

    @staticmethod
    def of(x: Tensor, filler: Filler) -> "Trial":
        encoding = filler.reference.encoding
        most = min(MOST_ROWS, max(64, MOST_CELLS // len(encoding.source)))
        rows = some_rows(len(x), most, x.device)
        x = x[rows]
        usable = encoding.evidence(x) & (encoding.scale[encoding.first] > 0)
        hide = usable & (uniform(*x.shape, device=x.device) < HIDDEN_SHARE)
        hide &= (usable & ~hide).any(1, keepdim=True)
        truth, _ = encoding.encode(x)
        return Trial(rows, x.masked_fill(hide, torch.nan), truth, hide[:, encoding.source])

    def guess(self, filler: Filler) -> Guess:
        """The method's answer for the sample; a complete row has zeros."""
        count, width = self.truth.shape
        whole = Guess(
            self.truth.new_zeros(count, len(filler.reference.blend), width),
            self.truth.new_zeros(count, width),
            self.truth.new_zeros(count, width),
            self.hidden.new_zeros(count),
        )
        for rows, parts in filler.over(filler.consider, self.x):
            for table, part in zip(whole, parts, strict=True):
                table[rows] = part
        return whole

    def squared_errors(self, z: Tensor) -> Tensor:
        """(features,) the mean over each feature's hidden cells; NaN where it has none."""
        return ((z - self.truth).square() * self.hidden).sum(0) / self.hidden.sum(0)


def learn_relevance(trial: Trial, filler: Filler) -> Tensor:
    """Row j: each feature's squared mean local slope on feature j, scaled to a mean of 1."""
    reference = filler.reference

    def work(x: Tensor, n_gaps: int, memory: int) -> tuple[Tensor, Tensor]:
        rows = filler.search(*reference.encoding.encode(x), n_gaps, memory)
        pairs = (~rows.observed).double().T @ rows.observed.double()
        return filler.stages.slopes(rows, reference, filler.options), pairs

    slopes, pairs = torch.zeros_like(reference.precision), torch.zeros_like(reference.precision)
    x = trial.x[some_rows(len(trial.x), RELEVANCE_ROWS, trial.x.device)]
    for _, (summed, counted) in filler.over(work, x):
        slopes, pairs = slopes + summed, pairs + counted
    squares = (slopes / pairs.clamp_min(1)).square() + 1e-12  # a lesser slope is rounding
    return squares / squares.mean(1, keepdim=True) + LEAST_RELEVANCE


def learn_blend(trial: Trial, guess: Guess, filler: Filler) -> Tensor:
    """The convex weights with the least squared error on each column; (estimates, features)."""
    encoding = filler.reference.encoding
    errors = (filler.clip(guess.estimates) - trial.truth[:, None]) * trial.hidden[:, None]
    counts = trial.hidden.sum(0)
    sizes = errors.square().mean(1)
    damping = (1 + sizes / (OUTLIER * sizes.sum(0) / counts.clamp_min(1) + TINY)).rsqrt()
    errors = (errors * damping[:, None]).permute(2, 1, 0)
    own = errors @ errors.mT  # (features, estimates, estimates)
    if len(encoding.categorical):  # a column's indicators share their weights
        ends = own.cumsum(0)[encoding.first.roll(-1) - 1]
        own = ends.diff(dim=0, prepend=torch.zeros_like(ends[:1]))
    counts = counts[encoding.first, None, None]
    squares = own.diagonal(dim1=1, dim2=2)[..., None]
    pooled = (counts * own / (squares.mean(1, keepdim=True) + ROUNDING)).sum(0)
    pooled = pooled + torch.diag(pooled.diag() * 3 / counts.sum().clamp_min(1) + 1e-9)
    best = squares.amin(1, keepdim=True) / counts.clamp_min(1) + ROUNDING
    weights = _least_on_simplex(own + PRIOR_CELLS * best * pooled / pooled.diag().min())
    return weights[encoding.source].T.contiguous()


def _least_on_simplex(covariance: Tensor) -> Tensor:
    """argmin wᵀCw over w ≥ 0 with Σw = 1, by trying every support; (matrices, n)."""
    n, device = covariance.shape[1], covariance.device
    supports = (torch.arange(1, 2**n, device=device)[:, None] >> torch.arange(n, device=device)) & 1
    covariance = covariance / covariance.diagonal(dim1=1, dim2=2).amin(1)[:, None, None]
    kept = covariance[:, None] * (supports[:, None] * supports[..., None])
    kept = kept + torch.diag_embed(1 - supports + 1e-6 * kept.diagonal(dim1=2, dim2=3))
    weights = inverse(kept).sum(3) * supports
    precision = weights.sum(2).where((weights >= 0).all(2), 0.0)
    chosen = weights[torch.arange(len(weights), device=device), precision.argmax(1)]
    return chosen / chosen.sum(1, keepdim=True)


def calibrate(trial: Trial, guess: Guess, filler: Filler) -> Tensor:
    """Scale the variances so that ± 1.645 deviations cover 90% of the hidden cells.

    A category keeps its raw variance: its errors are too far from normal for a quantile to help.
    """
    reference = filler.reference
    judged = trial.hidden & ~guess.fallback[:, None] & reference.encoding.level.isnan()
    whole = reference.noise[2]
    raw = filler.raw_variance(guess).where(judged, torch.nan)
    floor = 0.05 * raw.nanmedian(0).values.nan_to_num() + 1e-12 * whole
    ratios = (filler.blend(guess.estimates) - trial.truth).square() / (raw + floor + TINY)
    own, pooled = (
        (part.nanquantile(0.9, dim=0) / 1.645**2).nan_to_num(1.0).clamp(1e-4, 1e4).log()
        for part in (ratios, ratios.flatten())
    )
    counts = judged.sum(0)
    pooled = pooled * counts.sum() / (counts.sum() + 5)
    gain = ((counts * own + PRIOR_CELLS * pooled) / (counts + PRIOR_CELLS)).exp()
    gain = gain.where(reference.encoding.level.isnan(), 1.0)
    return torch.stack([gain, gain * floor, whole])
