"""What one call knows: its rows, and what travels beside them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.chunks import Plan
from .parts import Part

UNKNOWN_ROW = -2  # in `Batch.own`: a row that may be a fitted one with some of its cells masked


@dataclass(frozen=True)
class Clock(Part):
    """How a table gives its time."""

    name = "clock"

    kind: str  # "dates" (in seconds), "numbers", "order" (the rows' own), or "none"
    spellings: tuple[str, ...] = ()  # the format of each time column that was text
    # Where rows that share a stamp are in the order of time: the usual time between stamps, and
    # between those rows. See `timeline.spaced`.
    step: float = 0.0
    spacing: float = 0.0


class Keys(NamedTuple):
    """Whose each row is, and when it was taken."""

    unit: Tensor  # (rows,) a hash of each row's unit
    named: Tensor  # (rows,) False where a later call could not mean the same unit
    stamp: Tensor | None  # (rows,) float64, NaN where absent
    clock: Clock

    def take(self, rows: Tensor | slice) -> "Keys":
        rows = rows.to(self.unit.device) if isinstance(rows, Tensor) else rows
        stamp = None if self.stamp is None else self.stamp[rows]
        return Keys(self.unit[rows], self.named[rows], stamp, self.clock)

    def to(self, device: torch.device) -> "Keys":
        stamp = None if self.stamp is None else self.stamp.to(device)
        return Keys(self.unit.to(device), self.named.to(device), stamp, self.clock)


class Batch(NamedTuple):
    """Rows to fill."""

    x: Tensor
    keys: Keys | None = None
    limits: Tensor | None = None  # of x's shape, for cells such as "<0.3"; NaN for the others
    own: Tensor | None = None  # (rows,) each one's number in the fitted table, or -1
    # For draws. Every random number is a hash of these, so none depends on how work is split.
    row_seeds: Tensor | None = None  # (rows,)
    draw_seeds: Tensor | None = None  # (draws,)
    prepared: Mapping[str, Tensor] = {}  # each (rows, ...); see `Runner.prepare`
    plan: Plan | None = None  # if x's gaps have been counted already
    skips: str = "fill"  # what its kind of table does where that option is not given
    steps: Tensor | None = None  # (columns,) what its fills will be rounded to, or 0

    def tensors(self) -> dict[str, Tensor]:
        """By name, all that has an entry for each row, apart from the keys."""
        fields = {"x": self.x, "limits": self.limits, "own": self.own, "row_seeds": self.row_seeds}
        return {name: own for name, own in fields.items() if own is not None} | {**self.prepared}

    def of_tensors(self, tensors: Mapping[str, Tensor], keys: Keys | None = None) -> "Batch":
        """The inverse of `tensors`, for other rows of the same call."""
        rest = dict(tensors)
        x, own = rest.pop("x"), [rest.pop(name, None) for name in ("limits", "own", "row_seeds")]
        return Batch(
            x, keys, own[0], own[1], own[2], self.draw_seeds, rest, None, self.skips, self.steps
        )

    def leaves_skips(self, option: str | None) -> bool:
        return (option or self.skips) == "leave"

    def numbered(self, own: Tensor | None) -> "Batch":
        """With `own` for its first rows. Any others are only evidence for those."""
        if own is not None and self.keys is not None:
            own = torch.nn.functional.pad(own, (0, len(self.x) - len(own)), value=-1)
        return self if own is None else self._replace(own=own)

    def take(self, rows: Tensor) -> "Batch":
        tensors = {name: own[rows.to(own.device)] for name, own in self.tensors().items()}
        return self.of_tensors(tensors, self.keys and self.keys.take(rows))

    def to(self, device: torch.device) -> "Batch":
        tensors = {name: own.to(device) for name, own in self.tensors().items()}
        return self.of_tensors(tensors, self.keys and self.keys.to(device))


class Limits(NamedTuple):
    """The `censored` option, for the columns that are used."""

    side: Tensor  # (columns,) 1 below, -1 above, 0 where the column is not censored
    limit: Tensor  # (columns,) NaN where it is to be estimated
    cells: Tensor | None  # (rows, columns) as in "<0.3"; NaN where a cell has none
