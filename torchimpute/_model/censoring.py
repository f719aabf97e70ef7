"""With `censored`: the gaps beyond a limit are filled first, and then serve the others as evidence.

No trial can weigh this estimator against the rest. The cells just above a limit are the only ones
that can be hidden, and the limit itself would be the best fill for them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from torch import Tensor
from torch.special import ndtri

from .._core import copy_masking
from .._core.censored.estimator import Censored
from .._core.censored.learning import fit_censored, moderate
from .._core.columnwise import extremes
from .._core.encodings import Encoding, fit_encoding
from .._core.outliers import find_fences, mask_outliers, no_fences
from .._core.parts import Form, Part
from .._core.seeded import mix, uniforms
from .._core.temporal.clock import Keys
from .._core.trial import HIDDEN_SHARE, MOST_ROWS
from .._core.warp_choice import fit_warp
from .._options import Options, listed
from .._runtime.chunks import memory_limit
from .._tables.settings import Limits
from .bounds import find_bounds

CELL_BYTES = 1024  # of working memory for each feature of a row, besides its matrices


@dataclass(frozen=True, eq=False)
class Censoring(Part):
    name = "censoring"

    encoding: Encoding
    side: Annotated[
        Tensor, Form("columns")
    ]  # 1 below, -1 above, 0 where the column is not censored
    estimator: Censored

    @classmethod
    def fit(
        cls,
        x: Tensor,
        limits: Limits,
        keys: Keys | None,
        categorical: Sequence[int],
        options: Options,
    ) -> Self:
        side, limit = limits.side.to(x.device), limits.limit.to(x.device)
        cells = None if limits.cells is None else limits.cells.to(x.device)
        fences = find_fences(x, categorical)
        x = mask_outliers(x, fences)
        trial = copy_masking.alike(x, HIDDEN_SHARE, MOST_ROWS, empty_rows=False)
        rows, sample, hidden, _ = trial.select(slice(MOST_ROWS))
        encoding = _fit_encoding(x, sample, side, limit, cells, categorical, options)
        encoding = encoding.replace(fences=fences)
        z, observed = encoding.encode(sample)
        live = encoding.scale > 0
        estimator = fit_censored(
            z, observed, hidden[:, encoding.source] & live, side[encoding.source] * live,
            encoding.place(limit[None])[0], None if cells is None else encoding.place(cells[rows]),
            None if keys is None else keys.unit.to(x.device)[rows],
        )  # fmt: skip
        return cls(encoding, side, estimator)

    def explain(
        self, x: Tensor, cells: Tensor | None, keys: Keys | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        """x with its censored gaps filled, and their deviations. Autograd follows the values."""
        values, std = x.clone(), torch.zeros_like(x)
        for rows, part, own, units in self._chunks(x, cells, keys, options):
            limits = None if own is None else self.encoding.place(own)
            z, variance = self.estimator.predict(*self.encoding.encode(part), limits, units)
            filled = self._settle(part, self.encoding.fill_in(part, z[:, 0], variance), own)
            variance = variance.detach().where(self.encoding.scale > 0, torch.inf)
            deviations = self.encoding.deviations(z[:, 0].detach(), variance, x.dtype)
            values[rows] = filled.to(x.device)
            std[rows] = deviations.where(part.isnan() & ~filled.isnan(), 0.0).to(x)
        return values, std

    def draw(
        self,
        x: Tensor,
        cells: Tensor | None,
        keys: Keys | None,
        options: Options,
        seed: Tensor,
        n: int,
        start: int,
    ) -> Tensor:
        """n copies of x with its censored gaps drawn; (n, rows, columns)."""
        out, width = x.expand(n, -1, -1).clone(), self.estimator.model.noise_width
        for rows, part, own, units in self._chunks(x, cells, keys, options, 1 + n // 4):
            draws, places = (
                torch.arange(n, device=part.device)[:, None],
                start + rows.to(part.device),
            )
            stream = mix(seed.to(part.device), draws)
            noise = [ndtri(uniforms(mix(stream, i, places), width)) for i in range(2)]
            z, observed = self.encoding.encode(part)
            shared = None if units is None else ndtri(uniforms(mix(stream, 2, units), z.shape[1]))
            limits = None if own is None else self.encoding.place(own)
            drawn = self.estimator.draw(z, observed, torch.stack(noise, 1), limits, units, shared)
            filled = self.encoding.fill_in(part.repeat(n, 1), drawn.flatten(0, 1))
            out[:, rows] = self._settle(part, filled.view(n, *part.shape), own).to(x.device)
        return out

    def _settle(self, x: Tensor, filled: Tensor, cells: Tensor | None) -> Tensor:
        """Only the censored columns' fills, and none of them past its cell's own limit."""
        if cells is not None:
            filled = cells.to(x.dtype).where(self.side * (filled - cells) > 0, filled)
        return filled.where(x.isnan() & (self.side != 0), x)

    def _chunks(
        self, x: Tensor, cells: Tensor | None, keys: Keys | None, options: Options, cost: int = 1
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None, Tensor | None]]:
        """Rows, their values, their own limits and their units, with each unit in one chunk."""
        device, width = self.side.device, len(self.encoding.source)
        row_bytes = cost * width * (CELL_BYTES + 48 * min(width, 256))
        size = max(1, memory_limit(options, device) // row_bytes)
        if keys is None:
            chunks = (x.isnan() & (self.side != 0).to(x.device)).any(1).nonzero()[:, 0].split(size)
        else:
            units, order = keys.unit.sort(stable=True)
            chunk = torch.searchsorted(units, units) // size
            chunks = order.split(chunk.unique_consecutive(return_counts=True)[1].tolist())
        for rows in filter(len, chunks):
            own = None if cells is None else cells[rows.cpu()].to(device)
            yield (
                rows,
                x[rows].to(device),
                own,
                None if keys is None else keys.unit[rows].to(device),
            )


def _fit_encoding(
    x: Tensor,
    sample: Tensor,
    side: Tensor,
    limit: Tensor,
    cells: Tensor | None,
    categorical: Sequence[int],
    options: Options,
) -> Encoding:
    """Positive censored columns are logged, and the bounds are open on the censored side."""
    given = torch.cat([limit[None], *(() if cells is None else (cells,))])
    least = extremes(x)[0].where(~x.isnan().all(0), torch.inf)
    least = least.minimum(given.nan_to_num(torch.inf).amin(0).where(side > 0, torch.inf))
    numeric = torch.ones_like(side, dtype=torch.bool)
    numeric[list(categorical)] = False
    warp = fit_warp(sample, least.where(least < 1e308, torch.nan), numeric, side != 0)
    encoding = fit_encoding(x, categorical, True, warp, listed(options.ordinal))
    logged, counts = (side != 0) & (least > 0), (~x.isnan()).sum(0)
    scale = moderate(
        encoding.scale, counts[encoding.source], (logged & (counts > 0))[encoding.source]
    )

    (low, high), (lowest, highest) = find_bounds(x, options), no_fences(x)
    if options.bounds in ("auto", "observed"):
        # A column of no negative values keeps to that. Its cells' own limits may lie anywhere.
        low = low.where(side <= 0, lowest.masked_fill(least >= 0, 0.0))
        high = high.where(side >= 0, highest)
        if cells is not None:
            low, high = low.where(side >= 0, lowest), high.where(side <= 0, highest)
    low, high = (
        low.fmax(limit.where(side < 0, torch.nan)),
        high.fmin(limit.where(side > 0, torch.nan)),
    )
    bounds = torch.stack(
        [low.minimum(high).where(side > 0, low), high.maximum(low).where(side < 0, high)]
    )
    return encoding.replace(scale=scale, bounds=bounds.where(side != 0, no_fences(x)))
