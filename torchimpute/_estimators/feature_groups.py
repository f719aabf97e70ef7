"""Split a wide table into groups of related features, so that the cost is linear in its width."""

import torch
from torch import Tensor

from .._core.encodings.encoding import Encoding

LARGEST_GROUP = 16
WIDEST_SEARCH = 512  # features compared with one another


def varied_features(encoding: Encoding) -> Tensor:
    """The features that are not constant, or else the first."""
    varied = (encoding.scale > 0).nonzero()[:, 0]
    return varied if len(varied) else varied.new_zeros(1)


def widened(part: Tensor, features: Tensor, width: int, other: int = 0) -> Tensor:
    """From (..., those features) to (..., width), with `other` for the others."""
    if len(features) == width:
        return part
    return part.new_full((*part.shape[:-1], width), other).index_copy(-1, features, part)


def related_features(x: Tensor, largest: int = LARGEST_GROUP) -> tuple[Tensor, ...]:
    """Groups of nearly equal size, each grown from the most correlated of the columns left."""
    groups = []
    for columns in torch.arange(x.shape[1], device=x.device).split(WIDEST_SEARCH):
        part = x[:, columns] / (x[:, columns].norm(dim=0) + 1e-9)
        # Rounding settles the ties between copies of a column in the same way every time.
        likeness = (part.T @ part).square().fill_diagonal_(0).round(decimals=6)
        free = torch.ones_like(columns, dtype=torch.bool)
        for slots in columns.tensor_split(-(-len(columns) // largest)):
            chosen, pull = torch.zeros_like(free), (likeness * free).amax(1)
            for _ in slots:
                best = pull.where(free, -1.0).argmax()
                chosen[best], free[best] = True, False
                pull = likeness[chosen].amax(0)
            groups.append(columns[chosen])
    return tuple(groups)
