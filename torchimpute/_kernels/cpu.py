"""When the Numba kernels run."""

from functools import cache

import torch

from .._core.backend import Backend
from .._extras import require
from .._options import Options

SMALL = 20_000  # cells; torch is done with such a job before Numba has loaded, let alone compiled


def backend(options: Options, device: torch.device, cells: int) -> Backend:
    if device.type != "cpu":
        raise ValueError(
            f'backend="numba" runs on the CPU and this work is on {device}; pass device="cpu", '
            'or use backend="auto"'
        )
    if options.backend == "numba":
        require("numba", "fast")
    elif cells <= SMALL or not _installed():
        return Backend()
    from .numba import gaussian, local, search

    return Backend(
        "numba",
        {
            "search": search.Search,
            "condition": gaussian.condition,
            "slopes": local.slopes,
            **dict.fromkeys(("local_ridge", "rlls", "knn"), local.predict),
        },
        fused=True,
    )


@cache
def _installed() -> bool:
    try:
        require("numba", "fast")
    except ImportError:
        return False
    return True
