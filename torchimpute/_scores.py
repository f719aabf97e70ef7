"""An evaluation's scores: measured by column, pooled, and laid out as text."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import metrics
from ._core.holdout.holdout import Holdout
from ._tables.columns import Column, Label, aligned, printable

OURS = "torchimpute"
TITLES = {"knn": "KNN"}
MEASURES = ("rmse", "pac", "dac", "coverage", "wrong", "bias")
IN_UNITS = ("rmse", "bias")  # of their column; the others are percentages

Record = dict[str, Any]


def by_column(
    columns: list[Column], gaps: Tensor, holdout: Holdout, fills: dict[str, Tensor], std: Tensor
) -> list[Record]:
    truth, hidden = holdout.truth, holdout.hidden
    numeric, counts = torch.tensor([column.role == "number" for column in columns]), hidden.sum(0)

    def measure(method: str, filled: Tensor) -> dict[str, list[float]]:
        measures = {
            "rmse": (metrics.rmse(truth, filled, hidden), numeric),
            "pac": (metrics.pac(truth, filled, hidden), numeric),
            "dac": (metrics.dac(truth, filled), numeric),
            "coverage": (100 * holdout.coverage(filled, std), numeric & (method == OURS)),
            "wrong": (100 * holdout.mean(filled != truth), ~numeric),
            "bias": (holdout.mean(filled - truth), numeric),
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


def overall(scores: list[Record], spreads: Mapping[Label, float], by_gaps: bool) -> list[Record]:
    """For each method, the mean over columns, weighted by their gaps or by their hidden cells."""

    def pool(own: list[Record], key: str) -> float | None:
        scaled, power = key in IN_UNITS, 2 if key == "rmse" else 1
        own = [s for s in own if s.get(key) is not None and (spreads[s["column"]] or not scaled)]
        weight = "gaps" if by_gaps and any(s["gaps"] for s in own) else "hidden"
        values = [
            s[weight] * (s[key] / (spreads[s["column"]] if scaled else 1)) ** power for s in own
        ]
        return (sum(values) / sum(s[weight] for s in own)) ** (1 / power) if own else None

    methods = dict.fromkeys(score["method"] for score in scores)
    by_method = {method: [s for s in scores if s["method"] == method] for method in methods}
    return [
        {"column": None, "method": method}
        | {key: sum(score[key] for score in own) for key in ("gaps", "hidden")}
        | {key: pool(own, key) for key in MEASURES}
        for method, own in by_method.items()
    ]


def report(scores: list[Record], pooled: list[Record], caveat: str) -> str:
    count = len(pooled)
    groups = [scores[i : i + count] for i in range(0, len(scores), count)]
    numbers = [group for group in groups if group[0]["rmse"] is not None]
    categories = [group for group in groups if group[0]["wrong"] is not None]
    tables = [
        _table(numbers, {"rmse": "RMSE", "pac": "PAC %", "dac": "DAC %"}, numeric=True),
        _table(categories, {"wrong": "wrong %"}, numeric=False),
    ]
    errors = [{s["method"]: s["rmse"] for s in group} for group in numbers]
    errors += [{s["method"]: s["wrong"] for s in group} for group in categories]
    knn, mean = (sum(error[OURS] < error[other] for error in errors) for other in ("knn", "mean"))
    lines = [
        f"Lower is better. Of {len(errors)} columns, torchimpute has a smaller error than KNN in "
        f"{knn} and than the mean in {mean}."
    ]
    ours, *others = pooled
    if ours["rmse"] is not None:
        beside = ", ".join(
            f"{TITLES.get(s['method'], s['method'])} {s['rmse']:.3g}" for s in others
        )
        lines.append(
            f"Overall, in standard deviations: RMSE {ours['rmse']:.3g} ({beside}), with "
            f"{ours['coverage']:.0f}% of the hidden cells in their 90% intervals."
        )
        if ours["rmse"] > 0.95 * others[-1]["rmse"]:
            lines.append("On this table the fills are no better than the mean.")
    return "\n\n".join([*filter(None, tables), "\n".join([*lines, caveat])])


def _table(groups: list[list[Record]], titles: dict[str, str], numeric: bool) -> str:
    """A line for each column: its counts, then each measure for every method."""
    if not groups:
        return ""
    names = TITLES | ({} if numeric else {"mean": "mode"})
    beside = [str(names.get(score["method"], score["method"])) for score in groups[0][1:]]
    lines = [["column", "gaps", "hidden", *(w for t in titles.values() for w in (t, *beside))]]
    lines[0] += ["bias", "in 90%"] * numeric
    for group in groups:
        own = group[0]
        line = [printable(own["column"]), f"{own['gaps']:,}", f"{own['hidden']:,}"]
        line += [_spell(key, scores[key]) for key in titles for scores in group]
        if numeric:
            line += [_spell("bias", own.get("bias")), f"{own['coverage']:.0f}"]
        lines.append(line)
    starts = slice(3, None, len(groups[0]))  # of each measure's columns, which are set apart
    for line in lines:
        line[starts] = [f"  {cell}" for cell in line[starts]]
    return aligned(lines)


def _spell(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    digits = 3 if abs(value) < 999.5 else 4
    return f"{value:.{digits}g}" if key in IN_UNITS else f"{value:.1f}"
