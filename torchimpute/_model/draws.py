"""Plausible completions of a row, for multiple imputation.

A draw is the point fill plus two terms, scaled together to the calibrated deviation:

- The residuals of one neighbour, picked by its weight. One neighbour serves all of a row's gaps,
  so the draws keep the gaps' dependence and skew.
- A wild bootstrap of the fill itself: Σₖ ξₖ · weightₖ · residualₖ over the neighbours, and likewise
  over the estimates that were blended. Each donor and estimate has one normal multiplier ξ in a
  draw, whichever row uses it, so the fills err together, as Rubin's rules require.

Every random number is a hash of its place, so no draw depends on how the work is split.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from .._core.backend import Backend
from .._core.encodings import Encoding
from .._core.estimators.contract import Rows
from .._core.estimators.neighborhood import Neighborhood, Regression
from .._core.linalg.ridge import TINY, ridge
from .._core.search.neighbors import gather
from .._core.seeded import mix, to_uniform, uniforms
from .fill import Filler

UNSEEN = 1.3  # on the bootstrap, which does not see the neighbours, λ and learnt weights vary
FLAT = 1e-20  # a variance of the residuals below this is only rounding, and has no shape to copy
DRAWS, PICKS, MULTIPLIERS, TOP_UPS, CATEGORIES, STAND_INS = range(6)  # independent random streams


class Spread(NamedTuple):
    """How a chunk of rows may vary about its fills."""

    z: Tensor  # (rows, 1, features) the fills
    shares: Tensor  # (rows, K)
    donors: Tensor  # (rows, K, features)
    residuals: Tensor  # (rows, K, features)
    top_ups: Tensor  # (rows, K, features) the deviation that a guessed cell's residual lacks
    sources: Tensor  # (rows, K + estimates) what the multipliers belong to: donors, then estimates
    influence: Tensor  # (rows, K + estimates, features) of each multiplier on the fill


@torch.no_grad()
def draw(x: Tensor, filler: Filler, n: int, seed: Tensor) -> Tensor:
    """n copies of x, each with its gaps drawn at random; (n, rows, columns)."""
    encoding, device = filler.model.encoding, filler.model.device
    out = x.expand(n, -1, -1).clone(memory_format=torch.contiguous_format)

    def work(x: Tensor, places: Tensor, n_gaps: int, memory: int) -> tuple[()]:
        spread = _spread(x, mix(seed, STAND_INS, places), filler, n_gaps, memory)
        step = max(1, memory // (len(x) * (80 * spread.shares.shape[1] + 200 * spread.z.shape[2])))
        for start in range(0, n, step):
            keys = mix(seed, DRAWS, torch.arange(start, min(n, start + step), device=device))
            z = _vary(spread, keys, places, encoding).transpose(0, 1)
            values = encoding.fill_in(x.repeat(len(keys), 1), z.flatten(0, 1))
            out[start : start + step, places.to(out.device)] = values.view(-1, *x.shape).to(out)
        return ()  # n copies of a chunk need not fit in memory; a retry writes the same again

    plain = filler._replace(backend=Backend())  # the residuals come from torch, and take its memory
    for _ in plain.over(work, x, torch.arange(len(x), device=x.device), cost=2):
        pass
    return out


def _spread(x: Tensor, keys: Tensor, filler: Filler, n_gaps: int, memory: int) -> Spread:
    reference, blend = filler.model.reference, filler.model.blend
    rows = filler.find_neighbors(x, n_gaps, memory)
    guess = filler.guess(rows)
    variance = filler.variance(rows, guess).nan_to_num(posinf=0.0)
    lone = guess.fallback[:, None]  # random donors, all equally near, stand in for its neighbours
    anyone = (uniforms(keys, rows.neighbors.shape[1]) * len(reference.donors)).long()
    rows = rows._replace(neighbors=anyone.where(lone, rows.neighbors), weights=rows.weights * ~lone)
    near = Neighborhood.of(rows)
    fit = filler.model.local.regress(rows, near)
    residuals, shares = near.gaps.put(fit.residuals), fit.shares[..., None]

    # A donor's guessed cell scatters less than an observed one, so noise makes up the lack.
    guessed = torch.zeros_like(residuals)
    if reference.known is not None:
        guessed = (~gather(reference.known, rows.neighbors.clamp_min(0))).double()
    trust = shares * (1 - guessed + 1e-6)
    trust = trust / trust.sum(1, keepdim=True)
    lack = ((trust - shares) * residuals.square()).sum(1, keepdim=True).clamp_min(0)
    top_ups = (guessed * lack / (shares.mT @ guessed + TINY) + FLAT).sqrt()

    z = blend(guess.estimates)[:, None]
    dissent = (guess.estimates - z) * blend.weights.sqrt() * ~rows.observed[:, None]
    influence = UNSEEN * torch.cat([trust * _leverage(rows, near, fit) * residuals, dissent], 1)
    estimates = len(reference.donors) + torch.arange(dissent.shape[1], device=x.device)
    sources = torch.cat([rows.neighbors, estimates.expand(len(x), -1)], 1)

    own = shares.mT @ (residuals.square() + top_ups.square())
    shared = influence.square().sum(1, keepdim=True)
    gain = (variance[:, None] / (own + shared)).sqrt()
    residuals, top_ups, influence = residuals * gain, top_ups * gain, influence * gain
    return Spread(z, fit.shares, near.donors, residuals, top_ups, sources, influence)


def _leverage(rows: Rows, near: Neighborhood, fit: Regression) -> Tensor:
    """How much more than its share each neighbour counts, through the slopes; (rows, K, 1).

    A row at the rim of its neighbourhood leans on the slopes, and so on their error. A method
    without a penalty is treated as a plain mean.
    """
    design = near.differences * rows.weights.sqrt()[:, None]
    centre = fit.shares[:, None] @ design
    count = 1 / fit.shares.square().sum(1).clamp_min(1e-6)
    root = (fit.shares * count[:, None] + TINY).sqrt()[..., None]
    alpha = fit.alpha.where(near.gaps.real & (fit.alpha > 0), 1 / TINY).amin(1, keepdim=True)
    transposed = ((design - centre) * root).mT  # its ridge solution is A (AᵀA + λI)⁻¹ · row
    hat, _ = ridge(transposed, -centre.mT, None, alpha, count, relative=False, soft=False)
    return 1 + hat * count[:, None, None] / root


def _vary(spread: Spread, keys: Tensor, places: Tensor, encoding: Encoding) -> Tensor:
    """One draw of each row for each key; (rows, keys, features)."""
    width, places = spread.z.shape[2], places[:, None]
    multipliers = ndtri(to_uniform(mix(keys[:, None], MULTIPLIERS, spread.sources[:, None])))
    centre = spread.z + multipliers @ spread.influence
    ladder = (spread.shares * 2**52).long().cumsum(1)  # CUDA sums floats in no fixed order
    picks = torch.searchsorted(
        ladder, (to_uniform(mix(keys, PICKS, places)) * ladder[:, -1:]).long()
    )
    picks = picks[..., None].expand(-1, -1, width)
    normal = ndtri(uniforms(mix(keys, TOP_UPS, places), width))
    z = centre + spread.residuals.gather(1, picks) + spread.top_ups.gather(1, picks) * normal
    if not len(encoding.categorical):
        return z
    odds = _odds(centre, spread, picks, encoding)
    race = odds / -uniforms(mix(keys, CATEGORIES, places), width).log()  # its winner is a draw
    return z.where(
        encoding.level.isnan() | (encoding.scale == 0), (race - encoding.offset) / encoding.scale
    )


def _odds(centre: Tensor, spread: Spread, picks: Tensor, encoding: Encoding) -> Tensor:
    """Each category's probability, given the neighbour that was picked.

    The neighbour's own category is kept as often as it can be while, over all the neighbours, the
    probabilities remain those of the fill (a maximal coupling).
    """

    def by_column(features: Tensor) -> Tensor:
        sums = features.new_zeros(*features.shape[:2], len(encoding.first))
        return sums.index_add_(2, encoding.source, features)[..., encoding.source]

    def normalized(odds: Tensor) -> Tensor:
        odds = odds.clamp_min(TINY)
        return odds / by_column(odds)

    wanted, own = (
        normalized(z * encoding.scale + encoding.offset) for z in (centre, spread.donors)
    )
    offered = spread.shares[:, None] @ own
    kept = own.gather(1, picks) * (wanted / offered).clamp_max(1)
    return kept + (1 - by_column(kept)) * normalized(wanted - offered)
