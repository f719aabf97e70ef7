"""The command line: files in, files out, and one line for whatever goes wrong."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from .._extras import require
from .._kernels import cpu, store
from .arguments import parse
from .errors import FAILURES, one_line


def main(argv: Sequence[str] | None = None) -> int:
    """Run `torchimpute` with these arguments, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = parse(argv)
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {
        number: signal.signal(number, _terminate)
        for number in signals
        if signal.getsignal(number) != signal.SIG_IGN  # nohup has SIGHUP ignored
    }
    try:
        _compile() if flags.command == "compile" else _run(flags)
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("torchimpute: interrupted", file=sys.stderr)
        return 130
    except FAILURES as error:
        print(f"torchimpute: error: {one_line(error)}", file=sys.stderr)
        return 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0


def _run(flags: Namespace) -> None:
    for module in ("narwhals", "pyarrow", "tqdm"):
        require(module, "cli")
    from . import commands

    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)  # a batch is many lists with no cycles, so collecting wastes time
    try:
        commands.run(flags)
    finally:
        gc.set_threshold(*thresholds)


def _compile() -> None:
    cpu.compile_kernels()
    if not store.has(store.READY):
        raise OSError(
            "the kernels cannot be kept; set NUMBA_CACHE_DIR to a folder that is writable"
        )
    print(f"The CPU kernels are in {store.folder()}.", file=sys.stderr)


def _terminate(number: int, frame: object) -> NoReturn:
    """Unwind, so that unfinished files are removed."""
    sys.exit(128 + number)
