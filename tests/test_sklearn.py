"""`LLSImputer` in scikit-learn's machinery, and beside `KNNImputer`."""

import dataclasses
from unittest.mock import ANY

import numpy as np
import pandas as pd
import polars as pl
import pytest
from generators import gappy
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from torchimpute import impute
from torchimpute._options import Options
from torchimpute.sklearn import LLSImputer

X = gappy().numpy()
Y = gappy(missing=0).numpy().sum(1)
FRAME = pd.DataFrame(X, np.arange(80)[::-1], list("abcd"))


@estimator_checks.parametrize_with_checks(
    [LLSImputer(), LLSImputer(method="knn", add_indicator=True, keep_empty_features=False)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
    ],
)
def test_checks_of_names_and_outputs(check):
    getattr(estimator_checks, check)("LLSImputer", LLSImputer(add_indicator=True))


def test_it_takes_every_option_with_the_same_default(route):
    usual = dataclasses.asdict(Options()) | {"missing_values": np.nan}  # as in KNNImputer
    assert usual.items() <= LLSImputer().get_params().items()
    options = {"method": "rlls", "n_neighbors": 7, "alpha": 0.3, "bounds": (0, 1), **route}
    np.testing.assert_array_equal(LLSImputer(**options).fit_transform(X), impute(X, **options))


@pytest.mark.filterwarnings("ignore:The reference")
@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("marker", [np.nan, -200])
@pytest.mark.parametrize("kind", [np.array, lambda x: pd.DataFrame(x, columns=list("abcde"))])
def test_it_can_reproduce_knnimputer(route, keep, marker, kind):
    train, test = gappy(missing=0).numpy(), gappy(20, seed=1).numpy()
    train, test = (
        kind(np.nan_to_num(np.insert(x, 1, np.nan, 1), nan=marker)) for x in (train, test)
    )
    shared = {
        "n_neighbors": 3,
        "weights": "uniform",
        "missing_values": marker,
        "keep_empty_features": keep,
    }
    ours = LLSImputer(method="knn", standardize=False, **shared, **route).fit(train)
    theirs = KNNImputer(**shared).fit(train)
    np.testing.assert_allclose(ours.transform(test), theirs.transform(test))
    names = theirs.get_feature_names_out().tolist()
    assert ours.get_feature_names_out().tolist() == (
        names if not keep else [names[0], ANY, *names[-3:]]
    )


@pytest.mark.parametrize("marker", [np.nan, -1.0, np.inf])
def test_copy(marker):
    x = np.nan_to_num(X, nan=marker)
    before = x.copy()
    expected = LLSImputer(missing_values=marker).fit_transform(x)
    np.testing.assert_array_equal(expected, impute(X))
    np.testing.assert_array_equal(x, before)
    assert LLSImputer(missing_values=marker, copy=False).fit_transform(x) is x
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_markers_in_frames(make):
    frame = make({"x": [1.0, 1.1, 1.2, 9, 9.1, 9.2], "n": [2, 2, -1, 8, 8, 8], "s": [*"aa?bbb"]})
    for marker, column, expected in ((-1, "n", 2), ("?", "s", "a")):
        imputer = LLSImputer(missing_values=marker, method="knn", n_neighbors=2)
        filled = imputer.fit_transform(frame)
        assert filled[column][2] == expected
        assert str(filled["n"].dtype).lower() == "int64"


@pytest.mark.filterwarnings("ignore:Passed through")
def test_a_frame_comes_back_in_the_order_of_fit():
    frame = FRAME.assign(name=[f"n{i}" for i in range(80)], kind=["p", "q", "q", None] * 20)
    imputer = LLSImputer(add_indicator=True).fit(frame)
    filled = imputer.transform(frame.iloc[:, ::-1].assign(extra=1))
    pd.testing.assert_frame_equal(filled, impute(frame, add_indicator=True))
    assert list(imputer.get_feature_names_out()) == list(filled.columns)
    with pytest.raises(ValueError, match="lacks column 'b'"):
        imputer.transform(frame.drop(columns="b"))


def test_column_transformer():
    steps = [("filled", LLSImputer(), ["a", "b", "c"])]
    columns = ColumnTransformer(steps, remainder="passthrough", verbose_feature_names_out=False)
    filled = columns.set_output(transform="pandas").fit_transform(FRAME)
    pd.testing.assert_frame_equal(filled, impute(FRAME[["a", "b", "c"]]).assign(d=FRAME["d"]))


def test_grid_search_in_two_processes():
    grid = {"llsimputer__n_neighbors": [2, 20]}
    pipeline = make_pipeline(LLSImputer(), Ridge())
    scores = [
        GridSearchCV(pipeline, grid, cv=2, n_jobs=n, error_score="raise")
        .fit(FRAME, Y)
        .cv_results_["mean_test_score"]
        for n in (1, 2)
    ]
    np.testing.assert_allclose(*scores)
    assert scores[0][0] != scores[0][1]


def test_misuse():
    with pytest.raises(NotFittedError):
        LLSImputer().transform(X)
    with pytest.raises(ValueError, match="weights='near' is not valid"):
        LLSImputer(weights="near").fit(X)
    with pytest.raises(ValueError, match="inf at row 0, column 1"):
        LLSImputer().fit([[1, np.inf]])
