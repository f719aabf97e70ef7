"""Every feature once on a device, against plain torch on the CPU. `pytest --cuda` runs this file.

It has five minutes on a card with cold caches, and most of that is compiling. So a new test should
use a table of 9 to 15 features and the default number of neighbours, whose kernels are at hand.
"""

import pickle

import numpy as np
import pytest
import torch
from generators import curved, intensities, proteins, sensors, surface, with_gaps, with_outages
from torch import nn

from torchimpute import Imputer, evaluate, impute

# A kernel that falls back on torch says so in a RuntimeWarning.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")

X = torch.from_numpy(curved(0, 200, 10, 0.2))


def assert_close(found, expected):
    torch.testing.assert_close(
        found, expected, rtol=1e-4, atol=1e-5, equal_nan=True, check_device=False
    )


@pytest.fixture(scope="module")
def plain():
    return Imputer(backend="torch").fit(X)


def fit_both(x, device, **options):
    """Compare the fills, deviations and draws with the CPU's, and return the fills."""
    there, on_cpu = x.to(device), Imputer(backend="torch", **options)
    imputer = Imputer(**options).to(device).fit(there)
    found, expected = imputer.explain(there), on_cpu.fit(x).explain(x)
    assert found.values.device == there.device and found.values.isfinite().all()
    assert_close((found.values, found.std), (expected.values, expected.std))

    on_cpu.load_state_dict(imputer.state_dict())  # an eigenvector of another sign gives other draws
    draws = imputer.sample(there, 2, generator=torch.Generator().manual_seed(0))
    assert_close(draws, on_cpu.sample(x, 2, generator=torch.Generator().manual_seed(0)))
    assert not draws[0].equal(draws[1])
    return found.values.cpu()


def test_fills_deviations_and_draws(device):
    fit_both(X, device)


def test_auto_runs_the_kernels(device):
    """The same back end gives the same bits, and another rounds differently."""
    x, kernels = X.to(device), "triton" if device.type == "cuda" else "numba"
    auto, named, plain = (impute(x, backend=each) for each in ("auto", kernels, "torch"))
    assert auto.equal(named) and not auto.equal(plain)
    assert_close(auto, plain)


def test_gradients(device, plain):
    layer, gradients = Imputer().to(device).fit(X.to(device)), []
    for imputer, x in (layer, X[:32].to(device, copy=True)), (plain, X[:32].clone()):
        imputer(x.requires_grad_()).square().sum().backward()
        gradients.append(x.grad)
    assert gradients[0].isfinite().all() and not gradients[1].allclose(2 * X[:32].nan_to_num())
    assert_close(*gradients)


def test_a_network_trains_on_draws_under_autocast(device):
    x = X.float().to(device)
    model = nn.Sequential(Imputer(draw=True), nn.Linear(10, 1)).to(device)
    model[0].fit(x)
    with torch.autocast(device.type, torch.bfloat16):
        model(x).square().mean().backward()
        assert not model[0](x).equal(model[0](x))
        under_autocast = model[0].eval()(x)
    assert model[1].weight.grad.isfinite().all() and under_autocast.equal(model[0](x))


@pytest.mark.parametrize("options", [{}, {"categorical": [0]}], ids=str)
def test_a_layer_without_rows_in_a_graph(device, options):
    x = torch.from_numpy(curved(0, 2000, 10))
    x[:, 0] = (x[:, 0] / 2).round()
    x = torch.from_numpy(with_gaps(x.numpy()))
    expected = fit_both(x, device, keep_rows=False, **options)
    if device.type == "cuda":
        layer, batch = Imputer(keep_rows=False, **options).fit(x).to(device), x[:64].to(device)
        layer(batch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            filled = layer(batch)
        batch.copy_(x[64:128])
        graph.replay()
        assert_close(filled, expected[64:128])


def panel(units, steps):
    """Nine readings with outages, then the step and the unit."""
    readings = with_outages(sensors(steps, 9, units), length=4).reshape(-1, 9)
    return torch.from_numpy(np.c_[readings, np.indices((units, steps))[::-1].reshape(2, -1).T])


def test_time(device):
    fit_both(panel(1, 200)[:, :10], device, time=9)


def test_groups(device):
    fit_both(panel(20, 10), device, time=9, group=10)


def test_gradients_through_a_batch_of_series(device):
    x, gradients = torch.from_numpy(with_gaps(sensors(24, 9, 8))), []
    for there, backend in (x.to(device), "auto"), (x, "torch"):
        layer, batch = Imputer(time=True, backend=backend).to(there.device), there[:2].clone()
        layer.fit(there)(batch.requires_grad_()).square().sum().backward()
        gradients.append(batch.grad)
    assert_close(*gradients)


def test_detection_limits(device):
    truth = torch.from_numpy(intensities(200, 10))
    lost = truth < truth.quantile(0.2, 0)
    filled = fit_both(truth.masked_fill(lost, torch.nan), device, censored="below")
    assert (filled <= truth.masked_fill(lost, torch.inf).amin(0))[lost].all()


def test_replicates_of_two_conditions(device):
    table = proteins(3, 200)
    filled = fit_both(torch.from_numpy(2**table.readings), device, censored="below")
    assert filled[np.isinf(table.truth)].log2().median() < 20


def test_a_log_scale_is_found_whatever_the_sign_of_the_nan(device):
    """CUDA sorts a NaN whose sign bit is set first, and the CPU sorts it last."""
    x = torch.from_numpy(with_gaps(intensities(200, 10)))
    fit_both(x.where(~x.isnan(), x.copysign(torch.tensor(-1.0))), device)


def test_categories_orders_and_rules(device):
    x = torch.from_numpy(curved(0, 200, 8))
    x[:, 0], x[:, 1], x[:, 7] = (x[:, 0] / 2).round(), x[:, 1].round(), x[:, 5] + x[:, 6]
    x = torch.from_numpy(with_gaps(x.numpy(), 0.1))
    filled = fit_both(x, device, categorical=[0], ordinal=[1], snap=True)
    assert filled[:, :2].equal(filled[:, :2].round())


def test_saving_moves_between_devices(device, plain, tmp_path):
    imputer = Imputer().to(device).fit(X.to(device))
    imputer.save(tmp_path / "imputer.pt")
    checkpoint = Imputer(backend="torch")
    checkpoint.load_state_dict(imputer.state_dict())
    for loaded in (
        Imputer.load(tmp_path / "imputer.pt", device="cpu", backend="torch"),
        Imputer.load(tmp_path / "imputer.pt", device=device),
        pickle.loads(pickle.dumps(imputer)),
        checkpoint,
    ):
        assert_close(loaded(X), plain(X))
    x = X.to(device)
    assert torch.export.export(imputer, (x,)).module()(x).equal(imputer(x))


def test_the_command_line(device, plain, shell):
    pytest.importorskip("pyarrow")
    np.savetxt("in.csv", X, delimiter=",", header=",".join("abcdefghij"), comments="")
    shell("fit", "in.csv", "-o", "model.pt", "--device", device)
    shell("fill", "in.csv", "-o", "out.csv", "--model", "model.pt", "--device", device)
    assert_close(np.loadtxt("out.csv", delimiter=",", skiprows=1), plain(X).numpy())


def test_an_array_streams_from_the_host_in_small_chunks(device, plain):
    rows = curved(1, 1500, 10, 0.2)
    assert_close(Imputer(device=device, memory_limit=2**24).fit(X)(rows), plain(rows))


def test_deterministic_mode(device, plain):
    x = X.to(device, copy=True).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        layer = Imputer().to(device).fit(x.detach())
        (filled := layer(x)).sum().backward()
        assert layer.sample(x, 2).isfinite().all()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(filled, plain(X))


def test_evaluate(device):
    found, expected = evaluate(X, device=device), evaluate(X, backend="torch")
    assert str(found) == str(expected)


@pytest.mark.parametrize("method", ["rlls", "lls"])
def test_the_papers_methods(device, method):
    reference = curved(1, 200, 10)
    found = impute(X, reference, method=method, device=device)
    assert_close(found, impute(X, reference, method=method, backend="torch"))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_search_is_exact_among_ties_and_in_a_tight_cluster(device, backend):
    """The table is large enough for the tree, and the cluster too tight for the tensor cores."""
    reference = torch.from_numpy(surface(40_000, 10, 3)).double()
    reference[::7], reference[1::7] = reference[::7].round(), 9 + reference[1::7] / 1000
    x = torch.from_numpy(with_gaps(reference[:2000].numpy()))
    options = {"method": "knn", "n_neighbors": 20, "standardize": False}
    imputer = Imputer(**options, backend=backend, device=device).fit(reference).eval()
    found = imputer.explain(x).neighbors[:100]
    for row, neighbors in zip(x, found, strict=False):
        if row.isnan().any():
            distances = (reference - row).square().nansum(1).float()
            assert neighbors.equal(distances.argsort(stable=True)[:20])


def test_a_wide_table(device):
    """It is past every kernel's width, so it compiles little."""
    fit_both(torch.from_numpy(curved(0, 30, 140, 0.1)), device)
