"""Time torchimpute on the CPU, side by side with its peers. 20% of the cells are missing.

    python benchmarks/speed.py [JOB ...] [--data FOLDER] [--backend NAME] [--small]

FOLDER holds letter.npz and protein_casp.npz, each with its table as X. Without it, generated
tables of the same shapes stand in. Our times include `fit`, except in `rate` and `latency`.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from generators import surface, with_gaps
from sklearn.datasets import load_breast_cancer
from sklearn.impute import KNNImputer

from torchimpute import Imputer, impute


def best_time(work, runs):
    return min(times(work, runs))


def times(work, runs):
    for _ in range(runs):
        start = time.perf_counter()
        work()
        yield time.perf_counter() - start


def real(args, name, rows, columns):
    """`rows` standardized rows of a table; past its own, they are resampled with jitter."""
    if args.data is None:
        return surface(rows, columns, columns // 2)
    x, rng = np.load(args.data / f"{name}.npz")["X"], np.random.default_rng(0)
    x = ((x - x.mean(0)) / x.std(0)).astype(np.float32)
    if rows <= len(x):
        return x[:rows]
    return rng.choice(x, rows) + 0.02 * rng.standard_normal((rows, columns), np.float32)


def compare(what, ours, peer, name="KNNImputer"):
    print(f"{what}: {ours:.3g} s against {name}'s {peer:.3g} s, {peer / ours:.1f}x")


def paper(args):
    x, rows = surface(24_000 // args.shrink, 32, 12), 4_000 // args.shrink
    x, reference = with_gaps(x[:rows]), x[rows:]
    compare(
        f"rlls, K = 20, {len(x):,} rows against {len(reference):,} x 32",
        best_time(lambda: impute(x, reference, method="rlls", backend=args.backend), 5),
        best_time(lambda: KNNImputer(n_neighbors=20).fit(reference).transform(x), 1),
    )


def table(args):
    x = with_gaps(real(args, "letter", 20_000 // args.shrink, 16))
    compare(
        f"default method, {len(x):,} x 16 as its own reference",
        best_time(lambda: impute(x, backend=args.backend), 5),
        best_time(lambda: KNNImputer().fit_transform(x), 1),
    )


def small(args):
    x = load_breast_cancer().data
    x = with_gaps(((x - x.mean(0)) / x.std(0)).astype(np.float32))
    compare(
        "default method, 569 x 30 as its own reference",
        best_time(lambda: impute(x, backend=args.backend), max(1, 10 // args.shrink)),
        best_time(lambda: KNNImputer().fit_transform(x), max(1, 10 // args.shrink)),
    )


def choice(args):
    """What each setting of `keep_rows` costs and gains, on a linear table and on a curved one."""
    rng, rows = np.random.default_rng(0), 100_000 // args.shrink
    linear = rng.normal(size=(rows, 24)) @ rng.normal(size=(24, 48)) / 5
    linear = (linear + 0.7 * rng.normal(size=linear.shape)).astype(np.float32)
    for name, truth in ("linear", linear), ("curved", surface(rows, 32, 12)):
        x = with_gaps(truth)
        for keep in "auto", False, True:
            start, filled = time.perf_counter(), impute(x, keep_rows=keep, backend=args.backend)
            seconds, errors = time.perf_counter() - start, (filled - truth) / truth.std(0)
            rmse = np.sqrt(np.mean(errors[np.isnan(x)] ** 2))
            size = f"{rows:,} x {x.shape[1]}"
            print(f"{name} {size}, keep_rows={keep!r}: {seconds:.3g} s, RMSE {rmse:.3f}")


def search(args):
    import faiss

    x, rows = surface(120_000 // args.shrink, 32, 12), 20_000 // args.shrink
    x, reference = with_gaps(x[:rows]), x[rows:]
    options = {"method": "knn", "n_neighbors": 64, "backend": args.backend}
    ours = best_time(lambda: impute(x, reference, **options), 5)
    peer = best_time(lambda: faiss.knn(np.nan_to_num(x), reference, 64), 3)
    compare(f"knn, K = 64, {len(x):,} rows against {len(reference):,} x 32", ours, peer, "FAISS")


def rate(args):
    """The search on noise, where no box prunes, beside the machine's matrix product."""
    rng, side = np.random.default_rng(0), 3_000 // args.shrink
    square = rng.standard_normal((side, side), np.float32)
    peak = 2 * side**3 / best_time(lambda: square @ square, 5)
    reference = rng.standard_normal((100_000 // args.shrink, 32), np.float32)
    x = with_gaps(reference[: len(reference) // 10] + rng.standard_normal(32, np.float32))
    imputer = Imputer(method="knn", n_neighbors=64, backend=args.backend).fit(reference)
    pairs = len(x) * len(reference) / best_time(lambda: imputer(x), 3)
    print(
        f"search on 32 columns of noise: {pairs / 1e9:.2f} G pairs/s. A product takes 64 FLOP a "
        f"pair, so that is {64 * pairs / peak:.0%} of NumPy's {peak / 1e9:.0f} GFLOP/s in float32"
    )


def latency(args):
    x = with_gaps(real(args, "letter", 20_000 // args.shrink, 16))
    ours = [Imputer(keep_rows=keep, backend=args.backend).fit(x) for keep in ("auto", False)]
    peer = KNNImputer().fit(x)
    x = x[np.isnan(x).any(1)]
    for size, runs in (1, 200), (256, 20):
        medians = []
        for fill in *ours, peer.transform:
            batches = (x.take(range(i * size, (i + 1) * size), 0, mode="wrap") for i in range(runs))
            medians.append(np.median(list(times(lambda: fill(next(batches)), runs))))  # noqa: B023
        what = f"fitted on {20_000 // args.shrink:,} x 16, median for a batch of {size}"
        compare(what, medians[0], medians[2])
        compare(f"{what}, without rows", *medians[1:])


def growth(args):
    found = []
    for rows in 50_000, 500_000, 1_000_000:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = process.submit(grow, args, rows // args.shrink).result()
        found.append(seconds)
        print(
            f"default method, {rows // args.shrink:,} x 9: {seconds:.3g} s, "
            f"{seconds / found[0]:.1f}x the first; the process peaked at {peak / 2**30:.2f} GiB"
        )


def grow(args, rows):
    x = with_gaps(real(args, "protein_casp", rows, 9))
    impute(x[:5_000], backend=args.backend)  # loads the kernels
    seconds = best_time(lambda: impute(x, backend=args.backend), 3 if rows < 100_000 else 1)
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def start(args):
    program = """if True:
        import time, torch
        start = time.perf_counter()
        import torchimpute
        x = torch.randn(500, 10).cumsum(1)
        torchimpute.impute(x.where(torch.rand(500, 10) > 0.2, torch.nan))
        print(f"500 x 10 in a new process: {time.perf_counter() - start:.2f} s after import torch")
    """
    subprocess.run([sys.executable, "-c", program], check=True)


# `growth` goes first, because a child's peak memory counts its parent's.
JOBS = {
    job.__name__: job for job in (growth, paper, table, small, choice, search, rate, latency, start)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default all")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--small", dest="shrink", action="store_const", const=100, default=1)
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"no job {unknown.pop()!r}; choose from {', '.join(JOBS)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads", flush=True)
    for name, job in JOBS.items():
        if name in (args.jobs or JOBS):
            job(args)
