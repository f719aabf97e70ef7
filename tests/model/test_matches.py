"""Where a few discrete columns settle another, a gap is filled from the rows that match."""

import numpy as np
import pytest
import torch

import torchimpute
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore")


def experiment(seed=0, rows=1500):
    """Four factors of 4 to 60 values, which are fixed within each run, and a noisy response."""
    rng = np.random.default_rng(seed)
    run = rng.integers(0, 60, rows)
    factors = [rng.normal(size=k)[rng.permutation(60) % k][run] for k in (4, 10, 25, 60)]
    return np.column_stack([*factors, factors[0] + rng.normal(size=rows)])


def latin_square(seed=0, rows=1500):
    """The third column follows from the first two, though neither alone tells anything of it."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 8, (2, rows))
    return np.column_stack([a, b, rng.permutation(8)[(a + b) % 8], rng.normal(size=rows)]) * 1.0


def holed(x, share=0.25, seed=1):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def mean_of_matching_rows(x, factors):
    """For each gap in a factor, the mean of the rows that have all of the row's other factors."""
    filled = np.where(np.isnan(x), np.nanmean(x, 0), x)
    for i, j in zip(*np.nonzero(np.isnan(x[:, :factors])), strict=True):
        known = np.flatnonzero(~np.isnan(x[i, :factors]))
        values = x[(x[:, known] == x[i, known]).all(1), j]
        if not np.isnan(values).all():
            filled[i, j] = np.nanmean(values)
    return filled


def has_matches(imputer):
    return fitted_of(imputer).model.stages[-1].matches is not None


@pytest.mark.parametrize("keep_rows", ["auto", False])
@pytest.mark.parametrize(("table", "factors"), [(experiment, 4), (latin_square, 3)])
def test_fills_are_about_as_good_as_the_mean_of_the_matching_rows(table, factors, keep_rows):
    x = table(rows=3000)
    gappy = holed(x)
    gaps = np.isnan(gappy[:, :factors])
    found = torchimpute.Imputer(keep_rows=keep_rows).fit(gappy).explain(gappy)
    ours, plain = (
        np.abs(filled - x)[:, :factors][gaps]
        for filled in (found.values, mean_of_matching_rows(gappy, factors))
    )
    assert ours.mean() < 1.15 * plain.mean()
    assert np.sqrt(np.mean(ours**2)) < 1.15 * np.sqrt(np.mean(plain**2))
    assert np.mean(ours[plain < 1e-9] < 0.01 * x.std(0).max()) > 0.95
    assert np.mean(ours <= 1.645 * found.std[:, :factors][gaps]) > 0.85


def test_a_category_is_looked_up_too():
    x = latin_square()
    gappy = holed(x, 0.15)
    settled = np.isnan(gappy[:, 2]) & ~np.isnan(gappy[:, :2]).any(1)
    filled = torchimpute.impute(gappy, categorical=[0, 1, 2], keep_rows=False)
    assert np.mean(filled[settled, 2] == x[settled, 2]) > 0.8


def test_a_table_that_nothing_settles_pays_nothing_at_a_fill():
    rng = np.random.default_rng(0)
    x = (2 * rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 6))).round()
    assert not has_matches(torchimpute.Imputer().fit(holed(x)))


def test_matches_survive_units_precision_saving_and_export(tmp_path):
    gappy = holed(experiment())
    imputer = torchimpute.Imputer(keep_rows=False).fit(gappy).eval()
    filled = imputer(gappy)
    assert has_matches(imputer)
    np.testing.assert_allclose(imputer(gappy.astype(np.float32)), filled, atol=1e-4)
    moved = torchimpute.impute(1e3 - 7 * gappy[::-1], keep_rows=False)
    np.testing.assert_allclose((1e3 - moved[::-1]) / 7, filled, atol=1e-5)
    imputer.save(tmp_path / "model.pt")
    np.testing.assert_array_equal(torchimpute.Imputer.load(tmp_path / "model.pt")(gappy), filled)
    np.testing.assert_allclose(imputer.portable()(torch.tensor(gappy)), filled, atol=1e-8)


def test_without_rows_every_group_has_ten():
    x = experiment(rows=1000)
    x[:, :4] = holed(x[:, :4])  # the response keeps every row distinct, so each counts as one
    imputer = torchimpute.Imputer(keep_rows=False).fit(x)
    assert fitted_of(imputer).model.stages[-1].matches.groups[:, 0].min() >= 10


def pairs():
    """Rows in pairs that share a key and a value, and other rows that share nothing."""
    rng = np.random.default_rng(0)
    unit = np.r_[np.arange(300).repeat(3), np.arange(300, 500)]
    key, value = rng.normal(size=(2, 500))[:, unit]
    noise = rng.normal(size=(len(unit), 3))
    return torch.tensor(np.column_stack([key, value, value + noise[:, 0], noise[:, 1:]]))


@pytest.mark.parametrize("named", [False, True])
def test_a_masked_training_row_does_not_match_itself(named):
    x = pairs()
    imputer = torchimpute.Imputer(keep_rows=True).fit(x).train()
    masked = x.index_fill(1, torch.tensor([1]), torch.nan)
    errors = (imputer(masked, **({"rows": torch.arange(len(x))} if named else {})) - x)[:, 1].abs()
    assert errors[:900].mean() < 0.1 and errors[900:].mean() > 0.4
    assert (imputer.eval()(masked) - x)[900:, 1].abs().mean() < 0.1


@pytest.mark.parametrize("training", [False, True])
def test_gradients_agree_with_differences(training):
    x = pairs()
    imputer = torchimpute.Imputer(keep_rows=True).fit(x).train(training)
    rows = torch.tensor([0, 1000, 1001])
    given = {"rows": rows} if training else {}

    def filled(rest):
        gaps = torch.full((3, 1), torch.nan)
        return imputer(torch.cat([x[rows, :1], gaps, rest], 1), **given)[:, 1]

    assert torch.autograd.gradcheck(filled, (x[rows, 2:] + 0.01).requires_grad_(), atol=1e-4)


def test_a_portable_module_with_rows_has_them_too():
    x = pairs().index_fill(1, torch.tensor([2]), 0.0)
    imputer = torchimpute.Imputer(keep_rows=True).fit(x).eval()
    masked = x[::20].index_fill(1, torch.tensor([1]), torch.nan)
    assert has_matches(imputer)
    torch.testing.assert_close(imputer.portable(keep_rows=True)(masked), imputer(masked))


def test_a_factors_lowest_level_is_no_code_for_missing():
    rng = np.random.default_rng(0)
    run = rng.integers(0, 20, 400)
    x = np.c_[np.array([-5, -2.4, -2.3, -2.2, 0])[run % 5], rng.normal(size=(20, 2))[run]]
    gappy = holed(x, 0.1)
    lost = np.isnan(gappy[:, 0]) & (x[:, 0] == -5)
    assert np.median(torchimpute.impute(gappy)[lost, 0]) == pytest.approx(-5, abs=0.05)


def test_a_rare_answer_is_drawn_in_its_share_though_small_groups_agree_on_the_other():
    shares = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        run = rng.integers(0, 150, 600)
        x = np.c_[rng.normal(size=(150, 5))[run], rng.random(600) < 0.12, rng.normal(size=(600, 3))]
        gappy = holed(x, 0.3, seed + 10)
        imputer, gaps = torchimpute.Imputer().fit(gappy), np.isnan(gappy[:, 5])
        fitted_of(imputer).equations = None  # as for a layer, and wherever the fills have the lead
        draws = imputer.sample(gappy, 20, generator=torch.Generator().manual_seed(0))
        if has_matches(imputer):
            shares.append(draws[:, gaps, 5].mean() / np.nanmean(gappy[:, 5]))
    assert np.mean(shares) == pytest.approx(1, abs=0.09)
