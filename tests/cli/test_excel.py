"""Workbooks: only the filled cells change."""

import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.formula import ArrayFormula
from openpyxl.worksheet.table import Table


def parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_sheet(change, member="xl/worksheets/sheet2.xml"):
    every = parts("in.xlsx")
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, data in every.items():
            archive.writestr(name, change(data.decode()) if name == member else data)


@pytest.fixture
def book(shell):
    """A cover sheet, and data under a title with formulas, a chart and a footer."""
    book = openpyxl.Workbook()
    book.active.append(["Read me", "=SUM(Data!B3:B14)"])
    sheet = book.create_sheet("Data")
    sheet.append(["Results"]), sheet.append(["kind", "share", "ok", "twice"])
    for i in range(12):
        sheet.append([["=low", "high"][i % 2], [0.25, 0.75][i % 2], i % 2 == 1, f"=2*B{i + 3}"])
        sheet.cell(i + 3, 1).data_type, sheet.cell(i + 3, 2).number_format = "s", "0%"
    sheet.append(["Source: the survey"])
    del sheet["B6"]
    sheet["A7"] = sheet["C8"] = None
    chart = BarChart()
    chart.add_data(Reference(sheet, 2, 3, 2, 14))
    sheet.add_chart(chart, "F2")
    book.save("in.xlsx")

    def result(found):  # as Excel stores it, but with one formula failing
        value = "<v>#DIV/0!</v>" if found[1] == "9" else f"<v>{1.5 - int(found[1]) % 2}</v>"
        kind = "e" if found[1] == "9" else "n"
        return f'<c r="D{found[1]}" t="{kind}">{found[2]}{value}</c>'

    edit_sheet(lambda xml: re.sub(r'<c r="D(\d+)">(<f>.*?</f>).*?</c>', result, xml))


FLAGS = "--sheet=Data", "--method=knn", "--n-neighbors=2", "--na=#DIV/0!"
WRITERS = {
    "plain": lambda xml: xml,
    "prefixed": lambda xml: re.sub(r"<(/?)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
    "unnumbered": lambda xml: re.sub(r'<row r="\d+"', "<row", xml).replace(' r="A3"', ""),
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_only_the_filled_cells_change(shell, book, writer):
    edit_sheet(writer)
    said = shell("fill", "in.xlsx", "-o", "out.xlsx", *FLAGS).err
    assert "Filled 3 cells" in said and "2 cells with a formula" in said and "footer" in said
    before, after = parts("in.xlsx"), parts("out.xlsx")
    changed = {name for name in before if before[name] != after[name]}
    assert changed <= {"xl/worksheets/sheet2.xml", "xl/workbook.xml"}
    for results in (False, True):
        old, new = (
            openpyxl.load_workbook(n, data_only=results)["Data"] for n in ("in.xlsx", "out.xlsx")
        )
        old["B6"], old["A7"], old["C8"] = 0.75, "=low", True
        old["D6"] = None if results else old["D6"].value  # the one formula that uses a fill
        assert list(new.values) == list(old.values)
    assert (new["A7"].data_type, new["C8"].data_type, new["B6"].number_format) == ("s", "b", "0%")


def test_new_columns_and_the_choice_of_sheet(shell, book):
    shell("fill", "in.xlsx", "-o", "out.xlsx", *FLAGS, "--only=share", "--std", "--add-indicator")
    out = pd.read_excel("out.xlsx", "Data", header=1, skipfooter=1)
    assert out["missingindicator_share"].tolist() == [i == 3 for i in range(12)]
    assert (out["share_std"].drop(3) == 0).all()
    assert "['Sheet', 'Data']" in shell.refuses("fill", "in.xlsx", "-o", "o.xlsx", "--sheet=data")
    assert "only 'Data' is read" in shell("fill", "in.xlsx", "-o", "o.xlsx", *FLAGS[1:]).err
    assert "sheet 'Sheet'" in shell.refuses("fill", "in.xlsx", "-o", "o.xlsx", "--sheet=Sheet")
    assert "macros" in shell.refuses("fill", "in.xlsx", "-o", "o.xlsm", *FLAGS)


def test_a_merged_cell_is_no_gap_to_fill(shell):
    book = openpyxl.Workbook()
    for row in [["site", "x"], ["a", 1], [None, 2], ["b", 3], ["b", 4], ["a", 5], [None, 6]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save("in.xlsx")
    assert "Filled 1 cell" in shell("fill", "in.xlsx", "-o", "out.xlsx").err
    assert pd.read_excel("out.xlsx")["site"].isna().tolist() == [i == 1 for i in range(6)]


def test_new_columns_go_beyond_formulas_that_have_no_result_yet(shell):
    book = openpyxl.Workbook()
    for row in [["a", "b"], [1, 2, "=A2+B2"], [1, None, "=A3+B3"]]:
        book.active.append(row)
    book.save("in.xlsx")
    shell("fill", "in.xlsx", "-o", "out.xlsx", "--add-indicator")
    assert list(openpyxl.load_workbook("out.xlsx").active.values)[2] == (1, 2, "=A3+B3", 0, 1)
    book.active["XFD5000"] = "stray"
    book.save("in.xlsx")
    assert "spans over" in shell.refuses("fill", "in.xlsx", "-o", "out.xlsx")


def test_a_merged_value_stands_in_each_of_its_rows(shell):
    rows = pd.MultiIndex.from_product([list("abcdef"), range(8)], names=["site", "k"])
    whole = pd.DataFrame({"x": [100 * (i // 8) + i % 3 / 10 for i in range(48)]}, rows)
    whole.mask(rows.get_level_values("k").to_numpy()[:, None] == 4).to_excel("in.xlsx")
    shell("fill", "in.xlsx", "-o", "out.csv", "--group=site")
    out = pd.read_csv("out.csv", index_col=[0, 1])
    assert out.index.equals(rows) and (out - whole).abs().max().item() < 10


def test_a_last_row_of_sums_needs_no_label(shell):
    book = openpyxl.Workbook()
    for row in [["a", "b"], *[[1, 2]] * 5, [1, None], ["=SUM(A2:A7)"]]:
        book.active.append(row)
    book.save("in.xlsx")
    edit_sheet(lambda xml: re.sub("<v ?/>|<v></v>", "<v>6</v>", xml), "xl/worksheets/sheet1.xml")
    assert "footer from line 8" in shell("fill", "in.xlsx", "-o", "out.xlsx").err
    rows = list(openpyxl.load_workbook("out.xlsx").active.values)
    assert rows[-2:] == [(1, 2), ("=SUM(A2:A7)", None)]


def with_results(book, result):
    """Save the workbook with a stored result in each formula, as Excel would."""
    book.save("in.xlsx")
    empty = r'(<c r="([A-Z]+\d+)"[^>]*><f[^>]*>[^<]*</f>)<v ?(/>|></v>)'
    for number in range(1, len(book.worksheets) + 1):
        edit_sheet(
            lambda xml: re.sub(empty, lambda cell: f"{cell[1]}<v>{result(cell[2])}</v>", xml),
            f"xl/worksheets/sheet{number}.xml",
        )


def test_a_formula_over_a_gap_is_no_evidence_and_is_never_written_stale(shell):
    rng = np.random.default_rng(0)
    x = (50 + 10 * rng.normal(size=(100, 1)) + rng.normal(size=(100, 3))).round(1)
    gappy = rng.random(100) < 0.3
    x[gappy, rng.integers(3, size=gappy.sum())] = np.nan
    frame = pd.DataFrame(x, columns=list("abc"))
    book = openpyxl.Workbook()
    book.active.append([*"abc", "total"])
    for line, row in enumerate(x.tolist(), 2):
        book.active.append([*(None if v != v else v for v in row), f"=SUM(A{line}:C{line})"])
    with_results(book, lambda cell: round(np.nansum(x[int(cell[1:]) - 2]), 1))
    frame.assign(total=x.sum(1).round(1)).to_csv("same.csv", index=False)
    shell("fill", "same.csv", "-o", "expected.csv", "--only=a,b,c")
    expected = pd.read_csv("expected.csv")
    assert expected["total"].isna().tolist() == gappy.tolist()
    for suffix, read in {"csv": pd.read_csv, "dta": pd.read_stata, "xlsx": pd.read_excel}.items():
        said = shell("fill", "in.xlsx", "-o", f"out.{suffix}").err
        pd.testing.assert_frame_equal(read(f"out.{suffix}"), expected)
        assert ("left empty, in column 'total'" in said) == (suffix != "xlsx")
    assert list(pd.read_excel("out.xlsx", engine_kwargs={"data_only": False})["total"]) == [
        f"=SUM(A{line}:C{line})" for line in range(2, 102)
    ]
    shell("fill", "in.xlsx", "-o", "draws.xlsx", "--draws=2")
    assert pd.read_excel("draws.xlsx")["total"].isna().tolist() == gappy.tolist() * 2


USES_THE_FILL = {  # which is in Data!B4
    "=Data!B4": True,
    "=Data!B3+Data!A4": False,
    "=SUM(Data!$B:$B)": True,
    "=SUM(Data!2:3)": False,
    '="Data!B4"': False,
    "=A7*2": True,  # through the formula below
    "=A1+1": True,
    "=A2+1": False,
    "=SUM(second)": True,
    "=SUM(first)*tax": False,
    "=SUM(Grid[b])": True,
    "=SUM(Grid[a])": False,
    '=INDIRECT("Data!B"&4)': True,
    "=SUM('Data:It''s'!B4)": True,
    "='It''s'!A2+[1]Data!B4": False,
}


@pytest.mark.parametrize("setting", ['<calcPr fullCalcOnLoad="0"/>', "<calcPr/>", ""])
def test_no_sheet_keeps_an_outdated_result(shell, setting):
    book = openpyxl.Workbook()
    data, other = book.active, book.create_sheet("It's")
    data.title = "Data"
    for row in [["a", "b"], [1, 2], [1, 2], [1, None], [1, 2]]:
        data.append(row)
    data.add_table(Table(displayName="Grid", ref="A1:B5"))
    for name, text in {"first": "Data!$A$2:$A$5", "second": "Data!$B$2:$B$5", "tax": "2"}.items():
        book.defined_names[name] = DefinedName(name, attr_text=text)
    for formula in USES_THE_FILL:
        other.append([formula])
    other["C1"], other["C2"] = ArrayFormula("C1:C2", "=Data!B3:B4"), 7
    with_results(book, lambda cell: 7)
    edit_sheet(lambda xml: re.sub("<calcPr.*?/>", setting, xml), "xl/workbook.xml")
    shell("fill", "in.xlsx", "-o", "out.xlsx", "--sheet=Data")
    out = openpyxl.load_workbook("out.xlsx", data_only=True)["It's"]
    assert [cell.value for cell in out["A"]] == [None if u else 7 for u in USES_THE_FILL.values()]
    assert out["C1"].value is out["C2"].value is None
    settings = parts("out.xlsx")["xl/workbook.xml"].decode()
    assert settings.endswith('</definedNames><calcPr fullCalcOnLoad="1"/></workbook>')


def test_formulas_that_use_no_gap_are_kept_and_rows_of_them_alone_are_not_filled(shell):
    book = openpyxl.Workbook()
    book.active.append(["a", "b", "remark", "twice", "joined"])
    for line, row in enumerate([[1, 2, "ok"], [1, None, None], [None, 2, None], [None] * 3], 2):
        book.active.append([*row, "=2*Grid[[#This Row],[a]]", f"=C{line}"])
    book.active.add_table(Table(displayName="Grid", ref="A1:E5"))
    with_results(book, lambda cell: 2)
    shell("fill", "in.xlsx", "-o", "out.csv")
    out = pd.read_csv("out.csv").drop(columns="remark").fillna(-1).to_dict("list")
    assert (out["a"], out["twice"], out["joined"]) == ([1, 1, 1, -1], [2, 2, -1, -1], [2] * 4)


SPELLINGS = {"a\r\nb": "a_x000D_\nb", "_x0041_": "_x005F_x0041_", "\1 x005F_": "_x0001_ x005F_"}


def test_escaped_text_is_written_as_excel_writes_it(shell):
    pd.DataFrame({"k": [*SPELLINGS], "x": [1.0, 1.0, None]}).to_parquet("in.parquet")
    shell("fill", "in.parquet", "-o", "out.xlsx")
    sheet = parts("out.xlsx")["xl/worksheets/sheet1.xml"].decode()
    assert re.findall("<t[^>]*>([^<]*)</t>", sheet)[2:] == [*SPELLINGS.values()]
    shell("fill", "out.xlsx", "-o", "back.parquet")
    assert pd.read_parquet("back.parquet")["k"].tolist() == [*SPELLINGS]


def test_escaped_shared_text_is_read_and_filled_as_excel_means_it(shell):
    spellings = SPELLINGS | {"A😀": "_x0041__xD83D__xDE00_"}
    rows = pd.DataFrame({"k": [0, 1, 2, 3] * 3 + [None] * 4, "x": [0, 10, 20, 30] * 4})
    rows.to_excel("in.xlsx", index=False)
    edit_sheet(lambda xml: re.sub(r'("A\d+" t=)"n"', r'\1"s"', xml), "xl/worksheets/sheet1.xml")
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    part = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    edit_sheet(lambda xml: xml.replace("</Types>", part), "[Content_Types].xml")
    texts = "".join(f"<si><t>{text}</t></si>" for text in spellings.values())
    with zipfile.ZipFile("in.xlsx", "a") as archive:
        space = openpyxl.xml.constants.SHEET_MAIN_NS
        archive.writestr("xl/sharedStrings.xml", f'<sst xmlns="{space}">{texts}</sst>')
    shell("fill", "in.xlsx", "-o", "out.xlsx", "--method=knn", "--n-neighbors=3")
    shell("fill", "out.xlsx", "-o", "out.parquet", "--columns=x")
    assert pd.read_parquet("out.parquet")["k"].tolist() == [*spellings] * 4
