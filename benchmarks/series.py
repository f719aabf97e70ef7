"""What `time` costs as a series grows, beside the row-wise fill. A fifth of the cells are missing.

    python benchmarks/series.py [--steps N]

Each run is a process of its own, on generated hourly readings of ten sensors.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from generators import sensors, with_gaps
from problems import markdown

from torchimpute import impute


def run(steps: int, options: dict) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GiB."""
    x = with_gaps(sensors(steps, 10)[0]).astype(np.float32)
    impute(x[:500], **options)  # loads the kernels
    start = time.perf_counter()
    impute(x, **options)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000, help="of the longer series")
    steps, rows = parser.parse_args().steps, []
    for count, options in (steps // 10, {"time": True}), (steps, {"time": True}), (steps, {}):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = process.submit(run, count, options).result()
        rows.append(
            [f"{count:,}", "time" if options else "row-wise", f"{seconds:.1f}", f"{peak:.2f}"]
        )
    print(markdown(["steps", "fill", "seconds", "peak, GiB"], rows))


if __name__ == "__main__":
    main()
