"""When the Triton kernels run."""

import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import seeded
from .._core.backend import Backend
from .._core.estimators.gaussian import condition
from .._core.estimators.local_ridge import LocalRidge
from .._core.linalg.ridge import solve
from .._core.search.neighbors import Search
from .._extras import require
from .._model import fill, fit
from .._model.methods import METHODS
from .._model.model import Model
from .._options import Options
from .._runtime.devices import suits_triton

Result = TypeVar("Result")

# What each kernel is the twin of. One that calls another comes after it, as they are checked.
PLAIN: dict[str, Callable[..., Any]] = {
    "search": Search,
    "condition": condition,
    "solve": solve,
    "local_ridge": LocalRidge.predict,
}


def backend(options: Options, device: torch.device) -> Backend:
    """The Triton kernels. Under "auto", only those that have proved themselves there."""
    if options.backend == "auto":
        try:
            return _proven(device)
        except torch.OutOfMemoryError:  # says nothing of the kernels, so the next call asks again
            return Backend()
    triton = require("triton", "triton")
    if not triton.knobs.runtime.interpret and not suits_triton(device):
        raise RuntimeError(
            f'backend="triton" needs an NVIDIA GPU of compute capability 8.0 or more, and the '
            f'work is on {device}; pass such a device, or use backend="auto"'
        )
    return _kernels()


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
    """The kernels that fill a small table as torch does, each with torch to fall back on."""
    if importlib.util.find_spec("triton") is None or not suits_triton(device):
        return Backend()
    if failures := check(device):
        _warn(f"failed their check on {device}", failures)
    passed = {
        name: _Stage(name, device).guard(_kernels().kernels[name])
        for name in PLAIN
        if name not in failures
    }
    return Backend("triton", passed) if passed else Backend()


@torch.no_grad()
def check(device: torch.device) -> dict[str, str]:
    """What went wrong with each kernel that failed, when it joined those that had passed."""
    x, passed, failures = _awkward_table(device), Backend("triton"), {}
    models = [(_quick_model(x, each), each) for each in (Options(method="rlls"), Options())]

    def explain(kernels: Backend) -> list[fill.Filled]:
        return [fill.explain(x[:32], fill.Filler.prepare(*each, kernels)) for each in models]

    expected = explain(Backend())
    for name in PLAIN:
        try:
            joined = passed._replace(kernels={**passed.kernels, name: _kernels().kernels[name]})
            for ours, theirs in zip(explain(joined), expected, strict=True):
                torch.testing.assert_close(ours.neighbors, theirs.neighbors)
                torch.testing.assert_close(ours.values, theirs.values, rtol=1e-6, atol=1e-6)
            passed = joined
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler, a driver or a wrong answer
            failures[name] = _describe(error)
    return failures


class _Stage:
    """A kernel that passed the check may still fail at another shape. Torch then takes over."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device, self.failed = name, device, False

    def guard(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            return self._attempt(kernel, PLAIN[self.name], arguments)

        def prepare(*donors: Any) -> Callable[..., Tensor]:
            """A search can fail while it is prepared, and also when it is asked."""
            search, spare = call(*donors), functools.cache(lambda: Search(*donors))
            if isinstance(search, Search):
                return search
            return lambda *rows: self._attempt(search, lambda *rows: spare()(*rows), rows)

        return prepare if self.name == "search" else call

    def _attempt(
        self,
        kernel: Callable[..., Result],
        plain: Callable[..., Result],
        arguments: tuple[Any, ...],
    ) -> Result:
        if self.failed:  # a compiler would take seconds to fail again
            return plain(*arguments)
        try:
            return kernel(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = _describe(error)
        result = plain(*arguments)  # if this raises too, the kernel was not to blame
        self.failed = True
        _warn(f"could not run on {self.device}", {self.name: failure})
        return result


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _warn(what: str, failures: dict[str, str]) -> None:
    reasons = "; ".join(dict.fromkeys(failures.values()))
    warnings.warn(
        f"the Triton kernels for {', '.join(failures)} {what} ({reasons}), so the slower torch "
        'path does that work; backend="torch" leaves out Triton altogether',
        RuntimeWarning,
        stacklevel=3,
    )


def _quick_model(x: Tensor, options: Options) -> Model:
    """Fitted with few neighbours, and then given the usual number."""
    model, _ = fit.fit(x, (), dataclasses.replace(options, n_neighbors=4), Backend(), std=False)
    usual = METHODS[options.method].n_neighbors
    return model.replace(reference=model.reference.replace(n_neighbors=usual))


def _awkward_table(device: torch.device) -> Tensor:
    """Gaps, copied rows, and a cluster too tight and too far out for the tensor cores to rank."""
    draws = seeded.uniform(300, 2, 32, device=device)
    x = (draws[:, 0, :6] @ (draws[:6, 0] - 0.5)).sin() + draws[:, 0] / 20
    x[::3] = 9 + x[::3] / 1000
    x[-32:] = x[:32]
    x[:32].masked_fill_(draws[:32, 1] < 0.2, torch.nan)
    return x
