"""The choice of the fastest device, on mocked GPUs."""

import importlib.util
import shutil
from types import SimpleNamespace

import pytest
import torch

from torchimpute._runtime.devices import fastest

# Compute capability and multiprocessors.
GPUS = {
    "T4": (7, 5, 40),
    "V100": (7, 0, 80),
    "A100": (8, 0, 108),
    "L4": (8, 9, 58),
    "4090": (8, 9, 128),
    "H100": (9, 0, 132),
    "MI250": (9, 0, 104),
}


@pytest.fixture
def choose(monkeypatch):
    """The name of the device that is chosen, on a machine with these GPUs."""

    def on(*names, threads=8, lacking=(), backend="auto", cells=10**12):
        def properties(device):
            major, minor, count = GPUS[names[device.index]]
            return SimpleNamespace(major=major, minor=minor, multi_processor_count=count)

        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_properties", properties)
            patch.setattr(torch.cuda, "get_device_capability", lambda d: GPUS[names[d.index]][:2])
            patch.setattr(torch.version, "hip", "7.0" if "MI250" in names else None)
            patch.setattr(torch, "get_num_threads", lambda: threads)
            patch.setattr(importlib.util, "find_spec", lambda n: None if n in lacking else n)
            patch.setattr(shutil, "which", lambda name: None if "compiler" in lacking else name)
            patch.delenv("CC", raising=False)
            device = fastest(backend, cells, range(len(names)))
        return "cpu" if device.type == "cpu" else names[device.index]

    return on


@pytest.mark.parametrize("backend", ["auto", "torch", "numba", "triton"])
def test_without_a_gpu(choose, backend):
    assert choose(backend=backend) == "cpu"


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_a_t4_loses_to_the_cpu_kernels(choose, threads):
    assert choose("T4", threads=threads) == "cpu"


def test_a_t4_beats_plain_torch_on_a_few_cores(choose):
    assert choose("T4", lacking=["numba"]) == choose("T4", backend="torch") == "T4"


@pytest.mark.parametrize("gpu", ["V100", "A100", "H100", "MI250"])
def test_fast_float64_wins_even_without_triton(choose, gpu):
    assert choose(gpu, lacking=["triton"]) == gpu


@pytest.mark.parametrize("gpu", ["L4", "4090"])
def test_slow_float64_wins_only_with_triton(choose, gpu):
    assert choose(gpu) == gpu
    assert choose(gpu, lacking=["triton"]) == choose(gpu, lacking=["compiler"]) == "cpu"


def test_the_best_of_several_GPUs(choose):
    assert choose("T4", "H100", "4090") == "H100"
    assert choose("A100", "V100") == "A100"


def test_a_named_back_end_gets_a_device_that_runs_it(choose):
    assert choose("H100", backend="numba") == "cpu"
    assert choose("V100", "L4", backend="triton", threads=256) == "L4"


def test_a_small_table_does_not_wait_for_a_gpu_to_start(choose):
    assert choose("H100", cells=100_000) == choose("H100", cells=10**6, threads=2) == "cpu"
    assert (
        choose("H100", cells=32 * 10**6) == choose("H100", cells=10**6, backend="triton") == "H100"
    )
    assert (
        choose("H100", cells=10**7, threads=2) == "H100" != choose("H100", cells=10**7, threads=64)
    )
    assert choose("a GPU that must not be asked about", cells=1000) == "cpu"
