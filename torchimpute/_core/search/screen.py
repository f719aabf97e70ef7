"""Distances in float32, which are quick and within a known distance of the true ones.

About the donors' centre, d² = [w, -2wz, Σwz²] · [r², r, 1]. The first vector is a row's *factors*
and the second a donor's *terms*. Their rounded product is the donor's *score*.
"""

import torch
from torch import Tensor

LEAF = 64  # consecutive donors that are scanned together
REACH = 2.0**40  # from the centre; within it, no score overflows


def middle(donors: Tensor) -> Tensor:
    """A centre about which products cancel little, even with outliers: a sample's medians."""
    sample = donors[:: len(donors) // 63 + 1].sort(0).values
    return sample[len(sample) // 2]


def make_terms(donors: Tensor, centre: Tensor, places: int) -> Tensor:
    """(2 · features + 1, places), where the places past the donors hold points out of reach.

    A donor beyond REACH is drawn in, which can only lower its distance from a row within it.
    """
    (count, width), step = donors.shape, max(1, 2**18 // donors.shape[1])
    terms = donors.new_full((2 * width + 1, places), 2 * REACH, dtype=torch.float32)
    points = points_in(terms)
    for part, into in zip(donors.split(step), points[:, :count].split(step, 1), strict=True):
        into.copy_((part - centre).clamp_(-REACH, REACH).T)
    torch.square(points, out=terms[:width])
    terms[-1] = 1
    return terms


def points_in(terms: Tensor) -> Tensor:
    """The centred donors, r; (features, places)."""
    return terms[len(terms) // 2 : -1]


def make_factors(z: Tensor, weights: Tensor) -> Tensor:
    """(rows, 2 · features + 1), for centred rows."""
    weighted = weights * z
    return torch.cat([weights, -2 * weighted, (weighted * z).sum(1, keepdim=True)], 1).float()


def floor_under(scores: Tensor, z: Tensor, weights: Tensor) -> Tensor:
    """The least true d² of a donor with such a score or more, for centred rows."""
    # The products' sizes sum to at most 6(Σwz² + d²). Each is rounded 4 times, and then added.
    norms, rounding = (weights * z * z).sum(1), 6 * (2 * z.shape[1] + 8) * 2.0**-24
    floor = (scores - rounding * norms) / (1 + rounding) - 1e-30
    return floor.where((z * weights.sign()).abs().amax(1) <= REACH, -torch.inf)


def score_all(factors: Tensor, terms: Tensor) -> Tensor:
    """Every donor's score for every row; (rows, places).

    The caller may have let float32 products round to TF32 or bfloat16. That setting is shared by
    all threads, so it is only read, and the product is then made in float64.
    """
    scores = factors.new_empty(len(factors), terms.shape[1])
    if _rounds_in_full(terms.device):
        torch.mm(factors, terms, out=scores)  # autocast ignores a call with `out`
        if _rounds_in_full(terms.device):  # another thread may have changed it meanwhile
            return scores
    factors = factors.double()
    for part, into in zip(terms.chunk(8, 1), scores.chunk(8, 1), strict=True):
        into.copy_(factors @ part.double())
    return scores


def _rounds_in_full(device: torch.device) -> bool:
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("none", "ieee")


def score_leaves(factors: Tensor, terms: Tensor, leaves: Tensor) -> Tensor:
    """The scores of the donors in each row's own `leaves`; (rows, leaves · LEAF).

    `embedding_bag` gathers and sums in one pass, and no precision setting applies to it.
    """
    pieces = terms.view(-1, LEAF)  # one term of one leaf
    starts = torch.arange(0, len(pieces), len(pieces) // len(terms), device=terms.device)
    bags = leaves.reshape(-1, 1) + starts
    repeated = factors[:, None].expand(-1, leaves.shape[1], -1).reshape(bags.shape)
    scores = torch.nn.functional.embedding_bag(
        bags, pieces, mode="sum", per_sample_weights=repeated
    )
    return scores.view(len(leaves), -1)
