"""A Polars LazyFrame. Its workers are this process's threads."""

import polars as pl
import torch

from .tasks import ROW, Task

LONG_BATCH = 2**19  # rows. Streaming gives each thread shorter ones, so a longer one runs alone.


def count(data: pl.LazyFrame) -> int:
    return data.select(pl.len()).collect(engine="streaming").item()


def numbered(data: pl.LazyFrame) -> pl.LazyFrame:
    return data.with_row_index(ROW)


def sample(data: pl.LazyFrame, share: float) -> pl.LazyFrame:
    return data.filter(pl.col(ROW).hash(0).cast(pl.Float64) < share * 2.0**64)


def collect(data: pl.LazyFrame) -> pl.DataFrame:
    return data.collect(engine="streaming")


def apply(data: pl.LazyFrame, task: Task, by_unit: bool = False) -> pl.LazyFrame:
    """`by_unit` makes the whole table one batch. No later filter or selection moves before it."""
    threads = torch.get_num_threads()
    return data.map_batches(
        lambda batch: task(batch, threads if by_unit or len(batch) > LONG_BATCH else 1),
        schema=task.rehearse(pl.DataFrame(schema=data.collect_schema())).schema,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=not by_unit,
        streamable=not by_unit,
    )
