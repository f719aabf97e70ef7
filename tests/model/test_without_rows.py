"""`keep_rows=False`: a model that holds no row of its table."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import torchimpute
from torchimpute import Imputer, cli
from torchimpute._estimators.mixture import estimator as mixture
from torchimpute._options import Options
from torchimpute._tables import rare_rows, reading, streams
from torchimpute.module import fitted_of
from torchimpute.sklearn import LLSImputer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(rows=300, columns=5, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns))
    truth += 0.1 * rng.normal(size=truth.shape)
    return truth, np.where(rng.random(truth.shape) < 0.15, np.nan, truth)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep_rows": 0}, 'use True, False or "auto"'),
        ({"keep_rows": False, "method": "rlls"}, "method='rlls' .* leave one of them out"),
        ({"keep_rows": False, "n_neighbors": 5}, "n_neighbors=5 .* leave one of them out"),
    ],
)
def test_options_that_need_rows_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        Imputer(**options)


def test_every_front_takes_the_option(tmp_path):
    truth, x = table()
    np.save(tmp_path / "x.npy", x)
    cli.main(["fit", str(tmp_path / "x.npy"), "-o", str(tmp_path / "x.pt"), "--no-keep-rows"])
    filled = torchimpute.impute(x, keep_rows=False)
    assert np.sqrt(np.mean((filled - truth)[np.isnan(x)] ** 2)) < 0.4 * truth.std()
    for imputer in (
        Imputer(keep_rows=False).fit(x),
        Imputer.load(tmp_path / "x.pt"),
        LLSImputer(keep_rows=False).fit(x).imputer_,
    ):
        assert fitted_of(imputer).model.reference is None
        np.testing.assert_allclose(imputer(x), filled)
        assert (imputer.explain(x).neighbors == -1).all()
    assert fitted_of(Imputer(keep_rows=True).fit(x)).model.reference is not None


def test_what_asks_about_rows_has_nothing_to_do():
    _, x = table()
    imputer = Imputer(keep_rows=False).fit(x)
    found = imputer.explain(x, rows=np.arange(len(x)))
    assert np.isnan(found.alpha).all() and (found.std[np.isnan(x)] > 0).all()
    np.testing.assert_array_equal(found.values, imputer.explain(x).values)
    report = torchimpute.evaluate(x, keep_rows=False)
    assert str(report) != str(torchimpute.evaluate(x, keep_rows=True))


def test_portable_carries_rows_only_when_told_to():
    x = torch.from_numpy(table()[1])
    with pytest.raises(ValueError, match=r"300 rows.*keep_rows=False.*portable\(keep_rows=True\)"):
        Imputer(keep_rows=True).fit(x).portable()
    imputer = Imputer(keep_rows=False).fit(x)
    torch.testing.assert_close(imputer.portable()(x), imputer(x))


def clinic(rows, seed=0):
    """Visits with measurements, a heap at zero that an answer explains, and kinds of category."""
    rng = np.random.default_rng(seed)
    truth, _ = table(rows, 3, seed)
    smokes = truth[:, 0] > 0
    frame = pd.DataFrame(truth, columns=list("abc")).assign(
        level=np.exp(truth[:, 1] / 2 + rng.normal(size=rows) / 4),
        smokes=np.where(smokes, "yes", "no"),
        spent=np.where(smokes, rng.gamma(4, 9, rows), 0),
        grade=pd.cut(truth[:, 2], [-99, -1, 0, 1, 99], labels=list("ABCD")),
        town=[f"t{k}" for k in rng.integers(18, size=rows)],
    )
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    patient = np.arange(rows) // 6
    height = rng.normal(170, 9, rows)[patient]
    return frame.assign(height=height, patient=patient, day=np.arange(rows) % 6 + patient // 4)


KINDS = {
    "rows": {},
    "snap": {"snap": True},
    "units": {"group": "patient"},
    "panel": {"group": "patient", "time": "day"},
    "limits": {"censored": {"level": "below"}},
}


@pytest.fixture(scope="module", params=KINDS)
def options(request):
    return {"keep_rows": False, **KINDS[request.param]}


def used(frame, options):
    keys = {"patient", "day"} - {options.get("group"), options.get("time")}
    return frame.drop(columns=list(keys))


@pytest.fixture(scope="module")
def fitted(options):
    frame = used(clinic(420), options)
    return frame, Imputer(**options).fit(frame)


def test_it_stores_no_value_of_a_row_but_the_ends_of_a_range(fitted, tmp_path):
    frame, imputer = fitted
    imputer.save(tmp_path / "model.pt")
    saved = torch.load(tmp_path / "model.pt")
    stored = torch.cat([t.flatten() for t in saved.values() if t.is_floating_point()]).numpy()
    pickled = pickle.dumps(imputer)
    for name in "a", "b", "c", "level", "spent", "height":
        cells = frame[name].dropna().to_numpy()
        inner = cells[(cells > cells.min()) & (cells < cells.max())]
        for values in inner, (inner - cells.mean()) / cells.std():
            assert not np.isclose(values[:, None], stored, rtol=1e-12, atol=0).any(), name
        assert not any(value.tobytes() in pickled for value in inner)
        assert cells.max().tobytes() in pickled or name == "level", "the search can find a value"
    counts = [t for name, t in saved.items() if name.endswith("links.counts")]
    assert counts and counts[0].min() >= 10


def test_its_size_does_not_grow_with_the_table(options, monkeypatch):
    """Once it has all the components that it may have, which small tables here already do."""
    monkeypatch.setattr(mixture, "MOST", 16)
    sizes = [
        len(pickle.dumps(Imputer(**options).fit(used(clinic(n), options)))) for n in (420, 2100)
    ]
    assert sizes[1] < 1.2 * sizes[0]


def test_it_serves_categories_deviations_draws_and_codes(fitted):
    frame, imputer = fitted
    found, (draw,) = imputer.explain(frame), imputer.sample(frame, 1, None, torch.Generator())
    assert found.values.notna().all(axis=None) and draw.notna().all(axis=None)
    assert (found.std.a[frame.a.isna()] > 0).all()
    sure = frame.smokes.isna() & (frame.a.abs() > frame.a.std() / 2)
    assert ((found.values.smokes == "yes") == (frame.a > 0))[sure].mean() > 0.9
    assert (draw.spent[frame.spent.isna() & (frame.smokes == "no")] == 0).all()
    assert draw.spent[frame.spent.isna() & (frame.smokes == "yes")].nunique() > 5
    assert imputer.encode(frame).codes.shape == (len(frame), 3)


@pytest.mark.parametrize("levels", [3, 30])
@pytest.mark.parametrize("column", ["town", "flag", "seldom"])
def test_what_only_one_row_has_tells_nothing_of_that_row(column, levels):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(table(600)[0], columns=list("abcde"))
    frame = frame.assign(town=rng.integers(levels, size=600), flag=0.0, seldom=np.nan)
    one = frame.a.idxmax()
    frame.loc[[one, one - 1], "seldom"] = 7.5, 2.5
    frame.loc[one, ["town", "flag"]] = 99, 1
    asked = (frame.loc[[one]] * np.nan).assign(**{column: frame.loc[one, column]})
    with pytest.warns(UserWarning, match="'town' and 'flag' inform no.*'seldom' are guesses"):
        imputer = Imputer(keep_rows=False, categorical=["town"]).fit(frame)
    found = imputer.explain(asked)
    assert found.values.a.item() == pytest.approx(frame.a.mean(), abs=0.05 * frame.a.std())
    if column != "seldom":
        assert (found.values.seldom.item(), found.std.seldom.item()) == (5, np.inf)


def test_a_rare_level_alone_is_reported():
    x = np.c_[table()[1], np.arange(300) % 2 + 2 * (np.arange(300) == 7)]
    with pytest.warns(UserWarning, match="the rare values in column 5 inform no fill"):
        Imputer(keep_rows=False, categorical=[5]).fit(x)


def test_a_patient_is_not_remembered():
    frame = clinic(420).drop(columns="day")
    asked = frame.assign(height=np.nan, a=np.nan, b=np.nan, c=np.nan)
    for keep, remembered in (True, True), (False, False):
        imputer = Imputer(keep_rows=keep, group="patient").fit(frame)
        own, stranger = imputer(asked), imputer(asked.assign(patient=asked.patient + 1000))
        for name in "a", "height":
            assert np.allclose(own[name], stranger[name]) != remembered


def test_under_ten_rows_are_refused():
    with pytest.raises(ValueError, match=r"10 rows or more.*leave keep_rows out"):
        Imputer(keep_rows=False).fit(table(9)[0])


@pytest.mark.parametrize("options", [{}, {"time": True}, {"censored": {0: "below"}}], ids=str)
def test_gradients(options):
    truth, x = map(torch.from_numpy, table(100, 3))
    imputer, seen = Imputer(keep_rows=False, **options).fit(x), ~x[:6].isnan()
    assert not seen.all()
    assert torch.autograd.gradcheck(lambda rows: imputer(rows, seen), truth[:6].requires_grad_())


def test_a_file_keeps_its_decimals(tmp_path):
    given, filled = tmp_path / "x.csv", tmp_path / "filled.csv"
    pd.DataFrame(table()[1].round(2), columns=list("abcde")).to_csv(given, index=False)
    cli.main(["fill", str(given), "-o", str(filled), "--no-keep-rows"])
    found = pd.read_csv(filled)
    assert found.notna().all(axis=None) and found.equals(found.round(2))


@pytest.mark.parametrize("kind", ["array", "pandas", "polars", "pyarrow"])
def test_nothing_in_a_long_stream_is_missed(kind, monkeypatch):
    pl, pa = map(pytest.importorskip, ("polars", "pyarrow"))
    monkeypatch.setattr(streams, "DEFAULT_CAP", 400)
    monkeypatch.setattr(rare_rows, "ENOUGH_VALUES", 100)
    frame = pd.DataFrame(table(20_000, 3)[1], columns=list("abc")).assign(kind=0, late=np.nan)
    frame.loc[::2, "kind"] = 1
    frame.loc[7000:7029, "kind"], frame.loc[7000:7029, "a"] = 2, 3.0
    frame.loc[19_970:, "late"] = 2 * frame.b

    def batches(size):
        for start in range(0, len(frame), size):
            part = frame[start : start + size]
            if kind == "array":
                yield part.to_numpy()
            else:
                part = part.astype({"kind": str})
                convert = {"polars": pl.from_pandas, "pyarrow": pa.Table.from_pandas}
                yield convert[kind](part) if kind in convert else part

    options = Options(keep_rows=False, categorical=[3] if kind == "array" else None)
    found = [reading.prepare(batches(size), None, options, "x") for size in (333, 5000)]
    x = found[0].x.numpy()
    assert found[0].numbers.equal(found[1].numbers) and len(x) <= 500
    np.testing.assert_array_equal(np.nanmax(x, 0), frame.max())
    np.testing.assert_array_equal(np.nanmin(x, 0), frame.min())
    assert (x[:, 3] == 2).sum() == 30 and np.isfinite(x[:, 4]).sum() == frame.late.count()
