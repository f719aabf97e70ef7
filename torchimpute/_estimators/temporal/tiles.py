"""Cut long units into tiles at fixed stamps, each with a margin on both sides.

A fill then depends on nothing beyond its tile and margins, wherever a file is cut into chunks, and
memory does not grow with the length of a series.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.batch import Keys
from ..._core.estimator import Chunk
from ..._core.parts import Part
from ..._core.timeline import Timeline, changes, ends, sort_by

MARGIN = 512
HOLES = (128, 64, 32, 16, 8, 4)  # `hole` is the largest at which a fifth of the steps have rows
CYCLES = 7  # on each side of a step, for its seasonal lags
MOST_CELLS = 2**17  # at a time; more would fall out of a CPU's cache
CELL_BYTES = 1024  # that an estimator holds for each


@dataclass(frozen=True, eq=False)
class Tiling(Part):
    name = "tiling"

    origin: float  # the stamp at which a tile starts
    length: int  # steps
    margin: int  # steps
    hole: int  # steps; a longer time without rows is shortened to this

    def is_consistent(self) -> bool:
        return self.length >= 2 * self.margin >= 0 and self.length > 0 and self.hole > 0

    @staticmethod
    def fit(keys: Keys, line: Timeline, step: float, period: int) -> "Tiling":
        assert keys.stamp is not None
        margin = max(MARGIN, min(2 * period, 8 * MARGIN))
        apart = line.step.diff(prepend=line.step[:1])
        hole = next((n for n in HOLES if apart.clamp_max(n).sum() <= 5 * len(apart)), 2)
        start = float(keys.stamp.nan_to_num(torch.inf).min().nan_to_num(posinf=0.0))
        return Tiling(start - step / 3, 8 * margin, margin, hole)

    def lags(self, period: int, causal: bool) -> tuple[int, ...]:
        """The steps back to the same point of nearby cycles."""
        lags = [k * period for k in range(1, CYCLES + 1) if 0 < k * period <= self.margin]
        return (*lags, *(-lag for lag in lags if not causal))

    def places(self, step: Tensor) -> Tensor:
        """Where these steps lie once the long holes between them are shortened."""
        return step.diff(prepend=step[:1]).clamp_max(self.hole).cumsum(0)

    def batches(
        self, line: Timeline, chunk: Chunk, usual: float, causal: bool
    ) -> Iterator[tuple[Tensor, Tensor, Timeline]]:
        """The whole tiles in which the chunk has rows to fill, a few at a time.

        Yields their points, True for those outside the margins, and a timeline with each tile as a
        unit. With `causal` there is no margin ahead.
        """
        where = ((line.stamp - self.origin) / (usual * self.length)).nan_to_num()
        tile, share = where.floor(), self.margin / self.length
        index = torch.arange(len(tile), device=tile.device)
        early, late = (where - tile < share) & (not causal), where - tile > 1 - share
        points = torch.cat([index, index[early], index[late]])
        tiles = torch.cat([tile, tile[early] - 1, tile[late] + 1])
        order = sort_by(line.first[points], tiles, points)
        points, tiles, home = points[order], tiles[order], order < len(index)
        opens = changes(line.first[points]) | changes(tiles)

        first, last = ends(opens)
        wanted = home
        if (kept := chunk.batch.prepared.get("kept")) is not None:
            wanted = home & line.seen(kept[:, None])[points, 0]
        homes = wanted.cumsum(0)
        needed = homes[last] - homes[first] + wanted[first] > 0  # not a tile of margins alone
        points, home, opens = points[needed], home[needed], opens[needed]
        step = line.step[points]
        step = step.diff(prepend=step[:1]).where(~opens, 1).cumsum(0)
        most = max(64, min(MOST_CELLS, chunk.memory // CELL_BYTES) // chunk.z.shape[1])
        batch = self.places(step)[ends(opens)[0]] // most
        counts = batch.unique_consecutive(return_counts=True)[1].tolist()
        for part in zip(*(t.split(counts) for t in (points, home, opens, step)), strict=True):
            points, home, opens, step = part
            yield points, home, Timeline(points[:0], *ends(opens), line.stamp[points], step)
