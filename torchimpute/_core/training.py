"""The table that is being fitted, with its holdout. Each part is worked out when it is needed."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._options import Options
from .backend import Backend
from .batch import Batch, Keys, Limits
from .columnwise import moments
from .constants import BLOCK_CELLS, MOST_LEARNT, ROUNDING, WIDEST_COVARIANCE
from .encodings.encoding import Encoding
from .holdout.duplicates import occurrences
from .holdout.holdout import MOST_ROWS, Holdout, sample_size
from .holdout.ranks import Ranks
from .linalg.gaussian import Moments
from .networks import Networks
from .seeded import mix, sort_keys

if TYPE_CHECKING:
    from .stage import Stage


@dataclass(frozen=True)
class Training:
    batch: Batch  # without its outliers
    numbers: Tensor  # (rows,) each row's number in the table that the user gave
    limits: Limits | None
    encoding: Encoding
    hide: Callable[[], Holdout]  # the same on every call
    options: Options
    backend: Backend
    lasting: bool  # whether the model will be asked for more than this table's fills
    given: Tensor | None = None  # x with its outliers
    networks: Networks | None = None
    fit_another: Callable[[Batch], "Stage"] | None = None  # of a table of numbers, by this method
    ranks: Callable[[], Ranks] | None = None  # of x, if `hide` may have them already

    def replace(self, **fields: object) -> "Training":
        return dataclasses.replace(self, **fields)  # type: ignore[arg-type]

    @property
    def x(self) -> Tensor:
        return self.batch.x

    @property
    def keys(self) -> Keys:
        assert self.batch.keys is not None
        return self.batch.keys

    @cached_property
    def z(self) -> Tensor:
        return self.encoding.encode(self.x)[0]

    @cached_property
    def known(self) -> Tensor:
        return self.encoding.observed(self.x)

    def known_rows(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """z and `known` for some rows. A long table is not encoded whole for them."""
        if "z" in vars(self) or self.x.numel() <= BLOCK_CELLS:
            return self.z[rows], self.known[rows]
        return self.encoding.encode(self.x[rows])

    def shown_rows(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        return self.known_rows(rows)[0], self.shown[rows]

    @property
    def is_narrow(self) -> bool:
        """Whether a features × features matrix can be afforded, and estimated."""
        return len(self.encoding.source) <= min(len(self.x), WIDEST_COVARIANCE)

    @cached_property
    def moments(self) -> Moments:
        """Of each feature's known cells. A constant's variance counts as 1."""
        scale = self.encoding.scale
        if self.encoding.standardized and not len(self.encoding.categorical):
            return Moments(torch.zeros_like(scale), torch.ones_like(scale))
        mean, deviation, _ = moments(self.z.where(self.known, torch.nan))
        return Moments(mean, deviation.square().where(deviation.square() > ROUNDING, 1.0))

    @cached_property
    def holdout(self) -> Holdout:
        """Every row that hides a cell."""
        holdout, varied = self.hide(), self.encoding.scale[self.encoding.first] > 0
        return holdout._replace(hidden=holdout.hidden & varied)

    @cached_property
    def sample(self) -> Holdout:
        """As many of those rows as can be filled several times over."""
        return self.holdout.select(slice(sample_size(len(self.encoding.source))))

    @cached_property
    def shown(self) -> Tensor:
        """`known` without the hidden cells."""
        rows, hidden = self.holdout.rows, self.holdout.hidden[:, self.encoding.source]
        return self.known.index_copy(0, rows, self.known[rows] & ~hidden)

    @cached_property
    def order(self) -> Tensor:
        """The rows, so that any first few are a fair sample. The sample's own come first.

        It follows from their content and not their places, unless the table is too long for that.
        """
        if len(self.x) > 2 * MOST_LEARNT:
            keys = mix(torch.arange(len(self.x), device=self.x.device), 0)
        else:
            keys = (self.ranks() if self.ranks else Ranks.of(self.x)).keys()
            keys = mix(keys, occurrences(keys))
        order, sampled = sort_keys(keys)[1], torch.zeros_like(keys, dtype=torch.bool)
        sampled = sampled.index_fill_(0, self.sample.rows, True)[order]
        return torch.cat([order[sampled], order[~sampled]])

    def first_rows(self, most: int) -> Tensor | slice:
        """The first `most` in `order`, ascending."""
        return slice(None) if len(self.x) <= most else self.order[:most].sort().values

    @property
    def some_rows(self) -> Tensor | slice:
        return self.first_rows(MOST_ROWS)

    def encoded(self, holdout: Holdout) -> Holdout:
        """With features for its columns."""
        rows, _, hidden, copies = holdout
        return Holdout(rows, self.known_rows(rows)[0], hidden[:, self.encoding.source], copies)
