"""Polars, Dask, Spark and Ray against a single process, on the same cores.

    python benchmarks/engines.py                     # 5,000,000 × 32
    python benchmarks/engines.py --rows 500000 dask ray

The job is to read a folder of Parquet files, fit, fill, and write Parquet. The single process does
it in memory, with Arrow's reader and writer and all the cores. Each engine has two workers, and a
fresh process as its driver. It first does the job on a tenth of the rows, which is its start-up and
is not timed. "Copy" is the time that it takes to read and write the table without filling it.

The driver's peak memory is taken after the tenth and after the whole. It is that of its Python
process, which for Polars holds the workers too, and for Spark does not hold Java.

The table is synthetic: float32 columns that depend on a third as many hidden factors, with 10% of
the cells missing. The ratio's target is 1.5.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from local_engines import STARTERS, Engine

FILES = 20


def write(folder: Path, rows: int, width: int) -> None:
    from generators import surface, with_gaps

    parts = np.array_split(surface(rows, width, width // 3), FILES)
    for name in "whole", "tenth":
        (folder / name).mkdir()
    for number, part in enumerate(parts):
        x, path = with_gaps(part, 0.1, number), folder / "whole" / f"{number:02}.parquet"
        columns = {f"x{j}": pa.array(column, from_pandas=True) for j, column in enumerate(x.T)}
        pq.write_table(pa.table(columns), path)
        if number < FILES // 10:
            shutil.copy(path, folder / "tenth")


@contextmanager
def single():
    def write(table, folder):
        rows = -(-len(table) // FILES)
        ds.write_dataset(
            table, folder, format="parquet", max_rows_per_file=rows, max_rows_per_group=rows
        )

    yield Engine("single", pq.read_table, write, lambda table: table)


def clocks() -> np.ndarray:
    """Seconds on the clock, and on the CPU in this process and all that it has started."""
    own = psutil.Process()
    cpu = sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])
    return np.array([time.perf_counter(), cpu])


def peak() -> float:
    """This process's, in MiB. Linux only."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(name: str, folder: Path) -> dict:
    from torchimpute import Imputer

    found, out = {}, folder / "out"
    with (single if name == "single" else STARTERS[name])() as engine:
        for part in "tenth", "whole":
            start = clocks()
            data = engine.read(folder / part)
            imputer = Imputer(backend="numba", max_reference=100_000, progress=False).fit(data)
            fitted = clocks()
            engine.write(imputer(data), out)
            found |= {"fit": fitted - start, "total": clocks() - start, part: peak()}
            del data
            check(out, folder / part)
            shutil.rmtree(out)
        start = clocks()
        engine.write(engine.read(folder / "whole"), out)
        found["copy"] = clocks() - start
        shutil.rmtree(out)
    return found


def check(out: Path, source: Path) -> None:
    """Every row is there and no cell is null, by the files' own statistics."""
    written, given = ([pq.read_metadata(p) for p in f.glob("*.parquet")] for f in (out, source))
    assert sum(file.num_rows for file in written) == sum(file.num_rows for file in given)
    for file in written:
        for group in map(file.row_group, range(file.num_row_groups)):
            assert not any(group.column(j).statistics.null_count for j in range(file.num_columns))


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engines", nargs="*", default=list(STARTERS), help="all, by default")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--width", type=int, default=32, help="the number of columns")
    given = parser.parse_args()
    print(
        f"| {given.rows:,} × {given.width} | seconds | ratio | of which fit | copy | CPU seconds "
        "| driver's MiB at a tenth | at the whole |\n|---|" + "---:|" * 7
    )
    with tempfile.TemporaryDirectory() as folder:
        alone(write, Path(folder), given.rows, given.width)
        for name in "single", *given.engines:
            own = alone(measure, name, Path(folder))
            seconds, cpu = own["total"]
            if name == "single":
                usual = seconds
            print(
                f"| {'one process' if name == 'single' else name.title()} | {seconds:.1f} "
                f"| {seconds / usual:.2f} | {own['fit'][0]:.1f} | {own['copy'][0]:.1f} "
                f"| {cpu:.1f} | {own['tenth']:,.0f} | {own['whole']:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
