"""The least few of each row, faster than `topk`. A key is float32 bits << 32 | index.

Read as integers, the bits of numbers that are not negative sort as the numbers do.
"""

import math

import torch
from torch import Tensor

INDEX = 2**32 - 1  # the bits of a key that hold its index


def make_keys(bits: Tensor, index: Tensor) -> Tensor:
    return torch.add(index, bits, alpha=2**32)


def least_keys(keys: Tensor, k: int, *, ordered: bool) -> Tensor:
    """Each row's k least keys. It may shuffle `keys`."""
    if not keys.is_cpu:
        return keys.topk(k, largest=False, sorted=ordered).values
    array = keys.numpy()  # NumPy selects with SIMD, several times faster than torch does
    array.partition(k - 1)
    if ordered:
        array[:, :k].sort()
    return keys[:, :k]


def lowest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k least float32 scores and their places, in any order.

    The negative ones, which are what rounding left of 0, all count as less than the others.
    """
    bits = scores.view(torch.int32)
    places = _lowest_places(bits, min(k, bits.shape[1]))
    return scores.gather(1, places), places


def _lowest_places(bits: Tensor, k: int) -> Tensor:
    """The k least lie in the k groups with the least minima."""
    count = bits.shape[1]
    fan = math.gcd(count, 8 if count >= 64 * k else 4)
    if fan == 1 or count < 16 * k:
        keys = make_keys(bits, torch.arange(count, device=bits.device))
    else:
        chosen = _lowest_places(bits.unflatten(1, (fan, -1)).amin(1), k)
        starts = torch.arange(0, count, count // fan, device=bits.device)
        members = (chosen[:, None] + starts[:, None]).flatten(1)
        keys = make_keys(bits.gather(1, members), members)
    return least_keys(keys, k, ordered=False) & INDEX
