"""With default settings, no code informs a fill, and a layer is safe in a training loop."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from generators import curved
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchimpute
from torchimpute import Imputer, impute

GAPS = [99, 130, 131, 132, 133]


def series(seed=0):
    """A level near 100 that wanders by tens, and a noisy copy of it."""
    rng = np.random.default_rng(seed)
    level = 100 + rng.normal(size=1200).cumsum()
    return np.c_[level, level + rng.normal(size=1200)]


@pytest.mark.parametrize("code", [-999, -200, 999])
@pytest.mark.parametrize("time", [True, False])
def test_a_later_reading_far_outside_the_fit_informs_no_fill_and_is_reported(code, time):
    truth = series()
    imputer, rows = Imputer(time=time).fit(truth[:900]), truth[900:].copy()
    rows[GAPS, 0], rows[110:120, 1] = np.nan, np.nan
    blank = rows.copy()
    rows[100:130, 0], blank[100:130, 0] = code, np.nan
    with pytest.warns(UserWarning, match="far outside the fitted ones in column 0"):
        found = imputer.explain(rows)
    gaps, expected = np.isnan(rows), imputer.explain(blank)
    np.testing.assert_allclose(found.values[gaps], expected.values[gaps])
    np.testing.assert_allclose(found.std[gaps], expected.std[gaps])
    assert (found.values[100:130, 0] == code).all()
    assert not time or abs(found.values - truth[900:])[GAPS, 0].max() < 5


def test_minus_999_is_a_code_in_a_column_that_was_never_negative_however_wide():
    truth = 20 * (series() - series().min())
    imputer, rows = Imputer().fit(truth[:900]), np.array([[-999, np.nan], [np.nan, np.nan]])
    with pytest.warns(UserWarning, match="far outside"):
        coded, blank = imputer(rows)[:, 1]
    assert coded == blank


def test_a_trend_far_past_the_fit_is_evidence_and_the_advice_on_far_readings_works():
    steps = np.arange(3000.0)[:, None] + np.random.default_rng(0).normal(0, 0.1, (3000, 1)) + 1000.5
    rows = np.where(np.arange(3000)[:, None] % 10 == 5, np.nan, steps)
    with warnings.catch_warnings(action="error"):
        filled = Imputer(time=True).fit(rows[:200])(rows[2000:])
        assert abs(filled - steps[2000:]).max() < 1
        rows[2500] = -999
        named = Imputer(time=True, missing_values=-999).fit(rows[:200])(rows[2000:])
        assert abs(named - steps[2000:]).max() < 1


@pytest.mark.parametrize("code", [-999, 999, -200])
@pytest.mark.parametrize("options", [{"time": True}, {}, {"method": "knn"}], ids=str)
def test_what_is_warned_of_as_a_code_informs_no_fill(code, options):
    x = series(1)
    x[GAPS, 0], x[110:120, 1], x[::17, 1] = np.nan, np.nan, np.nan
    blank = x.copy()
    x[100:130, 0], blank[100:130, 0] = code, np.nan
    with pytest.warns(UserWarning, match=f"like a code.*{code}.*informs no fill") as warned:
        filled = impute(x, **options)
    assert len(warned) == 1 and (filled[100:130, 0] == code).all()
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(filled[np.isnan(x)], impute(blank, **options)[np.isnan(x)])


def test_a_heap_of_zeros_far_below_the_other_values_is_no_code():
    rng = np.random.default_rng(0)
    on = rng.random(600) < 0.7
    volts, lost = on * rng.normal(230, 2, 600), rng.random(600) < 0.2
    with warnings.catch_warnings(action="error"):
        filled = impute(np.c_[on, np.where(lost, np.nan, volts)])
    assert abs(filled[:, 1] - volts).max() < 10


@pytest.mark.parametrize("heap", [9, 500])
def test_a_far_heap_is_a_reading_where_another_column_sets_its_rows_apart(heap):
    rng = np.random.default_rng(0)
    premium = np.arange(300) % 5 == 0
    ordinary = rng.integers(1, 4, 300) if heap == 9 else rng.uniform(10, 50, 300)
    x = np.c_[premium, np.where(premium, heap, ordinary), rng.normal(size=300)]
    x[:20:5, 1] = np.nan
    np.testing.assert_allclose(Imputer().fit(x)(x)[:20:5, 1], heap, rtol=0.02)


def test_rows_of_nines_do_not_set_each_other_apart():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 4, (300, 4)).astype(float)
    x[::5], x[0, 0] = 9, np.nan
    with pytest.warns(UserWarning, match="code for a gap"):
        assert Imputer().fit(x)(x)[0, 0] <= 3


def test_each_call_of_sample_draws_anew_unless_it_is_seeded():
    x = curved(0, 200, 3, 0.15)
    imputer = Imputer().fit(x)
    means = [np.asarray(imputer.sample(x, 1)[0].mean(0)) for _ in range(20)]
    assert len({mean[0] for mean in means}) == 20
    pooled = torchimpute.pool(means, np.full((20, 3), np.nanvar(np.asarray(x), 0) / 200))
    assert (pooled.missing_information > 0.005).all()
    twice = []
    for _ in range(2):
        torch.manual_seed(0)
        twice.append(np.asarray(imputer.sample(x, 1)))
    assert np.array_equal(*twice)


def table(rows, width=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 3, generator=generator) @ torch.randn(3, width, generator=generator)
    return x.sin() + 0.2 * torch.randn(rows, width, generator=generator), generator


@pytest.fixture(scope="module")
def network():
    x, generator = table(300, 40)
    x[:, 7] = x[:, 7].sign()
    x[torch.rand(x.shape, generator=generator) < 0.1] = torch.nan
    return nn.Sequential(Imputer(categorical=[7]).fit(x), nn.Linear(40, 1)), x[:50]


def test_a_moving_average_over_the_state_leaves_the_layer_as_it_is(network):
    model, x = network
    ema, fresh = copy.deepcopy(model), nn.Sequential(Imputer(), nn.Linear(40, 1))
    for _ in range(5):
        for p, q in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
            p.copy_(0.9 * p + 0.1 * q)
    fresh.load_state_dict(ema.state_dict())
    assert ema[0](x).equal(model[0](x)) and fresh[0](x).equal(model[0](x))


@pytest.mark.parametrize(
    "change",
    [lambda t: (t + t + t) / 3, lambda t: t.half() if t.is_floating_point() else t],
    ids=["averaged", "cast"],
)
def test_an_averaged_or_cast_checkpoint_says_why_not_and_the_remedy_works(network, change):
    (model, x), fresh = network, nn.Sequential(Imputer(), nn.Linear(40, 1))
    state = model.state_dict()
    changed = {name: change(tensor) for name, tensor in state.items()}
    with pytest.raises(
        ValueError, match=r"averaged or cast, copy the entries that start with '0\.'"
    ):
        fresh.load_state_dict(changed)
    fresh.load_state_dict(changed | {k: v for k, v in state.items() if k.startswith("0.")})
    assert fresh[0](x).equal(model[0](x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_masked_training_row_does_not_find_itself(route, dtype):
    truth, generator = table(2400)
    x = truth.masked_fill(torch.rand(truth.shape, generator=generator) < 0.1, torch.nan)
    loader = DataLoader(TensorDataset(x[:2000]), 64, shuffle=True, generator=generator)
    layer = Imputer(keep_rows=True, **route).fit(loader)
    mask = torch.rand(400, 8, generator=generator) < 0.3

    def error(rows):
        filled = layer(x[rows].masked_fill(mask, torch.nan).to(dtype))
        return float((filled - truth[rows])[mask].square().mean().sqrt())

    unseen = error(slice(2000, None))
    assert error(slice(400)) == pytest.approx(unseen, rel=0.15)
    layer.eval()
    assert error(slice(400)) < 0.85 * unseen


def test_nor_does_it_where_some_of_its_columns_are_censored():
    x, _ = table(300)
    x[:, 0] = x[:, 0].exp().where(x[:, 0] > -0.5, torch.nan)
    layer = Imputer(censored={0: "below"}).fit(x)
    masked = x.index_fill(1, torch.tensor(3), torch.nan)
    assert not (layer.explain(masked).neighbors == torch.arange(300)[:, None]).any()


def test_only_that_one_donor_is_lost_and_only_where_a_network_is_fed():
    x, generator = table(300)
    x = torch.cat([x, x[:50]]).double()  # some rows twice
    x[300:, 0] = torch.nan
    layer, rows = Imputer().fit(x), torch.arange(60, 160)
    assert layer(x).equal(impute(x)), "a row that was not masked keeps its duplicate"
    masked = x[rows].masked_fill(torch.rand(100, 8, generator=generator) < 0.3, torch.nan)
    assert layer(masked).equal(layer(masked, rows=rows))
    frame = pd.DataFrame(masked.numpy())
    assert layer.encode(frame).numbers.equal(layer.encode(frame, rows=rows).numbers)
    assert np.array_equal(layer(masked.numpy()), impute(masked, x))
    assert layer.eval()(masked).equal(impute(masked, x))
