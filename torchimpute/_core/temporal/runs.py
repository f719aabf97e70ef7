"""The trial's hidden cells, for rows with a unit or a time: copies of the table's own runs."""

import torch
from torch import Tensor

from .timeline import Context, changes, ends, fingerprint, pseudorandom, sort_by

ROUNDS = 6
INVENTED = (16, 4, 1)  # lengths of the runs that make up for a table with few gaps


def hide_runs(
    z: Tensor,
    observed: Tensor,
    context: Context,
    share: float = 0.1,
    seed: int = 0,
    long: bool = False,
) -> Tensor:
    """True at about `share` of each column's observed cells; (rows, columns).

    Each unit takes on gaps from another of about its length, at the same place in its life, so late
    starts and early ends are copied as such. Further rounds mirror and shift the gaps, which is all
    that a single series can do. A run is copied whole or not at all. `z` (rows, any) only orders
    rows with the same unit and stamp; twin rows hide the same cells. With `long`, the runs are
    not copied but all of one length.
    """
    rows, twin, opens = _sequence(z, observed, context)
    seen, (first, last) = observed[rows], ends(opens)
    index = torch.arange(len(rows), device=z.device)
    starts, unit = index[opens], opens.cumsum(0) - 1
    lengths = last[starts] - starts + 1
    ring = sort_by(lengths, pseudorandom(starts, 3 + 1000 * seed))
    life = (index - first + 0.5).double() / lengths[unit]

    # An outage of all columns is a run of its own, or thinning would tear it apart.
    live = seen.any(0)
    gaps = ~seen & live
    gaps = torch.cat([gaps, ~seen.any(1, keepdim=True)], 1)
    begins = gaps & (opens[:, None] | ~gaps.roll(1, 0))
    begun = index[:, None].where(begins, 0).cummax(0).values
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
        taken = offer & (pseudorandom(begun[source], 10 + turn + 1000 * seed) < chance)
        hidden |= (taken[:, :-1] | taken[:, -1:]) & free

    invented = (min(8, max(2, int(lengths.median()) // 3)),) if long else INVENTED
    chance = (wanted - hidden.sum(0)) / seen.sum(0).clamp_min(1) / len(invented)
    columns = torch.arange(seen.shape[1], device=z.device)
    for length in invented:
        run = (index - (index - first) % length)[:, None] * len(columns) + columns
        hidden |= seen & (pseudorandom(run, 100 + length + 1000 * seed) < chance)
    hidden &= (seen & ~hidden).any(0)
    return hidden[twin] & observed


def _sequence(z: Tensor, observed: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows by unit and time, each row's place among them, and where units open."""
    content = fingerprint(torch.cat([z, observed.to(z.dtype)], 1))
    # Rows that share a stamp are shuffled, or a run among them would hold similar values.
    content = pseudorandom(content.unique(return_inverse=True)[1], 4)
    stamp = torch.zeros_like(content) if context.stamp is None else context.stamp
    stamp = stamp.nan_to_num(torch.inf)
    order = sort_by(context.unit, stamp, content)
    opens = changes(context.unit[order]) | changes(stamp[order].isinf())
    fresh = opens | changes(stamp[order]) | changes(content[order])
    return order[fresh], (fresh.cumsum(0) - 1)[order.argsort()], opens[fresh]
