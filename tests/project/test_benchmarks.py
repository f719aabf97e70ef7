"""The CPU benchmarks run, and what they claim holds on a small scale."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_each_mechanism_hides_what_it_says(script, share):
    x = np.random.default_rng(0).normal(size=(3000, 8))
    masks = [script("problems").hide(x, name, share) for name in ("MCAR", "MAR", "MNAR")]
    np.testing.assert_allclose(np.mean(masks, (1, 2)), share, atol=0.01)
    np.testing.assert_allclose([x[mask].mean() for mask in masks[:2]], 0, atol=0.07)
    assert x[masks[2]].mean() > 0.3
    whole = ~masks[1].any(0)
    assert whole.sum() == 2
    assert (np.linalg.norm(x[:, whole].T @ masks[1], axis=0) > 0.2 * masks[1].sum(0))[~whole].all()


def test_a_row_of_the_paper(script, tmp_path):
    paper = script("paper")
    truth = paper.standardized()
    knn, rlls = (paper.scores(truth, 10, method=m, n_neighbors=15) for m in ("knn", "rlls"))
    assert (rlls < knn).all()
    published = np.array([paper.PUBLISHED[15, "knn"], paper.PUBLISHED[15, "rlls"]])
    assert np.mean(abs([knn, rlls] / published - 1)) < 0.2
    paper.figures(truth, tmp_path)
    assert len(list(tmp_path.glob("paper-*.png"))) == 2


def test_the_papers_checks_can_fail(script):
    paper = script("paper")
    published = np.array(list(paper.PUBLISHED.values()))
    assert all(paper.checks(published, published[-1] / 2).values())
    assert not any(paper.checks(published[::-1], published[0]).values())


def test_accuracy_on_a_folder(script, tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    x = np.tanh(rng.normal(size=(300, 2)) @ rng.normal(size=(2, 6)))
    np.savetxt(tmp_path / "waves.csv", x, delimiter=",", header="a,b,c,d,e,f")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["accuracy.py", "--quick", "--jobs", "1", "--data", "."])
    script("accuracy").main()
    lines = capsys.readouterr().out.splitlines()
    rows = {line.split(" | ")[0][2:]: line.split(" | ") for line in lines}
    for name in ("waves", "in sample", "out of sample"):
        assert float(rows[name][-2]) < 1, "the error over the best peer's"
    assert (tmp_path / "accuracy.png").stat().st_size


def test_speed_runs_every_job():
    command = [sys.executable, FOLDER / "speed.py", "--small"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert len(lines) == 20
    assert sum("against KNNImputer's" in line for line in lines) == 7


def test_streaming_runs():
    command = [sys.executable, FOLDER / "streaming.py", "--rows", "100"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(" | ")[0] for line in lines[2:]] == ["| 100", "| 1,000", "| ratio"]


def test_pooled_intervals_cover_more_than_point_fills(script):
    draws, fills = script("uncertainty").rubin("linear", trials=40, rows=100)
    assert draws.mean() >= 90
    assert draws.mean() > fills.mean()


def test_calibration_on_a_real_table(script):
    scores = script("uncertainty").calibration(script("problems").tables(None, 500)["diabetes"])
    assert 85 <= scores["covered, %"] <= 95
    assert scores["RMSE, least sure third"] > 1.5 * scores["RMSE, surest third"]


def test_categories_beat_a_vote(script):
    wine = importlib.import_module("sklearn.datasets").load_wine()
    table = np.column_stack([wine.target, wine.data[:, 0] > 13, wine.data[:, 1:]])
    found = script("categories").accuracies(table, [0, 1], seeds=3)
    assert found["torchimpute"] > found["most frequent"] + 20
    assert found["torchimpute"] >= found["vote of 5"]


@pytest.mark.filterwarnings("ignore")
def test_trust_on_a_real_table(script):
    trust, truth = script("trust"), script("problems").tables(None, 500)["diabetes"]
    for kind in trust.KINDS:
        covered, told = trust.measure(*trust.problem(truth, kind, 0))
        assert 84 < covered < 96 and 0.75 < told < 1.33


@pytest.mark.filterwarnings("ignore")
def test_the_lab_and_series_benchmarks_run(script, capsys):
    script("lab").dropout(small=True)
    script("lab").width(small=True)
    script("lab").coverage(small=True)
    script("lab").discoveries(small=True)
    printed = capsys.readouterr().out
    assert float(printed.splitlines()[2].split("|")[-2].strip(" %")) < 10, "false positives"
    assert "IterativeImputer, one round" in printed and "4 against 4, soft" in printed
    assert min(script("series").run(600, {"time": True})) > 0
    errors = script("series").stations(600, 4)
    assert errors["long"] < errors["interpolation"]


def test_sequences_on_a_folder(script, tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 12, 1)).cumsum(1) + 0.1 * rng.normal(size=(100, 12, 3))
    gappy = np.where(rng.random(x.shape) < 0.3, np.nan, x)
    np.savez(tmp_path / "walks.npz", X=gappy, y=x.mean((1, 2)) > 0)
    monkeypatch.setattr(sys, "argv", ["sequences.py", str(tmp_path), "--seeds", "2"])
    script("sequences").main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "walks" in line]
    mean, last, layer = (float(row[2]) for row in rows)
    assert layer < last < mean and all(float(row[3].split()[0]) > 0.9 for row in rows)


def test_published_benchmarks_read_their_sources_files(script, tmp_path, monkeypatch, capsys):
    pd, published = importlib.import_module("pandas"), script("published")
    monkeypatch.setattr(sys, "argv", ["published.py", str(tmp_path)])
    with pytest.raises(SystemExit):
        published.main()
    assert "where to get them" in capsys.readouterr().err

    rng = np.random.default_rng(0)
    x = rng.normal(size=(365, 1)).cumsum(0) + 0.1 * rng.normal(size=(365, 3))
    for folder in "uci/iris/data", "energy":
        (tmp_path / folder).mkdir(parents=True)
    np.savetxt(tmp_path / "uci/iris/data/data.txt", np.c_[x, x[:, 0] > 0])
    pd.DataFrame(x[:100]).to_csv(tmp_path / "energy/fat.csv", index=False)
    log = pd.DataFrame(x, pd.date_range("2014-05-01", periods=365, name="datetime"))
    log.to_csv(tmp_path / "pm25_ground.txt")
    log.mask(rng.random(x.shape) < 0.1).to_csv(tmp_path / "pm25_missing.txt")
    np.testing.assert_allclose(published.tables(tmp_path, "uci", published.UCI)["iris"], x)
    published.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    ours = {row[0][2:]: row[1] for row in rows if len(row) == 5}
    assert all(0 < float(ours[name]) < 0.6 for name in ("iris", "fat, 10%", "AQI-36"))


def test_the_energy_distance_is_scipys_in_one_column(script):
    a, b = np.random.default_rng(0).normal(size=(2, 50, 1))
    expected = 25 * (scipy.stats.energy_distance(a[:, 0], b[:, 0]) / a.std(ddof=1) ** 0.5) ** 2
    assert script("published").energy_distance(a, b) == pytest.approx(expected)
