"""Run work over the incomplete rows of a table, in chunks that fit the memory limit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from .._extras import require
from .._options import Options

CPU_MEMORY = 2**28

Work = Callable[..., Sequence[Tensor]]


def memory_limit(options: Options, device: torch.device) -> int:
    """Bytes of working memory for one call."""
    if options.memory_limit is not None:
        return options.memory_limit
    if device.type == "cuda":
        return min(torch.cuda.mem_get_info(device)[0] // 2, 2**33)
    return CPU_MEMORY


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
    Its results come back on the tables' device. Rows go in order of their gaps, most first, so
    that a chunk needs little padding. The counts are read once, before the loop.
    """
    counts, order = gaps.sort(descending=True, stable=True)
    counts = counts.cpu()
    total, memory = int((counts > 0).sum()), memory_limit(options, device) // 2
    bar = None
    if options.progress:
        bar = require("tqdm", "progress").tqdm(total=total, unit=" rows", delay=1, leave=False)
    with nullcontext() if bar is None else bar:
        start = 0
        while start < total:
            n_gaps = int(counts[start])
            rows = order[start : min(total, start + max(1, memory // row_bytes(n_gaps)))]
            results = work(*(table[rows].to(device) for table in tables), n_gaps, memory)
            yield rows, [result.to(gaps.device) for result in results]
            start += len(rows)
            if bar is not None:
                bar.update(len(rows))
