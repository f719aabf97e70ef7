"""The estimators for wide tables, against dense NumPy."""

import numpy as np
import pytest
import torch

from torchimpute._core.linalg.factors import Factors
from torchimpute._estimators.columns import search
from torchimpute._estimators.columns.estimator import ColumnNeighbors
from torchimpute._estimators.columns.search import nearest_columns


def holed(x, seed=0):
    """truth, z, observed and hidden, with a fifth of the cells missing."""
    rng = np.random.default_rng(seed)
    x = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)
    observed = rng.random(x.shape) > 0.2
    hidden = observed & (rng.random(x.shape) < 0.1)
    return tuple(torch.tensor(part) for part in (x, x * observed, observed, hidden))


def factors(rows=40, width=70, rank=4, noise=0.3):
    rng = np.random.default_rng(1)
    signal = rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, width))
    return signal + noise * rng.standard_normal((rows, width))


def fitted(z, observed, hidden):
    return ColumnNeighbors.learn(z, observed & ~hidden, hidden).relearn(z, observed)


def complete(model, z, observed):
    return model.regress(z, observed).estimates[:, 0]


def rmse(model, truth, z, observed):
    return float((complete(model, z, observed) - truth)[~observed].square().mean().sqrt())


def test_gaussian_is_the_dense_conditional():
    rng = np.random.default_rng(0)
    loadings, noise = rng.standard_normal((12, 4)), rng.uniform(0.1, 1, 12)
    model = Factors(*map(torch.tensor, (loadings, 0 * loadings, noise)))
    _, z, observed, _ = holed(factors(6, 12))
    mean, covariance = loadings[:, 0], loadings[:, 1:] @ loadings[:, 1:].T + np.diag(noise)
    found = model.decode(model.scores(z, observed)).mean.numpy()
    for row, seen, guess in zip(z.numpy(), observed.numpy(), found, strict=True):
        pull = np.linalg.solve(covariance[seen][:, seen], (row - mean)[seen])
        np.testing.assert_allclose(guess[~seen], (mean + covariance[:, seen] @ pull)[~seen])


@pytest.mark.parametrize("width", [20, 1203])
def test_search_finds_the_most_correlated(width):
    x = factors(15, width, noise=2)
    squares = np.corrcoef(x.T) ** 2 - np.eye(width)
    neighbors, weights = nearest_columns(torch.tensor(x), 5)
    np.testing.assert_array_equal(neighbors, np.argsort(-squares, 1)[:, :5])
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-3)


def test_search_in_a_window(monkeypatch):
    monkeypatch.setattr(search, "WINDOW", 300)
    x = factors(30, 500, noise=5).repeat(2, 1)
    neighbors, _ = nearest_columns(torch.tensor(x), 3)
    np.testing.assert_array_equal(neighbors[:, 0], np.arange(1000) ^ 1)


def test_slopes_are_ridge_on_the_rows_that_observed_the_column():
    _, z, observed, hidden = holed(factors())
    model = fitted(z, observed, hidden)
    assert not model.chained
    gaussian, scores = model.factors, model.factors.scores(z, observed).mean
    filled, scores = z.where(observed, scores @ gaussian.loadings.T), scores[:, :32]
    count = scores.shape[1]
    weights = nearest_columns(filled - scores @ gaussian.loadings[:, :count].T / 2, 32)[1].numpy()
    for j in range(0, 70, 9):
        seen = observed[:, j].numpy()
        design = np.c_[filled[:, model.neighbors[j]].numpy(), scores.numpy()][seen]
        prior = np.r_[model.priors[0] * weights[j], 1, [model.priors[1] / count] * (count - 1)]
        kernel = design * prior @ design.T + float(gaussian.noise[j]) * np.eye(seen.sum())
        slopes = prior * (design.T @ np.linalg.solve(kernel, z[:, j].numpy()[seen]))
        np.testing.assert_allclose(model.slopes[j], slopes, atol=1e-8)


def test_smooth_spectra_are_nearly_exact_on_later_rows():
    rng = np.random.default_rng(0)
    peaks = np.exp(-(((np.linspace(0, 1, 150) - rng.random((8, 1))) / 0.2) ** 2))
    truth, z, observed, hidden = holed(rng.random((70, 8)) @ peaks)
    model = fitted(z[:50], observed[:50], hidden[:50])
    assert rmse(model, truth[50:], z[50:], observed[50:]) < 0.002


def test_twin_columns_fill_each_other():
    truth, z, observed, hidden = holed(factors(50, 100, noise=50).repeat(2, 1))
    errors = complete(fitted(z, observed, hidden), z, observed) - truth
    assert errors[~observed & observed[:, torch.arange(200) ^ 1]].square().mean().sqrt() < 0.3


def test_hidden_cells_do_not_leak():
    truth, z, observed, hidden = holed(factors(40, 200, noise=1e3))
    shown = observed & ~hidden
    errors = complete(ColumnNeighbors.learn(z, shown, hidden), z, shown) - truth
    assert errors[hidden].square().mean() > 0.95 * truth[hidden].square().mean()


def test_order_of_rows_signs_and_batch_change_nothing():
    _, z, observed, hidden = holed(factors())
    estimates, variance = fitted(z, observed, hidden).regress(z, observed)[:2]
    signs = torch.arange(70) % 2 * 2.0 - 1
    other = fitted((z * signs).flip(0), observed.flip(0), hidden.flip(0))
    moved, spread = other.regress((z * signs)[:3], observed[:3])[:2]
    torch.testing.assert_close(moved * signs, estimates[:3], atol=1e-6, rtol=0)
    torch.testing.assert_close(spread, variance[:3], atol=1e-6, rtol=0)


def test_gradients():
    _, z, observed, hidden = holed(factors(12, 9))
    model, rows = fitted(z, observed, hidden), z[:2].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: model.regress(z, observed[:2])[:2], rows)
    assert torch.autograd.gradgradcheck(lambda z: model.regress(z, observed[:2])[:2][0], rows)
    torch.testing.assert_close(
        model.regress(rows, observed[:2])[:2], model.regress(z[:2], observed[:2])[:2]
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (2, 1100), (30, 1), (3, 2), (20, 40)])
@pytest.mark.parametrize("kind", ["plain", "copies", "constant", "empty", "sparse", "unjudged"])
def test_degenerate_tables(shape, kind):
    x = factors(*shape)
    x = {"copies": x[:, :1].repeat(shape[1], 1), "constant": 0 * x}.get(kind, x)
    _, z, observed, hidden = holed(x)
    if kind in ("empty", "sparse"):
        observed[kind == "sparse" :] = False
    hidden &= observed & (kind != "unjudged")
    estimates, variance = fitted(z * observed, observed, hidden).regress(z * observed, observed)[:2]
    assert estimates.abs().max() < 100
    assert (variance.isfinite() & (variance > 0)).all()
