"""The censored estimator against quadrature, dense algebra and rejection sampling."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm

from torchimpute._core.backend import Backend
from torchimpute._core.batch import Batch, Clock, Keys, Limits
from torchimpute._core.encodings.encoding import fit_encoding
from torchimpute._core.estimator import Chunk
from torchimpute._core.holdout.holdout import Holdout
from torchimpute._core.holdout.simple import raise_limit
from torchimpute._core.linalg.factors import Factors
from torchimpute._core.linalg.gaussian import Normal, Sites
from torchimpute._core.seeded import mix
from torchimpute._core.training import Training
from torchimpute._estimators.censored.detection import Detection
from torchimpute._estimators.censored.encoding import moderate
from torchimpute._estimators.censored.estimator import Censored
from torchimpute._estimators.censored.recognition import looks_censored
from torchimpute._estimators.censored.tail import Tail
from torchimpute._estimators.censored.unit_effects import UnitEffects
from torchimpute._options import Options

NAN = float("nan")


def tensor(values):
    return torch.tensor(np.asarray(values, dtype=float))


def table(rows=300, width=8, noise=0.4, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, 2)) @ rng.uniform(0.3, 1, (2, width))
    z = z + noise * rng.normal(size=z.shape)
    return tensor(z / z.std(0))


def as_it_is(width):
    """An encoding under which z is x."""
    return fit_encoding(tensor([[-1], [1]]).expand(2, width), (), True)


def batch(z, observed, limits=None, units=None):
    keys = None if units is None else Keys(units, units >= 0, None, Clock("none"))
    return Batch(z.where(observed, NAN), keys, limits)


def fit(z, observed, side=1.0, limit=NAN, **more):
    hidden = observed & ((z * 1e4).abs() % 1 < 0.1)  # by content, so rows may be shuffled
    side, limit = (tensor(value).expand(z.shape[1]) for value in (side, limit))
    rows, given = torch.arange(len(z)), batch(z, observed, **more)
    training = Training(
        given, rows, Limits(side, limit, None), as_it_is(z.shape[1]),
        lambda: Holdout(rows, given.x, hidden), Options(), Backend(), True,
    )  # fmt: skip
    return Censored.fit(training, None)


def asked(estimator, z, observed, limits, units):
    """A chunk for the estimator, which has no unit effects unless the rows have units."""
    encoding, width = as_it_is(z.shape[1]), z.shape[1]
    chunk = Chunk(batch(z, observed, limits, units), z, observed, encoding, width, 2**24, Backend())
    return estimator.replace(effects=None) if units is None else estimator, chunk


def predict(estimator, z, observed, limits=None, units=None):
    estimator, chunk = asked(estimator, z, observed, limits, units)
    return estimator.predict(chunk)[:2]


def draw(estimator, z, observed, n, limits=None, units=None):
    estimator, chunk = asked(estimator, z, observed, limits, units)
    seeds = {"row_seeds": mix(torch.arange(len(z)), 0), "draw_seeds": mix(torch.arange(n), 1)}
    return estimator.noise(
        chunk._replace(batch=chunk.batch._replace(**seeds)), None
    ).numbers.transpose(0, 1)


def known(covariance, detection):
    zero = torch.zeros(len(covariance), dtype=torch.float64)
    tail = Tail(zero, zero, torch.zeros(len(zero), 3, dtype=torch.float64))
    return Censored(Normal.of(zero, tensor(covariance)), detection, tail, zero + 1)


@pytest.mark.parametrize("side", [1, -1, 0])
@pytest.mark.parametrize(("softness", "random"), [(0, 0), (0.5, 0), (0, 0.1), (0.4, 0.05)])
def test_moments_and_draws_match_quadrature(side, softness, random):
    random = random if side else 1
    grid = np.linspace(-12, 12, 480_001)
    chance = random + (1 - random) * norm.cdf(side * (-0.4 - grid) / max(softness, 1e-9))
    weights = norm.pdf(grid, 0.3, 1.2) * chance
    mean = np.average(grid, weights=weights)
    variance = np.average((grid - mean) ** 2, weights=weights)
    detection = Detection(*tensor([side, -0.4, softness, random]))
    cavity = tensor([0.3, 1.44])
    assert tensor(detection.given_missing(*cavity)) == pytest.approx([mean, variance], abs=1e-3)
    drawn = detection.draw(*cavity, tensor(np.random.default_rng(0).normal(size=(2, 100_000))))
    assert [drawn.mean(), drawn.var()] == pytest.approx([mean, variance], abs=0.02)


def test_both_forms_give_the_dense_cavities():
    rng = np.random.default_rng(0)
    mean, loadings, noise = rng.normal(size=6), rng.normal(size=(6, 2)), rng.uniform(0.2, 1, 6)
    covariance, z = loadings @ loadings.T + np.diag(noise), rng.normal(size=(5, 6))
    observed = rng.random(z.shape) < 0.6
    precision, shift = (
        rng.uniform(0.1, 2, z.shape) * ~observed,
        rng.normal(size=z.shape) * ~observed,
    )
    wanted = np.zeros((2, *z.shape))
    for i, j in np.ndindex(z.shape):
        rest, tau = np.arange(6) != j, precision[i] + observed[i]
        readings = np.where(observed[i], z[i], shift[i] / tau)
        blurred = (covariance + np.diag(~observed[i] / tau))[np.ix_(rest, rest)]
        slopes = np.linalg.solve(blurred, covariance[rest, j])
        wanted[0, i, j] = mean[j] + slopes @ (readings - mean)[rest]
        wanted[1, i, j] = covariance[j, j] - slopes @ covariance[rest, j]
    row = tensor(z * observed), torch.tensor(observed), 6, Sites(tensor(precision), tensor(shift))
    factors = Factors(tensor(np.c_[mean, loadings]), tensor(np.zeros((6, 3))), tensor(noise))
    full = Normal.of(tensor(mean), tensor(covariance))
    both = ~observed[:, :, None] & ~observed[:, None]
    correlations = []
    for model in (full, factors):
        np.testing.assert_allclose(torch.stack(model.cavities(*row)), wanted, atol=1e-7)
        root = model.correlate(*row[1:], tensor(np.eye(model.noise_width)).expand(5, -1, -1))
        correlations.append((root.mT @ root).numpy()[both])
    np.testing.assert_allclose(*correlations, atol=1e-7)


def test_joint_gaps_match_rejection_sampling():
    covariance = 0.8 + 0.2 * np.eye(4)
    rng = np.random.default_rng(0)
    rest = rng.multivariate_normal([-0.4] * 3, covariance[1:, 1:] - 0.64, 400_000)
    kept = rest[(rest < -0.3).all(1)]
    estimator = known(covariance, Detection(*tensor([1, -0.3, 0, 0])[:, None].expand(4, 4)))
    z, observed = tensor([[-0.5, 0, 0, 0]]), torch.tensor([[True, False, False, False]])
    mean, variance = predict(estimator, z, observed)
    np.testing.assert_allclose(mean[0, 0, 1:], kept.mean(0), atol=0.01)
    np.testing.assert_allclose(variance[0, 1:], kept.var(0), atol=0.01)
    drawn = draw(estimator, z, observed, 20_000)[:, 0, 1:]
    assert drawn.max() <= -0.3
    np.testing.assert_allclose(drawn.T.cov(), np.cov(kept.T), atol=0.015)


def test_unit_effects_match_quadrature():
    one = tensor([1])
    effects = UnitEffects(0.3 * one, 12 * one, -one, nodes=200)
    estimator = replace(known([[1]], Detection(one, -one, 0.3 * one, 0.05 * one)), effects=effects)
    z, observed = tensor([[0], [0], [-0.5]]), torch.tensor([[False], [False], [True]])
    u, x = np.linspace(-15, 15, 1201)[:, None], np.linspace(-20, 20, 1601)
    prior = (1 - effects.rare_share) * norm.pdf(u, 0, 0.3**0.5)
    prior = prior + effects.rare_share * norm.pdf(u, 0, 12.3**0.5)
    gap = norm.pdf(x, u, 0.7**0.5) * (0.05 + 0.95 * norm.cdf((-1 - x) / 0.3))
    joint = prior * norm.pdf(-0.5, u, 0.7**0.5) * gap.sum(1, keepdims=True) * gap
    mean, _ = predict(estimator, z, observed, units=torch.tensor([7, 7, 7]))
    assert mean[0].item() == pytest.approx(np.average(x, weights=joint.sum(0)), abs=0.01)


@pytest.mark.parametrize("shape", [(600, 8), (60, 300)])
def test_a_soft_limit_with_random_gaps_is_recovered(shape):
    z, rng = table(*shape), np.random.default_rng(1)
    observed = torch.tensor(rng.random(shape) > 0.05 + 0.95 * norm.cdf((-0.8 - z) / 0.4))
    estimator = fit(z, observed)
    mean, variance = predict(estimator, z * observed, observed)
    error = (mean[:, 0] - z)[~observed]
    assert error.mean().abs() < 0.1
    assert 0.82 < (error.abs() < 1.645 * variance[~observed].sqrt()).double().mean() < 0.97
    assert estimator.detection.limit.median() == pytest.approx(-0.8, abs=0.2)
    assert estimator.detection.softness.median() == pytest.approx(0.4, abs=0.15)


def test_collinear_columns_are_extrapolated():
    z = table(noise=1e-3)
    observed = (z > -0.5) | (torch.arange(8) % 2 == 0)
    mean, _ = predict(fit(z, observed), z * observed, observed)
    assert (mean[:, 0] - z)[~observed].square().mean().sqrt() < 0.005


def test_above_mirrors_below_and_row_order_does_not_matter():
    z = table()
    observed, order = z > -0.7, torch.tensor(np.random.default_rng(0).permutation(len(z)))
    below, _ = predict(fit(z, observed), z * observed, observed)
    mirrored = fit(-z[order], observed[order], side=-1)
    torch.testing.assert_close(-predict(mirrored, -z * observed, observed)[0], below)
    torch.testing.assert_close(-predict(mirrored, -(z * observed)[:3], observed[:3])[0], below[:3])


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("grouped", [False, True])
def test_given_limits_are_never_crossed(side, grouped):
    z, rng = table(), np.random.default_rng(1)
    observed = torch.tensor(rng.random(z.shape) < 0.8)  # so the row says otherwise
    limits = torch.full_like(z, NAN)
    limits[::2] = -side * 50.0
    units = torch.arange(len(z)) // 5 if grouped else None
    estimator = fit(z, observed, side, -side, limits=limits, units=units)
    mean, variance = predict(estimator, z * observed, observed, limits, units)
    drawn = draw(estimator, z * observed, observed, 5, limits, units)
    excess = side * (torch.cat([mean.transpose(0, 1), drawn]) - limits.nan_to_num(-side))
    assert (excess[:, ~observed] <= 0).all()
    assert (variance[~observed] > 0).all()


def test_a_feature_absent_from_a_condition_is_low_there():
    z, units = table(60), torch.arange(60) // 6
    observed = torch.tensor(np.random.default_rng(1).random(z.shape) < 0.9)
    observed[units == 3, 0] = False
    mean, _ = predict(fit(z, observed, units=units), z * observed, observed, units=units)
    assert mean[units == 3, 0, 0].mean() < z[observed[:, 0], 0].quantile(0.1)


@pytest.mark.parametrize("width", [6, 300])
def test_gradients_are_finite(width):
    z, units = table(40, width), torch.arange(40) // 4
    observed = z > -0.7
    estimator = fit(z, observed, side=np.arange(width) % 3 - 1, units=units)
    z = (z * observed).requires_grad_()
    for given in (None, units):
        mean, variance = predict(estimator, z, observed, units=given)
        assert torch.autograd.grad(mean.sum() + variance.sum(), z)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (2, 2), (30, 1), (30, 5), (3, 300)])
@pytest.mark.parametrize("share", [0, 0.1, 0.7, 1])
@pytest.mark.parametrize("size", [0, 1])
def test_degenerate_tables_give_finite_answers(shape, share, size):
    rng = np.random.default_rng(0)
    z = size * tensor(rng.normal(size=(shape[0], 1))).expand(shape)  # copies, or constants
    observed, units = torch.tensor(rng.random(shape) < share), torch.arange(shape[0]) // 2
    estimator = fit(z, observed, units=units)
    for seen in (observed, ~observed):
        for given in (None, units):
            drawn = draw(estimator, z * seen, seen, 2, None, given)
            parts = (*predict(estimator, z * seen, seen, units=given), drawn)
            assert all(part.isfinite().all() for part in parts)


def test_moderate_touches_only_logs_that_vary_or_have_one_value():
    logged = torch.tensor([True, True, True, True, False])
    scale = moderate(tensor([1, 1, 0, 0, 9]), torch.tensor([9, 9, 1, 9, 9]), logged)
    assert scale.tolist() == pytest.approx([1, 1, 0.75**0.5, 0, 9])


def test_raise_limit_hides_the_end_and_keeps_ties_together():
    x = tensor([[1, 1, 2, 3, 4, 5, 6, 7, 8, 9, NAN]] * 3).T
    hidden, limit = raise_limit(x, tensor([1, -1, 0]), 0.2)
    assert [x[hidden[:, j], j].tolist() for j in range(3)] == [[1, 1], [8, 9], []]
    np.testing.assert_equal(limit.numpy(), [2, 7, NAN])
    assert not raise_limit(x, tensor([1, 0, 0]), 0.1)[0].any()


def test_the_hint_tells_censored_gaps_from_others():
    z, chance = table(500), tensor(np.random.default_rng(1).random((500, 8)))
    driven = (chance < torch.sigmoid(-2 * z[:, :1] - 1)) & (torch.arange(8) > 0)
    patterns = (z < -0.7, z > 0.7, chance < 0.2, driven, chance < 0, chance < 2)
    assert [looks_censored(z.masked_fill(gaps, NAN)) for gaps in patterns] == [1, -1, 0, 0, 0, 0]
