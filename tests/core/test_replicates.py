"""The model of replicates against importance sampling, and the search for conditions."""

import numpy as np
import pytest
import torch
from generators import proteins
from scipy.stats import norm, ttest_ind

from torchimpute import Imputer
from torchimpute._estimators.censored.cells import last_values
from torchimpute._estimators.replicates.conditions import align, find_conditions, find_factors
from torchimpute.module import fitted_of


def samples(condition, seed=0, batch=0.0, changed=0.1, switched=0.02):
    rng, condition = np.random.default_rng(seed), np.array(condition)
    own = rng.integers(condition.max() + 1, size=(3000, 1)) == condition
    kind = rng.random((3000, 1))
    y = (
        rng.normal(0, 2, (3000, 1))
        + rng.normal(0, 0.35, own.shape)
        + rng.normal(0, 0.3, len(own.T))
    )
    y += own * (rng.normal(0, 2, kind.shape) * (kind < changed) - 20 * (kind > 1 - switched))
    y += batch * rng.normal(size=kind.shape) * rng.normal(size=len(condition))
    lost = rng.random(y.shape) < np.maximum(norm.cdf((-1.7 - y) / 0.6), 0.02)
    y = torch.tensor(np.where(lost, np.nan, y)[~lost.all(1)])
    return y + align(y)


@pytest.mark.parametrize(
    ("condition", "more"),
    [
        ([0, 1] * 3, {}),
        ([0, 1] * 3, {"changed": 0}),
        ([0, 1] * 4, {"switched": 0}),
        ([0] * 3 + [1] * 9, {}),
        ([0, 1, 2, 3] * 4, {}),
        ([0, 1] * 10, {"batch": 0.4}),
        ([0, 1] * 10, {"batch": 0.4, "switched": 0}),
        ([0] * 8, {"changed": 0, "switched": 0}),
        ([0] * 20, {"changed": 0, "switched": 0, "batch": 0.4}),
    ],
    ids=str,
)
def test_the_conditions_are_found_and_a_factor_is_none(condition, more):
    y = samples(condition, **more)
    members = find_conditions(y)
    assert ((members @ members.T).numpy() == np.equal.outer(condition, condition)).all()
    assert (find_factors(y, members)[0].norm() > 1) == ("batch" in more)


def test_a_factor_that_differs_between_the_conditions_is_no_change():
    rng, members = np.random.default_rng(0), torch.eye(2).double().repeat(6, 1)
    truth = rng.normal(0, 2, 12) + np.tile([-1, 1], 6)
    y = 9 * rng.normal(size=(4000, 1)) + rng.normal(size=(4000, 1)) * truth
    loadings = find_factors(torch.tensor(y + rng.normal(size=y.shape)), members)[0][:, 0].numpy()
    assert abs(np.corrcoef(loadings, truth)[0, 1]) > 0.99


def test_strays_are_set_apart_and_rounded_values_are_not():
    even = np.arange(100.0)
    columns = [even, np.r_[-50, -30, even[2:]], even // 2, even // 40, even * np.nan]
    assert last_values(torch.tensor(np.stack(columns, 1))).tolist() == [0, 2, 0, 0, np.inf]


@pytest.fixture(scope="module")
def fitted():
    imputer = Imputer(censored="below").fit(2 ** proteins(3, 600).readings)
    stage = fitted_of(imputer).model.stages[0]
    return imputer, stage.encoding, stage.estimators[0]


@pytest.mark.parametrize(
    "row",
    [
        [-1.0, -1.2, np.nan, np.nan, -1.3, np.nan],
        [-0.9, -0.7, -1.0, np.nan, np.nan, np.nan],
        [0.0, np.nan, 0.1, -0.6, -0.7, np.nan],
        [0.3, 0.1, 0.2, np.nan, np.nan, np.nan],
    ],
    ids=str,
)
def test_fills_match_importance_sampling(fitted, row):
    """Whole rows are simulated from the model, and weighted by how well they explain this one."""
    (imputer, encoding, estimator), rng, count = fitted, np.random.default_rng(0), 400_000
    model, row = estimator.levels, np.array(row)
    nodes, blur, gaps = model.nodes.numpy(), model.blur.numpy(), np.isnan(row)
    assert not model.loadings.any() and model.members.argmax(1).tolist() == [0, 0, 0, 1, 1, 1]
    kind = rng.choice(len(model.shares), count, p=model.shares.numpy())
    state = rng.choice(model.prior.numel(), count, p=model.prior.flatten().numpy())
    noise, common = model.noises[:, 0].numpy()[state // len(nodes), None] ** 0.5, state % len(nodes)
    cdf = model.moves.cumsum(2).float().numpy()[kind - 1, common]
    own = np.stack([(cdf < rng.random((count, 1))).sum(1) for _ in range(2)], 1).clip(
        max=len(nodes) - 1
    )
    own = np.where(kind[:, None] > 0, own, common[:, None])
    nudges = rng.normal(size=(count, 2))
    nudges[kind == 0, 1] = nudges[kind == 0, 0]
    level = (nodes[own] + blur[own] ** 0.5 * nudges).repeat(3, 1)
    y = level + noise * rng.normal(size=level.shape)
    _, limit, softness, random = (part.numpy() for part in vars(model.detection).values())
    lost = random + (1 - random) * norm.cdf((limit - y) / softness)
    weights = np.where(gaps, lost, norm.pdf(row, level, noise)).prod(1)

    x = encoding.decode(((torch.tensor(row) - estimator.shift) / estimator.slope)[None])
    found = encoding.place(imputer(x))[0] * estimator.slope + estimator.shift
    np.testing.assert_allclose(found[gaps], np.average(y, 0, weights)[gaps], atol=0.07)
    draws = imputer.sample(x, 2000, generator=torch.Generator().manual_seed(0))[:, 0]
    draws = (encoding.place(draws) * estimator.slope + estimator.shift).numpy()
    cdf = np.bincount(kind, weights).cumsum() / weights.sum()
    chosen = np.searchsorted(cdf, estimator.least_chance)
    weights = weights * (kind == (chosen if chosen > estimator.slight else 0))
    mean = np.average(y, 0, weights)
    deviation = np.average((y - mean) ** 2, 0, weights) ** 0.5
    np.testing.assert_allclose(draws.mean(0)[gaps], mean[gaps], atol=0.07)
    np.testing.assert_allclose(draws.std(0)[gaps], deviation[gaps], rtol=0.2)


def test_a_draws_gaps_do_not_repeat_a_cohorts_slight_differences():
    rng, condition = np.random.default_rng(0), np.repeat([-0.5, 0.5], 8)
    large = rng.random((2000, 1)) < 0.1
    truth = rng.normal(22, 2, large.shape) + rng.normal(0, 0.4, (2000, 16))
    truth += condition * rng.normal(0, np.where(large, 2, 0.3))
    lost = rng.random(truth.shape) < np.maximum(norm.cdf((20.3 - truth) / 0.8), 0.02)
    x = np.where(lost, np.nan, 2**truth)
    drawn = Imputer(censored="below").fit(x).sample(x, 1, generator=torch.Generator())[0]
    rows = ~large[:, 0] & (lost.sum(1) > 3) & ~lost.all(1)
    found, complete = (
        (ttest_ind(*np.split(own[rows], 2, 1), axis=1).pvalue < 0.01).sum()
        for own in (np.log2(drawn), truth)
    )
    assert found < 0.6 * complete
