"""Gaps that do not apply: which they are, what each front does with them, and what is said."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from torchimpute import Imputer, impute
from torchimpute.sklearn import LLSImputer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def survey(rows=300, seed=0):
    """Only smokers are asked how much, and some of them do not say."""
    rng = np.random.default_rng(seed)
    age, smokes = rng.normal(45, 12, rows), rng.random(rows) < 0.35
    frame = pd.DataFrame({"age": age, "pulse": age / 2 + rng.normal(50, 4, rows)})
    frame["smokes"] = np.where(smokes, "yes", "no")
    frame["daily"] = np.where(
        smokes & (rng.random(rows) > 0.15), age / 3 + rng.random(rows), np.nan
    )
    return frame, ~smokes


def coded(frame):
    return frame.assign(smokes=frame.smokes.map({"no": 0.0, "yes": 1.0}))


def said(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("options", [{}, {"keep_rows": False}, {"method": "knn"}, {"snap": True}])
@pytest.mark.parametrize("kind", [pd.DataFrame, coded])
def test_a_frame_keeps_them_in_fills_draws_and_explanations(kind, options):
    frame, skipped = survey()
    imputer = Imputer(**options).fit(x := kind(frame))
    found = imputer.explain(x)
    for filled in imputer(x), found.values, found.std, *imputer.sample(x, 2):
        np.testing.assert_array_equal(filled.daily.isna(), skipped)
    np.testing.assert_array_equal(found.missing.daily, frame.daily.isna() & ~skipped)
    assert not found.fallback.any()


def test_what_feeds_a_model_is_filled_unless_told_otherwise():
    frame, skipped = survey()
    x = torch.tensor(coded(frame).to_numpy())
    fronts = {
        "array": lambda **options: impute(x.numpy(), **options)[:, 3],
        "tensor": lambda **options: impute(x.clone().requires_grad_(), **options)[:, 3].detach(),
        "sklearn": lambda **options: LLSImputer(**options).fit_transform(frame).daily,
        "portable": lambda **options: (
            Imputer(keep_rows=False, **options).fit(x).portable()(x)[:, 3]
        ),
        "exported": lambda **o: torch.export.export(Imputer(**o).fit(x), (x,)).module()(x)[:, 3],
    }
    for name, front in fronts.items():
        assert not np.isnan(np.asarray(front())).any(), name
        np.testing.assert_array_equal(np.isnan(np.asarray(front(skips="leave"))), skipped, name)
    assert impute(frame, skips="fill").notna().all(axis=None)
    assert impute(pa.table(frame))["daily"].null_count == skipped.sum()
    assert (Imputer().fit(frame).encode(frame).numbers[skipped, 2] != 0).all()
    assert (Imputer(skips="leave").fit(frame).encode(frame).numbers[skipped, 2] == 0).all()
    with pytest.raises(ValueError, match="skips='drop' is not valid"):
        Imputer(skips="drop")


def test_a_file_keeps_them_and_the_remedy_works_on_a_saved_model(shell):
    frame, skipped = survey()
    frame.to_csv("in.csv", index=False)
    summary = shell("fill", "in.csv", "-o", "out.csv").err
    assert f"Left unfilled: {skipped.sum()} gaps in column 'daily'" in summary
    assert "column 'smokes'" in summary and "--skips fill" in summary
    assert summary.count("Left unfilled") == 1 and "Fallbacks" not in summary
    np.testing.assert_array_equal(pd.read_csv("out.csv").daily.isna(), skipped)
    shell("fit", "in.csv", "-o", "model.pt")
    summary = shell("fill", "in.csv", "-o", "all.csv", "--model", "model.pt", "--skips", "fill").err
    assert pd.read_csv("all.csv").daily.notna().all() and "Left" not in summary
    assert Imputer.load("model.pt", skips="fill")(frame).daily.notna().all()
    assert "skips='fill'" in said(lambda: impute(frame))
    assert not said(lambda: impute(frame, skips="fill"))


@pytest.mark.parametrize("kind", [pd.DataFrame, coded])
def test_a_sign_that_is_itself_a_gap_agrees_with_its_row(kind):
    frame = kind(survey()[0])
    no, yes = (frame.smokes[frame.daily.notna() == has].mode()[0] for has in (False, True))
    imputer, blank = Imputer(snap=True).fit(frame), frame.assign(smokes=np.nan)
    for filled in imputer(blank), *imputer.sample(blank, 2):
        assert (filled.smokes[frame.daily.notna()] == yes).all()
        np.testing.assert_array_equal(filled.daily.isna(), filled.smokes == no)


def test_a_stray_value_is_kept_and_unmakes_nothing():
    frame, skipped = survey(900)
    frame.loc[stray := np.flatnonzero(skipped)[0], "daily"] = 9.0
    filled = impute(frame)
    assert filled.daily[stray] == 9 and filled.daily.isna().sum() == skipped.sum() - 1


@pytest.mark.parametrize("seed", range(3))
def test_chance_makes_none(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(400, 12))).add_prefix("x")
    level = rng.integers(30, size=400)
    frame = frame.mask(rng.random(frame.shape) < (0.3 + level[:, None] / 50))
    assert impute(frame.assign(town=pd.Categorical(level))).notna().all(axis=None)


def test_an_outage_a_unit_and_a_limit_are_no_signs():
    rng, step = np.random.default_rng(0), np.arange(400)
    frame = pd.DataFrame(rng.normal(size=(400, 2)).cumsum(0), columns=["a", "b"])
    frame = frame.assign(b=frame.b.mask(step // 100 == 2), part=[f"p{k}" for k in step // 100])
    assert impute(frame).b.isna().sum() == 100
    for options in {"time": True}, {"group": "part"}, {"censored": {"b": "below"}}:
        assert impute(frame, **options).b.notna().all(), options
    assert impute(frame.assign(site=step // 100), group="site").b.notna().all()


def test_enrolment_rows_and_visits_keep_their_own_columns():
    rng, visit = np.random.default_rng(0), np.tile(np.arange(6), 30)
    frame = pd.DataFrame(
        {"who": np.repeat(np.arange(30), 6), "visit": np.where(visit, visit, np.nan)}
    )
    frame["weight"] = np.where(visit, np.nan, rng.normal(70, 9, 180))
    frame["pulse"] = np.where(visit, rng.normal(70, 9, 180), np.nan)
    frame.loc[[8, 15], "pulse"] = np.nan
    filled = impute(frame, group="who")
    for name, left in ("visit", visit == 0), ("pulse", visit == 0), ("weight", visit > 0):
        np.testing.assert_array_equal(filled[name].isna(), left)


@pytest.mark.parametrize("sign", ["level", "column", "both"])
@pytest.mark.parametrize("keep_rows", ["auto", False])
def test_merged_studies_are_filled_from_what_they_share(sign, keep_rows):
    rng = np.random.default_rng(0)
    second = rng.random(800) < 0.5
    factors = rng.normal(size=(800, 2)) + second[:, None]
    shared = factors @ rng.normal(size=(2, 5)) + 0.5 * rng.normal(size=(800, 5))
    truth = factors.sum(1) + 0.5 * rng.normal(size=800)
    x = np.c_[
        np.where(second, np.nan, truth), np.where(rng.random((800, 5)) < 0.05, np.nan, shared)
    ]
    x = x if sign == "level" else np.c_[x, np.where(second, 2 * truth, np.nan)]
    x = x if sign == "column" else np.c_[x, second]
    found = Imputer(keep_rows=keep_rows).fit(x).explain(x)
    design = np.c_[np.ones(800), shared]
    best = design @ np.linalg.lstsq(design[~second], truth[~second])[0]
    best = best.clip(max=truth[~second].max())  # as fills are
    errors = (found.values[:, 0] - truth)[second]
    whole = ~np.isnan(x[second, 1:6]).any(1)
    assert np.mean(errors[whole] ** 2) < 1.15 * np.mean((best - truth)[second][whole] ** 2)
    assert 0.85 < np.mean(abs(errors) < 1.645 * found.std[second, 0]) < 0.97
    assert not found.fallback.any()


def test_a_row_with_nothing_shared_is_still_a_fallback():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) + 0.3 * rng.normal(size=(300, 3))
    x[:150, 0] = x[150:, 1] = x[::30, 2] = np.nan
    np.testing.assert_array_equal(Imputer().fit(x).explain(x).fallback, np.isnan(x[:, 2]))


@pytest.mark.parametrize("seed", range(4))
def test_only_fills_that_are_no_better_than_the_mean_are_called_so(seed):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=(240, 1))
    x = size * [1, 1, 1, 0] + rng.normal(size=(240, 4)) * [0.3, 0.3, 1.1, 1]
    x[rng.random(240) < 0.12, 2] = x[rng.random(240) < 0.12, 3] = np.nan
    assert "beats the mean in column 3," in said(lambda: impute(x))
