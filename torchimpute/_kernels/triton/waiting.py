"""Say so on stderr, once, when compiling kernels has taken more than a few seconds."""

import sys
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import triton

PATIENCE = 3.0  # seconds, over all the kernels


class Waiting:
    """Triton compiles each variant of a kernel within its first launch, or loads it from disk."""

    def __init__(self) -> None:
        self.launched: set[Hashable] = set()
        self.waited, self.told = 0.0, False

    def __call__(self, variant: Hashable) -> AbstractContextManager[None]:
        """The context for a launch."""
        if self.told or variant in self.launched or triton.knobs.runtime.interpret:
            return nullcontext()
        self.launched.add(variant)
        return self._timed()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """A timer tells during the wait, which is when it helps to know."""
        start, timer = time.monotonic(), threading.Timer(PATIENCE - self.waited, self._tell)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self.waited += time.monotonic() - start

    def _tell(self) -> None:
        if not self.told:
            self.told = True
            print(
                "torchimpute: compiling the GPU kernels can take a minute, and they are then kept "
                'on disk; backend="torch" needs none',
                file=sys.stderr,
            )


announced = Waiting()
