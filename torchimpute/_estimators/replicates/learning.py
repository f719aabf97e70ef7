"""Fit `Levels` by EM. y is in deviations of all the readings, and NaN at the gaps."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ..._core.columnwise import quantiles
from ..._core.constants import BLOCK_CELLS, LEAST_VARIANCE
from ..._core.holdout.ranks import Ranks
from ..censored.detection import Detection, DetectionLearner
from .conditions import find_factors
from .levels import Levels

MOST_GROUPS = 6144  # rows times groups, that EM learns from
STEPS, LAST_STEPS = 14, 4  # a limit may turn hard in the last ones
NODES = 48
NOISES = (0.4, 0.63, 1.0, 1.6, 2.5, 4.0)  # times the typical row's deviation
CHANGES = (0.12, 0.3, 0.7)  # the deviation of the levels about the common one, in each kind
# The data cannot show how far under the limit a switched-off level lies, so these are assumed.
OFF_DEPTH, OFF_SPREAD = 1.0, 0.25
SMOOTHING = (0.25, 1.0)  # along the common level: of its prior, and of the noise's given it
SHARES = (0.6, 0.13, 0.13, 0.13, 0.01)  # equal, each of the changes, and switched off
PRIOR_ROWS = 10  # the weight of those shares
MOST_EMPTY = 0.5  # of the rows, that may have been lost whole


def learn(y: Tensor, members: Tensor, limit: Tensor) -> Levels:
    """`limit` (samples,) holds the limits that were given, and NaN for those to estimate."""
    (loadings, noise), nodes = find_factors(y, members), _nodes(y, limit)
    noises = noise * y.new_tensor(NOISES)[:, None].square()
    prior = _normal(nodes, 0 * nodes[: len(noises)], 1.3) / len(noises)

    y = y[Ranks.of(y).keys().topk(min(len(y), MOST_GROUPS // (members.shape[1] + 1))).indices]
    cells = pad(y, (0, 0, 0, prior.numel()), value=torch.nan)  # see `_step`
    learner = DetectionLearner(cells.nan_to_num(), ~cells.isnan(), torch.ones_like(limit), limit)
    model = Levels(
        members, loadings, learner.detection, nodes, noises, prior, y.new_tensor(SHARES),
        _moves(nodes, learner.detection, members.shape[1]),
    )  # fmt: skip
    for step in range(STEPS + LAST_STEPS):
        learner = learner.hardened() if step >= STEPS else learner
        model, learner = _step(model, learner, y)
    return model


def _step(model: Levels, learner: DetectionLearner, y: Tensor) -> tuple[Levels, DetectionLearner]:
    """One step of EM.

    Some software drops a table's empty rows and some adds others, so their count tells nothing.
    y has none, and as many are added here as the model expects.
    """
    size = max(1, BLOCK_CELLS // 4 // (model.members.shape[1] * model.prior.numel() * len(SHARES)))
    *found, empty = (_expected(model, part) for part in (*y.split(size), y[:1] * torch.nan))
    chance = empty[0].exp().clamp_max(MOST_EMPTY)
    joint, lost = (
        empty[i] * len(y) * chance / (1 - chance) + sum(part[i] for part in found) for i in (1, 2)
    )
    shares = normalize(joint.sum((1, 2)) + PRIOR_ROWS * y.new_tensor(SHARES), 1, 0)
    rows = joint.sum(0) + 1 / model.prior.numel()
    near, far = (rows @ _normal(model.nodes, model.nodes, width) for width in SMOOTHING)
    prior = near.sum(0) / near.sum() * far / far.sum(0)

    # The detection learns from the readings, and from the gaps expected at each noise and node.
    mean, variance = (pad(part, (0, 0, len(y), 0)) for part in model.cavities)
    counts, gaps = pad(lost, (0, 0, len(y), 0), value=1.0), pad(lost > 1e-9, (0, 0, len(y), 0))
    for _ in range(2):
        learner = learner.step(mean, variance, gaps, counts)
    moves = _moves(model.nodes, learner.detection, model.members.shape[1])
    model = model.replace(detection=learner.detection, prior=prior, shares=shares, moves=moves)
    return model, learner


def _expected(model: Levels, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' log chance, their count in each state, and their gaps at each noise and node."""
    found, gaps = model.posterior(y.nan_to_num(), ~y.isnan()), y.isnan()[:, None] * model.groups.T
    lost = model.marginals(found).flatten(2).flatten(0, 1).T @ gaps.flatten(0, 1)
    return found.log_chance.sum(), found.joint.sum(0), lost


def _nodes(y: Tensor, limit: Tensor) -> Tensor:
    """The grid of levels. It is finest near the limit, where the chance of a gap changes fast."""
    low, edge, top = quantiles(y.reshape(-1, 1), 0, 0.02, 1)[:, 0]
    low = low.minimum(limit.nan_to_num(torch.inf).min()) - OFF_DEPTH - 3 * OFF_SPREAD
    steps = torch.arange(NODES, device=y.device).double() / (NODES - 1)
    return edge + (low - edge).asinh().lerp((top - edge).asinh(), steps).sinh()


def _moves(nodes: Tensor, detection: Detection, conditions: int) -> Tensor:
    """`Levels.moves`. Of many conditions, a large change or a switch touches only a few."""
    small, medium, large = (_normal(nodes, nodes, spread) for spread in CHANGES)
    depth = (detection.limit - 1.5 * detection.softness).mean() - OFF_DEPTH
    off = _normal(nodes, depth.maximum(nodes[0] + 2 * OFF_SPREAD)[None], OFF_SPREAD)
    # Only a row above the limit can be switched off. The limit alone explains the others' gaps.
    seen = -detection.log_chance(nodes[:, None], nodes.new_tensor(CHANGES[1] ** 2)).expm1().mean(1)
    share = (seen / seen[-1].clamp_min(LEAST_VARIANCE))[:, None] ** 4 / conditions
    some = 2 / conditions
    switched = small.lerp(medium, some).lerp(off, share)
    return torch.stack([small, medium, small.lerp(large, some), switched])


def _normal(nodes: Tensor, means: Tensor, deviation: float) -> Tensor:
    """A normal distribution on the nodes, with no probability of 0; (means, nodes)."""
    logs = torch.gradient(nodes)[0].log() - ((nodes - means[:, None]) / deviation).square() / 2
    return logs.softmax(1).clamp_min(1e-30)
