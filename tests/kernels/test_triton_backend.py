"""The Triton back end without a GPU: it is interpreted, it compiles, and it is chosen with care."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version

from torchimpute import impute
from torchimpute._core.backend import Backend
from torchimpute._core.search import neighbors
from torchimpute._kernels import cuda
from torchimpute._options import Options

triton = pytest.importorskip("triton")

HERE, CPU = Path(__file__).parent, torch.device("cpu")
KERNELS = {"_pack_donors", "_pack_rows", "_scan", "_select"}
KERNELS |= {"_normal_equations", "_solve", "_vote", "_condition"}
LEAST_SHARED = 99 * 1024  # for one program on sm_86 and sm_89; sm_80 has 163 KiB, sm_90 227

# Width, K, gaps and method: the benchmark's job, and the largest tiles of each kernel.
JOBS = ["32,64,14,auto", "63,64,32,auto", "127,32,32,rlls"]
MORE = ["31,64,31,auto", "7,255,7,auto"]


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(
    Version(triton.__version__) < Version("3.8") and Version(np.__version__) >= Version("2.4"),
    reason="this Triton's interpreter needs NumPy below 2.4",
)
def test_the_kernels_pass_in_the_interpreter():
    file = HERE / "test_triton_kernels.py"
    summary = python("-m", "pytest", "-q", "-p", "no:cacheprovider", file, interpret=True)
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize(("capability", "jobs"), [(80, JOBS), (90, JOBS + MORE)], ids=["80", "90"])
def test_the_kernels_compile(capability, jobs):
    output = python(HERE / "compile_kernels.py", capability, *jobs, interpret=False)
    built = [json.loads(line) for line in output.splitlines()]
    assert {each["kernel"] for each in built} == KERNELS
    for each in built:
        assert each["shared"] <= LEAST_SHARED, each
        assert each["registers"] * 32 * each["warps"] <= 2**16, each
        assert each["tensor_cores"] or each["kernel"] != "_scan", each
        assert each["spilled"] == 0 or capability != 90, each


def test_asking_for_triton_on_the_cpu_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU.*is on cpu.*auto"):
        impute(torch.eye(3), backend="triton")


def test_asking_for_triton_without_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match='"triton" extra'):
        impute(torch.eye(3), backend="triton")


@pytest.fixture
def choose(monkeypatch):
    """What "auto" takes on a card whose kernels are the given stand-ins."""

    def among(**stand_ins):
        monkeypatch.setattr(cuda, "_kernels", lambda: Backend("triton", stand_ins))
        return cuda.backend(Options(), CPU).name

    monkeypatch.setattr(cuda, "_suitable", lambda device: True)
    cuda._proven.cache_clear()
    with warnings.catch_warnings(action="error"):
        yield among
    cuda._proven.cache_clear()


def raising(error):
    def stage(*arguments):
        raise error

    return stage


def rounded_search(donors, known, k):
    search = neighbors.Search(donors.half().double(), known, k)
    return lambda z, *rest: search(z.half().double(), *rest)


def biased_estimate(estimator, rows):
    found = estimator.predict(rows)
    return found._replace(estimates=found.estimates + 1e-4)


def test_auto_takes_kernels_that_agree_and_checks_them_once(choose, monkeypatch):
    assert choose() == "triton"
    monkeypatch.delattr(cuda, "compare")
    assert choose() == "triton"


@pytest.mark.parametrize(
    "fault",
    [
        {"search": rounded_search},
        {"local_ridge": biased_estimate},
        {"condition": raising(OSError())},
    ],
    ids=["search", "estimate", "compiler"],
)
def test_auto_warns_once_of_kernels_that_fail(choose, fault):
    with pytest.warns(RuntimeWarning, match="failed their check on cpu"):
        assert choose(**fault) == "torch"
    assert choose(**fault) == "torch"


def test_a_full_card_does_not_condemn_the_kernels(choose):
    assert choose(search=raising(torch.OutOfMemoryError())) == "torch"
    assert choose() == "triton"


def test_auto_is_quiet_without_triton(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose() == "torch"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_auto_takes_the_kernels_on_a_real_card():
    assert cuda.backend(Options(), torch.device("cuda", 0)).name == "triton"
