"""The package's own random choices: the same on every call and device, whatever the global seed."""

import torch
from torch import Tensor


def uniform(*shape: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(shape[0])
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu").to(device)


def some_rows(count: int, most: int | None, device: torch.device) -> Tensor:
    """A uniform sample of at most `most` indices below `count`, in ascending order."""
    if most is None or count <= most:
        return torch.arange(count, device=device)
    return uniform(count, device=device).topk(most).indices.sort().values
