"""`fit` on batches."""

from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from generators import gappy
from torch.utils.data import DataLoader, Dataset, TensorDataset

from torchimpute import Imputer, impute
from torchimpute._tables import streams

X, LABELS, CODES = gappy(), torch.arange(80), torch.arange(480).view(80, 6) % 3
Pair, Triple = namedtuple("Pair", "x y"), namedtuple("Triple", "y codes numbers")
Record = make_dataclass("Record", ["y", "x"])


class Items:
    """Map-style, and with an item at any index."""

    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.item(index % len(X))


class Endless(Items, Dataset):
    shape = X.shape


class WithoutLength(Dataset):
    def __init__(self, item):
        self.item = item

    def __getitem__(self, index):
        return self.item(index)


def loader(item):
    return DataLoader(Items(item), 16)


def record(i):
    cells = [None if np.isnan(cell) else cell for cell in X[i].tolist()]
    return dict(zip("abcd", cells, strict=True)) | {"name": f"row {i}"}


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
    "dataset of (x, codes)": lambda: TensorDataset(X, CODES),
    "dataset of (x, x)": lambda: TensorDataset(X, X),
    "rows of (x, x)": lambda: zip(X, X, strict=True),
    "dataset that never ends": lambda: Endless(lambda i: X[i]),
    "dataset by its methods alone": lambda: Items(lambda i: (X[i].numpy(), i)),
    "dataset without a length": lambda: WithoutLength(lambda i: X[i]),
    "dataset of (list, y)": lambda: Items(lambda i: (X[i].tolist(), i)),
    "dataset of (x, text)": lambda: Items(lambda i: (X[i], "cat")),
    "loader of (list, y)": lambda: loader(lambda i: (X[i].tolist(), i)),
    "loader of (x, text)": lambda: loader(lambda i: (X[i], "cat")),
    "loader of named pairs": lambda: loader(lambda i: Pair(X[i], X[i, :2])),
    "loader of {x}": lambda: loader(lambda i: {"x": X[i]}),
    "loader that does not collate": lambda: DataLoader(X, 16, collate_fn=list),
}
GUESSED = {
    "loader of dicts": (
        lambda: loader(lambda i: {"y": X[i, :1], "codes": CODES[i], "x": X[i], "id": str(i)}),
        "batch['x'], and left out batch['y'], batch['codes'], batch['id']",
    ),
    "dataset of dicts": (
        lambda: Endless(lambda i: {"mask": X[i].isnan(), "x": X[i]}),
        "batch['x'], and left out batch['mask']",
    ),
    "list of dicts": (
        lambda: [{"x": x.numpy(), "y": x[:, 0]} for x in X.split(9)],
        "batch['x'], and left out batch['y']",
    ),
    "(numbers, codes, y)": (
        lambda: DataLoader(TensorDataset(X, CODES, LABELS), 16),
        "batch[0], and left out batch[1], batch[2]",
    ),
    "((numbers, codes), y)": (
        lambda: loader(lambda i: ((X[i], CODES[i]), i)),
        "batch[0][0], and left out batch[0][1], batch[1]",
    ),
    "(y, x)": (
        lambda: zip(LABELS.split(16), X.split(16), strict=True),
        "batch[1], and left out batch[0]",
    ),
    "named triples": (
        lambda: loader(lambda i: Triple(i, CODES[i], X[i])),
        "batch[2], and left out batch[0], batch[1]",
    ),
    "dataclasses": (lambda: Items(lambda i: Record(i, X[i])), "batch.x, and left out batch.y"),
    "loader of lists": (
        lambda: loader(lambda i: X[i].tolist()),
        "batch[0], batch[1], batch[2], batch[3] as the columns",
    ),
    "dicts of columns": (
        lambda: (dict(zip("abcd", x.T, strict=True)) for x in X.split(16)),
        "batch['a'], batch['b'], batch['c'], batch['d'] as the columns",
    ),
    "columns beside a label": (
        lambda: loader(lambda i: dict(zip("abcd", X[i], strict=True)) | {"label": i}),
        "batch['a'], batch['b'], batch['c'], batch['d'] as the columns, "
        "and left out batch['label']",
    ),
    "a target that is wider": (
        lambda: loader(lambda i: {"x": X[i], "targets": CODES[i].double()}),
        "batch['x'], and left out batch['targets']",
    ),
    "records": (
        lambda: Items(record),
        "batch['a'], batch['b'], batch['c'], batch['d'] as the columns, and left out batch['name']",
    ),
}


@pytest.mark.filterwarnings("error:fit took")
@pytest.mark.parametrize("stream", STREAMS)
def test_batches_fit_like_their_table(route, stream):
    assert Imputer(**route).fit(STREAMS[stream]())(X).equal(impute(X, **route))


@pytest.mark.parametrize("stream", GUESSED)
def test_a_guess_is_told_once_at_the_callers_line(stream):
    make, account = GUESSED[stream]
    with pytest.warns(UserWarning, match="fit took") as caught:
        imputer = Imputer().fit(make())
    (told,) = (warning for warning in caught if "fit took" in str(warning.message))
    assert str(told.message).startswith(f"fit took {account}. To choose")
    assert told.filename == __file__
    assert imputer(X).equal(impute(X))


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
        (iter([{"x": "text"}]), TypeError, "holds no numbers in batch.'x'."),
        (iter([{"x": X, "y": LABELS}, {"y": LABELS}]), ValueError, "lacks batch.'x'."),
        (iter([{"a": [1, 2], "b": [1, 2]}, {"a": [1], "b": [1, 2]}]), ValueError, "in length"),
        (iter([[record(0), record(1)]]), TypeError, "not a table of numbers"),
        (iter([[[1.0, 2.0], [3.0]]]), TypeError, "not a table of numbers"),
        (iter([(np.full((2, 4), "a"), X[:2])]), TypeError, "holds text"),
        (WithoutLength(lambda i: X[i % 80]), TypeError, "give it a __len__"),
    ],
)
@pytest.mark.filterwarnings("ignore:fit took")
def test_bad_batches(batches, error, message):
    with pytest.raises(error, match=message):
        Imputer().fit(batches)


def test_batches_take_no_mask_and_are_not_filled_at_once():
    with pytest.raises(TypeError, match="observed cannot go with batches"):
        Imputer().fit(X.split(8), ~X.isnan())
    with pytest.raises(TypeError, match="fill each batch"):
        impute(iter(X.split(8)))


@pytest.mark.parametrize("by", [["t"], ["unit", "t"], ["unit"]])
@pytest.mark.parametrize("ascending", [True, False])
def test_a_stream_in_some_order_may_be_sampled_along_time(by, ascending):
    steps = np.random.default_rng(0).permutation(2000)
    table = pd.DataFrame({"t": steps % 10, "unit": steps // 10, "v": steps // 10 * 1.5})
    imputer = Imputer(time="t", group="unit", method="knn", max_reference=400)
    with pytest.raises(ValueError, match="in no order of time"):
        imputer.fit([table])
    imputer.fit([table.sort_values(by, ascending=ascending, kind="stable")])
    assert imputer(table.assign(v=table["v"].mask(steps == 55)))["v"].equals(table["v"])
