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
from ..timeline import spaced
from .constants import UnitConstants
from .heaps import Heaps
from .links import Links
from .max_gap import MaxGap
from .relation_search import find_relations
from .relations import Relations
from .rising import Rising
from .skips import Skips
from .support import Support
from .totals import Totals, totals_of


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
    rising: Rising | None = None
    relations: Relations | None = None
    # False for the paper's methods and in older formats, where only draws keep to any relations.
    searched: bool = False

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

    @property
    def joint_reach(self) -> float:
        """How far apart two fills of a unit may be that `across_rows` makes agree."""
        if self.constants and self.constants.lacking:
            return torch.inf
        return self.rising.reach if self.rising else 0.0

    @property
    def joins_rows(self) -> bool:
        return bool(self.rising or (self.constants and self.constants.shared))

    @torch.inference_mode(False)  # they may be learnt during a draw, and outlive it
    @torch.no_grad()
    def learn(self, encoding: Encoding, values: Tensor, least: int = 1) -> Self:
        """With what makes a real answer in these rows.

        Whatever it stores rests on at `least` so many rows.
        """
        support = Support.fit(values, encoding.numbers, least)
        relations = (
            self.relations if self.searched else find_relations(values, encoding, self.bounds)
        )
        if self.constants:  # a unit's own number goes with all its others, however many rows it has
            own = self.constants.columns
            values = values.index_fill(1, own[(encoding.numbers & ~support.few)[own]], torch.nan)
        links, totals = Links.fit(values, support, least), totals_of(relations)
        return self.replace(support=support, links=links, totals=totals, relations=relations)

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
        if self.searched:  # a unit's constants are as good as readings
            x = batch.prepared.get("rules.constants", x)
            filled = filled.where(x.isnan(), x)
        if seeds is None:
            filled = self.in_rows(x, filled, encoding, self.snap)
        elif self.relations or self.skips or not self.allows_anything:
            given, flat = (each.flatten(0, -2) for each in (x.expand_as(filled), filled))
            means = None if z is None else _expected(encoding, z).expand_as(filled).flatten(0, -2)
            filled = self.in_rows(given, flat, encoding, True, seeds.flatten(), means).view(
                filled.shape
            )
        if self.side is not None:
            if (limits := batch.limits) is not None:
                filled = limits.to(x.dtype).where(self.side * (filled - limits) > 0, filled)
            filled = filled.where(self.to_fill(x), x)
        if self.max_gap:
            filled = filled.masked_fill(batch.prepared["rules.too_long"], torch.nan)
        if self.constants:
            filled = batch.prepared["rules.constants"].where(self.settled(batch), filled)
        return filled

    def in_rows(
        self, x: Tensor, filled: Tensor, encoding: Encoding, real: bool,
        seeds: Tensor | None = None, means: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Each row of `filled` in agreement with itself, and if `real` in real answers."""
        relations, support = self.relations, self.support
        if self.skips:
            filled = self.skips.answered(x, filled)
        if relations and (seeds is None or relations.identities is None):
            filled = relations.apply(x, filled, encoding)
        if not (real and support):
            return filled
        if not self.allows_anything:
            x, filled = self._conform(x, filled, encoding, seeds, means)
        return relations.in_answers(x, filled, encoding, support) if relations else filled

    def across_rows(self, batch: Batch, filled: Tensor, encoding: Encoding, drawn: bool) -> Tensor:
        """All of a batch's `filled` rows, or one draw of them, in agreement within each unit."""
        assert batch.keys is not None
        x, keys, given = batch.x, spaced(batch.keys).to(filled.device), filled
        ruled = torch.zeros_like(encoding.numbers)
        if self.constants and self.constants.shared:
            means = encoding.numbers & encoding.level.isnan()[encoding.first]
            filled = self.constants.share(x, filled, keys, None if drawn else means)
            ruled[self.constants.columns] = True
        if self.rising:
            known = encoding.evidence(x)
            if self.relations:
                known = known | ~self.relations.settled(x, filled, encoding).isnan()
            filled = self.rising.apply(known, x.isnan() & ~known & ~filled.isnan(), filled, keys)
            ruled[self.rising.columns] = True
        rows = ((filled != given) & ~given.isnan()).any(1).nonzero()[:, 0]
        if not len(rows):
            return filled
        own, real = filled[rows], drawn or self.snap
        if real and self.support:
            answers = self.support.nearest(own.detach().double()).to(own.dtype)
            own = answers.where((own != given[rows]) & ~answers.isnan() & (answers != own), own)
        # The rest of a row follows what has been decided for its unit.
        found = self.in_rows(own.where(ruled, x[rows]), own, encoding, real)
        return filled.index_copy(0, rows, found.where(~own.isnan(), own))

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
    ) -> tuple[Tensor, Tensor]:
        """x with the gaps that links settle, and `filled` with real answers at all of x's gaps.

        A cell that this changes loses its gradient.
        """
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
        filled = values.where(x.isnan() & (values != filled) & ~values.isnan(), filled)
        return x.where(free, filled), filled


def _expected(encoding: Encoding, z: Tensor) -> Tensor:
    """z decoded, with each category's mean code. The likeliest of several dummies are all 0."""
    values, level = encoding.decode(z), encoding.level
    terms = ((z * encoding.scale + encoding.offset) * level).where(level.isfinite(), 0.0)
    means = torch.zeros_like(values).index_add_(1, encoding.source, terms)
    return means.where(level.isfinite()[encoding.first], values)
