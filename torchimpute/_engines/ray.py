"""A Ray Dataset, in batches of Arrow."""

from typing import Any

import pyarrow as pa
import ray
from ray.data.expressions import col, monotonically_increasing_id

from .._tables import frames
from .tasks import ROW, UNIT, Task

GPU_BATCH = 2**19  # rows; Ray wants a number there, and on a CPU a batch is a block


def count(data: Any) -> int:
    return data.count()


def numbered(data: Any) -> Any:
    """Ray keeps the order of the rows only if asked, which a copy is, and not the user's own."""
    data = type(data).copy(data, _deep_copy=True)
    data.context.execution_options.preserve_order = True
    return data.with_column(ROW, monotonically_increasing_id())


def sample(data: Any, share: float) -> Any:
    return data.random_sample(share, seed=0)


def collect(data: Any) -> pa.Table:
    tables = data.iter_batches(batch_size=None, batch_format="pyarrow")
    if not (found := [frames.wrap(table) for table in tables]):
        raise ValueError("the Ray Dataset has no rows to learn from")
    return frames.concat(found).to_native()


def apply(data: Any, task: Task, by_unit: bool = False) -> Any:
    """Ray puts the function into its object store once. A task on CUDA asks for a GPU."""
    known = data.schema(fetch_if_missing=False)
    if known and isinstance(known.base_schema, pa.Schema):
        task.rehearse(known.base_schema.empty_table())

    def torchimpute(batch: pa.Table) -> pa.Table:
        return task(batch, gpu="cuda:0" if ray.get_gpu_ids() else None)

    # Ray would otherwise start a new process for each call on a GPU.
    gpu = {} if task.device == "cpu" else {"num_gpus": 1, "max_calls": 0}
    if not by_unit:
        size = GPU_BATCH if gpu else None
        return data.map_batches(torchimpute, batch_size=size, batch_format="pyarrow", **gpu)
    # A call for each unit would take far too long, so a group holds many.
    data = data.with_column(UNIT, col(UNIT) % data.context.default_hash_shuffle_parallelism)
    return data.groupby(UNIT).map_groups(torchimpute, batch_format="pyarrow", **gpu)
