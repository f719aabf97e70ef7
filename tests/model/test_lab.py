"""Values over decades, detection limits and wide tables, through the fronts."""

import io
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generators import intensities, numbers, with_gaps

from torchimpute import Imputer, evaluate, impute
from torchimpute.sklearn import LLSImputer

TRUTH = intensities(300, 6) / 2**20
LIMITS = np.quantile(TRUTH, [0.1, 0.2, 0.3, 0, 0, 0], 0).diagonal().round(3) * [1, 1, 1, 0, 0, 0]
X = np.where(TRUTH < LIMITS, np.nan, TRUTH)
LOST = np.isnan(X)

pytestmark = pytest.mark.filterwarnings("ignore:.*(Nothing clearly|No value is known)")


def rmse(filled, truth, x):
    return np.sqrt(np.mean((filled - truth)[np.isnan(x)] ** 2))


def log_error(filled, truth=TRUTH, x=X):
    return rmse(np.log2(filled), np.log2(truth), x)


@pytest.fixture(scope="module")
def imputer():
    return Imputer(censored="below").fit(X)


def test_nobody_has_to_take_logs(route):
    truth = intensities(600, 8)
    x = with_gaps(truth)
    imputer = Imputer(**route).fit(x)
    found = imputer.explain(x)
    assert log_error(found.values, truth, x) < 1.06 * log_error(2 ** impute(np.log2(x)), truth, x)
    assert 0.85 < np.mean((abs(found.values - truth) <= 1.645 * found.std)[found.missing]) < 0.95
    np.testing.assert_allclose(imputer(x), found.values)
    draws = imputer.sample(x, 3)
    assert (draws > 0).all() and log_error(draws[0], truth, x) < 0.8
    moved = impute(x / 1000 - 5e4, **route)
    np.testing.assert_allclose((moved + 5e4) * 1000, found.values, rtol=1e-4)


def test_a_log_scale_has_gradients():
    truth = intensities(200, 4) / 2**20
    layer, x = Imputer().fit(truth), torch.tensor(truth[:3] * 1.01, requires_grad=True)
    assert "stages.stage.encoding.log.shift" in layer.state_dict()
    assert torch.autograd.gradcheck(lambda x: layer(x, ~torch.eye(3, 4, dtype=torch.bool)), x)


def test_censored_fills_beat_the_usual_rules_and_their_intervals_hold(imputer):
    found = imputer.explain(X)
    with pytest.warns(UserWarning, match="pass censored='below'"):
        untold = impute(X)
    half = np.where(LOST, np.nanmin(X, 0) / 2, X)
    assert log_error(found.values) < 0.5 * min(log_error(half), log_error(untold))
    assert 0.82 < np.mean((abs(found.values - TRUTH) <= 1.645 * found.std)[LOST]) < 0.97
    assert (found.values > 0).all() and (found.values < np.nanmin(X, 0))[LOST].mean() > 0.95


def test_random_gaps_draw_no_hint():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        impute(with_gaps(TRUTH))
    assert not any("censored" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("side", "sign"), [("below", 1), ("above", -1)])
def test_a_given_limit_is_never_crossed_and_other_columns_are_filled_too(side, sign):
    truth = numbers(300, share=0)
    x = with_gaps(truth, 0.1)
    x[:, 0] = np.where(sign * (truth[:, 0] - 50) < 0, np.nan, truth[:, 0])
    imputer = Imputer(censored={0: (side, 50)}).fit(x)
    for filled in (imputer(x), *imputer.sample(x, 3)):
        assert np.isfinite(filled).all() and (sign * (filled - 50) <= 0)[np.isnan(x[:, 0]), 0].all()
    assert rmse(imputer(x), truth, x) < 0.5 * rmse(np.nanmean(x, 0), truth, x)


def test_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    truth = np.exp(
        rng.normal(size=(150, 2)) @ rng.uniform(0.3, 1, (2, 12)) + 1e-3 * rng.normal(size=(150, 12))
    )
    x = np.where((truth < np.quantile(truth, 0.3, 0)) & (np.arange(12) % 2 == 0), np.nan, truth)
    assert log_error(impute(x, censored="below"), truth, x) < 0.02


def test_a_feature_absent_from_a_condition_comes_out_low():
    rng = np.random.default_rng(0)
    logs = rng.normal(22, 2, 60) + rng.normal(0, 0.4, (16, 60))
    x = (
        pd.DataFrame(np.where(logs > 19.5, 2**logs, np.nan))
        .dropna(axis=1, thresh=4)
        .add_prefix("p")
    )
    name = x.columns[x.notna().all()][0]
    x.loc[8:, name] = np.nan
    filled = impute(
        x.assign(condition=np.repeat(["on", "off"], 8)), censored="below", group="condition"
    )
    assert filled[name][8:].max() < x[name].min()


def test_every_front_and_every_way_of_saving(imputer, tmp_path):
    pl = pytest.importorskip("polars")
    expected, x = imputer(X), torch.tensor(X)
    imputer.save(tmp_path / "imputer.pt")
    for filled in (
        impute(np.nan_to_num(X), censored="below", missing_values=0, memory_limit=2**20),
        LLSImputer(censored="below").fit_transform(X),
        impute(pl.DataFrame(X), censored="below").to_numpy(),
        Imputer.load(tmp_path / "imputer.pt")(X),
        pickle.loads(pickle.dumps(imputer))(X),
        torch.export.export(imputer, (x,)).module()(x),
        np.vstack([imputer(X[:7]), imputer(X[7:])]),
        impute(X * 1000, censored="below") / 1000,
    ):
        np.testing.assert_allclose(filled, expected, rtol=1e-6)
    rows = torch.tensor(np.nan_to_num(X[LOST.any(1)][:2], nan=1.0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda rows: imputer(rows, ~LOST[LOST.any(1)][:2]), rows)


def test_a_sampled_reference_that_lacks_a_category_can_be_saved():
    x = np.column_stack([X, np.arange(300) % 90])
    imputer = Imputer(censored={0: "below"}, categorical=[6], max_reference=20).fit(x)
    assert (pickle.loads(pickle.dumps(imputer))(x) == imputer(x)).all()


def test_evaluate_raises_the_limit():
    report = evaluate(X, censored={0: ("below", LIMITS[0]), 1: "below"})
    hidden = report._hidden.numpy()
    assert X[hidden[:, 0], 0].max() <= np.nanmin(X[~hidden[:, 0], 0]) and hidden.any(0).all()
    assert "next to the limit" in str(report)


def with_limits():
    """Half of the rows had a laboratory with twice the limit."""
    limit = np.where(np.arange(300) % 2, 0.3, 0.6)
    table = pd.DataFrame(TRUTH[:, :3].round(2) + 0.01, columns=["lead", "b", "c"]).round(2)
    lost = table["lead"] < limit
    text = table["lead"].map("{:.2f}".format).mask(lost, [f"<{each}" for each in limit])
    return table.assign(lead=text), lost, limit


def test_a_cell_with_its_own_limit_in_a_frame():
    table, lost, limit = with_limits()
    filled = impute(table, censored={"lead": "below"})["lead"]
    assert (filled < limit)[lost].all() and (filled[lost] > 0.3).any() and (filled > 0).all()
    assert filled[~lost].equals(table["lead"][~lost].astype(float))


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}], ids=str)
def test_a_cell_with_its_own_limit_in_a_file(shell, style):
    table, lost, limit = with_limits()
    table["lead"] = table["lead"].str.replace(".", style.get("decimal", "."))
    text = table.to_csv(index=False, **style)
    assert "--censored below" in shell.refuses_text(text)
    out, _ = shell.fill(text, "--censored", "below")
    filled = pd.read_csv(io.StringIO(out), **style)["lead"]
    assert (filled < limit)[lost].all() and (filled > 0).all()
    assert (np.array(out.splitlines()) == text.splitlines())[1:][~lost].all()
    shell("fit", "in.csv", "-o", "model.pt", "--censored", "lead=below")
    shell("fill", "in.csv", "-o", "again.csv", "--model", "model.pt")
    assert (pd.read_csv("again.csv", **style)["lead"] < limit)[lost].all()


def test_zeros_in_columns_chosen_by_a_pattern(shell):
    table = pd.DataFrame(np.nan_to_num(X[:, :3] * 1e6).astype(int)).add_prefix("LFQ intensity ")
    table.assign(peptides=np.arange(300) % 4).to_csv("in.txt", sep="\t", index=False)
    shell(
        "fill",
        "in.txt",
        "-o",
        "out.txt",
        "--columns",
        "LFQ intensity*",
        "--na",
        "0",
        "--censored",
        "below",
    )
    filled = pd.read_csv("out.txt", sep="\t")
    assert (filled[list(table)] > 0).eq(table.any(axis=1), axis=0).all().all()
    assert (filled["peptides"] == np.arange(300) % 4).all()
    assert "." not in Path("out.txt").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"censored": "low"}, 'use "below" or "above"'),
        ({"censored": {0: ("below", "x")}}, "side, limit"),
        ({"censored": {"lead": "below"}}, "censored names column 'lead'"),
        ({"censored": {0: "below"}, "categorical": [0]}, "not one of numbers"),
    ],
    ids=str,
)
def test_mistakes_name_their_cause(options, words):
    with pytest.raises(ValueError, match=words):
        impute(X, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
def test_awkward_censored_tables_keep_the_promises(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rng.choice([1, 2, 6, 50]), rng.choice([1, 2, 9])))
    x = with_gaps([x, np.exp(3 * x), x.round()][seed % 3], rng.choice([0, 0.3, 0.95]), rng)
    x = x.astype(rng.choice([np.float32, float]))
    categorical = [0] * (seed % 6 == 2)
    imputer = Imputer(censored=rng.choice(["below", "above"]), categorical=categorical).fit(x)
    for filled in (imputer(x), *imputer.sample(x, 2)):
        assert np.isfinite(filled).all() and (filled == x)[~np.isnan(x)].all()
    assert (imputer.explain(x).std >= 0).all()


def test_accuracy_has_no_step_in_the_width():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(300, 8)) @ rng.normal(size=(8, 257)) / 3 + 0.07 * rng.normal(
        size=(300, 257)
    )
    x = with_gaps(truth, 0.1)
    errors = [rmse(impute(x[:, :n]), truth[:, :n], x[:, :n]) for n in (74, 76, 256, 257)]
    assert max(errors) < 1.1 * min(errors) < 0.09


def test_spectra_stay_exact_and_later_rows_are_served():
    rng, channels = np.random.default_rng(0), np.linspace(0, 1, 150)
    peaks = np.exp(-(((channels - np.linspace(0, 1, 9)[:, None]) / 0.15) ** 2))
    truth = rng.lognormal(0, 0.5, (70, 9)) @ peaks
    x = with_gaps(truth)
    assert rmse(impute(x), truth, x) < 0.02 * truth.std(0).mean()
    assert (
        rmse(impute(x[60:], x[:60], bounds=None), truth[60:], x[60:]) < 0.02 * truth.std(0).mean()
    )


def test_time_goes_with_censored():
    rng, hours = np.random.default_rng(0), np.arange(600)
    warmth = 10 * np.sin(hours / 9) + rng.normal(0, 0.1, 600)
    lead = np.exp(warmth / 10 + rng.normal(0, 0.3, 600))
    log = pd.DataFrame({"at": hours, "warmth": warmth, "lead": np.where(lead < 0.5, np.nan, lead)})
    log.loc[hours % 20 == 7, "warmth"] = np.nan
    options, low = {"time": "at", "censored": {"lead": ("below", 0.5)}}, log.lead.isna()
    filled = impute(log, **options)
    assert (filled.lead[low] <= 0.5).all() and abs(filled.warmth - warmth).max() < 0.5
    run = low.groupby((~low).cumsum()).transform("sum")
    assert impute(log, max_gap=3, **options).lead.isna().equals(low & (run > 3))
