"""The Triton back end is chosen with care, and each kernel that fails falls back alone."""

import sys
import time
import warnings

import numpy as np
import pytest
import torch
from generators import surface, walks, with_gaps

from torchimpute import Imputer, _kernels, impute
from torchimpute._core.backend import Backend
from torchimpute._core.search import neighbors
from torchimpute._kernels import checks, cuda
from torchimpute._options import Options

pytest.importorskip("triton")
pytestmark = pytest.mark.without_numba

CPU = torch.device("cpu")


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
    """What "auto" takes on a card whose kernels are the given stand-ins, and otherwise sound."""

    def among(backend="auto", **stand_ins):
        monkeypatch.setattr(cuda, "_kernels", lambda: Backend("triton", cuda.PLAIN | stand_ins))
        return cuda.backend(Options(backend=backend), CPU)

    monkeypatch.setattr(cuda, "suits_triton", lambda device: True)
    cuda._guarded.cache_clear()
    with warnings.catch_warnings(action="error"):
        yield among
    cuda._guarded.cache_clear()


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


def biased(name):
    def stage(*arguments):
        found = cuda.PLAIN[name](*arguments)
        return found + 1e-4 if name == "slopes" else (found[0] + 1e-4, *found[1:])

    return stage


def test_every_kernel_has_a_torch_function_to_fall_back_on():
    assert cuda._kernels().kernels.keys() == cuda.PLAIN.keys()


@pytest.mark.parametrize(
    "fault",
    [
        {"search": rounded_search},
        {"local_ridge": biased_estimate},
        *({name: biased(name)} for name in ("mixture", "solve", "slopes")),
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_a_kernel_that_disagrees_with_torch_never_reaches_a_result(choose, monkeypatch, fault):
    x = walks(200, 5).double()
    expected, chosen = impute(x, backend="torch"), choose(**fault)
    monkeypatch.setattr(_kernels, "choose", lambda *arguments: chosen)
    with pytest.warns(RuntimeWarning, match=f"for {next(iter(fault))} failed.*Assertion") as told:
        assert impute(x).equal(expected)
    assert len(told) == 1


def test_without_a_compiler_there_is_one_warning_for_all(choose, monkeypatch):
    chosen = choose(**dict.fromkeys(cuda.PLAIN, raising(OSError("no cc"))))
    monkeypatch.setattr(_kernels, "choose", lambda *arguments: chosen)
    with pytest.warns(RuntimeWarning, match=r"on cpu \(OSError: no cc\)") as told:
        assert impute(walks(80, 5)).isfinite().all()
    assert len(told) == 1


def test_a_triton_that_cannot_be_imported_leaves_the_work_to_torch(choose, monkeypatch):
    monkeypatch.setattr(cuda, "_kernels", raising(AttributeError("no knobs")))
    with pytest.warns(RuntimeWarning, match="could not be imported.*no knobs"):
        assert cuda.backend(Options(), CPU).name == "torch"


class Fickle:
    """Sound kernels that list their calls, until one of them is `broken`."""

    def __init__(self):
        self.broken, self.error, self.calls = None, OSError("out of registers"), []
        self.kernels = {name: self.wrap(name, plain) for name, plain in cuda.PLAIN.items()}
        self.kernels["search"] = self.wrap(
            "packing", lambda *donors: self.wrap("search", neighbors.Search(*donors))
        )

    def wrap(self, name, plain):
        def kernel(*arguments):
            self.calls.append(name)
            if name == self.broken:
                raise self.error
            return plain(*arguments)

        return kernel


@pytest.fixture
def fickle(choose, monkeypatch):
    """A `Fickle` back end, which every call then takes."""

    def install(backend="auto"):
        stand_ins = Fickle()
        chosen = choose(backend, **stand_ins.kernels)
        monkeypatch.setattr(_kernels, "choose", lambda *arguments: chosen)
        return stand_ins

    return install


def test_each_size_is_checked_once_on_the_rows_of_the_job(fickle, monkeypatch):
    kernels, widths = fickle(), []
    assert not kernels.calls  # choosing the back end runs nothing, and so compiles nothing

    def compare(name, kernel, *arguments):
        if name == "mixture":
            widths.append(arguments[1].shape[1])
        checks.compare(name, kernel, *arguments)

    monkeypatch.setattr(cuda, "compare", compare)
    for rows, columns in (80, 5), (90, 6), (150, 20), (80, 5):
        impute(walks(rows, columns))
    assert set(widths) == {5, 20} and len(widths) <= 4  # with and without the variances


@pytest.mark.parametrize("name", ["packing", *cuda.PLAIN])
def test_a_kernel_that_fails_later_falls_back_alone_with_one_warning(fickle, name):
    x = walks(80, 5)
    expected, kernels = impute(x, backend="torch"), fickle()
    impute(x)
    kernels.broken, kernels.calls = name, []
    with pytest.warns(RuntimeWarning, match="failed on cpu.*out of registers") as told:
        torch.testing.assert_close(impute(x), expected)
    assert len(told) == kernels.calls.count(name) == 1
    kernels.calls.clear()
    impute(x)
    idle = {"packing", "search"} if name in ("packing", "search") else {name}
    assert set(kernels.calls) == {"packing", *cuda.PLAIN} - idle


def test_a_kernel_that_was_asked_for_by_name_raises(fickle):
    fickle("triton").broken = "solve"
    with pytest.raises(OSError, match="out of registers"):
        impute(walks(80, 5))


def test_a_full_card_does_not_condemn_the_kernels(fickle):
    kernels = fickle()
    kernels.broken, kernels.error = "packing", torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        impute(walks(80, 5))
    kernels.broken = None
    impute(walks(80, 5))
    assert "search" in kernels.calls


def test_a_layer_packs_its_donors_once(fickle):
    x, kernels = walks(80, 5), fickle()
    layer = Imputer().fit(x)
    kernels.calls.clear()
    for batch in x.split(20):
        layer(batch.clone().requires_grad_()).sum().backward()
        layer.explain(batch)
        layer.sample(batch, 2)
    assert kernels.calls.count("packing") <= 1 < kernels.calls.count("search")


def test_auto_is_quiet_without_triton(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose().name == "torch"


def test_every_local_pass_of_the_main_job_takes_the_fused_kernels(monkeypatch):
    """32 columns with 20% missing, and some rows that lack nearly everything.

    The launchers run and the kernels do not, so torch supplies the answers.
    """
    import triton

    launched, passes = [], []
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda kernel, *_, **__: launched.append(kernel.__name__)
    )

    def watched(name):
        def stage(estimator, rows):
            launched.clear()
            cuda._kernels().kernels[name](estimator, rows._replace(backend=cuda._kernels()))
            passes.append((name, rows.neighbors.shape[1] - 1, rows.n_gaps, *launched))
            return cuda.PLAIN[name](estimator, rows)

        return stage

    chosen = Backend("triton", {name: watched(name) for name in ("local_ridge", "slopes")})
    monkeypatch.setattr(_kernels, "choose", lambda *arguments: chosen)
    x = with_gaps(surface(700, 32, 12))
    x[:8, 0], x[:8, 1:] = 1, np.nan
    impute(x)
    fused = "_normal_equations", "_solve", "_vote"
    assert {(name, *kernels) for name, _, _, *kernels in passes} == {
        ("local_ridge", *fused),
        ("slopes", *fused[:2]),
    }
    assert {k for _, k, n_gaps, *_ in passes if n_gaps >= 31} == {64}


def test_slow_compiling_is_announced_once_and_during_the_wait(monkeypatch, capsys):
    from torchimpute._kernels.triton import tiles, waiting

    class Kernel:
        __name__ = "kernel"

        def __getitem__(self, grid):
            return lambda table, seconds, **settings: time.sleep(seconds) or heard.append(told())

    def told():
        return capsys.readouterr().err.count("compiling the GPU kernels")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(waiting, "PATIENCE", 1.0)
    monkeypatch.setattr(tiles, "announced", waiting.Waiting())
    heard = []
    for width, seconds in (1, 0.3), (1, 1.1), (2, 0.95), (3, 0.1):  # the second is only slow to run
        tiles.launch(Kernel(), 1, torch.empty(1), seconds, WIDTH=width)
    assert heard == [0, 0, 1, 0]
