"""`time`, `group`, `max_gap` and `causal`, through the Python fronts."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from generators import sensors, with_gaps, with_outages
from torch.utils.data import DataLoader

from torchimpute import Imputer, evaluate, impute
from torchimpute.sklearn import LLSImputer

NAMES = list("abc")
HOURS = pd.date_range("2024-03-20", periods=480, freq="h")
TRUTH = sensors(480)[0]
X = with_outages(TRUTH)
LOG = pd.DataFrame(X, columns=NAMES).assign(when=HOURS)

pytestmark = pytest.mark.filterwarnings("ignore:.*Nothing clearly beats")


def rmse(filled, truth=TRUTH, x=X):
    return np.sqrt(np.mean((np.asarray(filled, float) - truth)[np.isnan(x)] ** 2))


def panel(units=30, steps=12):
    truth = sensors(steps, 3, units).reshape(-1, 3)
    names = np.repeat([f"unit {i}" for i in range(units)], steps)
    frame = pd.DataFrame(with_gaps(truth), columns=NAMES)
    return truth, frame.assign(who=names, year=np.tile(2000 + np.arange(steps), units))


@pytest.fixture(scope="module")
def imputer():
    return Imputer(time="when").fit(LOG)


def test_time_beats_interpolation_and_the_row_wise_fill(route):
    filled = impute(LOG, time="when", **route)
    assert filled["when"].equals(LOG["when"])
    rivals = LOG[NAMES].interpolate(limit_direction="both"), impute(X, **route)
    assert rmse(filled[NAMES]) < 0.85 * min(map(rmse, rivals))


def test_deviations_cover_and_grow_into_a_gap_and_draws_are_paths():
    truth = sensors(2400)[0]
    imputer = Imputer(time=True).fit(with_outages(truth))
    long = imputer.explain(with_outages(truth))
    assert 0.85 < (abs(long.values - truth) <= 1.645 * long.std)[long.missing].mean() < 0.95
    x = truth[:480].copy()
    x[100:116] = np.nan
    found = imputer.explain(x)
    assert found.std[107, 0] > 1.5 * found.std[100, 0] and not found.fallback.any()
    paths = np.array([draw[:, 0] - found.values[:, 0] for draw in imputer.sample(x, 60)])
    assert np.corrcoef(paths[:, 107], paths[:, 108])[0, 1] > 0.6
    assert paths[:, 107].std() == pytest.approx(found.std[107, 0], rel=0.3)


STAMPS = {
    "zone": lambda: HOURS.tz_localize("UTC").tz_convert("Europe/Paris"),  # over a change of clocks
    "iso": lambda: HOURS.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "day first": lambda: HOURS.strftime("%d/%m/%Y %H:%M"),
    "month first": lambda: HOURS.strftime("%m/%d/%Y %I:%M %p"),
    "objects": lambda: pd.Series(HOURS.to_pydatetime(), dtype=object),
    "periods": lambda: HOURS.to_period("h"),
}


@pytest.mark.parametrize("kind", STAMPS)
def test_any_spelling_of_the_time_in_any_order(imputer, kind):
    order = np.random.default_rng(0).permutation(len(LOG))
    x = LOG.assign(when=STAMPS[kind]()).iloc[order]
    expected = imputer(LOG).iloc[order].assign(when=x["when"])
    if kind in ("zone", "iso"):  # only a model that was fitted with a zone takes them
        imputer = Imputer(time="when").fit(LOG.assign(when=HOURS.tz_localize("UTC")))
    pd.testing.assert_frame_equal(imputer(x), expected)


@pytest.mark.parametrize("kind", [int, float, str])
def test_compact_dates_are_dates(kind):
    days = LOG.assign(when=pd.date_range("2023-12-20", periods=len(LOG)))
    compact = days.assign(when=days["when"].dt.strftime("%Y%m%d").astype(kind))
    imputer = Imputer(time="when", max_gap="20d").fit(compact)
    expected = impute(days, time="when", max_gap="20d")[NAMES]
    np.testing.assert_allclose(imputer(compact)[NAMES], expected, atol=1e-6)
    np.testing.assert_allclose(imputer(days)[NAMES], expected, atol=1e-6)
    compact.loc[7, "when"] = kind(20240231)
    with pytest.raises(ValueError, match="20240231 at row 7, which is no date"):
        imputer(compact)


def test_counts_stay_numbers_where_some_look_like_dates():
    counts = LOG.assign(when=20240000 + np.arange(len(LOG)))
    assert Imputer(time="when").fit(counts)(counts[101:125]).notna().all(axis=None)


def test_any_kind_of_table_and_front(imputer, tmp_path):
    pl = pytest.importorskip("polars")
    expected = imputer(LOG)[NAMES].to_numpy()
    two = LOG.assign(when=HOURS.strftime("%d/%m/%Y"), hour=HOURS.strftime("%H.%M.%S"))
    imputer.save(tmp_path / "imputer.pt")
    for filled in (
        impute(LOG.set_index("when"), time=True),
        impute(two.sample(frac=1, random_state=0), time=["when", "hour"]).sort_index(),
        imputer(pl.from_pandas(LOG)).to_pandas(),
        imputer(pa.table(LOG)).to_pandas(),
        LLSImputer(time="when").fit_transform(LOG),
        Imputer.load(tmp_path / "imputer.pt")(LOG),
        pickle.loads(pickle.dumps(imputer))(LOG),
    ):
        np.testing.assert_allclose(filled[NAMES], expected, atol=1e-6)


def test_an_arrays_keys_come_back_unchanged_even_when_absent():
    x = np.column_stack([np.arange(480.0), X, np.zeros(480)])
    x[5, 0], x[9, 4] = np.nan, np.nan
    found = Imputer(time=0, group=-1, missing_values=0).fit(x).explain(x)
    np.testing.assert_array_equal(found.values[:, [0, 4]], x[:, [0, 4]])
    assert not found.missing[:, [0, 4]].any() and rmse(found.values[:, 1:4]) < rmse(impute(X))


def test_a_single_column_with_uneven_repeated_and_absent_stamps():
    whole, hours = sensors(2400)[0], pd.date_range("2024-03-20", periods=2400, freq="h")
    rows = np.sort(np.random.default_rng(0).integers(2400, size=2420))
    x = pd.DataFrame({"a": with_outages(whole)[rows, 0], "when": hours[rows]})
    x.loc[::50, "when"] = pd.NaT
    filled, dated = impute(x, time="when")["a"], x.dropna(subset="when")
    truth, holed = whole[rows[dated.index], 0], dated["a"].to_numpy()
    lines = dated.set_index("when")["a"].interpolate("time").bfill()
    assert filled.notna().all()
    assert rmse(filled[dated.index], truth, holed) < 0.7 * rmse(lines, truth, holed)


def test_group_alone_and_with_time():
    truth, x = panel()
    errors = [
        rmse(impute(x[[*NAMES, *keys.values()]], **keys)[NAMES], truth, x[NAMES].to_numpy())
        for keys in ({}, {"group": "who"}, {"group": "who", "time": "year"})
    ]
    assert errors[2] < errors[1] < 0.8 * errors[0]


def test_a_unit_depends_on_no_other_and_need_not_be_known():
    _, x = panel()
    imputer = Imputer(time="year", group="who").fit(x[24:])
    x.loc[12:23, "a"] = np.nan
    together = imputer(x)
    for rows in (slice(0, 12), slice(12, 24), slice(36, 48)):
        pd.testing.assert_frame_equal(imputer(x[rows]), together[rows])
    assert together.notna().all().all() and len(imputer(x[:0])) == 0


def test_what_is_constant_in_a_unit_is_copied():
    _, x = panel(60, 4)
    sex = np.repeat(np.random.default_rng(0).choice(["f", "m"], 60), 4)
    height = np.repeat(np.random.default_rng(1).normal(170, 9, 60), 4)
    visit = np.arange(240) % 4 == np.repeat(np.arange(60) % 4, 4)
    x = x.assign(sex=pd.Series(sex).mask(visit), height=pd.Series(height).mask(visit))
    imputer = Imputer(group="who").fit(x.drop(columns="year"))
    for filled in (imputer(x), *imputer.sample(x, 2)):
        assert (filled["sex"] == sex).all() and (filled["height"] == height).all()


def test_causal_fills_ignore_later_steps_and_beat_the_last_value():
    imputer = Imputer(time="when", causal=True).fit(LOG)
    changed = LOG.copy()
    changed.loc[300:, NAMES] = 40 - changed.loc[300:, NAMES].shift(3)
    filled = imputer(LOG)
    pd.testing.assert_frame_equal(imputer(changed)[:300], filled[:300], atol=1e-10, rtol=0)
    assert rmse(filled[NAMES]) < min(rmse(LOG[NAMES].ffill().bfill()), rmse(impute(X)))


@pytest.mark.parametrize("limit", [3, "3h", "180 minutes", datetime.timedelta(hours=3)], ids=str)
def test_longer_runs_stay_unfilled(limit):
    x = pd.DataFrame(TRUTH[:200], columns=NAMES).assign(when=HOURS[:200])
    x.loc[10:12, "a"] = x.loc[20:23, "a"] = x.loc[30:30, "b"] = np.nan
    imputer = Imputer(time="when", max_gap=limit).fit(x)
    found = imputer.explain(x)
    assert np.flatnonzero(found.values.isna().any(axis=1)).tolist() == [20, 21, 22, 23]
    assert found.missing.sum().sum() == 4 and imputer.sample(x, 1)[0].isna().sum().sum() == 4


def test_batches_of_series_in_a_network():
    truth = torch.tensor(sensors(48, 3, 40))
    x = torch.tensor(with_gaps(truth.numpy()))
    layer = Imputer(time=True).fit(DataLoader(x[8:], batch_size=8))
    batch = x[:8].clone().requires_grad_()
    filled = layer(batch)
    assert (filled - truth[:8]).norm() < 0.6 * (impute(x[:8], x[8:]) - truth[:8]).norm()
    torch.testing.assert_close(layer(x[3]), filled[3])
    (gradient,) = torch.autograd.grad(filled.square().sum(), batch)
    nudge = 1e-6 * torch.randn(batch.shape, generator=torch.Generator().manual_seed(0)).double()
    change = (layer(x[:8] + nudge).square() - layer(x[:8] - nudge).square()).sum() / 2
    assert float((gradient * nudge).sum()) == pytest.approx(float(change), rel=1e-3)

    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(layer, (x[:4],), dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(batch), filled)
    torch.testing.assert_close(
        torch.autograd.grad(exported(batch).square().sum(), batch)[0], gradient
    )


def test_units_and_offsets_change_only_their_column():
    moved = impute(X * [1000, 1, 1] + [5, 0, 0], time=True)
    np.testing.assert_allclose((moved - [5, 0, 0]) / [1000, 1, 1], impute(X, time=True), rtol=1e-6)


def test_a_long_stream_is_sampled_in_stretches():
    truth = sensors(6000)[0]
    x = with_outages(truth)
    imputer = Imputer(time=True, max_reference=2000).fit(np.split(x, 12))
    assert rmse(imputer(x), truth, x) < rmse(pd.DataFrame(x).interpolate().bfill(), truth, x)


def test_evaluate_hides_runs_and_shows_interpolation():
    report = evaluate(LOG, time="when")
    errors = {record["method"]: record["rmse"] for record in report.overall}
    assert errors["torchimpute"] < errors["interpolation"] and "interpolation" in str(report)
    hidden = report._hidden.numpy()
    assert hidden.sum() > 4 * (hidden[1:] & ~hidden[:-1]).sum()
    assert report.plot().axes


def test_a_plain_time_or_unit_is_pointed_out_but_not_used():
    _, x = panel()
    with pytest.warns(UserWarning, match="pass time='year', group='station' for") as caught:
        impute(x.rename(columns={"who": "station"}))
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="pass time=True"):
        assert (impute(LOG.set_index("when")).to_numpy() == impute(X)).all()


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({}, {"time": "date"}, "time names column 'date'"),
        ({}, {"group": 9}, "group names column 9"),
        ({"when": ["2024-01-01"] * 7 + ["noon"] * 473}, {"time": "when"}, "'noon' at row 7"),
        ({"when": ["01/02/2024", "03/04/2024"] * 240}, {"time": "when"}, "day or the month first"),
        ({"when": range(480)}, {"time": "when", "max_gap": "6h"}, "time is not dates"),
        ({}, {"time": "when", "max_gap": "6m"}, "a duration such as"),
        ({}, {"causal": True}, "it needs time"),
        ({}, {"max_gap": 3}, "it needs time"),
    ],
)
def test_mistakes_name_their_cause(change, options, words):
    with pytest.raises(ValueError, match=words):
        impute(LOG.assign(**change), **options)


def test_later_rows_must_give_the_time_as_the_first_did(imputer):
    with pytest.raises(ValueError, match="time of x is numbers"):
        imputer(LOG.assign(when=range(480)))
    with pytest.raises(ValueError, match="lacks column 'when'"):
        imputer(LOG[NAMES])
    with pytest.raises(TypeError, match="pass a data frame"):
        imputer(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
def test_awkward_tables_keep_the_promises(seed):
    rng = np.random.default_rng(seed)
    rows, width = rng.choice([1, 2, 5, 40]), rng.choice([1, 2, 4])
    x = with_gaps(
        rng.normal(size=(rows, width)).round(rng.choice([0, 3])), rng.choice([0, 0.3, 0.95]), rng
    )
    keys = with_gaps(rng.integers(rng.choice([1, 3, 99]), size=(rows, 2)) * 1.0, 0.1, rng)
    table = np.hstack([keys, x])
    options = [{"time": 0}, {"group": 1}, {"time": 0, "group": 1, "causal": True}][seed % 3]
    table[:, :2] = np.where(np.isin([0, 1], list(options.values())[:2]), keys, 1.0)
    imputer = Imputer(
        **options, categorical=[2] * (seed % 4 == 0), method=rng.choice(["auto", "knn"])
    )
    for filled in (imputer.fit(table)(table), *imputer.sample(table, 1)):
        assert np.isfinite(filled[:, 2:]).all()
        assert (filled == table)[~np.isnan(table)].all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("time", ["year", None])
def test_draws_of_a_skewed_column_neither_cross_zero_nor_pile_up_on_it(time, sign):
    rng = np.random.default_rng(0)
    size = np.exp(np.repeat(2 * rng.normal(size=60), 10) + 0.3 * rng.normal(size=600))
    frame = pd.DataFrame({"size": sign * size, "other": rng.normal(size=600)})
    frame = frame.assign(who=np.arange(600) // 10, year=np.arange(600) % 10)
    frame.loc[gaps := rng.random(600) < 0.2, "size"] = np.nan
    imputer = Imputer(time=time, group="who").fit(frame)
    drawn = sign * np.array([draw["size"][gaps] for draw in imputer.sample(frame, 40)])
    assert drawn.min() > 0 and np.unique(drawn, return_counts=True)[1].max() < drawn.size / 100
    assert drawn.mean() == pytest.approx(sign * imputer(frame)["size"][gaps].mean(), rel=0.15)


@pytest.mark.parametrize("most", [2400, 6000])
def test_the_cycle_is_found_in_a_sample_of_stretches(most):
    rng, hours = np.random.default_rng(most), np.arange(12_000)
    truth = 3 * np.sin(hours * np.pi / 12) + rng.normal(0, 0.1, len(hours)).cumsum()
    log = pd.DataFrame({"at": pd.date_range("2024", periods=len(hours), freq="h"), "y": truth})
    log.loc[hours % 203 < 12, "y"] = np.nan
    error = (impute(log, time="at", max_reference=most).y - truth)[log.y.isna()]
    assert (error**2).mean() ** 0.5 < 0.3  # a straight line is off by 1.5
