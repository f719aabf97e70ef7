"""Find a table's identities. It runs in NumPy, whose small steps take far less time than torch's.

Each well predicted column is regressed on those that go most with it, all at once and on a few
rows. Where next to nothing is left, terms are dropped and added until each one is needed. That is
an identity if rounding explains what is left in all the table's rows, but for a rare typing error.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..constants import SURPRISE, TYPOS

MOST_TERMS, MOST_TARGETS, MOST_IDENTITIES, MOST_STEPS = 32, 64, 48, 8
SPARE_ROWS, SCREENED_ROWS = 8, 32  # beyond the number of terms: at least, and in the first trial
NEEDED = 10.0  # the factor by which the squared residual must grow without any one term
NEARLY = 0.05  # deviations: a residual that a small term, which was not tried, may explain
DIGITS = 5e-6  # of a number: what it loses when it is written with six digits
RIDGE, FLOOR = 1e-12, 1e-11  # of a Gram matrix's diagonal; the least mean square


class Identity(NamedTuple):
    """As in `Identities`, but for its own columns alone."""

    columns: ndarray
    weights: ndarray
    constant: float
    rounding: ndarray
    exact: bool
    vanishes: bool


def find_identities(
    x: ndarray, sample: ndarray, covariance: ndarray, copies: float
) -> tuple[list[Identity], list[Identity]]:
    """The sums and the products. The `sample` is of x's rows, in no order.

    The `covariance` may be rough, since it only suggests which columns to try.
    """
    ordered = np.sort(sample, 0)
    rises = ordered[1:] - ordered[:-1]
    steps = np.where(rises > 0, rises, np.inf).min(0)  # no rounding is coarser
    usable = steps < np.inf
    sums = _Search(x, sample, steps, copies, False).all(covariance, usable)
    if np.count_nonzero(usable := usable & (ordered[0] >= 0)) < 2:
        return sums, []
    products = _Search(x, sample, steps, copies, True).all(covariance, usable)
    # A copy is both, and within a narrow range a sum passes for a product.
    products = [p for p in products if not any({*p.columns} <= {*s.columns} for s in sums)]
    return sums, products[: MOST_IDENTITIES - len(sums)]


def centred(cells: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Each column's mean and deviation, or 1 for none; and the cells less the mean, 0 at gaps."""
    known = ~np.isnan(cells)
    count, z = np.maximum(known.sum(0), 1), np.where(known, cells, 0.0)
    z = (z - (mean := z.sum(0) / count)) * known
    size = 1.25 * np.abs(z).sum(0) / count  # not a root of squares, which could overflow
    return mean, np.where(size > 0, size, 1.0), z


class _Search:
    def __init__(
        self, x: ndarray, sample: ndarray, steps: ndarray, copies: float, on_logs: bool
    ) -> None:
        self.x, self.sample, self.steps, self.copies, self.on_logs = (
            x,
            sample,
            steps,
            copies,
            on_logs,
        )
        values = np.log(np.where(sample > 0, sample, np.nan)) if on_logs else sample
        self.known = ~np.isnan(values)
        _, self.size, z = centred(values)
        self.z, self.coarseness = z / self.size, steps / self.size
        if on_logs:
            self.coarseness *= np.where(self.known, 1 / sample, 0.0).sum(0) / self.known.sum(0)
        self.patience = 2 + sample.size // 16384  # for trials that fail

    def all(self, covariance: ndarray, usable: ndarray) -> list[Identity]:
        """A column is set aside for each identity, so that none follows from the others."""
        found, usable = list[Identity](), usable.copy()
        while np.count_nonzero(usable) > 1:
            covered, columns = set[int](), np.flatnonzero(usable)
            for terms in self._trials(columns, covariance[columns][:, columns]):
                if self.patience <= 0 or len(found) == MOST_IDENTITIES:
                    return found
                if terms[0] in covered:
                    continue
                if identity := self._refined(terms, columns):
                    found.append(identity)
                    covered.update(identity.columns)
                    usable[terms[0]] = False
                    if self.on_logs:  # a close product shows that a count in it was not rounded
                        own, finest = (
                            identity.columns,
                            10 * np.abs(identity.rounding / identity.weights),
                        )
                        self.steps[own] = np.minimum(self.steps[own], finest)
                else:
                    self.patience -= 1
            if not covered:
                break
        return found

    def _trials(self, columns: ndarray, covariance: ndarray) -> list[ndarray]:
        """Sets of columns whose first the others nearly settle, from the most promising on."""
        precision = np.linalg.inv(covariance)
        scale = np.sqrt(np.abs(precision.diagonal()))
        explained = scale**2 * covariance.diagonal()  # 1 / (1 - R²)
        targets = np.argsort(-explained)[: min(MOST_TARGETS, np.count_nonzero(explained > 1.2))]
        if not len(targets):
            return []
        each, partial = np.arange(len(targets)), np.abs(precision[targets]) / scale
        partial[each, targets] = np.inf
        order = np.argsort(-partial, 1)[:, :MOST_TERMS]
        partial, sizes = np.take_along_axis(partial, order, 1), 1 + np.arange(order.shape[1])
        wanted = (partial > 0.1 * partial[:, 1:2]) | (sizes <= 6)
        order = columns[order[:, : np.count_nonzero(wanted.any(0))]]
        whole = self.known.T[order]
        for i in range(1, order.shape[1]):
            whole[:, i] &= whole[:, i - 1]
        enough = whole.view(np.uint8).sum(2, np.uint16) >= sizes[: order.shape[1]] + SPARE_ROWS + 2
        lengths = np.count_nonzero(enough & wanted[:, : order.shape[1]], 1)
        if (width := lengths.max()) < 2:
            return []
        whole, order = whole[each, lengths - 1] & (lengths > 1)[:, None], order[:, :width]
        rows = np.argsort(~whole, 1, kind="stable")[:, : width + SCREENED_ROWS]
        z = self.z[rows[..., None], order[:, None]] * (sizes[:width] <= lengths[:, None, None])
        weights, kept, errors = _robust_fit(z, np.take_along_axis(whole, rows, 1), 2)
        count = np.count_nonzero(kept, 1)
        left = np.sqrt((errors**2 * kept).sum(1) / np.maximum(count - lengths, 1))
        rounding = np.sqrt(((weights * self.coarseness[order]) ** 2).sum(1) / 12)
        hopeful = (left < np.clip(1.3 * rounding, NEARLY, 0.25)) & (lengths > 1)
        hopeful &= (np.abs(weights[:, 1:]) > 1e-3).any(1)  # or the column is constant in these rows
        turns = np.lexsort([targets, np.maximum(left, 1e-4)])  # so that no rounding breaks a tie
        return [order[i, : lengths[i]] for i in turns if hopeful[i]]

    def _refined(self, terms: ndarray, columns: ndarray) -> Identity | None:
        """Drop the terms that are not needed, and add any of the `columns` that is."""
        found, added = None, set[int]()
        for _ in range(MOST_STEPS):
            rows = np.flatnonzero(self.known[:, terms].all(1))
            if len(terms) < 2 or len(rows) < len(terms) + SPARE_ROWS:
                break
            z = self.z[rows][:, terms]
            (weights,), (kept,), (errors,) = _robust_fit(z[None], np.ones((1, len(z)), bool), 4)
            if len(needed := _needed(z[kept])) < len(terms):
                terms = terms[needed]
                continue
            coarse = np.abs(weights) @ self.coarseness[terms] + 1e-4
            close, identity = np.abs(errors[kept]).mean() < coarse, None
            if close:
                identity = self._confirmed(self.sample, terms, weights / self.size[terms])
            if identity and len(self.x) > len(self.sample):
                identity = self._confirmed(self.x, terms, identity.weights)
            found, others = identity or found, np.setdiff1d(columns, [*terms, *added])
            if (identity and kept.all()) or not len(others):
                break
            # A term that is mostly 0 shows only in the rows that were taken for typing errors.
            shares = self._explained(terms, rows if close else rows[kept], others)
            if shares.max() < 1 - 1 / NEEDED:
                break
            added.add(best := others[shares.argmax()])
            terms = np.append(terms, best)
        return found

    def _explained(self, terms: ndarray, rows: ndarray, columns: ndarray) -> ndarray:
        """The share of the first term's residual that each of the columns would explain."""
        z, known = self.z[rows], self.known[rows][:, columns]
        base, more = np.c_[z[:, terms[1:]], np.ones(len(z)), z[:, terms[0]]], z[:, columns]
        n = base.shape[1]
        grams = (known.T @ (base[:, :, None] * base[:, None]).reshape(len(z), -1)).reshape(-1, n, n)
        sides = np.stack([grams[:, :-1, -1], more.T @ base[:, :-1]], 2)
        fitted = sides.transpose(0, 2, 1) @ np.linalg.solve(_steadied(grams[:, :-1, :-1]), sides)
        left, own = grams[:, -1, -1] - fitted[:, 0, 0], (more**2).sum(0) - fitted[:, 1, 1]
        shares = (more.T @ base[:, -1] - fitted[:, 0, 1]) ** 2 / (left * own)
        return np.where((known.sum(0) > n + SPARE_ROWS) & (left > 1e-7) & (own > 1e-7), shares, 0.0)

    def _confirmed(self, x: ndarray, terms: ndarray, weights: ndarray) -> Identity | None:
        """The identity with its best weights, if x's rows bear it out."""
        cells = x[:, terms].astype(float)
        cells = cells[~np.isnan(cells).any(1)]
        zeros = [(cells[:, side] <= 0).any(1) for side in (weights > 0, weights < 0)]
        if self.on_logs:
            cells = cells[~(zeros[0] | zeros[1])]
        values, per_cell = (np.log(cells), 1 / cells) if self.on_logs else (cells, 1 + 0 * cells)
        unusual = values != np.median(values, 0)  # a column that hardly varies proves nothing
        allowed = TYPOS * (telling := np.count_nonzero(unusual.any(1)))
        steps, precision = _resolution(self.sample[:, terms], self.steps[terms], self.x.dtype)
        relative = np.abs(cells * per_cell)
        coarse = per_cell * steps / 2 + np.minimum(DIGITS * relative, 1e-4 * self.size[terms])
        for last in False, True:
            sums, binary = values @ weights, relative @ (precision * np.abs(weights))
            errors, bound = np.abs(sums - np.median(sums)), coarse @ np.abs(weights) + binary
            good, exact = errors <= 1.5 * bound, errors <= np.median(binary) + binary
            if np.count_nonzero(~good) > allowed + (telling >= 30):
                return None
            if is_exact := np.count_nonzero(good & ~exact) <= allowed:
                good = exact
            if not last:
                weights, whole = self._best(values[good], terms, 1 if is_exact else bound[good])
                if len(_needed(values[good] / self.size[terms])) < len(terms):
                    return None
        # Any n rows lie on some plane in n columns. On one of small whole weights they do not.
        simple = whole and is_exact and np.abs(weights).max() <= 10
        distinct = len(np.unique(values[good] @ (np.sqrt(2 + np.arange(len(terms))) * weights)))
        spare = (telling / self.copies if simple else distinct) - len(terms)
        least = SPARE_ROWS / 2 if is_exact else SURPRISE + np.log(len(self.steps))
        if spare < least or unusual[good].sum(0).min() < 3:
            return None
        if abs((constant := sums[good].mean()) - constant.round()) <= np.median(binary) / 10:
            constant = constant.round() if whole else constant
        rounding = np.abs(weights) * steps
        rounding *= np.sqrt(np.mean(((sums - constant) / (per_cell @ rounding))[good] ** 2))
        unit = 2 ** np.floor(np.log2(np.abs(weights * self.size[terms]).max()))
        vanishes = self.on_logs and np.count_nonzero(zeros[0] != zeros[1]) <= allowed
        scaled = weights / unit, constant / unit, rounding / unit
        return Identity(terms, *scaled, bool(is_exact), bool(vanishes))

    def _best(self, values: ndarray, terms: ndarray, bound: ndarray | int) -> tuple[ndarray, bool]:
        """The weights by total least squares, and in whole numbers if those do as well."""
        say = np.broadcast_to(np.min(bound) / bound, len(values))[:, None]
        z = values / self.size[terms]
        z = (z - np.average(z, 0, say[:, 0] ** 2)) * say
        size = np.sqrt((z**2).sum(0)) + FLOOR
        scaled = np.linalg.svd(z / size, full_matrices=False)[2][-1] / size
        weights, least = scaled / self.size[terms], ((z @ scaled) ** 2).sum()
        for multiple in 1, 2, 3, 5:
            unit = np.abs(weights).min() / multiple
            whole = (weights / unit).round()
            left = ((z @ (whole * unit * self.size[terms])) ** 2).sum()
            if (
                np.abs(whole).max() <= 10_000
                and left <= least * (1 + 4 * len(terms) / len(z)) + 1e-14
            ):
                return whole, True
        return weights, False


def _resolution(cells: ndarray, gaps: ndarray, dtype: np.dtype) -> tuple[ndarray, ndarray]:
    """What each column was rounded to, and its relative error in binary arithmetic.

    Without a few decimals to go by, the first is the least of the `gaps` between its values.
    """
    cells, tens = np.nan_to_num(cells[:128]), 10.0 ** np.arange(9)
    scaled = cells * tens[:, None, None]
    slip = 2 * np.finfo(dtype).eps * np.abs(scaled)
    fits = ((np.abs(scaled - scaled.round()) <= slip) & (slip < 0.05)).all(1)
    places, decimal = fits.argmax(0), fits.any(0)
    whole = np.where(decimal, cells * tens[places], 0).round().astype(np.int64)
    steps = np.gcd.reduce(whole) / tens[places]
    single = (cells == cells.astype(np.float32)).all(0) & ~(decimal & (places == 0))
    return np.where(steps > 0, np.minimum(steps, gaps), gaps), np.where(single, 1e-6, 1e-12)


def _robust_fit(z: ndarray, rows: ndarray, rounds: int) -> tuple[ndarray, ndarray, ndarray]:
    """Regress the first of z's columns on the others, for (count, rows, columns).

    Of the `rows` it keeps those that the others predict not far worse than most. It gives the
    weights, of which the first is -1, those rows, and the errors.
    """
    design, target, kept = np.concatenate([z[..., 1:], 1 + 0 * z[..., :1]], 2), z[..., :1], rows
    middle = np.count_nonzero(rows, 1) // 2
    for turn in range(rounds):
        used = design * kept[..., None]
        gains = used @ np.linalg.inv(_steadied(used.transpose(0, 2, 1) @ used))
        slopes = gains.transpose(0, 2, 1) @ target
        slopes += gains.transpose(0, 2, 1) @ (target - design @ slopes)  # what rounding left
        errors = (target - design @ slopes)[..., 0]
        if turn == rounds - 1:
            break
        left_out = np.abs(errors) / np.maximum(1 - np.einsum("trc,trc->tr", gains, used), 1e-3)
        usual = np.sort(np.where(rows, left_out, np.inf), 1)[np.arange(len(z)), middle, None]
        before, kept = kept, rows & (left_out <= 6 * usual + 1e-5)
        if (before == kept).all():
            break
    return np.concatenate([-1 + 0 * slopes[:, 0], slopes[:, :-1, 0]], 1), kept, errors


def _steadied(grams: ndarray) -> ndarray:
    """With enough on the diagonal to bear a constant column, or a copy."""
    return grams + RIDGE * (grams + 1) * np.eye(grams.shape[-1])


def _needed(z: ndarray) -> list[int]:
    """The first column, and those others without which its regression would be far worse."""
    z = z - z.mean(0)
    gram, others = _steadied(z.T @ z), list(range(1, z.shape[1]))
    while others:
        inverse = np.linalg.inv(gram[others][:, others])
        slopes = inverse @ gram[others, 0]
        left = ((z[:, 0] - z[:, others] @ slopes) ** 2).sum() + FLOOR * len(z)
        costs = slopes**2 / np.abs(inverse.diagonal())
        if costs.min() > (NEEDED - 1) * left:
            break
        del others[costs.argmin()]
    return [0, *others]
