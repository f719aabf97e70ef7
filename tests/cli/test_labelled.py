"""Stata and SPSS: labels and declared missing codes are honoured and kept."""

import datetime
import re
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

ANSWERS = {1: "no", 5: "perhaps", 9: "yes"}
LABELS = {"q1": "Do you?", "age": "Age in years"}


def survey(code):
    """The first row has the code in q1, and lies between two answers."""
    ages = [35.0] + [20.0, 50.0, 80.0] * 10
    return pd.DataFrame({"q1": pd.Series([code] + [1, 5, 9] * 10, dtype=object), "age": ages})


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("version", [114, 117, 118, 119])
def test_only_the_bytes_of_the_gaps_change_in_stata(shell, version, order):
    whole = pd.DataFrame(
        {kind: pd.array([3, 90] * 10, kind) for kind in ("Int8", "Int16", "Int32")}
        | {kind: np.array([0.5, 1.5] * 10, kind) for kind in ("float32", "float64")}
        | {"word": ["é", "long"] * 10, "strl": ["a" * 200, "b"] * 10}
        | {"level": pd.Categorical(["hi", "lo"] * 10, ["lo", "mid", "hi"])}
    )
    gappy = whole.mask(np.eye(20, 8, dtype=bool)).fillna({"word": "", "strl": ""})
    settings = {"version": version, "byteorder": order, "time_stamp": pd.Timestamp("2020")}
    strl = version > 114 and (order == "<" or pd.__version__ >= "3")  # pandas 2 miswrites the rest
    settings |= {"convert_strl": ["strl"]} if strl else {}
    gappy.to_stata("in.dta", write_index=False, data_label="Survey", **settings)
    whole.to_stata("whole.dta", write_index=False, data_label="Survey", **settings)
    shell("fill", "in.dta", "-o", "out.dta", "--method=knn", "--n-neighbors=3")
    pd.testing.assert_frame_equal(pd.read_stata("out.dta"), pd.read_stata("whole.dta"))
    before, after = (np.fromfile(name, np.uint8) for name in ("in.dta", "out.dta"))
    assert (before != after).sum() <= 1 + 2 + 4 + 4 + 8 + 4 + (8 if strl else 200) + 1


@pytest.mark.parametrize("version", [8, 12, 13])
def test_older_stata_files_with_notes(shell, version):
    frame = pd.DataFrame({"k": ["a", "b"] * 5 + [""], "x": [1.5, 2.5] * 5 + [2.5]})
    pyreadstat.write_dta(frame, "in.dta", version=version)
    data, note = Path("in.dta").read_bytes(), b"_dta".ljust(33, b"\0") + b"note1".ljust(33, b"\0")
    if version < 13:  # a characteristic goes before the five zeros that end their list
        at = data.index(bytes(5) + b"a")
        note += b"first wave\0"
        data = data[:at] + b"\1" + len(note).to_bytes(4, "little") + note + data[at:]
        Path("in.dta").write_bytes(data)
    shell("fill", "in.dta", "-o", "out.dta", "--method=knn")
    assert pd.read_stata("out.dta").equals(frame.replace("", "b"))
    assert (note in Path("out.dta").read_bytes()) == (version < 13)


@pytest.mark.parametrize(("version", "order"), [(114, ">"), (119, "<")])
@pytest.mark.parametrize(
    ("fill", "kind"),
    [(100, "int8"), (104, "int32"), (-128, "int32"), (32_741, "int32"), (3e9, "double")],
)
def test_a_stata_byte_widens_and_keeps_its_codes(shell, version, order, fill, kind):
    frame = pd.DataFrame({"x": [1.5] * 4, "n": np.int8([11, 12, 13, 14]), "word": list("abcd")})
    labels = {"n": {11: "least"}}
    frame.to_stata(
        "in.dta", write_index=False, version=version, byteorder=order, value_labels=labels
    )
    data = Path("in.dta").read_bytes()
    for old, code in ((b"\x0cb", 101), (b"\x0dc", 102), (b"\x0ed", 127)):  # ., .a and .z
        data = data.replace(old, bytes([code]) + old[1:])
    Path("in.dta").write_bytes(data)
    flags = f"--bounds={fill},{fill}", "--columns=x,n", "--no-default-na", "--only=n"
    said = shell("fill", "in.dta", "-o", "out.dta", *flags).err
    out, about = pyreadstat.read_dta("out.dta", user_missing=True, output_format="dict")
    assert out == {"x": [1.5] * 4, "n": [11, fill, "a", "z"], "word": list("abcd")}
    assert about.readstat_variable_types["n"] == kind
    assert pd.read_stata("out.dta")["n"].tolist()[:2] == ["least", fill]
    assert ("Column 'n' is widened" in said) == (kind != "int8")


def test_a_code_that_stays_has_no_deviation(shell):
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5, 4.5, 5.5], "n": [1.5, None, 99, 2.5, 4.5]})
    pyreadstat.write_sav(frame, "in.sav", missing_ranges={"n": [99]})
    shell("fill", "in.sav", "-o", "out.csv", "--no-default-na", "--std")
    std = pd.read_csv("out.csv")["n_std"]
    assert std[0] == 0 and std[1] > 0 and np.isnan(std[2])


def test_widening_keeps_the_other_cells_of_a_stata_file(shell):
    frame = pd.DataFrame(
        {
            "n": pd.array([3, None, 5, 4], "Int8"),
            "x": np.float32([0.1, 0.2, None, 0.4]),
            "day": pd.to_datetime(["2020-01-05", None, "1950-02-01", "2021-03-04"]),
            "level": pd.Categorical(["hi", "lo", None, "hi"]),
            "word": ["é", "", "long", "é"],
        }
    )
    frame.to_stata("in.dta", write_index=False, convert_dates={"day": "td"})
    expected = pd.read_stata("in.dta").fillna({"n": 120})
    shell("fill", "in.dta", "-o", "in.dta", "--columns=n", "--bounds=120,120")
    pd.testing.assert_frame_equal(pd.read_stata("in.dta"), expected, check_dtype=False)


@pytest.mark.parametrize("more", [[], ["--add-indicator"]])
@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_labels_and_codes(shell, suffix, more):
    code, spelt = ("a", ".a") if suffix == "dta" else (99, "99")
    declared = (
        {"missing_user_values": {"q1": ["a"]}}
        if suffix == "dta"
        else {
            "missing_ranges": {"q1": [{"lo": 97, "hi": 99}]},
            "variable_measure": {"q1": "nominal"},
            "variable_format": {"age": "F5.1", "name": "A20"},
            "note": ["first wave"],
        }
    )
    write, read = (getattr(pyreadstat, f"{verb}_{suffix}") for verb in ("write", "read"))
    frame = survey(code).assign(born=pd.Timestamp("1990-05-01").date(), name="x")
    labels = {"q1": ANSWERS | {code: "refused"}}
    given, output = f"in.{suffix}", f"out.{suffix}"
    write(frame, given, "Survey", LABELS, variable_value_labels=labels, **declared)
    before, about = read(given, user_missing=True)
    for flags, firsts in (([], (1, 5)), (["--no-default-na"], (code,)), (["--only=age"], (code,))):
        said = shell("fill", given, "-o", output, *flags, *more).err
        after, own = read(output, user_missing=True)
        assert f"Read as missing: {spelt!r} in column 'q1'" in said and after["q1"][0] in firsts
        assert after[list(before)][1:].to_dict() == before[1:].to_dict()
        for key in ("file_label", "variable_value_labels", "missing_ranges", "notes"):
            assert getattr(own, key) == getattr(about, key)
        for key in ("column_names_to_labels", "original_variable_types", "variable_measure"):
            assert getattr(own, key).items() >= getattr(about, key).items()


def test_labels_cross_between_stata_and_spss(shell):
    labels = {"q1": ANSWERS, "age": {80: "80 and over"}}
    frame = survey(None).astype(float)
    frame.loc[1, "age"] = np.nan
    pyreadstat.write_sav(frame, "in.sav", column_labels=LABELS, variable_value_labels=labels)
    assert "Categories: column 'q1'.\n" in shell("fit", "in.sav", "-o", "model").err
    shell("fill", "in.sav", "-o", "out.dta")
    with pd.read_stata("out.dta", iterator=True) as file:
        assert file.variable_labels() == LABELS
        assert set(file.read()["q1"]) == set(ANSWERS.values())
    assert "no labels" in shell("fill", "in.sav", "-o", "out.csv").err


def test_periods_are_dates_and_sas_is_only_read(shell):
    frame = survey(1).assign(quarter=[np.nan, *range(200, 230)])
    pyreadstat.write_dta(frame, "in.dta", variable_format={"quarter": "%tq"})
    assert "'quarter' (dates" in shell("fill", "in.dta", "-o", "out.dta").err
    assert Path("out.dta").read_bytes() == Path("in.dta").read_bytes()
    pyreadstat.write_xport(frame, "in.xpt")
    for output in ("out.xpt", "out", "-"):
        assert "end its name in .csv" in shell.refuses("fill", "in.xpt", "-o", output)


def test_one_declared_code_is_filled_and_another_kept(shell):
    frame = pd.DataFrame({"q": [98.0, 99.0] + [2.0] * 9, "age": 30.0})
    pyreadstat.write_sav(frame, "in.sav", missing_ranges={"q": [98, 99]})
    said = shell("fill", "in.sav", "-o", "out.dta", "--no-default-na", "--na=q=99").err
    assert pd.read_stata("out.dta")["q"].fillna(-1).tolist()[:2] == [-1, 2]
    warning = "Unfilled missing codes are plain gaps now, in column 'q'"
    assert warning in said and warning in shell("fill", "in.sav", "-o", "o.dta", "--only=age").err
    assert warning not in shell("fill", "in.sav", "-o", "out.dta").err


def test_spss_text_keeps_its_width(shell):
    frame = pd.DataFrame({"x": [1.0, None, 1.0], "word": ["é".ljust(39), "b", "c"]})
    labels = {"word": {"looking_for_work": "L", "looking_for_nothing": "N"}}
    pyreadstat.write_sav(frame, "in.sav", variable_value_labels=labels)
    shell("fill", "in.sav", "-o", "out.sav")
    out, about = pyreadstat.read_sav("out.sav")
    assert about.original_variable_types["word"] == "A40" and out["word"][0] == "é"
    assert about.variable_value_labels == labels


def test_dates_in_any_display_format_stay_dates_and_periods_stay_counts(shell):
    days = pd.to_datetime(["1959-01-01", "2001-07-01", None])
    units = ["tm", "tq", "th", "tw", "td", "tc"]
    frame = pd.DataFrame({"x": [1.0, None, 1.0]} | dict.fromkeys(units, days))
    frame.to_stata("in.dta", write_index=False, convert_dates={unit: unit for unit in units})
    data = Path("in.dta").read_bytes().replace(b"%td" + bytes(6), b"%tdDD/NN\0")
    Path("in.dta").write_bytes(data.replace(b"%tc" + bytes(6), b"%tcDD/NN\0"))
    shell("fill", "in.dta", "-o", "out.csv")
    dates, expected = units[4:], pd.read_stata("in.dta")
    out = pd.read_csv("out.csv", parse_dates=dates)
    pd.testing.assert_frame_equal(out[dates].astype("M8[s]"), expected[dates].astype("M8[s]"))
    assert out[units[:4]][:2].to_numpy().tolist() == [[-12, -4, -2, -52], [498, 166, 83, 2157]]
    shell("fill", "in.dta", "-o", "draws.dta", "--draws=1")
    pd.testing.assert_frame_equal(pd.read_stata("draws.dta")[units], expected[units])
    seconds = (days[1].date() - datetime.date(1582, 10, 14)).total_seconds()
    frame = pd.DataFrame({"x": [1.0, None], "month": seconds})
    pyreadstat.write_sav(frame, "in.sav", variable_format={"month": "MOYR8"})
    shell("fill", "in.sav", "-o", "out.csv")
    assert pd.read_csv("out.csv")["month"].tolist() == ["2001-07-01"] * 2


@pytest.mark.parametrize("version", [114, 117, 119])
def test_a_stata_file_no_longer_claims_an_order_that_a_fill_breaks(shell, version):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0, None], "y": [1.5, None, 3.5, 1.5]})
    frame.to_stata("in.dta", write_index=False, version=version)
    data = bytearray(Path("in.dta").read_bytes())
    at = data.index(b"<sortlist>") + 10 if version > 114 else 109 + 2 * 34
    data[at] = 1
    Path("in.dta").write_bytes(data)
    for filled, sorted_by in (("y", 1), ("x", 0)):
        shell("fill", "in.dta", "-o", "out.dta", "--only", filled)
        assert Path("out.dta").read_bytes()[at] == sorted_by


@pytest.mark.parametrize("version", [117, 118, 119])
def test_a_filled_strl_refers_to_no_later_cell(shell, version):
    whole = pd.DataFrame(
        {"a": ["a" * 3000, "b", "new"] * 4, "b": ["b", "c", "d" * 3000] * 4, "k": list("pqr") * 4}
    )
    whole.to_csv("all.csv", index=False)
    gappy = whole.replace({"a": {"new": ""}})
    gappy.loc[0, "a"] = gappy.loc[1, "b"] = ""
    gappy.to_stata("in.dta", write_index=False, version=version, convert_strl=["a", "b"])
    shell(
        "fill", "in.dta", "-o", "out.dta", "--reference=all.csv", "--method=knn", "--n-neighbors=2"
    )
    pd.testing.assert_frame_equal(pd.read_stata("out.dta"), whole)
    data, cells = Path("out.dta").read_bytes(), []
    size, width = (
        {b"118": 2, b"119": 3}[data[28:31]],
        (data.index(b"</data>") - data.index(b"<data>") - 6) // 12,
    )
    for row, j in np.ndindex(12, 2):
        number = int.from_bytes(
            data[data.index(b"<data>") + 6 + width * row + 8 * j :][:8], "little"
        )
        cells.append(((row + 1, j + 1), divmod(number, 256**size)))
    assert all(target <= own for own, target in cells)
    heads = re.findall(rb"GSO(.{4})(.{8})", data, re.S)
    stored = [(int.from_bytes(o, "little"), int.from_bytes(v, "little")) for v, o in heads]
    assert stored == [own for own, target in cells if own == target]


def test_a_stata_text_widens_for_a_longer_fill(shell):
    pd.DataFrame({"k": ["a", "longer", "ж"] * 3, "x": [1, 5, 9] * 3}).to_csv("all.csv", index=False)
    flags = "--reference=all.csv", "--method=knn", "--n-neighbors=2"
    pd.DataFrame({"k": ["a", ""], "x": [1, 5]}).to_stata("in.dta", write_index=False)
    assert "'k' is widened" in shell("fill", "in.dta", "-o", "out.dta", *flags).err
    assert pd.read_stata("out.dta").to_dict("list") == {"k": ["a", "longer"], "x": [1, 5]}
    pd.DataFrame({"k": ["a", ""], "x": [1, 9]}).to_stata("in.dta", write_index=False)
    shell("fill", "in.dta", "-o", "out.dta", *flags)
    assert pd.read_stata("out.dta")["k"].tolist() == ["a", "ж"]


@pytest.mark.parametrize("version", [117, 118])
@pytest.mark.parametrize("flag", ["--std", "--bounds=200,200"])
def test_stata_notes_are_never_lost_by_writing_anew(shell, version, flag):
    survey(None).astype({"q1": "Int8"}).to_stata("in.dta", write_index=False, version=version)
    size = 129 if version > 117 else 33
    note = b"_dta".ljust(size, b"\0") + b"note1".ljust(size, b"\0") + b"first wave\0"
    note = b"<ch>" + len(note).to_bytes(4, "little") + note + b"</ch>"
    data = bytearray(Path("in.dta").read_bytes())
    np.frombuffer(data, "<u8", 14, data.index(b"<map>") + 5)[9:] += len(note)
    Path("in.dta").write_bytes(data.replace(b"<characteristics>", b"<characteristics>" + note))
    assert "(notes and settings)" in shell.refuses("fill", "in.dta", "-o", "in.dta", flag)
    assert "only in the input: notes" in shell("fill", "in.dta", "-o", "out.dta", flag).err
    assert pd.read_stata("out.dta").notna().all(axis=None)
    shell("fill", "in.dta", "-o", "in.dta")
    assert note in Path("in.dta").read_bytes() and pd.read_stata("in.dta").notna().all(axis=None)


@pytest.mark.parametrize(("suffix", "length"), [("dta", 32), ("sav", 64)])
def test_an_added_column_whose_name_is_too_long_is_refused_by_name(shell, suffix, length):
    name = "x" * length
    pd.DataFrame({name: [1.0, None, 3.0]}).to_csv("in.csv", index=False)
    error = shell.refuses("fill", "in.csv", "-o", f"out.{suffix}", "--std")
    assert f"no column name '{name}_std'" in error and "use CSV or Parquet" in error
    shell("fill", "in.csv", "-o", "out.csv", "--std")
    assert list(pd.read_csv("out.csv")) == [name, f"{name}_std"]


@pytest.mark.parametrize(
    ("lost", "subtype", "text"),
    [
        ("weight", 0, b""),
        ("variable sets", 5, b"Main= q1 age\n"),
        ("response sets", 7, b"$all=C 3 All q1 age\n"),
        ("attributes", 17, b"Wave('1'\n)"),
        ("attributes", 18, b"q1:$@Role('0'\n)Source('form'\n)"),
        (None, 18, b"q1:$@Role('0'\n)/age:$@Role('0'\n)"),
    ],
)
def test_spss_is_filled_in_place_only_if_nothing_is_lost(shell, lost, subtype, text):
    pyreadstat.write_sav(survey(None).astype(float), "in.sav")
    data, end = bytearray(Path("in.sav").read_bytes()), struct.pack("<2i", 999, 0)
    data[76] = 2 * (lost == "weight")
    record = struct.pack("<4i", 7, subtype, 1, len(text)) + text if text else b""
    Path("in.sav").write_bytes(data.replace(end, record + end))
    if lost:
        assert f"({lost}); name another" in shell.refuses("fill", "in.sav", "-o", "in.sav")
    output = "out.sav" if lost else "in.sav"
    assert ("Not copied" in shell("fill", "in.sav", "-o", output).err) == bool(lost)
    assert pyreadstat.read_sav(output)[0].notna().all(axis=None)


@pytest.mark.parametrize(("shown", "text"), [("DATE11", "1994-09-26"), ("TIME8", "01:00:00")])
def test_an_spss_date_keeps_its_missing_codes(shell, shown, text):
    cells, codes = [1.3e10 if shown == "DATE11" else 3600.0, 99.0, 1e15], [99, 1e15]
    frame = pd.DataFrame({"x": [1.0, None, 1.0], "day": cells})
    pyreadstat.write_sav(
        frame, "in.sav", variable_format={"day": shown}, missing_ranges={"day": codes}
    )
    shell("fill", "in.sav", "-o", "out.sav")
    out, about = pyreadstat.read_sav("out.sav", user_missing=True, disable_datetime_conversion=True)
    assert out["day"].tolist() == cells and about.original_variable_types["day"] == shown
    assert [own["lo"] for own in about.missing_ranges["day"]] == codes
    shell("fill", "in.sav", "-o", "out.csv")
    days = pd.read_csv("out.csv")["day"]
    assert days[0].startswith(text) and days[1:].isna().all()


@pytest.mark.parametrize("flags", [[], ["--draws=3", "--seed=0"]])
@pytest.mark.parametrize(
    ("values", "codes"), [([-1.0, 2.0, -1.0], [0]), ([0.5, 9.5, 8.5], [{"lo": 1, "hi": 8}])]
)
def test_no_fill_lands_on_a_declared_code(shell, values, codes, flags):
    frame = pd.DataFrame({"q": values * 6 + [None] * 9, "same": 1.0})
    pyreadstat.write_sav(frame, "in.sav", missing_ranges={"q": codes})
    shell("fill", "in.sav", "-o", "out.sav", *flags)
    out = pyreadstat.read_sav("out.sav")[0]["q"]
    assert out.notna().all()
    assert flags or set(out[18:]) == {values[2]}  # the reading that is nearest to the mean


@pytest.mark.parametrize(("code", "other"), [(99.0, 1.0), ("DK", "yes")])
def test_a_category_that_is_a_declared_code_is_refused(shell, code, other):
    rows = pd.DataFrame({"q": [code, other] * 6, "x": [1.5, 9.5] * 6})
    pyreadstat.write_sav(rows, "old.sav")
    pyreadstat.write_sav(rows, "in.sav", missing_ranges={"q": [code]})
    flags = "--reference=old.sav", "--categorical=q"
    error = shell.refuses("fill", "in.sav", "-o", "out.sav", *flags)
    assert "missing in column 'q'" in error and "declaration, or use CSV or Parquet" in error
    shell("fill", "in.sav", "-o", "out.csv", *flags)
    assert pd.read_csv("out.csv")["q"].tolist() == [code, other] * 6
    pyreadstat.write_sav(rows.assign(q=rows["q"].mask(rows.index == 0)), "in.sav")
    shell("fill", "in.sav", "-o", "out.sav", *flags)
    assert pyreadstat.read_sav("out.sav")[0]["q"].tolist() == [code, other] * 6


def test_what_spss_would_spoil_is_refused_by_name(shell):
    frame = pd.DataFrame({"a": [1.0, 2.0, None], "A": [1.0, 2.0, 2.0]})
    frame.to_stata("in.dta", write_index=False)
    assert "'a' and 'A' for one name" in shell.refuses("fill", "in.dta", "-o", "out.sav")
    frame = frame.rename(columns={"A": "b"})
    for length, fits in ((60, False), (59, True)):
        labels = {"b": {1: "é" * length + "no", 2: "é" * length + "ok"}}
        pyreadstat.write_dta(frame, "in.dta", variable_value_labels=labels)
        if not fits:
            error = shell.refuses("fill", "in.dta", "-o", "out.sav")
            assert "of column 'b' is longer than the 120 bytes" in error
        shell("fill", "in.dta", "-o", "out.sav" if fits else "out.csv")
    assert pyreadstat.read_sav("out.sav")[1].variable_value_labels == labels


@pytest.mark.parametrize("version", [5, 8])
def test_a_sas_transport_file_of_two_members_is_refused(shell, version):
    for name, rows in (("one.xpt", 40), ("two.xpt", 10)):
        frame = pd.DataFrame({"X": np.arange(rows) / 2, "Y": 1.5})
        pyreadstat.write_xport(frame, name, file_format_version=version)
    Path("in.xpt").write_bytes(Path("one.xpt").read_bytes() + Path("two.xpt").read_bytes()[240:])
    assert "holds 2 data sets" in shell.refuses("fill", "in.xpt", "-o", "out.csv")
    assert "in 10 rows" in shell("fill", "two.xpt", "-o", "out.csv").err


def test_a_long_text_with_a_gap_is_written_to_stata(shell):
    pd.DataFrame({"x": [1.0, None], "essay": ["a" * 3000, None]}).to_parquet("in.parquet")
    shell("fill", "in.parquet", "-o", "out.dta")
    assert pd.read_stata("out.dta")["essay"].str.len().tolist() == [3000, 0]
