"""The estimators for time and units, against dense oracles and their promises."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from torchimpute._core.temporal.along_time import AlongTime
from torchimpute._core.temporal.constants import UnitConstants
from torchimpute._core.temporal.in_context import InContext
from torchimpute._core.temporal.paths import path_noise
from torchimpute._core.temporal.runs import hide_runs
from torchimpute._core.temporal.smoother import Grid, expected_moments, forecast, smooth
from torchimpute._core.temporal.strata import StratifiedBlend
from torchimpute._core.temporal.timeline import Context, Timeline, interpolate, usual_step

NAN, ANCHOR = float("nan"), 1e-3


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def table(units, steps, width, seed=0, gaps=0.2):
    """Correlated autoregressions with a level for each unit: (truth, observed, context)."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((steps, units, width)) @ rng.standard_normal((width, width))
    for t in range(1, steps):
        x[t] += 0.9 * x[t - 1]
    x = (x + 3 * rng.standard_normal((units, width))).reshape(-1, width)
    x = doubles((x - x.mean(0)) / (x.std(0) + 1e-12))
    stamp = doubles(np.arange(steps).repeat(units))
    observed = torch.tensor(rng.random(x.shape) >= gaps)
    return x, observed, Context(torch.arange(units).repeat(steps), stamp)


def fit(z, observed, context, causal=False):
    return InContext.fit(z * observed, observed, context, causal)


def predict(model, z, observed, context):
    return model.predict(z * observed, observed, context, observed.any(1))


def problem(lengths, width, order, gaps):
    rng = np.random.default_rng(len(lengths))
    age, steps = np.concatenate([np.arange(n) for n in lengths]), sum(lengths)
    weights = 0.3 * rng.standard_normal((order + 1, width, (order + 1) * width + 2))
    weights[..., :width] += 1.5 * np.eye(width)
    for k in range(order):
        weights[k, :, (k + 1) * width : -2] = 0
    seen = rng.random((steps, width)) > gaps
    seen[2:7] = False
    parts = rng.standard_normal((steps, width)), seen, rng.standard_normal((steps, 2))
    left = np.repeat(lengths, lengths) - 1 - age
    return Grid(*map(torch.tensor, (*parts, age, left))), torch.tensor(weights)


def dense(grid, weights, stop):
    """The mean and covariance of all cells given the steps before `stop`, by normal equations."""
    values, seen, inputs, age = (t.numpy()[:stop] for t in grid[:4])
    weights, width, order = weights.numpy(), values.shape[1], len(weights) - 1
    design, offset = np.zeros((stop, width, stop, width)), np.zeros((stop, width))
    for t in range(stop):
        own = weights[min(age[t], order)]
        offset[t] = own[:, -2:] @ inputs[t]
        for k in range(min(age[t], order) + 1):
            design[t, :, t - k] = own[:, k * width : (k + 1) * width]
    design, gaps, mean = design.reshape(values.size, -1), ~seen.ravel(), values.ravel().copy()
    inverse = np.linalg.inv(design[:, gaps].T @ design[:, gaps] + ANCHOR * np.eye(gaps.sum()))
    mean[gaps] -= inverse @ design[:, gaps].T @ (design @ mean + offset.ravel())
    covariance = np.zeros((values.size, values.size))
    covariance[np.ix_(gaps, gaps)] = inverse
    return mean.reshape(stop, width), covariance


CASES = [((40,), 1, 2, 0.5), ((9, 1, 2, 30, 3), 3, 2, 0.3), ((25, 22), 4, 3, 0.6), ((8,), 2, 1, 0)]


@pytest.mark.parametrize("case", CASES)
def test_smoother_and_moments_match_the_dense_solution(case):
    grid, weights = problem(*case)
    (steps, width), order = grid.values.shape, case[2]
    mean, covariance = dense(grid, weights, steps)
    values, variance = smooth(grid, weights, ANCHOR)
    np.testing.assert_allclose(values, mean, atol=1e-8)
    np.testing.assert_allclose(variance.ravel(), covariance.diagonal(), atol=1e-8)
    moments = np.zeros((order + 1, weights.shape[2], weights.shape[2]))
    for t in range(steps):
        k = min(int(grid.age[t]), order)
        cells = np.concatenate([(t - lag) * width + np.arange(width) for lag in range(k + 1)])
        v = np.r_[mean.ravel()[cells], np.zeros((order - k) * width), grid.inputs[t].numpy()]
        moments[k] += np.outer(v, v)
        moments[k, : len(cells), : len(cells)] += covariance[np.ix_(cells, cells)]
    np.testing.assert_allclose(expected_moments(grid, weights, ANCHOR), moments, atol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_forecast_matches_the_dense_solution_of_each_past(case):
    grid, weights = problem(*case)
    values, variance = forecast(grid, weights, ANCHOR)
    for t in range(len(values)):
        mean, covariance = dense(grid, weights, t + 1)
        np.testing.assert_allclose(values[t], mean[t], atol=1e-8)
        np.testing.assert_allclose(variance[t], covariance.diagonal()[-case[1] :], atol=1e-8)


def test_timeline_counts_holes_and_pools_repeats():
    context = Context(torch.zeros(7, dtype=torch.long), doubles([70, 0, 10, NAN, 20, 20, 60]))
    z = doubles([8, 1, 0, 0, 0, 0, 0])[:, None]
    line = Timeline.of(context, usual_step(context))
    back, ahead = line.distances(z != 0)
    assert back[:, 0].tolist() == [0, 0, 1, torch.inf, 2, 2, 6]
    assert ahead[:, 0].tolist() == [0, 0, 6, torch.inf, 5, 5, 1]
    steps, time = line.run_lengths(z != 0, 10.0, causal=False)
    assert steps[:, 0].tolist() == [0, 0, 6, 1, 6, 6, 6]
    assert time[:, 0].tolist() == [0, 0, 60, 10, 60, 60, 60]
    np.testing.assert_allclose(interpolate(z, z != 0, context)[:, 0], [8, 1, 2, 0, 3, 3, 7])
    assert interpolate(z, z != 0, context, causal=True)[:, 0].tolist() == [8, 1, 1, 0, 1, 1, 1]


def test_months_are_steps_and_the_year_is_found():
    months = np.arange("1990-01", "2010-01", dtype="datetime64[M]").astype("datetime64[s]")
    context = Context(torch.zeros(240, dtype=torch.long), doubles(months.astype(float)))
    z = table(1, 240, 1)[0] / 4 + (torch.arange(240) % 12 == 11)[:, None]
    model = AlongTime.fit(z, z == z, context)
    assert (Timeline.of(context, model.step).step.diff() == 1).all()
    assert model.cycle.period == 12


@pytest.mark.parametrize("causal", [False, True])
def test_order_batch_and_gradient(causal):
    z, observed, context = table(12, 20, 3)
    context.stamp[::17], context.stamp[5::31] = NAN, 3.0
    order = torch.randperm(len(z), generator=torch.Generator().manual_seed(0))
    model, shuffled = fit(z, observed, context, causal), (z[order], observed[order])
    found = predict(model, z.requires_grad_(), observed, context)
    again = predict(fit(*shuffled, context.take(order), causal), *shuffled, context.take(order))
    own = context.unit == 4
    alone = predict(model, z[own], observed[own], context.take(own))
    for whole, one, other in zip(found, again, alone, strict=True):
        torch.testing.assert_close(whole[order], one)
        torch.testing.assert_close(whole[own], other)
    found.estimates.sum().backward()
    assert z.grad.isfinite().all()
    assert z.grad.any()
    hidden = hide_runs(z.detach(), observed, context)
    assert torch.equal(hidden[order], hide_runs(*shuffled, context.take(order)))


@pytest.mark.parametrize("units", [1, 4])
def test_causal_ignores_later_steps(units):
    z, observed, context = table(units, 300, 3)
    z = z + torch.sin(context.stamp * np.pi / 6)[:, None]
    model, later = fit(z, observed, context, causal=True), (context.stamp >= 200)[:, None]
    before = predict(model, z, observed, context)
    changed = predict(model, z + 50 * later, observed, context)
    cut = ~later[:, 0]
    short = predict(model, z[cut], observed[cut], context.take(cut))
    gaps = ~observed[cut]
    for whole, one, other in zip(before, changed, short, strict=True):
        torch.testing.assert_close(whole[cut], one[cut], atol=1e-12, rtol=0)
        torch.testing.assert_close(
            *(t.movedim(1, -1 if t.dim() == 3 else 1)[gaps] for t in (whole[cut], other))
        )


@pytest.mark.parametrize("units", [1, 3])
def test_a_chunk_with_its_reach_gives_the_same_fills(units):
    z, observed, context = table(units, 1500, 2)
    observed[(context.stamp > 300) & (context.stamp < 760), 0] = False
    model = fit(z, observed, context)
    tiling = replace(model.along.tiling, length=128, margin=32)
    model = replace(model, along=replace(model.along, tiling=tiling))
    model = replace(model, units=model.units and replace(model.units, reach=model.reach))
    away = (context.stamp - 750).abs()
    core, rows = away <= 50, away <= 50 + model.reach
    part = predict(model, z[rows], observed[rows], context.take(rows))
    for whole, chunk in zip(predict(model, z, observed, context), part, strict=True):
        torch.testing.assert_close(whole[core], chunk[core[rows]])


def test_variance_grows_into_a_gap_and_draws_are_paths():
    z, observed, context = table(1, 1000, 1, gaps=0)
    observed[500:521] = False
    variance = predict(fit(z, observed, context), z, observed, context).variance
    assert (variance[500:511, 0].diff() > 0).all()
    noise = torch.randn(2000, 40, 1, generator=torch.Generator().manual_seed(0)).double()
    rows = slice(490, 530)
    paths = path_noise(noise, variance[rows], ~observed[rows], context.take(rows), 1.0, False)
    assert (paths.std(0) - 1).abs().max() < 0.07
    assert 0.75 < (paths[:, 20] * paths[:, 21]).mean() < 0.99


@pytest.mark.parametrize("causal", [False, True])
def test_one_absurd_reading_changes_little(causal):
    z, observed, context = table(1, 600, 3)
    observed[300, 0], observed[301, 0] = True, False
    errors = []
    for spike in (0, 60):
        dirty = z.clone()
        dirty[300, 0] += spike
        fills = predict(fit(dirty, observed, context, causal), dirty, observed, context).estimates
        errors.append((fills[:, 0] - z)[~observed].square().mean())
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("stamps", ["even", "none", "absent", "equal", "far"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 0), (1, 2, 2, 0.3), (9, 1, 3, 0.3), (3, 9, 2, 1), (4, 6, 20, 0.3)]
)
def test_degenerate_tables_give_finite_fills(shape, stamps, causal):
    z, observed, context = table(*shape[:3], gaps=shape[3])
    z[:, -1], z[:, z.shape[1] // 2] = z[:, 0], 0
    t = context.stamp
    stamp = {"even": t, "none": None, "absent": t * NAN, "equal": t * 0, "far": t + 1e18 * (t > 4)}
    context = context._replace(stamp=stamp[stamps])
    hidden = hide_runs(z, observed, context)
    model = fit(z, observed & ~hidden, context, causal).refit(z * observed, observed, context)
    found = predict(model, z, observed, context._replace(unit=2 * context.unit))
    parts = torch.cat([0 * z[:, None], found.estimates], 1), found.variance[:, None].repeat(1, 2, 1)
    source = torch.arange(z.shape[1])
    blend = StratifiedBlend.fit(*parts, found.strata, z, hidden, source, model.n_strata)
    assert all(part.isfinite().all() for part in blend.apply(*parts, found.strata))


def test_units_match_the_dense_gaussian_for_a_unit_of_one_row():
    z, observed, context = table(200, 4, 3)
    units = fit(z, observed, context._replace(stamp=None)).units
    row, seen = doubles([[1.0, 0, 0]]), torch.tensor([[True, False, False]])
    found, _ = units.predict(row, seen, Context(torch.tensor([200]), None))
    between, within = (np.linalg.inv(p[0].numpy()) for p in (units.between, units.within))
    centre = units.centre.numpy()
    level = centre + between[0] * (1 - centre[0]) / (between[0, 0] + float(units.noise[0]))
    np.testing.assert_allclose(found[0, 0], level + within[0] / within[0, 0] * (1 - level[0]), 1e-6)


def test_constants_are_copied_exactly():
    x = doubles([[0.1, 1], [0.1, 2], [NAN, NAN], [0.7, 3], [NAN, 3], [NAN, 1]])
    constants = UnitConstants.fit(x, Context(torch.tensor([0, 0, 0, 1, 1, 2]), None))
    assert constants.columns.tolist() == [0]
    later = doubles([[NAN, 1], [NAN, 1], [0.3, 1], [NAN, 1]])
    filled = constants.fill(later, Context(torch.tensor([1, 5, 5, 2]), None))
    assert filled[:, 0].nan_to_num().tolist() == [0.7, 0.3, 0.3, 0]


def test_the_trial_copies_outages_and_late_starts():
    z, observed, context = table(1, 6000, 4, gaps=0)
    observed[(torch.arange(6000) % 197) < 8] = False
    hidden = hide_runs(z, observed, context)
    assert 0.07 < hidden.double().mean() < 0.13
    assert hidden.all(1).sum() > 0.8 * hidden.sum() / 4
    z, observed, context = table(300, 10, 1, gaps=0)
    observed[(context.unit % 3 == 0) & (context.stamp < 4)] = False
    hidden = hide_runs(z, observed, context)
    assert hidden[context.stamp < 4].sum() > 0.7 * hidden.sum()
