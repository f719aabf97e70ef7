"""The log scale against SciPy's log-normal, and the choice on tables whose answer is known."""

import numpy as np
import pytest
import torch
from generators import intensities
from scipy.stats import lognorm

from torchimpute._core.backend import Backend
from torchimpute._core.encodings.log_choice import choose_logs
from torchimpute._core.encodings.log_transform import LogTransform

ONE = torch.ones(1, dtype=torch.float64)


def choose(x, censored=False):
    x = torch.tensor(np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x))
    numeric = torch.ones(x.shape[1], dtype=torch.bool)
    found = choose_logs(x, x.nan_to_num(torch.inf).amin(0), numeric, numeric & censored, Backend())
    return found or LogTransform(torch.tensor([], dtype=torch.long), ONE[:0], ONE[:0], ONE[:0])


@pytest.mark.parametrize("mean_share", [0, 1])
@pytest.mark.parametrize("deviation", [1e-4, 0.1, 0.5, 1, 3])
def test_fill_and_std_match_the_log_normal(deviation, mean_share):
    log = LogTransform(torch.tensor([0]), 5 * ONE, 2 * ONE, mean_share * ONE)
    truth = lognorm(deviation, 5, 2 * np.e)
    fill, std = (method(ONE, deviation**2 * ONE).item() for method in (log.fill, log.std))
    if deviation <= 1:
        assert fill == pytest.approx(truth.mean() if mean_share else truth.median())
    covered = truth.cdf(fill + 1.645 * std) - truth.cdf(fill - 1.645 * std)
    assert covered == pytest.approx(0.9, abs=0.005)


def test_forward_is_finite_rising_and_inverted():
    log = LogTransform(torch.tensor([0]), 0 * ONE, ONE, ONE)
    x = torch.tensor([-1e290, -5, 0, 1e-4, 0.01, 7, 1e200, 1e308], dtype=torch.float64)[:, None]
    y = log.forward(x.requires_grad_())
    assert y.isfinite().all()
    assert (y.diff(dim=0) > 0).all()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()
    torch.testing.assert_close(log.inverse(y)[3:-1], x[3:-1])
    assert (log.inverse(y) > 0).all()
    torch.testing.assert_close(log.backward(y)[1:-1], x[1:-1])


@pytest.mark.parametrize("shape", [(600, 8), (40, 600)])
def test_intensities_are_logged_whatever_their_unit_and_offset(shape):
    x = intensities(*shape)
    moved = x * np.logspace(-9, 9, shape[1]) - 1e6 * np.logspace(-9, 9, shape[1])
    first, second = choose(x), choose(moved)
    assert len(first.columns) == shape[1]
    torch.testing.assert_close(first.forward(torch.tensor(x)), second.forward(torch.tensor(moved)))


def test_linear_tables_stay_linear():
    rng = np.random.default_rng(0)
    parts, noise = rng.lognormal(size=(600, 4)), 0.1 * rng.normal(size=(600, 10))
    heavy = rng.standard_t(1.5, (600, 3)) @ rng.normal(size=(3, 10)) + noise
    for x in (np.c_[parts, parts.sum(1)], parts @ rng.random((4, 10)) + noise, heavy, noise):
        assert not len(choose(x).columns)


def test_positive_censored_columns_take_plain_logs():
    log = choose(np.random.default_rng(0).normal([10, 0], 1, (50, 2)), censored=True)
    assert (log.columns.tolist(), log.shift.tolist()) == ([0], [0])


@pytest.mark.parametrize("censored", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 12, 200])
def test_empty_constant_and_copied_columns(rows, censored):
    x = np.c_[intensities(rows, 2)[:, [0, 0, 1]], np.ones(rows), np.full(rows, np.nan)]
    log = choose(x, censored)
    assert log.forward(torch.tensor(x))[:, :4].isfinite().all()
    assert torch.cat([log.shift, log.unit]).isfinite().all()
