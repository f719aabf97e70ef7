"""The interface's promises, on generated tables of every awkward kind.

TORCHIMPUTE_TABLES sets how many tables each route gets. A failure's id is its table's seed.
"""

import os
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch

from torchimpute import Imputer, impute

TABLES = int(os.environ.get("TORCHIMPUTE_TABLES", "40"))
# Rounding, taken for a signal, would change the fills of these tables.
SENSITIVE = {
    197,
    263,
    379,
    449,
    501,
    573,
    936,
    1304,
    1522,
    2048,
    2187,
    2701,
    2977,
    6288,
    7568,
    7792,
    2591,
    7849,
    8062,
}


class Case(NamedTuple):
    x: np.ndarray
    options: dict
    rng: np.random.Generator


def generate(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rows, width = pick(1, 2, 3, 7, 20, 33, 66, 67, 130, 257), pick(1, 2, 3, 4, 5, 6, 9, 17)
    latent = rng.normal(size=(rows, 2))
    x, categorical = np.empty((rows, width)), []
    for j in range(width):
        smooth = latent @ rng.normal(size=2) + pick(0, 0.1, 1) * rng.normal(size=rows)
        kind = pick(*["smooth"] * 4, "ties", "tails", "sparse", "category", "constant", "copy")
        x[:, j] = {
            "smooth": smooth,
            "ties": smooth.round(),
            "tails": smooth + rng.standard_cauchy(rows) ** pick(1, 3),
            "sparse": np.maximum(smooth - 1, 0),
            "category": 3 * smooth.round().clip(-2, 2),
            "constant": 0.1,
            "copy": x[:, j - 1] if j else smooth,
        }[kind]
        categorical += [j] * (kind == "category")
    if pick(True, False, False, False):
        x = x[rng.integers(rows // 3 + 1, size=rows)]
    dtype, standardize = pick(np.float32, np.float64), pick(True, True, True, False)
    reach = pick(0, 0, 3, 15 if dtype == np.float32 else 250)
    x = x * 10.0 ** rng.integers(-reach, reach + 1, width if standardize else 1)
    x[rng.random(x.shape) < pick(0, 0.03, 0.1, 0.2, 0.3, 0.5, 0.8, 0.99)] = np.nan
    options = {
        "method": pick("auto", "auto", "auto", "rlls", "lls", "knn"),
        "n_neighbors": pick(None, None, None, 1, 2, 5, 33),
        "alpha": pick("gcv", "gcv", "gcv", 0.5, (0.01, 1.0)),
        "weights": pick("distance", "uniform"),
        "standardize": standardize,
        "bounds": pick("auto", "auto", "observed", None),
        "categorical": categorical,
        "max_reference": pick(None, None, None, None, 19),
    }
    return Case(x.astype(dtype), options, rng)


def spans(x):
    """Each column's range, or its size if it is constant."""
    low, high = np.fmin.reduce(x.astype(float)), np.fmax.reduce(x.astype(float))
    return np.where(high > low, high - low, np.nan_to_num(abs(high)) + 1e-300)


def assert_same(found, expected, x):
    np.testing.assert_allclose(found / spans(x), expected / spans(x), rtol=1e-4, atol=1e-5)


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1:3][1], random.getstate()


@pytest.mark.parametrize("seed", sorted({*range(TABLES), *SENSITIVE}))
def test_promises(route, seed):
    x, options, rng = generate(seed)
    options, before, states = options | route, x.copy(), random_states()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imputer = Imputer(**options).fit(x)
        at_fit = len(caught)
        found = imputer.explain(x)
        if options["max_reference"]:  # the rows that were not kept are new to the model
            caught[at_fit:] = [w for w in caught[at_fit:] if "far outside" not in str(w.message)]
            imputer.eval()
        assert len(caught) == at_fit <= 1, "a problem with the reference warns once, at fit"
        assert at_fit or not np.isnan(x).all(0).any()
        assert random_states() == states

        check_cells(x, found, options)
        check_explanation(x, found, options)
        check_batches(x, found, imputer, rng)
        check_draws(x, imputer, options)
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            np.testing.assert_array_equal(impute(x, **options), found.values)
        assert_same(impute(x, **options, memory_limit=2**20), found.values, x)
        check_units(x, found, options, rng)
    np.testing.assert_array_equal(x, before)


def check_values(x, values, options):
    observed = ~np.isnan(x)
    assert (type(values), values.shape, values.dtype) == (type(x), x.shape, x.dtype)
    assert values[observed].tobytes() == x[observed].tobytes()
    assert np.isfinite(values).all()
    if options["max_reference"]:  # a column may be empty in the sample
        return
    for j in np.flatnonzero(observed.any(0)):
        seen = x[observed[:, j], j]
        if j in options["categorical"]:
            assert np.isin(values[:, j], seen).all()
        elif options["bounds"] == "observed":
            assert seen.min() <= values[:, j].min() <= values[:, j].max() <= seen.max()


def check_cells(x, found, options):
    check_values(x, found.values, options)
    np.testing.assert_array_equal(found.missing, np.isnan(x))
    scarce = (~np.isnan(x)).sum(0) <= 8 if not options["max_reference"] else True
    assert (np.isfinite(found.std) | scarce).all()
    assert (found.std >= 0).all()
    assert not found.std[~found.missing].any()
    assert np.isnan(found.alpha[~found.missing]).all()


def check_explanation(x, found, options):
    missing = np.isnan(x)
    assert found.fallback[missing.all(1) | missing.all(0).any()].all()
    assert not found.fallback[~missing.any(1)].any()
    assert (found.neighbors[~missing.any(1)] == -1).all()
    for row, neighbors in enumerate(found.neighbors.tolist()):
        neighbors = [index for index in neighbors if index != -1]
        assert len(set(neighbors)) == len(neighbors)
        assert row not in neighbors, "a row is no evidence for itself"


def check_batches(x, found, imputer, rng):
    order = rng.permutation(len(x))
    parts = [imputer(x[part]) for part in np.split(order, [1, 4])]
    assert_same(np.concatenate(parts), found.values[order], x)
    table = torch.tensor(x)
    masked = imputer(table.nan_to_num(torch.inf)[None], observed=~table.isnan()[None])
    assert torch.equal(masked, torch.tensor(found.values)[None])


def check_draws(x, imputer, options):
    for values in imputer.sample(x, 2, generator=torch.Generator().manual_seed(0)):
        check_values(x, values, options)


def check_units(x, found, options, rng):
    if not options["standardize"]:
        return
    x, expected = x.astype(float), found.values.astype(float)
    j = rng.integers(x.shape[1])
    unit, offset = rng.uniform(0.01, 100), rng.normal() * spans(x)[j]
    moved = x.copy()
    moved[:, j] = (x[:, j] + offset) * unit
    filled = impute(moved, **options)
    if not (expected[np.isnan(x[:, j]), j] == 0).all():  # an empty column's constant has no unit
        expected[:, j] = (expected[:, j] + offset) * unit
        assert_same(filled[:, j], expected[:, j], moved[:, j])
    assert_same(*(np.delete(table, j, 1) for table in (filled, expected, x)))


@pytest.mark.parametrize("method", ["auto", "rlls", "lls", "knn"])
def test_thread_count(route, method):
    rng = np.random.default_rng(0)
    x = np.tanh(rng.normal(size=(700, 3)) @ rng.normal(size=(3, 8))).round(2)
    x[rng.random(x.shape) < 0.15] = np.nan
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(impute(x, method=method, **route))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results, x)
