"""Columns that often rest on one of their ends, as rain and sunshine do on 0.

A mean is a poor fill for them: it is never quite 0. So a logistic regression tells how likely each
gap is to lie on the heap, from the readings around it, the calendar, and the estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor

from ..batch import Batch
from ..columnwise import extremes
from ..constants import FEWEST_CELLS
from ..linalg import cholesky
from ..parts import Form, Part
from ..profiles import Profile, nearby_cycles
from ..readings import Readings
from ..timeline import Timeline

HEAP = 0.1  # of a column's readings
NEWTON_STEPS = 12
PENALTY = 1.0


@dataclass(frozen=True, eq=False)
class Heaps(Part):
    """Its tables are (heaped columns, points)."""

    name = "heaps"

    columns: Annotated[Tensor, Form("heaps", below="columns")]
    values: Annotated[Tensor, Form("heaps")]  # in the user's units
    height: Annotated[Tensor, Form("heaps")]  # the mean of the other readings, less that value
    causal: bool
    step: float  # the usual time between stamps
    lags: tuple[int, ...]  # steps back to the same point of nearby cycles
    profiles: tuple[Profile, ...]  # of the share that lies on the heap
    weights: Annotated[Tensor, Form("heaps", None)]
    horizon: int = 512
    # A fill leaves the heap at the first of these chances of another value, and from the second on
    # it is as the estimators gave it.
    fade: tuple[float, float] = (0.03, 0.12)

    def named_sizes(self) -> dict[str, int]:
        return {"series": len(self.columns)}

    def is_consistent(self) -> bool:
        return self.weights.shape[1] == 7 + len(self.profiles) and bool(self.height.all())

    @property
    def reach(self) -> float:
        return 2 * self.horizon * self.step

    @classmethod
    def find(
        cls, x: Tensor, numbers: Tensor, causal: bool, step: float, lags: tuple[int, ...]
    ) -> Self | None:
        """The heaps of x's columns of `numbers`, with nothing learnt of them yet."""
        ends, known = extremes(x), (~x.isnan()).sum(0)
        count, end = torch.stack([(x == own.to(x.dtype)).sum(0) for own in ends]).max(0)
        heaped = (count >= (HEAP * known).clamp_min(3 * FEWEST_CELLS)) & (
            known - count >= FEWEST_CELLS
        )
        if not len(columns := (heaped & numbers).nonzero()[:, 0]):
            return None
        values = ends[end[columns], columns]
        height = (x[:, columns] - values).nansum(0) / (known - count)[columns]
        usable = height.isfinite() & (height != 0)
        return cls(
            columns, values, height.where(usable, 1.0), causal, step, lags, (), values[:, None]
        )

    def learn(
        self, shown: Batch, truth: Tensor, estimates: Tensor, periods: Sequence[float], fewest: int
    ) -> Self:
        """From the cells that `truth` has and the `shown` rows lack."""
        on, around = self._read(shown)
        line = around.timeline
        found = (Profile.fit(on, around.seen, line, self.step, own, fewest) for own in periods)
        model, truth = self.replace(profiles=tuple(found)), truth[:, self.columns].T
        hidden = ~truth.isnan() & shown.x[:, self.columns].T.isnan()
        rows = hidden.any(0)
        terms, hidden = model._terms(shown, estimates)[:, rows], hidden[:, rows, None]
        target = (truth == self.values.to(truth.dtype)[:, None])[:, rows, None].double()
        # Each term is a log of odds, so the weights start from an average of them.
        weights = prior = torch.full_like(terms[:, :1].mT, 1.5 / terms.shape[2]).sum(
            2, keepdim=True
        )
        eye = PENALTY * torch.eye(terms.shape[2], dtype=terms.dtype, device=terms.device)
        for _ in range(NEWTON_STEPS):
            chance = (terms @ weights).sigmoid()
            slope = terms.mT @ ((target - chance) * hidden) - eye @ (weights - prior)
            move = cholesky.solve(terms.mT @ (terms * chance * (1 - chance) * hidden) + eye, slope)
            weights = weights + move / move.norm(dim=1, keepdim=True).clamp_min(1)
        return model.replace(weights=weights[..., 0])

    def chances(self, window: Batch, estimates: Tensor) -> Tensor:
        """That each cell lies off its heap; (rows, heaps). `estimates` are (rows, columns)."""
        return (-self._terms(window, estimates) @ self.weights[..., None])[..., 0].sigmoid().T

    def kept(self, chances: Tensor) -> Tensor:
        """The share of its distance from the heap that a fill keeps."""
        return ((chances - self.fade[0]) / (self.fade[1] - self.fade[0])).clamp(0, 1)

    def narrowed(self, std: Tensor, chances: Tensor) -> Tensor:
        """Where a fill is drawn to its heap, only the chance of another value is left to vary."""
        factor = self.kept(chances).maximum(chances.sqrt()).clamp_min(1e-3).to(std.dtype)
        return std.index_copy(1, self.columns, std[:, self.columns] * factor)

    def apply(self, x: Tensor, filled: Tensor, kept: Tensor) -> Tensor:
        own, heap = filled[..., self.columns], self.values.to(filled.dtype)
        moved = heap.lerp(own, kept.to(filled.dtype)).where(x[:, self.columns].isnan(), own)
        return filled.index_copy(-1, self.columns, moved)

    def _read(self, window: Batch) -> tuple[Tensor, Readings]:
        """1 on the heap, and 0 off it."""
        assert window.keys is not None
        x, line = window.x.detach()[:, self.columns], Timeline.of(window.keys, self.step)
        on, seen = line.pool((x == self.values.to(x.dtype)).double(), ~x.isnan())
        return on.T.contiguous(), Readings.of(seen.T.contiguous(), line, self.horizon, self.causal)

    def _terms(self, window: Batch, estimates: Tensor) -> Tensor:
        """(heaps, rows, terms)"""
        on, around = self._read(window)
        line = around.timeline
        nearest = 2 * around.line(on) - around.found.double()
        terms = [torch.ones_like(on), nearest, nearest * (4 * around.distance).rsqrt() * 4]
        for width in 4, 32:
            count = torch.stack([own.readings for own in around.windows(width)]).sum(0)
            terms.append(_log_odds(torch.stack(around.sums(on, width)).sum(0), count))
        terms.append(_log_odds(*nearby_cycles(on, around.seen, line, self.lags)))
        terms += [own.mean[:, own.slot(line.stamp)].logit(0.005) for own in self.profiles]
        off = ((estimates.detach()[:, self.columns] - self.values) / self.height).nan_to_num()
        by_estimates = -(4 * off.clamp(0, 10) + 0.1).log().T
        return torch.cat([torch.stack(terms, 2)[:, line.point], by_estimates[..., None]], 2)


def _log_odds(on: Tensor, count: Tensor) -> Tensor:
    return ((on + 0.1) / (count - on + 0.1)).log()
