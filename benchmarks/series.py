"""What `time` costs as a series grows, beside the row-wise fill. A fifth of the cells are missing.

    python benchmarks/series.py [--steps N]

Each run is a process of its own, on generated hourly readings of ten sensors.
Then twenty stations that share the weather are filled in long form, and as columns.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from generators import sensors, with_gaps, with_outages
from problems import markdown

from torchimpute import Imputer, impute


def run(steps: int, options: dict) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GiB."""
    x = with_gaps(sensors(steps, 10)[0]).astype(np.float32)
    impute(x[:500], **options)  # loads the kernels
    start = time.perf_counter()
    impute(x, **options)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
    return time.perf_counter() - start, peak


def stations(steps: int, count: int = 20) -> dict[str, float]:
    """The RMSE in outages, on the last third of the steps, of models that saw the others."""
    truth = sensors(steps, count)[0] + 2 * sensors(steps, 1, seed=1)[0]
    wide = pd.DataFrame(with_outages(truth), pd.date_range("2024", periods=steps, freq="h"))
    long = wide.melt(ignore_index=False, var_name="station")
    cut, later = wide.index[2 * steps // 3], slice(2 * steps // 3, None)
    by_station = Imputer(time=True, group="station").fit(long[long.index < cut])
    fills = {
        "long": by_station(long[long.index >= cut]).pivot(columns="station", values="value"),
        "wide": Imputer(time=True).fit(wide[wide.index < cut])(wide[later]),
        "interpolation": wide[later].interpolate(limit_direction="both"),
    }
    gaps = wide[later].isna().to_numpy()
    errors = {name: (own.to_numpy() - truth[later])[gaps] for name, own in fills.items()}
    return {name: float(np.sqrt(np.mean(own**2))) for name, own in errors.items()}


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
    print(
        markdown(["form", "RMSE"], [[name, f"{own:.3f}"] for name, own in stations(3000).items()])
    )


if __name__ == "__main__":
    main()
