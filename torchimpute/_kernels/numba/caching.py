"""Numba's cache, kept in the folder that `store.py` names. No fault of it ends a fill."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba.core import caching

from .. import store


class _Locator:
    """The folder's name stamps the sources. It is not made again if someone has removed it."""

    @classmethod
    def from_function(cls, function: Callable[..., Any], path: str) -> "_Locator":
        return cls()

    def get_cache_path(self) -> str:
        return str(store.folder())

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return "kernel"

    def ensure_cache_path(self) -> None:
        pass


class _Implementation(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class KernelCache(caching.FunctionCache):
    _impl_class = _Implementation

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled kernel, or None to have it compiled."""
        context.refresh()
        with suppress(Exception):  # a damaged file raises whatever its bytes lead the unpickler to
            if store.folder() and (found := self._load_overload(signature, context)):
                return found
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            if store.folder():
                self.flush()  # in case it was the index that was damaged
                super().save_overload(signature, compiled)


@cache
def _announce() -> None:
    later = "once" if store.folder() else "in every process; set NUMBA_CACHE_DIR to keep them"
    print(f"torchimpute: compiling the CPU kernels takes about a minute, {later}", file=sys.stderr)
