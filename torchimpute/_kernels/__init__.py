"""Optional speed: stages with the same signatures as the plain torch ones."""

import torch

from .._core.stages import Stages
from .._options import Options
from . import cpu, cuda


def choose(options: Options, device: torch.device, cells: int) -> Stages:
    """The stages for one call on `device`, whose reference or rows hold at most `cells` cells.

    A back end that was asked for by name raises if it cannot run. "auto" falls back on torch.
    """
    if options.backend == "numba" or (options.backend == "auto" and device.type == "cpu"):
        return cpu.stages(options, device, cells)
    if options.backend == "triton" or (options.backend == "auto" and device.type == "cuda"):
        return cuda.stages(options, device)
    return Stages()
