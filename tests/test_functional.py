"""The building blocks, against the oracle."""

import numpy as np
import oracle
import pytest
import torch

from torchimpute.functional import masked_distances, nearest_neighbors, ridge_gcv


def holed(seed, rows, columns, levels=None):
    rng = np.random.default_rng(seed)
    x = rng.integers(levels, size=(rows, columns)) if levels else rng.normal(size=(rows, columns))
    return np.where(rng.random(x.shape) < 0.4, np.nan, x)


@pytest.mark.parametrize("limit", [None, 2**20])
@pytest.mark.parametrize("levels", [None, 3])
def test_distances_and_neighbours(device, limit, levels):
    x, reference = holed(0, 27, 4, levels), holed(1, 401, 4, levels)
    x[3] = np.nan
    expected = oracle.masked_distances(x, reference)
    x, reference = torch.tensor(x, device=device), torch.tensor(reference, device=device)
    found = masked_distances(x, reference, memory_limit=limit)
    np.testing.assert_allclose(found.cpu(), expected, rtol=1e-9)
    distances, indices = nearest_neighbors(x, reference, 7, memory_limit=limit)
    np.testing.assert_allclose(distances.cpu(), np.sort(expected)[:, :7], rtol=1e-6)
    for row, found in zip(expected, indices.tolist(), strict=True):
        assert found == [*oracle.nearest(row**2, 7), *[-1] * 7][:7]


def test_a_row_is_not_its_own_neighbour():
    found = nearest_neighbors(np.array([[0.0], [0], [5]]), n_neighbors=9)
    assert found.indices.tolist() == [[1, 2], [0, 2], [0, 1]]
    assert found.distances.tolist() == [[0, 5], [0, 5], [5, 5]]


@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e12)])
def test_distances_survive_units_and_offsets(unit, offset):
    x = holed(2, 30, 5, 9)
    x[::2, 0] += 1e9  # no single centre serves both halves
    expected, moved = oracle.masked_distances(x, x), x * unit + offset
    np.testing.assert_allclose(masked_distances(moved), expected * unit, rtol=1e-6)
    np.fill_diagonal(expected, np.inf)
    found = nearest_neighbors(moved).distances
    np.testing.assert_allclose(found, np.sort(expected)[:, :5] * unit, rtol=1e-6)


def test_shapes_and_dtypes():
    x = torch.tensor(holed(3, 6, 4), dtype=torch.float32)
    found = masked_distances(x.reshape(2, 3, 4), x)
    assert (found.shape, found.dtype) == ((2, 3, 6), torch.float32)
    assert masked_distances(x[:0], x).shape == (0, 6)
    assert nearest_neighbors(x[0], x, 2).indices.shape == (2,)
    assert nearest_neighbors(x, x[:0]).indices.shape == (6, 0)
    assert nearest_neighbors(x[:1]).indices.shape == (1, 0)


def test_gradients():
    x, reference = (torch.tensor(holed(seed, 4, 12), requires_grad=True) for seed in (4, 5))
    assert torch.autograd.gradcheck(masked_distances, (x, reference))
    assert torch.autograd.gradcheck(lambda a: nearest_neighbors(a, reference, 2).distances, x)
    masked_distances(x).sum().backward()
    assert x.grad.isfinite().all()
    a, b = (t.detach().nan_to_num().T.requires_grad_() for t in (x, reference))
    assert torch.autograd.gradcheck(lambda a, b: ridge_gcv(a, b, 0.3).coefficients, (a, b))


@pytest.mark.parametrize("alpha", ["gcv", 0.5, (0.01, 1, 100)])
@pytest.mark.parametrize(("equations", "columns"), [(15, 4), (6, 6), (5, 13), (9, 1)])
def test_ridge(device, equations, columns, alpha):
    rng = np.random.default_rng(equations)
    a = rng.normal(size=(2, 12, equations, columns))
    b = a @ rng.normal(size=(columns, 3)) + rng.normal(size=(2, 12, equations, 3))
    found = ridge_gcv(torch.tensor(a, device=device), torch.tensor(b, device=device), alpha)
    for at in np.ndindex(2, 12):
        coefficients, chosen = oracle.ridge_gcv(a[at], b[at], alpha)
        np.testing.assert_allclose(found.coefficients[at].cpu(), coefficients, atol=1e-5)
        assert oracle.gcv(a[at], b[at], found.alpha[at].item()) == pytest.approx(
            oracle.gcv(a[at], b[at], chosen)
        )


@pytest.mark.parametrize("unit", [1, 1e-120, 1e120])
def test_ridge_with_one_problem_and_one_target(unit):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(20, 3))
    b = a.sum(1) + rng.normal(size=20)
    coefficients, alpha = oracle.ridge_gcv(a, b)
    found = ridge_gcv(a * unit, b * unit)
    np.testing.assert_allclose(found.coefficients, coefficients)
    np.testing.assert_allclose(found.alpha, alpha * unit**2)


def test_bad_input():
    x = np.ones((5, 3))
    with pytest.raises(ValueError, match="x has 3 columns and reference has 2"):
        masked_distances(x, x[:, :2])
    with pytest.raises(ValueError, match="reference holds inf"):
        nearest_neighbors(x, x * np.inf)
    for count in (0, None):
        with pytest.raises(ValueError, match=f"n_neighbors={count}"):
            nearest_neighbors(x, n_neighbors=count)
    with pytest.raises(ValueError, match=r"targets has shape \(4, 3\)"):
        ridge_gcv(x, x[1:])
    with pytest.raises(ValueError, match="must be finite"):
        ridge_gcv(x, x * np.nan)
    with pytest.raises(ValueError, match="alpha=-1"):
        ridge_gcv(x, x, -1)
