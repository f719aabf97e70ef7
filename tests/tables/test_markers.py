"""`missing_values`, in every front."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from generators import numbers

from torchimpute import Imputer, evaluate, impute
from torchimpute.sklearn import LLSImputer

X = numbers(80).round()
CODED = np.where(np.isnan(X), [-999.9, 99, 99, np.nan], X)
MARKERS = {0: -999.9, 1: [98, 99], -2: 99}


@pytest.mark.parametrize("markers", [MARKERS, [99, -999.9], {99, -999.9}], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arrays(markers, dtype):
    x, coded = X.astype(dtype), CODED.astype(dtype)
    assert (impute(coded, missing_values=markers) == impute(x)).all()
    assert (LLSImputer(missing_values=markers).fit_transform(coded) == impute(x)).all()
    assert evaluate(coded, missing_values=markers).scores == evaluate(x).scores
    assert (coded == CODED.astype(dtype))[:, :3].all()


def test_a_marker_touches_only_its_column():
    coded = CODED.copy()
    coded[0, 3] = 99
    assert impute(coded, missing_values=MARKERS)[0, 3] == 99


def test_a_layer_keeps_its_markers_when_saved_or_exported(tmp_path):
    imputer, x = Imputer(missing_values=MARKERS, add_indicator=True).fit(CODED), torch.tensor(CODED)
    imputer.save(tmp_path / "imputer.pt")
    expected = impute(torch.tensor(X), add_indicator=True)
    exported = torch.export.export(imputer, (x,), strict=True).module()
    for layer in (imputer, Imputer.load(tmp_path / "imputer.pt"), exported):
        assert layer(x).equal(expected)
    assert imputer.explain(x).missing.equal(torch.tensor(X).isnan())


@pytest.mark.filterwarnings("ignore:Passed through")
@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_keep_their_types_and_the_columns_that_pass_through(kind):
    size = np.where(np.isnan(X[:, 2]), "?", np.where(X[:, 2] > 50, "big", "small"))
    cells = {"id": np.arange(80) + 50, "a": X[:, 3], "b": CODED[:, 1].astype(int), "size": size}
    imputer = Imputer(missing_values=[99, "?", 0]).fit(kind(cells))
    filled = pl.DataFrame(imputer(kind(cells)))
    assert filled.schema == pl.DataFrame(cells).schema
    assert filled["id"].to_list() == list(cells["id"])
    assert 99 not in filled["b"] and set(filled["size"]) == {"big", "small"}
    assert imputer(torch.tensor([[50.0, 99, 0]]))[0].tolist()[::2] == [50, 0]  # 0 stands for "big"


def test_the_command_line(shell):
    pd.DataFrame(X, columns=list("abcd")).to_csv("plain.csv", index=False)
    pd.DataFrame(CODED.round(), columns=list("abcd")).to_csv("in.csv", index=False)
    assert "'a' (-1000)" in (said := shell("fill", "in.csv", "-o", "out.csv").err)
    assert "in --na" in said
    flags = ["--missing-values", "-1000", "--missing-values=b=98,99", "--missing-values", "2=99"]
    shell("fill", "plain.csv", "-o", "expected.csv")
    shell("fit", "in.csv", "-o", "model.pt", *flags)
    for how in (flags, ["--model", "model.pt"]):
        shell("fill", "in.csv", "-o", "out.csv", *how)
        assert Path("out.csv").read_text() == Path("expected.csv").read_text()


@pytest.mark.parametrize(
    ("markers", "words"),
    [
        ({"q1": 9}, "missing_values names column 'q1'"),
        ([[1, 2, 3]], "not valid"),
        (int, "not valid"),
    ],
)
def test_wrong_markers_are_refused(markers, words):
    with pytest.raises(ValueError, match=words):
        impute(X, missing_values=markers)


@pytest.mark.filterwarnings("ignore:Passed through")
def test_the_transformer_leaves_a_marker_in_a_column_that_passes_through():
    frame = pd.DataFrame({"id": range(80), "a": np.nan_to_num(X[:, 0]).astype(int), "b": X[:, 1]})
    filled = LLSImputer(missing_values=0).fit_transform(frame)
    assert filled["id"].equals(frame["id"]) and filled["a"].dtype == int and filled["a"].all()


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_censored_text_is_read_alike_in_frames_and_files(shell, kind):
    cells = [
        "<0.5",
        "≤ 0.5",
        "<=.5",
        "NA",
        "-999.0",
        " 0.7",
        "1e0",
        "+1.5",
        "2.",
        "3",
        "4",
        "5",
    ] * 2
    table = {"lead": cells, "zinc": [1.0, 1.2, 1.1, 1.3, 1.2, 2, 3, 4, 5, 6, 8, 9] * 2}
    filled = impute(kind(table), censored={"lead": "below"}, missing_values=-999)["lead"].to_numpy()
    assert filled[5:12].tolist() == [0.7, 1, 1.5, 2, 3, 4, 5]
    assert (filled[:3] <= 0.5).all() and (filled > 0).all()
    text = pd.DataFrame(table).to_csv(index=False)
    shell.fill(text, "--censored=lead=below", "--na=-999")
    np.testing.assert_allclose(pd.read_csv("out.csv")["lead"], filled, atol=0.002)


def test_a_censored_column_of_objects_keeps_its_dtype_at_fit_and_at_fill():
    frame = pd.DataFrame({"a": pd.Series([2.5, None, 3, 4] * 5, dtype=object), "b": range(20)})
    filled = Imputer(censored={"a": "below"}).fit(frame)(frame)
    assert filled["a"].dtype == object and filled["a"].notna().all()
    assert filled.equals(impute(frame, censored={"a": "below"}))


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float64"])
def test_a_marker_is_matched_in_the_columns_own_precision(dtype):
    frame = pd.DataFrame({"a": pd.Series([2, -999.9, 2, 2], dtype=dtype), "b": [1.0, 2, 3, 4]})
    assert impute(frame, missing_values=-999.9, method="knn")["a"].tolist() == [2] * 4
