"""The suite starts in a checkout that is not installed, and without the optional packages."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import OPTIONAL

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
