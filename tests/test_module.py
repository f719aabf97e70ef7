"""`Imputer` behaves like one of torch's own modules."""

import copy
import dataclasses
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import needs_cuda
from generators import gappy
from torch import nn

import torchimpute
from torchimpute import Imputer, impute
from torchimpute._options import Options
from torchimpute.sklearn import LLSImputer


@pytest.fixture
def imputer(route):
    return Imputer(**route).fit(gappy())


@pytest.mark.parametrize("leading", [(), (12,), (3, 4), (2, 1, 6), (0,), (3, 0)])
@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_any_leading_dimensions(imputer, leading, kind):
    rows = gappy(12, missing=0.4, seed=1)[: int(np.prod(leading))]
    x = kind(rows.reshape(*leading, 4))
    filled, found = imputer(x), imputer.explain(x)
    assert type(filled) is type(x)
    np.testing.assert_array_equal(filled, imputer(rows).reshape(x.shape))
    np.testing.assert_array_equal(found.values, filled)
    assert found.std.shape == found.missing.shape == found.alpha.shape == x.shape
    assert found.fallback.shape == found.neighbors.shape[:-1] == leading
    assert imputer.sample(x, 3).shape == (3, *x.shape)


@pytest.mark.parametrize("junk", [0.0, 1e30, torch.inf, torch.nan])
def test_what_lies_under_the_mask_is_never_read(route, junk):
    x = gappy()
    observed, dirty, expected = ~x.isnan(), x.nan_to_num(junk), impute(x, **route)
    dirty[~observed] = junk
    assert impute(dirty, observed=observed, **route).equal(expected)
    assert Imputer(**route).fit(dirty, observed)(dirty, observed=observed.numpy()).equal(expected)
    masked = np.ma.masked_array(dirty.numpy(), ~observed.numpy())
    np.testing.assert_array_equal(impute(masked, **route), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(imputer, dtype):
    x = gappy(seed=1).to(dtype)
    assert imputer(x).dtype == imputer.explain(x).std.dtype == imputer.sample(x, 1).dtype == dtype
    assert imputer(x).equal(imputer(x.double()).to(dtype))


def test_casting_a_model_does_not_damage_the_reference(route):
    table = gappy() * 100 + torch.tensor([70000, 0, 0, 0])
    model = nn.Sequential(Imputer(**route).fit(table), nn.Linear(4, 1))
    before = model[0](table)
    assert model.half()[1].weight.dtype == torch.float16
    assert model.bfloat16().to(torch.float32).type(torch.float16)[0](table).equal(before)
    row = torch.tensor([torch.nan, 1, 2, 3], dtype=torch.float16)
    assert model[0](row)[0] == torch.finfo(torch.float16).max


@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(route, autocast, dtype):
    x = gappy().to(route["device"], dtype)
    x[:, 3] = x[:, 3].sign().where(~x[:, 3].isnan(), torch.nan)

    def run():
        imputer = Imputer(add_indicator=True, categorical=[3], **route).fit(x)
        leaf = x.clone().requires_grad_()
        imputer(leaf).sum().backward()
        draws = imputer.sample(x, 2, generator=torch.Generator().manual_seed(0))
        return imputer(x), imputer.explain(x).std, draws, leaf.grad

    with torch.autocast(route["device"], autocast):
        inside = run()
    torch.testing.assert_close(inside, run(), rtol=0, atol=0)


def test_what_was_fitted_or_loaded_in_inference_mode_can_be_trained_through(route):
    x, loaded = gappy(), Imputer(**route)
    with torch.inference_mode():
        fitted = Imputer(**route).fit(x.clone())
        loaded.load_state_dict(fitted.state_dict())
        expected = fitted(x.clone())
    for imputer in (fitted, loaded):
        filled = imputer(x.requires_grad_())
        assert filled.equal(expected)
        assert torch.autograd.grad(filled.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent(imputer, clone):
    x, twin = gappy(seed=1), clone(imputer)
    expected = imputer(x)
    imputer.fit(gappy(seed=2))
    assert twin(x).equal(expected)
    assert not imputer(x).equal(expected)


def test_fit_keeps_no_view_of_its_table(route):
    table, x = gappy(missing=0), gappy(seed=1)
    imputer = Imputer(standardize=False, **route).fit(table)
    expected = imputer(x)
    table.zero_()
    assert imputer(x).equal(expected)


def test_threads_share_one_imputer(imputer):
    batches = [gappy(seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(imputer, batches))
    torch.testing.assert_close(together, [imputer(batch) for batch in batches], rtol=0, atol=0)


@needs_cuda
def test_the_reference_follows_the_device_unless_the_option_pins_it():
    def home(module):
        return module.state_dict()["reference.donors"].device.type

    x = gappy()
    imputer = Imputer().fit(x)
    expected = imputer(x)
    torch.testing.assert_close(imputer(x.cuda()), expected.cuda())
    assert home(imputer) == "cpu"
    assert home(imputer.cuda()) == "cuda"
    torch.testing.assert_close(imputer(x), expected)
    assert home(imputer.cpu()) == "cpu"
    assert home(Imputer().cuda().fit(x)) == "cuda"
    assert home(Imputer(device="cpu").fit(x.cuda()).cuda()) == "cpu"


def test_a_device_that_cannot_compute_does_not_take_the_reference(imputer):
    x = gappy(seed=1)
    expected = imputer(x)
    assert imputer.to("meta").to_empty(device="cpu").share_memory()(x).equal(expected)


def test_draws_with_a_generator_follow_it_and_never_the_global_state(imputer):
    def draws(seed, *given):
        generator = torch.Generator().manual_seed(seed)
        return imputer.sample(given[0], 2, *given[1:], generator=generator)

    x, state = gappy(seed=1), torch.get_rng_state()
    first = draws(0, x)
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    assert draws(0, x).equal(first) and not draws(5, x).equal(first)
    assert draws(0, x.nan_to_num(), ~x.isnan()).equal(first)


@pytest.mark.parametrize("call", [impute, Imputer().fit, LLSImputer().fit_transform])
def test_one_warning_points_at_the_caller(call):
    x = gappy().numpy()
    x[:, 1], x[0, 2] = np.nan, 1e12
    with pytest.warns(UserWarning, match="no value in column 1.*others in column 2") as caught:
        call(x)
    assert [warning.filename for warning in caught] == [__file__]


def test_filling_does_not_warn_again():
    x = gappy().index_fill(1, torch.tensor(1), torch.nan)
    with pytest.warns(UserWarning, match=r"too few complete rows \(\d+\) for method='rlls'"):
        imputer = Imputer(method="rlls", n_neighbors=70).fit(x)
    with warnings.catch_warnings(action="error"):
        assert imputer(x).isfinite().all()


def test_repr_shows_the_chosen_options():
    assert repr(Imputer()) == "Imputer()"
    assert repr(Imputer(method="knn", n_neighbors=3)) == "Imputer(method='knn', n_neighbors=3)"


@pytest.mark.parametrize("front", [impute, Imputer, LLSImputer])
def test_help_lists_every_option(front):
    assert all(f"\n    {field.name}: " in front.__doc__ for field in dataclasses.fields(Options))


def test_importing_and_filling_load_no_extra():
    code = """
import sys, torch
before = set(sys.modules)
import torchimpute
x = torch.tensor([[1, 2], [2, torch.nan], [3, 6]], requires_grad=True)
torchimpute.impute(x, backend="torch").sum().backward()
heavy = "sklearn pandas polars pyarrow narwhals numba triton matplotlib scipy.stats torch._dynamo"
assert not (loaded := set(heavy.split()) & set(sys.modules) - before), loaded
assert torchimpute.sklearn.LLSImputer
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not hasattr(torchimpute, "anything_else")
