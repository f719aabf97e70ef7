"""Are the deviations and the draws honest? Coverage on real tables, and Rubin's rules simulated."""

import argparse

import numpy as np
import torch
from problems import MECHANISMS, add_table_arguments, hide, markdown, tables
from scipy import stats
from scipy.special import expit

from torchimpute import Imputer, metrics

DRAWS = 20
SHAPES = ("linear", "curved", "skewed")


def calibration(truth: np.ndarray, mechanism: str = "MCAR") -> dict[str, float]:
    """With 20% of the cells hidden: how the deviations and the draws compare with the truth."""
    hidden = hide(truth, mechanism, 0.2)
    holed = np.where(hidden, np.nan, truth)
    imputer = Imputer().fit(holed)
    found = imputer.explain(holed)
    errors, std = np.abs(found.values - truth)[hidden], found.std[hidden]
    sure, _, unsure = np.array_split(errors[np.argsort(std, kind="stable")], 3)
    draws = imputer.sample(holed, 3, generator=torch.Generator().manual_seed(0))
    return {
        "covered, %": 100 * np.mean(errors <= 1.645 * std),
        "RMSE, surest third": np.sqrt(np.mean(sure**2)),
        "RMSE, least sure third": np.sqrt(np.mean(unsure**2)),
        "DAC of fills": metrics.dac(truth, found.values).mean(),
        "DAC of draws": np.mean([metrics.dac(truth, draw) for draw in draws]),
    }


def population(shape: str, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Columns y, a, b and c. y has mean 0, and slope 0.6 on a."""
    a, b, c, noise = rng.standard_normal((4, rows))
    bend = 0.4 * (b**2 - 1) if shape == "curved" else 0.4 * b
    noise = rng.exponential(size=rows) - 1 if shape == "skewed" else noise
    return np.column_stack([0.6 * a + bend + 0.7 * noise, a, b, 0.6 * a + 0.8 * c])


def estimates(table: np.ndarray) -> np.ndarray:
    """[[y's mean, its slope on a], [their squared standard errors]]."""
    y, a = table[:, 0], table[:, 1] - table[:, 1].mean()
    slope = a @ y / (a @ a)
    residuals = y - y.mean() - slope * a
    return np.array([[y.mean(), slope], [y.var(ddof=1) / len(y), residuals.var(ddof=2) / (a @ a)]])


def covers(completions: np.ndarray) -> np.ndarray:
    """Whether the 95% intervals for the mean and the slope, pooled by Rubin's rules, are right."""
    values, variances = np.stack([estimates(table) for table in completions], 1)
    m = len(completions)
    between = (1 + 1 / m) * values.var(0, ddof=1) if m > 1 else 0
    total = variances.mean(0) + between
    freedom = (m - 1) * (total / between) ** 2 if m > 1 else np.inf
    return np.abs(values.mean(0) - [0, 0.6]) <= stats.t.ppf(0.975, freedom) * np.sqrt(total)


def rubin(shape: str, trials: int, rows: int = 300) -> np.ndarray:
    """Coverage in percent: [[mean, slope] from draws, [mean, slope] from point fills].

    y goes missing in 30% of the rows, more often where a is large.
    """
    rng, generator, hits = np.random.default_rng(0), torch.Generator().manual_seed(0), []
    for _ in range(trials):
        x = population(shape, rows, rng)
        x[rng.random(rows) < expit(x[:, 1] - 1.02), 0] = np.nan
        imputer = Imputer().fit(x)
        draws = imputer.sample(x, DRAWS, generator=generator)
        hits.append([covers(draws), covers(imputer(x)[None])])
    return 100 * np.mean(hits, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_table_arguments(parser, rows=3000)
    parser.add_argument("--mechanism", choices=MECHANISMS, default="MCAR")
    parser.add_argument("--trials", type=int, default=400, help="of each simulation; 0 skips them")
    args = parser.parse_args()

    rows = []
    for name, truth in tables(args.data, args.rows).items():
        scores = calibration(truth, args.mechanism)
        rows.append([name, *(f"{score:.3g}" for score in scores.values())])
    print(markdown(["table", *scores], rows))
    if args.trials:
        rows = [[shape, *(f"{c:.1f}" for c in rubin(shape, args.trials).flat)] for shape in SHAPES]
        header = ["y", "mean, draws", "slope, draws", "mean, fills", "slope, fills"]
        print(markdown(header, rows))


if __name__ == "__main__":
    main()
