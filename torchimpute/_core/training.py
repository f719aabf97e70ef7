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
from .constants import ROUNDING, WIDEST_COVARIANCE
from .encodings.encoding import Encoding
from .holdout.holdout import MOST_ROWS, Holdout, sample_size
from .holdout.ranks import Ranks
from .linalg.gaussian import Moments
from .networks import Networks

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

    def replace(self, **fields: object) -> "Training":
        return dataclasses.replace(self, **fields)  # type: ignore[arg-type]

    @property
    def x(self) -> Tensor:
        return self.batch.x

    @property
    def keys(self) -> Keys:
        assert self.batch.keys is not None
        return self.batch.keys

    @property
    def z(self) -> Tensor:
        return self._encoded[0]

    @property
    def known(self) -> Tensor:
        return self._encoded[1]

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
    def some_rows(self) -> Tensor | slice:
        """The sample's rows, and others by their content, up to `MOST_ROWS`."""
        if len(self.x) <= MOST_ROWS:
            return slice(None)
        keys = Ranks.of(self.x).keys().index_fill(0, self.sample.rows, torch.iinfo(torch.long).min)
        return keys.topk(MOST_ROWS, largest=False).indices

    def encoded(self, holdout: Holdout) -> Holdout:
        """With features for its columns."""
        rows, _, hidden, copies = holdout
        return Holdout(rows, self.z[rows], hidden[:, self.encoding.source], copies)

    @cached_property
    def _encoded(self) -> tuple[Tensor, Tensor]:
        return self.encoding.encode(self.x)
