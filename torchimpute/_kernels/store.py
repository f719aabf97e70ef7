"""Where the compiled CPU kernels are kept, found without importing Numba.

Numba would stamp a kernel with its own file alone, and so run stale code after an upgrade. Here
each folder is named for everything that went into the kernels.
"""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from .._core.linalg import ridge

SOURCES = Path(__file__).with_name("numba")
READY, FAILED, LOCK = "ready", "failed", "lock"  # files in a folder of kernels


@cache
def folder() -> Path | None:
    """The first place that has the kernels, or else the first that can take them."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        homes = [chosen]
    else:  # beside the package, they serve every user of an installation or a container image
        own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        homes = [str(SOURCES / "__pycache__"), own]
    name = f"torchimpute-{fingerprint()}"
    places = [Path(home, name).absolute() for home in homes]
    ready = (place for place in places if os.path.exists(place / READY))
    return next(ready, None) or next(filter(_is_writable, places), None)


def has(name: str) -> bool:
    place = folder()
    return place is not None and os.path.exists(place / name)


def fingerprint() -> str:
    """A hash of the kernels' sources and constants, the compiler, and the processor."""
    from llvmlite import binding

    constants = {name: value for name, value in vars(ridge).items() if name.isupper()}
    compiler = (
        version("numba"),
        version("numpy"),
        binding.llvm_version_info,
        sys.implementation.cache_tag,
    )
    processor = [os.environ.get(f"NUMBA_CPU_{part}") for part in ("NAME", "FEATURES")]
    if None in processor:
        processor.append(binding.get_host_cpu_name())
        with suppress(RuntimeError):  # where LLVM cannot tell, Numba uses none
            processor.append(binding.get_host_cpu_features().flatten())
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.py"))]
    return hashlib.sha256(repr((sources, constants, compiler, processor)).encode()).hexdigest()[:16]


def _is_writable(place: Path) -> bool:
    try:
        place.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=place).close()
    except OSError:
        return False
    return True
