"""Noise for draws that wanders through a run of gaps, and does not jump from step to step."""

from torch import Tensor

from ..._core.batch import Keys
from ..._core.columnwise import earliest_true, latest_true
from ..._core.estimator import Chunk
from ..._core.noise import Noise, normal_scores
from ..._core.stage import Answer
from ..._core.timeline import Timeline

DOUBLINGS = 9  # a draw remembers the noise of its last 512 rows


def paths_of(chunk: Chunk, answer: Answer, step: float, causal: bool) -> Noise:
    """Each run of gaps is a random path."""
    assert answer.variance is not None
    white = normal_scores(chunk.batch, chunk.z.shape[1]).transpose(0, 1)
    paths = path_noise(white, answer.variance, ~chunk.observed, chunk.keys, step, causal)
    return Noise(paths.transpose(0, 1))


def path_noise(
    noise: Tensor, variance: Tensor, missing: Tensor, keys: Keys, step: float, causal: bool
) -> Tensor:
    """e[t] = ρ e[t - 1] + √(1 - ρ²) noise[t] along each run; still standard normal at every cell.

    The variance beside a known value is what one step adds, so ρ² = 1 - that / variance[t]. This is
    exact for a first-order autoregression. `variance` and `missing` are (rows, features), and
    `noise` may have leading axes too.
    """
    line = Timeline.of(keys, step)
    order = line.point.argsort(stable=True)
    point, gaps, variance = line.point[order], missing[order], variance[order].detach()
    same = line.first[point] == line.first[point].roll(1)
    same[:1] = False
    linked = gaps & gaps.roll(1, 0) & same[:, None]
    edge = variance.gather(0, latest_true(~linked))
    if not causal:
        edge = edge.minimum(variance.gather(0, earliest_true(~linked.roll(-1, 0))))
    apart = (line.step[point] - line.step[point].roll(1)).clamp_min(1)[:, None]
    kept = 1 - edge / variance.maximum(variance.roll(1, 0)).clamp_min(1e-300)
    kept = (kept.clamp(0, 1 - 1e-6) ** apart).where(linked, 0.0)

    path, total = noise[..., order, :] * (1 - kept).sqrt(), 1 - kept
    for doubling in range(DOUBLINGS):
        path = path + kept.sqrt() * path.roll(2**doubling, -2)
        total, kept = total + kept * total.roll(2**doubling, 0), kept * kept.roll(2**doubling, 0)
    return (path / total.sqrt())[..., order.argsort(), :]
