"""A fill is never cut to fit its column's type."""

from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torchimpute import Imputer
from torchimpute._tables.arrow import scatter

LINE = Imputer(method="lls").fit(pd.DataFrame({"x": [0.0, 1, 2, 3], "y": [0.0, 1, 2, 3]}))
NULLABLE = {
    pa.from_numpy_dtype(kind.numpy_dtype): kind
    for kind in map(
        pd.api.types.pandas_dtype, ["Int8", "Int16", "Int64", "UInt8", "UInt64", "Float32"]
    )
}
FRONTS = {
    "arrow": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(types_mapper=NULLABLE.get),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
CASES = [
    (pa.int8(), -300, pa.int16()),
    (pa.int8(), 128, pa.int16()),
    (pa.int16(), 32_768, pa.int32()),
    (pa.int16(), 2**40, pa.int64()),
    (pa.uint8(), 256, pa.uint16()),
    (pa.uint8(), -1, pa.int16()),
    (pa.uint64(), -1, pa.int64()),
    (pa.int64(), 1e20, pa.float64()),
    (pa.float16(), 9e4, pa.float32()),
    (pa.float32(), 1e39, pa.float64()),
]


def rows(kind, fill, known=100):
    return pa.table({"x": [1.0, float(fill)], "y": pa.array([known, None]).cast(kind)})


def far(fill):
    """An imputer that fills y with x, at this size."""
    x = np.linspace(-2, 2, 9) * abs(fill)
    return Imputer(method="lls").fit(pd.DataFrame({"x": x, "y": x}))


@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
@pytest.mark.parametrize(("kind", "fill", "wide"), CASES, ids=str)
def test_a_type_widens_to_hold_a_fill(front, kind, fill, wide):
    with pytest.warns(UserWarning, match=r"Widened to hold the fills: column 'y' \(\w+ to \w+\)"):
        filled = pa.table(far(fill)(front(rows(kind, fill))))
    assert filled["y"].type == wide
    assert filled["y"].to_pylist() == [100, pytest.approx(fill, rel=1e-9)]


@pytest.mark.parametrize("front", ["arrow", "polars", "pandas-arrow"])
def test_a_decimal_gains_digits(front):
    table = rows(pa.decimal128(4, 2), 1234.5, Decimal("99.25"))
    with pytest.warns(UserWarning, match="Widened"):
        filled = pa.table(LINE(FRONTS[front](table)))
    assert filled["y"].to_pylist() == [Decimal("99.25"), Decimal("1234.50")]


@pytest.mark.filterwarnings("error:Widened")
@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
@pytest.mark.parametrize("fill", [127.4, -128.4])
def test_a_type_stays_if_the_rounded_fill_fits(front, fill):
    filled = nw.from_native(pa.table(LINE(front(rows(pa.int8(), fill)))))["y"]
    assert filled.dtype == nw.Int8 and filled[1] == round(fill)


@pytest.mark.filterwarnings("ignore:Widened")
def test_numpy_integers_with_a_marker_widen():
    imputer = Imputer(method="lls", missing_values=-1).fit(pd.DataFrame(np.c_[0:9, 0:9] * 1.0))
    filled = imputer(pd.DataFrame({0: [1.0, 300], 1: np.array([1, -1], "i1")}))
    assert filled[1].dtype == "int16" and filled[1].tolist() == [1, 300]


@pytest.mark.filterwarnings("ignore:Widened")
@pytest.mark.parametrize(
    ("old", "new"), [("Int8", "Int16"), ("UInt8", "UInt16"), ("int8[pyarrow]", "int16[pyarrow]")]
)
def test_pandas_reads_a_widened_arrow_table(old, new):
    frame = pd.DataFrame({"x": [1.0, 300], "y": pd.Series([1, None], dtype=old)})
    back = LINE(pa.table(frame)).to_pandas()["y"]
    assert back.dtype == new and back.tolist() == [1, 300]


@pytest.mark.parametrize(
    ("kind", "fill", "wide"),
    [*CASES, (pa.decimal128(19, 0), Decimal(2**70), pa.decimal128(22, 0))],
    ids=str,
)
def test_an_arrow_column_widens(kind, fill, wide):
    column = scatter(rows(kind, fill)["y"], [1], pa.array([fill]))
    assert column.type == wide and column.to_pylist() == [100, fill]


@pytest.mark.parametrize("front", ["arrow", "pandas-arrow"])
def test_a_dictionary_outgrows_its_codes(front):
    words = pa.array([f"w{i}" for i in range(128)])
    cells = pa.DictionaryArray.from_arrays(pa.array([0, None], pa.int8()), words)
    imputer = Imputer(method="knn", categorical=["y"])
    imputer.fit(pa.table({"x": [1.0, 2], "y": ["new"] * 2}))
    filled = imputer(FRONTS[front](pa.table({"x": [1.0, 2], "y": cells})))
    assert pa.table(filled)["y"].to_pylist() == ["w0", "new"]


@pytest.mark.filterwarnings("ignore:Widened")
@pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)
@pytest.mark.parametrize(
    ("levels", "kind"), [((1, 300), pa.int8()), ((True, False), pa.float64())], ids=str
)
def test_a_category_goes_into_a_column_of_numbers(front, levels, kind):
    reference = pd.DataFrame({"x": [1.0, 9] * 6, "y": pd.Categorical(levels * 6)})
    filled = Imputer(method="knn").fit(reference)(front(rows(kind, 9, known=1)))
    assert pa.table(filled)["y"].to_pylist() == list(levels)
