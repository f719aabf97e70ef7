"""Meet exact sums in real answers, such as whole numbers or one dummy to a row."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from ..constants import TINY
from ..linalg.cholesky import inverse
from ..parts import Form, Part
from ..seeded import mix, to_uniform
from .relations import Relations
from .support import Support

YIELDING = 1e6  # how much more readily a total moves than its parts


@dataclass(frozen=True, eq=False)
class Totals(Part):
    """weights · x[columns] = constants, for identities that share columns."""

    name = "totals"

    columns: Annotated[Tensor, Form("terms", below="columns")]  # the parts, and then the totals
    weights: Annotated[Tensor, Form("identities", "terms")]
    constants: Annotated[Tensor, Form("identities")]
    deviations: Annotated[Tensor, Form("terms")]
    n_parts: int

    def repair(
        self, x: Tensor, aim: Tensor, free: Tensor, support: Support, numbers: Tensor,
        seeds: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """x with its `free` cells moved until the identities hold, in values that they can hold.

        `aim` is x before any rounding. The cells are settled one at a time. Each takes its share of
        what is amiss, and leaves the rest no more than their ranges can make up. With `seeds` a
        share is rounded at random, or the last cells would get all of a discrepancy of 1.
        """
        columns, own = self.columns, x[:, self.columns]
        broken = (self._amiss(own).abs() > 1e-14).any(1)  # an outlier, as NaN, binds nothing
        rows = (free[:, columns].any(1) & broken).nonzero()
        rounded, own, free = x[rows, columns], aim[rows, columns], free[rows, columns]
        numbers, whole, heaped = numbers[columns], support.whole[columns], support.heaped[columns]
        is_total = torch.arange(len(columns), device=x.device) >= self.n_parts
        give = self.deviations.square() * (1 + YIELDING * is_total)
        ends = support.ends[:, columns]
        ends = ends + x.new_tensor([[-1e9], [1e9]]) * self.deviations * (is_total & numbers)

        # First the cells that rounding moves least, then those that need none, and then the totals.
        moved_by = ((own - rounded) * self.weights.abs().amax(0)).abs()
        turn = moved_by / (moved_by.amax(1, keepdim=True) + TINY) + 2 * ~(
            whole | support.closed[columns]
        )
        order = turn.masked_fill(is_total, 4).masked_fill(~free, 5).argsort(dim=1, stable=True)
        for step in range(len(columns)):
            if not len(at := free.any(1).nonzero()[:, 0]):
                break
            j = order[at, step]
            uniform = None if seeds is None else to_uniform(mix(seeds[rows[at, 0]], columns[j]))
            moved, share = self._move(own[at], give * free[at], ends, j)
            free[at, j] = False
            low, high = self._leeway(own[at], free[at], ends, j)
            wanted = moved.clamp(*ends[:, j]).clamp(low, high).clamp(*ends[:, j])
            valid = support.nearest(wanted[:, None].expand(-1, len(columns)), columns, uniform)
            valid = valid.gather(1, j[:, None])[:, 0]
            # Where the others settle a number, it may well take a value that is new to its column.
            inside = (moved > ends[0, j]) & (moved < ends[1, j])
            exact = (moved.round() + 0.0).where(whole[j], moved)
            exact = valid.where((valid - exact).abs() < 1e-9 * self.deviations[j], exact)
            exact = exact.where((inside | ~heaped[j]) & numbers[j], valid)
            valid = valid.where((low > high) | ~numbers[j], valid.clamp(low, high))
            own[at, j] = exact.where(share > 1 - 1e-4, rounded[at, j].where(share < 1e-4, valid))
        return x.index_put((rows, columns), own)

    def with_odds(self, aim: Tensor, means: Tensor, free: Tensor, support: Support) -> Tensor:
        """`aim` for draws that break a total, with odds in place of its free 0/1 cells.

        `repair` then draws those anew, since mending a draw would favour the rare dummies. Each
        one's odds are its mean, less the chance that it alone came up and so broke nothing.
        """
        atoms = support.atoms[self.columns]
        binary = support.closed[self.columns] & ((atoms < torch.inf).sum(1) == 2)
        binary &= (atoms[:, 0] == 0) & (atoms.where(atoms < torch.inf, 0).amax(1) == 1)
        drawn = free[:, self.columns] & binary
        odds = means[:, self.columns].clamp(0, 1 - 1e-9) * drawn
        rest = odds * (1 - (1 - odds).prod(1, keepdim=True) / (1 - odds)) + 1e-9 * odds
        rest = rest * odds.sum(1, keepdim=True) / (rest.sum(1, keepdim=True) + TINY)
        return aim.index_copy(1, self.columns, rest.clamp_max(1).where(drawn, aim[:, self.columns]))

    def _amiss(self, x: Tensor) -> Tensor:
        """What each identity lacks, in units of its terms' deviations; (rows, identities)."""
        return (self.constants - x @ self.weights.T) / (self.weights * self.deviations).norm(dim=1)

    def _move(self, x: Tensor, give: Tensor, ends: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's cell j at the nearest point that keeps the identities; how far they fix it.

        A cell at the end of its range takes no share of a move past that end.
        """
        weights = self.weights / (self.weights * self.deviations).norm(dim=1, keepdim=True)

        def pulls(give: Tensor) -> Tensor:
            gram = (weights * give[:, None]) @ weights.T
            diagonal = gram.diagonal(dim1=1, dim2=2)
            diagonal += 1e-14 * diagonal.amax(1, keepdim=True)  # identities may repeat one another
            return (inverse(gram) @ weights) * give[:, None]  # (rows, identities, columns)

        rows, amiss, pull = torch.arange(len(x), device=x.device), self._amiss(x), pulls(give)
        share, moves = (pull[rows, :, j] * weights.T[j]).sum(1), (amiss[:, None] @ pull)[:, 0]
        stuck = torch.where(moves < 0, x <= ends[0], x >= ends[1])
        pull = pulls(give.where(~stuck, 1e-3 * give)).where(share[:, None, None] < 1 - 1e-4, pull)
        return x[rows, j] + (pull[rows, :, j] * amiss).sum(1), share

    def _leeway(self, x: Tensor, free: Tensor, ends: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
        """The range of each row's cell j in which the `free` cells can still meet each identity."""
        own, settled = self.weights.T[j], (x * ~free).scatter(1, j[:, None], 0.0)
        reach = torch.stack((self.weights[:, None] * ends).aminmax(dim=1)).mT
        rest = self.constants - settled @ self.weights.T - free.double() @ reach
        low, high = (rest / own).aminmax(dim=0)
        return low.where(own != 0, -torch.inf).amax(1), high.where(own != 0, torch.inf).amin(1)


def totals_of(relations: Relations | None) -> tuple[Totals, ...]:
    """The exact sums, in groups that share no column."""
    if relations is None or (own := relations.identities) is None:
        return ()
    sums = torch.cat([own.weights, own.constants[:, None]], 1)[: own.n_sums]
    table = sums[own.exact[: own.n_sums]].cpu().numpy()
    weights = np.abs(table[:, :-1])
    table = table / np.where(weights > 0, weights, np.inf).min(1, keepdims=True)
    joined = (weights > 0) @ (weights > 0).T
    for _ in range(len(table).bit_length()):
        joined = joined @ joined
    spreads = own.deviations.cpu().numpy()
    return tuple(
        _group(table[rows], spreads, relations.columns) for rows in np.unique(joined, axis=0)
    )


def _group(table: np.ndarray, spreads: np.ndarray, columns: Tensor) -> Totals:
    """An identity's total is the column that is alone in its sign. Shares of a whole have none."""
    weights, sizes = table[:, :-1], np.abs(table[:, :-1]) * spreads
    signs = np.sign(weights)
    alone = (signs[:, :, None] == signs[:, None]).sum(2) == 1
    totals = np.unique((sizes * alone).argmax(1)[(sizes * alone).any(1)])
    parts = np.setdiff1d(np.flatnonzero(weights.any(0)), totals)
    own = np.concatenate(
        [each[np.argsort(spreads[each], kind="stable")] for each in (parts, totals)]
    )
    put = partial(torch.tensor, device=columns.device)
    return Totals(
        columns[put(own)], put(weights[:, own]), put(table[:, -1]), put(spreads[own]), len(parts)
    )
