"""Fit a mixture by EM: first the whole table's Gaussian, and then local components beside it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.columnwise import totals_by
from ..._core.constants import BLOCK_CELLS, FEWEST_CELLS, LEAST_VARIANCE, TINY
from ..._core.holdout.holdout import MOST_ROWS, stop_early
from ..._core.linalg.cholesky import inverse
from ..._core.linalg.gaussian import EM, Normal, Shrinkage
from ..._core.training import Training
from ..._runtime.chunks import Plan, memory_limit
from .components import Components

COOLING = 0.4  # the Gaussian's shrinkage falls by this factor at each step, from 1 to about 1e-9
MOST_STEPS = 24
UNCHECKED_STEPS = 4  # where there are too few hidden cells to judge by
AMPLE = 200  # rows for each feature, with which the sample alone has all but settled it
GAUSSIAN_ROWS = 2**15  # more would lower its error by less than a thousandth

ROWS_EACH = 200  # for a component, at most; more gain less than they cost
BATCH_EACH = 16  # rows for a component, in k-means and in each of the first steps of EM
K_MEANS_STEPS, BATCH_STEPS = 3, 5
FIRST_WIDTH = 0.5  # a component starts this far from its cluster's covariance toward the table's
PRIOR_PER_FEATURE = 0.15  # rows' worth of the pooled covariance in each component's
FEWEST_ROWS = 10  # of a component, so that none describes a person


def fit_gaussian(training: Training) -> tuple[Components, float]:
    """With its shrinkage, which falls as EM runs until the hidden cells stop gaining.

    So a table that is almost exactly linear keeps its exactness, and a short or noisy one stays
    regularized.
    """
    rows, z, hidden, _ = training.encoded(training.sample)
    (mean, variance), shown = training.moments, training.known[rows] & ~hidden
    source, first = training.encoding.source, training.encoding.first
    em = EM(z, shown, training.backend)
    weights, counts = hidden / variance, hidden[:, first].sum(0)

    def error(filled: Tensor) -> float:
        """From each column's own root mean square, so that a small one still has a say."""
        squares = totals_by(source, ((filled - z).square() * weights).sum(0), len(first))
        return float((squares * counts).sqrt().sum()) ** 2

    def steps(count: int) -> Iterator[tuple[tuple[Normal, float], float]]:
        normal = em.maximize(z.where(shown, mean), 0.0, _shrinking(1.0, training))
        for step in range(count):
            improved, filled = em.step(normal, _shrinking(COOLING ** (step + 1), training))
            yield (normal, COOLING**step), error(filled)
            normal = improved

    if hidden.sum() < FEWEST_CELLS:
        normal, shrinkage = [*steps(UNCHECKED_STEPS)][-1][0]
    else:
        normal, shrinkage = stop_early(steps(MOST_STEPS), patience=2)
    # EM lags behind the shrinkage, and has to catch up before its variances are calibrated.
    # It does so on more rows, if there are any, and they need less shrinkage.
    more, seen = training.shown_rows(training.first_rows(GAUSSIAN_ROWS))
    shrinkage = max(shrinkage * len(z) / len(more), min(shrinkage, LEAST_VARIANCE))
    count = 3 if len(more) <= MOST_ROWS else 1 + (len(z) < AMPLE * z.shape[1])
    return settled(normal, shrinkage, more, seen, count, training), shrinkage


def settled(
    normal: Normal, shrinkage: float, z: Tensor, observed: Tensor, steps: int, training: Training
) -> Components:
    """After more steps of EM at this shrinkage, as a mixture of one."""
    em = EM(z, observed, training.backend)
    for _ in range(steps):
        normal, _filled = em.step(normal, _shrinking(shrinkage, training))
    return alone(normal, len(z))


def alone(normal: Normal, count: int) -> Components:
    """The Gaussian as a mixture of one."""
    means, precisions = torch.zeros_like(normal.mean)[None], normal.precision[None]
    return Components.of(normal.mean, means, precisions, means + 1, means.new_full((1,), count))


def with_local(whole: Components, count: int, floor: Tensor, training: Training) -> Components:
    """The first component of `whole`, and up to `count` - 1 others.

    They start from k-means, learn from small batches, and last from all their rows. `floor` is
    added to each of their variances.
    """
    z, shown = training.shown_rows(training.order[: count * ROWS_EACH])
    size = min(len(z), count * BATCH_EACH)
    normal = Normal(whole.centre, whole.precisions[0])
    _, guesses = EM(z[:size], shown[:size], training.backend).step(normal, _shrinking(1, training))
    means, within = _k_means(guesses - whole.centre, count - 1)
    covariance = within.lerp(inverse(whole.precisions[0]), FIRST_WIDTH)
    components = _beside(
        whole, means, covariance.expand(len(means), -1, -1), torch.ones_like(means[:, 0])
    )
    for step in range(BATCH_STEPS):
        batch = torch.arange(step * size, (step + 1) * size, device=z.device) % len(z)
        expected = _expect(components, z[batch], shown[batch], training)
        components = _maximize(components, *expected, floor, fewest=0)
    return _maximize(components, *_expect(components, z, shown, training), floor)


def refit_local(
    whole: Components, components: Components, floor: Tensor, training: Training
) -> Components:
    """One more step, on the known cells, and with `whole` as the first component."""
    expected = _expect(components, training.z, training.known, training)
    return _maximize(components, *expected, floor, whole=whole)


def _k_means(z: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Means that start at the first rows, and the covariance about them.

    A row about as near to several means is shared, so that rounding decides no tie.
    """
    means, softness = z[:count], 0.01 * z.var(0).sum() + TINY
    parts = torch.nn.functional.pad(z, (0, 1), value=1.0).split(BLOCK_CELLS // 8 // count)
    for _ in range(K_MEANS_STEPS):
        lines = torch.cat([2 * means, -means.square().sum(1, keepdim=True)], 1).T / softness
        sums = z.new_zeros(count, len(lines))
        for part in parts:
            odds = part @ lines
            sums += odds.sub_(odds.amax(1, keepdim=True)).clamp_min_(-50).softmax(1).T @ part
        means = (sums[:, :-1] + 1e-6 * means) / (sums[:, -1:] + 1e-6)
    return means, (z.T @ z - sums[:, :-1].T @ (sums[:, :-1] / (sums[:, -1:] + 1e-6))) / len(z)


def _expect(
    components: Components, z: Tensor, observed: Tensor, training: Training
) -> tuple[Tensor, Tensor]:
    """`Components.expect`, in chunks unless a kernel needs none."""
    if kernel := training.backend.kernels.get("expect"):
        return kernel(components, z, observed, z.shape[1])
    (count, width), plan = components.means.shape, Plan.of((~observed).sum(1).clamp_min(1))
    counts, sums = z.new_zeros(count), z.new_zeros(count, width + 1, width + 1)
    budget = BLOCK_CELLS * (1 if z.is_cpu else 64)  # a CPU's cache, or enough to fill a GPU
    budget = min(budget, memory_limit(training.options, z.device) // 64)
    for rows, n_gaps in plan.chunks(lambda n: count + 2 * width**2 + 8 * n**2, budget):
        own = components.expect(z[rows], observed[rows], n_gaps)
        counts, sums = counts + own[0], sums + own[1]
    return counts, sums


def _maximize(
    old: Components,
    counts: Tensor,
    sums: Tensor,
    floor: Tensor,
    fewest: int = FEWEST_ROWS,
    whole: Components | None = None,
) -> Components:
    """The M step, for all but the first component. One with fewer than `fewest` rows is dropped."""
    counts, sums, whole = counts[1:], sums[1:], old if whole is None else whole
    weights, totals = sums[:, -1:, -1] + 1e-6, sums[:, -1, :-1]
    means = totals / weights
    scatters = sums[:, :-1, :-1] - means[:, :, None] * totals[:, None]
    means = means + 1e-6 / weights * old.means[1:]  # one without rows stays where it is
    pooled, prior = scatters.sum(0) / counts.sum().clamp_min(1), 1 + PRIOR_PER_FEATURE * len(floor)
    covariances = (scatters + prior * pooled) / (counts + prior)[:, None, None] + floor.diag()
    if fewest:
        kept = counts >= fewest
        means, covariances, counts = means[kept], covariances[kept], counts[kept]
    else:  # large ones would starve the others while they are still finding their places
        counts = counts.sqrt()
    return _beside(whole, means + old.centre - whole.centre, covariances, counts + 1)


def _beside(whole: Components, means: Tensor, covariances: Tensor, counts: Tensor) -> Components:
    """The first component of `whole`, and then these."""
    variances = torch.nn.functional.pad(covariances.diagonal(0, 1, 2), (0, 0, 1, 0), value=1.0)
    return Components.of(
        whole.centre, torch.cat([whole.means[:1], means]),
        torch.cat([whole.precisions[:1], inverse(covariances)]), variances,
        torch.cat([whole.counts[:1], counts]),
    )  # fmt: skip


def _shrinking(shrinkage: float, training: Training) -> Shrinkage:
    ridge = (shrinkage * training.moments.variance).diag()
    return lambda covariance: covariance + ridge
