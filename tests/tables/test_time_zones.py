"""Stamps with a time zone and stamps without one tell different hours of the day."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torchimpute import Imputer, impute
from torchimpute._core.batch import Clock
from torchimpute._options import Options
from torchimpute._tables.columns import Column
from torchimpute._tables.reading import Reader

LOCAL = pd.date_range("2024-03-01", periods=96, freq="h")
ZONED = LOCAL.tz_localize("Asia/Tokyo")
VALUES = np.where(np.arange(96) % 7 == 3, np.nan, np.sin(LOCAL.hour * np.pi / 12))
FORMS = {
    "pandas": lambda stamps: pd.DataFrame({"t": stamps, "v": VALUES}),
    "polars": lambda stamps: pl.from_pandas(FORMS["pandas"](stamps)),
    "arrow": lambda stamps: pa.table(FORMS["pandas"](stamps)),
    "objects": lambda stamps: FORMS["pandas"](pd.Series(list(stamps), dtype=object)),
    "text": lambda stamps: FORMS["pandas"]([stamp.isoformat() for stamp in stamps]),
}


@pytest.mark.parametrize(
    ("fitted", "other", "words"),
    [
        (LOCAL, ZONED, "a time zone.*fitted without"),
        (ZONED, LOCAL, "no time zone.*fitted with one"),
    ],
)
def test_a_model_takes_its_own_kind_of_stamps_in_any_form(fitted, other, words, tmp_path):
    Imputer(time="t", method="knn").fit(FORMS["pandas"](fitted)).save(tmp_path / "model.pt")
    imputer = Imputer.load(tmp_path / "model.pt")
    expected = imputer(FORMS["pandas"](fitted))["v"]
    for form in FORMS.values():
        np.testing.assert_array_equal(imputer(form(fitted))["v"], expected)
        with pytest.raises(ValueError, match=f"'t' has {words}"):
            imputer(form(other))


def test_another_zone_or_no_stamp_at_all_is_no_mismatch():
    imputer = Imputer(time="t", method="knn").fit(table := FORMS["pandas"](ZONED))
    assert imputer(table.assign(t=ZONED.tz_convert("UTC")))["v"].equals(imputer(table)["v"])
    assert imputer(table.assign(t=pd.NaT))["v"].notna().all()


@pytest.mark.parametrize("form", ["objects", "text"])
def test_one_column_cannot_mix_them(form):
    with pytest.raises(ValueError, match=r"at row 50.*a time zone in every cell or in none"):
        impute(FORMS[form]([*ZONED[:50], *LOCAL[50:]]), time="t")


@pytest.mark.parametrize("spelling", ["", "ISO 8601"])
@pytest.mark.parametrize("stamps", [LOCAL, ZONED])
def test_a_model_of_format_2_does_not_know_its_zone_and_takes_both(spelling, stamps):
    columns = [Column("t", "passed"), Column("v", "number")]
    read = Reader(columns, 1, Options(time="t"), Clock("dates", (spelling,)))
    for form in FORMS.values():
        np.testing.assert_array_equal(read(form(stamps)).keys.stamp, stamps.as_unit("s").asi8)
