"""`fit` on tensors, and how an estimator joins it or is left out."""

import pickle
from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from generators import curved, gappy, walks

from torchimpute import Imputer, impute
from torchimpute._core.backend import Backend
from torchimpute._core.batch import Batch
from torchimpute._core.estimator import Estimator, Prediction
from torchimpute._core.parts import Form, check
from torchimpute._core.timeline import Timeline
from torchimpute._estimators.neighbors.estimator import Neighbors
from torchimpute._model import findings, inspection, methods, operator
from torchimpute._model.fit import fit
from torchimpute._options import CHOICES, Options
from torchimpute._runtime.chunks import Plan
from torchimpute.module import fitted_of


def fitted(x, **options):
    model, noticed, _ = fit(Batch(x), (), None, Options(**options), Backend())
    return model, list(noticed)


def with_estimators(monkeypatch, estimators):
    monkeypatch.setattr(methods, "DEFAULT", methods.DEFAULT._replace(estimators=estimators))


@pytest.mark.parametrize("method", CHOICES["method"])
def test_the_donors_keep_their_observed_cells(method):
    x = gappy(120)
    model, noticed = fitted(x, method=method)
    check(model)
    rows, weights = x[model.reference.rows], model.stages[0].blend.weights[0]
    decoded = model.encoding.decode(model.reference.donors)
    torch.testing.assert_close(decoded.where(~rows.isnan(), torch.nan), rows, equal_nan=True)
    assert len(rows) == (120 if method == "auto" else (~x.isnan().any(1)).sum())
    assert (weights >= 0).all()
    torch.testing.assert_close(weights.sum(0), torch.ones(4).double())
    assert all(isinstance(finding, findings.Unpredictable) for finding in noticed)


def test_findings_are_data():
    x = gappy(30)
    x[:, 1], x[0, 2] = torch.nan, 1e12
    assert fitted(x)[1] == [findings.EmptyColumns([1]), findings.Outliers([2])]
    complete = int((~x[:, [0, 2, 3]].isnan().any(1)).sum())
    assert fitted(x, method="lls")[1][1:] == [findings.FewCompleteRows(complete, "lls")]


@dataclass(frozen=True, eq=False)
class Wave(Estimator):
    """Knows that feature 1 is a wave along feature 0, too fine for any neighbour to follow."""

    name = "wave"

    frequency: float
    height: Annotated[torch.Tensor, Form("features")]

    @classmethod
    def fit(cls, training, stage):
        z, both = training.z, training.shown.all(1)
        wave = (200 * z[both, 0]).sin()
        return cls(200.0, (wave @ z[both]) / (wave @ wave))

    def predict(self, chunk):
        estimates = (self.frequency * chunk.z[:, :1]).sin() * self.height
        return Prediction(estimates[:, None], variance=torch.full_like(chunk.z, 0.01))


@dataclass(frozen=True, eq=False)
class Echo(Estimator):
    """Knows that feature 1 repeats feature 0 after 37 steps, which no other estimator can find."""

    name = "echo"
    reach = 37.0

    def predict(self, chunk):
        line = Timeline.of(chunk.keys, 1.0)
        values, _ = line.pool(chunk.z, chunk.observed)
        return Prediction(values.roll(37, 0)[line.point, None, :1].expand(-1, 1, chunk.z.shape[1]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [Wave, Echo])
def test_a_new_estimator_is_fitted_blended_drawn_saved_and_exported(
    route, kind, monkeypatch, tmp_path
):
    a = torch.randn(600, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    a = (a - a.mean()) / a.std(correction=0)
    truth = torch.stack([a, (200 * a).sin() if kind is Wave else a.roll(37)], 1).to(route["device"])
    x, options = truth.clone(), route | {"time": kind is Echo}
    x[::5, 1] = torch.nan
    without = Imputer(**options).fit(x)
    with_estimators(monkeypatch, [*methods.DEFAULT.estimators, kind])
    imputer = Imputer(**options).fit(x)
    monkeypatch.undo()

    assert kind.name in [each.name for each in fitted_of(imputer).model.stages[0].estimators]
    assert (imputer(x) - truth).norm() < (without(x) - truth).norm() / 4
    draws = imputer.sample(x, 8, generator=torch.Generator().manual_seed(0))
    assert (draws.std(0)[::5, 1] > 0).float().mean() > 0.95
    assert (draws - truth).norm() < (without.sample(x, 8) - truth).norm() / 2
    imputer.save(tmp_path / "imputer.pt")
    torch.export.save(torch.export.export(imputer, (x,)), tmp_path / "imputer.pt2")
    loaded = Imputer.load(tmp_path / "imputer.pt", **route)
    assert loaded.explain(x).std.equal(imputer.explain(x).std)
    exported = torch.export.load(tmp_path / "imputer.pt2").module()
    for copy in (loaded, exported, pickle.loads(pickle.dumps(imputer))):
        assert copy(x).equal(imputer(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_can_do_without_the_neighbors(monkeypatch):
    truth = walks(1200, 4, 0).double()
    truth[:, 0], truth[:, 1] = (6 * truth[:, 1]).round().clamp(-12, 12), truth[:, 1].round()
    x = truth.masked_fill(walks(1200, 4, 0.15).isnan(), torch.nan)
    with_estimators(
        monkeypatch, [kind for kind in methods.DEFAULT.estimators if kind is not Neighbors]
    )
    imputer = pickle.loads(pickle.dumps(Imputer(categorical=[0]).fit(x)))
    assert all(len(x) not in tensor.shape for tensor in imputer.state_dict().values())
    found, gaps = imputer.explain(x), x.isnan()
    assert (found.neighbors == -1).all() and found.alpha.isnan().all()
    assert (found.values - truth)[:, 2][gaps[:, 2]].std() < 0.7 * truth[:, 2].std()
    assert (
        0.8
        < ((found.values - truth).abs() < 1.645 * found.std)[:, 2:][gaps[:, 2:]].double().mean()
        < 0.97
    )
    draws = imputer.sample(x, 2, generator=torch.Generator().manual_seed(0))
    assert all(torch.isin(draws[..., j], truth[:, j]).all() for j in (0, 1))
    torch.testing.assert_close(imputer.portable(keep_rows=True)(x[:50]), found.values[:50])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"time": True}], ids=str)
def test_impute_does_each_thing_once_and_nothing_that_was_not_asked_for(monkeypatch, options):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or original(*a, **k))

    for owner, name in (Neighbors, "fit"), (Plan, "of"), (inspection, "looks_censored"):
        count(owner, name)
    monkeypatch.setattr(operator, "Operands", None)
    impute(walks(300, 6, 0.1), backend="torch", **options)
    # Three tables for EM, the sample without neighbours and with them, the first guesses, the
    # relevance, and the fill. With time, the whole holdout and all the rows again too.
    assert calls == {"fit": 1, "of": 8 + 2 * len(options)}


@pytest.mark.parametrize("constant", ["sharpness", "prior_votes", "margin", "inflation"])
def test_a_saved_model_keeps_its_own_constants(route, constant):
    x = curved(0, 150, 3, 0.2).round()
    imputer = Imputer(keep_rows=True, **route).fit(x)
    tuned, plain = Imputer(**route), Imputer(backend="torch")
    usual, learnt = imputer.explain(x).std, fitted_of(imputer)
    (stage,), neighbors = learnt.model.stages, learnt.model.stages[0].estimators[1]
    stage = stage.swapping(neighbors.replace(local=neighbors.local.replace(**{constant: 3.0})))
    imputer._adopt(learnt.replace(learnt.model.replace(stages=(stage,))), learnt.model.device)
    for each in (tuned, plain):
        each.load_state_dict(imputer.state_dict())
    torch.testing.assert_close(tuned.explain(x).std, plain.explain(x).std)
    assert abs(plain.explain(x).std - usual).max() > 1e-4
