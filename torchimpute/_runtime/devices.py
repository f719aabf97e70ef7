"""Which device to work on."""

import importlib.util
import math
import os
import shutil
from collections.abc import Iterable

import torch
from torch._subclasses import FakeTensor

OLDEST_GPU = (8, 0)  # for the Triton kernels: the first with float64 products

# The float64 units of a multiprocessor, by compute capability. Other GPUs, which are those made
# for graphics or for inference, have 2 or 4.
FLOAT64_UNITS = {(6, 0): 32, (7, 0): 32, (8, 0): 32, (9, 0): 64, (10, 0): 64}
GFLOPS_PER_UNIT = 3  # a multiplication and an addition, at about 1.5 GHz

# A job is expected to take (start-up) + cells × GFLOP_PER_CELL / speed. A speed is the float64
# GFLOP/s that a GPU would need under plain torch to be as fast. All of these are rough estimates.
GFLOP_PER_CELL = 0.001
GPU_START_SECONDS = 5  # to start CUDA and load the kernels
TRITON_GAIN = 16
NUMBA_THREAD, TORCH_THREAD = 300, 20  # the speed of one CPU thread


def available(device: str | torch.device | None) -> torch.device | None:
    """The device that the options ask for, if this machine has it."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"device={str(device)!r} is not available: torch {torch.__version__} finds "
            f'{torch.cuda.device_count()} CUDA devices here; use device="cpu" or leave it out'
        )
    return device


def fastest(backend: str, cells: int, gpus: Iterable[int]) -> torch.device:
    """The CPU or one of these GPUs: the one that should finish a table of `cells` soonest."""
    cpu, work = torch.device("cpu"), cells * GFLOP_PER_CELL
    seconds = {cpu: math.inf if backend == "triton" else work / _cpu_speed(backend)}
    if backend != "numba" and seconds[cpu] > GPU_START_SECONDS:  # asking a GPU starts CUDA
        for gpu in (torch.device("cuda", index) for index in gpus):
            if backend != "triton" or suits_triton(gpu):
                seconds[gpu] = GPU_START_SECONDS + work / _gpu_speed(backend, gpu)
    return min(seconds, key=seconds.__getitem__)


def suits_triton(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= OLDEST_GPU


def _cpu_speed(backend: str) -> float:
    kernels = backend == "auto" and importlib.util.find_spec("numba") is not None
    return torch.get_num_threads() * (NUMBA_THREAD if kernels else TORCH_THREAD)


def _gpu_speed(backend: str, gpu: torch.device) -> float:
    properties = torch.cuda.get_device_properties(gpu)
    if torch.version.hip is None:
        units = FLOAT64_UNITS.get((properties.major, properties.minor), 2)
    else:  # AMD's compute GPUs are the gfx9 family
        units = 32 if properties.major == 9 else 2
    rate = properties.multi_processor_count * units * GFLOPS_PER_UNIT
    kernels = backend != "torch" and suits_triton(gpu) and _triton_can_compile()
    return rate * (TRITON_GAIN if kernels else 1)


def _triton_can_compile() -> bool:
    """Triton builds its launchers with the C compiler that it finds in this way."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return compiler is not None and importlib.util.find_spec("triton") is not None


def is_at_hand(x: torch.Tensor) -> bool:
    """Whether x's values can be read without a wait: it is on the host, and no stand-in."""
    return x.is_cpu and not isinstance(x, FakeTensor)
