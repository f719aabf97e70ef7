"""The gaps of a vector autoregression: their exact mean and variance, given the other cells.

The model says that W[k] v[t] is standard normal, for v[t] = (y[t], …, y[t - order], inputs[t]).
A stretch's first steps lack some lags, so there is one W[k] for each number k of earlier steps:
`weights` is (order + 1, features, terms). The gaps minimise Σ |W[k] v[t]|². Taken in the order of
time they form a banded system, whose size is the number of gaps and not of cells.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.columnwise import running_sum
from ..._core.linalg.banded import factor_tridiagonal, solve_tridiagonal
from ..._core.linalg.cholesky import inverse_root


class Grid(NamedTuple):
    """Stretches of evenly spaced steps, laid end to end."""

    values: Tensor  # (steps, features) with a first guess at the gaps
    seen: Tensor  # (steps, features)
    inputs: Tensor  # (steps, kinds · features + 1) known regressors by kind, and a constant
    age: Tensor  # (steps,) how many steps of its stretch come before
    left: Tensor  # (steps,) and after

    def terms(self, order: int) -> Tensor:
        """v[t] for each step, with 0 for lags from before its stretch; (steps, terms)."""
        lags = [self.values.roll(k, 0) * (self.age >= k)[:, None] for k in range(order + 1)]
        return torch.cat([*lags, self.inputs], 1)


class System(NamedTuple):
    """Q δ = rhs for the change δ to the first guesses, in blocks as wide as Q's band.

    An entry of Q depends only on its two gaps' features, their lag, and how many steps lie before
    and after the later one. So it is looked up in a table [age, left, lag, feature, feature].
    """

    step: Tensor  # (gaps,)
    feature: Tensor  # (gaps,)
    time: Tensor  # (gaps,) the step, with room between the stretches
    table: Tensor  # its last lag is all zeros, for gaps that do not interact
    entry: Tensor  # (blocks, size, 2 size) places in the table, for Q's lower triangle
    pulls: Tensor  # (gaps, order + 1) rhs from the residuals up to each number of steps later

    @staticmethod
    def of(grid: Grid, weights: Tensor) -> "System":
        n, width, _ = weights.shape
        lags, (step, feature) = grid.age.clamp_max(n - 1), (~grid.seen).nonzero().unbind(1)
        products = weights.mT @ weights[..., : n * width]
        table = products[:, : n * width].reshape(n, n, width, n, width)
        table = torch.einsum("algkpq,kpiqj->algij", _overlaps(weights), table).contiguous()

        terms = grid.terms(n - 1)
        slopes = terms @ products[-1]
        for k in range(n - 1):
            slopes[lags == k] = terms[lags == k] @ products[k]
        ahead = torch.arange(n, device=step.device)
        slopes = slopes[(step[:, None] + ahead) % len(slopes), ahead * width + feature[:, None]]
        pulls = -running_sum(slopes.where(ahead <= grid.left[step, None], 0.0), 1)

        time = step + n * (grid.age == 0).cumsum(0)[step]
        index = torch.arange(len(step), device=step.device)
        size = max(1, int((index - torch.searchsorted(time, time - n + 1)).max()))
        times, features = _blocks(time, size), _blocks(feature, size)
        earlier, other = (torch.cat([t.roll(1, 0), t], 1)[:, None] for t in (times, features))
        lag = (times[..., None] - earlier).clamp_max_(n)
        lag.masked_fill_(torch.ones_like(lag[0], dtype=torch.bool).triu(size + 1), n)
        lag[0, :, :size] = n
        lag.view(-1, 2 * size)[len(step) :] = n
        place = (lags * n + grid.left.clamp_max(n - 1))[step] * (n + 1) * width + feature
        entry = lag.mul_(width).add_(_blocks(place, size)[..., None]).mul_(width).add_(other)
        return System(step, feature, time, table, entry, pulls)

    def blocks(self, anchor: float) -> tuple[Tensor, Tensor, Tensor]:
        """(diagonal, below, rhs), with a pull of precision `anchor` to the first guesses."""
        size = self.entry.shape[1]
        below, diagonal = self.table.take(self.entry).split(size, 2)
        rhs = _blocks(self.pulls[:, -1], size)[..., None]
        return diagonal + anchor * _eye(size, diagonal), below, rhs

    def cells(self, gaps: Tensor, grid: Grid) -> Tensor:
        """One number a gap as (steps, features), with 0 at the seen cells."""
        gaps = gaps.flatten()[: len(self.step)]
        return torch.zeros_like(grid.values).index_put((self.step, self.feature), gaps)


def smooth(grid: Grid, weights: Tensor, anchor: float) -> tuple[Tensor, Tensor]:
    """Each cell's mean and variance given the whole of its stretch; (steps, features).

    `anchor` is the precision of a faint pull to the first guess, which tames explosive models.
    """
    if grid.seen.all():
        return grid.values, torch.zeros_like(grid.values)
    system = System.of(grid, weights)
    shift, inverse, _ = solve_tridiagonal(*system.blocks(anchor))
    return grid.values + system.cells(shift, grid), system.cells(inverse.diagonal(0, 1, 2), grid)


def expected_moments(grid: Grid, weights: Tensor, anchor: float, robust: bool = False) -> Tensor:
    """Σ E[v vᵀ] over the steps with each number of earlier ones; (order + 1, terms, terms).

    If `robust`, a step counts less the larger its residuals are, as under Student's distribution.
    """
    n, width, size = weights.shape
    moments = weights.new_zeros(n, size, size)
    if not grid.seen.all():
        system = System.of(grid, weights)
        shift, inverse, below = solve_tridiagonal(*system.blocks(anchor))
        grid = grid._replace(values=grid.values + system.cells(shift, grid))
        table = torch.zeros_like(system.table)
        table.view(-1).index_add_(0, system.entry.view(-1), torch.cat([below, inverse], 2).view(-1))
        half = torch.einsum("algkpq,algij->kpiqj", _overlaps(weights), table)
        half = half.reshape(n, n * width, n * width)
        moments[:, : n * width, : n * width] = half + half.mT - half * _eye(n * width, half)
    terms, lags = grid.terms(n - 1), grid.age.clamp_max(n - 1)
    if robust:
        counts = grid.seen.sum(1)
        squares = (terms @ weights[-1].T).square().sum(1) / counts.clamp_min(1)
        judged = (counts > 0) & (lags == n - 1)
        weight = 1 / (1 + squares / (squares[judged].mean() + 1e-12))
        terms = terms * (weight / weight[judged].mean()).where(judged, 1.0).sqrt()[:, None]
    return moments + torch.stack([(part := terms[lags == k]).T @ part for k in range(n)])


def forecast(grid: Grid, weights: Tensor, anchor: float) -> tuple[Tensor, Tensor]:
    """Each cell's mean and variance given its stretch up to its own step: the Kalman filter's.

    Cutting a stretch off at a step changes Q only among the *recent* gaps, of the last `order`
    steps. The older ones are eliminated once for all cuts, by Q's Cholesky factor.
    """
    if grid.seen.all():
        return grid.values, torch.zeros_like(grid.values)
    system, order = System.of(grid, weights), len(weights) - 1
    diagonal, below, forward = factor_tridiagonal(*system.blocks(anchor))
    size = diagonal.shape[1]
    factor = torch.nn.functional.pad(torch.cat([below, diagonal], 2).flatten(0, 1), (1, 0))
    cuts = system.time.unique_consecutive()
    starts = torch.searchsorted(system.time, cuts - order + 1)
    counts = torch.searchsorted(system.time, cuts, right=True) - starts
    shift, variance = weights.new_zeros(len(system.time)), weights.new_zeros(len(system.time))
    padded = (counts + 3) // 4 * 4
    for most in padded.unique().tolist():
        for batch in (padded == most).nonzero()[:, 0].split(max(1, 2**19 // (most * size))):
            slots = torch.arange(most, device=batch.device)
            real, start = slots < counts[batch, None], starts[batch, None]
            recent = (start + slots).where(real, start)
            older = start - 1 - torch.arange(size, device=batch.device)
            column = older[:, None] - (recent // size * size - size - 1)[..., None]
            links = factor[recent[..., None], column.clamp_min(0)]

            time, feature = system.time[recent], system.feature[recent]
            left, age = cuts[batch, None] - time, grid.age[system.step[recent]].clamp_max(order)
            lag = (time[..., None] - time[:, None]).clamp_min(0)
            own = system.table[
                age[..., None], left[..., None], lag, feature[..., None], feature[:, None]
            ]
            own = (own - links @ links.mT) * (real[:, None] & real[..., None])
            white = inverse_root(own + anchor * _eye(most, own))
            rhs = (
                system.pulls[recent, left][..., None]
                - links @ forward.flatten()[older.clamp_min(0), None]
            )
            now = real & (left == 0)
            shift = shift.index_put((recent[now],), (white.mT @ (white @ rhs))[..., 0][now])
            variance[recent[now]] = white.square().sum(1)[now]
    return grid.values + system.cells(shift, grid), system.cells(variance, grid)


def _overlaps(weights: Tensor) -> Tensor:
    """1 at [age, left, lag, k, p, q] if a residual of order k holds the two gaps at lags p, q."""
    n = len(weights)
    axes = (torch.arange(size, device=weights.device) for size in (n, n, n + 1, n, n, n))
    age, left, lag, k, p, q = torch.meshgrid(*axes, indexing="ij")
    return ((p <= left) & (q == p + lag) & (k == (age + p).clamp_max(n - 1))).to(weights.dtype)


def _blocks(gaps: Tensor, size: int) -> Tensor:
    return torch.cat([gaps, gaps.new_zeros(-len(gaps) % size)]).view(-1, size)


def _eye(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)
