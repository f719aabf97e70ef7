"""Parquet, .npy, and going from one format to another."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from generators import numbers
from shell import snapshot

import torchimpute
from torchimpute.cli import source


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 16)


def table_of(x):
    return pa.table(list(x.T), names=list("abcd"))


def test_parquet_keeps_types_metadata_and_every_known_cell(shell):
    day = datetime.date(2024, 1, 1)
    fillable = {
        pa.float64(): 1.5,
        pa.float32(): 0.25,
        pa.float16(): np.float16(0.5),
        pa.int8(): -7,
        pa.uint64(): 2**40,
        pa.bool_(): True,
        pa.decimal128(6, 2): Decimal("12.30"),
        pa.string(): "a",
        pa.large_string(): "b",
        pa.string_view(): "c",
    }
    others = {
        pa.date32(): day,
        pa.timestamp("ns", "Europe/Oslo"): 1,
        pa.list_(pa.int32()): [1, 2],
        pa.struct([("x", pa.int8())]): {"x": 1},
        pa.binary(): b"\xff",
        pa.binary_view(): b"\xff",
        pa.null(): None,
    }

    def table(filled):
        columns = {"big": pa.array([2**53 + 1] * 39 + [2**53 if filled else None])}
        for kind, value in (fillable | others).items():
            gap = value if filled and kind in fillable else None
            columns[str(kind)] = pa.array([value] * 20 + [gap] + [value] * 19, kind)
        return pa.table(columns).replace_schema_metadata({"made by": "me"})

    pq.write_table(table(False), "in.parquet", compression="zstd")
    constant = "bool,string,large_string,string_view"
    summary = shell("fill", "in.parquet", "-o", "out.parquet", "--categorical", constant).err
    out = pq.ParquetFile("out.parquet")
    assert out.read().to_pydict() == table(True).to_pydict()
    assert out.schema_arrow.equals(pq.read_schema("in.parquet"), check_metadata=True)
    assert out.metadata.row_group(0).column(0).compression == "ZSTD"
    assert "Filled 11 cells" in summary and "'null' (no values)" in summary


def test_parquet_equals_the_library_and_nan_is_a_gap(shell, route):
    x = numbers()
    pq.write_table(table_of(x), "in.parquet")
    flags = [f"--{name}={value}" for name, value in route.items()]
    shell("fill", "in.parquet", "-o", "out.parquet", "--std", *flags)
    found = torchimpute.Imputer(**route).fit(x).explain(x)
    out = pd.read_parquet("out.parquet")
    assert list(out) == [*"abcd", "a_std", "b_std", "c_std", "d_std"]
    np.testing.assert_allclose(out, np.hstack([found.values, found.std]), rtol=1e-6)


def test_a_pandas_frame_keeps_its_index_and_the_order_of_its_categories(shell):
    size = pd.Categorical(["low", "high"] * 20, ["low", "unused", "high"], ordered=True)
    whole = pd.DataFrame({"size": size, "n": pd.array([1, 9] * 20, "Int16"), "x": [0.0, 5.0] * 20})
    whole.index = pd.Index(np.arange(40) ** 2, name="when")
    frame = whole.copy()
    frame.iloc[3, 0] = frame.iloc[30, 1] = None
    frame.to_parquet("in.parquet")
    assert "'when' (the index)" in shell("fill", "in.parquet", "-o", "in.parquet").err
    pd.testing.assert_frame_equal(pd.read_parquet("in.parquet"), whole)


def test_markers_in_typed_columns(shell):
    columns = {"i": [3, 3, -200], "f": np.float32([2, 2, -9.9]), "s": ["NA", "NA", "?"]}
    pq.write_table(pa.table(columns | {"x": [1.0, 1.0, np.inf]}), "in.parquet")
    assert "row 2 (from 0) has inf in column 'x'" in shell.refuses("fill", "in.parquet", "-o", "o")
    markers = "--na=-200", "--na=f=-9.9", "--na=?", "--na=inf", "--na=x=1e3"
    said = shell("fill", "in.parquet", "-o", "o", *markers, "--categorical=s").err
    assert "Read as missing: '-9.9' in column 'f'." in said and "'?' in column 's'" in said
    assert pq.read_table("o").to_pylist() == [{"i": 3, "f": 2, "s": "NA", "x": 1}] * 3


def test_hive_partitions_inform_fills_and_stay_in_the_paths(shell):
    sites = ["north", "south"] * 20 + [None]
    x = pa.array([None, None] + [1.0, 9.0] * 19 + [5.0])
    pq.write_to_dataset(pa.table({"site": sites, "x": x}), "in", partition_cols=["site"])
    Path("in/_SUCCESS").touch()
    summary = shell("fill", "in", "-o", "out").err
    assert "Filled 2 cells" in summary and "'site' (used, but not filled)" in summary
    for path in Path("in").rglob("*.parquet"):
        part = pq.ParquetFile(Path("out", *path.parts[1:])).read()
        assert part.column_names == ["x"]
        np.testing.assert_allclose(part["x"], part["x"][-1].as_py(), atol=0.2)


def test_parts_may_differ_in_type(shell):
    Path("in").mkdir()
    parts = {"a": [None, None], "b": [2, 2, None], "c": [2.25, None], "d": []}
    for name, values in parts.items():
        pq.write_table(pa.table({"x": values, "y": [1.0] * len(values)}), f"in/{name}.parquet")
    shell("fill", "in", "-o", "out")
    out = {name: pq.read_table(f"out/{name}.parquet")["x"] for name in parts}
    assert out["b"].type == pa.int64() and out["b"].to_pylist() == [2, 2, 2]
    assert out["a"].to_pylist() == pytest.approx([6.25 / 3] * 2) and len(out["d"]) == 0
    pq.write_table(pa.table({"x": [1.0]}), "in/e.parquet")
    assert "e.parquet has column 'y'" in shell.refuses("fill", "in", "-o", "out")


def test_an_empty_column_takes_its_type_from_the_model(shell):
    teacher = "--reference=train.parquet", "--categorical=k"
    pq.write_table(pa.table({"k": ["a"] * 3, "n": [2] * 3, "x": [1.0] * 3}), "train.parquet")
    pq.write_table(pa.table({"k": [np.nan], "n": [None], "x": [1.0]}), "in.parquet")
    shell("fill", "in.parquet", "-o", "out", *teacher)
    assert pq.read_table("out").to_pylist() == [{"k": "a", "n": 2, "x": 1}]
    pq.write_table(pa.table({"k": [7], "n": [None], "x": [1.0]}), "in.parquet")
    error = shell.refuses("fill", "in.parquet", "-o", "out", *teacher)
    assert "column 'k' has type int64" in error


def test_a_folder_replaces_only_an_earlier_output(shell):
    Path("in").mkdir()
    for name in "ab":
        pq.write_table(table_of(numbers()), f"in/{name}.parquet")
    shell("fill", "in", "-o", "out")
    Path("in/b.parquet").unlink()
    Path("out/.DS_Store").touch()
    shell("fill", "in", "-o", "out")
    assert {path.name for path in snapshot("out")} == {"a.parquet", "_SUCCESS"}
    for output in ("in", "in/out", "."):
        assert "overlaps the input" in shell.refuses("fill", "in", "-o", output)
    assert "not a folder" in shell.refuses("fill", "in", "-o", "-")
    shell("fit", "in", "-o", "model")
    pq.write_table(table_of(np.full((1, 4), np.inf)), "in/z.parquet")
    assert "z.parquet: row 0" in shell.refuses("fill", "in", "-o", "out", "--model", "model")
    Path("out/thesis.txt").touch()
    assert "thesis.txt" in shell.refuses("fill", "in", "-o", "out")


@pytest.mark.parametrize(
    "stored",
    [np.asarray, np.asfortranarray, np.float32, lambda x: x.astype(">f8"), lambda x: x[:, None]],
)
def test_npy_equals_the_library(shell, stored):
    x = stored(numbers())
    np.save("in.npy", x)
    shell("fill", "in.npy", "-o", "out.npy")
    out = np.load("out.npy")
    assert (out.shape, out.dtype) == (x.shape, x.dtype) and (out == x)[~np.isnan(x)].all()
    np.testing.assert_allclose(out, torchimpute.impute(x), rtol=1e-6)


def test_npy_of_integers_with_a_marker(shell):
    np.save("in.npy", np.int16([[1, 10], [1, 11], [1, 11], [-1, -1]]))
    shell("fill", "in.npy", "-o", "out.npy", "--na", "-1", "--exclude", "0")
    assert np.load("out.npy").dtype == np.int16 and np.load("out.npy")[3].tolist() == [-1, 11]


def test_damaged_and_foreign_files(shell):
    pq.write_table(table_of(numbers()), "whole.parquet")
    np.save("whole.npy", numbers())
    for suffix in (".parquet", ".npy"):
        data = Path("whole" + suffix).read_bytes()
        for damaged in (data[:300], b"", b"a,b\n1,2\n", data[:4] + bytes(99) + data[103:]):
            Path("in" + suffix).write_bytes(damaged)
            assert "in" + suffix in shell.refuses("fill", "in" + suffix, "-o", "out")
    for array in (np.zeros(3), np.array([["a"]]), np.array([[{}]]), np.zeros((2, 0))):
        np.save("in.npy", array)
        assert "in.npy" in shell.refuses("fill", "in.npy", "-o", "out")
    Path("in.xls").write_bytes(b"a,b\n1,2\n")
    assert "save it as .csv" in shell.refuses("fill", "in.xls", "-o", "out")
    Path("empty").mkdir()
    assert "no Parquet files" in shell.refuses("fill", "empty", "-o", "out")


def test_the_extension_of_the_output_names_its_format(shell):
    Path("in.csv").write_text("Title\nzip;k;x;n\n00501;a;1,5;2\n00502;a;1,5;2\n00503;;NA;?\n")
    shell("fill", "in.csv", "-o", "out.parquet", "--categorical=k")
    rows = [{"zip": f"0050{i}", "k": "a", "x": 1.5, "n": 2} for i in (1, 2, 3)]
    assert pq.read_table("out.parquet").to_pylist() == rows
    shell("fill", "out.parquet", "-o", "out.tsv")
    assert pd.read_csv("out.tsv", sep="\t", dtype={"zip": str}).to_dict("records") == rows
    assert "'zip' does not hold numbers" in shell.refuses("fill", "in.csv", "-o", "out.npy")
    np.save("in.npy", numbers())
    shell("fill", "in.npy", "-o", "out.csv")
    shell("fill", "out.csv", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), torchimpute.impute(numbers()), rtol=1e-9)


def test_parquet_keeps_footer_keys_unless_they_describe_an_old_schema(shell):
    table, spark = table_of(numbers()), b"org.apache.spark.sql.parquet.row.metadata"
    with pq.ParquetWriter("in.parquet", table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({b"geo": b"{}", spark: b"a b c d"})
    for flags in ([], ["--std"], ["--draws=2"]):
        shell("fill", "in.parquet", "-o", "out.parquet", *flags)
        keys = pq.read_metadata("out.parquet").metadata
        assert keys[b"geo"] == b"{}" and keys.get(spark) == (None if flags else b"a b c d")


@pytest.mark.parametrize("suffix", ["arrow", "arrows"])
def test_arrow_keeps_its_batches_with_their_metadata_and_its_footer(shell, suffix):
    table = table_of(numbers())
    new, more = (pa.ipc.new_file, {"metadata": {"by": "me"}})
    new, more = (new, more) if suffix == "arrow" else (pa.ipc.new_stream, {})
    batches = [(21, {b"n": b"1"}), (0, {b"n": b"2"}), (19, None)]
    with new(f"in.{suffix}", table.schema, **more) as writer:
        for rows, metadata in batches:
            writer.write_batch(table.to_batches()[0][:rows], metadata)
    shell("fill", f"in.{suffix}", "-o", f"out.{suffix}")
    data = Path(f"out.{suffix}").read_bytes()
    stream = pa.ipc.open_stream(data[data.index(b"\xff" * 4) :])
    found = stream.iter_batches_with_custom_metadata()
    assert [(len(batch), metadata and dict(metadata)) for batch, metadata in found] == batches
    assert suffix == "arrows" or pa.ipc.open_file(data).metadata == {b"by": b"me"}


def test_times_with_a_zone_are_kept_or_refused(shell):
    table = pa.table({"x": [1.0, None], "at": [datetime.time(10)] * 2})
    pq.write_table(table, "in.parquet", write_time_adjusted_to_utc=True, store_schema=False)
    assert "'at' has Parquet's type Time with" in shell.refuses("fill", "in.parquet", "-o", "o.csv")
    shell("fill", "in.parquet", "-o", "out.parquet")
    assert "isAdjustedToUTC=true" in str(pq.read_metadata("out.parquet").schema[1].logical_type)
    pq.write_table(table.set_column(1, "at", [["10:00:00+00"] * 2]), "in.parquet")
    shell("fill", "in.parquet", "-o", "o.csv")
    assert pd.read_csv("o.csv")["at"].tolist() == ["10:00:00+00"] * 2


def test_an_interval_is_refused_by_name(shell):
    table = pa.table({"x": [1.0, None], "span": pa.array([bytes(12)] * 2, pa.binary(12))})
    pq.write_table(table, "in.parquet", store_schema=False)
    # Arrow cannot write the type. In the footer, field 6 of a column's entry set to 21 declares it.
    data = Path("in.parquet").read_bytes().replace(b"\x04span\x00", b"\x04span\x25\x2a\x00", 1)
    size = int.from_bytes(data[-8:-4], "little") + 2
    Path("in.parquet").write_bytes(data[:-8] + size.to_bytes(4, "little") + b"PAR1")
    for output in ("out.parquet", "out.arrow", "out.csv"):
        error = shell.refuses("fill", "in.parquet", "-o", output)
        assert "column 'span' has Parquet's type Interval" in error


def test_a_partition_keeps_its_spelling(shell):
    table = pa.table({"x": [1.0, None, 2.0], "site": ["007", "7", "12"], "year": [2020] * 3})
    pq.write_to_dataset(table, "in", partition_cols=["site", "year"])
    shell("fill", "in", "-o", "out.arrow")
    out = pa.ipc.open_file("out.arrow").read_all().to_pydict()
    assert (out["site"], out["year"]) == (["007", "12", "7"], [2020] * 3)


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_a_file_without_rows_is_copied(shell, suffix):
    frame = table_of(numbers()).to_pandas()
    frame.to_parquet("all.parquet"), getattr(frame[:0], f"to_{suffix}")(f"in.{suffix}")
    shell("fill", f"in.{suffix}", "-o", f"out.{suffix}", "--reference=all.parquet")
    assert getattr(pd, f"read_{suffix}")(f"out.{suffix}").equals(frame[:0])
