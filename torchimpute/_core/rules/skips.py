"""Gaps that do not apply, such as a non-smoker's cigarettes a day.

A *sign* is a level of a category, or any value in some column. It *skips* another column if the
reference's rows with that sign never have a value there, and that cannot be chance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor

from ..constants import CACHED_CELLS, FEWEST_CELLS, SURPRISE, WIDEST_COVARIANCE
from ..marginals import WIDEST_PAIRED
from ..parts import Form, Part
from ..seeded import some_rows
from ..timeline import sort_by
from ..training import Training

STRAY = 0.01  # of the values that a sign's rows would have had: so few are typing errors
CODES = 3  # a column of numbers with no more values than these holds answers, such as 1 and 2
SHARED = 0.1  # of the rows with a column, and of those that skip it, that must have a predictor
LEARNT_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Skips(Part):
    name = "skips"

    signs: Annotated[Tensor, Form("signs", below="columns")]
    levels: Annotated[Tensor, Form("signs", finite=False)]  # NaN for any value
    # The level that a row gets which does have a skipped column, and how near a fill must be to
    # count as the sign's own level: 0 for a category.
    instead: Annotated[Tensor, Form("signs", finite=False)]
    margins: Annotated[Tensor, Form("signs")]
    skipped: Annotated[Tensor, Form("signs", "columns", dtype=torch.bool)]
    # A ridge regression of each skipped feature on those that rows with and without it share.
    # The other estimators would read the sign itself, or a column that never goes with this one.
    targets: Annotated[Tensor | None, Form("targets", below="features")] = None
    slopes: Annotated[Tensor | None, Form("features", "targets")] = None
    moments: Annotated[Tensor | None, Form(2, "targets")] = None  # intercept, residual variance

    def is_consistent(self) -> bool:
        return (self.targets is None) == (self.slopes is None) == (self.moments is None)

    @classmethod
    def find(cls, training: Training) -> Self | None:
        x = training.x if training.given is None else training.given  # an outlier is no gap
        encoding = training.encoding
        numbers, usable = encoding.numbers, encoding.scale[encoding.first] > 0
        if training.limits:  # where a gap is a value beyond the limit
            usable &= training.limits.side.to(x.device) == 0
        cells = x.cpu().to(torch.promote_types(x.dtype, torch.float32)).numpy()
        known, is_number = ~np.isnan(cells), numbers.cpu().numpy()
        counts, allowed = np.count_nonzero(known, 0), usable.cpu().numpy()
        allowed = allowed & (counts >= FEWEST_CELLS)
        targets = np.flatnonzero(allowed & (counts <= len(x) - FEWEST_CELLS))
        if not len(targets):
            return None
        # Two columns can only be apart if the table has room for both.
        apart = targets[counts[targets] + counts[targets].min() <= (1 + STRAY) * len(x)]
        coded = np.flatnonzero(allowed & (~is_number | _are_codes(cells)))
        if not len(coded) and len(apart) < 2:
            return None
        search, found = _Search(known[:, targets], training), []
        apart = apart[:WIDEST_PAIRED]
        together = known[:, apart].T.astype(np.float32) @ search.known.numpy()
        for i, hits in search.hits(counts[apart], together, lambda i: known[:, apart[i]], False):
            found.append((apart[i], np.nan, np.nan, 0.0, hits))
        for j in coded:
            levels, level = np.unique(cells[:, j], return_inverse=True)  # NaN comes last
            real = np.count_nonzero(~np.isnan(levels))
            if is_number[j] and real > CODES:
                continue
            sums = search.known.new_zeros(len(levels), len(targets))
            having = sums.index_add_(0, torch.from_numpy(level), search.known).numpy()[:real]
            for i, hits in search.hits(
                np.bincount(level)[:real], having, partial(np.equal, level), True
            ):
                margin = np.abs(np.delete(levels[:real], i) - levels[i]).min(initial=np.inf) / 2
                other = levels[having[:, hits].sum(1).argmax()]
                found.append((j, levels[i], other, np.nan_to_num(margin) * is_number[j], hits))
        if not found:
            return None
        signs, *values, flags = zip(*found, strict=True)
        skipped = np.zeros((len(signs), x.shape[1]), bool)
        skipped[:, targets] = flags
        fields = np.array(signs), *np.array(values, float), skipped
        return cls(*(torch.from_numpy(own).to(x.device) for own in fields))  # type: ignore[arg-type]

    @property
    def columns(self) -> Tensor:
        """True for those that some sign skips."""
        return self.skipped.any(0)

    def at(self, x: Tensor, filled: Tensor | None = None) -> Tensor:
        """True at x's gaps that do not apply. A level that was `filled` in is a sign too."""
        gaps, own = x.isnan(), x[:, self.signs]
        found = gaps & self._skipped_by(self._at_level(own) | (self.levels.isnan() & ~own.isnan()))
        if filled is None:
            return found
        guessed = self._at_level(filled[:, self.signs]) & ~found[:, self.signs]
        return found | (gaps & self._skipped_by(guessed))

    def at_all(self, x: Tensor, filled: Tensor | None = None) -> Tensor:
        """`at` for a table of any length, a block at a time."""
        blocks = x.split(size := max(1, CACHED_CELLS // max(self.skipped.shape)))
        fills = [None] * len(blocks) if filled is None else filled.split(size)
        return torch.cat([self.at(*pair) for pair in zip(blocks, fills, strict=True)])

    def answered(self, x: Tensor, filled: Tensor) -> Tensor:
        """`filled`, with no level that would skip a column which its row has."""
        has = (~x.isnan()).double() @ self.skipped.T.double() > 0
        own = filled[:, self.signs]
        near = (own - self.levels).abs() < (self.instead - self.levels).abs()
        wrong = has & x[:, self.signs].isnan() & (self._at_level(own) | (near & (self.margins > 0)))
        column = self.signs[:, None] == torch.arange(x.shape[1], device=x.device)
        count, total = (
            part.double() @ column.double() for part in (wrong, self.instead.where(wrong, 0.0))
        )
        return (total / count.clamp_min(1)).to(filled.dtype).where(count == 1, filled)

    def learn(self, training: Training, guess: Callable[[Tensor, Tensor], Tensor]) -> Self:
        """With the regressions. `guess(x, z)` fills the gaps of encoded rows."""
        x, encoding = training.x, training.encoding
        targets = (self.columns[encoding.source] & (encoding.scale > 0)).nonzero()[:, 0]
        if not training.is_narrow or not len(targets):
            return self
        rows = training.first_rows(4 * LEARNT_ROWS)
        x, (z, known) = x[rows], training.known_rows(rows)
        z = z.where(known, guess(x.masked_fill(self.columns, torch.nan), z))
        lacking = self.at(x)
        slopes, moments = z.new_zeros(z.shape[1], len(targets)), z.new_zeros(2, len(targets))
        moments[1] = training.moments.variance[targets]
        for column in encoding.source[targets].unique().tolist():
            having = known[:, encoding.first[column]].nonzero()[:, 0]
            having = having[some_rows(len(having), LEARNT_ROWS, z.device)]
            shares = (known[part].double().mean(0) for part in (having, lacking[:, column]))
            shared = (torch.minimum(*shares) > SHARED) & (encoding.source != column)
            own = (encoding.source[targets] == column).nonzero()[:, 0]
            if len(having) >= FEWEST_CELLS:
                a, b = z[having] * shared, z[having][:, targets[own]]
                found, moments[:, own] = _regression(a, b, ~known[having] & shared)
                slopes[:, own] = found * shared[:, None]
        return self.replace(targets=targets, slopes=slopes, moments=moments)

    def predict(
        self, cells: Tensor, observed: Tensor, z: Tensor, variance: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The estimates and their variance, with the regressions' at these skipped `cells`."""
        assert self.targets is not None and self.slopes is not None and self.moments is not None
        own, mean = cells[:, self.targets], z @ self.slopes + self.moments[0]
        if variance is not None:
            spread = variance.nan_to_num(posinf=0.0).masked_fill(observed, 0.0)
            # Past two deviations a fill is an extrapolation, which may be wrong by all of that.
            beyond = (mean.abs() - 2).clamp_min(0).square()
            spread = self.moments[1] + spread @ self.slopes.square() + beyond
            variance = variance.index_copy(
                1, self.targets, spread.where(own, variance[:, self.targets])
            )
        return z.index_copy(1, self.targets, mean.where(own, z[:, self.targets])), variance

    def _at_level(self, cells: Tensor) -> Tensor:
        return (cells - self.levels.to(cells.dtype)).abs() <= self.margins

    def _skipped_by(self, signs: Tensor) -> Tensor:
        return signs.double() @ self.skipped.double() > 0


def _regression(a: Tensor, b: Tensor, guessed: Tensor) -> tuple[Tensor, Tensor]:
    """The ridge slopes of b on a, by GCV; and the intercepts over the residual variances.

    Those come from the rows where a's `guessed` cells matter least, since a fill adds their share.
    """
    centred, deviations = a - a.mean(0), b - b.mean(0)
    squares, axes = torch.linalg.eigh(centred.T @ centred)
    alphas = len(a) * torch.logspace(-6, 2, 17, dtype=a.dtype, device=a.device)
    pulls = axes.T @ (centred.T @ deviations)
    slopes = axes @ (pulls / (squares + alphas[:, None])[..., None])
    freedom = 1 + (squares / (squares + alphas[:, None])).sum(1)
    errors = (deviations - centred @ slopes).square()
    errors = errors / (1 - freedom / len(a)).clamp_min(1e-3).square()[:, None, None]
    best = errors.sum((1, 2)).argmin()
    doubt = guessed.double() @ slopes[best].square().sum(1)
    variance = errors[best, doubt <= doubt.median()].mean(0)
    return slopes[best], torch.stack([b.mean(0) - a.mean(0) @ slopes[best], variance])


def _are_codes(cells: np.ndarray) -> np.ndarray:
    """For each column, whether some of its rows have at most `CODES` values."""
    if cells.shape[1] > WIDEST_COVARIANCE:
        return np.zeros(cells.shape[1], bool)
    some = np.sort(cells[:: max(1, len(cells) // 64)], 0)
    return np.count_nonzero(some[1:] > some[:-1], 0) < CODES


class _Search:
    """Tests signs against the columns that have gaps, of which `known` has the mask."""

    def __init__(self, known: np.ndarray, training: Training) -> None:
        keys = training.batch.keys
        self.known, self.counts = torch.from_numpy(known).float(), np.count_nonzero(known, 0)
        self.keys, self.training = keys and keys.to(torch.device("cpu")), training

    def hits(
        self,
        sizes: np.ndarray,
        having: np.ndarray,
        rows_of: Callable[[int], np.ndarray],
        rivals: bool,
    ) -> list[tuple[int, np.ndarray]]:
        """The signs that skip something, each with True for those columns.

        A sign has `sizes` rows, which are `having` so many values in each column. The evidence is
        minus the log of the chance of that: by Fisher's exact test, and were each of its rows as
        often blank as the others are, or as the blankest other level if the signs are `rivals`.
        """
        rows, sizes = len(self.known), sizes[:, None].astype(float)
        others = np.maximum(rows - sizes, 1)
        share = (self.counts - having) / others
        blank = (having < STRAY * sizes * share) & (sizes >= FEWEST_CELLS)
        if not blank.any():
            return []
        values = self.counts - having
        terms = np.broadcast_arrays(rows, others - values, others, rows - values)
        logs = torch.from_numpy(np.stack(terms)).clamp_min(0).add(1).lgamma().numpy()
        by_fisher = logs[0] + logs[1] - logs[2] - logs[3]
        if rivals:
            rest = np.where((sizes >= 2 * FEWEST_CELLS) & ~blank, having / sizes, 1).min(0)
            share = np.minimum(share, rest)
        n, m = sizes, self.counts
        if self.keys is not None:  # the rows of a stretch are one piece of evidence
            tested, n = np.flatnonzero(blank.any(1)), np.zeros_like(sizes)
            n[tested, 0] = self._stretches(np.stack([rows_of(i) for i in tested.tolist()], 1))
            m = self._stretches(self.known.numpy() > 0)
        by_rows = -n * np.log1p(-np.clip(share, 0, 1) * m / (m + 1))
        least = SURPRISE + np.log(len(self.counts) * self.training.x.shape[1])  # for all the tests
        evidence = np.minimum(by_rows, by_fisher) / self.training.holdout.copies
        found = blank & (evidence > least * (1 + having / 4))
        return [(i, found[i]) for i in np.flatnonzero(found.any(1)).tolist()]

    def _stretches(self, flags: np.ndarray) -> np.ndarray:
        """For each column, its runs of True along time; without time, the units that have any."""
        assert self.keys is not None
        unit, stamp = self.keys.unit, self.keys.stamp
        if stamp is None:
            units, index = unit.unique(return_inverse=True)
            counts = torch.zeros(len(units), flags.shape[1], device="cpu")
            return (counts.index_add_(0, index, torch.from_numpy(flags).float()) > 0).sum(0).numpy()
        order = sort_by(unit, stamp).numpy()
        flags, same = flags[order], np.diff(unit.numpy()[order]) == 0
        return flags.sum(0) - (flags[1:] & flags[:-1] & same[:, None]).sum(0)
