"""In a network: `rows=`, `draw=True`, `encode`, and devices that have no float64."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from generators import gappy, registry
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from torchimpute import Imputer, impute

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("method", ["auto", "knn", "rlls"])
def test_with_rows_no_row_finds_itself(route, method):
    truth = torch.randn(2000, 10, generator=torch.Generator().manual_seed(0))
    layer, ids = Imputer(method=method, keep_rows=True, **route).fit(truth), torch.arange(2000)
    x = truth.index_fill(1, torch.tensor(3), torch.nan)
    leaking, found = layer.eval().explain(x), layer.explain(x, rows=ids)
    assert (leaking.neighbors[:, 0] == ids).all() and not (found.neighbors == ids[:, None]).any()
    assert torch.equal(found.neighbors[:, :-1], leaking.neighbors[:, 1:])
    assert torch.equal(layer(x, rows=ids), found.values)
    for values in found.values, layer.sample(x, 1, rows=ids)[0]:
        assert abs(np.corrcoef(values[:, 3], truth[:, 3])[0, 1]) < 0.08
    assert torch.equal(layer(x, rows=torch.full((2000,), -1)), layer(x))


@pytest.mark.parametrize("count", [4, 80])
def test_leaving_a_row_out_equals_deleting_it(count):
    truth = gappy(count, 4, missing=0)
    x, options = truth[2:3] * torch.tensor([1, torch.nan, 1, 1]), {"standardize": False}
    found = Imputer(method="rlls", **options).fit(truth)(x, rows=[2])
    others = torch.cat([truth[:2], truth[3:]])
    torch.testing.assert_close(found, impute(x, others, method="rlls", **options))


def test_rows_count_in_the_table_whatever_the_reference_kept():
    truth, ids = gappy(300, 4, missing=0), np.arange(300).reshape(3, 100)
    x = truth.index_fill(1, torch.tensor(0), torch.nan).view(3, 100, 4)
    for table in truth, truth.split(64):
        found = Imputer(max_reference=90).fit(table).explain(x, rows=ids)
        assert not (found.neighbors.numpy() == ids[..., None]).any()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 1], "has shape"),
        ([0.0, 1, 2], "whole numbers"),
        ([0, 1, 80], "holds 80"),
        ([0, -2, 1], "-2"),
    ],
)
def test_wrong_rows_are_refused(rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Imputer().fit(gappy())(gappy()[:3], rows=rows)


def test_gradients_with_rows(route):
    truth = gappy(90, 4, missing=0).to(route["device"])
    layer, ids = Imputer(n_neighbors=12, bounds=None, **route).fit(truth), torch.arange(5)
    seen = (torch.arange(4) != ids[:, None] % 4).to(truth.device)
    x = (truth[:5] + 0.01).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: layer(x, seen, rows=ids), x, nondet_tol=1e-9)


def test_draws_are_fresh_in_training_and_seeded_as_dropout_is(route):
    x = gappy().to(route["device"])
    layer, gaps = Imputer(draw=True, **route).fit(x), x.isnan()
    torch.manual_seed(0)
    first, second = layer(x), layer(x)
    torch.manual_seed(0)
    assert torch.equal(layer(x), first) and (first != second)[gaps].float().mean() > 0.9
    assert torch.equal(first[~gaps], x[~gaps])
    state = torch.get_rng_state()
    assert torch.equal(layer.eval()(x), impute(x, **route))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("options", [{}, {"time": True}], ids=str)
def test_a_draw_has_the_gradient_of_its_fill(options):
    x = gappy(120).requires_grad_()
    layer = Imputer(draw=True, **options).fit(x)
    drawn, filled = (torch.autograd.grad(layer.train(mode)(x).sum(), x) for mode in (True, False))
    torch.testing.assert_close(drawn, filled)


def test_workers_draw_afresh_in_each_epoch_and_repeat_with_the_seed():
    x = gappy()
    layer = Imputer(draw=True).fit(x)
    loader = DataLoader([x[:9], x[:9]], None, collate_fn=layer, num_workers=2)
    torch.manual_seed(0)
    batches = [*loader, *loader]
    assert len({batch.sum().item() for batch in batches}) == 4
    torch.manual_seed(0)
    assert torch.equal(next(iter(loader)), batches[0])


def test_draw_is_a_setting_of_the_layer(tmp_path):
    layer = Imputer(draw=True).fit(gappy())
    layer.save(tmp_path / "layer.pt")
    assert repr(layer) == "Imputer(draw=True)"
    assert copy.deepcopy(layer).draw and pickle.loads(pickle.dumps(layer)).draw
    assert not Imputer.load(tmp_path / "layer.pt").draw
    assert Imputer.load(tmp_path / "layer.pt", draw=True).draw
    with pytest.raises(TypeError, match="sample"):
        impute(gappy(), draw=True)


def test_rows_and_draws_under_compile():
    x, ids = gappy().requires_grad_(), torch.arange(80)
    layer = Imputer(draw=True).fit(gappy(missing=0))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for mode in True, False:
        results = []
        for call in layer.train(mode), compiled:
            torch.manual_seed(0)
            y = call(x, rows=ids)
            results.append((y, *torch.autograd.grad(y.square().sum(), x)))
        torch.testing.assert_close(*results)


def test_encode_gives_numbers_codes_and_a_mask():
    frame = registry(200, 3).assign(floor=[30, 10, 20, 10] * 50, name=[f"n{i}" for i in range(200)])
    frame["job"] = frame.job.cat.set_categories(["unused", "j2", "j1", "j0"])
    frame.loc[::7, ["v", "town"]] = None
    layer = Imputer(categorical=["floor"]).fit(frame)
    new = frame.astype({"job": object})
    new.loc[1, ["job", "floor"]] = "pilot", 15
    (numbers, codes, missing), filled = layer.encode(new), layer(new)
    own = frame[list("vwxyz")]
    np.testing.assert_allclose(
        numbers, (filled[own.columns] - own.mean()) / own.std(ddof=0), atol=1e-6
    )
    assert (numbers.dtype, codes.dtype, layer.n_codes) == (torch.float32, torch.long, [4, 4, 4])
    named = [[*c.categories, "pilot"] for c in layer.columns[5:7]] + [[10, 20, 30, 15]]
    spelt = [[words[code] for words, code in zip(named, row, strict=True)] for row in codes]
    assert spelt == filled[["town", "job", "floor"]].to_numpy().tolist()
    assert (missing.numpy() == new.iloc[:, :8].isna()).all(axis=None)


def test_encode_keeps_a_tensors_shape_and_gradient():
    x = gappy(60, 4).view(3, 20, 4).requires_grad_()
    numbers, codes, missing = Imputer().fit(x).encode(x)
    assert (numbers.shape, codes.shape, missing.shape) == ((3, 20, 4), (3, 20, 0), (3, 20, 4))
    assert torch.autograd.grad(numbers.sum(), x)[0].any()


def test_a_code_that_is_not_whole_is_refused():
    kind = pd.Categorical(["b", "c"] * 10, categories=["a", "b", "c"])
    layer = Imputer().fit(pd.DataFrame({"kind": kind, "size": [1.0, 9.0] * 10}))
    assert layer.columns[0].categories == ("b", "c")
    with pytest.raises(ValueError, match=r"0\.5 at row 0 of column 'kind'.*`categories`"):
        layer(torch.tensor([[0.5, torch.nan]]))


class OnMPS(torch.Tensor):
    device = torch.device("mps")


class AppleGPU(TorchFunctionMode):
    """A stand-in for the device: it takes tensors and gives them back, and refuses float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and "mps" in str(args[1]):
            result = args[0].as_subclass(OnMPS)
        else:
            result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu:
            result = result.as_subclass(torch.Tensor)
        if isinstance(result, OnMPS) and result.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        return result


def test_a_device_without_float64_is_served_from_the_cpu():
    x = gappy().float()
    expected = Imputer(add_indicator=True).fit(x)(x)
    with AppleGPU():
        with pytest.raises(TypeError, match="no float64"):
            x.to("mps").double()
        leaf = x.clone().requires_grad_()
        there = leaf.to("mps")
        layer = Imputer(add_indicator=True).fit(there)._apply(lambda tensor: tensor.to("mps"))
        results = [
            layer(there),
            layer.sample(there, 2),
            *layer.explain(there),
            *layer.encode(there),
        ]
        results.append(layer(torch.ones(2, 4, dtype=torch.long).to("mps")))
        assert all(isinstance(result, OnMPS) for result in results)
        assert torch.equal(results[0].cpu(), expected)
        assert torch.autograd.grad(results[0].cpu().sum(), leaf)[0].any()
