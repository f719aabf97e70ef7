"""What the other rows of a unit say about a censored gap.

    z = cavity mean + cavity deviation · (u + √(1 − ρ) ε)

A unit has one effect u on each feature. It is N(0, ρ) as a rule, and now and then far larger, as
when a protein is switched off in one condition. Observed cells update u in closed form. Gaps
update it through their chance of going missing, on a grid of nodes.
"""

from dataclasses import dataclass, fields, replace
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor
from torch.special import ndtri

from ..._core.columnwise import totals_by
from ..._core.linalg.gaussian import Moments
from ..._core.parts import Form, Part
from .detection import Detection

PRIOR_UNITS = 10  # the weight of all the features' correlation beside one feature's own
LEAST_RARE_SHARE = 0.03  # of the effects, among many units
RARE_IN_CAVITIES = 10.0  # a rare effect's variance is at least this many times a cavity's,
RARE_IN_COLUMNS = 3.0  # plus this many times the column's


class AtNodes(NamedTuple):
    """For each gap, in the order of `nonzero`, its cavity at each node of its unit's effect."""

    weights: Tensor  # (nodes, gaps)
    cavity: Moments  # (nodes, gaps) and (gaps,)
    detection: Detection  # (gaps,)


@dataclass(frozen=True, eq=False)
class UnitEffects(Part):
    name = "unit_effects"

    correlation: Annotated[Tensor, Form("features")]  # ρ
    rare_variance: Annotated[Tensor, Form("features")]  # what a rare effect's has beyond ρ
    last: Annotated[Tensor, Form("features")]  # the least observed value of side · z
    rare_share: float = 0.15
    nodes: int = 12  # for each of the two kinds of effect

    @classmethod
    def fit(
        cls, z: Tensor, observed: Tensor, cavity: Moments, detection: Detection, units: Tensor
    ) -> Self:
        """ρ by moments, from each cell's expected standardized residual."""
        mean, variance = detection.given_missing(*cavity)
        residuals = (z.where(observed, mean) - cavity.mean) / cavity.variance.sqrt()
        unsure = variance / cavity.variance * ~observed
        _, units, sizes = units.unique(return_inverse=True, return_counts=True)
        squares = residuals.square()
        products = totals_by(units, residuals, len(sizes)).square().sum(0) - squares.sum(0)
        pairs = (sizes * (sizes - 1)).sum().clamp_min(1)
        own = products / pairs / (squares + unsure).mean(0).clamp_min(1e-12)
        count = (sizes > 1).sum()
        pooled = (count * own + PRIOR_UNITS * own.mean()) / (count + PRIOR_UNITS)
        # A few units are the conditions of an experiment, which was designed for large effects.
        # Those are then taken nearly at face value, since a shrunken fold change is a biased one.
        share = max(LEAST_RARE_SHARE, 1 / max(2, len(sizes)))
        rare = RARE_IN_CAVITIES * (1 + 3 * share) + RARE_IN_COLUMNS / cavity.variance.mean(0)
        last = (detection.side * z).where(observed, torch.inf).amin(0).nan_to_num(posinf=0.0)
        return cls(pooled.clamp(1e-3, 0.95), rare, last, share)

    def mixture(
        self, z: Tensor, observed: Tensor, cavity: Moments, detection: Detection, units: Tensor
    ) -> AtNodes:
        _, units, sizes = units.unique(return_inverse=True, return_counts=True)
        row, feature = (~observed).nonzero(as_tuple=True)
        deviation, own = cavity.variance.sqrt(), 1 - self.correlation
        pull, precision = (
            totals_by(units, terms, len(sizes))[units[row], feature]
            for terms in ((z - cavity.mean) / deviation * observed / own, observed / own)
        )

        usual = self.correlation[feature]
        shared = sizes[units[row]] > 1
        rare = usual + self.rare_variance[feature] * shared
        prior = torch.stack([usual, rare])  # (2, gaps)
        variance = prior / (1 + prior * precision)
        shares = z.new_tensor([[1 - self.rare_share], [self.rare_share]])
        log_weights = shares.log() + ((variance / prior).log() + variance * pull.square()) / 2
        grid = ndtri((torch.arange(self.nodes, dtype=z.dtype, device=z.device) + 0.5) / self.nodes)
        grid = grid / grid.square().mean().sqrt()
        effects = (variance * pull + variance.sqrt() * grid[:, None, None]).flatten(0, 1)

        at_nodes = Moments(
            cavity.mean[row, feature] + deviation[row, feature] * effects,
            (cavity.variance * own)[row, feature],
        )
        parts = (getattr(detection, field.name) for field in fields(detection))
        at_gaps = Detection(*(part.expand_as(z)[row, feature] for part in parts))
        # A column whose other gaps are random has no visible limit, yet a unit may be past one.
        side, limit = at_gaps.side, at_gaps.limit
        absent = shared & (precision == 0) & (at_gaps.random > 0)
        raised = side * torch.maximum(side * limit, self.last[feature])
        at_gaps = replace(at_gaps, limit=raised.where(absent, limit))
        cells, cell = (units[row] * z.shape[1] + feature).unique(return_inverse=True)
        chance = totals_by(cell, at_gaps.log_chance(*at_nodes).T, len(cells))[cell].T
        return AtNodes((log_weights.repeat(self.nodes, 1) + chance).softmax(0), at_nodes, at_gaps)
