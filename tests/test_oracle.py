"""Every method, on every route, against the NumPy oracle."""

import numpy as np
import oracle
import pytest
import torch

from torchimpute import Imputer, _kernels
from torchimpute._options import Options

PUBLISHED = [
    {"method": "knn"},
    {"method": "knn", "weights": "uniform"},
    {"method": "lls"},
    {"method": "rlls"},
    {"method": "rlls", "alpha": 0.7, "standardize": False},
    {"method": "rlls", "alpha": (0.01, 0.3, 9.0)},
]
# (reference rows, columns, neighbours): primal, dual, square, and sizes just off powers of two
SIZES = [(131, 5, 17), (67, 19, 7), (33, 9, 8), (1031, 2, 3), (9, 3, 1)]


def table(seed, rows, columns, share=0.0, dtype=np.float64):
    """Curved, noisy columns in different units. Every row keeps a cell."""
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(columns)
    x = np.sin(rng.normal(size=(rows, 3)) @ mixing.normal(size=(3, columns)) / 2)
    x = (x + 0.1 * rng.normal(size=x.shape) + 1) * mixing.uniform(0.5, 4, columns)
    hidden = rng.random(x.shape) < share
    hidden[np.arange(rows), rng.integers(columns, size=rows)] = False
    return np.where(hidden, np.nan, x).astype(dtype)


def tolerance(dtype):
    return {"rtol": 1e-6, "atol": 1e-5 if dtype == np.float32 else 1e-6}


@pytest.fixture
def explain(route, monkeypatch):
    """Fit and explain on the route, and check that its own stages did the work."""
    choose, ran = _kernels.choose, []

    def watched(*arguments):
        stages = choose(*arguments)

        def watch(stage):
            def call(*arguments, **keywords):
                ran.append((stages.name, stage))
                return getattr(stages, stage)(*arguments, **keywords)

            return call

        return stages._replace(search=watch("search"), estimate=watch("estimate"))

    def run(x, reference, **options):
        imputer = Imputer(**options, **route).fit(reference)
        ran.clear()
        found = imputer.explain(x)
        assert set(ran) == {(route["backend"], "search"), (route["backend"], "estimate")}
        learnt = imputer._fitted.reference.tensors()
        return found, {name: tensor.cpu().numpy() for name, tensor in learnt.items()}

    monkeypatch.setattr(_kernels, "choose", watched)
    return run


@pytest.fixture
def stages(route):
    return _kernels.choose(Options(**route), torch.device(route["device"]), 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "columns", "k"), SIZES)
@pytest.mark.parametrize("options", PUBLISHED, ids=lambda options: str([*options.values()]))
def test_published_methods(explain, options, rows, columns, k, dtype):
    x, reference = table(1, 21, columns, 0.3, dtype), table(2, rows, columns, dtype=dtype)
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
    x, reference = table(1, 700, 9, 0.25), table(2, 200, 9, 0.1)
    found, _ = explain(x, reference, method="rlls", n_neighbors=14)
    values, _ = oracle.published(x[::25], reference, "rlls", 14)
    np.testing.assert_allclose(found.values[::25], values, atol=1e-6)
    found, learnt = explain(x, reference)
    np.testing.assert_allclose(found.values[::25], oracle.default(x[::25], learnt)[0], atol=1e-6)


def check_default(explain, x, reference, **options):
    found, learnt = explain(x, reference, **options)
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
    reference = table(2, rows, columns, share, dtype)
    x = np.vstack([table(1, 6, columns, 0.3, dtype), reference[:5]])
    check_default(explain, x, reference, n_neighbors=k)


@pytest.mark.parametrize(
    "options", [{"alpha": 0.7}, {"alpha": (0.1, 3.0)}, {"bounds": None}, {"bounds": (1.0, 3.0)}]
)
def test_default_method_with_options(explain, options):
    check_default(explain, table(1, 11, 6, 0.3), table(2, 90, 6, 0.2), **options)


def test_default_method_on_a_wide_table(explain):
    reference = table(2, 23, 70, 0.1)
    learnt = check_default(explain, reference[:4], reference)
    assert learnt["precision"].size == learnt["relevance"].size == 0


def test_default_method_with_ties_and_categories(explain):
    x = table(2, 260, 5, 0.2).round()
    check_default(explain, x[:30], x, n_neighbors=19, categorical=[1, 4])


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize(
    ("count", "width", "k"), [(1, 2, 1), (66, 3, 65), (1025, 33, 7), (5003, 2, 5), (4099, 5, 130)]
)
def test_search(stages, route, count, width, k, complete, levels):
    rng = np.random.default_rng(count)
    z, donors = (rng.integers(levels, size=(n, width)) / levels for n in (37, count))
    wanted, known = rng.random(z.shape) < 0.3, rng.random(donors.shape) < 0.7
    wanted[:, 0], wanted[:, 1] = True, False
    z, weights = z * ~wanted, rng.choice([0.25, 1.0], z.shape) * ~wanted
    inputs = z, weights, wanted, donors, np.zeros(0, bool) if complete else known
    found = stages.search(*(torch.tensor(a, device=route["device"]) for a in inputs), k, 2**20)
    for i, row in enumerate(found.tolist()):
        near = oracle.search(z[i], weights[i], wanted[i], donors, None if complete else known, k)
        assert row == [*near, *[-1] * (k - len(near))]


@pytest.mark.parametrize("width", [1, 2, 7, 33])
def test_gaussian_conditional(stages, route, width):
    rng = np.random.default_rng(width)
    covariance = np.atleast_2d(np.cov(rng.normal(size=(width, 2 * width + 3))))
    observed = rng.random((19, width)) < np.linspace(0, 1, 19)[:, None]
    z, mean = rng.normal(size=observed.shape) * observed, rng.normal(size=width)
    inputs = z, observed, mean, np.linalg.inv(covariance)
    found = stages.condition(
        *(torch.tensor(a, device=route["device"]) for a in inputs), width, True
    )
    rows = [oracle.condition(*row, mean, covariance) for row in zip(z, observed, strict=True)]
    np.testing.assert_allclose(found[0].cpu(), [filled for filled, _ in rows], atol=1e-9)
    np.testing.assert_allclose(found[1].cpu(), sum(spread for _, spread in rows), atol=1e-9)
