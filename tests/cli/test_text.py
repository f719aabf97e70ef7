"""CSV and TSV as people save them."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generators import numbers
from shell import as_text, cells_of

import torchimpute
from torchimpute.cli import source
from torchimpute.cli.formats.records import Dialect


def people():
    rows = [["id", "name", "kind", "height", "weight", "steps"]]
    for i, (a, b, c, d) in enumerate(numbers(40, share=0.12)):
        spelt = [f"{a:.2f}", f"{b:.1f}", f"{100 * c:.0f}"]
        kind = "" if np.isnan(d) else "café" if d > 50 else "tea"
        rows.append([str(i + 1), f'Doe, "J" {i}', kind, *(s.replace("nan", "") for s in spelt)])
    return rows


ROWS = people()


@pytest.fixture(scope="module")
def filled():
    """The same table filled in Python, and rounded."""
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).replace("", None)
    frame = frame.astype({"id": int, "height": float, "weight": float, "steps": float})
    with pytest.warns(UserWarning, match="Passed"):
        frame = torchimpute.impute(frame)
    return [ROWS[0]] + [
        [str(i), name, kind, f"{height:.2f}", f"{weight:.1f}", f"{steps:.0f}"]
        for i, name, kind, height, weight, steps in frame.itertuples(index=False)
    ]


def with_cells(change):
    return lambda rows: [rows[0], *([*row[:2], *map(change, row[2:])] for row in rows[1:])]


def insert(index, line):
    def saved(rows):
        lines = as_text(rows).splitlines(keepends=True)
        return "".join([*lines[:index], line, *lines[index:]])

    return saved


commas = with_cells(lambda cell: cell.replace(".", ","))
FORMS = {
    "clean": as_text,
    "crlf": lambda rows: as_text(rows, lineterminator="\r\n"),
    "cr": lambda rows: as_text(rows, lineterminator="\r"),
    "no final line end": lambda rows: as_text(rows).rstrip(),
    "bom": lambda rows: "\ufeff" + as_text(rows, quoting=csv.QUOTE_ALL),
    "tabs": lambda rows: as_text(rows, delimiter="\t"),
    "bars": lambda rows: as_text(rows, delimiter="|"),
    "decimal commas": lambda rows: as_text(commas(rows), delimiter=";"),
    "quoted decimal commas": lambda rows: as_text(commas(rows)),
    "spaces": lambda rows: as_text(rows, delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "line breaks in cells": lambda rows: as_text(rows).replace("Doe", "Doe\r\n\n"),
    "empty columns": lambda rows: as_text([["", *row, "", ""] for row in rows]),
    "separators after the data only": lambda r: as_text([r[0], *([*row, ""] for row in r[1:])]),
    "title": insert(0, "Survey of 2024\n\n"),
    "padded title": insert(0, "Survey,,,,,\n,,,,,\n"),
    "details": insert(0, "# made with a, b, c, d\nExported,2024-01-01\n"),
    "separator line": lambda rows: "sep=;\n" + as_text(rows, delimiter=";"),
    "footer": insert(99, "Source: survey,,,,,\n"),
    "long footer": insert(99, "\nNotes:\nprovisional\nSource: ONS, 2024\n"),
    "unmarked footer": insert(99, "Figures are rounded,,,,,\n"),
    "totals": insert(99, "Total,,,2000.5,,170000\n"),
    "row names": lambda rows: as_text(rows).removeprefix("id,"),
    "empty rows": insert(9, "\n  \n,,,,,\n"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gets_the_same_fills_and_keeps_its_bytes(shell, filled, form):
    assert shell.fill(form(ROWS))[0] == form(filled)


@pytest.mark.parametrize(
    ("marker", "flags"),
    [(marker, []) for marker in ("NA", "?", "NaN", "null", " ", "#N/A")]
    + [("-200", ["--na", "-200"]), ("-200.0", ["--na", "-200"]), ("--", ["--na=--"])],
)
def test_markers(shell, filled, marker, flags):
    marked = with_cells(lambda cell: cell or marker)(ROWS)
    text, _ = shell.fill(as_text(marked), *flags)
    assert cells_of(text, skipinitialspace=True) == filled


def test_default_markers_can_be_categories(shell):
    text = "region,x\n" + "NA,1\nEU,9\n" * 5 + ",1\n"
    assert shell.fill(text, "--no-default-na")[0] == text.replace("\n,1", "\nNA,1")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_encodings_are_named_not_guessed(shell, filled, encoding):
    mark = "\ufeff" * encoding.startswith("utf")
    Path("in.csv").write_bytes((mark + as_text(ROWS)).encode(encoding))
    assert "--encoding" in shell.refuses("fill", "in.csv", "-o", "out.csv")
    shell("fill", "in.csv", "-o", "out.csv", "--encoding", encoding[:6])
    assert Path("out.csv").read_bytes() == (mark + as_text(filled)).encode(encoding)


def test_no_header(shell, filled):
    text, summary = shell.fill(as_text(ROWS[1:]), "--exclude", "0")
    assert text == as_text(filled[1:]) and "no header" in summary


@pytest.mark.parametrize("names", ["0,1,2", "2019,2020,2021", "850,852,856", "a,1,2"])
def test_numbers_that_could_be_names_need_a_flag(shell, names):
    text = f"{names}\n" + "1,2,3\n3,2,1\n" * 4 + "1,2,\n"
    assert "--header or --no-header" in shell.refuses_text(text)
    assert shell.fill(text, "--header")[0] == text.replace("2,\n", "2,3\n")


def test_spelling_survives_in_rows_that_change(shell):
    row = '00501,12345678901234567890123,"a ""b""",+1.50,1E3, 7 ,{}\n'
    text = "zip,key,note,a,b,c,d\n" + 3 * row.format("2.50") + row.format("NA")
    out, summary = shell.fill(text)
    assert out == text.replace("NA", "2.50")
    assert "'zip' and 'key' (codes or identifiers" in summary


@pytest.mark.parametrize(
    ("known", "fill"),
    [
        (["1", "2", "2"], "2"),
        (["1.0", "2.0", "2.0"], "2.0"),
        (["1.50", "2.50", "2.50"], "2.17"),
        (["0.30000000000000004", "0.1", "0.1"], "0.2"),
        (["1e-20", "2.5e-20", "3e-20"], "2.2e-20"),
        (["0.00001", "0.00002", "0.00004"], "0.00002"),
        (["-0.1", "0", "0"], "0"),
        (["01", "02", "12"], "05"),
        (["1700000000", "1700000001", "1700000005"], "1700000002"),
    ],
)
def test_fills_suit_their_column(shell, known, fill):
    text = "x\n" + "\n".join(known) + "\nNA\n"
    assert shell.fill(text)[0] == text.replace("NA", fill)


def test_a_single_column_writes_a_gap_as_empty_quotes(shell):
    assert shell.fill('x\n1\n""\n3\n\n')[0] == 'x\n1\n"2"\n3\n\n'
    assert shell.fill('x\n1\n3\n""')[0] == 'x\n1\n3\n"2"'


def test_rounding_keeps_a_fill_inside_its_bounds(shell):
    assert shell.fill("x\n1\n2\nNA\n", "--bounds", "2.25,2.75")[0].endswith("\n2.25\n")


@pytest.mark.parametrize("word", ["oops", "inf", "1e999", "#DIV/0!", "<0.5", "12 kg", "２"])
def test_a_stray_word_is_reported_with_its_line(shell, word):
    rows = [list(row) for row in ROWS]
    rows[3][1], rows[30][3] = "two\nlines", word
    error = shell.refuses_text(as_text(rows))
    assert f"in.csv: line 32 has {word!r} in column 'height'" in error
    assert ("--censored below" if word == "<0.5" else "--na") in error
    assert word not in shell.fill(as_text(rows), "--na", word)[0]


def test_a_frequent_word_is_a_stray_too_unless_the_column_is_declared(shell):
    text = "a,b\n" + "1,1\n2,2\n3+,3\n3+,3\n" * 3 + ",3\n"
    assert "line 4 has '3+'" in shell.refuses_text(text)
    assert shell.fill(text, "--categorical", "a")[0].endswith("\n3+,3\n")


def test_text_that_might_be_numbers_is_mentioned(shell):
    text = "ticket,mass,x\n" + "".join(f"{'AB'[: i % 2]}{i}9,{i} kg,{i}\n" for i in range(12))
    _, summary = shell.fill(text)
    assert "'ticket' holds both numbers and words ('A19' on line 3)" in summary
    assert "'mass' holds units or symbols ('0 kg' on line 2)" in summary
    assert "line 2 has '0 kg'" in shell.refuses_text(text, "--numeric", "mass")


@pytest.mark.parametrize(
    ("text", "words", "flags", "fill"),
    [
        ("a;b\n1;1.200\n1;1.300\n1;\n", "--decimal . or --thousands .", "--thousands=.", "1250"),
        ("a\tb\n1\t850\n1\t1.050\n1\t\n", "--thousands .", "--thousands=.", "950"),
        ("a,b\n1,850\n1,1.060\n1,\n", "--decimal .", "--decimal=.", "425.53"),
        ("a;b\n1;1,200\n1;1,300\n1;\n", "--decimal , or --thousands ,", "--decimal=,", "1,250"),
        ('a,b\n1,"1,200.5"\n1,800.5\n1,\n', "--thousands", "--thousands=,", "1000.5"),
        ("a;b\n1;1\xa0200,5\n1;800,5\n1;\n", "--thousands", "--thousands= ", "1000,5"),
        ("a,b\nkg,m\n1,2\n1,4\n1,\n", "--ignore-lines 2", "--ignore-lines=2", "3"),
        ("size,size\na,b\n1,2\n1,4\n1,\n", "--skip 1", "--skip=1", "3"),
        ("Title\n1,2\n1,4\n1,\n", "--skip 1", "--skip=1", "3"),
        ("a,b\n1,2\n1,2,3\n1,4\n1,\n", "line 3 has 3", "--ignore-lines=3", "3"),
        ("a,b\n1,2\n7\n1,4\n1,\n", "line 3 has 1", "--ignore-lines=3", "3"),
        ('a\tb\n"x" y\t2\nz\t4\nw\t\n', "line 2 has a quote", "--quote=", "3"),
    ],
)
def test_the_flag_that_a_message_names_mends_the_file(shell, text, words, flags, fill):
    assert words in shell.refuses_text(text)
    assert shell.fill(text, flags)[0] == f"{text[:-1]}{fill}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        ("a,b\n", "no rows"),
        ("a,b\nNA,NA\n", "no values"),
        ('a,b\n1,2\n3,"4\n5,6\n', "line 3 has a quote"),
        ("a b\n1 2\n3 NA\n", "--sep"),
    ],
)
def test_files_without_a_table(shell, text, words):
    assert words in shell.refuses_text(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("k,x\na,1\na,2\nb,3\nTotal,6\n", "footer from line 5"),
        *(
            (f"k,x\na,1\na,2\n{w},3\n", f"{w!r} is read as a category")
            for w in ("-", ".", "\\N", "#VALUE!")
        ),
        ("a,b\n" + "".join(f"{i}e6,{i % 3 and i}e6\n" for i in range(1, 30)), "--na 0"),
        ("k,x\nmale,1\nMale,2\nmale,3\n", "'Male' and 'male' count as different"),
        ("a,b\n" + "".join(f"{i % 9 or -999},{i}\n" for i in range(30)), "'a' (-999)"),
        ("a,b\n1,2\n2,1\nNA,NA\n", "Fallbacks: 1 row "),
    ],
)
def test_the_summary_points_at_likely_mistakes(shell, text, words):
    assert words in shell.fill(text)[1]


def test_an_empty_row_above_the_header_is_no_row_of_the_table(shell):
    Path("in.csv").write_text(",\na,b\n1,2\n,\n1,\n")
    shell("fill", "in.csv", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet")["b"].fillna(0).tolist() == [2, 0, 2]


def test_a_status_letter_is_noted_and_stays_where_its_column_is_not_filled(shell):
    text = "a,b\n" + "1.5,2\n20.5,9\n" * 6 + "20.5 p,\n"
    out, said = shell.fill(text, "--method=knn")
    assert out == text[:-1] + "9\n" and "('20.5 p' on line 14) is read as its status" in said
    shell("fill", "in.csv", "-o", "out.parquet", "--only=b", "--method=knn")
    assert pd.read_parquet("out.parquet").iloc[-1].tolist() == ["20.5 p", 9]


@pytest.mark.parametrize("above", ["", "\n"])
@pytest.mark.parametrize("cell", ["20.5 p", "20.5 bep", "20.5 *", "2.05e1", "2.05e1 p", "< 2e0"])
def test_a_last_row_that_begins_with_a_number_is_no_footer(shell, cell, above):
    text = "a,b\n" + "1.5,2\n20.5,9\n" * 6 + f"{above}{cell},\n"
    out, said = shell.fill(text, "--method=knn", *["--censored=a=below"] * ("<" in cell))
    assert "footer" not in said and cells_of(out)[-1][1]


def test_numbers_in_groups_of_digits_are_no_header(shell):
    text = "1.234,5;x\n" + "".join(f"2.00{i},5;y{i % 2}\n" for i in range(8))
    assert "no header" in shell.fill(text, "--thousands=.")[1]


@pytest.mark.parametrize(
    "row", ['"Welcome.\n\nHow calm, ""really""?","How\nrested?"\n', '"5 inch,2\n', '"x" y,2\n']
)
def test_an_ignored_row_ends_where_its_quotes_do(shell, row):
    text = f'a,b\n{row}1,2\n"1",4\n1,\n'
    assert shell.fill(text, "--ignore-lines=2")[0] == f"{text[:-1]}3\n"


def test_the_summary_counts_cells_and_gives_reasons(shell):
    summary = shell.fill(as_text(ROWS))[1]
    for j, name in list(enumerate(ROWS[0]))[2:]:
        assert re.search(rf"^  {name} +{sum(not row[j] for row in ROWS)}$", summary, re.MULTILINE)
    assert summary.count("'id' (identifiers)") == summary.count("'name' (identifiers or free") == 1


def test_duplicate_and_empty_names_are_those_of_pandas(shell):
    text = "a,a,,a.1,a\n" + "1,2,3,4,5\n" * 2 + ",,,,5\n"
    assert shell.fill(text)[0] == text.replace(",,,,5", "1,2,3,4,5")
    shell("fit", "in.csv", "-o", "model")
    names = [column.name for column in torchimpute.Imputer.load("model").columns]
    assert names == list(pd.read_csv("in.csv"))


def test_what_comes_late_in_a_file_counts(shell, monkeypatch):
    early = "".join(f"{i % 3};;{i % 5};old\n" for i in range(60))
    late = "9;7;2,25;new\n" * 10
    text = f"a;sparse;whole;kind\n{early}{late}9;7;;\n"
    whole = shell.fill(text)[0]
    monkeypatch.setattr(source, "BATCH_ROWS", 8)
    assert shell.fill(text)[0] == whole
    assert re.fullmatch(r"9;7;2,\d+;new", whole.splitlines()[-1]) and ";;" not in whole
    assert "line 73 has 'x'" in shell.refuses_text(text + "x;7;1;new\n")


def test_fills_are_quoted_where_they_need_it(shell):
    text = "k,x\n" + '"a, ""b""",1\n' * 3 + ",1\n"
    assert shell.fill(text, "--categorical=k")[0] == "k,x\n" + '"a, ""b""",1\n' * 4


def test_added_columns_line_up_in_uneven_rows(shell):
    text = "a;b;\r\n1,5;2\r\n\r\n2,5;4;;\r\nNA;NA;"
    out, _ = shell.fill(text, "--std", "--add-indicator")
    # The deviations are Student's: 6.314 / 1.645 · √(1 + 1/2) · √0.5 for 1.5 and 2.5.
    assert out == (
        "a;b;;a_std;b_std;missingindicator_a;missingindicator_b\r\n"
        "1,5;2;;0;0;0;0\r\n\r\n2,5;4;;0;0;0;0;\r\n2,0;3;;3,32;6,65;1;1"
    )


def test_an_edit_changes_only_its_cell_whatever_the_quoting(tmp_path):
    rng, dialect, path = np.random.default_rng(0), Dialect("utf-8", ",", '"'), tmp_path / "t.csv"

    def spelling():
        text = "".join(rng.choice(list('a ,"\n\r'), rng.integers(4)))
        bare = not set(text) & set(",\n\r") and not text.lstrip().startswith('"')
        quoted = '"' + text.replace('"', '""') + '"'
        return " " * rng.integers(2) + (text if bare and rng.random() < 0.7 else quoted)

    rows = [[spelling() for _ in range(4)] for _ in range(500)]
    path.write_bytes(("\ufeff" + "".join(",".join(row) + "\r\n" for row in rows)).encode())
    for row, record in zip(rows, dialect.read(path), strict=True):
        j = int(rng.integers(4))
        spaces, quote = re.match(r'( *)("?)', row[j]).groups()
        wanted = ",".join([*row[:j], f"{spaces}{quote}7{quote}", *row[j + 1 :]]) + "\r\n"
        assert dialect.edit(record, {j: "7"}, 4, []) == "\ufeff" * (record.line == 1) + wanted


@pytest.mark.parametrize("command", [["fill", "-o", "-"], ["fit", "-o", "m.pt"], ["evaluate"]])
def test_every_command_notes_categories_that_look_alike(shell, command):
    Path("in.csv").write_text("k,x\nmale,1\nMale,2\nmale,3\nmale,\n")
    assert shell(*command, "in.csv").err.count("'Male' and 'male' count as different") == 1
