"""Pooled draws keep slopes, curves, interactions and clusters, whatever else the table holds."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from torchimpute import Imputer
from torchimpute._core.batch import Batch
from torchimpute._core.chained.equations import Equations
from torchimpute._core.chained.regression import Regression
from torchimpute._core.encodings.encoding import fit_encoding
from torchimpute._model.chained import Lesson

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sample(imputer, x, n, seed=0):
    return imputer.sample(x, n, generator=torch.Generator().manual_seed(seed))


def study(term, rows, seed, lost="x", useless=0):
    """A table, and the same with gaps in a predictor, the more often the higher the outcome."""
    rng = np.random.default_rng(seed)
    z, g = rng.normal(size=rows), 1.0 * rng.integers(2, size=rows)
    table = pd.DataFrame({"x": 0.4 * z + 0.9 * rng.normal(size=rows), "z": z, "g": g})
    curve = table.eval(term) if "*" in term else 0
    table["y"] = 0.5 * (table.sum(axis=1) + curve) + rng.normal(size=rows)
    table = table.join(pd.DataFrame(rng.normal(size=(rows, useless))).add_prefix("other"))
    gaps = rng.random(rows) < expit((table.y - table.y.mean()) / table.y.std() - 0.45)
    return table, table.assign(**{lost: table[lost].mask(gaps)})


def slope(table, term):
    others = table[[name for name in "xzg" if name != term]]
    design = np.c_[table.eval(term), others, np.ones(len(table))]
    return np.linalg.lstsq(design, table.y)[0][0]


@pytest.mark.parametrize(
    ("term", "rows", "lost", "useless", "tables", "allowed"),
    [
        ("g", 3000, "g", 0, 4, 0.08),
        ("x * g", 3000, "x", 15, 4, 0.08),
        ("x * x", 3000, "x", 15, 3, 0.08),
        ("x", 100, "x", 20, 25, 0.15),
    ],
)
def test_a_coefficient_is_not_shrunk(term, rows, lost, useless, tables, allowed):
    errors = []
    for seed in range(tables):
        whole, x = study(term, rows, seed, lost, useless)
        drawn = [slope(own, term) for own in sample(Imputer().fit(x), x, 5)]
        errors.append(np.mean(drawn) - slope(whole, term))
    assert abs(np.mean(errors)) < allowed * 0.5


def test_no_choice_is_made_among_a_few_products():
    """An interaction that was left out by chance would be shrunk, with a narrow interval."""
    for seed in range(5):
        (equation,) = Imputer().fit(study("x", 1000, seed)[1])._fitted.equations.equations
        assert (equation.pairs > 0).all(0).sum() >= 4


def test_an_equation_of_two_values_is_a_logistic_regression():
    sm = pytest.importorskip("statsmodels.api")
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, 3))
    x[:, 0] = x[:, 1] - 0.5 * x[:, 2] + rng.logistic(size=2000) > 0.5
    table = torch.tensor(x)
    encoding = fit_encoding(table, (), True)
    equations = Equations.for_table(table, encoding)
    predictors = equations.predictors(table[None], encoding, Batch(table))
    regression = Regression.of(0, table[:, 0], predictors, equations, encoding)
    regression.grow(curves=False)
    equation, expected = regression.finished(), sm.Logit(x[:, 0], np.c_[x[:, 1:], np.ones(2000)])
    expected = expected.fit(disp=False).get_prediction()
    drawn = equation.probabilities(predictors, equation.errors(torch.arange(500))[..., None])[
        ..., 1
    ]
    np.testing.assert_allclose(drawn.mean(0), expected.predicted, atol=0.01)
    np.testing.assert_allclose(drawn.std(0), expected.se, rtol=0.15)


def test_a_slip_of_the_pen_does_not_derail_an_equation():
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(300, 1)) + 0.35 * rng.normal(size=(300, 8))
    whole[[0, 1], [0, 1]] = -5 * np.sign(whole[:2, 2])
    gaps = (rng.random(whole.shape) < 0.3) & (np.arange(300) > 1)[:, None]
    x = np.where(gaps, np.nan, whole)
    imputer = Imputer().fit(x)
    errors = (sample(imputer, x, 20) - whole)[:, gaps]
    assert len(imputer._fitted.equations.equations) > 4
    assert np.sqrt(np.square(errors).mean(1)).max() < 0.75  # at best 0.55


def test_only_a_draw_or_a_copy_pays_for_the_equations(monkeypatch):
    _, x = study("x", 400, 0)
    calls, learn = [], Lesson.learn
    monkeypatch.setattr(Lesson, "learn", lambda *given: calls.append(1) or learn(*given))
    imputer, later = Imputer().fit(x), x.copy()
    imputer(x), imputer.explain(x)
    assert not calls
    x.iloc[:] = 0  # the user's table may change before the first draw
    expected = sample(imputer, later, 2)
    for other in copy.deepcopy(imputer), Imputer().fit(later[::-1]):
        pd.testing.assert_frame_equal(sample(other, later, 2)[1], expected[1])
    assert len(calls) == 2 and imputer._fitted.equations.columns == [0]


def test_the_rows_that_equations_are_learnt_from_are_not_saved():
    _, x = study("x", 4000, 0)
    imputer, file = Imputer().fit(x), io.BytesIO()
    torch.save(imputer, file)
    assert not imputer._fitted.donors and imputer._fitted.equations
    assert np.mean([value.tobytes() in file.getvalue() for value in x.y.to_numpy()]) < 0.1
    assert Imputer(keep_rows=False).fit(x)._fitted._lesson is None


def test_a_column_that_neighbours_predict_better_has_no_equation():
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(size=(3, 2000))
    x = np.c_[a, b, np.sin(12 * a) * np.sin(12 * b) + 0.1 * rng.normal(size=2000), c]
    x[:, 2:][rng.random((2000, 2)) < 0.2] = np.nan
    assert Imputer().fit(x)._fitted.equations.columns == [3]


def pupils(schools, size, rng):
    """Scores that share a school's effect, as a number and in whole points."""
    school = np.repeat(np.arange(schools), size)
    effects, own = rng.normal(size=(schools, 2))[school].T, rng.normal(size=(3, len(school)))
    ability = 0.3 * effects[0] + own[0]
    reading = 0.55 * effects[1] + 0.5 * ability + 0.7 * own[1]
    points = np.round(3 * (0.7 * reading + 0.3 * effects[0] + 0.5 * own[2]))
    return pd.DataFrame(
        {"school": school, "ability": ability, "reading": reading, "points": points}
    )


def intraclass(table):
    """By the analysis of variance, for schools of one size."""
    schools = table.groupby("school")
    within = schools.var().mean()
    between = schools.mean().var() - within * schools.ngroups / len(table)
    return between / (between + within)


@pytest.mark.parametrize(
    ("schools", "size", "keep_rows", "allowed"),
    [(100, 20, "auto", 0.02), (300, 6, "auto", 0.025), (100, 20, False, 0.035)],
)
def test_pupils_stay_as_alike_as_their_schools_make_them(schools, size, keep_rows, allowed):
    errors = []
    for rng in map(np.random.default_rng, range(3)):
        whole = pupils(schools, size, rng)
        x = whole.mask(rng.random(whole.shape) < [0, 0.4, 0.4, 0.4])
        for own in sample(Imputer(group="school", keep_rows=keep_rows).fit(x), x, 3):
            errors.append([intraclass(own), own.corr().points[1:]])
            errors[-1] -= np.array([intraclass(whole), whole.corr().points[1:]])
    assert abs(np.mean(errors, 0)).max() < allowed
