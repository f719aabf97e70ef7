"""How well a table's gaps can be filled: hide known cells, fill them, and compare."""

import dataclasses
import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _notices, metrics
from ._core import hiding
from ._core.baselines import fill_by_knn, fill_by_mean
from ._core.seeded import some_rows
from ._core.trial import Trial
from ._model import fill
from ._model.findings import Finding
from ._model.fitted import learn
from ._options import Options, documents_options
from ._tables import reading
from ._tables.columns import Column, Label, listing, passed

__all__ = ["Evaluation", "evaluate"]

METHODS = ("torchimpute", "knn", "mean")
MOST_ROWS = 5000  # in which cells are hidden


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What `evaluate` found. Print it for a table.

    Attributes:
        rows: How many rows were used.
        scores: A dictionary for each column and method ("torchimpute", "knn", "mean"), with the
            keys column, method, gaps, hidden, rmse, pac, dac, coverage and wrong. `gaps` and
            `hidden` count cells. `coverage` is the percentage of hidden cells inside their 90%
            interval, and `wrong` that of categories filled wrongly. What does not apply is None.
        passed: The columns of a data frame that were left out, each with the reason.
    """

    rows: int
    scores: list[dict[str, Any]]
    passed: dict[Label, str]
    _columns: list[Column]
    _gaps: Tensor  # (rows, columns)
    _truth: Tensor  # (scored rows, columns)
    _hidden: Tensor  # (scored rows, columns)
    _fills: dict[str, Tensor]  # (scored rows, columns) by method

    def plot(
        self, path: str | os.PathLike[str] | None = None, columns: Sequence[Label] | None = None
    ) -> Any:
        """A Matplotlib figure of the gaps and, for some columns, of the fills against the truth.

        By default these are the four numeric columns with the most gaps. With `path`, the figure
        is also saved there.
        """
        from . import plots

        names = [column.name for column in self._columns]
        numeric = [j for j, column in enumerate(self._columns) if column.role == "number"]
        numeric = [j for j in numeric if self._hidden[:, j].any()]
        if unknown := [name for name in columns or () if name not in (names[j] for j in numeric)]:
            raise ValueError(f"cannot plot {listing(unknown)}; name scored numeric columns")
        counts = self._gaps.sum(0).tolist()
        shown = sorted(numeric, key=lambda j: -counts[j])[:4]
        panels = [
            plots.Panel(
                printable(names[j]),
                self._truth[:, j].numpy(),
                self._hidden[:, j].numpy(),
                {method: fills[:, j].numpy() for method, fills in self._fills.items()},
            )
            for j in (shown if columns is None else map(names.index, columns))
        ]
        figure = plots.draw(list(map(printable, names)), self._gaps.numpy(), panels)
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        scores, count = self.scores, len(METHODS)
        groups = [scores[i : i + count] for i in range(0, len(scores), count)]
        numbers = [group for group in groups if group[0]["rmse"] is not None]
        categories = [group for group in groups if group[0]["wrong"] is not None]
        tables = [
            _table(numbers, {"rmse": "RMSE", "pac": "PAC %", "dac": "DAC %"}, coverage=True),
            _table(categories, {"wrong": "wrong %"}, coverage=False),
        ]
        errors = [[s["rmse"] for s in g] for g in numbers]
        errors += [[s["wrong"] for s in g] for g in categories]
        knn, mean = (sum(error[0] < error[i] for error in errors) for i in (1, 2))
        verdict = (
            f"Lower is better. Of {len(errors)} columns, torchimpute has a smaller error than KNN "
            f"in {knn} and than the mean in {mean}."
        )
        return "\n\n".join([*filter(None, tables), verdict])


@documents_options
def evaluate(x: Any, *, hide: float = 0.1, seed: int = 0, **options: Any) -> Evaluation:
    """Hide known cells of x at random, and score their fills beside KNN's and the mean's.

    The imputer is fitted without the hidden cells. Real gaps are harder to fill than these if
    they depend on the values that are missing.

    Args:
        x: A tensor, array or data frame, or an iterable of batches.
        hide: The share of each column's known cells to hide, in at most 5,000 rows.
        seed: Picks the hidden cells.
    """
    given = reading.prepare(x, None, Options.from_keywords(options), "x")
    found, noticed = run_trial(given, hide, seed)
    _notices.warn(noticed, given.names, {})
    return found


def run_trial(given: reading.Prepared, hide: float, seed: int) -> tuple[Evaluation, list[Finding]]:
    """`evaluate` on a table that has been read, and what its fit noticed."""
    if not 0 < hide < 1:
        raise ValueError(f"hide={hide!r} is not valid; use a share between 0 and 1, such as 0.1")
    categorical, home = given.categorical, given.x.device
    table = given.x[some_rows(len(given.x), given.options.max_reference, home)].cpu().double()
    trial = Trial.of(table, partial(hiding.by_column, share=hide, seed=seed, most_rows=MOST_ROWS))
    if not trial.hidden.any():
        raise ValueError("no column has two known cells, so none can be hidden; pass more rows")
    shown = table.index_copy(0, trial.rows, trial.shown)
    fitted, noticed = learn(given._replace(x=shown, numbers=None), given.options, home)
    found = fill.explain(trial.shown, fitted.filler(shown))
    knn = fill_by_knn(trial.shown, trial.hidden, shown, categorical)
    mean = fill_by_mean(trial.shown, shown, categorical)
    fills = dict(zip(METHODS, (found.values, knn, mean), strict=True))
    columns = [
        Column(name, "category" if j in categorical else "number")
        for j, name in enumerate(given.names)
    ]
    gaps, left_out = table.isnan(), passed(given.columns or ())
    scores = _scores(columns, gaps, trial, fills, found.std)
    return Evaluation(len(table), scores, left_out, columns, gaps, *trial[1:], fills), noticed


def printable(name: object) -> str:
    """A name on one line, without the characters that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(name))


def _scores(
    columns: list[Column], gaps: Tensor, trial: Trial, fills: dict[str, Tensor], std: Tensor
) -> list[dict[str, Any]]:
    _, truth, hidden = trial
    numeric, counts = torch.tensor([column.role == "number" for column in columns]), hidden.sum(0)

    def measure(method: str, filled: Tensor) -> dict[str, list[float]]:
        inside = 100 * trial.coverage(filled, std)
        measures = {
            "rmse": (metrics.rmse(truth, filled, hidden), numeric),
            "pac": (metrics.pac(truth, filled, hidden), numeric),
            "dac": (metrics.dac(truth, filled), numeric),
            "coverage": (inside, numeric & (method == METHODS[0])),
            "wrong": (100 * trial.mean(filled != truth), ~numeric),
        }
        return {
            key: values.where(applies & (counts > 0), torch.nan).tolist()
            for key, (values, applies) in measures.items()
        }

    measured = {method: measure(method, filled) for method, filled in fills.items()}
    return [
        {"column": column.name, "method": method, "gaps": missing, "hidden": int(counts[j])}
        | {key: values[j] if math.isfinite(values[j]) else None for key, values in found.items()}
        for j, (column, missing) in enumerate(zip(columns, gaps.sum(0).tolist(), strict=True))
        for method, found in measured.items()
    ]


def _table(groups: list[list[dict[str, Any]]], titles: dict[str, str], coverage: bool) -> str:
    """A line for each column: its counts, then each measure for the three methods."""
    if not groups:
        return ""

    def spell(key: str, value: float | None) -> str:
        if value is None:
            return "-"
        return f"{value:.1f}" if key != "rmse" else f"{value:.{3 if value < 999.5 else 4}g}"

    beside = ("KNN", "mean" if coverage else "mode")
    lines = [["column", "gaps", "hidden", *(w for t in titles.values() for w in (t, *beside))]]
    lines[0] += ["in 90%"] * coverage
    for group in groups:
        own = group[0]
        line = [printable(own["column"]), f"{own['gaps']:,}", f"{own['hidden']:,}"]
        line += [spell(key, scores[key]) for key in titles for scores in group]
        lines.append(line + ([f"{own['coverage']:.0f}"] if coverage else []))
    widths = [max(map(len, cells)) + 2 for cells in zip(*lines, strict=True)]
    widths = [width + 2 * (j % 3 == 0) for j, width in enumerate(widths)]  # sets groups apart
    return "\n".join(
        name.ljust(widths[0] - 4) + "".join(map(str.rjust, cells, widths[1:]))
        for name, *cells in lines
    )
