"""Options, models, streams and failures."""

import dataclasses
import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generators import numbers
from shell import snapshot

import torchimpute
from torchimpute import Imputer
from torchimpute._model.fitted import Fitted
from torchimpute._options import Options
from torchimpute.cli import source
from torchimpute.cli.arguments import parse
from torchimpute.cli.filling import BatchFiller

X = numbers(80)
X[:, 3] = (X[:, 3] / 5).round() / 2  # in a file, whole numbers would get whole fills
EFFECTS = {
    "method": ("--method=rlls", {"method": "rlls"}),
    "n_neighbors": ("--n-neighbors=7", {"n_neighbors": 7}),
    "keep_rows": ("--no-keep-rows", {"keep_rows": False}),
    "alpha": ("--alpha=50,500", {"alpha": [50, 500]}),
    "weights": ("--weights=uniform", {"weights": "uniform"}),
    "standardize": ("--no-standardize", {"standardize": False}),
    "bounds": ("--bounds=none,45", {"bounds": (None, 45)}),
    "categorical": ("--categorical=-1", {"categorical": [3]}),
    "add_indicator": ("--add-indicator", {"add_indicator": True}),
    "max_reference": ("--max-reference=40", {"max_reference": 40}),
}


def test_every_option_is_covered_below():
    runtime = {"backend", "device", "memory_limit", "progress"}
    elsewhere = {"time", "group", "max_gap", "causal", "censored", "missing_values"}
    elsewhere |= {"ordinal", "snap", "skips"}
    assert {*EFFECTS, *runtime, *elsewhere} == {field.name for field in dataclasses.fields(Options)}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_option_acts_as_in_the_library_and_is_saved(shell, name):
    flag, options = EFFECTS[name]
    base = {"method": "knn"} if name == "weights" else {}
    flags = [flag, *(f"--{key}={value}" for key, value in base.items())]
    wanted = Imputer(**base, **options).fit([X])(X)
    other = {"keep_rows": True} if name == "keep_rows" else base
    assert not np.array_equal(wanted.round(3), torchimpute.impute(X, **other).round(3))
    np.save("in.npy", X)
    summary = shell("fill", "in.npy", "-o", "out.npy", *flags).err
    np.testing.assert_allclose(np.load("out.npy"), wanted, rtol=1e-6)
    assert ("a sample of 40 of 80 rows" in summary) == (name == "max_reference")
    shell("fit", "in.npy", "-o", "model", *flags)
    np.testing.assert_allclose(Imputer.load("model")(X), wanted, rtol=1e-6)


@pytest.mark.parametrize("model", [[], ["--model=model"]])
def test_the_machine_s_options_reach_the_imputer(shell, monkeypatch, model):
    np.save("in.npy", X)
    Imputer().fit(X).save("model")
    seen, explain = [], Fitted.explain
    monkeypatch.setattr(Fitted, "explain", lambda *a: seen.append(a[0].options) or explain(*a))
    flags = ["--backend=torch", "--device=cpu", "--memory-limit=2M", "--progress"]
    assert "filling" in shell("fill", "in.npy", "-o", "out.npy", *flags, *model).err
    assert seen == [Options(backend="torch", device="cpu", memory_limit=2**21, progress=True)]
    assert "filling" not in shell("fill", "in.npy", "-o", "out.npy", *model).err


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--max-reference 100K", 100_000),
        ("--max-reference 1.1M", 1_100_000),
        ("--memory-limit 2G", 2**31),
        ("--bounds 0,inf", (0, np.inf)),
        ("--bounds -inf,5", (-np.inf, 5)),
    ],
)
def test_counts_sizes_and_infinities(flag, value):
    options = Options(**parse(["evaluate", "x", *flag.split()]).options)
    assert getattr(options, flag.split()[0][2:].replace("-", "_")) == value


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert parse(["evaluate", "x"]).progress
    assert not parse(["evaluate", "x", "--no-progress"]).progress


def frame(seed):
    x = numbers(60, seed=seed)
    kind = pd.Series(np.where(x[:, 2] > 50, "big", "small")).mask(np.isnan(x[:, 2]))
    flag = pd.Series(x[:, 3] > 50, dtype="boolean").mask(np.isnan(x[:, 3]))
    return pd.DataFrame({"id": range(60), "a": x[:, 0], "b": x[:, 1], "kind": kind, "flag": flag})


@pytest.mark.filterwarnings("ignore:Passed through")
def test_models_pass_between_the_shell_and_python(shell):
    train, new = frame(0), frame(1)[["flag", "b", "kind", "a"]].assign(extra=1.0)
    train.to_csv("train.csv", index=False)
    new.to_parquet("new.parquet")
    Path("new.csv").write_text(new.to_csv(index=False).replace("True", "TRUE"))
    imputer = Imputer().fit(train)
    imputer.save("python.pt")
    wanted = imputer(new)
    assert "Categories: columns 'kind' and 'flag'" in shell("fit", "train.csv", "-o", "cli.pt").err
    pd.testing.assert_frame_equal(Imputer.load("cli.pt")(new), wanted)
    for teacher in ("--model=python.pt", "--model=cli.pt", "--reference=train.csv"):
        assert "'extra' (not in the" in shell("fill", "new.csv", "-o", "out.csv", teacher).err
        pd.testing.assert_frame_equal(pd.read_csv("out.csv", dtype={"flag": "boolean"}), wanted)
        assert "True" not in Path("out.csv").read_text()
        shell("fill", "new.parquet", "-o", "out.parquet", teacher)
        pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), wanted)


def test_a_small_file_takes_its_precision_and_roles_from_the_model(shell):
    Path("train.csv").write_text("k,a,b\n" + "x,1,0.125\n7,2,0.5\ny,3,0.75\n" * 4)
    shell("fit", "train.csv", "-o", "model", "--categorical", "k", "--method", "knn")
    out, _ = shell.fill("k,a,b\n,1,\nunseen,1,\n7,,1\n", "--model", "model")
    assert out.startswith("k,a,b\nx,1,0.125\nunseen,1,0.125\n7,2,1")
    assert shell.fill("k,a,b\n", "--model", "model")[0] == "k,a,b\n"
    assert "line 2 has 'one'" in shell.refuses_text("k,a,b\nx,one,\n", "--model", "model")
    assert "lacks column 'b'" in shell.refuses_text("k,a,c\nx,1,\n", "--model", "model")
    assert "--alpha was fixed" in shell.refuses_text("k,a,b\n", "--model=model", "--alpha=1")


def test_without_names_columns_are_matched_by_position(shell):
    Imputer(method="knn").fit(np.array([[1, 0.5], [2, 9.5]] * 5)).save("array.pt")
    assert shell.fill("p,q\n2,\n", "--model", "array.pt")[0] == "p,q\n2,9.5\n"
    assert "has 3 columns and the model has 2" in shell.refuses_text("o,p,q\n", "--model=array.pt")
    assert shell.fill("o,p,q\n,2,\n", "--model=array.pt", "--exclude=o")[0] == "o,p,q\n,2,9.5\n"
    Path("named.csv").write_text("p,q\n" + "1,0.5\n2,9.5\n" * 5)
    assert shell.fill("2,\n", "--reference=named.csv", "--method=knn")[0] == "2,9.5\n"


@pytest.mark.parametrize("flag", ["--na=-999", "--na=b=-999.0", "--missing-values=b=-999"])
def test_a_model_remembers_its_markers(shell, flag):
    Path("train.csv").write_text("a,b,kind\n" + "1,2,x\n8,9,y\n" * 5 + "1,-999,gone\n")
    shell("fit", "train.csv", "-o", "model", flag, "--na=gone", "--method=knn")
    out, said = shell.fill("kind,b,a\ngone,-999,8\n", "--model=model")
    assert out == "kind,b,a\ny,9,8\n" and "Filled 2 cells" in said
    new, wanted = pd.read_csv("in.csv", dtype={"b": float}), [["y", 9, 8]]
    new.to_parquet("in.parquet")
    shell("fill", "in.parquet", "-o", "out.parquet", "--model=model")
    assert pd.read_parquet("out.parquet").to_numpy().tolist() == wanted
    assert Imputer.load("model")(new).to_numpy().tolist() == wanted
    more = "--model=model", "--missing-values=a=77"
    assert shell.fill("a,b,kind\n77,9,y\n", *more)[0] == "a,b,kind\n8,9,y\n"


@pytest.mark.parametrize(
    ("later", "fill"),
    [
        ("a,b\n8.000,\n", "9000"),  # which by itself would be 8
        ("a;b\n7.999,5;\n", "9000"),
        ("a,b\n7999.5,\n", "9000"),  # the file shows that its point is a decimal one
    ],
)
def test_a_model_remembers_how_numbers_were_written(shell, later, fill):
    Path("train.csv").write_text("a;b\n" + "1.000;2.000\n8.000;9.000\n" * 6)
    shell("fit", "train.csv", "-o", "model", "--thousands=.", "--method=knn")
    assert shell.fill(later, "--model=model")[0] == f"{later[:-1]}{fill}\n"


def test_a_model_remembers_that_default_markers_are_values(shell):
    Path("train.csv").write_text("k,b\n" + "x,1\ny,9\n" * 6)
    shell("fit", "train.csv", "-o", "model", "--no-default-na", "--method=knn")
    assert shell.fill("k,b\n?,1\n", "--model=model")[0] == "k,b\n?,1\n"
    Imputer.load("model").save("again")
    assert shell.fill("k,b\n?,1\n,9\n", "--model=again")[0] == "k,b\n?,1\ny,9\n"


def test_names_match_in_another_case_where_only_one_can_be_meant(shell):
    Path("train.csv").write_text("Day,Low,x,X\n" + "".join(f"{i},1,2,3\n" for i in range(9)))
    shell("fit", "train.csv", "-o", "model", "--time=Day", "--method=knn")
    for origin in (["--model=model"], ["--reference=train.csv", "--exclude=0"]):
        assert shell.fill("DAY,X,LOW,x\n9,,,\n", *origin)[0] == "DAY,X,LOW,x\n9,3,1,2\n"
    assert "lacks column 'Low'" in shell.refuses_text("Day,low,LOW,x,X\n", "--model=model")
    assert "lacks column 'x'" in shell.refuses_text("Day,Low,X\n", "--model=model")


def test_a_checkout_runs_without_being_installed(shell, monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    assert shell("--version").out.strip() == torchimpute.__version__
    Path("in").mkdir()
    pd.DataFrame(X, columns=list("abcd")).to_parquet("in/0.parquet")
    shell("fill", "in", "-o", "out", "--method=knn")


def test_markers_apply_to_the_input_and_to_its_reference(shell):
    Path("train.csv").write_text("a,b\n" + "1,2\n" * 5 + "1,99\n")
    flags = "--reference=train.csv", "--missing-values=b=99", "--missing-values=c=0"
    assert shell.fill("a,b,c\n1,99,0\n", *flags)[0] == "a,b,c\n1,2,0\n"


def test_choosing_columns(shell):
    known = '"a,1",b,c\n' + "1,1,1\n9,9,9\n" * 5
    for flags, last in {
        ("--only", "b"): "9,9,",
        ("--only", "B"): "9,9,",
        ("--columns", "b,2"): "9,5,5",
        ("--exclude", '"a,1"', "--exclude", "c"): "9,5,",
        ("--exclude", "0", "--bounds", "[0,6,7],9"): "9,6,7",
    }.items():
        assert shell.fill(known + "9,,\n", "--method=knn", *flags)[0] == f"{known}{last}\n"


def test_bounds_for_each_column_beside_a_time_and_an_identifier(shell):
    known = "t,id,a,b\n" + "".join(f"{i},{i},{i % 3},{i % 5}\n" for i in range(30))
    filled, _ = shell.fill(known + "30,30,,\n", "--time=t", "--bounds=[0,0,7,8],[0,0,7,8]")
    assert filled == known + "30,30,7,8\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fill absent.csv -o out.csv", "absent.csv: No such file"),
        ("fill in.csv", "-o/--output"),
        ("fill in.csv -o no/out.csv", "folder does not exist"),
        ("fill in.csv -o .", "overlaps the input"),
        ("fill in.csv -o new/", "is a folder"),
        ("fill in.csv -o out.json", "cannot write"),
        ("fill in.csv -o out.xls.gz", "cannot write"),
        ("fill in.csv -o out.sas7bdat", "cannot write"),
        ("fill in.csv -o out.csv --na z=99", "--na names 'z'"),
        ("fill in.csv -o out.csv --seed 1", "--draws"),
        ("fill in.csv -o out.csv --draws 0", "at least 1"),
        ("fill in.csv -o out.csv --draws 2 --std", "not allowed with"),
        ("fill in.csv -o out.csv --columns z", "--columns names 'z'"),
        ("fill in.csv -o out.csv --n-neighbors 0", "n_neighbors=0"),
        ("fill in.csv -o out.csv --bounds 3,1", "bounds=(3, 1)"),
        ("fill in.csv -o out.csv --encoding klingon", "klingon"),
        ("fill in.csv -o out.csv --model in.csv", "not a saved imputer"),
        ("fill in.csv -o out.csv --model m --reference r", "not allowed with"),
        ("fill in.csv -o out.csv --std", "'a_std' already"),
        ("fit in.csv -o in.csv", "would destroy"),
        ("fit in.csv -o -", "name one"),
        ("evaluate in.csv --hide 10", "hide=10.0"),
        ("evaluate in.csv --plot in.csv", ".png"),
    ],
)
def test_mistakes_get_one_line(shell, arguments, words):
    Path("in.csv").write_text("a,a_std\n1,2\n3,\n")
    assert words in shell.refuses(*arguments.split())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_device_that_is_absent(shell):
    assert "not available" in shell.refuses_text("a,b\n1,2\n3,\n", "--device", "cuda")


@pytest.mark.parametrize(("module", "extra"), [("pyarrow", "cli"), ("matplotlib", "plot")])
def test_a_missing_extra_is_named(shell, monkeypatch, module, extra):
    Path("in.csv").write_text("a,b\n1,2\n3,\n")
    monkeypatch.setitem(sys.modules, module, None)
    assert f'"{extra}" extra' in shell.refuses("evaluate", "in.csv", "--plot", "out.png")


@pytest.mark.parametrize("output", ["in.csv", "earlier.csv", "new.csv.gz"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_halfway_leaves_no_trace(shell, monkeypatch, output, number):
    Path("in.csv").write_text("a,b\n" + "1,2\n3,\n" * 20)
    Path("earlier.csv").write_text("precious")
    before, fill = snapshot(), BatchFiller.fill

    def interrupted(self, *batch):
        if self.tally.rows:
            (draft,) = Path().glob(".*.tmp")
            assert not draft.stat().st_mode & 0o077
            signal.raise_signal(number)
        return fill(self, *batch)

    monkeypatch.setattr(source, "BATCH_ROWS", 8)
    monkeypatch.setattr(BatchFiller, "fill", interrupted)
    previous = signal.signal(number, signal.default_int_handler)
    try:
        assert shell.run("fill", "in.csv", "-o", output).status == 128 + number
    finally:
        signal.signal(number, previous)
    assert snapshot() == before


def test_standard_streams_in_an_ascii_locale():
    text = "é;b\r\n1,5;ø\r\n1,5;ø\r\n;ø\r\n"
    done = subprocess.run(
        [sys.executable, "-m", "torchimpute", "fill", "-", "-o", "-"],
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        check=True,
    )
    assert done.stdout.decode() == text.replace("\n;", "\n1,5;")
    assert done.stderr.startswith(b"Filled 1 cell in 3 rows.")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "torchimpute", "fill", "-", "-o", "-"],
        input=b"a,b\n1,2\n1,\n",
        stdout=writer,
        stderr=subprocess.PIPE,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
