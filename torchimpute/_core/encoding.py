"""From the user's columns to the features that the method works on, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_CATEGORIES = 100
MAX_FEATURES = 100_000
WILD = 30  # a cell this many central ranges outside its column's central range is no evidence
FARTHEST = 1e12  # in deviations; keeps squared distances finite in float32


class Encoding(NamedTuple):
    """feature = (column - offset) / scale, where a category's column is its 0/1 indicator.

    A feature with scale 0 is inert: constant or empty in the reference, and always 0 in z.
    """

    source: Tensor  # (features,) the column that each feature comes from
    level: Tensor  # (features,) the category that it indicates; NaN for a number
    offset: Tensor  # (features,)
    scale: Tensor  # (features,)
    first: Tensor  # (columns,) each column's first feature
    fences: Tensor  # (2, columns) cells outside are wild
    empty: Tensor  # (columns,) True where the reference had no value
    categorical: Tensor  # (categorical columns,) their positions
    slots: Tensor  # (categorical columns, most categories) their features, padded by the last

    def evidence(self, x: Tensor) -> Tensor:
        """True at the cells that are present, not wild, and not an unseen category."""
        usable = (x >= self.fences[0]) & (x <= self.fences[1])
        if len(self.categorical):
            seen = (x[:, self.categorical, None] == self.level[self.slots]).any(2)
            usable = usable.index_copy(1, self.categorical, seen)
        return usable

    def observed(self, x: Tensor) -> Tensor:
        """`evidence` for each feature. Inert features count as observed: they are known to be 0."""
        return self._spread(self.evidence(x)) | (self.scale == 0)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(z, observed) for the rows of x."""
        observed, live = self.observed(x), self.scale > 0
        raw = self._spread(x.double())
        if len(self.categorical):
            raw = torch.where(self.level.isnan(), raw, raw == self.level)
        centred = torch.where(observed & live, raw, self.offset) - self.offset
        z = centred / torch.where(live, self.scale, 1.0)
        return z.clamp(-FARTHEST, FARTHEST), observed

    def choose(self, z: Tensor) -> Tensor:
        """The feature that answers for each cell: for a category, its likeliest indicator."""
        chosen = self.first.expand(len(z), -1)
        if len(self.categorical):
            # Rounding makes even odds a tie, which goes to the first category.
            best = (z * self.scale + self.offset)[:, self.slots].float().argmax(2, keepdim=True)
            picked = self.slots.expand(len(z), -1, -1).gather(2, best)[..., 0]
            chosen = chosen.index_copy(1, self.categorical, picked)
        return chosen

    def decode(self, z: Tensor) -> Tensor:
        """The columns, in their own units, that z stands for."""
        raw = z * self.scale + self.offset
        if not len(self.categorical):
            return raw
        return torch.where(self.level.isnan(), raw, self.level).gather(1, self.choose(z))

    def _spread(self, columns: Tensor) -> Tensor:
        return columns[:, self.source] if len(self.categorical) else columns


def find_fences(sample: Tensor) -> Tensor:
    """Limits past which a cell is wild, from the central 98% of each column; (2, columns).

    A column with under ten values, or with a constant centre, has nothing to judge by.
    """
    ordered = sample.double().sort(0).values  # NaN sorts last
    count = (~sample.isnan()).sum(0, keepdim=True)
    trim = (count // 100).clamp_min(1)
    low = ordered.gather(0, trim.clamp_max(len(sample) - 1))
    high = ordered.gather(0, (count - 1 - trim).clamp_min(0))
    reach = torch.where((count >= 10) & (high > low), WILD * (high - low), torch.inf)
    return torch.cat([low.nan_to_num() - reach, high.nan_to_num() + reach])


def fit_encoding(
    x: Tensor, categorical: Sequence[int], fences: Tensor, standardize: bool
) -> Encoding:
    """Learn the categories and the scales of x's columns."""
    empty = x.isnan().all(0)
    levels = {j: _categories(x, j) for j in sorted(set(categorical)) if not empty[j]}
    positions = torch.tensor(list(levels), dtype=torch.long, device=x.device)
    widths = torch.ones_like(empty, dtype=torch.long)
    widths[positions] = positions.new_tensor([len(found) for found in levels.values()])
    if widths.sum() > MAX_FEATURES:
        raise ValueError(
            f"the table has {int(widths.sum()):,} columns, counting each category as one, and the "
            f"limit is {MAX_FEATURES:,}; impute it in groups of columns"
        )
    source, first = torch.repeat_interleave(widths), widths.cumsum(0) - widths
    steps = torch.arange(int(widths.max()), device=x.device)
    slots = first[positions, None] + torch.minimum(steps, widths[positions, None] - 1)

    offset, scale = _moments(x.double().where((x >= fences[0]) & (x <= fences[1]), torch.nan))
    if not standardize:
        # One power of two for all columns changes no result, and keeps any unit in range.
        size = torch.maximum(offset.abs(), scale).index_fill(0, positions, 1.0).max()
        offset, scale = torch.zeros_like(offset), torch.where(empty, 0.0, _power_of_two(size))
    offset, scale = offset[source], scale[source]
    level = torch.full_like(offset, torch.nan)
    for j, found in levels.items():
        share = (x[:, j, None] == found).sum(0).double() / (~x[:, j].isnan()).sum()
        own = source == j
        level[own], offset[own] = found.double(), share
        if standardize:  # together, a column's indicators vary as much as one number
            scale[own] = (share * (1 - share)).sum().sqrt()
    return Encoding(source, level, offset, scale, first, fences, empty, positions, slots)


class TooManyCategories(ValueError):
    """Carries the column's position, so that a front can name it."""

    def __init__(self, column: int | str, count: int) -> None:
        super().__init__(column, count)
        self.column, self.count = column, count

    def __str__(self) -> str:
        return (
            f"categorical column {self.column!r} has {self.count:,} categories and the limit is "
            f"{MAX_CATEGORIES}; merge the rare ones, or leave the column out"
        )


def _categories(x: Tensor, column: int) -> Tensor:
    found = x[:, column][~x[:, column].isnan()].unique()
    if len(found) > MAX_CATEGORIES:
        raise TooManyCategories(column, len(found))
    return found


def extremes(x: Tensor) -> Tensor:
    """The least and greatest value of each column, NaN aside; (2, columns), 0 where empty."""
    ends = torch.stack([x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)])
    return ends.double().nan_to_num(posinf=0.0, neginf=0.0)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation, without overflow, and exact for a constant column."""
    low, high = extremes(x)
    unit = _power_of_two(torch.maximum(low.abs(), high.abs()))
    shifted = (x / unit).sub_(low / unit)
    mean = shifted.nanmean(0).nan_to_num()
    deviation = shifted.sub_(mean).square_().nanmean(0).nan_to_num().sqrt()
    return (mean + low / unit) * unit, deviation * unit


def _power_of_two(size: Tensor) -> Tensor:
    return torch.where(size > 0, size, 1.0).log2().floor().clamp(-1022, 1023).exp2()
