"""When the Triton kernels run."""

import torch

from .._core.stages import Stages
from .._options import Options


def stages(options: Options, device: torch.device) -> Stages:
    if options.backend == "triton":
        raise RuntimeError('backend="triton" cannot run here; use backend="torch"')
    return Stages()
