"""`fit` on batches."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from generators import gappy
from torch.utils.data import DataLoader, TensorDataset

from torchimpute import Imputer, impute
from torchimpute._tables import streams

X, LABELS = gappy(), torch.arange(80)
STREAMS = {
    "tensors": lambda: X.split(7),
    "arrays": lambda: (batch.numpy() for batch in X.split(33)),
    "lists": lambda: (batch.tolist() for batch in X.split(2)),
    "lists of rows": lambda: (list(batch) for batch in X.split(2)),
    "rows": lambda: iter(X),
    "sequences": lambda: X.view(4, 5, 4, 4).unbind(),
    "an empty batch first": lambda: [X[:0], X],
    "loader": lambda: DataLoader(X, 16),
    "loader of (x,)": lambda: DataLoader(TensorDataset(X), 16),
    "loader of (x, y)": lambda: DataLoader(TensorDataset(X, LABELS), 16),
    "list of (x, y)": lambda: list(zip(X.split(9), LABELS.split(9), strict=True)),
    "dataset of (x,)": lambda: TensorDataset(X),
    "dataset of (x, y)": lambda: TensorDataset(X, LABELS),
    "dataset of (x, x)": lambda: TensorDataset(X, X),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_batches_fit_like_their_table(route, stream):
    assert Imputer(**route).fit(STREAMS[stream]())(X).equal(impute(X, **route))


def test_batches_can_be_the_reference():
    assert impute(X[:5], X.split(7)).equal(impute(X[:5], X))


def test_the_sample_is_uniform_and_does_not_depend_on_the_batches():
    table = torch.arange(20_000.0)[:, None]
    samples = [streams.sample(table.split(size), 1000) for size in (20_000, 2001, 37)]
    for rows, numbers, _ in samples:
        assert numbers.equal(samples[0][1])
        assert rows[:, 0].long().equal(numbers)
    assert len(numbers) == 1000
    assert (numbers.diff() > 0).all()
    assert ((numbers // 2000).bincount() - 100).square().sum() / 100 < 27.9  # χ² at 0.1%


def test_the_default_cap():
    rows, *_ = streams.sample((torch.zeros(30_000, 1) for _ in range(9)), None)
    assert len(rows) == 100_000


def test_neighbours_are_numbered_by_their_place_in_the_stream(route):
    table = torch.arange(500.0)[:, None].repeat(1, 2)
    imputer = Imputer(method="knn", n_neighbors=1, max_reference=50, **route).fit(table.split(64))
    found = imputer.explain(torch.tensor([[400.0, torch.nan]]))
    assert found.neighbors.item() == found.values[0, 1] == pytest.approx(400, abs=40)


def test_a_buffer_that_the_loader_reuses():
    buffer = torch.empty_like(X[:8])
    assert Imputer().fit(buffer.copy_(batch) for batch in X.split(8))(X).equal(impute(X))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("most", [None, 12])
def test_frames_whose_dtypes_settle_late(make, most):
    """A reader of text guesses each batch's dtypes from that batch alone."""
    first = {"x": list(range(30)), "s": [None] * 30}
    second = {"s": ["late", "later"] * 15, "x": [i + 0.5 for i in range(30)]}
    whole = make({"x": [*map(float, first["x"]), *second["x"]], "s": first["s"] + second["s"]})
    imputer = Imputer(max_reference=most).fit([make(first), make(second)])
    assert imputer.columns[1].categories == ("late", "later")
    assert imputer(whole).equals(Imputer(max_reference=most).fit([whole])(whole))


def test_an_arrow_reader():
    table = pa.table(dict(zip("abcd", X.numpy().T, strict=True)))
    assert Imputer().fit(table.to_reader(9))(table).equals(impute(table))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (iter([]), ValueError, "hold no rows"),
        ([X, X[:, :3]], ValueError, "batch from row 80 differs.*3 against 4"),
        ([X, pd.DataFrame(X.numpy())], ValueError, "differs from the first in its kind"),
        ([X, np.full((2, 4), np.inf)], ValueError, "batch from row 80 holds inf at row 0"),
        (iter([{"x": X}]), TypeError, "is a dict"),
    ],
)
def test_bad_batches(batches, error, message):
    with pytest.raises(error, match=message):
        Imputer().fit(batches)


def test_batches_take_no_mask_and_are_not_filled_at_once():
    with pytest.raises(TypeError, match="observed cannot go with batches"):
        Imputer().fit(X.split(8), ~X.isnan())
    with pytest.raises(TypeError, match="fill each batch"):
        impute(iter(X.split(8)))
