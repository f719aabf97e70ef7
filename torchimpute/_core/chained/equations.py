"""Each column's distribution given the rest of its row, and a Gibbs sampler over those.

A column's values are cut into a few bins, or each is a bin of its own. With the row's predictors u,

    P(bin) ∝ exp(intercept[bin] + Σ coefficient · statistic[bin] · u[a] · u[b])

summed over a few terms (Rathouz and Gao, 2009). The intercepts give the column its own shape,
heaps and all. A number's statistics are z, z² and whether it is the heap; a category's are its
indicators. That covers normal, logistic and multinomial regression, with interactions. It also
covers a predictor whose square drives an outcome, and which has two modes given that outcome.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.special import ndtr, ndtri

from .. import noise
from ..batch import Batch
from ..columnwise import positions
from ..constants import TINY
from ..encodings.encoding import Encoding
from ..matching import cumulate, pick
from ..parts import Form, Part
from ..rules.support import FEW
from ..seeded import mix, to_uniform, uniforms

HEAP = 0.1  # of a column's values
MOST_SHIFT = 4.0  # of a logit, by the coefficients' error
LINEAR_RANGE = 4.0  # of a normal column; heavier tails get less


@dataclass(frozen=True, eq=False)
class Equation(Part):
    name = "equation"

    column: int
    values: Annotated[Tensor, Form("bins", None)]  # from evenly through each bin
    own: Annotated[Tensor, Form("own", below="predictors")]  # those that stand for this column
    # Each bin's means of those, and then any further statistics.
    statistics: Annotated[Tensor, Form("bins", "statistics")]
    kinds: Annotated[Tensor, Form("terms", below="statistics")]  # each term's statistic
    pairs: Annotated[Tensor, Form(2, "terms", below="predictors")]
    coefficients: Annotated[Tensor, Form(None)]  # the intercepts come first
    # The lower triangle of R, row by row, where RᵀR is the covariance of their error.
    root: Annotated[Tensor, Form(None, dtype=torch.float32)]

    def is_consistent(self) -> bool:
        count = len(self.values) + len(self.kinds)
        counted = len(self.coefficients) == count and 2 * len(self.root) == count * (count + 1)
        return counted and self.values.numel() > 0 and len(self.own) <= self.statistics.shape[1]

    def products(self, predictors: Tensor) -> Tensor:
        """u[a] · u[b] for each term; (terms, ...) from (predictors, ...)."""
        a, b = (predictors.index_select(0, own) for own in self.pairs)
        return a.mul_(b)

    def logits(self, products: Tensor, coefficients: Tensor) -> Tensor:
        """(..., bins) from (terms, ...). For draws, the coefficients may be (..., draws, 1)."""
        intercepts, slopes = coefficients.movedim(0, -1).tensor_split([len(self.values)], -1)
        # There are far fewer statistics than terms or bins, so the terms are summed for each first.
        slopes = slopes[..., None] * one_hot(self.kinds, self.statistics.shape[1])
        sums = products.movedim(0, -1) @ (slopes if slopes.ndim == 2 else slopes.squeeze(-3))
        return (sums @ self.statistics.T).add_(intercepts)

    def errors(self, seeds: Tensor) -> Tensor:
        """(coefficients, draws). All the rows of a draw share them, as Rubin's rules need."""
        count = len(self.coefficients)
        if not len(self.root):  # it is still being learnt
            return self.coefficients.new_zeros(count, len(seeds))
        root = self.coefficients.new_ones(count, count).tril()
        root = root.masked_scatter(root > 0, self.root.double())
        return (ndtri(uniforms(mix(seeds, noise.EQUATIONS, self.column), count)) @ root).T

    def probabilities(self, predictors: Tensor, errors: Tensor) -> Tensor:
        """Of the bins, with these errors in the coefficients; (..., bins).

        The errors are normal only near the estimate, and must not make a hopeless bin likely.
        """
        products = self.products(predictors)
        logits, shifts = (self.logits(products, own) for own in (self.coefficients, errors))
        shifts -= (logits.softmax(-1) * shifts).sum(-1, keepdim=True)
        return shifts.clamp_(-MOST_SHIFT, MOST_SHIFT).add_(logits).softmax(-1)

    def value_in(self, bins: Tensor, uniform: Tensor, smooth: Tensor) -> Tensor:
        """A value from within each bin, which lies between two known ones if it is `smooth`."""
        last = self.values.shape[1] - 1
        place = (uniform * (last + 1) - 0.5).clamp(0, last)
        place = place.where(smooth, place.round())
        under, over = (self.values[bins, end.long()] for end in (place.floor(), place.ceil()))
        return under.lerp(over, place.frac())


@dataclass(frozen=True, eq=False)
class Equations(Part):
    name = "equations"

    heaped: Annotated[Tensor, Form("heaps", below="columns")]
    heaps: Annotated[Tensor, Form(2, "heaps")]  # each one's value, and its share of the column
    # In deviations. Past it a predictor grows by its log, lest a few far rows set the terms.
    linear_range: Annotated[Tensor, Form("features")]
    equations: tuple[Equation, ...] = ()
    sweeps: int = 2

    @classmethod
    def for_table(cls, x: Tensor, encoding: Encoding) -> Self:
        """No equation yet. A heap is a common value in a column that has more than a few."""
        found = []
        for j in positions(encoding.numbers):
            values, counts = x[:, j][~x[:, j].isnan()].unique(return_counts=True)
            if len(values) > FEW and (share := counts.max() / counts.sum()) >= HEAP:
                found.append([j, values[counts.argmax()], share])
        table = x.new_tensor(found).view(-1, 3).T
        z, known = encoding.encode(x)
        counts = known.sum(0).clamp_min(1)
        shape = (z.abs().sum(0) / counts).square() / (z.square().sum(0) / counts + TINY)
        return cls(table[0].long(), table[1:].contiguous(), LINEAR_RANGE * shape * math.pi / 2)

    @property
    def columns(self) -> list[int]:
        return [each.column for each in self.equations]

    def predictors(self, x: Tensor, encoding: Encoding, batch: Batch) -> Tensor:
        """1, the features, whether each heaped column is at its heap, and the unit's levels.

        They are (predictors, ...), for x of (..., columns), which completes a prepared batch.
        """
        shape, x = x.shape[:-1], x.flatten(0, -2)
        z = encoding.encode(x)[0]
        excess = (z.abs() - self.linear_range).clamp_min(0)
        value, share = self.heaps
        at_heap = (x[:, self.heaped].float() == value.float()).double()
        parts = z[:, :1] * 0 + 1, z - z.sign() * (excess - excess.log1p()), 2 * (at_heap - share)
        levels = batch.prepared.get("noise.unit_levels")
        more = [] if levels is None else [levels.expand(*shape, -1).flatten(0, -2)]
        return torch.cat([part.T for part in (*parts, *more)]).unflatten(1, shape)

    def redraw(self, drawn: Tensor, batch: Batch, encoding: Encoding) -> Tensor:
        """The batch's draws, (draws, rows, columns), with new values where there is an equation."""
        assert batch.draw_seeds is not None
        gaps, seeds = batch.x.isnan(), noise.seeds(batch, noise.EQUATIONS).T
        state, drawn = self.predictors(drawn, encoding, batch), drawn.clone()
        several, largest = gaps.sum(1) > 1, torch.finfo(drawn.dtype).max
        errors = [each.errors(batch.draw_seeds)[..., None] for each in self.equations]
        for sweep in reversed(range(self.sweeps)):
            for each, own in zip(self.equations, errors, strict=True):
                # A row with one gap has nothing to settle, and needs only the last sweep.
                (rows,) = (gaps[:, each.column] & (several | (sweep == 0))).nonzero().unbind(1)
                keys = mix(seeds[:, rows], sweep, each.column)
                cdf = cumulate(each.probabilities(state.index_select(2, rows), own))
                feature = encoding.first[each.column]
                uniform = to_uniform(keys) if sweep else _uniform(keys, batch, rows, feature)
                bins = pick(cdf, uniform[..., None])[..., 0]
                for place, means in zip(each.own.tolist(), each.statistics.T, strict=False):
                    state[place][:, rows] = means[bins]
                if sweep == 0:
                    uniform, smooth = to_uniform(mix(keys, 0)), encoding.numbers[each.column]
                    values = each.value_in(bins, uniform, smooth)
                    values = values.clamp(*encoding.bounds[:, each.column]).clamp(-largest, largest)
                    drawn[:, rows, each.column] = values.to(drawn.dtype)
        return drawn


def _uniform(keys: Tensor, batch: Batch, rows: Tensor, feature: Tensor) -> Tensor:
    """For the last sweep; (draws, rows). A unit's rows share the error of its level."""
    if "noise.unit_scores" not in batch.prepared:
        return to_uniform(keys)
    share, common = (
        batch.prepared[f"noise.unit_{name}"][rows, ..., feature] for name in ("shares", "scores")
    )
    return ndtr(share.sqrt() * common.T + (1 - share).sqrt() * ndtri(to_uniform(keys)))
