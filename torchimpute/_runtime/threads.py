"""The threads that the CPU kernels run on, which are Python's and not torch's.

Each parallel step of torch's ends at a barrier, where its threads spin. They take the cores that
the kernels want, and on a busy machine each barrier waits for a thread that is not running. So
where torch has only small steps between kernels, it lends them its threads.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

MOST_THREADS = 1024  # they start when they are first needed

_lent: ContextVar[int] = ContextVar("lent", default=0)


def lent() -> int:
    """How many threads torch has lent; 0 if it has kept them."""
    return _lent.get()


def for_kernels() -> int:
    """As many threads as the user allows torch."""
    return lent() or torch.get_num_threads()


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """For the calling thread's work alone. `torch.set_num_threads` would change others' too."""
    count = torch.get_num_threads()
    if threads == count or not hasattr(_torch(), "omp_set_num_threads"):
        yield
        return
    set_mkl = getattr(_torch(), "MKL_Set_Num_Threads_Local", int)
    mkl = set_mkl(threads)
    _torch().omp_set_num_threads(threads)
    try:
        yield
    finally:
        _torch().omp_set_num_threads(count)
        set_mkl(mkl)


@contextmanager
def lent_to_kernels(wanted: bool) -> Iterator[None]:
    """Torch runs on one thread in here."""
    count = torch.get_num_threads()
    if not wanted or count == 1 or not hasattr(_torch(), "omp_set_num_threads"):
        yield
        return
    token = _lent.set(count)
    try:
        with limited_to(1):
            yield
    finally:
        _lent.reset(token)


def share_out(task: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list[Any]:
    """The results of `task` on each item, in order. This thread takes part."""
    if min(threads, len(items)) <= 1:
        return [task(item) for item in items]
    results: list[Any] = [None] * len(items)
    queue = iter(list(enumerate(items)))

    def drain() -> None:
        for number, item in queue:
            results[number] = task(item)

    helpers = list(_enlist(drain, min(threads, len(items)) - 1))
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def side_by_side(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`share_out` among the lent threads, for work in torch and kernels that needs no gradient."""
    if lent() <= 1:
        return [task(item) for item in items]
    inferring = torch.is_inference_mode_enabled()

    def alone(item: Any) -> Any:
        with lent_to_kernels(True), torch.inference_mode(inferring), torch.no_grad():
            token = _lent.set(1)
            try:
                return task(item)
            finally:
                _lent.reset(token)

    return share_out(alone, items, lent())


def _enlist(work: Callable[[], None], count: int) -> Iterator[futures.Future[None]]:
    """Up to `count` helpers. Python closes its pools when the main thread returns.

    Other threads and exit handlers still run after that, and then do all their work themselves.
    """
    try:
        for _ in range(count):
            yield _pool(os.getpid()).submit(work)
    except RuntimeError as error:
        if "shutdown" not in str(error):  # a thread failed to start, with its work already queued
            raise


@cache
def _pool(process: int) -> futures.Executor:
    """Kept, since a new thread would wait while torch's own spin; a forked process has its own."""
    return futures.ThreadPoolExecutor(MOST_THREADS, "torchimpute")


@cache
def _torch() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)
