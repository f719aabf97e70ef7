"""Laboratory tables: fold changes under dropout, and the cost of very wide tables.

python benchmarks/lab.py [dropout] [width] [--small]
"""

import argparse
import resource
import sys
import time
import warnings

import numpy as np
import pandas as pd
import torch
from generators import with_gaps
from problems import markdown
from scipy import special, stats
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from torchimpute import Imputer, impute

DRAWS = 20


def experiment(samples: int, features: int, softness: float) -> tuple[np.ndarray, np.ndarray]:
    """Log2 intensities of two conditions with dropout, and the true fold changes."""
    rng, condition = np.random.default_rng(0), np.repeat([-0.5, 0.5], samples)
    changes = np.where(rng.random(features) < 0.2, rng.choice([-2.0, 2.0], features), 0)
    noise = rng.normal(size=(2 * samples, features)) * rng.lognormal(-0.7, 0.3, features)
    logs = rng.normal(22, 2, features) + np.outer(condition, changes) + noise
    lost = rng.random(logs.shape) < np.maximum(special.ndtr((20.3 - logs) / softness), 0.02)
    kept = (~lost).sum(0) >= 2
    return np.where(lost, np.nan, logs)[:, kept], changes[kept]


def fold_changes(logs: np.ndarray) -> np.ndarray:
    first, second = np.split(logs, 2, axis=-2)
    return second.mean(-2) - first.mean(-2)


def pooled_p_values(draws: np.ndarray) -> np.ndarray:
    """Student's test by Rubin's rules, with Barnard and Rubin's degrees of freedom."""
    (count, rows), changes = draws.shape[:2], fold_changes(draws)
    within = sum(half.var(1, ddof=1) for half in np.split(draws, 2, 1)).mean(0) / (rows / 2)
    between = (1 + 1 / count) * changes.var(0, ddof=1)
    share, complete = np.clip(between / (within + between), 1e-9, 1), rows - 2
    observed = (complete + 1) / (complete + 3) * complete * (1 - share)
    freedom = 1 / (share**2 / (count - 1) + 1 / observed)
    return 2 * stats.t.sf(abs(changes.mean(0)) / np.sqrt(within + between), freedom)


def dropout(small: bool) -> None:
    """The mean error of the changed features' fold changes towards zero, and then all the RMSE."""
    rows = []
    designs = [(4, 1000, 0.8), (4, 1000, 0.05), (10, 600, 0.8), (10, 600, 0.05), (30, 200, 0.8)]
    for samples, features, softness in [(10, 80, 0.8)] if small else designs:
        logs, truth = experiment(samples, features, softness)
        lost = np.isnan(logs)
        table = pd.DataFrame(2**logs).add_prefix("p").assign(condition=np.repeat([0, 1], samples))
        imputer = Imputer(censored="below", group="condition").fit(table)
        ours, *draws = (
            np.log2(filled.to_numpy()[:, :-1])
            for filled in (
                imputer(table),
                *imputer.sample(table, DRAWS, generator=torch.Generator().manual_seed(0)),
            )
        )
        shift = -1.8 + 0.3 * np.random.default_rng(1).normal(size=logs.shape)
        shifted = np.nanmean(logs, 1, keepdims=True) + shift * np.nanstd(logs, 1, keepdims=True)
        fills = ours, np.nanmin(logs, 0) - 1, shifted, KNNImputer().fit_transform(logs.T).T
        errors = [fold_changes(np.where(lost, each, logs)) - truth for each in fills]
        gappy = lost.any(0)
        cells = [
            f"{np.mean((error * np.sign(truth))[gappy & (truth != 0)]):+.2f}, "
            f"{np.sqrt(np.mean(error[gappy] ** 2)):.2f}"
            for error in errors
        ]
        false = np.mean(pooled_p_values(np.array(draws))[gappy & (truth == 0)] < 0.05)
        limit = "soft" if softness > 0.1 else "hard"
        rows.append([f"{samples} against {samples}, {limit}", *cells, f"{100 * false:.1f}%"])
    peers = ["half the minimum", "down-shifted normal", "KNN"]
    print(markdown(["samples, limit", "torchimpute", *peers, "false positives"], rows))


def width(small: bool) -> None:
    rng, rows = np.random.default_rng(0), []
    for columns in (30, 300) if small else (2_000, 20_000):
        truth = rng.normal(size=(100, 10)) @ rng.normal(size=(10, columns))
        truth += 2 * rng.normal(size=truth.shape)
        x = with_gaps(truth)
        rows.append([f"{columns:,}", "torchimpute", *_timed(impute, x, truth)])
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
    print(f"The process peaked at {peak:.2f} GiB before the peer ran.", flush=True)
    # Its ten rounds would take ten times as long again.
    peer = IterativeImputer(max_iter=1, n_nearest_features=30, random_state=0)
    rows.append(
        [f"{columns:,}", "IterativeImputer, one round", *_timed(peer.fit_transform, x, truth)]
    )
    print(markdown(["columns", "imputer", "seconds", "RMSE"], rows))


def _timed(fill, x: np.ndarray, truth: np.ndarray) -> list[str]:
    start = time.perf_counter()
    errors = (fill(x) - truth)[np.isnan(x)]
    return [f"{time.perf_counter() - start:.1f}", f"{np.sqrt(np.mean(errors**2)):.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="width or dropout; default both")
    parser.add_argument("--small", action="store_true", help="tiny tables, to try the script")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for job in width, dropout:
        if job.__name__ in (args.jobs or [job.__name__]):
            job(args.small)
