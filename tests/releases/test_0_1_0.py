"""What was stored with version 0.1.0, and a program written against it, give what they gave."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torchimpute import Imputer, impute

FOLDER = Path(__file__).parent / "0.1.0"
RESULTS = dict(np.load(FOLDER / "results.npz"))
SAVED = [key.removesuffix("/forward") for key in RESULTS if key.endswith("/forward")]

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


def assert_recorded(found, key):
    np.testing.assert_allclose(found, RESULTS[key], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_imputer(route, name, tmp_path):
    old, x = Imputer.load(FOLDER / f"{name}.pt", **route), RESULTS[f"{name}/x"]
    old.save(tmp_path / "again.pt")
    for imputer in (old, Imputer.load(tmp_path / "again.pt", **route)):
        assert_recorded(imputer(x), f"{name}/forward")
        for part, found in imputer.explain(x)._asdict().items():
            assert_recorded(found, f"{name}/{part}")
        assert np.isfinite(imputer.sample(x, 2)).all()


def test_a_saved_imputer_of_a_frame(route):
    pl = pytest.importorskip("polars")
    recorded = json.loads((FOLDER / "format-1.json").read_text())
    imputer = Imputer.load(FOLDER / "format-1.pt", **route)
    found = imputer.explain(pl.DataFrame(recorded["rows"]))
    for part in ("values", "std"):
        for name, expected in recorded[part].items():
            assert getattr(found, part)[name].to_list() == pytest.approx(expected, abs=1e-6)
    assert imputer.columns[0] == ("id", "passed", (), "identifiers")


def from_state_dict():
    network = nn.Sequential(Imputer(), nn.Linear(10, 2).double())
    network.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))
    return network


def from_pickle():
    return torch.load(FOLDER / "network.pickle", weights_only=False)


def from_export():
    return torch.export.load(FOLDER / "network.pt2").module()


@pytest.mark.parametrize("load", [from_state_dict, from_pickle, from_export])
def test_a_network_and_its_gradient(load):
    x = torch.tensor(RESULTS["network/x"], requires_grad=True)
    y = load()(x)
    assert_recorded(y.detach(), "network/y")
    assert_recorded(torch.autograd.grad(y.square().sum(), x)[0], "network/gradient")


@pytest.fixture(params=["as stored", "pickled again"])
def stored(request):
    objects = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    return objects if request.param == "as stored" else pickle.loads(pickle.dumps(objects))


def test_pickled_imputers(stored):
    filled = stored["imputer"](pd.read_csv(FOLDER / "rows.csv"))
    pd.testing.assert_frame_equal(filled, pd.read_csv(FOLDER / "rows-by-imputer.csv"))
    assert stored["imputer"].columns == stored["columns"]
    assert stored["columns"][1].categories == ("large", "middle", "small")
    assert repr(stored["unfitted"]) == "Imputer(method='knn', n_neighbors=3)"
    x = RESULTS["auto-wide/x"]
    with pytest.warns(UserWarning, match="too few complete rows"):
        assert (stored["unfitted"].fit(x)(x) == impute(x, method="knn", n_neighbors=3)).all()


@pytest.mark.filterwarnings("ignore:The reference has")
def test_pickled_transformers(stored):
    assert_recorded(stored["transformer"].transform(RESULTS["transformer/x"]), "transformer/y")
    unfitted, x = stored["unfitted transformer"], RESULTS["auto-wide/x"]
    assert repr(unfitted) == "LLSImputer(method='rlls', n_neighbors=7)"
    assert (unfitted.fit_transform(x) == impute(x, method="rlls", n_neighbors=7)).all()


def test_pickled_results(stored):
    assert_recorded(stored["explanation"].std, "knn/std")
    evaluation = stored["evaluation"]
    assert evaluation.scores == json.loads((FOLDER / "scores.json").read_text())
    assert "RMSE" in str(evaluation)
    assert evaluation.plot().axes


def test_a_model_from_the_command_line(shell):
    shell(
        "fill", FOLDER / "rows.csv", "-o", "out.csv", "--model", FOLDER / "command-line.pt", "--std"
    )
    assert Path("out.csv").read_text() == (FOLDER / "rows-by-command.csv").read_text()


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}/{key}").items()}


def test_a_program_that_uses_every_name():
    done = subprocess.run([sys.executable, FOLDER / "program.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    recorded = leaves(json.loads((FOLDER / "program.json").read_text()))
    assert leaves(json.loads(done.stdout)) == pytest.approx(recorded, abs=1e-7, nan_ok=True)


def test_the_modules_that_old_pickles_name_hide_no_real_one():
    package = Path(sys.modules["torchimpute"].__file__).parent
    loaded = {name: own for name, own in sys.modules.items() if name.startswith("torchimpute.")}
    aliases = [name for name, module in loaded.items() if not hasattr(module, "__file__")]
    paths = [package.joinpath(*name.split(".")[1:]) for name in aliases]
    assert len(paths) == 4
    assert not [p for p in paths if (p / "__init__.py").exists() or p.with_suffix(".py").exists()]
