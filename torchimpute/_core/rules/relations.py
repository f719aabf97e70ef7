"""What always holds among the numbers of one row: identities, and orders."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from ..._runtime.devices import is_at_hand
from ..encodings.encoding import Encoding
from ..parts import Form, Part
from .identities import SLACK, Identities
from .orders import Orders
from .support import Support

HELD = 1e-7  # how readily a cell at a bound gives way, beside one that is not
LEFT_OVER = 1.25  # on the rounding's deviation, since a fill keeps some of its residual


@dataclass(frozen=True, eq=False)
class Relations(Part):
    name = "relations"

    columns: Annotated[Tensor, Form("terms", below="columns")]
    numbers: Annotated[Tensor, Form("terms", dtype=torch.bool)]  # False for a category
    whole: Annotated[Tensor, Form("terms", dtype=torch.bool)]
    # How far past the bounds of the fills a gap may go, if nothing else can meet an identity.
    limits: Annotated[Tensor, Form(2, "terms", finite=False)]
    identities: Identities | None
    orders: Orders | None
    has_categories: bool

    @property
    def cells(self) -> int:
        """How many numbers it holds for a row."""
        count = len(self.identities.weights) if self.identities else 0
        most = max(self.orders.under.shape[1], self.orders.over.shape[1]) if self.orders else 0
        return (16 + 6 * count + 2 * most) * len(self.columns)

    def may_move(self, x: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """True for the rows that `apply` may change. In NumPy, which takes less time to begin."""
        columns = self.columns.numpy()
        if self.identities or self.orders is None:
            return np.isnan(x[:, columns]).sum(1) > 0
        own = filled[:, columns]
        return (own[:, self.orders.under.numpy()] > own[..., None]).sum((1, 2)) > 0

    def apply(self, x: Tensor, filled: Tensor, encoding: Encoding) -> Tensor:
        """`filled` with x's gaps moved as little as makes all this hold. Its shapes are fixed."""
        values, free, known = self._read(x, filled, encoding)
        bounds = encoding.bounds[:, self.columns]
        if self.has_categories:  # one moves only if the readings leave it a single level
            moved = self._moved(values, free, known, bounds)
            real = encoding.evidence(self._put(filled, moved, free))[:, self.columns]
            chosen = free & ~self.numbers
            values = moved.where(chosen & real, values)
            return self._put(
                filled, self._moved(values, free & ~chosen, known | chosen, bounds), free
            )
        return self._put(filled, self._moved(values, free, known, bounds), free)

    def settled(self, x: Tensor, filled: Tensor, encoding: Encoding) -> Tensor:
        """The deviation of each fill that its row's readings determine; NaN at all other cells."""
        std = torch.full_like(filled, torch.nan)
        if (identities := self.identities) is None:
            return std
        values, free, known = self._read(x, filled, encoding)
        binding = identities.binding(values, free, known) & ~self._broken(values, x.dtype, SLACK)
        settled, own = identities.settled(values, free, binding)
        binary = self._precision(values, x.dtype).amax(1, keepdim=True) * identities.deviations
        return self._put(std, LEFT_OVER * own + binary, settled & self.numbers)

    def in_answers(self, x: Tensor, filled: Tensor, encoding: Encoding, support: Support) -> Tensor:
        """`filled`, which has real answers, with other ones where those break a rule."""
        values, free, known = self._read(x, filled, encoding)
        if self.identities is None:
            assert self.orders is not None
            values = self._in_order(values, values, free, known)
            return self._put(filled, self.orders.ends(values, free)[0], free)
        rows = self._unsettled(values, free, known, x.dtype).nonzero()[:, 0]
        coarseness = (support.closed.double() + support.whole + 2 * support.heaped)[self.columns]
        found = self.rounded(
            x[rows], filled[rows].detach(), encoding, coarseness + 4 * ~self.numbers,
            partial(support.nearest, columns=self.columns),
        )  # fmt: skip
        return filled.index_copy(0, rows, found)

    def on_grid(self, x: Tensor, filled: Tensor, encoding: Encoding, steps: Tensor) -> Tensor:
        """`filled` in multiples of the `steps` that it will be written in, with its sums intact."""
        steps = steps.to(filled.device)[self.columns]
        if self.identities is None:
            return filled
        steps = steps * (self.identities.weights != 0).any(0) * self.numbers
        unit = steps.where(steps > 0, 1.0).reciprocal()
        coarseness = steps / self.identities.deviations
        rows = (x[:, self.columns].isnan() & (steps > 0)).any(1).nonzero()[:, 0]
        x = x[rows].index_copy(1, own := self.columns[~self.numbers], filled[rows][:, own])
        found = self.rounded(
            x, filled[rows], encoding, coarseness, lambda own: (own * unit).round() / unit
        )
        return filled.index_copy(0, rows, found)

    def rounded(
        self, x: Tensor, filled: Tensor, encoding: Encoding, coarseness: Tensor,
        nearest: Callable[[Tensor], Tensor],
    ) -> Tensor:  # fmt: skip
        """`apply`, with the `nearest` values that the terms of some `coarseness` can hold.

        The gaps are rounded one at a time, from the coarsest on, and the rest make up for each.
        """
        identities = self.identities
        assert identities is not None
        values, gaps, known = self._read(x, filled, encoding)
        free, bounds = gaps.clone(), encoding.bounds[:, self.columns]
        values = self._moved(values, free, known, bounds)
        factors = (identities.weights[identities.n_sums :] != 0).any(0) & self.whole
        while len(rows := (free & (coarseness > 0)).any(1).nonzero()[:, 0]):
            own, left, fixed = values[rows], free[rows], known[rows]
            turn = torch.zeros_like(left).scatter_(1, (coarseness * left).argmax(1, True), True)
            # Where the others settle a number, it may well take a value that is new to its column.
            settled, std = identities.settled(own, left, identities.binding(own, left, fixed))
            answers, exact = nearest(own), own.round().where(self.whole, own)
            # A factor that was rounded to 0 could not be made up for.
            answers = answers.where(~(factors & (answers <= 0) & (own > 1e-3)), 1.0)
            far = (answers - own).abs() > SLACK * std + 1e-6 * identities.deviations
            own = self._in_order(
                exact.where(settled & far & self.numbers, answers), own, turn, fixed
            )
            free[rows], known[rows] = left & ~turn, fixed | turn
            values[rows] = self._moved(own, free[rows], known[rows], bounds)
        return self._put(filled, values, gaps)

    def _in_order(self, rounded: Tensor, values: Tensor, free: Tensor, known: Tensor) -> Tensor:
        """`values` with the `free` ones `rounded`, but not past a `known` one."""
        if self.orders:
            low, high = self.orders.ends(values, known)
            low, high = low.ceil().where(self.whole, low), high.floor().where(self.whole, high)
            rounded = rounded.maximum(low).minimum(high)
        return rounded.maximum(self.limits[0]).minimum(self.limits[1]).where(free, values)

    def _unsettled(self, values: Tensor, free: Tensor, known: Tensor, dtype: torch.dtype) -> Tensor:
        """True for the rows whose fills break a rule by more than rounding usually does."""
        own = self.identities
        assert own is not None
        broken = self._broken(values, dtype, 1.0) & own.binding(values, free, known)
        cells = (broken.double() @ own.weights.abs() > 0) & free
        cells |= own.zeros(values, free, known) & (values != 0)
        if self.orders:
            cells |= self.orders.sort(values, free, known) != values
        return cells.any(1)

    def _moved(self, values: Tensor, free: Tensor, known: Tensor, bounds: Tensor) -> Tensor:
        if (identities := self.identities) is None:
            assert self.orders is not None
            moved = self.orders.sort(values, free, known)
            return moved.maximum(self.limits[0]).minimum(self.limits[1]).where(free, values)
        given, gaps = values, free
        if identities.has_logs:
            zeros = identities.zeros(values, free, known)
            values, free, known = values.masked_fill(zeros, 0.0), free & ~zeros, known | zeros
        binding, aims = identities.binding(values, free, known), identities.aims(values)
        values = self._stepped(values, free, known, binding, aims, None, bounds, identities.steps)
        values = self.orders.sort(values, free, known) if self.orders else values
        nearest = values + (values.round() - values).detach()
        values = nearest.where(self.whole & ((nearest - values).abs() < 1e-6), values)
        values = values.maximum(self.limits[0]).minimum(self.limits[1])
        return values.where(gaps & ~values.isnan(), given)

    def _stepped(
        self, values: Tensor, free: Tensor, known: Tensor, binding: Tensor, aims: Tensor,
        held: Tensor | None, bounds: Tensor, steps: int,
    ) -> Tensor:  # fmt: skip
        """After so many steps. A cell is `held` once one has taken it past a bound or a partner."""
        assert self.identities is not None
        unit, inside = self.identities.deviations, values.maximum(bounds[0]).minimum(bounds[1])
        # A held cell that is well outside had to go there, since no other could give way.
        forced = ~free if held is None else ~free | (held & ((inside - values).abs() > 1e-4 * unit))
        inside = values.where(forced, inside)
        inside = self.orders.sort(inside, free, known) if self.orders else inside
        held = torch.zeros_like(free) if held is None else held | (inside != values)
        moved, aims = self.identities.step(
            inside, free.double().masked_fill(held, HELD), binding, aims
        )
        state = moved, free, known, binding, aims, held
        if steps == 1:
            return moved
        moving = ((moved - values).abs() > 1e-8 * unit).any(1, keepdim=True)
        if not (torch.is_inference_mode_enabled() and is_at_hand(moved)):
            return self._stepped(*state, bounds, steps - 1).where(moving, moved)
        rows = moving.nonzero()[:, 0]  # where a look at the values costs nothing, only these go on
        if len(rows):
            moved[rows] = self._stepped(*(own[rows] for own in state), bounds, steps - 1)  # type: ignore[call-arg, arg-type]
        return moved

    def _broken(self, values: Tensor, dtype: torch.dtype, slack: float) -> Tensor:
        assert self.identities is not None
        residuals, noise = self.identities.residuals(values)
        return residuals.abs() > slack * noise + 8 * self._precision(values, dtype).sum(1, True)

    def _precision(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Of each cell in binary arithmetic, in deviations."""
        assert self.identities is not None
        return max(torch.finfo(dtype).eps, 1e-10) * (
            1 + (values / self.identities.deviations).abs()
        )

    def _read(self, x: Tensor, filled: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor, Tensor]:
        """The terms' values, and True where they are free to move, and where they are readings."""
        values, known = filled[:, self.columns].double(), encoding.evidence(x)[:, self.columns]
        free = x[:, self.columns].isnan() & ~values.isnan()
        return values.masked_fill(~(free | known), 1.0), free, known

    def _put(self, table: Tensor, values: Tensor, cells: Tensor) -> Tensor:
        largest = torch.finfo(table.dtype).max
        values = values.clamp(-largest, largest).to(table.dtype)
        return table.index_copy(1, self.columns, values.where(cells, table[:, self.columns]))
