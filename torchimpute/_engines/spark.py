"""A Spark DataFrame, whose batches travel as Arrow."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import functions
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_schema
from pyspark.sql.types import StructField, StructType

from .tasks import ROW, UNIT, Task

BATCH_CELLS = 2**21  # Spark's own batches are too short to repay the cost of a call


def count(data: Any) -> int:
    return data.count()


def numbered(data: Any) -> Any:
    return data.withColumn(ROW, functions.monotonically_increasing_id())


def sample(data: Any, share: float) -> Any:
    return data.sample(fraction=share, seed=0)


def collect(data: Any) -> pa.Table:
    return data.toArrow()


def apply(data: Any, task: Task, by_unit: bool = False) -> Any:
    """Spark broadcasts a large function, and its workers keep it between tasks."""
    data = data.repartition(UNIT).sortWithinPartitions(UNIT) if by_unit else data
    names, before = data.columns, to_arrow_schema(data.schema, timezone="UTC")
    fields = [
        data.schema[field.name]
        if field.name in names and before.field(field.name).type == field.type
        else StructField(field.name, from_arrow_type(field.type))
        for field in task.rehearse(before.empty_table()).schema
    ]

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        assert context is not None
        gpus = context.resources().get("gpu")
        gpu = f"cuda:{gpus.addresses[0]}" if gpus else None
        for table in _joined((batch.rename_columns(names) for batch in batches), by_unit):
            yield from task(table, context.cpus(), gpu).to_batches()

    # `mapInArrow` would take a dot in a name for a field of a struct.
    return data.toDF(*map("c{}".format, range(len(names)))).mapInArrow(run, StructType(fields))


def _joined(batches: Iterable[pa.RecordBatch], by_unit: bool) -> Iterator[pa.Table]:
    """Longer batches, which with `by_unit` end only where a unit does."""
    held, cells = list[pa.RecordBatch](), 0
    for batch in batches:
        if cells >= BATCH_CELLS:
            cut = (
                np.searchsorted(batch[UNIT], held[-1][UNIT][-1].as_py(), "right") if by_unit else 0
            )
            if cut < len(batch):
                yield pa.Table.from_batches([*held, batch[:cut]]).combine_chunks()
                held, cells, batch = [], 0, batch[cut:]
        held.append(batch)
        cells += len(batch) * batch.num_columns
    if cells:
        yield pa.Table.from_batches(held).combine_chunks()
