"""Each cell's rank in its column, which no unit, offset or order of the rows can change."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..columnwise import by_columns, in_blocks, suits_numpy
from ..seeded import mix


class Ranks(NamedTuple):
    """Each has the table's shape."""

    centred: Tensor  # the values below a cell less those above it; 0 at a gap
    ties: Tensor  # the cells in its column that equal it, where a gap equals the other gaps
    gaps: Tensor

    @staticmethod
    def of(x: Tensor) -> "Ranks":
        blocks = by_columns(_rank, x)
        centred, ties, gaps = (torch.cat(parts).T for parts in zip(*blocks, strict=True))
        # Make the ranks independent of the column's sign, by a hash that no sign changes.
        coins = (Ranks(centred.abs(), ties, gaps).keys() & 0xFF).double()
        upright = torch.cat([own.double() @ coins for own, *_ in blocks]) >= 0
        return Ranks(centred.mul_(2 * upright.int() - 1), ties, gaps)

    def of_cells(self, rows: Tensor | slice, columns: Tensor | slice) -> "Ranks":
        return Ranks(*(part[rows][:, columns] for part in self))

    def codes(self) -> Tensor:
        """Numbers that are equal exactly where the cells are."""
        return 2 * self.centred + self.gaps

    def keys(self, columns: Tensor | slice = slice(None)) -> Tensor:
        """A hash of each row's content in these columns; (rows,)."""
        centred, gaps = self.centred.T[columns].T, self.gaps.T[columns].T
        factors = mix(torch.arange(gaps.shape[1], device=gaps.device), 0)
        blocks = zip(in_blocks(centred), in_blocks(gaps), strict=True)
        return mix(torch.cat([((2 * own + gap) * factors).sum(1) for own, gap in blocks]), 0)


def _rank(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gaps, count = columns.isnan(), columns.shape[1]
    values = columns.nan_to_num(torch.inf).contiguous()
    in_numpy = suits_numpy(values)  # whose sort is vectorized
    order = torch.from_numpy(values.numpy().argsort(1)) if in_numpy else values.argsort(1)
    ordered = values.gather(1, order)
    places = torch.arange(count, dtype=torch.int32, device=columns.device)
    rises = torch.nn.functional.pad(ordered[:, 1:] > ordered[:, :-1], (1, 1), value=True)
    below = (places * rises[:, :-1]).cummax(1).values
    beyond = (places * rises[:, 1:].flip(1)).cummax(1).values.flip(1)
    below, beyond = (torch.empty_like(part).scatter_(1, order, part) for part in (below, beyond))
    above = beyond - gaps.sum(1, keepdim=True, dtype=torch.int32)
    return (below - above) * ~gaps, count - below - beyond, gaps
