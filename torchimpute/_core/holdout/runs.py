"""Hide cells in rows that have a unit or a time: copies of the table's own runs of gaps."""

import torch
from torch import Tensor

from ..batch import Keys
from ..columnwise import latest_true
from ..networks import Networks
from ..seeded import mix, to_uniform
from ..timeline import changes, ends, some_stretches, sort_by, usual_step
from .holdout import MOST_CELLS, Holdout
from .ranks import Ranks

ROUNDS = 6
INVENTED = (16, 4, 1)  # lengths of the runs that make up for a table with few gaps
STRETCH = 2048  # consecutive steps of a unit, in a sample


def sample_size(features: int) -> int:
    """How many rows are scored. Runs need more of them than scattered gaps do."""
    return max(1024, MOST_CELLS // features)


def runs(
    x: Tensor,
    keys: Keys,
    share: float,
    most_rows: int,
    seed: int = 0,
    long: bool = False,
    networks: Networks | None = None,
) -> Holdout:
    """A sample of stretches of consecutive rows, and about `share` of their known cells.

    The rows come in a random order. With `long`, the runs are not copied but all of one length.
    A stretch of one of the `networks` has all its units.
    """
    together, length = (networks.joined(keys), STRETCH // 4) if networks else (keys, STRETCH)
    rows = some_stretches(together, usual_step(keys), most_rows, length)
    truth = x[rows]
    distinct, place, opens = _sequence(truth, keys.take(rows))
    hidden = copy_runs(~truth[distinct].isnan(), opens, share, seed, long)[place] & ~truth.isnan()
    return Holdout(rows, truth, hidden).select(mix(place, seed).argsort(stable=True))


def copy_runs(seen: Tensor, opens: Tensor, share: float, seed: int, long: bool) -> Tensor:
    """The cells to hide, among rows in order of unit and time. `opens` marks each unit's first.

    Each unit copies the gaps of another of about its length, at the same relative position, so late
    starts and early ends stay such. Further rounds mirror and shift the gaps, which lets a single
    series copy its own. A run is copied whole or not at all.
    """
    (first, last), index = ends(opens), torch.arange(len(seen), device=seen.device)
    starts, unit = index[opens], opens.cumsum(0) - 1
    lengths = last[starts] - starts + 1
    ring = sort_by(lengths, mix(starts, seed))
    life = (index - first + 0.5).double() / lengths[unit]

    # An outage of all columns is one run, in an extra column, so that it is copied whole.
    live = seen.any(0)
    gaps = ~seen & live
    gaps = torch.cat([gaps, ~seen.any(1, keepdim=True)], 1)
    begins = gaps & (opens[:, None] | ~gaps.roll(1, 0))
    begun = latest_true(begins).clamp_min(0)
    wanted, hidden = share * seen.sum(0), torch.zeros_like(seen)
    gaps &= index[:, None] - begun < torch.cat([wanted, wanted.max()[None]]).clamp_min(16)
    gaps[:, :-1] &= ~(gaps[:, -1:] & (begun[:, :-1] == begun[:, -1:]))

    for turn in range(0 if long else ROUNDS):
        donor = ring.roll(turn + 1)[ring.argsort()][unit]
        place = ((1 - life if turn % 2 else life) + 0.382 * (turn // 2) + 0.137 * seed) % 1
        source = starts[donor] + (place * lengths[donor]).long()
        free, offer = seen & ~hidden, gaps[source]
        offered = ((offer[:, :-1] | offer[:, -1:]) & free).sum(0)
        chance = ((wanted - hidden.sum(0)) / offered.clamp_min(1)).clamp(0, 1) * (offered > 0)
        chance = torch.cat([chance, chance.sum()[None] / (offered > 0).sum().clamp_min(1)])
        taken = offer & (to_uniform(mix(begun[source], turn, seed)) < chance)
        hidden |= (taken[:, :-1] | taken[:, -1:]) & free

    invented = (min(8, max(2, int(lengths.median()) // 3)),) if long else INVENTED
    chance = (wanted - hidden.sum(0)) / seen.sum(0).clamp_min(1) / len(invented)
    for length in invented:
        hidden |= seen & runs_of(length, chance, first, seen.shape[1], seed)
    return hidden & (seen & ~hidden).any(0)


def runs_of(length: int, chance: Tensor | float, first: Tensor, width: int, seed: int) -> Tensor:
    """Random runs of one length in each column; (rows, width). `first` is each unit's first row."""
    index, columns = (torch.arange(size, device=first.device) for size in (len(first), width))
    run = (index - (index - first) % length)[:, None] * width + columns
    return to_uniform(mix(run, ROUNDS + length, seed)) < chance


def _sequence(x: Tensor, keys: Keys) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows by unit and time, each row's place among them, and where units open.

    Rows that share a stamp go by a hash of their content, so duplicates hide the same cells.
    """
    content = Ranks.of(x).keys()
    stamp = torch.zeros_like(content) if keys.stamp is None else keys.stamp.nan_to_num(torch.inf)
    order = sort_by(keys.unit, stamp, content)
    opens = changes(keys.unit[order]) | changes(stamp[order].isinf())
    fresh = opens | changes(stamp[order]) | changes(content[order])
    return order[fresh], (fresh.cumsum(0) - 1)[order.argsort()], opens[fresh]
