"""The devices and back ends that the suite runs on."""

import gc
import os
from importlib.util import find_spec

import pytest
import torch
from shell import shell  # noqa: F401

from torchimpute._estimators.columns.estimator import ColumnNeighbors
from torchimpute._kernels import cpu

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
CUDA_SELECTION = "tests/test_every_feature.py"

# The packages of the extras, by the names under which they are imported.
OPTIONAL = {
    "faiss", "matplotlib", "narwhals", "numba", "onnxruntime", "onnxscript", "openpyxl", "pandas",
    "polars", "pyarrow", "pyreadstat", "sklearn", "statsmodels", "tqdm", "triton",
}  # fmt: skip


class ModuleWithOptionalImports(pytest.Module):
    """A test file that imports an optional package is skipped where that is not installed."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error
            while cause.__cause__:  # the package raises its own error, which names the extra
                cause = cause.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
                pytest.skip(f"{self.path.name} needs {cause.name}")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleWithOptionalImports.from_parent(parent, path=module_path)


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help=f"run {CUDA_SELECTION} on a CUDA device")
    parser.addoption("--engines", action="store_true", help="also start Dask, Spark and Ray")


def pytest_configure(config):
    if config.getoption("cuda"):
        if not torch.cuda.is_available():  # or every test would skip, and the run would pass
            raise pytest.UsageError(
                f"--cuda needs a CUDA device; torch {torch.__version__} has none"
            )
        config.args = [str(config.rootpath / CUDA_SELECTION)]
    gc.set_threshold(50_000)  # tracing and compiling make millions of objects that stay alive
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child process parses the package anew
    paths = str(config.rootpath), os.environ.get("PYTHONPATH")  # the checkout need not be installed
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if config.getoption("numprocesses", None):  # the workers have a core each
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(config, items):
    if config.getoption("cuda"):
        items[:] = filter(on_cuda, items)
    # One worker starts on the tests that need no Numba, while the other compiles its kernels.
    items.sort(key=lambda item: not item.get_closest_marker("without_numba"))


def on_cuda(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "cuda" in (parameters.get("device"), *parameters.get("route", ()))


def pytest_runtest_setup(item):
    """Compile ahead, so that backend="auto" on the CPU means the same throughout the run."""
    if find_spec("numba") and not (item.get_closest_marker("without_numba") or on_cuda(item)):
        cpu.compile_kernels()


@pytest.fixture(autouse=True)
def seeded():
    """Draws without a generator use torch's global one, and a test must repeat in any order."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(
    params=[
        ("torch", "cpu"),
        ("numba", "cpu"),
        pytest.param(("torch", "cuda"), marks=needs_cuda),
        pytest.param(("triton", "cuda"), marks=needs_cuda),
    ],
    ids="-".join,
)
def route(request):
    """The options that pick one back end on one device: `impute(x, **route)`."""
    return dict(zip(("backend", "device"), request.param, strict=True))


@pytest.fixture
def without_column_neighbors(monkeypatch):
    """The default method as `oracle.default` has it. The wide estimator has oracles of its own."""
    monkeypatch.setattr(ColumnNeighbors, "applies", lambda training: False)
