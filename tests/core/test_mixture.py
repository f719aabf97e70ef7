"""The mixture against a NumPy oracle that works from covariances, and its kernels against torch."""

import numpy as np
import oracle
import pytest
import torch
from generators import curved, intensities, surface, with_gaps
from mixtures import random_mixture

from torchimpute import Imputer, _kernels
from torchimpute._core.linalg import stacked
from torchimpute._estimators.mixture.components import Components
from torchimpute._options import Options
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


SIZES = [(1, 1), (1, 9), (3, 2), (8, 8), (9, 7), (33, 16), (70, 35)]


@pytest.mark.parametrize(("count", "width"), SIZES)
@pytest.mark.parametrize("every_feature", [False, True])
def test_estimates_and_variances_are_the_oracles(route, count, width, every_feature):
    components, z, observed = random_mixture(count, width)
    z, observed = z[observed.any(1)], observed[observed.any(1)]
    device, n_gaps = torch.device(route["device"]), width if every_feature else max(1, width - 1)
    run = _kernels.choose(Options(**route), device).kernel("mixture", Components.estimate)
    found = run(components.to(device), z.to(device), observed.to(device), n_gaps, True)
    learnt = {name: np.asarray(own) for name, own in vars(components).items()}
    for row, (values, seen) in enumerate(zip(z.numpy(), observed.numpy(), strict=True)):
        for own, expected in zip(found, oracle.mixture(values, seen, learnt), strict=True):
            np.testing.assert_allclose(own[row].cpu()[..., ~seen], expected[..., ~seen], 1e-7, 1e-9)


@pytest.mark.parametrize(("count", "width"), SIZES)
def test_the_kernels_e_step_is_torchs(count, width):
    components, z, observed = random_mixture(count, width)
    z, observed = z[observed.any(1)], observed[observed.any(1)]
    kernel = _kernels.choose(Options(backend="numba"), z.device).kernels["expect"]
    expected = components.expect(z, observed, width)
    torch.testing.assert_close(kernel(components, z, observed, width), expected)
    assert 0.8 * len(z) < expected[0].sum() < len(z)


@pytest.mark.parametrize("n", [1, 5, stacked.MOST_ELIMINATED + 1])
def test_stacked_systems_are_solved_over_their_used_unknowns(n):
    rng = np.random.default_rng(n)
    factors, right, used = (
        rng.normal(size=(7, n, n + 2)),
        rng.normal(size=(7, n)),
        rng.random((7, n)) < 0.7,
    )
    matrices = factors @ factors.mT
    stack = torch.tensor(matrices).permute(1, 2, 0)
    found = stacked.solve(lambda *at: stack[at], torch.tensor(right.T), torch.tensor(used.T), True)
    for i, own in enumerate(used):
        block, inverse = matrices[i][np.ix_(own, own)], np.zeros((n, n))
        inverse[np.ix_(own, own)] = np.linalg.inv(block)
        np.testing.assert_allclose(found.solution[:, i], inverse @ right[i], atol=1e-9)
        np.testing.assert_allclose(found.root[..., i].T @ found.root[..., i], inverse, atol=1e-9)
        assert found.quadratic[i] == pytest.approx(right[i] @ inverse @ right[i])
        assert found.log_determinant[i] == pytest.approx(np.linalg.slogdet(block)[1])


def test_a_fill_does_not_jump_where_the_candidates_change():
    components, z, _ = random_mixture(70, 4)
    path = z[1] + torch.linspace(0, 1, 20_001).double()[:, None] * (z[2] - z[1])
    observed = torch.tensor([True, True, True, False]).expand(len(path), -1)
    chosen = components.given(path, observed, 1).chosen.sort().values
    steps = components.estimate(path, observed, 1, False)[0][:, 1, 3].diff()
    assert len(chosen.unique(dim=0)) > 3 and steps.abs().max() < 0.003


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("table", [surface(3000, 7, 2), intensities(3000, 7), curved(0, 40, 3)])
def test_the_kernel_for_a_whole_stage_is_the_pipeline(table, dtype):
    x = torch.tensor(with_gaps(np.c_[table, np.full(len(table), 2.0)]), dtype=dtype)
    imputer = Imputer(keep_rows=False, backend="numba").fit(x)
    plain = Imputer(backend="torch")
    plain.load_state_dict(imputer.state_dict())
    x[0], x[1, 1:], x[2, 0], x[3, 1], x[4, 2] = torch.nan, torch.nan, 1e30, -999, -0.001
    kernel = _kernels.choose(Options(backend="numba"), x.device).kernels["fill"]
    found = kernel(fitted_of(imputer).model.stages[0], x)
    torch.testing.assert_close(found, plain(x))
    assert found[~x.isnan()].equal(x[~x.isnan()])


@pytest.mark.parametrize("seed", range(3))
def test_draws_follow_both_branches_of_a_relation(seed):
    """The mean of y given x is 0, where no row lies."""
    rng = np.random.default_rng(seed)
    x, side = rng.uniform(1, 3, 4000), rng.choice([-1, 1], 4000)
    table = np.c_[x, side * x, side * x**2] + 0.05 * rng.normal(size=(4000, 3))
    imputer = Imputer(keep_rows=False).fit(with_gaps(table))
    y, z = imputer.sample(np.array([[2.0, np.nan, np.nan]]), 400)[:, 0, 1:].T
    assert np.mean(np.abs(np.abs(y) - 2) < 0.5) > 0.9 and 0.35 < np.mean(y > 0) < 0.65
    assert np.mean(y * z > 0) > 0.95


def test_draws_of_one_component_vary_together_as_its_estimates_do():
    """The variance between draws of a mean is that of the fitted mean, plus the rows' own."""
    rng = np.random.default_rng(0)
    imputer = Imputer(keep_rows=False).fit(rng.normal(size=(100, 1)) + rng.normal(size=(100, 2)))
    rows = np.c_[np.zeros(1000), np.full(1000, np.nan)]
    variance = imputer.explain(rows[:1]).std[0, 1] ** 2
    between = imputer.sample(rows, 300)[..., 1].mean(1).var()
    assert between / variance == pytest.approx(1 / 100 + 1 / 1000, rel=0.4)


def test_drawn_categories_keep_their_shares_and_go_with_the_other_draws():
    rng = np.random.default_rng(0)
    level = rng.choice(3, 3000, p=[0.85, 0.12, 0.03])
    table = np.c_[level, (level == 0) + 0.5 * rng.normal(size=3000), rng.normal(size=3000)]
    x = with_gaps(table)
    drawn = Imputer(keep_rows=False, categorical=[0]).fit(x).sample(x, 20)
    levels = drawn[:, np.isnan(x[:, 0]), 0].astype(int).ravel()
    shares = np.bincount(level[~np.isnan(x[:, 0])]) / (~np.isnan(x[:, 0])).sum()
    np.testing.assert_allclose(np.bincount(levels) / len(levels), shares, 0.3)
    both = drawn[:, np.isnan(x[:, :2]).all(1)].reshape(-1, 3)
    assert np.corrcoef(both[:, 0] == 0, both[:, 1])[0, 1] > 0.35
