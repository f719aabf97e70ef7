"""Find each column's neighbours: the other columns that correlate with it most."""

import torch
from torch import Tensor

WINDOW = 2**13  # candidates for one column, the nearest by position; keeps the cost linear
BLOCK = 128  # columns for each product
CLOSEST = 1e-9  # a share of unexplained variance below this counts as an exact copy


def nearest_columns(filled: Tensor, n_neighbors: int) -> tuple[Tensor, Tensor]:
    """Neighbours and their weights, each (features, K), where K is at most `n_neighbors`.

        weight ∝ odds² - the odds² of the first column left out,    odds = r² / (1 - r²)

    A weight falls to 0 at the edge, so a near tie there changes nothing. A column's weights sum to
    1, or to 0 if it resembles no other.
    """
    width = filled.shape[1]
    centred = filled - filled.mean(0)
    unit = (centred / (centred.norm(dim=0) + CLOSEST)).T.contiguous()
    squares, neighbors = [], []
    for start in range(0, width, BLOCK):
        first = max(0, min(start - WINDOW // 2, width - WINDOW))
        block = (unit[start : start + BLOCK] @ unit[first : first + WINDOW].T).square_()
        block.diagonal(start - first).zero_()  # a column is not its own neighbour
        found, places = block.topk(min(n_neighbors + 1, width))
        squares.append(found)
        neighbors.append(places + first)
    square = torch.cat(squares)
    closeness = (square / (1 - square).clamp_min(CLOSEST)).square()
    if width == 1:
        return torch.cat(neighbors), closeness
    weights, edge = closeness[:, :-1] - closeness[:, -1:], closeness[:, -1:]
    total = weights.sum(1, keepdim=True) + 1e-6 * edge + CLOSEST**2
    return torch.cat(neighbors)[:, :-1], weights / total
