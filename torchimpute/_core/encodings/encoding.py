"""From the user's columns to the features that the method works on, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..columnwise import moments, power_of_two
from ..parts import Form, Part
from .angles import Angle
from .categories import MOST_INDICATORS, N_SCORES, Ordinals, Scores
from .log_transform import LogTransform
from .outliers import unbounded

MAX_CATEGORIES = 10_000
MAX_FEATURES = 100_000
FARTHEST = 1e12  # in deviations; keeps squared distances finite in float32


@dataclass(frozen=True, eq=False)
class Encoding(Part):
    """feature = (column - offset) / scale, where a category gives indicators, scores or a rank.

    A feature with scale 0 is inert: constant or empty in the reference, and always 0 in z.
    """

    name = "encoding"

    source: Annotated[Tensor, Form("features", below="columns")]  # each feature's column
    # An indicator's category; NaN for a number or a rank, inf for a score and -inf for an angle.
    level: Annotated[Tensor, Form("features", finite=False)]
    offset: Annotated[Tensor, Form("features")]
    scale: Annotated[Tensor, Form("features")]
    first: Annotated[Tensor, Form("columns", below="features")]  # each column's first feature
    empty: Annotated[Tensor, Form("columns", dtype=torch.bool)]  # where there was no value
    # The columns of several features: categories that have no order, and angles.
    categorical: Annotated[Tensor, Form("categorical columns", below="columns")]
    # Each of those columns' features, padded by its last.
    slots: Annotated[Tensor, Form("categorical columns", "levels", below="features")]
    outlier_bounds: Annotated[Tensor, Form(2, "columns", finite=False)]  # of the evidence
    bounds: Annotated[Tensor, Form(2, "columns", finite=False)]  # the range of the fills
    standardized: bool  # or else all the columns share one scale
    log: LogTransform | None = None  # of some columns; it comes first
    ordinals: Ordinals | None = None  # the ordered categories
    scored: tuple[Scores, ...] = ()  # the categories of many levels
    # Two values inside the outlier bounds, such as -999 and 999, that are outliers all the same.
    codes: Annotated[Tensor | None, Form(2, "columns", finite=False)] = None
    angles: tuple[Angle, ...] = ()

    def named_sizes(self) -> dict[str, int]:
        return {"columns": len(self.first), "features": len(self.source), "inputs": len(self.first)}

    def is_consistent(self) -> bool:
        width = len(self.source)
        several: list[Scores | Angle] = [*self.scored, *self.angles]
        places = [(self.source == own.column).nonzero()[:, 0].tolist() for own in several]
        expected = [list(range(*own.features.indices(width))) for own in several]
        one_each = width == len(self.first) or bool(len(self.categorical))
        return width > 0 and one_each and places == expected and all(places)

    @property
    def continuous(self) -> Tensor:
        """True for the features of numbers, ranks and angles."""
        return ~(self.level > -torch.inf)

    @property
    def numbers(self) -> Tensor:
        """True for the columns that hold numbers, and not categories of any kind."""
        numbers = self.continuous[self.first]
        return numbers.index_fill(0, self.ordinals.columns, False) if self.ordinals else numbers

    @property
    def alpha_unit(self) -> Tensor:
        """What a penalty of 1 on z is to the user."""
        return self.scale.new_ones(()) if self.standardized else self.scale.max().square()

    def with_log(self, x: Tensor, log: LogTransform) -> "Encoding":
        """With some columns of numbers logged, and standardized anew on x."""
        offset, scale, _ = moments(log.forward(x)[:, log.columns])
        own = self.first[log.columns]
        offset, scale = self.offset.index_copy(0, own, offset), self.scale.index_copy(0, own, scale)
        return self.replace(log=log, offset=offset, scale=scale)

    def inliers(self, x: Tensor) -> Tensor:
        """True at the cells that are present and no outlier."""
        low, high = self.outlier_bounds.to(x.dtype).nan_to_num()  # infinity is never inside
        inside = (x >= low) & (x <= high)
        if self.codes is None:
            return inside
        low, high = self.codes.to(x.dtype)
        return inside & (x != low) & (x != high)

    def evidence(self, x: Tensor) -> Tensor:
        """True at the cells that are present, no outlier, and not an unseen category."""
        usable = self.inliers(x)
        if len(self.categorical):
            seen = (x[:, self.categorical, None] == self.level[self.slots]).any(2)
            if self.angles:
                seen = seen | (usable & self.numbers)[:, self.categorical]
            usable = usable.index_copy(1, self.categorical, seen)
        for scores in self.scored:
            usable[:, scores.column] = scores.find(x[:, scores.column])[1]
        if self.ordinals:
            usable = usable & ~self.ordinals.forward(x).isnan()
        return usable

    def observed(self, x: Tensor) -> Tensor:
        """`evidence` for each feature. Inert features count as observed: they are known to be 0."""
        return self._spread(self.evidence(x)) | (self.scale == 0)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(z, observed) for the rows of x."""
        usable, inert = self._spread(self.evidence(x)), self.scale == 0
        z = self._logged(self.ordinals.forward(x) if self.ordinals else x)
        z = self._spread(z).to(torch.float64, copy=True)
        if len(self.categorical):
            z = torch.where(self.level.isnan(), z, z == self.level)
        for scores in self.scored:
            z[:, scores.features] = scores.table[scores.find(x[:, scores.column])[0], 1:]
        for angle in self.angles:
            z[:, angle.features] = angle.forward(x)
        z = z.sub_(self.offset).div_(self.scale + inert).nan_to_num_().mul_(usable & ~inert)
        return z.clamp_(-FARTHEST, FARTHEST), usable | inert

    def choose(self, z: Tensor) -> Tensor:
        """The feature that answers for each cell: for a category, its likeliest indicator."""
        chosen = self.first.expand(len(z), -1)
        if len(self.categorical):
            # Rounding makes even odds a tie, which goes to the first category.
            best = (z * self.scale + self.offset)[:, self.slots].float().argmax(2, keepdim=True)
            picked = self.slots.expand(len(z), -1, -1).gather(2, best)[..., 0]
            chosen = chosen.index_copy(1, self.categorical, picked)
        return chosen

    def place(self, x: Tensor) -> Tensor:
        """Where bounds or limits lie in z. They stay infinite or NaN if they are."""
        z = (self._spread(self._logged(x)) - self.offset) / (self.scale + (self.scale == 0))
        for angle in self.angles:  # a circle has no ends
            z[0, angle.features], z[1:, angle.features] = -torch.inf, torch.inf
        return z

    def decode(self, z: Tensor, variance: Tensor | None = None) -> Tensor:
        """The columns, in their own units, that z stands for.

        On a log scale the mean of a value depends on its `variance`. Without one, z is exact.
        """
        raw = features = z * self.scale + self.offset
        if len(self.categorical):
            levels = torch.where(self.level.isnan(), raw, self.level)
            for scores in self.scored:
                levels[:, scores.features] = scores.nearest(features)[:, None]
            for angle in self.angles:
                levels[:, angle.features] = angle.inverse(features)[:, None]
            raw = levels.gather(1, self.choose(z))
        if self.ordinals:
            raw = self.ordinals.inverse(raw)
        if self.log is None:
            return raw
        if variance is None:
            return self.log.inverse(raw)
        variance = variance.clamp_max(FARTHEST) * self.scale.clamp_max(FARTHEST).square()
        return self.log.fill(raw, variance[:, self.first])

    def deviations(self, z: Tensor, variance: Tensor, dtype: torch.dtype) -> Tensor:
        """Each cell's standard deviation in its column's unit; a category's is its indicator's."""
        chosen = self.choose(z)
        std = (variance.sqrt() * self.scale).gather(1, chosen)
        if self.log:
            mean, columns = (z * self.scale + self.offset)[:, self.first], self.log.columns
            std[:, columns] = self.log.std(mean, std.square())[:, columns]
        for angle in self.angles:
            spread = variance.clamp_max(FARTHEST) * self.scale.square()
            std[:, angle.column] = angle.std(z * self.scale + self.offset, spread)
        known = variance.gather(1, chosen) < torch.inf
        return std.clamp_max(torch.finfo(dtype).max).where(known, torch.inf).to(dtype)

    def ends(self, bounds: Tensor) -> Tensor:
        """Bounds, (2, columns), as finite limits on z; (2, features)."""
        return (self.place(bounds) * (self.scale > 0)).nan_to_num().clamp(-FARTHEST, FARTHEST)

    def fill_in(self, x: Tensor, z: Tensor, variance: Tensor | None = None) -> Tensor:
        """x with its gaps taken from z, inside the bounds and the range of x's dtype."""
        values, largest = self.decode(z, variance).clamp(*self.bounds), torch.finfo(x.dtype).max
        return torch.where(x.isnan(), values.clamp(-largest, largest).to(x.dtype), x)

    def _logged(self, x: Tensor) -> Tensor:
        return self.log.forward(x) if self.log else x

    def _spread(self, columns: Tensor) -> Tensor:
        return columns[:, self.source] if len(self.categorical) else columns


def fit_encoding(
    x: Tensor,
    categorical: Sequence[int],
    standardize: bool,
    orders: Sequence[tuple[int, Sequence[float]]] = (),
    angles: Sequence[Angle] = (),
) -> Encoding:
    """Learn the categories and the scales of x's columns. It has no bounds of either kind yet.

    `orders` are those of the `categorical` columns that have one, as `Ordinals.fit` takes them.
    """
    levels = {j: _categories(x, j) for j in sorted(set(categorical))}
    levels = {j: found for j, found in levels.items() if len(found) and j not in dict(orders)}
    ordinals = Ordinals.fit(x, orders)
    numbers = ordinals.forward(x) if ordinals else x
    offset, scale, counts = moments(numbers)
    empty = counts == 0
    positions = torch.tensor(
        [*levels, *(own.column for own in angles)], dtype=torch.long, device=x.device
    )
    widths = torch.ones_like(empty, dtype=torch.long)
    sizes = positions.new_tensor([len(found) for found in levels.values()] + [2] * len(angles))
    widths[positions] = sizes.masked_fill(sizes > MOST_INDICATORS, N_SCORES)
    if widths.sum() > MAX_FEATURES:
        raise ValueError(
            f"the table has {int(widths.sum()):,} columns, with up to 16 for each category, and "
            f"the limit is {MAX_FEATURES:,}; impute it in groups of columns"
        )
    source, first = torch.repeat_interleave(widths), widths.cumsum(0) - widths
    steps = torch.arange(int(widths.max()), device=x.device)
    slots = first[positions, None] + torch.minimum(steps, widths[positions, None] - 1)

    if not standardize:
        # One power of two for all columns changes no result, and keeps any unit in range.
        size = torch.maximum(offset.abs(), scale).index_fill(0, positions, 1.0).max()
        offset, scale = torch.zeros_like(offset), torch.where(empty, 0.0, power_of_two(size))
    offset, scale = offset[source], scale[source]
    level = torch.full_like(offset, torch.nan)
    scored = []
    for j, found in levels.items():
        own = source == j
        if len(found) > MOST_INDICATORS:
            scored.append(Scores.at_random(j, int(first[j]), x[:, j]))
            level[own], offset[own] = torch.inf, 0.0
            scale[own] = 1.0 if standardize else scale[own]
            continue
        share = (x[:, j, None] == found).sum(0).double() / (~x[:, j].isnan()).sum()
        level[own], offset[own] = found.double(), share
        if standardize:  # together, a column's indicators vary as much as one number
            scale[own] = (share * (1 - share)).sum().sqrt()
    angles = [angle.replace(first=int(first[angle.column])) for angle in angles]
    for angle in angles:
        points = angle.forward(x)[~x[:, angle.column].isnan()]
        level[angle.features], offset[angle.features] = -torch.inf, points.mean(0)
        scale[angle.features] = points.var(0).sum().sqrt()
    limits = unbounded(x), unbounded(x)
    return Encoding(
        source, level, offset, scale, first, empty, positions, slots, *limits, standardize, None,
        ordinals, tuple(scored), angles=tuple(angles),
    )  # fmt: skip


class TooManyCategories(ValueError):
    """Carries the column's position, so that a front can name it."""

    def __init__(self, column: int | str, count: int) -> None:
        super().__init__(column, count)
        self.column, self.count = column, count

    def __str__(self) -> str:
        return (
            f"categorical column {self.column!r} has {self.count:,} categories and the limit is "
            f"{MAX_CATEGORIES:,}; merge the rare ones, or leave the column out"
        )


def _categories(x: Tensor, column: int) -> Tensor:
    found = x[:, column][~x[:, column].isnan()].unique()
    if len(found) > MAX_CATEGORIES:
        raise TooManyCategories(column, len(found))
    return found
