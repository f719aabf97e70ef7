"""What was stored with version 0.2.0 gives what it gave, and the names that it added still work."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchimpute
from torchimpute import Imputer

FOLDER = Path(__file__).parent / "0.2.0"
RESULTS = dict(np.load(FOLDER / "results.npz"))
SAVED = [key.removesuffix("/forward") for key in RESULTS if key.endswith("/forward")]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_recorded(found, key):
    np.testing.assert_allclose(found, RESULTS[key], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_imputer(route, name):
    imputer, x = Imputer.load(FOLDER / f"{name}.pt", **route), RESULTS[f"{name}/x"]
    assert_recorded(imputer(x), f"{name}/forward")
    for part, found in imputer.explain(x)._asdict().items():
        assert_recorded(found, f"{name}/{part}")
    assert (np.isnan(imputer.sample(x, 2)) == np.isnan(imputer(x))).all()


def from_state_dict():
    layers = nn.ModuleDict({"imputer": Imputer(), "head": nn.Linear(4, 2).double()})
    layers.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))
    return lambda x, rows: layers["head"](layers["imputer"](x, rows=rows))


def from_pickle():
    layers = torch.load(FOLDER / "network.pickle", weights_only=False)
    assert layers["imputer"].draw
    return lambda x, rows: layers["head"](layers["imputer"](x, rows=rows))


def from_export():
    return torch.export.load(FOLDER / "network.pt2").module()


@pytest.mark.parametrize("load", [from_state_dict, from_pickle, from_export])
def test_a_network_and_its_gradient(load):
    x = torch.tensor(RESULTS["network/x"], requires_grad=True)
    y = load()(x, torch.arange(len(x)))
    assert_recorded(y.detach(), "network/y")
    assert_recorded(torch.autograd.grad(y.square().sum(), x)[0], "network/gradient")


def test_a_program_that_draws():
    program = torch.export.load(FOLDER / "drawing.pt2").module()
    x = torch.tensor(RESULTS["network/x"])
    first, second = (program(x, torch.arange(len(x))) for _ in range(2))
    assert first.isfinite().all() and not first.equal(second)


@pytest.fixture
def stored():
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())


def test_pickled_imputers(stored):
    filled = stored["imputer"](pd.read_csv(FOLDER / "rows.csv"))
    pd.testing.assert_frame_equal(filled, pd.read_csv(FOLDER / "rows-by-imputer.csv"))
    assert_recorded(stored["transformer"].transform(RESULTS["survey/x"]), "transformer/y")
    samples = pd.DataFrame({"lead": [0.4, 0.9, None, 1.5, 0.5], "zinc": [2, 4, 1, 7, 3]})
    assert stored["unfitted"].fit(samples)(samples)["lead"][2] <= 0.3


def test_pickled_results(stored):
    assert_recorded(stored["encoded"].numbers, "encoded/numbers")
    assert stored["pooled"].std == pytest.approx([(0.5 + 4 / 3) ** 0.5])
    assert "estimate" in str(stored["pooled"])
    assert stored["evaluation"].overall == json.loads((FOLDER / "overall.json").read_text())
    assert stored["evaluation"].plot().axes


def test_a_model_from_the_command_line(shell):
    shell("fill", FOLDER / "rows.csv", "-o", "out.csv", "--model", FOLDER / "command-line.pt")
    assert Path("out.csv").read_text() == (FOLDER / "rows-by-command.csv").read_text()


def test_the_new_names_by_keyword(tmp_path):
    frame = pd.read_csv(FOLDER / "rows.csv").iloc[:, :3]
    options = {"time": None, "group": None, "max_gap": None, "causal": False, "censored": None}
    options |= {"missing_values": {"flow": [99]}, "ordinal": None, "snap": False}
    imputer, rows = Imputer(draw=False, **options).fit(frame), np.arange(len(frame))
    encoded = imputer.encode(x=frame, observed=None, rows=rows)
    assert encoded._fields == ("numbers", "codes", "missing") and imputer.n_codes == [3]
    assert not (imputer.explain(frame, rows=rows).neighbors == rows[:, None]).any()
    means = [[draw["level"].mean()] for draw in imputer.sample(frame, 3, rows=rows)]
    pooled = torchimpute.pool(estimates=means, variances=[[0.1]] * 3, df=None)
    assert isinstance(pooled, torchimpute.Pooled) and len(pooled.terms) == 1
    for name in "estimate", "std", "df", "low", "high", "p", "missing_information":
        assert np.isfinite(getattr(pooled, name)).all()
    torchimpute.plot_draws(imputer=imputer, x=frame, path=tmp_path / "a.png", columns=["level"])
    assert (tmp_path / "a.png").exists() and callable(imputer.portable)


@pytest.mark.parametrize(
    "line",
    [
        "fill {} -o out.csv.gz --time date --group station --max-gap 6h --causal",
        "fill {} -o out.dta --columns 'fl*,level' --censored flow=below --na level=99",
        "fill {} -o out.xlsx --draws 2 --seed 1 --snap --ordinal state=low,high --exclude date",
        "evaluate {} --gaps low --missing-values flow=98,99",
    ],
)
def test_the_new_flags(shell, line):
    shell(*(word.strip("'").format(FOLDER / "rows.csv") for word in line.split()))
    assert line.startswith("evaluate") or list(Path().glob("out.*"))


def test_a_unit_that_the_fit_did_not_see():
    """The figures are those that version 0.2.0 gave."""
    x = RESULTS["panel/x"][:16] + np.array([0, 0, 0, 0, 100])
    found = Imputer.load(FOLDER / "panel.pt").explain(x)
    values, std = (part[np.isnan(x)][:4] for part in (found.values, found.std))
    np.testing.assert_allclose(values, [2.005101, 0.54246, 0.419036, 1.77107], atol=1e-6)
    np.testing.assert_allclose(std, [0.247963, 0.073336, 0.061325, 0.219423], atol=1e-6)
