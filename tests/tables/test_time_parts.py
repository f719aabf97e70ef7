"""A time that comes in several columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torchimpute import Imputer, impute
from torchimpute._core.batch import Clock
from torchimpute._options import Options
from torchimpute._tables.columns import Column
from torchimpute._tables.reading import Reader, prepare

HOURS = pd.date_range("2023-12-30", periods=300, freq="7h")  # over a year's end and 29 February
DAYS = pd.date_range("2023-12-01", periods=120)
MONTHS = pd.date_range("1968-01-01", periods=60, freq="MS")
WEEKS = pd.date_range("2019-11-04", periods=70, freq="7D")
SECONDS = pd.date_range("2024-02-28", periods=200, freq="1234s")


def fields(stamps, **names):
    return {name: np.asarray(getattr(stamps, field)) for name, field in names.items()}


PARTS = {
    "year, month": (MONTHS, fields(MONTHS, year="year", month="month")),
    "in any order": (DAYS, fields(DAYS, Day="day", Year="year", Month="month")),
    "to the hour": (HOURS, fields(HOURS, yr="year", mo="month", dy="day", hr="hour")),
    "mm twice": (
        SECONDS,
        fields(SECONDS, YYYY="year", MM="month", DD="day", hh="hour", mm="minute", ss="second"),
    ),
    "longer names": (DAYS, fields(DAYS, obsYear="year", day_of_year="dayofyear")),
    "quarters": (MONTHS[::3], fields(MONTHS[::3], year="year", quarter="quarter")),
    "weeks": (WEEKS, {part: WEEKS.isocalendar()[part].to_numpy(int) for part in ("year", "week")}),
    "month names": (MONTHS, {"year": MONTHS.year, "month": MONTHS.strftime("%b")}),
    "digits as text": (MONTHS, {"year": MONTHS.strftime("%Y"), "month": MONTHS.strftime("%m")}),
    "date, hour": (HOURS, {"date": HOURS.normalize(), "hour": HOURS.hour}),
    "compact date, hour": (HOURS, {"d": HOURS.strftime("%Y%m%d").astype(int), "hour": HOURS.hour}),
    "date, time": (HOURS, {"a": HOURS.strftime("%d/%m/%Y"), "b": HOURS.strftime("%H.%M.%S")}),
    "objects": (HOURS, {"b": HOURS.time, "a": HOURS.date}),
    "date, duration": (HOURS, {"a": HOURS.normalize(), "b": HOURS - HOURS.normalize()}),
    "parts, time": (
        HOURS,
        fields(HOURS, year="year", month="month", day="day") | {"t": HOURS.strftime("%H:%M")},
    ),
}


def seconds(stamps):
    return stamps.as_unit("s").asi8.astype(float)


def stamps_of(table, time):
    return prepare(table, None, Options(time=time), "x").keys.stamp.numpy()


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("name", PARTS)
def test_parts_give_the_stamps_that_they_came_from(name, kind):
    stamps, parts = PARTS[name]
    frame = kind(pd.DataFrame(parts).assign(v=1.5))
    np.testing.assert_array_equal(stamps_of(frame, list(parts)), seconds(stamps))


def test_an_arrays_parts_go_by_position():
    x = np.c_[np.ones(300), HOURS.year, HOURS.month, HOURS.day, HOURS.hour]
    x[5, 2] = np.nan
    expected = np.where(np.arange(300) == 5, np.nan, seconds(HOURS))
    np.testing.assert_array_equal(stamps_of(x, [1, 2, 3, 4]), expected)
    compact = np.c_[HOURS.strftime("%Y%m%d").astype(int), HOURS.hour, np.ones(300)]
    np.testing.assert_array_equal(stamps_of(compact, [0, 1]), seconds(HOURS))


@pytest.mark.parametrize(
    ("parts", "steps"),
    [
        ({"day": [1, 1, 2, 40], "hour": [23, 24, 1, 1]}, [1, 1, 38 * 24]),
        ({"Month": [5, 5, 6], "Day": [30, 31, 1]}, [24, 24]),
        (
            {"date": DAYS[:2], "time": pd.to_datetime(["1900-01-01 18:00", "1900-01-01 06:00"])},
            [12],
        ),
    ],
)
def test_parts_without_a_year_or_with_a_dummy_date(parts, steps):
    assert (
        np.diff(stamps_of(pd.DataFrame(parts).assign(v=1.5), list(parts))) / 3600
    ).tolist() == steps


def monthly():
    rng = np.random.default_rng(0)
    level = 10 * np.sin(np.arange(60) * np.pi / 6) + rng.normal(0, 0.3, 60)
    level[rng.choice(np.arange(2, 58), 8, replace=False)] = np.nan
    return pd.DataFrame({"year": MONTHS.year, "month": MONTHS.month, "level": level.round(2)})


def test_every_front_fills_as_with_one_column_of_dates(shell):
    table = monthly()
    expected = impute(table[["level"]].assign(at=MONTHS), time="at")["level"]
    Imputer(time=["year", "month"]).fit(table).save("model.pt")
    np.testing.assert_allclose(Imputer.load("model.pt")(table)["level"], expected)
    np.testing.assert_allclose(impute(table.to_numpy(), time=[0, 1])[:, 2], expected, atol=0.05)
    table.to_csv("in.csv", index=False)
    for how in ("--time=year,month", "--model=model.pt"):
        shell("fill", "in.csv", "-o", "out.csv", how)
        np.testing.assert_allclose(pd.read_csv("out.csv")["level"], expected, atol=0.006)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"year": [2020, 2021], "wave": [1, 2]}, "'wave' is not known as a part"),
        ({"start": DAYS[:2], "end": DAYS[5:7]}, "'start' and 'end' overlap"),
        ({"at": HOURS[:9], "hour": HOURS.hour[:9]}, "'at' and 'hour' overlap"),
        ({"date": DAYS[:2], "year": [2023, 2023]}, "'date' and 'year' overlap"),
        ({"year": [2020, 2021], "hour": [1, 2]}, "lack a part"),
        ({"year": [98, 99], "month": [1, 2]}, "'year' holds 98 at row 0, which is no year"),
        ({"year": [2020, 2020], "month": [12, 13]}, "13 at row 1, which is no month"),
        ({"year": [2020, 2020], "month": [1, 1.5]}, "1.5 at row 1, which is no month"),
        (
            {"year": [2023] * 2, "month": [2, 2], "day": [28, 29]},
            "29 at row 1.*no day of its month",
        ),
        ({"date": DAYS[:2], "hour": [0, 1330]}, "1330 at row 1, which is no hour"),
        ({0: [2020, 2020], 1: [3, 4]}, "months or quarters"),
    ],
)
def test_parts_that_make_no_stamp_are_refused_by_name(parts, words):
    with pytest.raises(ValueError, match=words):
        impute(pd.DataFrame(parts).assign(v=1.5), time=list(parts))


@pytest.mark.parametrize(
    ("parts", "spellings"),
    [
        (PARTS["date, time"][1], ("%d/%m/%Y", "%H.%M.%S")),
        (PARTS["objects"][1], ("", "")),
        ({"a": HOURS.normalize(), "b": 3600 * HOURS.hour}, ("", "numerals")),
    ],
)
def test_what_format_2_saved_of_a_date_and_a_time_reads_as_it_did(parts, spellings):
    columns = [*(Column(name, "passed") for name in parts), Column("v", "number")]
    read = Reader(columns, 1, Options(time=[0, 1]), Clock("dates", spellings))
    stamps = read(pd.DataFrame(parts).assign(v=1.5)).keys.stamp
    np.testing.assert_array_equal(stamps, seconds(HOURS))


@pytest.mark.parametrize("spellings", [(), ("numerals", "numerals")])
def test_a_model_of_format_2_goes_on_adding_up_its_columns_of_numbers(spellings):
    read = Reader(None, 3, Options(time=[0, 1]), Clock("numbers", spellings))
    for table in (monthly(), monthly().to_numpy()):
        keys = read(table).keys
        assert keys.clock.kind == "numbers"
        np.testing.assert_array_equal(keys.stamp, MONTHS.year + MONTHS.month)


@pytest.mark.filterwarnings("ignore:Passed through")
@pytest.mark.parametrize("name", ["year, month", "date, time", "date, hour"])
def test_the_advised_time_names_every_part(shell, name):
    stamps, parts = PARTS[name]
    table = pd.DataFrame(parts).assign(v=np.where(np.arange(len(stamps)) % 9, stamps.month, np.nan))
    with pytest.warns(UserWarning, match="follow one another in time") as caught:
        impute(table.assign(w=range(len(table))), method="knn")
    assert f"pass time={tuple(parts)!r} " in str(caught[0].message)
    assert f"--time {','.join(parts)} " in shell.fill(table.to_csv(index=False), "--method=knn")[1]
