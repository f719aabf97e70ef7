"""Decide when the Numba kernels run, and compile them in the background."""

import importlib.util
import os
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from .._core.backend import Backend
from .._extras import require
from .._options import Options
from . import store

LONG_JOB = 2**38  # pairs of rows: torch would take longer over them than the compiler does
# Work is counted in cells. Less than these is not worth loading the kernels, or compiling them.
WORTH_LOADING, WORTH_COMPILING = 2**15, 2**18
CELLS_A_CALL, PAIRS_A_CELL = 2**9, 2**9

# It takes the lock before importing torch, so that many workers starting at once cost little.
SCRIPT = """
import filelock, sys
with filelock.FileLock(sys.argv[1], timeout=0):
    from torchimpute._kernels import cpu
    cpu.compile_kernels()
"""


def backend(options: Options, device: torch.device, pairs: int, cells: int) -> Backend:
    """Under "auto", torch does a process's first small jobs, and any while the kernels compile."""
    global _worked
    if device.type != "cpu":
        raise ValueError(
            f'backend="numba" runs on the CPU and this work is on {device}; pass device="cpu", '
            'or use backend="auto"'
        )
    if options.backend == "numba" or _compiled:
        return compile_kernels()
    _worked += cells + CELLS_A_CALL + pairs // PAIRS_A_CELL
    if _worked < WORTH_LOADING or not _installed():
        return Backend()
    if store.has(store.READY) or (pairs >= LONG_JOB and not store.has(store.FAILED)):
        with suppress(ImportError):  # such as a Numba that is too old for this NumPy
            return compile_kernels()
    if _worked >= WORTH_COMPILING:
        _compile_aside()
    return Backend()


_compiled: list[Backend] = []  # the kernels, once this process has them
_worked = 0  # by torch, in this process


def compile_kernels() -> Backend:
    """The kernels, every one of them loaded from the store or compiled into it."""
    if _compiled:
        return _compiled[0]
    require("numba", "fast")
    try:
        from .numba import kernels

        found = kernels.load()
    except Exception:
        _touch(store.FAILED)
        raise
    _touch(store.READY)
    _compiled.append(found)
    return found


def _touch(name: str) -> None:
    if folder := store.folder():
        with suppress(OSError):
            (folder / name).touch()


@cache
def _installed() -> bool:
    try:
        return importlib.util.find_spec("numba") is not None and bool(store.fingerprint())
    except (ImportError, OSError):  # a broken LLVM
        return False


@cache
def _compile_aside() -> None:
    """Start a process that takes only idle time, and goes on when this one has ended."""
    folder = store.folder()
    if store.has(store.FAILED):
        warnings.warn(
            "the CPU kernels could not be compiled, so the slower torch path runs; "
            '`python -m torchimpute compile` shows why, and backend="torch" does not try',
            RuntimeWarning,
            stacklevel=2,
        )
    elif folder and sys.executable and not getattr(sys, "frozen", False):
        with suppress(OSError):
            _start([sys.executable, "-P", "-c", SCRIPT, str(folder / store.LOCK)], folder)


def _start(command: list[str], folder: Path) -> None:
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    settings = {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(folder.parent), "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
        process_group=0 if os.name == "posix" else None,  # out of the reach of Ctrl-C
        creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
    )
    with suppress(RuntimeError):  # from Python 3.12, no thread starts once the program is ending
        threading.Thread(target=process.wait, daemon=True).start()
    if os.name == "posix":
        os.setpriority(os.PRIO_PROCESS, process.pid, 19)
