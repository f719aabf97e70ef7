"""Check and time the CUDA path, the most valuable job first, in under eight minutes.

It needs a checkout, torch, NumPy and SciPy, and no installation or network. Results go to
results.json as they come, beside the profiles. The exit status is 1 unless every job passes.

To add a job, write a generator that takes the parsed arguments and yields a dict for each result,
and list it in JOBS. Tables of 17 to 32 columns share the kernels that the first job compiles.
"""

import argparse
import platform
import statistics
import sys
import time
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import supervisor
import torch
from generators import sensors, surface, with_gaps
from supervisor import Job
from torch.profiler import DeviceType, ProfilerActivity

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # a checkout is enough

import oracle  # noqa: E402

from torchimpute import Imputer, impute  # noqa: E402

SECONDS = 435  # for all the jobs, which leaves time to import torch from a cold disk
COLUMNS = 32
CHECKED_ROWS = 8  # the oracle takes a second for a row against a million
TOLERANCE = 1e-4  # in standard deviations


def agreement(run):
    """The default method against the oracle, and then against the whole fit on the CPU."""
    yield machine(run.device)
    _, x = table(run, 10_000)
    x = x.double()
    seconds, imputer = timed(lambda: Imputer(keep_rows=True).fit(x), run)
    yield {"what": "first fit, with any compiling", "seconds": seconds}
    yield against_oracle(imputer, x[: 4 * CHECKED_ROWS])
    expected = impute(x.cpu(), backend="torch", keep_rows=True)
    for backend in ["auto", "triton", "torch"] if x.is_cuda else ["auto"]:
        found = impute(x, backend=backend, keep_rows=True)
        yield compared(f"{backend} against the CPU", found, expected)


def default(run):
    """The main job. The smaller table leaves a time if the larger one fails."""
    if not run.small:
        yield from fit_and_fill(run, 100_000, {})
    yield from fit_and_fill(run, 1_000_000, {}, target_seconds=10)


def graph(run):
    """A batch of 256 rows through a layer that holds no rows, and through its CUDA graph."""
    for columns in COLUMNS // 2, COLUMNS:
        truth, x = (each[:, :columns] for each in table(run, 50_000))
        imputer, batch = Imputer(keep_rows=False).fit(x[256:]).eval(), x[:256].clone()
        yield against_oracle(imputer, batch[:CHECKED_ROWS])
        seconds, filled = median_time(partial(imputer, batch), run)
        yield {"what": f"fill 256 x {columns}", "seconds": seconds}
        yield accuracy(filled, truth[:256], batch, 0.9)
        if x.is_cuda:
            with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                filled = imputer(batch)
            batch.copy_(x[-256:])  # other rows than those that it was captured on
            seconds, _ = median_time(captured.replay, run)
            yield {"what": "the same as a graph", "seconds": seconds, "target_seconds": 0.0002}
            yield compared("the graph against a call", filled, imputer(batch))
    yield profile(lambda: imputer(batch), run, "graph")


def layer(run):
    """A batch of 256 rows through a layer that holds rows."""
    truth, x = table(run, 50_000)
    imputer, batch = Imputer(draw=True, keep_rows=True).fit(x[256:]).eval(), x[:256]
    size = f"256 against {len(x) - 256:,}"
    yield against_oracle(imputer, batch[:CHECKED_ROWS])
    seconds, filled = median_time(lambda: imputer(batch), run)
    yield {"what": f"fill {size}", "seconds": seconds, "target_seconds": 0.002}
    yield accuracy(filled, truth[:256], batch)
    seconds, _ = median_time(lambda: imputer(batch.clone().requires_grad_()).sum().backward(), run)
    yield {"what": "fill and backward", "seconds": seconds}
    yield {"what": "draw", "seconds": median_time(lambda: imputer.train()(batch), run)[0]}


def profiles(run):
    """A job of its own, so that a profiler that fails costs no timing."""
    _, x = table(run, 1_000_000)
    imputer, batch = Imputer(keep_rows=True).fit(x[-50_000:]), x[:256]
    imputer(batch)
    yield profile(lambda: imputer(batch), run, "layer")
    for rows in [x] if run.small else [x[: len(x) // 10], x]:  # the second replaces the first
        yield profile(partial(impute, rows), run, "default") | {"rows": len(rows)}


def host(run):
    """An array on the host, streamed through the device."""
    _, x = table(run, 1_000_000)
    imputer, array = Imputer(device=run.device).fit(x[: len(x) // 10]), x.cpu().numpy()
    seconds, expected = timed(lambda: imputer(x), run)
    yield {"what": f"fill {len(x):,} on the device", "seconds": seconds}
    seconds, filled = timed(lambda: imputer(array), run)
    yield {"what": f"fill {len(x):,} from the host", "seconds": seconds}
    yield compared("host against device", filled, expected)


def sequences(run):
    """A batch of 64 series of 48 steps through a fitted layer."""
    count = 4 if run.small else 64
    truth = sensors(48, COLUMNS, 5 * count).astype(np.float32)
    truth, x = (torch.from_numpy(each).to(run.device) for each in (truth, with_gaps(truth)))
    seconds, imputer = timed(lambda: Imputer(time=True).fit(x[count:]), run)
    yield {"what": f"fit {4 * count} series", "seconds": seconds}
    seconds, filled = median_time(lambda: imputer(x[:count]), run)
    yield {"what": f"fill {count} series", "seconds": seconds}
    yield accuracy(filled, truth[:count], x[:count])


def paper(run):
    """The paper's method with a complete reference, beside the obvious way to write it in torch."""
    truth, x = table(run, 1_100_000)
    count = len(x) // 11
    reference, x = truth[count:], x[:count]
    ours, few = partial(impute, reference=reference, method="rlls"), x[:CHECKED_ROWS]
    expected = oracle.published(few.cpu().numpy(), reference.cpu().numpy(), "rlls", 20)[0]
    yield compared("against the oracle", ours(few), expected)
    seconds, filled = timed(lambda: ours(x), run)
    size = f"{count:,} against {len(reference):,}"
    yield {"what": f"fit and fill {size}", "seconds": seconds, "target_seconds": 0.5}
    yield accuracy(filled, truth[:count], x)
    baseline(few, reference)  # loads its libraries
    slower, _ = timed(lambda: baseline(x, reference), run)
    yield {"what": "baseline", "seconds": slower, "ratio": slower / seconds, "target_ratio": 5}


def every_row(run):
    """Neighbours among all the rows, with the kernels and without."""
    yield from fit_and_fill(run, 1_000_000, {"keep_rows": True})
    yield from fit_and_fill(run, 100_000, {"keep_rows": True, "backend": "torch"})


JOBS = [
    Job(agreement, 120),
    Job(default, 120),
    Job(graph, 40),
    Job(layer, 40),
    Job(profiles, 70),
    Job(host, 30),
    Job(sequences, 40),
    Job(paper, 70),
    Job(every_row, 50),
]


def table(run, rows):
    """Float32 rows near a curved surface of 12 dimensions, whole and with 20% missing."""
    truth = surface(max(500, rows // 2000) if run.small else rows, COLUMNS, 12)
    return [torch.from_numpy(each).to(run.device) for each in (truth, with_gaps(truth))]


def fit_and_fill(run, rows, options, **target):
    truth, x = table(run, rows)
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats(run.device)
    seconds, filled = timed(lambda: impute(x, **options), run)
    peak = {"peak_GiB": torch.cuda.max_memory_allocated(run.device) / 2**30} if x.is_cuda else {}
    yield {"what": f"fit and fill {len(x):,} x {COLUMNS}", "seconds": seconds, **target, **peak}
    yield accuracy(filled, truth, x)
    fit, imputer = timed(lambda: Imputer(**options).fit(x), run)
    fill, _ = timed(lambda: imputer(x), run)
    yield {"what": "again, in two calls", "fit_seconds": fit, "fill_seconds": fill}
    yield against_oracle(imputer, x[:CHECKED_ROWS])


def baseline(x, reference, k=20):
    """Ridge with GCV by `cdist`, `topk` and `svd`. Its distances take the mean, 0, for a gap."""
    filled = []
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


def against_oracle(imputer, x):
    expected = oracle.default(x.cpu().numpy(), oracle.learnt(imputer))[0]
    return compared(f"{len(x)} rows against the oracle", imputer(x), expected)


def compared(what, found, expected):
    difference = float((torch.as_tensor(found).cpu() - torch.as_tensor(expected).cpu()).abs().max())
    failure = {} if difference <= TOLERANCE else {"failure": f"{what}: off by {difference:.1e}"}
    return {"what": what, "difference": difference, **failure}


def accuracy(filled, truth, x, most=0.7):
    """Every row's error, which catches a fault in rows that the oracle has no time for."""
    gaps, means = x.isnan(), truth.flatten(0, -2).mean(0)
    rmse, of_means = (
        float((each - truth)[gaps].square().mean() ** 0.5) for each in (filled, means)
    )
    failure = {} if rmse < most * of_means else {"failure": "little better than column means"}
    return {"what": "error", "rmse": rmse, "rmse_of_means": of_means, **failure}


def timed(work, run):
    wait = torch.cuda.synchronize if run.device.type == "cuda" else lambda device: None
    wait(run.device)
    start = time.perf_counter()
    result = work()
    wait(run.device)
    return time.perf_counter() - start, result


def median_time(work, run):
    """Of up to 51 calls or two seconds' worth, after one call that may compile."""
    result, times = work(), []
    while len(times) < (1 if run.small else 51) and sum(times) < 2:
        times.append(timed(work, run)[0])
    return statistics.median(times), result


def profile(work, run, name):
    """Write where the time goes on the device and on the host, and count launches and waits."""
    on_card = run.device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_card]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        seconds, _ = timed(work, run)
    events, path = profiler.key_averages(), run.out / f"profile-{name}.txt"
    orders = [*["self_device_time_total"] * on_card, "self_cpu_time_total"]
    tables = (events.table(sort_by=by, row_limit=40, max_name_column_width=80) for by in orders)
    path.write_text("\n".join(tables))
    kernels = [event for event in events if event.device_type == DeviceType.CUDA]
    counts = {
        "device_seconds": sum(event.self_device_time_total for event in kernels) / 1e6,
        "launches": sum(event.count for event in kernels),
        "waits": sum(event.count for event in events if event.key.endswith("Synchronize")),
    }
    return {"what": path.name, "seconds": seconds, **(counts if on_card else {})}


def machine(device):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = {name: installed.get(name) for name in ("torch", "triton", "numpy")}
    return {"device": name, "python": platform.python_version(), **versions}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for the results")
    parser.add_argument("--only", nargs="+", choices=[job.name for job in JOBS], metavar="JOB")
    parser.add_argument("--small", action="store_true", help="tiny tables, to try the script")
    run = parser.parse_args()
    if run.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; without one, try --device cpu --small")
    run.out.mkdir(parents=True, exist_ok=True)
    jobs = [job for job in JOBS if not run.only or job.name in run.only]
    passed = supervisor.run(jobs, run, run.out / "results.json", SECONDS)
    print(f"The results and profiles are in {run.out}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
