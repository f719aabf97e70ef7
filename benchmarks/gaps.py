"""One table for each kind of gap: torchimpute beside the best of the methods usual for it.

Usage: python benchmarks/gaps.py FOLDER [--plot FILE]

The first table is WDBC. The others are public, and complete Parquet files in FOLDER or below it:

  etth1        the first 4,000 hours of ETTh1 (github.com/zhouhaoyi/ETDataset), with `time`
  produc       Produc of the R package plm, with `group` for the state and `time` for the year
  metabolites  real_data.csv of github.com/WandeRum/GSimp, its complete columns
  nci60        1,500 genes of NCI60 in the R package ISLR
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from generators import with_gaps, with_outages
from matplotlib.figure import Figure
from problems import markdown, tables
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from torchimpute import impute


def row_wise(x, trees=True):
    found = {
        "KNNImputer": KNNImputer().fit_transform(x),
        "IterativeImputer": IterativeImputer(random_state=0).fit_transform(x),
    }
    if trees:
        forest = IterativeImputer(ExtraTreesRegressor(20, random_state=0), max_iter=3)
        found["extra trees"] = forest.fit_transform(x)
    return found


def interpolated(units):
    return np.concatenate([pd.DataFrame(x).interpolate(limit_direction="both") for x in units])


def read(folder, name):
    if not (paths := sorted(folder.rglob(f"{name}.parquet"))):
        raise SystemExit(f"{folder} has no {name}.parquet; --help says where to get it")
    return pd.read_parquet(paths[0])


def random(folder):
    truth = tables(None, 569)["breast_cancer"]
    x = with_gaps(truth)
    return truth, x, impute(x), row_wise(x)


def outages(folder, name="etth1", length=12):
    frame = read(folder, name)
    keys = {key: key for key in ("group", "time") if key in frame}
    frame = frame.sort_values(list(keys))
    values = frame.drop(columns=list(keys))
    truth = ((values - values.mean()) / values.std()).to_numpy(float)
    units = frame["group"].nunique() if "group" in keys else 1
    x = with_outages(truth.reshape(units, -1, truth.shape[1]), 0.15, length)
    frame[values.columns] = flat = x.reshape(truth.shape)
    ours = impute(frame, **keys)[values.columns].to_numpy()
    return truth, flat, ours, row_wise(flat) | {"interpolation": interpolated(x)}


def panels(folder):
    return outages(folder, "produc", length=4)


def limits(folder):
    truth = read(folder, "metabolites").to_numpy(float)
    shares = np.linspace(0.05, 0.4, truth.shape[1])
    x = np.where(truth < np.quantile(truth, shares, axis=0).diagonal(), np.nan, truth)
    least = np.nanmin(x, 0)
    usual = {"half the limit": least / 2, "limit / √2": least / 2**0.5}
    peers = {name: np.log2(np.where(np.isnan(x), fill, x)) for name, fill in usual.items()}
    ours = np.log2(impute(x, censored="below"))
    return np.log2(truth), x, ours, peers | row_wise(np.log2(x), trees=False)


def wide(folder):
    truth = read(folder, "nci60").to_numpy(float)
    x = with_gaps(truth, 0.1)
    by_gene = {f"{name} on genes": fill.T for name, fill in row_wise(x.T, trees=False).items()}
    return truth, x, impute(x), by_gene | {"KNNImputer": KNNImputer().fit_transform(x)}


KINDS = {"Random gaps": random, "Outages": outages, "Panels": panels}
KINDS |= {"Detection limits": limits, "Wide tables": wide}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", metavar="FILE")
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    figure = Figure((12, 3.1), dpi=110, layout="constrained")
    for axes, (kind, problem) in zip(figure.subplots(1, 5), KINDS.items(), strict=True):
        truth, x, ours, peers = problem(args.folder)
        fills = {
            name: ((fill - truth.mean(0)) / truth.std(0))[np.isnan(x)]
            for name, fill in ({"truth": truth, "torchimpute": ours} | peers).items()
        }
        errors = {
            name: np.sqrt(np.mean((fill - fills["truth"]) ** 2)) for name, fill in fills.items()
        }
        best = min(peers, key=errors.get)
        rows.append([kind, f"{errors['torchimpute']:.2f}", best, f"{errors[best]:.2f}"])
        shown = slice(None, None, len(fills[best]) // 400 + 1)
        for name, color in (best, "#e69f00"), ("torchimpute", "#0072b2"):
            label = f"{errors[name]:.2f} {name}"
            axes.scatter(fills["truth"][shown], fills[name][shown], 6, color, lw=0, label=label)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.6, zorder=0)
        low, high = np.quantile(fills["truth"], [0.002, 0.998])
        axes.set(title=kind, xlim=(low, high), ylim=(low, high + 0.3 * (high - low)))
        axes.set(xticks=[], yticks=[], xlabel="true value")
        axes.legend(
            loc="upper left",
            frameon=False,
            fontsize=8.5,
            markerscale=2.5,
            reverse=True,
            handletextpad=0,
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("fill")
    print(markdown(["RMSE in deviations", "torchimpute", "best usual method", "its RMSE"], rows))
    if args.plot:
        figure.savefig(args.plot)


if __name__ == "__main__":
    main()
