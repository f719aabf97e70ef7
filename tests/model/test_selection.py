"""`fit` pays only for what lowers the error on hidden cells, and its cost is bounded."""

import numpy as np
import pytest
import torch
from generators import surface, with_gaps
from torch._subclasses.fake_tensor import FakeTensorMode

from torchimpute import Imputer, impute
from torchimpute._core.seeded import sort_keys
from torchimpute._estimators.neighbors import fitting
from torchimpute._model import fitted, thinning
from torchimpute._runtime import threads
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def linear(rows):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 4)) @ rng.normal(size=(4, 10)) + rng.normal(size=(rows, 10))


def twins(rows):
    """Unrelated columns, and each row thrice with a little noise: only neighbours can tell."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows // 3, 10)).repeat(3, 0) + 0.01 * rng.normal(size=(rows, 10))


def sizes(x, **options):
    model = fitted_of(Imputer(**options).fit(with_gaps(x))).model
    donors = len(model.reference.donors) if model.reference else 0
    return len(model.stages[0].estimators[0].components), donors


def test_a_linear_table_gets_one_component_and_no_rows():
    assert sizes(linear(8000)) == (1, 0)


def test_a_curved_table_gets_local_components():
    truth = surface(8000, 10, 3)
    x = with_gaps(truth)
    assert sizes(truth, keep_rows=False)[0] > 16
    errors = [np.std(impute(x, keep_rows=own) - truth) for own in (False, True)]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("options", [{"keep_rows": True}, {"n_neighbors": 20}], ids=str)
def test_rows_that_are_asked_for_are_all_kept(options, monkeypatch):
    monkeypatch.setattr(fitting, "FIRST_DONORS", 500)
    assert sizes(linear(3000), **options)[1] == 3000


def test_donors_grow_while_they_gain_and_no_further_than_the_limit(monkeypatch):
    monkeypatch.setattr(fitting, "FIRST_DONORS", 500)
    assert sizes(twins(6000))[1] == 6000
    monkeypatch.setattr(fitting, "MOST_LEARNT", 2000)
    assert sizes(twins(6000))[1] == 2000


def test_one_column_that_gains_is_not_lost_among_those_that_cannot():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(6000, 12))
    truth[:, 0] = truth[:, 1] ** 2
    x = with_gaps(truth, 0.1)
    asked = np.isnan(x[:, 0]) & ~np.isnan(x[:, 1])
    assert np.std((impute(x) - truth)[asked, 0]) < 0.4 * truth[:, 0].std()


def test_deviations_follow_the_noise_where_the_mean_is_linear():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0, 1, (2, 4000))
    table = np.c_[a, b, b + (0.03 + 0.3 * a) * rng.normal(size=4000)]
    std = Imputer().fit(table).explain(table * [1, 1, np.nan]).std[:, 2]
    assert std[a > 0.8].mean() > 2 * std[a < 0.2].mean()


def test_the_sample_of_a_long_table_misses_no_column_category_or_extreme(monkeypatch):
    for module in fitted, thinning:
        monkeypatch.setattr(module, "MOST_LEARNT", 2000)
    monkeypatch.setattr(thinning, "ENOUGH_VALUES", 100)
    monkeypatch.setattr(thinning, "BLOCK_CELLS", 9000)
    truth = linear(40_000)
    truth[:, 0], truth[:, 1] = truth[:, 2] > 0, 5 * truth[:, 3]
    truth[-3:, 0] = 7
    x = with_gaps(truth)
    x[60:, 1], x[-3:, 0] = np.nan, 7
    rows = thinning.learnt_rows(torch.tensor(x), [0]).numpy()
    assert 2000 < len(rows) < 2400 and abs(rows.mean() / len(x) - 0.5) < 0.03
    for end in np.nanmin, np.nanmax:
        np.testing.assert_array_equal(end(x[rows], 0), end(x, 0))
    assert {*np.flatnonzero(~np.isnan(x[:, 1])), 39_997, 39_998, 39_999} <= {*rows}
    imputer = Imputer(categorical=[0]).fit(x)
    assert len(fitted_of(imputer).model.summary.levels[0]) == 3
    assert np.corrcoef(imputer(x)[:, 1], truth[:, 1])[0, 1] > 0.7


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"categorical": [0]}, {"ordinal": [0]}], ids=str)
def test_a_layer_without_rows_reads_no_value_and_has_fixed_shapes(device, options):
    """A fake tensor raises if it is read, or if a shape depends on its values."""
    table = surface(3000, 6, 2)
    table[:, 0], table[:, 1] = table[:, 0].round(), np.exp(3 * table[:, 1])
    layer = Imputer(keep_rows=False, **options).fit(with_gaps(table)).eval()
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(4, 64, 6, device=device, requires_grad=True)
        filled = layer(x)
        assert (filled.shape, filled.device) == (x.shape, x.device)
        assert layer.encode(x.detach())[2].shape == x.shape


def test_keys_are_sorted_stably():
    keys = torch.randint(-300, 300, (1000,))
    torch.testing.assert_close(sort_keys(keys), tuple(keys.sort(stable=True)))


def test_the_kernels_borrow_torchs_threads_and_give_them_back():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(KeyError), threads.lent_to_kernels(True):
            assert (torch.get_num_threads(), threads.for_kernels()) == (1, 3)
            raise KeyError
        assert (torch.get_num_threads(), threads.for_kernels()) == (3, 3)
    finally:
        torch.set_num_threads(before)
