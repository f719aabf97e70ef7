"""Run work over the incomplete rows of a table, in chunks that fit the memory limit."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from .._extras import require
from .._options import MIN_MEMORY, Options
from . import transfer

CPU_MEMORY = 2**28
CPU_CHUNK = 2**25  # for each thread; beyond it, malloc gives pages back and faults them in again
CUDA_MEMORY = 2**33  # at most; a larger chunk would keep a card no busier

Work = Callable[..., Sequence[Tensor]]


def memory_limit(options: Options, device: torch.device) -> int:
    """Bytes of working memory for one call. On CUDA the default is half of what is free."""
    if options.memory_limit is not None:
        return options.memory_limit
    if device.type != "cuda":
        return CPU_MEMORY
    free, _ = torch.cuda.mem_get_info(device)
    if free < 2 * CUDA_MEMORY:  # what torch has cached is free to us, but slow to count
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(MIN_MEMORY, min(free // 2, CUDA_MEMORY))


def _warm_heap(memory: int) -> int:
    """The bytes worth using for a chunk on the CPU.

    Until glibc has seen one large block freed, it gives each chunk's pages back to the system and
    faults them in again for the next, which takes a sixth of the time. The block is never touched.
    """
    torch.empty(min(memory, CPU_CHUNK - 2**13), dtype=torch.uint8, device="cpu")
    return CPU_CHUNK * torch.get_num_threads()


def run_chunks(
    work: Work,
    tables: Sequence[Tensor],
    gaps: Tensor,
    row_bytes: Callable[[int], int],
    options: Options,
    device: torch.device,
) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Yield (rows, work(*tables[rows], n_gaps, memory)) for the rows where `gaps` is positive.

    `work` runs on `device` and may use `memory` bytes besides `row_bytes(n_gaps)` for each row.
    It is tried again with half of each if it runs out, so it must be safe to repeat. Its
    results come back on the tables' device. Rows go in order of their gaps, most first, so that a
    chunk needs little padding. The counts are read once, before the loop.
    """
    counts, order = gaps.sort(descending=True, stable=True)
    counts = counts.cpu()
    total, memory = int((counts > 0).sum()), memory_limit(options, device) // 2
    useful = _warm_heap(memory) if device.type == "cpu" else memory
    carrier = transfer.between(tables, device)
    started: deque[tuple[Tensor, transfer.Arrival]] = deque()
    bar = None
    if options.progress:
        bar = require("tqdm", "progress").tqdm(total=total, unit=" rows", delay=1, leave=False)
    with nullcontext() if bar is None else bar:
        start, most = 0, total
        while start < total:
            n_gaps = int(counts[start])
            size = max(1, min(total - start, most, min(memory, useful) // row_bytes(n_gaps)))
            rows = order[start : start + size]
            try:
                arrival = carrier.fetch(work(*carrier.send(tables, rows), n_gaps, memory))
            except torch.OutOfMemoryError:
                if size == 1 and memory < MIN_MEMORY:
                    raise
                most, memory = size // 2, max(memory, MIN_MEMORY) // 2
                continue
            started.append((rows, arrival))
            start += size
            while len(started) > (carrier.ahead if start < total else 0):
                rows, arrival = started.popleft()
                yield rows, arrival()
                if bar is not None:
                    bar.update(len(rows))


def collect(wholes: Sequence[Tensor], chunks: Iterator[tuple[Tensor, Sequence[Tensor]]]) -> None:
    """Write each chunk's results into its rows of the `wholes`."""
    for rows, parts in chunks:
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part
