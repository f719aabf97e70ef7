"""Laboratory tables: tests and fold changes under dropout, intervals, and the cost of width.

python benchmarks/lab.py [discoveries] [dropout] [coverage] [width] [--small]
"""

import argparse
import contextlib
import io
import resource
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from generators import Proteins, intensities, proteins, with_gaps
from problems import markdown
from scipy import special, stats
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from torchimpute import Imputer, impute
from torchimpute.cli import main

DRAWS = 20
SEEDS = range(5)
README_FLAGS = ["--columns", "LFQ intensity*", "--na", "0", "--censored", "below", "--draws", "1"]


def by_command(logs: np.ndarray, *flags: str) -> np.ndarray:
    """The log2 intensities after `torchimpute fill` on a file as MaxQuant writes it."""
    table = pd.DataFrame(np.nan_to_num(2**logs).round().astype(int)).add_prefix("LFQ intensity ")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
        source, output = (str(Path(folder, name)) for name in ("proteinGroups.txt", "out.txt"))
        table.rename("P{}".format).to_csv(source, sep="\t", index_label="Protein IDs")
        if main(["fill", source, "-o", output, *flags]):
            raise RuntimeError(said.getvalue())
        return np.log2(pd.read_csv(output, sep="\t", index_col=0).replace(0, np.nan).to_numpy())


def down_shifted(logs: np.ndarray, seed: int) -> np.ndarray:
    """Perseus's rule, for samples as columns."""
    shift = -1.8 + 0.3 * np.random.default_rng(seed).normal(size=logs.shape)
    return np.where(np.isnan(logs), np.nanmean(logs, 0) + shift * np.nanstd(logs, 0), logs)


def tested(logs: np.ndarray, table: Proteins) -> list[float]:
    """Student's t-tests at a false discovery rate of 5%, on the proteins that have a reading.

    Returns the share of false hits, the share of the switched that are found, the number of true
    changes that are, the mean log2 change of the switched, and the bias of the others' changes.
    """
    kept = ~np.isnan(table.readings).all(1)
    readings, _, change, switched = (part[kept] for part in table)
    p = stats.ttest_ind(*np.split(logs[kept], 2, 1), axis=1).pvalue
    hits, found = stats.false_discovery_control(np.nan_to_num(p, nan=1)) < 0.05, logs[kept].T
    errors = (fold_changes(found) - change) * np.sign(change)
    return [
        np.sum(hits & (change == 0) & (switched == 0)) / max(1, hits.sum()),
        hits[switched != 0].mean(),
        hits[change != 0].sum(),
        -np.mean((fold_changes(found) * switched)[switched != 0]),
        errors[(change != 0) & np.isnan(readings).any(1)].mean(),
    ]


def discoveries(small: bool) -> None:
    """What the README's command leads to, with proteins as rows and no word of the design."""
    tests, biases = [], []
    for samples, softness in [(4, 0.8)] if small else product((3, 4, 10, 30), (0.8, 0.05)):
        scores = []
        for seed in SEEDS[:1] if small else SEEDS:
            table = proteins(samples, 400 if small else 3000, softness, seed)
            logs = table.readings
            completed = (
                by_command(logs, *README_FLAGS, "--seed", str(seed)),
                down_shifted(logs, seed),
                by_command(logs, *README_FLAGS[:-2]),
                *(
                    np.where(np.isnan(logs), np.nanmin(logs, a, keepdims=True) - 1, logs)
                    for a in (1, 0)
                ),
            )
            scores.append([tested(each, table) for each in completed])
        means = np.mean(scores, 0)
        name = _design(samples, softness)
        tests.append([name, *("{:.1%}, {:.0%}, {:.0f}".format(*each) for each in means[:3])])
        biases.append([name, *(f"{means[j, 4]:+.2f}" for j in (2, 0, 3, 4, 1))])
    print(markdown(["samples, limit", "one draw", "down-shifted normal", "fills"], tests))
    halves = ["half the protein's minimum", "half the sample's minimum"]
    print(markdown(["samples, limit", "fills", "one draw", *halves, "down-shifted normal"], biases))


def experiment(
    samples: int, features: int, softness: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Log2 intensities of two conditions with dropout, and the true fold changes."""
    rng, condition = np.random.default_rng(seed), np.repeat([-0.5, 0.5], samples)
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
    """With samples as rows and `group`: each rule's bias and RMSE of the fold changes."""
    rows = []
    designs = [(4, 1000, 0.8), (4, 1000, 0.05), (10, 600, 0.8), (10, 600, 0.05), (30, 200, 0.8)]
    for samples, features, softness in [(10, 80, 0.8)] if small else designs:
        seeds = SEEDS[:1] if small else SEEDS
        scores = (_grouped(*experiment(samples, features, softness, seed)) for seed in seeds)
        errors, false = (np.mean(part, 0) for part in zip(*scores, strict=True))
        cells = ["{:+.2f}, {:.2f}".format(*pair) for pair in errors]
        rows.append([_design(samples, softness), *cells, f"{false:.1%}"])
    peers = ["half the minimum", "down-shifted normal", "KNN"]
    print(markdown(["samples, limit", "torchimpute", *peers, "false positives"], rows))


def _grouped(logs: np.ndarray, truth: np.ndarray) -> tuple[list[list[float]], float]:
    """The bias is of the features that changed, and negative towards zero. All have gaps."""
    lost, condition = np.isnan(logs), np.repeat([0, 1], len(logs) // 2)
    table = pd.DataFrame(2**logs).add_prefix("p").assign(condition=condition)
    imputer = Imputer(censored="below", group="condition").fit(table)
    drawn = imputer.sample(table, DRAWS, generator=torch.Generator().manual_seed(0))
    ours, *draws = (np.log2(filled.to_numpy()[:, :-1]) for filled in (imputer(table), *drawn))
    shifted, near = down_shifted(logs.T, 1).T, KNNImputer().fit_transform(logs.T).T
    gappy, scores = lost.any(0), []
    for fills in ours, np.nanmin(logs, 0) - 1, shifted, near:
        error = fold_changes(np.where(lost, fills, logs)) - truth
        bias = np.mean((error * np.sign(truth))[gappy & (truth != 0)])
        scores.append([bias, np.sqrt(np.mean(error[gappy] ** 2))])
    return scores, np.mean(pooled_p_values(np.array(draws))[gappy & (truth == 0)] < 0.05)


def _design(samples: int, softness: float) -> str:
    return f"{samples} against {samples}, {'soft' if softness > 0.1 else 'hard'}"


def coverage(small: bool) -> None:
    """The share of the lost values within ± 1.645 `std` of their fills."""
    shares = defaultdict(list)
    for seed in SEEDS[:1] if small else SEEDS:
        rng = np.random.default_rng(seed)
        common = rng.normal(size=(500, 3)) @ rng.uniform(0, 1, (3, 12))
        panels = {
            "12 assays, 500 samples": np.exp(common + 0.5 * rng.normal(size=common.shape)),
            "the same with heavy tails": np.exp(common + 0.4 * rng.standard_t(4, common.shape)),
            "the same with added noise": 3 * np.exp(common / 2) + rng.gamma(4, 0.25, common.shape),
            "300 assays, 40 samples": intensities(40, 300, seed),
        }
        for name, truth in list(panels.items())[: 1 if small else None]:
            logs = np.log(truth)
            edge = (np.quantile(logs, 0.25, 0) - logs) / logs.std(0)
            soft = rng.random(truth.shape) < np.maximum(special.ndtr(edge / 0.4), 0.03)
            shares[name].append([_covered(truth, lost) for lost in (soft, edge > 0)])
    for samples in () if small else (3, 10, 30):  # each has thousands of independent rows
        tables = (proteins(samples, softness=softness) for softness in (0.8, 0.05))
        found = [_covered(2**each.truth, np.isnan(each.readings)) for each in tables]
        shares[f"3,000 proteins, {samples} against {samples}"].append(found)
    rows = [[name, *map("{:.0%}".format, np.mean(own, 0))] for name, own in shares.items()]
    print(markdown(["table", "soft limit", "hard limit"], rows))


def _covered(truth: np.ndarray, lost: np.ndarray) -> float:
    """Of the values that are not switched off, in the rows that have a reading."""
    x = np.where(lost, np.nan, truth)
    found, asked = Imputer(censored="below").fit(x).explain(x), lost & ~lost.all(1, keepdims=True)
    return np.mean((abs(found.values - truth) <= 1.645 * found.std)[asked & (truth > 0)])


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
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="some of those above; default all")
    parser.add_argument("--small", action="store_true", help="tiny tables, to try the script")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for job in width, discoveries, dropout, coverage:
        if job.__name__ in (args.jobs or [job.__name__]):
            job(args.small)
