"""The suite starts on a machine with a GPU, where little is installed and time is short."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CUDA_SELECTION, OPTIONAL

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.without_numba

# An editable installation is found through `sys.meta_path`, so that is left with Python's own.
WITHOUT_PACKAGES = f"""
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in {OPTIONAL} else super().find_spec(name, *rest)

sys.meta_path[:] = BuiltinImporter, FrozenImporter, Finder
import pytest
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


def test_the_suite_is_collected_without_optional_packages_or_installation():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-P", "-c", WITHOUT_PACKAGES]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    assert "test_excel.py needs" in done.stdout
    assert int(re.search(r"(\d+) tests collected", done.stdout)[1]) > 100


def test_child_processes_find_the_checkout(tmp_path):
    program = "import importlib.util as util; print(util.find_spec('torchimpute').origin)"
    command = [sys.executable, "-S", "-c", program]  # without the installed packages
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert Path(found.strip()) == ROOT / "torchimpute" / "__init__.py"


def test_the_cuda_selection_is_an_error_without_a_card():
    command = [sys.executable, "-m", "pytest", "--cuda"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "needs a CUDA device" in done.stderr


WITH_A_CARD = """
import pytest, torch
torch.cuda.is_available = lambda: True
pytest.main(["--cuda", "--collect-only", "-q", "-p", "no:cacheprovider"])
"""


def test_the_cuda_selection_holds_only_its_tests_on_cuda():
    command = [sys.executable, "-c", WITH_A_CARD]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    tests = [line for line in done.stdout.splitlines() if "::" in line]
    assert len(tests) > 10, done.stdout + done.stderr
    assert all(test.startswith(CUDA_SELECTION) and "[cuda" in test for test in tests)
