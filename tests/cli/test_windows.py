"""--time and --group: a file is filled a window at a time, with the fills of the whole."""

import numpy as np
import pandas as pd
import pytest
from generators import sensors, with_outages

from torchimpute import Imputer
from torchimpute._estimators.temporal import tiles
from torchimpute._model.fitted import Fitted
from torchimpute.cli import source

NAMES = ["a", "b"]


def stations(steps):
    table = pd.DataFrame(with_outages(sensors(steps, 2, 2)).reshape(-1, 2).round(6), columns=NAMES)
    hours = pd.date_range("2024", periods=steps, freq="h").strftime("%Y-%m-%d %H:%M")
    return table.assign(site=np.repeat(["NA", "007"], steps), date=np.tile(hours, 2))


@pytest.mark.parametrize(
    ("order", "suffix"), [("site", "csv"), ("date", "parquet"), ("none", "csv")]
)
def test_windows_give_the_fills_of_the_whole_file(shell, monkeypatch, order, suffix):
    monkeypatch.setattr(tiles, "MARGIN", 8)
    monkeypatch.setattr(source, "BATCH_ROWS", 250)
    table = stations(6000)
    table.to_csv("sorted.csv", index=False)  # a sample of shuffled rows is refused
    table = table.sample(frac=1, random_state=0) if order == "none" else table
    table = table.sort_values("date", kind="stable") if order == "date" else table
    getattr(table, f"to_{suffix}")(f"in.{suffix}", index=False)
    shell(
        "fit",
        "sorted.csv" if order == "none" else f"in.{suffix}",
        "-o",
        "model.pt",
        "--time=date",
        "--group=site",
        "--max-reference=3000",
    )
    expected, sizes, explain = Imputer.load("model.pt")(table), [], Fitted.explain
    monkeypatch.setattr(Fitted, "explain", lambda s, r: sizes.append(len(r.x)) or explain(s, r))
    shell("fill", f"in.{suffix}", "-o", f"out.{suffix}", "--model=model.pt")
    filled = (
        pd.read_csv("out.csv", dtype={"site": str}, keep_default_na=False)
        if suffix == "csv"
        else pd.read_parquet("out.parquet")
    )
    np.testing.assert_allclose(filled[NAMES], expected[NAMES], atol=2e-6)
    assert (filled[["site", "date"]].to_numpy() == table[["site", "date"]].to_numpy()).all()
    assert (max(sizes) == len(table)) == (order == "none")


def test_max_gap_the_rows_own_order_and_the_hint(shell):
    table = stations(300)[:300].drop(columns="site")
    table.to_csv("in.csv", index=False)
    assert "pass --time date for" in shell("fill", "in.csv", "-o", "out.csv").err
    said = shell(
        "fill", "in.csv", "-o", "out.csv", "--time", "date", "--max-gap", "6h", "--std"
    ).err
    assert f"Left unfilled: {table.isna().sum().sum()} cells" in said
    assert pd.read_csv("out.csv")[list(table)].equals(table)
    shell("fill", "in.csv", "-o", "out.csv", "--time", "--causal")
    assert pd.read_csv("out.csv").notna().all().all()
    assert "interpolation" in shell("evaluate", "in.csv", "--time", "date").out
    assert "--time names 'day'" in shell.refuses("fill", "in.csv", "-o", "out.csv", "--time=day")
