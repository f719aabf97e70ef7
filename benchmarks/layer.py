"""What a draw and a gradient cost beside a fill: 256 rows against 20,000 × 16, with 20% gaps."""

import argparse
import itertools
import time

import torch
from generators import surface, with_gaps
from problems import markdown

from torchimpute import Imputer


def costs(backend, device="cpu", reference=20_000, repeats=40, keep_rows=True):
    """The least seconds of each job. They take turns, so that noise falls on them alike."""
    table = torch.from_numpy(with_gaps(surface(reference + 256, 16, 6))).to(device)
    layer, batch = (
        Imputer(draw=True, backend=backend, keep_rows=keep_rows).fit(table[256:]),
        table[:256],
    )
    jobs = {
        "fill": lambda: layer.eval()(batch),
        "draw": lambda: layer.train()(batch),
        "fill and backward": lambda: layer.eval()(batch.clone().requires_grad_()).sum().backward(),
    }
    times = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if table.is_cuda:
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: min(spent) for name, spent in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, rows = parser.parse_args().device, []
    backends = "numba" if device == "cpu" else "triton", "torch"
    for keep_rows, backend in itertools.product((False, True), backends):
        fill, *others = costs(backend, device, keep_rows=keep_rows).values()
        cells = (f"{1000 * other:.1f} ms, {other / fill:.1f}x" for other in others)
        rows.append([str(keep_rows), backend, f"{1000 * fill:.2f} ms", *cells])
    print(markdown(["keep_rows", "back end", "fill", "draw", "fill and backward"], rows))


if __name__ == "__main__":
    main()
