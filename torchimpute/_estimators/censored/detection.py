"""Why a cell of a censored column went missing, and what that says about its value.

    P(missing | z) = π + (1 − π) Φ(side · (limit − z) / softness)

`side` is 1 where low values are lost and −1 where high ones are. A softness of 0 is a hard limit,
as in Tobit regression, and π = 1 is an ordinary gap, which says nothing.
"""

import copy
import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from ..._core.linalg.gaussian import Moments, Sites
from ..._core.parts import Form, Part

LEAST_CHANCE = 1e-300
# Normal priors on (limit's distance from the last value in softnesses, log softness, logit π).
START = (0.0, -1.5, -3.5)
TABLE_SPREAD = (3.0, 3.0, 3.0)  # of the table's typical column about START
COLUMN_SPREAD = (2.0, 0.3, 0.3)  # of a column about the typical one
DAMPING = 0.6  # full steps would oscillate, both of the sites and of a hard limit
LONGEST_STEP = 1.0
FEWEST_RANDOM = 0.005  # a smaller π may count as 0
EDGE_ROWS = 30  # n rows cannot tell a softness under this / n from none
SOFTEST_HARD = 0.25
SOFTEST = 1.0  # a softer limit would tell almost nothing, yet the user says that there is one


@dataclass(frozen=True, eq=False)
class Detection(Part):
    """The formula's parameters, each (features,) or, after `for_cells`, (rows, features)."""

    name = "detection"

    side: Annotated[Tensor, Form("features")]  # 1, −1, or 0 where the feature is not censored
    limit: Annotated[Tensor, Form("features")]
    softness: Annotated[Tensor, Form("features")]
    random: Annotated[Tensor, Form("features")]  # π

    def for_cells(self, limits: Tensor | None) -> Self:
        """With a hard limit of its own for each cell where `limits` is not NaN."""
        if limits is None:
            return self
        free = limits.isnan() | (self.side == 0)
        return replace(
            self,
            limit=self.limit.where(free, limits),
            softness=self.softness * free,
            random=self.random * free,
        )

    def log_chance(self, mean: Tensor, variance: Tensor) -> Tensor:
        """log P(missing) for z ~ N(mean, variance)."""
        edge, _ = self._edge(mean, variance)
        terms = torch.broadcast_tensors(self._log_random, self._log_rest + log_ndtr(edge))
        return torch.stack(terms).logsumexp(0)  # `logaddexp` has no second derivative at -inf

    def given_missing(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of z ~ N(mean, variance), given that it went missing."""
        edge, deviation = self._edge(mean, variance)
        near = edge.clamp(-100, 30)  # further out, the truncated moments are lost to rounding
        log_tail = log_ndtr(near)
        hazard = (_log_density(near) - log_tail).exp()
        censored = torch.sigmoid(self._log_rest + log_tail - self._log_random)
        drop = hazard + (near - edge).clamp_min(0)
        narrowing = censored * (hazard * (hazard + near) - (1 - censored) * drop.square())
        slope = variance / deviation
        return mean - self.side * slope * censored * drop, variance - slope.square() * narrowing

    def update(self, sites: Sites, cavity: Moments, gaps: Tensor, damping: float) -> Sites:
        """A step of expectation propagation: the Gaussian sites that stand in for P(missing | z).

        A site may not widen its cavity, since several that did could leave no valid covariance.
        All the sites of a row move at once, so full steps would overshoot.
        """
        mean, variance = cavity
        tilted_mean, tilted_variance = self.given_missing(mean, variance)
        total = 1 / tilted_variance.minimum(variance)
        wanted = total - 1 / variance, total * tilted_mean - mean / variance
        return Sites(
            *(old.lerp(new, damping) * gaps for old, new in zip(sites, wanted, strict=True))
        )

    def draw(self, mean: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
        """A draw of z ~ N(mean, variance) given that it went missing, from two standard normals.

        A cell is censored when y = z + softness · ε is past the limit. `noise[0]` picks y through
        its quantile function, and `noise[1]` picks z given y.
        """
        edge, deviation = self._edge(mean, variance)
        near = edge.clamp_min(-30)
        tail = _cdf(near)
        mass = _cdf(noise[0] * (1 - 2.0 * (self.side < 0))) * (tail + self.random * (1 - tail))
        level = mass.where(mass < tail, tail + (mass - tail) / (self.random + LEAST_CHANCE))
        y = ndtri(level.clamp(LEAST_CHANCE, 1 - 1e-16)) + (edge - near)
        y = y * (1 - 2.0 * (self.side < 0))
        return mean + (variance * y + variance.sqrt() * self.softness * noise[1]) / deviation

    def _edge(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        deviation = (variance + self.softness.square()).sqrt()
        return self.side * (self.limit - mean) / deviation, deviation

    @property
    def _log_random(self) -> Tensor:
        return self.random.log()

    @property
    def _log_rest(self) -> Tensor:
        return (-self.random).log1p()


class DetectionLearner:
    """Fisher scoring for `Detection`, one step at a time beside the model of the values.

    A column's parameters are shrunk to the table's. The limit is measured from the column's last
    observed value in softnesses, which keeps the steps well conditioned as a limit turns hard.
    """

    def __init__(self, z: Tensor, observed: Tensor, side: Tensor, limit: Tensor) -> None:
        """`limit` (features,) holds the limits that were given, and NaN for those to estimate."""
        self.side, self.given, self.observed = side, limit, observed
        self.last = (side * z).where(observed, torch.inf).amin(0).nan_to_num(posinf=0.0)
        self.height = (side * z - self.last) * observed
        self.estimated = (side != 0) & limit.isnan() & observed.any(0)
        self.typical = z.new_tensor(START)
        self.own = z.new_zeros(z.shape[1], 3)

    @property
    def detection(self) -> Detection:
        distance, softness, random = self._parameters()
        limit = self.side * (self.last + distance * softness)
        learnt = Detection(self.side, limit, softness, random.where(self.estimated, 1.0))
        return learnt.for_cells(self.given)

    def step(
        self, mean: Tensor, variance: Tensor, gaps: Tensor, counts: Tensor | None = None
    ) -> Self:
        """Climb the likelihood of the pattern, given the cavities N(mean, variance) at `gaps`.

        A cell may stand for several, or for a fraction of one, by its `counts`.
        """
        scores = self._scores(mean, variance, gaps)  # (features, rows, 3)
        counted = scores if counts is None else scores * counts.T[..., None]
        information, gradient = counted.mT @ scores, counted.sum(1)
        # With few values the likelihood always favours a hard limit. This prior offsets that.
        lean = 1 / (1 + (self._parameters()[1] / SOFTEST_HARD).square())
        gradient[:, 1] += lean * (gaps.any(0) & self.estimated)
        column, table = (mean.new_tensor(s) ** -2 for s in (COLUMN_SPREAD, TABLE_SPREAD))
        inverse = torch.linalg.inv_ex(information + column.diag()).inverse
        pull = (inverse @ (gradient - column * self.own)[..., None])[..., 0]
        share = inverse @ information
        common = torch.linalg.solve_ex(
            column[:, None] * share.sum(0) + table.diag(),
            column * (pull + self.own).sum(0) - table * (self.typical - mean.new_tensor(START)),
        ).result
        moved = copy.copy(self)
        moved.typical = self.typical + _shorten(common)
        moved.own = self.own + _shorten(pull - share @ common)
        moved.typical[1] = moved.typical[1].clamp_max(math.log(SOFTEST))
        return moved

    def hardened(self) -> Self:
        """With hard limits at the last values, if the table's limits are all but hard already.

        Errors with heavy tails look like a slightly soft limit with a few random gaps. Fills near
        the limit would then land on its wrong side.
        """
        softness, random = self.typical[1].exp(), self.typical[2].sigmoid()
        unresolved = min(SOFTEST_HARD, 0.02 + EDGE_ROWS / len(self.observed))
        hard = self.estimated & (softness < unresolved) & (random < FEWEST_RANDOM)
        moved = copy.copy(self)
        moved.given = (self.side * self.last).where(hard, self.given)
        return moved

    def _parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        distance, log_softness, logit = (self.typical + self.own).unbind(1)
        return distance, log_softness.exp(), logit.sigmoid()

    def _scores(self, mean: Tensor, variance: Tensor, gaps: Tensor) -> Tensor:
        """The derivatives of each cell's log chance of being observed or missing, as it is."""
        distance, softness, random = self._parameters()
        height = (self.side * mean - self.last).where(gaps, self.height)
        deviation = (variance * gaps + softness.square()).sqrt()
        edge = (distance * softness - height) / deviation
        lost, kept = random + (1 - random) * _cdf(edge), _cdf(-edge.clamp_max(30))
        density = _log_density(edge.clamp_max(30)).exp()
        by_edge = density * torch.where(gaps, (1 - random) / lost, -1 / kept)
        by_random = random * torch.where(gaps, (1 - random) * kept / lost, -1.0)
        ratio = softness / deviation
        scores = [by_edge * ratio, by_edge * ratio * (distance - edge * ratio), by_random]
        used = (gaps | self.observed) & self.estimated
        return (torch.stack(scores, 2) * used[..., None]).transpose(0, 1)


def _shorten(step: Tensor) -> Tensor:
    step = DAMPING * step
    return step / (step.norm(dim=-1, keepdim=True) / LONGEST_STEP).clamp_min(1)


def _cdf(x: Tensor) -> Tensor:
    """Φ(x). `ndtr` rounds to 0 below −8."""
    return torch.erfc(-x / math.sqrt(2)) / 2


def _log_density(x: Tensor) -> Tensor:
    return -(x.square() + math.log(2 * math.pi)) / 2
