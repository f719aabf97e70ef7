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
        low, high = self.fences.to(x.dtype)
        usable = (x >= low) & (x <= high)
        if len(self.categorical):
            seen = (x[:, self.categorical, None] == self.level[self.slots]).any(2)
            usable = usable.index_copy(1, self.categorical, seen)
        return usable

    def observed(self, x: Tensor) -> Tensor:
        """`evidence` for each feature. Inert features count as observed: they are known to be 0."""
        return self._spread(self.evidence(x)) | (self.scale == 0)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(z, observed) for the rows of x."""
        usable, inert = self._spread(self.evidence(x)), self.scale == 0
        z = self._spread(x).to(torch.float64, copy=True)
        if len(self.categorical):
            z = torch.where(self.level.isnan(), z, z == self.level)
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

    A constant centre is judged by its size. Under ten values, or a centre of zeros, say nothing.
    """
    ordered = sample.double().sort(0).values  # NaN sorts last
    count = (~sample.isnan()).sum(0, keepdim=True)
    trim = (count // 100).clamp_min(1)
    low = ordered.gather(0, trim.clamp_max(len(sample) - 1))
    high = ordered.gather(0, (count - 1 - trim).clamp_min(0))
    reach = torch.where(high > low, WILD * (high - low), WILD**4 * low.abs())
    reach = reach.where((count >= 10) & (reach > 0), torch.inf)
    return torch.cat([low.nan_to_num() - reach, high.nan_to_num() + reach])


def fit_encoding(
    x: Tensor, categorical: Sequence[int], fences: Tensor, standardize: bool
) -> Encoding:
    """Learn the categories and the scales of x's columns."""
    offset, scale, counts = moments(tame(x, fences))
    empty = counts == 0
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


def any_in_row(flags: Tensor) -> Tensor:
    """flags.any(1), in a form that torch vectorizes."""
    return flags.contiguous().view(torch.uint8).amax(1) > 0


def tame(x: Tensor, fences: Tensor) -> Tensor:
    """x with gaps in place of its wild cells."""
    low, high = fences.to(x.dtype)
    return x.masked_fill((x < low) | (x > high), torch.nan) if fences.isfinite().any() else x


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's mean, deviation and count: without overflow, and exact for a constant."""
    counts = len(x) - x.isnan().sum(0, dtype=torch.int32)
    low, high = extremes(x)
    unit = _power_of_two(torch.maximum(low.abs(), high.abs()))
    shifted = x.to(torch.float64, copy=True).div_(unit).sub_(low / unit)
    mean = shifted.nansum(0) / counts.clamp_min(1)
    variance = shifted.sub_(mean).square_().nansum(0) / counts.clamp_min(1)
    return (mean + low / unit) * unit, variance.sqrt() * unit, counts


def _power_of_two(size: Tensor) -> Tensor:
    return torch.where(size > 0, size, 1.0).log2().floor().clamp(-1022, 1023).exp2()
