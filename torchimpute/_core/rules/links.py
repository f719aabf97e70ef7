"""Pairs of columns in which some values never go together: a code and its label, a skipped item.

A pair of values is ruled out if the reference never has it, and that cannot be chance: both are
common, or one of them always comes with the same partner.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from ..columnwise import totals_by
from ..constants import SURPRISE, WIDEST_COVARIANCE
from ..parts import Form, Part
from ..seeded import mix, some_rows, to_uniform, uniforms
from .support import Support

MOST_LINKS = 256
SCREENED_CELLS = 2**23  # pairs of cells; a link that these rows suggest is checked on them all
EXAMPLES, CANDIDATES = 8, 64


@dataclass(frozen=True, eq=False)
class Links(Part):
    """Each link is here twice, once from each end: a cell that is `given`, and one to `fit`."""

    name = "links"

    columns: Annotated[Tensor, Form("linked", below="columns")]  # in the order of their repair
    ends: Annotated[Tensor, Form("links", 2, below="linked")]
    # For each end and class. The product of two sizes is the count that chance would give.
    sizes: Annotated[Tensor, Form("links", 2, "atoms")]
    decisive: Annotated[Tensor, Form("links", 2, "atoms", dtype=torch.bool)]
    seen: Annotated[Tensor, Form("pairs", dtype=torch.long)]  # ascending; see `_key`
    counts: Annotated[Tensor, Form("pairs")]
    examples: Annotated[Tensor, Form("pairs", EXAMPLES)]  # values at the second end

    @classmethod
    def fit(cls, values: Tensor, support: Support, least: int = 1) -> Self | None:
        """It keeps nothing of a pair of classes that fewer than `least` rows have."""
        atoms, width = (support.atoms < torch.inf).sum(1), support.n_classes
        columns = (atoms + ~support.closed > 1).nonzero()[:WIDEST_COVARIANCE, 0]
        columns = columns[atoms[columns].argsort(descending=True, stable=True)]
        classes = support.classes(values, columns)
        rows = some_rows(len(values), SCREENED_CELLS // max(1, len(columns)) ** 2, values.device)
        sample = classes[some_rows(len(values), max(len(rows), 2048), values.device)].cpu()
        pairs = [
            (a, a + 1 + b)
            for a in range(len(columns) - 1)
            for b in _tally(sample[:, a], sample[:, a + 1 :], width).binds.nonzero()[:, 0].tolist()
        ]
        found: list[tuple[Tensor, ...]] = []
        classes, cells = classes.cpu(), values[:, columns].cpu()
        for a, b in pairs:
            if len(found) < 2 * MOST_LINKS and _binds(classes[:, [a, b]], width, least):
                for given, fitted in (a, b), (b, a):
                    pair = classes[:, [given, fitted]]
                    link = _link(len(found), pair, cells[:, fitted], width, least)
                    found.append((torch.tensor([[given, fitted]], device="cpu"), *link))
        if not found:
            return None
        ends, *rest = (torch.cat(part).to(values.device) for part in zip(*found, strict=True))
        linked, ends = ends.unique(return_inverse=True)
        return cls(columns[linked], ends, *rest)

    def repair(
        self, x: Tensor, free: Tensor, support: Support, numbers: Tensor, keys: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """x with no `free` cell ruled out by the others, and those that still have a choice.

        A cell that has to change gets a random value by its row's key. Without `keys` it gets the
        nearest number, or the commonest category.
        """
        x, free = x.clone(), free.clone()
        classes = support.classes(x, self.columns)
        fixed = classes.masked_fill(free[:, self.columns], -1)
        for place, column in enumerate(self.columns.tolist()):
            links = (self.ends[:, 1] == place).nonzero()[:, 0]
            rows = free[:, column].nonzero()[:, 0]
            given = fixed[rows][:, self.ends[links, 0]]
            broken = self._ruled_out(links, given, classes[rows, place, None])
            settled = (self.decisive[links, 0, given] & (given >= 0)).any(1)
            if len(bad := broken.any(1).nonzero()[:, 0]):
                at = rows[bad]
                own = None if keys is None else mix(keys[at], column)
                near = x[at, column] if numbers[column] else None
                new, kind = self._replace(links, given[bad], broken[bad], near, own)
                x[at, column] = new.where(kind >= 0, x[at, column])
                classes[at, place] = kind.where(kind >= 0, classes[at, place])
            fixed[rows, place] = classes[rows, place]
            free[rows, column] = ~settled | (classes[rows, place] == support.n_classes - 1)
        return x, free

    def _ruled_out(self, links: Tensor, given: Tensor, own: Tensor) -> Tensor:
        """For classes that broadcast to (..., links)."""
        key = _key(links, given, own, self.sizes.shape[2])
        seen = self.seen[torch.searchsorted(self.seen, key).clamp_max(len(self.seen) - 1)] == key
        common = self.sizes[links, 0, given] * self.sizes[links, 1, own] >= SURPRISE
        decided = self.decisive[links, 0, given] | self.decisive[links, 1, own]
        return ~seen & (common | decided) & (given >= 0) & (own >= 0)

    def _replace(
        self, links: Tensor, given: Tensor, broken: Tensor, near: Tensor | None, keys: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A value that the strictest link allows, and most others; and its class, or -1."""
        width = self.sizes.shape[2]
        least = _key(links, given, 0 * given, width)
        start, stop = (torch.searchsorted(self.seen, key) for key in (least, least + width))
        lengths = (stop - start).masked_fill(~broken | (stop == start), len(self.seen))
        # Of the links that allow one value only, the one that does so for the most values is kept.
        decides = self.decisive[links, 0, given] & (given >= 0)
        lengths = (-self.decisive[links, 0].sum(1)).where(decides, lengths)
        narrowest = lengths.argmin(1, keepdim=True)
        start, length = start.gather(1, narrowest), (stop - start).gather(1, narrowest)
        turns = torch.arange(min(CANDIDATES, width), device=given.device)
        shift = 0 if keys is None else (to_uniform(keys)[:, None] * length).long()
        at = (start + (turns + shift) % length.clamp_min(1)).clamp_max(len(self.seen) - 1)
        kinds = self.seen[at] % width
        faults = self._ruled_out(links, given[:, None], kinds[..., None]).sum(2)
        faults = faults.masked_fill(turns >= length, len(links) + 1)
        allowed = (faults == faults.amin(1, keepdim=True)) & (turns < length)
        values, merit = self.examples[at], self.counts[at, None]
        if keys is not None:
            merit = merit / -uniforms(keys, values[0].numel()).view(values.shape).log()
        elif near is not None:
            merit = -(values - near[:, None, None]).abs()
        merit = merit.expand_as(values).masked_fill(~allowed[..., None], -torch.inf)
        best = merit.flatten(1).argmax(1, keepdim=True)
        kind = kinds.gather(1, best // EXAMPLES)[:, 0].where(allowed.any(1), -1)
        return values.flatten(1).gather(1, best)[:, 0], kind


class Tally(NamedTuple):
    seen: Tensor  # (pairs,)
    counts: Tensor  # (pairs,)
    sizes: Tensor  # (others, 2, classes)
    decisive: Tensor  # (others, 2, classes)
    binds: Tensor  # (others,) whether any pair of classes is ruled out


def _key(link: Tensor | int, given: Tensor, own: Tensor, width: int) -> Tensor:
    return (link * width + given) * width + own


def _tally(one: Tensor, others: Tensor, width: int) -> Tally:
    """How one column's classes go with those of each of some others. It runs on the CPU."""
    count = others.shape[1]
    keys = _key(torch.arange(count, device="cpu"), one[:, None], others, width)
    seen, counts = keys[(one[:, None] >= 0) & (others >= 0)].unique(return_counts=True)
    link, ends, counts = seen // width**2, (seen // width % width, seen % width), counts.double()

    def by_class(end: Tensor, terms: Tensor) -> Tensor:
        return terms.new_zeros(count, width).index_put_((link, end), terms, accumulate=True)

    totals = [by_class(end, counts) for end in ends]
    rows, decisive = totals[0].sum(1, keepdim=True).clamp_min(1), []
    for side in 0, 1:
        single = by_class(ends[side], torch.ones_like(counts)) <= 1
        share = totals[1 - side][link, ends[1 - side]] / rows[link, 0]
        surprise = by_class(ends[side], -(counts - 1) * share.log())
        # Where a whole column settles another, even its rarest values do.
        settles = single.all(1, keepdim=True) & (surprise.sum(1, keepdim=True) >= SURPRISE)
        decisive.append(single & (totals[side] > 0) & (settles | (surprise >= SURPRISE)))
    sizes = torch.stack(totals, 1) / rows.sqrt()[..., None]
    least = (SURPRISE / sizes[:, 0]).contiguous()
    common = width - torch.searchsorted(sizes[:, 1].sort().values, least)
    met = sizes[link, 1, ends[1]] >= least[link, ends[0]]
    absent = (common > by_class(ends[0], met.double())).any(1)
    flags = torch.stack(decisive, 1)
    return Tally(seen, counts, sizes, flags, absent | flags.flatten(1).any(1))


def _binds(classes: Tensor, width: int, least: int) -> bool:
    return bool(_without_rare(_tally(classes[:, 0], classes[:, 1:], width), least).binds)


def _without_rare(tally: Tally, least: int) -> Tally:
    """For one link. A pair that is left out would pass for an absent one, so then only a class
    that always has the same partner rules anything out."""
    if (common := tally.counts >= least).all():
        return tally
    decisive = tally.decisive & (tally.sizes * tally.counts.sum().sqrt() > least - 0.5)
    return Tally(
        tally.seen[common], tally.counts[common], 0 * tally.sizes, decisive, decisive.any()
    )


def _link(
    number: int, classes: Tensor, cells: Tensor, width: int, least: int
) -> tuple[Tensor, ...]:
    """The last five fields of `Links`, for the link from one column of `classes` to the other."""
    tally, both = _tally(classes[:, 0], classes[:, 1:], width), (classes >= 0).all(1)
    cells, order = cells[both].sort(stable=True)
    given, own = classes[both][order].T
    cells = cells[_key(0, given, own, width).argsort(stable=True)]
    counts, shares = tally.counts.long(), 2 * torch.arange(EXAMPLES, device="cpu") + 1
    at = (counts.cumsum(0) - counts)[:, None] + counts[:, None] * shares // (2 * EXAMPLES)
    examples = cells[at]
    if least > 1:  # means stand for the values that are not atoms
        pair = torch.repeat_interleave(counts)
        means = totals_by(pair, cells / counts[pair], len(counts))[:, None]
        means = means.round() if cells.equal(cells.round()) else means
        examples = means.where(tally.seen[:, None] % width == width - 1, examples)[counts >= least]
    tally = _without_rare(tally, least)
    return tally.sizes, tally.decisive, tally.seen + number * width**2, tally.counts, examples
