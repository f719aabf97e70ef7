"""Fit one column's equation: choose its terms by score tests, and maximize its likelihood.

A term is left out or else is not shrunk, since shrunken draws bias a pooled estimate towards zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from ..columnwise import totals_by
from ..constants import TINY
from ..encodings.encoding import Encoding
from ..linalg.cholesky import inverse, inverse_root
from .equations import Equation, Equations

MOST_BINS, FEWEST_BINS, VALUES_EACH = 32, 8, 6
FEWEST_AT_END = 5
KNOTS = 12  # values that are kept of each bin
BY_RANK = 0.6  # bins are spaced this much by rank and the rest by value, to resolve the tails
TERMS_EACH, MOST_TERMS, FOR_CURVES = 12, 80, 16  # for each statistic, in all, and besides
MOST_CANDIDATES = 96  # that are tested in one round
PAIRED = 12  # predictors whose products are tried
FOR_EACH_EVENT = 4  # rows that count for each one outside the commonest bin
# Terms that tell nothing add noise to the draws. Those that pass their tests by chance may explain
# this share of the variance, so a few candidates all pass in a long table, and many must stand out.
CHANCE_IN_LINES, CHANCE_IN_CURVES = 0.04, 0.01
LEAST_SCORE = 0.01
RELATED = 10.0  # the χ² of a correlation that is no chance
OUTLIERS = 0.1  # rows that are expected to defy the equation; any that do get little weight
# On the coefficients' error, where the rows with a gap differ from those that were learnt from.
# The equation is then less right for them, and their values may lie past the known ones, where no
# draw does. That matters more to a curve than to a line.
BEYOND_A_LINE, BEYOND_A_CURVE = 1.5, 2.0
PROBES, PROBED_ROWS = 16, 512  # errors and rows, to see what the errors do to the bins' shares
RIDGE = 0.01  # keeps a coefficient finite where a predictor separates the bins
NEWTON_STEPS, SETTLED = 12, 0.2  # the second is a gain in the log likelihood


class Evaluated(NamedTuple):
    """An equation at the rows, with their copies end to end."""

    likelihood: float  # its log
    weights: Tensor  # (rows,)
    bins: Tensor  # (rows,)
    products: Tensor  # (terms, rows)
    probabilities: Tensor  # (rows, bins)
    means: Tensor  # (statistics, rows)
    residuals: Tensor  # (statistics, rows)


@dataclass
class Regression:
    """The rows that observe a column, in several copies that have other draws at their gaps."""

    equation: Equation
    bins: Tensor  # (rows,)
    predictors: Tensor  # (predictors, copies, rows)
    extrapolates: bool  # whether the column's gaps depend on a predictor
    related: Tensor  # (predictors,) True for those that plainly have to do with the column
    paired: Tensor  # the predictors whose products are tried
    curvature: float = 0.0  # the χ² by which the curved terms have passed their tests

    @staticmethod
    def of(
        column: int, values: Tensor, predictors: Tensor, equations: Equations, encoding: Encoding
    ) -> "Regression":
        """Without terms. `values` are the column's in all the rows, with NaN at its gaps."""
        own = 1 + (torch.cat([encoding.source, equations.heaped]) == column).nonzero()[:, 0]
        is_category = bool(encoding.level[encoding.first[column]].isfinite())
        known, u = ~values.isnan(), predictors[:, 0].index_fill(0, own, 0)
        values, predictors = values[known], predictors[..., known]
        z = predictors[own, 0].T

        # To leave out what goes with the gaps, or with a strong predictor, would bias the draws.
        drives, strength = _association(u, known[None].double()), _association(u[:, known], z.T)
        strong = u[drives.maximum(strength) > RELATED]
        related = _association(u, torch.cat([u[:1], strong])) > RELATED
        merit = (strength.log1p() + 100 * related).where(u.amax(1) > u.amin(1), -1)
        paired = merit.topk(min(PAIRED, int((merit >= 0).sum()))).indices.sort().values

        order = (values if is_category else z[:, 0]).argsort(stable=True)
        ordered = _bins(values[order], z[order, 0], is_category)
        bins, counts = ordered[order.argsort()], ordered.bincount()
        knots = (2 * torch.arange(KNOTS, device=z.device) + 1) * counts[:, None] // (2 * KNOTS)
        if not is_category and len(counts) > 2:
            z = torch.cat([z, (z[:, :1].square() - 1) / 2], 1)
        statistics = one_hot(bins).T.double() @ z / counts[:, None]
        kept, none = values[order][(counts.cumsum(0) - counts)[:, None] + knots], own[:0]
        intercepts = counts.double().log()
        root = z.new_zeros(0, dtype=torch.float32)
        equation = Equation(column, kept, own, statistics, none, none.view(2, 0), intercepts, root)
        return Regression(equation, bins, predictors, bool(drives.max() > RELATED), related, paired)

    def grow(self, curves: bool) -> None:
        """Add the terms that pass their tests: linear ones, and perhaps squares and products."""
        kinds, pairs, needed, curved = self._candidates(curves)
        old, count = self.equation, len(self.equation.coefficients)
        _, gradient, information = whole = self._derivatives(_with_terms(old, kinds, pairs))
        explained = information[count:, :count] @ inverse(information[:count, :count])
        gradient = gradient[count:] - explained @ gradient[:count]
        information = information[count:, count:] - explained @ information[:count, count:]
        chosen = []
        most = min(TERMS_EACH * (len(old.own) + 1), MOST_TERMS) + FOR_CURVES * curves
        for _ in range(min(most - len(old.kinds), len(kinds))):
            left = information.diagonal().clamp_min(RIDGE)
            excess, best = (gradient.square() / left - needed).max(0)
            if not excess > 0:
                break
            chosen.append(int(best))
            self.curvature += float(excess * curved[best])
            share = information[best] / left[best]
            gradient = gradient - share * gradient[best]
            information = information - share.outer(information[best])
        self.equation = _with_terms(old, kinds[chosen], pairs[:, chosen])
        kept = kinds.new_tensor([*range(count), *(count + each for each in chosen)])
        self.maximize((whole[0], whole[1][kept], whole[2][kept][:, kept]))

    def maximize(self, first: tuple[float, Tensor, Tensor] | None = None) -> None:
        """By Newton's method, from the `first` derivatives. A step that overshoots is halved."""
        equation, best, step = self.equation, -torch.inf, 0 * self.equation.coefficients
        for _ in range(NEWTON_STEPS):
            (likelihood, gradient, information), first = first or self._derivatives(equation), None
            if likelihood > best:
                self.equation, best, step = equation, likelihood, inverse(information) @ gradient
                if step @ gradient < 2 * SETTLED:
                    break
            else:
                step = step / 2
            equation = equation.replace(coefficients=self.equation.coefficients + step)

    def finished(self) -> Equation:
        """With the covariance of its coefficients.

        Noise on a logit raises its mean odds, so the intercepts are set to keep the bins' shares.
        """
        beyond = BEYOND_A_CURVE if self.curvature > RELATED else BEYOND_A_LINE
        caution = self.optimism * (beyond if self.extrapolates else 1.0)
        root = caution * inverse_root(self._derivatives(self.equation)[2])
        root = root[torch.ones_like(root).tril() > 0].float()
        equation, rows = self.equation.replace(root=root), self.predictors[:, 0]
        errors = equation.errors(torch.arange(PROBES // 2, device=rows.device))
        rows, errors = rows[:, None, :PROBED_ROWS], torch.cat([errors, -errors], 1)[..., None]
        plain, noisy = (
            equation.probabilities(rows, own).mean((0, 1)) for own in (0 * errors[:, :1], errors)
        )
        excess = pad(((noisy + TINY) / (plain + TINY)).log(), (0, len(equation.kinds)))
        return equation.replace(coefficients=equation.coefficients - excess)

    @property
    def count(self) -> int:
        """The rows that tell something. A rare answer has few, however long the table is."""
        events = len(self.bins) - int(self.bins.bincount().max())
        return min(len(self.bins), FOR_EACH_EVENT * events)

    @property
    def error(self) -> float:
        """The root mean square in the fitted rows, in deviations."""
        residuals = self._evaluate(self.equation).residuals[: len(self.equation.own)]
        return float(residuals.square().mean(1).sum()) ** 0.5

    @property
    def optimism(self) -> float:
        """The error of new rows over that of the fitted ones."""
        share = min((len(self.equation.kinds) + 1) / len(self.bins), 0.5)
        return ((1 + share) / (1 - share)) ** 0.5

    def _evaluate(self, equation: Equation) -> Evaluated:
        """A row may be an outlier, whose bin is as likely as it is in the whole column."""
        copies, count = self.predictors.shape[1:]
        products, bins = equation.products(self.predictors.flatten(1)), self.bins.repeat(copies)
        p = equation.logits(products, equation.coefficients).softmax(1)
        own, stray = p.gather(1, bins[:, None])[:, 0], self.bins.bincount()[bins] / count
        likelihoods = own + stray * (OUTLIERS / count)
        means = equation.statistics.T @ p.T
        return Evaluated(
            float(likelihoods.log().sum()) / copies, own / likelihoods / copies, bins, products, p,
            means, equation.statistics.T[:, bins] - means,
        )  # fmt: skip

    def _derivatives(self, equation: Equation) -> tuple[float, Tensor, Tensor]:
        """The penalized log likelihood, its gradient, and Fisher's information."""
        likelihood, weights, bins, products, p, means, residuals = self._evaluate(equation)
        statistics, kinds = equation.statistics.T, equation.kinds
        weighted, expected = p * weights[:, None], weights @ p
        by_terms = (products @ (residuals * weights).T).gather(1, kinds[:, None])[:, 0]
        gradient = torch.cat([totals_by(bins, weights, len(expected)) - expected, by_terms])

        across, among = (p.new_empty(len(kinds), size) for size in (len(expected), len(kinds)))
        for kind in kinds.unique().tolist():  # each against itself and the later ones
            (own,), (rest,) = (each.nonzero().T for each in (kinds == kind, kinds >= kind))
            terms = products.index_select(0, own)
            across[own] = terms @ (statistics[kind] - means[kind, :, None]).mul_(weighted)
            covariances = (statistics * statistics[kind]) @ p.T - means * means[kind]
            block = terms @ (covariances * weights)[kinds[rest]].mul_(products[rest]).T
            among[rest[:, None], own], among[own[:, None], rest] = block.T, block
        left = torch.cat([expected.diag() - weighted.T @ p, across])
        information = torch.cat([left, torch.cat([across.T, among])], 1)

        ridge = pad(torch.full_like(by_terms, RIDGE), (len(expected), 0), value=RIDGE**2)
        pull = ridge * equation.coefficients
        likelihood -= float(pull @ equation.coefficients) / 2
        return likelihood, gradient - pull, information + ridge.diag()

    def _candidates(self, curves: bool) -> tuple[Tensor, ...]:
        """The likeliest terms: statistic, predictors, the score to reach, and whether it curves."""
        equation, u = self.equation, self.predictors.flatten(1)
        _, weights, _, _, p, means, residuals = self._evaluate(equation)
        variances = (equation.statistics.T.square() @ p.T - means.square()) * weights

        def scores(products: Tensor) -> Tensor:
            """χ² of each of these times each statistic, whatever the other terms explain."""
            gradients = products @ (residuals * weights).T
            return gradients.square() / (products.square() @ variances.T + RIDGE)

        others = (u.amax(1) > u.amin(1)).index_fill(0, equation.own, False).nonzero()[:, 0]
        pairs, found = torch.stack([others, 0 * others]), scores(u[others])
        if curves:
            more = self.paired[torch.triu_indices(*[len(self.paired)] * 2, device=u.device)]
            pairs, found = torch.cat([pairs, more], 1), torch.cat([found, scores(u[more].prod(0))])
        kinds = torch.arange(len(means), device=u.device)
        squared, (a, b) = kinds >= len(equation.own), pairs[..., None]
        curved, allowed = squared | (b > 0), ~squared | (b == 0) | (a == b)
        is_related = (self.related[pairs] | (pairs == 0)).all(0)[:, None]

        needed = torch.full_like(found, torch.inf)
        families = [(~curved, CHANCE_IN_LINES * self.count)]
        if curves:  # one that is found brings weaker ones with it, but not all that there are
            more_chance = min(self.curvature, CHANCE_IN_LINES * self.count) / 2
            families += [(curved & allowed, CHANCE_IN_CURVES * self.count + more_chance)]
        for whole, chance in families:
            for family in whole, whole & is_related:
                # Intervals do not allow for the choice of terms, so none is made among a few.
                # But in a category, idle terms flatten the odds and so weaken the slopes.
                tests = int(family.sum())
                few = tests <= CHANCE_IN_LINES * self.count * bool(squared.any())
                needed[family] = LEAST_SCORE if few else _threshold(tests, chance)
        taken, term = (pairs[:, :, None] == equation.pairs[:, None]).all(0).nonzero().unbind(1)
        needed[taken, equation.kinds[term]] = torch.inf
        most = min(MOST_CANDIDATES, int(needed.isfinite().sum()))
        best = ((found + 1e-6) / needed).flatten().topk(most).indices.sort().values
        pair, kind = best // len(kinds), best % len(kinds)
        return kind, pairs[:, pair], needed[pair, kind], curved[pair, kind]


def _association(a: Tensor, b: Tensor) -> Tensor:
    """For each row of `a`, the χ² of its greatest correlation with one of `b`'s."""
    a, b = (normalize(own - own.mean(1, keepdim=True), eps=1e-6) for own in (a, b))
    return a.shape[1] * (a @ b.T).square().amax(1)


def _threshold(tests: int, allowed: float) -> float:
    """The χ² to pass, so that the scores which do so by chance sum to `allowed` on average.

    For one test and a threshold t, that average is P(χ²₃ > t).
    """
    from scipy.special import chdtri  # slow to import

    return max(chdtri(3, min(allowed / tests, 1.0)), LEAST_SCORE)


def _bins(values: Tensor, z: Tensor, is_category: bool) -> Tensor:
    """Of each of some ordered values. One that is common has a bin to itself."""
    _, place, counts = values.unique_consecutive(return_inverse=True, return_counts=True)
    most = min(max(len(values) // VALUES_EACH, FEWEST_BINS), MOST_BINS)
    if is_category:
        return place
    ends = counts.cumsum(0)
    ranks, z = (ends - counts / 2).double() / len(values), z[ends - 1]
    spaced = ((z - z[0]) / (z[-1] - z[0] + TINY)).lerp(ranks, BY_RANK)
    common = counts * most >= len(values)
    breaks = ((spaced * most).floor().diff() > 0) | common[1:] | common[:-1]
    # An outlier alone in its bin is fitted perfectly, which leaves open how often it is drawn.
    inside = (ends[:-1] >= FEWEST_AT_END) & (ends[:-1] <= len(values) - FEWEST_AT_END)
    breaks = (breaks | (len(counts) <= most)) & inside
    return pad(breaks.cumsum(0), (1, 0))[place]


def _with_terms(equation: Equation, kinds: Tensor, pairs: Tensor) -> Equation:
    return equation.replace(
        kinds=torch.cat([equation.kinds, kinds]),
        pairs=torch.cat([equation.pairs, pairs], 1),
        coefficients=pad(equation.coefficients, (0, len(kinds))),
    )
