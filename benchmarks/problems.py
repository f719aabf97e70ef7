"""Complete tables, and ways to hide their cells. The accuracy benchmarks share them."""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import rankdata
from sklearn import datasets

BUNDLED = ("iris", "wine", "diabetes", "breast_cancer", "digits")
MECHANISMS = ("MCAR", "MAR", "MNAR")


def add_table_arguments(parser: argparse.ArgumentParser, rows: int) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        help="a folder of complete numeric tables: .npz files with an array X, or .csv files with "
        "a header (default: the tables bundled with scikit-learn)",
    )
    parser.add_argument("--rows", type=int, default=rows, help="the most rows to use of a table")


def tables(folder: Path | None, rows: int) -> dict[str, np.ndarray]:
    """Each table shuffled, cut to `rows`, rid of constant columns and standardized."""
    if folder is None:
        found = {name: getattr(datasets, f"load_{name}")().data for name in BUNDLED}
    else:
        paths = sorted([*folder.glob("*.npz"), *folder.glob("*.csv")])
        found = {path.stem: _read(path) for path in paths}
    if not found:
        raise SystemExit(f"{folder} holds no .npz or .csv file")
    for name, x in found.items():
        if not np.isfinite(x).all():
            raise SystemExit(f"{name} has gaps; errors can be measured on complete tables only")
        x = np.random.default_rng(0).permutation(x)[:rows].astype(float)
        x = x[:, np.ptp(x, axis=0) > 0]
        found[name] = (x - x.mean(0)) / x.std(0)
    return found


def hide(x: np.ndarray, mechanism: str, share: float, seed: int = 0) -> np.ndarray:
    """A mask of about `share` of x's cells, which leaves every row and column a cell.

    MCAR: each cell has the same chance. MAR: a quarter of the columns stay whole, and a random
    mix of them sets the odds in each other column. MNAR: a cell's own rank sets its odds, so
    large values go missing.
    """
    rng, (rows, width) = np.random.default_rng(seed), x.shape
    drive, exposed = np.zeros(x.shape), np.ones(width, bool)
    if mechanism == "MAR":
        exposed[rng.choice(width, max(1, width // 4), replace=False)] = False
        drive = x[:, ~exposed] @ rng.standard_normal(((~exposed).sum(), width))
    elif mechanism == "MNAR":
        drive = rankdata(x, axis=0)
    drive = (drive - drive.mean(0)) / np.maximum(drive.std(0), 1e-12)
    luck = np.where(exposed, rng.logistic(size=x.shape) - drive, np.inf)
    hidden = luck < np.quantile(luck, share, method="lower")
    hidden[np.arange(rows), luck.argmax(1)] = False
    hidden[luck.argmax(0), np.arange(width)] = False
    return hidden


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def _read(path: Path) -> np.ndarray:
    if path.suffix == ".npz":
        return np.load(path)["X"]
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)
