"""What was stored with version 0.3.0 gives what it gave, and the names that it added still work."""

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

FOLDER = Path(__file__).parent / "0.3.0"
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
    assert stored["pooled"].test([0]).statistic == pytest.approx(4 / (0.5 + 4 / 3))
    assert stored["evaluation"].overall == json.loads((FOLDER / "overall.json").read_text())
    assert stored["evaluation"].plot().axes


def test_a_model_from_the_command_line(shell):
    shell("fill", FOLDER / "rows.csv", "-o", "out.csv", "--model", FOLDER / "command-line.pt")
    assert Path("out.csv").read_text() == (FOLDER / "rows-by-command.csv").read_text()


def test_a_portable_module():
    module = torch.load(FOLDER / "portable.pickle", weights_only=False)
    assert_recorded(module(torch.tensor(RESULTS["network/x"])), "portable/y")


def test_the_new_names_by_keyword():
    x = torch.tensor(RESULTS["without-rows/x"]).view(2, 20, 4)
    imputer = Imputer(keep_rows=False, skips="fill", time=True).fit(x, lengths=[20, 15])
    assert imputer(x, lengths=[20, 15]).isfinite().all()
    assert Imputer(keep_rows=True).fit(x).portable(keep_rows=True)(x).isfinite().all()
    pooled = torchimpute.pool(np.eye(4)[:, :2], np.tile(np.eye(2), (4, 1, 1)))
    statistic, df, p = (getattr(pooled.test([0, 1]), name) for name in ("statistic", "df", "p"))
    assert statistic > 0 and df[0] == 2 and 0 < p < 1


def test_the_new_flags(shell):
    shell("fill", FOLDER / "rows.csv", "-o", "out.csv", "--no-keep-rows", "--skips", "fill")
    assert pd.read_csv("out.csv").notna().all(axis=None)
