"""Draws from the neighbours' residuals.

A draw is the fill plus two terms, scaled together to the calibrated deviation:

- The residuals of one neighbour, picked by its weight. One neighbour serves all of a row's gaps,
  so the draws keep the gaps' dependence and skew. A category is that neighbour's own as often as
  its probability allows, and a real value is taken at the rank of that neighbour's residual.
- A wild bootstrap of the fill itself: Σₖ ξₖ · weightₖ · residualₖ over the neighbours. Each donor
  has one normal multiplier ξ in a draw, whichever row uses it, so the fills err together, as
  Rubin's rules require.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr, ndtri

from ..._core import noise
from ..._core.constants import ROUNDING, TINY
from ..._core.donors import Reference
from ..._core.encodings.categories import Scores
from ..._core.encodings.encoding import Encoding
from ..._core.encodings.levels import Candidates
from ..._core.estimator import Chunk
from ..._core.gaps import Gaps
from ..._core.matching import WHOLE, cumulate, pick
from ..._core.noise import Donors, Noise
from ..._core.search.neighbors import gather
from ..._core.seeded import mix, to_uniform, uniforms
from ..._core.stage import Answer
from .neighborhood import LocalFit, Query

UNSEEN = 1.3  # on the bootstrap, which does not see the neighbours, λ and learnt weights vary
RARE = 0.03  # a category's share, below which a few neighbours are not made to carry it all
MOST_SHARED = 0.8  # of a rank's variance, for the fill's own error


class Scatter(NamedTuple):
    """How a chunk's rows may vary about their fills."""

    query: Query
    gaps: Gaps
    variance: Tensor  # (rows, features) calibrated
    shares: Tensor  # (rows, K)
    trust: Tensor  # (rows, K, n_gaps) the shares of the neighbours that observed each gap
    residuals: Tensor  # (rows, K, n_gaps)
    top_ups: Tensor  # (rows, K, n_gaps) the deviation that a guessed cell's residual lacks
    influence: Tensor  # (rows, K, n_gaps) of each neighbour's multiplier on the fill

    @staticmethod
    def of(reference: Reference, local: LocalFit, chunk: Chunk, answer: Answer) -> "Scatter":
        """A row that has no neighbours gets random donors, all equally near."""
        own, seeds, z = answer.estimates.by_neighbors, chunk.batch.row_seeds, answer.z
        assert own and own.neighbors is not None and own.alpha is not None and seeds is not None
        assert answer.variance is not None
        evidence = chunk.evidence & (own.neighbors[:, :1] >= 0)
        anyone = uniforms(mix(seeds, noise.DONORS), own.neighbors.shape[1]) * len(reference.donors)
        neighbors = own.neighbors.where(evidence.any(1, keepdim=True), anyone.long())
        query = Query.of(chunk, reference.weigh(evidence, ~chunk.observed), neighbors, reference)
        gaps = Gaps.of(chunk.observed, chunk.n_gaps)
        shares, residuals, leverage = local.residuals(query, own.alpha)
        if len(chunk.encoding.categorical):
            raked = _rake(shares, query, z, chunk.encoding)
            shares, residuals = raked, residuals - (raked - shares)[:, None] @ residuals

        # A donor's guessed cell scatters less than an observed one, so noise makes up the lack.
        guessed, squares = torch.zeros_like(residuals), residuals.square()
        if reference.known is not None:
            guessed = gaps.take(~gather(reference.known, neighbors.clamp_min(0))).double()
        trust = (1 + 1e-6 - guessed).mul_(shares[..., None])
        trust /= trust.sum(1, keepdim=True)
        scatter = shares[:, None] @ squares
        lack = (squares.mul_(trust).sum(1, keepdim=True) - scatter).clamp_min(0)
        top_ups = guessed.mul_((lack / (shares[:, None] @ guessed + TINY)).sqrt())
        top_ups.add_(ROUNDING**0.5)  # residuals that are only rounding have no shape to copy

        influence = (trust * leverage).mul_(residuals)
        variance = answer.variance.nan_to_num(posinf=0.0)
        total = scatter + lack + ROUNDING + UNSEEN**2 * influence.square().sum(1, keepdim=True)
        gain = (gaps.take(variance[:, None]) / total).sqrt()
        return Scatter(
            query, gaps, variance, shares, trust, residuals.mul_(gain), top_ups.mul_(gain),
            influence.mul_(UNSEEN * gain),
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ResidualNoise(Noise):
    chunk: Chunk
    scatter: Scatter
    picks: Tensor  # (rows, draws) among the neighbours
    # (rows, draws or 1, K) on their shares. It is a Bayesian bootstrap, which gives a column of
    # many levels the uncertainty of its few candidates.
    emphasis: Tensor
    shift: Tensor  # (rows, draws, n_gaps) of the fill, by its own error

    @staticmethod
    def of(reference: Reference, local: LocalFit, chunk: Chunk, answer: Answer) -> "ResidualNoise":
        scatter, batch = Scatter.of(reference, local, chunk, answer), chunk.batch
        assert batch.draw_seeds is not None
        shares, gaps = scatter.shares[:, None], scatter.gaps
        streams = mix(batch.draw_seeds[:, None], noise.MULTIPLIERS)
        multipliers = ndtri(to_uniform(mix(streams, scatter.query.neighbors[:, None])))
        uniform, emphasis = to_uniform(noise.seeds(batch, noise.PICKS)), torch.ones_like(shares)
        if chunk.encoding.scored:
            emphasis = -log_ndtr(multipliers)
            picks = pick(cumulate(_normalized(shares * emphasis)), uniform[..., None])[..., 0]
        else:
            picks = pick(cumulate(scatter.shares), uniform)

        shift, scores = multipliers @ scatter.influence, noise.normal_scores(batch, gaps.width)
        picked = picks[..., None].expand_as(shift)
        own = scatter.residuals.gather(1, picked) + scatter.top_ups.gather(1, picked) * gaps.take(
            scores
        )
        numbers = answer.z[:, None] + gaps.put(shift + own)
        return ResidualNoise(
            scores,
            numbers,
            chunk=chunk,
            scatter=scatter,
            picks=picks,
            emphasis=emphasis,
            shift=shift,
        )

    def probabilities(self, z: Tensor, encoding: Encoding) -> Tensor:
        """Given the neighbour that was picked.

        The neighbour's own category is kept as often as it can be while, over all the neighbours,
        the probabilities remain those of the fill (a maximal coupling).
        """
        scatter, query = self.scatter, self.scatter.query
        wanted = noise.category_probabilities(z[:, None] + scatter.gaps.put(self.shift), encoding)
        donors = gather(query.reference.donors, query.neighbors.clamp_min(0))
        own = noise.normalized(donors * encoding.scale + encoding.offset, encoding)
        offered = scatter.shares[:, None] @ own
        kept = own.gather(1, self.picks[..., None].expand_as(wanted)) * (
            wanted / offered
        ).clamp_max(1)
        rest = 1 - noise.by_column(kept, encoding)
        return kept + rest * noise.normalized(wanted - offered, encoding)

    def donors(self, row: Tensor, feature: Tensor) -> Donors:
        reference = self.scatter.query.reference
        found = self.scatter.query.neighbors[row].clamp_min(0)
        values = reference.values[found, self.chunk.encoding.source[feature, None]]
        shares = self.scatter.trust[row, :, self._slots(row, feature)] * ~values.isnan()
        return Donors(values, reference.donors[found, feature[:, None]], shares)

    def ranks(self, row: Tensor, feature: Tensor, response: Tensor) -> Tensor:
        """The two terms of a draw move its rank. Each neighbour owns a share of the ranks."""
        scatter, batch, slot = self.scatter, self.chunk.batch, self._slots(row, feature)
        assert batch.row_seeds is not None
        widths, picks = scatter.shares[row], self.picks[row]
        normal = ndtri(uniforms(mix(batch.row_seeds[row], noise.RANKS, feature), widths.shape[1]))
        residuals = scatter.residuals[row, :, slot] + scatter.top_ups[row, :, slot] * normal
        order = residuals.float().argsort(dim=1, stable=True)
        tops = cumulate(widths.gather(1, order)).double() / WHOLE
        tops = torch.zeros_like(tops).scatter(1, order, tops)
        within = to_uniform(mix(noise.seeds(batch, noise.RANKS)[row], feature[:, None]))
        rank = (tops.gather(1, picks) - within * widths.gather(1, picks)).clamp(1e-12, 1 - 1e-12)

        shared = scatter.influence[row, :, slot].square().sum(1, keepdim=True) + TINY
        weight = shared / (scatter.variance[row, feature, None] * response[:, None] ** 2 + TINY)
        weight = weight.clamp_max(MOST_SHARED)
        own = (1 - weight).sqrt() * ndtri(rank)
        return ndtr(own + (weight / shared).sqrt() * self.shift[row, :, slot])

    def levels(self, scores: Scores, candidates: Candidates, raw: Tensor) -> Tensor:
        """A neighbour's level, by a maximal coupling with the one that was picked."""
        shares, picks = self.scatter.shares, self.picks[..., None]
        candidates = self.scatter.query.levels(scores, shares)
        wanted = _normalized(candidates.probabilities(scores, raw)[:, None] * self.emphasis)
        offered = _normalized(shares[:, None] * self.emphasis)
        seeds = noise.seeds(self.chunk.batch, noise.CATEGORIES, scores.column)
        keep, other = uniforms(seeds, 2).split(1, 2)
        others = pick(cumulate(_normalized((wanted - offered).clamp_min(TINY))), other)
        kept = keep * offered.gather(2, picks) < wanted.gather(2, picks)
        return candidates.places_or_commonest(scores).gather(1, picks.where(kept, others)[..., 0])

    def _slots(self, row: Tensor, feature: Tensor) -> Tensor:
        """Where these cells lie among their rows' gaps."""
        return (~self.chunk.observed).cumsum(1)[row, feature] - 1


def _rake(shares: Tensor, query: Query, z: Tensor, encoding: Encoding) -> Tensor:
    """The shares, moved until the neighbours' categories have about the odds of the fills `z`.

    A draw can then keep its neighbour's categories, which go with that neighbour's residuals.
    """
    lost = encoding.level.isfinite() & ~query.observed
    donors = gather(query.reference.donors, query.neighbors.clamp_min(0))
    own = (donors * encoding.scale + encoding.offset).clamp(0, 1) * lost[:, None]
    wanted = (z * encoding.scale + encoding.offset).clamp(0, 1)[:, None] + RARE
    for _ in range(2):
        gain = own @ (wanted / (shares[:, None] @ own + RARE)).mT
        shares = _normalized(shares * (gain[..., 0] + 1e-6) / (own.sum(2) + 1e-6))
    return shares


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)
