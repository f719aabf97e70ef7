"""A Dask DataFrame, under any of its schedulers."""

import os
from functools import partial
from typing import Any

import dask
import numpy as np
import torch

from .tasks import ROW, UNIT, Task


def count(data: Any) -> int:
    return len(data)


def numbered(data: Any) -> Any:
    return data.map_partitions(_numbered, meta=_numbered(data._meta))


def sample(data: Any, share: float) -> Any:
    """`sample` would round each partition's count, and so take nothing from many short ones."""
    return data.random_split([share, 1 - share], random_state=0)[0]


def collect(data: Any) -> Any:
    return data.compute()


def apply(data: Any, task: Task, by_unit: bool = False) -> Any:
    """As a node of the graph, the task is sent to each worker once."""
    data = data.shuffle(UNIT) if by_unit else data
    node, meta = dask.delayed(task, traverse=False), task.rehearse(data._meta)
    nullable = data._meta.select_dtypes("integer").convert_dtypes().dtypes
    run = partial(_run, integers=nullable.to_dict())
    return data.map_partitions(run, node, meta=meta, enforce_metadata=False)


def _numbered(part: Any, partition_info: dict[str, Any] | None = None) -> Any:
    first = partition_info["number"] << 33 if partition_info else 0
    return part.assign(**{ROW: first + np.arange(len(part), dtype=np.int64)})


def _run(part: Any, task: Task, integers: dict[Any, Any]) -> Any:
    """Dask runs a task on each core. dask-cuda lists a worker's own GPU first."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES") and torch.cuda.is_available()
    # Integers with nulls arrive as floats, whatever Dask says, and their fills must be whole.
    lost = {name: kind for name, kind in integers.items() if part[name].dtype.kind == "f"}
    out = task(part.astype(lost) if lost else part, gpu="cuda:0" if given else None)
    whole = {name: out[name].dtype.numpy_dtype for name in lost if not out[name].hasnans}
    return out.astype(whole) if whole else out
