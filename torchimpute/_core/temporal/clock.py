"""A table's times and units as it gives them, before a model has numbered the units."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..parts import Part
from ..seeded import mix
from .timeline import Context


@dataclass(frozen=True)
class Clock(Part):
    name = "clock"

    kind: str  # "dates" (in seconds), "numbers", "order" (the rows' own), or "none"
    spellings: tuple[str, ...] = ()  # the format of each time column that was text


class Keys(NamedTuple):
    unit: Tensor  # (rows,) a hash of each row's unit
    named: Tensor  # (rows,) False where a later call could not mean the same unit
    stamp: Tensor | None  # (rows,)
    clock: Clock

    def take(self, rows: Tensor) -> "Keys":
        stamp = None if self.stamp is None else self.stamp[rows]
        return Keys(self.unit[rows], self.named[rows], stamp, self.clock)

    def enrol(self, device: torch.device) -> tuple[Tensor, Context]:
        """The hashes of the units in order, and the rows' context with those as their codes."""
        roll, codes = self.unit.where(self.named, mix(self.unit, 0)).unique(return_inverse=True)
        return roll.to(device), self._context(codes.to(device))

    def look_up(self, roll: Tensor) -> Context:
        """The rows' context, where units that are not on the `roll` get the codes after it."""
        unit = self.unit.to(roll.device)
        place = torch.searchsorted(roll, unit).clamp_max(len(roll) - 1)
        fresh = len(roll) + unit.unique(return_inverse=True)[1]
        return self._context(place.where(roll[place] == unit, fresh))

    def _context(self, codes: Tensor) -> Context:
        return Context(codes, None if self.stamp is None else self.stamp.to(codes.device))
