"""Exact matches: where a few discrete columns settle a feature, look it up among the rows that
agree in them. No smooth fit does as well on a designed experiment, or on a town's tax rate.

A lookup is a target feature and its key columns, and a group is the rows that agree in those.
For a group of n rows with mean m and sum of squares S, and the blend's fill f of variance u:

    v = (S + 3 s²) / (n + 2) · (1 + 4/n)      s² is the variance within the lookup's groups
    t = 1 / (1 + (caution · (v + wariness · (m - f)²) / u)²)
    fill = f + t · (m - f)

A gap takes the group with the least v. `_model/match_choice.py` chooses the lookups and settings.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from .columnwise import extremes, sort_columns, totals_by
from .constants import ROUNDING
from .parts import Form, Part
from .seeded import sort_keys, uniform

ABSENT = -(2.0**50)  # the hash of a gap or of an unknown value; it makes any key negative
MOST_FREEDOM = 8  # of one group in s², so that a heap such as 0 does not outweigh the others
DRAWN_CAUTION = 3.0


@dataclass(frozen=True, eq=False)
class Levels(Part):
    """The values of the key columns, each with a hash. A sum of hashes is a group's key."""

    name = "levels"

    columns: Annotated[Tensor, Form("keys", below="columns")]
    ends: Annotated[Tensor, Form(2, "keys")]  # halved, so that their difference cannot overflow
    places: Annotated[Tensor, Form("values")]  # ascending; key i's lie between 4 i and 4 i + 1
    hashes: Annotated[Tensor, Form("values")]  # whole numbers, whose sums are exact
    tolerance: float = 1e-5  # of a column's range; a float32 copy of a value still matches

    def is_consistent(self) -> bool:
        return len(self.places) > 0

    @classmethod
    def fit(cls, x: Tensor, columns: Tensor, fewest: int) -> Self:
        """With the values that at least `fewest` rows have."""
        ends = extremes(x[:, columns]) / 2
        places = sort_columns(cls(columns, ends, ends, ends)._place(x)).flatten()
        places, counts = places[places < torch.inf].unique_consecutive(return_counts=True)
        places = torch.cat([places.new_full((1,), -4), places[counts >= fewest]])  # never empty
        return cls(columns, ends, places, (uniform(len(places), device=x.device) * 2**46).floor())

    def find(self, x: Tensor) -> Tensor:
        """Each key cell's index in `places`, or 0 where it has none; (rows, keys)."""
        places = self._place(x).nan_to_num(-2.0)
        nearest = torch.searchsorted((self.places[1:] + self.places[:-1]) / 2, places.contiguous())
        return nearest * ((self.places[nearest] - places).abs() <= self.tolerance)

    def hash(self, x: Tensor) -> Tensor:
        found = self.find(x)
        return self.hashes[found].where(found > 0, ABSENT)

    def _place(self, x: Tensor) -> Tensor:
        low, high = self.ends
        shares = (x.detach()[:, self.columns].double() / 2 - low) / (high - low)
        return shares.clamp(-1, 2) + 4 * torch.arange(len(low), device=x.device)


class Groups(NamedTuple):
    """Of the target's known values."""

    size: Tensor
    mean: Tensor
    squares: Tensor  # about the mean

    @staticmethod
    def of(count: Tensor, total: Tensor, squares: Tensor) -> "Groups":
        mean = total / count.clamp_min(ROUNDING)
        return Groups(count, mean, (squares - total * mean).clamp_min(0))

    def within(self, owners: Tensor, overall: Tensor) -> Tensor:
        """s² of each lookup in `owners`, drawn toward its target's `overall` variance."""
        freedom = (self.size - 1).clamp(0, MOST_FREEDOM)
        own = freedom * self.squares / (self.size - 1).clamp_min(ROUNDING)
        own, freedom = (totals_by(owners, each, len(overall)) for each in (own, freedom))
        return (own + overall) / (freedom + 1)


class Found(NamedTuple):
    """Each gap's best group; (rows, targets)."""

    mean: Tensor
    variance: Tensor  # v, and a huge number where no group matches


@dataclass(frozen=True, eq=False)
class Matches(Part):
    name = "matches"

    levels: Levels
    features: Annotated[Tensor, Form("lookups", below="features")]  # each one's target, ascending
    # The lookups of each target, padded by its last.
    slots: Annotated[Tensor, Form("targets", None, below="lookups")]
    members: Annotated[Tensor, Form("keys", "lookups")]  # 1 for its key columns
    within: Annotated[Tensor, Form("lookups")]  # s²
    keys: Annotated[Tensor, Form("groups")]  # ascending
    groups: Annotated[Tensor, Form("groups", 3)]  # as in `Groups`
    caution: float = 1.0
    wariness: float = 0.0
    prior: float = 3.0  # the rows that s² is worth in v
    scarcity: float = 4.0  # 1 would be the error of m alone; a few rows also match by chance

    def is_consistent(self) -> bool:
        return len(self.keys) > 0 and self.members.shape[0] == len(self.levels.columns)

    @classmethod
    def fit(
        cls, levels: Levels, features: Tensor, members: Tensor, rows: tuple[Tensor, Tensor, Tensor],
        overall: Tensor, copies: float, fewest: int = 1,
    ) -> Self:  # fmt: skip
        """From `rows`, which are x, z and `known`. It keeps the groups of at least `fewest`.

        Where the table repeats each row, so many `copies` count as one.
        """
        x, z, known = rows
        keys = _keys(levels, members, x)
        usable = (keys >= 0) & known[:, features]
        row, lookup = usable.nonzero(as_tuple=True)
        keys, order = sort_keys(keys[usable], stable=False)
        keys, sizes = keys.unique_consecutive(return_counts=True)
        lookup, values = lookup[order], z[row, features[lookup]][order]
        group = torch.repeat_interleave(sizes)
        totals = (totals_by(group, each, len(keys)) for each in (values, values.square()))
        kept = sizes >= fewest
        groups = Groups.of(*(each[kept] / copies for each in (sizes.double(), *totals)))
        within = groups.within(lookup[sizes.cumsum(0) - 1][kept], overall[features])
        counts = features.unique_consecutive(return_counts=True)[1]
        steps = torch.arange(int(counts.max()), device=x.device).minimum(counts[:, None] - 1)
        slots = (counts.cumsum(0) - counts)[:, None] + steps
        return cls(levels, features, slots, members, within, keys[kept], torch.stack(groups, 1))

    def look_up(self, x: Tensor, own: tuple[Tensor, Tensor, Tensor] | None = None) -> Found:
        """`own` is x, z and `known` of the fitted row to leave out of each row's groups."""
        keys = _keys(self.levels, self.members, x)
        index = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        count, mean, squares = self.groups[index].unbind(2)
        count = count * (self.keys[index] == keys)
        if own is not None:
            inside = (_keys(self.levels, self.members, own[0]) == keys) & own[2][:, self.features]
            apart, rest = (own[1][:, self.features] - mean) * inside, count - inside.double()
            mean = mean - apart / rest.clamp_min(1)
            squares = (squares - apart.square() * count / rest.clamp_min(1)).clamp_min(0)
            count = rest
        size = count.clamp_min(1)
        variance = (
            (squares + self.prior * self.within)
            / (size - 1 + self.prior)
            * (1 + self.scarcity / size)
        )
        variance = variance.where(count > 0, 1e30)[:, self.slots]
        least = variance.amin(2, keepdim=True)
        # Groups that are about as good are averaged, so that rounding chooses nothing.
        real = self.slots - self.slots[:, :1] == torch.arange(self.slots.shape[1], device=x.device)
        shares = (least / variance).square().square() * real
        return Found((shares * mean[:, self.slots]).sum(2) / shares.sum(2), least[..., 0])

    def apply(self, found: Found, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The blend's fills and their variances, moved toward what was `found`."""
        targets = self.targets
        step, own = found.mean - z[:, targets], variance[:, targets]
        ratio = self.caution * (found.variance + self.wariness * step.square()) / (own + ROUNDING)
        trust = 1 / (1 + ratio.square())
        mixed = (1 - trust) * (own + trust * step.square()) + trust * found.variance
        moved = z[:, targets] + trust * step
        return z.index_copy(1, targets, moved), variance.index_copy(1, targets, mixed)

    def for_draws(self) -> Self:
        """Trusting only the groups that are clearly better than the blend.

        A group on its column's commonest value scatters least, so trust pulls towards that value.
        That suits a fill's absolute error, but draws would have too much of a heap and no tail.
        A group that is still trusted is seldom one by chance, so its v allows less for that.
        """
        return self.replace(caution=max(self.caution, DRAWN_CAUTION), scarcity=1.0)

    @property
    def targets(self) -> Tensor:
        return self.features[self.slots[:, 0]]


def _keys(levels: Levels, members: Tensor, x: Tensor) -> Tensor:
    """Each row's group in each lookup; (rows, lookups), negative where it has none."""
    return levels.hash(x) @ members + torch.arange(members.shape[1], device=x.device)
