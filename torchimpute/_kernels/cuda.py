"""When the Triton kernels run, and how torch takes over from one that fails."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._core.backend import Backend
from .._extras import require
from .._options import Options
from .._runtime.devices import suits_triton
from .checks import PLAIN, compare, size_class


def backend(options: Options, device: torch.device) -> Backend:
    """The Triton kernels. Under "auto", each is checked against torch and can fall back on it."""
    if options.backend == "auto":
        return _guarded(device)
    triton = require("triton", "triton")
    if not triton.knobs.runtime.interpret and not suits_triton(device):
        raise RuntimeError(
            f'backend="triton" needs an NVIDIA GPU of compute capability 8.0 or more, and the '
            f'work is on {device}; pass such a device, or use backend="auto"'
        )
    return _kernels()


@functools.cache
def _kernels() -> Backend:
    from .triton import local, mixture, ridge, search

    return Backend(
        "triton",
        {
            "search": search.prepare,
            "mixture": mixture.estimate,
            "solve": ridge.solve,
            "local_ridge": local.predict,
            "slopes": local.slopes,
        },
    )


@functools.cache
def _guarded(device: torch.device) -> Backend:
    if importlib.util.find_spec("triton") is None or not suits_triton(device):
        return Backend()
    try:
        kernels = _kernels().kernels
    except Exception as error:  # such as a Triton that is too old
        _warn("the Triton kernels could not be imported", error)
        return Backend()
    reasons: set[str] = set()
    guards = {name: _Guard(name, kernel, device, reasons) for name, kernel in kernels.items()}
    return Backend("triton", {**guards, "search": guards["search"].prepare_search})


class _Guard:
    """Runs a kernel until it raises or disagrees with torch, and the torch function after that."""

    def __init__(
        self, name: str, kernel: Callable[..., Any], device: torch.device, reasons: set[str]
    ) -> None:
        self.name, self.kernel, self.device = name, kernel, device
        self.reasons = reasons  # shared, so that a missing compiler warns once for all the kernels
        self.checked: set[Hashable] = set()
        self.failed = False

    def __call__(self, *arguments: Any) -> Any:
        def run() -> Any:
            self._check(*arguments)
            return self.kernel(*arguments)

        return self._attempt(run, lambda: PLAIN[self.name](*arguments))

    def prepare_search(self, *donors: Any) -> Callable[..., Tensor]:
        """A search can fail while it is prepared, and also when it is asked."""
        plain = functools.cache(lambda: PLAIN[self.name](*donors))
        prepared = self._attempt(lambda: self.kernel(*donors), plain)

        def search(*rows: Any) -> Tensor:
            def run() -> Tensor:
                self._check(*donors, *rows)
                return prepared(*rows)

            return self._attempt(run, lambda: plain()(*rows))

        return search

    def _check(self, *arguments: Any) -> None:
        if (sizes := size_class(arguments)) not in self.checked:
            compare(self.name, self.kernel, *arguments)
            self.checked.add(sizes)

    def _attempt(self, kernel: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        if self.failed:  # a compiler would take seconds to fail again
            return plain()
        try:
            return kernel()
        except torch.OutOfMemoryError:  # says nothing about the kernel
            raise
        except Exception as error:  # from the compiler, the driver or the check
            failure = error
        result = plain()  # if this raises too, the kernel was not to blame
        self.failed = True
        if repr(failure) not in self.reasons:
            self.reasons.add(repr(failure))
            _warn(f"the Triton kernel for {self.name} failed on {self.device}", failure)
        return result


def _warn(what: str, error: Exception) -> None:
    warnings.warn(
        f"{what} ({type(error).__name__}: {error}), so the slower torch path does that work; "
        'backend="torch" leaves out Triton altogether',
        RuntimeWarning,
        stacklevel=3,
    )
