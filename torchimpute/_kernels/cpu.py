"""When the Numba kernels run."""

from functools import cache

import torch

from .._core.stages import Stages
from .._extras import require
from .._options import Options

SMALL = 20_000  # cells; torch is done with such a job before Numba has loaded, let alone compiled


def stages(options: Options, device: torch.device, cells: int) -> Stages:
    if device.type != "cpu":
        raise ValueError(
            f'backend="numba" runs on the CPU and this work is on {device}; pass device="cpu", '
            'or use backend="auto"'
        )
    if options.backend == "numba":
        require("numba", "fast")
    elif cells <= SMALL or not _installed():
        return Stages()
    from . import numba_local, numba_prefill, numba_search

    found = Stages("numba", numba_prefill.condition, numba_search.search)
    if options.method == "lls":
        return found
    return found._replace(
        estimate=numba_local.estimate, slopes=numba_local.summed_slopes, fused=True
    )


@cache
def _installed() -> bool:
    try:
        require("numba", "fast")
    except ImportError:
        return False
    return True
