"""A fill suits its column in every format: whole if the column is, and never cut to fit."""

import io
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from torchimpute.cli import source

READERS = {
    "csv": pd.read_csv,
    "parquet": pd.read_parquet,
    "feather": pd.read_feather,
    "xlsx": pd.read_excel,
    "dta": pd.read_stata,
    "sav": pd.read_spss,
    "npy": lambda path: pd.DataFrame(np.load(path)),
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 16)


def heights(last, dtype="Int8"):
    """Only the last row, in the third batch, has a gap. In all.csv, cm is twice `half`."""
    pd.DataFrame({"cm": np.arange(0, 300, 2), "half": np.arange(150)}).to_csv(
        "all.csv", index=False
    )
    half = np.int8([*range(39), last // 2])
    return pd.DataFrame({"cm": pd.array([*range(0, 78, 2), None], dtype), "half": half})


@pytest.mark.parametrize("last", [90, 190])
@pytest.mark.parametrize(
    ("given", "output"),
    [("parquet", "parquet"), ("feather", "feather"), ("dta", "dta"), ("dta", "parquet")],
)
def test_a_narrow_type_widens_only_if_a_fill_needs_it(shell, given, output, last):
    frame = heights(last)
    frame.to_parquet("in.parquet"), frame.to_feather("in.feather")
    frame.to_stata("in.dta", write_index=False)
    said = shell("fill", f"in.{given}", "-o", f"out.{output}", "--reference=all.csv").err
    out = READERS[output](f"out.{output}")
    assert out["cm"].tolist() == [*range(0, 78, 2), last]
    widened = [4, 4] if output == "dta" else [2, 1]  # ReadStat writes nothing narrower than long
    assert [own.itemsize for own in out.dtypes] == (widened if last > 127 else [1, 1])
    assert said.count("Column 'cm' is widened") == (last > 127) and "Filled 1 cell " in said


def test_an_array_widens_as_a_whole(shell):
    np.save("in.npy", heights(190).fillna(-1).to_numpy(np.int8))
    said = shell("fill", "in.npy", "-o", "out.npy", "--reference=all.csv", "--na=-1").err
    out = np.load("out.npy")
    assert out.dtype == np.int16 and out[-1].tolist() == [190, 95] and "to int16" in said


@pytest.mark.parametrize(
    ("kind", "value", "fill"),
    [(pa.float16(), np.float16(0.5), 70_000), (pa.decimal128(2, 1), Decimal("0.5"), 25)],
)
def test_floats_and_decimals_widen(shell, kind, value, fill):
    pq.write_table(pa.table({"x": pa.array([value, None], kind), "y": [1, 2]}), "in.parquet")
    shell("fill", "in.parquet", "-o", "out.parquet", f"--bounds={fill},{fill}")
    assert pq.read_table("out.parquet")["x"].to_pylist() == [0.5, fill]


def test_all_parts_and_all_draws_widen_alike(shell):
    Path("in").mkdir()
    for name, last in (("a", 90), ("b", 190)):
        heights(last).to_parquet(f"in/{name}.parquet")
    shell("fill", "in", "-o", "out", "--reference=all.csv")
    assert [pq.read_schema(f"out/{name}.parquet").types[0] for name in "ab"] == [pa.int16()] * 2
    shell("fill", "in", "-o", "draws.parquet", "--reference=all.csv", "--draws=2")
    np.testing.assert_allclose(
        pd.read_parquet("draws.parquet")["cm"][39::40], [90, 190] * 2, atol=4
    )


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_cannot_begin_again(shell, monkeypatch):
    Path("in").mkdir()
    for name, last in (("a", 90), ("b", 190)):
        heights(last).to_parquet(f"in/{name}.parquet")
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0", "MASTER_ADDR": "127.0.0.1"}
    with monkeypatch.context() as environment:
        for name, value in (rank | {"GLOO_SOCKET_IFNAME": "lo"}).items():
            environment.setenv(name, value)
        status, _, error = shell.run("fill", "in", "-o", "out", "--reference=all.csv")
    assert status == 1 and "without torchrun" in error and not Path("out/_SUCCESS").exists()
    shell("fill", "in", "-o", "out", "--reference=all.csv")
    assert pd.read_parquet("out")["cm"][39::40].tolist() == [90, 190]


def test_a_stream_cannot_begin_again(shell, monkeypatch):
    heights(190).to_parquet("in.parquet")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO()))
    status, _, error = shell.run("fill", "in.parquet", "-o", "-", "--reference=all.csv")
    assert status == 1 and "'cm' needs the wider type int16" in error and "a named file" in error


@pytest.mark.parametrize(
    ("given", "output"),
    [(suffix, suffix) for suffix in READERS] + [("xpt", "csv"), ("parquet", "xlsx")],
)
def test_whole_numbers_get_whole_fills(shell, given, output):
    rng = np.random.default_rng(0)
    x = (50 + 9 * rng.normal(size=(60, 1)) + 3 * rng.normal(size=(60, 3))).round()
    x[-1, 1] += 0.5  # the one fraction is in the last batch
    gaps = np.arange(60)[:, None] % 7 == [0, 1, -1]
    frame = pd.DataFrame(np.where(gaps, np.nan, x), columns=list("ABC"))
    frame.to_csv("in.csv", index=False), frame.to_excel("in.xlsx", index=False)
    frame.to_parquet("in.parquet"), frame.to_feather("in.feather"), np.save("in.npy", frame)
    for suffix, name in (("dta", "dta"), ("sav", "sav"), ("xpt", "xport")):
        getattr(pyreadstat, f"write_{name}")(frame, f"in.{suffix}")
    shell("fill", f"in.{given}", "-o", f"out.{output}")
    out = READERS[output](f"out.{output}").to_numpy(float)
    assert (out[:, 0] % 1 == 0).all() and (out[gaps[:, 1], 1] % 1).any()
    assert np.abs(out - x).max() < 15
