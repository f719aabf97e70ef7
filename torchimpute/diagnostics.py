"""A picture of each column's observed values beside its drawn ones."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ._extras import require
from ._tables.columns import Column, Label, used
from .module import Imputer, fitted_of
from .plots import PLAIN, choose, new_figure, saved, short

__all__ = ["plot_draws"]

MOST_PANELS, MOST_BARS = 12, 12
OBSERVED, DRAWN = "#0072b2", "#d55e00"


def plot_draws(
    imputer: Imputer,
    x: Any,
    path: str | os.PathLike[str] | None = None,
    columns: Iterable[Label] | None = None,
) -> Any:
    """A Matplotlib figure of each column's observed values, and of five draws at its gaps.

    Where values are missing by chance the two should look alike. Elsewhere they may differ, but
    in a way that the other columns explain.

    Args:
        imputer: A fitted one.
        x: The table with its gaps.
        path: Where to save the figure as well.
        columns: Their names, or an array's positions. By default, the twelve with the most gaps.
    """
    fitted = fitted_of(imputer)
    table = fitted.read(x)
    names, observed = list(fitted.names), table.x.detach().cpu().double().numpy()
    gaps = np.isnan(observed)
    if not gaps.any():
        raise ValueError("x has no gaps, so nothing is drawn; pass the table before it is filled")
    among, what = np.flatnonzero(gaps.any(0)).tolist(), "some of those with gaps that are filled"
    shown = choose(columns, names, among, gaps, MOST_PANELS, what)
    shown = sorted(shown) if columns is None else shown
    across = min(4, len(shown))
    down = math.ceil(len(shown) / across)
    figure = new_figure(max(4.5, 3 * across), 2.3 * down + 0.4)
    drawn = fitted.draw(table.asked, 5, torch.Generator().manual_seed(0)).cpu().double().numpy()
    roles = used(fitted.columns) if fitted.columns else [Column(n, "number") for n in names]
    for place, j in enumerate(shown, 1):
        axes, missing = figure.add_subplot(down, across, place), gaps[:, j]
        samples = [own[np.isfinite(own)] for own in (observed[:, j], *drawn[:, missing, j])]
        if not fitted.model.encoding.numbers[j] or len(np.unique(samples[0])) <= MOST_BARS:
            _shares(axes, samples, roles[j].categories)
        else:
            _densities(axes, samples)
        axes.set_title(short(names[j]), fontsize=10, **PLAIN)
        axes.spines[["top", "right"]].set_visible(False)
    line = require("matplotlib.lines", "plot").Line2D
    keys = [line([], [], color=color, linewidth=3) for color in (OBSERVED, DRAWN)]
    figure.legend(keys, ["observed", "drawn"], loc="outside lower center", ncols=2, frameon=False)
    return saved(figure, path)


def _shares(axes: Any, samples: list[np.ndarray], categories: Sequence[Label]) -> None:
    """Bars for the commonest values, and a mark for each draw."""
    values, counts = np.unique(np.concatenate(samples), return_counts=True)
    values = values[np.sort(np.argsort(-counts, kind="stable")[:MOST_BARS])]
    observed, *draws = ((own[:, None] == values).sum(0) / max(1, len(own)) for own in samples)
    places = np.arange(len(values))
    axes.bar(places, observed, color=OBSERVED, alpha=0.6)
    for shares in draws:
        axes.hlines(shares, places - 0.4, places + 0.4, color=DRAWN, linewidth=1)
    words = [
        (short(categories[int(v)]) if v >= 0 else "other") if categories else f"{v:.4g}"
        for v in values
    ]
    slant = {"rotation": 40, "ha": "right"} if sum(map(len, words)) > 24 else {}
    axes.set_xticks(places, words, fontsize=7, **slant, **PLAIN)
    axes.set_ylabel("share")


def _densities(axes: Any, samples: list[np.ndarray]) -> None:
    """Smoothed histograms, with one bandwidth so that they can be compared."""
    from scipy.ndimage import gaussian_filter1d  # slow to import

    ends = np.quantile(np.concatenate(samples), [0.002, 0.998])
    edges = np.histogram_bin_edges(ends, 200)
    width = 40 * max(1, len(samples[1])) ** -0.2  # in bins
    for number, own in enumerate(samples):
        density = np.histogram(own, edges)[0] / max(1, len(own)) / (edges[1] - edges[0])
        style = (
            {"color": DRAWN, "lw": 0.8, "zorder": 1} if number else {"color": OBSERVED, "lw": 2.2}
        )
        axes.plot((edges[1:] + edges[:-1]) / 2, gaussian_filter1d(density, width / 2), **style)
    axes.set(ylabel="density", yticks=[], ylim=(0, None))
    axes.locator_params(axis="x", nbins=4)
