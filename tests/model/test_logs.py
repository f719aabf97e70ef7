"""Logs as people keep them: networks of stations, calendars, heaps, odd keys and causal calls."""

import numpy as np
import pandas as pd
import pytest
import torch
from generators import sensors, with_gaps, with_outages
from scipy.signal import lfilter
from torch.utils._python_dispatch import TorchDispatchMode

from torchimpute import Imputer, impute
from torchimpute._core.batch import Clock, Keys
from torchimpute._core.encodings.angles import Angle
from torchimpute._core.networks import LARGEST_NETWORK, Networks
from torchimpute._core.readings import Readings
from torchimpute._core.timeline import Timeline
from torchimpute.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*Nothing clearly beats")


def rmse(filled, truth, gaps):
    return np.sqrt(np.mean((np.asarray(filled, float) - truth)[gaps] ** 2))


def outages(rng, rows, count, longest):
    gaps = np.zeros(rows, bool)
    for start in rng.integers(30, rows - longest - 30, count):
        gaps[start : start + rng.integers(2, longest)] = True
    return gaps


def log_of(values, gaps, step="h"):
    stamps = pd.date_range("2024-01-01", periods=len(values), freq=step)
    return pd.DataFrame({"at": stamps, "y": np.where(gaps, np.nan, values)})


def drift(rng, *shape, memory=0.97):
    return lfilter([1], [1, -memory], rng.normal(size=shape), axis=0)


@pytest.mark.parametrize("causal", [False, True])
def test_readings_match_a_search_for_each_cell(causal):
    rng = np.random.default_rng(0)
    unit, stamp = np.arange(60) // 20, rng.integers(1, 4, 60).cumsum()
    keys = Keys(torch.tensor(unit), torch.ones(60) > 0, torch.tensor(stamp * 1.0), Clock("numbers"))
    y, seen = rng.normal(size=60), rng.random(60) < 0.4
    around = Readings.of(torch.tensor(seen)[None], Timeline.of(keys, 1.0), 9, causal)
    for width in 1, 6:
        expected = np.zeros(60)
        for i in range(60):
            means, weights = [], []
            for sign in (-1,) if causal else (-1, 1):
                away = np.where(seen & (unit == unit[i]), sign * (stamp - stamp[i]), 0)
                if (nearest := away[away > 0].min(initial=99)) <= 9:
                    means.append(y[(away >= nearest) & (away < nearest + width)].mean())
                    weights.append(1 / nearest)
            expected[i] = np.average(means, weights=weights) if means else 0
        np.testing.assert_allclose(around.mean(torch.tensor(y)[None], width)[0], expected)


def test_a_layer_for_sequences_solves_no_system_along_time_and_beats_the_last_value():
    truth = torch.tensor(sensors(48, 6, 80))
    x = torch.tensor(with_gaps(truth.numpy(), 0.6))
    layer, calls = Imputer(time=True, causal=True, keep_rows=False).fit(x[16:]), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            calls.append(function)
            return function(*arguments, **options or {})

    with Counting():
        filled = layer(x[:16])
    assert len(calls) < 2000  # the autoregression takes several times as many
    last = np.stack([pd.DataFrame(own).ffill().to_numpy() for own in x[:16].numpy()])
    gaps = x[:16].isnan().numpy() & ~np.isnan(last)
    assert rmse(filled, truth[:16].numpy(), gaps) < 0.9 * rmse(last, truth[:16].numpy(), gaps)


def long_form(wide):
    stamps = pd.date_range("2024-01-01", periods=len(wide), freq="h")
    table = pd.DataFrame(wide, index=stamps.rename("at")).rename_axis(columns="station")
    return table.stack().rename("y").reindex(
        pd.MultiIndex.from_product([table.index, table.columns])
    ).reset_index()  # fmt: skip


@pytest.fixture(scope="module")
def stations():
    """Eight that share the weather, with outages; a model of the first 400 hours."""
    rng = np.random.default_rng(0)
    truth = drift(rng, 600, 1) + 0.15 * drift(rng, 600, 8, memory=0.8) + rng.normal(0, 2, 8)
    gaps = np.stack([outages(rng, 600, 3, 40) for _ in range(8)], 1)
    gaps[400:, 0] = True  # this one fails for good
    x = np.where(gaps, np.nan, truth)
    return truth, x, Imputer(time="at", group="station").fit(long_form(x)[: 8 * 400])


def test_later_rows_in_long_form_are_filled_as_well_as_in_wide_form(stations):
    truth, x, imputer = stations
    wide = Imputer(time=True).fit(x[:400])(x[400:])
    later, gaps = long_form(x)[8 * 400 :], np.isnan(x[400:])
    found = imputer.explain(later)
    filled, std = (own["y"].to_numpy().reshape(-1, 8) for own in (found.values, found.std))
    assert rmse(filled, truth[400:], gaps) < min(1.1 * rmse(wide, truth[400:], gaps), 0.5)
    assert 0.8 < (abs(filled - truth[400:]) < 1.645 * std)[gaps].mean() < 0.99


def test_a_network_serves_any_order_one_station_a_new_one_and_a_saved_model(stations, tmp_path):
    truth, x, imputer = stations
    table = long_form(x)
    filled = imputer(table)
    imputer.save(tmp_path / "model.pt")
    again = Imputer.load(tmp_path / "model.pt")(table.sample(frac=1, random_state=0))
    pd.testing.assert_frame_equal(again.sort_index(), filled)
    own, gaps = table[table.station == 3], np.isnan(x[:, 3])
    lines = rmse(own.y.interpolate(), truth[:, 3], gaps)
    for alone in own, own.assign(station=99):
        assert rmse(imputer(alone).y, truth[:, 3], gaps) < 1.3 * lines


def test_windows_keep_a_network_together(stations, tmp_path):
    _, x, imputer = stations
    table = long_form(x).sort_values(["station", "at"])
    imputer.save(tmp_path / "model.pt")
    small = Imputer.load(tmp_path / "model.pt", memory_limit=2**20)
    pd.testing.assert_frame_equal(small(table), imputer(table))


def test_many_units_are_divided_among_those_that_move_together():
    rng = np.random.default_rng(0)
    region = rng.integers(12, size=240)
    x = drift(rng, 200, 12)[:, region] + 0.3 * rng.normal(size=(200, 240))
    unit, stamp = torch.arange(240).repeat(200), torch.arange(200.0).repeat_interleave(240)
    keys = Keys(unit, unit >= 0, stamp.double(), Clock("numbers"))
    network = Networks.fit(torch.tensor(x).view(-1, 1), keys, False).network[:-1].numpy()
    peers = ((network[:, None] == network) & (region[:, None] == region)).sum(1) - 1
    assert np.bincount(network).max() <= LARGEST_NETWORK and np.quantile(peers, 0.1) >= 5
    assert Networks.fit(torch.tensor(drift(rng, 200, 240)).view(-1, 1), keys, False) is None


@pytest.mark.parametrize(("seed", "causal"), [(0, False), (1, False), (2, True)])
def test_what_is_always_zero_at_that_hour_is_zero(seed, causal):
    rng, hour = np.random.default_rng(seed), np.arange(24 * 50) % 24
    sky = np.repeat(rng.uniform(0.2, 1, 50), 24) * rng.uniform(0.8, 1, len(hour))
    watts = (np.clip(np.sin((hour - 6) / 12 * np.pi), 0, None) * sky * 800).round(1)
    gaps = outages(rng, len(hour), 10, 36)
    imputer = Imputer(time="at", causal=causal).fit(log := log_of(watts, gaps))
    found, night = imputer.explain(log), gaps & (watts == 0) & (np.arange(len(hour)) > 200)
    assert (found.values.y[night] == 0).all() and (found.values.y[gaps & (hour == 12)] > 100).all()
    assert all((draw.y[night] == 0).all() for draw in imputer.sample(log, 3))
    assert found.std.y[night].mean() < 0.2 * found.std.y[gaps & (hour == 12)].mean()


@pytest.mark.parametrize("seed", range(2))
def test_a_counter_restarts_where_it_always_does(seed):
    rng, rows = np.random.default_rng(seed), np.arange(48 * 20)
    today = pd.Series(rng.gamma(2, 0.12, len(rows))).groupby((rows + 7) // 48).cumsum().to_numpy()
    filled = impute(log_of(today, rng.random(len(rows)) < 0.3, "30min"), time="at")
    assert abs(filled.y - today).max() < 1.5  # of about 11.5 a day


@pytest.mark.parametrize("days", [5, 7])
def test_office_hours_keep_their_daily_cycle(days):
    rng, stamps = np.random.default_rng(0), pd.date_range("2020-01-06", periods=24 * 100, freq="h")
    stamps = stamps[(stamps.day_of_week < days) & (stamps.hour >= 8) & (stamps.hour < 18)]
    load = 800 + 200 * np.sin(stamps.hour.values) + rng.normal(0, 10, len(stamps))
    gaps = outages(rng, len(load), 8, 25)
    filled = impute(pd.Series(np.where(gaps, np.nan, load), stamps).to_frame("y"), time=True)
    assert rmse(filled.y, load, gaps) < 15


def test_a_lost_season_follows_the_year():
    rng, day = np.random.default_rng(0), np.arange(4 * 365)
    degrees = 10 - 12 * np.cos(2 * np.pi * day / 365.25) + drift(rng, len(day), memory=0.6)
    gaps = (day > 820) & (day < 1000)
    assert rmse(impute(log_of(degrees, gaps, "D"), time="at").y, degrees, gaps) < 2


@pytest.fixture(scope="module")
def rain():
    rng, wet = np.random.default_rng(2), np.zeros(24 * 150, bool)
    for i in range(1, len(wet)):
        wet[i] = rng.random() < (0.8 if wet[i - 1] else 0.015)
    return np.where(wet, rng.gamma(0.8, 2.5, len(wet)) + 0.1, 0).round(1)


def test_an_hour_that_is_probably_dry_snaps_to_zero(rain):
    gaps = outages(np.random.default_rng(0), len(rain), 100, 8)
    wet = impute(log_of(rain, gaps), time="at", snap=True).y[gaps] > 0
    assert wet.mean() < 1.2 * (rain[gaps] > 0).mean() and (wet == (rain[gaps] > 0)).mean() > 0.93


def test_a_lost_day_gets_no_record_rain(rain):
    values, gaps = rain.copy(), np.arange(len(rain)) // 24 == 100
    values[2397:2400], values[2424] = [4, 9, 12.5], 1
    total = impute(log_of(values, gaps), time="at").y[gaps].sum()
    assert 0 < total < rain.reshape(-1, 24).sum(1).max()


def test_zeros_on_both_sides_give_zero():
    rng, day = np.random.default_rng(4), np.arange(1200)
    volume = np.where(day < 500, 0, rng.lognormal(12, 0.4, len(day))).round()
    filled = impute(log_of(volume, day % 45 == 40, "B"), time="at").y
    assert (filled[:480] == 0).all() and (filled[535::45] > 5e4).all()


@pytest.fixture(scope="module")
def indexed():
    months = pd.date_range("2020", periods=36, freq="MS")
    index = pd.MultiIndex.from_product([list("abcdef"), months], names=["item", "month"])
    sales = np.repeat([10, 1000, 50, 30, 400, 90], 36) * np.random.default_rng(6).normal(
        1, 0.02, 216
    )
    return pd.DataFrame({"sales": np.where(np.arange(216) % 36 == 0, np.nan, sales)}, index), sales


@pytest.mark.parametrize("keys", [{"time": "month", "group": "item"}, {"time": True}], ids=str)
def test_levels_of_an_index_are_keys(indexed, keys, tmp_path):
    panel, sales = indexed
    Imputer(**keys).fit(panel).save(tmp_path / "model.pt")
    filled = Imputer.load(tmp_path / "model.pt")(panel)
    assert filled.index.equals(panel.index) and np.allclose(filled.sales, sales, rtol=0.2)


def test_levels_are_advised_and_may_be_columns_later(indexed):
    panel, _ = indexed
    with pytest.warns(UserWarning, match="pass time=True"):
        impute(panel)
    years = panel.set_axis(
        pd.MultiIndex.from_product([list("abcdef"), range(36)], names=["item", "year"])
    )
    with pytest.warns(UserWarning, match="pass time='year', group='item'"):
        impute(years)
    imputer = Imputer(time="year", group="item").fit(years)
    np.testing.assert_allclose(imputer(years.reset_index()).sales, imputer(years).sales)
    with pytest.raises(ValueError, match="lacks column 'year'"):
        imputer(panel)


@pytest.mark.parametrize("visits", [["start", "week 4", "week 12"], ["Nov", "Dec", "Jan"]])
def test_an_ordered_category_is_a_time(visits):
    rng, step = np.random.default_rng(10), np.tile([0, 1, 2], 60)
    score = np.repeat(rng.normal(50, 10, 60), 3) + step * np.repeat(rng.normal(0, 6, 60), 3)
    trial = pd.DataFrame({"who": np.arange(180) // 3, "visit": step, "score": score})
    trial.loc[rng.random(180) < 0.2, "score"] = np.nan
    expected = impute(trial, time="visit", group="who").score
    trial["visit"] = pd.Categorical.from_codes(step, visits, ordered=True)
    imputer = Imputer(time="visit", group="who").fit(trial)
    np.testing.assert_allclose(imputer(trial.astype({"visit": str})).score, expected)
    with pytest.raises(ValueError, match="'end' at row 0, which is none of the levels"):
        imputer(trial.assign(visit="end"))


@pytest.mark.parametrize("direction", [1, -1])
def test_rows_under_one_date_keep_their_order(direction):
    truth = sensors(480, 1)[0]
    gaps = np.isnan(with_outages(truth))[:, 0]
    log = log_of(truth[:, 0], gaps)
    dated = log.assign(at=log["at"].dt.floor("D"))[::direction]
    for filled in impute(dated, time="at"), Imputer(time="at").fit(dated)(dated):
        np.testing.assert_allclose(filled.y.sort_index(), impute(log, time="at").y, atol=0.01)


@pytest.mark.parametrize(
    ("change", "group", "words"),
    [
        (lambda t: t.assign(who=t.who.where(t.year == 0)), "who", "named only on its first row"),
        (lambda t: t.assign(who=t.who.where(t.year == 0, "")), "who", "only on its first row"),
        (lambda t: t.assign(who=np.arange(len(t))), "who", "the unit has no other row"),
        (lambda t: t.assign(year=t.year.where(t.who == "u0")), "who", "The time is blank in 220"),
        (lambda t: t.drop(columns="who"), None, "the time is that of other rows too"),
        (lambda t: t, None, "belong to units, pass group='who'"),
    ],
)
def test_keys_that_cannot_work_get_their_cause(change, group, words):
    table = pd.DataFrame({"y": with_gaps(sensors(20, 1, 12).reshape(-1, 1))[:, 0]})
    table = table.assign(who=[f"u{i // 20}" for i in range(240)], year=np.arange(240) % 20)
    with pytest.warns(UserWarning, match=words):
        impute(change(table), time="year", group=group)


def test_a_time_that_tells_nothing_is_not_advised(recwarn):
    rng = np.random.default_rng(0)
    size = rng.normal(size=300)
    impute(log_of(size, rng.random(300) < 0.2).assign(other=size + rng.normal(0, 0.1, 300)))
    assert not any("pass time" in str(warning.message) for warning in recwarn)


@pytest.mark.filterwarnings("ignore:.*before any reading")
@pytest.mark.parametrize("units", [1, 4])
def test_in_one_causal_call_no_fill_depends_on_a_later_row(units):
    truth = sensors(300 // units, 2, units).reshape(-1, 2)
    step = np.arange(300) % (300 // units)
    table = pd.DataFrame(with_gaps(truth), columns=["a", "b"]).assign(
        t=step, who=np.arange(300) // (300 // units)
    )
    table.loc[step < 20, "b"], early = np.nan, step < 200 // units
    keys = {"time": "t", "group": "who", "causal": True}
    with pytest.warns(UserWarning, match="column 'b' come before any reading"):
        filled, moved = impute(table, **keys), table.assign(a=table.a + 30 * ~early)
    pd.testing.assert_frame_equal(impute(table[early], **keys), filled[early])
    pd.testing.assert_frame_equal((after := impute(moved, **keys))[early], filled[early])
    assert (after.a - filled.a)[~early].median() == pytest.approx(30)
    assert filled.b[step < 20].isna().all() and filled.b[step > 24].notna().all()
    gaps, last = table.a.isna() & (step > 4), table.groupby("who").a.ffill()
    assert rmse(filled.a, truth[:, 0], gaps) < 1.05 * rmse(last, truth[:, 0], gaps)


@pytest.mark.parametrize("flags", [["--std"], ["--draws", "1", "--seed", "0"]])
def test_the_command_is_as_causal(flags, tmp_path):
    log, found = log_of(sensors(100, 1)[0, :, 0], np.arange(100) % 7 == 3), []
    for table in log, log.assign(y=log.y + 30 * (log.index >= 70)):
        table.to_csv(tmp_path / "in.csv", index=False)
        paths = str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv")
        assert main(["fill", *paths, "--time", "at", "--causal", *flags]) == 0
        found.append(pd.read_csv(tmp_path / "out.csv")[:70])
    assert found[0].y.notna().all()
    pd.testing.assert_frame_equal(*found)


def test_tied_readings_in_any_order_get_the_same_fills():
    log = pd.DataFrame(with_gaps(sensors(600)[0].round())).assign(at=range(600))
    log = log.rename(columns=str)
    shuffled = impute(log.sample(frac=1, random_state=0), time="at").sort_index()
    pd.testing.assert_frame_equal(shuffled, impute(log, time="at"), atol=1e-6, rtol=0)


def test_intervals_follow_each_units_own_scale():
    rng = np.random.default_rng(0)
    size = np.repeat(10 ** rng.uniform(0, 3, 90), 16)
    truth = size * (
        0.3 * drift(rng, 16, 90, memory=0.8).T.ravel() + rng.normal(0, 1, 90).repeat(16)
    )
    gaps = rng.random(len(size)) < 0.2
    table = pd.DataFrame({"y": np.where(gaps, np.nan, truth), "who": np.arange(1440) // 16})
    table["year"] = np.arange(1440) % 16
    found = Imputer(time="year", group="who").fit(table).explain(table)
    inside = abs(found.values.y - truth) < 1.645 * found.std.y
    for own in size < 10, (size > 10) & (size < 100), size > 100:
        assert 0.8 < inside[gaps & own].mean() < 0.98
        error = abs(found.values.y - truth) / size
        assert (found.std.y / size)[gaps & own].median() < 3 * error[gaps & own].median()


def test_intervals_stay_honest_when_later_rows_are_rougher():
    rng = np.random.default_rng(0)
    truth = drift(rng, 3000, 2, memory=0.9) * np.linspace(1, 5, 3000)[:, None]
    x = with_gaps(truth)
    found = Imputer(time=True).fit(x[:600]).explain(x[2000:])
    assert (
        0.85 < (abs(found.values - truth[2000:]) < 1.645 * found.std)[found.missing].mean() < 0.95
    )


@pytest.mark.parametrize(
    ("turn", "start", "points"), [(360, 0, 360), (360, 0, 16), (2 * np.pi, -np.pi, 10**6)]
)
def test_an_angle_is_filled_around_its_circle(turn, start, points, tmp_path):
    rng = np.random.default_rng(0)
    turns = (0.03 * drift(rng, 800, memory=0.95) * points).round() % points / points
    gaps, truth = rng.random(800) < 0.2, start + turn * turns
    log = log_of(truth, gaps).assign(kind=rng.choice(["a", "b"], 800))
    Imputer(time="at").fit(log).save(tmp_path / "model.pt")
    found = (imputer := Imputer.load(tmp_path / "model.pt")).explain(log)

    def errors(filled):
        assert filled.y.between(start, start + turn).all()
        return abs((((filled.y - truth) / turn + 0.5) % 1 - 0.5)[gaps])

    assert errors(found.values).mean() < 0.03  # a straight scale gives 0.08
    assert 0.8 < (errors(found.values) < 1.645 * found.std.y[gaps] / turn).mean() < 0.98
    assert errors(imputer.sample(log, 1)[0]).mean() < 0.05
    assert imputer.encode(log).numbers.shape == (800, 1)


@pytest.mark.parametrize("kind", ["switch", "showers", "noise", "ramp"])
def test_a_range_of_360_makes_no_angle(kind, rain):
    rng = np.random.default_rng(0)
    values = {
        "switch": (drift(rng, 900, memory=0.7) > 0) * rng.uniform(340, 359, 900),
        "showers": rain / rain.max() * 359,
        "noise": rng.uniform(0, 360, 900),
        "ramp": np.linspace(0, 360, 900),
    }[kind]
    steps = torch.arange(len(values))
    keys = Keys(0 * steps, steps < 0, steps.double(), Clock("numbers"))
    assert Angle.find(torch.tensor(values)[:, None], (), keys) == ()
