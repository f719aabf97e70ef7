"""Each error of the table readers is provoked, and each remedy that it advises is followed."""

import ast
import datetime
import traceback
from pathlib import Path

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

import torchimpute
from torchimpute import Imputer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = {"method": "knn", "backend": "torch"}
# Two clusters. Every remedy must end with a table whose last cell is filled with 9.
FRAME = pd.DataFrame({"a": [1.0, 8] * 6 + [8], "b": [2.0, 9] * 6 + [None]})
X, DAYS = FRAME.to_numpy(), pd.date_range("2024-03-01", periods=13)
SEEN, TENSOR = ~np.isnan(X), torch.tensor(X)
PADDED = torch.cat([TENSOR, torch.zeros(3, 2)])[None]
JAGGED = torch.nested.nested_tensor([TENSOR, TENSOR[:4]], layout=torch.jagged)
WORDS = ["low", "high"] * 6 + ["high"]


def impute(x, *reference, **options):
    return torchimpute.impute(x, *reference, **QUICK | options)


def fit(x=X, *observed, **options):
    return Imputer(**QUICK | options).fit(x, *observed)


def unpacked(x, lengths):
    return impute(x, lengths=lengths)[0]


def visits(count):
    names = [f"visit {number}" for number in range(count)]
    return pd.Categorical(names, names, ordered=True)


def beside(**columns):
    """FRAME with these columns in front."""
    return pd.concat([pd.DataFrame(columns), FRAME], axis=1)


def changed(values, cell, row=3):
    return [*values[:row], cell, *values[row + 1 :]]


def timed(**columns):
    """A level series with its last reading lost, filled along these columns."""
    table = pd.DataFrame(columns).assign(b=[9.0] * 12 + [None])
    return impute(table, time=list(columns))


def marked(cell):
    return beside(lead=changed(["<1", "3"] * 6 + ["3"], cell))


class Rows(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return TENSOR[index % 13]


class CountedRows(Rows):
    def __len__(self):
        return 13


VIEWS = pa.table({"k": pa.array(WORDS, pa.string_view()), **FRAME})
PATTERN = pl.from_pandas(beside(**{"*": X[:, 0]}))
TWO_TABLES = [{"x": TENSOR, "extra": torch.ones(13, 5)}]
TEXT_DAYS, COMPACT_DAYS = [*DAYS.strftime("%Y-%m-%d")], [*DAYS.strftime("%Y%m%d").astype(int)]
MONTHS = {"year": [2023] * 12 + [2024], "month": [*range(1, 13), 1]}
QUARTERS = np.c_[2020 + np.arange(13) // 4, 1 + np.arange(13) % 4, [9.0] * 12 + [np.nan]]
UNSIGNED = pd.DataFrame({"n": pd.array([2**63, None], "UInt64"), "a": [1, -5], "b": [2, None]})
SHUFFLED = pd.DataFrame({"t": np.random.default_rng(0).permutation(400), "b": [9] * 399 + [None]})
LEVEL = pd.DataFrame({"t": DAYS, "b": [9.0] * 12 + [None]})
WIDE = np.tile(X, 50_001)


def negative(rows, **options):
    """Rows filled from a reference in which n is -1 wherever b is 9."""
    reference = pd.DataFrame({"n": [5, -1] * 6, "a": [1, -5] * 6, "b": [2, 9] * 6})
    return impute(rows, reference, **options)


# By the words of the advice: the fault, and then each way to follow the advice.
ADVICE = {
    "pass a table of shape": (lambda: impute(np.float64(1)), lambda: impute(X)),
    r"or x\[:, None\] for a single column": (
        lambda: impute(X[1::2, 1]),
        lambda: impute(np.r_[X[1::2, 1], np.nan][:, None]),
    ),
    "impute it in groups of columns": (lambda: impute(WIDE), lambda: impute(WIDE[:, -4:])),
    "pass the same columns, in the last dimension": (lambda: fit()(X.T), lambda: fit()(X)),
    "pass whole numbers": (
        lambda: fit()(X, rows=np.arange(13.0)),
        lambda: fit()(X, rows=np.arange(13)),
    ),
    "pass each row's number in the fitted table, or -1": (
        lambda: fit()(X, rows=[12]),
        lambda: fit()(X, rows=[-1] * 12 + [12]),
    ),
    "count its rows from 0": (
        lambda: fit()(X, rows=np.arange(1, 14)),
        lambda: fit()(X, rows=np.arange(13)),
    ),
    "replace infinite values with NaN to have them filled": (
        lambda: impute(FRAME.fillna(np.inf)),
        lambda: impute(FRAME.fillna(np.inf).replace(np.inf, np.nan)),
    ),
    "pass a dense table with NaN at the gaps": (
        lambda: impute(scipy.sparse.csr_array(np.nan_to_num(X))),
        lambda: impute(np.where(SEEN, scipy.sparse.csr_array(np.nan_to_num(X)).toarray(), np.nan)),
    ),
    "pass its real and imaginary parts as columns": (
        lambda: impute(X * 1j),
        lambda: impute(np.c_[(X * 1j).real, (X * 1j).imag]),
    ),
    r"to_frame\(\) makes it a column, and to_frame\(\).T a row": (
        lambda: fit(FRAME)(FRAME.iloc[12]),
        lambda: fit(FRAME)(FRAME.iloc[12].to_frame().T),
        lambda: impute(FRAME["b"][[1, 3, 12]].to_frame()),
    ),
    r"call collect\(\)": (
        lambda: fit(FRAME).explain(pl.from_pandas(FRAME).lazy()),
        lambda: fit(FRAME).explain(pl.from_pandas(FRAME).lazy().collect()).values,
    ),
    "not a table of numbers.*pass a tensor, an array or a data frame": (
        lambda: impute(FRAME.to_dict("records")),
        lambda: impute(pd.DataFrame(FRAME.to_dict("records"))),
    ),
    "convert them, or pass a data frame": (
        lambda: impute(X.astype(str)),
        lambda: impute(X.astype(str).astype(float)),
        lambda: impute(beside(k=WORDS)),
    ),
    "pass booleans, True where observed": (
        lambda: impute(np.nan_to_num(X), observed=1 * SEEN),
        lambda: impute(np.nan_to_num(X), observed=SEEN),
    ),
    "pass one boolean for each cell": (
        lambda: impute(np.nan_to_num(X), observed=SEEN[:, 1]),
        lambda: impute(np.nan_to_num(X), observed=SEEN),
    ),
    "mark its gaps as null or NaN": (
        lambda: impute(FRAME.fillna(0), observed=SEEN),
        lambda: impute(FRAME.fillna(0).where(SEEN)),
    ),
    "put NaN at the gaps of each batch": (
        lambda: fit(TENSOR.nan_to_num().split(5), SEEN),
        lambda: fit(TENSOR.split(5))(X),
    ),
    "give every batch the same entries": (
        lambda: fit([{"x": TENSOR, "y": TENSOR[:, 0]}, {"z": TENSOR}]),
        lambda: fit([{"x": TENSOR, "y": TENSOR[:, 0]}] * 2)(X),
    ),
    "give it a __len__": (lambda: fit(Rows()), lambda: fit(CountedRows())(X)),
    "pass batches of tensors, arrays or data frames": (
        lambda: fit(iter([{"path": "rows.csv"}])),
        lambda: fit(iter([FRAME]))(FRAME),
    ),
    r"give batch\['a'\]'s to them all": (
        lambda: fit(iter([{"a": X[:, 0], "b": X[:rows, 1]} for rows in (13, 5)])),
        lambda: fit(iter([{"a": X[:, 0], "b": X[:, 1]}] * 2))(X),
    ),
    "if they come from a generator, it is used up": (
        lambda: fit(iter([])),
        lambda: fit(iter(TENSOR.split(5)))(X),
    ),
    "give every batch the same columns": (
        lambda: fit([FRAME, beside(k=WORDS)]),
        lambda: fit([FRAME, beside(k=WORDS)[["b", "a"]]])(FRAME),
    ),
    "use positions from 0 to 1, or the names in a data frame": (
        lambda: impute(X, categorical=["b"]),
        lambda: impute(X, categorical=[1]),
        lambda: impute(FRAME, categorical=["b"]),
    ),
    "convert the column to numbers": (
        lambda: fit(FRAME)(FRAME.astype({"a": str})),
        lambda: fit(FRAME)(FRAME.astype({"a": str}).astype(float)),
    ),
    "fitted on text there; convert the column to text": (
        lambda: fit(beside(k=["1", "8"] * 6 + ["8"]))(beside(k=[1, 8] * 6 + [8])),
        lambda: fit(beside(k=["1", "8"] * 6 + ["8"]))(
            beside(k=[1, 8] * 6 + [8]).astype({"k": str})
        ),
    ),
    "is censored and holds text: 'lost'; mend it, or name it in missing_values": (
        lambda: fit(marked("3"), censored={"lead": "below"})(marked("lost")),
        lambda: fit(marked("3"), censored={"lead": "below"})(marked(None)),
        lambda: fit(marked("3"), censored={"lead": "below"}, missing_values="lost")(marked("lost")),
    ),
    "leave it out, or name the words in it in missing_values": (
        lambda: impute(marked("lost"), censored={"lead": "below"}),
        lambda: impute(marked("lost")),
        lambda: impute(marked("lost"), censored={"lead": "below"}, missing_values="lost"),
    ),
    "pass the Arrow table itself, or convert it to pandas without Arrow dtypes": (
        lambda: impute(VIEWS.to_pandas(types_mapper=pd.ArrowDtype)),
        lambda: impute(VIEWS),
        lambda: impute(VIEWS.to_pandas()),
    ),
    "for a pattern; rename it": (
        lambda: impute(PATTERN),
        lambda: impute(PATTERN.rename({"*": "star"})),
    ),
    "would overwrite column 'missingindicator_a'; rename it": (
        lambda: impute(beside(missingindicator_a=X[:, 0]), add_indicator=True),
        lambda: impute(beside(old=X[:, 0]), add_indicator=True)[["b"]],
    ),
    "add what is absent, with every cell missing if need be": (
        lambda: fit(beside(k=WORDS))(FRAME),
        lambda: fit(beside(k=WORDS))(beside(k=[None] * 13)),
    ),
    r"list them, as in ordinal=\{'k': \['low', 'high'\]\}, or give the column an ordered dtype": (
        lambda: impute(beside(k=WORDS), ordinal=["k"]),
        lambda: impute(beside(k=WORDS), ordinal={"k": ["low", "high"]}),
        lambda: impute(beside(k=pd.Categorical(WORDS, ["low", "high"], True)), ordinal=["k"]),
    ),
    "list each once": (
        lambda: impute(beside(k=WORDS), ordinal={"k": ["low", "high", "low"]}),
        lambda: impute(beside(k=WORDS), ordinal={"k": ["low", "high"]}),
    ),
    "add it in its place, or name it in missing_values": (
        lambda: impute(FRAME, ordinal={"b": [9, 10]}),
        lambda: impute(FRAME, ordinal={"b": [2, 9, 10]}),
        lambda: impute(FRAME, ordinal={"b": [9, 10]}, missing_values={"b": 2}),
    ),
    "convert some to numbers, or name them in categorical": (
        lambda: impute(pd.DataFrame({"b": ["9", None]})),
        lambda: impute(pd.DataFrame({"b": ["9", None]}).astype(float)),
        lambda: impute(pd.DataFrame({"b": ["9", None]}), categorical=["b"]),
    ),
    "has dtype Datetime.*convert it to text": (
        lambda: impute(beside(k=DAYS[[0, 1] * 6 + [1]]), categorical=["k"]),
        lambda: impute(beside(k=DAYS[[0, 1] * 6 + [1]].astype(str)), categorical=["k"]),
    ),
    "merge the rare ones, or leave the column out": (
        lambda: fit(pd.DataFrame({"k": map(str, range(10_001)), "b": 9}), categorical=["k"]),
        lambda: impute(beside(k=["other"] * 7 + WORDS[:6]), categorical=["k"]),
        lambda: impute(FRAME),
    ),
    "pass a data frame, or fit on an array and give their positions": (
        lambda: fit(FRAME, group="a")(X),
        lambda: fit(FRAME, group="a")(FRAME),
        lambda: fit(X, group=0)(X),
    ),
    "give a category as its position in that column's `categories`.*or pass the data frame": (
        lambda: fit(beside(k=WORDS))(np.array([[0.5, 8, np.nan]])),
        lambda: fit(beside(k=WORDS))(np.array([[0, 8, np.nan]])),
        lambda: fit(beside(k=WORDS))(beside(k=WORDS)),
    ),
    "is infinite at row 3; mend that cell": (
        lambda: timed(t=changed(range(13), np.inf)),
        lambda: timed(t=changed(range(13), None)),
    ),
    "no date like those that the imputer was fitted on; mend it": (
        lambda: fit(beside(t=COMPACT_DAYS), time="t")(beside(t=changed(COMPACT_DAYS, 20240399))),
        lambda: fit(beside(t=COMPACT_DAYS).assign(b=X[:, 1] * 0 + 9), time="t")(
            beside(t=COMPACT_DAYS).assign(b=X[:, 1] * 0 + 9)
        ),
    ),
    "convert the column to dates or numbers": (
        lambda: timed(t=changed(list(DAYS.date), "2024-03-04")),
        lambda: timed(t=pd.to_datetime(changed(list(DAYS.date), "2024-03-04"))),
    ),
    "mend it, or write the column as in 2024-03-01 18:00": (
        lambda: timed(t=changed(TEXT_DAYS, "Monday")),
        lambda: timed(t=TEXT_DAYS),
        lambda: timed(t=DAYS.strftime("%Y-%m-%d 18:00")),
    ),
    "day or the month first; write the column as in 2024-03-01": (
        lambda: timed(t=[f"{1 + day % 12}/3/{2024 + day // 12}" for day in range(13)]),
        lambda: timed(t=[f"{2024 + day // 12}-03-{1 + day % 12:02}" for day in range(13)]),
    ),
    "fit with a dtype that lists it in its place": (
        lambda: fit(FRAME[:12].assign(t=visits(12)), time="t")(beside(t=visits(13))),
        lambda: fit(beside(t=visits(13))[:12], time="t")(beside(t=visits(13))),
    ),
    "name it as one of year, quarter, month.*or make one column of stamps": (
        lambda: timed(Jahr=MONTHS["year"], Monat=MONTHS["month"]),
        lambda: timed(**MONTHS),
        lambda: timed(t=pd.to_datetime(pd.DataFrame(MONTHS).assign(day=1))),
    ),
    "pass each part once": (
        lambda: timed(date=DAYS, day=DAYS.day, hour=range(13)),
        lambda: timed(date=DAYS, hour=range(13)),
    ),
    "months or quarters; make one column of stamps": (
        lambda: impute(QUARTERS, time=[0, 1]),
        lambda: impute(np.c_[QUARTERS[:, 0] + QUARTERS[:, 1] / 4, QUARTERS[:, 2]], time=0),
    ),
    "no hour of its day; mend it, or make one column of stamps": (
        lambda: timed(date=DAYS, hour=[1330] * 13),
        lambda: timed(date=DAYS, hour=[13.5] * 13),
        lambda: timed(t=DAYS + datetime.timedelta(hours=13.5)),
    ),
    "give the time in the same way": (
        lambda: fit(beside(d=DAYS, hour=range(13)), time=["d", "hour"])(
            beside(d=DAYS, hour=["12:00"] * 13)
        ),
        lambda: fit(beside(d=DAYS, hour=range(13)).assign(b=9), time=["d", "hour"])(
            beside(d=DAYS, hour=[12] * 13).assign(b=X[:, 1] * 0 + 9)
        ),
    ),
    "give the stamps as they were at fit, as with pandas' tz_localize": (
        lambda: fit(LEVEL, time="t")(LEVEL.assign(t=DAYS.tz_localize("CET"))),
        lambda: fit(LEVEL, time="t")(LEVEL.assign(t=DAYS.tz_localize("CET").tz_localize(None))),
    ),
    "sort them by time, or raise max_reference to their number": (
        lambda: fit([SHUFFLED], time="t", max_reference=80),
        lambda: fit([SHUFFLED.sort_values("t")], time="t", max_reference=80)(SHUFFLED),
        lambda: fit([SHUFFLED], time="t", max_reference=400)(SHUFFLED),
    ),
    "convert the column to floats, or set bounds": (
        lambda: negative(UNSIGNED),
        lambda: negative(UNSIGNED.astype({"n": float})),
        lambda: negative(UNSIGNED, bounds=(0, None)),
    ),
    "name its series with group": (
        lambda: impute(FRAME, lengths=[13]),
        lambda: impute(beside(series=WORDS), group="series"),
    ),
    "pad each batch with NaN": (
        lambda: Imputer().fit([PADDED], lengths=[13]),
        lambda: fit([PADDED.where(PADDED != 0, torch.nan)])(X),
    ),
    "pass whole numbers of steps": (
        lambda: impute(PADDED, lengths=[13.0]),
        lambda: impute(PADDED, lengths=[13])[0, :13],
    ),
    "as pad_sequence gives it with batch_first=True": (
        lambda: impute(pad_sequence([TENSOR, TENSOR[:4]]), lengths=[13, 4]),
        lambda: impute(pad_sequence([TENSOR, TENSOR[:4]], batch_first=True), lengths=[13, 4])[0],
    ),
    "count each series' steps before its padding": (
        lambda: impute(PADDED, lengths=[99]),
        lambda: impute(PADDED, lengths=[13])[0, :13],
    ),
    "pass a padded tensor and lengths=": (
        lambda: impute(pack_sequence([TENSOR])),
        lambda: unpacked(*pad_packed_sequence(pack_sequence([TENSOR]), batch_first=True)),
        lambda: unpacked(JAGGED.to_padded_tensor(0.0), [13, 4]),
    ),
}


@pytest.mark.parametrize("advice", ADVICE)
def test_following_the_advice_gives_the_right_fill(advice):
    fault, *remedies = ADVICE[advice]
    with pytest.raises((TypeError, ValueError), match=advice):
        fault()
    for remedy in remedies:
        filled = nw.from_native(remedy(), pass_through=True)
        assert float(filled[len(filled) - 1, filled.shape[1] - 1]) == pytest.approx(9)


def test_every_error_is_among_them():
    folder, provoked = Path(torchimpute.__file__).parent / "_tables", set()
    for fault, *_ in ADVICE.values():
        with pytest.raises((TypeError, ValueError)) as caught:
            fault()
        last = traceback.extract_tb(caught.tb)[-1]
        provoked.add((Path(last.filename).name, last.lineno))
    assert not [
        ast.unparse(node)
        for path in folder.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Raise) and (path.name, node.lineno) not in provoked
    ]


def test_the_advised_generator_takes_the_table_that_it_names():
    with pytest.warns(UserWarning, match=r"as in fit\(batch\['extra'\] for batch in batches\)"):
        fit(TWO_TABLES)
    assert fit(batch["x"] for batch in TWO_TABLES)(X)[-1, -1] == pytest.approx(9)
