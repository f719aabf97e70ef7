"""What a format cannot read or hold is refused, and the remedy that the error names works."""

import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torchimpute.cli.formats import compression, excel

FRAME = pd.DataFrame({"a": [1, 8] * 6 + [8], "b": [2, 9] * 6 + [None]})


def last_fill(shell, given, *flags, output="out.csv"):
    shell("fill", given, "-o", output, *flags)
    read = {".csv": pd.read_csv, ".parquet": pd.read_parquet}.get(
        Path(output).suffix, pd.read_excel
    )
    return read(output)["b"].iloc[-1]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
@pytest.mark.parametrize(
    ("more", "refused", "words"),
    [
        ({"text": "a" * 40_000}, "out.xlsx", "a cell cannot hold all of"),
        ({"A": 1}, "out.sav", "for one name"),
        ({"a b": 1}, "out.dta", "no column name"),
    ],
)
def test_csv_and_parquet_hold_what_others_refuse(shell, more, refused, words, output):
    FRAME.assign(**more).to_parquet("in.parquet")
    error = shell.refuses("fill", "in.parquet", "-o", refused)
    assert words in error and "use CSV or Parquet" in error
    assert last_fill(shell, "in.parquet", output=output) == 9


def test_more_rows_than_a_sheet_holds(shell, monkeypatch):
    monkeypatch.setattr(excel, "MOST_ROWS", 13)  # the header takes one
    FRAME.to_parquet("in.parquet")
    assert "use CSV" in shell.refuses("fill", "in.parquet", "-o", "out.xlsx")
    assert last_fill(shell, "in.parquet") == 9


def test_a_workbook_with_macros_and_a_stray_cell(shell):
    FRAME.to_excel("in.xlsx", index=False)
    book = openpyxl.load_workbook("in.xlsx")
    book.active["XFD5000"] = "stray"
    book.save("in.xlsm")
    assert "clear those far out" in shell.refuses("fill", "in.xlsm", "-o", "out.xlsx")
    book.active["XFD5000"] = None
    book.save("in.xlsm")
    assert "keep the input's suffix" in shell.refuses("fill", "in.xlsm", "-o", "out.xlsx")
    assert last_fill(shell, "in.xlsm", output="out.xlsm") == 9


def test_a_file_that_swells_can_be_unpacked_first(shell, monkeypatch):
    monkeypatch.setattr(compression, "SMALL", 0)
    monkeypatch.setattr(compression, "MOST_EXPANSION", 1)
    FRAME.to_csv("in.csv.gz", index=False), FRAME.to_excel("in.xlsx", index=False)
    assert "unpack it yourself" in shell.refuses("fill", "in.csv.gz", "-o", "out.csv")
    assert "save the sheet as CSV" in shell.refuses("fill", "in.xlsx", "-o", "out.csv")
    Path("in.csv").write_bytes(gzip.decompress(Path("in.csv.gz").read_bytes()))
    assert last_fill(shell, "in.csv") == 9


def test_series_in_an_array_are_numbered_in_a_column(shell):
    series = np.repeat([[[1.0]], [[9.0]]], 20, 1)
    series[1, 10] = np.nan
    np.save("in.npy", np.dstack([series, series]))
    assert "a number in a column" in shell.refuses("fill", "in.npy", "-o", "out.npy", "--time")
    np.save("in.npy", np.column_stack([np.repeat([0, 1], 20), series.ravel()]))
    shell("fill", "in.npy", "-o", "out.npy", "--time", "--group=0")
    assert np.load("out.npy")[30, 1] == 9


def test_int96_timestamps_can_be_stored_in_microseconds(shell):
    times = {"fine": np.full(13, 1, "M8[ns]"), "far": np.full(13, np.datetime64("9999", "us"))}
    table = pa.table(FRAME.assign(**times))
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    assert "store them in microseconds" in shell.refuses("fill", "in.parquet", "-o", "out.parquet")
    pq.write_table(table, "in.parquet", coerce_timestamps="us", allow_truncated_timestamps=True)
    assert last_fill(shell, "in.parquet", output="out.parquet") == 9


def test_a_name_that_is_there_twice(shell):
    table = pa.table(FRAME.assign(c=1))
    pq.write_table(table.rename_columns(list("aba")), "in.parquet")
    assert "rename one" in shell.refuses("fill", "in.parquet", "-o", "out.csv")
    pq.write_table(table, "in.parquet")
    assert last_fill(shell, "in.parquet") == 9


def test_numbers_where_the_model_has_text(shell):
    FRAME.astype({"a": str}).to_parquet("text.parquet"), FRAME.to_parquet("in.parquet")
    shell("fit", "text.parquet", "-o", "model")
    error = shell.refuses("fill", "in.parquet", "-o", "out.csv", "--model=model")
    assert "convert the column to text" in error
    assert last_fill(shell, "text.parquet", "--model=model") == 9


def test_a_file_from_before_stata_8_is_converted(shell):
    FRAME.astype(float).to_stata("in.dta", write_index=False)
    data = Path("in.dta").read_bytes()
    # Release 111, of Stata 7, differs in the 12 bytes that it gives each display format, not 49.
    at = 109 + 2 * 34 + 6
    formats = data[at : at + 12] + data[at + 49 : at + 61]
    Path("in.dta").write_bytes(bytes([111]) + data[1:at] + formats + data[at + 98 :])
    assert "write it as CSV or Parquet" in shell.refuses("fill", "in.dta", "-o", "out.dta")
    assert last_fill(shell, "in.dta") == 9
