"""Networks: sets of units that report at the same times, and whose readings move together.

A fill may draw on its whole network. So windows and samples keep a network together, as they do a
unit, and the cost stays linear in the number of units.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .batch import Keys
from .columnwise import totals_by
from .parts import Form, Part
from .seeded import mix
from .timeline import Timeline, look_up, named_units, usual_step

LARGEST_NETWORK = 32
FEWEST_STEPS = 64  # for each unit, on average; fewer could not show how the units correlate
SKETCH = 2048  # numbers that stand for a unit's changes
SKETCHED_COLUMNS = 16
DAY = 86400.0
BEYOND_CHANCE = 4.5  # standard errors of a correlation


@dataclass(frozen=True, eq=False)
class Networks(Part):
    name = "networks"

    origin: float  # the stamp of one step
    # Stamps are rounded to steps of this length. With `causal` it is 0 and they are not rounded,
    # since a slightly later reading would then inform a fill.
    step: float
    units: Annotated[Tensor, Form("members", dtype=torch.long)]  # see `look_up`
    network: Annotated[Tensor, Form("members", dtype=torch.long)]  # each one's, or -1
    place: Annotated[Tensor, Form("members", dtype=torch.long)]  # in it

    def is_consistent(self) -> bool:
        count = int(self.network.max()) + 1 if len(self.network) else 0
        places = (self.place[self.network == n].sort().values.tolist() for n in range(count))
        return count > 0 and all(own == list(range(len(own))) and own for own in places)

    @property
    def sizes(self) -> list[int]:
        """The number of units in each network."""
        return self.network[self.network >= 0].bincount().tolist()

    @classmethod
    def fit(cls, x: Tensor, keys: Keys, causal: bool) -> Self | None:
        """None unless some named units move together. x has NaN at its gaps."""
        if keys.stamp is None or keys.clock.kind == "order" or not x.shape[1]:
            return None
        units, usable = named_units(keys), keys.named & ~keys.stamp.isnan()
        if len(units) < 3 or usable.sum() < FEWEST_STEPS * (len(units) - 1):
            return None
        step, none = usual_step(keys), torch.full_like(units, -1)
        model = cls(float(keys.stamp[usable].min()), step * (not causal), units, none, none.clone())
        sketches, sizes = model._sketches(x[usable], keys.take(usable), step)
        found = _halves(sketches, torch.arange(len(sketches), device=x.device))
        related = [own for own in found if _move_together(sketches[own], sizes[own])]
        for number, own in enumerate(related):
            model.network[own], model.place[own] = number, torch.arange(len(own), device=own.device)
        return model if related else None

    def rounded(self, stamp: Tensor) -> Tensor:
        if not self.step:
            return stamp
        return self.origin + ((stamp - self.origin) / self.step + 0.499).floor() * self.step

    def of(self, keys: Keys) -> tuple[Tensor, Tensor]:
        """Each row's network, and its unit's place there; -1 if it has none, or no stamp."""
        assert keys.stamp is not None
        member = look_up(self.units, keys)
        return self.network[member].masked_fill(keys.stamp.isnan(), -1), self.place[member]

    def joined(self, keys: Keys) -> Keys:
        """The keys with each network as one unit."""
        network, _ = self.to(keys.unit.device).of(keys)
        return keys._replace(unit=mix(network, 2).where(network >= 0, keys.unit))

    def _sketches(self, x: Tensor, keys: Keys, step: float) -> tuple[Tensor, Tensor]:
        """Each unit's changes, folded by time and column into a vector of length 1; their count."""
        line, count = Timeline.of(keys, step), len(self.units) - 1
        unit = torch.empty_like(line.first).index_copy_(0, line.point, look_up(self.units, keys))
        moment = self.rounded(line.stamp).unique(return_inverse=True)[1]
        sketches, sizes = line.stamp.new_zeros(count * SKETCH), torch.zeros_like(self.units[1:])
        slots = min(max(round(DAY / step), 1), 48) if keys.clock.kind == "dates" else 1
        hour = unit * slots + ((line.stamp / DAY % 1) * slots + 0.01).long() % slots
        for j, column in enumerate(x[:, :SKETCHED_COLUMNS].split(1, 1)):
            y, known = (own[:, 0] for own in line.pool(column.double(), ~column.isnan()))
            change = ((y - y.roll(1)) * (known & known.roll(1) & ~line.opens)).nan_to_num()
            # Take off the daily cycle: units that share only that tell nothing of one another.
            total, moves = (
                totals_by(hour, own, count * slots) for own in (change, 1.0 * (change != 0))
            )
            change = (change - total[hour] / moves[hour].clamp_min(1)) * (change != 0)
            moves = totals_by(unit, (change != 0).long(), count)
            usual = totals_by(unit, change.abs(), count) / moves.clamp_min(1)
            key = mix(moment, j)  # a count sketch: a random sign and slot keep dot products
            scores = (change / usual[unit].clamp_min(1e-300)).tanh() * (1 - 2 * (key < 0))
            sketches += totals_by(unit * SKETCH + key % SKETCH, scores, len(sketches))
            sizes += moves
        return normalize(sketches.view(-1, SKETCH)), sizes


def _move_together(sketches: Tensor, sizes: Tensor) -> bool:
    """Whether a quarter of the units correlate with another, beyond chance."""
    best = (sketches @ sketches.T).fill_diagonal_(0).abs().amax(1)
    return bool((best > BEYOND_CHANCE * (1 / sizes + 1 / SKETCH).sqrt()).double().mean() >= 0.25)


def _halves(sketches: Tensor, units: Tensor) -> list[Tensor]:
    """Cut the units in two along their first principal component, until the parts are small."""
    if len(units) <= LARGEST_NETWORK:
        return [units]
    own = sketches[units] - sketches[units].mean(0)
    score = own @ own[0]
    for _ in range(12):
        score = own @ normalize(score @ own, dim=0)
    order = score.round(decimals=9).argsort(stable=True)
    # Cut where the two sides differ most. A cut at the median might divide a cluster.
    count = torch.arange(1, len(units), device=units.device)
    apart = score[order].cumsum(0)[:-1].square() / (count * (len(units) - count))
    least = max(LARGEST_NETWORK // 4, len(units) // 8)
    cut = least + int(apart[least - 1 : -least].argmax())
    return [each for part in (order[:cut], order[cut:]) for each in _halves(sketches, units[part])]
