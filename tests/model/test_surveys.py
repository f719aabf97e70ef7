"""Draws and snapped fills are real answers; ordered categories, and those of many levels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from generators import registry, survey

from torchimpute import Imputer, evaluate, impute, plot_draws
from torchimpute._core.encodings.encoding import MAX_CATEGORIES
from torchimpute._model.legacy import format_2

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORDS = ["never", "rarely", "at times", "often", "mostly", "always"]


def holed(frame, *blocks, share=0.25, seed=1):
    """Each block of columns goes missing together. By default every column is a block."""
    rng, lost = np.random.default_rng(seed), pd.DataFrame(False, frame.index, frame.columns)
    for block in blocks or [[name] for name in frame]:
        lost.loc[rng.random(len(frame)) < share, block] = True
    return frame.mask(lost)


def items(rows=1200, count=5, seed=0):
    """Answers from 1 to 6 that share a factor, and crowd towards the top."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(rows, 1)) + 0.9 * rng.normal(size=(rows, count))
    answers = 1.0 + np.digitize(latent, [-2, -1.2, -0.8, 0.1, 1.1])
    return pd.DataFrame(answers, columns=[f"q{j}" for j in range(count)])


def drawn(frame, n=5, **options):
    return pd.concat(Imputer(**options).fit(frame).sample(frame, n))


@pytest.mark.parametrize("dtype", ["float64", "float32", "Int64"])
def test_answers_are_drawn_in_their_true_shares(route, dtype):
    truth = items()
    x = holed(truth).astype(dtype)
    draws, gaps = drawn(x, 20, **route), x.isna().to_numpy()
    values = draws.to_numpy(float)[np.tile(gaps, (20, 1))]
    assert set(values) == {1, 2, 3, 4, 5, 6}
    shares = [np.bincount(v.astype(int)) / len(v) for v in (values, truth.to_numpy().ravel())]
    np.testing.assert_allclose(*shares, atol=0.025)
    np.testing.assert_allclose(draws.astype(float).corr(), truth.corr(), atol=0.05)


@pytest.mark.parametrize("keep_rows", [True, False])
def test_draws_among_many_answers_are_as_wide_as_the_fills_err(keep_rows):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(1500, 1)) + 0.3 * rng.normal(size=(1500, 5))
    truth = pd.DataFrame(np.round(5 * latent))
    x = holed(truth, share=0.1)
    imputer, gaps = Imputer(keep_rows=keep_rows).fit(x), x.isna().to_numpy()
    imputer._fitted.equations = None  # as for a layer, and wherever the fills have the lead
    draws = np.stack(imputer.sample(x, 20, generator=torch.Generator().manual_seed(0)))
    error = (imputer(x) - truth).to_numpy()[gaps].std()
    assert draws.var(0, ddof=1)[gaps].mean() ** 0.5 == pytest.approx(error, rel=0.15)


@pytest.mark.parametrize("method", ["auto", "rlls", "lls", "knn"])
def test_every_kind_of_value_is_drawn_as_itself(method):
    rng = np.random.default_rng(0)
    f = rng.normal(size=800)
    truth = pd.DataFrame({"f": f, "flag": 1.0 * (f + rng.normal(size=800) > 0)})
    truth["thirds"] = np.round(f + rng.normal(size=800)) / 3
    truth["count"] = np.round(5000 + 900 * (f + rng.normal(size=800)))
    truth["gain"] = np.where(f + rng.normal(size=800) > 2, np.exp(8 + rng.normal(size=800)), 0)
    x = holed(truth, ["flag"], ["thirds"], ["count"], ["gain"])
    draws = drawn(x, method=method)
    assert draws.flag.isin([0, 1]).all() and draws.thirds.isin(truth.thirds).all()
    assert (draws["count"] % 1 == 0).all() and not draws["count"].isin(truth["count"]).all()
    zeros = (draws.gain[np.tile(x.gain.isna(), 5)] == 0).mean()
    assert zeros == pytest.approx((x.gain.dropna() == 0).mean(), abs=0.04)


@pytest.mark.parametrize("options", [{}, {"time": True}], ids=["rows", "time"])
@pytest.mark.parametrize(("odds", "slope"), [(-3.9, 0), (-6, 1), (-3.2, 1), (-1.9, 1.5), (4, 1)])
def test_a_rare_answer_is_drawn_by_its_odds(options, odds, slope):
    rng = np.random.default_rng(0)
    causes, lost = rng.normal(size=(1500, 3)), rng.random(1500) < 0.3
    logits = odds + slope * causes.sum(1)
    x = np.c_[np.where(lost, np.nan, logits + rng.logistic(size=1500) > 0), causes]
    imputer = Imputer(**options).fit(x)
    odds, shares = imputer(x)[lost, 0], imputer.sample(x, 200)[:, lost, 0].mean(0)
    truth = 1 / (1 + np.exp(-logits[lost]))  # which an equation follows better than a fill does
    errors = abs(shares - (odds if options else truth))
    assert errors.max() < 0.3 if options else errors.max() < 0.4 and errors.mean() < 0.04
    assert shares.mean() == pytest.approx(odds.mean(), abs=0.3 * min(odds.mean(), 1 - odds.mean()))


@pytest.mark.parametrize("dtype", ["float64", "boolean"])
@pytest.mark.parametrize("shares", [[1 / 8] * 8, [0.4, 0.3, 0.15, 0.1, 0.03, 0.02]])
def test_dummies_are_drawn_one_to_a_row_in_their_shares(dtype, shares):
    rng = np.random.default_rng(0)
    dummies = pd.DataFrame(rng.multinomial(1, shares, 8000) * 1.0).add_prefix("d")
    x = holed(dummies, list(dummies)).astype(dtype).assign(a=rng.normal(size=8000))
    draws = drawn(x, 20)[list(dummies)].to_numpy(float)[np.tile(x.d0.isna(), 20)]
    assert np.isin(draws, [0, 1]).all() and (draws.sum(1) == 1).all()
    np.testing.assert_allclose(draws.mean(0), x[list(dummies)].astype(float).mean(), rtol=0.25)


def test_shares_of_a_whole_stay_shares():
    x = holed(pd.DataFrame(100 * np.random.default_rng(0).dirichlet([0.5, 1, 2, 4], 800)))
    draws = drawn(x)
    assert (draws >= 0).all(axis=None)
    np.testing.assert_allclose(draws.sum(axis=1), 100)


def test_ordered_and_boolean_items_add_up_to_their_score():
    truth = items(900, 3).assign(q2=lambda own: 1.0 * (own.q2 > 4))
    x = holed(truth.assign(score=truth.sum(axis=1))).astype({"q2": "boolean"})
    imputer = Imputer(ordinal=["q0", "q1"], snap=True).fit(x)
    filled = pd.concat([imputer(x), *imputer.sample(x, 3)]).astype(float)
    assert (filled.score == filled.q0 + filled.q1 + filled.q2).all()


@pytest.fixture(scope="module")
def form():
    """A code and its label, a question that a "no" skips, and nested totals."""
    rng = np.random.default_rng(0)
    frame = items(900, 4)
    years = np.clip(np.round(10 + frame.q0 + 2 * rng.normal(size=900)), 8, 19)
    frame["years"], frame["school"] = years, pd.Categorical([f"s{y * 7 % 13:g}" for y in years])
    frame["smokes"] = np.where(frame.q1 + 2 * rng.normal(size=900) > 5, "yes", "no")
    frame["spent"] = np.where(frame.smokes == "yes", rng.gamma(3, 10, 900), 0)
    frame["part"] = frame.q0 + frame.q1
    frame["total"] = frame.part + frame.q2 + frame.q3
    frame["rent"], frame["food"] = rng.gamma(9, 50, (2, 900))
    return frame.assign(costs=frame.rent + frame.food)


def assert_consistent(filled, form):
    labels = form.groupby("years").school.first().astype(str)
    assert (filled.years.map(labels) == filled.school.astype(str)).all()
    assert ((filled.smokes == "no") == (filled.spent == 0)).all()
    assert (filled.part == filled.q0 + filled.q1).all()
    assert (filled.total == filled.part + filled.q2 + filled.q3).all()
    assert filled[["q0", "q1", "q2", "q3"]].isin(range(1, 7)).all(axis=None)
    np.testing.assert_allclose(filled.costs, filled.rent + filled.food, rtol=1e-9)


TOGETHER = (
    ["years", "school"],
    ["smokes", "spent"],
    ["q0", "q1", "part", "total"],
    ["rent", "costs"],
)


@pytest.mark.parametrize("blocks", [TOGETHER, ()], ids=["together", "scattered"])
def test_draws_and_snapped_fills_keep_what_always_holds(route, form, blocks):
    x = holed(form, *blocks, share=0.2)
    imputer = Imputer(snap=True, **route).fit(x)
    for filled in pd.concat(imputer.sample(x, 3)), imputer(x), imputer.explain(x).values:
        assert_consistent(filled, form)
    pd.testing.assert_frame_equal(imputer(x).mask(x.isna()), x)
    pd.testing.assert_frame_equal(imputer(x[100:140]), imputer(x)[100:140])


def test_that_holds_along_time_and_after_saving(form, tmp_path):
    x = holed(form, share=0.15)
    Imputer(snap=True, time=True).fit(x).save(tmp_path / "model.pt")
    imputer = Imputer.load(tmp_path / "model.pt")
    for filled in *imputer.sample(x, 2), imputer(x):
        assert_consistent(filled, form)


def test_plain_fills_are_not_snapped_and_snapping_costs_only_the_rounding():
    truth = items()
    x = holed(truth)
    plain, snapped = impute(x), impute(x, snap=True)
    assert (plain % 1 != 0).any(axis=None)
    pd.testing.assert_frame_equal(snapped, plain.round())


def test_no_rule_is_found_in_noise_and_an_observed_breach_is_kept(form):
    rng = np.random.default_rng(0)
    noise = np.c_[rng.integers(4, size=(400, 6)), rng.normal(size=(400, 3))]
    rules = Imputer(snap=True).fit(noise)._fitted.model.stages[0].rules
    assert rules.support and rules.links is None and rules.totals == ()
    row = form[:1].assign(smokes="no", spent=5.0, q0=np.nan, part=99.0, total=np.nan)
    filled = Imputer(snap=True).fit(form)(row)
    assert filled.spent[0] == 5 and filled.part[0] == 99 and filled.q0[0] in range(1, 7)


def test_bounds_come_before_real_values():
    x = holed(items(300))
    draws = drawn(x, bounds=(2, 5)).to_numpy()[np.tile(x.isna(), (5, 1))]
    assert set(draws) == {2, 3, 4, 5}


def test_a_model_of_the_first_format_draws_real_answers():
    x = holed(items(300) / 10)
    imputer = Imputer(keep_rows=True).fit(x)
    (stage,) = imputer._fitted.model.stages
    stored = format_2.Stored("reference", **vars(stage.reference) | {"values": None})
    neighbors = stage.estimators[1].replace(reference=format_2._reference(stored, stage.encoding))
    model = imputer._fitted.model.replace(stages=(stage.swapping(neighbors),))
    imputer._adopt(imputer._fitted.replace(model), model.device)
    assert set(imputer.sample(x, 2)[0].to_numpy().flat) == {i / 10 for i in range(1, 7)}


def worded(x, ordered=True):
    dtype = pd.CategoricalDtype(WORDS, ordered)
    return x.apply(lambda column: column.map(dict(enumerate(WORDS, 1))).astype(dtype))


def filled_in_polars(x):
    pl = pytest.importorskip("polars")
    return impute(pl.from_pandas(worded(x).astype(object)).cast(pl.Enum(WORDS))).to_pandas()


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: impute(worded(x)),
        lambda x: impute(pa.table(worded(x))).to_pandas(),
        filled_in_polars,
        lambda x: impute(worded(x).astype(object), ordinal=dict.fromkeys(x, WORDS)),
        lambda x: worded(impute(x, ordinal=list(x))),
        lambda x: worded(pd.DataFrame(impute(x.to_numpy(), ordinal=range(5)), columns=x.columns)),
    ],
    ids=["pandas", "arrow", "polars", "listed", "floats", "array"],
)
def test_ordered_categories_are_as_good_as_numbers(fill):
    truth = items(600)
    x = holed(truth)
    numbers = fill(x).astype(str).apply(lambda column: column.map(WORDS.index) + 1)
    error, rounded = ((f - truth).pow(2).sum().sum() for f in (numbers, impute(x).round()))
    assert error <= 1.03 * rounded


def test_an_order_that_the_table_belies_is_not_used():
    rng = np.random.default_rng(0)
    month = rng.integers(12, size=1000)
    frame = pd.DataFrame({"heat": np.cos(month * np.pi / 3) + 0.1 * rng.normal(size=1000)})
    frame["month"] = pd.Categorical(month, ordered=True)
    assert Imputer().fit(frame)._fitted.model.encoding.ordinals is None


def test_an_unseen_grade_is_kept_and_informs_nothing():
    x = worded(items(300))
    imputer = Imputer().fit(x)
    rows = x[:1].astype(object).assign(q0=None).iloc[[0, 0]].assign(q1=["refused", None])
    filled = imputer(rows)
    assert filled.q1.iloc[0] == "refused" and filled.q0.iloc[0] == filled.q0.iloc[1]
    assert evaluate(x).scores[0]["wrong"] > 0


@pytest.mark.parametrize(
    ("ordinal", "message"),
    [
        (["q0"], "whose order is not known; list them"),
        ({"q0": WORDS[1:]}, "does not list 'never'"),
        ({"q0": [*WORDS, "often"]}, "twice"),
        (["q9"], "names column 'q9'"),
        ("q0", "use a list of column"),
    ],
)
def test_an_unknown_order_is_refused(ordinal, message):
    with pytest.raises(ValueError, match=message):
        impute(worded(items(200)).astype(object), ordinal=ordinal)


def test_many_levels_are_used_and_filled(route):
    truth = registry(1800, 299)
    truth["county"] = pd.Categorical([f"c{int(town[1:]) % 60}" for town in truth.town])
    x = holed(truth, ["v"], ["county"])
    imputer = Imputer(**route).fit(x)
    found, gaps = imputer.explain(x), x.isna()
    errors = [(f.v - truth.v)[gaps.v].std() for f in (found.values, impute(x[list("vwxyz")]))]
    assert errors[0] < 0.75 * errors[1]
    assert (found.values.county == truth.county)[gaps.county].mean() > 0.85
    assert found.std.county[gaps.county].between(0, 0.5, "right").all()
    settled = gaps.county & x.town.isin(x.town[~gaps.county])
    assert (imputer.sample(x, 1)[0].county == truth.county)[settled].all()


def test_many_levels_that_nothing_predicts_get_the_commonest_and_their_shares():
    rng = np.random.default_rng(0)
    level = np.where(rng.random(1500) < 0.6, 0, rng.integers(1, 40, 1500))
    x = np.c_[np.where(rng.random(1500) < 0.3, np.nan, level), rng.normal(size=(1500, 3))]
    x[0], gaps = np.nan, np.isnan(x[:, 0])
    imputer = Imputer(categorical=[0]).fit(x)
    assert (imputer(x)[gaps, 0] == 0).mean() > 0.97 and imputer(x)[0, 0] == 0
    assert (imputer.sample(x, 5)[:, gaps, 0] == 0).mean() == pytest.approx(0.6, abs=0.06)


@pytest.mark.parametrize("levels", [10, 100, 3000])
def test_a_saved_model_takes_few_bytes_and_fills_the_same(levels, tmp_path):
    x = holed(registry(max(1000, 2 * levels), levels), share=0.2)
    imputer = Imputer(n_neighbors=8).fit(x)
    imputer.save(tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size <= 4 * 8 * x.size
    assert Imputer.load(tmp_path / "model.pt")(x[:50]).equals(imputer(x[:50]))


def test_too_many_categories_are_refused():
    x = np.arange(MAX_CATEGORIES + 1.0)[:, None].repeat(2, 1)
    with pytest.raises(ValueError, match="10,001 categories and the limit is 10,000"):
        impute(x, categorical=[1])


def test_parts_of_a_table_are_drawn_as_the_whole_is():
    x = torch.tensor(holed(survey(200)).to_numpy())
    fitted = Imputer().fit(x)._fitted
    whole, part = (
        fitted.draw(fitted.read(x[start:]).asked, 2, torch.Generator().manual_seed(1), start)
        for start in (0, 120)
    )
    torch.testing.assert_close(part, whole[:, 120:])


@pytest.mark.parametrize("options", [{"time": True}, {"group": "unit"}], ids=["time", "group"])
@pytest.mark.parametrize("lost", [["place"], ["place", "size"]], ids=["cells", "rows"])
def test_many_levels_are_drawn_in_their_shares_in_context(options, lost):
    rng, odds = np.random.default_rng(0), np.arange(1, 31) ** -1.7
    places = pd.Categorical(rng.choice(30, 1500, p=odds / odds.sum()))
    x = holed(pd.DataFrame({"place": places, "size": rng.normal(size=1500)}), lost)
    x = x.assign(unit=np.arange(1500) // 10) if "group" in options else x
    draws = drawn(x, 10, **options).place[np.tile(x.place.isna(), 10)]
    shares = (own.value_counts(normalize=True) for own in (draws, x.place))
    assert pd.Series.sub(*shares).abs().sum() / 2 < 0.12


def test_a_level_that_lasts_is_drawn_through_its_gaps():
    rng = np.random.default_rng(0)
    states = rng.integers(40, size=1500)[np.cumsum(rng.random(1500) < 0.05)]
    truth = pd.DataFrame({"state": pd.Categorical(states), "size": rng.normal(size=1500)})
    x = holed(truth, ["state"])
    assert (Imputer(time=True).fit(x).sample(x, 1)[0] == truth).state[x.state.isna()].mean() > 0.8


def test_the_picture_shows_observed_and_drawn_values(tmp_path):
    x = holed(survey(300).assign(**{"$x^": ["=a", "b", "b"] * 100}), ["income"], ["$x^"])
    imputer = Imputer().fit(x)
    smooth, bars = plot_draws(imputer, x, tmp_path / "draws.png").axes
    assert (smooth.get_title(), len(smooth.lines)) == ("income", 6)
    assert [bar.get_height() for bar in bars.patches] == pytest.approx(
        x["$x^"].value_counts(normalize=True).sort_index().tolist()
    )
    assert (tmp_path / "draws.png").stat().st_size
    for columns in "income", pd.Index(["income"]), np.array(["income"]):
        assert [axes.get_title() for axes in plot_draws(imputer, x, None, columns).axes] == [
            "income"
        ]
    with pytest.raises(ValueError, match=r"cannot plot column 'age'.*columns 'income' and"):
        plot_draws(imputer, x, columns=["age"])


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table])
def test_a_dtype_with_other_levels_is_no_tick_box(kind):
    mains = pd.Categorical(["all", None, "all"] * 10, ["all", "none"])
    filled = impute(kind(pd.DataFrame({"size": np.arange(30.0), "mains": mains})))
    assert list(map(str, filled["mains"])) == ["all"] * 30
