"""Categories that indicators would not suit: ordered ones, and those of many levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..columnwise import totals_by
from ..constants import WIDEST_COVARIANCE
from ..linalg.factors import principal_axes
from ..parts import Form, Part
from ..seeded import mix, uniforms

MOST_INDICATORS = 16  # a column with more levels gets scores
N_SCORES, MOST_LEARNT = 12, 8
IDENTITY = 0.25  # the least share of the scores' variance that only tells the levels apart
WEAKEST = 0.02  # of a feature's variance: a direction that explains less is left out


@dataclass(frozen=True, eq=False)
class Ordinals(Part):
    """Ordered categories, each of which counts as a number: its rank."""

    name = "ordinals"

    columns: Annotated[Tensor, Form("ordered columns", below="columns")]
    # By ascending rank, and padded by the last.
    levels: Annotated[Tensor, Form("ordered columns", "ranks")]
    ranks: Annotated[Tensor, Form("ordered columns", "ranks")]

    @classmethod
    def fit(cls, x: Tensor, orders: Sequence[tuple[int, Sequence[float]]]) -> Self | None:
        """A column's order lists its levels. Without one, they are their own ranks."""
        found = {}
        for column, order in orders:
            present = x[:, column][~x[:, column].isnan()].unique().double()
            listed = x.new_tensor(order).double()
            had = torch.isin(listed, present)
            if len(present):
                pair = (listed[had], had.nonzero()[:, 0].double()) if order else (present, present)
                found[column] = torch.stack(pair)
        if not found:
            return None
        most = max(pair.shape[1] for pair in found.values())
        padded = [
            torch.cat([pair, pair[:, -1:].expand(2, most - pair.shape[1])], 1)
            for pair in found.values()
        ]
        return cls(torch.tensor(list(found), device=x.device), *torch.stack(padded, 1).unbind())

    def forward(self, x: Tensor) -> Tensor:
        """x with ranks for levels, and NaN for a level that was not seen; (rows, columns)."""
        levels, order = self.levels.sort(dim=1, stable=True)
        own = x[:, self.columns].detach().double().T.contiguous()
        at = torch.searchsorted(levels, own).clamp_max(levels.shape[1] - 1)
        ranks = self.ranks.gather(1, order.gather(1, at))
        ranks = ranks.where(levels.gather(1, at) == own, torch.nan)
        return x.double().index_copy(1, self.columns, ranks.T)

    def inverse(self, y: Tensor) -> Tensor:
        """y with the level of the nearest rank."""
        between = ((self.ranks[:, 1:] + self.ranks[:, :-1]) / 2).float()  # so that ties are ties
        at = torch.searchsorted(between, y[:, self.columns].detach().float().T.contiguous())
        return y.index_copy(1, self.columns, self.levels.gather(1, at).T)


@dataclass(frozen=True, eq=False)
class Scores(Part):
    """A column of many levels, each of which is a point with a few coordinates.

    The first coordinates say how the other columns lie at that level, so that like levels are
    near. The rest are random, so that no two levels are the same.
    """

    name = "scores"

    column: int
    first: int  # of its features
    table: Annotated[Tensor, Form(None, None)]  # (levels, 1 + scores): the level, then its point
    commonest: int  # a place in the table
    # For `Candidates.probabilities`: the variance of its match to the estimate, and its steps.
    slack: float = 0.004
    newton_steps: int = 6

    def is_consistent(self) -> bool:
        return self.commonest in range(len(self.table)) and self.table.shape[1] > 1

    @classmethod
    def at_random(cls, column: int, first: int, cells: Tensor) -> Self:
        levels, counts = cells[~cells.isnan()].unique(return_counts=True)
        points = _random_points(len(levels), N_SCORES, column, levels.device)
        table = torch.cat([levels.double()[:, None], points], 1)
        return cls(column, first, table, int(counts.argmax()))

    @property
    def features(self) -> slice:
        return slice(self.first, self.first + self.table.shape[1] - 1)

    def find(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The place in the table of each cell's level, and whether it is there; both (cells,)."""
        own, levels = cells.detach().double().contiguous(), self.table[:, 0]
        at = torch.searchsorted(levels.contiguous(), own).clamp_max(len(levels) - 1)
        return at, levels[at] == own

    def nearest(self, raw: Tensor) -> Tensor:
        """The level whose point is nearest to each row's; (rows,)."""
        points, step = self.table[:, 1:], max(1, 2**15 // len(self.table))
        parts = raw[:, self.features].detach().split(step if raw.is_cpu else 512 * step)
        norms = points.square().sum(1)
        found = [torch.addmm(norms, part, points.T, alpha=-2).argmin(1) for part in parts]
        return self.table[torch.cat(found), 0]

    def learn(self, x: Tensor, z: Tensor, shown: Tensor) -> Self:
        """With the principal components of the levels' effects on the other features."""
        others = torch.ones_like(shown[0])
        others[self.features] = False
        others &= others.cumsum(0) <= WIDEST_COVARIANCE
        at = self.find(x[:, self.column])[0]
        used = shown[:, others] & shown[:, self.first, None]
        effects = _effects(at, len(self.table), z[:, others], used)
        sizes = torch.bincount(at[shown[:, self.first]], minlength=len(self.table)).double()
        shares = sizes / sizes.sum().clamp_min(1)
        effects = effects - shares @ effects
        strengths, axes = principal_axes(effects.T @ (effects * shares[:, None]))
        count = min(MOST_LEARNT, int((strengths > WEAKEST).sum()))
        total = float(strengths[:count].sum())
        learnt = min(total, 1 - IDENTITY)
        points = effects @ axes[:, :count] * (learnt / (total or 1)) ** 0.5
        rest = _random_points(len(points), N_SCORES - count, self.column, x.device)
        table = torch.cat([self.table[:, :1], points, rest * (1 - learnt) ** 0.5], 1)
        return self.replace(table=table)


def follows_order(ranks: Tensor, others: Tensor) -> bool:
    """Whether the other columns, as far as they depend on a category, mostly rise or fall with it.

    That holds for grades, and not for months. `ranks` is (rows,) and `others` (rows, columns),
    both with NaN at their gaps.
    """
    present = ~ranks.isnan()
    at, others = ranks[present].long(), others[present].double()
    used, count = ~others.isnan(), int(at.max()) + 1
    z = _standardized(others.nan_to_num(), used)
    sums, counts = (totals_by(at, part, count) for part in (z, used.double()))
    trend = _standardized(at[:, None].double().expand_as(z), used)
    # Sums of squares, less what chance gives them.
    linear = (trend * z).sum(0).square() / counts.sum(0).clamp_min(1) - 1
    whole = (sums.square() / counts.clamp_min(1)).sum(0) - (counts > 0).sum(0) + 1
    nonlinear, chance = (whole - linear).sum(), 3 * (2 * count * others.shape[1]) ** 0.5
    return bool(nonlinear <= max(chance, float(linear.sum()) / 2))


def _effects(at: Tensor, count: int, z: Tensor, used: Tensor) -> Tensor:
    """Each level's mean of each feature, shrunk as a random effect is; (levels, features)."""
    z = _standardized(_standardized(z, used).clamp(-4, 4), used)
    sums, counts = totals_by(at, z, count), totals_by(at, used.double(), count)
    cells, levels = counts.sum(0), (counts > 0).sum(0).double()
    between = (sums.square() / counts.clamp_min(1)).sum(0)
    within = (z.square().sum(0) - between).clamp_min(0) / (cells - levels).clamp_min(1) + 1e-9
    # The levels' variance by the method of moments, less two of its standard errors.
    excess = between - within * (levels - 1 + 2 * (2 * levels).sqrt())
    variance = excess / (cells - counts.square().sum(0) / cells.clamp_min(1)).clamp_min(1)
    variance = variance.clamp_min(0) * (cells - levels >= 10)
    return sums * variance / (counts * variance + within)


def _standardized(z: Tensor, used: Tensor) -> Tensor:
    cells = used.sum(0).clamp_min(1)
    z = (z - (z * used).sum(0) / cells) * used
    deviation = (z.square().sum(0) / cells).sqrt()
    return z / deviation.where(deviation > 1e-10, torch.inf)


def _random_points(count: int, size: int, column: int, device: torch.device) -> Tensor:
    """On the unit sphere, so that they vary as much as one number."""
    points = uniforms(mix(torch.arange(count, device=device), column), size) - 0.5
    return points / points.norm(dim=1, keepdim=True)
