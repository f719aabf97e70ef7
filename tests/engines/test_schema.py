"""Whatever a batch holds, its result has the types that an empty batch promised."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from polars.testing import assert_frame_equal

from torchimpute import Imputer
from torchimpute._engines.tasks import Fill, Task
from torchimpute.module import fitted_of

X = np.arange(200)
LEVELS = np.where(X < 100, "low", "high")
REFERENCE = pl.DataFrame({
    "x": X + 0.5, "n": X, "level": LEVELS, "yes": X >= 100, "grade": 100 * (X // 70),
})  # fmt: skip
ROWS = [(3.5, 3, "low", False, 0), (190.5, None, None, None, None), (20.5, None, "low", None, 0)]


def polars(**types):
    usual = dict(REFERENCE.schema)
    frame = pl.DataFrame(ROWS, usual, orient="row")
    empty = {name: pl.lit(None) for name, kind in types.items() if kind == pl.Null}
    return frame.with_columns(**empty).cast(types)


BATCHES = {
    "polars": polars(),
    "polars, narrow": polars(n=pl.Int8, level=pl.Enum(["low"]), grade=pl.Int8),
    "polars, decimal": polars(n=pl.Decimal(3, 1), level=pl.Categorical),
    "polars, no types": polars(n=pl.Null, level=pl.Null, yes=pl.Null, grade=pl.Null),
    "arrow": polars().to_arrow(),
    "arrow, narrow": polars(n=pl.Int8, level=pl.Categorical, grade=pl.Int8).to_arrow(),
    "arrow, decimal": polars(n=pl.Decimal(3, 1)).to_arrow(),
    "arrow, no types": polars(n=pl.Null, level=pl.Null, yes=pl.Null, grade=pl.Null).to_arrow(),
    "pandas": polars().to_pandas(),
    "pandas, narrow": polars()
    .to_pandas()
    .astype({"n": "Int8", "level": "category", "yes": "boolean", "grade": "Int8"}),
    "pandas, objects": polars().to_pandas().astype({"n": object, "level": object}),
    "pandas, Arrow": polars(n=pl.Int8, grade=pl.Int8).to_pandas(use_pyarrow_extension_array=True),
}


@pytest.fixture(scope="module")
def imputer():
    reference = REFERENCE.to_pandas().astype({"grade": "category"})
    return Imputer(add_indicator=True).fit(reference)


def types(frame):
    return frame.dtypes.to_dict() if isinstance(frame, pd.DataFrame) else frame.schema


def cells(frame):
    rows = frame.to_dict("records") if isinstance(frame, pd.DataFrame) else frame
    rows = rows.to_pylist() if isinstance(rows, pa.Table) else rows
    rows = rows.to_dicts() if isinstance(rows, pl.DataFrame) else rows
    return [float(v) if isinstance(v, Decimal) else v for row in rows for v in row.values()]


@pytest.mark.filterwarnings("ignore:Widened")
@pytest.mark.parametrize("kind", BATCHES)
def test_every_batch_has_the_promised_types(imputer, kind):
    task, whole = Fill(fitted_of(imputer)), BATCHES[kind]
    promised, expected = types(task.rehearse(whole[:0])), imputer(whole)
    assert cells(expected)[11:15] == [pytest.approx(190, abs=1), "high", True, 200]
    for rows in slice(0, 3), slice(0, 1), slice(1, 2), slice(2, 3):
        found = task(whole[rows])
        assert types(found) == promised
        assert cells(found) == pytest.approx(cells(expected[rows]))


def test_a_fill_does_not_learn_what_only_draws_need():
    imputer = Imputer().fit(BATCHES["polars"].vstack(REFERENCE))
    imputer(polars().lazy()).collect()
    assert "equations" not in vars(fitted_of(imputer))
    imputer.sample(polars(), 1)
    assert "equations" in vars(fitted_of(imputer))


def test_a_type_that_holds_every_fill_stays(imputer):
    lazy = polars(n=pl.UInt8, grade=pl.Int16).lazy()
    assert imputer(lazy).collect_schema().dtypes()[:5] == lazy.collect_schema().dtypes()


def test_text_with_limits_becomes_numbers_in_every_batch():
    values = np.exp(np.random.default_rng(0).normal(size=(200, 1)) + np.r_[0, 0.1]).round(2)
    text = [f"{value}" if value >= 0.5 else "<0.5" for value in values[:, 0]]
    frame = pl.DataFrame({"lead": text, "zinc": values[:, 1]})
    imputer = Imputer(censored={"lead": "below"}).fit(frame)
    for rows in pl.lit(True), pl.col("lead") != "<0.5", pl.col("lead") == "<0.5":
        filled = imputer(frame.lazy().filter(rows)).collect()
        assert_frame_equal(filled, imputer(frame).filter(frame.with_columns(rows=rows)["rows"]))


def test_a_fill_past_all_expectation_is_an_error_and_is_never_cut():
    x = np.arange(40.0)
    imputer = Imputer(bounds=None).fit(pl.DataFrame({"x": x, "y": x + 0.1 * np.sin(x)}))
    frame = pl.DataFrame({"x": [150.0], "y": pl.Series([None], dtype=pl.Int8)})
    with pytest.raises(ValueError, match=r"'y' does not fit Int8.*cast the column to Int16"):
        imputer(frame.lazy()).collect()
    assert imputer(frame.lazy().cast({"y": pl.Int16})).collect()["y"][0] > 127


def test_a_task_takes_the_threads_that_it_is_given_and_gives_them_back():
    class Threads(Task):
        def run(self, frame, gpu):
            return torch.get_num_threads()

    threads = torch.get_num_threads()
    assert Threads()(polars(), threads + 1) == threads + 1
    assert torch.get_num_threads() == threads


def test_a_fill_goes_to_the_gpu_that_it_is_given_unless_the_cpu_was_named(imputer):
    task = Fill(fitted_of(imputer))
    with pytest.raises(RuntimeError, match="device='cuda:99' is not available"):
        task(polars(), gpu="cuda:99")
    Fill(fitted_of(imputer).replace(device="cpu"))(polars(), gpu="cuda:99")


def test_an_imputer_that_was_fitted_on_an_array_goes_by_position():
    x = np.c_[X // 20, X + 0.5, np.where(X % 7, 2.0 * X, np.nan)]
    frame = pl.DataFrame(x, ["unit", "a", "b"])
    for imputer in Imputer().fit(x), Imputer(group=0).fit(x):
        assert_frame_equal(imputer(frame.lazy()).collect(), imputer(frame))
