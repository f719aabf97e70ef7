"""Every method, on every route, against the NumPy oracle."""

import numpy as np
import oracle
import pytest
import torch
from generators import curved

from torchimpute import Imputer, _kernels
from torchimpute._core.linalg import gaussian
from torchimpute._core.search.neighbors import Search
from torchimpute._options import Options

PUBLISHED = [
    {"method": "knn"},
    {"method": "knn", "weights": "uniform"},
    {"method": "lls"},
    {"method": "rlls"},
    {"method": "rlls", "alpha": 0.7, "standardize": False},
    {"method": "rlls", "alpha": (0.01, 0.3, 9.0)},
]
KERNELS = {
    ("numba", "auto"): {"local_ridge"},
    ("numba", "rlls"): {"rlls"},
    ("numba", "knn"): {"knn"},
    ("triton", "auto"): {"local_ridge"},
    ("triton", "rlls"): {"solve"},
}
# (reference rows, columns, neighbours): primal, dual, square, and sizes just off powers of two
SIZES = [(131, 5, 17), (67, 19, 7), (33, 9, 8), (1031, 2, 3), (9, 3, 1)]


def tolerance(dtype):
    return {"rtol": 1e-6, "atol": 1e-5 if dtype == np.float32 else 1e-6}


@pytest.fixture
def explain(route, monkeypatch):
    """Fit and explain on the route, and check that its own kernels did the work."""
    choose, ran = _kernels.choose, set()

    def watch(name, kernel):
        return lambda *arguments: ran.add(name) or kernel(*arguments)

    def watched(*arguments):
        backend = choose(*arguments)
        assert backend.name == route["backend"]
        return backend._replace(kernels={n: watch(n, k) for n, k in backend.kernels.items()})

    def run(x, reference, **options):
        imputer = Imputer(**options, **route).fit(reference)
        imputer.explain(x[:1])
        assert ("search" in ran) == (route["backend"] != "torch")
        ran.clear()
        found = imputer.explain(x)
        assert ran >= KERNELS.get((route["backend"], options.get("method", "auto")), set())
        return found, oracle.learnt(imputer)

    monkeypatch.setattr(_kernels, "choose", watched)
    return run


@pytest.fixture
def backend(route):
    return _kernels.choose(Options(**route), torch.device(route["device"]), 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "columns", "k"), SIZES)
@pytest.mark.parametrize("options", PUBLISHED, ids=lambda options: str([*options.values()]))
def test_published_methods(explain, options, rows, columns, k, dtype):
    x, reference = curved(1, 21, columns, 0.3, dtype), curved(2, rows, columns, dtype=dtype)
    reference[2:5, 0] = np.nan  # these rows count for the scales, and are no donors
    found, _ = explain(x, reference, n_neighbors=k, **options)
    values, neighbors = oracle.published(x, reference, n_neighbors=k, **options)
    np.testing.assert_array_equal(found.neighbors, neighbors)
    if k == 1 and options["method"] == "rlls" and "standardize" not in options:
        # One equation gives every λ the same GCV, so any choice is right.
        for row, alpha, expected in zip(x, np.fmax.reduce(found.alpha, 1), values, strict=True):
            expected[:] = oracle.published(row[None], reference, "rlls", 1, np.fmax(alpha, 0))[0]
    np.testing.assert_allclose(found.values, values, **tolerance(dtype))


@pytest.mark.parametrize("options", PUBLISHED[:5], ids=lambda options: str([*options.values()]))
def test_published_methods_with_ties_and_dependent_columns(explain, options):
    rng = np.random.default_rng(0)
    reference = rng.integers(1, 5, (300, 5)).astype(float)
    reference[:, 3] = 2 * reference[:, 2]
    x = np.where(rng.random((40, 5)) < [0, 0.3, 0.2, 0.2, 1], np.nan, reference[:40])
    found, _ = explain(x, reference, n_neighbors=13, **options)
    values, neighbors = oracle.published(x, reference, n_neighbors=13, **options)
    np.testing.assert_array_equal(found.neighbors, neighbors)
    np.testing.assert_allclose(found.values, values, atol=1e-6)


def test_a_large_batch_takes_the_same_answers(explain):
    """Large batches factor their Gram matrices in another way."""
    x, reference = curved(1, 700, 9, 0.25), curved(2, 200, 9, 0.1)
    found, _ = explain(x, reference, method="rlls", n_neighbors=14)
    values, _ = oracle.published(x[::25], reference, "rlls", 14)
    np.testing.assert_allclose(found.values[::25], values, atol=1e-6)
    found, learnt = explain(x, reference)
    np.testing.assert_allclose(found.values[::25], oracle.default(x[::25], learnt)[0], atol=1e-6)


def check_default(explain, x, reference, **options):
    found, learnt = explain(x, reference, keep_rows=True, **options)
    k, relative = options.get("n_neighbors", 64), "alpha" not in options
    values, std, neighbors = oracle.default(x, learnt, k, relative)
    np.testing.assert_array_equal(found.neighbors, neighbors)
    np.testing.assert_allclose(found.values, values, **tolerance(x.dtype))
    np.testing.assert_allclose(found.std, std, **tolerance(x.dtype))
    return learnt


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("share", [0.0, 0.25])
@pytest.mark.parametrize(("rows", "columns", "k"), [*SIZES, (150, 7, 64), (41, 4, 64)])
def test_default_method(explain, rows, columns, k, share, dtype):
    reference = curved(2, rows, columns, share, dtype)
    x = np.vstack([curved(1, 6, columns, 0.3, dtype), reference[:5]])
    check_default(explain, x, reference, n_neighbors=k)


@pytest.mark.parametrize(
    "options", [{"alpha": 0.7}, {"alpha": (0.1, 3.0)}, {"bounds": None}, {"bounds": (1.0, 3.0)}]
)
def test_default_method_with_options(explain, options):
    check_default(explain, curved(1, 11, 6, 0.3), curved(2, 90, 6, 0.2), **options)


@pytest.mark.usefixtures("without_column_neighbors")
def test_default_method_on_a_wide_table(explain):
    reference = curved(2, 23, 70, 0.1)
    learnt = check_default(explain, reference[:4], reference)
    assert learnt["precisions"].size == learnt["relevance"].size == 0


def test_default_method_with_ties_and_categories(explain):
    x = curved(2, 260, 5, 0.2).round()
    check_default(explain, x[:30], x, n_neighbors=19, categorical=[1, 4])


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize(
    ("count", "width", "k"), [(1, 2, 1), (66, 3, 65), (1025, 33, 7), (5003, 2, 5), (4099, 5, 130)]
)
def test_search(backend, route, count, width, k, complete, levels):
    rng = np.random.default_rng(count)
    z, donors = (rng.integers(levels, size=(n, width)) / levels for n in (37, count))
    wanted, known = rng.random(z.shape) < 0.3, rng.random(donors.shape) < 0.7
    wanted[:, 0], wanted[:, 1] = True, False
    z, weights = z * ~wanted, rng.choice([0.25, 1.0], z.shape) * ~wanted
    *question, table, flags = (
        torch.tensor(a, device=route["device"]) for a in (z, weights, wanted, donors, known)
    )
    found = backend.kernel("search", Search)(table, None if complete else flags, k)(
        *question, 2**20
    )
    for i, row in enumerate(found.tolist()):
        near = oracle.search(z[i], weights[i], wanted[i], donors, None if complete else known, k)
        assert row == [*near, *[-1] * (k - len(near))]


@pytest.mark.parametrize("width", [1, 2, 7, 33])
def test_gaussian_conditional(backend, route, width):
    rng = np.random.default_rng(width)
    covariance = np.atleast_2d(np.cov(rng.normal(size=(width, 2 * width + 3))))
    observed = rng.random((19, width)) < np.linspace(0, 1, 19)[:, None]
    z, mean = rng.normal(size=observed.shape) * observed, rng.normal(size=width)
    inputs = z, observed, mean, np.linalg.inv(covariance)
    found = backend.kernel("condition", gaussian.condition)(
        *(torch.tensor(a, device=route["device"]) for a in inputs), width
    )
    rows = [oracle.condition(*row, mean, covariance) for row in zip(z, observed, strict=True)]
    np.testing.assert_allclose(found[0].cpu(), [filled for filled, _ in rows], atol=1e-9)
    np.testing.assert_allclose(found[1].cpu(), sum(spread for _, spread in rows), atol=1e-9)
