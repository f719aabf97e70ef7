"""How often a hidden category is filled correctly, beside the most frequent value and a KNN vote.

The folder holds penguins.csv (Gorman, Williams and Fraser, 2014) and horse-colic.csv (McLeish and
Cecile, 1989). A fifth of all their known cells are hidden, on top of their own gaps.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from problems import markdown
from sklearn.metrics.pairwise import nan_euclidean_distances

from torchimpute import impute


def penguins(folder: Path) -> tuple[np.ndarray, list[int]]:
    frame = pd.read_csv(folder / "penguins.csv")
    names = ["species", "island", "sex"]
    frame[names] = frame[names].apply(lambda column: pd.factorize(column)[0]).replace(-1, np.nan)
    return frame.to_numpy(float), [frame.columns.get_loc(name) for name in names]


def horse_colic(folder: Path) -> tuple[np.ndarray, list[int]]:
    """Without the hospital number and the three lesion codes."""
    frame = pd.read_csv(folder / "horse-colic.csv", header=None, na_values="?")
    frame = frame.drop(columns=[2, 24, 25, 26])
    measured = (3, 4, 5, 15, 18, 19, 21)
    return frame.to_numpy(float), [j for j, name in enumerate(frame) if name not in measured]


def vote(x: np.ndarray, categorical: list[int], k: int) -> np.ndarray:
    """Each category by a vote of the k nearest rows that have it, on scaled and one-hot columns."""
    numbers = np.delete(x, categorical, 1)
    parts = [(numbers - np.nanmean(numbers, 0)) / np.nanstd(numbers, 0)]
    for column in x.T[categorical, :, None]:
        levels = np.unique(column[~np.isnan(column)])
        parts.append(np.where(np.isnan(column), np.nan, column == levels))
    order, filled = nan_euclidean_distances(np.hstack(parts)).argsort(1, kind="stable"), x.copy()
    for j in categorical:
        for i in np.flatnonzero(np.isnan(x[:, j])):
            offered = x[order[i], j]
            levels, counts = np.unique(offered[~np.isnan(offered)][:k], return_counts=True)
            filled[i, j] = levels[counts.argmax()]
    return filled


def accuracies(truth: np.ndarray, categorical: list[int], seeds: int) -> dict[str, float]:
    """The percentage of hidden categories that each imputer gets right."""
    hits: dict[str, list[float]] = {}
    for seed in range(seeds):
        x = np.where(np.random.default_rng(seed).random(truth.shape) < 0.2, np.nan, truth)
        scored = (np.isnan(x) & ~np.isnan(truth))[:, categorical]
        fills = {
            "torchimpute": impute(x, categorical=categorical),
            "vote of 5": vote(x, categorical, 5),
            "vote of 15": vote(x, categorical, 15),
            "most frequent": vote(x, categorical, len(x)),
        }
        for name, filled in fills.items():
            hits.setdefault(name, []).append((filled == truth)[:, categorical][scored].mean())
    return {name: 100 * np.mean(shares) for name, shares in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the two files")
    parser.add_argument("--seeds", type=int, default=10, help="draws of the hidden cells")
    args = parser.parse_args()

    rows = []
    for name, load in (("penguins", penguins), ("horse-colic", horse_colic)):
        found = accuracies(*load(args.data), args.seeds)
        rows.append([name, *(f"{share:.1f}" for share in found.values())])
    print(markdown(["% right", *found], rows))


if __name__ == "__main__":
    main()
