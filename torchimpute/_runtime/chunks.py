"""Run work over the incomplete rows of a table, in chunks that fit the memory limit."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._options import MIN_MEMORY, Options
from . import progress, threads, transfer

CPU_MEMORY = 2**28
CPU_CHUNK = 2**25  # for each thread; beyond it, malloc gives pages back and faults them in again
THREAD_ROWS = 1024  # the fewest that are worth a thread of their own
CUDA_MEMORY = 2**33  # at most; a larger chunk would keep a GPU no busier

Work = Callable[..., Sequence[Tensor]]


class Plan(NamedTuple):
    """The rows that have gaps, with the most gaps first, so that a chunk needs little padding."""

    rows: Tensor
    gaps: Tensor  # how many each has; on the host, which reads them once

    @staticmethod
    def of(gaps: Tensor) -> "Plan":
        counts, order = gaps.sort(descending=True, stable=True)
        counts = counts.cpu()
        total = int((counts > 0).sum())
        return Plan(order[:total], counts[:total])

    def chunk(self, start: int, row_bytes: Callable[[int], int], memory: int) -> tuple[Tensor, int]:
        """As many rows from `start` on as fit in `memory`, and the most gaps among them."""
        n_gaps = int(self.gaps[start])
        return self.rows[start : start + max(1, memory // row_bytes(n_gaps))], n_gaps

    def chunks(self, row_bytes: Callable[[int], int], memory: int) -> Iterator[tuple[Tensor, int]]:
        start = 0
        while start < len(self.rows):
            yield (chunk := self.chunk(start, row_bytes, memory))
            start += len(chunk[0])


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
    plan: Plan,
    row_bytes: Callable[[int], int],
    options: Options,
    device: torch.device,
    share: int = 1,
) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Yield (rows, work(*tables[rows], n_gaps, memory)) for the rows of the plan.

    `work` runs on `device` and may use `memory` bytes besides `row_bytes(n_gaps)` for each row.
    It is tried again with half of each if it runs out, so it must be safe to repeat. Its
    results come back on the tables' device. The work has one part in `share` of the memory limit.
    """
    total, memory = len(plan.rows), memory_limit(options, device) // (2 * share)
    useful = _warm_heap(memory) if device.type == "cpu" else memory
    carrier = transfer.between(tables, device)
    if threads.lent() > 1 and total >= 2 * THREAD_ROWS and options.memory_limit is None:
        # Each thread takes whole chunks, so that the steps between the kernels are shared too.
        size = max(THREAD_ROWS, total // (3 * threads.lent()) + 1)
        memory //= threads.lent()
        chunks = [*plan.chunks(lambda n: max(row_bytes(n), memory // size), memory)]

        def run(chunk: tuple[Tensor, int]) -> tuple[Tensor, Sequence[Tensor]]:
            return chunk[0], work(*carrier.send(tables, chunk[0]), chunk[1], memory)

        yield from threads.side_by_side(run, chunks)
        progress.advance(total)
        return
    started: deque[tuple[Tensor, transfer.Arrival]] = deque()
    start, most = 0, total
    while start < total:
        rows, n_gaps = plan.chunk(start, row_bytes, min(memory, useful))
        rows = rows[: max(1, most)]
        try:
            arrival = carrier.fetch(work(*carrier.send(tables, rows), n_gaps, memory))
        except torch.OutOfMemoryError:
            if len(rows) == 1 and memory < MIN_MEMORY:
                raise
            most, memory = len(rows) // 2, max(memory, MIN_MEMORY) // 2
            continue
        started.append((rows, arrival))
        start += len(rows)
        while len(started) > (carrier.ahead if start < total else 0):
            rows, arrival = started.popleft()
            yield rows, arrival()
            progress.advance(len(rows))


def collect(wholes: Sequence[Tensor], chunks: Iterator[tuple[Tensor, Sequence[Tensor]]]) -> None:
    """Write each chunk's results into its rows of the `wholes`."""
    for rows, parts in chunks:
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part
