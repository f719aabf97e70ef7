"""Each row's gaps side by side, so that rows with different gaps share one batched solve."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gaps:
    index: Tensor  # (rows, n_gaps) a row's unobserved features, then some others as padding
    real: Tensor  # (rows, n_gaps) False at the padding
    width: int

    @staticmethod
    def of(observed: Tensor, n_gaps: int) -> "Gaps":
        index = observed.to(torch.uint8).argsort(dim=1, stable=True)[:, :n_gaps]
        return Gaps(index, ~observed.gather(1, index), observed.shape[1])

    @staticmethod
    def everywhere(observed: Tensor) -> "Gaps":
        """With a place for every feature, in their order, so that nothing has to move."""
        index = torch.arange(observed.shape[1], device=observed.device).expand_as(observed)
        return _InPlace(index, ~observed, observed.shape[1])

    def take(self, table: Tensor) -> Tensor:
        """(rows, m, features) -> (rows, m, n_gaps), with 0 as padding.

        In memory m comes last: a CPU vectorizes the last dimension, and n_gaps is too short.
        """
        index = self.index[..., None].expand(-1, -1, table.shape[1])
        return table.mT.gather(1, index).mul_(self.real[..., None].to(table.dtype)).mT

    def put(self, packed: Tensor) -> Tensor:
        """(rows, m, n_gaps) -> (rows, m, features), with 0 at the observed features."""
        table = packed.new_zeros(*packed.shape[:2], self.width)
        return table.scatter(2, self.index[:, None].expand_as(packed), packed * self.real[:, None])

    def indicators(self) -> Tensor:
        """(rows · n_gaps, features): a product with it sums by feature, in a fixed order."""
        return self.put(torch.diag_embed(self.real.double())).flatten(0, 1)


class _InPlace(Gaps):
    def take(self, table: Tensor) -> Tensor:
        return table * self.real[:, None]

    def put(self, packed: Tensor) -> Tensor:
        return self.take(packed)
