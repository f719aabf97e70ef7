"""Error and time of the default method, beside four of scikit-learn's imputers.

Each table has 10, 30 and 50% of its cells hidden, completely at random (MCAR), at random (MAR) and
not at random (MNAR). An imputer is fitted on two thirds of the rows, and fills those (in sample)
and the rest (out of sample). Errors are RMSE in standard deviations, and averages are geometric.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from problems import MECHANISMS, add_table_arguments, hide, markdown, tables
from scipy.stats import gmean
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from threadpoolctl import threadpool_limits

from torchimpute.sklearn import LLSImputer

NAMES = ("torchimpute", "KNNImputer", "IterativeImputer", "random forests", "extra trees")
SHARES = (0.1, 0.3, 0.5)
FLOOR = 0.01  # errors under it count as equal, so that one exact table cannot decide an average


def imputers(width: int, trees: int) -> Iterator:
    """In the order of NAMES. On a wide table, a chained model sees 30 well-correlated columns."""
    chain = {"n_nearest_features": 30 if width > 64 else None, "random_state": 0}
    yield LLSImputer()
    yield KNNImputer()
    yield IterativeImputer(**chain)
    for forest, features in ((RandomForestRegressor, "sqrt"), (ExtraTreesRegressor, 0.5)):
        model = forest(trees, max_features=features, random_state=0)
        yield IterativeImputer(model, max_iter=4, **chain)


def measure(truth: np.ndarray, mechanism: str, share: float, trees: int) -> np.ndarray:
    """For each imputer: the error in sample, the error out of sample, and the seconds for both."""
    split = 2 * len(truth) // 3
    hidden = hide(truth, mechanism, share)
    hidden[0] &= ~hidden[:split].all(0)
    x, found = np.where(hidden, np.nan, truth), []
    for imputer in imputers(truth.shape[1], trees):
        start = time.process_time()
        filled = np.vstack([imputer.fit_transform(x[:split]), imputer.transform(x[split:])])
        seconds = time.process_time() - start
        squares = np.split(np.where(hidden, (filled - truth) ** 2, np.nan), [split])
        found.append([*(max(FLOOR, np.sqrt(np.nanmean(part))) for part in squares), seconds])
    return np.array(found)


def prepare(table: np.ndarray) -> None:
    """Give a worker one thread, and keep imports and compiling out of its timings."""
    threadpool_limits(1)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", "The reference has values far")
    measure(table, "MCAR", 0.3, 1)


def report(names: list[str], shares: tuple[float, ...], results: np.ndarray) -> str:
    """`results` is (tables, mechanisms, shares, imputers, 3)."""
    errors = results[..., :2].swapaxes(-1, -2)
    groups = {name: errors[i] for i, name in enumerate(names)}
    groups |= {name: errors[:, i] for i, name in enumerate(MECHANISMS)}
    groups |= {f"{share:.0%} hidden": errors[:, :, i] for i, share in enumerate(shares)}
    groups |= {"in sample": errors[..., 0, :], "out of sample": errors[..., 1, :], "all": errors}
    rows = []
    for name, group in groups.items():
        group = group.reshape(-1, len(NAMES))
        means, ratios = gmean(group), group[:, 0] / group[:, 1:].min(1)
        cells = [f"**{mean:.3f}**" if mean == means.min() else f"{mean:.3f}" for mean in means]
        rows.append([name, *cells, f"{gmean(ratios):.2f}", f"{(ratios <= 1).sum()}/{len(ratios)}"])
    seconds = gmean(results[..., 2].reshape(-1, len(NAMES)))
    rows.append(["CPU seconds", *(f"{s:.3g}" for s in seconds), "", ""])
    return markdown(["RMSE", *NAMES, "over the best peer", "wins"], rows)


def plot(results: np.ndarray, path: Path) -> None:
    errors, seconds = gmean(results[..., :2], (1, 2, 4)), gmean(results[..., 2], (1, 2))
    errors = errors / errors[:, 1:2]
    axes = Figure((6.8, 4.2), dpi=130, layout="constrained").subplots()
    colors = ("#0072B2", "#666666", "#009E73", "#E69F00", "#CC79A7")
    for i, (name, color, marker) in enumerate(zip(NAMES, colors, "osD^v", strict=True)):
        axes.plot(seconds[:, i], errors[:, i], marker, color=color, ms=4, alpha=0.45)
        axes.plot(gmean(seconds[:, i]), gmean(errors[:, i]), marker, color=color, ms=11, label=name)
    axes.set(xscale="log", xlabel="CPU seconds to fit and fill, on one thread")
    axes.set(
        ylabel="RMSE relative to KNNImputer", title="Each table (small) and their mean (large)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(frameon=False, loc="outside right center", labelspacing=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_table_arguments(parser, rows=600)
    parser.add_argument("--trees", type=int, default=30, help="in each forest")
    parser.add_argument("--jobs", type=int, default=2, help="problems to run at once")
    parser.add_argument("--plot", type=Path, default=Path("accuracy.png"), help="the file to draw")
    parser.add_argument("--quick", action="store_true", help="one table, one share and 5 trees")
    args = parser.parse_args()

    found = tables(args.data, args.rows)
    names, shares, trees = list(found), SHARES, args.trees
    if args.quick:
        names, shares, trees = names[:1], SHARES[1:2], 5
    problems = list(product([found[name] for name in names], MECHANISMS, shares, [trees]))
    largest = max((found[name] for name in names), key=np.size)
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), prepare, (largest,)) as pool:
        results = np.array(list(pool.map(measure, *zip(*problems, strict=True))))
    results = results.reshape(len(names), len(MECHANISMS), len(shares), len(NAMES), 3)
    print(report(names, shares, results))
    plot(results, args.plot)


if __name__ == "__main__":
    main()
