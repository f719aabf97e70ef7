"""The contract in `_core/estimator.py`, checked on every estimator that a method lists."""

import sys
from typing import NamedTuple

import pytest
import torch
from generators import proteins, walks
from torch._subclasses.fake_tensor import FakeTensorMode

from torchimpute import Imputer, _kernels
from torchimpute._core import parts
from torchimpute._core.backend import Backend
from torchimpute._core.estimator import NO_VALUE, Estimator
from torchimpute._core.runner import Runner
from torchimpute._core.seeded import mix
from torchimpute._core.stage import Stage
from torchimpute._model import methods
from torchimpute._options import Options
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def keyed(rows, gaps):
    """A category, four numbers, a time and a unit."""
    x, steps = walks(rows, 5, gaps).double(), torch.arange(rows)
    x[:, 0] = x[:, 0].sign().where(~x[:, 0].isnan(), torch.nan)
    return torch.column_stack([x, steps // 3, steps % 3])


ROWS, WIDE = keyed(90, 0.1), walks(30, 40, 0.003).double()
CURVED = walks(1500, 5, 0.1).double().sin()
SAMPLES = torch.tensor(proteins(3, 200).readings - 22) / 2
STATIONS = keyed(240, 0.1)
STATIONS[:, 1:5] += 3 * walks(80, 4, 0).repeat_interleave(3, 0)  # what they have in common
# For each case: the estimator's name, the options, the table, and the kernel that it may use.
CASES = {
    "gaussian": ("mixture", {}, ROWS, "mixture"),
    "mixture": ("mixture", {"keep_rows": False, "n_neighbors": None}, CURVED, "mixture"),
    "column_mean": ("column_mean", {}, ROWS, None),
    "column_neighbors": ("column_neighbors", {}, WIDE, None),
    "local_ridge": ("neighbors", {}, ROWS, "local_ridge"),
    **{name: ("neighbors", {"method": name}, ROWS, "search") for name in ("rlls", "lls", "knn")},
    "along_time": ("along_time", {"time": 5, "group": 6}, ROWS, None),
    "causal": ("along_time", {"time": 5, "group": 6, "causal": True}, ROWS, None),
    "nearby": ("nearby", {"time": 5, "group": 6}, ROWS, None),
    "nearby_causal": ("nearby", {"time": 5, "group": 6, "causal": True}, ROWS, None),
    "across_units": ("across_units", {"time": 5, "group": 6}, STATIONS, "mixture"),
    "unit_levels": ("unit_levels", {"group": 6}, ROWS, None),
    "censored": ("censored", {"censored": "below"}, ROWS, None),
    "censored_wide": ("censored", {"censored": "below"}, walks(8, 260, 0.1).double(), None),
    "replicates": ("replicates", {"censored": "below"}, SAMPLES, None),
    "censored_units": ("censored", {"censored": "below", "group": 6}, ROWS, None),
}


class Case(NamedTuple):
    estimator: Estimator
    stage: Stage
    read: object
    x: torch.Tensor
    kernel: str | None

    def chunk(self, x=None, backend=None, device="cpu"):
        batch = self.read(self.x if x is None else x).asked.to(torch.device(device))
        runner = Runner(self.stage.to(torch.device(device)), Options(), backend or Backend())
        return runner.encode(batch, len(self.stage.encoding.source), 2**24)


@pytest.fixture(params=CASES, scope="module")
def case(request):
    name, options, table, kernel = CASES[request.param]
    kinds = {"categorical": [0]} if table is ROWS or table is STATIONS else {}
    options = {"n_neighbors": 12, "backend": "torch"} | kinds | options
    fitted = fitted_of(Imputer(**options).fit(table))
    stage = fitted.model.stages[0]
    (estimator,) = (each for each in stage.estimators if each.name == name)
    x = (
        keyed(18, 0.3)
        if table is ROWS or table is STATIONS
        else walks(18, table.shape[1], 0.3).double()
    )
    width = 5 if table is ROWS or table is STATIONS else table.shape[1]
    x[0, :width], x[1] = torch.nan, x[1].nan_to_num(1.0)
    return Case(estimator, stage, fitted.read, x, kernel)


def at_gaps(prediction, chunk):
    """The estimates, the variance and the penalty, with 0 wherever they mean nothing."""
    asked = (~chunk.observed & chunk.evidence.any(1, keepdim=True))[:, None]
    parts = (part for part in prediction[:3] if part is not None)
    return [part.view(len(asked), -1, asked.shape[2]).where(asked, 0.0) for part in parts]


def test_every_listed_estimator_has_a_case():
    listed = (own for own in vars(methods).values() if isinstance(own, methods.Method))
    names = {kind.name for method in listed for kind in method.estimators}
    assert names == {name for name, *_ in CASES.values()}


def test_shapes_and_finite_values_even_for_an_empty_row(case):
    chunk = case.chunk()
    estimates, variance, alpha, remoteness, *_ = case.estimator.predict(chunk)
    assert estimates.shape == (len(case.x), case.estimator.n_estimates, chunk.z.shape[1])
    assert estimates.dtype == torch.float64 and estimates.isfinite().all()
    for part in variance, alpha, remoteness:
        assert part is None or (part.shape == chunk.z.shape and (part >= 0).all())
    assert remoteness is None or (remoteness <= NO_VALUE).all()


def test_a_row_depends_on_no_other_beyond_its_reach(case):
    rows = slice(4, 6) if case.estimator.reach is None else case.x[:, 6] == 2
    if case.estimator.name == "across_units":  # its unit is the whole network
        case = case._replace(x=torch.cat([case.x, case.x + torch.eye(7)[5] * 1e6]))
        rows = slice(len(case.x) // 2)
    together, alone = case.chunk(), case.chunk(case.x[rows])
    expected = [part[rows] for part in at_gaps(case.estimator.predict(together), together)]
    torch.testing.assert_close(at_gaps(case.estimator.predict(alone), alone), expected)


def test_its_fields_are_its_whole_state(case, monkeypatch):
    """A constant of an estimator's own modules may be tuned later, so no fill may depend on one."""
    chunk, copy = case.chunk(), parts.assemble(*parts.flatten(case.estimator))
    parts.check(copy, case.stage.encoding.named_sizes())
    expected = at_gaps(case.estimator.predict(chunk), chunk)
    assert tune_constants(monkeypatch) > 50
    torch.testing.assert_close(at_gaps(copy.predict(chunk), chunk), expected)


def tune_constants(monkeypatch):
    """Change every number that a module of the estimators defines, and count them."""
    shared = {name for name in vars(sys.modules["torchimpute._core.constants"]) if name.isupper()}
    tuned = [
        (module, name, value)
        for path, module in list(sys.modules.items())
        for name, value in (vars(module).items() if "torchimpute._estimators" in path else ())
        if name.isupper() and type(value) in (int, float)
        if name not in {*shared, "NO_VALUE", "SAME_UNIT"}
    ]
    for module, name, value in tuned:
        monkeypatch.setattr(module, name, value + 1 if type(value) is int else 1.5 * value)
    return len(tuned)


def test_gradients_match_finite_differences(case):
    chunk, generator = case.chunk(), torch.Generator().manual_seed(0)
    found = case.estimator.predict(chunk).neighbors  # which a gradient holds fixed
    if found is not None:
        chunk = chunk._replace(batch=chunk.batch._replace(prepared={"neighbors": found}))
    step = torch.randn(chunk.z.shape, generator=generator, dtype=torch.float64) * chunk.evidence
    step = step * chunk.encoding.level.isnan()  # an indicator is never near 0 or 1, only at them

    def total(z):
        return at_gaps(case.estimator.predict(chunk._replace(z=z)), chunk)[0].sin().sum()

    expected = (total(chunk.z + 1e-6 * step) - total(chunk.z - 1e-6 * step)) / 2e-6
    z = chunk.z.clone().requires_grad_()
    if not (result := total(z)).requires_grad:
        assert expected == 0, "its estimates depend on the row, and have no gradient"
        return
    (gradient,) = torch.autograd.grad(result, z)
    assert gradient.isfinite().all()
    assert float((gradient * step).sum()) == pytest.approx(float(expected), rel=1e-3, abs=1e-5)


def test_it_runs_on_another_device(case):
    """Without a reach it reads no value either, which a fake tensor would refuse."""
    chunk = case.chunk()
    if case.estimator.reach is not None:
        expected = case.estimator.predict(chunk).estimates
        with torch.device("meta"):  # where a tensor that was made without a device would be
            assert case.estimator.predict(chunk).estimates.equal(expected)
        return
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor):
        return mode.from_tensor(tensor.to("meta"))

    batch = chunk.batch._replace(x=fake(chunk.batch.x))
    chunk = chunk._replace(batch=batch, z=fake(chunk.z), observed=fake(chunk.observed))
    chunk, estimator = chunk._replace(encoding=chunk.encoding.map(fake)), case.estimator.map(fake)
    with mode:
        assert estimator.predict(chunk).estimates.device.type == "meta"


def test_its_noise_is_standard_and_a_function_of_the_seeds(case):
    chunk, seeds = case.chunk(), mix(torch.arange(400), 1)

    def scores(seeds):
        batch = chunk.batch._replace(row_seeds=mix(torch.arange(len(case.x)), 0), draw_seeds=seeds)
        runner = Runner(case.stage, Options(), Backend())
        ready = chunk._replace(batch=runner.prepare(batch))
        return case.stage.noise(ready, case.stage.predict(ready)).scores.transpose(0, 1)

    found = scores(seeds)[:, ~chunk.observed]
    assert found.mean().abs() < 0.05 and (found.std() - 1).abs() < 0.05
    torch.testing.assert_close(scores(seeds[7:9])[:, ~chunk.observed], found[7:9])


def test_a_kernel_agrees_with_it_and_runs_only_where_it_has_one(case, route):
    device, chunk, ran = torch.device(route["device"]), case.chunk(), set()
    backend = _kernels.choose(Options(**route), device, 1)

    def counted(name, kernel):
        return lambda *arguments: ran.add(name) or kernel(*arguments)

    spied = backend._replace(
        kernels={name: counted(name, k) for name, k in backend.kernels.items()}
    )
    there = case.chunk(None, spied, device)
    found = at_gaps(case.estimator.to(device).predict(there), there)
    torch.testing.assert_close(
        found, at_gaps(case.estimator.predict(chunk), chunk), check_device=False
    )
    assert case.kernel in ran if case.kernel and backend.kernels else not ran
