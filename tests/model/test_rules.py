"""What always holds in a table holds in its fills and draws. Nothing else is taken for a rule."""

import numpy as np
import pandas as pd
import pytest
import torch

from torchimpute import Imputer, impute
from torchimpute.cli import source
from torchimpute.module import fitted_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def holed(truth, share=0.15, seed=1):
    lost = np.random.default_rng(seed).random(truth.shape) < share
    return truth.mask(lost) if isinstance(truth, pd.DataFrame) else np.where(lost, np.nan, truth)


def rules_of(imputer):
    return fitted_of(imputer).model.stages[-1].rules


def completions(x, **options):
    imputer = Imputer(**options).fit(x)
    return imputer(x), *imputer.sample(x, 2, generator=torch.Generator().manual_seed(0))


def with_total(rows, parts, others, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, parts + others))
    return np.c_[x[:, :parts].sum(1), x]


@pytest.mark.parametrize("keep_rows", ["auto", False])
@pytest.mark.parametrize(("rows", "parts", "others"), [(40, 2, 1), (300, 3, 30), (900, 12, 3)])
def test_a_total_is_exact_and_its_deviation_says_so(route, rows, parts, others, keep_rows):
    truth = with_total(rows, parts, others)
    x = holed(truth, 0.12)
    imputer = Imputer(keep_rows=keep_rows, **route).fit(x)
    found, gaps = imputer.explain(x), np.isnan(x[:, : parts + 1])
    alone = gaps & (gaps.sum(1, keepdims=True) == 1)
    errors, std = ((own[:, : parts + 1]) for own in (abs(found.values - truth), found.std))
    assert errors[alone].max() < 1e-9 and (errors <= std)[alone].all() and std[alone].max() < 1e-6
    assert rows < 100 or (errors < 1.645 * std)[gaps & ~alone].mean() > 0.8
    for filled in imputer(x), *imputer.sample(x, 2):
        np.testing.assert_allclose(filled[:, 0], filled[:, 1 : parts + 1].sum(1), atol=1e-8)


def invoices(rows=500, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"count": rng.integers(0, 30, rows) * 1.0})
    frame["price"] = rng.lognormal(3, 0.6, rows).round(2)
    frame["net"] = (frame["count"] * frame.price).round(2)
    frame["postage"] = rng.uniform(2, 9, rows).round(2)
    return frame.assign(due=(frame.net + frame.postage).round(2), age=rng.normal(40, 9, rows))


def people(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    cm = rng.normal(170, 10, rows)
    kg = rng.lognormal(3.25, 0.17, rows) * (cm / 100) ** 2
    return pd.DataFrame({"cm": cm, "kg": kg, "bmi": kg / (cm / 100) ** 2}).round(1)


def meals(rows=400, seed=0):
    frame = pd.DataFrame(np.random.default_rng(seed).gamma(2, 9, (rows, 4)), columns=list("pcfs"))
    return frame.assign(kcal=4.1 * frame.p + 3.7 * frame.c + 9.3 * frame.f).round(1)


def shares(rows=400, seed=0):
    return pd.DataFrame(100 * np.random.default_rng(seed).dirichlet([1, 2, 3, 4], rows)).round()


def weather(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    low = rng.normal(5, 8, rows).round(1)
    frame = pd.DataFrame({"low": low, "high": (low + rng.gamma(1.5, 3, rows)).round(1)})
    return frame.assign(mean=frame.mean(axis=1).round(1), f=(1.8 * frame.high + 32).round())


KINDS = {  # each with how far off a row is, in units of what rounding allows
    invoices: lambda t: np.maximum(
        abs(t.due - t.net - t.postage), abs(t.net - t["count"] * t.price) / (1 + t["count"])
    ) / 0.01,
    people: lambda t: abs(t.bmi - t.kg / (t.cm / 100) ** 2) / 0.15,
    meals: lambda t: abs(t.kcal - 4.1 * t.p - 3.7 * t.c - 9.3 * t.f) / 1.2,
    shares: lambda t: abs(t.sum(axis=1) - 100) / 2.1 + 9 * (t < 0).any(axis=1),
    weather: lambda t: np.maximum(
        abs(t["mean"] - t.low / 2 - t.high / 2) / 0.15, abs(t.f - 1.8 * t.high - 32) / 1.05
    ) + 9 * (t.low > t.high + 0.1),
}  # fmt: skip


def trips(rows, seed):
    rng = np.random.default_rng(seed)
    km, speed = rng.gamma(3, 10, rows), rng.lognormal(3.5, 0.3, rows)
    return pd.DataFrame({"km": km, "hours": km / speed, "speed": speed})


@pytest.mark.parametrize("keep_rows", ["auto", False])
@pytest.mark.parametrize("kind", [invoices, people, trips])
def test_intervals_hold_the_gaps_that_a_product_leaves_open(kind, keep_rows):
    hits = []
    for seed in range(3):
        truth = kind(2000, seed)
        x = holed(truth, 0.1, seed + 10)
        found = Imputer(keep_rows=keep_rows).fit(x).explain(x)
        left_open = (found.std > 0.03 * truth.std()).to_numpy()[:, :3]
        inside = abs(found.values - truth) <= 1.645 * found.std
        hits.extend(inside.to_numpy()[:, :3][left_open])
    assert 0.85 < np.mean(hits) < 0.95


@pytest.mark.parametrize("options", [{}, {"keep_rows": False}, {"snap": True}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_rounded_sums_products_and_ratios_hold(kind, options):
    x = holed(kind())
    fills, *draws = completions(x, **options)
    for filled in fills, *draws:
        assert (KINDS[kind](filled) > 1).mean() < 0.005
        pd.testing.assert_frame_equal(filled.mask(x.isna()), x)
    whole = (x % 1).fillna(0).eq(0).all()
    assert all((own.loc[:, whole] % 1 == 0).all(axis=None) for own in draws)


@pytest.mark.parametrize("kind", KINDS)
def test_a_typing_error_is_kept_and_unmakes_no_rule(kind):
    truth = kind(seed=2)
    x = holed(truth, 0.1)
    wrong = x.dropna().index[[3, 50, 90]]
    for row, column in zip(wrong, [1, 2, 2], strict=True):
        x.iloc[row, column] = x.iloc[row, column] * 1.5 + 7
    filled = impute(x)
    pd.testing.assert_frame_equal(filled.loc[wrong], x.loc[wrong])
    assert (KINDS[kind](filled.drop(wrong)) > 1).mean() < 0.005


def test_a_term_that_is_seldom_there_is_no_typing_error():
    truth = with_total(1000, 3, 2)
    truth[:, 4] = np.where(np.arange(1000) % 70, 0, truth[:, 4] + 4)
    truth[:, 0] += truth[:, 4]
    asked = np.c_[np.full(1000, np.nan), truth[:, 1:]]
    np.testing.assert_allclose(Imputer().fit(holed(truth, 0.05))(asked), truth, atol=1e-8)


def test_a_total_may_pass_the_fitted_range_but_no_bound_or_end_of_a_scale():
    items = np.random.default_rng(0).integers(1, 6, (300, 8)) * 1.0
    x = np.c_[items, items.sum(1)]
    asked = np.array([[5.0] * 8 + [np.nan], [np.nan] + [2.0] * 7 + [30]])
    filled = Imputer().fit(x)(asked)
    assert filled[0, 8] == 40 > x.max() and filled[1, 0] == 5
    assert Imputer(bounds="observed").fit(x)(asked)[0, 8] == x.max()


def test_whole_numbers_and_decimals_add_up_as_they_are_written(shell):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.poisson([4, 9, 20], (300, 3)), columns=list("abc"))
    truth[["rent", "food"]] = rng.gamma(9, 50, (300, 2)).round(2)
    truth = truth.assign(n=truth.a + truth.b + truth.c, costs=(truth.rent + truth.food).round(2))
    x = holed(truth, 0.25).astype(dict.fromkeys("abcn", "Int64"))
    x.to_csv("in.csv", index=False)
    shell("fill", "in.csv", "-o", "out.csv")
    for filled in impute(x), pd.read_csv("out.csv"):
        assert (filled.n == filled.a + filled.b + filled.c).all()
        np.testing.assert_allclose(filled.costs, filled.rent + filled.food, atol=1e-8)


def bars(rows=500, seed=0):
    ticks = 120 * np.exp(np.random.default_rng(seed).normal(0, 2e-3, rows * 6).cumsum())
    ticks = ticks.reshape(rows, 6).round(2)
    return np.c_[ticks.min(1), ticks[:, 0], ticks[:, -1], ticks.max(1)]


@pytest.mark.parametrize(
    "options", [{}, {"time": True}, {"snap": True}, {"keep_rows": False}], ids=str
)
def test_a_low_and_a_high_enclose_what_lies_between(options):
    for filled in completions(holed(bars(), 0.25), **options):
        assert (filled[:, :1] <= filled).all() and (filled <= filled[:, 3:]).all()


def test_whole_numbers_are_drawn_in_order():
    rng = np.random.default_rng(0)
    owned = rng.poisson(4, 500) * 1.0
    for filled in completions(holed(np.c_[rng.binomial(owned.astype(int), 0.7), owned], 0.3))[1:]:
        assert (filled[:, 0] <= filled[:, 1]).all() and (filled % 1 == 0).all()


@pytest.mark.parametrize("seed", range(6))
def test_chance_and_close_relations_make_no_rule(seed):
    rng = np.random.default_rng(seed)
    rows, factor = [15, 60, 600][seed % 3], rng.normal(size=(600, 1))
    noisy = factor + 0.02 * rng.normal(size=(600, 3)) + [0, 0.04, 9]
    sparse = np.where(rng.random((600, 3)) < 0.01, rng.random((600, 3)), 0) - [0, 0, 20]
    answers = (factor + rng.normal(size=(600, 3))).round().clip(-2, 2) + 50
    x = holed(np.c_[noisy, sparse, answers, rng.lognormal(size=(600, 2)) + 99][:rows], 0.1)
    relations = rules_of(Imputer().fit(x)).relations
    assert relations is None or (rows == 60 and relations.identities is None)


def test_the_papers_methods_fill_as_published():
    x = holed(with_total(200, 2, 1))
    filled, *draws = completions(x, method="knn")
    assert abs(filled[:, 0] - filled[:, 1] - filled[:, 2]).max() > 0.1
    np.testing.assert_allclose(draws[0][:, 0], draws[0][:, 1:3].sum(1), atol=1e-8)


@pytest.fixture(scope="module")
def layer():
    truth = torch.tensor(np.c_[invoices(), bars()])
    x = torch.tensor(holed(truth.numpy()))
    return Imputer(keep_rows=False).fit(x), truth, x


def test_the_portable_module_and_a_loaded_one_keep_the_rules(layer, tmp_path):
    imputer, _, x = layer
    relations = rules_of(imputer).relations
    assert relations.orders and 0 < relations.identities.n_sums < len(relations.identities.weights)
    imputer.save(tmp_path / "model.pt")
    for other in imputer.portable(), Imputer.load(tmp_path / "model.pt", backend="torch"):
        torch.testing.assert_close(other(x), imputer(x), rtol=1e-6, atol=1e-6)
    assert imputer(x.to("meta")).shape == x.shape  # so no step waits for a value


def test_gradients_pass_through_the_rules(layer):
    imputer, truth, x = layer
    rows = ((truth[:, 0] > 0) & x[:, :5].isnan().any(1)).nonzero()[:6, 0]
    seen, given = ~x[rows].isnan(), truth[rows] + 1e-3 * torch.arange(10)
    assert torch.autograd.gradcheck(
        lambda own: imputer(own, seen), given.requires_grad_(), atol=1e-4, fast_mode=True
    )


def meters(units=3, steps=300, seed=0):
    rng = np.random.default_rng(seed)
    used = rng.gamma(1, 2, (2, units, steps)) * (np.arange(steps) % 24 > 11)
    frame = pd.DataFrame(
        {"unit": np.repeat(np.arange(units), steps), "at": np.tile(np.arange(steps), units)}
    )
    frame["kwh"] = (used[0].cumsum(1) + rng.uniform(0, 900, (units, 1))).round().ravel()
    frame["left"] = (5000 - used[1].cumsum(1)).ravel()
    lost = np.convolve(rng.random(len(frame)) < 0.02, np.ones(14), "same") > 0
    return frame.assign(kwh=frame.kwh.mask(lost), left=frame.left.mask(np.roll(lost, 40)))


@pytest.mark.parametrize("options", [{}, {"keep_rows": False}, {"memory_limit": 2**20}], ids=str)
def test_a_meter_never_falls_and_a_stock_never_rises(options):
    x = meters().sample(frac=1, random_state=0)
    fills, *draws = completions(x, time="at", group="unit", **options)
    for filled in fills, *draws:
        steps = filled.sort_values("at").groupby("unit").diff()
        assert steps.kwh.min() >= 0 >= steps.left.max()
    assert (draws[0].kwh % 1 == 0).all() and not draws[0].equals(draws[1])


def test_a_meter_bears_a_typing_error_and_a_reset_but_a_daily_counter_is_none():
    x = meters(1, 900).drop(columns="unit")
    x.loc[x.kwh.dropna().index[100], "kwh"] -= 60
    x.loc[600:, "kwh"] -= 400
    x.loc[595:605, "kwh"], x["today"] = np.nan, np.arange(900) % 100
    imputer = Imputer(time="at").fit(x)
    assert rules_of(imputer).rising.columns.tolist() == [0, 1]
    filled = imputer(x).kwh
    assert filled[200:595].diff().min() >= 0 and filled[606:].diff().min() >= 0


def test_a_causal_meter_reads_no_later_row_and_has_gradients():
    x = torch.tensor(meters(1).to_numpy()[:, 2:])
    imputer = Imputer(time=True, causal=True).fit(x)
    filled = imputer(x.requires_grad_())
    assert (filled.diff(dim=0)[:, 0] >= 0)[x[1:, 0].isnan()].all()
    cut = int(x[:, 0].isnan().nonzero()[20])
    torch.testing.assert_close(imputer(x[:cut]), filled[:cut])
    assert torch.autograd.grad(filled.sum(), x)[0].isfinite().all()


def test_a_meter_in_a_file_is_filled_as_in_one_call(shell, monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 100)
    x = meters(2).sort_values("at", ignore_index=True)
    x.to_parquet("in.parquet")
    shell("fit", "in.parquet", "-o", "model.pt", "--time", "at", "--group", "unit")
    shell("fill", "in.parquet", "-o", "out.parquet", "--model", "model.pt")
    np.testing.assert_allclose(
        pd.read_parquet("out.parquet").left, Imputer.load("model.pt")(x).left
    )


def test_the_compiled_layer_has_a_meters_gradient():
    x = torch.tensor(meters(1).to_numpy()[:, 2:], requires_grad=True)
    layer = Imputer(time=True).fit(x.detach())
    traced = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (layer, traced)))


def test_two_repeats_of_an_answer_make_no_unit_constant():
    rng = np.random.default_rng(0)
    x = np.c_[np.r_[0, 1, :98], rng.integers(2, size=100), rng.normal(size=100)]
    x[:2, 1] = x[2:4, 1]
    assert rules_of(Imputer(group=0).fit(x)).constants is None


def schools(count=60, size=8, seed=0):
    rng, school = np.random.default_rng(seed), np.repeat(np.arange(count), size)
    wealth, kind = rng.normal(size=count).round(3), rng.choice(["state", "church", "free"], count)
    truth = pd.DataFrame({"school": school, "wealth": wealth[school], "kind": kind[school]})
    truth["pupils"] = rng.integers(80, 900, count)[school] * 1.0
    truth["score"] = wealth[school] + rng.normal(size=len(school))
    x = truth.copy()
    for name in "wealth", "kind", "pupils":
        x[name] = x[name].mask((rng.random(count) < 0.25)[school] | (rng.random(len(x)) < 0.1))
    return truth, x


@pytest.mark.parametrize(
    "options", [{}, {"keep_rows": False}, {"snap": True}, {"time": True}], ids=str
)
def test_a_unit_has_one_value_even_if_none_was_given(options):
    truth, x = schools()
    fills, *draws = completions(x, group="school", **options)
    lacking = x.groupby("school").wealth.transform("count") == 0
    for filled in fills, *draws:
        assert (filled.groupby("school")[["wealth", "kind", "pupils"]].nunique() == 1).all(
            axis=None
        )
        assert (filled.wealth == truth.wealth)[~lacking].all()
    error = (fills.wealth - truth.wealth)[lacking].std() / truth.wealth[lacking].std()
    assert error < (1 if "time" in options else 0.6)
    assert (draws[0].wealth - draws[1].wealth)[lacking].std() > 0.4
    assert (draws[0].pupils % 1 == 0).all()


def test_a_unit_outvotes_a_typing_error_in_any_batch_of_a_file(shell, monkeypatch):
    monkeypatch.setattr(source, "BATCH_ROWS", 50)
    truth, x = schools()
    school = x.groupby("school").pupils.count().idxmax()
    first, second = x.index[x.school == school][:2]
    x.loc[[first, second], "pupils"] = 99, np.nan
    x.sample(frac=1, random_state=0).to_csv("in.csv", index=False)
    shell("fill", "in.csv", "-o", "out.csv", "--group", "school")
    filled = pd.read_csv("out.csv").groupby("school")
    assert sorted(filled.get_group(school).pupils) == [99] + [truth.pupils[first]] * 7
    assert (filled.wealth.nunique() == 1).all()


def test_a_spectrum_is_filled_to_about_its_rounding():
    """Any few of its channels nearly settle another, and solving for the wrong one is far worse."""
    rng = np.random.default_rng(3)
    peaks = np.exp(-((np.linspace(0, 1, 60) - np.linspace(0, 1, 6)[:, None]) ** 2) / 0.3)
    x = (3 + (rng.normal(size=(220, 6)) * [0.5, 0.3, 0.1, 0.05, 0.02, 0.01]) @ peaks).round(5)
    gappy = np.where(rng.random(x.shape) < 0.2, np.nan, x)
    assert abs((impute(gappy) - x) / x.std(0)).max() < 3e-4
