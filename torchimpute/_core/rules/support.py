"""The values that each column holds."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..columnwise import sort_columns, totals_by
from ..constants import BLOCK_CELLS
from ..encodings.encoding import MAX_CATEGORIES
from ..parts import Form, Part

UNSEEN = 0.1  # the chance of a new value (Good, 1953), under which a column's values are all known
HEAPED = 0.02  # the chance that two cells are equal, from which noise about a fill is too smooth
HEAP = 0.02  # of an open column's cells, for a value to count
FEW = 12  # values, as on a scale of answers
QUANTILES = 256
MOST_PLACES = 6


@dataclass(frozen=True, eq=False)
class Support(Part):
    name = "support"

    # A closed column's values, or an open one's heaps. They ascend, and are padded by inf.
    atoms: Annotated[Tensor, Form("columns", "atoms", finite=False)]
    closed: Annotated[Tensor, Form("columns", dtype=torch.bool)]
    heaped: Annotated[Tensor, Form("columns", dtype=torch.bool)]  # few values, or a heap on one
    whole: Annotated[Tensor, Form("columns", dtype=torch.bool)]
    ends: Annotated[Tensor, Form(2, "columns", finite=False)]
    # Values from evenly through each column, for random donors; inf where it has none.
    quantiles: Annotated[Tensor, Form("columns", "quantiles", finite=False)]

    def is_consistent(self) -> bool:
        return bool(self.atoms.shape[1] and self.quantiles.shape[1])

    @classmethod
    def fit(cls, values: Tensor, numbers: Tensor, least: int = 1) -> Self:
        """`values` is (donors, columns) with NaN at the gaps; `numbers` is False for categories.

        Apart from the ends, it keeps no number that fewer than `least` rows have.
        """
        step = max(1, BLOCK_CELLS // len(values))
        pairs = zip(values.split(step, 1), numbers.split(step), strict=True)
        blocks = [_survey(*pair, least) for pair in pairs]
        atoms, closed, heaped, whole, ends, quantiles = zip(*blocks, strict=True)
        most = max(part.shape[1] for part in atoms)
        pad = torch.nn.functional.pad
        padded = [pad(part, (0, most - part.shape[1]), value=torch.inf) for part in atoms]
        flags = torch.cat(closed), torch.cat(heaped), torch.cat(whole)
        return cls(torch.cat(padded), *flags, torch.cat(ends, 1), torch.cat(quantiles))

    @property
    def n_classes(self) -> int:
        return self.atoms.shape[1]

    @property
    def few(self) -> Tensor:
        """True for the columns that have only a few values."""
        return self.closed & ((self.atoms[:, : FEW + 1] < torch.inf).sum(1) <= FEW)

    def classes(self, x: Tensor, columns: Tensor) -> Tensor:
        """Each cell's atom; the last class for any other value, and -1 for a gap."""
        atoms, cells = self.atoms[columns], x[:, columns].T.contiguous()
        at = torch.searchsorted(atoms, cells.nan_to_num())
        at = at.where(atoms.gather(1, at) == cells, self.n_classes - 1)
        return at.masked_fill(cells.isnan(), -1).T

    def nearest(
        self, x: Tensor, columns: Tensor | slice = slice(None), uniform: Tensor | None = None
    ) -> Tensor:
        """The nearest values that these columns can hold; x is (rows, those columns).

        With a `uniform` number for each row, the value on either side is taken, so as to keep the
        mean. Past its ends a column of many values may go on, as a count does along time.
        """
        atoms, (low, high) = self.atoms[columns], self.ends[:, columns]
        cells, whole = x.nan_to_num().T.contiguous(), x.round()
        if uniform is None:
            at = torch.searchsorted(atoms[:, 1:] / 2 + atoms[:, :-1] / 2, cells)
        else:
            at = (torch.searchsorted(atoms, cells, right=True) - 1).clamp_min(0)
            under, over = atoms.gather(1, at), atoms.gather(1, (at + 1) % self.n_classes)
            at = at + (cells - under > uniform * (over - under))
            whole = (x - uniform[:, None]).ceil()
        listed = self.closed[columns] & (self.heaped[columns] | ((x >= low) & (x <= high)))
        other = whole.where(self.whole[columns], x) + 0.0
        return atoms.gather(1, at).T.where(listed & ~x.isnan(), other)


def _survey(values: Tensor, numbers: Tensor, least: int) -> tuple[Tensor, ...]:
    cells = sort_columns(values)
    present = cells < torch.inf
    count, start = present.sum(1), torch.searchsorted(cells, cells)
    repeats = (torch.searchsorted(cells, cells, right=True) - start) * present
    first = present & (start == torch.arange(len(values), device=values.device))
    closed = ((repeats == 1).sum(1) < UNSEEN * count) & (first.sum(1) <= MAX_CATEGORIES)
    rare = present & (repeats < least) & numbers[:, None]
    if least > 1:  # the list must do without the rare values, and not grow with the table
        closed &= (rare.sum(1) <= HEAP * count) & (first.sum(1) <= QUANTILES)
    closed |= ~numbers & (count > 0)
    pairs = (repeats.sum(1) - count).double()
    heaped = (pairs >= HEAPED * count * (count - 1.0)) & (pairs >= 2 * count) & (count > 0)
    whole = (cells == cells.round()).all(1) & (cells < 2**53).eq(present).all(1) & (count > 0)
    kept = first & ~rare & (closed[:, None] | (repeats >= (HEAP * count).clamp_min(5)[:, None]))
    atoms = cells.where(kept, torch.inf).sort(dim=1).values[:, : max(1, int(kept.sum(1).max()))]
    atoms = torch.nn.functional.pad(atoms, (0, 1), value=torch.inf)
    ends = cells.gather(1, torch.stack([0 * count, (count - 1).clamp_min(0)], 1)).T
    if rare.any():
        cells = _averaged(cells, rare, least)
        count = (cells < torch.inf).sum(1)
    size = min(QUANTILES, len(values))
    ranks = (2 * torch.arange(size, device=values.device) + 1) * count[:, None] // (2 * size)
    return atoms, closed, heaped, whole, ends, cells.gather(1, ranks)


def _averaged(cells: Tensor, rare: Tensor, least: int) -> Tensor:
    """Sorted columns, with means of `least` or more for their `rare` cells; inf if too few."""
    count = rare.sum(1, keepdim=True)
    group = (rare.cumsum(1) - 1) * (count // least) // count.clamp_min(1)
    group = (group + cells.shape[1] * torch.arange(len(cells), device=cells.device)[:, None])[rare]
    sizes = torch.bincount(group)[group]
    means = totals_by(group, cells[rare] / sizes, cells.numel())[group]
    found = averaged = cells.masked_scatter(rare, means.where(sizes >= least, torch.inf))
    for places in range(MOST_PLACES, -1, -1):  # as many decimals as the column has
        exact = (cells.round(decimals=places) == cells).all(1, keepdim=True)
        found = averaged.round(decimals=places).where(exact, found)
    return found.sort(dim=1).values
