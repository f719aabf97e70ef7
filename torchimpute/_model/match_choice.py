"""Find the lookups that beat the blend, and let the hidden cells say how far to trust them."""

from itertools import combinations

import torch
from torch import Tensor

from .._core.blend import Blend
from .._core.columnwise import count_known, sort_columns
from .._core.constants import FEWEST_CELLS, MOST_LEARNT, ROUNDING
from .._core.matches import Found, Groups, Levels, Matches
from .._core.stage import Stage
from .._core.training import Training
from .._core.validation import Validation
from .selection import NEGLIGIBLE

DISCRETE = 0.7  # a key column has at most this many distinct values for each known cell
ALONE, COMBINED = 6, 4  # of a target's most telling key columns, so many are tried in each way
SUBSETS = [(i,) for i in range(ALONE)] + [
    subset for size in range(2, COMBINED + 1) for subset in combinations(range(COMBINED), size)
]
# Limits on a lookup's s², in the blend's squared errors: one must settle its target, and the others
# then serve the rows that lack its keys.
SETTLED, USEFUL = 0.33, 3
BETTER = 0.8  # and in the s² of any subset of its keys
SEARCHED_CELLS, LEAST_ROWS, MOST_ROWS = 2**14, 256, 4096  # the search reads a sample
MOST_LOOKUPS, MOST_CELLS = 128, 2**21  # the second is rows × lookups
SETTINGS = [(caution, wariness) for caution in (0.5, 1.5, 5.0) for wariness in (0.0, 0.1)]
PRICE = 0.02  # the share by which they must lower the error


def with_matches(stage: Stage, validation: Validation | None, training: Training) -> Stage:
    """The stage with its `Matches`, if there are any that earn their price."""
    if validation is None or (blend := stage.blend) is None or not training.is_narrow:
        return stage
    fills = blend.mean(validation.found)
    lookups = _search(training, validation.holdout.squared_error(fills).nan_to_num())
    if lookups is None:
        return stage
    columns, features, members = lookups
    # A small group gives its rows away, so only a model that holds them anyway may keep one.
    fewest = 1 if stage.reference else FEWEST_CELLS
    copies = training.holdout.copies
    count = len(stage.reference.rows) if stage.reference else MOST_LEARNT
    rows = training.first_rows(min(count, MOST_CELLS // len(features)))

    def fitted(x: Tensor, z: Tensor, known: Tensor) -> Matches:
        levels, overall = Levels.fit(x, columns, fewest), stage.marginals.variance
        return Matches.fit(levels, features, members, (x, z, known), overall, copies, fewest)

    tried = fitted(training.holdout.hide(training.x)[rows], *training.shown_rows(rows))
    if not len(tried.keys):
        return stage
    blend = blend if blend.calibration else validation.calibrated(blend, stage, training)
    if (settings := _best_settings(tried, blend, validation)) is None:
        return stage
    matches = fitted(training.x[rows], *training.known_rows(rows)).replace(**settings)
    return stage.replace(blend=blend, matches=matches)


def _search(training: Training, error: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The key columns, and the `features` and `members` of the lookups that beat this error."""
    encoding, overall = training.encoding, training.moments.variance
    count = max(SEARCHED_CELLS, training.x.numel() // 64) // len(encoding.source)
    rows = training.first_rows(min(max(count, LEAST_ROWS), MOST_ROWS))
    x, (z, shown) = training.x[rows], training.shown_rows(rows)
    ordered = sort_columns(x)
    distinct = 1 + ((ordered.diff() > 0) & (ordered[:, 1:] < torch.inf)).sum(1)
    columns = ((distinct > 1) & (distinct <= DISCRETE * count_known(x))).nonzero()[:, 0]
    if not len(columns):
        return None
    levels = Levels.fit(x, columns, 1)
    x = x.where(shown[:, encoding.first], torch.nan)
    alone = _within_each_key(levels, (x, z, shown), overall, copies := training.holdout.copies)
    alone = alone.masked_fill(columns[:, None] == encoding.source, torch.inf)
    padded = torch.nn.functional.pad(alone, (0, 0, 0, ALONE), value=torch.inf)
    least, telling = (each[:ALONE] for each in padded.float().sort(dim=0, stable=True))

    # Each lookup is a target and a subset of its telling keys; the tables are (features, subsets).
    subsets = z.new_tensor([[i in subset for i in range(ALONE)] for subset in SUBSETS])
    possible = (least.isinf().T.double() @ subsets.T == 0) & (error > NEGLIGIBLE * overall)[:, None]
    if not (least[0] < SETTLED * error).any():
        # Keys that do not depend on one another have groups only if they have few values.
        counts = torch.nn.functional.pad(distinct[columns], (0, ALONE), value=1)[telling]
        groups = (counts.double().log().T @ subsets.T).exp().round()
        possible &= (groups <= len(x) / 4) & (subsets.sum(1) > 1)
    features, subset = possible.nonzero(as_tuple=True)
    members = z.new_zeros(len(padded), len(features))
    members = members.scatter_(0, telling[:, features], subsets[subset].T)[: len(columns)]
    within = torch.full_like(possible, torch.inf, dtype=z.dtype)
    within[:, :ALONE] = least.T.where(possible[:, :ALONE], torch.inf)
    if (several := subset >= ALONE).any():
        lookups = features[several], members[:, several]
        found = Matches.fit(levels, *lookups, (x, z, shown), overall, copies)
        within[features[several], subset[several]] = found.within
    if not (within < SETTLED * error[:, None]).any():
        return None
    kept = _best(_worth(within, error, subsets)[possible])
    used = members[:, kept].any(1)
    return columns[used], features[kept], members[used][:, kept]


def _worth(within: Tensor, error: Tensor, subsets: Tensor) -> Tensor:
    """The blend's error over each lookup's s², or 0 for one that adds nothing."""
    sizes = subsets.sum(1)
    contains = (subsets @ subsets.T == sizes) & (sizes[:, None] > sizes)
    rivals = within[:, None].where(contains, torch.inf).amin(2)
    useful = (within < BETTER * rivals) & (within < USEFUL * error[:, None])
    return (error[:, None] / within).where(useful, 0.0)


def _best(worth: Tensor) -> Tensor:
    count = min(MOST_LOOKUPS, int(worth.count_nonzero()))
    return worth.argsort(descending=True, stable=True)[:count].sort().values


def _within_each_key(
    levels: Levels, rows: tuple[Tensor, Tensor, Tensor], overall: Tensor, copies: float
) -> Tensor:
    """s² of every feature among the rows that agree in one column; (keys, features)."""
    x, z, known = rows
    found, z = levels.find(x), z * known
    table = torch.cat([known.double(), z, z.square()], 1)
    sums = table.new_zeros(len(levels.places), table.shape[1])
    for own in found.T.contiguous():
        sums.index_add_(0, own, table)
    owners = ((levels.places[1:] + 1) // 4).long()
    return Groups.of(*(sums[1:] / copies).chunk(3, 1)).within(
        owners, overall.expand(found.shape[1], -1)
    )


def _best_settings(
    matches: Matches, blend: Blend, validation: Validation
) -> dict[str, float] | None:
    """Those that lower the hidden cells' error most, if they do by enough."""
    assert blend.calibration is not None
    holdout, estimates, slots = validation.holdout, validation.found, validation.slots
    fills = blend.mean(estimates)
    variance = blend.calibration(blend.raw_variance(estimates, fills), estimates.strata, None)
    packed, slots = torch.ones_like(fills[:, matches.targets]), slots[:, matches.targets]
    found = Found(*(packed.scatter(0, slots, each) for each in matches.look_up(validation.shown)))
    choices = [{"caution": caution, "wariness": wariness} for caution, wariness in SETTINGS]
    tried = (matches.replace(**each).apply(found, fills, variance)[0] for each in choices)
    errors = (torch.stack([fills, *tried]) - holdout.truth).abs() * holdout.hidden
    # A match is mostly exactly right, which the absolute error shows with less noise.
    sizes = errors.sum(1) * errors.square().sum(1).sqrt() + ROUNDING
    gains, counts = 1 - (sizes[1:] / sizes[0]).sqrt(), holdout.hidden.sum(0)
    gain, best = ((counts * gains * gains.abs()).sum(1) / counts.sum().clamp_min(1)).max(0)
    return choices[int(best)] if gain >= PRICE**2 else None
