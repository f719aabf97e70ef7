"""What `fit` learns."""

from typing import NamedTuple

import torch
from torch import Tensor

from .encoding import Encoding


class Reference(NamedTuple):
    """Everything that filling a row needs. Its tensors are never changed in place.

    The paper's methods and wide tables have no `precision` or `relevance`. Where no donor has a
    gap there is no `known`. What is absent has no elements.
    """

    encoding: Encoding
    donors: Tensor  # (donors, features)
    known: Tensor  # (donors, features)
    rows: Tensor  # (donors,) each donor's row in the table that was fitted
    bounds: Tensor  # (2, columns) the range of the fills
    alphas: Tensor  # (penalties,) the values of λ that GCV chooses from
    average: Tensor  # (features,) of the observed cells: the fill of a row without neighbours
    mean: Tensor  # (features,) of the Gaussian that pre-fills
    precision: Tensor  # (features, features) its inverse covariance
    relevance: Tensor  # (features, features) row j: how much each feature tells about feature j
    blend: Tensor  # (estimates, features) convex weights
    noise: Tensor  # (3, features) the local variance's gain and floor, and the whole variance

    def tensors(self) -> dict[str, Tensor]:
        """All the tensors by name, in the order of NAMES."""
        return dict(zip(NAMES, (*self.encoding, *self[1:]), strict=True))

    @staticmethod
    def from_tensors(tensors: list[Tensor]) -> "Reference":
        """The inverse of `tensors`."""
        split = len(Encoding._fields)
        return Reference(Encoding(*tensors[:split]), *tensors[split:])

    def to(self, device: torch.device) -> "Reference":
        return Reference.from_tensors([tensor.to(device) for tensor in self.tensors().values()])


NAMES = (*Encoding._fields, *Reference._fields[1:])
