"""Hide cells as the table's own gaps fall, so that they are as hard to fill (An and others, 2023).

Whole patterns laid over a row's own gaps would double them. So only what makes a gap hard is
copied: the columns that go missing with it, and the kind of row that it falls in. Every choice is a
hash of the row's content, so duplicates hide the same cells, in whatever order the rows come.
"""

import math

import torch
from torch import Tensor

from ..linalg import ridge
from ..seeded import mix, sort_keys, to_uniform, uniforms
from .duplicates import Family, families, occurrences
from .holdout import Holdout
from .ranks import Ranks

WIDEST_COMPARED = 1024  # columns; a wider table never forms a columns × columns matrix
TOGETHER = 0.5  # the correlation of two columns' gaps, from which they are one block
OUTAGE = 0.9  # of the columns that have gaps: a row that lacks this many is copied whole
FEWEST_KEYS = 512  # of distinct rows, however many copies each of them has
TRIGGERS, PATTERNS, OUTAGES, SINGLES = range(4)  # independent random streams


def alike(
    x: Tensor,
    share: float,
    most_rows: int,
    seed: int = 0,
    *,
    empty_rows: bool,
    ranks: Ranks | None = None,
) -> Holdout:
    """A sample of the rows with all their duplicates, and about `share` of their known cells.

    The rows come in a random order, distinct ones first, so any first few are a fair sample. A
    column with no gap to copy gets scattered ones. Without `empty_rows`, every row keeps a cell.
    """
    ranks = ranks or Ranks.of(x)
    found = [Family(columns, mix(keys, seed)) for columns, keys in families(ranks)]
    rows = _sample(found[0].keys, most_rows)
    known, hidden = ~ranks.gaps[rows], torch.zeros_like(ranks.gaps[rows])
    for columns, keys in found:
        hidden[:, columns] = _copy_gaps(ranks.of_cells(rows, columns), keys[rows], share)
    hidden &= known
    if not empty_rows:
        hidden &= (known & ~hidden).any(1, keepdim=True)

    # Hiding much in columns that are always there would make the others harder than they are.
    rate, bare = share / 3 if hidden.any() else share, ~hidden.any(0)
    for columns, keys in found:
        chance = uniforms(mix(keys[rows], SINGLES), int((columns & bare).sum()))
        chance = chance.where(known[:, columns & bare], 2.0)
        hidden[:, columns & bare] = chance <= chance.amin(0).clamp(rate, 1)
    if not empty_rows:
        hidden &= (known & ~hidden).any(1, keepdim=True)
    copies = min(len(rows), most_rows) / len(found[0].keys[rows[:most_rows]].unique())
    return Holdout(rows, x[rows], hidden & (known & ~hidden).any(0), copies)


def _sample(keys: Tensor, most: int) -> Tensor:
    """The rows with the least keys."""
    repeats, order = occurrences(keys), sort_keys(keys)[1]
    if len(keys) > most:
        distinct = keys[order][repeats[order] == 0]
        last = max(keys[order[most - 1]], distinct[: min(most, FEWEST_KEYS)][-1])
        order = order[keys[order] <= last]
    return order[repeats[order].argsort(stable=True)]


def _copy_gaps(ranks: Ranks, keys: Tensor, share: float) -> Tensor:
    gaps, hidden = ranks.gaps, torch.zeros_like(ranks.gaps)
    counts = gaps.sum(0)
    gappy = (counts > 0) & (counts < len(gaps))
    outages = (gaps[:, gappy].sum(1) >= OUTAGE * gappy.sum()) & (gappy.sum() >= 3)
    in_outages = gaps[outages].sum(0).double() / counts.clamp_min(1)
    if outages.any():
        rate = share * in_outages[gappy].mean()
        chance = to_uniform(mix(keys, OUTAGES))[:, None]
        hidden |= _from_patterns(gaps & outages[:, None], counts * 0, chance, rate, keys)
    lesser = gaps & ~outages[:, None] & gappy
    if lesser.any():
        blocks = _blocks(lesser[~outages])
        chance = uniforms(mix(keys, TRIGGERS), gaps.shape[1]) / _propensities(ranks, lesser, blocks)
        hidden |= _from_patterns(lesser, blocks, chance[:, blocks], share * (1 - in_outages), keys)
    return hidden


def _from_patterns(
    gaps: Tensor, blocks: Tensor, chance: Tensor, rate: Tensor, keys: Tensor
) -> Tensor:
    """Where `chance` is low, give each block of columns the gaps of a row that has some there.

    `blocks` names each column's block by one of its columns, and `chance` is alike within a block.
    """
    sizes = torch.zeros_like(gaps, dtype=torch.int32).index_add_(1, blocks, gaps.int())
    having, counts = (sizes > 0).T.nonzero()[:, 1], (sizes > 0).sum(0)  # by block, rows with gaps
    picks = (uniforms(mix(keys, PATTERNS), len(counts)) * counts).long() + counts.cumsum(0) - counts
    donors = having.take(picks.clamp_max_(len(having) - 1))
    width = torch.zeros_like(blocks).index_add_(0, blocks, gaps.any(0).long())
    density = sizes.sum(0).double() / (counts * width).clamp_min(1)
    return gaps.gather(0, donors[:, blocks]) & (chance * density[blocks] < rate)


def _blocks(gaps: Tensor) -> Tensor:
    """For each column, the first of those that go missing with it."""
    count, width = gaps.shape
    columns, totals = torch.arange(width, device=gaps.device), gaps.sum(0).double()
    if width > WIDEST_COMPARED:  # only where the gaps are the very same
        keys = (gaps * mix(torch.arange(count, device=gaps.device), 0)[:, None]).sum(0)
        _, labels = keys.where(totals >= 3, columns).unique(return_inverse=True)
    else:
        joint, spread = gaps.T.double() @ gaps.double(), (totals * (count - totals)).sqrt()
        correlation = (count * joint - totals.outer(totals)) / spread.outer(spread).clamp_min(1)
        least = max(TOGETHER, math.sqrt(4 * math.log(width + 10) / count))  # beyond chance
        linked = ((correlation > least) & (joint >= 3)).fill_diagonal_(False)
        if not linked.any():
            return columns
        from scipy.sparse.csgraph import connected_components  # slow to import

        labels = torch.from_numpy(connected_components(linked.cpu().numpy())[1]).to(columns)
    return torch.full_like(columns, width).scatter_reduce(0, labels, columns, "amin")[labels]


def _propensities(ranks: Ranks, gaps: Tensor, blocks: Tensor) -> Tensor:
    """How much likelier than most a row is to lack each column, given its other blocks' ranks.

    A linear regression of the gaps, shrunk by how much of it could be chance.
    """
    count, width = gaps.shape
    if 4 * width > min(count, WIDEST_COMPARED):
        return torch.ones_like(gaps, dtype=torch.float64)
    inputs = ranks.centred.double()
    inputs = inputs - inputs.mean(0)
    inputs = inputs / inputs.norm(dim=0).clamp_min(1)
    base = gaps.double().mean(0)
    targets = gaps.double() - base
    slopes = ridge.slopes(inputs.T @ inputs, inputs.T @ targets, torch.full_like(base, 0.05))
    fitted = inputs @ (slopes * (blocks[:, None] != blocks))
    spurious = (width + 3 * math.sqrt(2 * width)) * base * (1 - base)
    trust = (1 - spurious / fitted.square().sum(0).clamp_min(1e-9)).clamp_min(0).sqrt()
    likelihood = (base + trust * fitted).clamp(0.01, 0.9)
    odds = likelihood / (1 - likelihood)  # they weigh the observed rows to resemble those with gaps
    usual = (odds * ~gaps).sum(0) / (~gaps).sum(0)
    return (odds / usual).clamp(0.1, 4)
