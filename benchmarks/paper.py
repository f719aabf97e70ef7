"""Reproduce the experiment of García Laencina and Sancho Gómez: two tables and two figures.

A share of one column of the Wisconsin Diagnostic Breast Cancer table is hidden, and filled by
weighted KNN and by regularized local least squares. Exits 1 if the reproduction is not close.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from problems import markdown
from sklearn.datasets import load_breast_cancer

from torchimpute import impute, metrics

COLUMN = 23  # "worst area"
PERCENTS = (5, 10, 20, 40, 60)
PUBLISHED = {  # (K, method): DAC, then PAC, at each percentage hidden
    (5, "knn"): ((0.80, 1.30, 2.12, 3.73, 5.97), (3.98, 4.31, 4.24, 4.15, 4.71)),
    (5, "rlls"): ((0.68, 0.89, 1.35, 2.39, 2.81), (2.85, 2.98, 3.32, 3.25, 3.64)),
    (10, "knn"): ((0.86, 1.54, 2.38, 4.43, 7.14), (3.99, 4.46, 4.52, 4.49, 4.89)),
    (10, "rlls"): ((0.65, 0.88, 1.42, 2.32, 3.43), (2.13, 2.38, 2.77, 2.78, 2.98)),
    (15, "knn"): ((0.88, 1.66, 2.58, 4.76, 7.71), (4.07, 4.75, 4.84, 4.77, 5.18)),
    (15, "rlls"): ((0.64, 0.86, 1.40, 2.24, 3.17), (1.87, 2.19, 2.57, 2.48, 2.67)),
    (20, "knn"): ((0.89, 1.68, 2.73, 4.99, 8.26), (4.30, 5.02, 5.10, 5.02, 5.45)),
    (20, "rlls"): ((0.52, 0.84, 1.24, 2.14, 2.59), (1.63, 1.84, 2.20, 2.23, 2.23)),
}
COLORS = {"knn": "#D55E00", "rlls": "#0072B2"}


def standardized() -> np.ndarray:
    x = load_breast_cancer().data
    return (x - x.mean(0)) / x.std(0)


def fill(truth: np.ndarray, percent: int, seed: int, **options) -> tuple[np.ndarray, np.ndarray]:
    """The column filled, and where it was hidden."""
    hidden = np.random.default_rng(seed).permutation(len(truth)) < len(truth) * percent // 100
    x = truth.copy()
    x[hidden, COLUMN] = np.nan
    return impute(x, **options)[:, COLUMN], hidden


def scores(truth: np.ndarray, seeds: int, **options) -> np.ndarray:
    """Mean DAC, then mean PAC, at each percentage hidden."""
    column, found = truth[:, COLUMN], np.zeros((2, len(PERCENTS)))
    for seed, i in np.ndindex(seeds, len(PERCENTS)):
        filled, hidden = fill(truth, PERCENTS[i], seed, **options)
        found[:, i] += metrics.dac(column, filled), metrics.pac(column, filled, hidden)
    return found / seeds


def tables(ours: np.ndarray, default: np.ndarray) -> str:
    parts = []
    for which, title in enumerate(("Table I, DAC", "Table II, PAC")):
        rows = []
        for ((k, method), theirs), mine in zip(PUBLISHED.items(), ours, strict=True):
            pairs = zip(mine[which], theirs[which], strict=True)
            rows.append([f"`{method}`, K = {k}", *(f"{a:.2f} ({b:.2f})" for a, b in pairs)])
        rows.append(["default", *(f"{a:.2f}" for a in default[which])])
        parts.append(markdown([title, *(f"{percent}% hidden" for percent in PERCENTS)], rows))
    return "\n".join(parts)


def checks(ours: np.ndarray, default: np.ndarray) -> dict[str, bool]:
    published = np.array(list(PUBLISHED.values()))
    deviation, wins = np.abs(ours / published - 1), ours[1::2] < ours[::2]
    below = default[1] < published[:, 1].min(0)
    return {
        f"mean deviation {deviation.mean():.1%} (at most 12%)": deviation.mean() <= 0.12,
        f"largest deviation {deviation.max():.1%} (at most 30%)": deviation.max() <= 0.30,
        f"rlls beats knn in {wins.sum()} of {wins.size} pairs": wins.all(),
        f"the default's PAC is below the paper's best in {below.sum()} of 5 columns": below.all(),
    }


def figures(truth: np.ndarray, folder: Path) -> None:
    """Both at K = 15, with 60% hidden."""
    column, unit = truth[:, COLUMN], "worst area, in standard deviations"
    curves, points = (Figure((5.2, 4), dpi=130, layout="constrained").subplots() for _ in range(2))
    curves.ecdf(column, color="black", linewidth=2.2, label="true")
    points.axline((0, 0), slope=1, color="black", linewidth=0.8, label="filled = true")
    for (method, color), marker in zip(COLORS.items(), "x.", strict=True):
        filled, hidden = fill(truth, 60, 0, method=method, n_neighbors=15)
        curves.ecdf(filled, color=color, linewidth=1.1, label=method)
        points.plot(column[hidden], filled[hidden], marker, color=color, ms=4, label=method)
    curves.set(xlabel=unit, ylabel="share of rows at or below", xlim=(-1.4, 4))
    points.set(xlabel=f"true {unit}", ylabel="filled value")
    folder.mkdir(parents=True, exist_ok=True)
    for axes, name in ((curves, "distribution"), (points, "scatter")):
        axes.set_title("K = 15, 60% hidden")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
        axes.figure.savefig(folder / f"paper-{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30, help="draws of the hidden cells")
    parser.add_argument("--figures", type=Path, default=Path("."), help="the folder to draw in")
    args = parser.parse_args()

    truth = standardized()
    ours = np.array([scores(truth, args.seeds, method=m, n_neighbors=k) for k, m in PUBLISHED])
    default = scores(truth, args.seeds)
    print("Published values are in brackets.\n", tables(ours, default), sep="\n")
    figures(truth, args.figures)
    verdicts = checks(ours, default)
    for claim, holds in verdicts.items():
        print("ok    " if holds else "FAILED", claim)
    raise SystemExit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
