"""A column that is read in one season only, while the others go on and leave their range."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from torchimpute import Imputer, impute

DAYS = np.arange(366)
SUMMER = (DAYS > 105) & (DAYS < 322)

pytestmark = pytest.mark.filterwarnings("ignore:.*Nothing clearly beats")


def weather(rng):
    air = 7 - 16 * np.cos((DAYS - 15) / 366 * 2 * np.pi) + rng.normal(0, 4, 366)
    table = pd.DataFrame({"date": pd.date_range("2016", periods=366), "air": air.round(1)})
    return table.assign(cooling=(table["air"] - 18).clip(0), wind=rng.gamma(4, 1, 366))


def rmse(filled, truth):
    return np.sqrt(np.mean((filled - truth)[SUMMER] ** 2))


@pytest.mark.parametrize("seed", range(6))
def test_a_store_that_the_season_empties_stays_empty(seed):
    table, depth = weather(rng := np.random.default_rng(seed)), [60.0]
    for air in table["air"][1:]:
        depth.append(max(0, depth[-1] + (rng.gamma(0.3, 4) if air < 0 else -1.2 * air)))
    filled = impute(table.assign(snow=np.where(SUMMER, np.nan, np.round(depth))), time="date")
    assert filled["snow"][table["date"].dt.month.isin([6, 7, 8, 9])].max() <= 12


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("count", [1, 5])
def test_columns_follow_what_drives_them_past_all_their_readings(causal, count):
    shares = []
    for rng in map(np.random.default_rng, range(4)):
        table, noise = weather(rng), rng.normal(0, 0.2, (366, count))
        water = pd.DataFrame(lfilter([0.1], [1, -0.9], table["air"] + 9)[:, None] + noise)
        table = table.join(water[~SUMMER].add_prefix("water"))
        filled = Imputer(time="date", causal=causal).fit(table)(table)["water0"]
        best_in_range = water[0].clip(upper=table["water0"].max())
        shares.append(rmse(filled, water[0]) / rmse(best_in_range, water[0]))
    assert np.mean(shares) < 0.6


def test_they_stop_at_an_end_that_their_readings_pile_up_on():
    table = weather(rng := np.random.default_rng(0))
    valve = (50 + 5 * (table["air"] + 5) + rng.normal(0, 1, 366)).clip(upper=100)
    filled = impute(table.assign(valve=valve.mask(SUMMER)), time="date")["valve"]
    assert filled.max() < 100.01 and rmse(filled, valve) < 5


def test_a_season_that_is_lost_every_year_is_still_filled_from_what_drives_it():
    rng, day = np.random.default_rng(0), np.arange(3 * 365)
    air, depth = 7 - 16 * np.cos((day - 15) / 365 * 2 * np.pi) + rng.normal(0, 4, len(day)), [60.0]
    for degrees in air[1:]:
        depth.append(max(0, depth[-1] + (rng.gamma(0.3, 4) if degrees < 0 else -1.2 * degrees)))
    snow = np.where(SUMMER[day % 365], np.nan, np.round(depth))
    table = pd.DataFrame({"air": air, "snow": snow}, pd.date_range("2017", periods=len(day)))
    assert impute(table, time=True)["snow"][table.index.month.isin([7, 8])].max() <= 12


def test_a_season_that_was_read_in_other_years_follows_them_beside_an_unrelated_column():
    rng, day = np.random.default_rng(0), np.arange(4 * 365)
    water, lost = 10 - 12 * np.cos(2 * np.pi * day / 365.25), (day > 820) & (day < 1000)
    read = np.where(lost, np.nan, water + rng.normal(size=len(day)))
    stamps = pd.date_range("2017", periods=len(day))
    table = pd.DataFrame({"water": read, "wind": rng.gamma(4, 1, len(day))}, stamps)
    assert np.abs(impute(table, time=True)["water"] - water)[lost].mean() < 2
