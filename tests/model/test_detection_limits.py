"""What a laboratory must be able to trust: stray cells, empty rows, and tests on one draw."""

import io
import pickle
import warnings
from decimal import Decimal
from pathlib import Path

import lab
import numpy as np
import pandas as pd
import pytest
import torch
from generators import proteins

from torchimpute import Imputer, impute
from torchimpute.sklearn import LLSImputer

pytestmark = pytest.mark.filterwarnings("ignore:.*(far from all|far outside|Left unfilled)")

RNG = np.random.default_rng(0)
METALS = np.exp(RNG.normal(size=(200, 1)) + RNG.normal(0, 0.4, (200, 3)))
READINGS = np.where(METALS < 0.3, np.nan, METALS)
LOST = np.isnan(READINGS)
WHOLE_ROWS = np.flatnonzero(~LOST.any(1))


@pytest.fixture(scope="module")
def metals():
    return Imputer(censored="below").fit(READINGS)


@pytest.mark.parametrize("value", [0, -0.01, -5, 1e-9, 0.03, 0.1, 0.2, 1e9])
def test_no_single_cell_moves_the_fills(metals, value):
    x = READINGS.copy()
    x[WHOLE_ROWS[0], 0] = value
    filled = impute(x, censored="below")
    assert abs(filled / metals(READINGS) - 1)[LOST].max() < 0.2
    assert filled[WHOLE_ROWS[0], 0] == value


@pytest.mark.parametrize("row", WHOLE_ROWS[5::30])
def test_wherever_it_lies(metals, row):
    x = READINGS.copy()
    x[row, 0] = 0
    assert abs(impute(x, censored="below") / metals(READINGS) - 1)[LOST].max() < 0.2


@pytest.mark.parametrize("value", [0, -0.01, 1e9])
def test_nor_does_it_above_a_limit(value):
    x = 1 / READINGS
    expected, x[WHOLE_ROWS[0], 0] = impute(x, censored="above"), value
    assert abs(impute(x, censored="above") / expected - 1)[LOST].max() < 0.2


def test_zeros_and_small_negative_readings_count_as_under_the_limit(metals):
    blanks = LOST & (np.arange(200) % 2 == 0)[:, None]
    x = np.where(blanks, np.resize([0, -0.02, 0, -0.005], LOST.shape), READINGS)
    for filled in impute(x, censored="below"), metals(x):
        np.testing.assert_allclose(filled, np.where(blanks, x, metals(READINGS)), rtol=0.1)


def test_signed_columns_and_ratings_keep_their_zeros():
    signed = np.log(READINGS)
    assert abs(impute(signed, censored="below") - np.log(METALS))[LOST].mean() < 0.35
    ratings = np.where(LOST, np.nan, np.log(METALS / 0.3).round())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (impute(ratings, censored="below")[LOST] == 0).mean() > 0.9


@pytest.mark.parametrize(("side", "sign"), [("below", 1), ("above", -1)])
def test_no_fill_runs_decades_past_the_readings(side, sign):
    x = READINGS.copy()
    x[::2] = np.nan  # to one Gaussian, half of the rows then lie very far out
    imputer = Imputer(censored=side).fit(x := x ** (4 * sign))
    logs = sign * np.log10([imputer(x), *imputer.sample(x, 3)])
    assert (logs >= np.nanmin(sign * np.log10(x), 0) - 2 - 1e-9).all()


@pytest.mark.parametrize("dtype", ["Int64", "decimal"])
@pytest.mark.parametrize(("side", "limit"), [("below", 4.6), ("below", 5), ("above", 12.4)])
def test_rounding_never_crosses_a_limit(shell, dtype, side, limit):
    sign, counts = 1 if side == "below" else -1, pd.DataFrame((8 * METALS**0.5).round())
    lost = (sign * (counts[0] - limit) < 0).to_numpy()
    table = counts.add_prefix("c").astype("Int64")
    table.loc[lost, "c0"] = None
    if dtype == "decimal":
        table["c0"] = [None if pd.isna(each) else Decimal(int(each)) for each in table["c0"]]
    draws = Imputer(censored={"c0": (side, limit)}).fit(table).sample(table, 10)
    table.to_parquet("in.parquet")
    shell("fill", "in.parquet", "-o", "out.csv", f"--censored=c0={side},{limit}", "--draws=5")
    values = pd.concat([*draws, pd.read_csv("out.csv")])["c0"].astype(float)[np.tile(lost, 15)]
    assert (sign * (values - limit) < 0).all() and (abs(values - limit) <= 1).any()


def test_small_counts_are_no_codes():
    counts = RNG.poisson(0.3 * RNG.lognormal(0, 1, 100) * RNG.lognormal(0, 0.5, (200, 1)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        impute(counts.astype(float), censored="below", missing_values=0)
    assert not [each for each in caught if "code" in str(each.message)]


@pytest.fixture(scope="module")
def peptides():
    """Two cell lines. Each lacks a quarter of the peptides, both lack 40%, and 30% drop out."""
    rng = np.random.default_rng(0)
    logs = rng.normal(21, 2, (1500, 1)) + rng.normal(0, 0.5, (1500, 2)).repeat(4, 1)
    logs += rng.normal(0, 0.3, logs.shape)
    absent = (rng.random((1500, 2)) < 0.25).repeat(4, 1) | (rng.random((1500, 1)) < 0.4)
    lost = absent | (rng.random(logs.shape) < 0.3) | (logs < 17)
    table = pd.DataFrame(np.where(lost, np.nan, 2**logs).round()).add_prefix("LFQ intensity ")
    with pytest.warns(UserWarning, match=f"{lost.all(1).sum()} rows with no reading"):
        return table, Imputer(censored="below").fit(table), absent


def test_peptide_fills_are_plausible_and_empty_rows_are_left(peptides):
    table, imputer, absent = peptides
    empty, lost, least = table.isna().all(axis=1), table.isna().to_numpy(), table.min().min()
    found = imputer.explain(table)
    for filled in imputer(table), found.values, *imputer.sample(table, 2):
        assert filled.isna().eq(empty, axis=0).all().all()
        assert (filled[~empty] > least / 100).all().all()
    assert found.std[empty].isna().all().all() and not found.missing[empty].any().any()
    logs, off = np.log2(found.values.to_numpy()), absent & ~empty.to_numpy()[:, None]
    assert np.median(logs[off]) < 17 and np.median(logs[lost & ~absent & found.missing]) > 20


def test_empty_rows_are_filled_where_a_model_is_fed(peptides):
    table, imputer, _ = peptides
    rows = table[:150]
    assert (imputer(rows.to_numpy()) > table.min().min() / 100).all()
    assert imputer.encode(rows).numbers.isfinite().all()
    assert LLSImputer(censored="below").fit_transform(rows).notna().all().all()
    assert pickle.loads(pickle.dumps(imputer))(rows).equals(imputer(rows))


def test_empty_rows_that_the_limit_explains(shell):
    table, empty = pd.DataFrame(READINGS, columns=list("abc")), LOST.all(1)
    assert (impute(table, censored="below")[empty] < 0.3).all().all()
    text = table.to_csv(index_label="id", index=True, na_rep="NA")
    out, summary = shell.fill(text, "--censored=below", "--exclude=id")
    assert (np.array(out.splitlines()) == text.splitlines())[1:].tolist() == [
        *(empty | ~LOST.any(1))
    ]
    assert f"{empty.sum()} rows with no reading" in summary and "max-gap" not in summary
    out, _ = shell.fill(text, "--censored=below", "--censored=a=below,0.3", "--exclude=id")
    assert pd.read_csv(io.StringIO(out)).notna().all().all()


def test_blank_rows_of_a_frame_are_left_and_counted():
    table = pd.DataFrame(np.where([True, False, True], READINGS, METALS))
    table.loc[[3, 9]] = np.nan
    with pytest.warns(UserWarning, match="2 rows with no reading"):
        filled = impute(table, censored="below")
    assert filled.index[filled.isna().any(axis=1)].tolist() == [3, 9]


def test_the_readme_s_command_is_safe_for_t_tests():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    assert " ".join(lab.README_FLAGS) in readme.replace("'", "")
    table = proteins(4)
    drawn = lab.by_command(table.readings, *lab.README_FLAGS, "--seed=0")
    false, switched, true, change, _ = lab.tested(drawn, table)
    assert false < 0.08 and switched > 0.8 and change < -3.5
    assert true > lab.tested(lab.down_shifted(table.readings, 0), table)[2]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_one_draw_is_an_ordinary_file(shell, suffix):
    table = pd.DataFrame(READINGS[~LOST.all(1)].round(3)).add_prefix("c").assign(draw="kept")
    kind = "excel" if suffix == "xlsx" else suffix
    getattr(table, f"to_{kind}")(f"in.{suffix}", index=False)

    def run(*flags):
        shell("fill", f"in.{suffix}", "-o", f"out.{suffix}", "--censored=below", *flags)
        return getattr(pd, f"read_{kind}")(f"out.{suffix}")

    drawn = run("--draws=1", "--seed=1")
    assert drawn.mask(table.isna()).equals(table) and drawn.notna().all().all()
    assert drawn.equals(run("--draws=1", "--seed=1"))
    assert not drawn.equals(run("--draws=1", "--seed=2")) and not drawn.equals(run())


def test_replicates_keep_the_promises():
    x = 2 ** proteins(3, 300).readings
    imputer, order = Imputer(censored="below").fit(x), RNG.permutation(300)
    assert any("replicates" in key for key in imputer.state_dict())
    units = np.array([1, 1e3, 1e-4, 1, 7, 1])
    for filled in (
        impute(x * units, censored="below", memory_limit=2**22) / units,
        impute(x[order], censored="below")[order.argsort()],
        1 / impute(1 / x, censored="above"),
        torch.export.export(imputer, (torch.tensor(x),)).module()(torch.tensor(x)),
    ):
        np.testing.assert_allclose(filled, imputer(x), rtol=1e-4)
    x[np.isfinite(x).all(1).argmax(), 0] = 0
    moved = abs(np.log(impute(x, censored="below")[np.isnan(x)] / imputer(x)[np.isnan(x)]))
    assert np.quantile(moved, 0.95) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_assays_with_slopes_of_their_own_are_not_taken_for_replicates(seed):
    rng = np.random.default_rng(seed)
    logs = rng.normal(size=(500, 2)) @ rng.uniform(0.3, 1, (2, 12)) + rng.normal(0, 0.4, (500, 12))
    lost = (logs < np.quantile(logs, 0.3, 0)) & (np.arange(12) % 2 == 0)
    filled = impute(np.where(lost, np.nan, np.exp(logs)), censored="below")
    assert np.sqrt(np.mean((np.log(filled) - logs)[lost] ** 2)) < 0.39
