"""With `max_reference`, a saved model holds nothing of the rows that it dropped."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torchimpute import Imputer, impute

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG, ROWS = np.random.default_rng(0), 3000
WHO = RNG.permutation(ROWS) % 600
TABLE = pd.DataFrame(
    {
        "name": [f"person{i:03}" for i in WHO],
        "a": RNG.normal(50, 5, ROWS),
        "b": np.where(RNG.random(ROWS) < 0.15, np.nan, RNG.lognormal(size=ROWS)),
        "born": RNG.uniform(1930, 2000, 600)[WHO],
    }
)
LEVELS = [*sorted(set(TABLE["name"])), "person999"]
TYPED = TABLE.astype({"name": pd.CategoricalDtype(LEVELS, ordered=True)})
SOURCES = {
    "text": lambda: TABLE,
    "pandas": lambda: TYPED,
    "polars": lambda: pl.from_pandas(TABLE).cast({"name": pl.Enum(LEVELS)}),
    "arrow": lambda: pa.table(TYPED),
    "stream": lambda: (TYPED[start : start + 700] for start in range(0, ROWS, 700)),
}


def held(path, column):
    """True at the rows whose value in this column is among the file's bytes."""
    saved = Path(path).read_bytes()
    return np.array([value.tobytes() in saved for value in TABLE[column].to_numpy()])


def names_in(path):
    return {name.decode() for name in re.findall(rb"person\d+", Path(path).read_bytes())}


@pytest.mark.parametrize("source", SOURCES)
def test_only_the_kept_rows_names_are_saved(source, tmp_path):
    imputer = Imputer(max_reference=100, categorical=["name"]).fit(SOURCES[source]())
    imputer.save(path := tmp_path / "model.pt")
    kept = held(path, "a")
    assert kept.sum() == 100 and names_in(path) == set(TABLE["name"][kept])
    assert imputer.n_codes == [len(names_in(path)) + 1]
    assert set(imputer(TABLE.assign(name=None)[:50])["name"]) <= names_in(path)


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_the_command_line_saves_only_the_kept_rows_names(shell, name):
    TYPED.to_csv(name, index=False) if name == "in.csv" else TYPED.to_parquet(name)
    shell("fit", name, "-o", "model.pt", "--max-reference=100", "--categorical=name")
    kept = held("model.pt", "a")
    assert kept.sum() == 100 and names_in("model.pt") == set(TABLE["name"][kept])


@pytest.mark.parametrize(
    "options", [{"group": "name"}, {"group": "name", "time": True}, {"censored": {"b": "below"}}]
)
def test_no_estimator_keeps_a_dropped_rows_values(options, tmp_path):
    """A unit's constants and a column's extremes would be such values."""
    Imputer(max_reference=100, **options).fit(TABLE).save(path := tmp_path / "model.pt")
    kept = held(path, "a")
    assert kept.sum() == 100
    assert set(TABLE["name"][held(path, "born")]) == set(TABLE["name"][kept])
    assert not (held(path, "b") & ~kept & TABLE["b"].notna()).any()


def test_a_sample_of_a_shuffled_series_is_stretches_of_it():
    steps = RNG.permutation(ROWS)
    wave = np.sin(steps / 30)
    x = np.c_[steps, np.where(steps % 7 == 3, np.nan, wave)]
    assert abs(impute(x, time=0, max_reference=400)[:, 1] - wave).max() < 0.02


def test_a_category_that_only_dropped_rows_have_is_passed_through():
    table = TABLE[:40].assign(name=["p", "q"] * 20)
    first = Imputer(max_reference=5, method="knn").fit(table).explain(table.assign(a=np.nan))
    table.loc[np.unique(first.neighbors), "name"] = None
    imputer = Imputer(max_reference=5, method="knn").fit(table)
    assert imputer.columns[0].reason == "no values in the sample"
    assert imputer(table)["name"].equals(table["name"])


def test_rows_keep_their_numbers_in_the_whole_table():
    x = TABLE[["a", "born"]].to_numpy()[:300]
    with pytest.raises(ValueError, match="holds 300"):
        Imputer(max_reference=50).fit(x)(x[:2], rows=[299, 300])
