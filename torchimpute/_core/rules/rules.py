"""What a stage's fills and draws keep to, whatever the estimators say."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import torch
from torch import Tensor

from ..batch import Batch
from ..encodings.encoding import Encoding
from ..parts import Form, Part
from ..seeded import mix, to_uniform
from .constants import UnitConstants
from .heaps import Heaps
from .links import Links
from .max_gap import MaxGap
from .skips import Skips
from .support import Support
from .totals import Totals, find_totals


@dataclass(frozen=True, eq=False)
class Rules(Part):
    name = "rules"

    bounds: Annotated[Tensor, Form(2, "columns", finite=False)]  # the user's, which come first
    # 1 or -1 for a column that is censored below or above. If it is given, only those are filled.
    side: Annotated[Tensor | None, Form("columns")] = None
    constants: UnitConstants | None = None
    max_gap: MaxGap | None = None
    # What makes a row a real answer: each value, each pair of values, and each total. Draws keep
    # to these, and fills do with `snap`.
    snap: bool = False
    support: Support | None = None
    links: Links | None = None
    totals: tuple[Totals, ...] = ()
    heaps: Heaps | None = None
    skips: Skips | None = None

    def is_consistent(self) -> bool:
        links = self.links is None or (
            self.support is not None and self.links.sizes.shape[2] == self.support.n_classes
        )
        return links and (self.support is not None or not self.snap)

    @property
    def reach(self) -> float | None:
        """As for an estimator."""
        return max(
            (rule.reach for rule in (self.constants, self.max_gap, self.heaps) if rule),
            default=None,
        )

    @torch.inference_mode(False)  # they may be learnt during a draw, and outlive it
    @torch.no_grad()
    def learn(self, encoding: Encoding, values: Tensor, z: Tensor, least: int = 1) -> Self:
        """With what makes a real answer in these rows. z has guesses at their gaps.

        Whatever it stores rests on at `least` so many rows.
        """
        support = Support.fit(values, encoding.numbers, least)
        totals = find_totals(values, values.where(~values.isnan(), _expected(encoding, z)))
        totals = tuple(each for each in totals if each.witnesses(values) >= least)
        return self.replace(support=support, links=Links.fit(values, support, least), totals=totals)

    def to_fill(self, x: Tensor) -> Tensor:
        """True at the gaps that are this stage's to fill."""
        return x.isnan() if self.side is None else x.isnan() & (self.side != 0)

    def prepare(self, window: Batch) -> dict[str, Tensor]:
        """What `apply` needs to know of each row from the other rows of its unit."""
        assert window.keys is not None
        found = {}
        if self.constants:
            found["rules.constants"] = self.constants.fill(window.x, window.keys)
        if self.max_gap:
            found["rules.too_long"] = self.max_gap.exceeded(window.x, window.keys)
        return found

    def settled(self, batch: Batch) -> Tensor:
        """True at the cells that are known exactly: those observed, and a unit's constants."""
        return ~batch.prepared.get("rules.constants", batch.x).isnan()

    def apply(
        self,
        batch: Batch,
        encoding: Encoding,
        filled: Tensor,
        seeds: Tensor | None = None,
        z: Tensor | None = None,
    ) -> Tensor:
        """The batch's `filled` rows within the rules; or draws of them, (draws, rows, columns).

        Those come with `seeds`, (draws, rows), for the choices that the rules leave, and with the
        fills `z` that they were drawn about.
        """
        x = batch.x
        if self.heaps:
            kept = self.heaps.kept(chances := batch.prepared["rules.off_heap"])
            if seeds is not None:
                kept = to_uniform(mix(seeds[..., None], self.heaps.columns)) < kept
            elif self.snap:
                kept = chances > 0.5
            filled = self.heaps.apply(x, filled, kept)
        if self.support and (self.snap or seeds is not None) and not self.allows_anything:
            given, flat = (each.flatten(0, -2) for each in (x.expand_as(filled), filled))
            own = None if seeds is None else seeds.flatten()
            means = None if z is None else _expected(encoding, z).expand_as(filled).flatten(0, -2)
            filled = self._conform(given, flat, encoding, own, means).view(filled.shape)
        if self.skips:
            filled = self.skips.answered(x, filled)
        if self.side is not None:
            if (limits := batch.limits) is not None:
                filled = limits.to(x.dtype).where(self.side * (filled - limits) > 0, filled)
            filled = filled.where(self.to_fill(x), x)
        if self.max_gap:
            filled = filled.masked_fill(batch.prepared["rules.too_long"], torch.nan)
        if self.constants:
            filled = batch.prepared["rules.constants"].where(self.settled(batch), filled)
        return filled

    @cached_property
    def allows_anything(self) -> bool:
        listed = self.support is not None and (self.support.closed | self.support.whole).any()
        return not (self.links or self.totals or listed)

    def _conform(
        self,
        x: Tensor,
        filled: Tensor,
        encoding: Encoding,
        seeds: Tensor | None,
        means: Tensor | None,
    ) -> Tensor:
        """`filled` with real answers at x's gaps. A cell that this changes loses its gradient."""
        support = self.support
        assert support is not None
        free, numbers, aim = x.isnan(), encoding.numbers, filled.detach().double()
        aim = aim.where(free | encoding.evidence(x), torch.nan)  # an outlier binds nothing
        values = support.nearest(aim).where(free, aim)
        # Totals go first too, since links would settle a clash among dummies by their order.
        for totals in self.totals:
            aim = aim if means is None else totals.with_odds(aim, means, free, support)
            values = totals.repair(values, aim, free, support, numbers, seeds)
        if self.links:
            values, free = self.links.repair(values, free, support, numbers, seeds)
            for totals in self.totals:
                values = totals.repair(values, values, free, support, numbers, seeds)
        largest = torch.finfo(x.dtype).max
        values = values.clamp(*self.bounds).clamp(-largest, largest).to(x.dtype)
        return values.where(x.isnan() & (values != filled) & ~values.isnan(), filled)


def _expected(encoding: Encoding, z: Tensor) -> Tensor:
    """z decoded, with each category's mean code. The likeliest of several dummies are all 0."""
    values, level = encoding.decode(z), encoding.level
    terms = ((z * encoding.scale + encoding.offset) * level).where(level.isfinite(), 0.0)
    means = torch.zeros_like(values).index_add_(1, encoding.source, terms)
    return means.where(level.isfinite()[encoding.first], values)
