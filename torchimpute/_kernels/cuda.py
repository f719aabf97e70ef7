"""When the Triton kernels run."""

import dataclasses
import functools
import importlib.util
import warnings

import torch
from torch import Tensor

from .._core import seeded
from .._core.backend import Backend
from .._extras import require
from .._model import fill, fit
from .._model.methods import METHODS
from .._options import Options

OLDEST_CARD = (8, 0)  # the first with float64 products


def backend(options: Options, device: torch.device) -> Backend:
    """The Triton kernels. Under "auto", torch's unless the kernels have proved themselves there."""
    if options.backend == "auto":
        try:
            return _proven(device)
        except torch.OutOfMemoryError:  # says nothing of the kernels, so the next call asks again
            return Backend()
    triton = require("triton", "triton")
    if not triton.knobs.runtime.interpret and not _suitable(device):
        raise RuntimeError(
            f'backend="triton" needs an NVIDIA GPU of compute capability 8.0 or more, and the '
            f'work is on {device}; pass such a device, or use backend="auto"'
        )
    return _kernels()


def _suitable(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= OLDEST_CARD


@functools.cache
def _kernels() -> Backend:
    from .triton import gaussian, local, ridge, search

    return Backend(
        "triton",
        {
            "search": search.prepare,
            "condition": gaussian.condition,
            "solve": ridge.solve,
            "local_ridge": local.predict,
        },
    )


@functools.cache
def _proven(device: torch.device) -> Backend:
    if importlib.util.find_spec("triton") is None or not _suitable(device):
        return Backend()
    try:
        compare(_kernels(), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler, a driver or a wrong answer: torch serves for all
        warnings.warn(
            f"the Triton kernels failed their check on {device} ({type(error).__name__}: {error}), "
            'so the slower torch path runs; backend="torch" skips the check',
            RuntimeWarning,
            stacklevel=2,
        )
        return Backend()
    return _kernels()


@torch.no_grad()
def compare(kernels: Backend, device: torch.device) -> None:
    """Raise unless `kernels` fill a small table as torch does."""
    x = _awkward_table(device)
    for options in (Options(method="rlls"), Options()):
        quick = dataclasses.replace(options, n_neighbors=4)
        model, _ = fit.fit(x, (), quick, Backend(), std=False)
        usual = METHODS[options.method].n_neighbors
        model = model.replace(reference=model.reference.replace(n_neighbors=usual))
        expected, found = (
            fill.explain(x[:32], fill.Filler.prepare(model, options, each))
            for each in (Backend(), kernels)
        )
        torch.testing.assert_close(found.neighbors, expected.neighbors)
        torch.testing.assert_close(found.values, expected.values, rtol=1e-6, atol=1e-6)


def _awkward_table(device: torch.device) -> Tensor:
    """Gaps, copied rows, and a cluster too tight and too far out for the tensor cores to rank."""
    draws = seeded.uniform(300, 2, 32, device=device)
    x = (draws[:, 0, :6] @ (draws[:6, 0] - 0.5)).sin() + draws[:, 0] / 20
    x[::3] = 9 + x[::3] / 1000
    x[-32:] = x[:32]
    x[:32].masked_fill_(draws[:32, 1] < 0.2, torch.nan)
    return x
