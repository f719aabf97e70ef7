"""Where a column or a cell could mean two things, it is left alone and the summary says so."""

from pathlib import Path

import pandas as pd
import pytest
from shell import as_text, cells_of

from torchimpute._core.encodings.encoding import MAX_CATEGORIES, MAX_FEATURES


@pytest.mark.parametrize(
    ("name", "cell", "reason", "flag"),
    [
        ("Reverse", lambda i: "+", "tick box", "--categorical"),
        ("agreed", lambda i: "TRUE", "tick box", "--categorical"),
        ("q1_a", lambda i: 1, "tick box", "--numeric"),
        ("date", lambda i: 20240301 + i, "dates", "--numeric"),
        ("SEQN", lambda i: 93703 + i, "identifiers", "--numeric"),
        ("USUBJID", lambda i: 1001 + i, "identifiers", "--numeric"),
    ],
)
def test_a_doubtful_column_is_filled_only_if_it_is_named(shell, name, cell, reason, flag):
    text = as_text([["a", name], *([i % 7, "" if i % 5 == 1 else cell(i)] for i in range(28))])
    out, said = shell.fill(text)
    assert out == text and f"Left alone: column {name!r}" in said and reason in said
    assert all(row[1] for row in cells_of(shell.fill(text, flag, name)[0]))


@pytest.mark.parametrize("word", ["NA", "Null", "nan"])
def test_a_word_marker_beside_empty_cells_is_a_value(shell, word):
    text = "region,v\n" + f"{word},90\nEU,10\nAS,50\n" * 4 + ",90\n"
    out, said = shell.fill(text, "--method=knn")
    assert out == text.replace("\n,", f"\n{word},") and f"{word!r} is read as a value" in said
    out, said = shell.fill(text, "--na", f"region={word}")
    assert word not in out and f"Read as missing: {word!r} in column 'region'." in said


def test_na_is_a_gap_where_the_file_writes_gaps_so(shell):
    text = "region,v\n" + "NA,90\nEU,10\nAS,50\n" * 4 + "EU,{}\n"
    assert shell.fill(text.format(""))[0].count("NA") == 4
    shell("fit", "in.csv", "-o", "model")
    assert shell.fill("region,v\nNA,NA\n", "--model=model")[0].startswith("region,v\nNA,9")
    out, said = shell.fill(text.format("NA"))
    assert "NA" not in out and "Read as missing: 'NA' in columns 'region' and 'v'." in said


def test_markers_by_column_and_within_the_chosen_columns(shell):
    text = "q1,q2 [%],pressure,count\n" + "2,3,120,1\n" * 5 + "99,99,99,0\n"
    for flags, last in {
        ("--na", "q1=99"): "2,99,99,0",
        ("--na", "q*=99.0"): "2,3,99,0",
        ("--na", "q? [%]=99", "--na", "-1=0"): "99,3,99,1",
        ("--na", "99", "--na", "0", "--columns", "q*"): "2,3,99,0",
        ("--na", "99", "--exclude", "press*"): "2,3,99,0",
    }.items():
        assert shell.fill(text, *flags)[0].splitlines()[-1] == last
    assert "No used cell matches --na 'q1=98,99'" in shell.fill(text, "--na=q1=98,99")[1]
    for marker in ("<=0.3", "x=y"):
        assert shell.fill(f"a,b\n1,2\n1,{marker}\n", "--na", marker)[0] == "a,b\n1,2\n1,2\n"


def test_a_row_with_only_a_label_is_a_footer_only_at_the_end(shell):
    rows = "place,x,y\nChad,1,2\nSri Lanka,1,2\n"
    for last in ("Zimbabwe", "New Zealand", "2024-03-01 10:00 UTC"):
        assert shell.fill(f"{rows}{last},,\n")[0] == f"{rows}{last},1,2\n"
    for last in ("Source: survey,,", "* provisional,,", "Data from the census,,", "Total,2,"):
        assert shell.fill(f"{rows}{last}\n")[0] == f"{rows}{last}\n"
    assert shell.fill(f"{rows}\nConfidential,,\n")[0] == f"{rows}\nConfidential,,\n"
    assert shell.fill(f"{rows}Isle of Man,,\n", "--ignore-lines=0")[0].endswith("Man,1,2\n")
    out, _ = shell.fill(f"{rows}Isle of Man,,\nPeru,1,2\n")
    assert "Isle of Man,1,2" in out
    totals = "sex,x\n" + "Male,1\nTotal,1\n" * 3 + "Total,\n"
    assert shell.fill(totals)[0].endswith("Total,1\n")


def test_row_names_as_r_writes_them(shell):
    text = '"a" "b"\n"g1" 1.5 2\n"g2" 1.5 2\n"g3" NA 2\n'
    out, said = shell.fill(text, "--sep= ", "--add-indicator")
    assert "row names" in said
    assert pd.read_csv("out.csv", sep=" ").loc["g3"].tolist() == [1.5, 2, 1, 0]
    assert out.startswith('"a" "b" missingindicator_a missingindicator_b\n')


def test_too_many_columns_are_refused_at_the_header(shell):
    width = MAX_FEATURES + 1
    text = as_text([[f"c{j}" for j in range(width)], *[[1] * width] * 12]) + '"never read'
    assert f"has {width:,} columns" in shell.refuses_text(text)


def test_alike_spellings_are_found_among_the_most_categories(shell):
    words = [f"w{i}" for i in range(MAX_CATEGORIES - 1)] + [f"W{MAX_CATEGORIES - 2}"]
    Path("in.csv").write_text("k,x\n" + "".join(f"{word},1\n" for word in words) * 3)
    said = shell("fit", "in.csv", "-o", "model", "--method=knn").err
    assert "Categories: column 'k'" in said and f"{words[-1]!r} and {words[-2]!r} count" in said


@pytest.mark.parametrize(
    ("rows", "gap", "flags"),
    [
        ("NA,90,1\nEurope,10,2\n", "Europe,10,", ["--exclude=w"]),
        ('"NA",90,1\n"Europe",10,2\n', '"Europe",NA,2', []),  # as R writes a value and a gap
        ('"NA",90,1\n"Europe",10,2\n', '"Europe",10,NA', ["--exclude=w"]),
        ("NA,90,1\nEU,10,2\n", "EU,-999,2", ["--na=-999"]),
        ("NA,90,1\nAPAC,10,2\n", "APAC,10,2", []),
        ("NA,90,1\nZA,10,2\n", "BW,10,2", []),  # Namibia
    ],
)
def test_na_is_a_value_where_anything_in_the_file_says_so(shell, rows, gap, flags):
    text = "region,v,w\n" + rows * 6
    out, said = shell.fill(f"{text}{gap}\n", *flags)
    assert out.startswith(text) and "In column 'region', 'NA' is read as a value" in said


@pytest.mark.parametrize(
    "text",
    [
        "colour,v\n" + "red,1\nblue,2\n" * 6 + "NA,2\n",
        "sex,v\n" + "F,1\nM,2\n" * 6 + "NA,2\n",
        "gene,v\n" + "AA,1\nAG,2\n" * 6 + "NA,2\nAA,NA\n",
        '"gene","v"\n' + '"AA","1"\n"AG","2"\n' * 6 + '"NA","2"\n"AA","NA"\n',
    ],
)
def test_na_stays_a_gap_where_nothing_speaks_against_it(shell, text):
    assert "NA" not in shell.fill(text)[0]


def test_missing_values_are_read_as_na_is_and_a_model_keeps_them(shell):
    out, said = shell.fill("a,b\n" + "1,2\n" * 5 + "ND,2\n1,99\n", "--missing-values=ND,99")
    assert out == "a,b\n" + "1,2\n" * 7 and "'ND' in column 'a'" in said and "'99' in" in said
    assert "--na" not in shell("fit", "in.csv", "-o", "model", "--missing-values=a=ND").err
    assert shell.fill("b,a\n2,ND\n", "--model=model")[0] == "b,a\n2,1\n"


@pytest.mark.parametrize(
    ("cells", "advice"), [("<1,2\n>9,2\n", "one side only"), (">9,2\n", "--censored above")]
)
def test_a_limit_on_the_other_side_is_named(shell, cells, advice):
    text = "lead,zinc\n" + "2,2\n3,4\n" * 6 + cells
    for flag in ("--censored=below", "--censored=lead=below"):
        error = shell.refuses_text(text, flag)
        assert "'>9' in column 'lead'" in error and advice in error


@pytest.mark.parametrize("label", ["Mean", "Gesamt:", "All"])
def test_a_last_row_of_summaries_is_a_footer(shell, label):
    text = "kind,a,b\n" + "x,1,2\ny,3,4\n" * 3 + f"{label},12,\n"
    out, said = shell.fill(text)
    assert out == text and "footer from line 8" in said


def test_notes_beside_the_table_are_left_alone(shell):
    text = "a,b,,,\n1,2,,rate,0.2\n1,2,,fee,3\n" + "1,2,,,\n" * 6
    out, said = shell.fill(text + "1,,,,\n")
    assert out == text + "1,2,,,\n" and "(beside the table)" in said


def test_flags_may_name_columns_that_the_reference_lacks(shell):
    Path("old.csv").write_text("a,b\n" + "1,2\n" * 5)
    flags = "--reference=old.csv", "--exclude=new", "--na=new=99"
    assert shell.fill("a,b,new\n1,,99\n", *flags)[0] == "a,b,new\n1,2,99\n"
    assert "'nwe'" in shell.refuses_text("a,b,new\n1,,99\n", flags[0], "--exclude=nwe")
    shell("fit", "old.csv", "-o", "model")
    assert "needs column 'b'" in shell.refuses_text("a,b\n1,\n", "--model=model", "--exclude=b")


@pytest.mark.parametrize("status", [" p", " e", " bep", "*", " **"])
@pytest.mark.parametrize(("sep", "mark"), [(",", "."), (";", ",")])
def test_a_number_with_a_status_is_evidence_and_stays_as_it_is(shell, status, sep, mark):
    rows = [[f"{i}{mark}5", "" if i == 9 else f"{i * i}{mark}2"] for i in range(14)]

    def lettered(text):
        for cell in (f"\n9{mark}5", f"{sep}64{mark}2"):
            text = text.replace(cell, cell + status)
        return text

    clean = as_text([["a", "b"], *rows], delimiter=sep)
    assert shell.fill(lettered(clean), "--method=knn")[0] == lettered(
        shell.fill(clean, "--method=knn")[0]
    )


@pytest.mark.parametrize("unit", [" k", " m", " kg", " U", "p"])
def test_a_unit_or_a_non_detect_is_no_status(shell, unit):
    text = as_text([["a", "b"], *([i, i] for i in range(12)), [f"5{unit}", 5]])
    assert f"'5{unit}' in column 'a'" in shell.refuses_text(text)


def test_names_that_end_in_a_letter_stay_categories(shell):
    text = "class,age\n" + "1 b,6\n7 d,12\n" * 6
    assert shell.fill(text + ",12\n")[0] == text + "7 d,12\n"


def test_a_word_among_numbers_with_a_status_is_the_one_named(shell):
    text = as_text([["a", "b"], ["1 p", 1], *([i, i] for i in range(12)), ["lost", 3]])
    assert "line 15 has 'lost'" in shell.refuses_text(text)


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_good_readings_get_no_quality_flag(shell, name):
    flags = pd.Series([None] * 60, dtype=pd.CategoricalDtype(["M", "E"]))
    flags[[7, 8, 30]], flags[[12, 50]] = "M", "E"
    table = pd.DataFrame({"a": range(60), "t": pd.Series(range(60)).mask(flags == "M"), "q": flags})
    table.to_csv(name, index=False) if name == "in.csv" else table.to_parquet(name)
    said = shell("fill", name, "-o", "out.csv").err
    out = pd.read_csv("out.csv")
    assert out["q"].notna().sum() == 5 and out["t"].notna().all()
    assert "column 'q' (flags, mostly blank)" in said and "--categorical" in said
    shell("fill", name, "-o", "out.csv", "--categorical=q")
    assert pd.read_csv("out.csv")["q"].notna().all()


ROWS = "1,2\n8,9\n" * 6
STRAY = f"a,b\n{ROWS}lost,9\n8,\n"
THREE = '"c, kg",a,b\n' + "1,1,2\n8,8,9\n" * 6 + "lost,8,9\n8,8,\n"
GROUPED = "a;b\n" + "1.000,5;2\n8.000,5;9\n" * 6 + "8.000,5;\n"


@pytest.mark.parametrize(
    ("text", "given", "advice", "flags"),
    [
        (STRAY, [], "--na lost if", ["--na", "lost"]),
        (STRAY, [], "--ignore-lines 14 if", ["--ignore-lines", "14"]),
        (STRAY, [], "--categorical or", ["--categorical", "a"]),
        (THREE, [], "--exclude '\"c, kg\"'", ["--exclude", '"c, kg"']),
        (STRAY.replace("lost", "--"), [], "--na=-- if", ["--na=--"]),
        (STRAY.replace("lost", "\\N"), [], "--na '\\N' if", ["--na", "\\N"]),
        (STRAY.replace("lost", ">8"), [], "--censored above", ["--censored", "a=above"]),
        (f"x,y\na,b\n{ROWS}8,\n", ["--header"], "--skip 1 if", ["--header", "--skip", "1"]),
        (f"a,b\nkg,m\n{ROWS}8,\n", [], "--ignore-lines 2 if", ["--ignore-lines", "2"]),
        (GROUPED, [], "--decimal or --thousands", ["--thousands", "."]),
        (GROUPED, ["--decimal=.", "--thousands=."], "change one", ["--decimal=,", "--thousands=."]),
    ],
)
def test_the_advice_on_a_cell_that_is_no_number_works(shell, text, given, advice, flags):
    assert advice in shell.refuses_text(text, *given)
    out, _ = shell.fill(text, "--method=knn", "--n-neighbors=3", *flags)
    assert out.endswith((",9\n", ";9\n")) and out.count("\n") == text.count("\n")
