"""The scores, against NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from torchimpute.metrics import dac, pac, rmse


@pytest.fixture
def tables():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((90, 4)).round(1) * [1, 10, 100, 1]
    missing = rng.random(truth.shape) < 0.3
    return (
        truth,
        np.where(missing, truth + rng.standard_normal(truth.shape).round(1), truth),
        missing,
    )


def test_scores_follow_their_definitions(tables):
    truth, filled, missing = tables
    errors = np.sqrt(((filled - truth) ** 2).sum(0) / missing.sum(0))
    np.testing.assert_allclose(rmse(*tables), errors)
    np.testing.assert_allclose(pac(*tables), 100 * errors / np.ptp(truth, axis=0))
    np.testing.assert_allclose(dac(truth, filled), 100 * ks_2samp(truth, filled).statistic)
    np.testing.assert_allclose(rmse(truth, filled), np.sqrt(((filled - truth) ** 2).mean(0)))


@pytest.mark.parametrize(("score", "count"), [(rmse, 3), (pac, 3), (dac, 2)])
def test_kinds_and_shapes(tables, device, score, count):
    tables = tables[:count]
    expected = score(*tables)
    assert isinstance(expected, np.ndarray)
    found = score(*(torch.tensor(table, device=device).reshape(9, 10, 4) for table in tables))
    torch.testing.assert_close(found, torch.tensor(expected, device=device))
    assert score(*(table[:, 2] for table in tables)) == pytest.approx(expected[2])


@pytest.mark.parametrize(("score", "count"), [(rmse, 3), (pac, 3), (dac, 2)])
def test_unknown_truth_is_left_out(tables, score, count):
    expected = score(*(table[20:] for table in tables[:count]))
    tables[0][:20] = np.nan
    tables[0][:, 3] = expected[3] = np.nan
    np.testing.assert_allclose(score(*tables[:count]), expected)


def test_nothing_to_score_is_nan():
    truth, filled = np.array([[1.0, 5], [2, 5]]), np.array([[1.0, 6], [2, 5]])
    np.testing.assert_equal(rmse(truth, filled, truth != filled), [np.nan, 1])
    np.testing.assert_equal(pac(truth, filled), [0, np.nan])


@pytest.mark.parametrize("unit", [1e-250, 1e250])
def test_extreme_units(tables, unit):
    truth, filled, missing = tables
    np.testing.assert_allclose(rmse(truth * unit, filled * unit, missing), rmse(*tables) * unit)


def test_bad_input(tables):
    truth, filled, missing = tables
    with pytest.raises(ValueError, match=r"filled has shape \(89, 4\)"):
        rmse(truth, filled[1:])
    with pytest.raises(ValueError, match=r"missing has shape \(4,\)"):
        pac(truth, filled, missing[0])
    with pytest.raises(TypeError, match="pass booleans"):
        rmse(truth, filled, missing.astype(int))
    with pytest.raises(ValueError, match="still has a gap at row 1, column 0"):
        dac([1, 2], [1, np.nan])
    with pytest.raises(ValueError, match="truth holds inf"):
        dac([1, np.inf], [1, 2])
    with pytest.raises(ValueError, match="no rows"):
        rmse(truth[:0], filled[:0])
