"""What a message advises does work: provoke it, follow the advice, and check the result."""

import gzip
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchimpute import Imputer
from torchimpute._kernels import cpu, store
from torchimpute.cli import learning, source

QUICK = "--method=knn --backend=torch"
FILL = "fill in.csv -o out.csv"
ROWS = "1,2\n8,9\n" * 6
TABLE = f"a,b\n{ROWS}8,\n"
FILLED = "\n8,9\n8,9\n"  # how TABLE ends once it is filled


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        if content is None:
            Path(name).unlink()
        elif isinstance(content, str):
            Path(name).write_text(content, encoding="utf-8")
        elif isinstance(content, bytes):
            Path(name).write_bytes(content)
        elif isinstance(content, np.ndarray):
            np.save(name, content)
        else:
            content.to_parquet(name)


def run(shell, command):
    name, *words = shlex.split(command)
    quick = ["--backend=torch"] if "--model" in command else QUICK.split()
    return shell.run(name, *quick, *words)


def follow(shell, steps):
    """Each step is a command, which must succeed, files to write, or a function."""
    for step in steps:
        if isinstance(step, dict):
            write(step)
        elif callable(step):
            step()
        else:
            status, _, said = run(shell, step)
            assert status == 0, said


def numbered(cell, count=30):
    return "".join(f"{cell(i)}\n" for i in range(count))


# The file, the flags as the message spells them, and how the output ends with those flags.
FLAGS = {
    "names": ("0,1\n" + ROWS + "8,\n", "--header", FILLED),
    "no names": ("0,1\n" + ROWS + "8,\n", "--no-header", FILLED),
    "title": ("Title\n" + ROWS + "8,\n", "--skip 1", FILLED),
    "two headers": ("size,size\n" + TABLE, "--skip 1", FILLED),
    "names of groups": ("size,\n" + TABLE, "--skip 1", FILLED),
    "names under a name": ("size,\n" + TABLE, "--ignore-lines 2", FILLED),
    "units": (TABLE.replace("b\n", "b\nkg,m\n"), "--ignore-lines 2", FILLED),
    "long row": (TABLE.replace("b\n", "b\n1,2,3\n"), "--ignore-lines 2", FILLED),
    "spaces": (TABLE.replace(",", " ")[:-1] + "NA\n", "--sep ' '", "8 9\n8 9\n"),
    "bare quote": ('a,b\n"x" y,2\nz,9\nz,9\nz,\n', "--quote ''", "z,9\nz,9\nz,9\n"),
    "decimal mark": ("a;b\n1;1,200\n1;1,300\n1;\n", "--decimal ,", "1;1,250\n"),
    "thousands": ("a;b\n1;1.200\n1;1.300\n1;\n", "--thousands .", "1;1250\n"),
    "stray word": (f"a,b\n{ROWS}8,oops\n", "--na oops", FILLED),
    "stray dashes": (f"a,b\n{ROWS}8,--\n", "--na=--", FILLED),
    "stray backslash": (f"a,b\n{ROWS}8,\\N\n", r"--na '\N'", FILLED),
    "stray column": (f'"a, kg",b\n{ROWS}oops,9\n8,\n', """--exclude '"a, kg"'""", "\n8,6\n"),
    "stray line": (f"a,b\n1,oops\n{ROWS}8,\n", "--ignore-lines 2", FILLED),
    "footer": ("k,b\nx,2\nx,2\nIsle of Man,\n", "--ignore-lines 0", "Man,2\n"),
    "NA as a value": ("k,b\n" + "x,1\ny,9\n" * 4 + "NA,1\n,9\n", "--na NA", "x,1\ny,9\n"),
    "placeholder": ("k,b\n" + "x,1\ny,9\n" * 6 + "\\N,1\n", r"--na 'k=\N'", "y,9\nx,1\n"),
    "dashes": ("k,b\n" + "x,1\ny,9\n" * 6 + "--,1\n", "--na k=--", "y,9\nx,1\n"),
    "zeros": (
        "a,b\n" + numbered(lambda i: f"{i % 2},{1000 + i * (i % 2)}", 24) + "0,0\n" * 2,
        "--na b=0",
        "\n0,1000\n",
    ),
}


@pytest.mark.parametrize(("text", "flags", "ending"), FLAGS.values(), ids=FLAGS)
def test_the_flags_in_a_message_can_be_pasted(shell, text, flags, ending):
    write({"in.csv": text})
    assert flags in run(shell, FILL).err
    assert not Path("out.csv").exists() or not Path("out.csv").read_text().endswith(ending)
    follow(shell, [f"{FILL} {flags}"])
    out = Path("out.csv").read_text()
    assert out.endswith(ending) and out != text and out.count("\n") == text.count("\n")


FRAME = pd.DataFrame({"a": [1, 8] * 6 + [8], "b": [2, 9] * 6 + [None]})
ARRAY = FRAME.to_numpy(float)
FIT = "fit in.csv -o model"
WITH_MODEL = f"{FILL} --model model"
TICKED = {"in.csv": "a,b\n" + "1,+\n" * 6 + "8,\n"}
ORDERED = {"in.csv": 'a,"b, c"\n' + "1,low\n5,mid\n8,high\n" * 6 + "8,\n"}
UNITS = {"old.csv": TABLE.replace("b\n", "b\nkg,m\n")}
PACKED = gzip.compress(TABLE.encode())
MASK = "a,b\n" + "0,1\n" * 2 + "0,0\n" * 11


def back(name):
    return f"fill {name} -o out.csv"


def case(command, advice, *steps, before=(), ending=FILLED):
    """in.csv holds TABLE, until the steps `before` the command say otherwise."""
    return pytest.param(before, command, advice, steps, ending, id=advice)


# fmt: off
ACTIONS = [
    # The output
    case("fill in.csv -o in.csv --draws 2", "name another output", f"{FILL} --draws 2",
         ending=",2\n"),
    case("fit in.csv -o old.csv", "or remove that file", {"old.csv": None}, "fit in.csv -o old.csv",
         f"{FILL} --model old.csv", before=[UNITS]),
    case("fit in.csv -o -", "name one with -o", FIT, WITH_MODEL),
    case("fill in.csv -o new/", "name a file", FILL),
    case("fill in.csv -o new/x.csv", "create it first", {"new/other": ""},
         "fill in.csv -o new/x.csv", back("new/x.csv")),
    case("fill in.csv -o out.json", "end its name in .csv", FILL),
    case("fill in -o in/out", "name an output beside it", "fill in -o out", back("out"),
         before=[{"in/0.parquet": FRAME}]),
    case("fill in -o out", "name a new or empty folder", {"out/notes": None}, "fill in -o out",
         back("out"), before=[{"in/0.parquet": FRAME, "out/notes": "mine"}]),
    case(f"{FILL} --add-indicator", "rename it", {"in.csv": TABLE}, f"{FILL} --add-indicator",
         before=[{"in.csv": TABLE.replace("a,b", "missingindicator_b,b")}], ending="8,9,0,1\n"),
    case(f"{FILL} --seed 1", "--seed goes with --draws", f"{FILL} --seed 1 --draws 2",
         ending=",2\n"),
    case(f"{WITH_MODEL} --quote ''", "leave out --quote ''", WITH_MODEL, ending='"x,y",1\n',
         before=[{"in.csv": "k,b\n" + '"x,y",1\nz,9\n' * 6}, FIT, {"in.csv": "k,b\n,1\n"}]),
    case("fill in -o in.csv.d", "is not a folder; name one", "fill in -o out", back("out"),
         before=[{"in/0.parquet": FRAME, "in.csv.d": "mine"}]),
    # The input
    case(FILL, "or else --skip 0", f"{FILL} --skip 0", before=[{"in.csv": "x,,\n" + "x,2,3\n" * 6}],
         ending="x,2,3\n" * 7),
    case(FILL, "mend it, or pass --quote", {"in.csv": TABLE}, FILL,
         before=[{"in.csv": TABLE.replace("1", '"1', 1)}]),
    case(f"{FILL} --censored below", "put numbers in place of those on this side",
         {"in.csv": TABLE.replace("1,", "<1,", 1)}, f"{FILL} --censored a=below",
         before=[{"in.csv": TABLE.replace("1,", "<1,", 1).replace("8,", ">8,", 1)}]),
    case(FILL, "name its encoding with --encoding, such as cp1252", f"{FILL} --encoding cp1252",
         before=[{"in.csv": TABLE.replace("a", "é").encode("cp1252")}]),
    case(f"{FILL} --decimal , --thousands ,", "change one", f"{FILL} --decimal . --thousands ,"),
    case(FILL, "name the marks with --decimal or --thousands", f"{FILL} --thousands ,",
         before=[{"in.csv": 'a,b\n1,"1,200.5"\n1,800.5\n1,\n'}], ending="1,1000.5\n"),
    case(f"{FILL} --ignore-lines 2", "--ignore-lines 3",
         f"{FILL} --ignore-lines 2 --ignore-lines 3",
         before=[{"in.csv": TABLE.replace("b\n", "b\nkg,m\nnew,old\n")}]),
    case("fill in.gz -o out.csv", "save or fetch it again", {"in.gz": PACKED},
         "fill in.gz -o out.csv", before=[{"in.gz": PACKED[:-9]}]),
    case("fill in.json -o out.csv", "or save it as .csv", FILL, before=[{"in.json": "{}"}]),
    case("fill in.parquet -o out.csv", "pass --na=inf", "fill in.parquet -o out.csv --na=inf",
         before=[{"in.parquet": FRAME.fillna(np.inf)}]),
    # Columns
    case(FILL, "name it in --categorical or", f"{FILL} --categorical b", before=[TICKED],
         ending="8,+\n"),
    case(FILL, "or --numeric.", f"{FILL} --numeric id", ending="8,8\n",
         before=[{"in.csv": "a,id\n" + "1,1\n8,8\n" * 12 + "8,\n"}]),
    case(WITH_MODEL, "or --numeric when you fit the model", f"{FIT} --categorical b", WITH_MODEL,
         before=[TICKED, FIT], ending="8,+\n"),
    case(FILL, "or --categorical or --exclude", f"{FILL} --categorical b", ending="8,9\n",
         before=[{"in.csv": TABLE.replace("1,2", "1,2+", 1)}]),
    case(f"{FILL} --ordinal 1", """--ordinal '"b, c"=low,mid,high'""",
         f"""{FILL} --ordinal '"b, c"=low,mid,high'""", before=[ORDERED],
         ending="8,high\n8,high\n"),
    case(f"{FILL} --ordinal 1=low,high", "add it in its place", f"{FILL} --ordinal 1=low,mid,high",
         before=[ORDERED], ending="8,high\n8,high\n"),
    case(FILL, "spell them alike", {"in.csv": "k,b\n" + "x,1\nx,1\ny,9\n" * 4 + ",1\n"}, FILL,
         before=[{"in.csv": "k,b\n" + "x,1\nX,1\ny,9\n" * 4 + ",1\n"}], ending="\nx,1\n"),
    case(FILL, "name it in --na", f"{FILL} --na b=-999", ending="\n3,3\n",
         before=[{"in.csv": "a,b\n" + numbered(lambda i: f"{i % 5},{i % 5}") + "3,-999\n" * 3}]),
    # Models and references
    case(f"{WITH_MODEL} --categorical b", "give it to `fit`, and leave it out here",
         f"{FIT} --categorical b", WITH_MODEL, before=[TICKED, FIT], ending="8,+\n"),
    case(f"{WITH_MODEL} --exclude a", "choose the columns to fill with --only",
         f"{WITH_MODEL} --only b", before=[FIT]),
    case(WITH_MODEL, "add what is absent, even if empty", {"in.csv": "a,b,c\n8,,\n"},
         f"{WITH_MODEL} --only b", ending="\n8,9,\n",
         before=[{"in.csv": "a,b,c\n" + "1,2,3\n8,9,7\n" * 6}, FIT, {"in.csv": "a,b\n8,\n"}]),
    case(WITH_MODEL, "so pick them with --columns", f"{WITH_MODEL} --columns a,b", ending="5,8,9\n",
         before=[{"in.npy": ARRAY, "in.csv": "c,a,b\n5,8,\n"}, "fit in.npy -o model"]),
    case(f"{FILL} --reference old.csv", "give --ignore-lines to `fit`, and fill with --model",
         "fit old.csv -o model --ignore-lines 2", WITH_MODEL, before=[UNITS]),
    case(f"{FILL} --reference old.csv", "old.csv: The footer from line 4",
         f"{FILL} --reference old.csv --ignore-lines 0", ending="\ny,5\n",
         before=[{"old.csv": "k,b\nx,2\nx,2\nAll,11\n", "in.csv": "k,b\ny,\n"}]),
    case("fill in.npy -o out.npy --model model", "which an array cannot; use CSV", WITH_MODEL,
         before=[{"in.npy": ARRAY, **ORDERED}, FIT], ending="8,high\n8,high\n"),
    case(WITH_MODEL, "fit it on a file", f"{FIT} --time 0", WITH_MODEL, ending="\n12,5\n",
         before=[{"in.csv": "a,b\n" + numbered(lambda i: f"{i},5", 12) + "12,\n"},
                 lambda: Imputer(time=0, method="knn").fit(ARRAY).save("model")]),
    # Conversions
    case("fill in.csv -o out.npy", "use CSV or Parquet", "fill in.csv -o out.parquet",
         back("out.parquet"), before=[ORDERED], ending='8,"high"\n8,"high"\n'),
    case("fill in.csv -o out.xlsm", "name it .xlsx", "fill in.csv -o out.xlsx", back("out.xlsx")),
    case("fill in.csv -o out.dta", "change that, or use CSV", {"in.csv": TABLE},
         "fill in.csv -o out.dta", back("out.dta"), before=[{"in.csv": TABLE.replace("a", "a b")}]),
    case("fill in.parquet -o out.csv", "use Parquet or Arrow", "fill in.parquet -o out.arrow",
         "fit out.arrow -o model", WITH_MODEL, before=[{"in.parquet": FRAME.assign(c=[[1]] * 13)}]),
    case("fill in -o out", "fill files with different columns separately", back("in/0.parquet"),
         before=[{"in/0.parquet": FRAME, "in/1.parquet": FRAME.assign(c=1)}]),
    case("fill in.npy -o out.csv", "with shape (rows, columns)", {"in.npy": ARRAY}, back("in.npy"),
         before=[{"in.npy": ARRAY[0]}]),
]
# fmt: on


@pytest.mark.parametrize(("before", "command", "advice", "steps", "ending"), ACTIONS)
def test_doing_what_a_message_says_gives_the_right_fill(
    shell, before, command, advice, steps, ending
):
    follow(shell, [{"in.csv": TABLE}, *before])
    assert advice in run(shell, command).err
    Path("out.csv").unlink(missing_ok=True)
    follow(shell, steps)
    assert Path("out.csv").read_text(encoding="latin-1").endswith(ending)


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("--hide 10", "such as 0.1", "--hide 0.1"),
        ("--gaps some", "use one of", "--gaps random"),
        ("--gaps in.csv", "true or 1 at the cells to hide", "--gaps mask.csv"),
        ("--plot out.gif", "end its name in .png, .svg", "--plot out.svg"),
    ],
)
def test_advice_on_evaluating(shell, wrong, advice, right):
    write({"in.csv": TABLE, "mask.csv": MASK})
    assert advice in run(shell, f"evaluate in.csv {wrong}").err
    assert "RMSE" in run(shell, f"evaluate in.csv {right}").out


def test_advice_on_a_detection_limit(shell):
    text = "a,b\n" + numbered(lambda i: f"{i},{i + 0.5 if i > 4 else '<5'}")
    assert "pass --censored below" in shell.refuses_text(text)
    shell.fill(text, "--censored", "below")
    assert pd.read_csv("out.csv")["b"][:5].between(-2, 5).all()


def test_advice_on_too_many_columns(shell, monkeypatch):
    monkeypatch.setattr(learning, "MAX_FEATURES", 2)
    write({"in.csv": "a,b,c,d\n" + "1,2,1,2\n8,9,8,9\n" * 6 + "8,,1,\n"})
    assert "fill some at a time with --columns" in run(shell, FILL).err
    follow(shell, [f"{FILL} --columns a,b", "fill out.csv -o out.csv --columns c,d"])
    assert Path("out.csv").read_text().endswith("\n8,9,1,2\n")


def test_advice_on_running_out_of_memory(shell, monkeypatch):
    def learn_in_little_memory(table, *rest, learn=learning.learn):
        if len(table.x) > 12:
            raise MemoryError
        return learn(table, *rest)

    monkeypatch.setattr(learning, "learn", learn_in_little_memory)
    write({"in.csv": TABLE})
    assert "lower --max-reference" in run(shell, FILL).err
    follow(shell, [f"{FILL} --max-reference 12"])
    assert Path("out.csv").read_text().endswith(FILLED)


def test_advice_on_where_to_keep_the_kernels(shell, monkeypatch):
    kernels = pytest.importorskip("torchimpute._kernels.numba.kernels")
    monkeypatch.setattr(kernels, "load", object)  # compiling takes minutes
    monkeypatch.setattr(store, "folder", store.folder.__wrapped__)
    Path("file").touch()
    for folder, said in (("file/below", "set NUMBA_CACHE_DIR to"), ("cache", "kernels are in")):
        monkeypatch.setattr(cpu, "_compiled", [])
        monkeypatch.setenv("NUMBA_CACHE_DIR", folder)
        assert said in shell.run("compile").err
    assert list(Path("cache").rglob(store.READY))


def test_advice_on_time_names_the_date_and_the_time_of_day(shell):
    rng, hours = np.random.default_rng(0), pd.date_range("2024-03-01", periods=360, freq="h")
    truth = pd.Series(10 * np.sin(np.arange(360) / 5) + rng.normal(0, 0.2, 360)).round(2)
    gaps = rng.random(360) < 0.1
    stamps = {"Date": hours.strftime("%Y-%m-%d"), "Time": hours.strftime("%H:%M")}
    table = pd.DataFrame(stamps | {"level": truth.mask(gaps), "noise": rng.normal(size=360)})
    text = table.sample(frac=1, random_state=0).to_csv(index=False)
    advice = shell.fill(text)[1].partition("in time, pass ")[2].partition(" for better")[0]
    assert advice == "--time Date,Time"
    shell.fill(text, *shlex.split(advice))
    filled = pd.read_csv("out.csv").sort_values(["Date", "Time"], ignore_index=True)
    assert (filled["level"] - truth)[gaps].pow(2).mean() ** 0.5 < 0.6


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "follow one another in time and belong to units, pass --time date --group station"),
        (["--time=date"], "belong to units, pass --group station"),
        (["--group=station"], "follow one another in time, pass --time date"),
    ],
)
def test_advice_on_time_and_group_speaks_only_of_the_one_not_given(shell, flags, advice):
    rows = numbered(lambda i: f"2024-03-{i // 2 + 1:02},{'AB'[i % 2]},{i if i % 9 else ''}", 40)
    said = shell.fill("date,station,x\n" + rows, *flags)[1]
    assert f"If the rows {advice} for better fills." in said and "independent" not in said


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_far_readings_are_reported_once_and_can_be_made_gaps(shell, monkeypatch, suffix):
    monkeypatch.setattr(source, "BATCH_ROWS", 16)
    rng = np.random.default_rng(0)
    x = (100 + 5 * rng.normal(size=(64, 1)) + rng.normal(size=(64, 3))).round(1)
    pd.DataFrame(x, columns=list("abc")).to_csv("clean.csv", index=False)
    later = pd.DataFrame(x, columns=list("ABC"), copy=True)
    later.loc[[3, 20], "A"] = later.loc[[21, 50], "C"] = -999
    later.to_csv("in.csv", index=False), later.to_parquet("in.parquet")
    shell("fit", "clean.csv", "-o", "model")
    command = "fill", f"in.{suffix}", "-o", "out.csv", "--model=model"
    said = shell(*command).err
    assert said.count("far outside") == 1 and "in columns 'A' and 'C'" in said
    assert "name them in --na" in said and "missing_values" not in said
    assert "far outside" not in shell(*command, "--na", "-999").err
    np.testing.assert_allclose(pd.read_csv("out.csv"), x, atol=4)
