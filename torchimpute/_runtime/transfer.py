"""Carry a chunk of rows to the device that works on it, and its results back."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Arrival = Callable[[], Sequence[Tensor]]  # the results, once they are back


class Direct:
    """Ordinary copies, which autograd follows; none at all if the rows are there already."""

    ahead = 0  # chunks to start before waiting for one

    def __init__(self, home: torch.device, device: torch.device) -> None:
        self.home, self.device = home, device

    def send(self, tables: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        return [table[rows].to(self.device) for table in tables]

    def fetch(self, results: Sequence[Tensor]) -> Arrival:
        arrived = [result.to(self.home) for result in results]
        return lambda: arrived


class Overlapped:
    """Host rows through a CUDA device, in pinned memory, with a stream for each direction.

    While the device works on one chunk, the one before it comes down and the next goes up.
    `record_stream` keeps the allocator from reusing memory that another stream has yet to read.
    """

    ahead = 1

    def __init__(self, device: torch.device) -> None:
        self.device, self.compute = device, torch.cuda.current_stream(device)
        self.up, self.down = _side_streams(device)

    def send(self, tables: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        pinned = [table.index_select(0, rows).pin_memory() for table in tables]
        with torch.cuda.stream(self.up):
            parts = [part.to(self.device, non_blocking=True) for part in pinned]
        self.compute.wait_stream(self.up)
        for part in parts:
            part.record_stream(self.compute)
        return parts

    def fetch(self, results: Sequence[Tensor]) -> Arrival:
        self.down.wait_stream(self.compute)
        with torch.cuda.stream(self.down):
            pinned = [result.to("cpu", non_blocking=True) for result in results]
        for result in results:
            result.record_stream(self.down)
        copied = self.down.record_event()

        def arrival() -> list[Tensor]:
            copied.synchronize()
            return pinned

        return arrival


def between(tables: Sequence[Tensor], device: torch.device) -> Direct | Overlapped:
    """How to carry the rows of `tables`, which share a device."""
    traced = torch.is_grad_enabled() and any(table.requires_grad for table in tables)
    if tables[0].is_cpu and device.type == "cuda" and not traced:
        return Overlapped(device)
    return Direct(tables[0].device, device)


@functools.cache
def _side_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Kept, because the allocator has a pool for each stream."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)
