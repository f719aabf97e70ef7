"""benchmarks/gpu.py, in the form that needs no GPU."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_the_small_form_checks_and_compares_and_goes_on_after_a_failure():
    contenders = "triton", "torch", "baseline", "KNNImputer"  # Triton cannot run on a CPU
    done = subprocess.run(
        [sys.executable, SCRIPT, "--device", "cpu", "--small", "--only", *contenders],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    jobs = done.stdout.split("\n\n")[1:]
    assert [job.split(":")[0] for job in jobs] == ["rlls", "layer", "default"]
    for job in jobs:
        assert job.count("FAILED") == 1 and "triton     FAILED" in job
        for expected in ("agrees with float64", "search ", "x baseline at", "x KNNImputer at"):
            assert expected in job
        assert job.count("(SUBSAMPLE)") == 5
