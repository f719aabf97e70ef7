"""pandas, Polars and Arrow frames come back as they went in, with their gaps filled."""

import datetime
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from generators import gappy

from torchimpute import Imputer, impute
from torchimpute._core.encodings.encoding import MAX_CATEGORIES
from torchimpute._options import Options
from torchimpute._tables.reading import prepare
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore:Passed through")

KINDS = {
    "pandas": lambda data: pd.DataFrame({k: pd.array(v) for k, v in data.items()}),
    "pandas-numpy": pd.DataFrame,
    "pandas-arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "arrow-views": lambda data: pa.table(
        {
            name: cells.cast(pa.string_view()) if cells.type == pa.string() else cells
            for name, cells in zip(data, map(pa.array, data.values()), strict=True)
        }
    ),
}
X = [float(i % 2 * 10 + i / 40) for i in range(40)]  # two clusters, in turn


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def cells(frame):
    return nw.from_native(frame).to_dict(as_series=False)


def dtypes(frame):
    return frame.schema.types if isinstance(frame, pa.Table) else list(frame.dtypes)


def alternating(even, odd):
    """Values that follow the clusters of X, with a gap in each."""
    return [None, None, *[even, odd] * 19]


def test_a_frame_is_filled_like_its_array(make, route):
    x = gappy().numpy()
    frame = make(
        {name: np.where(np.isnan(c), None, c).tolist() for name, c in zip("abcd", x.T, strict=True)}
    )
    expected, filled = impute(x, **route), impute(frame, **route)
    assert type(filled) is type(frame)
    assert nw.from_native(frame)["a"].null_count() > 0
    np.testing.assert_array_equal(nw.from_native(filled).to_numpy(), expected)
    np.testing.assert_array_equal(Imputer(**route).fit(frame)(x), expected)
    assert Imputer(**route).fit(x)(frame).equals(filled)


@pytest.mark.parametrize("pair", [("a", "b"), (True, False), (3, 70), (0.5, 1e3), ("", "é\n")])
def test_each_kind_of_value_is_filled_in_kind(make, pair):
    frame = make({"x": X, "y": alternating(*pair)})
    filled = impute(frame, method="knn")
    assert dtypes(filled) == dtypes(frame)
    assert cells(filled)["y"] == pytest.approx([*pair] * 20)


TYPED = [
    *(
        pd.Series(alternating(1, 100), dtype=t)
        for t in (
            "Int8",
            "UInt64",
            "Float32",
            "float16",
            "float32",
            "int16[pyarrow]",
            object,
            "category",
        )
    ),
    *(
        pd.Series(alternating("b", "a"), dtype=t)
        for t in (object, "string", pd.CategoricalDtype(["z", "b", "a"], ordered=True))
    ),
    pa.array(alternating("b", "a")).dictionary_encode().to_pandas(types_mapper=pd.ArrowDtype),
    pd.Series(alternating(True, False), dtype="category"),
    pd.Series(alternating(pd.Interval(0, 1), pd.Interval(1, 2)), dtype="category"),
    *(pl.Series(alternating(1, 100), dtype=t) for t in (pl.Int8, pl.UInt64, pl.Int128, pl.Float32)),
    *(
        pl.Series(alternating("b", "a"), dtype=t)
        for t in (pl.Categorical, pl.Enum(["z", "b", "a"]))
    ),
    pl.Series(alternating(Decimal("1.25"), Decimal("7.50")), dtype=pl.Decimal(6, 2)),
    *(pa.array(alternating(1, 100), t) for t in (pa.int8(), pa.uint64(), pa.float32())),
    *(
        pa.array(alternating("b", "a"), t)
        for t in (pa.large_string(), pa.dictionary(pa.int8(), pa.string()))
    ),
    pa.array(alternating(5, 7)).dictionary_encode(),
    pa.array(alternating(Decimal("1.25"), Decimal("7.50")), pa.decimal128(6, 2)),
    pa.chunked_array([alternating(1, 100)[:1], alternating(1, 100)[1:]], pa.int64()),
]


@pytest.mark.parametrize("y", TYPED, ids=lambda y: str(getattr(y, "dtype", None) or y.type))
def test_dtypes_are_kept(y, tmp_path):
    make = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(y), pa.table)
    frame = make({"x": X, "y": y})
    Imputer(method="knn").fit(frame).save(tmp_path / "model")
    filled = Imputer.load(tmp_path / "model")(frame)
    assert dtypes(filled) == dtypes(frame)
    assert cells(filled)["y"] == pytest.approx(cells(frame)["y"][2:4] * 20)


@pytest.mark.parametrize("kind", ["pandas", "pandas-arrow", "polars", "arrow"])
@pytest.mark.parametrize("large", [2**53 + 1, 2**63 - 1])
@pytest.mark.parametrize("categorical", [None, ["n"]])
def test_large_integers_stay_exact(kind, large, categorical, route):
    frame = KINDS[kind]({"n": [large, None, large, 5], "x": [1.0, 1.0, 1.1, 9.0]})
    filled = impute(frame, method="knn", n_neighbors=2, categorical=categorical, **route)
    first, fill, third, last = cells(filled)["n"]
    assert dtypes(filled) == dtypes(frame)
    assert (first, third, last) == (large, large, 5)
    assert fill == (large if categorical else pytest.approx(large))


def test_integer_fills_are_rounded():
    donors = pl.DataFrame({"x": [1.0, 2, 3], "n": [10, 20, 30]})
    rows = pl.DataFrame({"x": [1.07, 0.04, 25.5], "n": pl.Series([None] * 3, dtype=pl.UInt8)})
    assert impute(rows, donors, method="lls")["n"].to_list() == [11, 0, 255]


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
def test_nan_is_a_gap_beside_null(make):
    filled = impute(make({"x": X, "y": [np.nan, *alternating(1.0, 2.0)[1:]]}), method="knn")
    assert cells(filled)["y"] == pytest.approx([1.0, 2.0] * 20)


@pytest.mark.parametrize(
    "columns",
    [
        pd.Index(["a", "^b.*$", "*", ""], name="kind"),
        pd.RangeIndex(4),
        pd.Index([3, 0, "c", 1.5]),
        pd.date_range("2020", periods=4),
        pd.MultiIndex.from_product([["p", "q"], [1, 2]]),
    ],
)
def test_pandas_keeps_its_labels(columns):
    x = gappy().numpy()
    frame = pd.DataFrame(x, pd.Index([7, 3] * 40, name="repeats"), columns)
    frame.attrs["unit"] = "mm"
    before, imputer = frame.copy(), Imputer().fit(frame)
    expected = pd.DataFrame(impute(x), frame.index, columns)
    pd.testing.assert_frame_equal(imputer(frame), expected)
    pd.testing.assert_frame_equal(imputer.explain(frame).missing, frame.isna())
    pd.testing.assert_frame_equal(frame, before)
    assert imputer(frame).attrs == {"unit": "mm"}


@pytest.mark.parametrize("name", ["^b.*$", "*"])
def test_a_name_that_polars_takes_for_a_pattern(name):
    x = gappy().numpy()
    columns = dict(zip(["a", name, "^c", "d$"], x.T, strict=True))
    with pytest.raises(ValueError, match="for a pattern; rename it"):
        impute(pl.DataFrame(columns))
    np.testing.assert_array_equal(impute(pa.table(columns)).to_pandas(), impute(x))


def test_columns_are_matched_by_name(make):
    data = {"x": X, "y": alternating(1.5, 7.5), "s": alternating("a", "b")[::-1]}
    imputer = Imputer().fit(pd.DataFrame(data))
    shuffled = {"extra": [1.0] * 40} | dict(reversed(data.items()))
    filled = cells(imputer(make(shuffled)))
    assert list(filled) == list(shuffled)
    assert filled == cells(imputer(make(data))) | {"extra": [1.0] * 40}
    with pytest.raises(ValueError, match="lacks columns 'x' and 's'"):
        imputer(make({"y": [1.0]}))


def test_roles_and_reasons(make):
    data = {
        "x": X,
        "year": list(range(1980, 2020)),
        "paid": [i % 3 for i in range(40)],
        "size": alternating("S", "L"),
        "PassengerId": list(range(40)),
        "patient_id": alternating(17, 4),
        "index": list(range(0, 80, 2)),
        "name": [None, *(f"person {i}" for i in range(39))],
        "day": alternating(datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1)),
        "spelt": alternating("2020-01-31", "3 Mar 2004"),
        "price": ["?", *(f"{i % 15},5" for i in range(39))],
        "tags": alternating({"a": 1}, {"a": 2}),
    }
    frame = make(data)
    with pytest.warns(UserWarning, match=r"'name' \(identifiers or free text\)") as caught:
        imputer = Imputer().fit(frame)
    assert len(caught) == 1
    assert {column.name: column.reason or column.role for column in imputer.columns} == {
        **dict.fromkeys(["x", "year", "paid"], "number"),
        "size": "category",
        **dict.fromkeys(["PassengerId", "patient_id", "index"], "identifiers"),
        "name": "identifiers or free text",
        **dict.fromkeys(["day", "spelt"], "dates or times"),
        "price": "numbers stored as text",
        "tags": "an unsupported dtype",
    }
    assert imputer.columns[3].categories == ("L", "S")
    after, before = (nw.from_native(f).drop("size").to_native() for f in (imputer(frame), frame))
    assert after.equals(before)


def test_categorical_overrules_the_guess(make):
    frame = make({"x": [1.0, 3.0, 2.1], "code": [0, 2, None], "word": ["p", "q", None]})
    filled = cells(impute(frame, categorical=["code", -1]))
    assert filled["code"][2] in (0, 2)
    assert filled["word"][2] in ("p", "q")


def test_too_many_categories_are_named(make):
    kinds = MAX_CATEGORIES + 1
    rows = range(3 * kinds)
    frame = make({"n": list(rows), "s": [f"s{i % kinds}" for i in rows]})
    reason = Imputer(method="knn").fit(frame).columns[1].reason
    assert reason == f"more than {MAX_CATEGORIES:,} categories"
    for name, count in (("n", len(rows)), ("s", kinds)):
        with pytest.raises(ValueError, match=f"column '{name}' has ({count}|{count:,}) categories"):
            Imputer(categorical=[name]).fit(frame)


def test_one_row_of_nulls_and_an_unseen_category(make):
    imputer = Imputer(method="knn").fit(
        make(
            {
                "x": X,
                "n": alternating(2.5, 9.5),
                "s": alternating("a", "b"),
                "b": alternating(True, False),
            }
        )
    )
    row = cells(imputer(make({"x": [10.5], "n": [None], "s": [None], "b": [np.nan]})))
    assert row == {"x": [10.5], "n": [pytest.approx(9.5)], "s": ["b"], "b": [False]}
    assert row["b"][0] is False
    row = cells(imputer(make({"x": [10.5], "n": [None], "s": ["new"], "b": [False]})))
    assert (row["s"], row["n"]) == (["new"], [pytest.approx(9.5)])


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"x": [0.5, 10.5], "s": pd.Categorical(["a", None])}),
        pl.DataFrame({"x": [0.5, 10.5], "s": pl.Series(["a", None], dtype=pl.Enum(["a"]))}),
    ],
)
def test_a_dtype_gains_the_category_that_it_lacks(rows):
    assert cells(impute(rows, pl.DataFrame({"x": X, "s": alternating("a", "b")})))["s"] == [
        "a",
        "b",
    ]


def test_explain_sample_and_indicators(make):
    frame = make(
        {"id": list(range(40)), "x": X, "s": alternating("a", "b"), "y": alternating(1.0, 2.0)}
    )
    imputer, gaps = Imputer(add_indicator=True).fit(frame), [True] * 2 + [False] * 38
    found = imputer.explain(frame)
    assert found.values.equals(impute(frame))
    assert cells(found.missing) == {"id": [False] * 40, "x": [False] * 40, "s": gaps, "y": gaps}
    assert [std > 0 for std in cells(found.std)["y"]] == gaps
    assert found.neighbors.shape[0] == found.fallback.shape[0] == 40
    marks = {f"missingindicator_{k}": v for k, v in cells(found.missing).items() if k != "id"}
    assert cells(imputer(frame)) == cells(found.values) | marks
    draws = imputer.sample(frame, 3)
    assert [dtypes(draw) for draw in draws] == [dtypes(frame)] * 3
    assert all(set(cells(draw)["s"]) == {"a", "b"} for draw in draws)
    empty = nw.from_native(frame).head(0).to_native()
    assert imputer(empty).shape == (0, 7)
    assert impute(empty).equals(empty)
    assert imputer.explain(empty).std.shape == (0, 4)
    with pytest.raises(ValueError, match="overwrite column 'missingindicator_x'"):
        imputer(imputer(frame))


@pytest.mark.parametrize("high", [[0, 99, 1.5], [99, 1.5]])
def test_bounds_may_skip_the_columns_that_are_passed_through(make, high):
    frame = make({"id": list(range(40)), "x": X, "y": alternating(1.0, 2.0)})
    assert cells(impute(frame, bounds=(None, high)))["y"][1] == 1.5


def test_bad_frames(make):
    imputer = Imputer().fit(make({"x": X, "y": X}))
    with pytest.raises(ValueError, match="inf at row 1, column 'y'"):
        imputer(make({"x": [1.0, 2.0], "y": [1.5, np.inf]}))
    with pytest.raises(TypeError, match=r"column 'y' of x holds '\?'"):
        imputer(make({"x": [1.0], "y": ["?"]}))
    with pytest.raises(TypeError, match="observed cannot go with a data frame"):
        imputer(make({"x": X, "y": X}), np.ones((40, 2), bool))
    with pytest.raises(ValueError, match=r"no column of numbers.*'name' \(identifiers"):
        impute(make({"name": ["p", "q", "r"]}))
    with pytest.raises(ValueError, match="categorical names column 'z'"):
        impute(make({"x": X}), categorical=["z"])
    with pytest.warns(UserWarning, match="no value in column 'y'"):
        impute(make({"x": X, "y": np.full(40, np.nan)}))


def test_frames_that_are_ambiguous_or_not_computed():
    with pytest.raises(ValueError, match="unique column names"):
        impute(pd.DataFrame([[1.0, 2.0]], columns=["a", "a"]))
    with pytest.raises(TypeError, match="collect"):
        Imputer().fit([pl.DataFrame({"x": X}), pl.LazyFrame({"x": X})])
    with pytest.raises(TypeError, match="to_frame"):
        Imputer().fit(gappy(columns=2))(pd.Series({"b": 1.0, "a": np.nan}))


@pytest.mark.filterwarnings("error")
def test_a_wide_pandas_frame_is_not_fragmented():
    x = gappy(10, 150, 0.1).numpy()
    assert impute(pd.DataFrame(x), add_indicator=True).assign(more=1).shape == (10, 301)


def holed(values):
    return [None if i % 10 == 3 else value for i, value in enumerate(values)]


DAYS = pd.date_range("2024-02-10", periods=40)
DOUBTFUL = {
    "Reverse": ([None, "+"] * 20, "tick box"),
    "done": ([None, "x", None, "X "] * 10, "tick box"),
    "headers": ([None, ";", ";;;", ";"] * 10, "no values"),
    "counts": (holed(f"{i % 12};1" for i in range(40)), "numbers stored as text"),
    "smoker": ([None, True] * 20, "tick box"),
    "q3_option2": ([None, 1] * 20, "tick box"),
    "date": (holed(int(f"{day:%d%m%y}") for day in DAYS), "dates"),
    "admitted": (holed(int(f"{day:%Y%m%d}") for day in DAYS), "dates"),
    "logged": (holed(float(f"{day:%Y%m%d}0930") for day in DAYS), "dates"),
    "month": (holed([202311, 202312, 202401, 202402] * 10), "dates"),
    "visit_date": (holed(range(45352, 45392)), "dates"),
    "SEQN": (holed(map(float, range(93703, 93743))), "identifiers"),
    "USUBJID": (holed(range(1001, 1121, 3)), "identifiers"),
    "Hospital No.": (holed(range(500, 540)), "identifiers"),
}
QUANTITIES = {
    "population": holed(range(20_240_301, 20_240_341)),
    "price": holed([200101, 200102, 200103, 200104, 200105] * 8),
    "lipid": holed(i * 7 % 40 for i in range(40)),
    "days_to_date": holed(range(40)),
    "member": holed([0, 1] * 20),
}


def test_doubtful_columns_are_left_alone_unless_they_are_named(make):
    frame = make({"x": X} | {name: own for name, (own, _) in DOUBTFUL.items()} | QUANTITIES)
    with pytest.warns(UserWarning, match="Passed through.*tick box"):
        imputer = Imputer(method="knn").fit(frame)
    reasons, filled = {c.name: c.reason for c in imputer.columns}, nw.from_native(imputer(frame))
    for name, (values, words) in DOUBTFUL.items():
        assert words in reasons[name], name
        assert filled[name].null_count() == values.count(None)
    assert not any(filled[name].null_count() for name in QUANTITIES)
    # The tick boxes are blank exactly where `member` is 0, so they look like skipped questions.
    named = nw.from_native(impute(frame, method="knn", categorical=list(DOUBTFUL), skips="fill"))
    assert not any(named[name].null_count() for name in DOUBTFUL)


def test_many_texts_are_categories_only_if_they_are_short_and_repeat():
    rows = range(600)
    columns = {
        "town": [f"town {i % 100}" for i in rows],
        "seldom": [f"name {i % 250}" for i in rows],
        "patient_id": [f"P{i % 150}" for i in rows],
        "remark": [f"it was said on day {i % 150} that all went well" for i in rows],
        "coded": pd.Categorical([f"name {i}" for i in rows]),
    }
    found = Imputer(method="knn").fit(pd.DataFrame(columns)).columns
    assert [column.reason for column in found] == ["", *["identifiers or free text"] * 4]


def arrow_table(rng):
    """Columns of many types in a random order, with gaps and with metadata at both levels."""
    levels = pa.array(["low", "mid", "high", "top"])
    codes = rng.integers(3, size=40)[::-1]
    columns = {
        "f": pa.array(rng.normal(size=40)),
        "single": pa.array(rng.normal(size=40).astype("f4")),
        "big": pa.array(rng.integers(2**60, 2**61, 40)),
        "small": pa.array(rng.integers(100, 150, 40).astype("u1")),
        "money": pa.array([Decimal(int(n)) / 100 for n in codes * 115], pa.decimal128(6, 2)),
        "truth": pa.array(codes > 0),
        "word": pa.array(rng.choice(["NA", " a", "=1", "007", "é"], 40).tolist()),
        "level": pa.DictionaryArray.from_arrays(codes.astype("i1"), levels, ordered=True),
        "when": pa.array(rng.integers(2**50, size=40), pa.timestamp("us", "UTC")),
        "list": pa.array([[int(code)] for code in codes]),
    }
    names = rng.permutation(list(columns)).tolist()
    gappy = [columns[n].take(pa.array(np.arange(40), mask=rng.random(40) < 0.2)) for n in names]
    fields = [pa.field(n, columns[n].type, metadata={"about": n}) for n in names]
    return pa.table(gappy, pa.schema(fields, {"made by": "me"}))


def as_table(frame):
    """Arrow 24 crashes on text views that pass through `pa.table`."""
    if isinstance(frame, pa.RecordBatch):
        return pa.Table.from_batches([frame])
    return frame if isinstance(frame, pa.Table) else pa.table(frame)


def with_views(table):
    j = table.column_names.index("word")
    return table.cast(table.schema.set(j, table.field(j).with_type(pa.string_view())))


NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint8(): pd.UInt8Dtype(), pa.bool_(): pd.BooleanDtype()}
FRONTS = {
    "table": lambda table: table,
    "chunks": lambda table: pa.Table.from_batches(table.to_batches(7)),
    "views": with_views,
    "batch": lambda table: with_views(table).to_batches()[0],
    "pandas": lambda table: table.to_pandas(types_mapper=NULLABLE.get),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "polars-enum": lambda t: pl.from_arrow(t).cast({"level": pl.Enum(["low", "mid", "high", "z"])}),
}


@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
@pytest.mark.parametrize("seed", range(3))
def test_what_is_not_filled_is_not_changed(front, seed):
    frame = front(arrow_table(np.random.default_rng(seed)))
    imputer = Imputer(method="knn").fit([frame])
    for filled in (imputer(frame), *imputer.sample(frame, 1)):
        assert type(filled) is type(frame)
        before, after = as_table(frame), as_table(filled)
        assert after.schema.equals(before.schema, check_metadata=True)
        for name in before.column_names:
            old, new = before[name].to_pylist(), after[name].to_pylist()
            assert all(a is None or a == b for a, b in zip(old, new, strict=True)), name
            assert new.count(None) == (old.count(None) if name in ("when", "list") else 0), name
        if front is not pl.from_arrow:  # where categories have no order
            old, new = (t["level"].chunk(0).dictionary.to_pylist() for t in (before, after))
            assert new == old


@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
@pytest.mark.parametrize("most", [None, 12])
def test_fit_reads_a_frame_as_a_later_fill_does(front, most):
    frame = front(arrow_table(np.random.default_rng(0)))
    options = {"method": "knn", "max_reference": most, "missing_values": "NA", "group": "small"}
    first = prepare(frame, None, Options(**options), "x").whole
    again = fitted_of(Imputer(**options).fit(frame)).read(frame)
    assert first.columns == again.columns and first.keys.unit.equal(again.keys.unit)
    np.testing.assert_array_equal(first.x, again.x)
    assert [one.dtype for one in first.series] == [one.dtype for one in again.series]


def test_categories_of_text_views():
    frame = pl.DataFrame({"x": X, "s": alternating("a", "b")})
    table = frame.cast({"s": pl.Categorical}).to_arrow(compat_level=pl.CompatLevel.newest())
    filled = impute(table)
    assert filled.schema == table.schema and filled["s"].to_pylist() == ["a", "b"] * 20


def test_text_views_that_pandas_cannot_handle_are_named():
    views = pd.arrays.ArrowExtensionArray(pa.array(alternating("a", "b"), pa.string_view()))
    with pytest.raises(TypeError, match="column 's'; pass the Arrow table itself"):
        impute(pd.DataFrame({"x": X, "s": views}))


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_categorical_dtype_is_a_category_however_seldom_its_levels_repeat(kind):
    levels = pd.Categorical([None if i % 7 == 0 else f"level {i // 2}" for i in range(800)])
    frame = kind(pd.DataFrame({"x": np.arange(800) // 2, "s": levels}))
    assert cells(impute(frame, method="knn", n_neighbors=1))["s"][::7] == [
        f"level {i // 2}" for i in range(0, 800, 7)
    ]


def marks(*values, blank):
    return [*[None] * blank, *(values * 40)[: 40 - blank]]


FLAGS = {
    "remark": marks("M", "E", blank=34),
    "Temp Flag": marks("M", "E", "T", blank=16),
    "QFLAG": marks("I", "S", blank=24),
    "wind_qc": marks(2, 9, blank=24),
}
NO_FLAGS = {
    "deck": marks("A", "B", blank=30),
    "churn_flag": marks("Y", "N", blank=6),
    "lactate": marks(2, 9, blank=34),
    "flagellum": marks("long", "short", blank=24),
}


def test_a_blank_among_flags_stays_blank_unless_they_are_named(make):
    frame = make({"x": X} | FLAGS | NO_FLAGS)
    with pytest.warns(UserWarning, match=r"and 'wind_qc' \(flags, mostly blank\)"):
        filled = nw.from_native(impute(frame, method="knn"))
    assert all(filled[name].null_count() == own.count(None) for name, own in FLAGS.items())
    assert not any(filled[name].null_count() for name in NO_FLAGS)
    named = nw.from_native(impute(frame, method="knn", categorical=list(FLAGS)))
    assert not any(named[name].null_count() for name in FLAGS)
