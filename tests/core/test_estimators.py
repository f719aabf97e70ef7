"""The contract in `estimators/contract.py`, checked on every estimator that a method lists."""

import pytest
import torch
from generators import walks
from torch._subclasses.fake_tensor import FakeTensorMode

from torchimpute import _kernels
from torchimpute._core import parts
from torchimpute._core.backend import Backend
from torchimpute._model.fill import Filler
from torchimpute._model.fit import fit
from torchimpute._model.methods import METHODS
from torchimpute._options import Options

KINDS = {kind.name: (kind, name) for name, method in METHODS.items() for kind in method.estimators}
TABLES = walks(90, 5, 0.1).double(), walks(30, 40, 0.003).double()


@pytest.fixture(params=KINDS, scope="module")
def fitted(request):
    """An estimator, its filler, and rows to fill, from the first table that it applies to."""
    kind, method = KINDS[request.param]
    options = Options(method=method, n_neighbors=12)
    for table in TABLES:
        model, _ = fit(table, [0], options, Backend(), std=True)
        for estimator in model.estimators:
            if type(estimator) is kind:
                x = walks(9, table.shape[1], 0.3).double()
                x[0], x[1] = torch.nan, table[0].nan_to_num()
                return estimator, Filler.prepare(model, options, Backend()), x
    pytest.fail(f"{kind.name} applies to none of the tables")


def chunk(filler, x):
    return filler.find_neighbors(x, len(filler.model.encoding.source), 2**24)


def at_gaps(prediction, rows):
    """The prediction's tensors, with 0 wherever they mean nothing."""
    asked = (~rows.observed & (rows.weights.sum(1, keepdim=True) > 0))[:, None]
    return [
        part.view(len(asked), -1, asked.shape[2]) * asked for part in prediction if part is not None
    ]


def test_shapes_and_finite_values_even_for_an_empty_row(fitted):
    estimator, filler, x = fitted
    rows = chunk(filler, x)
    estimates, *rest = estimator.predict(rows)
    assert estimates.shape == (len(x), estimator.n_estimates, rows.z.shape[1])
    assert estimates.dtype == torch.float64 and estimates.isfinite().all()
    for part in rest:
        assert part is None or (part.shape == rows.z.shape and (part >= 0).all())


def test_a_row_depends_on_no_other(fitted):
    estimator, filler, x = fitted
    together, alone = chunk(filler, x), chunk(filler, x[4:6])
    expected = [part[4:6] for part in at_gaps(estimator.predict(together), together)]
    torch.testing.assert_close(at_gaps(estimator.predict(alone), alone), expected)


def test_its_fields_are_its_whole_state(fitted):
    estimator, filler, x = fitted
    rows, copy = chunk(filler, x), parts.assemble(*parts.flatten(estimator))
    parts.check(copy, {"features": rows.z.shape[1]})
    torch.testing.assert_close(copy.predict(rows), estimator.predict(rows), rtol=0, atol=0)


def test_gradients_are_finite(fitted):
    estimator, filler, x = fitted
    x = x.clone().requires_grad_()
    rows = chunk(filler, x)
    total = at_gaps(estimator.predict(rows), rows)[0].sum() + 0 * rows.z.sum()
    assert torch.autograd.grad(total, x)[0].isfinite().all()


def test_it_runs_on_another_device_without_reading_a_value(fitted):
    estimator, filler, x = fitted
    mode, rows = FakeTensorMode(allow_non_fake_inputs=True), chunk(filler, x)

    def fake(tensor):
        return mode.from_tensor(tensor.to("meta"))

    rows = rows._make((*map(fake, rows[:4]), *rows[4:]))._replace(
        reference=rows.reference.map(fake)
    )
    estimator = estimator.map(fake)
    with mode:
        assert estimator.predict(rows).estimates.device.type == "meta"


def test_a_kernel_agrees_with_it(fitted, route):
    estimator, filler, x = fitted
    device, rows = torch.device(route["device"]), chunk(filler, x)
    backend = _kernels.choose(Options(**route), device, 1)
    there = chunk(Filler.prepare(filler.model.to(device), filler.options, backend), x.to(device))
    found = backend.twin(estimator.name, type(estimator).predict)(estimator.to(device), there)
    expected = at_gaps(estimator.predict(rows), rows)
    torch.testing.assert_close(at_gaps(found, there), expected, check_device=False)
