"""Which device to work on."""

import torch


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
