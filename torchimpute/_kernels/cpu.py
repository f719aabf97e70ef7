"""When the Numba kernels run."""

import torch

from .._core.stages import Stages
from .._options import Options


def stages(options: Options, device: torch.device, cells: int) -> Stages:
    if options.backend == "numba":
        raise RuntimeError('backend="numba" cannot run here; use backend="torch"')
    return Stages()
