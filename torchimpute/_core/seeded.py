"""Random numbers as hashes: the same on every call and device, whatever the global seed."""

import math

import numpy as np
import torch
from torch import Tensor


def uniform(*shape: int, device: torch.device) -> Tensor:
    """Uniform numbers that depend on nothing but their shape."""
    places = torch.arange(math.prod(shape), device=device)
    return to_uniform(mix(places, shape[0])).view(shape)


def some_rows(count: int, most: int | None, device: torch.device) -> Tensor:
    """A uniform sample of at most `most` indices below `count`, in ascending order."""
    if most is None or count <= most:
        return torch.arange(count, device=device)
    return uniform(count, device=device).topk(most).indices.sort().values


def sort_keys(keys: Tensor, stable: bool = True) -> tuple[Tensor, Tensor]:
    """`keys.sort` for hashes. NumPy is many times faster, unless many ties must be made stable."""
    if not keys.is_cpu:
        return tuple(keys.sort(stable=True))  # type: ignore[return-value]
    order = keys.numpy().argsort()
    ordered = keys.numpy()[order]
    if stable:
        same = np.r_[False, ordered[1:] == ordered[:-1], False]
        tied = np.flatnonzero(same[1:] | same[:-1])
        order[tied] = order[tied][np.lexsort([order[tied], ordered[tied]])]
    return torch.from_numpy(ordered), torch.from_numpy(order)


def mix(key: Tensor, *counters: Tensor | int) -> Tensor:
    """A new key for each combination of counters, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    for counter in counters:
        key = key + _spaced(counter)
        for shift, factor in (30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15):
            key.bitwise_xor_(_shifted(key, shift)).mul_(factor)
        key.bitwise_xor_(_shifted(key, 31))
    return key


def _spaced(counter: Tensor | int) -> Tensor | int:
    product = (counter + 1) * -0x61C8864680B583EB
    return product if isinstance(product, Tensor) else (product + 2**63) % 2**64 - 2**63


def _shifted(key: Tensor, bits: int) -> Tensor:
    """To the right, as if it had no sign."""
    return (key >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def to_uniform(keys: Tensor) -> Tensor:
    """Uniform numbers strictly between 0 and 1."""
    return (keys & 2**52 - 1).double().add_(0.5).mul_(2.0**-52)


def uniforms(keys: Tensor, count: int) -> Tensor:
    """`count` uniform numbers for each key."""
    return to_uniform(mix(keys[..., None], torch.arange(count, device=keys.device)))
