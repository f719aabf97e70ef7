"""Without a GPU, the Triton kernels compile for each card and pass in the interpreter."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.without_numba

HERE = Path(__file__).parent
KERNELS = {"_pack_donors", "_pack_rows", "_scan", "_select"}
KERNELS |= {"_normal_equations", "_solve", "_vote", "_choose", "_condition", "_average"}
LEAST_SHARED = 99 * 1024  # for one program on sm_86, sm_89 and sm_120; the others have more

# Width, K, gaps and method: the benchmark's job, and the largest tiles of each kernel.
JOBS = ["32,64,14,auto", "63,64,32,auto", "127,32,32,rlls"]
MORE = ["32,24,31,auto", "31,64,31,auto", "7,255,7,auto"]
CARDS = {"80": JOBS, "90": JOBS + MORE, "86,89,100,120": JOBS[:1]}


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


@pytest.mark.parametrize(("cards", "jobs"), CARDS.items(), ids=list(CARDS))
def test_the_kernels_compile(cards, jobs):
    output = python(HERE / "compile_kernels.py", cards, *jobs, interpret=False)
    built = [json.loads(line) for line in output.splitlines()]
    found = {(str(each["capability"]), each["kernel"]) for each in built}
    assert found == set(product(cards.split(","), KERNELS))
    for each in built:
        assert each["shared"] <= LEAST_SHARED, each
        assert each["registers"] * 32 * each["warps"] <= 2**16, each
        assert each["tensor_cores"] or each["kernel"] != "_scan", each
        assert each["spilled"] == 0 or each["capability"] != 90, each


def test_tables_of_similar_width_share_their_compiled_kernels():
    jobs = "31,64,31,auto", "19,64,17,auto"
    output = python(HERE / "compile_kernels.py", "90", *jobs, interpret=False)
    built = [json.loads(line) for line in output.splitlines()]
    assert len(built) == 2 * len(KERNELS) and len({each["hash"] for each in built}) == len(KERNELS)
