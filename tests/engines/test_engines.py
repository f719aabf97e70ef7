"""Lazy tables on the real engines. Dask, Spark and Ray are started only with `--engines`."""

import os
import re
import signal
import warnings
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from generators import numbers, sensors, with_gaps, with_outages
from local_engines import STARTERS
from polars.testing import assert_frame_equal

import torchimpute
from torchimpute import Imputer, _engines, evaluate, impute
from torchimpute._engines import tasks
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore:Passed through", "ignore:PySpark does not yet")


@pytest.fixture(scope="module", params=STARTERS)
def engine(request):
    """With `--engines`, one that is not installed is a failure."""
    if request.param != "polars" and not request.config.getoption("engines"):
        pytest.skip("Dask, Spark and Ray are started only with --engines")
    with STARTERS[request.param]() as started:
        yield started


@pytest.fixture
def lazy(engine, tmp_path_factory):
    """A Polars frame as the engine's table, from a file for each stretch between the `cuts`."""

    def make(frame, cuts=(7, 200)):
        folder, ends = tmp_path_factory.mktemp("table"), [0, *cuts, len(frame)]
        for j in range(len(ends) - 1):
            pq.write_table(frame[ends[j] : ends[j + 1]].to_arrow(), folder / f"{j:02}.parquet")
        return engine.read(folder)

    return make


def in_memory(engine, data):
    return pl.from_arrow(engine.to_arrow(data)).sort("id")


def assert_same(found, expected):
    assert_frame_equal(found, expected, check_dtypes=False, rel_tol=1e-6, abs_tol=1e-8)


def declared_types(engine, data):
    """Polars' names for what the engine says before it computes. Ray looks at a first block."""
    if engine.name == "polars":
        return data.collect_schema()
    if engine.name == "dask":
        return pl.from_pandas(data._meta).schema
    if engine.name == "spark":
        return pl.from_arrow(data.sparkSession.createDataFrame([], data.schema).toArrow()).schema
    return pl.from_arrow(data.schema().base_schema.empty_table()).schema


def mixed(rows=600):
    """Its first seven rows have no value at all in three columns."""
    x, rng = numbers(rows, 4, 0.0), np.random.default_rng(0)
    frame = pl.DataFrame({
        "id": range(rows),
        "day": [date(2024, 1, 1) + timedelta(int(n)) for n in rng.integers(300, size=rows)],
        "petal.width": x[:, 0],
        "single": x[:, 1].astype(np.float32),
        "count": x[:, 2].round().astype(np.int32),
        "kind": np.where(x[:, 0] + x[:, 3] > 100, "high", "low"),
        "yes": x[:, 3] > 50,
    })  # fmt: skip
    gaps = rng.random((5, rows)) < 0.15
    gaps[2:, :7] = True
    names = frame.columns[2:]
    return frame.with_columns(
        frame[name].scatter(np.flatnonzero(own), None)
        for name, own in zip(names, gaps, strict=True)
    )


def panel(units=6, steps=150):
    """Stations whose readings move together, with their rows shuffled."""
    x = sensors(steps, 2, units) + 3 * np.random.default_rng(2).normal(size=(steps, 1))
    frame = pl.DataFrame(with_outages(x).reshape(-1, 2), ["a", "b"], nan_to_null=True)
    frame = frame.with_columns(
        station=pl.Series(np.repeat([f"s{n}" for n in range(units)], steps)),
        hour=pl.Series(np.tile(np.arange(steps), units)),
    )
    return frame.sample(fraction=1, shuffle=True, seed=0).with_row_index("id").cast({"id": int})


@pytest.fixture(scope="module")
def fitted():
    with warnings.catch_warnings(action="ignore"):
        return Imputer(add_indicator=True).fit(mixed())


def test_a_fill_is_lazy_and_equals_a_single_process(engine, lazy, fitted):
    expected = fitted(mixed())
    assert not expected.null_count().sum_horizontal().item()
    for cuts in (7, 200), (599,):
        data = lazy(mixed(), cuts)
        filled = fitted(data)
        assert type(filled) is type(data)
        found = in_memory(engine, filled)
        assert_same(found, expected)
        assert found.schema == expected.schema
    declared = declared_types(engine, filled)  # pandas' dates are objects, of no declared type
    assert dict(declared) | {"day": pl.Date} == dict(expected.schema)


def test_workers_on_either_back_end_agree_where_rows_tie_on_their_categories(fitted):
    found = [Imputer(backend=backend) for backend in ("torch", "numba")]
    for imputer in found:
        imputer.load_state_dict(fitted.state_dict())
    assert_same(*(imputer(mixed()) for imputer in found))


def test_a_later_filter_or_selection_changes_no_fill(engine, lazy, fitted):
    filled = fitted(lazy(mixed()))
    if engine.name == "polars":
        some = filled.filter(pl.col("count") > 50).select("id", "single")
    elif engine.name == "dask":
        some = filled[filled["count"] > 50][["id", "single"]]
    elif engine.name == "spark":
        some = filled.filter(filled["count"] > 50).select("id", "single")
    else:
        from ray.data.expressions import col

        some = filled.filter(expr=col("count") > 50).select_columns(["id", "single"])
    expected = fitted(mixed()).filter(pl.col("count") > 50).select("id", "single")
    assert len(expected) > len(mixed().filter(pl.col("count") > 50))
    assert_same(in_memory(engine, some), expected)


def test_a_short_table_is_learnt_whole(engine, lazy):
    """Spark reads its longest file first, and the order of the rows changes a fit's rounding."""
    data = lazy(mixed())
    as_read = pl.from_arrow(engine.to_arrow(data)) if engine.name == "spark" else mixed()
    assert_same(in_memory(engine, impute(data)), impute(as_read).sort("id"))


def test_gaps_that_do_not_apply_are_left(engine, lazy):
    smokes = pl.col("id") % 2 == 0
    frame = mixed().select(
        "id", "single", smoker=pl.when(smokes).then(pl.lit("yes")).otherwise(pl.lit("no")),
        cigarettes=pl.when(smokes).then("count"),
    )  # fmt: skip
    with pytest.warns(UserWarning, match="skips"):
        imputer = Imputer().fit(frame)
    found = in_memory(engine, imputer(lazy(frame)))
    assert found["cigarettes"].null_count() == 300
    assert_same(found, imputer(frame))


def test_a_narrow_type_widens_before_any_fill(engine, lazy):
    x = np.arange(300.0)
    imputer = Imputer().fit(pl.DataFrame({"x": x, "y": x}))
    frame = pl.DataFrame(
        {"id": x, "x": x, "y": pl.Series([*range(100), *[None] * 200], dtype=pl.Int8)}
    )
    with pytest.warns(UserWarning, match=r"Widened.*'y' \(Int8 to Int16\)"):
        filled = imputer(lazy(frame))
    found = in_memory(engine, filled)
    assert found["y"].dtype == declared_types(engine, filled)["y"] == pl.Int16
    np.testing.assert_allclose(found["y"], x, atol=1)


def test_the_sample_is_uniform_and_seeded(engine, lazy):
    x = np.c_[np.arange(20_000.0) + 0.5, numbers(20_000, 1, 0.0)]
    data = lazy(pl.DataFrame(x, ["place", "other"]), (100, 5_000))
    first, second = (
        fitted_of(Imputer(method="knn", max_reference=2_000).fit(data)).model.reference.values[:, 0]
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert len(first.unique()) == 2_000
    assert (abs(first.histc(5, 0, 20_000) - 400) < 70).all()


def test_units_that_inform_one_another_come_together(engine, lazy):
    frame = panel().with_columns(station=pl.when(pl.col("id") % 97 > 0).then("station"))
    imputer = Imputer(time="hour", group="station").fit(frame)
    expected = imputer(frame)
    alone = pl.concat(map(imputer, frame.partition_by("station"))).sort("id")
    assert (alone["a"] - expected["a"]).abs().max() > 0.1, "a unit does use the others"
    assert_same(in_memory(engine, imputer(lazy(frame))), expected)


def test_a_unit_keeps_the_order_of_its_rows(engine, lazy):
    x = with_gaps(sensors(40, 2, 30)).transpose(1, 0, 2).reshape(-1, 2)
    frame = pl.DataFrame(x, ["a", "b"], nan_to_null=True)
    frame = frame.with_columns(id=pl.int_range(1200), unit=pl.int_range(1200) % 30)
    options = {"time": True, "group": "unit"}
    if engine.name == "spark":
        with pytest.raises(ValueError, match=r"time=True.*Spark does not keep"):
            impute(lazy(frame), **options)
        by_day = frame.with_columns(day=pl.col("id") // 300)
        with pytest.raises(ValueError, match=r"share a time.*Spark does not keep"):
            Imputer(time="day", group="unit").fit(by_day)(lazy(by_day))
    else:
        assert_same(in_memory(engine, impute(lazy(frame), **options)), impute(frame, **options))


def test_the_sample_of_a_panel_holds_consecutive_steps(engine, lazy):
    options = Imputer(time="hour", group="station", max_reference=800)._options
    for units, steps in (3, 4_000), (600, 20):
        table = _engines.prepare(lazy(panel(units, steps), (5_000,)), options, "x")
        assert len(table.x) == 800
        points = set(zip(table.keys.unit.tolist(), table.keys.stamp.tolist(), strict=True))
        assert np.mean([(unit, stamp + 1) in points for unit, stamp in points]) > 0.9


def test_what_cannot_be_done_is_refused_by_name(engine, lazy, fitted):
    data = lazy(mixed())
    for call in fitted.explain, fitted.encode, evaluate, lambda x: fitted.sample(x, 2):
        with pytest.raises(TypeError, match=f"is a {engine.name.title()} .* only fit, impute"):
            call(data)
    for name in "observed", "rows", "lengths":
        with pytest.raises(TypeError, match=f"{name} cannot go with a lazy"):
            fitted(data, **{name: [1]})
    with pytest.raises(TypeError, match="draw cannot go with a lazy"):
        Imputer(draw=True)(data)
    with pytest.raises(ValueError, match="causal=True"):
        impute(data, time="day", group="kind", causal=True)
    with pytest.raises(ValueError, match="lacks column 'count'"):
        fitted(lazy(mixed().drop("count")))
    if engine.name == "polars":
        assert_same(impute(data, time="day").collect(), impute(mixed(), time="day"))
    else:
        with pytest.raises(ValueError, match="time without group"):
            impute(data, time="day")


def test_a_worker_opens_the_model_once_and_takes_one_thread(engine, lazy, monkeypatch, tmp_path):
    log = tmp_path / "calls"

    class Logged(tasks.Fill):
        def run(self, frame, *rest, **keywords):
            out = super().run(frame, *rest, **keywords)
            if len(frame):
                with log.open("a") as file:
                    opened = tasks._opened.cache_info().misses
                    print(os.getpid(), opened, torch.get_num_threads(), file=file)
            return out

    monkeypatch.setattr(_engines, "Fill", Logged)
    filled = Imputer().fit(mixed(300))(lazy(mixed(), range(100, 600, 100)))
    for _ in range(2):
        engine.to_arrow(filled)
    calls = [tuple(line.split()) for line in log.read_text().splitlines()]
    assert len(calls) > len(set(calls)) == len({process for process, _, _ in calls})
    assert {threads for _, _, threads in calls} == {"1"}


def test_a_fill_survives_a_killed_worker(engine, lazy, fitted, monkeypatch, tmp_path):
    if engine.name == "polars":
        pytest.skip("Polars has no worker but this process")
    fuse = tmp_path / "fuse"
    fuse.touch()

    class Fatal(tasks.Fill):
        def run(self, frame, *rest, **keywords):
            if len(frame) and 300 in frame["id"].to_list() and fuse.exists():
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().run(frame, *rest, **keywords)

    monkeypatch.setattr(_engines, "Fill", Fatal)
    found = in_memory(engine, fitted(lazy(mixed())))
    assert not fuse.exists()
    assert_same(found, fitted(mixed()))


def test_the_manuals_lines_run(engine, tmp_path):
    page = (Path(__file__).parents[2] / "docs/engines.md").read_text("utf-8")
    code = re.search(rf"^## {engine.name.title()}$.*?^```py\n(.*?)^```", page, re.M | re.S)[1]
    for name in "data", "filled":  # a worker has a working folder of its own
        code = code.replace(f'"{name}', f'"{tmp_path}/{name}')
    (tmp_path / "data").mkdir()
    mixed().drop("day").write_parquet(tmp_path / "data/0.parquet")
    exec(code, {"torchimpute": torchimpute})
    written = pl.concat(map(pl.read_parquet, tmp_path.glob("filled*/*.parquet")))
    assert len(written) == 600
    assert not written.null_count().sum_horizontal().item()


def test_sparks_batches_are_joined_without_cutting_a_unit(monkeypatch):
    spark = pytest.importorskip("torchimpute._engines.spark", exc_type=ModuleNotFoundError)
    monkeypatch.setattr(spark, "BATCH_CELLS", 10)
    units = np.repeat(np.arange(8), [1, 3, 30, 2, 9, 1, 4, 10])
    table = pl.DataFrame({tasks.UNIT: units}).to_arrow()
    for size in 1, 4, 7, 100:
        parts = [part[0].to_pylist() for part in spark._joined(table.to_batches(size), True)]
        assert np.concatenate(parts).tolist() == units.tolist()
        assert sum(len(set(part)) for part in parts) == 8
        assert len(parts) > 1 or size == 100
    assert list(map(len, spark._joined(table.to_batches(7), False))) == [14, 14, 14, 14, 4]
