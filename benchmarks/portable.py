"""The portable module beside the imputer that it came from: error, speed and memory.

Each imputer is fitted on all but 256 rows of a table, and fills those. A fifth of the cells are
hidden throughout. The error is an RMSE in column deviations, where a wrong category counts 1.
"""

import argparse
import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from generators import surface, with_gaps
from problems import add_table_arguments, markdown, tables

from torchimpute import Imputer

BATCH = 256
Fill = Callable[[torch.Tensor], torch.Tensor]


def mixed_tables(folder: Path, rows: int) -> Iterator[tuple[str, np.ndarray, list[int]]]:
    """Each Parquet file, with codes for what is not a number, and the positions of those."""
    for path in sorted(folder.glob("*.parquet")):
        frame = pd.read_parquet(path).sample(frac=1, random_state=0)[:rows]
        names = list(frame.select_dtypes(exclude="number"))
        frame[names] = frame[names].apply(lambda column: pd.factorize(column)[0])
        frame[names] = frame[names].replace(-1, np.nan)
        yield path.stem, frame.to_numpy(float), [frame.columns.get_loc(name) for name in names]


def in_onnx_runtime(module: torch.nn.Module, example: torch.Tensor) -> Fill:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path, free = Path(folder, "imputer.onnx"), [{0: torch.export.Dim("rows")}]
        torch.onnx.export(module, (example,), path, dynamic_shapes=free, verbose=False)
        session = onnxruntime.InferenceSession(path, settings)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def milliseconds(fill: Fill, x: torch.Tensor) -> float:
    """The best of three, in CPU time."""
    times = []
    for _ in range(3):
        start = time.process_time()
        fill(x)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def compare(
    truth: np.ndarray, categorical: list[int], onnx: bool, keep_rows: bool = False
) -> list[str]:
    """A table's shape, both errors, the largest difference in a fill, and the times."""
    held = min(BATCH, len(truth) // 3)
    gappy, scale = torch.from_numpy(with_gaps(truth)), np.nanstd(truth, 0) + 1e-12
    imputer, x = (
        Imputer(categorical=categorical, keep_rows=keep_rows).fit(gappy[held:]),
        gappy[:held],
    )
    fills: list[Fill] = [imputer.eval(), imputer.portable(keep_rows=True)]
    if onnx:
        fills.append(in_onnx_runtime(fills[1], x[:2]))

    def apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        sizes = abs(a - b) / scale
        sizes[:, categorical] = np.sign(sizes[:, categorical])
        return sizes[x.isnan().numpy() & ~np.isnan(b)]

    full, *others = (fill(x).numpy() for fill in fills)
    errors = (np.sqrt(np.mean(apart(found, truth[:held]) ** 2)) for found in (full, others[-1]))
    batch, row = x[torch.arange(BATCH) % held], x[x.isnan().any(1)][:1]
    return [
        f"{len(truth) - held:,} × {truth.shape[1]:,}",
        *(f"{error:.4f}" for error in errors),
        f"{np.max([apart(found, full).max() for found in others]):.0e}",
        *(" / ".join(f"{milliseconds(f, rows):,.2f}" for f in fills) for rows in (batch, row)),
    ]


def memory(donors: int, onnx: bool) -> str:
    """What a batch adds to the process's peak. It reads /proc, and so needs Linux."""
    gappy = torch.from_numpy(with_gaps(surface(donors + BATCH, 16, 4)))
    module = Imputer(keep_rows=True).fit(gappy[BATCH:]).portable(keep_rows=True)
    size = sum(buffer.nbytes for buffer in module.buffers())
    fill = in_onnx_runtime(module, gappy[:2]) if onnx else module
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    took = milliseconds(fill, gappy[:BATCH])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return (
        f"{donors:,} × 16: the module holds {size / 1e6:.0f} MB, and {BATCH} rows take "
        f"{took:,.0f} ms and {peak / 1e3:.0f} MB more"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_table_arguments(parser, rows=20_256)
    parser.add_argument("--mixed", type=Path, help="a folder of Parquet tables with categories")
    parser.add_argument("--only", nargs="+", help="the names of the tables to run")
    parser.add_argument("--onnx", action="store_true", help="run in ONNX Runtime too")
    parser.add_argument("--keep-rows", action="store_true", help="use models that hold their rows")
    parser.add_argument("--memory", type=int, metavar="DONORS", help="measure memory instead")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.memory:
        print(memory(args.memory, args.onnx))
        return

    found = [(name, x, []) for name, x in tables(args.data, args.rows).items()]
    found += mixed_tables(args.mixed, args.rows) if args.mixed else []
    ways = "full / portable" + " / ONNX" * args.onnx
    header = ["table", "reference", "RMSE, full", "RMSE, portable", "largest difference"]
    print(markdown([*header, f"{BATCH} rows, ms: {ways}", "1 row, ms"], []), end="")
    for name, truth, categorical in found:
        if name in (args.only or [name]):
            cells = compare(truth, categorical, args.onnx, args.keep_rows)
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
