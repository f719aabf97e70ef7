"""Time and peak memory of `torchimpute fill` on a file, and on one ten times as long.

    python benchmarks/streaming.py                  # 500,000 and 5,000,000 rows
    python benchmarks/streaming.py --format csv --rows 20000 --max-reference 2000

Other flags go to `torchimpute fill`. The table is synthetic: float64 columns that depend on a third
as many hidden factors, with 10% of the cells missing, in Parquet row groups of a million rows or
as CSV with four decimals. Each run is a fresh process, and its time includes starting and fitting.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq

GROUP = 1_000_000


def write(path: Path, rows: int, width: int) -> None:
    from generators import surface, with_gaps  # it brings torch, which the parent must not hold

    x = with_gaps(surface(rows, width, width // 3).astype(float), 0.1)
    x = x.round(4) if path.suffix == ".csv" else x
    columns = {f"x{j}": pa.array(column, from_pandas=True) for j, column in enumerate(x.T)}
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(pa.table(columns), path)
    else:
        pq.write_table(pa.table(columns), path, row_group_size=GROUP)


def check(path: Path, rows: int) -> None:
    file = ds.dataset(path, format=path.suffix[1:])
    assert file.count_rows() == rows
    assert all(np.isfinite(batch.to_tensor(null_to_nan=True)).all() for batch in file.to_batches())


def fill(source: Path, target: Path, flags: list[str]) -> tuple[float, float, float]:
    """Seconds on the clock and on the CPU, and peak resident memory in MiB."""
    command = [sys.executable, "-m", "torchimpute", "fill", str(source), "-o", str(target), *flags]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit("the fill failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return (
        time.perf_counter() - start,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * unit / 2**20,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500_000, help="of the shorter file")
    parser.add_argument("--width", type=int, default=10, help="the number of columns")
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    given, flags = parser.parse_known_args()
    results = {}
    # A child's peak counts its parent's, so this process never holds a table.
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, worker:
        source, target = (Path(folder, f"{name}.{given.format}") for name in ("in", "out"))
        for rows in (given.rows, 10 * given.rows):
            worker.submit(write, source, rows, given.width).result()
            if not results:
                fill(source, target, flags)  # so that the kernels are compiled and cached
            results[rows] = fill(source, target, flags)
            worker.submit(check, target, rows).result()
    print("| rows | seconds | CPU seconds | peak memory, MiB |\n|---:|---:|---:|---:|")
    for rows, (seconds, cpu, memory) in results.items():
        print(f"| {rows:,} | {seconds:.1f} | {cpu:.1f} | {memory:,.0f} |")
    short, long = results.values()
    print("| ratio |", *(f"{b / a:.2f} |" for a, b in zip(short, long, strict=True)))


if __name__ == "__main__":
    main()
