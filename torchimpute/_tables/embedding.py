"""A filled table as a network takes it: standardized numbers, and codes for embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor


class Encoded(NamedTuple):
    """What `Imputer.encode` gives. Each part has its columns in the table's order.

    Attributes:
        numbers: The numeric columns, less the reference's means and over its standard deviations.
        codes: The categories, as long integers below `Imputer.n_codes`. The last of a column's
            codes is for any category that the reference lacks.
        missing: True at the gaps, for every column that is used.
    """

    numbers: Tensor
    codes: Tensor
    missing: Tensor


class Encoder:
    def __init__(self, mean: Tensor, deviation: Tensor, levels: dict[int, Tensor]) -> None:
        """The moments are those of every column, and the `levels` those of the categorical ones."""
        numeric = [j for j in range(len(mean)) if j not in levels]
        self.levels, self.numeric = levels, mean.new_tensor(numeric, dtype=torch.long)
        self.mean, self.deviation = (
            mean[self.numeric],
            deviation.where(deviation > 0, 1.0)[self.numeric],
        )

    def __call__(self, filled: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The numbers and the codes. A gap that was left counts as the mean, or as unseen."""
        mean, deviation = self.mean.to(filled.device), self.deviation.to(filled.device)
        numbers = (
            ((filled[:, self.numeric.to(filled.device)] - mean) / deviation).to(dtype).nan_to_num()
        )
        codes = filled.new_empty(len(filled), len(self.levels), dtype=torch.long)
        for place, (column, known) in enumerate(self.levels.items()):
            cells, levels = filled[:, column].detach().contiguous(), known.to(filled)
            at, after = (torch.searchsorted(levels, cells, right=end) for end in (False, True))
            codes[:, place] = at.where((after > at) & ~cells.isnan(), len(levels))
        return numbers, codes
