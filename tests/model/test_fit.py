"""`fit` on tensors, and how a new estimator joins it."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from generators import curved, gappy

from torchimpute import Imputer
from torchimpute._core.backend import Backend
from torchimpute._core.estimators.contract import Estimator, Prediction
from torchimpute._model import findings
from torchimpute._model.fit import fit
from torchimpute._model.methods import METHODS
from torchimpute._options import Options
from torchimpute.module import fitted_of


def fitted(x, **options):
    return fit(x, (), Options(**options), Backend(), std=True)


@pytest.mark.parametrize("method", METHODS)
def test_the_donors_keep_their_observed_cells(method):
    x = gappy(120)
    model, noticed = fitted(x, method=method)
    model.check()
    rows = x[model.reference.rows]
    decoded = model.encoding.decode(model.reference.donors)
    torch.testing.assert_close(decoded.where(~rows.isnan(), torch.nan), rows, equal_nan=True)
    assert len(rows) == (120 if method == "auto" else (~x.isnan().any(1)).sum())
    assert (model.blend.weights >= 0).all()
    torch.testing.assert_close(model.blend.weights.sum(0), torch.ones(4).double())
    assert all(isinstance(finding, findings.Unpredictable) for finding in noticed)


def test_findings_are_data():
    x = gappy(30)
    x[:, 1], x[0, 2] = torch.nan, 1e12
    assert fitted(x)[1] == [findings.EmptyColumns([1]), findings.WildValues([2])]
    complete = int((~x[:, [0, 2, 3]].isnan().any(1)).sum())
    assert fitted(x, method="lls")[1][1:] == [findings.FewCompleteRows(complete, "lls")]


@dataclass(frozen=True, eq=False)
class Wave(Estimator):
    """Knows that feature 1 is a wave along feature 0, too fine for any neighbour to follow."""

    name = "wave"

    frequency: float
    height: torch.Tensor

    @classmethod
    def fit(cls, training):
        z, both = training.z, training.shown.all(1)
        wave = (200 * z[both, 0]).sin()
        return cls(200.0, (wave @ z[both]) / (wave @ wave))

    def predict(self, rows):
        estimates = (self.frequency * rows.z[:, :1]).sin() * self.height
        return Prediction(estimates[:, None], variance=torch.full_like(rows.z, 0.01))


def test_a_new_estimator_is_fitted_blended_saved_and_exported(route, monkeypatch, tmp_path):
    a = torch.randn(300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    a = (a - a.mean()) / a.std(correction=0)
    truth = torch.stack([a, (200 * a).sin()], 1).to(route["device"])
    x = truth.clone()
    x[::5, 1] = torch.nan
    without = Imputer(**route).fit(x)
    monkeypatch.setitem(
        METHODS, "auto", METHODS["auto"]._replace(estimators=[*METHODS["auto"].estimators, Wave])
    )
    imputer = Imputer(**route).fit(x)
    monkeypatch.undo()

    assert fitted_of(imputer).model.blend.weights[-1, 1] > 0.8
    assert (imputer(x) - truth).norm() < (without(x) - truth).norm() / 4
    imputer.save(tmp_path / "imputer.pt")
    torch.export.save(torch.export.export(imputer, (x,)), tmp_path / "imputer.pt2")
    loaded = Imputer.load(tmp_path / "imputer.pt", **route)
    assert "estimators.wave.height" in loaded.state_dict()
    assert loaded.explain(x).std.equal(imputer.explain(x).std)
    exported = torch.export.load(tmp_path / "imputer.pt2").module()
    for copy in (loaded, exported, pickle.loads(pickle.dumps(imputer))):
        assert copy(x).equal(imputer(x))


@pytest.mark.parametrize("constant", ["sharpness", "doubt", "margin", "inflation"])
def test_a_saved_model_keeps_its_own_constants(route, constant):
    x = curved(0, 150, 3, 0.2).round()
    imputer, tuned, plain = Imputer(**route).fit(x), Imputer(**route), Imputer(backend="torch")
    usual, learnt = imputer.explain(x).std, fitted_of(imputer)
    local, *others = learnt.model.estimators
    learnt.model = learnt.model.replace(estimators=(local.replace(**{constant: 3.0}), *others))
    for each in (tuned, plain):
        each.load_state_dict(imputer.state_dict())
    torch.testing.assert_close(tuned.explain(x).std, plain.explain(x).std)
    assert abs(plain.explain(x).std - usual).max() > 1e-4
