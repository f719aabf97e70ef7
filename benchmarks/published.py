"""torchimpute on three benchmarks that others published, beside their best figures.

    python benchmarks/published.py FOLDER [uci] [energy] [aqi]

The data are public and not in this repository. Put them in FOLDER; absent tables are skipped.

  uci/NAME/data/data.txt    uci/raw_data of github.com/Alleinx/M3-IMPUTE. The last column is a label
  energy/NAME.csv           data/datasets of github.com/ChristopheMuller/benchmark, each converted
                            in R by write.csv(readRDS("NAME.RDS"), "NAME.csv", row.names = FALSE)
  pm25_ground.txt and pm25_missing.txt    data/pm25/SampleData of github.com/LMZZML/PriSTI

Or pack them, as (columns, rows): uci.npz and energy.npz with an array for each table, without
labels, and aqi36.npz with `time`, `ground` (-1 at its gaps) and `hidden`.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from problems import markdown
from scipy.spatial.distance import cdist

import torchimpute

# 10 x MAE of the best of GRAPE, HyperImpute and M3-Impute, from M3-Impute's table of results.
UCI = {
    "yacht": (1.33, "M3-Impute"), "concrete": (0.71, "M3-Impute"), "housing": (0.59, "M3-Impute"),
    "energy": (1.31, "M3-Impute"), "ionosphere": (1.01, "M3-Impute"),
    "blood": (0.63, "HyperImpute"), "wine-white": (0.52, "M3-Impute"),
    "breast": (0.33, "HyperImpute"), "iris": (0.82, "M3-Impute"), "diabetes": (1.17, "HyperImpute"),
    "protein": (0.24, "M3-Impute"), "spam": (0.16, "M3-Impute"), "letter": (0.52, "M3-Impute"),
    "cmc": (1.81, "M3-Impute"),
}  # fmt: skip
# The energy distance of mice with trees at these shares of gaps (Grzesiak, Muller, Josse and Näf).
SHARES = 0.1, 0.2, 0.3
ENERGY = {
    "concrete": (0.275, 1.04, 1.702), "enb": (0.265, 0.471, 0.928), "fat": (0.7, 1.15, 1.709),
    "windspeed": (0.315, 0.532, 1.23),
}  # fmt: skip
SPIN_H = 10.89  # the least MAE in Table 1 of Marisca, Cini and Alippi, 2022


def tables(folder, job, names):
    """Those of the named tables that are there, each as (rows, columns)."""
    if (packed := folder / f"{job}.npz").exists():
        return {name: x.T.astype(float) for name, x in np.load(packed).items() if name in names}
    if job == "uci":
        paths = {name: folder / "uci" / name / "data" / "data.txt" for name in names}
        return {name: np.loadtxt(path)[:, :-1] for name, path in paths.items() if path.exists()}
    paths = {name: folder / "energy" / f"{name}.csv" for name in names}
    return {n: pd.read_csv(path).to_numpy(float) for n, path in paths.items() if path.exists()}


def uci(folder):
    """Columns are scaled to [0, 1], and each cell is hidden with a chance of 30%."""
    for name, x in tables(folder, "uci", UCI).items():
        span = np.ptp(x, axis=0)
        x, errors = (x - x.min(0)) / (span + (span == 0)), []
        for seed in range(5 if x.size < 25_000 else 1):
            chances = torch.rand(x.size, generator=torch.Generator().manual_seed(seed))
            hidden = chances.numpy().reshape(x.shape) >= 0.7
            errors.append(abs(torchimpute.impute(x, observed=~hidden) - x)[hidden].mean())
        yield name, 10 * np.mean(errors), *UCI[name]


def energy_distance(truth, drawn):
    """n/2 · (2 E|a - b| - E|a - a'| - E|b - b'|), in the true columns' standard deviations."""
    a, b = ((x - truth.mean(0)) / truth.std(0, ddof=1) for x in (truth, drawn))
    return len(a) / 2 * (2 * cdist(a, b).mean() - cdist(a, a).mean() - cdist(b, b).mean())


def energy(folder):
    """One draw should be distributed as the true table is."""
    for name, x in tables(folder, "energy", ENERGY).items():
        for share, theirs in zip(SHARES, ENERGY[name], strict=True):
            distances = []
            for seed in range(6):
                holed = np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)
                generator = torch.Generator().manual_seed(seed)
                (drawn,) = torchimpute.Imputer().fit(holed).sample(holed, 1, generator=generator)
                distances.append(energy_distance(x, drawn))
            yield f"{name}, {share:.0%}", np.mean(distances), theirs, "mice with trees"


def stations(folder):
    """The hourly readings of AQI-36, and the same under the published mask."""
    if (packed := folder / "aqi36.npz").exists():
        data = np.load(packed)
        truth = pd.DataFrame(data["ground"].T, data["time"].astype("datetime64[ns]"), dtype=float)
        return truth[truth >= 0], truth[truth >= 0].mask(data["hidden"].T)
    paths = [folder / f"pm25_{kind}.txt" for kind in ("ground", "missing")]
    return [pd.read_csv(p, index_col="datetime", parse_dates=True) for p in paths if p.exists()]


def aqi(folder):
    """Fitted on eight months, and scored on March, June, September and December."""
    if len(found := stations(folder)) == 2:
        truth, shown = found
        tested = truth.index.month.isin([3, 6, 9, 12])
        filled = torchimpute.Imputer(time=True).fit(truth[~tested])(shown[tested])
        errors = (filled - truth[tested]).abs().where(shown[tested].isna())
        yield "AQI-36", np.nanmean(errors.to_numpy()), SPIN_H, "SPIN-H"


JOBS = {"uci": uci, "energy": energy, "aqi": aqi}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default all")
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"no job {unknown.pop()!r}; choose from {', '.join(JOBS)}")
    warnings.simplefilter("ignore")
    for job in args.jobs or JOBS:
        if not (scores := list(JOBS[job](args.folder))):
            parser.error(f"{args.folder} has no data for {job}; --help says where to get them")
        ratios = np.array([ours / theirs for _, ours, theirs, _ in scores])
        rows = [
            [name, f"{ours:.3g}", f"{theirs:.3g}", method, f"{ours / theirs:.2f}"]
            for name, ours, theirs, method in scores
        ]
        print(markdown([job, "torchimpute", "best published", "by", "ratio"], rows))
        print(f"Mean ratio {ratios.mean():.3f}; better on {sum(ratios < 1)} of {len(ratios)}.\n")


if __name__ == "__main__":
    main()
