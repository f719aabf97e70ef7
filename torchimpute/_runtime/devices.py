"""Which device to work on."""

import importlib.util
import os
import shutil

import torch

from .._options import Options

OLDEST_CARD = (8, 0)  # for the Triton kernels: the first with float64 products

# The float64 lanes of a multiprocessor, by compute capability. Other cards, which are those made
# for graphics or for inference, have 2 or 4.
FLOAT64_LANES = {(6, 0): 32, (7, 0): 32, (8, 0): 32, (9, 0): 64, (10, 0): 64}
GFLOPS_A_LANE = 3  # a multiplication and an addition, at about 1.5 GHz

# Speeds are in the float64 GFLOP/s at which a card would match them under plain torch. These are
# estimates for a large table, from counts of operations, and not measurements.
TRITON_GAIN = 16
NUMBA_THREAD, TORCH_THREAD = 300, 20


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


def fastest(options: Options) -> torch.device:
    """The device on which the options' back end should fill a large table soonest."""
    cpu = torch.device("cpu")
    if options.backend == "numba" or not torch.cuda.is_available():
        return cpu
    speeds = {} if options.backend == "triton" else {cpu: _cpu_speed(options)}
    for index in range(torch.cuda.device_count()):
        card = torch.device("cuda", index)
        speeds[card] = _card_speed(options, card)
    return max(speeds, key=speeds.__getitem__)


def suits_triton(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= OLDEST_CARD


def _cpu_speed(options: Options) -> float:
    kernels = options.backend == "auto" and importlib.util.find_spec("numba") is not None
    return torch.get_num_threads() * (NUMBA_THREAD if kernels else TORCH_THREAD)


def _card_speed(options: Options, card: torch.device) -> float:
    properties = torch.cuda.get_device_properties(card)
    if torch.version.hip is None:
        lanes = FLOAT64_LANES.get((properties.major, properties.minor), 2)
    else:  # AMD's compute cards are the gfx9 family
        lanes = 32 if properties.major == 9 else 2
    rate = properties.multi_processor_count * lanes * GFLOPS_A_LANE
    if options.backend == "triton":
        return rate * suits_triton(card)
    kernels = options.backend == "auto" and suits_triton(card) and _triton_can_compile()
    return rate * (TRITON_GAIN if kernels else 1)


def _triton_can_compile() -> bool:
    """Triton builds its launchers with the C compiler that it finds in this way."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return compiler is not None and importlib.util.find_spec("triton") is not None
