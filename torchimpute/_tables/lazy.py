"""Recognize a table that an engine holds, without importing the engine."""

import sys
from typing import Any

# Each adapter in `_engines/`, with its tables' module, class and way into memory.
ENGINES = {
    "polars": ("polars", "LazyFrame", "collect"),
    "dask": ("dask.dataframe", "DataFrame", "compute"),
    "spark": ("pyspark.sql", "DataFrame", "toArrow"),
    "ray": ("ray.data", "Dataset", "to_pandas"),
}


def engine_of(data: Any) -> str | None:
    for engine, (module, kind, _) in ENGINES.items():
        if isinstance(data, getattr(sys.modules.get(module), kind, ())):
            return engine
    return None


def refuse_lazy(data: Any, name: str) -> None:
    """NumPy would pull some of these into memory without a word."""
    if engine := engine_of(data):
        raise TypeError(
            f"{name} is a {engine.title()} {type(data).__name__}, which only fit, impute and a "
            f"call of the imputer take; call {ENGINES[engine][2]}() on a part that fits in memory"
        )
