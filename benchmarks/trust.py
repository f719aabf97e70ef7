"""Do the intervals and `evaluate` hold on gaps as they really fall?

Each cell is the percentage of true values within 1.645 deviations of their fills, and then the
error that `evaluate` reports over the true one.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from problems import add_table_arguments, hide, markdown, tables

from torchimpute import Imputer, evaluate

KINDS = ("random", "by other columns", "blocks", "repeated rows")


def problem(truth: np.ndarray, kind: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The true table, and a mask of about a fifth of its cells."""
    if kind == "blocks":  # of three neighbouring columns
        blocks = np.arange(truth.shape[1]) // 3
        return truth, hide(truth[:, : blocks[-1] + 1], "MCAR", 0.2, seed)[:, blocks]
    if kind == "repeated rows":  # each twice, with its gaps
        truth = truth[:1500]
        return np.repeat(truth, 2, 0), np.repeat(hide(truth, "MCAR", 0.2, seed), 2, 0)
    return truth, hide(truth, "MCAR" if kind == "random" else "MAR", 0.2, seed)


def measure(truth: np.ndarray, hidden: np.ndarray) -> tuple[float, float]:
    """Coverage in percent, and `evaluate`'s error over the true one, both in deviations."""
    x = np.where(hidden, np.nan, truth)
    found, scored = Imputer().fit(x).explain(x), hidden & ~np.isnan(truth)
    errors = (found.values - truth)[scored]
    real = np.sqrt(np.mean(((found.values - truth) / np.nanstd(x, 0))[scored] ** 2))
    told = evaluate(x).overall[0]["rmse"]
    return 100 * np.mean(abs(errors) <= 1.645 * found.std[scored]), told / real


def outages(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """AirQualityUCI's hours in which the device worked, with new outages of eight hours."""
    table = pd.read_csv(path, sep=";", decimal=",", na_values=[-200]).iloc[:, 2:15]
    truth = table.drop(columns="NMHC(GT)").dropna().to_numpy()
    failed = np.random.default_rng(0).random(len(truth) // 8 + 1) < 0.1
    return truth, np.repeat(failed, 8)[: len(truth), None] & np.ones(truth.shape, bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_table_arguments(parser, rows=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--air-quality", type=Path, help="AirQualityUCI.csv, to try outages on")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    found = {
        name: [measure(*problem(truth, kind, args.seed)) for kind in KINDS]
        for name, truth in tables(args.data, args.rows).items()
    }
    rows = [[name, *(f"{c:.1f}, {r:.2f}" for c, r in own)] for name, own in found.items()]
    covered, ratios = np.array(list(found.values())).T
    rows.append(["covered 85 to 95%", *map(str, (abs(covered - 90) <= 5).sum(1))])
    rows.append(["told within 1.25 times", *map(str, (abs(np.log(ratios)) <= np.log(1.25)).sum(1))])
    print(markdown(["table", *KINDS], rows))
    if args.air_quality:
        print(
            "AirQualityUCI with outages: {:.1f}, {:.2f}".format(
                *measure(*outages(args.air_quality))
            )
        )


if __name__ == "__main__":
    main()
