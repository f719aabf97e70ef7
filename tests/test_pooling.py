"""Rubin's rules, against a published example, and the test of several terms against R."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from torchimpute import pool

# Heymans and Eekhout, Applied Missing Data Analysis with SPSS and (R)Studio, "Rubin's Rules".
DIFFERENCES, VARIANCES = [2.174, 1.965, 1.774], np.square([0.896, 0.882, 0.898])


@pytest.mark.parametrize(
    ("df", "freedom", "p", "lost"),
    [(None, 506.5576, 0.03289185, 0.0665132), (148, 107.7509, 0.03467225, 0.0797587)],
)
def test_the_published_example(df, freedom, p, lost):
    pooled = pool(DIFFERENCES, VARIANCES, df=df)
    np.testing.assert_allclose([*pooled.estimate, *pooled.std], [1.971, 0.9214575], rtol=1e-6)
    # The book's own λ is off in its fourth digit: its variances give 0.06286, and it has 0.06283.
    found = [*pooled.df, *pooled.p, *pooled.missing_information]
    np.testing.assert_allclose(found, [freedom, p, lost], rtol=1e-3)
    interval = stats.t.interval(0.95, freedom, 1.971, 0.9214575)
    np.testing.assert_allclose(np.ravel([pooled.low, pooled.high]), interval, atol=1e-5)


def test_any_kind_of_table_gives_the_same_and_names_are_printed():
    q, u = np.random.default_rng(0).random((2, 5, 2))
    expected = pool(q, u)
    series = [[pd.Series(row, ["age", "sex"]) for row in table] for table in (q, u)]
    tensors = torch.tensor(q, requires_grad=True), list(torch.tensor(u))
    for given in series, map(pd.DataFrame, series), tensors, (iter(q), u.tolist()):
        np.testing.assert_allclose(pool(*given).low, expected.low)
    header, age, sex = (line.split() for line in str(pool(*series)).splitlines())
    assert header[:3] == ["term", "estimate", "std"] and (age[0], sex[0]) == ("age", "sex")
    assert float(sex[1]) == pytest.approx(q[:, 1].mean(), rel=1e-4)


def test_terms_are_matched_by_name():
    estimates = [pd.Series({"a": 1.0, "b": 10.0}), {"b": 30.0, "a": 3.0}]
    pooled = pool(estimates, pd.DataFrame({"b": [100.0, 100.0], "a": [1.0, 1.0]}))
    assert pooled.terms == ("a", "b") and pooled.estimate.tolist() == [2, 20]
    np.testing.assert_allclose(pooled.std, [2, 20])  # 1 + 1.5 · 2 = 2²


@pytest.mark.filterwarnings("error")
def test_draws_that_agree_give_the_plain_interval():
    pooled = pool([[0.1, 0.0]] * 3, [[4.0, 0.0]] * 3)
    assert pooled.df.tolist() == [np.inf] * 2 and pooled.missing_information.tolist() == [0, 0]
    np.testing.assert_allclose(pooled.high, [0.1 + 2 * stats.norm.ppf(0.975), 0])
    assert pooled.p[1] == 1


@pytest.mark.parametrize(
    ("estimates", "variances", "df", "message"),
    [
        ([[1.0, 2.0]], [[1.0, 1.0]], None, "at least two draws"),
        (1.0, 1.0, None, "at least two draws"),
        (np.ones((3, 2)), np.ones((3, 2, 3)), None, r"shape \(3, 2\).*terms, terms"),
        (np.ones((2, 2)), [[[1, 1], [0, 1]]] * 2, None, "must be symmetric"),
        (np.ones((2, 2)), [-np.eye(2)] * 2, None, "not negative"),
        ([[1, 2], [1]], [[1, 1], [1]], None, "the same terms"),
        ([1, np.nan], [1, 1], None, "estimates must be finite.*draw 1"),
        ([1, 2], [1, -1], None, "not negative"),
        ([1, 2], [1, 1], 0, "df=0"),
        ([{"a": 1, "b": 2}, {"c": 2, "a": 1}], np.ones((2, 2)), None, "in one draw"),
        ([pd.Series(1.0, list(t)) for t in ("aab", "abb")], np.ones((2, 3)), None, "in one draw"),
        ([{"a": 1}, {"a": 2}], [{"b": 1}, {"b": 1}], None, "make them alike"),
        ([pd.DataFrame(np.eye(2))] * 2, np.ones((2, 4)), None, r"table for each draw.*stack"),
    ],
)
def test_bad_input_is_refused(estimates, variances, df, message):
    with pytest.raises(ValueError, match=message):
        pool(estimates, variances, df)


ESTIMATES = np.reshape(
    [1.0, 0.52, -0.31, 1.2, 0.4, -0.15, 0.9, 0.61, -0.42, 1.1, 0.35, -0.28, 0.8, 0.58, -0.09],
    (5, 3),
)
COVARIANCES = np.multiply.outer(
    [1.1, 1.2, 1.3, 1.4, 1.5], [[0.09, 0.01, -0.02], [0.01, 0.04, 0.012], [-0.02, 0.012, 0.05]]
)


@pytest.mark.parametrize(
    ("draws", "df", "terms", "statistic", "freedom", "p"),
    [  # from mitml 0.4.5, which mice's D1 calls
        (3, None, [1, 2], 3.01987072141, 27.7729096799, 0.0650569262768),
        (3, None, [1], 4.14171974522, 36.0102264427, 0.0492502794876),
        (3, 40, [1, 2], 3.01987072141, 4, 0.158735814892),
        (3, 40, [0, 1, 2], 2.83728412186, 7.38278189158, 0.111588040222),
        (5, None, [0, 1, 2], 2.81236174906, 76.1037975366, 0.0449258802388),
        (5, 40, [1, 2], 2.69643592217, 17.4063066607, 0.095473104709),
    ],
)
def test_several_terms_are_tested_as_in_r(draws, df, terms, statistic, freedom, p):
    for unit in np.ones(3), np.array([1e9, 1e-9, 1]):
        pooled = pool(ESTIMATES[:draws] * unit, COVARIANCES[:draws] * np.outer(unit, unit), df)
        found = pooled.test(terms)
        assert [found.statistic, *found.df, found.p] == pytest.approx(
            [statistic, len(terms), freedom, p], rel=1e-9
        )


@pytest.mark.filterwarnings("error")
def test_few_draws_few_rows_and_no_gaps_still_give_a_test():
    for draws, df in (2, 40), (5, 3):  # where R gives NaN, or more freedom than the rows have
        assert 0 < pool(ESTIMATES[:draws], COVARIANCES[:draws], df).test([1, 2]).df[1] < df
    found = pool([[1.0, 2.0]] * 3, [np.eye(2)] * 3).test([0, 1])
    assert found == (2.5, (2, np.inf), pytest.approx(stats.chi2.sf(5, 2)))


def test_matrices_are_matched_by_name_and_pool_as_their_diagonals():
    names, rng = np.array(["a", "b", "c"]), np.random.default_rng(0)
    series = [pd.Series(own, names) for own in ESTIMATES]
    frames = [pd.DataFrame(own, names, names) for own in COVARIANCES]
    shuffled = [own.loc[rng.permutation(names), rng.permutation(names)] for own in frames]
    pooled, plain = pool(series, shuffled), pool(series, COVARIANCES.diagonal(0, 1, 2))
    assert str(pooled) == str(plain)
    for terms in ["b", "c"], ("c", 1), np.array([-1, 1]), pd.Index(["b", "c"]):
        assert pooled.test(terms).p == pytest.approx(0.0786778048336)
    assert pooled.test("b") == plain.test("b")
    with pytest.raises(ValueError, match="needs their covariances"):
        plain.test(["b", "c"])
    for terms in ["d"], [3], [True, False]:
        with pytest.raises(ValueError, match=r"does not name one term.*'a', 'b', 'c'"):
            pooled.test(terms)
    for terms in [], ["b", 1]:
        with pytest.raises(ValueError, match="each once"):
            pooled.test(terms)
    with pytest.raises(ValueError, match="singular"):
        pool(ESTIMATES, np.ones((5, 3, 3))).test([0, 1])


def test_fitted_models_bring_their_covariances_and_freedom():
    smf = pytest.importorskip("statsmodels.formula.api")
    rng = np.random.default_rng(0)
    whole = pd.DataFrame(rng.normal(size=(60, 3)), columns=list("yab")).assign(k=np.arange(60) % 3)
    draws = [whole.assign(a=whole.a + 0.5 * rng.normal(size=60)) for _ in range(4)]
    fits = [smf.ols("y ~ a + b", own).fit() for own in draws]
    by_hand = [f.params for f in fits], [f.cov_params().to_numpy() for f in fits]
    assert str(pool(iter(fits))) == str(pool(*by_hand, df=57)) != str(pool(fits, df=np.inf))
    assert pool(fits).test(["a", "b"]) == pool(*by_hand, df=57).test([1, 2])
    same = pool(fits[:1] * 2).test(["a", "b"])
    assert same.statistic == pytest.approx(fits[0].fvalue)

    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(60) // 6}}
    assert pool([smf.ols("y ~ a", own).fit(**clusters) for own in draws]).df.max() < 9
    several = smf.mnlogit("k ~ a + b", whole).fit(disp=False)
    np.testing.assert_allclose(pool([several] * 2).std, several.bse.unstack())
    np.testing.assert_allclose(pool([several] * 2).estimate, several.params.unstack())
    with pytest.raises(TypeError, match=r"pool\(estimates, variances\)"):
        pool(ESTIMATES)
    with pytest.raises(ValueError, match="at least two draws"):
        pool(fits[0])
