"""Every format, to every format: the gaps are filled, and no other cell changes."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import sys
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from shell import as_text

from torchimpute.cli import source
from torchimpute.cli.formats import compression

TEXTS = ["Null", "+33612340000", "007", "1.10", "=1+1", "#N/A", ' a, "b"', "é\nø", "<b>&", "1e5"]
ALONE = ["text", "sparse", "day"]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 16)


def columns(seed, rows=40):
    rng = np.random.default_rng(seed)
    found = {
        "x": rng.normal(size=rows) * 10.0 ** rng.integers(-3, 9),
        "n": rng.integers(-5, 2 ** rng.integers(3, 40), rows),
        "kind": rng.choice(["=A1", "b c", "ü"], rows),
        "text": rng.choice(TEXTS, rows),
        "sparse": rng.normal(size=rows),
        "day": np.datetime64("2024-01-01") + rng.integers(999, size=rows),
    }
    gappy = {n: np.where(rng.random(rows) < 0.2, None, v.astype(object)) for n, v in found.items()}
    return {name: gappy[name].tolist() for name in rng.permutation(list(found)).tolist()}


def rows_of(table):
    return [list(table), *zip(*table.values(), strict=True)]


def by_name(rows):
    names, *rest = rows
    return {name: [(*row, *[None] * 9)[j] for row in rest] for j, name in enumerate(names)}


def text_format(opener, sep=","):
    def write(table, path):
        with opener(path, "wb") as file:
            file.write(as_text(rows_of(table), delimiter=sep).encode())

    def read(path):
        with opener(path, "rb") as file:
            return by_name(csv.reader(io.StringIO(file.read().decode(), ""), delimiter=sep))

    return write, read


def zstd(path, mode):
    return pa.input_stream(path) if mode == "rb" else pa.output_stream(path)


def write_workbook(table, path):
    book = openpyxl.Workbook()
    for row in rows_of(table):
        book.active.append(row)
    for cell in (cell for row in book.active for cell in row if isinstance(cell.value, str)):
        cell.data_type = "s"
    book.save(path)


def read_workbook(path):
    return by_name(openpyxl.load_workbook(path, data_only=True).active.values)


def write_stata(table, path, version):
    frame = pd.DataFrame(table).fillna({"text": "", "kind": ""}).astype({"day": "M8[s]"})
    frame.to_stata(path, write_index=False, version=version, convert_dates={"day": "td"})


def read_stata(path):
    return pd.read_stata(path).to_dict("list")


def statistical(write, read):
    return (
        lambda table, path: write(pd.DataFrame(table), path),
        lambda path: read(path, output_format="dict")[0],
    )


FORMATS = {
    "csv": text_format(open),
    "tsv": text_format(open, "\t"),
    "csv.gz": text_format(gzip.open),
    "csv.bz2": text_format(bz2.open),
    "csv.xz": text_format(lzma.open),
    "csv.zst": text_format(zstd),
    "parquet": (
        lambda table, path: pq.write_table(pa.table(table), path),
        lambda path: pl.read_parquet(path).to_dict(as_series=False),
    ),
    "feather": (
        lambda table, path: pl.DataFrame(table).write_ipc(path, compression="zstd"),
        lambda path: pl.read_ipc(path).to_dict(as_series=False),
    ),
    "arrows": (
        lambda table, path: pl.DataFrame(table).write_ipc_stream(path),
        lambda path: pl.read_ipc_stream(path).to_dict(as_series=False),
    ),
    "xlsx": (write_workbook, read_workbook),
    "dta": (partial(write_stata, version=118), read_stata),
    "sav": statistical(pyreadstat.write_sav, pyreadstat.read_sav),
    "zsav": statistical(partial(pyreadstat.write_sav, compress=True), pyreadstat.read_sav),
    "xpt": statistical(pyreadstat.write_xport, pyreadstat.read_xport),
}
MAIN = ["csv", "parquet", "feather", "xlsx", "dta", "sav"]
PAIRS = [(a, b) for a in [*MAIN, "xpt"] for b in MAIN]
PAIRS += [(a, b) for b in FORMATS.keys() - {*MAIN, "xpt"} for a in (b, "parquet")]


def values(path):
    """A file's cells by another reader, with one spelling for gaps, numbers and days."""

    def plain(name, cell):
        if pd.isna(cell) or cell == "":
            return None
        return (
            cell if name in ("text", "kind") else str(cell)[:10] if name == "day" else float(cell)
        )

    table = FORMATS[path.partition(".")[2]][1](path)
    return {name: [plain(name, cell) for cell in cells] for name, cells in table.items()}


@pytest.mark.parametrize(("seed", "pair"), list(enumerate(sorted(PAIRS))), ids=str)
def test_what_is_not_filled_is_not_changed(shell, seed, pair):
    given, output = f"in.{pair[0]}", f"out.{pair[1]}"
    FORMATS[pair[0]][0](columns(seed), given)
    draws = 2 if seed % 3 == 0 else 0
    flags = ["--exclude", ",".join(ALONE), "--method=knn", "--bounds=observed"]
    flags += [f"--draws={draws}", "--seed=0"] if draws else []
    shell("fill", given, "-o", output, *flags)
    before, after = values(given), values(output)
    assert list(after) == [*before, *["draw"] * bool(draws)]
    for name, cells in before.items():
        assert None in cells or pair[0] == "xlsx"
        known = [cell for cell in cells if cell is not None]
        for old, new in zip(cells * (draws or 1), after[name], strict=True):
            if old is not None or name in ALONE:
                assert new == old, name
            elif name == "kind":
                assert new in known
            else:  # a fill in text has 14 digits at most
                assert new == pytest.approx(np.clip(new, min(known), max(known)), rel=1e-12), name


def test_columns_left_alone_become_numbers_only_if_no_spelling_is_lost(shell):
    cells = {
        "word": (["Null", "1"], ["Null", "1"]),
        "phone": (["+33612340000", "1"], ["+33612340000", "1"]),
        "code": (["007", "12"], ["007", "12"]),
        "version": (["1.10", "1.2"], ["1.10", "1.2"]),
        "long": (["12345678901234567891", "1"], ["12345678901234567891", "1"]),
        "count": (["9007199254740993", ""], [2**53 + 1, None]),
        "size": (["2.0", "0.1"], [2.0, 0.1]),
    }
    table = {"x": [1, None]} | {name: given for name, (given, _) in cells.items()}
    Path("in.csv").write_text(as_text(rows_of(table)))
    shell("fill", "in.csv", "-o", "out.parquet", "--columns=x")
    wanted = {"x": [1, 1]} | {name: wanted for name, (_, wanted) in cells.items()}
    assert pq.read_table("out.parquet").to_pydict() == wanted


def test_a_fill_that_equals_a_marker_is_still_a_fill(shell):
    Path("in.csv").write_text("x\n-1\n1\n0\n")
    shell("fill", "in.csv", "-o", "out.parquet", "--na=0")
    assert pq.read_table("out.parquet")["x"].to_pylist() == [-1, 1, 0]


@pytest.mark.parametrize("suffix", ["xlsx", "dta", "sav"])
def test_what_a_double_cannot_hold_becomes_text(shell, suffix):
    when = pa.array([1, 2], pa.timestamp("ns", "UTC"))
    fine, old = pa.array([1, 2], pa.timestamp("us")), [datetime.date(1850, 1, 1)] * 2
    table = {"x": [1.0, None], "id": [2**53 + 1, 1], "t": when, "fine": fine, "old": old}
    pq.write_table(pa.table(table), "in.parquet")
    shell("fill", "in.parquet", "-o", f"out.{suffix}")
    out = FORMATS[suffix][1](f"out.{suffix}")
    assert out["id"] == [str(2**53 + 1), "1"] and out["t"][0].endswith(".000000001Z")
    assert out["fine"][1].endswith(".000002")
    assert out["old"][0] == (
        "1850-01-01" if suffix == "xlsx" else pd.Timestamp(old[0]) if suffix == "dta" else old[0]
    )


@pytest.mark.parametrize(
    ("table", "output", "words"),
    [
        ({"a b": [1]}, "out.dta", "'a b'"),
        ({"a.b": [1]}, "out.dta", "no column name 'a.b'"),
        ({"tags": [[1]]}, "out.sav", "column 'tags' has type list"),
        ({"tags": [[1]]}, "out.csv", "cannot write out.csv: column 'tags'"),
        ({"long": [1]}, "out.dta", "no column name 'long'"),
        ({"a" * 33: [1]}, "out.dta", "up to 32"),
        ({"a": [1]}, "out.xlsm", "name it .xlsx"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_fitting(shell, table, output, words):
    pq.write_table(pa.table(table | {"x": [np.inf]}), "in.parquet")  # which a fit would refuse
    assert words in shell.refuses("fill", "in.parquet", "-o", output)


@pytest.mark.parametrize("suffix", [s for s in FORMATS if s not in ("csv", "tsv")])
def test_a_file_is_known_by_its_content_and_damage_is_named(shell, suffix):
    FORMATS[suffix][0](columns(0), f"in.{suffix}")
    data = Path(f"in.{suffix}").read_bytes()
    Path("misnamed.csv").write_bytes(data)
    assert "in 40 rows" in shell("fill", "misnamed.csv", "-o", "out.csv", "--columns=x,n").err
    Path(f"in.{suffix}").write_bytes(data[: len(data) * 2 // 3 + 1])
    assert "damaged" in shell.refuses("fill", f"in.{suffix}", "-o", "out.csv", "--columns=x,n")


def test_checksums_are_verified(shell):
    table = pa.table({"a": [10.5, 1.0, None], "alone": [10.25, 1.0, 2.0]})
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, "whole.parquet", write_page_checksum=True, **plain)
    text = as_text(rows_of(table.to_pydict())).encode()
    Path("whole.gz").write_bytes(gzip.compress(text, 0))
    for suffix, known in (
        ("parquet", np.float64(10.5).tobytes()),
        ("parquet", np.float64(10.25).tobytes()),
        ("gz", b"10.5"),
    ):
        data = bytearray(Path(f"whole.{suffix}").read_bytes())
        data[data.index(known)] ^= 1
        Path(f"in.{suffix}").write_bytes(data)
        assert "CRC" in shell.refuses("fill", f"in.{suffix}", "-o", "out", "--exclude=alone")


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zst", "xlsx"])
def test_a_file_that_swells_is_refused(shell, monkeypatch, suffix):
    FORMATS[suffix][0]({f"c{j}": ["a" * 30_000 + str(j)] for j in range(80)}, f"in.{suffix}")
    monkeypatch.setattr(compression, "SMALL", 2**20)
    assert "200 times its size" in shell.refuses("fill", f"in.{suffix}", "-o", "out.csv")


@pytest.mark.parametrize(("module", "output"), [("openpyxl", "o.xlsx"), ("pyreadstat", "o.sav")])
def test_a_missing_extra_is_named(shell, monkeypatch, module, output):
    Path("in.csv").write_text("a,b\n1,2\n3,\n")
    monkeypatch.setitem(sys.modules, module, None)
    assert '" extra' in shell.refuses("fill", "in.csv", "-o", output)


@pytest.mark.parametrize("output", ["out.parquet", "out.arrow"])
def test_int96_timestamps_are_copied_exactly(shell, output):
    far = [datetime.datetime(9999, 12, 31, 1, 2, 3, 456789), datetime.datetime(1, 1, 1, 5), None]
    fine = pa.array([1, -(10**18) - 7, None], pa.timestamp("ns"))
    for unit, more in (("us", {"t": far}), ("us", {"t": [[t] for t in far]}), ("ns", {"t": fine})):
        table = pa.table({"x": [1.0, 1.0, None]} | more)
        pq.write_table(
            table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False
        )
        shell("fill", "in.parquet", "-o", output)
        if output == "out.parquet":
            assert pq.read_metadata(output).schema[1].physical_type == "INT96"
            out = pq.read_table(output, coerce_int96_timestamp_unit=unit)
        else:
            out = pa.ipc.open_file(output).read_all()
        assert out["t"].equals(table["t"])
    table = table.append_column("far", [far])
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    assert "INT96" in shell.refuses("fill", "in.parquet", "-o", output)


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_categories_and_metadata_survive_in_arrow_s_formats(shell, suffix):
    levels = ["low", "mid", "high", "top"]
    codes = pa.array([2, 1, 0, None] * 10, pa.int8())
    level = pa.DictionaryArray.from_arrays(codes, levels, ordered=True)
    fields = [
        pa.field("level", level.type, metadata={"a": "b"}),
        pa.field("x", pa.float32(), False),
    ]
    table = pa.table([level, [2.0, 1.0, 0.0, 0.0] * 10], pa.schema(fields, {"by": "me"}))
    with pa.ipc.new_file("in.arrow", table.schema) as file:
        file.write(table)
    shell("fill", "in.arrow", "-o", f"out.{suffix}", "--method=knn")
    out = (
        pq.read_table("out.parquet")
        if suffix == "parquet"
        else pa.ipc.open_file("out.feather").read_all()
    )
    assert out.schema.equals(table.schema, check_metadata=True)
    assert out["level"].to_pylist() == ["high", "mid", "low", "low"] * 10
    assert all(chunk.dictionary.to_pylist() == levels for chunk in out["level"].chunks)


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_an_index_that_pandas_keeps_only_in_metadata_carries_over(shell, suffix):
    frame = pd.DataFrame({"x": [1.5, None] * 20}, pd.RangeIndex(1001, 1081, 2, name="id"))
    getattr(frame, f"to_{suffix}")(f"in.{suffix}")
    shell("fill", f"in.{suffix}", "-o", f"copy.{suffix}")
    assert list(FORMATS[suffix][1](f"copy.{suffix}")) == ["x"]
    shell("fill", f"in.{suffix}", "-o", "out.csv")
    assert pd.read_csv("out.csv")["id"].tolist() == list(frame.index)
    shell("fill", f"in.{suffix}", "-o", "draws.parquet", "--draws=2")
    assert pd.read_parquet("draws.parquet").index.equals(frame.index.append(frame.index))


def test_time_alone_is_a_stored_pandas_time_index(shell):
    days = pd.date_range("2024-01-01", periods=200, name="day")
    frame = pd.DataFrame({"x": np.sin(np.arange(200) / 9)}, days).sample(frac=1, random_state=0)
    frame.mask(np.arange(200)[:, None] % 20 == 0).to_parquet("in.parquet")
    shell("fill", "in.parquet", "-o", "out.parquet", "--time")
    np.testing.assert_allclose(pd.read_parquet("out.parquet"), frame, atol=0.15)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_empty_rows_keep_their_places(shell, suffix):
    empty = np.isin(np.arange(50), [0, 15, 16, 17, 18, 33, *[49] * (suffix == "csv")])
    cells = [None if gone else i for i, gone in enumerate(empty)]
    FORMATS[suffix][0]({"a": cells, "b": cells}, f"in.{suffix}")
    shell("fill", f"in.{suffix}", "-o", "out.parquet", "--draws=2", "--method=knn")
    expected = {"a": cells * 2, "b": cells * 2, "draw": [1] * 50 + [2] * 50}
    assert pq.read_table("out.parquet").to_pydict() == expected


def test_numbers_that_are_not_filled_stay_numbers(shell):
    Path("in.csv").write_text("a;b;c\n1,5;2,50;0,25\n;NA;3\n1,5;-9,5;\n1,5;4,00;1,0\n")
    shell("fill", "in.csv", "-o", "out.parquet", "--only=a", "--exclude=c", "--na=-9,5")
    expected = {"a": [1.5] * 4, "b": [2.5, None, -9.5, 4.0], "c": [0.25, 3.0, None, 1.0]}
    assert pq.read_table("out.parquet").to_pydict() == expected


@pytest.mark.parametrize("output", ["out.csv", "out.dta"])
def test_durations_keep_their_days(shell, output):
    seconds = [93_630.0, 0.25, -60.0]
    frame = pd.DataFrame({"x": [1.0, 1.0, None], "text": seconds})
    pyreadstat.write_sav(frame, "in.sav", variable_format={"text": "TIME11.2"})
    frame.assign(text=pd.to_timedelta(seconds, "s")).to_parquet("in.parquet")
    for given in ("in.sav", "in.parquet"):
        shell("fill", given, "-o", output)
        assert values(output)["text"] == ["26:00:30", "00:00:00.25", "-00:01:00"]
    shell("fill", "in.sav", "-o", "out.sav")
    assert pyreadstat.read_sav("out.sav", disable_datetime_conversion=True)[0]["text"][0] == 93_630


@pytest.mark.parametrize("output", ["out.feather", "out.parquet", "out.csv"])
@pytest.mark.parametrize("kind", [pl.Categorical, pl.Enum(["b", "a"])], ids=["categorical", "enum"])
def test_categories_as_polars_writes_them(shell, kind, output):
    whole = pl.DataFrame({"x": [0.0, 9.0] * 10, "kind": ["a", "b"] * 10}).cast({"kind": kind})
    whole.with_columns(pl.when(pl.int_range(20) > 1).then("kind")).write_ipc("in.feather")
    shell("fill", "in.feather", "-o", output, "--method=knn")
    assert values(output) == whole.to_dict(as_series=False)
    assert output != "out.feather" or pl.read_ipc(output).schema == whole.schema
