"""Nobody waits for the CPU kernels, and nobody runs stale ones."""

import ast
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
from generators import gappy

from torchimpute import Imputer, _kernels, impute
from torchimpute._core.linalg import ridge
from torchimpute._kernels import cpu, store
from torchimpute._options import Options


def chosen(pairs=0):
    return _kernels.choose(Options(), torch.device("cpu"), pairs, cpu.WORTH_COMPILING).name


@pytest.fixture
def new_installation(tmp_path, monkeypatch):
    """An empty store. Gives the folder that has the real kernels."""
    real = store.folder()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "_compiled", [])
    monkeypatch.setattr(cpu, "_worked", 0)
    for function in store.folder, cpu._compile_aside:
        function.cache_clear()
    yield real
    monkeypatch.undo()
    store.folder.cache_clear()


@pytest.fixture
def started(monkeypatch):
    commands = []
    monkeypatch.setattr(cpu, "_start", lambda *arguments: commands.append(arguments))
    return commands


def test_torch_works_until_another_process_has_compiled(new_installation):
    """That process finds the kernels in place, which spares this test their minute."""
    for path in new_installation.glob("*.nb?"):
        shutil.copy(path, store.folder())
    assert chosen() == "torch"
    deadline = time.monotonic() + 600
    while chosen() == "torch" and time.monotonic() < deadline:
        assert not store.has(store.FAILED)
        time.sleep(0.1)
    assert chosen() == "numba"


def test_small_jobs_start_no_process_until_they_add_up_and_then_one(new_installation, started):
    layer = Imputer().fit(x := gappy(30))
    assert layer(x).isfinite().all() and not started
    for _ in range(cpu.WORTH_COMPILING // cpu.CELLS_A_CALL):
        layer(x[:1])
    assert len(started) == 1


def test_a_long_job_waits_for_the_kernels(new_installation, started):
    assert chosen(cpu.LONG_JOB) == "numba"
    assert store.has(store.READY) and not started


def test_a_failed_compilation_warns_and_is_not_tried_again(new_installation, started):
    (store.folder() / store.FAILED).touch()
    with pytest.warns(RuntimeWarning, match="could not be compiled"):
        assert chosen(cpu.LONG_JOB) == "torch"
    assert not started


def test_nowhere_to_write_costs_only_time(new_installation, started, monkeypatch, tmp_path, shell):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert chosen() == "torch" and not started
    assert impute(gappy(), backend="numba").isfinite().all()
    assert "NUMBA_CACHE_DIR" in shell.refuses("compile")


def test_the_command_compiles_ahead(new_installation, shell):
    assert str(store.folder()) in shell("compile").err
    assert store.has(store.READY)


def test_a_store_that_is_ready_need_not_be_writable(new_installation, monkeypatch):
    (store.folder() / store.READY).touch()
    store.folder.cache_clear()
    monkeypatch.setattr(store, "_is_writable", lambda place: False)
    assert store.has(store.READY)


def test_any_change_gives_another_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SOURCES", shutil.copytree(store.SOURCES, tmp_path / "numba"))
    names = [store.fingerprint()]
    with (store.SOURCES / "lanes.py").open("a") as file:
        file.write("\n")
    names.append(store.fingerprint())
    monkeypatch.setattr(ridge, "TILT", 0.5)
    names.append(store.fingerprint())
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert len({*names, store.fingerprint()}) == 4


def test_kernels_take_constants_only_from_files_in_the_fingerprint():
    trees = [ast.parse(path.read_text("utf-8")) for path in store.SOURCES.glob("*.py")]
    imports = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    outside = [n for n in imports if n.level > 1 and any(a.name.isupper() for a in n.names)]
    assert {node.module for node in outside} == {"_core.linalg.ridge"}


ONE_KERNEL = """if True:
    from torchimpute._kernels import store
    from torchimpute._kernels.numba.launch import kernel
    def run(note):
        compiled = kernel(lambda a: a + 1)
        print(note, compiled(1), sum(compiled.stats.cache_hits.values()))
    run("new")
    run("kept")
    for path in store.folder().glob("*.nb?"):
        path.write_bytes(b"damaged")
    run("damaged")
    run("mended")
    for path in store.folder().iterdir():
        path.unlink()
    store.folder().rmdir()
    run("removed")
"""


def test_a_kernel_is_kept_and_survives_what_happens_to_its_files(tmp_path):
    (tmp_path / "program.py").write_text(ONE_KERNEL)
    done = subprocess.run(
        [sys.executable, tmp_path / "program.py"],
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    expected = ["new 2 0", "kept 2 1", "damaged 2 0", "mended 2 1", "removed 2 0"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert done.stderr.count("takes about a minute") == 1
