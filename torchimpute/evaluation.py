"""How well a table's gaps can be filled: hide known cells, fill them, and compare."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _notices, _scores, plots
from ._baselines import fill_by_interpolation, fill_by_knn, fill_by_mean
from ._core.batch import Batch, Clock, Keys
from ._core.columnwise import moments
from ._core.holdout import copy_masking, runs, simple
from ._core.holdout.holdout import Holdout
from ._model.findings import Finding
from ._model.fitted import learn
from ._options import Options, documents_options
from ._tables import frames, reading
from ._tables.arrays import Table
from ._tables.columns import Column, Label, passed

__all__ = ["Evaluation", "evaluate"]

KINDS = ("alike", "random", "runs", "low", "high")
MOST_ROWS = 5000  # that are scored
FOLDS = 3
CAVEATS = {
    "alike": "Hiding known cells cannot show whether values went missing because of what they "
    'were, such as too low to measure; if so the real error is larger, and gaps="low" or "high" '
    "shows by how much it could be.",
    "limit": "Hiding the values next to the limit cannot show the error on those further past it, "
    "and fills that suit all of them come out biased outwards on these.",
    "random": "Hiding known cells shows the error on gaps that fall as the hidden ones did, and "
    "cannot show that the real ones do: values that went missing because of what they were are "
    "harder to fill.",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What `evaluate` found. Print it for a table.

    Attributes:
        rows: How many rows were used.
        scores: A dictionary for each column and method ("torchimpute", "knn", "mean" and,
            with `time`, "interpolation"), with the keys column, method, gaps, hidden, rmse, pac,
            dac, coverage, wrong and bias. `gaps` and `hidden`
            count cells. `coverage` is the percentage of hidden cells inside their 90%
            interval, and `wrong` that of categories filled wrongly. `bias` is the mean of fill
            less truth. What does not apply is None.
        passed: The columns of a data frame that were left out, each with the reason.
        gaps: How the cells were hidden: one of `evaluate`'s kinds, "mask", or "limit" where
            "alike" raised the limits of censored columns.
    """

    rows: int
    scores: list[dict[str, Any]]
    passed: dict[Label, str]
    _columns: list[Column]
    _gaps: Tensor  # (rows, columns)
    _truth: Tensor  # (scored rows, columns)
    _hidden: Tensor  # (scored rows, columns)
    _fills: dict[str, Tensor]  # (scored rows, columns) by method
    gaps: str = "random"

    def plot(
        self, path: str | os.PathLike[str] | None = None, columns: Sequence[Label] | None = None
    ) -> Any:
        """A Matplotlib figure of the gaps and, for some columns, of the fills against the truth.

        By default these are the four numeric columns with the most gaps. With `path`, the figure
        is also saved there.
        """
        names = [column.name for column in self._columns]
        numeric = [j for j, column in enumerate(self._columns) if column.role == "number"]
        gaps, hidden = self._gaps.numpy(), self._hidden.numpy()
        scored = [j for j in numeric if hidden[:, j].any()]
        shown = plots.choose(columns, names, scored, gaps, 4, "scored numeric columns")
        fills = {"true": self._truth} | self._fills
        panels = {
            names[j]: {method: own[:, j].numpy()[hidden[:, j]] for method, own in fills.items()}
            for j in shown
        }
        return plots.saved(plots.draw_scores(names, gaps, panels), path)

    @property
    def overall(self) -> list[dict[str, Any]]:
        """One record for each method, over all the columns, with the keys of `scores`.

        `rmse` and `bias` are in each column's standard deviations. With gaps="alike" a column
        counts by its real gaps, and otherwise by its hidden cells.
        """
        names = [column.name for column in self._columns]
        spreads = dict(zip(names, moments(self._truth)[1].tolist(), strict=True))
        return _scores.overall(self.scores, spreads, by_gaps=self.gaps == "alike")

    @property
    def caveat(self) -> str:
        """What these scores cannot show."""
        return CAVEATS.get(self.gaps, CAVEATS["random"])

    def __repr__(self) -> str:
        return _scores.report(self.scores, self.overall, self.caveat)


@documents_options
def evaluate(
    x: Any, *, gaps: Any = "alike", hide: float = 0.1, seed: int = 0, **options: Any
) -> Evaluation:
    """Hide known cells of x, and score their fills beside KNN's and the mean's.

    The imputer is fitted without the hidden cells.

    Args:
        x: A tensor, array or data frame, or an iterable of batches.
        gaps: Which cells to hide. "alike" copies the table's own gaps: their blocks, their runs and
            the rows that they favour. "random" scatters them, "runs" takes consecutive rows, and
            "low" and "high" take each column's extremes. A mask of x's shape is True at the cells
            to hide.
        hide: About what share of the known cells to hide. At most 5,000 rows are scored.
        seed: Picks the hidden cells.
    """
    given = reading.prepare(x, None, Options.from_keywords(options), "x")
    found, noticed = run_holdout(given, gaps, hide, seed)
    _notices.warn(noticed, given.names, {})
    return found


def run_holdout(
    given: reading.Prepared, gaps: Any, hide: float, seed: int
) -> tuple[Evaluation, Iterator[Finding]]:
    """`evaluate` on a table that has been read, and what its fit noticed."""
    if not 0 < hide < 1:
        raise ValueError(f"hide={hide!r} is not valid; use a share between 0 and 1, such as 0.1")
    table = given.x.cpu().double()
    kind, folds = _choose_cells(given, table, gaps, hide, seed)
    if not folds[0].hidden.any():
        raise ValueError("no column has two known cells, so none can be hidden; pass more rows")

    if limits := given.censored:  # hidden cells lie inside the given limits, so estimate new ones
        given = given._replace(censored=limits._replace(limit=limits.limit * torch.nan))
    holdout, fills, std, noticed = _fill_hidden(folds[0], table, given)
    for fold in folds[1:]:
        more, own, deviations, _ = _fill_hidden(fold, table, given)
        fills = {method: own[method].where(more.hidden, fills[method]) for method in fills}
        std = deviations.where(more.hidden, std)
        holdout = holdout._replace(hidden=holdout.hidden | more.hidden)

    columns = [
        Column(name, "category" if j in given.categorical else "number")
        for j, name in enumerate(given.names)
    ]
    missing, left_out = table.isnan(), passed(given.columns or ())
    scores = _scores.by_column(columns, missing, holdout, fills, std)
    aside = given.whole.aside if isinstance(given.whole, Table) else ()
    scores = [score for score in scores if score["column"] not in aside]
    found = Evaluation(len(table), scores, left_out, columns, missing, *holdout[1:3], fills, kind)
    return found, noticed


def _fill_hidden(
    whole: Holdout, table: Tensor, given: reading.Prepared
) -> tuple[Holdout, dict[str, Tensor], Tensor, Iterator[Finding]]:
    """The rows that are scored, each method's fills of them, our deviations, and the findings."""
    shown, holdout = whole.hide(table), _scored(whole)
    fitted, noticed = learn(given._replace(x=shown, numbers=None), given.options, given.x.device)
    rows = slice(None) if given.keys else holdout.rows  # with keys, a fill needs the rows around it
    cells = given.censored.cells if given.censored else None
    found = fitted.explain(Batch(shown[rows], given.keys, None if cells is None else cells[rows]))
    values, std = (part[holdout.rows] if given.keys else part for part in found[:2])
    holdout = holdout._replace(hidden=holdout.hidden & ~values.isnan())  # past max_gap
    fills = {
        "torchimpute": values.where(~values.isnan(), holdout.truth),
        "knn": fill_by_knn(holdout.shown, holdout.hidden, shown, given.categorical),
    }
    if given.keys and given.keys.stamp is not None:
        lines = fill_by_interpolation(shown, given.keys, given.categorical, given.options.causal)
        fills["interpolation"] = lines[holdout.rows]
    fills["mean"] = fill_by_mean(holdout.shown, shown, given.categorical)
    return holdout, fills, std, noticed


def _choose_cells(
    given: reading.Prepared, table: Tensor, gaps: Any, share: float, seed: int
) -> tuple[str, list[Holdout]]:
    """The kind of gaps, as `Evaluation.gaps` names it, and the cells that each fit hides."""
    if not isinstance(gaps, str):
        return "mask", [simple.given(table, _mask(gaps, given), seed)]
    if gaps not in KINDS:
        raise ValueError(
            f"gaps={gaps!r} is not valid; use one of {KINDS}, or a mask of the table's shape"
        )
    if gaps == "random":
        return gaps, [simple.scattered(table, share, MOST_ROWS, seed)]
    if gaps in ("low", "high"):
        return gaps, [simple.extreme(table, share, seed, high=gaps == "high")]
    if gaps == "alike" and given.censored:
        return "limit", [_past_a_raised_limit(table, given.censored.side, share, seed)]
    if given.keys:
        most = runs.sample_size(table.shape[1])
        holdout = runs.runs(table, given.keys, share, most, seed, long=gaps == "runs")
        varies = moments(holdout.truth)[1] > 0  # an array's time and group columns do not
        return gaps, [holdout._replace(hidden=holdout.hidden & varies)]
    if (has_runs := simple.has_runs(table)) or gaps == "runs":
        steps = torch.arange(len(table))
        in_order = Keys(0 * steps, steps < 0, steps.double(), Clock("order"))
        return gaps, [runs.runs(table, in_order, share, len(table), seed, long=not has_runs)]
    # Cells that are hidden together make one another harder, so a small table hides them in folds.
    count, empty = FOLDS if len(table) <= MOST_ROWS else 1, bool(table.isnan().all(1).any())
    return gaps, [
        copy_masking.alike(table, share / count, MOST_ROWS, FOLDS * seed + fold, empty_rows=empty)
        for fold in range(count)
    ]


def _past_a_raised_limit(table: Tensor, side: Tensor, share: float, seed: int) -> Holdout:
    """Hide the values nearest to the limit in censored columns, and as "alike" does elsewhere."""
    holdout = copy_masking.alike(table, share, len(table), seed, empty_rows=False)
    beyond, _ = simple.raise_limit(holdout.truth, side, share)
    return holdout._replace(hidden=beyond.where((side != 0) & beyond.any(0), holdout.hidden))


def _mask(gaps: Any, given: reading.Prepared) -> Tensor:
    """The cells to hide in the used columns of the rows that were read."""
    if frames.is_frame(gaps) and given.columns:
        gaps = frames.select(frames.wrap(gaps), given.names, "gaps")
    mask = gaps.cpu().numpy() if isinstance(gaps, Tensor) else np.asarray(gaps)
    if mask.dtype != bool or mask.ndim < 2:
        raise TypeError(
            f"gaps has dtype {mask.dtype} and shape {mask.shape}; use one of {KINDS}, or booleans "
            "of the table's shape that are True at the cells to hide"
        )
    cells = torch.tensor(mask.reshape(-1, mask.shape[-1]).copy())
    if given.columns and cells.shape[1] == len(given.columns):
        cells = cells[:, [column.role != "passed" for column in given.columns]]
    if given.numbers is not None and (
        len(given.numbers) <= given.numbers[-1] < len(cells) or given.n_rows == len(cells)
    ):
        cells = cells[given.numbers]  # of a table or a stream that was sampled
    if cells.shape != given.x.shape:
        raise ValueError(
            f"gaps has shape {mask.shape} and the table has shape {tuple(given.x.shape)}; pass "
            "one boolean for each cell"
        )
    known = ~given.x.isnan().cpu()
    if not (cells & known).any():
        raise ValueError("gaps hides no known cell; it must be True at the cells to hide")
    return cells


def _scored(whole: Holdout) -> Holdout:
    """At most MOST_ROWS rows, in the table's order, preferring those that have hidden cells."""
    chosen = (~whole.hidden.any(1)).byte().argsort(stable=True)[:MOST_ROWS]
    chosen = chosen[whole.rows[chosen].argsort()]
    return whole.select(chosen)
