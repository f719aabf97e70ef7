"""--draws, --ordinal and --snap."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pyreadstat
import pytest
from generators import numbers, sensors, with_outages

from torchimpute import Imputer
from torchimpute._estimators.temporal import tiles
from torchimpute.cli import source

TABLE = pd.DataFrame(numbers(60), columns=list("abcd"))


def draws_of(path, table):
    """(draws, rows, columns), having checked how they are stacked."""
    out = pd.read_parquet(path)
    count = len(out) // len(table)
    assert out["draw"].tolist() == np.repeat(np.arange(1, count + 1), len(table)).tolist()
    drawn = out[list(table)].to_numpy().reshape(count, *table.shape)
    assert ((drawn == table.to_numpy()) | table.isna().to_numpy()).all() and out.notna().all().all()
    return drawn


def test_draws_spread_as_the_library_s_deviations_say(shell):
    TABLE.to_parquet("in.parquet")
    shell("fill", "in.parquet", "-o", "out.parquet", "--draws=60", "--seed=0")
    drawn, gaps = draws_of("out.parquet", TABLE), TABLE.isna().to_numpy()
    found = Imputer().fit(TABLE).explain(TABLE)
    z = ((drawn - found.values.to_numpy())[:, gaps]) / found.std.to_numpy()[gaps]
    assert abs(z.mean()) < 0.2 and 0.7 < z.std() < 1.4


def test_a_seed_repeats_the_draws_and_the_summary_gives_it(shell):
    TABLE.to_csv("in.csv", index=False)

    def run(*flags):
        result = shell("fill", "in.csv", "-o", "-", "--draws=2", *flags)
        return result.out, result.err.partition("(--seed ")[2].partition(")")[0]

    first, seed = run()
    assert run("--seed", seed)[0] == first != run()[0]
    Path("in.csv").write_text("draw,b\n1,2\n3,\n")
    assert "'draw' already" in shell.refuses("fill", "in.csv", "-o", "out.csv", "--draws=2")


@pytest.mark.parametrize("flags", [[], ["--censored=below"], ["--time"], ["--group=site"]])
def test_draws_do_not_depend_on_the_batches(shell, monkeypatch, flags):
    monkeypatch.setattr(tiles, "MARGIN", 8)
    table = pd.DataFrame(with_outages(sensors(300, 2, 2)).reshape(-1, 2) + 50, columns=["a", "b"])
    table.assign(site=np.arange(600) // 100).to_parquet("in.parquet")
    shell("fit", "in.parquet", "-o", "model", *flags)
    for name, rows in (("whole", 600), ("parts", 50)):
        monkeypatch.setattr(source, "BATCH_ROWS", rows)
        shell("fill", "in.parquet", "-o", name, "--model=model", "--draws=2", "--seed=5")
    whole = draws_of("whole", table)
    np.testing.assert_allclose(draws_of("parts", table), whole, rtol=1e-6)
    assert (whole[0] != whole[1])[table.isna()].mean() > 0.9


def test_a_folder_and_an_array_are_stacked_into_one_file(shell):
    TABLE.assign(site=np.arange(60) // 30).to_parquet("in", partition_cols=["site"], index=False)
    shell("fill", "in", "-o", "out.parquet", "--draws=2")
    assert len(draws_of("out.parquet", TABLE)) == 2
    np.save("in.npy", TABLE)
    shell("fill", "in.npy", "-o", "out.npy", "--draws=3")
    assert np.load("out.npy")[:, 4].tolist() == [1] * 60 + [2] * 60 + [3] * 60


LEVELS = ["low", "mid", "high"]  # which is not the order of the alphabet


def graded():
    """A level that follows x."""
    x = np.arange(90) / 30
    level = pd.Categorical.from_codes(np.where(np.arange(90) % 9, x.astype(int), -1), LEVELS, True)
    return pd.DataFrame({"x": x, "level": level})


@pytest.mark.parametrize("suffix", ["csv", "parquet", "feather", "sav"])
def test_ordered_categories_reach_the_library_in_order(shell, suffix):
    table, flags = graded(), []
    if suffix == "sav":
        table = table.assign(level=table["level"].cat.codes.replace(-1, np.nan))
        labels, measures = {"level": dict(enumerate(LEVELS))}, {"level": "ordinal"}
        pyreadstat.write_sav(
            table, "in.sav", variable_value_labels=labels, variable_measure=measures
        )
    elif suffix == "csv":
        table.to_csv("in.csv", index=False)
        assert "level=low," in shell.refuses("fit", "in.csv", "-o", "model", "--ordinal=level")
        flags = ["--ordinal", "level=low,mid,high"]
    else:
        getattr(table, f"to_{suffix}")(f"in.{suffix}")
    shell("fit", f"in.{suffix}", "-o", "model", *flags)
    wanted = Imputer(ordinal=["level"]).fit(table).explain(table)
    found = Imputer.load("model").explain(table)
    unordered = Imputer(categorical=["level"], ordinal=[]).fit(table).explain(table)
    np.testing.assert_allclose(found.std, wanted.std, atol=1e-9)
    assert not np.allclose(found.std, unordered.std, equal_nan=True)
    shell("fill", f"in.{suffix}", "-o", "out.parquet", "--model=model")
    assert pq.read_table("out.parquet")["level"].to_pylist() == wanted.values["level"].tolist()


def test_snap_as_a_flag_in_a_model_and_on_top_of_one(shell):
    table = TABLE.round()
    table.to_parquet("in.parquet")
    shell("fit", "in.parquet", "-o", "plain")
    shell("fit", "in.parquet", "-o", "snapping", "--snap")
    # One row of fractions, since a file of whole numbers gets whole fills in any case.
    pd.concat([table, table.mean().to_frame().T], ignore_index=True).to_parquet("new.parquet")
    for flags, whole in {
        ("--reference=in.parquet", "--snap"): True,
        ("--model=snapping",): True,
        ("--model=plain", "--snap"): True,
        ("--model=plain",): False,
        ("--model=snapping", "--no-snap"): False,
    }.items():
        shell("fill", "new.parquet", "-o", "out.parquet", *flags)
        assert (pd.read_parquet("out.parquet")[:-1] % 1 == 0).all().all() == whole, flags
