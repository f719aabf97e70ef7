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

pytestmark = pytest.mark.filterwarnings("ignore:Passed through")

KINDS = {
    "pandas": lambda data: pd.DataFrame({k: pd.array(v) for k, v in data.items()}),
    "pandas-numpy": pd.DataFrame,
    "pandas-arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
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


def test_integer_fills_are_rounded_and_fit_their_dtype():
    donors = pl.DataFrame({"x": [1.0, 2, 3], "n": [10, 20, 30]})
    rows = pl.DataFrame({"x": [1.07, -5, 90], "n": pl.Series([None] * 3, dtype=pl.UInt8)})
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
    frame = make(
        {"x": [1.0] * 300, "n": list(range(300)), "s": [f"s{i % 101}" for i in range(300)]}
    )
    assert Imputer().fit(frame).columns[2].reason == "more than 100 categories"
    for name, count in (("n", 300), ("s", 101)):
        with pytest.raises(ValueError, match=f"column '{name}' has {count} categories"):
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
        Imputer().fit(pl.LazyFrame({"x": X}))
    with pytest.raises(TypeError, match="to_frame"):
        Imputer().fit(gappy(columns=2))(pd.Series({"b": 1.0, "a": np.nan}))


@pytest.mark.filterwarnings("error")
def test_a_wide_pandas_frame_is_not_fragmented():
    x = gappy(10, 150, 0.1).numpy()
    assert impute(pd.DataFrame(x), add_indicator=True).assign(more=1).shape == (10, 301)
