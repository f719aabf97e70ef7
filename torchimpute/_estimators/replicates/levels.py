"""The model of a row whose columns are replicates of a few conditions, and its posterior.

    y[j] = m[condition of j] + σ · (loadings[j] · f + ε[j]),    f and ε standard normal

A row has its own noise σ, and is of one of a few kinds. Its levels m are all equal, or they scatter
about a common level, or it is switched off in some conditions, where m lies under the limit. One
Gaussian cannot say that: it would give every row a small change, and none a large one.

σ and the levels take values on grids, so the posterior is a finite sum. Each node of the levels is
the mean of a narrow normal, so no fill is rounded to the grid.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.constants import LEAST_VARIANCE
from ..._core.linalg import ridge
from ..._core.linalg.gaussian import Moments
from ..._core.parts import Form, Part
from ..censored.detection import Detection


class RowPosterior(NamedTuple):
    """Of some rows. A group is a condition or, last of all, the whole row."""

    log_chance: Tensor  # (rows,) of the row's readings and gaps
    joint: Tensor  # (rows, 1 + kinds, noises, nodes) of its kind, σ and common level
    likelihood: Tensor  # (rows, conditions, noises, nodes) of each one's cells, given its level
    messages: Tensor  # (rows, conditions, kinds, noises, nodes) that, given the common level
    levels: Moments  # (rows, groups, noises, nodes) of a group's level about each node
    factors: Moments  # (rows, samples) of loadings · f + ε; the variance is in units of σ²


@dataclass(frozen=True, eq=False)
class Levels(Part):
    name = "condition_levels"

    members: Annotated[Tensor, Form("samples", "conditions")]  # 1 at each sample's condition
    loadings: Annotated[Tensor, Form("samples", None)]
    detection: Detection  # of the samples; low y are lost
    nodes: Annotated[Tensor, Form("nodes")]
    noises: Annotated[Tensor, Form("noises", 1)]  # σ²
    prior: Annotated[Tensor, Form("noises", "nodes")]  # of σ and the common level
    # Of the rows whose levels are equal, and of each other kind, from the least change to the most.
    shares: Annotated[Tensor, Form(None)]
    moves: Annotated[Tensor, Form("kinds", "nodes", "nodes")]  # P(own level | common level)

    def is_consistent(self) -> bool:
        return len(self.shares) == 1 + len(self.moves) and len(self.nodes) > 1

    @property
    def groups(self) -> Tensor:
        return pad(self.members, (0, 1), value=1.0)

    @property
    def blur(self) -> Tensor:
        """The variance of a level about each node."""
        return torch.gradient(self.nodes)[0].square() / 3

    @property
    def cavities(self) -> Moments:
        """Of a cell at each noise and node, if f is unknown; (noises · nodes, samples)."""
        variance = self.noises[..., None] * (1 + self.loadings.square().sum(1))
        pair = torch.broadcast_tensors(self.nodes[:, None], variance + self.blur[:, None] / 2)
        return Moments(*(part.flatten(0, 1) for part in pair))

    def posterior(self, y: Tensor, observed: Tensor) -> RowPosterior:
        """y is (rows, samples)."""
        factors, penalty = self._factors(y, observed.double())
        logs, levels = self._at_nodes(y - factors.mean, observed.double())
        peaks = logs[:, :-1].amax(3, keepdim=True).detach()
        likelihood = _exp(logs[:, :-1] - peaks)
        messages = (likelihood @ self.moves.flatten(0, 1).T).unflatten(3, self.moves.shape[:2])
        messages = messages.transpose(2, 3)
        joint = torch.cat([logs[:, -1:], messages.log().sum(1) + peaks.sum(1, keepdim=True)], 1)
        joint = joint - penalty[:, None, None, None] / self.noises / 2
        joint = joint + (self.shares[:, None, None] * self.prior).log()
        total = joint.logsumexp((1, 2, 3), keepdim=True)
        return RowPosterior(
            total.flatten(), _exp(joint - total), likelihood, messages, levels, factors
        )

    def marginals(self, found: RowPosterior) -> Tensor:
        """Of σ and each group's level; (rows, groups, noises, nodes).

        A cell's level is its condition's or else the whole row's, so those two sum to 1.
        """
        back = (found.joint[:, None, 1:] / found.messages).transpose(2, 3).flatten(3)
        own = back @ self.moves.flatten(0, 1) * found.likelihood
        return torch.cat([own, found.joint[:, :1]], 1)

    def _at_nodes(self, y: Tensor, seen: Tensor) -> tuple[Tensor, Moments]:
        """Each group's log likelihood and level at each node; (rows, groups, noises, nodes).

        About a node the log likelihood is taken to be quadratic, as that of the readings is.
        """
        cavity, groups = self.cavities, self.groups
        mean, variance = self.detection.given_missing(*cavity)
        logs, slope = self.detection.log_chance(*cavity), (mean - cavity.mean) / cavity.variance
        curvature = (1 - variance / cavity.variance) / cavity.variance
        # With less curvature, the quadratic would give some level a chance above 1.
        curvature = curvature.maximum(slope.square() / (LEAST_VARIANCE - 2 * logs))
        lost = (1 - seen)[:, None] * groups.T
        logs, slope, curvature = (
            (lost @ term.T).unflatten(2, self.prior.shape) for term in (logs, slope, curvature)
        )
        counts, sums, squares = ((seen * y**power @ groups)[..., None, None] for power in range(3))
        squares = squares - 2 * sums * self.nodes + counts * self.nodes.square()
        slope = slope + (sums - counts * self.nodes) / self.noises
        precision = curvature + (counts / self.noises + 1 / self.blur)
        step = slope / precision
        spreads = (precision * self.blur).log() + counts * self.noises.log()
        logs = logs + (slope * step - squares / self.noises - spreads) / 2
        return logs, Moments(self.nodes + step, 1 / precision)

    def _factors(self, y: Tensor, seen: Tensor) -> tuple[Moments, Tensor]:
        """f by a ridge regression of the deviations within conditions. Also returns |f|²."""
        means = seen[:, None] * self.members.T / (seen @ self.members).clamp_min(1)[..., None]
        design = self.loadings - self.members @ (means @ self.loadings)
        used = design * seen[..., None]
        scores, root = ridge.posterior(
            used.mT @ used, used.mT @ y[..., None], torch.ones_like(self.loadings[0])
        )
        spread = 1 + (design @ root.mT).square().sum(2)
        return Moments(scores[..., 0] @ self.loadings.T, spread), scores.square().sum((1, 2))


def _exp(logs: Tensor) -> Tensor:
    """Never 0, so that it can be divided by, nor subnormal, which would be slow."""
    return logs.clamp_min(-200).exp()
