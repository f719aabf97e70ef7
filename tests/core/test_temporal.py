"""The estimators for time and units, against dense oracles and their promises."""

import numpy as np
import pytest
import torch

from torchimpute._baselines import fill_by_interpolation
from torchimpute._core.backend import Backend
from torchimpute._core.batch import Batch, Clock, Keys
from torchimpute._core.encodings.encoding import fit_encoding
from torchimpute._core.estimator import Chunk
from torchimpute._core.holdout.holdout import Holdout
from torchimpute._core.holdout.runs import runs
from torchimpute._core.readings import Readings
from torchimpute._core.rules.constants import UnitConstants
from torchimpute._core.rules.rules import Rules
from torchimpute._core.runner import Runner
from torchimpute._core.stage import Stage
from torchimpute._core.timeline import Timeline, usual_step, windows
from torchimpute._core.training import Training
from torchimpute._estimators.temporal.estimator import AlongTime
from torchimpute._estimators.temporal.paths import path_noise
from torchimpute._estimators.temporal.smoother import Grid, expected_moments, forecast, smooth
from torchimpute._estimators.units import UnitLevels
from torchimpute._model.fit import fit as fit_model
from torchimpute._model.predict import explain
from torchimpute._options import Options

NAN, ANCHOR = float("nan"), 1e-3


def keyed(unit, stamp):
    return Keys(unit, unit >= 0, stamp, Clock("none" if stamp is None else "numbers"))


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def table(units, steps, width, seed=0, gaps=0.2):
    """Correlated autoregressions with a level for each unit: (truth, observed, keys)."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((steps, units, width)) @ rng.standard_normal((width, width))
    for t in range(1, steps):
        x[t] += 0.9 * x[t - 1]
    x = (x + 3 * rng.standard_normal((units, width))).reshape(-1, width)
    x = doubles((x - x.mean(0)) / (x.std(0) + 1e-12))
    stamp = doubles(np.arange(steps).repeat(units))
    observed = torch.tensor(rng.random(x.shape) >= gaps)
    return x, observed, keyed(torch.arange(units).repeat(steps), stamp)


def as_it_is(width):
    """An encoding under which z is x."""
    return fit_encoding(doubles([[-1], [1]]).expand(2, width), (), True)


def fit(z, observed, keys, causal=False):
    """The estimators along time and by unit that apply, fitted on all the observed cells."""
    x, rows = z.where(observed, NAN), torch.arange(len(z))
    training = Training(
        Batch(x, keys), rows, None, as_it_is(z.shape[1]), lambda: Holdout(rows, x, x < x),
        Options(time=True, causal=causal), Backend(), True,
    )  # fmt: skip
    stage = Stage(training.encoding, None, (), None, Rules(training.encoding.bounds))
    for kind in AlongTime, UnitLevels:
        stage = stage.adding(kind.fit(training, stage)) if kind.applies(training) else stage
    return stage.estimators


def predict(estimators, z, observed, keys):
    """The estimates, variance and remoteness of each estimator in turn."""
    width = z.shape[1]
    chunk = Chunk(Batch(z, keys), z * observed, observed, as_it_is(width), width, 2**26, Backend())
    found = [estimator.predict(chunk) for estimator in estimators]
    return [part for each in found for part in (each.estimates, each.variance, each.remoteness)]


def hide_runs(z, observed, keys):
    holdout = runs(z.where(observed, NAN), keys, 0.1, len(z))
    return holdout.hidden[holdout.rows.argsort()]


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
    keys = keyed(torch.zeros(7, dtype=torch.long), doubles([70, 0, 10, NAN, 20, 20, 60]))
    z = doubles([8, 1, 0, 0, 0, 0, 0])[:, None]
    line = Timeline.of(keys, usual_step(keys))
    back, ahead = Readings.of(line.seen(z != 0).T, line, 100, causal=False).sides
    assert back.steps[0, line.point].tolist() == [7, torch.inf, 1, torch.inf, 2, 2, 6]
    assert ahead.steps[0, line.point].tolist() == [torch.inf, 7, 6, torch.inf, 5, 5, 1]
    steps, time = line.run_lengths(z != 0, 10.0, causal=False)
    assert steps[:, 0].tolist() == [0, 0, 6, 1, 6, 6, 6]
    assert time[:, 0].tolist() == [0, 0, 60, 10, 60, 60, 60]
    lines, carried = (
        fill_by_interpolation(z.where(z != 0, NAN), keys, (), c) for c in (False, True)
    )
    np.testing.assert_allclose(lines[:, 0], [8, 1, 2, 4.5, 3, 3, 7])
    np.testing.assert_allclose(carried[:, 0], [8, 1, 1, 4.5, 1, 1, 1])


def test_months_are_steps_and_the_year_is_found():
    months = np.arange("1990-01", "2010-01", dtype="datetime64[M]").astype("datetime64[s]")
    keys = keyed(torch.zeros(240, dtype=torch.long), doubles(months.astype(float)))
    z = table(1, 240, 1)[0] / 4 + (torch.arange(240) % 12 == 11)[:, None]
    (model,) = fit(z, z == z, keys)
    assert (Timeline.of(keys, model.step).step.diff() == 1).all()
    assert model.cycle.period == 12


@pytest.mark.parametrize("causal", [False, True])
def test_order_batch_and_gradient(causal):
    z, observed, keys = table(12, 20, 3)
    keys.stamp[::17], keys.stamp[5::31] = NAN, 3.0
    order = torch.randperm(len(z), generator=torch.Generator().manual_seed(0))
    model, shuffled = fit(z, observed, keys, causal), (z[order], observed[order])
    found = predict(model, z.requires_grad_(), observed, keys)
    again = predict(fit(*shuffled, keys.take(order), causal), *shuffled, keys.take(order))
    own = keys.unit == 4
    alone = predict(model, z[own], observed[own], keys.take(own))
    for whole, one, other in zip(found, again, alone, strict=True):
        torch.testing.assert_close(whole[order], one)
        torch.testing.assert_close(whole[own], other)
    (found[0].sum() + found[3].sum()).backward()
    assert z.grad.isfinite().all()
    assert z.grad.any()
    hidden = hide_runs(z.detach(), observed, keys)
    assert torch.equal(hidden[order], hide_runs(*shuffled, keys.take(order)))


@pytest.mark.parametrize("units", [1, 4])
def test_causal_ignores_later_steps(units):
    z, observed, keys = table(units, 300, 3)
    z = z + torch.sin(keys.stamp * np.pi / 6)[:, None]
    model, later = fit(z, observed, keys, causal=True), (keys.stamp >= 200)[:, None]
    before = predict(model, z, observed, keys)
    changed = predict(model, z + 50 * later, observed, keys)
    cut = ~later[:, 0]
    short = predict(model, z[cut], observed[cut], keys.take(cut))
    gaps = ~observed[cut]
    for whole, one, other in zip(before, changed, short, strict=True):
        torch.testing.assert_close(whole[cut], one[cut], atol=1e-12, rtol=0)
        torch.testing.assert_close(
            *(t.movedim(1, -1 if t.dim() == 3 else 1)[gaps] for t in (whole[cut], other))
        )


@pytest.mark.parametrize("units", [1, 3])
def test_a_chunk_with_its_reach_gives_the_same_fills(units):
    z, observed, keys = table(units, 1500, 2)
    observed[(keys.stamp > 300) & (keys.stamp < 760), 0] = False
    model = fit(z, observed, keys)
    along = model[0].replace(tiling=model[0].tiling.replace(length=128, margin=32))
    model = along, *(units.replace(span=along.reach) for units in model[1:])
    away = (keys.stamp - 750).abs()
    core, rows = away <= 50, away <= 50 + along.reach
    part = predict(model, z[rows], observed[rows], keys.take(rows))
    for whole, chunk in zip(predict(model, z, observed, keys), part, strict=True):
        torch.testing.assert_close(whole[core], chunk[core[rows]])


def test_variance_grows_into_a_gap_and_draws_are_paths():
    z, observed, keys = table(1, 1000, 1, gaps=0)
    observed[500:521] = False
    variance = predict(fit(z, observed, keys), z, observed, keys)[1]
    assert (variance[500:511, 0].diff() > 0).all()
    noise = torch.randn(2000, 40, 1, generator=torch.Generator().manual_seed(0)).double()
    rows = slice(490, 530)
    paths = path_noise(noise, variance[rows], ~observed[rows], keys.take(rows), 1.0, False)
    assert (paths.std(0) - 1).abs().max() < 0.07
    assert 0.75 < (paths[:, 20] * paths[:, 21]).mean() < 0.99


@pytest.mark.parametrize("causal", [False, True])
def test_one_absurd_reading_changes_little(causal):
    z, observed, keys = table(1, 600, 3)
    observed[300, 0], observed[301, 0] = True, False
    errors = []
    for spike in (0, 60):
        dirty = z.clone()
        dirty[300, 0] += spike
        fills = predict(fit(dirty, observed, keys, causal), dirty, observed, keys)[0]
        errors.append((fills[:, 0] - z)[~observed].square().mean())
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("stamps", ["even", "none", "absent", "equal", "far"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 0), (1, 2, 2, 0.3), (9, 1, 3, 0.3), (3, 9, 2, 1), (4, 6, 20, 0.3)]
)
def test_degenerate_tables_give_finite_fills(shape, stamps, causal):
    z, observed, keys = table(*shape[:3], gaps=shape[3])
    z[:, -1], z[:, z.shape[1] // 2] = z[:, 0], 0
    t = keys.stamp
    stamp = {"even": t, "none": None, "absent": t * NAN, "equal": t * 0, "far": t + 1e18 * (t > 4)}
    keys = keys._replace(stamp=stamp[stamps])
    batch, options = Batch(z.where(observed, NAN), keys), Options(time=True, causal=causal)
    (stage,) = fit_model(batch, (), None, options, Backend())[0].stages
    other = batch._replace(keys=keys._replace(unit=2 * keys.unit))
    found = explain(other, [Runner(stage, options, Backend())])
    assert found.values.isfinite().all() and not found.std.isnan().any()
    assert all(part.isfinite().all() for part in predict(stage.contextual, z, observed, other.keys))


@pytest.mark.parametrize("stamps", [True, False])
@pytest.mark.parametrize("size", [1, 40, 1000])
def test_windows_keep_each_row_once_with_all_that_is_in_its_reach(stamps, size):
    rng = np.random.default_rng(size)
    unit, stamp = torch.tensor(rng.zipf(1.5, 600) % 9), doubles(rng.integers(300, size=600))
    stamp[::50] = NAN
    times = stamp if stamps else torch.zeros(600)
    needs = (unit[:, None] == unit) & ((times[:, None] - times).abs() <= 7)
    found = list(windows(keyed(unit, stamp if stamps else None), 7.0, size))
    assert torch.cat([rows[kept] for rows, kept in found]).sort().values.tolist() == [*range(600)]
    for rows, kept in found:
        assert needs[rows[kept]].sum() == needs[rows[kept]][:, rows].sum()
    assert (len(found) > 1) == (size < 600)


def test_units_match_the_dense_gaussian_for_a_unit_of_one_row():
    z, observed, keys = table(200, 4, 3)
    (units,) = fit(z, observed, keys._replace(stamp=None))
    row, seen = doubles([[1.0, 0, 0]]), torch.tensor([[True, False, False]])
    found = predict([units], row, seen, keyed(torch.tensor([200]), None))[0]
    between, within = (np.linalg.inv(p[0].numpy()) for p in (units.between, units.within))
    centre = units.centre.numpy()
    level = centre + between[0] * (1 - centre[0]) / (between[0, 0] + float(units.scatter[0]))
    np.testing.assert_allclose(found[0, 0], level + within[0] / within[0, 0] * (1 - level[0]), 1e-6)


def test_constants_are_copied_exactly():
    x = doubles([[0.1, 1], [0.1, 2], [NAN, NAN], [0.7, 3], [NAN, 3], [NAN, 1]])
    constants = UnitConstants.fit(x, keyed(torch.tensor([0, 0, 0, 1, 1, 2]), None), 0.0, False)
    assert constants.columns.tolist() == [0]
    later = doubles([[NAN, 1], [NAN, 1], [0.3, 1], [NAN, 1]])
    filled = constants.fill(later, keyed(torch.tensor([1, 5, 5, 2]), None))
    assert filled[:, 0].nan_to_num().tolist() == [0.7, 0.3, 0.3, 0]


def test_the_holdout_copies_outages_and_late_starts():
    z, observed, keys = table(1, 6000, 4, gaps=0)
    observed[(torch.arange(6000) % 197) < 8] = False
    hidden = hide_runs(z, observed, keys)
    assert 0.07 < hidden.double().mean() < 0.13
    assert hidden.all(1).sum() > 0.8 * hidden.sum() / 4
    z, observed, keys = table(300, 10, 1, gaps=0)
    observed[(keys.unit % 3 == 0) & (keys.stamp < 4)] = False
    hidden = hide_runs(z, observed, keys)
    assert hidden[keys.stamp < 4].sum() > 0.7 * hidden.sum()
