"""Optional speed: kernels that replace the plain torch functions."""

import torch

from .._core.backend import Backend
from .._options import Options
from . import cpu, cuda


def choose(options: Options, device: torch.device, pairs: int = 0, cells: int = 0) -> Backend:
    """The back end for one call on `device`, over `cells`, which compares `pairs` of rows.

    A back end that was asked for by name raises if it cannot run. "auto" falls back on torch.
    """
    if options.backend == "numba" or (options.backend == "auto" and device.type == "cpu"):
        return cpu.backend(options, device, pairs, cells)
    if options.backend == "triton" or (options.backend == "auto" and device.type == "cuda"):
        return cuda.backend(options, device)
    return Backend()
