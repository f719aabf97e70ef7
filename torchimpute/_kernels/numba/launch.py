"""Compile kernels, and run them on as many threads as torch may use.

The threads are Python's. Numba's own pool would not do: depending on what is installed, it either
aborts when two threads call it or hangs in a forked process.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from torch import Tensor

from ..._runtime.threads import for_kernels, share_out
from .caching import KernelCache

TASK_WORK = 2**21  # multiply-adds; about what it costs to hand a task to another thread


def kernel(function: Callable[..., Any]) -> Any:
    """An entry point. It is kept on disk."""
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    compiled._cache = KernelCache(function)
    return compiled


_PRIVATE = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_STEP = {**_PRIVATE, "_nrt": False, "fastmath": {"reassoc", "contract"}}

builder = numba.njit(**_PRIVATE)  # a part of a kernel that allocates
step = numba.njit(**_STEP)  # one that does not, and so need not count references to its arrays
inlined = numba.njit(**_STEP, forceinline=True)  # a step that is too short to be worth a call


def array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def optional(table: Tensor | None, width: int, dtype: type) -> np.ndarray:
    """A table that is absent has no rows, so that one compiled kernel serves either way."""
    return np.empty((0, width), dtype) if table is None else array(table)


def launch(
    task: Callable[[slice], Any],
    rows: int,
    row_work: int,
    most_threads: int | None = None,
    tasks_each: int = 8,
) -> list[Any]:
    """The results of `task` on consecutive slices of the rows, in order."""
    threads = min(for_kernels(), most_threads or rows)
    size = max(TASK_WORK // max(row_work, 1), rows // (tasks_each * max(threads, 1))) // 8 * 8 + 8
    slices = [slice(start, start + size) for start in range(0, rows, size)]
    return share_out(task, slices, threads)
