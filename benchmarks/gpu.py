"""Check and time the CUDA path, beside a plain torch baseline and KNNImputer, in five minutes.

Usage: python benchmarks/gpu.py [--device cpu] [--small] [--only NAME ...] [--tiles]

The tables are float32, with 32 columns and 20% missing. Each contender runs in a process of its
own, so a crash or a hang stops no other. It climbs through subsamples of each job for as long as
it has time, and every ratio compares two runs of the same size: nothing is extrapolated.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from generators import surface, with_gaps

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # a checkout is enough

import oracle  # noqa: E402

from torchimpute import Imputer  # noqa: E402
from torchimpute._model.fill import Filler  # noqa: E402


class Job(NamedTuple):
    method: str
    rows: int | None  # None where the reference fills its own gaps
    reference: int
    fitted: bool  # whether the fit comes before the clock starts
    target: str  # on an H100


JOBS = {
    "rlls": Job("rlls", 100_000, 1_000_000, False, "0.5 s, and 5x the baseline"),
    "layer": Job("auto", 256, 50_000, True, "2 ms"),
    "default": Job("auto", None, 1_000_000, False, "10 s, and the aim is 3 s"),
}
SECONDS = {"triton": 115, "torch": 80, "baseline": 50, "KNNImputer": 40}  # until it is stopped
SHARES = 0.01, 0.03, 0.1, 0.3, 1.0  # of the rows on both sides, so each has ten times the pairs
PEERS = "baseline", "KNNImputer"
CHECKED_ROWS = 8
TOLERANCE = 1e-4  # in deviations


def tables(job, share, device):
    """(truth, x, reference): rows near a curved surface of 12 dimensions."""
    count, rows = (max(160, int(n * share)) for n in (job.reference, job.rows or job.reference))
    truth = surface(count + rows, 32, 12)
    truth, holed = (torch.from_numpy(x).to(device) for x in (truth, with_gaps(truth)))
    if job.rows is None:
        return truth[:rows], holed[:rows], holed[:rows]
    return truth[:rows], holed[:rows], (holed if job.method == "auto" else truth)[rows:]


def baseline(x, reference, k=20):
    """Ridge with GCV by `cdist`, `topk` and `svd`. Its distances take the mean, 0, for a gap."""
    reference, filled = reference.nan_to_num(), []
    for part in x.split(max(1, 2**30 // len(reference))):
        missing, z = part.isnan()[:, None], part.nan_to_num()
        near = reference[torch.cdist(z, reference).topk(k, largest=False).indices]
        u, s, vh = torch.linalg.svd(near * ~missing, full_matrices=False)
        b, squares = u.mT @ (near * missing), s[:, None].square()
        grid = torch.logspace(-8, 1, 37, device=x.device)[:, None]
        alphas = squares.sum(2, keepdim=True) * grid
        unused = alphas / (squares + alphas)
        gcv = (unused.square() * b.square().sum(2)[:, None]).sum(2) / unused.sum(2).square()
        alpha = alphas.gather(1, gcv.argmin(1)[:, None, None])
        guess = (z[:, None] @ vh.mT * s[:, None] / (squares + alpha)) @ b
        filled.append(torch.where(missing, guess, z[:, None])[:, 0])
    return torch.cat(filled)


def fit(name, job, reference):
    """A function that fills rows from the reference."""
    if name == "baseline":
        return partial(baseline, reference=reference)
    if name == "KNNImputer":
        from sklearn.impute import KNNImputer

        peer = KNNImputer(n_neighbors=20).fit(reference.numpy())
        return lambda x: torch.from_numpy(peer.transform(x.numpy()))
    return Imputer(method=job.method, backend=name).fit(reference)


def timed(work, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    wait(device)
    start = time.perf_counter()
    result = work()
    wait(device)
    return time.perf_counter() - start, result


def staged(work, device):
    """The seconds in all and in each stage, with a wait for the device around every stage."""
    spent, stages = Counter(), ("find_neighbors", "guess")
    plain = {name: getattr(Filler, name) for name in stages}

    def clocked(name):
        def stage(*arguments):
            seconds, result = timed(partial(plain[name], *arguments), device)
            spent["search" if name == "find_neighbors" else "estimate"] += seconds
            return result

        return stage

    with mock.patch.multiple(Filler, **{name: clocked(name) for name in stages}):
        seconds, _ = timed(work, device)
    return seconds, {**spent, "other": seconds - spent.total()} if spent else {}


def deviation(imputer, job, x, reference, filled):
    """The largest difference from the float64 NumPy oracle, over the first few rows."""
    x, filled = x[:CHECKED_ROWS].cpu().numpy(), filled[:CHECKED_ROWS].cpu().numpy()
    if job.method == "rlls":
        expected = oracle.published(x, reference.cpu().numpy(), "rlls", 20)[0]
    else:
        expected = oracle.default(x, oracle.learnt(imputer))[0]
    return float(np.abs(filled - expected).max())


def measure(name, job, share, device):
    truth, x, reference = tables(job, share, device)
    ready = fit(name, job, reference) if job.fitted else None

    def work():
        filler = ready or fit(name, job, reference)
        return filler, filler(x)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    seconds, (filler, filled) = timed(work, device)
    facts = {"size": [len(x), len(reference)]}
    facts["rmse"] = float((filled - truth)[x.isnan()].square().mean().sqrt())
    if device.type == "cuda":
        facts["peak"] = torch.cuda.max_memory_allocated(device)
    again, facts["stages"] = staged(work, device)
    seconds = min(seconds, again)  # the first run may have imported or compiled
    if job.fitted and seconds < 0.05:
        seconds = statistics.median(timed(work, device)[0] for _ in range(21))
    if name not in PEERS:
        facts["deviation"] = deviation(filler, job, x, reference, filled)
    return facts | {"seconds": seconds}


def compete(name, shares, device):
    """Print a line of JSON for each run, and go on to the next job after an error."""
    for label, job in JOBS.items():
        try:
            for share in shares[-1:] if job.fitted else shares:
                facts = measure(name, job, share, device)
                print(json.dumps({"job": label, "share": share, **facts}), flush=True)
                if facts["seconds"] > SECONDS[name] / 50:  # the next would take 20 times that
                    break
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            print(json.dumps({"job": label, "failure": failure}), flush=True)


def collect(name):
    """A contender's runs, with a failure for each job that it did not reach."""
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            output, _ = worker.communicate(timeout=SECONDS[name])
            end = f"its process ended with status {worker.returncode}"
        except subprocess.TimeoutExpired:
            worker.kill()
            output, end = worker.communicate()[0], f"stopped after {SECONDS[name]} s"
    runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    unfinished = JOBS.keys() - {run["job"] for run in runs}
    return runs + [{"job": label, "failure": end} for label in unfinished]


def size(run):
    return "{:,} x {:,}".format(*run["size"]) + (" (SUBSAMPLE)" if run["share"] < 1 else "")


def report(label, results):
    """Print one job's results, and return whether every contender ran and agreed."""
    sound, runs = True, {}
    print(f"\n{label}: the target on an H100 is {JOBS[label].target}")
    for name, lines in results.items():
        lines = [line for line in lines if line["job"] == label]
        runs[name] = {line["share"]: line for line in lines if "share" in line}
        for line in lines:
            if "failure" in line:
                print(f"  {name:11}FAILED: {line['failure']}")
                sound = False
    for name, own in runs.items():
        if not own:
            continue
        run = own[max(own)]
        peak = f", peak {run['peak'] / 2**30:.2f} GiB" if "peak" in run else ""
        print(f"  {name:11}{run['seconds']:.4g} s at {size(run)}, RMSE {run['rmse']:.3f}{peak}")
        if name in PEERS:
            continue
        worst = np.max([each["deviation"] for each in own.values()])
        sound &= bool(worst <= TOLERANCE)
        verdict = "agrees with" if worst <= TOLERANCE else "FAILED: differs from"
        print(f"{'':13}{verdict} float64: {worst:.1e} on {CHECKED_ROWS} rows")
        print(" " * 13 + ", ".join(f"{stage} {t:.3g} s" for stage, t in run["stages"].items()))
        for peer in PEERS:
            if common := own.keys() & runs.get(peer, {}).keys():
                ours, theirs = own[max(common)], runs[peer][max(common)]
                print(f"{'':13}{theirs['seconds'] / ours['seconds']:.3g}x {peer} at {size(ours)}")
    return sound


def try_tiles(device):
    """Time the Triton search under other tiles, for `scan.TILES`."""
    from torchimpute._kernels.triton import scan
    from torchimpute._kernels.triton.search import Search

    _, x, reference = tables(JOBS["rlls"], 1.0, device)
    wanted, known = x[:20_000].isnan(), torch.rand_like(reference) < 0.8
    question = x[:20_000].nan_to_num().double(), (~wanted).double(), wanted
    search = partial(Search(reference.double(), known, 65), *question, 2**32)
    for tile in [
        *((128, 64, 8, stages, registers) for stages in (2, 3, 4) for registers in (128, 255)),
        *((64, 64, 4, 2, 128), (64, 64, 4, 3, 168), (128, 32, 4, 3, 168), (128, 64, 4, 3, 255)),
        *((128, 128, 8, 2, 255), (256, 64, 8, 3, 255), (256, 64, 16, 3, 128)),
    ]:
        scan.TILES[32] = scan.Tile(*tile)
        try:
            seconds = min(timed(search, device)[0] for _ in range(3))
            outcome = f"{len(wanted) * len(known) / seconds / 1e9:.0f} G pairs/s"
        except Exception as error:
            outcome = f"FAILED: {error}"
        print(f"{scan.TILES[32]}: {outcome}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--small", action="store_true", help="a tiny subsample, to try the script")
    parser.add_argument("--only", nargs="+", choices=SECONDS, help="the contenders to run")
    parser.add_argument("--tiles", action="store_true", help="time other tiles for the search")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    on_card = args.device.type == "cuda"
    if on_card and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; without one, try --device cpu --small")
    if args.tiles:
        return try_tiles(args.device)
    if args.worker:
        device = torch.device("cpu") if args.worker == "KNNImputer" else args.device
        return compete(args.worker, [0.0002] if args.small else SHARES, device)
    hardware = torch.cuda.get_device_name(args.device) if on_card else "CPU"
    print(f"{hardware}, torch {torch.__version__}", flush=True)
    names = args.only or [name for name in SECONDS if on_card or name != "triton"]
    results = {name: collect(name) for name in names}
    verdicts = [report(label, results) for label in JOBS]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
