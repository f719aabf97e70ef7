"""`evaluate`, in Python and in the shell."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generators import numbers
from scipy.stats import ks_2samp
from sklearn.impute import KNNImputer, SimpleImputer

import torchimpute
from torchimpute import evaluate, evaluation


def scores_of(result, method):
    return pd.DataFrame(result.scores).query("method == @method").set_index("column")


def frame():
    table = pd.DataFrame(numbers(120), columns=["$x^2$", "a_b & 5%", r"$\broken{$", "x"])
    kind = pd.Series(np.where(table["x"] > 45, "big", "small")).mask(table["x"].isna())
    return table.assign(kind=kind, id=range(120), same=1.0)


def test_scores_match_scikit_learn_on_the_same_hidden_cells(route):
    x = numbers(200, 6, share=0.05) * [1, 10, 100, 1, 1, 1]
    result = evaluate(x, gaps="random", hide=0.15, **route)
    hidden, known = result._hidden.numpy(), ~np.isnan(x)
    assert (hidden <= known).all() and (hidden.sum(0) == (0.15 * known.sum(0)).round()).all()
    shown = np.where(hidden, np.nan, x)
    scale = np.nanstd(shown, 0)
    found = torchimpute.Imputer(**route).fit(shown).explain(shown)
    for method, filled in {
        "torchimpute": found.values,
        "knn": KNNImputer().fit_transform(shown / scale) * scale,
        "mean": SimpleImputer().fit_transform(shown),
    }.items():
        filled = np.where(np.isnan(shown), filled, shown)
        rmse = np.sqrt(np.mean((filled - x) ** 2, 0, where=hidden))
        pac = 100 * rmse / (np.nanmax(x, 0) - np.nanmin(x, 0))
        dac = [100 * ks_2samp(x[k, j], filled[k, j]).statistic for j, k in enumerate(known.T)]
        wanted = np.column_stack([rmse, pac, dac, (~known).sum(0), hidden.sum(0)])
        got = scores_of(result, method)[["rmse", "pac", "dac", "gaps", "hidden"]]
        np.testing.assert_allclose(got.astype(float), wanted, rtol=1e-6)
        bias, spread = np.mean(filled - x, 0, where=hidden), np.nanstd(x, 0)
        np.testing.assert_allclose(scores_of(result, method)["bias"], bias, rtol=1e-6)
        (overall,) = (record for record in result.overall if record["method"] == method)
        assert overall.keys() == result.scores[0].keys() and overall["hidden"] == hidden.sum()
        assert overall["rmse"] == pytest.approx(
            np.sqrt(np.mean(((filled - x) / spread)[hidden] ** 2))
        )
    inside = np.mean(abs(found.values - x) <= 1.645 * found.std, 0, where=hidden)
    np.testing.assert_allclose(scores_of(result, "torchimpute")["coverage"], 100 * inside)


def test_hidden_cells_do_not_leak():
    noise = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
    assert (scores_of(evaluate(noise, hide=0.3), "torchimpute")["rmse"] > 0.85).all()


def test_categories_are_scored_by_the_share_that_is_wrong():
    table = frame()
    result = evaluate(table, hide=0.3)
    hidden = table["kind"][result._hidden[:, 4].numpy()]
    wrong = {method: scores_of(result, method).loc["kind", "wrong"] for method in ("knn", "mean")}
    assert wrong["mean"] == pytest.approx(100 * (hidden != table["kind"].mode()[0]).mean())
    assert wrong["knn"] < wrong["mean"] and result.passed == {"id": "identifiers"}


def test_the_seed_picks_the_cells_and_batches_equal_their_table():
    x, state = numbers(), torch.get_rng_state()
    assert evaluate(x).scores == evaluate([x[:7], x[7:]]).scores != evaluate(x, seed=1).scores
    assert torch.equal(state, torch.get_rng_state())


def test_the_work_is_bounded(monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_ROWS", 50)
    result = evaluate(numbers(300, share=0), gaps="random", max_reference=200)
    assert result.rows == 200 and {scores["hidden"] for scores in result.scores} == {5}


def test_columns_with_too_little_to_hide():
    x = np.column_stack([numbers(20), [1.0] + [np.nan] * 19])
    result = evaluate(x)
    assert result.scores[-1]["hidden"] == 0 and result.scores[-1]["rmse"] is None
    assert "Of 4 columns" in str(result)
    with pytest.raises(ValueError, match="two known cells"):
        evaluate(x[:1])


def test_the_picture_shows_the_hidden_cells_under_plain_names(tmp_path):
    table = frame()
    result = evaluate(table)
    figure = result.plot(tmp_path / "all.png", columns=list(table)[:3])
    panels = [axes for axes in figure.axes if axes.collections]
    assert [axes.get_title() for axes in panels] == list(table)[:3]
    assert not any(axes.title.get_parse_math() for axes in panels)
    true, filled = panels[0].collections[-1].get_offsets().T
    assert set(true) <= set(table["$x^2$"])
    assert np.sqrt(np.mean((true - filled) ** 2)) == pytest.approx(result.scores[0]["rmse"])
    np.testing.assert_array_equal(
        figure.axes[0].images[0].get_array().T, table.isna().drop(columns="id")
    )
    with pytest.raises(ValueError, match="'kind'"):
        result.plot(columns=["kind"])


def test_a_picture_without_numeric_columns():
    figure = evaluate(pd.DataFrame({"a": list("xy") * 9, "b": list("pq") * 9})).plot()
    assert len(figure.axes) == 1


def test_the_shell_prints_what_python_finds(shell):
    frame().to_parquet("in.parquet")
    result = evaluate(frame(), hide=0.2, seed=3, n_neighbors=9)
    flags = ["evaluate", "in.parquet", "--hide=0.2", "--seed=3", "--n-neighbors=9"]
    assert shell(*flags, "--plot", "out.svg").out == f"{result}\n"
    assert "<svg" in Path("out.svg").read_text()
    report = json.loads(shell(*flags, "--json").out, parse_constant=pytest.fail)
    own = {key: getattr(result, key) for key in ("scores", "overall", "gaps", "caveat")}
    assert report == {"rows": 120, "passed": {"id": "identifiers"}, **own}


def test_names_cannot_drive_the_terminal():
    text = str(evaluate(pd.DataFrame(numbers(), columns=["a\x1b[2J", "b\nc", "d", "e"])))
    assert "\na\\x1b[2J " in text and "\nb\\nc " in text


def test_warnings_name_the_columns():
    table = frame()[["id", "kind", "x"]]
    table.loc[:0, "x"] = 1e9
    with pytest.warns(UserWarning, match="far from all the others in column 'x'"):
        evaluate(table)


@pytest.mark.parametrize(("gaps", "sign"), [("low", 1), ("high", -1)])
def test_hiding_the_extremes_shows_their_bias(gaps, sign):
    x = numbers(300)
    result = evaluate(x, gaps=gaps)
    hidden = result._hidden.numpy()
    assert (np.where(hidden, sign * x, -np.inf).max(0) <= np.nanquantile(sign * x, 0.11, 0)).all()
    assert sign * result.overall[0]["bias"] > 0.3 and result.overall[0]["coverage"] < 80
    assert "cannot show" in str(result)


def lengths(mask):
    return mask.sum(0) / (mask[1:] & ~mask[:-1]).sum(0)


def test_runs_are_hidden_on_request_or_where_the_table_has_them():
    x = numbers(3000, share=0)
    assert (lengths(evaluate(x, gaps="runs")._hidden.numpy()) > 6).all()
    x[np.repeat(np.random.default_rng(0).random((100, 4)) < 0.1, 30, 0)] = np.nan
    assert (lengths(evaluate(x)._hidden.numpy()) > 15).all()
    assert (lengths(evaluate(numbers(3000))._hidden.numpy()) < 1.3).all()


def test_alike_copies_blocks_and_the_rows_that_gaps_favour():
    x, rng = numbers(4000, 5, share=0), np.random.default_rng(0)
    x[rng.random(4000) < 0.5 * (x[:, 0] > 50), 2:4] = np.nan
    hidden = evaluate(x)._hidden.numpy()
    assert (hidden[:, 2] == hidden[:, 3]).all() and hidden.any(0).all()
    assert np.mean(x[hidden[:, 2], 0] > 50) > 0.7


def test_a_mask_in_any_form(shell):
    table = frame()
    mask = pd.DataFrame(np.random.default_rng(0).random(table.shape) < 0.2, columns=table.columns)
    result = evaluate(table, gaps=mask)
    expected = (mask & table.notna()).drop(columns="id")
    assert result.gaps == "mask" and (result._hidden.numpy() == expected.to_numpy()).all()
    for same in (mask.to_numpy(), torch.tensor(mask.to_numpy()), mask.iloc[:, ::-1]):
        assert evaluate(table, gaps=same).scores == result.scores
    table.to_parquet("in.parquet")
    mask.astype(int).to_csv("mask.csv", index=False)
    np.save("mask.npy", mask.to_numpy())
    for name in ("mask.csv", "mask.npy"):
        assert shell("evaluate", "in.parquet", "--gaps", name).out == f"{result}\n"
    assert "not a mask" in shell.refuses("evaluate", "in.parquet", "--gaps", "in.parquet")


@pytest.mark.parametrize(
    ("gaps", "words"),
    [
        ("blocks", "use one of"),
        (np.ones((60, 4)), "booleans"),
        (np.ones((59, 4), bool), "one boolean for each cell"),
        (np.zeros((60, 4), bool), "hides no known cell"),
    ],
)
def test_wrong_gaps_are_refused(gaps, words):
    with pytest.raises((TypeError, ValueError), match=words):
        evaluate(numbers(), gaps=gaps)
