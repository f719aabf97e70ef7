"""Small tables on which imputers are known to go wrong, each with its right answer."""

import numpy as np
import pytest
import torch
from scipy import stats

from torchimpute import Imputer, impute

_ = np.nan
METHODS = ["auto", "rlls", "lls", "knn"]
every_method = pytest.mark.parametrize("method", METHODS)
few_complete_rows = pytest.mark.filterwarnings("ignore:.*rows are complete")


def last(row, donors, dtype=torch.float64, **options):
    """What fills the row's last cell."""
    return impute(*(torch.tensor(t, dtype=dtype) for t in (row, donors)), **options)[-1].item()


def related(rows=200, columns=5, share=0.2):
    """A table of tens whose columns tell much about each other, and the same with gaps."""
    rng = np.random.default_rng(0)
    truth = 50 + 10 * rng.normal(size=(rows, 1)) + rng.normal(size=(rows, columns))
    return truth, np.where(rng.random(truth.shape) < share, _, truth)


def error(filled, truth, x):
    return np.sqrt(np.mean((filled - truth)[np.isnan(x)] ** 2))


@every_method
def test_empty_column(route, method):
    with pytest.warns(UserWarning, match=r"column 1\b") as caught:
        imputer = Imputer(method=method, **route).fit(np.array([[3, _, 7], [4, _, _], [5, _, 9]]))
    assert len(caught) == 1
    found = imputer.explain(np.array([[4, 42, 8], [4, _, _]]))
    assert found.values[0].tolist() == [4, 42, 8]
    assert found.values[1].tolist() == [4, 0, pytest.approx(8, abs=0.2)]
    assert found.fallback.tolist() == [False, True]


@every_method
@pytest.mark.parametrize("rows", [3, 200])
def test_empty_row(route, method, rows):
    truth = related(rows, 3)[0]
    found = Imputer(method=method, **route).fit(truth).explain(np.array([[_, _, _], [50, 50, _]]))
    np.testing.assert_allclose(found.values[0], truth.mean(0))
    student = stats.t.ppf(0.95, rows - 1) / 1.645 * np.sqrt((rows + 1) / (rows - 1))
    np.testing.assert_allclose(found.std[0], truth.std(0) * (student if rows == 3 else 1))
    assert found.fallback.tolist() == [True, False]
    assert (found.neighbors[0] == -1).all()


@few_complete_rows
@every_method
def test_empty_row_gets_the_observed_means_of_a_table_with_gaps(route, method):
    x = related(30)[1]
    filled = impute(np.full(5, _), x, method=method, **route)
    np.testing.assert_allclose(filled, np.nanmean(x, 0))


@pytest.mark.parametrize("standardize", [True, False])
def test_float32_cancellation(route, standardize):
    donors, options = [[1, 3e5], [2, 1e5], [3, 2e5]], {"standardize": standardize, **route}
    assert last([2.9, _], donors, torch.float32, method="knn", n_neighbors=1, **options) == 200000


@every_method
def test_large_offset(route, method):
    seconds = np.arange(150.0)
    x = np.column_stack([seconds, np.sin(seconds / 9), np.cos(seconds / 23)])
    x[::7, 1] = x[3::14, 0] = _
    offset = [1.7e9, 0, 0]
    moved, plain = (impute(table, method=method, **route) for table in (x + offset, x))
    np.testing.assert_allclose(moved - offset, plain, atol=1e-5)


@pytest.mark.parametrize("bounds", ["auto", None])
def test_exploding_fit(route, bounds):
    highest = 4 if bounds else np.inf
    assert 3 <= last([1, 2.5, _], [[1, 2, 3], [1, 2.001, 4]], bounds=bounds, **route) <= highest


def test_impossible_value(route):
    donors = [[1, 9], [2, 6], [3, 3], [4, 0]]
    assert 0 <= last([7, _], donors, **route) <= 3
    assert last([7, _], donors, bounds=None, **route) < 0
    assert last([7, _], donors, method="lls", **route) == pytest.approx(-9)
    assert last([7, _], donors, method="lls", bounds="observed", **route) == 0
    assert last([7, _], donors, method="lls", bounds=(-2, None), **route) == -2


@every_method
@pytest.mark.parametrize("unit", [1000, 1e-3])
def test_units(route, method, unit):
    donors, row = np.array([[20, 500, 1], [60, 510, 9], [21, 530, 1]]), np.array([20, 512, _])
    expected = last(row, donors, method=method, **route)
    found = last(row * [1, unit, 1], donors * [1, unit, 1], method=method, **route)
    assert found == pytest.approx(expected)


def test_zero_distance(route):
    donors = [[4, 6, 20], [4, 6, 30], [9, 9, 90]]
    assert last([4, 6, _], donors, method="knn", **route) == pytest.approx(25)


def test_thin_overlap(route):
    donors = [[1, _, _, 999], [1.1, 2.1, 3.1, 4]]
    assert last([1, 2, 3, _], donors, method="knn", n_neighbors=1, **route) == pytest.approx(4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_go_to_the_lower_index(route, dtype):
    assert last([2, _], [[1, 10], [3, 30]], dtype, method="knn", n_neighbors=1, **route) == 10
    assert last([2, _], [[3, 30], [1, 10]], dtype, method="knn", n_neighbors=1, **route) == 30


@pytest.mark.parametrize("unit", [3, 7, 11])
def test_neighbours_that_are_all_alike_give_no_slope(route, unit):
    x = np.column_stack([np.repeat([0.1, 0.7, 1.3], 100), related(300)[0][:, 0]])
    assert last([0.3 * unit, _], x * [unit, 1], **route) == pytest.approx(
        last([0.3, _], x, **route)
    )


@every_method
def test_batch_mates(route, method):
    imputer = Imputer(method=method, **route).fit(np.array([[1, 10], [2, 21], [3, 29], [4, 40]]))
    alone, beside = imputer(np.array([[2.5, _]])), imputer(np.array([[2.5, _], [2.5, 900]]))
    assert alone[0, 1] == beside[0, 1] == pytest.approx(25, abs=1)


def test_indicator_width(route):
    truth, x = related()
    imputer = Imputer(add_indicator=True, **route).fit(truth)
    np.testing.assert_array_equal(imputer(truth), np.hstack([truth, np.zeros_like(truth)]))
    np.testing.assert_array_equal(imputer(x)[:, 5:], np.isnan(x))
    assert imputer(x[:0]).shape == (0, 10)


def test_infinity(route):
    with pytest.raises(ValueError, match="inf at row 0, column 1"):
        impute(np.array([[2, np.inf], [3, 5], [4, _]]), **route)


@every_method
def test_category_codes(route, method):
    assert last([2, _], [[1, 0], [3, 2]], method=method, categorical=[1], **route) in (0, 2)


@every_method
def test_empty_batch(route, method):
    imputer = Imputer(method=method, **route).fit(related()[1])
    assert (
        imputer(torch.empty(0, 5)).shape == imputer.explain(torch.empty(0, 5)).std.shape == (0, 5)
    )


@every_method
def test_one_row(route, method):
    assert last([7, _], [[1, 2]], method=method, **route) == 2
    with pytest.warns(UserWarning, match="column 1"):
        assert impute(np.array([[1, _, 3]]), method=method, **route).tolist() == [[1, 0, 3]]


@few_complete_rows
@every_method
def test_one_column(route, method):
    filled = impute(np.array([[1], [_], [2], [6]]), method=method, **route)
    assert filled[1, 0] == pytest.approx(3)


@every_method
def test_a_constant_column_is_filled_exactly_and_changes_little(route, method):
    truth, x = related()
    constant = np.where(np.arange(200) % 9, 0.1, _)
    filled = impute(np.column_stack([x, constant]), method=method, **route)
    assert (filled[:, 5] == 0.1).all()
    assert error(filled[:, :5], truth, x) < 1.1 * error(impute(x, method=method, **route), truth, x)


@pytest.mark.parametrize("method", METHODS[:3])
def test_a_copied_column_is_filled_from_its_copy(route, method):
    truth = np.random.default_rng(0).normal(size=(200, 3))[:, [0, 1, 2, 2]]
    x = truth.copy()
    x[::5, 3] = x[1::10, 0] = _
    filled = impute(x, method=method, bounds=None, **route)
    np.testing.assert_allclose(filled[:, 3], truth[:, 3], atol=0.02 if method == "auto" else 0.1)


@every_method
def test_duplicate_rows(route, method):
    truth = np.repeat(related(3)[0], 90, axis=0)
    x = truth.copy()
    x[::11, 2] = _
    np.testing.assert_allclose(impute(x, method=method, **route), truth, atol=0.02)


@every_method
@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 2.0**115), (np.float64, 2.0**1000)])
def test_extreme_units(route, method, dtype, unit):
    x, units = related()[1].astype(dtype), np.array([unit, 1 / unit, 1, -unit, 1], dtype)
    plain, scaled = (Imputer(method=method, **route).fit(t).explain(t) for t in (x, x * units))
    np.testing.assert_allclose(scaled.values / units, plain.values, rtol=1e-5)
    np.testing.assert_allclose(scaled.std / abs(units), plain.std, rtol=1e-4)


def test_read_only_reversed_and_strided_arrays(route):
    x = related()[1][::-1, ::-2]
    x.flags.writeable = False
    expected = impute(x.copy(), **route)
    np.testing.assert_array_equal(impute(x, **route), expected)
    np.testing.assert_allclose(impute(torch.tensor(x.T.copy()).T, **route), expected)


@few_complete_rows
@every_method
def test_most_cells_missing(route, method):
    truth, x = related(400, 10, 0.8)
    baseline = error(np.nanmean(x, 0), truth, x)
    assert error(impute(x, method=method, **route), truth, x) < 0.6 * baseline


@pytest.mark.parametrize("rows", [40, 600])
@pytest.mark.parametrize("wild", [1e9, -1e9, 1e300])
def test_a_wild_cell_does_not_wreck_the_other_rows(route, rows, wild):
    truth, x = related(rows)
    x[7] = [wild, _, *truth[7, 2:]]
    with pytest.warns(UserWarning, match="far from all the others in column 0"):
        filled = impute(x, **route)
    assert filled[7, 0] == wild
    assert filled[7, 1] == pytest.approx(truth[7, 1], abs=5)
    x[7, 0] = truth[7, 0]
    assert error(filled, truth, x) < 1.1 * error(impute(x, **route), truth, x)


@pytest.mark.filterwarnings("ignore:.*far from all")
def test_a_wild_cell_in_a_nearly_constant_column(route):
    truth, x = related()
    truth[:, 0] = 10
    x[~np.isnan(x[:, 0]), 0] = 10
    x[7, 0] = 1e9
    np.testing.assert_allclose(np.delete(impute(x, **route)[:, 0], 7), 10, atol=1)


def test_a_wild_cell_in_a_query(route):
    truth = related()[0]
    assert last([1e9, 40, 40, 40, _], truth, **route) == pytest.approx(40, abs=2)
