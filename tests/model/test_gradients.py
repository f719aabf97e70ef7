"""Gradients flow from the filled cells to the observed ones."""

import pytest
import torch
from generators import gappy
from torch.autograd import forward_ad

from torchimpute import Imputer

METHODS = ["auto", "rlls", "lls", "knn"]
NAN = torch.nan


def gradient(imputer, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(imputer(x).sum(), x)[0]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        *((4, {"method": method}) for method in METHODS),
        (4, {"alpha": 0.5, "standardize": False, "add_indicator": True}),
        (7, {"n_neighbors": 5}),  # the K × K side
    ],
    ids=str,
)
def test_gradcheck(route, columns, options):
    imputer = Imputer(**options, **route).fit(gappy(120, columns, 0.1))
    x = gappy(3, columns, 0, seed=1).to(route["device"]).requires_grad_()
    observed = torch.ones_like(x, dtype=torch.bool)
    observed[0, 1] = observed[1, 0] = observed[1, 3] = False
    assert torch.autograd.gradcheck(lambda x: imputer(x, observed), x, nondet_tol=1e-12)
    assert torch.autograd.grad(imputer(x, observed)[0, 1], x)[0][0, [0, 2, 3]].ne(0).all()


def test_second_derivatives(route):
    imputer = Imputer(**route).fit(gappy())
    x = gappy(2, missing=0, seed=1).requires_grad_()
    observed = torch.tensor([[True, False, True, True], [False, True, True, False]])
    assert torch.autograd.gradgradcheck(lambda x: imputer(x, observed), x, nondet_tol=1e-12)


def test_a_linear_law_has_its_own_slopes(route):
    table = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)).double()
    table = torch.cat([table, table @ table.new_tensor([[2.0], [-3.0]])], 1)
    x = table.new_tensor([0.1, 0.2, NAN]).requires_grad_()
    Imputer(**route).fit(table)(x)[2].backward()
    torch.testing.assert_close(x.grad, x.new_tensor([2, -3, 0]), rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore:The reference")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("seed", range(6))
def test_finite_and_zero_at_the_gaps_on_degenerate_tables(route, method, dtype, seed):
    table = gappy([1, 2, 5, 30, 30, 30][seed], 6, [0, 0, 0.3, 0, 0.2, 0.7][seed], seed)
    table = table.round().repeat(3, 1)  # ties, and duplicate neighbours
    table[:, 3], table[:, 4], table[:, 5] = 7.0, table[:, 0] * 1e-3, table[:, 5] * 1e4
    if seed % 2:
        table[:, 2] = NAN
    queries = torch.cat([table[:6], gappy(4, 6, 0.3), 1e4 * gappy(2, 6), table[:1] * NAN])
    queries[:4, :2] = NAN
    queries = queries.clamp(-6e4, 6e4).to(dtype)
    imputer = Imputer(method=method, categorical=[1] * (seed % 3 == 0), **route).fit(table)
    found = gradient(imputer, queries)
    assert found.dtype == dtype
    assert found.isfinite().all()
    assert not found[queries.isnan()].any()


def test_nan_under_the_mask_stays_out_of_the_gradient(route):
    x = gappy(seed=1).nan_to_num(torch.inf).requires_grad_()
    Imputer(**route).fit(gappy())(x, x.isfinite()).sum().backward()
    assert x.grad.isfinite().all()
    assert not x.grad[x.isinf()].any()


def test_neither_values_nor_gradients_depend_on_how_they_are_computed(route):
    x = gappy(60, seed=1)
    imputer, tight = (Imputer(memory_limit=m, **route).fit(gappy()) for m in (None, 2**20))
    assert imputer(x.clone().requires_grad_()).equal(imputer(x))
    torch.testing.assert_close(gradient(tight, x), gradient(imputer, x))


def test_only_the_input_is_kept_for_backward_and_nothing_without_it(route):
    imputer, x, kept = Imputer(**route).fit(gappy()), gappy(seed=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape), lambda t: t):
        assert not imputer(x).requires_grad
        assert kept == []
        assert imputer(x.requires_grad_()).requires_grad
        assert kept == [x.shape]


@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_without_gaps_passes_its_gradient_on(route, rows):
    x = gappy(rows, missing=0)
    assert gradient(Imputer(**route).fit(gappy()), x).equal(torch.ones_like(x))


def test_the_forward_mode_is_refused_rather_than_wrong():
    imputer, x = Imputer().fit(gappy()), gappy(seed=1)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        imputer(forward_ad.make_dual(x, torch.ones_like(x)))
