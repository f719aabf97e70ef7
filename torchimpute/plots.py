"""The picture of an evaluation, and what it shares with the picture of draws."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._extras import require
from ._scores import TITLES
from ._tables.columns import Label, listing, printable

COLORS = {"torchimpute": "#0072b2", "knn": "#e69f00", "interpolation": "#009e73", "mean": "#999999"}
PLAIN = {"parse_math": False, "usetex": False}  # a name such as $x^2$ is not a formula
MOST_BANDS = 1000  # of rows, in the pattern of gaps
MOST_NAMES = 40
LONGEST_NAME = 28

Panel = dict[str, np.ndarray]  # a column's hidden cells: the "true" ones, and each method's fills


def draw_scores(names: Sequence[Label], gaps: np.ndarray, panels: dict[Label, Panel]) -> Any:
    """The pattern of gaps, above a scatter plot and distribution functions for each panel."""
    pattern = 1.2 + 0.13 * min(len(names), MOST_NAMES)
    figure = new_figure(max(8, 3 * len(panels)), pattern + 5.8 * bool(panels))
    if not panels:
        _pattern(figure.subplots(), names, gaps)
        return figure
    top, bottom = figure.subfigures(2, height_ratios=[pattern, 5.8])
    _pattern(top.subplots(), names, gaps)
    grid = bottom.subplots(2, len(panels), squeeze=False)
    for (name, panel), (above, below) in zip(panels.items(), grid.T, strict=True):
        above.set_title(short(name), **PLAIN)
        _scatter(above, panel)
        _distributions(below, panel)
    grid[0, 0].set_ylabel("imputed value")
    grid[1, 0].set_ylabel("cumulative share")
    lines, labels = grid[1, 0].get_legend_handles_labels()
    bottom.legend(lines, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
    return figure


def _pattern(axes: Any, names: Sequence[Label], gaps: np.ndarray) -> None:
    """The columns with the most gaps, in the table's order. A band's shade is its share of gaps."""
    shares = gaps.mean(0)
    shown = np.sort(np.argsort(-shares, kind="stable")[:MOST_NAMES])
    bands = np.array_split(gaps[:, shown], min(len(gaps), MOST_BANDS))
    image = np.stack([band.mean(0) for band in bands], 1)
    extent = (0, len(gaps), len(shown) - 0.5, -0.5)
    axes.imshow(
        image, "Greys", vmin=0, vmax=1.2, aspect="auto", extent=extent, interpolation="none"
    )
    ticks = range(len(shown))
    axes.set_yticks(ticks, [short(names[j]) for j in shown], fontsize=7, **PLAIN)
    right = axes.secondary_yaxis("right")
    right.set_yticks(ticks, [f"{shares[j]:.1%}" for j in shown], fontsize=7, **PLAIN)
    which = f", in the {len(shown)} of {len(names):,} columns with the most"
    axes.set_title("Gaps" + which * (len(shown) < len(names)), loc="left")
    axes.set_xlabel("row")


def _scatter(axes: Any, panel: Panel) -> None:
    for method in ("knn", "torchimpute"):
        axes.scatter(panel["true"], panel[method], 14, COLORS[method], alpha=0.7, linewidths=0)
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    ends = min(left, low), max(right, high)
    axes.plot(ends, ends, color="black", linewidth=0.7, zorder=0)
    axes.set(xlim=ends, ylim=ends, xlabel="true value")


def _distributions(axes: Any, panel: Panel) -> None:
    (_, truth), *methods = panel.items()
    axes.ecdf(truth, color="black", linewidth=2.2, label="true")
    for order, (method, fills) in enumerate(methods):
        style = {"color": COLORS[method], "linewidth": 1.3, "zorder": 5 - order}
        axes.ecdf(fills, label=TITLES.get(method, method), **style)
    axes.set_xlabel("hidden value")


def choose(
    asked: Iterable[Label] | None,
    names: Sequence[Label],
    among: list[int],
    gaps: np.ndarray,
    most: int,
    what: str,
) -> list[int]:
    """The positions of the `asked` columns, or of those `among` them with the most gaps."""
    asked = [] if asked is None else [asked] if isinstance(asked, str) else list(asked)
    places, counts = {names[j]: j for j in among}, gaps.sum(0)
    if unknown := [name for name in asked if name not in places]:
        some = f": {listing(list(places))}" if places else ""
        raise ValueError(f"cannot plot {listing(unknown)}; name {what}{some}")
    return [places[name] for name in asked] or sorted(among, key=lambda j: -counts[j])[:most]


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plot").Figure(
        (width, height), dpi=120, layout="constrained"
    )


def saved(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    if path is not None:
        figure.savefig(path)
    return figure


def short(name: Label) -> str:
    """Both ends of a long name, which is where similar names differ."""
    text, half = printable(name), LONGEST_NAME // 2
    return text if len(text) <= LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"
