"""Distances in float32, which are quick and within a known doubt of the true ones.

About the donors' centre, d² = [w, -2wz] · [r², r] + Σwz². The first vector is a row's *factors*
and the second a donor's *terms*. Their product is its *score*: d² less a constant of the row.
"""

import math

import torch
from torch import Tensor

LEAF = 64  # consecutive donors that are scanned together
REACH = 2.0**40  # from the centre; within it, no score overflows


def middle(donors: Tensor) -> Tensor:
    """A centre about which products cancel little, even with a wild donor: a sample's medians."""
    sample = donors[:: len(donors) // 63 + 1].sort(0).values
    return sample[len(sample) // 2]


def make_terms(donors: Tensor, centre: Tensor, places: int) -> Tensor:
    """(2 · features, places), where the places past the donors hold points out of reach.

    A donor beyond REACH is drawn in, which can only lower its distance from a row within it.
    """
    (count, width), step = donors.shape, max(1, 2**18 // donors.shape[1])
    terms = donors.new_full((2 * width, places), 2 * REACH, dtype=torch.float32)
    for part, into in zip(donors.split(step), terms[width:, :count].split(step, 1), strict=True):
        into.copy_((part - centre).clamp_(-REACH, REACH).T)
    torch.square(terms[width:], out=terms[:width])
    return terms


def floor_under(distances: Tensor, z: Tensor, weights: Tensor) -> Tensor:
    """The least true d² of a donor that was screened at `distances` or more; z is centred."""
    # The terms' sizes sum to at most 5(Σwz² + d²). Each is rounded 4 times, and then added.
    norms, doubt = (weights * z * z).sum(1), 5 * (2 * z.shape[1] + 8) * 2.0**-24
    floor = (distances - doubt * norms) / (1 + doubt) - 1e-30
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


def lowest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` of the least, in any order. The k least lie in the k groups with the least minima."""
    count = scores.shape[1]
    fan = math.gcd(count, 8 if count >= 64 * k else 4)
    if fan == 1 or count < 6 * k:
        return scores.topk(min(k, count), largest=False, sorted=False)
    groups = scores.unflatten(1, (fan, -1))
    _, chosen = lowest(groups.amin(1), k)
    members = groups.gather(2, chosen[:, None].expand(-1, fan, -1))
    values, which = members.flatten(1).topk(k, largest=False, sorted=False)
    starts = torch.arange(0, count, count // fan, device=scores.device)
    return values, (chosen[:, None] + starts[:, None]).flatten(1).gather(1, which)
