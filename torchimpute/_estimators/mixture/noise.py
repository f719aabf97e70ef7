"""Draws from the mixture: a component by its share, and then the gaps from that component.

They are centred on the blend's fill and scaled to its calibrated deviation. Each draw also moves
the component itself by its sampling error, alike for all the rows that use it, so that their fills
err together as Rubin's rules require. With P = L Lᵀ learnt from n rows, the mean moves by
L⁻ᵀξ / √n and P by L W Lᵀ / √n, for standard normal ξ and symmetric W. To first order the gaps of a
row r, less the mean, then move by P_gg⁻¹ [L (ξ + W Lᵀr)]_g / √n.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ..._core import noise
from ..._core.constants import TINY
from ..._core.encodings.encoding import Encoding
from ..._core.estimator import Chunk
from ..._core.linalg.cholesky import factor
from ..._core.matching import cumulate, pick
from ..._core.noise import Noise
from ..._core.seeded import mix, to_uniform, uniforms
from ..._core.stage import Answer
from .components import Components

RANK = 4  # W is a sum of this many products of two vectors, which has the right covariance


@dataclass(frozen=True, kw_only=True)
class ComponentNoise(Noise):
    # Each is (rows, draws, features).
    shift: Tensor  # of the fill, by the component and its error
    within: Tensor  # standard normal: where the draw lies in its component

    @staticmethod
    def of(
        components: Components, known_shares: Tensor, chunk: Chunk, answer: Answer
    ) -> "ComponentNoise":
        assert answer.variance is not None and chunk.batch.draw_seeds is not None
        found, batch = components.given(chunk.z, chunk.observed, chunk.n_gaps), chunk.batch
        shares, gaps = found.shares(components.temperature), found.gaps
        picks = pick(cumulate(shares), to_uniform(noise.seeds(batch, noise.PICKS)))
        picked = torch.arange(len(picks), device=picks.device)[:, None], picks
        chosen, fills = found.chosen[picked], components.within_reach(found).permute(1, 2, 0)
        roots = found.root.permute(2, 3, 0, 1)
        root, between = roots[picked], fills - shares[:, None] @ fills

        scores = gaps.take(noise.normal_scores(batch, gaps.width))
        steps = (scores[..., None, :] @ root)[..., 0, :]
        own = steps * found.spread[picked].sqrt()[..., None]
        row = ((chunk.z - components.centre) * chunk.observed)[:, None] - components.means[chosen]
        row = row + gaps.put(fills[picked] + own / 2)  # so that the variance errs too
        error = gaps.take(_pull_of_error(components, chosen, row, chunk.batch.draw_seeds))
        error = (error[..., None, :] @ root.mT @ root)[..., 0, :]
        shift, error = gaps.put(between[picked]), gaps.put(error) * known_shares.rsqrt()
        # A probability stops at 0, and an error that was cut off there alone would raise it.
        encoding = chunk.encoding
        room = (answer.z[:, None] + shift + encoding.offset / (encoding.scale + TINY)).clamp_min(0)
        shift = shift + error.clamp(-room, room).where(encoding.level.isfinite(), error)

        inflation = 1 + chunk.evidence.sum(1, keepdim=True) / components.counts[found.chosen]
        variances = roots.square().sum(2) * (found.spread * inflation)[..., None]
        total = gaps.put(shares[:, None] @ (variances + between.square())) + TINY
        scores = (shift + gaps.put(own)) * total.rsqrt()
        deviation = answer.variance.nan_to_num(posinf=0.0).sqrt()[:, None]
        shift = shift * (deviation * total.rsqrt()).clamp_max(1)
        # The indicators of a column race for its level, which is fair only if they are independent.
        apart = noise.normal_scores(batch, gaps.width, 1)
        scores = apart.where(chunk.encoding.level.isfinite(), scores)
        within = gaps.put(steps / root.norm(dim=2).clamp_min(TINY))
        return ComponentNoise(scores, shift=shift, within=within)

    def probabilities(self, z: Tensor, encoding: Encoding) -> Tensor:
        """Given the component and the draw of the likeliest level's indicator.

        That level is taken where its indicator is high, and so goes with the row's other draws.
        """
        odds = noise.category_probabilities(z[:, None] + self.shift, encoding)
        likeliest = torch.zeros_like(z, dtype=torch.bool).scatter_(1, encoding.choose(z), True)
        taken = likeliest[:, None] & (ndtr(-self.within) < odds)
        is_taken = noise.by_column(taken.double(), encoding) > 0
        return noise.normalized(odds * (likeliest[:, None] == is_taken), encoding)


def _pull_of_error(components: Components, chosen: Tensor, row: Tensor, seeds: Tensor) -> Tensor:
    """L (ξ + W Lᵀr) / √n for the `chosen` components, (rows, draws); (rows, draws, features)."""
    count, width = components.means.shape
    keys = mix(seeds[:, None], noise.MULTIPLIERS, torch.arange(count, device=seeds.device))
    normals = ndtri(uniforms(keys, (2 * RANK + 1) * width)).view(len(seeds), count, -1, width)
    vectors = normals @ factor(components.precisions).mT / components.counts[:, None, None] ** 0.25
    own = vectors[torch.arange(len(seeds), device=seeds.device), chosen]
    mean, pairs = own[..., 0, :], own[..., 1:, :]
    projections = (pairs * row[..., None, :]).sum(3, keepdim=True).roll(RANK, 2)
    size = components.counts[chosen][..., None] ** 0.25
    return mean / size + (pairs * projections).sum(2) / math.sqrt(2 * RANK)
